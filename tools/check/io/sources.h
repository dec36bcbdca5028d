// The files that a report's verdicts depend on, by which `merge` tells one build from another.
#pragma once

#include <filesystem>

#include "fp8check/report.h"

namespace fp8check {

// Does nothing if the name is there already, or if the file cannot be read.
void add_source(SourceFiles& sources, const std::string& name, const std::filesystem::path& path);

// For a table, whose contents are checked, or a case file or folder, which is only named.
void add_input(SourceFiles& sources, const std::filesystem::path& path, bool is_table);
bool is_input(const std::string& name);

// Adds the shared libraries that this process has loaded from the folder of `kernel_file` or from
// the working directory. Those that the system, pip or conda installed, and those in caches, are
// left out.
void add_loaded_libraries(SourceFiles& sources, const std::filesystem::path& kernel_file);

// Whether the file is on this machine, with other contents.
bool has_changed(const SourceFile& source);

}  // namespace fp8check
