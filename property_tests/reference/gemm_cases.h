// GEMMs, units and schedules with which to attack the bounds.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "gemm/gemm.h"
#include "numerics/random.h"

namespace fp8check::testing {

// A 1x1 GEMM with scales of 1 and f32 output. The values must be exact in the format.
Gemm dot_product(Dtype dtype, const std::vector<double>& a, const std::vector<double>& b);

// The same scale for b throughout, and these for a: one for all K, or one for each `group`.
void set_scales(Gemm& gemm, int64_t group, const std::vector<float>& a_scales, float b_scale = 1);

// Inside a property: any contract, with ordinary or adversarial data.
Gemm draw_gemm(int64_t m = 1, int64_t n = 1);

// Inside a property: a 1x1 GEMM of few-bit values, on either side of the limits of exactness.
Gemm draw_nearly_exact_gemm();

// Anything that sums a run of products, with more kinds than Unit has.
struct AnyUnit {
  std::string name;
  bool narrow;
  std::function<float(const Row& a, const Row& b, int64_t k, float c)> sum;
};

AnyUnit any_unit(const Unit& unit);

// Every arch's unit for the format, and others at the edge of what is legal.
std::vector<AnyUnit> legal_units(Dtype dtype);

// Element (0,0) under a random legal schedule, which shares no code with Schedule: uneven slices
// and runs, added in any order, in f32 or f64.
double legal_sum(const Gemm& gemm, const AnyUnit& unit, Random& random);

// The same with no matrix unit: operands are scaled in f32 first. False if one is not an f32 that
// keeps its precision.
bool can_dequantize(const Gemm& gemm);
double dequantized_sum(const Gemm& gemm, Random& random);

std::string describe_case(const Gemm& gemm);

}  // namespace fp8check::testing
