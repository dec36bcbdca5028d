// A report as a file for other programs: JSON, JUnit, Markdown and HTML. See docs/ci.md.
#pragma once

#include <string_view>

#include "fp8check/report.h"

namespace fp8check {

// Reads what Report::to_json() wrote. A field that an earlier release did not write keeps its
// default. If another release wrote the report, `versions` names it as "fp8check". Throws an Error
// that names the field.
Report parse_report(std::string_view json);

std::string to_junit(const Report& report);
bool is_junit_report(std::string_view text);

// GitHub's Markdown, well within the megabyte that a job summary may have.
std::string to_markdown(const Report& report);

// One page that runs no script and loads nothing.
std::string to_html(const Report& report);
bool is_html_report(std::string_view text);

// The page's pictures, which hold numbers alone, and no text from a case. Each is a <figure> with
// an inline SVG, or empty if there is nothing to show.
std::string draw_error_map(const ErrorMap& map);
std::string draw_histogram(const std::vector<int64_t>& ulp_histogram);

// Tables of passes and failures by octave, for the pairs of dimensions that vary most, and first
// for those that are `named`. They too hold no text from a case.
std::string draw_shape_maps(const Report& report, const std::vector<std::string>& named);

}  // namespace fp8check
