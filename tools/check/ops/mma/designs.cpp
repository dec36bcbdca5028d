// Half of the positions along K are "large". A row of b has one value in all of those, and smaller
// ones elsewhere. So a row of a can make products that cancel exactly, and uncover whatever the
// unit kept of the rest. Each c is then chosen for the products that it meets.
#include "ops/mma/designs.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <span>

#include "core/contract.h"
#include "core/mma_operands.h"
#include "numerics/format_traits.h"

namespace fp8check {
namespace {

bool one_in(int count, Random& random) { return random.below(count) == 0; }

// In [1, 2), with this many fraction bits. Runs of ones and of zeros make carries and ties.
double significand(int bits, Random& random) {
  const double last = pow2(-random.between(1, bits));
  switch (random.below(6)) {
    case 0:
      return 1;
    case 1:
      return one_in(2, random) ? 1 + last : 2 - last;
    default:
      return 1 + static_cast<double>(random.below(int64_t{1} << bits)) * pow2(-bits);
  }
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
    switch (random_.below(16)) {
      case 0:
      case 1:
      case 2:
        return 0;
      case 3:
      case 4:
      case 5:
        return at(exponent_of(largest) - random_.between(0, 44), bits);
      case 6:
      case 7:
        return at(exponent_of(any) + random_.between(0, 36), bits);
      case 8:
        return at(exponent_of(any) + random_.between(-4, 4), bits);
      case 9:
        return -any;
      case 10:
        return -largest;
      case 11:
        return -sum + at(exponent_of(sum) - random_.between(1, bits + 1), bits);
      case 12:
      case 13:  // the largest product makes a tie, and the others break it
        return at(lowest_bit_of(largest) + width + 1, width);
      default: {  // c makes a tie, and its low bits break it
        const double ulp = pow2(exponent_of(sum) - width);
        const double to_tie = (std::floor(sum / ulp) + random_.sign() / 2) * ulp - sum;
        return to_tie + random_.sign() * ulp * pow2(-random_.between(2, 20));
      }
    }
  }

  uint32_t extreme_c(Dtype dtype) {
    const Format& format = format_of(dtype);
    const uint32_t sign = one_in(2, random_) ? format.sign_bit() : 0;
    const auto below = [&](int bits) {
      return static_cast<uint32_t>(random_.below(int64_t{1} << random_.between(0, bits)));
    };
    switch (random_.below(non_finite_ ? 10 : 8)) {
      case 0:
      case 1:
      case 2:
        return sign;
      case 3:
        return sign | (format.largest_code - below(format.fraction_bits + 1));
      case 4:  // around the least normal
        return sign | ((1U << format.fraction_bits) - below(format.fraction_bits));
      case 8:
        return sign | (format.largest_code + 1);
      case 9:  // a NaN with a payload
        return sign | (format.largest_code + 2 + below(format.fraction_bits - 1));
      default:
        return sign | below(format.fraction_bits + 4);
    }
  }

  Design design_;
  bool non_finite_;
  int64_t k_;
  Random random_;
  std::vector<bool> is_large_;
};

// Adds an operand and its scales to the case, and returns its scaled values.
template <class MakeRow>
std::vector<double> add_operand(Case& made, const std::string& name, const Shape& shape,
                                Designer& designer, MakeRow make_row) {
  const int64_t k = shape[1];
  const int64_t blocks = ceil_div(k, kMxBlock);
  const bool scaled = is_scaled(made);
  Tensor codes(dtype_key(made, name + "_dtype"), shape);
  Tensor scales(Dtype::e8m0, {shape[0], blocks});
  std::vector<double> values;
  for (int64_t row = 0; row < shape[0]; ++row) {
    const std::vector<double> drawn = (designer.*make_row)(codes.dtype());
    const std::vector<double> scale = scaled ? designer.scales() : std::vector<double>(blocks, 1);
    for (int64_t j = 0; j < blocks; ++j) scales.set_value(row * blocks + j, scale[j]);
    for (int64_t i = 0; i < k; ++i) {
      codes.set_value(row * k + i, drawn[i]);
      values.push_back(codes.value(row * k + i) * scale[i / kMxBlock]);
    }
  }
  made.tensors[name] = codes;
  if (scaled) made.tensors[name + "_scale"] = scales;
  return values;
}

}  // namespace

void fill_design(Case& made, const Shape& shape, Design design, bool non_finite, Random random) {
  const auto [m, n, k] = std::tuple(shape[0], shape[1], shape[2]);
  Designer designer(design, non_finite, k, random);
  const std::vector<double> a = add_operand(made, "a", {m, k}, designer, &Designer::row_of_a);
  const std::vector<double> b = add_operand(made, "b", {n, k}, designer, &Designer::row_of_b);
  Tensor c(dtype_key(made, "out_dtype"), {m, n});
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
  made.tensors["c"] = c;
}

}  // namespace fp8check
