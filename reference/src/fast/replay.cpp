// accumulate() over a whole tile.
//
// It cannot be as fast as DGEMM, which needs one 512-bit instruction for 8 products. Replay must
// also find the largest exponent of each step, and shift and truncate every product. For wgmma that
// takes 8 instructions for 32 products, so a Skylake can reach at most 0.5x. For tcgen05, MFMA and
// WMMA it takes 6 instructions for 8 products, which allows at most 0.17x.
#include <cmath>

#include "fast/dense.h"
#include "fast/gemm.h"
#include "fast/multiply.h"
#include "fast/vectorised.h"

namespace fp8check::fast {
namespace {

// A float for each element of a tile. A single row or column stands for all of them.
struct Values {
  int64_t rows = 1, columns = 1;
  std::vector<float> data;

  // Calls visit(at), where at(j) is element j of row i.
  template <class Visit>
  void with_row(int64_t i, const Visit& visit) const {
    const float* row = &data[(rows == 1 ? 0 : i) * columns];
    if (columns == 1) return visit([x = *row](int64_t) { return x; });
    visit([row](int64_t j) { return row[j]; });
  }

  void expand(int64_t to_rows, int64_t to_columns) {
    if (rows == to_rows && columns == to_columns) return;
    std::vector<float> all(to_rows * to_columns);
    const bool zero = data.size() == 1 && std::bit_cast<uint32_t>(data[0]) == 0;
    for (int64_t i = 0; i < to_rows && !zero; ++i) {
      with_row(i, [&](auto at) {
        for (int64_t j = 0; j < to_columns; ++j) all[i * to_columns + j] = at(j);
      });
    }
    *this = {to_rows, to_columns, std::move(all)};
  }
};

// operation(x, y, z) of each element.
template <class Operation>
Values combine(const Values& x, const Values& y, Values z, Operation operation) {
  z.expand(std::max({x.rows, y.rows, z.rows}), std::max({x.columns, y.columns, z.columns}));
  vectorised([&] {
    for (int64_t i = 0; i < z.rows; ++i) {
      float* to = &z.data[i * z.columns];
      x.with_row(i, [&](auto x_at) {
        y.with_row(i, [&](auto y_at) {
          for (int64_t j = 0; j < z.columns; ++j) to[j] = operation(x_at(j), y_at(j), to[j]);
        });
      });
    }
  });
  return z;
}

// ElementArithmetic, on a tile.
struct TileArithmetic {
  using Value = Values;
  const Gemm& gemm;
  const Schedule& schedule;
  Tile tile;

  static Values zero() { return {1, 1, {0}}; }
  static Values add(Values z, const Values& x) {
    return combine(x, x, std::move(z), [](float term, float, float sum) { return sum + term; });
  }
  static Values multiply(Values z, const Values& x) {
    return combine(x, x, std::move(z), [](float factor, float, float own) { return own * factor; });
  }
  static Values fma(const Values& x, const Values& y, Values z) {
    return combine(x, y, std::move(z), [](float a, float b, float c) { return std::fma(a, b, c); });
  }

  static Values round(Dtype dtype, Values x, Rounding rounding = Rounding::nearest_even) {
    for (float& value : x.data) value = ElementArithmetic::round(dtype, value, rounding);
    return x;
  }

  [[nodiscard]] Values bias() const {
    const auto first = gemm.bias.begin() + tile.column;
    return {1, tile.columns, {first, first + tile.columns}};
  }

  [[nodiscard]] Values a_scale(int64_t group) const {
    std::vector<float> scales = scales_of(gemm.a, tile.row, tile.rows, group);
    return {std::ssize(scales), 1, std::move(scales)};
  }

  [[nodiscard]] Values b_scale(int64_t group) const {
    std::vector<float> scales = scales_of(gemm.b, tile.column, tile.columns, group);
    return {1, std::ssize(scales), std::move(scales)};
  }

  [[nodiscard]] Values unit_sum(int64_t begin, int64_t end, Values c) const {
    c.expand(tile.rows, tile.columns);
    if (const auto* step = std::get_if<IntegerStep>(&schedule.unit.family)) {
      add_integer_sums(*step, begin, end, c.data);
      return c;
    }
    std::vector<uint8_t> a_scales;
    std::vector<uint8_t> b_scales;
    fast::multiply(schedule.unit, panel(gemm.a, tile.row, tile.rows, begin, end, a_scales),
                   panel(gemm.b, tile.column, tile.columns, begin, end, b_scales), end - begin,
                   c.data.data());
    return c;
  }

