// Probes of each position and code. A special code or scale must stay in its own row or column.
#include <cfloat>
#include <span>

#include "gemm/bound.h"
#include "ops/gemm/probes/parts.h"

namespace fp8check::gemm_probes {
namespace {

// Small integers under small odd scales. Half of the rows are positive, so that sums grow far
// beyond 14 bits; the others cancel, and many land on ties.
void integers(Gemm& gemm, const ProbeSetting& setting, Random random) {
  const ScaleKind scales = setting.scales;
  const int bits = sum_bits(gemm.contract);
  const bool roomy = bits == 24;
  const int most = roomy ? 7 : 3;
  const double unit = gemm.contract.out == Dtype::f16 ? 0x1p-4 : 1;
  for (Operand* operand : {&gemm.a, &gemm.b}) {
    // Even one row of A has large sums and an odd scale, so that a rounding between them shows.
    const bool is_a = operand == &gemm.a;
    for (float& scale : operand->scales) {
      const int least = is_a && &scale == operand->scales.data() ? 1 : 0;
      const int factor = scales == ScaleKind::any && roomy ? 1 + 2 * random.between(least, 3)
                                                           : random.between(1, 2);
      scale = scales == ScaleKind::none ? 1 : static_cast<float>(factor * unit);
    }
    std::vector<uint32_t> codes;  // 1, -1, 2, -2, ...
    for (int i = 0; i < 2 * most; ++i) {
      const int integer = 1 + i / 2;
      const double magnitude = integer * (scales == ScaleKind::none ? unit : 1);
      codes.push_back(code_of(operand->codes.dtype(), i % 2 == 0 ? magnitude : -magnitude));
    }
    for_each_line(*operand, random, [&](const Line& line, Random& own) {
      const int64_t step = is_a && line.row == 0 ? 2 : 1 + own.below(2);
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

enum class Codes : uint8_t { all, subnormal };

// The finite codes that a sum can hold under the contract. Neighbours are close in magnitude, and
// so are the two ends. bf16's subnormals are f32's, and come only when they are asked for.
std::vector<uint32_t> exact_codes(Dtype dtype, const GemmContract& contract, Codes which) {
  const uint32_t half = uint32_t{1} << (8 * size_of(dtype) - 1);
  const int bits = std::min(sum_bits(contract), kUnitBits);
  const bool short_range = contract.partials == Dtype::f16 && size_of(dtype) == 1;
  std::vector<uint32_t> codes;
  for (uint32_t i = 0; i < 2 * half; ++i) {
    const uint32_t code = i < half ? i : 3 * half - 1 - i;
    const double x = std::abs(decode(dtype, code));
    const bool wanted =
        which == Codes::all ? x >= FLT_MIN : x < pow2(format_of(dtype).min_exponent());
    if (x == 0 || (std::isfinite(x) && wanted &&
                   weight_of(dtype, x) + x < pow2(lowest_bit_of(x) + bits + 1) &&
                   (!short_range || lowest_bit_of(x) >= -10))) {
      codes.push_back(code);
    }
  }
  return codes;
}

// For an FP8 output. It brings some code of a column near 4, and so those around it into range. An
// odd factor carries their low bits upward.
double factor_for_fp8(const Gemm& gemm, const Tensor& codes, int64_t k, Dtype picker,
                      Random& random) {
  if (is_integer(picker)) return random.between(1, 127);
  const double some = codes.value(random.below(codes.shape()[0]) * gemm.k() + k);
  const Format& format = format_of(picker);
  const int odd = gemm.contract.partials == Dtype::f32 ? 1 + 2 * random.between(0, 3) : 1;
  return odd * pow2(std::clamp((some == 0 ? 0 : 2 - exponent_of(some)) - exponent_of(odd),
                               format.min_exponent(), format.bias - 3));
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

// How far apart, in the list of codes, the columns that are picked out start.
int64_t code_step(const ProbeSetting& setting, Side dense, int64_t codes) {
  const int64_t picks = std::min(rows_of(setting, other_side(dense)), setting.k);
  return std::max(rows_of(setting, dense), ceil_div(codes, picks));
}

// One operand holds every finite code. Each row of the other picks one column of them out.
template <Side kDense, Codes kWhich = Codes::all, Side kPicker = other_side(kDense)>
void codes(Gemm& gemm, const ProbeSetting& setting, Random random) {
  const ScaleKind scales = setting.scales;
  const int room = exponent_room(gemm.contract);
  for (Operand* operand : {&gemm.a, &gemm.b}) {
    for (float& scale : operand->scales) {
      const int exponent = random.between(-room, room > 2 ? room : -1);
      if (scales != ScaleKind::none) scale = static_cast<float>(pow2(exponent));
    }
  }
  const bool fp8_output = is_fp8(gemm.contract.out);
  const Tensor& dense = (gemm.*kDense).codes;
  const std::vector<uint32_t> all = exact_codes(dense.dtype(), gemm.contract, kWhich);
  const int64_t rows = rows_of(setting, kDense);
  const int64_t step = code_step(setting, kDense, std::ssize(all));
  const int64_t start = step == rows ? random.below(std::ssize(all)) : setting.case_index * rows;
  std::vector<int64_t> picked(std::min(rows_of(setting, kPicker), gemm.k()));
  const int64_t picks = std::ssize(picked);
  for (int64_t i = 0; i < picks; ++i) {
    const int64_t begin = i * gemm.k() / picks;
    picked[i] = begin + random.below((i + 1) * gemm.k() / picks - begin);
  }
  if (setting.case_index == 0) picked.back() = gemm.k() - 1;
  for_each_line(gemm.*kDense, random, [&](const Line& line, Random& /*own*/) {
    for (int64_t i = 0, k = 0; k < gemm.k(); ++k) {
      const int64_t aside = k == picked[i] ? 0 : k + 1;
      line.set_code(k, all[(start + i * step + (line.row + i) % rows + aside) % std::ssize(all)]);
      if (k == picked[i] && i + 1 < picks) ++i;
    }
  });
  for_each_line(gemm.*kPicker, random, [&](const Line& line, Random& own) {
    const int64_t k = picked[line.row % picks];
    const double sign = own.sign();
    line.set(k, sign * (fp8_output ? factor_for_fp8(gemm, dense, k, line.dtype(), own)
                                   : picking_factor(gemm, dense, k, own)));
  });
  if (fp8_output && !is_integer(dense.dtype())) gemm.result_scale = 4;
}

// Each row holds codes of one exponent, at every position: the subnormals, the largest, and so on
// inwards. So each sort of code meets each other sort, in each lane of a tile.
void binades(Gemm& gemm, const ProbeSetting& setting, Random random) {
  for (const auto operand : {kA, kB}) {
    const Format& format = format_of((gemm.*operand).codes.dtype());
    const int64_t count = (format.largest_code >> format.fraction_bits) + 1;
    const int64_t first = setting.case_index * rows_of(setting, operand);
    for_each_line(gemm.*operand, random, [&](const Line& line, Random& own) {
      const int64_t binade = count - 1 - from_the_ends(first + line.row, count);
      const int64_t low = std::max<int64_t>(binade << format.fraction_bits, 1);
      const int64_t end =
          std::min<int64_t>((binade + 1) << format.fraction_bits, format.largest_code + 1);
      for (int64_t k = 0; k < gemm.k(); ++k) {
        const uint32_t sign = own.below(2) * format.sign_bit();
        line.set_code(k, sign | (low + own.below(end - low)));
      }
    });
  }
  thin(gemm, gemm.contract.promoted ? std::min<int64_t>(gemm.k() / 4, 1 << 15) : 60, random);
}

// Every code is near the format's largest, and half of the rows have one sign throughout.
void largest_sums(Gemm& gemm, const ProbeSetting& /*setting*/, Random random) {
  for (Operand* operand : {&gemm.a, &gemm.b}) {
    const int top = exponent_of(largest(operand->codes.dtype()));
    std::ranges::fill(operand->scales, static_cast<float>(pow2(-top - 1)));
    for_each_line(*operand, random, [&](const Line& line, Random& own) {
      line.fill_with_signs(0, gemm.k(), 1.75 * pow2(top), own);
      const uint32_t positive = code_of(line.dtype(), 1.75 * pow2(top));
      for (int64_t k = 0; k < gemm.k() && line.row % 2 == 0; ++k) line.set_code(k, positive);
    });
  }
  thin(gemm, most_terms(gemm.contract) / 49, random);
}

// Over a long K, a sum of random signs can pass 2^8, and bf16 then hides one term. That matters
// where each element of `many` reaches few outputs. So its signs are turned until its sums with the
// other operand's first row are at most `most`. An FP8 output needs this at any K.
void steer(Gemm& gemm, const ProbeSetting& setting, Side many, int64_t most) {
  const auto few = other_side(many);
  Tensor& own = (gemm.*many).codes;
  const Tensor& other = (gemm.*few).codes;
  const uint32_t own_sign = format_of(own.dtype()).sign_bit();
  const uint32_t other_sign = format_of(other.dtype()).sign_bit();
  fast::parallel_for(own.shape()[0], [&](int64_t row) {
    const int64_t first = row / rows_of(setting, many) * rows_of(setting, few);
    const auto sign_at = [&](int64_t k) {
      const uint64_t x = own.code(row * gemm.k() + k);
      const uint64_t y = other.code(first * gemm.k() + k);
      return x == 0 || y == 0 ? 0 : ((x & own_sign) == 0) == ((y & other_sign) == 0) ? 1 : -1;
    };
    int64_t sum = 0;
    for (int64_t k = 0; k < gemm.k(); ++k) sum += sign_at(k);
    for (int64_t k = 0; std::abs(sum) > most; ++k) {
      if (sign_at(k) * sum <= 0) continue;
      sum -= 2 * sign_at(k);
      own.set_value(row * gemm.k() + k, -own.value(row * gemm.k() + k));
    }
  });
}

int64_t room_for_bias(const GemmContract& contract) {
  if (is_fp8(contract.out)) return int64_t{1} << (format_of(contract.out).fraction_bits - 1);
  return std::min<int64_t>(most_terms(contract) / 4, 127);
}

// Rows take sorts in a cycle. The first is plain, and so are all after the special ones. A NaN in
// one operand hides the other's, so the further cases of `a` come first, and then those of `b`.
struct Cycle {
  int64_t sorts, a_rows, b_rows;

  [[nodiscard]] int64_t cases() const {
    return ceil_div(sorts, a_rows) + ceil_div(sorts, b_rows) - 1;
  }
  [[nodiscard]] int64_t sort_of(Side operand, int64_t row, int64_t case_index) const {
    const int64_t b_index = std::max<int64_t>(case_index + 1 - ceil_div(sorts, a_rows), 0);
    const int64_t first = operand == kB ? b_index * b_rows : b_index == 0 ? case_index * a_rows : 0;
    return (first + row) % 11;
  }
};

Cycle code_cycle(const ProbeSetting& setting) {
  return {setting.nan && !is_integer(setting.operands) ? 5 : 2, setting.m, setting.n};
}

// `positions`, with rows of zeros of both signs, and rows with one NaN or Inf.
void special_codes(Gemm& gemm, const ProbeSetting& setting, Random random) {
  positions(gemm, setting, random);
  random = random.fork(0);
  const Cycle cycle = code_cycle(setting);
  for (const auto operand : {kA, kB}) {
    const Format& format = format_of((gemm.*operand).codes.dtype());
    for_each_line(gemm.*operand, random, [&](const Line& line, Random& own) {
      const int64_t k = line.row % 2 == 0 ? gemm.k() - 1 : own.below(gemm.k());
      const int64_t sort = cycle.sort_of(operand, line.row, setting.case_index);
      const int64_t zeros = line.row == 0 ? gemm.k() / 2 : gemm.k();  // never the whole output
      if (sort == cycle.sorts - 1) line.fill_with_signs(0, zeros, 0, own);
      if (cycle.sorts == 2) return;
      if (sort == 1) line.set_code(k, format.nan_code);
      if (sort == 2) line.set_code(k, format.nan_code | format.sign_bit());
      if (sort == 3) line.set(k, own.sign() * INFINITY);
    });
  }
}

// What a scale is multiplied by, after the plain sort.
std::vector<float> special_factors(const ProbeSetting& setting) {
  std::vector<float> factors;
  if (setting.nan) factors.push_back(NAN);
  if (setting.scales == ScaleKind::any) factors.insert(factors.end(), {-1, 0});
  return factors;
}

Cycle scale_cycle(const ProbeSetting& setting) {
  return {1 + std::ssize(special_factors(setting)), setting.a_scale_rows, setting.b_scale_rows};
}

// `positions`, with rows that have one scale of NaN, a negative one, or one of zero.
void special_scales(Gemm& gemm, const ProbeSetting& setting, Random random) {
  positions(gemm, setting, random);
  random = random.fork(0);
  std::ranges::fill(gemm.bias, 0);
  const std::vector<float> factors = special_factors(setting);
  const Cycle cycle = scale_cycle(setting);
  for (const auto operand : {kA, kB}) {
    std::vector<float>& scales = (gemm.*operand).scales;
    for (int64_t row = 0; row < std::ssize(scales) / setting.groups; ++row) {
      for (int64_t group = 1; group < setting.groups && setting.scales == ScaleKind::any; ++group) {
        scales[row * setting.groups + group] *= static_cast<float>(random.sign());
      }
      const int64_t sort = cycle.sort_of(operand, row, setting.case_index);
      if (sort == 0 || sort >= cycle.sorts) continue;
      // All-zero output would show nothing.
      const bool alone = setting.groups == 1 && row == 0 && factors[sort - 1] == 0;
      const int64_t group = row < 11 ? 0 : random.below(setting.groups);
      // The special one stands where a 1 would, so that reading it as 1 shows.
      const std::span own = std::span(scales).subspan(row * setting.groups, setting.groups);
      const bool movable = setting.scales == ScaleKind::any && exponent_room(gemm.contract) > 2;
      const float unit = movable ? std::abs(own[group]) : 1;
      for (float& scale : own) scale /= unit;
      own[group] *= alone ? -1 : factors[sort - 1];
    }
  }
}

}  // namespace

// Each term of an element is +-2^e for one e, so their sum is small enough for a 16-bit output to
// show any one of them. Codes and scales differ from block to block, and only their product is 2^e.
void positions(Gemm& gemm, const ProbeSetting& setting, Random random) {
  const ScaleKind scales = setting.scales;
  const int64_t most_bias = room_for_bias(gemm.contract);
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
  // A few short sums could all cancel, so the first one has terms of one sign.
  for (int64_t k = 0; k < gemm.k() && gemm.k() % 2 == 0 && gemm.k() <= 16; ++k) {
    for (Tensor* codes : {&gemm.a.codes, &gemm.b.codes})
      codes->set_value(k, std::abs(codes->value(k)));
  }
  thin(gemm, most_terms(gemm.contract) - most_bias, setting.case_index * setting.m);
  const Side many = setting.m > setting.n ? kA : kB;
  if (is_fp8(gemm.contract.out)) {
    // The sum stays a code with the bias, and with one sign turned.
    const int64_t whole_numbers = int64_t{2} << format_of(gemm.contract.out).fraction_bits;
    steer(gemm, setting, many, whole_numbers - most_bias - 2);
  } else if (std::min(setting.m, setting.n) < 4 && gemm.k() > 1024) {
    steer(gemm, setting, many, 120);
  }
}

void add_operand_probes(const ProbeSetting& setting, ProbeList& list) {
  const GemmContract& contract = setting.contract;
  const Format& format = format_of(setting.operands);
  const auto cases_for = [&](Side dense, int64_t count) {
    return ceil_div(code_step(setting, dense, count), rows_of(setting, dense));
  };
  // Two codes that change places are seen only where their signs differ, so each gets four rows.
  const int64_t window = thinning_window(setting.k, most_terms(contract) - room_for_bias(contract));
  list.add(true, "positions", positions,
           std::max(ceil_div(window, setting.m), ceil_div(4, std::min(setting.m, setting.n))));
  list.add(true, "integers", integers);
  const int64_t least = format.bits == 8 ? 4 : 1;
  list.add(true, "codes-a", codes<kA>, cases_for(kA, 1 << format.bits), least);
  list.add(true, "codes-b", codes<kB>, cases_for(kB, 1 << format.bits), least);
  const bool subnormals = setting.operands == Dtype::bf16 && setting.bf16_subnormals;
  list.add(subnormals, "subnormals-a", codes<kA, Codes::subnormal>, cases_for(kA, 256));
  list.add(subnormals, "subnormals-b", codes<kB, Codes::subnormal>, cases_for(kB, 256));
  const bool fp8 = is_fp8(setting.operands);
  list.add(fp8 && contract.partials == Dtype::f32, "binades", binades,
           ceil_div(2, std::min(setting.m, setting.n)));
  list.add(fp8 && contract.partials != Dtype::f16, "largest", largest_sums);
  list.add(true, "specials", special_codes, code_cycle(setting).cases(), 2);
  list.add(setting.scales != ScaleKind::none && !special_factors(setting).empty(), "special-scales",
           special_scales, scale_cycle(setting).cases());
}

}  // namespace fp8check::gemm_probes
