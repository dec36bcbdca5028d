// Probes of the output's rounding and range.
#include "ops/gemm/probes/parts.h"

namespace fp8check::gemm_probes {
namespace {

// The sorts of near_tie() that show any rounding, and any truncation or gain before it.
constexpr int64_t kPlainSorts = 4;

int dropped_bits(const GemmContract& contract, int bits) {
  return bits - format_of(contract.out).fraction_bits;
}

// A fraction of `bits` bits that lies on a tie of the output's format, or one bit to the side that
// the tie would not round to. After the plain sorts, each dropped bit in turn is that one.
int64_t near_tie(const GemmContract& contract, int bits, int64_t sort, Random& random) {
  const int dropped = dropped_bits(contract, bits);
  const int64_t ones = (int64_t{1} << bits) - 1;
  // Each bit that stays is set in one plain sort, and clear in another.
  const int64_t fraction = sort == 1 || sort == 3 ? ones : sort == 2 ? 0 : random.below(ones + 1);
  if (dropped <= 0) return fraction;
  const auto tie = [&](int64_t odd) {
    return ((fraction >> dropped & ~1) * 2 + odd * 2 + 1) << (dropped - 1);
  };
  sort %= 2 * dropped;
  if (sort < kPlainSorts) return std::array{tie(0), tie(0) + 1, tie(1) - 1, tie(1)}[sort];
  const int64_t bit = sort - kPlainSorts + 1;
  return bit < dropped - 1 ? tie(0) + (1 << bit) : tie(1) - (1 << (bit - dropped + 2));
}

// The groups of K that each turn shows.
int64_t groups_shown(const ProbeSetting& setting, Operand Gemm::*picker) {
  return std::min(rows_of(setting, picker), setting.groups);
}

// Each row of the picker has one +-1, in a block of its own.
void pick_scales(Gemm& gemm, Operand Gemm::*picker, int64_t first, Random& random) {
  fill_with_one_sign(gemm, gemm.*(picker == kA ? kB : kA), random);
  for_each_line(gemm.*picker, random, [&](const Line& line, Random& own) {
    const int64_t k = somewhere_in(gemm, from_the_ends(first + line.row, count_blocks(gemm)), own);
    line.set(k, line.row % 4 < 2 ? own.sign() : line.row % 4 == 2 ? 1 : -1);
  });
}

// Each output is one scale, on or beside a tie. That shows the rounding mode and any second
// rounding, and each bit of a scale that has no neighbour to cancel it.
template <Operand Gemm::*kScaled, Operand Gemm::*kPicker>
void ties(Gemm& gemm, const ProbeSetting& setting, Random random) {
  std::vector<float>& scales = (gemm.*kScaled).scales;
  const int64_t shown = groups_shown(setting, kPicker);
  const int64_t first = setting.turn * shown;
  for (int64_t row = 0; row < std::ssize(scales) / setting.groups; ++row) {
    for (int64_t i = 0; i < setting.groups; ++i) {
      const int64_t sort = first * scale_rows_of(setting, kScaled) + row * shown + i;
      scales[row * setting.groups + from_the_ends(first + i, setting.groups)] =
          scale_with(near_tie(gemm.contract, 23, sort, random));
    }
  }
  pick_scales(gemm, kPicker, first, random);
}

// Every output lies on a tie, which rounds down in the first turn and up in the second. So any one
// element shows its rounding, and the least error in its scales.
void all_ties(Gemm& gemm, const ProbeSetting& setting, Random random) {
  for (float& scale : gemm.b.scales) {
    const int64_t tie = near_tie(gemm.contract, 23, 0, random);
    const int dropped = dropped_bits(gemm.contract, 23);
    scale = scale_with(dropped > 0 ? tie | setting.turn << dropped : tie);
  }
  Random same_signs(0);
  pick_scales(gemm, kA, 0, same_signs);
}

// Ties with no help from scales. Each row of `b` holds numbers of up to 14 bits as octal
// digits, far apart in K, and each row of `a` holds the place values for one of them.
constexpr int kDigits = 5;
void sum_ties(Gemm& gemm, const ProbeSetting& setting, Random random) {
  const int64_t numbers = gemm.k() / kDigits;
  const int bits = std::min(sum_bits(gemm.contract), kUnitBits) - 1;
  for_each_line(gemm.b, random, [&](const Line& line, Random& own) {
    for (int64_t i = 0; i < numbers; ++i) {
      const int64_t sort = setting.turn * setting.n + line.row + i;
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
      const bool high = (i % setting.groups + setting.turn) % 2 == 0;
      const int64_t sort = (i / setting.groups + setting.turn / 2) % 2;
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

}  // namespace

void add_rounding_probes(const ProbeSetting& setting, ProbeList& list) {
  const bool whole = keeps_whole_scales(setting);
  // With several scales along K, their differences show the bits.
  const int64_t sorts =
      kPlainSorts + (setting.groups > 1 ? 0 : std::max(dropped_bits(setting.contract, 23) - 2, 0));
  const auto add_ties = [&](const char* kind, Operand Gemm::*scaled, auto fill) {
    const int64_t shown =
        scale_rows_of(setting, scaled) * groups_shown(setting, scaled == kA ? kB : kA);
    list.add(whole, kind, fill, ceil_div(sorts, shown), ceil_div(3, shown));
  };
  add_ties("ties-a", kA, ties<kA, kB>);
  add_ties("ties-b", kB, ties<kB, kA>);
  list.add(whole, "ties-all", all_ties, 2, 2);
  const bool digits = !is_integer(setting.operands) && setting.k >= kDigits;
  list.add(digits, "ties-sum", sum_ties, ceil_div(kPlainSorts, setting.n));
  list.add(digits && setting.blocks == 1 && setting.scales == ScaleKind::any &&
               sum_bits(setting.contract) == 24,
           "result-precision", tripled_sum_ties, ceil_div(kPlainSorts, setting.n));
  list.add(whole, "output-range", output_range,
           setting.a_scale_rows == 1 ? 4
           : setting.groups == 1     ? 2
                                     : 1);
  list.add(setting.f32_subnormals && setting.contract.out != Dtype::f16 &&
               setting.operands != Dtype::f16,
           "subnormal-outputs", subnormal_outputs);
}

}  // namespace fp8check::gemm_probes
