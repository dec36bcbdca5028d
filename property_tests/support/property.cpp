#include "support/property.h"

#include <gtest/gtest.h>
#include <rapidcheck.h>
#include <rapidcheck/detail/TestListenerAdapter.h>

#include <cstdlib>
#include <sstream>

namespace fp8check::testing {

void for_all(int cases, const std::function<std::string()>& property) {
  const char* seed = std::getenv("FP8CHECK_TEST_SEED");
  rc::detail::TestParams params;
  params.seed = seed != nullptr ? std::stoull(seed) : 1;
  params.maxSuccess = cases;
  rc::detail::TestListenerAdapter silent;
  const auto result = rc::detail::checkTestable(
      [&] {
        const std::string wrong = property();
        if (!wrong.empty()) RC_FAIL(wrong);
      },
      rc::detail::TestMetadata{}, params, silent);
  if (result.is<rc::detail::SuccessResult>()) return;
  std::ostringstream report;
  rc::detail::printResultMessage(result, report);
  ADD_FAILURE() << report.str() << "\nRepeat with FP8CHECK_TEST_SEED=" << params.seed;
}

int64_t draw(int64_t low, int64_t high) {
  return *rc::gen::resize(rc::kNominalSize, rc::gen::inRange(low, high + 1));
}

}  // namespace fp8check::testing
