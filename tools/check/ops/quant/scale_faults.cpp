// Faults in how a block's amax becomes its stored scale, and the number that its elements meet.
#include <fmt/format.h>

#include <cmath>

#include "faults/mutant.h"
#include "numerics/format_traits.h"
#include "ops/quant/faults.h"

namespace fp8check {
namespace {

using Form = Recipe::Form;
using Power = Recipe::Power;

float rounded(Dtype dtype, float x, Rounding rounding = Rounding::nearest_even) {
  return static_cast<float>(decode(dtype, encode(dtype, x, rounding, Overflow::ieee)));
}

// The scale before it is rounded to a power of two.
Scaling unrounded(const QuantCall& call, int64_t block) {
  return call.edited(block, [](Recipe& recipe) { recipe.power = Power::none; });
}

class ScaleFaults {
 public:
  ScaleFaults(const QuantContract& setting, const Quantizer& quantizer, const FaultParams& params)
      : setting_(setting), recipe_(quantizer.recipe()), range_(quantizer.range()), params_(params) {
    if (recipe_.power == Power::none) add_operands();
    if (setting.is_static) {
      using_scale("scale-ignored", "the scale is taken as 1", [](float) { return 1.0F; });
      using_scale("scale-inverted", "x is multiplied by the scale", [](float s) { return 1 / s; });
      return;
    }
    // Of two that give the same bits, the earlier is named first.
    add_guards();
    if (recipe_.power != Power::none) add_exponents();
    add_ranges();
    if (recipe_.power == Power::none) add_mantissas();
  }

  std::vector<QuantFault> faults;

 private:
  template <class Of>
  void add(const char* kind, const std::string& how, const Of& scaling) {
    faults.push_back({kind, how, scaling});
  }
  void editing(const char* kind, const std::string& how, const std::function<void(Recipe&)>& edit) {
    add(kind, how,
        [edit](const QuantCall& call, int64_t block) { return call.edited(block, edit); });
  }
  // The changed scale is stored and used; only stored; or only used.
  template <class Change>
  void changing(const char* kind, const std::string& how, Change change) {
    add(kind, how, [change](const QuantCall& call, int64_t block) {
      return call.quantizer.given(change(call.scaling(block).scale));
    });
  }
  template <class Change>
  void storing(const char* kind, const std::string& how, Change change) {
    add(kind, how, [change](const QuantCall& call, int64_t block) {
      const Scaling right = call.scaling(block);
      return Scaling{change(right.scale), right.operand, right.divides};
    });
  }
  template <class Change>
  void using_scale(const char* kind, const std::string& how, Change change) {
    add(kind, how, [change](const QuantCall& call, int64_t block) {
      const float scale = call.scaling(block).scale;
      return Scaling{scale, change(scale), true};
    });
  }

  void add_operands() {
    const char* kind = "reciprocal-multiply";
    using Cast = Recipe::Cast;
    if (recipe_.cast != Cast::inverse && !setting_.is_static) {
      editing(kind, "it casts x * (F / amax)", [](Recipe& recipe) { recipe.cast = Cast::inverse; });
    }
    if (recipe_.cast != Cast::divide) using_scale(kind, "it casts x / scale", std::identity());
    if (recipe_.cast != Cast::reciprocal) {
      add(kind, "it casts x * (1 / scale)", [](const QuantCall& call, int64_t block) {
        const float scale = call.scaling(block).scale;
        return Scaling{scale, 1 / scale, false};
      });
    }
    for (const Dtype narrow : {Dtype::bf16, Dtype::f16}) {
      if (recipe_.scale_in_x_dtype) break;
      using_scale("narrow-intermediate", fmt::format("the divisor is {}", name_of(narrow)),
                  [narrow](float scale) { return rounded(narrow, scale); });
      add("narrow-intermediate", fmt::format("the reciprocal is {}", name_of(narrow)),
          [narrow](const QuantCall& call, int64_t block) {
            const float scale = call.scaling(block).scale;
            return Scaling{scale, rounded(narrow, 1 / scale), false};
          });
    }
  }