 private:
  // One for each row, or just one if they share it.
  static std::vector<float> scales_of(const Operand& operand, int64_t first, int64_t rows,
                                      int64_t group) {
    std::vector<float> scales(
        first % operand.rows_per_scale + rows <= operand.rows_per_scale ? 1 : rows);
    const bool own = operand.rows_per_scale == 1;  // which spares a division
    for (int64_t i = 0; i < std::ssize(scales); ++i) {
      scales[i] = own ? operand.scales[(first + i) * operand.groups + group]
                      : operand.scale(first + i, group);
    }
    return scales;
  }

  // `scales` keeps the codes of the scales, if the unit takes them.
  Panel panel(const Operand& operand, int64_t first, int64_t rows, int64_t begin, int64_t end,
              std::vector<uint8_t>& scales) const {
    Panel panel{operand.row(first, begin), rows, operand.codes.strides()[0]};
    if (schedule.scaling != Schedule::Scaling::in_unit) return panel;
    for (int64_t i = 0; i < rows; ++i) {
      const std::vector<uint8_t> codes =
          scale_codes(gemm, schedule.scale_format, operand, first + i, begin, end);
      scales.insert(scales.end(), codes.begin(), codes.end());
    }
    panel.first.scales = scales.data();
    panel.first.scale_format = schedule.scale_format;
    panel.scale_stride = std::ssize(scales) / rows;
    return panel;
  }

  void add_integer_sums(const IntegerStep& step, int64_t begin, int64_t end,
                        std::vector<float>& c) const {
    // A product is under 2^16, so f32 holds a block's sum, and int32 that of 2^15 products.
    if (step.saturates && end - begin > 1 << 15) {
      for (int64_t i = 0; i < tile.size(); ++i) {
        c[i] = run_sum(gemm, schedule, tile.row + i / tile.columns, tile.column + i % tile.columns,
                       begin, end, c[i]);
      }
      return;
    }
    std::vector<float> a(tile.rows * kPromotion);
    Panels<float> b(kPromotion, tile.columns);
    std::vector<float> block(tile.rows * b.columns());
    std::vector<uint32_t> sums(c.size());
    for (int64_t k = begin; k < end; k += kPromotion) {
      const int64_t length = std::min(kPromotion, end - k);
      const auto codes = [&](const Operand& operand, int64_t row) {
        return reinterpret_cast<const int8_t*>(operand.row(row, k).codes);
      };
      if (length < kPromotion) std::ranges::fill(a, 0);
      for (int64_t i = 0; i < tile.rows; ++i) {
        std::copy_n(codes(gemm.a, tile.row + i), length, &a[i * kPromotion]);
      }
      for (int64_t j = 0; j < tile.columns; ++j) {
        const int8_t* column = codes(gemm.b, tile.column + j);
        for (int64_t l = 0; l < length; ++l) b.at(l, j) = column[l];
      }
      fast::multiply({a.data(), kPromotion}, b, tile.rows, {block.data(), b.columns()});
      for (int64_t i = 0; i < tile.rows; ++i) {
        for (int64_t j = 0; j < tile.columns; ++j) {
          sums[i * tile.columns + j] += static_cast<int32_t>(block[i * b.columns() + j]);
        }
      }
    }
    std::transform(c.begin(), c.end(), sums.begin(), c.begin(), [](float x, uint32_t sum) {
      return x + static_cast<float>(static_cast<int32_t>(sum));
    });
  }
};

}  // namespace

std::vector<float> replay(const Gemm& gemm, const Schedule& schedule, const Tile& tile) {
  if (tile.size() == 0) return {};
  // Every slice is kept until the end, so many of them are taken a band of rows at a time.
  constexpr int64_t kMostFloats = 1 << 20;
  const int64_t slices = schedule.slice > 0 ? gemm.k() / schedule.slice + 1 : 1;
  const int64_t band = ceil_div(kMostFloats, slices * tile.columns);
  std::vector<float> sums;
  for (int64_t i = 0; i < tile.rows; i += band) {
    const int64_t rows = std::min(band, tile.rows - i);
    TileArithmetic f32{gemm, schedule, {tile.row + i, tile.column, rows, tile.columns}};
    Values values = accumulate(gemm, schedule, f32);
    values.expand(rows, tile.columns);
    sums.insert(sums.end(), values.data.begin(), values.data.end());
  }
  return sums;
}

}  // namespace fp8check::fast
