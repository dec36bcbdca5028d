// For GoogleTest:  EXPECT_THAT(fp8check::check(request, subject), fp8check::Passes());
#pragma once

#include <gtest/gtest.h>

#include <ostream>

#include "fp8check/check.h"

namespace fp8check {

class PassesMatcher {
 public:
  using is_gtest_matcher = void;

  static bool MatchAndExplain(const Report& report, std::ostream* /*explanation*/) {
    return report.status() == Status::pass;
  }
  static bool MatchAndExplain(const Verdict& verdict, std::ostream* /*explanation*/) {
    return verdict.status == Status::pass;
  }
  static void DescribeTo(std::ostream* out) { *out << "passes"; }
  static void DescribeNegationTo(std::ostream* out) { *out << "does not pass"; }
};

/// Matches a Report or a Verdict that is a pass, and not one that was skipped or not run.
inline PassesMatcher Passes() { return {}; }

/// A failed expectation prints the report.
inline void PrintTo(const Report& report, std::ostream* out) { *out << '\n' << report.to_text(); }

inline void PrintTo(const Verdict& verdict, std::ostream* out) {
  Report report;
  report.cases = {verdict};
  PrintTo(report, out);
}

}  // namespace fp8check
