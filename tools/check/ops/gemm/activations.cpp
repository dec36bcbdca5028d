#include "ops/gemm/activations.h"

#include <cmath>

#include "numerics/format_traits.h"

namespace fp8check {
namespace {

uint32_t clamped(const Quantizer& quantizer, float scaled, Rounding rounding) {
  return encode(quantizer.out(), std::clamp(scaled, -quantizer.limit(), quantizer.limit()),
                rounding, Overflow::ieee);
}

ActivationFault casting(const char* kind, const char* how, decltype(ActivationFault::cast) cast) {
  return {kind, how, {}, std::move(cast)};
}

}  // namespace

std::vector<ActivationFault> activation_faults(Dtype x_dtype, bool fixed) {
  using Q = const Quantizer&;
  std::vector<ActivationFault> faults{
      casting("ties-away", "ties go away from zero",
              [](Q q, float x) { return clamped(q, x, Rounding::nearest_away); }),
      casting("truncation", "the codes are truncated",
              [](Q q, float x) { return clamped(q, x, Rounding::toward_zero); }),
      casting("flush-subnormal", "subnormal codes become zero",
              [](Q q, float x) {
                const bool small = std::abs(x) < pow2(format_of(q.out()).min_exponent());
                return clamped(q, small ? 0 : x, Rounding::nearest_even);
              }),
      {"scale-ignored", "the scale is forced to 1", [](Q q, Amax) { return q.given(1); }}};
  if (fixed) {
    faults.push_back(casting("no-saturate", "the cast does not saturate",
                             [](Q q, float x) { return nearest_code(q.out(), x); }));
    return faults;
  }
  faults.insert(
      faults.end(),
      {{"scale-rounded-late", "the scale is cut to a power of two after the cast",
        [](Q q, Amax amax) {
          Scaling late = q.scaling(amax);
          if (std::isnormal(late.scale))
            late.scale = static_cast<float>(pow2(exponent_of(late.scale)));
          return late;
        }},
       {"reciprocal-multiply", "a division and a multiplication by the reciprocal are confused",
        [](Q q, Amax amax) {
          const Scaling right = q.scaling(amax);
          return Scaling{right.scale, right.divides ? 1 / right.scale : right.scale,
                         !right.divides};
        }},
       {"skip-intermediate-round", "the scale is kept in another format than the recipe's",
        [x_dtype](Q q, Amax amax) {
          Recipe other = q.recipe();
          other.scale_in_x_dtype = !other.scale_in_x_dtype;
          return Quantizer(other, x_dtype, q.out()).scaling(amax);
        }},
       {"unguarded-amax", "an amax of zero gives NaN",
        [](Q q, Amax amax) { return amax.value == 0 ? q.given(NAN) : q.scaling(amax); }},
       {"amax-wrong-set", "amax misses the last element", {}, {}, true}});
  return faults;
}

Operand quantize_with(const ActivationFault& fault, const Tensor& x, const Quantizer& quantizer,
                      const Blocks& blocks, std::optional<float> fixed) {
  std::vector<Amax> amaxes(blocks.count());
  for (int64_t i = 0; i < x.size(); ++i) {
    if (fault.misses_last && (i % blocks.columns + 1) % blocks.width == 0) continue;
    amaxes[blocks.block_of(i)].add(static_cast<float>(x.value(i)));
  }
  Operand result{Tensor(quantizer.out(), x.shape()), {}, blocks.height, blocks.across};
  std::vector<Scaling> scalings;
  for (const Amax amax : amaxes) {
    scalings.push_back(fault.scaling ? fault.scaling(quantizer, amax)
                       : fixed       ? quantizer.given(*fixed)
                                     : quantizer.scaling(amax));
    result.scales.push_back(scalings.back().scale);
  }
  for (int64_t i = 0; i < x.size(); ++i) {
    const Scaling& scaling = scalings[blocks.block_of(i)];
    const auto value = static_cast<float>(x.value(i));
    const bool plain = !fault.cast || std::isnan(scaling.apply(value));
    result.codes.set_code(
        i, plain ? quantizer.code(value, scaling) : fault.cast(quantizer, scaling.apply(value)));
  }
  return result;
}

Tensor tied_activations(Dtype dtype, const Quantizer& quantizer, const Shape& shape, int64_t group,
                        int64_t anchor, Random random) {
  const Dtype out = quantizer.out();
  const int64_t top = nearest_code(out, quantizer.range());
  Tensor x(dtype, shape);
  for (int64_t i = 0; i < x.size(); ++i) {
    const int64_t code = random.below(top);
    const double tie = (decode(out, code) + decode(out, code + 1)) / 2;
    const bool anchors = i % shape.back() % group == anchor;
    x.set_value(i, kTieScale * (anchors ? quantizer.range() : random.sign() * tie));
    const int side = random.between(-1, 2) % 2;
    if (!anchors && x.value(i) != 0) x.set_code(i, x.code(i) + side);
  }
  return x;
}

}  // namespace fp8check