  void add_guards() {
    const char* kind = "unguarded-amax";
    const auto no_floor = [](Recipe& recipe) {
      recipe.amax_floor = recipe.scale_floor = 0;
      recipe.least = Recipe::Least::nothing;
    };
    const auto unfloored = [no_floor](auto amax_of) {
      return [=](const QuantCall& call, int64_t block) {
        Recipe recipe = call.quantizer.recipe();
        no_floor(recipe);
        const Amax amax = call.data.amaxes[block];
        return Quantizer(recipe, call.setting.in, call.setting.out, call.setting.amax_limit)
            .scaling({amax_of(amax.value), amax.nan});
      };
    };
    const float floor = std::max(recipe_.amax_floor, recipe_.scale_floor);
    if (floor > 0 || recipe_.least == Recipe::Least::scale_is_one) {
      editing(kind, "amax has no floor", no_floor);
    }
    if (floor > 0) {
      add(kind, "only an amax of zero is guarded",
          unfloored([floor](float amax) { return amax == 0 ? floor : amax; }));
      add(kind, "the floor is added to amax",
          unfloored([floor](float amax) { return amax + floor; }));
      editing(kind,
              recipe_.amax_floor > 0 ? "the floor is on the scale, and not on amax"
                                     : "the floor is on amax, and not on the scale",
              [](Recipe& recipe) { std::swap(recipe.amax_floor, recipe.scale_floor); });
    }
    if (recipe_.form == Form::invert) {
      add(kind, "F / amax may overflow", [range = range_](const QuantCall& call, int64_t block) {
        const float amax = call.floored(block);
        return amax > 0 && std::isinf(range / amax) ? Scaling{0, INFINITY, false}
                                                    : call.scaling(block);
      });
    } else if (recipe_.least != Recipe::Least::scale_is_one) {
      editing(kind, "a block of zeros gets the scale 1", [no_floor](Recipe& recipe) {
        no_floor(recipe);
        recipe.least = Recipe::Least::scale_is_one;
      });
    }
    const float least = params_.least_scale;
    add(kind, fmt::format("the least scale is {:g}", least),
        [least, plain = unfloored([](float amax) { return amax; })](const QuantCall& call,
                                                                    int64_t block) {
          const Scaling scaling = plain(call, block);
          const bool floored = scaling.scale < least || call.data.amaxes[block].value == 0;
          return floored ? call.quantizer.given(least) : scaling;
        });
    if (std::isinf(setting_.amax_limit)) return;
    add("scale-ignored", "scale_ub is ignored", [](const QuantCall& call, int64_t block) {
      return Quantizer(call.quantizer.recipe(), call.setting.in, call.setting.out)
          .scaling(call.data.amaxes[block]);
    });
  }

  void add_ranges() {
    const auto ranging = [&](const char* kind, float range) {
      if (range == range_) return;
      editing(kind, fmt::format("F is {}", range),
              [range](Recipe& recipe) { recipe.range = range; });
    };
    const Dtype sibling = sibling_of(setting_.out);
    const auto most = static_cast<float>(largest(sibling));
    ranging("fn-fnuz-swap", most);
    const bool swapped_224 = sibling == Dtype::e4m3fnuz;
    if (swapped_224) ranging("fn-fnuz-swap", 224);
    if (most != range_) {
      faults.push_back({"fn-fnuz-swap", fmt::format("it quantizes to {}", name_of(sibling)),
                        [sibling](const QuantCall& call, int64_t block) {
                          return Quantizer(call.quantizer.recipe(), call.setting.in, sibling,
                                           call.setting.amax_limit)
                              .scaling(call.data.amaxes[block]);
                        },
                        [sibling](const QuantCall& call, int64_t index, const Scaling& scaling) {
                          return Quantizer(call.quantizer.recipe(), call.setting.in, sibling)
                              .code(call.data.input(index), scaling);
                        }});
    }
    if (setting_.out == Dtype::e4m3fnuz && recipe_.range == 0) {
      editing("range-wrong", recipe_.fnuz_224 ? "F is 240, and not 224" : "F is 224, and not 240",
              [](Recipe& recipe) { recipe.fnuz_224 = !recipe.fnuz_224; });
    }
    const bool named = params_.range == most || (swapped_224 && params_.range == 224);
    if (!named && recipe_.power == Power::none) ranging("range-wrong", params_.range);
  }

