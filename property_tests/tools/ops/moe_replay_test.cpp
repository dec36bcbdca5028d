// Replay as a verdict on a mixture of experts.
#include <gmock/gmock.h>

#include "core/random_data.h"
#include "core/tensors.h"
#include "faults/model.h"
#include "ops/moe/cpu_kernel.h"
#include "run/case_runner.h"
#include "run/verify.h"
#include "support/paths.h"
#include "tools/subjects.h"

namespace fp8check::testing::moe_replay_test {
namespace {

using ::testing::AllOf;
using ::testing::Contains;
using ::testing::HasSubstr;
using ::testing::Not;

constexpr int64_t kHidden = 256;

const std::filesystem::path& capture_path() {
  static const std::filesystem::path path =
      source_dir() / "property_tests/tools/ops/captures/moe-vllm-triton-24x256x256x3x2.safetensors";
  return path;
}

Case with_gain(Case made, int64_t first_token, int64_t tokens, double gain) {
  Tensor& out = made.tensors["out"] = clone(made.tensors.at("out"));
  for (int64_t i = first_token * kHidden; i < (first_token + tokens) * kHidden; ++i) {
    out.set_value(i, out.value(i) * gain);
  }
  return made;
}

Case realistic(const std::string& arch, const Keys& keys = {}) {
  return case_of_kind(request_for("moe", arch, {"6x256x256x4x3"}, keys), "realistic");
}

Case answered(const Case& inputs, const MoeKernel& kernel) {
  Case filled = with_blank_outputs(inputs);
  kernel.run(filled);
  return filled;
}

const GemmKernel& wgmma() {
  static const GemmKernel kernel{find_arch("sm_90").fp8_unit()};
  return kernel;
}

TEST(MoeReplay, GivesEveryBitOfVllmsKernel) {
  const Verdict verdict = verify(load_case(capture_path()));
  EXPECT_EQ(verdict.status, Status::pass);
  EXPECT_EQ(verdict.method, Method::replay);
  EXPECT_THAT(verdict.schedule, AllOf(HasSubstr("wgmma"), HasSubstr("every 128")));
}

TEST(MoeReplay, NamesATokenThatIsThreePercentHigh) {
  for (const int64_t token : {0, 17}) {
    const Verdict verdict = verify(with_gain(load_case(capture_path()), token, 1, 1.03));
    EXPECT_EQ(verdict.status, Status::fail);
    EXPECT_THAT(verdict.where, HasSubstr("token " + std::to_string(token) + " of 24"));
  }
}

// A GPU's fast SiLU gives zero for a gate under -87, where an exact one gives a tiny number.
TEST(MoeReplay, PassesATokenWhoseActivationsAllUnderflow) {
  Request request =
      request_for("moe", "sm_90", {"32x256x128x1x1"}, {{"floor", "none"}, {"scale_by", "inverse"}});
  request.seed = 1230476427;
  Case made = reference(priming_inputs(case_of_kind(request, "quantizer")));
  Tensor& out = made.tensors.at("out");
  int64_t flushed = 0;
  for (int64_t token = 0; token < out.shape()[0]; ++token) {
    const std::vector<double> row = values_in(out, token);
    if (!std::ranges::all_of(row, [](double x) { return std::abs(x) < 0x1p-118; })) continue;
    flushed += kHidden - std::ranges::count(row, 0);
    for (int64_t k = 0; k < kHidden; ++k) out.set_value(token * kHidden + k, 0);
  }
  ASSERT_GT(flushed, kHidden / 2);
  const Verdict verdict = verify(made, Depth::verdict);
  EXPECT_EQ(verdict.status, Status::pass) << text_of(verdict);
}

TEST(MoeReplay, FailsAnOutputThatIsOnePercentOff) {
  for (const double gain : {1.01, 0.99}) {
    const Case off = with_gain(load_case(capture_path()), 0, 24, gain);
    EXPECT_EQ(verify(off, Depth::verdict).status, Status::fail) << gain;
  }
}

TEST(MoeReplay, NamesAnElementThatIsFourUlpsOffAndSuggestsNoKey) {
  Case made = load_case(capture_path());
  Tensor& out = made.tensors["out"] = clone(made.tensors.at("out"));
  int64_t i = 5 * kHidden;
  while (std::abs(out.value(i)) < 0.125) ++i;
  out.set_code(i, out.code(i) + 4);
  const TempDir folder;
  save_case(made, folder / "changed.safetensors");
  const Finished run = run_fp8check("verify " + (folder / "changed.safetensors").string());
  EXPECT_EQ(run.status, 1);
  EXPECT_THAT(run.out, AllOf(HasSubstr("out[5," + std::to_string(i % kHidden) + "]"),
                             Not(HasSubstr("passes with"))));
}

TEST(MoeReplay, SeesAGainInsideTheKernel) {
  MoeKernel kernel{{wgmma(), wgmma()}};
  kernel.reroute = [](MoeKernel::Route& route, const auto&...) { route.weight *= 1.02F; };
  EXPECT_EQ(verify(answered(realistic("sm_90"), kernel), Depth::verdict).status, Status::fail);
}

TEST(MoeReplay, FindsEachProductsOwnSchedule) {
  const GemmKernel short_runs{.unit = wgmma().unit, .run_length = 32};
  const Verdict verdict = verify(answered(realistic("sm_90"), {{short_runs, wgmma()}, 1}));
  EXPECT_EQ(verdict.method, Method::replay);
  EXPECT_THAT(verdict.schedule, AllOf(HasSubstr("32 for w1"), HasSubstr("128 for w2")));
}

TEST(MoeReplay, CountsTheTokensThatTakeAnotherSchedule) {
  MoeKernel kernel{{wgmma(), wgmma()}};
  kernel.other_products.fill({exact_stand_in()});
  kernel.takes_others = [](int64_t token, int64_t) { return token == 4; };
  const Case mixed = answered(realistic("sm_90"), kernel);
  const Verdict verdict = verify(mixed);
  EXPECT_EQ(verdict.status, Status::pass);
  EXPECT_EQ(verdict.method, Method::bound);
  EXPECT_THAT(verdict.notes, Contains(HasSubstr("1 were held only to the error bound")));
  EXPECT_EQ(verify(with_gain(mixed, 2, 1, 1.03), Depth::verdict).status, Status::fail);
}

TEST(MoeReplay, CarriesTheDoubtOfAnUnroundedSiluAndOfAnAtomicSum) {
  for (const Keys& keys : {MoeLibraries().vllm_fused, MoeLibraries().aiter_ck}) {
    const Case right = answered(realistic("sm_90", keys), {{wgmma(), wgmma()}});
    EXPECT_EQ(verify(right).status, Status::pass);
    EXPECT_EQ(verify(with_gain(right, 3, 1, 1.03), Depth::verdict).status, Status::fail);
  }
}

TEST(MoeReplay, IsNoVerdictOnAnAssumedUnit) {
  EXPECT_EQ(verify(reference(realistic("gfx950"))).method, Method::bound);
}

// Gives the weights a structure under which another code for one activation moves few elements of
// a token, or all of them alike.
void concentrate(Case& made, Random& random) {
  for (const char* name : {"w1", "w2"}) {
    Tensor& w = made.tensors[name] = clone(made.tensors.at(name));
    const int64_t k = w.shape()[2];
    const int64_t kept = random.below(k);
    const int64_t sort = random.below(9);
    for (int64_t i = 0; i < w.size(); ++i) {
      const int64_t row = i / k;
      if (sort == 0 && i % k != row % k) w.set_code(i, 0);
      if (sort == 1 && i % k != kept) w.set_code(i, 0);
      if (sort == 2) w.set_code(i, w.code(i % k));
      if (sort == 3) w.set_value(i, std::abs(w.value(i)));
      if (sort == 4 && row % kMoeBlock != kept % kMoeBlock) w.set_value(i, w.value(i) / 16);
      if (sort == 5 && random.below(32) > 0) w.set_value(i, w.value(i) / 64);
      if (sort == 6) w.set_value(i, 1);
    }
  }
}

void expect_right_kernels_to_pass(int64_t count) {
  const Operation& operation = find_operation("moe");
  for (int64_t seed = 0; count > 0; ++seed) {
    Random random(seed);
    const CpuKernel kernel = operation.faults().right_kernel(operation, random.fork(0));
    if (find_arch(kernel.request.arch).fp8_unit().evidence == Evidence::assumed) continue;
    Request request = kernel.request;
    request.seed = seed;
    Case made = with_blank_outputs(case_of_kind(request, "realistic"));
    if (--count % 4 != 0) concentrate(made, random);
    kernel.run(made);
    const Verdict verdict = verify(made, Depth::verdict);
    EXPECT_NE(verdict.status, Status::fail) << "seed " << seed << '\n' << text_of(verdict);
  }
}

TEST(MoeReplay, PassesRightKernelsOnConcentratedWeights) { expect_right_kernels_to_pass(16); }
TEST(SlowMoeReplay, PassesRightKernelsOnConcentratedWeights) { expect_right_kernels_to_pass(4000); }

}  // namespace
}  // namespace fp8check::testing::moe_replay_test
