// What each kind of fault means, and what to do about it.
#pragma once

#include <string_view>

namespace fp8check {

struct Advice {
  std::string_view wrong;   // a clause, such as "a cast truncates where it should round"
  std::string_view remedy;  // whole sentences
};

// Both are empty for a name that is no FaultKind's, as a later release's report may have.
Advice advice_for(std::string_view kind);

}  // namespace fp8check
