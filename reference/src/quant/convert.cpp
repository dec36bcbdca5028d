// docs/quantizers.md gives the source of each row.
#include "quant/convert.h"

#include <cmath>
#include <map>

#include "numerics/format_traits.h"

namespace fp8check {

Converter converter_of(const Arch& arch, Dtype to) {
  using enum Evidence;
  static const std::map<std::string, Converter> converters{
      // saturates, keeps Inf, Inf in doubt, edge in doubt, NaN as e4m3, NaN as e5m2
      {"sm_89", {true, false, false, false, 0x7F, 0x7F, published}},
      {"sm_90", {true, false, false, false, 0x7F, 0x7F, measured}},
      {"sm_100", {true, false, false, false, 0x7F, 0x7F, published}},
      {"sm_120", {true, false, false, false, 0x7F, 0x7F, published}},
      {"gfx942", {false, false, true, true, 0x80, 0x80, published}},
      {"gfx950", {false, false, true, true, 0, 0, assumed}},
      {"gfx1201", {false, true, true, false, 0xFF, 0xFE, published}},
  };
  const auto found = converters.find(arch.name);
  const bool native = found != converters.end() && (to == arch.e4m3 || to == arch.e5m2);
  return native ? found->second : Converter{};
}

uint32_t Conversion::code(uint64_t input) const {
  if (keeps_bytes()) return input == 0x80 ? 0 : input;  // -0 would become NaN
  const double x = decode(from, input);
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
