// The self-test's own scoring, and what every operation owes it. CI runs the self-test itself.
#include "selftest/selftest.h"

#include <fmt/format.h>

#include <algorithm>

#include "core/contract.h"
#include "io/file.h"
#include "tools/command.h"
#include "tools/each_operation.h"

namespace fp8check::testing::selftest_test {
namespace {

using ::testing::AllOf;
using ::testing::Contains;
using ::testing::ContainsRegex;
using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::Field;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::Not;

Mutant scaled_by(double gain) {
  return {FaultKind::scale_ignored,
          "gain",
          "",
          {"", request_for("blockscale", "sm_90", {"9x40x256"}), [gain](Case& filled) {
             filled = reference(filled);
             Tensor& out = filled.tensors.at("out");
             for (int64_t i = 0; i < out.size(); ++i) out.set_value(i, out.value(i) * gain);
           }}};
}

TEST(Selftest, ScoresTheCheckerAndTheBaselinesApart) {
  const std::vector<MutantScore> scores =
      score({scaled_by(1), scaled_by(1 + 0x1p-8), scaled_by(2), scaled_by(-1)}, 1);
  EXPECT_FALSE(scores[0].caught);
  EXPECT_THAT(scores[0].rejected, ElementsAre(false, false, false));
  EXPECT_TRUE(scores[1].caught);
  EXPECT_THAT(scores[1].rejected, ElementsAre(false, false, false));
  EXPECT_THAT(scores[2].rejected, ElementsAre(false, true, true));  // cosine is blind to a gain
  EXPECT_THAT(scores[3].rejected, ElementsAre(true, true, true));
}

// Those whose ids start so, but for any that is listed as not caught.
std::vector<Mutant> mutants_where(const char* kernel, const std::string& id) {
  std::vector<Mutant> mutants = mutants_of(find_operation(kernel));
  std::erase_if(mutants, [&](const Mutant& mutant) {
    return !mutant.id.starts_with(id) || !mutant.not_caught.empty();
  });
  return mutants;
}

TEST(Selftest, CountsAConfirmationOfAnotherKindAsWrong) {
  Mutant mutant = mutants_where("mma", "c-ignored").at(0);
  EXPECT_THAT(score({mutant}, 1)[0].wrong_confirmations, IsEmpty());
  mutant.kind = FaultKind::k_tail_dropped;
  EXPECT_THAT(score({mutant}, 1)[0].wrong_confirmations, Contains(HasSubstr("c-ignored in mma-")));
}

// With these seeds, a mutant of another kind gives the wrong elements of some case.
TEST(Selftest, ConfirmsNoKindThatOnlyMimicsTheFault) {
  for (const auto& [kernel, id, seed] : {std::tuple("blockscale", "scale-precision.product-f16", 4),
                                         {"a8w8", "narrow-accumulator.run-f16", 4},
                                         {"attention", "mask-edge.own-key", 3},
                                         {"quant-group", "scale-off-by-ulp.low", 1}}) {
    const std::vector<MutantScore> scores = score(mutants_where(kernel, id), seed);
    EXPECT_THAT(scores,
                AllOf(Not(IsEmpty()), Each(Field(&MutantScore::wrong_confirmations, IsEmpty()))))
        << kernel << ' ' << id;
  }
}

// Other probes catch these with some seeds only, or with none.
TEST(Selftest, CatchesMutantsThatNeedAProbeOfTheirOwn) {
  for (const auto& [kernel, id, seed] : {std::tuple("moe", "reciprocal-multiply.w2", 1),
                                         {"moe", "unguarded-amax.w2", 1},
                                         {"moe", "amax-wrong-set.w2", 103},
                                         {"rmsnorm", "amax-wrong-set.negative-column", 101},
                                         {"a8w8", "no-promotion.every-256", 17},
                                         {"blockscale", "narrow-accumulator.run-bf16", 1184}}) {
    const std::vector<MutantScore> scores = score(mutants_where(kernel, id), seed);
    EXPECT_THAT(scores, AllOf(Not(IsEmpty()), Each(Field(&MutantScore::caught, true))))
        << kernel << ' ' << id;
  }
}

TEST_F(Command, SelftestPrintsItsScores) {
  EXPECT_THAT(expect_status(0, "selftest --kernel mma --fault c-ignored --legal 20"),
              AllOf(ContainsRegex("c-ignored +6 +6 +6 "), HasSubstr("false alarms: 0 in 20 cases"),
                    HasSubstr("; 0 wrong confirmations;")));
  expect_refusal("selftest --kernel mma --fault c-ignord", "c-ignored");
}

class EachOperation : public OnEachOperation {};

TEST_P(EachOperation, HasRightKernelsAndDocumentedFaults) {
  std::string manual;
  for (const auto& page : std::filesystem::directory_iterator(source_dir() / "docs")) {
    manual += read_text(page.path());
  }
  EXPECT_FALSE(GetParam()->faults().mutants(*GetParam()).empty());
  for (const Mutant& mutant : mutants_of(*GetParam())) {
    EXPECT_NE(manual.find('`' + name_of(mutant.kind) + '`'), std::string::npos) << mutant.id;
  }
}

Report checked(const Request& request, const Tampered::Wrapper& wrapper) {
  Tampered kernel("sm_90", wrapper);
  return check(request, kernel.subject());
}

// Calls visit(name, view) for each output of a call.
template <class Visit>
void for_each_output(const fp8check_call& call, const Visit& visit) {
  for (size_t i = 0; i < call.tensor_count; ++i) {
    const std::string name = call.tensors[i].name;
    if (is_output(name)) visit(name, tensor_in(call, name));
  }
}

TEST_P(EachOperation, FailsAKernelThatReturnsZeros) {
  const Report report =
      checked(small_request(), [](const fp8check_call& call, const auto& /*run*/) {
        for_each_output(call, [](const std::string& /*name*/, Tensor out) {
          for (int64_t i = 0; i < out.size(); ++i) out.set_code(i, 0);
        });
        return FP8CHECK_OK;
      });
  EXPECT_EQ(report.status(), Status::fail);
  EXPECT_EQ(std::ranges::count(report.cases, Status::pass, &Verdict::status), 0)
      << report.to_text();
}

TEST_P(EachOperation, FailsAKernelThatReturnsItsLastResult) {
  std::map<std::string, Tensor> last;
  const Report report = checked(small_request(), [&](const fp8check_call& call, const auto& run) {
    const fp8check_status status = run(call);
    for_each_output(call, [&](const std::string& name, Tensor out) {
      const Tensor old =
          std::exchange(last.try_emplace(name, clone(out)).first->second, clone(out));
      for (int64_t i = 0; i < out.size() && old.shape() == out.shape(); ++i)
        out.set_code(i, old.code(i));
    });
    return status;
  });
  EXPECT_EQ(report.status(), Status::fail);
}

INSTANTIATE_TEST_SUITE_P(Selftest, EachOperation, ::testing::ValuesIn(all_operations()),
                         operation_name);

}  // namespace
}  // namespace fp8check::testing::selftest_test
