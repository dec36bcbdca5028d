#include "faults/cast_faults.h"

#include <algorithm>
#include <cmath>

#include "faults/mutant.h"
#include "numerics/format_traits.h"

namespace fp8check {

bool same_code(Dtype dtype, uint64_t first, uint64_t second) {
  return first == second || (std::isnan(decode(dtype, first)) && std::isnan(decode(dtype, second)));
}

std::vector<CastFault> cast_faults(Dtype out) {
  using enum Rounding;
  const Format& format = format_of(out);
  const double least_normal = pow2(format.min_exponent());
  const int bits = format.fraction_bits;
  const uint32_t sign = format.sign_bit();
  const auto cast = [out](double x, Rounding rounding = nearest_even) {
    return encode(out, x, rounding, Overflow::ieee);
  };
  const auto tie_down = [=](double x) { return cast(x * (1 - 0x1p-40)); };

  std::vector<CastFault> faults;
  const auto add = [&](const char* kind, const char* how, const auto& code) {
    faults.push_back(
        {kind, how, [code](double x, double limit) { return code(std::clamp(x, -limit, limit)); }});
  };
  add("ties-away", "ties go away from zero", [=](double x) { return cast(x, nearest_away); });
  add("truncation", "it truncates", [=](double x) { return cast(x, toward_zero); });
  add("ties-toward-zero", "ties go toward zero", tie_down);
  add("ties-up", "ties go up",
      [=](double x) { return x > 0 ? cast(x, nearest_away) : tie_down(x); });
  add("ties-away", "subnormal ties go away from zero",
      [=](double x) { return cast(x, std::abs(x) < least_normal ? nearest_away : nearest_even); });
  add("truncation", "subnormals are truncated",
      [=](double x) { return cast(x, std::abs(x) < least_normal ? toward_zero : nearest_even); });
  add("carry-lost", "rounding never reaches the next binade", [=](double x) {
    const uint32_t cut = cast(x, toward_zero);
    return (cast(x) ^ cut) >> bits != 0 ? cut : cast(x);
  });

  const char* kind = "double-round";
  if (is_fp8(out)) {
    add(kind, "it rounds to f16 first", [=](double x) { return cast(round_to(Dtype::f16, x)); });
    add(kind, "it rounds to bf16 first", [=](double x) { return cast(round_to(Dtype::bf16, x)); });
  }
  add(kind, "only 8 bits below the last count", [=](double x) {
    const double step = ulp_at(out, x) / 256;
    return cast(std::isinf(x) ? x : std::trunc(x / step) * step);
  });
  add(kind, "subnormals are first rounded as if normal", [=](double x) {
    if (x == 0 || std::isinf(x)) return cast(x);
    const double step = pow2(exponent_of(x) - bits);
    return cast(std::nearbyint(x / step) * step);
  });

  kind = "flush-subnormal";
  const auto zero_under = [=](double least) {
    return [=](double x) { return cast(std::abs(x) < least ? x * 0 : x); };
  };
  add(kind, "values under the least normal become zero", zero_under(least_normal));
  add(kind, "subnormal results become zero", zero_under(least_normal * (1 - pow2(-bits - 1))));
  add(kind, "values under the least subnormal become zero", zero_under(least_normal * pow2(-bits)));

  if (format.specials == Specials::fnuz) {
    add("fnuz-negative-zero", "a zero keeps its sign bit, which makes it NaN",
        [=](double x) { return cast(x) == 0 && std::signbit(x) ? sign : cast(x); });
  } else {
    add("zero-sign-lost", "every zero is positive",
        [=](double x) { return cast(x) == sign ? 0 : cast(x); });
    add("zero-sign-lost", "an input of -0 gives +0", [=](double x) { return cast(x + 0); });
  }

  faults.push_back({"no-saturate", "it does not clamp", [=](double x, double) { return cast(x); }});
  faults.push_back({"no-saturate", "it clamps only from above",
                    [=](double x, double limit) { return cast(std::min(x, limit)); }});
  faults.push_back({"range-wrong", "it clamps one code too low", [=](double x, double limit) {
                      const double low = decode(out, cast(std::min(limit, largest(out))) - 1);
                      return cast(std::clamp(x, -low, low));
                    }});
  if (const Dtype sibling = sibling_of(out); sibling != out) {
    faults.push_back({"fn-fnuz-swap", "it encodes as " + std::string(name_of(sibling)),
                      [sibling](double x, double limit) {
                        if (std::isfinite(limit)) limit = largest(sibling);
                        return nearest_code(sibling, std::clamp(x, -limit, limit));
                      }});
  }
  return faults;
}

}  // namespace fp8check
