// A kernel's limits, as --supports spells them.
#pragma once

#include "fp8check/case.h"

namespace fp8check {

// A dimension is MULTIPLE, MIN..MAX or MIN..MAX/MULTIPLE, where MAX is a number, another dimension,
// or both, as in "Sk,64". "strided" and "nan" are true or false, "magnitude" is a number, and a
// kind of probe that is waived is false. Throws Error.
Supports parse_supports(const Keys& limits);

// Whether this entry of the limits waives a kind of probe.
bool is_waiver(const std::string& name, const std::string& text);

// The length nearest to this one that one sequence of a batch may have. It may be empty unless the
// range has a minimum or a maximum.
int64_t fit_sequence_length(int64_t length, const Range& range);

// The inverse of parse_supports().
Keys limits_of(const Supports& supports);

}  // namespace fp8check
