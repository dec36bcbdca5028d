#include "ops/quant/faults.h"

#include <algorithm>
#include <cmath>

#include "format_traits.h"

namespace fp8check {
namespace {

// Every recipe's guard against a small amax acts below this.
constexpr float kTiny = 0x1p-8F;

uint32_t clamped(Dtype out, double x, double limit, Rounding rounding = Rounding::nearest_even) {
  return encode(out, std::clamp(x, -limit, limit), rounding, Overflow::ieee);
}

std::vector<CastFault> make_cast_faults() {
  const auto rounding = [](Rounding mode) {
    return [mode](Dtype out, double x, double limit) { return clamped(out, x, limit, mode); };
  };
  const auto through = [](Dtype first) {
    return [first](Dtype out, double x, double limit) {
      return clamped(out, round_to(first, x), limit);
    };
  };
  const auto flushing = [](bool after_rounding) {
    return [after_rounding](Dtype out, double x, double limit) {
      const double size = std::abs(after_rounding ? round_to(out, x) : x);
      return clamped(out, size < pow2(format_of(out).min_exponent()) ? x * 0 : x, limit);
    };
  };
  return {{"ties-away", rounding(Rounding::nearest_away)},
          {"ties-away", rounding(Rounding::toward_zero)},
          {"double-round", through(Dtype::f16)},
          {"double-round", through(Dtype::bf16)},
          {"flush-subnormal", flushing(false)},
          {"flush-subnormal", flushing(true)},
          {"no-saturate", [](Dtype out, double x, double) { return nearest_code(out, x); }},
          {"fnuz-negative-zero",
           [](Dtype out, double x, double limit) {
             const uint32_t code = clamped(out, x, limit);
             return code == 0 && std::signbit(x) ? format_of(out).sign_bit() : code;
           }},
          {"fn-fnuz-swap", [](Dtype out, double x, double limit) {
             const Dtype sibling = sibling_of(out);
             return clamped(sibling, x, std::isinf(limit) ? limit : largest(sibling));
           }}};
}

class Diagnosis {
 public:
  Diagnosis(const QuantSetting& setting, const QuantOutputs& outputs, const Fit& fit)
      : setting_(setting), outputs_(outputs), fit_(fit), quantizer_(fit.quantizer) {
    for (const int64_t index : fit.wrong_codes) spoiled_.push_back(outputs.blocks.block_of(index));
    std::sort(spoiled_.begin(), spoiled_.end());
    spoiled_.erase(std::unique(spoiled_.begin(), spoiled_.end()), spoiled_.end());
  }

  // With the right scales.
  Names of_codes() {
    const double limit = quantizer_.limit();
    const auto rescaled = [&](const char* name, const std::function<Scaling(int64_t)>& scaling) {
      replay(name, [&](float x, int64_t block) { return quantizer_.code(x, scaling(block)); });
    };
    if (!outputs_.given &&
        std::ranges::all_of(spoiled_, [&](int64_t block) { return amax(block) < 0x1p-100F; })) {
      return {"unguarded-amax"};
    }
    for (const CastFault& fault : cast_faults()) {
      replay(fault.name, [&](float x, int64_t block) {
        const float scaled = fit_.scalings[block].apply(x);
        return std::isnan(scaled) ? quantizer_.nan_code() : fault.code(setting_.out, scaled, limit);
      });
    }
    const auto floored = [&](int64_t block) {
      return std::max(amax(block), quantizer_.recipe().amax_floor);
    };
    const float range = quantizer_.range();
    if (quantizer_.recipe().power != Recipe::Power::none) {
      rescaled("scale-rounded-late", [&](int64_t block) {
        return Scaling{0, floored(block) / range, true};
      });
      return found_;
    }
    const char* name = "reciprocal-multiply";
    rescaled(name, [&](int64_t block) { return Scaling{0, scale(block), true}; });
    rescaled(name, [&](int64_t block) { return Scaling{0, 1 / scale(block), false}; });
    rescaled(name, [&](int64_t block) { return Scaling{0, range / floored(block), false}; });
    return found_;
  }

