// Probes of the scales' bits and range, and of the output's rounding.
#include "ops/gemm/probes/parts.h"

namespace fp8check::gemm_probes {
namespace {

// A scale in [1, 2) with this fraction, in units of 2^-23.
float scale_with(int64_t fraction) {
  return static_cast<float>(1 + static_cast<double>(fraction) * 0x1p-23);
}

// Makes every code of a row +1, or every code -1.
void fill_with_one_sign(const Gemm& gemm, Operand& operand, Random& random) {
  for_each_line(operand, random, [&](const Line& line, Random& own) {
    const uint32_t code = code_of(line.dtype(), own.sign());
    for (int64_t k = 0; k < gemm.k(); ++k) line.set_code(k, code);
  });
}

// The scales of two neighbouring blocks differ in each bit of one byte of their mantissa, and the
// output is their difference. So each bit of a scale decides a bit of even a bf16 output.
template <Operand Gemm::*kScaled, Operand Gemm::*kPicker, int kFirstByte = 0>
void scale_bits(Gemm& gemm, ScaleKind /*scales*/, Random random) {
  Operand& scaled = gemm.*kScaled;
  const int64_t pairs = scaled.groups / 2;
  for (int64_t row = 0; row < std::ssize(scaled.scales) / scaled.groups; ++row) {
    for (int64_t pair = 0; pair < pairs; ++pair) {
      const int64_t first = random.below(1 << 23);
      const int64_t flipped = 0xFF
                              << std::min<int64_t>((kFirstByte + row * pairs + pair) % 3 * 8, 15);
      scaled.scales[row * scaled.groups + 2 * pair] = scale_with(first);
      scaled.scales[row * scaled.groups + 2 * pair + 1] = scale_with(first ^ flipped);
    }
  }
  for (float& scale : (gemm.*kPicker).scales) scale = 0x1p10;  // keeps an f16 output normal
  fill_with_one_sign(gemm, scaled, random);
  for_each_line(gemm.*kPicker, random, [&](const Line& line, Random& own) {
    line.set(somewhere_in(gemm, 2 * (line.row % pairs), own), 1);
    line.set(somewhere_in(gemm, 2 * (line.row % pairs) + 1, own), -1);
  });
}

// With one scale along K, no two can cancel. So each output is a scale of 14 bits times a small
// integer, which carries the scale's low bits into it.
template <Operand Gemm::*kScaled, Operand Gemm::*kPicker>
void scale_multiples(Gemm& gemm, ScaleKind /*scales*/, Random random) {
  for (float& scale : (gemm.*kScaled).scales)
    scale = scale_with(random.below(1 << 13) << 10 | 1 << 10);
  for (float& scale : (gemm.*kPicker).scales) scale = random.below(2) == 0 ? 0.75F : 3;
  for_each_line(gemm.*kScaled, random, [&](const Line& line, Random& own) {
    for (int64_t k = 0; k < gemm.k(); ++k) line.set(k, own.between(1, 15));
  });
  for_each_line(gemm.*kPicker, random, [&](const Line& line, Random& own) {
    const int64_t k = own.below(gemm.k());
    const double sign = own.sign();
    line.set(k, sign * own.between(1, 15));
  });
}

// Where sums keep few bits, each output is one scale with as many as they keep.
template <Operand Gemm::*kScaled, Operand Gemm::*kPicker>
void short_scales(Gemm& gemm, ScaleKind /*scales*/, Random random) {
  const int bits = std::min(sum_bits(gemm.contract), kUnitBits - 3);
  const int most = sum_bits(gemm.contract) >= kUnitBits ? 7 : 1;
  for (float& scale : (gemm.*kScaled).scales) {
    scale = scale_with((random.below(1 << (bits - 1)) | 1) << (24 - bits));
  }
  fill_with_one_sign(gemm, gemm.*kScaled, random);
  for_each_line(gemm.*kPicker, random, [&](const Line& line, Random& own) {
    const int64_t k = somewhere_in(gemm, line.row % count_blocks(gemm), own);
    line.set(k, own.between(1, most));
  });
}

// `positions`, with one operand's scales far above one and the other's as far below. An f16 output
// also overflows in some rows, and is subnormal in others.
void far_scales(Gemm& gemm, ScaleKind scales, Random random) {
  positions(gemm, scales, random);
  std::fill(gemm.bias.begin(), gemm.bias.end(), 0);
  const bool short_output = gemm.contract.out == Dtype::f16 && gemm.contract.partials == Dtype::f32;
  constexpr std::array kOutputShifts{14, -25, 0, -20, 10};
  for (Operand* operand : {&gemm.a, &gemm.b}) {
    const bool is_a = operand == &gemm.a;
    for (int64_t i = 0; i < std::ssize(operand->scales); ++i) {
      const int far = (i % operand->groups % 2 == 0) == is_a ? -64 : 64;
      const int shift = is_a && short_output ? kOutputShifts[i / operand->groups % 5] : 0;
      operand->scales[i] *= static_cast<float>(pow2(far + shift));
    }
  }
}

// The e8m0 codes 0 and 254, and others towards the middle. In each block one operand has such a
// scale, and the other's brings the products back. No intermediate leaves f32's normal range.
void scale_range(Gemm& gemm, ScaleKind /*scales*/, Random random) {
  // A row of the longer operand has codes under just one of the four sorts of block.
  const Operand* const sparse = gemm.m() > gemm.n() ? &gemm.a : &gemm.b;
  const int64_t sorts = std::min<int64_t>(gemm.a.groups, 4);
  for (Operand* operand : {&gemm.a, &gemm.b}) {
    for (int64_t i = 0; i < std::ssize(operand->scales); ++i) {
      const int64_t group = i % operand->groups;
      const bool at_end = (group % 2 == 0) == (operand == &gemm.a);
      const auto inward = static_cast<int>(group / 4 * 13 % 110);
      const int low = at_end ? inward - 127 : 111 - inward;
      const int high = at_end ? 127 - inward : inward - 117;
      operand->scales[i] = static_cast<float>(pow2(group % 4 < 2 ? low : high));
    }
    for_each_line(*operand, random, [&](const Line& line, Random& own) {
      for (int64_t k = 0; k < gemm.k(); k += gemm.block()) {
        const int64_t sort = gemm.group_at(k) % 4;
        if (operand == sparse && sort != line.row % sorts) continue;
        line.fill_with_signs(k, std::min(k + gemm.block(), gemm.k()), sort < 2 ? 4 : 0x1p-4, own);
      }
    });
  }
  thin(gemm, (int64_t{1} << sum_bits(gemm.contract)) - 1, random);
}

// A fraction of `bits` bits that lies on a tie of the output's format or, in two turns of three,
// one bit to the side that the tie would not round to.
int64_t near_tie(const Gemm& gemm, int bits, int64_t turn, Random& random) {
  const int dropped = bits - format_of(gemm.contract.out).fraction_bits;
  const int64_t fraction = random.below(int64_t{1} << bits);
  if (dropped <= 0) return fraction;
  const int64_t odd = turn % 3 == 0 ? turn / 3 % 2 : turn % 3 - 1;
  const int64_t tie = ((fraction >> dropped & ~1) * 2 + odd * 2 + 1) << (dropped - 1);
  const int64_t nudge = turn % 3 == 0 ? 0 : int64_t{1} << (turn / 3 % (dropped - 1));
  return odd == 0 ? tie + nudge : tie - nudge;
}

// Each output is one scale, on or beside a tie. That shows the rounding mode, and any second
// rounding.
template <Operand Gemm::*kScaled, Operand Gemm::*kPicker, int kFirstTurn = 0>
void ties(Gemm& gemm, ScaleKind /*scales*/, Random random) {
  int64_t turn = kFirstTurn;
  for (float& scale : (gemm.*kScaled).scales)
    scale = scale_with(near_tie(gemm, 23, turn++, random));
  fill_with_one_sign(gemm, gemm.*kScaled, random);
  for_each_line(gemm.*kPicker, random, [&](const Line& line, Random& own) {
    const int64_t k = somewhere_in(gemm, line.row % count_blocks(gemm), own);
    line.set(k, own.sign());
  });
}

// The same with no help from scales. Each row of `b` holds numbers of up to 14 bits as octal
// digits, far apart in K, and each row of `a` holds the place values for one of them.
constexpr int kDigits = 5;
void sum_ties(Gemm& gemm, ScaleKind /*scales*/, Random random) {
  const int64_t numbers = gemm.k() / kDigits;
  const int bits = std::min(sum_bits(gemm.contract), kUnitBits) - 1;
  for_each_line(gemm.b, random, [&](const Line& line, Random& own) {
    for (int64_t i = 0; i < numbers; ++i) {
      const int64_t number = 1 << bits | near_tie(gemm, bits, line.row + i, own);
      for (int place = 0; place < kDigits; ++place) {
        line.set(place * numbers + i, static_cast<double>(number >> 3 * place & 7));
      }
    }
  });
  for_each_line(gemm.a, random, [&](const Line& line, Random& own) {
    const int64_t i = own.below(numbers);
    const double sign = own.sign();
    for (int place = 0; place < kDigits; ++place) {
      line.set(place * numbers + i, sign * pow2(3 * place - 6));
    }
  });
}

}  // namespace

void add_scale_probes(const ProbeSetting& setting, ProbeList& list) {
  const GemmContract& contract = setting.contract;
  const bool floats = !is_integer(setting.operands);
  const bool whole_scales = setting.scales == ScaleKind::any && contract.partials == Dtype::f32 &&
                            (contract.promoted || !setting.scales_along_k);
  // Too few scales to show all three bytes of a mantissa take more cases.
  const bool paired = whole_scales && setting.scales_along_k;
  list.add(paired, "scale-bits-a", scale_bits<kA, kB>);
  list.add(paired && setting.a_scale_pairs < 2, "scale-bits-a", scale_bits<kA, kB, 1>);
  list.add(paired && setting.a_scale_pairs < 3, "scale-bits-a", scale_bits<kA, kB, 2>);
  list.add(paired, "scale-bits-b", scale_bits<kB, kA>);
  list.add(paired && setting.b_scale_pairs < 2, "scale-bits-b", scale_bits<kB, kA, 1>);
  list.add(paired && setting.b_scale_pairs < 3, "scale-bits-b", scale_bits<kB, kA, 2>);
  list.add(setting.scales == ScaleKind::any && !whole_scales, "scale-bits-a", short_scales<kA, kB>);
  list.add(setting.scales == ScaleKind::any && !whole_scales, "scale-bits-b", short_scales<kB, kA>);
  list.add(whole_scales && !setting.scales_along_k, "scale-bits-a", scale_multiples<kA, kB>);
  list.add(whole_scales && !setting.scales_along_k, "scale-bits-b", scale_multiples<kB, kA>);
  list.add(setting.scales == ScaleKind::e8m0, "scale-range", scale_range);
  list.add(setting.scales == ScaleKind::any, "scale-range", far_scales);
  // A single scale takes its three turns in three cases.
  list.add(whole_scales, "ties-a", ties<kA, kB>);
  list.add(whole_scales && setting.single_a_scale, "ties-a", ties<kA, kB, 1>);
  list.add(whole_scales && setting.single_a_scale, "ties-a", ties<kA, kB, 2>);
  list.add(whole_scales, "ties-b", ties<kB, kA>);
  list.add(whole_scales && setting.single_b_scale, "ties-b", ties<kB, kA, 1>);
  list.add(whole_scales && setting.single_b_scale, "ties-b", ties<kB, kA, 2>);
  list.add(floats && !whole_scales && setting.k >= kDigits, "ties-sum", sum_ties);
}

}  // namespace fp8check::gemm_probes
