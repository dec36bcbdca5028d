// Reports for CI systems: see docs/ci.md.
#pragma once

#include <string>

#include "fp8check/report.h"

namespace fp8check {

std::string to_junit(const Report& report);
bool is_junit_report(std::string_view text);

// GitHub's Markdown, well within the megabyte that a job summary may have.
std::string to_markdown(const Report& report);

}  // namespace fp8check
