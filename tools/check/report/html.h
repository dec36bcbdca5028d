#pragma once

#include <string>

#include "fp8check/report.h"

namespace fp8check {

// One page that runs no script and loads nothing.
std::string to_html(const Report& report);
bool is_html_report(std::string_view text);

}  // namespace fp8check
