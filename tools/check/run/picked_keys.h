// The keys of the kernel that a library picks at one shape. A row of aiter's table may split K in
// bf16, for one, and that must loosen the cases at its shape and no others.
#pragma once

#include "core/operation.h"
#include "fp8check/check.h"

namespace fp8check {

// Whether a key says only how outputs are judged, and so asks nothing of a kernel.
bool is_only_judged(const Key& key);

// What the subject says of the kernel that it picks for a complete contract and a tuning row. It is
// empty for all but some adapters. Throws Error for a key that is not only judged.
Keys picked_keys(const Subject& subject, const Case& contract, const Shape& shape);

// The same, for a case with inputs.
Keys picked_keys(const Subject& subject, Case inputs);

// Gives a case those that were not stated: by the request, or else by the file that it came from. A
// planned case is made anew under them. Returns a note for its verdict, which is empty if nothing
// changed, and warns once of each set of keys.
std::string take_picked_keys(const Subject& subject, const Request& request, Case& inputs,
                             Names& warnings);

}  // namespace fp8check
