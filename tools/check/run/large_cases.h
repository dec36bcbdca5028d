// Leaving the large cases of the covering design out of a run that cannot afford them.
#pragma once

#include "fp8check/case.h"
#include "numerics/names.h"

namespace fp8check {

// What limits the run. Each of the last two is also short of the host's memory.
enum class Scarce : uint8_t { memory, emulation_time, file_space };

// Takes them out of the request's plan, and returns their names, the smallest first.
Names leave_out_large_cases(const Request& request, Scarce scarce, std::vector<PlannedCase>& cases);

// A failure takes many times as long as a pass, since it is diagnosed. So once enough covering
// cases of one kind of probe have failed, those of that kind are not run that are nearly sure to
// fail too. The others still are, so that one fault does not hide another.
class FailureBudget {
 public:
  FailureBudget(const Request& request, const std::vector<PlannedCase>& cases);

  [[nodiscard]] bool allows(const PlannedCase& planned) const;
  void note(const PlannedCase& planned, bool failed);

 private:
  std::map<std::string, double> shares_;  // of its kind's budget, by the name of each case
  std::map<std::string, double> spent_;   // by kind
  // For a kind at one octave or remainder of a dimension: its failures, less eight for each pass.
  std::map<std::string, int> evidence_;
};

}  // namespace fp8check
