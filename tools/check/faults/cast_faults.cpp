#include "faults/cast_faults.h"

#include <algorithm>
#include <cmath>

#include "numerics/format_traits.h"

namespace fp8check {

double as_normal(Dtype dtype, uint64_t code) {
  const Format& format = format_of(dtype);
  const uint64_t magnitude = code & ~uint64_t{format.sign_bit()};
  const uint64_t one = uint64_t{1} << format.fraction_bits;
  return (magnitude == code ? 1 : -1) * static_cast<double>(one + magnitude % one) *
         pow2(static_cast<int>(magnitude / one) - format.bias - format.fraction_bits);
}

Faults<Cast> cast_faults(Dtype out) {
  using enum FaultKind;
  using enum Rounding;
  const Format& format = format_of(out);
  const double least_normal = pow2(format.min_exponent());
  const int bits = format.fraction_bits;
  const uint32_t sign = format.sign_bit();
  const auto cast = [out](double x, Rounding rounding = nearest_even) {
    return encode(out, x, rounding, Overflow::ieee);
  };
  const auto tie_down = [=](double x) { return cast(x * (1 - 0x1p-40)); };

  Faults<Cast> faults;
  const auto add_whole = [&](FaultKind kind, const char* id, const std::string& description,
                             const Cast& code) {
    faults.emplace_back(kind, id, description, [code](Cast& own) { own = code; });
  };
  const auto add = [&](FaultKind kind, const char* id, const char* description,
                       const std::function<uint32_t(double)>& code) {
    add_whole(kind, id, description,
              [code](double x, double limit) { return code(std::clamp(x, -limit, limit)); });
  };
  add(ties_away, "all", "ties go away from zero", [=](double x) { return cast(x, nearest_away); });
  add(truncation, "all", "it truncates", [=](double x) { return cast(x, toward_zero); });
  add(ties_toward_zero, "all", "ties go toward zero", tie_down);
  add(ties_up, "all", "ties go up",
      [=](double x) { return x > 0 ? cast(x, nearest_away) : tie_down(x); });
  add(ties_away, "subnormals", "subnormal ties go away from zero",
      [=](double x) { return cast(x, std::abs(x) < least_normal ? nearest_away : nearest_even); });
  add(truncation, "subnormals", "subnormals are truncated",
      [=](double x) { return cast(x, std::abs(x) < least_normal ? toward_zero : nearest_even); });
  add(carry_lost, "all", "rounding never reaches the next binade", [=](double x) {
    const uint32_t cut = cast(x, toward_zero);
    return (cast(x) ^ cut) >> bits != 0 ? cut : cast(x);
  });

  FaultKind kind = double_round;
  if (is_fp8(out)) {
    add(kind, "f16", "it rounds to f16 first",
        [=](double x) { return cast(round_to(Dtype::f16, x)); });
    add(kind, "bf16", "it rounds to bf16 first",
        [=](double x) { return cast(round_to(Dtype::bf16, x)); });
  }
  add(kind, "8-bits", "only 8 bits below the last count", [=](double x) {
    const double step = ulp_at(out, x) / 256;
    return cast(std::isinf(x) ? x : std::trunc(x / step) * step);
  });
  add(kind, "subnormals", "subnormals are first rounded as if normal", [=](double x) {
    if (x == 0 || std::isinf(x)) return cast(x);
    const double step = pow2(exponent_of(x) - bits);
    return cast(std::nearbyint(x / step) * step);
  });

  kind = flush_subnormal;
  const auto zero_under = [=](double least) {
    return [=](double x) { return cast(std::abs(x) < least ? x * 0 : x); };
  };
  add(kind, "values", "values under the least normal become zero", zero_under(least_normal));
  add(kind, "results", "subnormal results become zero",
      zero_under(least_normal * (1 - pow2(-bits - 1))));
  add(kind, "tiny", "values under the least subnormal become zero",
      zero_under(least_normal * pow2(-bits)));

  if (format.specials == Specials::fnuz) {
    add(fnuz_negative_zero, "cast", "a zero keeps its sign bit, which makes it NaN",
        [=](double x) { return cast(x) == 0 && std::signbit(x) ? sign : cast(x); });
  } else {
    add(zero_sign_lost, "all", "every zero is positive",
        [=](double x) { return cast(x) == sign ? 0 : cast(x); });
    add(zero_sign_lost, "input", "an input of -0 gives +0", [=](double x) { return cast(x + 0); });
  }

  add_whole(no_saturate, "all", "it does not clamp", [=](double x, double) { return cast(x); });
  add_whole(no_saturate, "below", "it clamps only from above",
            [=](double x, double limit) { return cast(std::min(x, limit)); });
  add_whole(range_wrong, "clamp", "it clamps one code too low", [=](double x, double limit) {
    const double low = decode(out, cast(std::min(limit, largest(out))) - 1);
    return cast(std::clamp(x, -low, low));
  });
  if (const Dtype sibling = sibling_of(out); sibling != out) {
    add_whole(fn_fnuz_swap, "encode", "it encodes as " + std::string(name_of(sibling)),
              [sibling](double x, double limit) {
                if (std::isfinite(limit)) limit = largest(sibling);
                return nearest_code(sibling, std::clamp(x, -limit, limit));
              });
  }
  return faults;
}

Cast faulty_cast(Dtype out, const std::string& id) {
  for (const Fault<Cast>& fault : cast_faults(out)) {
    if (fault.id == id) return fault.applied_to({});
  }
  throw Error("no cast has the fault " + id);
}

}  // namespace fp8check
