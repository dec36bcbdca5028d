#pragma once

#include <string>
#include <vector>

namespace fp8check::cli {

// The whole command, with the program's name first. Returns the exit status.
int run_command(const std::vector<std::string>& arguments);

}  // namespace fp8check::cli
