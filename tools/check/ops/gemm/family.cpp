#include "ops/gemm/family.h"

#include <algorithm>

namespace fp8check {
namespace {

bool fits_e8m0(const Operand& operand) {
  return std::all_of(operand.scales.begin(), operand.scales.end(),
                     [](float scale) { return round_to(Dtype::e8m0, scale) == scale; });
}

// Whether a unit could apply the scales itself.
bool can_scale_in_unit(const Gemm& gemm) {
  return gemm.a.groups > 1 && fits_e8m0(gemm.a) && fits_e8m0(gemm.b);
}

// Kernels divide K by their number of splits, and round up to their tile; cuBLASLt to 512.
std::vector<int64_t> slice_lengths(int64_t k) {
  std::vector<int64_t> lengths{0};
  const auto add = [&](int64_t length) {
    const bool known = std::find(lengths.begin(), lengths.end(), length) != lengths.end();
    if (length < k && !known) lengths.push_back(length);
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
    for (const Field value : values) {
      schedule.*field = value;
      varied.push_back(schedule);
    }
  }
  schedules = std::move(varied);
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

std::vector<Schedule> cuttings(const Gemm& gemm, const Unit& unit) {
  using enum Schedule::Scaling;
  const Schedule usual = default_schedule(gemm, unit);
  const bool in_the_unit = can_scale_in_unit(gemm);
  std::vector<Schedule> schedules{usual};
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
  vary(all, &S::rounding, {Rounding::nearest_even, Rounding::nearest_away, Rounding::toward_zero},
       [&](const S& s) { return !split(s) && gemm.contract.out != Dtype::f32; });
  return all;
}

}  // namespace fp8check
