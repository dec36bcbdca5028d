// `fp8check probe`: from a matrix unit's results to its profile.
#pragma once

#include "core/profile.h"
#include "run/options.h"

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

// Of each floating-point instruction that the request's keys allow. Throws Unavailable.
ArchResults sample_subject(Subject& subject, const Request& request);

// Of files, or folders of them. `settings` override their metadata. Throws Error or Unavailable.
ArchResults sample_files(const Names& paths, const Keys& settings);

// From the files if there are any, and otherwise from the subject. `out` is where the profile is to
// go, and is checked first. Throws Error or Unavailable.
ArchResults gather_results(const RunOptions& options, const Names& files, const std::string& out,
                           const Environment& environment);

// Fits each unit, and writes those that are confirmed to `out`. `say` is given the account as it
// grows. Returns whether all were confirmed.
using TextSink = std::function<void(const std::string&)>;
bool write_profile(const ArchResults& samples, bool from_subject, const std::string& out,
                   const TextSink& say);

}  // namespace fp8check
