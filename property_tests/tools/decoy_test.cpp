// The call on other data is judged too, so that data must be fair to every right kernel.
#include "run/decoy.h"

#include "contract.h"
#include "tools/each_operation.h"

namespace fp8check::testing {
namespace {

class Decoy : public OnEachOperation {};

void expect_right_kernels_to_pass(const Operation& operation, int kernels) {
  int passed = 0;
  for (int i = 0; i < kernels; ++i) {
    Random random = Random(7).fork(i);
    const std::optional<Specimen> kernel = operation.legal_kernel(random.fork(0));
    if (!kernel) continue;
    const std::vector<PlannedCase> cases = plan(kernel->request);
    for (int drawn = 0; drawn < 4; ++drawn) {
      Case decoy = decoy_of(with_blank_outputs(cases[random.below(std::ssize(cases))].make()));
      kernel->run(decoy);
      const Verdict verdict = verify(decoy);
      EXPECT_NE(verdict.status, Status::fail) << kernel->how << '\n' << text_of(verdict);
      passed += verdict.status == Status::pass ? 1 : 0;
    }
  }
  EXPECT_GT(passed, kernels);
}

TEST_P(Decoy, PassesRightKernels) { expect_right_kernels_to_pass(*GetParam(), 6); }

class SlowDecoy : public OnEachOperation {};

TEST_P(SlowDecoy, PassesRightKernels) { expect_right_kernels_to_pass(*GetParam(), 250); }

INSTANTIATE_TEST_SUITE_P(Selftest, Decoy, ::testing::ValuesIn(all_operations()), operation_name);
INSTANTIATE_TEST_SUITE_P(Selftest, SlowDecoy, ::testing::ValuesIn(all_operations()),
                         operation_name);

}  // namespace
}  // namespace fp8check::testing
