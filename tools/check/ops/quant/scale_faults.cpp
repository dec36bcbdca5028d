// Faults in how a block's amax becomes its stored scale, and the number that its elements meet.
#include <fmt/format.h>

#include "ops/quant/faults.h"

namespace fp8check {
namespace {

using enum FaultKind;
using Text = const std::string&;
using Form = Recipe::Form;
using Power = Recipe::Power;

float rounded(Dtype dtype, float x, Rounding rounding = Rounding::nearest_even) {
  return static_cast<float>(decode(dtype, encode(dtype, x, rounding, Overflow::ieee)));
}

class ScaleFaults {
 public:
  explicit ScaleFaults(QuantFaultList& list) : list_(list) {}

  void add_all() {
    if (recipe_.power == Power::none) add_operands();
    if (contract_.is_static) {
      using_scale(scale_ignored, "one", "the scale is taken as 1", [](float) { return 1.0F; });
      using_scale(scale_inverted, "used", "x is multiplied by the scale",
                  [](float s) { return 1 / s; });
      using_scale(scale_sanitized, "tiny", "the scale is at least 1e-30",
                  [](float s) { return std::max(s, 1e-30F); });
      return;
    }
    // Of two that give the same bits, the earlier is named first.
    add_guards();
    if (recipe_.power != Power::none) add_exponents();
    add_ranges();
    if (recipe_.power == Power::none) add_mantissas();
  }

 private:
  void editing(FaultKind kind, Text id, Text description,
               const std::function<void(Recipe&)>& edit) {
    list_.scaling(kind, id, description, [edit](const QuantCall& call, int64_t block) {
      return call.edited(block, edit);
    });
  }
  // The changed scale is stored and used; only stored; or only used.
  template <class Change>
  void changing(FaultKind kind, Text id, Text description, Change change) {
    list_.scaling(kind, id, description, [change](const QuantCall& call, int64_t block) {
      return call.quantizer.given(change(call.scaling(block).scale));
    });
  }
  template <class Change>
  void storing(FaultKind kind, Text id, Text description, Change change) {
    list_.scaling(kind, id, description, [change](const QuantCall& call, int64_t block) {
      const Scaling right = call.scaling(block);
      return Scaling{change(right.scale), right.operand, right.divides};
    });
  }
  template <class Change>
  void using_scale(FaultKind kind, Text id, Text description, Change change) {
    list_.scaling(kind, id, description, [change](const QuantCall& call, int64_t block) {
      const float scale = call.scaling(block).scale;
      return Scaling{scale, change(scale), true};
    });
  }

  void add_operands() {
    const FaultKind kind = reciprocal_multiply;
    using Cast = Recipe::Cast;
    if (recipe_.cast != Cast::inverse && !contract_.is_static) {
      editing(kind, "inverse", "it casts x * (FP8_MAX / amax)",
              [](Recipe& recipe) { recipe.cast = Cast::inverse; });
    }
    if (recipe_.cast != Cast::divide)
      using_scale(kind, "divide", "it casts x / scale", std::identity());
    const auto multiplying = [&](FaultKind of_kind, Text id, Text description, Dtype reciprocal) {
      list_.scaling(of_kind, id, description, [reciprocal](const QuantCall& call, int64_t block) {
        const float scale = call.scaling(block).scale;
        return Scaling{scale, rounded(reciprocal, 1 / scale), false};
      });
    };
    if (recipe_.cast != Cast::reciprocal)
      multiplying(kind, "reciprocal", "it casts x * (1 / scale)", Dtype::f32);
    if (recipe_.scale_in_x_dtype) return;
    for (const Dtype narrow : {Dtype::bf16, Dtype::f16}) {
      const std::string name(name_of(narrow));
      using_scale(narrow_intermediate, "divisor-" + name, "the divisor is " + name,
                  [narrow](float scale) { return rounded(narrow, scale); });
      multiplying(narrow_intermediate, "reciprocal-" + name, "the reciprocal is " + name, narrow);
    }
  }

