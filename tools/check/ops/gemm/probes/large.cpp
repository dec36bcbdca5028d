// A large case is a small one whose rows repeat, so that its answer costs about as much as its
// tensors. The judge is not told: it finds the repeats in the data.
#include <cmath>
#include <cstring>

#include "core/tensors.h"
#include "fast/memory.h"
#include "numerics/format_traits.h"
#include "ops/gemm/probes.h"

namespace fp8check {
namespace {

struct Limits {
  double multiply_adds, codes;  // of a case whose rows do not repeat
  int64_t core_rows;
};
constexpr Limits kExactLimits{0x1p30, 0x1p23, 127};
constexpr Limits kRealisticLimits{0x1p34, 0x1p26, 509};

constexpr int64_t kCoreScaleRows = 3;
constexpr int kMostShift = 16;
constexpr uint64_t kOwnStream = 1 << 30;  // of random numbers, which no probe draws from

// Rows that share a scale stay together, unless all rows do.
int64_t rows_in_a_unit(int64_t rows_per_scale) {
  return rows_per_scale == kWhole ? 1 : rows_per_scale;
}

// Not shuffled(), whose order is another: the bytes of a case never change.
std::vector<int64_t> permutation(int64_t count, Random& random) {
  std::vector<int64_t> order = consecutive(0, count);
  for (int64_t i = 1; i < count; ++i) std::swap(order[i], order[random.below(i + 1)]);
  return order;
}

struct Source {
  int64_t row;
  int shift;
};

// For each row of one matrix. No unit follows itself, and stretches take the shifts in turn.
std::vector<Source> sources(int64_t rows, int64_t core_rows, int64_t unit, int most_shift,
                            Random& random) {
  std::vector<Source> all;
  for (int64_t row = 0; row < rows && rows == core_rows; ++row) all.push_back({row, 0});
  const std::vector<int64_t> shifts = permutation(2 * most_shift + 1, random);
  for (size_t stretch = 0; std::ssize(all) < rows; ++stretch) {
    std::vector<int64_t> units = permutation(core_rows / unit, random);
    if (stretch > 0 && units.front() == all.back().row / unit) std::swap(units[0], units[1]);
    const int shift = static_cast<int>(shifts[stretch % shifts.size()]) - most_shift;
    for (const int64_t from : units) {
      for (const int64_t row : permutation(unit, random)) all.push_back({from * unit + row, shift});
    }
  }
  all.resize(rows);
  return all;
}

// How far from zero the exponent of any finite, non-zero value is.
int farthest_exponent(const std::vector<float>& values) {
  int most = 0;
  for (const float x : values) {
    if (x != 0 && std::isfinite(x)) most = std::max(most, std::abs(exponent_of(x)) + 1);
  }
  return most;
}

// What each operand may be scaled by, with every bit of every sum still a normal f32.
int room_for_shifts(const Gemm& core) {
  const GemmContract& contract = core.contract;
  if (is_fp8(contract.out) || contract.out == Dtype::f16 || contract.partials == Dtype::f16)
    return 0;
  const auto range_of = [](const Operand& operand) {
    const Dtype dtype = operand.codes.dtype();
    return farthest_exponent(operand.scales) +
           std::max(exponent_of(largest(dtype)), -exponent_of(ulp_at(dtype, 0)));
  };
  const int used = std::max(range_of(core.a) + range_of(core.b), farthest_exponent(core.bias));
  return std::clamp((126 - 24 - used) / 2, 0, kMostShift);
}

std::vector<Source> repeat(const Operand& core, int64_t matrices, int most_shift, Random random,
                           Operand& whole) {
  const int64_t rows = whole.codes.shape()[0] / matrices;
  const int64_t core_rows = core.codes.shape()[0] / matrices;
  const bool single = whole.rows_per_scale == kWhole;
  std::vector<Source> from = sources(rows, core_rows, rows_in_a_unit(whole.rows_per_scale),
                                     single ? 0 : most_shift, random);
  const auto source_of = [&](int64_t row) { return row / rows * core_rows + from[row % rows].row; };
  const int64_t bytes = whole.codes.strides()[0];
  fast::for_each_band(matrices * rows, bytes, [&](int64_t first, int64_t end) {
    for (int64_t row = first; row < end; ++row) {
      std::memcpy(whole.codes.data() + row * bytes, core.row(source_of(row), 0).codes, bytes);
    }
  });
  float* scale = whole.scales.data();
  for (int64_t row = 0; row < matrices * rows; row += whole.rows_per_scale) {
    const auto factor = static_cast<float>(pow2(from[row % rows].shift));
    const float* own = &core.scales[source_of(row) / core.rows_per_scale * core.groups];
    scale = std::transform(own, own + core.groups, scale, [&](float x) { return x * factor; });
  }
  return from;
}

}  // namespace

Shape core_shape(Shape shape, const ScaleBlocks& blocks, Data data) {
  const Limits& limits = data == Data::exact ? kExactLimits : kRealisticLimits;
  int64_t& m = shape.end()[-3];
  int64_t& n = shape.end()[-2];
  const auto length = [&](int64_t x) { return static_cast<double>(x); };
  const double k = length(shape.back()) * (shape.size() > 3 ? length(shape[0]) : 1);
  if (k * length(m) * length(n) <= limits.multiply_adds && k * length(m + n) <= limits.codes) {
    return shape;
  }
  // Some probes give each block of K a row of its own.
  const int64_t least = std::max(limits.core_rows, ceil_div(shape.back(), blocks.k));
  const auto rows_for = [&](int64_t rows_per_scale) {
    const int64_t unit = rows_in_a_unit(rows_per_scale);
    return unit * std::max(ceil_div(least, unit), kCoreScaleRows);
  };
  m = std::min(m, rows_for(blocks.a_rows));
  n = std::min(n, rows_for(blocks.b_rows));
  return shape;
}

void fill_from_core(const GemmOperation& operation, const Shape& shape, Data data,
                    const GemmFill& fill, Random random, Case& made) {
  const ScaleBlocks blocks = operation.scale_blocks(made);
  const Shape small = core_shape(shape, blocks, data);
  Gemm core = operation.blank(made, small);
  fill(core, random);
  fit_to_fp8_output(core, operation.storage(made), data, random);
  if (small == shape) return operation.store(core, shape, made);

  Gemm whole = operation.blank(made, shape);
  whole.result_scale = core.result_scale;
  const int64_t matrices = shape.size() > 3 ? shape[0] : 1;
  const int room =
      data == Data::exact && blocks.kind != ScaleKind::none ? room_for_shifts(core) : 0;
  random = random.fork(kOwnStream);
  // A bias goes with a row of `b`, and cannot follow those of `a`.
  repeat(core.a, matrices, core.bias.empty() ? room : 0, random.fork(0), whole.a);
  const std::vector<Source> columns = repeat(core.b, matrices, room, random.fork(1), whole.b);
  for (size_t j = 0; j < whole.bias.size(); ++j) {
    whole.bias[j] = core.bias[columns[j].row] * static_cast<float>(pow2(columns[j].shift));
  }
  operation.store(whole, shape, made);
}

}  // namespace fp8check
