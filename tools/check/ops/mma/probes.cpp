// The probes of the bare matrix instruction.
#include <algorithm>
#include <array>
#include <cmath>
#include <span>

#include "core/tensors.h"
#include "numerics/format_traits.h"
#include "ops/mma/operation.h"

namespace fp8check {
namespace {

// Inputs that show how a floating-point matrix unit rounds.
// Half of the positions along K are "large". A row of b has one value in all of those, and smaller
// ones elsewhere. So a row of a can make products that cancel exactly, and uncover whatever the
// unit kept of the rest. Each c is then chosen for the products that it meets.
enum class Design : uint8_t {
  sparse,   // a few products, so that each result shows one or two cuts
  crowded,  // many small products beside a few large ones
  extremes  // sparse, with overflow, underflow, signed zeros, and if allowed NaN and Inf
};

bool one_in(int count, Random& random) { return random.below(count) == 0; }

// In [1, 2), with this many fraction bits. Runs of ones and of zeros make carries and ties.
double significand(int bits, Random& random) {
  const double last = pow2(-random.between(1, bits));
  const int64_t pick = random.below(6);
  if (pick == 0) return 1;
  if (pick == 1) return one_in(2, random) ? 1 + last : 2 - last;
  return 1 + static_cast<double>(random.below(int64_t{1} << bits)) * pow2(-bits);
}

// An exponent for a factor with the range of f32. Two of them underflow or overflow together.
int extreme_exponent(Random& random) {
  constexpr std::array kCentres{-67, -67, -67, -74, 60, 60, -122, 122, 0};
  return kCentres[random.below(kCentres.size())] + random.between(-5, 5);
}

// The values that one row draws from.
class Palette {
 public:
  Palette(Dtype dtype, Design design, Random& random)
      : dtype_(dtype), powers_of_two_(one_in(4, random)), top_(exponent_of(largest(dtype))) {
    const Format& format = format_of(dtype);
    if (dtype == Dtype::bf16) {
      top_ = design == Design::extremes ? extreme_exponent(random) : random.between(-8, 8);
    } else if (one_in(3, random)) {
      top_ = random.between(format.min_exponent() - 1, top_);
    }
    const int depth = one_in(design == Design::crowded ? 2 : 4, random) ? random.between(0, 8) : 22;
    bottom_ = std::max(top_ - depth, format.min_exponent() - format.fraction_bits);
  }

  double large(Random& random) const { return at(top_, random); }
  double small(Random& random) const { return at(random.between(bottom_, top_), random); }

 private:
  double at(int exponent, Random& random) const {
    const double value =
        pow2(exponent) *
        (powers_of_two_ ? 1 : significand(format_of(dtype_).fraction_bits, random));
    return decode(dtype_, encode(dtype_, value, Rounding::toward_zero, Overflow::saturate));
  }

  Dtype dtype_;
  bool powers_of_two_;
  int top_, bottom_;
};

class Designer {
 public:
  Designer(Design design, bool non_finite, int64_t k, Random random)
      : design_(design), non_finite_(non_finite), k_(k), random_(random) {
    for (int64_t i = 0; i < k; ++i) is_large_.push_back(one_in(2, random_));
  }

  std::vector<double> row_of_b(Dtype dtype) {
    const Palette palette(dtype, design_, random_);
    const double large = palette.large(random_);
    const bool positive = one_in(3, random_);
    std::vector<double> row(k_, large);
    for (int64_t i = 0; i < k_; ++i) {
      if (!is_large_[i]) row[i] = palette.small(random_) * (positive ? 1 : random_.sign());
    }
    if (design_ == Design::extremes && one_in(12, random_)) place_special(row, random_.below(k_));
    return row;
  }

