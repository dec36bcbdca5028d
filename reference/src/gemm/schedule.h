// One way of computing a Gemm, down to the last bit.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "gemm/gemm.h"
#include "numerics/format_traits.h"

namespace fp8check {

struct Schedule {
  // Where the scales enter. The last three need one scale along K, or scales that
  // `scale_format` holds.
  enum class Scaling : uint8_t { each_run, each_slice, once, in_unit };
  // P*(sa*sb), (P*sa)*sb or (P*sb)*sa.
  enum class Order : uint8_t { product, a_then_b, b_then_a };
  // ((s0+s1)+s2)+s3, (s0+s1)+(s2+s3) or (s0+s2)+(s1+s3).
  enum class Reduction : uint8_t { ascending, neighbours, halves };
  // Whether the bias is added to the finished sum, or the first slice starts from it.
  enum class Bias : uint8_t { last, first };

  Unit unit;
  int64_t run = kPromotion;  // K that the unit sums before it is emptied; 0: a whole slice
  Scaling scaling = Scaling::each_run;
  Order order = Order::product;
  bool fused = true;  // the last multiplication by a scale and the next addition are one FMA
  int64_t slice = 0;  // K in each split-K slice; 0: no split
  Reduction reduction = Reduction::ascending;
  Dtype partials = Dtype::f32;
  Bias bias = Bias::last;
  std::optional<Rounding> rounding{};    // of the output, if it is not the contract's
  ScaleFormat scale_format = kMxScales;  // for Scaling::in_unit

  bool operator==(const Schedule&) const = default;
};

// The fault that makes a schedule illegal under the GEMM's contract; empty if it is legal.
std::string fault_of(const Gemm& gemm, const Schedule& schedule);

std::string describe(const Gemm& gemm, const Schedule& schedule);

// Where the run that starts at `begin` ends, in a slice that ends at `slice_end`.
int64_t run_end(const Gemm& gemm, const Schedule& schedule, int64_t begin, int64_t slice_end);

// The schedule's f32 sum for one element, ready for output_code.
float replay(const Gemm& gemm, const Schedule& schedule, int64_t row, int64_t column);

// The codes of a row's scales, one for each block of [begin, end).
std::vector<uint8_t> scale_codes(const Gemm& gemm, ScaleFormat format, const Operand& operand,
                                 int64_t row, int64_t begin, int64_t end);

// The unit's sum for one element over [begin, end), started from c. An int32 sum is rounded to f32.
float run_sum(const Gemm& gemm, const Schedule& schedule, int64_t row, int64_t column,
              int64_t begin, int64_t end, float c);

// f32 arithmetic on one element, for accumulate(). The fast path has the same on a whole tile.
struct ElementArithmetic {
  using Value = float;
  const Gemm& gemm;
  const Schedule& schedule;
  int64_t row, column;

