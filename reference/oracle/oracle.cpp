#include "oracle/oracle.h"

#include <boost/multiprecision/cpp_int.hpp>
#include <cmath>
#include <cstring>
#include <initializer_list>

#include "fp8check/error.h"

namespace fp8check::oracle {
namespace {

using Integer = boost::multiprecision::number<boost::multiprecision::cpp_int_backend<>,
                                              boost::multiprecision::et_off>;

// Values are counted in units of 2^-kPoint, which divides the product of any two doubles.
constexpr int kPoint = 2 * (1074 + 53);

// Of finite factors.
Integer product(std::initializer_list<double> factors) {
  Integer digits = 1;
  int shift = kPoint;
  bool negative = false;
  for (const double factor : factors) {
    int exponent = 0;
    digits *= static_cast<uint64_t>(std::ldexp(std::frexp(std::abs(factor), &exponent), 53));
    shift += exponent - 53;
    negative = negative != (factor < 0);
  }
  digits <<= shift;
  return negative ? -digits : digits;
}

Integer exactly(double x) { return product({x}); }

struct Sum {
  Integer finite = 0;
  double special = 0;  // Inf or NaN, if the terms give one

  void add(std::initializer_list<double> factors) {
    double kind = 1;
    for (const double x : factors) kind *= std::isfinite(x) && x != 0 ? std::copysign(1, x) : x;
    if (!std::isfinite(kind)) {
      special += kind;
    } else if (kind != 0) {
      finite += product(factors);
    }
  }
};

struct Layout {
  int exponent_bits, fraction_bits, bias;
  double largest;
  bool has_inf, has_negative_zero;

  [[nodiscard]] bool has_sign() const { return fraction_bits > 0; }
  [[nodiscard]] uint32_t magnitudes() const { return 1U << (exponent_bits + fraction_bits); }

  // The value of a code without its sign, as if no code were special.
  [[nodiscard]] double magnitude(uint32_t code) const {
    const int field = static_cast<int>(code >> fraction_bits);
    const double fraction = std::ldexp(code % (1U << fraction_bits), -fraction_bits);
    return field == 0 && has_sign() ? std::ldexp(fraction, 1 - bias)
                                    : std::ldexp(1 + fraction, field - bias);
  }

  // The last code whose magnitude is at most x and finite, or else the first code.
  [[nodiscard]] uint32_t code_below(double x) const {
    uint32_t code = 0;
    for (uint32_t step = magnitudes() / 2; step > 0; step /= 2) {
      if (magnitude(code + step) <= std::min(x, largest)) code += step;
    }
    return code;
  }

