// Checking every row of tuning tables, and joining the reports of shards.
#pragma once

#include "python_side.h"

namespace fp8check::cli {

Report sweep(const Options& given, PythonSide& python);
Report merge(const Options& options);

// Runs the sweep's shards on the cluster that --ray names, and merges them.
Report sweep_on_ray(const Options& options, PythonSide& python);

// sweep --list
void list_sweep(const Options& given);

}  // namespace fp8check::cli
