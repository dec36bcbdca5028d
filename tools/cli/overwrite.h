// Which files a command may replace: only fp8check's own earlier ones. Each function throws an
// Error that names the file, and passes one that is absent or empty.
#pragma once

#include <filesystem>

#include "options.h"

namespace fp8check::cli {

void check_report_path(const std::filesystem::path& path, const Options& options);
void check_summary_path(const std::filesystem::path& path, const Options& options);
void check_profile_path(const std::filesystem::path& path);

// For `reference`, which may also fill in its input.
void check_reference_path(const std::filesystem::path& path, const std::filesystem::path& input);

// For `gen`. Returns the case that would be replaced.
std::optional<Case> check_generated_path(const std::filesystem::path& path);

}  // namespace fp8check::cli