  [[nodiscard]] uint32_t nan() const {
    return has_sign() && !has_negative_zero ? magnitudes() : magnitudes() - 1;
  }
};

Layout layout_of(Dtype dtype) {
  switch (dtype) {
    case Dtype::e4m3fn:
      return {4, 3, 7, 448, false, true};
    case Dtype::e5m2:
      return {5, 2, 15, 57344, true, true};
    case Dtype::e4m3fnuz:
      return {4, 3, 8, 240, false, false};
    case Dtype::e5m2fnuz:
      return {5, 2, 16, 57344, false, false};
    case Dtype::e8m0:
      return {8, 0, 127, 0x1p127, false, false};
    case Dtype::f16:
      return {5, 10, 15, 65504, true, true};
    case Dtype::bf16:
      return {8, 7, 127, 0x1.FEp127, true, true};
    case Dtype::f32:
      return {8, 23, 127, 0x1.FFFFFEp127, true, true};
    default:
      throw Error("the oracle rounds only to floating-point formats");
  }
}

uint32_t overflow_code(const Layout& layout, bool negative, Overflow overflow) {
  const uint32_t top = (negative ? layout.magnitudes() : 0) + layout.code_below(layout.largest);
  if (overflow == Overflow::saturate) return top;
  return layout.has_inf ? top + 1 : layout.nan();
}

// The greatest double that is at most x, for an x that is at least 0. It is 0 below 2^-1000.
double double_below(const Integer& x) {
  const int cut = x == 0 ? 0 : static_cast<int>(msb(x)) - 52;
  if (cut + 52 - kPoint < -1000) return 0;
  return std::ldexp(static_cast<double>((x >> cut).convert_to<uint64_t>()), cut - kPoint);
}

uint32_t round(const Layout& layout, bool negative, const Integer& magnitude, Rounding rounding,
               Overflow overflow) {
  uint32_t code = layout.code_below(double_below(magnitude));
  const double low = layout.magnitude(code);
  const double high = layout.magnitude(code + 1);
  if (magnitude > exactly(low)) {
    const Integer middle = exactly((low + high) / 2);
    const bool odd = std::fmod(low / (high - low), 2) == 1;
    const bool nearest = rounding == Rounding::nearest_even || rounding == Rounding::nearest_away;
    const bool tie_goes_up = odd || rounding == Rounding::nearest_away;
    const bool up = nearest ? magnitude > middle || (magnitude == middle && tie_goes_up)
                            : rounding == (negative ? Rounding::down : Rounding::up);
    if (up && high > layout.largest) return overflow_code(layout, negative, overflow);
    if (up) ++code;
  }
  return code + (negative && (code != 0 || layout.has_negative_zero) ? layout.magnitudes() : 0);
}

uint32_t round(Dtype dtype, const Sum& sum, Rounding rounding, Overflow overflow = Overflow::ieee) {
  if (sum.special != 0) return oracle::encode(dtype, sum.special, rounding, overflow);
  return round(layout_of(dtype), sum.finite < 0, abs(sum.finite), rounding, overflow);
}

double element(const Tensor& codes, int64_t row, int64_t k) {
  const bool wide = codes.dtype() == Dtype::f16 || codes.dtype() == Dtype::bf16;
  uint16_t code = 0;
  std::memcpy(&code, codes.data() + row * codes.strides()[0] + k * codes.strides()[1],
              wide ? 2 : 1);
  return oracle::decode(codes.dtype(), code);
}

double scale(const Operand& operand, int64_t row, int64_t k, int64_t group) {
  return operand.scales.at(row / operand.rows_per_scale * operand.groups +
                           (operand.groups == 1 ? 0 : k / group));
}

Sum gemm_sum(const Gemm& gemm, int64_t row, int64_t column) {
  Sum sum;
  for (int64_t k = 0; k < gemm.a.codes.shape()[1]; ++k) {
    sum.add({element(gemm.a.codes, row, k), scale(gemm.a, row, k, gemm.group),
             element(gemm.b.codes, column, k), scale(gemm.b, column, k, gemm.group)});
  }
  if (!gemm.bias.empty() && !gemm.contract.bias_after_round) sum.add({gemm.bias.at(column)});
  return sum;
}

}  // namespace

double decode(Dtype dtype, uint64_t code) {
  if (dtype == Dtype::int8) return static_cast<int8_t>(code);
  if (dtype == Dtype::uint8) return static_cast<uint8_t>(code);
  if (dtype == Dtype::int32) return static_cast<int32_t>(code);
  if (dtype == Dtype::int64) return static_cast<double>(static_cast<int64_t>(code));
  const Layout layout = layout_of(dtype);
  if (code == layout.nan()) return NAN;
  const auto rest = static_cast<uint32_t>(code % layout.magnitudes());
  const double sign = code == rest ? 1 : -1;
  if (layout.magnitude(rest) <= layout.largest) return sign * layout.magnitude(rest);
  return layout.has_inf && layout.magnitude(rest - 1) == layout.largest ? sign * INFINITY : NAN;
}

uint32_t encode(Dtype dtype, double value, Rounding rounding, Overflow overflow) {
  const Layout layout = layout_of(dtype);
  if (std::isnan(value)) return layout.nan();
  if (!layout.has_sign() && value <= 0) {
    return value == 0 && overflow == Overflow::saturate ? 0 : layout.nan();
  }
  if (std::isinf(value)) return overflow_code(layout, value < 0, overflow);
  return round(layout, std::signbit(value), exactly(std::abs(value)), rounding, overflow);
}

uint32_t sum_of_products(Dtype dtype, const std::vector<std::pair<double, double>>& pairs,
                         Rounding rounding) {
  Sum sum;
  for (const auto& [x, y] : pairs) sum.add({x, y});
  return round(dtype, sum, rounding);
}

uint32_t gemm_output(const Gemm& gemm, int64_t row, int64_t column) {
  const GemmContract& contract = gemm.contract;
  const Dtype out = contract.out;
  Sum result = gemm_sum(gemm, row, column);
  if (gemm.result_scale) {
    // What a quotient loses lies thousands of bits below anything that can decide its rounding.
    const Integer by = exactly(*gemm.result_scale);
    const Integer one = exactly(1);
    result.finite = contract.divides ? result.finite * one / by : result.finite * by / one;
  }
  const uint32_t code = round(out, result, contract.rounding, contract.overflow);
  if (gemm.bias.empty() || !gemm.contract.bias_after_round) return code;
  // The late bias is an f32 addition.
  const float sum = static_cast<float>(oracle::decode(out, code)) + gemm.bias.at(column);
  return oracle::encode(out, sum, contract.bias_rounding, contract.overflow);
}

bool within(const Gemm& gemm, int64_t row, int64_t column, double value, double limit) {
  const Sum sum = gemm_sum(gemm, row, column);
  if (sum.special != 0) return std::isnan(sum.special) ? std::isnan(value) : value == sum.special;
  if (!std::isfinite(limit)) return limit > 0;
  return std::isfinite(value) && abs(sum.finite - exactly(value)) <= exactly(limit);
}

}  // namespace fp8check::oracle