  std::vector<double> row_of_a(Dtype dtype) {
    const bool extreme = design_ == Design::extremes;
    std::vector<double> row(k_, extreme && one_in(3, random_) ? -0.0 : 0.0);
    if (one_in(extreme ? 5 : 64, random_)) return row;
    const Palette palette(dtype, design_, random_);
    const int64_t centre = random_.below(k_);
    const double large = palette.large(random_) * random_.sign();
    const int64_t pattern = random_.below(8);
    if (pattern >= 2) place(row, centre, true, large);
    if (pattern >= 4) place(row, centre, true, pattern < 7 ? -large : large);

    const bool crowded = design_ == Design::crowded;
    constexpr std::array kFew{0, 1, 1, 1, 2, 2, 2, 3};
    const int count = crowded ? 4 << random_.below(7) : kFew[random_.below(kFew.size())];
    const double sign = crowded && one_in(2, random_) ? random_.sign() : 0;
    const bool anywhere = one_in(3, random_);
    for (int i = 0; i < std::max(count, pattern < 2 ? 1 : 0); ++i) {
      const int64_t around = count > 16 ? random_.below(k_) : centre;
      const double value = palette.small(random_) * (sign != 0 ? sign : random_.sign());
      place(row, around, anywhere && one_in(2, random_), value);
    }
    while (extreme && one_in(6, random_)) place_special(row, near(centre));
    return row;
  }

  // A row's block scales. Products can cancel across blocks whose scales agree.
  std::vector<double> scales() {
    const bool extreme = design_ == Design::extremes;
    const int common = extreme ? extreme_exponent(random_) : random_.between(-20, 20);
    const int spread = one_in(2, random_) ? 0 : random_.between(1, 16);
    std::vector<double> row(ceil_div(k_, kMxBlock));
    for (double& scale : row) {
      scale = pow2(std::clamp(common + random_.between(-spread, spread), -127, 127));
      if (extreme && non_finite_ && one_in(200, random_)) scale = NAN;
    }
    return row;
  }

  // A code of c, for these finite, non-zero products.
  uint32_t c_for(Dtype dtype, std::span<const double> products) {
    const Format& format = format_of(dtype);
    if (design_ == Design::extremes && one_in(products.empty() ? 1 : 2, random_)) {
      return extreme_c(dtype);
    }
    const double value = products.empty() ? at(random_.between(-12, 12), format.fraction_bits)
                                          : c_against(products, format.fraction_bits);
    return encode(dtype, value, Rounding::nearest_even, Overflow::saturate);
  }

 private:
  // Units group k by its bits, so positions often differ in one bit, or in the low ones.
  int64_t near(int64_t centre) {
    const int64_t bit = int64_t{1}
                        << random_.below(std::bit_width(static_cast<uint64_t>(k_ - 1) | 1));
    const int64_t other = one_in(4, random_)   ? 0
                          : one_in(2, random_) ? bit
                                               : random_.below(2 * bit);
    return (centre ^ other) % k_;
  }

  void place(std::vector<double>& row, int64_t centre, bool large, double value) {
    for (int tries = 0; tries < 24; ++tries) {
      const int64_t k = near(centre);
      if (row[k] != 0 || is_large_[k] != large) continue;
      row[k] = value;
      return;
    }
  }

  void place_special(std::vector<double>& row, int64_t k) {
    constexpr std::array<double, 6> kSpecials{NAN, INFINITY, -INFINITY, INFINITY, -INFINITY, 0};
    if (non_finite_) row[k] = kSpecials[random_.below(kSpecials.size())];
  }

  double at(int exponent, int bits) {
    return random_.sign() * significand(bits, random_) * pow2(exponent);
  }

  double c_against(std::span<const double> products, int bits) {
    const double largest = std::ranges::max(products, {}, [](double x) { return std::abs(x); });
    const double any = products[random_.below(std::ssize(products))];
    double sum = 0;
    for (const double product : products) sum += product;
    if (sum == 0) sum = largest;
    const int width = one_in(4, random_) ? random_.between(bits / 3, bits) : bits;  // of the result
    const int64_t pick = random_.below(16);
    if (pick < 3) return 0;
    if (pick < 6) return at(exponent_of(largest) - random_.between(0, 44), bits);
    if (pick < 8) return at(exponent_of(any) + random_.between(0, 36), bits);
    if (pick == 8) return at(exponent_of(any) + random_.between(-4, 4), bits);
    if (pick == 9) return -any;
    if (pick == 10) return -largest;
    if (pick == 11) return -sum + at(exponent_of(sum) - random_.between(1, bits + 1), bits);
    // The largest product makes a tie, and the others break it.
    if (pick < 14) return at(lowest_bit_of(largest) + width + 1, width);
    // Or c makes a tie, and its low bits break it.
    const double ulp = pow2(exponent_of(sum) - width);
    const double to_tie = (std::floor(sum / ulp) + random_.sign() / 2) * ulp - sum;
    return to_tie + random_.sign() * ulp * pow2(-random_.between(2, 20));
  }

