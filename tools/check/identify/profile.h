// What `fp8check probe` confirmed, as it is stored and as it is put to use.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "fp8check/case.h"
#include "fp8check/report.h"
#include "units/arch.h"

namespace fp8check {

// As it is without a profile.
const Arch& built_in_arch(const std::string& name);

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
  std::string arch;
  RanOn ran_on;        // an emulated profile measured nothing, and changes nothing
  std::string source;  // free text: the GPU, the plug-in or the folder
  std::vector<ProbedUnit> units;
};

std::string to_json(const Profile& profile);

// Both throw Error for anything but what to_json() writes, in any layout.
Profile parse_profile(std::string_view text);
Profile load_profile(const std::filesystem::path& file);

// Replaces the profile of the whole process. Nothing may be running meanwhile.
void use_profile(const Profile& profile);
void use_no_profile();

// Throws Error if a profile for another arch is in use.
void expect_no_other_profile(const std::string& arch);

// False for a probed unit on operands or an accumulator that it was not confirmed on.
bool is_confirmed_for(const Unit& unit, const Case& mma);

// A profile's unit may lose more than probes and bounds allow for. A failure that it could explain
// becomes a pass if the unit gives every bit, and is otherwise not judged.
void allow_for_weak_unit(const Case& judged, Verdict& verdict);

}  // namespace fp8check
