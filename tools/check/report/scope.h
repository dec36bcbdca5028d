// What a report covers and what it does not, in words.
#pragma once

#include <map>
#include <string>
#include <utility>
#include <vector>

#include "fp8check/report.h"

namespace fp8check {

// The number of cases in which each kind of probe, or "strided", was refused.
std::map<std::string, size_t> count_refusals(const Report& report);

// The level, shapes and limits; the contract; and what the kernel refused. Each has a label, and
// those with nothing to say are left out.
std::vector<std::pair<std::string, std::string>> scope_lines(const Report& report);

// How tight a pass by `bound` is, over these cases.
std::string margin_of(const std::vector<const Verdict*>& passed);

}  // namespace fp8check
