#include "ops/quant/faults.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "faults/cast_faults.h"
#include "numerics/format_traits.h"

namespace fp8check {
namespace {

using enum FaultKind;

decltype(QuantHooks::code) casting_by(const Cast& cast) {
  return [cast](const QuantCall& call, int64_t index, const Scaling& scaling) {
    const float y = scaling.apply(call.data.input(index));
    return std::isnan(y) ? call.quantizer.nan_code() : cast(y, call.quantizer.limit());
  };
}

Faults<QuantHooks> element_faults(const QuantContract& setting, const Quantizer& quantizer) {
  const Dtype out = setting.out;
  const Recipe& recipe = quantizer.recipe();
  Faults<QuantHooks> faults;
  for (const Fault<Cast>& fault : cast_faults(out)) {
    faults.emplace_back(
        fault, [code = casting_by(fault.applied_to({}))](QuantHooks& hooks) { hooks.code = code; });
  }
  const auto add_nan = [&](const char* id, const char* description, uint32_t code) {
    if (recipe.nan_code == Recipe::NanCode::unspecified || code == quantizer.nan_code()) return;
    const auto miscast = [code](const QuantCall& call, int64_t index, const Scaling& scaling) {
      const float x = call.data.input(index);
      return std::isnan(scaling.apply(x)) ? code : call.quantizer.code(x, scaling);
    };
    faults.push_back(coding_fault(nan_miscast, id, description, miscast, kCertainElements));
  };
  constexpr Scaling kUnscaled{1, 1, false};
  add_nan("kept", "NaN is kept", format_of(out).nan_code);
  add_nan("zero", "NaN becomes 0", quantizer.code(0, kUnscaled));
  add_nan("highest", "NaN becomes F", quantizer.code(1e9, kUnscaled));
  add_nan("lowest", "NaN becomes -F", quantizer.code(-1e9, kUnscaled));

  // A fault in the arithmetic of one element.
  const auto add = [&](FaultKind kind, const std::string& id, const std::string& description,
                       auto scaled) {
    const auto code = [=](const QuantCall& call, int64_t index, const Scaling& scaling) {
      return call.quantizer.code(scaled(call, index, call.data.input(index), scaling), kUnscaled);
    };
    faults.push_back(coding_fault(kind, id, description, code));
  };
  for (const Dtype narrow : {Dtype::bf16, Dtype::f16}) {
    if (narrow == setting.in || recipe.scale_in_x_dtype) continue;
    const std::string name(name_of(narrow));
    add(narrow_intermediate, "x-" + name, "x is rounded to " + name,
        [narrow](const auto&, int64_t, float x, const Scaling& scaling) {
          return scaling.apply(static_cast<float>(round_to(narrow, x)));
        });
  }
  if (setting.is_static || recipe.power != Recipe::Power::none) return faults;
  const auto amax = [](const QuantCall& call, int64_t index) {
    return call.floored(call.data.blocks.block_of(index));
  };
  const float range = quantizer.range();
  add(reciprocal_multiply, "amax-first", "it casts x / amax * F",
      [=](const auto& call, int64_t i, float x, const auto&) { return x / amax(call, i) * range; });
  add(reciprocal_multiply, "amax-last", "it casts x * F / amax",
      [=](const auto& call, int64_t i, float x, const auto&) { return x * range / amax(call, i); });
  const auto exact = [out](const QuantCall& call, int64_t index, const Scaling& scaling) {
    const double y = double{call.data.input(index)} / scaling.scale;
    const double limit = call.quantizer.limit();
    return std::isnan(y) ? call.quantizer.nan_code()
                         : nearest_code(out, std::clamp(y, -limit, limit));
  };
  faults.push_back(coding_fault(reciprocal_multiply, "exact",
                                "it casts the exact quotient, and not its f32", exact));
  return faults;
}

}  // namespace

Fault<QuantHooks> scaling_fault(FaultKind kind, const std::string& id,
                                const std::string& description,
                                const decltype(QuantHooks::scaling)& scaling, Needs needs) {
  return {kind, id, description, &QuantHooks::scaling, scaling, needs | kOtherOutputs};
}

Fault<QuantHooks> coding_fault(FaultKind kind, const std::string& id,
                               const std::string& description,
                               const decltype(QuantHooks::code)& code, Needs needs) {
  return {kind, id, description, &QuantHooks::code, code, needs};
}

Faults<QuantHooks> quant_faults(const QuantContract& setting, const Quantizer& quantizer,
                                const FaultParams& params) {
  Faults<QuantHooks> all = element_faults(setting, quantizer);
  for (auto& more :
       std::array{scale_faults(setting, quantizer, params), amax_faults(setting, quantizer, params),
                  placement_faults(setting)}) {
    std::ranges::move(more, std::back_inserter(all));
  }
  return all;
}

Faults<QuantHooks> activation_faults(Dtype out, bool is_static) {
  using Call = const QuantCall&;
  Faults<QuantHooks> faults;
  const auto casting = [&](FaultKind kind, const char* cast, const char* description) {
    faults.push_back(
        coding_fault(kind, "quantizer", description, casting_by(faulty_cast(out, cast))));
  };
  const auto add = [&](FaultKind kind, const char* description,
                       const decltype(QuantHooks::scaling)& scaling) {
    faults.emplace_back(kind, "quantizer", description, &QuantHooks::scaling, scaling);
  };
  casting(ties_away, "ties-away.all", "ties go away from zero");
  casting(truncation, "truncation.all", "the codes are truncated");
  casting(flush_subnormal, "flush-subnormal.values", "subnormal codes become zero");
  add(scale_ignored, "the scale is forced to 1",
      [](Call call, int64_t) { return call.quantizer.given(1); });
  if (is_static) {
    casting(no_saturate, "no-saturate.all", "the cast does not saturate");
    return faults;
  }
  add(scale_rounded_late, "the scale is cut to a power of two after the cast",
      [](Call call, int64_t block) {
        Scaling late = call.scaling(block);
        if (std::isnormal(late.scale))
          late.scale = static_cast<float>(pow2(exponent_of(late.scale)));
        return late;
      });
  add(reciprocal_multiply, "a division and a multiplication by the reciprocal are confused",
      [](Call call, int64_t block) {
        const Scaling right = call.scaling(block);
        return Scaling{right.scale, right.divides ? 1 / right.scale : right.scale, !right.divides};
      });
  add(skip_intermediate_round, "the scale is kept in another format than the recipe's",
      [](Call call, int64_t block) {
        return call.edited(block,
                           [](Recipe& own) { own.scale_in_x_dtype = !own.scale_in_x_dtype; });
      });
  add(unguarded_amax, "an amax of zero gives NaN", [](Call call, int64_t block) {
    return call.data.amaxes[block].value == 0 ? call.quantizer.given(NAN) : call.scaling(block);
  });
  add(amax_wrong_set, "amax misses the last element", [](Call call, int64_t block) {
    const Blocks& blocks = call.data.blocks;
    Amax amax;
    call.data.all_in(block, [&](int64_t i) {
      if ((i % blocks.columns + 1) % blocks.width != 0) amax.add(call.data.input(i));
      return true;
    });
    return call.quantizer.scaling(amax);
  });
  return faults;
}

}  // namespace fp8check