  static float zero() { return 0; }
  static float add(float x, float y) { return x + y; }
  static float multiply(float x, float y) { return x * y; }
  static float fma(float x, float y, float z);
  static float round(Dtype dtype, float x, Rounding rounding = Rounding::nearest_even) {
    return static_cast<float>(decode(dtype, encode(dtype, x, rounding, Overflow::ieee)));
  }
  [[nodiscard]] float bias() const { return gemm.bias[column]; }
  [[nodiscard]] float a_scale(int64_t group) const { return gemm.a.scale(row, group); }
  [[nodiscard]] float b_scale(int64_t group) const { return gemm.b.scale(column, group); }
  [[nodiscard]] float unit_sum(int64_t begin, int64_t end, float c) const {
    return run_sum(gemm, schedule, row, column, begin, end, c);
  }
};

// addend + x*sa*sb, in the schedule's order.
template <class Arithmetic, class Value = typename Arithmetic::Value>
Value scale_and_add(const Schedule& schedule, Arithmetic& f32, int64_t group, Value x,
                    Value addend) {
  Value first = f32.a_scale(group);
  Value last = f32.b_scale(group);
  if (schedule.order == Schedule::Order::b_then_a) std::swap(first, last);
  if (schedule.order == Schedule::Order::product) {
    last = f32.multiply(std::move(first), last);
  } else {
    x = f32.multiply(std::move(x), first);
  }
  return schedule.fused ? f32.fma(x, last, std::move(addend))
                        : f32.add(std::move(addend), f32.multiply(std::move(x), last));
}

// `sum` plus the products of [begin, end).
template <class Arithmetic, class Value = typename Arithmetic::Value>
Value sum_slice(const Gemm& gemm, const Schedule& schedule, Arithmetic& f32, int64_t begin,
                int64_t end, Value sum) {
  if (schedule.run == 0 && schedule.scaling != Schedule::Scaling::each_run) {
    return f32.unit_sum(begin, end, std::move(sum));
  }
  while (begin < end) {
    const int64_t stop = run_end(gemm, schedule, begin, end);
    Value run = f32.unit_sum(begin, stop, f32.zero());
    sum = schedule.scaling == Schedule::Scaling::each_run
              ? scale_and_add(schedule, f32, gemm.group_at(begin), std::move(run), std::move(sum))
              : f32.add(std::move(sum), run);
    begin = stop;
  }
  return sum;
}

template <class Arithmetic, class Value = typename Arithmetic::Value>
Value reduce_slices(const Schedule& schedule, Arithmetic& f32, std::vector<Value> slices) {
  const auto add = [&](size_t to, size_t from) {
    slices[to] = f32.add(std::move(slices[to]), slices[from]);
    if (schedule.partials != Dtype::f32) {
      slices[to] = f32.round(schedule.partials, std::move(slices[to]));
    }
  };
  const size_t count = slices.size();
  if (schedule.reduction == Schedule::Reduction::ascending) {
    for (size_t i = 1; i < count; ++i) add(0, i);
  } else if (schedule.reduction == Schedule::Reduction::neighbours) {
    for (size_t gap = 1; gap < count; gap *= 2) {
      for (size_t i = 0; i + gap < count; i += 2 * gap) add(i, i + gap);
    }
  } else {
    for (size_t gap = std::bit_ceil(count) / 2; gap > 0; gap /= 2) {
      for (size_t i = 0; i < gap && i + gap < count; ++i) add(i, i + gap);
    }
  }
  return std::move(slices[0]);
}

// What a schedule means. `Arithmetic` is ElementArithmetic or has the same members.
template <class Arithmetic, class Value = typename Arithmetic::Value>
Value accumulate(const Gemm& gemm, const Schedule& schedule, Arithmetic& f32) {
  const bool has_bias = !gemm.bias.empty() && !gemm.contract.bias_after_round;
  const bool bias_first = has_bias && schedule.bias == Schedule::Bias::first;
  const bool bias_last = has_bias && !bias_first;
  const int64_t length = schedule.slice > 0 ? schedule.slice : gemm.k();

  std::vector<Value> slices;
  for (int64_t begin = 0; begin < gemm.k() || slices.empty(); begin += length) {
    Value sum = sum_slice(gemm, schedule, f32, begin, std::min(begin + length, gemm.k()),
                          bias_first && begin == 0 ? f32.bias() : f32.zero());
    if (schedule.scaling == Schedule::Scaling::each_slice) {
      sum = scale_and_add(schedule, f32, 0, std::move(sum), f32.zero());
    }
    if (schedule.partials != Dtype::f32) {
      sum = f32.round(schedule.partials, std::move(sum), gemm.contract.rounding);
    }
    slices.push_back(std::move(sum));
  }
  Value sum = reduce_slices(schedule, f32, std::move(slices));
  if (schedule.scaling == Schedule::Scaling::once) {
    return scale_and_add(schedule, f32, 0, std::move(sum), bias_last ? f32.bias() : f32.zero());
  }
  return bias_last ? f32.add(std::move(sum), f32.bias()) : std::move(sum);
}

}  // namespace fp8check
