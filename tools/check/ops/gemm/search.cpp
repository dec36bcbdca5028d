// The schedules that real kernels use, and the search for the one behind an output.
//
// cuBLASLt splits K unasked, into as many as 49 slices. These schedules replayed all 3,915 outputs
// of torch._scaled_mm and torch.nn.functional.linear whose K is a multiple of 8, at 520 random
// shapes (torch 2.11 on an H200; M up to 2,048, N up to 7,168 and K up to 65,536). Other K go to
// other kernels, which are mostly judged by `bound`.
#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstring>
#include <limits>
#include <mutex>
#include <queue>

#include "fast/gemm.h"
#include "fast/outputs.h"
#include "ops/gemm/judge.h"

namespace fp8check {
namespace {

// Whether a unit could apply the scales itself.
bool can_scale_in_unit(const Gemm& gemm) {
  const auto fits = [](float scale) { return round_to(Dtype::e8m0, scale) == scale; };
  return gemm.a.groups > 1 && std::ranges::all_of(gemm.a.scales, fits) &&
         std::ranges::all_of(gemm.b.scales, fits);
}

// Kernels divide K by their number of splits, and round up to their tile; cuBLASLt to 512.
std::vector<int64_t> slice_lengths(int64_t k) {
  std::vector<int64_t> lengths{0};
  const auto add = [&](int64_t length) {
    if (length < k && std::ranges::count(lengths, length) == 0) lengths.push_back(length);
  };
  for (const int64_t tile : {128, 512, 256, 64, 32, 1024}) {
    for (const int64_t splits : {2, 4, 8, 16, 32, 3, 5, 6, 7, 9, 10, 11, 12, 13, 14, 15, 24}) {
      add(round_up(ceil_div(k, splits), tile));
    }
  }
  // cuBLASLt takes any number of long slices.
  for (int64_t splits = 17; splits <= std::min<int64_t>(k / 1024, 64); ++splits) {
    for (const int64_t tile : {128, 64}) add(round_up(ceil_div(k, splits), tile));
  }
  add(kPromotion);
  return lengths;
}

// Replaces each schedule that `applies` to by one for each value of a field.
template <class Field, class Applies>
void vary(std::vector<Schedule>& schedules, Field Schedule::*field,
          const std::vector<Field>& values, Applies applies) {
  std::vector<Schedule> varied;
  varied.reserve(schedules.size() * values.size());
  for (Schedule& schedule : schedules) {
    if (!applies(schedule)) {
      varied.push_back(schedule);
      continue;
    }
    for (const Field& value : values) {
      schedule.*field = value;
      varied.push_back(schedule);
    }
  }
  schedules = std::move(varied);
}

// The default schedule with each likely way of cutting K into slices and runs, the likeliest first.
std::vector<Schedule> cuttings(const Gemm& gemm, const Unit& unit) {
  using enum Schedule::Scaling;
  const bool in_the_unit = can_scale_in_unit(gemm);
  std::vector<Schedule> schedules{default_schedule(gemm, unit)};
  for (const int64_t slice : slice_lengths(gemm.k())) {
    for (const int64_t run : {128, 64, 32, 0, 256}) {
      const bool within_group = gemm.a.groups == 1 || (run > 0 && run <= gemm.group);
      for (const auto scaling : {each_run, in_unit}) {
        Schedule schedule{unit, run, scaling};
        schedule.slice = slice;
        if (scaling == in_unit ? in_the_unit : within_group) schedules.push_back(schedule);
      }
    }
  }
  return schedules;
}

constexpr size_t kTriedFirst = 32;  // of each sort

// A schedule that fits the sample and not the rest adds to the sample, so few are ever tried.
constexpr int kMostConfirmations = 48;

// An element that is u ULPs from a schedule's counts for log2(1 + u) bits against it.
constexpr double kConvincingBits = 40;

// The smallest non-zero outputs, smallest first. Their sums cancel, so they show the most bits.
template <class Code>
std::vector<int64_t> smallest_of(const Tensor& out) {
  constexpr Code kMagnitudeBits = std::numeric_limits<Code>::max() / 2;
  std::priority_queue<std::pair<Code, int64_t>> kept;
  Code limit = kMagnitudeBits + 1;
  const std::byte* codes = out.data();
  for (int64_t i = 0, size = out.size(); i < size; ++i) {
    Code magnitude = 0;
    std::memcpy(&magnitude, codes + i * sizeof(Code), sizeof(Code));
    magnitude &= kMagnitudeBits;
    if (magnitude >= limit || magnitude == 0) continue;
    kept.emplace(magnitude, i);
    if (kept.size() > kTriedFirst) kept.pop();
    if (kept.size() == kTriedFirst) limit = kept.top().first;
  }
  std::vector<int64_t> indices(kept.size());
  for (; !kept.empty(); kept.pop()) indices[kept.size() - 1] = kept.top().second;
  return indices;
}

}  // namespace

Schedule default_schedule(const Gemm& gemm, const Unit& unit) {
  Schedule schedule{unit, gemm.block()};
  // Nobody promotes from a unit for 16-bit or integer operands.
  const bool one_chain =
      !gemm.contract.promoted || (!is_fp8(gemm.a.codes.dtype()) && !is_narrow(unit));
  if (one_chain && (gemm.a.groups == 1 || can_scale_in_unit(gemm))) {
    schedule.run = 0;
    schedule.fused = false;
    schedule.scaling = gemm.a.groups == 1 ? Schedule::Scaling::once : Schedule::Scaling::in_unit;
  }
  return schedule;
}

std::vector<Schedule> family(const Gemm& gemm, const Unit& unit) {
  using S = Schedule;
  const auto scaled_after = [](const S& s) { return s.scaling != S::Scaling::in_unit; };
  const auto split = [](const S& s) { return s.slice > 0; };
  std::vector<S> all = cuttings(gemm, unit);
  vary(all, &S::scaling, {S::Scaling::each_run, S::Scaling::once, S::Scaling::each_slice},
       [&](const S& s) { return gemm.a.groups == 1 && s.scaling == S::Scaling::each_run; });
  vary(all, &S::order, {S::Order::product, S::Order::a_then_b, S::Order::b_then_a}, scaled_after);
  vary(all, &S::fused, {true, false}, scaled_after);
  vary(all, &S::bias, {S::Bias::last, S::Bias::first},
       [&](const S&) { return !gemm.bias.empty() && !gemm.contract.bias_after_round; });
  vary(all, &S::partials, {Dtype::f32, Dtype::bf16, Dtype::f16}, split);
  vary(all, &S::reduction,
       {S::Reduction::ascending, S::Reduction::halves, S::Reduction::neighbours},
       [&](const S& s) { return split(s) && 2 * s.slice < gemm.k() && s.partials == Dtype::f32; });
  // A legal kernel can look like another rounding in two ways: its last sum of truncated slices
  // goes to nearest, or its rounded result scale moves every tie to one side.
  const GemmContract& contract = gemm.contract;
  if (contract.out == Dtype::f32 || gemm.result_scale_rounds() ||
      (contract.truncates() && contract.partials != Dtype::f32)) {
    return all;
  }
  std::vector<std::optional<Rounding>> roundings{{}, Rounding::nearest_away, Rounding::toward_zero};
  if (contract.truncates()) roundings = {{}, Rounding::nearest_even};
  vary(all, &S::rounding, roundings, std::not_fn(split));
  return all;
}

// Thousands of schedules share a few run sums, which are the costly part.
struct ScheduleSearch::Arithmetic : ElementArithmetic {
  RunSums& known;
  size_t unit;

