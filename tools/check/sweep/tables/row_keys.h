// What the kernel of a row in one of aiter's tables does beyond the default contract.
#pragma once

#include <string>

#include "core/operation.h"

namespace fp8check {

// `row` has the row's cells by column, and the kind of its table as "table", as TuningRow::tuning
// does. `out_dtype` is that of the call, such as "bf16". A row of another library gives no keys.
Keys aiter_row_keys(const Keys& row, const std::string& arch, const std::string& out_dtype);

// The slices of K that the row's kernel adds atomically in the output's type.
int64_t atomic_splits_of(const Keys& row);

}  // namespace fp8check
