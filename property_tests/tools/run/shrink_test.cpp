#include <fmt/format.h>

#include "core/contract.h"
#include "core/operation.h"
#include "run/check_run.h"
#include "tools/command.h"
#include "tools/each_operation.h"

namespace fp8check::testing::shrink_test {
namespace {

using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::Gt;
using ::testing::HasSubstr;
using ::testing::Le;

// The case that a failure on realistic data shrinks to, which must fail with no kernel at hand.
Case shrunk(Tampered& kernel, const Request& request) {
  const TempDir folder;
  Case failed = case_of_kind(request, "realistic");
  Verdict verdict = kernel.subject().run(failed, request.supports);
  EXPECT_TRUE(is_worth_shrinking(verdict, {})) << text_of(verdict);
  shrink_and_save(kernel.subject(), failed, request.supports, folder / "small", verdict);
  Case small = load_case(verdict.shrunk);
  for (auto& entry : small.tensors) entry.second = clone(entry.second);
  EXPECT_EQ(verify(small).status, Status::fail);
  return small;
}

// It zeroes its last row, but only if M is over 16 and K over 256.
fp8check_status wrong_when_large(const fp8check_call& call, const Tampered::Kernel& run) {
  const fp8check_status status = run(call);
  const Shape a = tensor_in(call, "a").shape();
  Tensor out = tensor_in(call, "out");
  for (int64_t j = 1; j <= out.shape()[1] && a[0] > 16 && a[1] > 256; ++j)
    out.set_value(out.size() - j, 1e9);
  return status;
}

TEST(Shrink, KeepsAStepOnlyWhileTheKernelStillFails) {
  Tampered kernel("sm_90", wrong_when_large);
  const Case small = shrunk(kernel, request_for("blockscale", "sm_90", {"131x257x1153"}));
  const Shape lengths = find_operation("blockscale").lengths(small);
  EXPECT_THAT(lengths, ElementsAre(AllOf(Gt(16), Le(32)), 1, AllOf(Gt(256), Le(384))));
}

TEST(Shrink, StaysWithinWhatTheKernelTakes) {
  Tampered kernel("sm_90", wrong_when_large);
  Request request = request_for("blockscale", "sm_90", {"131x256x1152"});
  request.supports.dimensions = {{"M", {1, 40}}, {"N", {128}}, {"K", {128}}};
  const Shape lengths = find_operation("blockscale").lengths(shrunk(kernel, request));
  EXPECT_THAT(lengths, ElementsAre(AllOf(Gt(39), Le(64)), 128, 384));
}

class Shrinking : public OnEachOperation {};

TEST_P(Shrinking, MakesACaseSmaller) {
  Tampered kernel("sm_90", [](const fp8check_call& call, const Tampered::Kernel& run) {
    const fp8check_status status = run(call);
    for (size_t i = 0; i < call.tensor_count; ++i) {
      if (!is_output(call.tensors[i].name)) continue;
      Tensor out = tensor_in(call, call.tensors[i].name);
      for (int64_t j = 0; j < out.size(); ++j) out.set_value(j, 96);
    }
    return status;
  });
  // Some golden shapes are as small as their roundness allows.
  Shape shape = GetParam()->golden_shape();
  for (int64_t& length : shape) length *= 2;
  const Request request =
      request_for(GetParam()->name(), "sm_90", {fmt::to_string(fmt::join(shape, "x"))});
  const auto elements = [](const Case& of) {
    int64_t count = 0;
    for (const auto& [name, tensor] : of.tensors) count += is_output(name) ? 0 : tensor.size();
    return count;
  };
  EXPECT_LE(2 * elements(shrunk(kernel, request)), elements(case_of_kind(request, "realistic")));
}

INSTANTIATE_TEST_SUITE_P(Each, Shrinking, ::testing::ValuesIn(all_operations()), operation_name);

TEST_F(Command, PrintsThePathOfAShrunkCaseThatVerifyFails) {
  std::string arguments = three_cases("wrong");
  arguments.replace(arguments.find("''"), 2, path("small"));
  const std::string said = expect_status(1, arguments + "--json " + path("r.json"));
  const std::string file = report_in("r.json").cases.at(1).shrunk;
  EXPECT_THAT(said, HasSubstr(file));
  EXPECT_THAT(file, HasSubstr("small/blockscale-5x"));
  expect_status(1, "verify " + file);
}

}  // namespace
}  // namespace fp8check::testing::shrink_test
