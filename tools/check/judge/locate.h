// Where the wrong elements of a failure lie.
#pragma once

#include "fp8check/case.h"
#include "fp8check/report.h"

namespace fp8check {

// Drops the maps with no wrong element, and gives those of a whole output its shape.
void fit_maps(const Case& judged, Verdict& verdict);

// Puts the first map into words.
void locate(const Case& judged, Verdict& verdict);

// Brings the maps and the histogram to the size that a report keeps.
void condense(Verdict& verdict);

}  // namespace fp8check
