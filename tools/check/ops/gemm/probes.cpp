#include "ops/gemm/probes.h"

#include <array>
#include <cfloat>
#include <cmath>

#include "fast/parallel.h"
#include "format_traits.h"
#include "gemm_bound.h"

namespace fp8check {
namespace {

// Significant bits that every legal schedule keeps in a whole sum.
int sum_bits(const GemmContract& contract) {
  const int bits = format_of(contract.partials).fraction_bits + 1;
  return contract.promoted ? bits : std::min(bits, kUnitBits);
}

// How far each operand's scales may move the output, in powers of two.
int exponent_room(const GemmContract& contract) {
  return contract.out == Dtype::f16 || contract.partials == Dtype::f16 ? 2 : 20;
}

uint32_t code_of(Dtype dtype, double value) {
  return is_integer(dtype) ? static_cast<uint8_t>(static_cast<int>(value))
                           : nearest_code(dtype, value);
}

// One row of an operand.
struct Line {
  Operand& operand;
  int64_t row;

  [[nodiscard]] Dtype dtype() const { return operand.codes.dtype(); }
  void set_code(int64_t k, uint32_t code) const {
    operand.codes.set_code(row * operand.codes.shape()[1] + k, code);
  }
  void set(int64_t k, double value) const { set_code(k, code_of(dtype(), value)); }
  void fill_with_signs(int64_t begin, int64_t end, double magnitude, Random& random) const {
    const std::array codes{code_of(dtype(), magnitude), code_of(dtype(), -magnitude)};
    for (int64_t k = begin; k < end; ++k) set_code(k, codes[random.bits() % 2]);
  }
};

// The next two functions advance `random`, so that no two calls draw the same numbers.
template <class Fill>
void for_each_line(Operand& operand, Random& random, const Fill& fill) {
  const Random base(random.bits());
  fast::parallel_for(operand.codes.shape()[0], [&](int64_t row) {
    Random own = base.fork(row);
    fill(Line{operand, row}, own);
  });
}

// Zeroes codes of A until a row has at most `terms`, spread evenly over K.
void thin(Gemm& gemm, int64_t terms, Random& random) {
  const int64_t window = ceil_div(gemm.k(), std::max<int64_t>(terms, 1));
  if (window == 1) return;
  for_each_line(gemm.a, random, [&](const Line& line, Random& own) {
    for (int64_t begin = 0; begin < gemm.k(); begin += window) {
      const int64_t end = std::min(begin + window, gemm.k());
      const int64_t kept = begin + own.below(end - begin);
      for (int64_t k = begin; k < end; ++k) {
        if (k != kept) line.set_code(k, 0);
      }
    }
  });
}

int64_t count_blocks(const Gemm& gemm) { return ceil_div(gemm.k(), gemm.block()); }

// A position in one of K's blocks.
int64_t somewhere_in(const Gemm& gemm, int64_t block, Random& random) {
  const int64_t begin = block * gemm.block();
  return begin + random.below(std::min(gemm.block(), gemm.k() - begin));
}

// Each term of an element is +-2^e for one e, so their sum is small enough for a 16-bit output to
// show any one of them. Codes and scales differ from block to block, and only their product is 2^e.
void positions(Gemm& gemm, ScaleKind scales, Random random) {
  const int64_t total = (int64_t{1} << sum_bits(gemm.contract)) - 1;
  const int64_t most_bias = gemm.bias.empty() ? 0 : std::min<int64_t>(total / 4, 127);
  for (Operand* operand : {&gemm.a, &gemm.b}) {
    const bool level = scales == ScaleKind::none || (operand == &gemm.a && !gemm.bias.empty());
    const int room = level ? 0 : exponent_room(gemm.contract);
    std::vector<int> row_exponents(operand->scales.size() / operand->groups);
    for (int& exponent : row_exponents) exponent = random.between(-room, room);
    for (size_t i = gemm.bias.size(); i < row_exponents.size() && !gemm.bias.empty(); ++i) {
      row_exponents[i] = row_exponents[i - gemm.bias.size()];
    }
    // The codes' exponents step through their range, so that neighbours on both axes differ.
    const int least = is_integer(operand->codes.dtype()) ? 0 : -6;
    const int64_t start = random.below(7 - least);
    for (int64_t i = 0; i < std::ssize(operand->scales) && scales != ScaleKind::none; ++i) {
      const int64_t row = i / operand->groups;
      const int64_t group = i % operand->groups;
      const int64_t step = start + 3 * row + group + group / 13 + random.below(2) * (group / 26);
      const auto code_exponent = static_cast<int>(least + step % (7 - least));
      operand->scales[i] = static_cast<float>(pow2(row_exponents[row] - code_exponent));
    }
    const auto term_of = [&](int64_t row) {
      return pow2(row_exponents[row / operand->rows_per_scale]);
    };
    for_each_line(*operand, random, [&](const Line& line, Random& own) {
      for (int64_t k = 0; k < gemm.k(); k += gemm.block()) {
        const double magnitude = term_of(line.row) / operand->scale(line.row, gemm.group_at(k));
        line.fill_with_signs(k, std::min(k + gemm.block(), gemm.k()), magnitude, own);
      }
      if (operand == &gemm.a || line.row >= std::ssize(gemm.bias)) return;
      const double bias = own.sign() * static_cast<double>(1 + own.below(most_bias));
      gemm.bias[line.row] = static_cast<float>(bias * term_of(line.row));
    });
  }
  thin(gemm, total - most_bias, random);
}

// Small integers under small odd scales. Half of the rows are positive, so that sums grow far
// beyond 14 bits; the others cancel, and many land on ties.
void integers(Gemm& gemm, ScaleKind scales, Random random) {
  const int bits = sum_bits(gemm.contract);
  const bool roomy = bits == 24;
  const int most = roomy ? 7 : 3;
  const double unit = gemm.contract.out == Dtype::f16 ? 0x1p-4 : 1;
  for (Operand* operand : {&gemm.a, &gemm.b}) {
    for (float& scale : operand->scales) {
      const int factor =
          scales == ScaleKind::any && roomy ? 1 + 2 * random.between(0, 3) : random.between(1, 2);
      scale = scales == ScaleKind::none ? 1 : static_cast<float>(factor * unit);
    }
    std::vector<uint32_t> codes;  // 1, -1, 2, -2, ...
    for (int i = 0; i < 2 * most; ++i) {
      const int integer = 1 + i / 2;
      const double magnitude = integer * (scales == ScaleKind::none ? unit : 1);
      codes.push_back(code_of(operand->codes.dtype(), i % 2 == 0 ? magnitude : -magnitude));
    }
    for_each_line(*operand, random, [&](const Line& line, Random& own) {
      const int64_t step = 1 + own.below(2);
      for (int64_t k = 0; k < gemm.k(); ++k) {
        line.set_code(k, codes[step * own.below(std::ssize(codes) / step)]);
      }
    });
  }
  const int most_bias = bits > 8 ? 255 : 31;
  for (float& bias : gemm.bias) {
    bias = static_cast<float>(random.between(-most_bias, most_bias) * unit * unit);
  }
  // With room, a term averages 16 times a product of scales that is at most 49.
  thin(gemm, ((int64_t{1} << bits) - most_bias - 1) / (roomy ? 1024 : 36), random);
}

// The finite codes that a sum can hold under the contract. Neighbours are close in magnitude, and
// so are the two ends. bf16's subnormals are left out: they are f32's, which a kernel may flush.
std::vector<uint32_t> exact_codes(Dtype dtype, const GemmContract& contract) {
  const uint32_t half = uint32_t{1} << (8 * size_of(dtype) - 1);
  const int bits = std::min(sum_bits(contract), kUnitBits);
  const bool short_range = contract.partials == Dtype::f16 && size_of(dtype) == 1;
  std::vector<uint32_t> codes;
  for (uint32_t i = 0; i < 2 * half; ++i) {
    const uint32_t code = i < half ? i : 3 * half - 1 - i;
    const double x = std::abs(decode(dtype, code));
    if (x == 0 || (std::isfinite(x) && x >= FLT_MIN &&
                   weight_of(dtype, x) + x < pow2(lowest_bit_of(x) + bits + 1) &&
                   (!short_range || lowest_bit_of(x) >= -10))) {
      codes.push_back(code);
    }
  }
  return codes;
}

// What to multiply one column of an operand's codes by.
double picking_factor(const Gemm& gemm, const Tensor& codes, int64_t k, Random& random) {
  const GemmContract& contract = gemm.contract;
  // A product of two 8-bit codes has few enough bits to be exact, and to show in the output.
  if (size_of(codes.dtype()) == 1) {
    return is_fp8(codes.dtype()) && exponent_room(contract) > 2 ? random.between(1, 15) : 1;
  }
  // 16-bit codes are brought near one. An odd factor carries bits that the output lacks into it.
  double top = 0;
  for (int64_t i = k; i < codes.size(); i += gemm.k())
    top = std::max(top, std::abs(codes.value(i)));
  const Format& format = format_of(codes.dtype());
  const bool hidden = format.fraction_bits > format_of(contract.out).fraction_bits &&
                      contract.partials == Dtype::f32;
  return (hidden ? 1 + 2 * random.between(0, 3) : 1) *
         pow2(std::clamp(-exponent_of(top), format.min_exponent(), format.bias - 3));
}

// One operand holds every finite code. Each row of the other picks one of them out.
template <Operand Gemm::*kDense, Operand Gemm::*kPicker>
void codes(Gemm& gemm, ScaleKind scales, Random random) {
  const int room = exponent_room(gemm.contract);
  for (Operand* operand : {&gemm.a, &gemm.b}) {
    for (float& scale : operand->scales) {
      const int exponent = random.between(-room, room > 2 ? room : -1);
      if (scales != ScaleKind::none) scale = static_cast<float>(pow2(exponent));
    }
  }
  const Tensor& dense = (gemm.*kDense).codes;
  const std::vector<uint32_t> all = exact_codes(dense.dtype(), gemm.contract);
  const int64_t rows = dense.shape()[0];
  const int64_t start = random.below(std::ssize(all));
  for_each_line(gemm.*kDense, random, [&](const Line& line, Random& /*own*/) {
    for (int64_t k = 0; k < gemm.k(); ++k) {
      line.set_code(k, all[(start + line.row + k * (rows | 1)) % std::ssize(all)]);
    }
  });
  const bool picks_all = (gemm.*kPicker).codes.shape()[0] >= gemm.k();
  for_each_line(gemm.*kPicker, random, [&](const Line& line, Random& own) {
    const int64_t last = count_blocks(gemm) - 1;
    const int64_t k =
        picks_all ? line.row % gemm.k() : somewhere_in(gemm, last - line.row % (last + 1), own);
    const double sign = own.sign();
    line.set(k, sign * picking_factor(gemm, dense, k, own));
  });
}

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

// Every code is near the format's largest, and half of the rows have one sign throughout.
void largest_sums(Gemm& gemm, ScaleKind /*scales*/, Random random) {
  for (Operand* operand : {&gemm.a, &gemm.b}) {
    const int top = exponent_of(largest(operand->codes.dtype()));
    std::fill(operand->scales.begin(), operand->scales.end(), static_cast<float>(pow2(-top - 1)));
    for_each_line(*operand, random, [&](const Line& line, Random& own) {
      line.fill_with_signs(0, gemm.k(), 1.75 * pow2(top), own);
      const uint32_t positive = code_of(line.dtype(), 1.75 * pow2(top));
      for (int64_t k = 0; k < gemm.k() && line.row % 2 == 0; ++k) line.set_code(k, positive);
    });
  }
  thin(gemm, ((int64_t{1} << sum_bits(gemm.contract)) - 1) / 49, random);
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
void run_precision(Gemm& gemm, ScaleKind /*scales*/, Random random) {
  const int64_t half = int64_t{1} << (sum_bits(gemm.contract) - 1);
  add_faint_terms(gemm, 0, gemm.k(), half - 1, random);
  const int64_t pairs = std::min(ceil_div(count_blocks(gemm), 2), half >> (kUnitBits - 1));
  for (int64_t pair = 0; pair < pairs; ++pair) {
    const int64_t first = somewhere_in(gemm, 2 * pair, random);
    const int64_t second = somewhere_in(gemm, 2 * pair, random);
    if (first != second) add_cancelling_pair(gemm, first, second, kUnitBits - 1, random);
  }
}

// The same, but the large ones cancel between blocks: the unit's result must keep 14 bits too.
void result_precision(Gemm& gemm, ScaleKind /*scales*/, Random random) {
  add_faint_terms(gemm, 0, gemm.k(), (int64_t{1} << (sum_bits(gemm.contract) - 1)) - 1, random);
  const int64_t first = somewhere_in(gemm, 0, random);
  const int64_t second = somewhere_in(gemm, count_blocks(gemm) - 1, random);
  add_cancelling_pair(gemm, first, second, kUnitBits - 1, random);
}

// Faint terms between large ones at the two ends of K: every later sum must keep its bits.
void sum_precision(Gemm& gemm, ScaleKind /*scales*/, Random random) {
  const int bits = sum_bits(gemm.contract) - 1;
  const int64_t apart = gemm.a.groups > 1 ? 1 : 2;  // blocks, so that no run holds both sorts
  const int64_t blocks = count_blocks(gemm);
  add_faint_terms(gemm, apart * gemm.block(), (blocks - apart) * gemm.block(), (1 << bits) - 1,
                  random);
  const int64_t first = somewhere_in(gemm, 0, random);
  add_cancelling_pair(gemm, first, somewhere_in(gemm, blocks - 1, random), bits, random);
}

// The same for int8, whose unit must keep every bit: the large products come by the hundred.
void integer_precision(Gemm& gemm, ScaleKind /*scales*/, Random random) {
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

// `positions`, with zeros of both signs, a zero or NaN scale, and if kNan with NaN and Inf. Each
// must stay in its own row or column.
template <bool kNan, int kFirstSort = 0>
void specials(Gemm& gemm, ScaleKind scales, Random random) {
  positions(gemm, scales, random);
  random = random.fork(0);
  for (Operand* operand : {&gemm.a, &gemm.b}) {
    const Format& format = format_of(operand->codes.dtype());
    const bool has_nan = kNan && format.specials != Specials::integer;
    const int64_t turn = operand == &gemm.a ? kFirstSort : 5;
    for_each_line(*operand, random, [&](const Line& line, Random& own) {
      const int64_t k = line.row % 2 == 0 ? gemm.k() - 1 : own.below(gemm.k());
      const int64_t sort = (line.row + turn) % 11;
      if (sort == 1) line.fill_with_signs(0, gemm.k(), 0, own);
      if (sort == 3 && has_nan) line.set_code(k, format.nan_code);
      if (sort == 6 && has_nan) line.set_code(k, format.nan_code | format.sign_bit());
      if (sort == 8 && has_nan) line.set(k, own.sign() * INFINITY);
    });
    if (kNan && scales == ScaleKind::e8m0 && std::ssize(operand->scales) > operand->groups) {
      operand->scales[random.below(operand->groups)] = NAN;
    }
  }
  if (scales == ScaleKind::any && gemm.a.scales.size() > 1) gemm.a.scales.back() = 0;
}

}  // namespace

std::vector<ExactProbe> exact_probes(const ProbeSetting& setting) {
  constexpr auto kA = &Gemm::a;
  constexpr auto kB = &Gemm::b;
  const GemmContract& contract = setting.contract;
  const bool floats = !is_integer(setting.operands);
  const bool whole_scales = setting.scales == ScaleKind::any && contract.partials == Dtype::f32 &&
                            (contract.promoted || !setting.scales_along_k);
  std::vector<ExactProbe> probes;
  const auto add = [&](bool applies, const char* kind, decltype(ExactProbe::fill) fill) {
    if (applies) probes.push_back({kind, fill});
  };
  add(true, "positions", positions);
  add(true, "integers", integers);
  add(true, "codes-a", codes<kA, kB>);
  add(true, "codes-b", codes<kB, kA>);
  // Too few scales to show all three bytes of a mantissa take more cases.
  const bool paired = whole_scales && setting.scales_along_k;
  add(paired, "scale-bits-a", scale_bits<kA, kB>);
  add(paired && setting.a_scale_pairs < 2, "scale-bits-a", scale_bits<kA, kB, 1>);
  add(paired && setting.a_scale_pairs < 3, "scale-bits-a", scale_bits<kA, kB, 2>);
  add(paired, "scale-bits-b", scale_bits<kB, kA>);
  add(paired && setting.b_scale_pairs < 2, "scale-bits-b", scale_bits<kB, kA, 1>);
  add(paired && setting.b_scale_pairs < 3, "scale-bits-b", scale_bits<kB, kA, 2>);
  add(setting.scales == ScaleKind::any && !whole_scales, "scale-bits-a", short_scales<kA, kB>);
  add(setting.scales == ScaleKind::any && !whole_scales, "scale-bits-b", short_scales<kB, kA>);
  add(whole_scales && !setting.scales_along_k, "scale-bits-a", scale_multiples<kA, kB>);
  add(whole_scales && !setting.scales_along_k, "scale-bits-b", scale_multiples<kB, kA>);
  add(setting.scales == ScaleKind::e8m0, "scale-range", scale_range);
  add(setting.scales == ScaleKind::any, "scale-range", far_scales);
  add(is_fp8(setting.operands) && contract.partials != Dtype::f16, "largest", largest_sums);
  // A single scale takes its three turns in three cases.
  add(whole_scales, "ties-a", ties<kA, kB>);
  add(whole_scales && setting.single_a_scale, "ties-a", ties<kA, kB, 1>);
  add(whole_scales && setting.single_a_scale, "ties-a", ties<kA, kB, 2>);
  add(whole_scales, "ties-b", ties<kB, kA>);
  add(whole_scales && setting.single_b_scale, "ties-b", ties<kB, kA, 1>);
  add(whole_scales && setting.single_b_scale, "ties-b", ties<kB, kA, 2>);
  add(floats && !whole_scales && setting.k >= kDigits, "ties-sum", sum_ties);
  add(floats && sum_bits(contract) >= kUnitBits, "run-precision", run_precision);
  add(floats && sum_bits(contract) >= kUnitBits && setting.blocks > 1, "result-precision",
      result_precision);
  add(floats && setting.blocks >= (setting.scales_along_k ? 3 : 5), "sum-precision", sum_precision);
  add(!floats && sum_bits(contract) == 24, "sum-precision", integer_precision);
  add(true, "specials", setting.nan ? specials<true> : specials<false>);
  add(floats && setting.nan && setting.m < 4, "specials", specials<true, 3>);
  return probes;
}

}  // namespace fp8check
