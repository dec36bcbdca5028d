// Choosing shapes within what a kernel takes.
#pragma once

#include "core/operation.h"

namespace fp8check {

// For a case that the contract does not oblige a kernel to take.
void make_optional(Probe& probe, const std::string& why);

// The kinds of probe that `supports` can waive for this kernel, arch and contract.
Names probe_kinds(const Request& request);

Level parse_level(const std::string& name);  // throws Error
std::string name_of(Level level);

// Why a case with a batch is optional.
constexpr const char* kBatchIsOptional =
    "this case has a batch; if the kernel takes only matrices, say "
    "supports={\"B\": range(1, 2)} or --supports B=1..1";

// The least length in `range` that is at least `length`, or else the greatest.
int64_t fit_length(int64_t length, const Range& range);

// The range's lengths that are also multiples of `multiple`. Throws Error if there are none.
Range narrowed(Range range, int64_t multiple);

// The shape with each length fitted to its dimension's range. It may lack the first dimensions.
Shape fit_shape(Shape shape, const Names& dimensions, const Supports& supports);

}  // namespace fp8check
