#include "gemm/schedule.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "units/parametric_unit.h"

namespace fp8check {
namespace {

bool is_unscaled(const Gemm& gemm) {
  const auto ones = [](const std::vector<float>& scales) {
    return std::all_of(scales.begin(), scales.end(), [](float scale) { return scale == 1; });
  };
  return ones(gemm.a.scales) && ones(gemm.b.scales);
}

std::string describe_scaling(const Gemm& gemm, const Schedule& schedule) {
  constexpr std::array<std::array<const char*, 3>, 2> kForms{
      {{"P*(sa*sb)", "(P*sa)*sb", "(P*sb)*sa"}, {"P, sa*sb", "P*sa, sb", "P*sb, sa"}}};
  const auto order = static_cast<size_t>(schedule.order);
  const std::string every = schedule.run > 0 ? fmt::format("every {}", schedule.run) : "once";
  std::string sum = schedule.run > 0 ? "acc += P " + every : "one chain";
  if (is_unscaled(gemm)) return sum;
  switch (schedule.scaling) {
    case Schedule::Scaling::each_run:
      return schedule.fused ? fmt::format("acc = fma({}, acc) {}", kForms[1][order], every)
                            : fmt::format("acc += {} {}", kForms[0][order], every);
    case Schedule::Scaling::each_slice:
      return fmt::format("{}, each split-K slice scaled as {}", sum, kForms[0][order]);
    case Schedule::Scaling::once:
      return fmt::format("{}, scaled last as {}", sum, kForms[0][order]);
    case Schedule::Scaling::in_unit:
      break;
  }
  return sum + ", scaled by the instruction";
}

}  // namespace

float ElementArithmetic::fma(float x, float y, float z) { return std::fma(x, y, z); }

int64_t run_end(const Gemm& gemm, const Schedule& schedule, int64_t begin, int64_t slice_end) {
  int64_t end = schedule.run > 0 ? std::min(begin + schedule.run, slice_end) : slice_end;
  if (gemm.a.groups > 1 && schedule.scaling != Schedule::Scaling::in_unit) {
    end = std::min(end, round_up(begin + 1, gemm.group));
  }
  return end;
}

std::vector<uint8_t> scale_codes(const Gemm& gemm, ScaleFormat format, const Operand& operand,
                                 int64_t row, int64_t begin, int64_t end) {
  std::vector<uint8_t> codes;
  for (int64_t k = begin; k < end; k += format.block) {
    codes.push_back(nearest_code(format.dtype, operand.scale(row, gemm.group_at(k))));
  }
  return codes;
}

float run_sum(const Gemm& gemm, const Schedule& schedule, int64_t row, int64_t column,
              int64_t begin, int64_t end, float c) {
  Row a = gemm.a.row(row, begin);
  Row b = gemm.b.row(column, begin);
  if (std::holds_alternative<IntegerStep>(schedule.unit.family)) {
    const uint32_t sum = dot(schedule.unit, a, b, end - begin, Dtype::int32, 0);
    return c + static_cast<float>(decode(Dtype::int32, sum));
  }
  std::vector<uint8_t> a_scales;
  std::vector<uint8_t> b_scales;
  if (schedule.scaling == Schedule::Scaling::in_unit) {
    a_scales = scale_codes(gemm, schedule.scale_format, gemm.a, row, begin, end);
    b_scales = scale_codes(gemm, schedule.scale_format, gemm.b, column, begin, end);
    a.scales = a_scales.data();
    b.scales = b_scales.data();
    a.scale_format = b.scale_format = schedule.scale_format;
  }
  return std::bit_cast<float>(
      dot(schedule.unit, a, b, end - begin, Dtype::f32, std::bit_cast<uint32_t>(c)));
}

float replay(const Gemm& gemm, const Schedule& schedule, int64_t row, int64_t column) {
  ElementArithmetic f32{gemm, schedule, row, column};
  return accumulate(gemm, schedule, f32);
}

std::string fault_of(const Gemm& gemm, const Schedule& schedule) {
  const GemmContract& contract = gemm.contract;
  const int64_t slice = schedule.slice > 0 ? std::min(schedule.slice, gemm.k()) : gemm.k();
  using enum Schedule::Scaling;
  const bool bias_first =
      !gemm.bias.empty() && !contract.bias_after_round && schedule.bias == Schedule::Bias::first;
  const bool scaled_last = schedule.scaling == each_slice || schedule.scaling == once;
  if (bias_first && scaled_last && !is_unscaled(gemm)) return "bias-misplaced";
  if (contract.promoted && is_narrow(schedule.unit)) {
    // The unit holds at most kPromotion products, all under one scale, and never the bias.
    const int64_t run = run_end(gemm, schedule, 0, slice);
    const bool crosses_scales = gemm.a.groups > 1 && schedule.scaling == in_unit && run > 0 &&
                                (gemm.group % run != 0 || (slice < gemm.k() && slice % run != 0));
    const bool holds_bias = bias_first && schedule.run == 0 && schedule.scaling != each_run;
    const bool holds_more = needs_promotion(schedule.unit) && (run > kPromotion || holds_bias);
    if (holds_more || crosses_scales) return "no-promotion";
  }
  // f16 has too little range for sums that are yet to be scaled.
  if (schedule.partials == Dtype::f16 && schedule.scaling == once && !is_unscaled(gemm)) {
    return "splitk-narrow-partials";
  }
  const bool too_many = contract.splits > 0 && slice * contract.splits < gemm.k();
  if (schedule.partials != Dtype::f32 && (schedule.partials != contract.partials || too_many)) {
    return "splitk-narrow-partials";
  }
  if (schedule.rounding.value_or(contract.rounding) == contract.rounding) return "";
  if (contract.truncates()) return "not-truncated";
  return schedule.rounding == Rounding::nearest_away ? "ties-away" : "truncation";
}

std::string describe(const Gemm& gemm, const Schedule& schedule) {
  constexpr std::array<const char*, 3> kReductions{"in order", "by neighbours", "by halves"};
  std::string text = schedule.unit.name + ": " + describe_scaling(gemm, schedule);
  if (schedule.slice > 0) {
    text += fmt::format(", {} {} split-K slices of {} added {}", ceil_div(gemm.k(), schedule.slice),
                        name_of(schedule.partials), schedule.slice,
                        kReductions[static_cast<size_t>(schedule.reduction)]);
  }
  if (!gemm.bias.empty() && schedule.bias == Schedule::Bias::first) text += ", from the bias";
  if (schedule.rounding.value_or(gemm.contract.rounding) == Rounding::toward_zero) {
    text += ", output truncated";
  }
  if (schedule.rounding == Rounding::nearest_even && gemm.contract.truncates()) {
    text += ", output rounded to nearest";
  }
  if (schedule.rounding == Rounding::nearest_away) text += ", output ties away from zero";
  return text;
}

}  // namespace fp8check