  uint32_t extreme_c(Dtype dtype) {
    const Format& format = format_of(dtype);
    const uint32_t sign = one_in(2, random_) ? format.sign_bit() : 0;
    const auto below = [&](int bits) {
      return static_cast<uint32_t>(random_.below(int64_t{1} << random_.between(0, bits)));
    };
    const int64_t pick = random_.below(non_finite_ ? 10 : 8);
    if (pick < 3) return sign;
    if (pick == 3) return sign | (format.largest_code - below(format.fraction_bits + 1));
    // Around the least normal.
    if (pick == 4) return sign | ((1U << format.fraction_bits) - below(format.fraction_bits));
    if (pick < 8) return sign | below(format.fraction_bits + 4);
    // Inf, or a NaN with a payload.
    return sign | (format.largest_code + (pick == 8 ? 1 : 2 + below(format.fraction_bits - 1)));
  }

  Design design_;
  bool non_finite_;
  int64_t k_;
  Random random_;
  std::vector<bool> is_large_;
};

// Fills an operand and its scales, and returns its scaled values.
std::vector<double> fill_operand(Case& made, const std::string& name, Designer& designer) {
  Tensor& codes = made.tensors.at(name);
  const int64_t k = codes.shape()[1];
  const int64_t blocks = ceil_div(k, kMxBlock);
  std::vector<double> values;
  for (int64_t row = 0; row < codes.shape()[0]; ++row) {
    const std::vector<double> drawn =
        name == "a" ? designer.row_of_a(codes.dtype()) : designer.row_of_b(codes.dtype());
    std::vector<double> scale(blocks, 1);
    if (is_scaled(made)) {
      scale = designer.scales();
      Tensor& scales = made.tensors.at(name + "_scale");
      for (int64_t j = 0; j < blocks; ++j) scales.set_value(row * blocks + j, scale[j]);
    }
    for (int64_t i = 0; i < k; ++i) {
      codes.set_value(row * k + i, drawn[i]);
      values.push_back(codes.value(row * k + i) * scale[i / kMxBlock]);
    }
  }
  return values;
}

void fill_design(Case& made, Design design, bool non_finite, Random random) {
  Tensor& c = made.tensors.at("c");
  const auto [m, n, k] = std::tuple(c.shape()[0], c.shape()[1], made.tensors.at("a").shape()[1]);
  Designer designer(design, non_finite, k, random);
  const std::vector<double> a = fill_operand(made, "a", designer);
  const std::vector<double> b = fill_operand(made, "b", designer);
  std::vector<int64_t> used;
  std::vector<double> products;
  for (int64_t row = 0; row < m; ++row) {
    used.clear();
    for (int64_t i = 0; i < k; ++i) {
      if (a[row * k + i] != 0) used.push_back(i);
    }
    for (int64_t column = 0; column < n; ++column) {
      products.clear();
      for (const int64_t i : used) {
        const double product = a[row * k + i] * b[column * k + i];
        if (product != 0 && std::isfinite(product)) products.push_back(product);
      }
      c.set_code(row * n + column, designer.c_for(c.dtype(), products));
    }
  }
}

// One value for an operand, or for c.
using Draw = double (*)(Dtype dtype, bool is_c, Random& random);

// Exact on any legal unit up to K = 1024, though c and the sum need all of its 14 bits.
double small_integer(Dtype /*dtype*/, bool is_c, Random& random) {
  return random.sign() * random.between(1, is_c ? 12000 : 3);
}

double bell_shaped(Dtype dtype, bool is_c, Random& random) {
  return random.normal() * (is_c ? 8 : 1) * (is_integer(dtype) ? 40 : 1);
}

// Exponents far apart, so that the unit's alignment decides the result.
double any_code(Dtype dtype, bool is_c, Random& random) {
  if (is_c && !is_integer(dtype)) return random.normal() * pow2(random.between(-20, 12));
  const uint64_t mask = (uint64_t{1} << format_of(dtype).bits) - 1;
  for (;;) {
    const double value = decode(dtype, random.bits() & mask);
    if (std::abs(value) < 0x1p40) return value;
  }
}

double special_or_small(Dtype dtype, bool is_c, Random& random) {
  const std::array<double, 6> specials{NAN, INFINITY, -INFINITY, 0.0, -0.0, decode(dtype, 1)};
  const size_t pick = random.below(400);
  return pick < specials.size() ? specials[pick] : small_integer(dtype, is_c, random);
}

void fill_plain(Case& made, Draw draw, Random random) {
  for (const std::string name : {"a", "b", "c"}) {
    Tensor& tensor = made.tensors.at(name);
    for (int64_t i = 0; i < tensor.size(); ++i) {
      tensor.set_value(i, draw(tensor.dtype(), name == "c", random));
    }
  }
  for (const char* name : {"a_scale", "b_scale"}) {
    if (!is_scaled(made)) continue;
    Tensor& scales = made.tensors.at(name);
    const int spread = draw == small_integer ? 0 : 4;
    for (int64_t i = 0; i < scales.size(); ++i) {
      scales.set_value(i, pow2(random.between(-spread, spread)));
    }
  }
}

// Fills the inputs of a case that has no batch. They exist, and are zero.
using MatrixFill = decltype(Probe::fill);

// A shape with a batch gets each of its matrices filled on its own.
Probe probe_of(const std::string& kind, const Shape& shape, const Plan& plan,
               const MatrixFill& fill) {
  Probe probe{kind, shape, [shape, fill](Case& made, Random random) {
                find_operation("mma").add_inputs(made, shape);
                if (shape.size() == 3) return fill(made, random);
                for (int64_t i = 0; i < shape[0]; ++i) {
                  Case one = made;
                  for (auto& [name, tensor] : one.tensors) tensor = matrix_in(tensor, i);
                  fill(one, random.fork(i));
                }
              }};
  if (shape.size() > 3 && plan.shapes.empty()) probe.optional = kBatchIsOptional;
  return probe;
}

Probes plain_probes(const Plan& plan, const Shape& shape) {
  Probes probes;
  for (const auto& [kind, draw] : {std::pair<const char*, Draw>("integers", small_integer),
                                   {"codes", any_code},
                                   {"realistic", bell_shaped},
                                   {"specials", special_or_small}}) {
    probes.push_back(probe_of(kind, shape, plan, [draw = draw](Case& made, Random random) {
      fill_plain(made, draw, random);
    }));
    probes.back().has_nan = draw == special_or_small;
  }
  return probes;
}

// The standard level has enough of them for `fp8check probe` to fit a unit and confirm it.
ProbeGroup design_group(const Plan& plan, const char* kind, Design design) {
  std::vector<Shape> shapes{{1024, 32, 128}};
  if (design == Design::sparse) shapes.insert(shapes.end(), {{1024, 32, 128}, {512, 32, 256}});
  if (plan.level == Level::quick) shapes = {{64, 16, 128}};
  const MatrixFill fill = [design, nan = plan.supports.nan](Case& made, Random random) {
    fill_design(made, design, nan, random);
  };
  return {[=](const Shape& shape) { return Probes{probe_of(kind, shape, plan, fill)}; },
          {{shapes}}};
}

}  // namespace

ProbeTable mma_probes(const Plan& plan) {
  ProbeGroup plain{[plan](const Shape& shape) { return plain_probes(plan, shape); },
                   {{{{64, 64, 32}, {16, 16, 128}, {1, 8, 16}, {67, 37, 200}}},
                    {{{128, 128, 64}, {32, 64, 1024}}, Level::standard}}};
  if (plan.takes_batches()) plain.lists.push_back({{{3, 19, 21, 72}}});
  ProbeTable table{{plain}};
  table.covering.ordinary = {{"M", {16, 16}}, {"N", {8, 8}}, {"K", {32, 64}}};
  if (is_integer(dtype_key(plan.blank, "a_dtype"))) return table;
  table.groups.insert(table.groups.end(), {design_group(plan, "sparse", Design::sparse),
                                           design_group(plan, "crowded", Design::crowded),
                                           design_group(plan, "extremes", Design::extremes)});
  return table;
}

}  // namespace fp8check
