#include "ops/gemm/probes.h"

#include <array>
#include <cmath>

#include "fast/parallel.h"
#include "format_traits.h"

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
      if (operand == &gemm.a || gemm.bias.empty()) return;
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
  const double unit = gemm.contract.out == Dtype::f16 && scales != ScaleKind::none ? 0x1p-4 : 1;
  for (Operand* operand : {&gemm.a, &gemm.b}) {
    for (float& scale : operand->scales) {
      const int factor =
          scales == ScaleKind::any && roomy ? 1 + 2 * random.between(0, 3) : random.between(1, 2);
      scale = scales == ScaleKind::none ? 1 : static_cast<float>(factor * unit);
    }
    std::vector<uint32_t> codes;  // 1, -1, 2, -2, ...
    for (int i = 0; i < 2 * most; ++i) {
      const int magnitude = 1 + i / 2;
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

std::vector<uint32_t> finite_codes(Dtype dtype) {
  std::vector<uint32_t> codes;
  for (uint32_t code = 0; code < uint32_t{1} << (8 * size_of(dtype)); ++code) {
    const double magnitude = std::abs(decode(dtype, code));
    // bf16's whole range would take products out of f32's.
    if (magnitude == 0 || (magnitude >= 0x1p-50 && magnitude <= 0x1p50)) codes.push_back(code);
  }
  return codes;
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
  const std::vector<uint32_t> all = finite_codes((gemm.*kDense).codes.dtype());
  const int64_t rows = (gemm.*kDense).codes.shape()[0];
  const int64_t start = random.below(std::ssize(all));
  for_each_line(gemm.*kDense, random, [&](const Line& line, Random& /*own*/) {
    for (int64_t k = 0; k < gemm.k(); ++k) {
      line.set_code(k, all[(start + line.row + k * (rows | 1)) % std::ssize(all)]);
    }
  });
  for_each_line(gemm.*kPicker, random, [&](const Line& line, Random& own) {
    // A product of two 8-bit codes has few enough bits to be exact, and to show in the output.
    const bool any_mantissa = is_fp8(line.dtype()) && exponent_room(gemm.contract) > 2;
    const double value = own.sign() * (any_mantissa ? own.between(1, 15) : 1);
    const int64_t last = count_blocks(gemm) - 1;
    line.set(somewhere_in(gemm, last - line.row % (last + 1), own), value);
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
template <Operand Gemm::*kScaled, Operand Gemm::*kPicker>
void scale_bits(Gemm& gemm, ScaleKind /*scales*/, Random random) {
  Operand& scaled = gemm.*kScaled;
  const int64_t pairs = scaled.groups / 2;
  for (int64_t row = 0; row < std::ssize(scaled.scales) / scaled.groups; ++row) {
    for (int64_t pair = 0; pair < pairs; ++pair) {
      const int64_t first = random.below(1 << 23);
      const int64_t flipped = 0xFF << std::min<int64_t>((row + pair) % 3 * 8, 15);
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

// Each output is one scale, which lies on a tie of the output's format or one bit to either side.
// That shows the rounding mode, and any second rounding.
template <Operand Gemm::*kScaled, Operand Gemm::*kPicker>
void ties(Gemm& gemm, ScaleKind /*scales*/, Random random) {
  const int dropped = 23 - format_of(gemm.contract.out).fraction_bits;
  int64_t turn = 0;
  for (float& scale : (gemm.*kScaled).scales) {
    int64_t fraction = random.below(1 << 23);
    if (dropped > 0) {
      const int64_t nudge = (turn % 3 == 0 ? 0 : int64_t{1} << (turn / 3 % (dropped - 1)));
      const int64_t tie = (fraction >> dropped << dropped) + (int64_t{1} << (dropped - 1));
      fraction = turn % 3 == 1 ? tie + nudge : tie - nudge;
    }
    scale = scale_with(fraction);
    ++turn;
  }
  fill_with_one_sign(gemm, gemm.*kScaled, random);
  for_each_line(gemm.*kPicker, random, [&](const Line& line, Random& own) {
    line.set(somewhere_in(gemm, line.row % count_blocks(gemm), own), own.sign());
  });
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

// `positions`, with zeros of both signs, a zero scale, and if kNan with NaN and Inf. Each must stay
// in its own row or column.
template <bool kNan>
void specials(Gemm& gemm, ScaleKind scales, Random random) {
  positions(gemm, scales, random);
  random = random.fork(0);
  for (Operand* operand : {&gemm.a, &gemm.b}) {
    const Format& format = format_of(operand->codes.dtype());
    const bool has_nan = kNan && format.specials != Specials::integer;
    const int64_t turn = operand == &gemm.a ? 0 : 5;
    for_each_line(*operand, random, [&](const Line& line, Random& own) {
      const int64_t k = line.row % 2 == 0 ? gemm.k() - 1 : own.below(gemm.k());
      const int64_t sort = (line.row + turn) % 11;
      if (sort == 1) line.fill_with_signs(0, gemm.k(), 0, own);
      if (sort == 3 && has_nan) line.set_code(k, format.nan_code);
      if (sort == 6 && has_nan) line.set_code(k, format.nan_code | format.sign_bit());
      if (sort == 8 && has_nan) line.set(k, own.sign() * INFINITY);
    });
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
  add(whole_scales && setting.scales_along_k, "scale-bits-a", scale_bits<kA, kB>);
  add(whole_scales && setting.scales_along_k, "scale-bits-b", scale_bits<kB, kA>);
  add(whole_scales, "ties-a", ties<kA, kB>);
  add(whole_scales, "ties-b", ties<kB, kA>);
  add(floats && sum_bits(contract) >= kUnitBits, "run-precision", run_precision);
  add(floats && setting.blocks >= (setting.scales_along_k ? 3 : 5), "sum-precision", sum_precision);
  add(true, "specials", setting.nan ? specials<true> : specials<false>);
  return probes;
}

}  // namespace fp8check
