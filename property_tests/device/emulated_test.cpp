#include "device/expectations.h"

namespace fp8check::testing::emulated_test {
namespace {

TEST(Emulated, KernelsMatchTheScalarModelsOnEveryArch) {
  for (const Arch& arch : all_archs()) {
    expect_kernels_match_the_models(arch, [](const Unit& unit, const auto& use) {
      device::EmulatedMachine machine = machine_with(unit);
      use(device::emulated_backend(&machine));
    });
  }
}

TEST(Emulated, SaysWhatItLacks) {
  const Arch& arch = find_arch("gfx942");
  device::EmulatedMachine machine = machine_with(arch.fp8_unit());
  const Keys lacking{{"a_dtype", "e4m3fn"},
                     {"unit", "wgmma"},
                     {"block", "128x256"},
                     {"a_scale_layout", "diagonal"}};
  for (const auto& [key, value] : lacking) {
    const Answer answer = run_blockscale(device::emulated_backend(&machine), arch, arch.fp8_unit(),
                                         {2, 2, 2, {{key, value}}})
                              .answer;
    EXPECT_EQ(answer.status, FP8CHECK_UNSUPPORTED);
    EXPECT_NE(answer.message.find(value), std::string::npos) << answer.message;
  }
}

// The kernels and the reference each have a table of archs.
TEST(Emulated, RefusesTheOperandsThatTheArchLacks) {
  using enum Dtype;
  device::EmulatedMachine machine = machine_with(exact_stand_in());
  for (const Arch& arch : all_archs()) {
    for (const Dtype a : {e4m3fn, e5m2fnuz, bf16}) {
      for (const Dtype b : {e5m2, e4m3fnuz, f16, int8}) {
        if (!units_for(arch, a, b).empty()) continue;
        const Answer answer =
            run_mma(device::emulated_backend(&machine), arch, arch.fp8_unit(), a, b).answer;
        EXPECT_EQ(answer.status, FP8CHECK_UNSUPPORTED);
        EXPECT_EQ(answer.message, arch.name + " has no instruction for " + std::string(name_of(a)) +
                                      " x " + std::string(name_of(b)));
      }
    }
  }
}

TEST(Emulated, ReportsAnErrorOfTheMachine) {
  const Arch& arch = find_arch("sm_90");
  device::EmulatedMachine machine = machine_with(arch.fp8_unit());
  machine.multiply = [](const device::MatrixInstruction&) { throw std::runtime_error("no unit"); };
  const Answer answer =
      run_blockscale(device::emulated_backend(&machine), arch, arch.fp8_unit(), {2, 2, 300, {}})
          .answer;
  EXPECT_EQ(answer.status, FP8CHECK_FAILED);
  EXPECT_EQ(answer.message, "no unit");
}

}  // namespace
}  // namespace fp8check::testing::emulated_test
