// `fp8check probe`: from a matrix unit's results to its profile.
#pragma once

#include "identify/samples.h"
#include "run/options.h"

namespace fp8check {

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
