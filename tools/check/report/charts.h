// The pictures of the HTML report. They hold numbers alone, and no text from a case.
#pragma once

#include <string>
#include <vector>

#include "fp8check/report.h"

namespace fp8check {

// Each is a <figure> with an inline SVG, or empty if there is nothing to show.
std::string draw_error_map(const ErrorMap& map);
std::string draw_histogram(const std::vector<int64_t>& ulp_histogram);

}  // namespace fp8check
