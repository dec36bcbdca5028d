// The call on other data is judged too, so that data must be fair to every right kernel.
#include "core/contract.h"
#include "faults/model.h"
#include "run/case_runner.h"
#include "tools/each_operation.h"

namespace fp8check::testing::priming_test {
namespace {

class Priming : public OnEachOperation {};

void expect_right_kernels_to_pass(const Operation& operation, int kernels) {
  int passed = 0;
  for (int i = 0; i < kernels; ++i) {
    Random random = Random(7).fork(i);
    const CpuKernel kernel = operation.faults().right_kernel(operation, random.fork(0));
    const std::vector<PlannedCase> cases = plan(kernel.request);
    for (int drawn = 0; drawn < 4; ++drawn) {
      Case priming =
          priming_inputs(with_blank_outputs(cases[random.below(std::ssize(cases))].make()));
      kernel.run(priming);
      const Verdict verdict = verify(priming);
      EXPECT_NE(verdict.status, Status::fail) << kernel.description << '\n' << text_of(verdict);
      passed += verdict.status == Status::pass ? 1 : 0;
    }
  }
  EXPECT_GT(passed, kernels);
}

TEST_P(Priming, PassesRightKernels) { expect_right_kernels_to_pass(*GetParam(), 6); }

class SlowPriming : public OnEachOperation {};

TEST_P(SlowPriming, PassesRightKernels) { expect_right_kernels_to_pass(*GetParam(), 250); }

INSTANTIATE_TEST_SUITE_P(Selftest, Priming, ::testing::ValuesIn(all_operations()), operation_name);
INSTANTIATE_TEST_SUITE_P(Selftest, SlowPriming, ::testing::ValuesIn(all_operations()),
                         operation_name);

}  // namespace
}  // namespace fp8check::testing::priming_test
