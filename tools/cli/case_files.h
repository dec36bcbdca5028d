// The commands that write case files, and that judge them.
#pragma once

#include "python_side.h"

namespace fp8check::cli {

void generate(Options options);                                  // gen
void fill_in(const Options& options);                            // reference
Report check_files(const Options& options, PythonSide& python);  // verify and run

}  // namespace fp8check::cli
