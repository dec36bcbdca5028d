#include "quant/quantize.h"

#include <cmath>
#include <numbers>

#include "fast/quantizer.h"
#include "numerics/format_traits.h"

namespace fp8check {
namespace {

using Power = Recipe::Power;
using Least = Recipe::Least;

constexpr float kInf = std::numeric_limits<float>::infinity();
constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

float narrow(double x) { return static_cast<float>(x); }
double significand_of(double x) { return std::abs(x) * pow2(-exponent_of(x)); }
bool is_subnormal(float x) { return std::fpclassify(x) == FP_SUBNORMAL; }

// log2(x) - floor(log2(x)), where that is small.
double log2_excess(double x) { return (significand_of(x) - 1) * std::numbers::log2e; }

float e8m0_power(int exponent) { return narrow(pow2(std::clamp(exponent, -127, 127))); }

}  // namespace

void Amax::add(float x) { add(std::isnan(x) ? Amax{0, true} : Amax{std::abs(x)}); }

bool LegalCodes::contains(Dtype dtype, uint64_t code) const {
  if (code == expected || code == low || code == high) return true;
  const double value = decode(dtype, code);
  if (std::isnan(value)) return nan || std::isnan(decode(dtype, expected));
  return decode(dtype, low) < value && value < decode(dtype, high);
}

Quantizer::Quantizer(const Recipe& recipe, Dtype in, Dtype out, float amax_limit, bool e8m0)
    : recipe_(recipe), in_(in), out_(out), e8m0_(e8m0), amax_limit_(amax_limit) {
  const float most = narrow(largest(out));
  range_ = recipe.range > 0 ? recipe.range : recipe.fnuz_224 && out == Dtype::e4m3fnuz ? 224 : most;
  limit_ = recipe.clamps ? range_ : most;
}

// std::min and std::max keep a NaN in their first argument.
float Quantizer::floored(float amax) const {
  return std::max(std::min(amax, amax_limit_), recipe_.amax_floor);
}

float Quantizer::quotient(float amax) const {
  const float plain = recipe_.form == Recipe::Form::divide         ? amax / range_
                      : recipe_.form == Recipe::Form::plain_invert ? 1 / (range_ / amax)
                                                                   : amax * (1 / range_);
  const float scale = std::max(plain, recipe_.scale_floor);
  return recipe_.scale_in_x_dtype ? narrow(round_to(in_, scale)) : scale;
}

float Quantizer::power_of_two(float amax) const {
  if (std::isnan(amax)) return kNan;
  const bool up = recipe_.power >= Power::up;
  if (std::isinf(amax) && recipe_.finite_power) return e8m0_power(127);
  if (std::isinf(amax) && up) return kInf;
  // Taken by its exponent field, Inf is 2^128.
  const double x = up ? quotient(amax) : std::min<double>(amax, 0x1p128);
  if (x == 0) return e8m0_power(-127);
  const int p = exponent_of(x);
  const double f = significand_of(x);
  const bool doubled = recipe_.power == Power::floor       ? false
                       : recipe_.power == Power::even      ? f >= 2 - ulp_at(out_, 1) / 2
                       : recipe_.power == Power::from_1_75 ? f >= 1.75
                       : recipe_.power == Power::up_by_log ? narrow(p + log2_excess(x)) > narrow(p)
                                                           : f > 1;
  return e8m0_power(p + (doubled ? 1 : 0) - (up ? 0 : exponent_of(range_)));
}

Scaling Quantizer::inverted(float amax) const {
  float factor = amax > 0 && amax < kInf ? range_ / amax : 1;
  if (std::isinf(factor)) factor = narrow(largest(in_));
  if (recipe_.power != Power::none) factor = narrow(pow2(exponent_of(factor)));
  return recipe_.cast == Recipe::Cast::inverse ? Scaling{1 / factor, factor, false}
                                               : given(1 / factor);
}

Scaling Quantizer::scaling(Amax amax) const {
  const bool spreads = amax.nan && recipe_.nan_amax == Recipe::NanAmax::spreads;
  const float a = floored(spreads ? kNan : amax.value);
  if (recipe_.form == Recipe::Form::invert) return inverted(a);
  float scale = recipe_.power == Power::none ? quotient(a) : power_of_two(a);
  // The modes that take amax's exponent have no quotient to put a floor under.
  if (recipe_.power != Power::none && recipe_.power < Power::up && scale < recipe_.scale_floor) {
    const float least = recipe_.scale_floor;
    scale = e8m0_power(exponent_of(least) + (significand_of(least) > 1 ? 1 : 0));
  }
  if (recipe_.cast == Recipe::Cast::inverse) return {scale, range_ / a, false};
  const bool least = scale == (recipe_.power == Power::none ? 0 : e8m0_power(-127));
  if (least && recipe_.least == Least::scale_is_one) return given(1);
  if (least && recipe_.least == Least::factor_is_zero) return {scale, 0, false};
  if (least && recipe_.least == Least::factor_is_one) return {scale, 1, false};
  if (recipe_.least != Least::divisor_is_normal) return given(scale);
  return dividing(scale, std::isnan(scale) ? kInf : std::max(scale, 0x1p-126F));
}

Scaling Quantizer::dividing(float scale, float divisor) const {
  if (recipe_.divider == nullptr) return {scale, divisor, true};
  const float factor = SpecialFunctions::div_full_prescale(divisor);
  return {scale, recipe_.divider->rcp_ftz(divisor * factor), false, false, factor};
}

Scaling Quantizer::given(float scale) const {
  if (recipe_.cast == Recipe::Cast::divide) return dividing(scale, scale);
  const SpecialFunctions* unit = recipe_.divider;
  return {scale, unit == nullptr ? 1 / scale : unit->div_full(1, scale), false};
}

uint32_t Quantizer::nan_code() const {
  if (recipe_.nan_code == Recipe::NanCode::highest) return cast(limit_);
  if (recipe_.nan_code == Recipe::NanCode::lowest) return cast(-limit_);
  if (recipe_.nan_code == Recipe::NanCode::zero) return cast(0);
  return format_of(out_).nan_code;
}

uint32_t Quantizer::cast(float scaled) const {
  const float clamped = std::clamp(scaled, -limit_, limit_);
  if (out_ == Dtype::int8) return static_cast<uint8_t>(std::lrint(clamped));
  return nearest_code(out_, clamped);
}

uint32_t Quantizer::code(float x, const Scaling& scaling) const {
  if (recipe_.fixes_inf() && std::isinf(x) && !std::isnan(scaling.scale)) {
    return recipe_.inf_code == Recipe::InfCode::nan ? format_of(out_).nan_code : cast(x);
  }
  const float scaled = scaling.apply(x);
  return std::isnan(scaled) ? nan_code() : cast(scaled);
}

std::vector<Scaling> Quantizer::legal_scalings(Amax amax) const {
  std::vector<Scaling> legal{scaling(amax)};
  const auto any_codes = [&](float scale) { legal.push_back({scale, kNan, false, true}); };
  const float q = quotient(floored(amax.value));
  const float scale = legal.front().scale;
  if (recipe_.power == Power::up_by_log && std::isfinite(scale) && q > e8m0_power(-127)) {
    const int p = exponent_of(q);
    const double error = 2 * ulp_at(Dtype::f32, p) + 0x1p-22;
    if (log2_excess(q) > 0 && log2_excess(q) <= error) {
      legal.push_back(given(e8m0_power(scale == e8m0_power(p) ? p + 1 : p)));
    }
  }
  if (recipe_.flushes && is_subnormal(scale)) any_codes(0);
  if (recipe_.nan_amax == Recipe::NanAmax::unspecified &&
      (amax.nan || (std::isinf(amax.value) && recipe_.opens_inf))) {
    if (recipe_.form == Recipe::Form::invert) {
      legal.push_back(inverted(kNan));
    } else {
      // Under a scale that is stored as NaN, no code stands for a saturated Inf.
      const bool may_be_nan = amax.nan || recipe_.inf_code != Recipe::InfCode::saturated;
      if (may_be_nan) any_codes(kNan);
      if (may_be_nan || !e8m0_) any_codes(kInf);
      any_codes(e8m0_power(127));
    }
  }
  return legal;
}

LegalCodes Quantizer::legal_codes(float x, const Scaling& scaling) const {
  const uint32_t expected = code(x, scaling);
  const float scaled = scaling.apply(x);
  // A flushed input is zero, which a scale of zero turns into NaN.
  const bool may_be_nan = recipe_.flushes && is_subnormal(x) && std::isnan(scaling.apply(0));
  // Under an e8m0 NaN, every element is NaN whatever its code. An infinite scale gets that byte
  // too.
  const bool stored_nan = std::isnan(scaling.scale) || (e8m0_ && std::isinf(scaling.scale));
  const bool hides_codes = stored_nan && recipe_.power != Power::none;
  if ((std::isinf(x) && recipe_.fixes_inf() && !stored_nan) ||
      (std::isnan(x) && recipe_.nan_code != Recipe::NanCode::unspecified && !hides_codes)) {
    return {expected, expected, expected, false};
  }
  if (scaling.any_codes || may_be_nan || hides_codes ||
      (std::isinf(x) && recipe_.inf_code == Recipe::InfCode::unspecified) ||
      (std::isnan(scaled) && recipe_.nan_code == Recipe::NanCode::unspecified) ||
      (recipe_.flushes && is_subnormal(scaling.scale))) {
    const bool infinite = format_of(out_).specials == Specials::ieee;
    const double end = infinite ? kInf : largest(out_);
    return {expected, nearest_code(out_, -end), nearest_code(out_, end), true};
  }
  if (std::isnan(scaled)) return {expected, expected, expected, false};

  float toward_zero = recipe_.flushes && is_subnormal(x) ? x * 0 : scaled;
  float away = scaled;
  const double operand = scaling.operand;
  if (recipe_.approximate > 0 && std::isnormal(operand) && significand_of(operand) != 1) {
    // A division scales its operands first, so its reciprocal never overflows.
    const double unit = pow2(-exponent_of(operand));
    const double factor = scaling.divides ? 1 / narrow(operand * unit) * unit : operand;
    const double error = recipe_.approximate * pow2(exponent_of(factor) - 23);
    if (toward_zero != 0) toward_zero = narrow(x * (factor - std::copysign(error, factor)));
    away = narrow(x * (factor + std::copysign(error, factor)));
  }
  const uint32_t near = cast(toward_zero);
  const uint32_t unclamped = recipe_.clamps ? cast(away) : nearest_code(out_, away);
  const bool nan = std::isnan(decode(out_, unclamped));
  const uint32_t far = nan ? cast(away) : unclamped;
  return {expected, scaled < 0 ? far : near, scaled < 0 ? near : far, nan};
}

Operand quantize(const Tensor& x, const Quantizer& quantizer, const Blocks& blocks) {
  std::vector<Amax> amaxes(blocks.count());
  for (int64_t i = 0; i < x.size(); ++i) amaxes[blocks.block_of(i)].add(narrow(x.value(i)));
  Operand result{Tensor(quantizer.out(), x.shape()), {}, blocks.height, blocks.across};
  std::vector<Scaling> scalings;
  for (const Amax amax : amaxes) {
    scalings.push_back(quantizer.scaling(amax));
    result.scales.push_back(scalings.back().scale);
  }
  for (int64_t i = 0; i < x.size(); ++i) {
    result.codes.set_code(i, quantizer.code(narrow(x.value(i)), scalings[blocks.block_of(i)]));
  }
  return result;
}

Operand quantize(const Tensor& x, Dtype dtype, int64_t block_rows, int64_t block_columns,
                 bool e8m0) {
  const Recipe typical{.name = "", .amax_floor = 1e-10F, .power = e8m0 ? Power::up : Power::none};
  return fast::quantize(x.contiguous(), {typical, x.dtype(), dtype},
                        {x.shape()[0], x.shape()[1], block_rows, block_columns});
}

}  // namespace fp8check