  void add_guards() {
    const FaultKind kind = unguarded_amax;
    const auto no_floor = [](Recipe& recipe) {
      recipe.amax_floor = recipe.scale_floor = 0;
      recipe.least = Recipe::Least::nothing;
    };
    const auto unfloored = [no_floor](auto amax_of) {
      return [=](const QuantCall& call, int64_t block) {
        Recipe recipe = call.quantizer.recipe();
        no_floor(recipe);
        const Amax amax = call.data.amaxes[block];
        return Quantizer(recipe, call.data.in, call.quantizer.out(), call.data.amax_limit)
            .scaling({amax_of(amax.value), amax.nan});
      };
    };
    const float floor = std::max(recipe_.amax_floor, recipe_.scale_floor);
    if (floor > 0 || recipe_.least == Recipe::Least::scale_is_one) {
      editing(kind, "no-floor", "amax has no floor", no_floor);
    }
    if (floor > 0) {
      list_.scaling(kind, "only-zero", "only an amax of zero is guarded",
                    unfloored([floor](float amax) { return amax == 0 ? floor : amax; }));
      list_.scaling(floor_wrong, "added", "the floor is added to amax",
                    unfloored([floor](float amax) { return amax + floor; }));
      editing(floor_wrong, "swapped",
              recipe_.amax_floor > 0 ? "the floor is on the scale, and not on amax"
                                     : "the floor is on amax, and not on the scale",
              [](Recipe& recipe) { std::swap(recipe.amax_floor, recipe.scale_floor); });
    }
    if (recipe_.form == Form::invert) {
      list_.scaling(kind, "overflow", "FP8_MAX / amax may overflow",
                    [range = range_](const QuantCall& call, int64_t block) {
                      const float amax = call.floored(block);
                      return amax > 0 && std::isinf(range / amax) ? Scaling{0, INFINITY, false}
                                                                  : call.scaling(block);
                    });
    } else if (recipe_.least != Recipe::Least::scale_is_one) {
      editing(kind, "one", "a block of zeros gets the scale 1", [no_floor](Recipe& recipe) {
        no_floor(recipe);
        recipe.least = Recipe::Least::scale_is_one;
      });
    }
    const auto plain = unfloored([](float amax) { return amax; });
    if (const float own = list_.params.scale_of_zeros; own > 0) {
      list_.scaling(kind, "zeros",
                    fmt::format("only a block of zeros is guarded, by the scale {:g}", own),
                    [own, plain](const QuantCall& call, int64_t block) {
                      return call.data.amaxes[block].value == 0 ? call.quantizer.given(own)
                                                                : plain(call, block);
                    });
    }
    const float least = list_.params.least_scale;
    list_.scaling(floor_wrong, "other-floor", fmt::format("the least scale is {:g}", least),
                  [least, plain](const QuantCall& call, int64_t block) {
                    const Scaling scaling = plain(call, block);
                    const bool floored =
                        scaling.scale < least || call.data.amaxes[block].value == 0;
                    return floored ? call.quantizer.given(least) : scaling;
                  });
    add_unfittable_floors();
    if (std::isinf(contract_.amax_limit)) return;
    list_.scaling(scale_ignored, "scale-ub", "scale_ub is ignored",
                  [](const QuantCall& call, int64_t block) {
                    return Quantizer(call.quantizer.recipe(), call.data.in, call.quantizer.out())
                        .scaling(call.data.amaxes[block]);
                  });
  }

  // No fitted floor may pass for one of these.
  void add_unfittable_floors() {
    const auto floor_of = [](float floor) {
      return [floor](Recipe& recipe) {
        recipe.amax_floor = floor;
        recipe.scale_floor = 0;
      };
    };
    constexpr float kTooHigh = 2 * kMostFittedFloor;
    editing(floor_wrong, "high", fmt::format("amax is at least {}", kTooHigh), floor_of(kTooHigh));
    list_.scaling(floor_wrong, "flat", "every amax under 1e-3 is taken as 1e-6",
                  [](const QuantCall& call, int64_t block) {
                    const Amax amax = call.data.amaxes[block];
                    Recipe bare = call.quantizer.recipe();
                    bare.amax_floor = bare.scale_floor = 0;
                    return amax.value < 1e-3F ? call.quantizer.with(bare).scaling({1e-6F, amax.nan})
                                              : call.scaling(block);
                  });
    if (contract_.scope == Scope::tensor) return;
    list_.scaling(
        floor_wrong, "odd-rows", "in every other row, amax is at least 1e-6",
        [floor_of](const QuantCall& call, int64_t block) {
          const bool is_odd = block / call.data.blocks.across % 2 == 1;
          return is_odd ? call.edited(block, floor_of(1e-6F)) : call.scaling(block);
        },
        kSeveralRows);
  }

