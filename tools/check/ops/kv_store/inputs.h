// Reading a case of `paged-store`.
#pragma once

#include "attention/paged_store.h"
#include "core/operation.h"

namespace fp8check {

// The stores of "k" and of "v". Throws Error.
std::map<std::string, Store> read_stores(const Case& from);

inline std::string output_of(const std::string& operand) { return "out_" + operand + "_cache"; }

}  // namespace fp8check
