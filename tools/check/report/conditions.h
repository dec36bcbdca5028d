// When a kernel fails: the simplest rule that tells a run's failures from its passes.
#pragma once

#include <set>

#include "fp8check/report.h"
#include "numerics/names.h"

namespace fp8check {

// A threshold that lies somewhere between two lengths.
struct OpenThreshold {
  std::string dimension;
  int64_t passed, failed;
  std::vector<size_t> cases;  // the failures that a pass is compared with, in Report::cases
};

struct FailureRule {
  std::string text;           // such as "only when K > 1,024"
  std::vector<size_t> cases;  // the failures that it is about, in Report::cases
  std::string fault{};        // that these have, unless they are all the failures
  Names dimensions{};         // that it names
  std::vector<OpenThreshold> open{};
};

// For the failures that are not known ones. None if they are everywhere, or fit no rule better than
// chance would.
std::vector<FailureRule> failure_rules(const Report& report);

// Such as "only when K > 1,024", or "with tail-scale (12 cases) only when K > 1,024".
std::string sentence_of(const FailureRule& rule);

}  // namespace fp8check
