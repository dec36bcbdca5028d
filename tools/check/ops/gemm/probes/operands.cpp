// Probes of each position, code and special value.
#include <cfloat>

#include "gemm_bound.h"
#include "ops/gemm/probes/parts.h"

namespace fp8check::gemm_probes {
namespace {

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

void add_operand_probes(const ProbeSetting& setting, ProbeList& list) {
  const GemmContract& contract = setting.contract;
  const bool floats = !is_integer(setting.operands);
  list.add(true, "positions", positions);
  list.add(true, "integers", integers);
  list.add(true, "codes-a", codes<kA, kB>);
  list.add(true, "codes-b", codes<kB, kA>);
  list.add(is_fp8(setting.operands) && contract.partials != Dtype::f16, "largest", largest_sums);
  list.add(true, "specials", setting.nan ? specials<true> : specials<false>);
  list.add(floats && setting.nan && setting.m < 4, "specials", specials<true, 3>);
}

}  // namespace fp8check::gemm_probes