  Names of_scales() {
    const Recipe& recipe = quantizer_.recipe();
    const auto gives = [&](const Recipe& other, Dtype out) {
      return [&, variant = Quantizer(other, setting_.in, out, setting_.amax_limit)](int64_t block) {
        return outputs_.has_scale(block, variant.scaling(outputs_.amaxes[block]).scale);
      };
    };
    const auto is_power = [](float x) { return x > 0 && round_to(Dtype::e8m0, x) == x; };
    const auto within_2 = [&](int64_t block) {
      return is_power(got(block)) && got(block) >= scale(block) / 2 &&
             got(block) <= 2 * scale(block);
    };
    if (outputs_.given) return {};
    if (spoiled_.empty() && fit_.wrong_scales.size() > 1 && only_misplaced())
      return {"scale-layout"};
    explain("unguarded-amax", [&](int64_t block) {
      const bool guarded = scale(block) == quantizer_.scaling({}).scale;
      return amax(block) < kTiny && (guarded || !(got(block) < 2.5F * scale(block)));
    });
    if (!found_.empty()) return found_;
    explain("fn-fnuz-swap", gives(recipe, sibling_of(setting_.out)));
    if (recipe.power != Recipe::Power::none) {
      explain("e8m0-exponent-off", within_2);
    } else {
      if (spoiled_.empty()) explain("scale-rounded-late", within_2);
      for (const auto form : {Recipe::Form::divide, Recipe::Form::multiply, Recipe::Form::invert}) {
        Recipe other = recipe;
        other.form = form;
        explain("reciprocal-multiply", gives(other, setting_.out));
      }
    }
    if (found_.empty())
      explain("amax-wrong-set", [&](int64_t block) { return from_another(block); });
    return found_;
  }

 private:
  [[nodiscard]] float amax(int64_t block) const { return outputs_.amaxes[block].value; }
  [[nodiscard]] float scale(int64_t block) const { return fit_.scalings[block].scale; }
  [[nodiscard]] float got(int64_t block) const {
    return static_cast<float>(outputs_.scales.value(block));
  }

  void add(const std::string& name) {
    if (std::ranges::count(found_, name) == 0) found_.push_back(name);
  }

  void explain(const std::string& name, const std::function<bool(int64_t)>& explains) {
    if (std::ranges::all_of(fit_.wrong_scales, explains)) add(name);
  }

  // A fault must give every code of every block that has a wrong one.
  void replay(const std::string& name, const std::function<uint32_t(float, int64_t)>& code) {
    const Dtype out = setting_.out;
    const auto reproduces = [&](int64_t block) {
      return outputs_.all_in(block, [&](int64_t index) {
        const float x = outputs_.input(index);
        return accounts_for(out, quantizer_.legal_codes(x, fit_.scalings[block]), code(x, block),
                            outputs_.codes.code(index));
      });
    };
    if (std::ranges::all_of(spoiled_, reproduces)) add(name);
  }

  // Whether the stored tensor holds all the right scales, somewhere.
  [[nodiscard]] bool only_misplaced() const {
    const Dtype dtype = outputs_.scales.dtype();
    const Tensor all = outputs_.stored.view(
        dtype, {outputs_.stored.size() * size_of(setting_.scale_dtype) / size_of(dtype)});
    std::vector<uint64_t> held(all.size());
    for (int64_t i = 0; i < all.size(); ++i) held[i] = all.code(i);
    std::vector<uint64_t> right;
    right.reserve(fit_.scalings.size());
    for (const Scaling& scaling : fit_.scalings) right.push_back(scale_code(dtype, scaling.scale));
    std::ranges::sort(held);
    std::ranges::sort(right);
    return std::ranges::includes(held, right);
  }

  // Whether the block's scale is that of a NaN, or of another element in the block or beside it.
  [[nodiscard]] bool from_another(int64_t block) const {
    if (outputs_.amaxes[block].nan && std::isnan(got(block))) return true;
    const int64_t width = outputs_.blocks.width;
    const auto gives_it = [&](int64_t index) {
      if (index < 0 || index >= outputs_.x.size()) return false;
      const float size = std::abs(outputs_.input(index));
      return size >= 0 && outputs_.has_scale(block, quantizer_.scaling({size}).scale);
    };
    return !outputs_.all_in(block, [&](int64_t index) {
      return !gives_it(index) && !gives_it(index - width) && !gives_it(index + width);
    });
  }

  const QuantSetting& setting_;
  const QuantOutputs& outputs_;
  const Fit& fit_;
  const Quantizer& quantizer_;
  std::vector<int64_t> spoiled_;  // the blocks with a wrong code
  Names found_;
};

}  // namespace

Dtype sibling_of(Dtype dtype) {
  using enum Dtype;
  return dtype == e4m3fn     ? e4m3fnuz
         : dtype == e4m3fnuz ? e4m3fn
         : dtype == e5m2     ? e5m2fnuz
         : dtype == e5m2fnuz ? e5m2
                             : dtype;
}

const std::vector<CastFault>& cast_faults() {
  static const std::vector<CastFault> faults = make_cast_faults();
  return faults;
}

bool accounts_for(Dtype out, const LegalCodes& legal, uint32_t faulty, uint64_t got) {
  if (legal.contains(out, faulty)) return legal.contains(out, got);
  return ulp_distance(out, faulty, got) == 0;
}

Names diagnose(const QuantSetting& setting, const QuantOutputs& outputs, const Fit& fit) {
  Diagnosis diagnosis(setting, outputs, fit);
  return fit.wrong_scales.empty() ? diagnosis.of_codes() : diagnosis.of_scales();
}

}  // namespace fp8check
