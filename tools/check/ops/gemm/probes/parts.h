// What the exact probes are built from.
#pragma once

#include <cmath>

#include "fast/parallel.h"
#include "numerics/format_traits.h"
#include "ops/gemm/probes.h"

namespace fp8check::gemm_probes {

constexpr auto kA = &Gemm::a;
constexpr auto kB = &Gemm::b;
using Side = Operand Gemm::*;
constexpr Side other_side(Side side) { return side == kA ? kB : kA; }

struct ProbeList {
  std::vector<ExactProbe> probes;

  void add(bool applies, const char* kind, decltype(ExactProbe::fill) fill, int64_t cases = 1,
           int64_t least_cases = 1) {
    if (applies) probes.push_back({kind, fill, cases, std::min(cases, least_cases)});
  }
};

void add_operand_probes(const ProbeSetting& setting, ProbeList& list);
void add_scale_probes(const ProbeSetting& setting, ProbeList& list);
void add_rounding_probes(const ProbeSetting& setting, ProbeList& list);
void add_fp8_output_probes(const ProbeSetting& setting, ProbeList& list);

// The first of the operand probes, which others start from.
void positions(Gemm& gemm, const ProbeSetting& setting, Random random);

// A fraction of `bits` bits that lies where the output's rounding changes, or one bit from there.
int64_t near_tie(const GemmContract& contract, int bits, int64_t sort, Random& random);

// Each row of the picker has one +-1, in a block of its own, and the other operand is all +-1.
void pick_scales(Gemm& gemm, Side picker, int64_t first, Random& random);

inline int64_t rows_of(const ProbeSetting& setting, Side operand) {
  return operand == kA ? setting.m : setting.n;
}
inline int64_t scale_rows_of(const ProbeSetting& setting, Side operand) {
  return operand == kA ? setting.a_scale_rows : setting.b_scale_rows;
}

// Whether a scale of 24 bits can reach the output unrounded.
inline bool keeps_whole_scales(const ProbeSetting& setting) {
  return setting.scales == ScaleKind::any && setting.contract.partials == Dtype::f32 &&
         (setting.contract.promoted || setting.groups == 1);
}

// A scale in [1, 2) with this fraction, in units of 2^-23.
inline float scale_with(int64_t fraction) {
  return static_cast<float>(1 + static_cast<double>(fraction) * 0x1p-23);
}

// The last of `count`, the first, the last but one, and so on, since faults favour the ends.
inline int64_t from_the_ends(int64_t i, int64_t count) {
  i %= count;
  return i % 2 == 0 ? count - 1 - i / 2 : i / 2;
}

// Significant bits that every legal schedule keeps in a whole sum.
inline int sum_bits(const GemmContract& contract) {
  const int bits = format_of(contract.partials).fraction_bits + 1;
  return contract.promoted ? bits : std::min(bits, kUnitBits);
}

// How far each operand's scales may move the output, in powers of two.
inline int exponent_room(const GemmContract& contract) {
  if (is_fp8(contract.out)) return 1;
  return contract.out == Dtype::f16 || contract.partials == Dtype::f16 ? 2 : 20;
}

// The most terms of one size that such a sum can count.
inline int64_t most_terms(const GemmContract& contract) {
  return (int64_t{1} << sum_bits(contract)) - 1;
}

inline uint32_t code_of(Dtype dtype, double value) {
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

// Makes every code of a row +1, or every code -1.
inline void fill_with_one_sign(const Gemm& gemm, Operand& operand, Random& random) {
  for_each_line(operand, random, [&](const Line& line, Random& own) {
    const uint32_t code = code_of(line.dtype(), own.sign());
    for (int64_t k = 0; k < gemm.k(); ++k) line.set_code(k, code);
  });
}

inline int64_t thinning_window(int64_t k, int64_t terms) {
  return ceil_div(k, std::max<int64_t>(terms, 1));
}

// Zeroes codes of A until a row has at most `terms`, one in each window of K. The one that stays
// moves by one with the row, and with `phase`.
inline void thin(Gemm& gemm, int64_t terms, int64_t phase) {
  const int64_t window = thinning_window(gemm.k(), terms);
  if (window == 1) return;
  fast::parallel_for(gemm.m(), [&](int64_t row) {
    for (int64_t begin = 0; begin < gemm.k(); begin += window) {
      const int64_t end = std::min(begin + window, gemm.k());
      const int64_t kept = begin + (Random(begin).below(window) + row + phase) % (end - begin);
      for (int64_t k = begin; k < end; ++k) {
        if (k != kept) Line{gemm.a, row}.set_code(k, 0);
      }
    }
  });
}
inline void thin(Gemm& gemm, int64_t terms, Random& random) {
  thin(gemm, terms, random.below(gemm.k()));
}

inline int64_t count_blocks(const Gemm& gemm) { return ceil_div(gemm.k(), gemm.block()); }

// A position in one of K's blocks.
inline int64_t somewhere_in(const Gemm& gemm, int64_t block, Random& random) {
  const int64_t begin = block * gemm.block();
  return begin + random.below(std::min(gemm.block(), gemm.k() - begin));
}

}  // namespace fp8check::gemm_probes
