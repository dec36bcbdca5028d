// The GPUs, as data.
#pragma once

#include <string>
#include <vector>

#include "units/unit.h"

namespace fp8check {

struct Arch {
  std::string name;
  std::vector<std::string> products;  // other names that users may give
  Dtype e4m3;                         // its native FP8 formats
  Dtype e5m2;
  // The units for each kind of operand, fastest first.
  std::vector<Unit> fp8;
  std::vector<Unit> half;  // f16 and bf16
  std::vector<Unit> int8;
  bool scales_in_unit;  // whether its fastest FP8 unit can apply e8m0 block scales
};

const std::vector<Arch>& all_archs();

// The same, as they are without a profile.
const std::vector<Arch>& built_in_archs();

// Puts `changed` in the place of the arch of its name. No other thread may be using that arch.
void replace_arch(const Arch& changed);

// Takes product names and spellings such as sm90 and sm_90a. Throws Error.
const Arch& find_arch(std::string_view name);

// The arch's units that multiply these formats, fastest first; none if it has no such instruction.
std::vector<Unit> units_for(const Arch& arch, Dtype a, Dtype b);

// The two ends of what a legal unit may be. They stand in for one whose arithmetic is unknown.
const Unit& narrow_stand_in();
const Unit& exact_stand_in();

}  // namespace fp8check
