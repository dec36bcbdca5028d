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

// Subject::run(), with those of them that were not stated: by the request, or else by the case's
// file. A planned case is made anew under them. Its verdict notes them, and each set of keys adds
// one warning.
Verdict run_with_picked_keys(Subject& subject, const Request& request, Case& inputs,
                             const Supports& supports, Names& warnings);

}  // namespace fp8check
