// Report::to_json() writes what this reads.
#pragma once

#include <string_view>

#include "fp8check/report.h"

namespace fp8check {

// A field that an earlier release did not write keeps its default. If another release wrote the
// report, `versions` names it as "fp8check". Throws an Error that names the field.
Report parse_report(std::string_view json);

}  // namespace fp8check