  float unit_sum(int64_t begin, int64_t end, float c) {
    const bool scales = schedule.scaling == Schedule::Scaling::in_unit;
    const auto [entry, is_new] =
        known.try_emplace({unit, scales, begin, end, std::bit_cast<uint32_t>(c)});
    if (is_new) entry->second = ElementArithmetic::unit_sum(begin, end, c);
    return entry->second;
  }
};

ScheduleSearch::ScheduleSearch(const GemmOutput& output) : output_(output) {
  const int size = size_of(output.out.dtype());
  std::vector<int64_t> indices = size == 1   ? smallest_of<uint8_t>(output.out)
                                 : size == 2 ? smallest_of<uint16_t>(output.out)
                                             : smallest_of<uint32_t>(output.out);
  Random random(0);
  for (size_t i = 0; i < kTriedFirst && output.out.size() > 0; ++i) {
    const auto index = static_cast<int64_t>(random.bits() % output.out.size());
    if (std::ranges::count(indices, index) == 0) indices.push_back(index);
  }
  for (const int64_t index : indices) {
    sample_.push_back({index / output.gemm.n(), index % output.gemm.n(), {}});
  }
}

void ScheduleSearch::try_first(int64_t index) {
  sample_.insert(sample_.begin(), {index / output_.gemm.n(), index % output_.gemm.n(), {}});
}

float ScheduleSearch::sum_of(const Schedule& schedule, Element& element) {
  const size_t unit = std::ranges::find(units_seen_, schedule.unit) - units_seen_.begin();
  if (unit == units_seen_.size()) units_seen_.push_back(schedule.unit);
  Arithmetic f32{{output_.gemm, schedule, element.row, element.column}, element.run_sums, unit};
  return accumulate(output_.gemm, schedule, f32);
}

double ScheduleSearch::distance(const Schedule& schedule, int64_t index, float sum) const {
  const uint32_t code = output_code(output_.gemm, index % output_.gemm.n(), sum, schedule.rounding);
  const uint64_t got = output_.out.code(index);
  return got == code ? 0 : ulp_distance(output_.out.dtype(), got, code);
}

std::vector<int64_t> ScheduleSearch::unlike(const Schedule& schedule, const fast::Tile& tile,
                                            std::span<const float> sums) const {
  std::vector<int64_t> found;
  if (schedule.rounding) {
    for (int64_t i = 0; i < tile.size(); ++i) {
      if (distance(schedule, output_.index(tile, i), sums[i]) != 0) found.push_back(i);
    }
    return found;
  }
  for (int64_t i = 0; i < tile.rows; ++i) {
    for (const int64_t j :
         fast::differences(output_.gemm, tile.column, sums.subspan(i * tile.columns, tile.columns),
                           1, output_.codes_at(tile.row + i, tile.column))) {
      found.push_back(i * tile.columns + j);
    }
  }
  return found;
}

std::vector<int64_t> ScheduleSearch::mismatches(const Schedule& schedule) const {
  std::vector<int64_t> found;
  std::mutex mutex;
  std::atomic<bool> stop = false;
  fast::for_each_tile(output_.gemm.m(), output_.gemm.n(), [&](const fast::Tile& tile) {
    if (stop) return;
    const std::vector<float> sums = fast::replay(output_.gemm, schedule, tile);
    for (const int64_t i : unlike(schedule, tile, sums)) {
      stop = true;
      const std::scoped_lock lock(mutex);
      if (found.size() == 4) return;
      found.push_back(output_.index(tile, i));
    }
  });
  return found;
}

std::optional<Schedule> ScheduleSearch::find(const std::vector<Schedule>& schedules, Kind kind) {
  const Gemm& gemm = output_.gemm;
  int confirmations = 0;
  for (const Schedule& schedule : schedules) {
    if (fault_of(gemm, schedule).empty() != (kind == Kind::legal)) continue;
    const auto misfit = std::ranges::find_if(sample_, [&](Element& element) {
      const int64_t index = element.row * gemm.n() + element.column;
      return distance(schedule, index, sum_of(schedule, element)) != 0;
    });
    if (misfit != sample_.end()) {
      std::rotate(sample_.begin(), misfit, misfit + 1);  // it may well refute the next one too
      continue;
    }
    const std::vector<int64_t> wrong = mismatches(schedule);
    if (wrong.empty()) return schedule;
    if (++confirmations == kMostConfirmations) break;
    for (const int64_t index : wrong) try_first(index);
  }
  return std::nullopt;
}

Schedule ScheduleSearch::nearest(const Unit& unit) {
  const Gemm& gemm = output_.gemm;
  Schedule best = default_schedule(gemm, unit);
  if (unit.evidence == Evidence::assumed) return best;
  std::vector<double> slacks;
  slacks.reserve(sample_.size());
  for (const Element& element : sample_) {
    slacks.push_back(estimate(gemm, element.row, element.column).slack);
  }
  int fewest = 8;
  for (const Schedule& schedule : cuttings(gemm, unit)) {
    if (!fault_of(gemm, schedule).empty()) continue;
    int misses = 0;
    for (size_t i = 0; i < sample_.size() && misses < fewest; ++i) {
      Element& element = sample_[i];
      const double sum = sum_of(schedule, element);
      const double got = output_.out.value(element.row * gemm.n() + element.column);
      const double low = output_value(gemm, element.column, sum - slacks[i]);
      misses += got < low || got > output_value(gemm, element.column, sum + slacks[i]) ? 1 : 0;
    }
    if (misses < fewest) std::tie(best, fewest) = std::pair(schedule, misses);
  }
  return best;
}

bool ScheduleSearch::rules_out(const Schedule& schedule) const {
  double bits = 0;
  for (const fast::Tile& tile : output_.spread_tiles()) {
    const std::vector<float> sums = fast::replay(output_.gemm, schedule, tile);
    for (const int64_t i : unlike(schedule, tile, sums)) {
      bits += std::log2(1 + std::min(distance(schedule, output_.index(tile, i), sums[i]), 0x1p16));
    }
    if (bits >= kConvincingBits) return true;
  }
  return false;
}

}  // namespace fp8check
