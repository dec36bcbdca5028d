// Getting a unit's results: from a kernel, or from files.
#pragma once

#include <filesystem>
#include <string>

#include "core/profile.h"
#include "fp8check/check.h"
#include "numerics/names.h"

namespace fp8check {

// Cases of `mma` with their outputs, all from one unit and all FP8 or all of 16 bits.
struct UnitResults {
  std::string unit;
  std::vector<Form> forms;
  std::vector<Case> cases;
};

struct ArchResults {
  std::string arch;
  RanOn ran_on;
  std::string source;
  std::vector<UnitResults> units;
  Names left_out;  // each with its reason
};

// Leaves the outputs in the case, however they are judged. Throws Unavailable if there are none, or
// if they do not repeat.
RanOn run_for_outputs(Subject& subject, Case& made, const Supports& supports);

// Of each floating-point instruction that the request's keys allow. Throws Unavailable.
ArchResults sample_subject(Subject& subject, const Request& request);

// Of files, or folders of them. `settings` override their metadata. Throws Error or Unavailable.
ArchResults sample_files(const Names& paths, const Keys& settings);

// Runs sums of one term, which every unit gets right. Returns the first thing that is misplaced,
// or nothing. Throws Unavailable if the kernel does not run.
std::string misplaced_lanes(Subject& subject, const Case& contract, const Supports& supports);

}  // namespace fp8check
