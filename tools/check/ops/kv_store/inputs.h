// Reading a case of `paged-store`.
#pragma once

#include "attention/paged_store.h"
#include "core/operation.h"

namespace fp8check {

// Throws Error unless each slot is within the cache, and no two are the same.
void check_slots(const Case& from);

// The stores of "k" and of "v".
std::map<std::string, Store> read_stores(const Case& from);

inline std::string output_of(const std::string& operand) { return "out_" + operand + "_cache"; }

}  // namespace fp8check
