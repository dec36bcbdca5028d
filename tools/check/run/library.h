// A plug-in's shared library, in this process.
#pragma once

#include <filesystem>

#include "run/kernel_host.h"

namespace fp8check {

// Both throw Error. The library stays loaded: GPU runtimes do not survive being unloaded.
const fp8check_plugin& load_plugin(const std::filesystem::path& library);
void check_complete(const fp8check_plugin& plugin);

// The main function of a library's worker.
void serve_library(const std::filesystem::path& library);

}  // namespace fp8check
