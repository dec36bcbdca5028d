// Judging a GEMM's output by the strongest method that applies: exact, replay, or bound.
#include "ops/gemm/judge.h"

#include <fmt/format.h>

#include <atomic>
#include <cmath>

#include "core/contract.h"
#include "fast/gemm.h"
#include "fast/outputs.h"
#include "faults/diagnosis.h"
#include "judge/comparison.h"
#include "ops/gemm/lone_products.h"

namespace fp8check {
namespace {

// The outputs from [row, column] on must be those of the sums times the factor.
void compare_row(const GemmOutput& output, int64_t row, int64_t column, std::span<const float> sums,
                 float factor, Comparison& comparison) {
  const std::vector<int64_t> wrong =
      fast::differences(output.gemm, column, sums, factor, output.codes_at(row, column));
  comparison.add_matches(std::ssize(sums) - std::ssize(wrong));
  for (const int64_t j : wrong) {
    const int64_t index = row * output.gemm.n() + column + j;
    comparison.add(
        index, {demanded_code(output.gemm, column + j, sums[j] * factor, output.out.code(index))});
  }
}

bool compare_tiles(const GemmOutput& output, Comparison& comparison) {
  std::atomic<bool> exact = true;
  fast::for_each_tile(output.gemm.m(), output.gemm.n(), [&](const fast::Tile& tile) {
    const auto sums = exact ? fast::certified_sums(output.gemm, tile) : std::nullopt;
    if (!sums) {
      exact = false;
      return;
    }
    Comparison part = comparison.part();
    std::vector<float> row(tile.columns);  // an exact sum is an f32
    for (int64_t i = 0; i < tile.rows; ++i) {
      std::copy_n(&(*sums)[i * tile.columns], tile.columns, row.begin());
      compare_row(output, tile.row + i, tile.column, row, 1, part);
    }
    comparison.merge(part);
  });
  return exact;
}

bool compare_repeats(const GemmOutput& output, const fast::Repeats& repeats,
                     Comparison& comparison) {
  const auto sums = fast::certified_sums(output.gemm, repeats);
  if (!sums) return false;
  fast::spread(repeats, *sums, [&](std::span<const int64_t> rows, std::span<const float> least) {
    Comparison part = comparison.part();
    for (const int64_t row : rows) compare_row(output, row, 0, least, repeats.a.factor[row], part);
    comparison.merge(part);
  });
  return true;
}

// The first NaN or Inf in a row of an operand; empty if there is none.
std::string non_finite_in(const Gemm& gemm, const Operand& operand, char name, int64_t row) {
  for (int64_t k = 0; k < gemm.k(); ++k) {
    const double value = operand.codes.value(row * gemm.k() + k);
    const float scale = operand.scale(row, gemm.group_at(k));
    if (!std::isfinite(value)) return fmt::format("{}[{},{}] is {}", name, row, k, value);
    if (!std::isfinite(scale)) {
      return fmt::format("the scale of {}[{},{}] is {}", name, row, k, scale);
    }
  }
  return "";
}

// What lets an element be NaN or Inf; empty if nothing does.
std::string cause_of(const Gemm& gemm, int64_t row, int64_t column) {
  for (const std::string& found :
       {non_finite_in(gemm, gemm.a, 'a', row), non_finite_in(gemm, gemm.b, 'b', column)}) {
    if (!found.empty()) return found;
  }
  if (!gemm.bias.empty() && !std::isfinite(gemm.bias[column])) {
    return fmt::format("bias[{}] is {}", column, gemm.bias[column]);
  }
  const Estimate exact = estimate(gemm, row, column);
  const auto overflows = [&](double sum) {
    return !std::isfinite(output_value(gemm, column, sum));
  };
  if (!overflows(exact.sum) && std::isinf(exact.narrow)) {
    return fmt::format("a product of scales or a partial sum can overflow {}",
                       name_of(gemm.contract.partials));
  }
  if (!overflows(exact.sum + std::copysign(exact.narrow, exact.sum))) return "";
  return fmt::format("its sum, {:.6g}, overflows {}", gemm.scaled(exact.sum),
                     name_of(gemm.contract.out));
}

// Where the output's first NaN or Inf arose, in words; empty if it has none.
std::string origin_of_non_finite(const GemmOutput& output) {
  const auto [count, first] = fast::non_finite_in(output.out);
  if (count == 0) return "";
  const int64_t row = first / output.gemm.n();
  const int64_t column = first % output.gemm.n();
  const std::string cause = cause_of(output.gemm, row, column);
  return fmt::format("{} outputs are NaN or Inf; the first, out[{},{}], {}", count, row, column,
                     cause.empty()
                         ? "arose inside the kernel: its inputs are finite, and nothing overflows"
                         : "arose because " + cause);
}

Schedule on_unit(Schedule schedule, const Unit& unit) {
  schedule.unit = unit;
  return schedule;
}

// The arch's units, with the demanded one first.
std::vector<Unit> candidates(const GemmOutput& output) {
  std::vector<Unit> units = output.units;
  std::ranges::stable_partition(units, [&](const Unit& unit) { return unit == output.demanded; });
  return units;
}

// The arch's 13-bit unit, or else the stand-in for one. A probed one says nothing of its siblings.
Unit narrow_unit(const GemmOutput& output) {
  if (is_integer(output.gemm.a.codes.dtype())) return output.units.front();
  const auto found = std::ranges::find_if(output.units, is_narrow);
  return found != output.units.end() && !found->probed ? *found : narrow_stand_in();
}

// For a legal schedule that reproduces every element.
Verdict replayed(const GemmOutput& output, const ScheduleSearch& search, const Schedule& fit) {
  Comparison comparison("out", output.out);
  if (output.has_non_zero()) comparison.mark_informative();
  Verdict verdict = comparison.verdict(Method::replay);
  verdict.elements = output.out.size();
  verdict.schedule = describe(output.gemm, fit);
  verdict.evidence = name_of(fit.unit.evidence);
  verdict.unit = kUndetermined;
  if (is_integer(output.gemm.a.codes.dtype())) return verdict;

  Names possible;
  for (const Unit& unit : output.units) {
    if (unit == fit.unit || !search.rules_out(on_unit(fit, unit))) possible.push_back(unit.name);
  }
  if (possible.size() < output.units.size() || search.rules_out(on_unit(fit, exact_stand_in()))) {
    verdict.unit = fmt::to_string(fmt::join(possible, " or "));
  }
  if (output.demanded && std::ranges::count(possible, output.demanded->name) == 0) {
    add_fault(verdict, FaultKind::silent_fallback,
              fallback_note(output.demanded->name, verdict.unit));
    confirm(verdict, FaultKind::silent_fallback);
  }
  return verdict;
}

Verdict bounded(const GemmOutput& output, const Schedule& narrow,
                AccumulatorClass accumulator_class) {
  Verdict verdict = judge_by_bound(output, narrow, accumulator_class);
  verdict.unit = kUndetermined;
  if (accumulator_class == AccumulatorClass::unknown) return verdict;
  const bool is_wide = accumulator_class == AccumulatorClass::wide;
  const bool is_modelled = !is_wide && narrow.unit.evidence != Evidence::assumed;
  verdict.unit = is_modelled ? narrow.unit.name : is_wide ? kSomeWideUnit : kSomeNarrowUnit;
  const auto& demanded = output.demanded;
  if (demanded && demanded->evidence != Evidence::assumed && !demanded->probed &&
      is_narrow(*demanded) == is_wide) {
    add_fault(verdict, FaultKind::silent_fallback, fallback_note(demanded->name, verdict.unit));
  }
  return verdict;
}

// Whether the unit of an illegal schedule that fits could have come as close legally. Where no sum
// lies on a tie, for one, two roundings fit alike.
bool could_be_legal(const GemmOutput& output, ScheduleSearch& search, Schedule fit) {
  const Gemm& gemm = output.gemm;
  // Where sums lie within f32 rounding of short numbers, a kernel that scales its operands first
  // may give just those. So do narrow slices, and rounding to nearest. Where those numbers are
  // ties, the error of the scales' product can put them all on one side, as another rounding does.
  const bool rounds_otherwise = fit.partials != Dtype::f32 || fit.rounding;
  if ((rounds_otherwise || gemm.contract.truncates()) && holds_exact_sums(output)) return true;
  fit.rounding.reset();
  return (fault_of(gemm, fit).empty() && !search.rules_out(fit)) ||
         !search.rules_out(search.nearest(fit.unit)) ||
         search.find(family(gemm, fit.unit), ScheduleSearch::Kind::legal);
}

// A 16-bit output can fit an odd schedule on one unit by chance, so the usual ones go first.
std::optional<Schedule> legal_fit(const GemmOutput& output, ScheduleSearch& search) {
  for (const bool usual : {true, false}) {
    for (const Unit& unit : candidates(output)) {
      if (unit.evidence == Evidence::assumed) continue;
      auto fit = search.find(
          usual ? std::vector{default_schedule(output.gemm, unit)} : family(output.gemm, unit),
          ScheduleSearch::Kind::legal);
      if (!fit) continue;
      // Another schedule may give the same bits on the demanded unit, and then nothing is proved.
      const auto& demanded = output.demanded;
      if (!usual || !demanded || unit == *demanded || demanded->evidence == Evidence::assumed)
        return fit;
      auto own = search.find(family(output.gemm, *demanded), ScheduleSearch::Kind::legal);
      return own ? own : fit;
    }
  }
  return std::nullopt;
}

// As when a bf16 result was widened before it was saved.
bool holds_only_bf16(const Tensor& out) {
  if (out.dtype() != Dtype::f32) return false;
  for (int64_t i = 0; i < out.size(); ++i) {
    if ((out.code(i) & 0xFFFF) != 0) return false;
  }
  return true;
}

Verdict judge_values(const GemmOutput& output);

// Where equal inputs gave equal outputs throughout, every element passes if its twin does.
std::optional<Verdict> passes_by_class(const GemmOutput& output, const fast::Repeats& repeats) {
  const auto out = repeats.scaled() ? std::nullopt : fast::outputs_by_class(output.out, repeats);
  if (!out) return std::nullopt;
  const Gemm core = fast::select(output.gemm, repeats.a.least, repeats.b.least);
  Verdict verdict = judge_values({core, *out, output.units, output.demanded});
  // Notes would count and number the core's elements.
  if (verdict.status != Status::pass || !verdict.notes.empty()) return std::nullopt;
  verdict.elements = output.out.size();
  verdict.maps.front().shape = output.out.shape();
  if (verdict.max_ulp > 0) verdict.ulp_histogram.clear();
  return verdict;
}

Verdict judge_values(const GemmOutput& output) {
  const std::optional<fast::Repeats> repeats = fast::find_repeats(output.gemm);
  if (std::optional<Verdict> verdict = judge_if_exact(output, repeats)) {
    verdict->unit = kUndetermined;
    return *verdict;
  }
  if (auto verdict = repeats ? passes_by_class(output, *repeats) : std::nullopt) return *verdict;
  ScheduleSearch search(output);
  if (const auto fit = legal_fit(output, search)) return replayed(output, search, *fit);
  const Schedule narrow = search.nearest(narrow_unit(output));
  const AccumulatorClass accumulator_class = identify(output, narrow);
  Verdict verdict = bounded(output, narrow, accumulator_class);
  if (verdict.status != Status::fail && !is_tight(output.gemm, accumulator_class)) {
    look_for_illegal_schedule(output, search, verdict);
  }
  return verdict;
}

// A late bias is added to a truncated sum by the same kernel, which truncates again, or by another,
// which rounds to nearest. One of the two must give the whole output.
Verdict judge_with_either_bias_rounding(const GemmOutput& output) {
  const GemmContract& contract = output.gemm.contract;
  Verdict nearest = judge_values(output);
  if (nearest.status != Status::fail || !contract.truncates() || !contract.bias_after_round ||
      output.gemm.bias.empty()) {
    return nearest;
  }
  Gemm twice = output.gemm;
  twice.contract.bias_rounding = Rounding::toward_zero;
  Verdict truncated = judge_values({twice, output.out, output.units, output.demanded});
  return truncated.status != Status::fail || truncated.wrong < nearest.wrong ? truncated : nearest;
}

Verdict judge_matrix(const Case& judged, const GemmOutput& output) {
  Verdict verdict = judge_with_either_bias_rounding(output);
  if (verdict.evidence.empty()) verdict.evidence = name_of(candidates(output).front().evidence);
  if (verdict.status == Status::fail && verdict.method == Method::bound &&
      holds_only_bf16(output.out)) {
    verdict.notes.emplace_back(
        "'out' is f32, but every value is a bf16: save it in the kernel's own type");
  }
  const std::string origin = origin_of_non_finite(output);
  if (!origin.empty()) verdict.notes.push_back(origin);
  if (verdict.status == Status::fail || !keeps_f32_subnormals(judged)) return verdict;
  Verdict finer = judge_subnormals(output);
  finer.evidence = verdict.evidence;
  finer.unit = verdict.unit;
  return finer.status == Status::fail || verdict.status == Status::skipped ? finer : verdict;
}

}  // namespace

std::optional<Verdict> judge_if_exact(const GemmOutput& output,
                                      const std::optional<fast::Repeats>& repeats) {
  if (rounds_lone_products(output.gemm)) {
    Gemm unsplit = output.gemm;
    unsplit.contract.partials = Dtype::f32;
    return judge_if_exact({unsplit, output.out, output.units, output.demanded}, repeats);
  }
  Comparison comparison("out", output.out);
  if (!(repeats ? compare_repeats(output, *repeats, comparison)
                : compare_tiles(output, comparison))) {
    return std::nullopt;
  }
  if (output.has_non_zero()) comparison.mark_informative();
  return comparison.verdict(Method::exact);
}

void look_for_illegal_schedule(const GemmOutput& output, ScheduleSearch& search, Verdict& verdict) {
  const Gemm& gemm = output.gemm;
  for (const WrongElement& wrong : verdict.worst) {
    search.try_first(wrong.index.end()[-2] * gemm.n() + wrong.index.back());
  }
  std::vector<Unit> units = candidates(output);
  if (units.front().evidence == Evidence::assumed) units.push_back(narrow_unit(output));
  for (const Unit& unit : units) {
    const auto fit = search.find(family(gemm, unit), ScheduleSearch::Kind::illegal);
    if (!fit) continue;
    if (verdict.status != Status::fail && could_be_legal(output, search, *fit)) return;
    verdict.schedule = describe(gemm, *fit);
    add_failure(verdict, "a schedule that the contract forbids reproduces every element");
    const FaultKind kind = parse_fault_kind(fault_of(gemm, *fit));
    if (kind != FaultKind::splitk_narrow_partials || fit->slice > kPromotion)
      return confirm(verdict, kind);
    // So short a slice may as well be one run of the unit.
    return rank_candidates(
        {{kind, "the split-K slices are rounded to 16 bits"},
         {FaultKind::narrow_accumulator, "the tensor core's results are rounded to 16 bits"}},
        {}, verdict);
  }
}

GemmOutput as_judged(const Case& judged, const Gemm& gemm, const Tensor& out) {
  std::vector<Unit> units = units_of(judged);
  if (units.empty()) units.push_back(default_unit(judged));
  return {gemm, out, units, demanded_unit(judged)};
}

Verdict GemmOperation::judge(const Case& judged) const {
  const std::vector<Gemm> gemms = load(judged);
  const Shape& shape = judged.tensors.at("out").shape();
  std::vector<Verdict> parts;
  for (int64_t i = 0; i < std::ssize(gemms); ++i) {
    const Gemm& gemm = gemms[i];
    Verdict& part =
        parts.emplace_back(judge_matrix(judged, as_judged(judged, gemm, output_of(judged, i))));
    for (WrongElement& wrong : part.worst) {
      wrong.index = index_in(shape, (i * gemm.m() + wrong.index[0]) * gemm.n() + wrong.index[1]);
    }
    if (gemms.size() == 1 || part.status == Status::skipped) continue;
    for (std::string& note : part.notes) note = fmt::format("in matrix {}, {}", i, note);
  }
  return combine(parts);
}

}  // namespace fp8check
