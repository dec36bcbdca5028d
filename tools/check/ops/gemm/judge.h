// The methods that judge a GEMM's output.
#pragma once

#include <cmath>
#include <span>
#include <tuple>

#include "fast/parallel.h"
#include "fast/repeats.h"
#include "gemm/schedule.h"
#include "judge/comparison.h"
#include "ops/gemm/operation.h"

namespace fp8check {

// Verdict::unit, if the output does not tell the units apart.
constexpr const char* kUndetermined = "undetermined";

// It rises with the sum, so an overflow is Inf even in a format that holds it as NaN.
inline double output_value(const Gemm& gemm, int64_t column, double sum) {
  const double value = decode(gemm.contract.out, output_code(gemm, column, sum));
  return std::isnan(value) && is_fp8(gemm.contract.out) ? sum * INFINITY : value;
}

// Whether an output says how large its sum was. The largest value may stand for any overflow.
inline bool shows_its_sum(const GemmContract& contract, double got) {
  const bool absorbs = contract.saturates() || contract.truncates();
  return std::isfinite(got) && !(absorbs && std::abs(got) == largest(contract.out));
}

// The code that an element which holds `got` must have for this sum. Saturating casts differ on an
// infinite sum, which may become the largest value or what it would without saturation.
inline uint32_t demanded_code(const Gemm& gemm, int64_t column, double sum, uint64_t got) {
  const Dtype out = gemm.contract.out;
  const bool passes_inf = gemm.contract.saturates() && std::isinf(sum) &&
                          ulp_distance(out, got, nearest_code(out, sum)) == 0;
  return passes_inf ? static_cast<uint32_t>(got) : output_code(gemm, column, sum);
}

// A kernel's output for a Gemm, as the judges read it.
struct GemmOutput {
  const Gemm& gemm;
  const Tensor& out;             // [M, N]
  std::vector<Unit> units;       // the arch's for these operands, fastest first; at least one
  std::optional<Unit> demanded;  // by the contract

  // The element at position i of a tile.
  [[nodiscard]] static int64_t row(const fast::Tile& tile, int64_t i) {
    return tile.row + i / tile.columns;
  }
  [[nodiscard]] static int64_t column(const fast::Tile& tile, int64_t i) {
    return tile.column + i % tile.columns;
  }
  [[nodiscard]] int64_t index(const fast::Tile& tile, int64_t i) const {
    return row(tile, i) * gemm.n() + column(tile, i);
  }

  [[nodiscard]] const std::byte* codes_at(int64_t row, int64_t column) const {
    return out.data() + (row * gemm.n() + column) * size_of(out.dtype());
  }
  [[nodiscard]] bool has_non_zero() const {
    for (int64_t i = 0; i < out.size(); ++i) {
      if ((out.code(i) & (format_of(out.dtype()).sign_bit() - 1)) != 0) return true;
    }
    return false;
  }

  // A few small tiles, spread over the output. They tell units apart, and never excuse an element.
  [[nodiscard]] std::vector<fast::Tile> spread_tiles() const {
    constexpr int64_t kRows = 32;
    constexpr int64_t kColumns = 128;
    const int64_t down = ceil_div(gemm.m(), kRows);
    const int64_t across = ceil_div(gemm.n(), kColumns);
    const int64_t count = std::min<int64_t>(down * across, gemm.m() < kRows ? 32 : 8);
    std::vector<fast::Tile> tiles;
    for (int64_t i = 0; i < count; ++i) {
      const int64_t place = down * across * i / count;
      const int64_t top = place / across * kRows;
      const int64_t left = place % across * kColumns;
      tiles.push_back(
          {top, left, std::min(kRows, gemm.m() - top), std::min(kColumns, gemm.n() - left)});
    }
    return tiles;
  }
};

GemmOutput as_judged(const Case& judged, const Gemm& gemm, const Tensor& out);

// The verdict, if every legal schedule gives the same output. Repeats change only its cost.
std::optional<Verdict> judge_if_exact(const GemmOutput& output,
                                      const std::optional<fast::Repeats>& repeats = {});

// Ascending K, no split, and the longest runs that the contract allows.
Schedule default_schedule(const Gemm& gemm, const Unit& unit);

// The schedules that real kernels use: each likely way to cut K, with each likely form of the f32
// arithmetic. Some of them are illegal.
std::vector<Schedule> family(const Gemm& gemm, const Unit& unit);

// Finds the schedule behind an output: on a few elements first, and then on all.
class ScheduleSearch {
 public:
  enum class Kind : uint8_t { legal, illegal };

  explicit ScheduleSearch(const GemmOutput& output);

  // Has every schedule tried on this element first.
  void try_first(int64_t index);

  // The first schedule of this kind that reproduces every element.
  std::optional<Schedule> find(const std::vector<Schedule>& schedules, Kind kind);

  // The legal cutting whose run sums explain the most elements, or else the default schedule.
  Schedule nearest(const Unit& unit);

  // Whether the output is too far from a schedule's for chance to have moved it there.
  [[nodiscard]] bool rules_out(const Schedule& schedule) const;

 private:
  // By unit, whether it scales, the run's two ends, and the bits of c.
  using RunSums = std::map<std::tuple<size_t, bool, int64_t, int64_t, uint32_t>, float>;
  struct Element {
    int64_t row, column;
    RunSums run_sums;
  };
  struct Arithmetic;

  float sum_of(const Schedule& schedule, Element& element);
  [[nodiscard]] double distance(const Schedule& schedule, int64_t index, float sum) const;
  // The positions in a tile at which the output is not that of these sums.
  [[nodiscard]] std::vector<int64_t> unlike(const Schedule& schedule, const fast::Tile& tile,
                                            std::span<const float> sums) const;
  // Some elements that the schedule does not reproduce; none if it reproduces all.
  [[nodiscard]] std::vector<int64_t> mismatches(const Schedule& schedule) const;

  const GemmOutput& output_;
  std::vector<Element> sample_;
  std::vector<Unit> units_seen_;
};

// An illegal schedule that reproduces the output explains a failure. It is a failure by itself if
// the same unit could not have come as close legally.
void look_for_illegal_schedule(const GemmOutput& output, ScheduleSearch& search, Verdict& verdict);

// What an output shows of the unit behind it.
enum class AccumulatorClass : uint8_t {
  unknown,
  narrow,  // it has the run sums of a 13-bit unit
  wide     // it has the exact sums, but for f32 rounding
};

// `narrow` is a legal schedule on a 13-bit unit.
AccumulatorClass identify(const GemmOutput& output, const Schedule& narrow);

// Whether every element holds its exact sum, but for f32 rounding.
bool holds_exact_sums(const GemmOutput& output);

// Whether the limits then leave room for nothing but f32 rounding and the choice of cuts.
bool is_tight(const Gemm& gemm, AccumulatorClass accumulator_class);

// If the accumulator is identified, each element must be within that accumulator's tight bound.
// Otherwise it must be within the worst-case bound of a low-precision accumulator, and the errors
// must also pass the statistical tests of judge/aggregate.h. docs/bounds.md derives the bounds.
Verdict judge_by_bound(const GemmOutput& output, const Schedule& narrow,
                       AccumulatorClass accumulator_class);

// Holds the elements whose sum is subnormal in f32 to the limit of gradual underflow.
Verdict judge_subnormals(const GemmOutput& output);

}  // namespace fp8check
