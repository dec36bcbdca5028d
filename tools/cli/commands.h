#pragma once

#include <string>
#include <vector>

#include "python_side.h"

namespace fp8check::cli {

// The whole command, with the program's name first. Returns the exit status.
int run_command(const std::vector<std::string>& arguments, PythonSide& python);

}  // namespace fp8check::cli