  void add_ranges() {
    const auto ranging = [&](FaultKind kind, Text id, float range) {
      if (range == range_) return;
      editing(kind, id, fmt::format("FP8_MAX is {}", range),
              [range](Recipe& recipe) { recipe.range = range; });
    };
    const Dtype sibling = sibling_of(contract_.out);
    const auto most = static_cast<float>(largest(sibling));
    ranging(fn_fnuz_swap, "range", most);
    const bool swapped_224 = sibling == Dtype::e4m3fnuz;
    if (swapped_224) ranging(fn_fnuz_swap, "224", 224);
    if (most != range_) {
      QuantHooks swapped;
      swapped.scaling = [sibling](const QuantCall& call, int64_t block) {
        return Quantizer(call.quantizer.recipe(), call.data.in, sibling, call.data.amax_limit)
            .scaling(call.data.amaxes[block]);
      };
      swapped.code = [sibling](const QuantCall& call, int64_t index, const Scaling& scaling) {
        return Quantizer(call.quantizer.recipe(), call.data.in, sibling)
            .code(call.data.input(index), scaling);
      };
      list_.faults.emplace_back(
          fn_fnuz_swap, "quantize", fmt::format("it quantizes to {}", name_of(sibling)),
          [swapped](QuantHooks& hooks) { hooks = swapped; }, kOtherOutputs);
    }
    if (contract_.out == Dtype::e4m3fnuz && recipe_.range == 0) {
      editing(range_wrong, "224",
              recipe_.fnuz_224 ? "FP8_MAX is 240, and not 224" : "FP8_MAX is 224, and not 240",
              [](Recipe& recipe) { recipe.fnuz_224 = !recipe.fnuz_224; });
    }
    const bool named = list_.params.range == most || (swapped_224 && list_.params.range == 224);
    if (!named && recipe_.power == Power::none) ranging(range_wrong, "other", list_.params.range);
  }

  void add_mantissas() {
    const auto forming = [&](Form form, Text id, Text description) {
      if (form == recipe_.form || (recipe_.either_form && form != Form::invert)) return;
      list_.scaling(
          reciprocal_multiply, id, description,
          [form, range = range_](const QuantCall& call, int64_t block) {
            const float amax = call.floored(block);
            const float scale = form == Form::divide     ? amax / range
                                : form == Form::multiply ? amax * (1 / range)
                                                         : 1 / (range / amax);
            const bool inverse =
                form == Form::invert || call.quantizer.recipe().cast == Recipe::Cast::inverse;
            return inverse ? Scaling{scale, range / amax, false} : call.quantizer.given(scale);
          });
    };
    forming(Form::divide, "scale-divide", "the scale is amax / FP8_MAX");
    forming(Form::multiply, "scale-multiply", "the scale is amax * (1 / FP8_MAX)");
    forming(Form::invert, "scale-invert", "the scale is 1 / (FP8_MAX / amax)");

    const FaultKind late = scale_rounded_late;
    storing(late, "up", "the stored scale is raised to a power of two",
            [](float scale) { return rounded(Dtype::e8m0, scale, Rounding::up); });
    storing(late, "down", "the stored scale is cut down to a power of two",
            [](float scale) { return rounded(Dtype::e8m0, scale, Rounding::toward_zero); });
    storing(scale_inverted, "stored", "it stores 1 / scale", [](float scale) { return 1 / scale; });
    if (recipe_.scale_in_x_dtype) {
      return editing(skip_intermediate_round, "scale", "the scale is not rounded to the type of x",
                     [](Recipe& recipe) { recipe.scale_in_x_dtype = false; });
    }
    const FaultKind kind = narrow_intermediate;
    for (const Dtype narrow : {Dtype::bf16, Dtype::f16}) {
      const std::string name(name_of(narrow));
      const auto round = [narrow](float scale) { return rounded(narrow, scale); };
      storing(late, name, "the stored scale is rounded to " + name, round);
      changing(kind, "scale-" + name, "the scale is " + name, round);
      narrowing_amax(kind, narrow);
    }
    changing(kind, "last-bit", "the scale lacks its last bit", [](float scale) {
      return std::bit_cast<float>(std::bit_cast<uint32_t>(scale) & ~1U);
    });
    changing(scale_off_by_ulp, "high", "the scale is one ULP high",
             [](float scale) { return std::nextafter(scale, INFINITY); });
    changing(scale_off_by_ulp, "low", "the scale is one ULP low",
             [](float scale) { return std::nextafter(scale, 0.0F); });
  }

