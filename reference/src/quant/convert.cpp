#include "quant/convert.h"

#include <cmath>

#include "numerics/format_traits.h"

namespace fp8check {

Converter converter_of(const Arch& arch, Dtype to) {
  return to == arch.e4m3 || to == arch.e5m2 ? arch.converter : Converter{};
}

uint32_t Conversion::code(uint64_t input) const {
  if (keeps_bytes()) return input == 0x80 ? 0 : input;  // -0 would become NaN
  return code_of_value(decode(from, input));
}

uint32_t Conversion::code_of_value(double x) const {
  const uint32_t nan = format_of(to).fraction_bits == 3 ? converter.e4m3_nan : converter.e5m2_nan;
  if (std::isnan(x) && nan != 0) return nan;
  const bool saturating = saturate && !(std::isinf(x) && converter.keeps_inf);
  return encode(to, x, Rounding::nearest_even, saturating ? Overflow::saturate : Overflow::ieee);
}

LegalCodes Conversion::legal_codes(uint64_t input) const {
  const uint32_t expected = code(input);
  const double x = decode(from, input);
  if (keeps_bytes()) return {expected, expected, expected, std::isnan(x)};
  const bool in_doubt = saturate ? converter.inf_in_doubt && std::isinf(x)
                                 : converter.edge_in_doubt && std::abs(x) > largest(to) &&
                                       std::isfinite(decode(to, expected));
  if (!in_doubt) return {expected, expected, expected, false};
  const uint32_t end = encode(to, x, Rounding::nearest_even, Overflow::saturate);
  const uint32_t beyond = nearest_code(to, std::copysign(INFINITY, x));
  if (std::isnan(decode(to, beyond))) return {expected, end, end, true};
  return {expected, x < 0 ? beyond : end, x < 0 ? end : beyond, false};
}

}  // namespace fp8check
