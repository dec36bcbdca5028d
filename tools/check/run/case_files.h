// The commands that write and judge case files, loose or in a golden set (see
// docs/cases.md#golden-files). No file is replaced unless the same command wrote it.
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

// Which tensors have other bits, in how many elements and by how many ULPs; empty if none has.
std::string differences(Case before, Case after);

// `golden check`: of every file, or if a subject is named, of that against its recorded outputs.
Report check_golden(const RunOptions& options, const std::filesystem::path& directory,
                    const Environment& environment);

// regenerate_golden(), for the request's kernel or arch unless that is empty.
std::string recompute_golden(const std::filesystem::path& directory, const Request& request);

struct Recording {
  Report report;
  std::optional<std::string> changes;  // none unless the subject passed
};

// `golden regen` with a subject: on the request's plan, or with no kernel on what is recorded.
Recording record_golden(const RunOptions& options, const std::filesystem::path& directory,
                        const Environment& environment);

}  // namespace fp8check
