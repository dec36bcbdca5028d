// The generator of mutants and the default diagnosis, on a small model, and the list of all
// mutants.
#include "faults/model.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cstdlib>
#include <fstream>

#include "io/file.h"
#include "judge/locate.h"
#include "run/verify.h"
#include "selftest/selftest.h"
#include "support/paths.h"

namespace fp8check::testing::model_test {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

// A kernel for `convert`, from f32 to e4m3fn.
struct Caster {
  Rounding rounding = Rounding::nearest_even;

  void run(Case& filled) const {
    const Tensor& x = filled.tensors.at("x");
    for (int64_t i = 0; i < x.size(); ++i) {
      filled.tensors.at("out").set_code(
          i, encode(Dtype::e4m3fn, x.value(i), rounding, Overflow::saturate));
    }
  }
};

Faults<Caster> caster_faults(const FaultSite& /*site*/) {
  return {{FaultKind::truncation, "out", "it truncates", &Caster::rounding, Rounding::toward_zero},
          {FaultKind::ties_away, "out", "ties go away", &Caster::rounding, Rounding::nearest_away,
           kCertainElements}};
}

// Each as ID@TRIGGER, and then why it is not caught.
Names mutants_under(const MutantConfig& config) {
  static MutantConfig current;
  current = config;
  const auto configs = [](const std::string&) { return std::vector{current}; };
  Names all;
  for (const Mutant& mutant :
       fault_model<Caster>({caster_faults, configs}).mutants(find_operation("convert"))) {
    all.push_back(mutant.id + '@' + mutant.trigger + mutant.not_caught);
  }
  return all;
}

TEST(FaultModel, EachKindHasItsPublicName) {
  EXPECT_EQ(name_of(FaultKind::activation_wrong), "activation-wrong");
  EXPECT_EQ(name_of(FaultKind::index_wrap_32), "index-wrap-32");
  EXPECT_EQ(parse_fault_kind("zero-sign-lost"), FaultKind::zero_sign_lost);
  EXPECT_THROW(parse_fault_kind("tail_scales"), Error);
}

TEST(FaultModel, AConfigChoosesFaultsAndTheirTriggers) {
  using enum Exclusion::Why;
  EXPECT_THAT(mutants_under(default_configs("convert").front()),
              ElementsAre("truncation.out@", "truncation.out@tile=0,0", "ties-away.out@"));
  EXPECT_THAT(mutants_under({.arch = "sm_90", .only = {"ties-away"}}),
              ElementsAre("ties-away.out@"));
  const Exclusion same{equivalent, {"truncation.out"}, "same"};
  const Exclusion rare{not_caught, {"ties-away"}, "rare"};
  EXPECT_THAT(mutants_under({.arch = "sm_90", .except = {same, rare}}),
              ElementsAre("ties-away.out@rare"));
  MutantConfig tiled = default_configs("convert").front();
  tiled.except = {{not_caught_if_triggered, {"truncation"}, "rare"}};
  EXPECT_THAT(mutants_under(tiled),
              ElementsAre("truncation.out@", "truncation.out@tile=0,0rare", "ties-away.out@"));
}

TEST(FaultModel, AnUnknownIdIsAnError) {
  const auto choose = [] { mutants_under({.arch = "sm_90", .only = {"ties"}}); };
  EXPECT_THAT(choose, ThrowsMessage<Error>(HasSubstr("no fault ties")));
  const Exclusion gone{Exclusion::Why::equivalent, {"truncation.in"}, ""};
  EXPECT_THROW(mutants_under({.arch = "sm_90", .except = {gone}}), Error);
}

TEST(FaultModel, TheDefaultsNameAFaultAndGiveARightKernel) {
  const Operation& convert = find_operation("convert");
  const FaultModel model = fault_model<Caster>({caster_faults});
  const std::vector<float> values{1.1, 1.2, 2.2, 3.2, 4};
  const Tensor x = Tensor::copy_of(Dtype::f32, {1, 5}, values.data());
  Case filled = with_blank_outputs({"", "convert", "sm_90", {}, {{"x", x}}, {}});
  model.mutants(convert).front().kernel.run(filled);
  Verdict verdict = convert.judge(filled);
  fit_maps(filled, verdict);
  model.diagnose(filled, verdict);
  EXPECT_THAT(verdict.confirmed, ElementsAre("truncation"));

  model.right_kernel(convert, Random(1)).run(filled);
  EXPECT_EQ(verify(filled).status, Status::pass);
}

// Under each request, a line for each kind. A mutant is the rest of its id, and any @TRIGGER.
std::string list_of_mutants() {
  std::map<std::string, std::map<std::string, std::multiset<std::string>>> requests;
  for (const Operation* operation : all_operations()) {
    for (const Mutant& mutant : mutants_of(*operation)) {
      const std::string& kind = name_of(mutant.kind);
      requests[flags_of(mutant.kernel.request)][kind].insert(
          mutant.id.substr(kind.size() + 1) + (mutant.trigger.empty() ? "" : "@") + mutant.trigger +
          (mutant.not_caught.empty() ? "" : "(not-caught)"));
    }
  }
  std::string text;
  for (const auto& [request, kinds] : requests) {
    text += request + '\n';
    for (const auto& [kind, mutants] : kinds) {
      text += "  " + kind + ':';
      for (const std::string& mutant : mutants) text += ' ' + mutant;
      text += '\n';
    }
  }
  return text;
}

TEST(FaultModel, TheMutantsAreThoseListed) {
  const auto path = source_dir() / "property_tests/tools/faults/mutants.txt";
  const std::string text = list_of_mutants();
  if (std::getenv("FP8CHECK_UPDATE_MUTANTS") != nullptr) std::ofstream(path) << text;
  EXPECT_TRUE(read_text(path) == text)
      << "The mutants have changed. Run this test with FP8CHECK_UPDATE_MUTANTS=1 to rewrite "
      << path << ", and see in its diff that none was lost.";
}

}  // namespace
}  // namespace fp8check::testing::model_test