  void add_mantissas() {
    const auto forming = [&](Form form, const char* how) {
      if (form == recipe_.form || (recipe_.either_form && form != Form::invert)) return;
      add("reciprocal-multiply", how, [form, range = range_](const QuantCall& call, int64_t block) {
        const float amax = call.floored(block);
        const float scale = form == Form::divide     ? amax / range
                            : form == Form::multiply ? amax * (1 / range)
                                                     : 1 / (range / amax);
        const bool inverse =
            form == Form::invert || call.quantizer.recipe().cast == Recipe::Cast::inverse;
        return inverse ? Scaling{scale, range / amax, false} : call.quantizer.given(scale);
      });
    };
    forming(Form::divide, "the scale is amax / F");
    forming(Form::multiply, "the scale is amax * (1 / F)");
    forming(Form::invert, "the scale is 1 / (F / amax)");

    const char* late = "scale-rounded-late";
    storing(late, "the stored scale is raised to a power of two",
            [](float scale) { return rounded(Dtype::e8m0, scale, Rounding::up); });
    storing(late, "the stored scale is cut down to a power of two",
            [](float scale) { return rounded(Dtype::e8m0, scale, Rounding::toward_zero); });
    storing("scale-inverted", "it stores 1 / scale", [](float scale) { return 1 / scale; });
    if (recipe_.scale_in_x_dtype) {
      return editing("skip-intermediate-round", "the scale is not rounded to the type of x",
                     [](Recipe& recipe) { recipe.scale_in_x_dtype = false; });
    }
    const char* kind = "narrow-intermediate";
    for (const Dtype narrow : {Dtype::bf16, Dtype::f16}) {
      const auto round = [narrow](float scale) { return rounded(narrow, scale); };
      storing(late, fmt::format("the stored scale is rounded to {}", name_of(narrow)), round);
      changing(kind, fmt::format("the scale is {}", name_of(narrow)), round);
      if (narrow == setting_.in) continue;
      add(kind, fmt::format("amax is rounded to {}", name_of(narrow)), narrowed_amax(narrow));
    }
    changing(kind, "the scale lacks its last bit", [](float scale) {
      return std::bit_cast<float>(std::bit_cast<uint32_t>(scale) & ~1U);
    });
    changing("scale-off-by-ulp", "the scale is one ULP high",
             [](float scale) { return std::nextafter(scale, INFINITY); });
    changing("scale-off-by-ulp", "the scale is one ULP low",
             [](float scale) { return std::nextafter(scale, 0.0F); });
  }

  static std::function<Scaling(const QuantCall&, int64_t)> narrowed_amax(Dtype narrow) {
    return [narrow](const QuantCall& call, int64_t block) {
      const Amax amax = call.data.amaxes[block];
      return call.quantizer.scaling({rounded(narrow, amax.value), amax.nan});
    };
  }

  void add_exponents() {
    const char* kind = "e8m0-exponent-off";
    if (setting_.in != Dtype::bf16)
      add(kind, "amax is rounded to bf16", narrowed_amax(Dtype::bf16));
    const auto mode = [&](Power power, const char* how) {
      if (power == recipe_.power || recipe_.form == Form::invert) return;
      editing(kind, how, [power](Recipe& recipe) { recipe.power = power; });
    };
    mode(Power::floor, "it takes the floor of log2(amax)");
    mode(Power::ceil, "it takes the ceiling of log2(amax)");
    mode(Power::even, "it rounds amax before it takes the exponent");
    mode(Power::from_1_75, "a quotient that is a power of two is doubled");
    if (recipe_.power < Power::up) mode(Power::up, "it takes the ceiling of log2(amax / F)");
    if (recipe_.power == Power::up && setting_.in == Dtype::f32) {
      mode(Power::up_by_log, "it takes the ceiling of an f32 log2");
    }
    const auto rounding = [&](Rounding variant, const char* how) {
      add(kind, how, [variant](const QuantCall& call, int64_t block) {
        const float scale = std::max(unrounded(call, block).scale, 0x1p-127F);
        return call.quantizer.given(rounded(Dtype::e8m0, scale, variant));
      });
    };
    rounding(Rounding::toward_zero, "amax / F is cut down to a power of two");
    rounding(Rounding::nearest_away, "amax / F goes to the nearest power of two");
    changing(kind, "the exponent is one too high", [](float scale) { return 2 * scale; });
    storing(kind, "the stored exponent is one too high", [](float scale) { return 2 * scale; });
    add("scale-rounded-late", "the codes follow the scale before it is rounded",
        [](const QuantCall& call, int64_t block) {
          Scaling scaling = unrounded(call, block);
          scaling.scale = call.scaling(block).scale;
          return scaling;
        });
    if (recipe_.amax_floor > 0 || recipe_.scale_floor > 0 || recipe_.form == Form::invert) return;
    add("e8m0-end-codes", "byte 0 is taken as a scale of zero",
        [](const QuantCall& call, int64_t block) {
          const Scaling right = call.scaling(block);
          return right.scale == 0x1p-127F ? Scaling{right.scale, 0, true} : right;
        });
  }

  const QuantContract& setting_;
  const Recipe& recipe_;
  float range_;
  FaultParams params_;
};

}  // namespace

std::vector<QuantFault> scale_faults(const QuantContract& setting, const Quantizer& quantizer,
                                     const FaultParams& params) {
  return ScaleFaults(setting, quantizer, params).faults;
}

}  // namespace fp8check
