// What the tests of the fast paths share.
#pragma once

#include <gtest/gtest.h>

#include <cmath>
#include <string>

#include "fast/simd.h"
#include "fp8check/tensor.h"
#include "numerics/format_traits.h"
#include "numerics/random.h"

namespace fp8check::fast {

// Runs `body` once for each vector target that is compiled in and that this CPU has.
template <class Body>
void on_every_target(Body body) {
  for (const int64_t target : hwy::SupportedAndGeneratedTargets()) {
    SCOPED_TRACE(hwy::TargetName(target));
    hwy::SetSupportedTargetsForTest(target);
    body();
  }
  hwy::SetSupportedTargetsForTest(0);
}

enum class Fill : uint8_t { bell, finite_codes, all_codes, rare_specials, sparse, tiny, few_bits };
constexpr int kFills = 7;

inline uint64_t random_code(Random& random, Dtype dtype, Fill fill) {
  const Format& format = format_of(dtype);
  const uint64_t any = random.bits() >> (64 - format.bits);
  const uint64_t finite = std::isfinite(decode(dtype, any)) ? any : 0;
  if (is_integer(dtype)) return fill == Fill::few_bits ? any % 3 : any;
  switch (fill) {
    case Fill::bell:
      return nearest_code(dtype, random.normal() * 8);
    case Fill::finite_codes:
      return finite;
    case Fill::all_codes:
      return any;
    case Fill::rare_specials:
      return random.below(400) != 0 ? nearest_code(dtype, random.normal())
                                    : nearest_code(dtype, random.sign() * INFINITY);
    case Fill::sparse:
      return random.below(6) == 0 ? finite : 0;
    case Fill::tiny:
      return any & (format.sign_bit() | ((4U << format.fraction_bits) - 1)) & (finite | 1);
    case Fill::few_bits:
      break;
  }
  return nearest_code(dtype, random.between(-2, 2));
}

inline Tensor random_codes(Random& random, Dtype dtype, int64_t rows, int64_t k, Fill fill) {
  Tensor codes(dtype, {rows, k});
  for (int64_t i = 0; i < codes.size(); ++i) codes.set_code(i, random_code(random, dtype, fill));
  return codes;
}

}  // namespace fp8check::fast
