// The plug-ins beside this program.
#include <dlfcn.h>

#include <array>
#include <atomic>
#include <filesystem>
#include <numeric>

#include "device/expectations.h"
#include "fast/parallel.h"
#include "quant/convert.h"
#include "support/paths.h"

namespace fp8check::testing::modules_test {
namespace {

class Module : public ::testing::Test {
 protected:
  // Skips the test if the plug-in was not built, or has no GPU.
  void open(const std::string& name) {
    const auto path = build_dir() / ("libfp8check-" + name + ".so");
    if (!std::filesystem::exists(path)) GTEST_SKIP() << path << " was not built";
    void* library = dlopen(path.c_str(), RTLD_NOW);
    ASSERT_NE(library, nullptr) << dlerror();
    const auto* plugin =
        reinterpret_cast<decltype(&fp8check_plugin_v1)>(dlsym(library, "fp8check_plugin_v1"))();
    EXPECT_EQ(plugin->name, name == "cuda" || name == "hip" ? "built-in" : name);
    if (plugin->open != nullptr) {
      std::array<char, FP8CHECK_MESSAGE_BYTES> message{};
      const fp8check_status status = plugin->open(plugin->context, &device_, message.data());
      if (status == FP8CHECK_NO_DEVICE) {
        EXPECT_EQ(message.data(),
                  std::string(name == "hip" ? "no AMD" : "no NVIDIA") + " GPU or driver was found");
        GTEST_SKIP() << message.data();
      }
      ASSERT_EQ(status, FP8CHECK_OK) << message.data();
    }
    plugin_ = plugin;
  }

  void expect_built_in_kernels(const std::string& name) {
    open(name);
    if (plugin_ == nullptr) return;
    const Arch& arch = find_arch(device_.arch);
    if (arch.fp8_unit().evidence == Evidence::assumed) GTEST_SKIP() << arch.name << " has no model";
    expect_kernels_match_the_models(arch, [&](const Unit&, const auto& use) { use(*plugin_); });
  }

  const fp8check_plugin* plugin_ = nullptr;
  fp8check_device device_{};
};

TEST_F(Module, CudaMatchesTheScalarModels) { expect_built_in_kernels("cuda"); }

TEST_F(Module, HipMatchesTheScalarModels) { expect_built_in_kernels("hip"); }

TEST_F(Module, CublasLtMatchesTheScalarModel) {
  open("cublaslt");
  if (plugin_ == nullptr) return;
  const Arch& arch = find_arch(device_.arch);
  if (arch.name != "sm_90") GTEST_SKIP() << "cuBLASLt's schedule is known for sm_90 only";
  std::vector<BlockscaleCase> cases = blockscale_cases();
  cases.insert(cases.end(), {{1, 576, 7168, {{"out_dtype", "bf16"}}},
                             {130, 300, 700, {}, 0, true},
                             {9, 200, 129, {{"block", "64x128"}}},
                             {9, 200, 200, {{"block", "128x64"}}},
                             {5, 70, 300, {{"out_dtype", "bf16"}, {"bias", "bf16"}}},
                             {5, 70, 300, {{"out_dtype", "f16"}, {"bias", "f16"}}}});
  for (BlockscaleCase& shape : cases) {
    if (shape.slice != 0) continue;  // cuBLASLt chooses its own
    // With a scale for each row of b, it runs another kernel.
    if (shape.keys.contains("block") && !shape.keys["block"].starts_with("128x")) {
      shape.order = Schedule::Order::a_then_b;
    }
    SCOPED_TRACE(std::to_string(shape.m) + " " + ::testing::PrintToString(shape.keys));
    const Outcome outcome = run_blockscale(*plugin_, arch, arch.fp8_unit(), shape);
    if (shape.keys["a_dtype"] == "e5m2" && shape.keys["b_dtype"] == "e5m2") {
      EXPECT_EQ(outcome.answer.status, FP8CHECK_UNSUPPORTED) << outcome.answer.message;
    } else {
      expect_exact(outcome);
    }
  }
}

class SlowModule : public Module {
 protected:
  // The built-in kernel is the bare instruction when `saturate` is the arch's default.
  void expect_converts_every_f32(const std::string& name) {
    open(name);
    if (plugin_ == nullptr) return;
    const Arch& arch = find_arch(device_.arch);
    for (const Dtype to : {arch.e4m3, arch.e5m2}) {
      const Converter converter = converter_of(arch, to);
      EXPECT_EQ(wrong_codes(arch, {converter, Dtype::f32, to, converter.saturates}), 0)
          << name_of(to);
    }
  }

 private:
  int64_t wrong_codes(const Arch& arch, const Conversion& conversion) {
    constexpr int64_t kPart = 1 << 26;
    constexpr int64_t kRow = 1 << 16;
    Request request{"convert",
                    arch.name,
                    {{"x", Tensor(Dtype::f32, {kPart})}, {"out", Tensor(conversion.to, {kPart})}},
                    {{"saturate", conversion.saturate ? "true" : "false"}}};
    std::atomic<int64_t> wrong = 0;
    for (int64_t first = 0; first < int64_t{1} << 32; first += kPart) {
      auto* x = reinterpret_cast<uint32_t*>(request.tensors.at("x").data());
      std::iota(x, x + kPart, first);
      const Answer answer = call(*plugin_, request);
      EXPECT_EQ(answer.status, FP8CHECK_OK) << answer.message;
      const Tensor& out = request.tensors.at("out");
      fast::parallel_for(kPart / kRow, [&](int64_t row) {
        for (int64_t i = row * kRow; i < (row + 1) * kRow; ++i) {
          if (out.code(i) != conversion.code(first + i)) ++wrong;
        }
      });
    }
    return wrong;
  }
};

TEST_F(SlowModule, CudaConvertsEveryF32) { expect_converts_every_f32("cuda"); }

TEST_F(SlowModule, HipConvertsEveryF32) { expect_converts_every_f32("hip"); }

TEST_F(Module, ExampleIsAnIeeeSum) {
  open("example");
  if (plugin_ == nullptr) return;
  const Unit serial{"serial", ExactStep{1}, Evidence::assumed};
  const Arch& cpu = find_arch("cpu");
  expect_exact(run_blockscale(*plugin_, cpu, serial, {3, 131, 161, {{"out_dtype", "bf16"}}}));
  EXPECT_EQ(run_blockscale(*plugin_, cpu, serial, {1, 1, 1, {}}).answer.status,
            FP8CHECK_UNSUPPORTED);
}

}  // namespace
}  // namespace fp8check::testing::modules_test
