// The keys of `moe` for its roundings, its second quantizer and its sum.
#include <gmock/gmock.h>

#include "core/random_data.h"
#include "ops/moe/cpu_kernel.h"
#include "run/verify.h"
#include "tools/subjects.h"

namespace fp8check::testing::moe_keys_test {
namespace {

using ::testing::Contains;
using ::testing::HasSubstr;
using ::testing::Not;
using ::testing::ThrowsMessage;

const Keys kOneStage{{"recipe", "aiter-hip"},
                     {"gate_up", "f32"},
                     {"rounds", "none"},
                     {"second_recipe", "aiter-asm"},
                     {"sum", "atomic-slices"}};

std::vector<Case> cases_at(const std::string& shape, const Keys& keys) {
  std::vector<Case> cases;
  for (const PlannedCase& planned : plan(request_for("moe", "sm_90", {shape}, keys))) {
    cases.push_back(planned.make());
  }
  return cases;
}

// The case, with the output that a kernel gives for `seen`.
Case answered(Case judged, const Case& seen) {
  Case filled = with_blank_outputs(seen);
  MoeKernel{{GemmKernel{exact_stand_in()}, GemmKernel{exact_stand_in()}}}.run(filled);
  judged.tensors["out"] = filled.tensors.at("out");
  return judged;
}

// The same for a kernel that follows other keys.
Case answered(const Case& judged, const Keys& own) {
  Case seen = judged;
  for (const auto& [key, value] : own) seen.keys[key] = value;
  return answered(judged, seen);
}

bool fails(const Case& judged) { return verify(judged, Depth::verdict).status == Status::fail; }

TEST(MoeKeys, EachValueDemandsWhatItNames) {
  const std::map<std::string, Names> values{
      {"gate_up", {"rounded", "f32"}},
      {"rounds", {"each", "last", "none"}},
      {"second_recipe", {"same", "vllm-cuda-fused", "aiter-asm"}},
      {"result_rounds", {"last", "each", "first", "none"}}};
  for (const auto& [key, choices] : values) {
    for (const std::string& declared : choices) {
      const Keys keys{{key, declared}};
      const std::vector<Case> cases = cases_at("4x128x128x2x2", keys);
      for (const std::string& taken : choices) {
        const Keys own{{key, taken}};
        const bool is_caught =
            std::ranges::any_of(cases, [&](const Case& one) { return fails(answered(one, own)); });
        EXPECT_EQ(is_caught, taken != declared) << key << '=' << declared << ", and " << taken;
      }
    }
  }
}

TEST(MoeKeys, HaveAReferenceThatTheOracleConfirms) {
  std::vector<Keys> all = MoeLibraries().all();
  all.insert(all.end(), {{{"result_rounds", "each"}}, {{"result_rounds", "none"}}});
  for (const Keys& keys : all) {
    const Case computed =
        reference(case_of_kind(request_for("moe", "sm_90", {"1x128x256x3x3"}, keys), "realistic"));
    EXPECT_TRUE(find_operation("moe").agrees_with_oracle(computed));
    EXPECT_EQ(verify(computed).status, Status::pass);
  }
}

TEST(MoeKeys, AreHonouredByTheBuiltInKernel) {
  std::vector<Keys> all = MoeLibraries().all();
  all.insert(all.end(), {{{"result_rounds", "each"}}, {{"result_rounds", "none"}}});
  Subject subject = Subject::backend("emulated", "sm_90");
  for (const Keys& keys : all) {
    for (Case& inputs : cases_at("3x128x128x3x3", keys)) {
      if (inputs.probe.starts_with('w')) continue;  // those are for the products
      const Verdict verdict = subject.run(inputs, {.dimensions = {}, .strided = false});
      EXPECT_THAT(verdict.status, ::testing::AnyOf(Status::pass, Status::skipped))
          << text_of(verdict);
    }
  }
}

TEST(MoeKeys, AreLeftOutUnlessSetAndRefusedIfTheyContradict) {
  const auto contract = [](const Keys& keys) {
    return contract_of(request_for("moe", "sm_90", {}, keys));
  };
  EXPECT_EQ(contract({}).keys.size(), 6);
  EXPECT_TRUE(is_deterministic(contract({{"sum", "f32"}})));
  EXPECT_FALSE(is_deterministic(contract({{"sum", "atomic"}})));
  EXPECT_TRUE(is_deterministic(contract({{"sum", "atomic"}, {"deterministic", "true"}})));
  const Keys wide_terms{{"sum", "atomic"}, {"result_rounds", "none"}};
  EXPECT_THAT([&] { contract(wide_terms); }, ThrowsMessage<Error>(HasSubstr("result_rounds=last")));
}

TEST(AtomicSum, PassesInEveryOrder) {
  for (const Keys& keys : {Keys{{"sum", "atomic"}}, kOneStage}) {
    for (const char* kind : {"positions", "activation"}) {
      const Case inputs = case_of_kind(request_for("moe", "sm_90", {"2x128x256x4x4"}, keys), kind);
      std::vector<int64_t> order = consecutive(0, 4);
      do {
        Case seen = inputs;
        for (const char* name : {"topk_ids", "topk_weights"}) {
          seen.tensors.at(name) = gather(inputs.tensors.at(name), 1, order);
        }
        EXPECT_FALSE(fails(answered(inputs, seen))) << kind;
      } while (std::ranges::next_permutation(order).found);
    }
  }
}

TEST(AtomicSum, OfTwoTermsHasOneLegalCode) {
  const Request request = request_for("moe", "sm_90", {"8x256x256x4x2"}, {{"sum", "atomic"}});
  EXPECT_EQ(verify(reference(case_of_kind(request, "positions"))).method, Method::exact);
}

// One activation of one expert is one term in 8,192.
TEST(AtomicSum, LeavesPositionsAbleToShowOneLostActivation) {
  constexpr int64_t kHidden = 256, kInner = 1024;
  for (const Keys& keys : {Keys{{"sum", "atomic"}}, kOneStage}) {
    const Case inputs =
        case_of_kind(request_for("moe", "sm_90", {"2x256x1024x8x8"}, keys), "positions");
    Random random(1);
    for (int64_t expert = 0; expert < 8; ++expert) {
      Case seen = inputs;
      Tensor& w2 = seen.tensors["w2"] = clone(inputs.tensors.at("w2"));
      const int64_t k = random.below(kInner);
      for (int64_t row = 0; row < kHidden; ++row)
        w2.set_code((expert * kHidden + row) * kInner + k, 0);
      EXPECT_TRUE(fails(answered(inputs, seen))) << keys.at("sum") << ' ' << expert << ' ' << k;
    }
  }
}

TEST(MoeDiagnosis, SuggestsTheRecipeWithPowersOfTwo) {
  const Keys own{{"recipe", "vllm-cuda-ue8m0"}};
  int named = 0;
  for (const Case& inputs : cases_at("4x128x128x2x2", {})) {
    const Verdict verdict = verify(answered(inputs, own));
    if (verdict.status != Status::fail) continue;
    EXPECT_THAT(verdict.diagnosis, Not(Contains("scale-ignored"))) << text_of(verdict);
    ASSERT_FALSE(verdict.suggested_keys.empty()) << inputs.name;
    EXPECT_EQ(verdict.suggested_keys.front(), own) << inputs.name;
    named += static_cast<int>(std::ranges::count(verdict.diagnosis, "other-recipe"));
  }
  EXPECT_GT(named, 2);
}

TEST(MoeDiagnosis, SuggestsALibrarysKeysTogether) {
  const Keys own{{"gate_up", "f32"}, {"rounds", "last"}, {"sum", "atomic"}};
  const Case inputs = case_of_kind(request_for("moe", "sm_90", {"4x128x128x4x4"}), "activation");
  EXPECT_THAT(verify(answered(inputs, own)).suggested_keys, Contains(own));
}

}  // namespace
}  // namespace fp8check::testing::moe_keys_test
