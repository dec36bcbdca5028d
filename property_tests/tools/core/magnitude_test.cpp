// The limit on the size of inputs.
#include "core/magnitude.h"

#include <gmock/gmock.h>

#include "core/contract.h"
#include "core/supports.h"
#include "io/file.h"
#include "run/verify.h"
#include "selftest/selftest.h"
#include "tools/each_operation.h"

namespace fp8check::testing::magnitude_test {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

double largest_finite(const Tensor& tensor) {
  double most = 0;
  for (int64_t i = 0; i < tensor.size(); ++i) {
    if (std::isfinite(tensor.value(i))) most = std::max(most, std::abs(tensor.value(i)));
  }
  return most;
}

void expect_within(double limit, Request request) {
  const std::vector<PlannedCase> unlimited = plan(request);
  request.supports.magnitude = limit;
  const std::vector<PlannedCase> limited = plan(request);
  ASSERT_EQ(limited.size(), unlimited.size());
  for (size_t i = 0; i < limited.size(); ++i) {
    const Case before = unlimited[i].make();
    const Case after = limited[i].make();
    bool has_changed = false;
    for (const auto& [name, tensor] : after.tensors) {
      const Dtype dtype = tensor.dtype();
      const bool is_data = !name.ends_with("scale") && size_of(dtype) > 1 && !is_integer(dtype);
      if (is_data && largest_finite(before.tensors.at(name)) > limit) {
        has_changed = true;
        EXPECT_LE(largest_finite(tensor), limit) << after.name << ' ' << name;
        EXPECT_GT(largest_finite(tensor), limit / 4) << after.name << ' ' << name;
      } else if (after.kernel != "moe" || !name.ends_with("scale")) {  // it matches them to its x
        EXPECT_TRUE(bytes_of(tensor) == bytes_of(before.tensors.at(name))) << after.name << name;
      }
    }
    if (!has_changed) continue;
    const Verdict was = verify(reference(before));
    const Verdict is = verify(reference(after));
    EXPECT_NE(is.status, Status::fail) << text_of(is);
    if (was.status != Status::pass) continue;
    EXPECT_EQ(is.status, Status::pass) << text_of(is);
    if (was.method == Method::exact) {
      EXPECT_EQ(is.method, Method::exact) << after.name;
    }
  }
}

class MagnitudeOfEach : public OnEachOperation {};

TEST_P(MagnitudeOfEach, HoldsAndLeavesEveryCaseDecisive) { expect_within(1e4, small_request()); }

INSTANTIATE_TEST_SUITE_P(Limit, MagnitudeOfEach, ::testing::ValuesIn(all_operations()),
                         operation_name);

TEST(Magnitude, HoldsForOptionalInputsToo) {
  expect_within(1e4, request_for("a8w8", "sm_90", {"3x40x64"}, {{"bias", "true"}}));
  expect_within(600, request_for("rmsnorm", "sm_90", {"3x256"}, {{"residual", "true"}}));
  expect_within(1e4, request_for("silu-mul", "sm_90", {"3x256"}, {{"quant", "group"}}));
}

std::vector<double> limited(const std::string& kernel, const std::vector<double>& row,
                            const Keys& keys = {}) {
  Case made{"", kernel, "sm_90", keys, {{"x", tensor_with(Dtype::f32, {1, std::ssize(row)}, row)}},
            {}};
  made = with_complete_contract(made);
  limit_magnitude(find_operation(kernel).signature_for(made), 1000, made);
  std::vector<double> values;
  for (int64_t i = 0; i < std::ssize(row); ++i) values.push_back(made.tensors.at("x").value(i));
  return values;
}

TEST(Magnitude, MovesOnlyWhatIsOverItWhereElementsAreIndependent) {
  EXPECT_THAT(limited("convert", {3000, -1500, 900, 1, INFINITY, 0x1.8p100}),
              ElementsAre(750, -375, 900, 1, INFINITY, 768));
}

TEST(Magnitude, KeepsTheRatiosUnderOneScale) {
  EXPECT_THAT(limited("quant-token", {3000, -1500, 900, 1}), ElementsAre(750, -375, 225, 0.25));
  std::vector<double> groups(256, 8);
  groups[0] = 2040;
  groups = limited("quant-group", groups);
  EXPECT_THAT((std::array{groups[0], groups[127], groups[128]}), ElementsAre(510, 2, 8));
}

TEST(Magnitude, LeavesMutantsCaught) {
  for (const std::string kernel : {"silu-mul", "quant-token"}) {
    std::vector<Mutant> mutants;
    std::set<FaultKind> kinds;
    for (Mutant& mutant : mutants_of(find_operation(kernel))) {
      if (!mutant.not_caught.empty() || mutant.on_buffers || !kinds.insert(mutant.kind).second)
        continue;
      mutant.kernel.request.supports.magnitude = 1e4;
      mutants.push_back(mutant);
    }
    const std::vector<MutantScore> scores = score(mutants, 1);
    for (size_t i = 0; i < mutants.size(); ++i) EXPECT_TRUE(scores[i].caught) << mutants[i].id;
  }
}

TEST(Magnitude, IsReadWrittenAndReported) {
  Request request = request_for("convert", "sm_90", {"2x64"});
  request.supports = parse_supports({{"magnitude", "1e4"}});
  EXPECT_EQ(limits_of(request.supports), (Keys{{"magnitude", "10000"}}));
  Subject subject = Subject::backend("emulated", "sm_90");
  EXPECT_THAT(check(request, subject).to_text(), HasSubstr("supports magnitude=10000"));
}

TEST(Magnitude, IsRefusedIfItIsTooSmallOrNoNumber) {
  const auto parsing = [](const char* text) {
    return [text] { parse_supports({{"magnitude", text}}); };
  };
  for (const char* text : {"448", "0", "-1e4", "nan"}) {
    EXPECT_THAT(parsing(text), ThrowsMessage<Error>(HasSubstr("512 or more"))) << text;
  }
  for (const char* text : {"", "false", "1..1e4", "1e4x"}) {
    EXPECT_THAT(parsing(text), ThrowsMessage<Error>(HasSubstr("expected a number"))) << text;
  }
  Request request = request_for("convert", "sm_90");
  request.supports.magnitude = 1;
  EXPECT_THROW(plan(request), Error);
}

}  // namespace
}  // namespace fp8check::testing::magnitude_test
