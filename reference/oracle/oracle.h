// Slow, exact arithmetic to check the models against. It reads their data types and calls none of
// their code.
#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "attention/attention.h"
#include "gemm/gemm.h"

namespace fp8check::oracle {

double decode(Dtype dtype, uint64_t code);

// Searches the format's codes for the two around `value`. A NaN result is one of its NaN codes.
uint32_t encode(Dtype dtype, double value, Rounding rounding, Overflow overflow);

// The sum of x*y over the pairs, rounded once with IEEE overflow. An exact zero is +0.
uint32_t sum_of_products(Dtype dtype, const std::vector<std::pair<double, double>>& pairs,
                         Rounding rounding);

// One element's correctly rounded output code, with the bias where the contract puts it.
uint32_t gemm_output(const Gemm& gemm, int64_t row, int64_t column);

// Whether `value` is at most `limit` from the element's exact sum before output rounding. A sum
// that is Inf or NaN matches only itself.
bool within(const Gemm& gemm, int64_t row, int64_t column, double value, double limit);

// The code of x / scale in `out`, saturated, after roundings to f32 and then to `through`.
uint32_t quotient(double x, double scale, Dtype through, Dtype out);

// Row `row` of [B, Sq, Hq], from 160-bit arithmetic. With `cast_weights`, each weight is rounded as
// the contract says, against the row's maximum. The inputs are finite.
std::vector<double> attention_row(const Attention& attention, int64_t row, bool cast_weights);

}  // namespace fp8check::oracle
