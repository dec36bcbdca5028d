// Probes of where a kernel rounds: the output's rounding and range, and how many bits each
// intermediate sum keeps.
#include "ops/gemm/lone_products.h"
#include "ops/gemm/probes/parts.h"

namespace fp8check::gemm_probes {
namespace {

// The sorts of near_tie() that show any rounding, and any truncation or gain before it.
constexpr int64_t kPlainSorts = 4;

int dropped_bits(const GemmContract& contract, int bits) {
  return bits - format_of(contract.out).fraction_bits;
}

// Whether a scale of 24 bits is rounded just once in an output of one product.
bool keeps_lone_scales(ProbeSetting setting) {
  if (has_slices_like_output(setting.contract)) setting.contract.partials = Dtype::f32;
  return keeps_whole_scales(setting);
}

// The groups of K that each case shows.
int64_t groups_shown(const ProbeSetting& setting, Side picker) {
  return std::min(rows_of(setting, picker), setting.groups);
}

// Each output is one scale, on or beside a tie. That shows the rounding mode and any second
// rounding, and each bit of a scale that has no neighbour to cancel it.
template <Side kScaled, Side kPicker = other_side(kScaled)>
void ties(Gemm& gemm, const ProbeSetting& setting, Random random) {
  std::vector<float>& scales = (gemm.*kScaled).scales;
  const int64_t shown = groups_shown(setting, kPicker);
  const int64_t first = setting.case_index * shown;
  for (int64_t row = 0; row < std::ssize(scales) / setting.groups; ++row) {
    for (int64_t i = 0; i < setting.groups; ++i) {
      const int64_t sort = first * scale_rows_of(setting, kScaled) + row * shown + i;
      scales[row * setting.groups + from_the_ends(first + i, setting.groups)] =
          scale_with(near_tie(gemm.contract, 23, sort, random));
    }
  }
  pick_scales(gemm, kPicker, first, random);
}

// Every output lies on a tie, which rounds down in the first case and up in the second. So any one
// element shows its rounding, and the least error in its scales.
void all_ties(Gemm& gemm, const ProbeSetting& setting, Random random) {
  const int dropped = dropped_bits(gemm.contract, 23);
  for (float& scale : gemm.b.scales) {
    const int64_t tie = near_tie(gemm.contract, 23, 0, random);
    // Under truncation, each lies just under a code, and then on one.
    const int64_t next = gemm.contract.truncates()
                             ? tie + setting.case_index
                             : tie | setting.case_index << std::max(dropped, 0);
    scale = scale_with(dropped > 0 ? next : tie);
  }
  Random same_signs(0);
  pick_scales(gemm, kA, 0, same_signs);
}

// Truncation hides the low bits that a lone scale loses. So each scale is a third, rounded up to 22
// bits, and each output is three times that, which is just over a power of two.
template <Side kScaled>
void thirds(Gemm& gemm, const ProbeSetting& /*setting*/, Random random) {
  std::ranges::fill((gemm.*kScaled).scales, 0x1.555558p-2F);
  pick_scales(gemm, other_side(kScaled), 0, random);
  Tensor& picker = (gemm.*other_side(kScaled)).codes;
  for (int64_t i = 0; i < picker.size(); ++i) {
    if (picker.code(i) != 0) picker.set_value(i, 3 * picker.value(i));
  }
}

// A scale that is rounded like the output shows only in its multiples. Each output is a scale times
// two small integers, and has 24 bits, or 14 if the unit may hold it.
template <Side kScaled>
void multiples(Gemm& gemm, const ProbeSetting& setting, Random random) {
  const bool is_long = keeps_lone_scales(setting);
  const int bits = is_long ? 15 : 9;
  for (float& scale : (gemm.*kScaled).scales) {
    scale = scale_with((random.below(1 << bits) | 1) << (23 - bits));
  }
  pick_scales(gemm, other_side(kScaled), 0, random);
  for (Operand* operand : {&gemm.a, &gemm.b}) {
    if (!is_long && operand == &(gemm.*kScaled)) continue;
    for_each_line(*operand, random, [&](const Line& line, Random& own) {
      for (int64_t k = 0; k < gemm.k(); ++k) {
        const double sign = operand->codes.value(line.row * gemm.k() + k);
        if (sign != 0) line.set(k, sign * own.between(1, 15));
      }
    });
  }
}

// Ties with no help from scales. Each row of `b` holds numbers of up to 14 bits as octal
// digits, far apart in K, and each row of `a` holds the place values for one of them.
constexpr int kDigits = 5;
void sum_ties(Gemm& gemm, const ProbeSetting& setting, Random random) {
  const int64_t numbers = gemm.k() / kDigits;
  const int bits = std::min(sum_bits(gemm.contract), kUnitBits) - 1;
  for_each_line(gemm.b, random, [&](const Line& line, Random& own) {
    for (int64_t i = 0; i < numbers; ++i) {
      const int64_t sort = setting.case_index * setting.n + line.row + i;
      const int64_t number = 1 << bits | near_tie(gemm.contract, bits, sort, own);
      for (int place = 0; place < kDigits; ++place) {
        line.set(place * numbers + i, static_cast<double>(number >> 3 * place & 7));
      }
    }
  });
  for_each_line(gemm.a, random, [&](const Line& line, Random& own) {
    const double sign = own.sign();
    for (int place = 0; place < kDigits; ++place) {
      line.set(place * numbers + line.row * setting.n % numbers, sign * pow2(3 * place - 6));
    }
  });
}

// One block's result has no other to cancel against. But if it is rounded like the output before a
// scale of 3, it moves by up to 3/4 of the output's step.
void tripled_sum_ties(Gemm& gemm, const ProbeSetting& setting, Random random) {
  sum_ties(gemm, setting, random);
  std::ranges::fill(gemm.a.scales, 3);
}

// Each output is a product of two scales at an end of the output's range: one that just overflows
// or just does not, or the least that no legal kernel may flush.
void output_range(Gemm& gemm, const ProbeSetting& setting, Random random) {
  const Format& out = format_of(gemm.contract.out);
  const int dropped = dropped_bits(gemm.contract, 23);
  const int64_t overflowing = (1 << 23) - (dropped > 0 ? 1 << (dropped - 1) : 1);
  const int low = std::max(out.min_exponent() - out.fraction_bits, -125);
  for (const auto operand : {kA, kB}) {
    std::vector<float>& scales = (gemm.*operand).scales;
    for (int64_t i = 0; i < std::ssize(scales); ++i) {
      const bool high = (i % setting.groups + setting.case_index) % 2 == 0;
      const int64_t sort = (i / setting.groups + setting.case_index / 2) % 2;
      const int exponent = high ? out.bias : low;
      const float digits = scale_with(high ? overflowing - sort : (1 - sort) << 22);
      scales[i] = static_cast<float>(operand == kA ? digits * pow2(exponent - exponent / 2)
                                                   : pow2(exponent / 2));
    }
  }
  pick_scales(gemm, setting.m > setting.n ? kA : kB, 0, random);
}

// Each output is one product, from 1 to 225 times the least subnormal of bf16. Codes and scales
// are normal, and so is the product of two scales, unless the codes are integers.
void subnormal_outputs(Gemm& gemm, const ProbeSetting& setting, Random random) {
  const auto picker = setting.m > setting.n ? kA : kB;
  for (const auto operand : {kA, kB}) {
    const int whole = operand == kA ? -66 : -67;
    const int in_codes = setting.scales == ScaleKind::none ? whole
                         : is_fp8(setting.operands)        ? -6
                                                           : 0;
    std::ranges::fill((gemm.*operand).scales, static_cast<float>(pow2(whole - in_codes)));
    for_each_line(gemm.*operand, random, [&](const Line& line, Random& own) {
      const int64_t picked = own.below(gemm.k());
      const double unit = own.sign() * pow2(in_codes);
      for (int64_t k = 0; k < gemm.k(); ++k) {
        if (operand != picker || k == picked) line.set(k, unit * own.between(1, 15));
      }
    });
  }
}

// Products of +-2^-9 in [begin, end), and zeros elsewhere.
void add_faint_terms(Gemm& gemm, int64_t begin, int64_t end, int64_t terms, Random& random) {
  for (Operand* operand : {&gemm.a, &gemm.b}) {
    for_each_line(*operand, random, [&](const Line& line, Random& own) {
      line.fill_with_signs(begin, end, operand == &gemm.a ? 0x1p-5 : 0x1p-4, own);
    });
  }
  thin(gemm, terms, random);
}

// Products at two positions that cancel, each 2^bits times a faint one.
void add_cancelling_pair(Gemm& gemm, int64_t first, int64_t second, int bits, Random& random) {
  for (Operand* operand : {&gemm.a, &gemm.b}) {
    const bool is_a = operand == &gemm.a;
    const double magnitude = pow2(is_a ? (bits + 1) / 2 - 5 : bits / 2 - 4);
    for_each_line(*operand, random, [&](const Line& line, Random& own) {
      const double value = own.sign() * magnitude;
      line.set(first, value);
      line.set(second, is_a ? -value : value);
    });
  }
}

// Faint terms beside large ones that cancel within a block: the unit must keep 14 bits.
void run_precision(Gemm& gemm, const ProbeSetting& /*setting*/, Random random) {
  const int64_t half = int64_t{1} << (sum_bits(gemm.contract) - 1);
  add_faint_terms(gemm, 0, gemm.k(), half - 1, random);
  const int64_t step = gemm.a.groups > 1 ? 1 : 2;  // blocks, so that no run holds two pairs
  const int64_t pairs = std::min(ceil_div(count_blocks(gemm), step), half >> (kUnitBits - 1));
  for (int64_t pair = 0; pair < pairs; ++pair) {
    const int64_t first = somewhere_in(gemm, step * pair, random);
    const int64_t second = somewhere_in(gemm, step * pair, random);
    if (first != second) add_cancelling_pair(gemm, first, second, kUnitBits - 1, random);
  }
}

// The same, but the large ones cancel between blocks: the unit's result must keep 14 bits too.
// Each row of the longer operand picks its own two blocks.
void result_precision(Gemm& gemm, const ProbeSetting& setting, Random random) {
  add_faint_terms(gemm, 0, gemm.k(), (int64_t{1} << (sum_bits(gemm.contract) - 1)) - 1, random);
  const int64_t blocks = count_blocks(gemm);
  std::vector<int64_t> places(blocks);
  for (int64_t i = 0; i < blocks; ++i) places[i] = somewhere_in(gemm, i, random);
  const auto picker = setting.m > setting.n ? kA : kB;
  for (const auto operand : {kA, kB}) {
    for_each_line(gemm.*operand, random, [&](const Line& line, Random& own) {
      const double large = own.sign() * 4;
      for (const int64_t k : places) line.set(k, operand == picker ? 0 : large);
      if (operand != picker) return;
      line.set(places[from_the_ends(2 * line.row, blocks)], large);
      line.set(places[from_the_ends(2 * line.row + 1, blocks)], -large);
    });
  }
}

// Faint terms between large ones at the two ends of K: every later sum must keep its bits.
void sum_precision(Gemm& gemm, const ProbeSetting& /*setting*/, Random random) {
  const int bits = sum_bits(gemm.contract) - 1;
  const int64_t apart = gemm.a.groups > 1 ? 1 : 2;  // blocks, so that no run holds both sorts
  const int64_t blocks = count_blocks(gemm);
  add_faint_terms(gemm, apart * gemm.block(), (blocks - apart) * gemm.block(), (1 << bits) - 1,
                  random);
  // A whole block of them has an even sum, which would leave the last bit unused.
  for_each_line(gemm.b, random, [&](const Line& line, Random& own) {
    line.set_code(somewhere_in(gemm, apart, own), 0);
  });
  const int64_t first = somewhere_in(gemm, 0, random);
  add_cancelling_pair(gemm, first, somewhere_in(gemm, blocks - 1, random), bits, random);
}

// The same for int8, whose unit must keep every bit: the large products come by the hundred.
void integer_precision(Gemm& gemm, const ProbeSetting& /*setting*/, Random random) {
  const int64_t ends = std::min<int64_t>(gemm.k() / 3, 900);
  for (Operand* operand : {&gemm.a, &gemm.b}) {
    for_each_line(*operand, random, [&](const Line& line, Random& own) {
      line.fill_with_signs(ends, gemm.k() - ends, 1, own);
      for (int64_t k = 0; k < ends; ++k) {
        const double large = operand == &gemm.a ? own.between(120, 127) : own.between(-128, -121);
        line.set(k, large);
        line.set(gemm.k() - 1 - k, operand == &gemm.a ? -large : large);
      }
    });
  }
}

}  // namespace

// A tie of the output's format, or one bit to the side that the tie would not round to. After the
// plain sorts, each dropped bit in turn is that one. Truncation changes at the codes themselves.
int64_t near_tie(const GemmContract& contract, int bits, int64_t sort, Random& random) {
  const int dropped = dropped_bits(contract, bits);
  const int64_t ones = (int64_t{1} << bits) - 1;
  // Each bit that stays is set in one plain sort, and clear in another.
  const int64_t fraction = sort == 1 || sort == 3 ? ones : sort == 2 ? 0 : random.below(ones + 1);
  if (dropped <= 0) return fraction;
  const int64_t rest = (int64_t{1} << dropped) - 1;
  if (contract.truncates()) return sort % 2 == 0 ? fraction | rest : fraction & ~rest;
  const auto tie = [&](int64_t odd) {
    return ((fraction >> dropped & ~1) * 2 + odd * 2 + 1) << (dropped - 1);
  };
  sort %= 2 * dropped;
  if (sort < kPlainSorts) return std::array{tie(0), tie(0) + 1, tie(1) - 1, tie(1)}[sort];
  const int64_t bit = sort - kPlainSorts + 1;
  return bit < dropped - 1 ? tie(0) + (1 << bit) : tie(1) - (1 << (bit - dropped + 2));
}

void pick_scales(Gemm& gemm, Side picker, int64_t first, Random& random) {
  fill_with_one_sign(gemm, gemm.*other_side(picker), random);
  for_each_line(gemm.*picker, random, [&](const Line& line, Random& own) {
    const int64_t k = somewhere_in(gemm, from_the_ends(first + line.row, count_blocks(gemm)), own);
    line.set(k, line.row % 4 < 2 ? own.sign() : line.row % 4 == 2 ? 1 : -1);
  });
}

void add_rounding_probes(const ProbeSetting& setting, ProbeList& list) {
  const bool whole = keeps_whole_scales(setting);
  const bool lone = keeps_lone_scales(setting);
  const bool truncates = setting.contract.truncates();
  // With several scales along K, their differences show the bits.
  const bool has_differences = whole && setting.groups > 1;
  const int64_t sorts =
      kPlainSorts +
      (has_differences || truncates ? 0 : std::max(dropped_bits(setting.contract, 23) - 2, 0));
  const auto add_ties = [&](const char* kind, Side scaled, auto fill) {
    const int64_t shown =
        scale_rows_of(setting, scaled) * groups_shown(setting, other_side(scaled));
    list.add(lone, kind, fill, ceil_div(sorts, shown), ceil_div(3, shown));
  };
  add_ties("ties-a", kA, ties<kA>);
  add_ties("ties-b", kB, ties<kB>);
  list.add(lone, "ties-all", all_ties, 2, 2);
  list.add(lone && truncates, "thirds-a", thirds<kA>);
  list.add(lone && truncates, "thirds-b", thirds<kB>);
  const bool multiplies =
      setting.scales == ScaleKind::any && has_slices_like_output(setting.contract);
  list.add(multiplies, "multiples-a", multiples<kA>);
  list.add(multiplies, "multiples-b", multiples<kB>);
  const bool digits = !is_integer(setting.operands) && setting.k >= kDigits;
  list.add(digits, "ties-sum", sum_ties, ceil_div(kPlainSorts, setting.n));
  list.add(digits && setting.blocks == 1 && setting.scales == ScaleKind::any &&
               sum_bits(setting.contract) == 24,
           "result-precision", tripled_sum_ties, ceil_div(kPlainSorts, setting.n));
  const bool fp8_output = is_fp8(setting.contract.out);
  list.add(whole && !fp8_output, "output-range", output_range,
           setting.a_scale_rows == 1 ? 4
           : setting.groups == 1     ? 2
                                     : 1);
  list.add(setting.f32_subnormals && setting.contract.out != Dtype::f16 && !fp8_output &&
               setting.operands != Dtype::f16,
           "subnormal-outputs", subnormal_outputs);

  const GemmContract& contract = setting.contract;
  const bool floats = !is_integer(setting.operands);
  list.add(floats && sum_bits(contract) >= kUnitBits && setting.k > 2, "run-precision",
           run_precision);
  list.add(floats && sum_bits(contract) >= kUnitBits && setting.blocks > 1, "result-precision",
           result_precision);
  list.add(floats && setting.blocks >= (setting.groups > 1 ? 3 : 5), "sum-precision",
           sum_precision);
  list.add(!floats && sum_bits(contract) == 24, "sum-precision", integer_precision);
}

}  // namespace fp8check::gemm_probes

void fp8check::fill_to_show_promotion(Gemm& gemm, Random random) {
  gemm_probes::add_faint_terms(gemm, kPromotion, kPromotion + kCut - 1, gemm.k(), random);
  gemm_probes::add_cancelling_pair(gemm, 1, 2 * kPromotion, 20, random);
}