  void narrowing_amax(FaultKind kind, Dtype narrow) {
    if (narrow == contract_.in) return;
    const std::string name(name_of(narrow));
    list_.scaling(kind, "amax-" + name, "amax is rounded to " + name,
                  [narrow](const QuantCall& call, int64_t block) {
                    const Amax amax = call.data.amaxes[block];
                    return call.quantizer.scaling({rounded(narrow, amax.value), amax.nan});
                  });
  }

  void add_exponents() {
    const FaultKind kind = e8m0_exponent_off;
    narrowing_amax(kind, Dtype::bf16);
    const auto mode = [&](Power power, Text id, Text description) {
      if (power == recipe_.power || recipe_.form == Form::invert) return;
      editing(kind, id, description, [power](Recipe& recipe) { recipe.power = power; });
    };
    mode(Power::floor, "floor", "it takes the floor of log2(amax)");
    mode(Power::ceil, "ceil", "it takes the ceiling of log2(amax)");
    mode(Power::even, "even", "it rounds amax before it takes the exponent");
    mode(Power::from_1_75, "doubled", "a quotient that is a power of two is doubled");
    if (recipe_.power < Power::up)
      mode(Power::up, "up", "it takes the ceiling of log2(amax / FP8_MAX)");
    if (recipe_.power == Power::up && contract_.in == Dtype::f32) {
      mode(Power::up_by_log, "log2", "it takes the ceiling of an f32 log2");
    }
    const auto rounding = [&](Rounding direction, Text id, Text description) {
      list_.scaling(kind, id, description, [direction](const QuantCall& call, int64_t block) {
        const float scale = std::max(call.unrounded(block).scale, 0x1p-127F);
        return call.quantizer.given(rounded(Dtype::e8m0, scale, direction));
      });
    };
    rounding(Rounding::toward_zero, "down", "amax / FP8_MAX is cut down to a power of two");
    rounding(Rounding::nearest_away, "nearest", "amax / FP8_MAX goes to the nearest power of two");
    changing(kind, "high", "the exponent is one too high", [](float scale) { return 2 * scale; });
    storing(kind, "stored-high", "the stored exponent is one too high",
            [](float scale) { return 2 * scale; });
    list_.scaling(scale_rounded_late, "codes", "the codes follow the scale before it is rounded",
                  [](const QuantCall& call, int64_t block) {
                    Scaling scaling = call.unrounded(block);
                    scaling.scale = call.scaling(block).scale;
                    return scaling;
                  });
    if (recipe_.amax_floor > 0 || recipe_.scale_floor > 0 || recipe_.form == Form::invert) return;
    list_.scaling(e8m0_end_codes, "zero", "byte 0 is taken as a scale of zero",
                  [](const QuantCall& call, int64_t block) {
                    const Scaling right = call.scaling(block);
                    return right.scale == 0x1p-127F ? Scaling{right.scale, 0, true} : right;
                  });
  }

  QuantFaultList& list_;
  const QuantContract& contract_ = list_.contract;
  const Recipe& recipe_ = list_.quantizer.recipe();
  float range_ = list_.quantizer.range();
};

}  // namespace

void add_scale_faults(QuantFaultList& list) { ScaleFaults(list).add_all(); }

}  // namespace fp8check
