// Getting a unit's results: from a kernel, or from files.
#pragma once

#include <filesystem>

#include "fp8check/check.h"
#include "identify/profile.h"
#include "numerics/names.h"

namespace fp8check {

// Cases of `mma` with their outputs, all from one unit and all FP8 or all of 16 bits.
struct Sample {
  std::string unit;
  std::vector<Form> forms;
  std::vector<Case> cases;
};

struct Samples {
  std::string arch;
  RanOn ran_on;
  std::string source;
  std::vector<Sample> units;
  Names left_out;  // each with its reason
};

// Leaves the outputs in the case, however they are judged. Throws Unavailable if there are none, or
// if they do not repeat.
RanOn run_for_outputs(Subject& subject, Case& made, const Supports& supports);

// Of each floating-point instruction that the request's keys allow. Throws Unavailable.
Samples sample_subject(Subject& subject, const Request& request);

// Of files, or folders of them. `settings` override their metadata. Throws Error or Unavailable.
Samples sample_files(const Names& paths, const Keys& settings);

}  // namespace fp8check
