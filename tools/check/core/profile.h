// What `fp8check probe` confirmed of a matrix unit, and what that changes in a verdict.
#pragma once

#include <string>
#include <vector>

#include "fp8check/case.h"
#include "fp8check/report.h"
#include "units/arch.h"

namespace fp8check {

// The unit that replays what was fitted.
Unit unit_with(const ParametricUnit& arithmetic, const std::string& name = "");

// The operands of an instruction.
struct Form {
  Dtype a, b;
  bool scaled = false;  // by e8m0 block scales
  bool operator==(const Form&) const = default;
};

// Of a case of `mma` with a complete contract.
Form form_of(const Case& mma);
std::string describe(const Form& form);

struct ProbedUnit {
  std::string name;         // one of the arch's
  std::vector<Form> forms;  // that it was confirmed on: all FP8, or all of 16 bits
  int64_t confirmed_on;     // dot products
  ParametricUnit arithmetic;
};

struct Profile {
  Profile(const std::string& arch_name, RanOn where, std::string origin,
          std::vector<ProbedUnit> probed);

  RanOn ran_on;        // an emulated profile measured nothing, and changes nothing
  std::string source;  // free text: the GPU, the plug-in or the folder
  std::vector<ProbedUnit> units;
  Arch arch;  // with these units in the place of its own
};

// The arch, as the profile measured it unless that is null. Throws Error if it is for another.
const Arch& arch_with(const Profile* profile, const std::string& name);

// False for a probed unit on operands or an accumulator that it was not confirmed on.
bool is_confirmed_for(const Unit& unit, const Case& mma);

}  // namespace fp8check
