// The choices on which quantizers disagree, as data. Real = code * scale. F is the largest code in
// use, amax the largest magnitude under one scale, and all arithmetic is f32.
#pragma once

#include <string_view>
#include <vector>

#include "numerics/names.h"
#include "units/special_functions.h"

namespace fp8check {

// What one scale covers. A library may have a recipe for each; blocks count as groups.
enum class Scope : uint8_t { group, token, tensor };

struct Recipe {
  // The scale, from a = max(amax, amax_floor).
  enum class Form : uint8_t {
    divide,    // a / F
    multiply,  // a * (1/F)
    invert,    // 1 / (F/a), with F/a = 1 if a is 0, Inf or NaN, and x's largest value if it is Inf
    plain_invert  // 1 / (F/a)
  };
  // Rounding the scale to a power of two. With amax = f * 2^p and F = g * 2^E, for f, g in [1, 2):
  enum class Power : uint8_t {
    none,
    floor,      // 2^(p-E)
    ceil,       // twice that if f > 1
    even,       // twice that if f rounds to 2 at the codes' precision
    from_1_75,  // twice that if f >= 1.75
    up,         // the least that is not under the scale; with `invert`, F/a is cut down instead
    up_by_log   // ceil of an f32 log2, which may miss a scale just above a power of two
  };
  enum class Cast : uint8_t {
    divide,      // x / scale
    reciprocal,  // x * (1/scale)
    inverse      // x * (F/a)
  };
  // What is done about the least scale: 0, or 2^-127 for powers of two.
  enum class Least : uint8_t {
    nothing,
    scale_is_one,
    factor_is_zero,
    factor_is_one,
    divisor_is_normal  // divide by 2^-126, and by Inf in place of NaN
  };
  enum class NanAmax : uint8_t { unspecified, ignored, spreads };
  // The code for a NaN, whether it is an input or comes from 0/0, 0*Inf or Inf/Inf.
  enum class NanCode : uint8_t { unspecified, nan, highest, lowest, zero };
  // The code for an infinite input. A computed one is whatever its scaling makes of it.
  enum class InfCode : uint8_t { computed, unspecified, nan, saturated };
  enum class Groups : uint8_t { any, whole, whole_32_to_128, whole_32 };
  // The calls on which a library takes this row.
  enum class When : uint8_t {
    always,
    bf16_input,
    other_input,
    one_group,  // each row of x is one group
    short_rows  // K is 32, 64 or 128
  };

  std::string_view name;
  Scope scope = Scope::group;
  Evidence evidence = Evidence::published;

  float range = 0;        // F, if it is not the format's largest value
  bool fnuz_224 = false;  // F is 224 for e4m3fnuz, not 240
  float amax_floor = 0;
  Form form = Form::divide;
  bool either_form = false;  // `divide` and `multiply` both occur, by compiler and device
  float scale_floor = 0;
  bool scale_in_x_dtype = false;
  Power power = Power::none;
  bool finite_power = false;  // an infinite scale becomes 2^127
  Least least = Least::nothing;

  Cast cast = Cast::divide;
  int approximate = 0;    // the multiplier that stands for a division may be off by this many ULPs
  bool div_full = false;  // that division is Triton's `/`, which is div.full on NVIDIA GPUs
  const SpecialFunctions* divider = nullptr;  // if set, it has the bits of this unit's div.full
  bool flushes = false;                       // subnormal inputs and scales may count as zero
  bool clamps = true;                         // to +-F; without that, overflow may saturate or not
  NanAmax nan_amax = NanAmax::unspecified;
  NanCode nan_code = NanCode::unspecified;
  InfCode inf_code = InfCode::computed;
  bool opens_inf = true;  // an unspecified `nan_amax` leaves open a block with an Inf too

  Groups groups = Groups::any;  // "whole": K is a multiple of the group
  When when = When::always;
  // Whether the probe `recipes` searches for inputs that tell it from the others. Each row in that
  // search may rename the probe's cases, so one that its inputs tell apart anyway stays out.
  bool searched = true;

  bool operator==(const Recipe&) const = default;

  // Whether an infinite input gets one code under any scale but NaN.
  [[nodiscard]] bool fixes_inf() const { return inf_code >= InfCode::nan; }
};

Names recipe_names();

// Every way in which a kernel may follow the named recipe, the reference's first. One call follows
// one of them throughout. A name with no row for `scope` keeps its first row. Throws Error.
std::vector<Recipe> find_recipe(std::string_view name, Scope scope);

// The recipe itself, unless it names div.full and `unit` is a model of that. Then there are two
// recipes that leave no quotient open: with the reference's IEEE division, and with the unit's.
// On an H200 with Triton 3.6, the group quantizers of vLLM 0.36.0 and SGLang 1.0.1, vLLM's cache
// store, and kernels with the expressions of DeepSeek-V3's act_quant and of aiter's token and
// static quantizers pass 2,692 generated cases under this rule. Each fails under division_ulps=0.
std::vector<Recipe> with_exact_divisions(const Recipe& recipe, const SpecialFunctions* unit);

}  // namespace fp8check
