// Writing case files, and judging them. No file is replaced unless the same command wrote it.
#pragma once

#include "run/options.h"

namespace fp8check {

// `gen` and `reference`. Each returns what it has to say. `progress` hears of each case's start.
using ProgressObserver = std::function<void(size_t done, size_t total, const std::string& name)>;
std::string generate(RunOptions options, const std::filesystem::path& folder,
                     const ProgressObserver& progress);
std::string fill_in(const Request& request, const std::filesystem::path& input,
                    const std::filesystem::path& output);

// `run` if it `runs`, and otherwise `verify`. The paths are of files, or of folders of them.
Report check_files(const RunOptions& options, const Names& paths, bool runs,
                   const Environment& environment);

}  // namespace fp8check
