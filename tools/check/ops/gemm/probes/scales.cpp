// Probes of the scales' bits and range.
#include "ops/gemm/probes/parts.h"

namespace fp8check::gemm_probes {
namespace {

// How many bits of a scale one output shows, and how many such digits a scale has.
int digit_bits(const GemmContract& contract) { return is_fp8(contract.out) ? 3 : 8; }
int count_digits(const GemmContract& contract) { return 24 / digit_bits(contract); }

// The scales of two neighbouring blocks differ in each bit of one byte of their mantissa, and the
// output is their difference. So each bit of a scale decides a bit of even a bf16 output. In three
// cases, each pair differs in each byte. An FP8 output has eight cases, each for three bits.
template <Side kScaled, Side kPicker = other_side(kScaled)>
void scale_bits(Gemm& gemm, const ProbeSetting& setting, Random random) {
  Operand& scaled = gemm.*kScaled;
  const int bits = digit_bits(gemm.contract);
  const int digits = count_digits(gemm.contract);
  for (int64_t row = 0; row < std::ssize(scaled.scales) / scaled.groups; ++row) {
    int64_t fraction = random.below(1 << 23);
    for (int64_t group = 0; group < scaled.groups; ++group) {
      scaled.scales[row * scaled.groups + group] = scale_with(fraction);
      // An FP8 output lacks the range for different digits in one case.
      const int64_t digit = setting.case_index + (is_fp8(gemm.contract.out) ? 0 : row + group);
      fraction ^= ((1 << bits) - 1) << std::min<int64_t>(digit % digits * bits, 23 - bits);
    }
  }
  for (float& scale : (gemm.*kPicker).scales) scale = 0x1p10;  // keeps an f16 output normal
  fill_with_one_sign(gemm, scaled, random);
  const int64_t first = setting.case_index / digits * rows_of(setting, kPicker);
  for_each_line(gemm.*kPicker, random, [&](const Line& line, Random& own) {
    const int64_t group = from_the_ends(first + line.row, scaled.groups - 1);
    line.set(somewhere_in(gemm, group, own), 1);
    line.set(somewhere_in(gemm, group + 1, own), -1);
  });
}

// A row's scales are equal, with as many bits as a sum of them all can keep, but for one that is a
// little larger. Each output adds them with signs that cancel. So it shows a small error in any
// single scale, however few outputs there are.
template <Side kScaled, Side kPicker = other_side(kScaled)>
void scale_sums(Gemm& gemm, const ProbeSetting& /*setting*/, Random random) {
  Operand& scaled = gemm.*kScaled;
  const int64_t groups = scaled.groups;
  const auto unused = static_cast<int>(std::bit_width<uint64_t>((groups - 1) / 2));
  for (int64_t row = 0; row < std::ssize(scaled.scales) / groups; ++row) {
    const int64_t fraction = random.below((1 << (23 - unused)) - 8) | 1;
    const int64_t larger = random.below(groups);
    for (int64_t group = 0; group < groups; ++group) {
      const int64_t more = group == larger ? 2 * random.between(1, 3) : 0;
      scaled.scales[row * groups + group] = scale_with((fraction + more) << unused);
    }
  }
  std::ranges::fill((gemm.*kPicker).scales, 0x1p10F);
  fill_with_one_sign(gemm, scaled, random);
  for_each_line(gemm.*kPicker, random, [&](const Line& line, Random& own) {
    const double sign = own.sign();
    for (int64_t group = 0; group < groups; ++group) {
      const int64_t factor = group % 2 == 0 ? 1 : group == 1 ? -1 - groups % 2 : -1;
      line.set(somewhere_in(gemm, group, own), sign * static_cast<double>(factor));
    }
  });
}

// Each output is a scale of 14 bits times a small integer, which carries the scale's low bits into
// it. In every other block of K, that scale is the other operand's.
template <Side kDense, Side kPicker = other_side(kDense)>
void scale_multiples(Gemm& gemm, const ProbeSetting& /*setting*/, Random random) {
  for (const auto operand : {kDense, kPicker}) {
    std::vector<float>& scales = (gemm.*operand).scales;
    for (int64_t i = 0; i < std::ssize(scales); ++i) {
      const bool is_long = (i % gemm.a.groups % 2 == 0) == (operand == kDense);
      const int64_t bits = random.below(1 << 13);
      scales[i] = is_long ? scale_with((bits | 1) << 10) : bits % 2 == 0 ? 0.75F : 3;
    }
  }
  for_each_line(gemm.*kDense, random, [&](const Line& line, Random& own) {
    for (int64_t k = 0; k < gemm.k(); ++k) line.set(k, own.between(1, 15));
  });
  for_each_line(gemm.*kPicker, random, [&](const Line& line, Random& own) {
    const int64_t k = somewhere_in(gemm, from_the_ends(line.row, count_blocks(gemm)), own);
    const double sign = own.sign();
    line.set(k, sign * own.between(1, 15));
  });
}

// Where sums keep few bits, each output is one scale with as many as they keep.
template <Side kScaled, Side kPicker = other_side(kScaled)>
void short_scales(Gemm& gemm, const ProbeSetting& /*setting*/, Random random) {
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
void far_scales(Gemm& gemm, const ProbeSetting& setting, Random random) {
  positions(gemm, setting, random);
  std::ranges::fill(gemm.bias, 0);
  const bool short_output = gemm.contract.out == Dtype::f16 && gemm.contract.partials == Dtype::f32;
  constexpr std::array kOutputShifts{14, -25, 0, -20, 10};
  for (Operand* operand : {&gemm.a, &gemm.b}) {
    const bool is_a = operand == &gemm.a;
    for (int64_t i = 0; i < std::ssize(operand->scales); ++i) {
      const int far = ((i % operand->groups + setting.case_index) % 2 == 0) == is_a ? -64 : 64;
      const int shift = is_a && short_output ? kOutputShifts[i / operand->groups % 5] : 0;
      operand->scales[i] *= static_cast<float>(pow2(far + shift));
    }
  }
}

// The e8m0 codes 0 and 254, or the least and the greatest normal power of two in f32, and others
// towards the middle. In each block one operand has such a scale, and the other's brings the
// products back. No intermediate leaves f32's normal range.
void scale_ends(Gemm& gemm, const ProbeSetting& setting, Random random) {
  const int least = setting.scales == ScaleKind::e8m0 ? -127 : -126;
  // Integers cannot be small, so their scales stop short.
  const bool integers = is_integer(setting.operands);
  // A result scale could take such scales out of range, so the codes fit an FP8 output without one.
  const bool fp8_output = is_fp8(gemm.contract.out);
  if (fp8_output) gemm.result_scale = 1;
  const double large = fp8_output ? 16 : 4;
  // A row of the longer operand has codes under just one of the four sorts of block.
  const Operand* const sparse = gemm.m() > gemm.n() ? &gemm.a : &gemm.b;
  const int64_t sorts = std::min<int64_t>(gemm.a.groups, 4);
  for (Operand* operand : {&gemm.a, &gemm.b}) {
    for (int64_t i = 0; i < std::ssize(operand->scales); ++i) {
      const int64_t group = i % operand->groups + setting.case_index;
      const bool at_end = (group % 2 == 0) == (operand == &gemm.a);
      const auto inward = static_cast<int>(i % operand->groups / 4 * 13 % 110);
      const int low = at_end ? inward + least : 111 - inward;
      const int high = at_end ? (integers ? 119 : 127) - inward : inward - 117;
      operand->scales[i] = static_cast<float>(pow2(group % 4 < 2 ? low : high));
    }
    for_each_line(*operand, random, [&](const Line& line, Random& own) {
      for (int64_t k = 0; k < gemm.k(); k += gemm.block()) {
        if (operand == sparse && gemm.group_at(k) % 4 != line.row % sorts) continue;
        const int64_t sort = (gemm.group_at(k) + setting.case_index) % 4;
        const double magnitude = sort < 2 ? large : integers ? 1 : 0x1p-4;
        line.fill_with_signs(k, std::min(k + gemm.block(), gemm.k()), magnitude, own);
      }
    });
  }
  // One scale may cover all of K, and then multiplies the whole sum.
  thin(gemm, gemm.a.groups == 1 ? kPromotion - 1 : most_terms(gemm.contract), random);
}

template <Side kScaled>
void add_scale_bit_probes(const char* kind, const ProbeSetting& setting, ProbeList& list) {
  const bool whole = keeps_whole_scales(setting);
  const int64_t pickers = rows_of(setting, other_side(kScaled));
  const int64_t rows = scale_rows_of(setting, kScaled);
  // With few rows to pick pairs, the first and the last pair still get cases of their own.
  const bool one_pair = pickers == 1 && setting.groups > 2;
  const bool few = rows < 3 && (pickers < 4 || setting.groups < 4);
  const int digits = count_digits(setting.contract);
  list.add(whole && setting.groups > 1, kind, scale_bits<kScaled>, one_pair ? 2 * digits : digits,
           few || is_fp8(setting.contract.out) ? digits : 1);
  list.add(whole && setting.groups <= 1, kind, scale_multiples<kScaled>);
  list.add(setting.scales == ScaleKind::any && !whole, kind, short_scales<kScaled>,
           ceil_div(8, rows * std::min(pickers, setting.groups)));
}

}  // namespace

void add_scale_probes(const ProbeSetting& setting, ProbeList& list) {
  add_scale_bit_probes<kA>("scale-bits-a", setting, list);
  add_scale_bit_probes<kB>("scale-bits-b", setting, list);
  const bool paired = keeps_whole_scales(setting) && setting.groups > 1;
  const bool summed = paired && setting.groups <= 1 << 16;
  list.add(summed, "scale-sums-a", scale_sums<kA>);
  list.add(summed, "scale-sums-b", scale_sums<kB>);
  list.add(paired, "scale-products",
           setting.m > setting.n ? scale_multiples<kB> : scale_multiples<kA>);
  const bool four_sorts = std::min(setting.groups, std::max(setting.m, setting.n)) >= 4;
  list.add(setting.scales == ScaleKind::e8m0, "scale-range", scale_ends, four_sorts ? 1 : 4);
  list.add(setting.scales == ScaleKind::any, "scale-range", far_scales, setting.groups > 1 ? 1 : 2);
  list.add(setting.scales == ScaleKind::any, "scale-ends", scale_ends, four_sorts ? 1 : 4);
}

}  // namespace fp8check::gemm_probes
