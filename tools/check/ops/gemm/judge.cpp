#include "ops/gemm/judge.h"

#include <fmt/format.h>

#include "faults/diagnosis.h"
#include "judge/comparison.h"
#include "numerics/names.h"
#include "ops/gemm/bound.h"
#include "ops/gemm/family.h"
#include "ops/gemm/search.h"
#include "units/arch.h"

namespace fp8check {
namespace {

constexpr const char* kUndetermined = "undetermined";

Schedule on_unit(Schedule schedule, const Unit& unit) {
  schedule.unit = unit;
  return schedule;
}

// The arch's units, with the demanded one first.
std::vector<Unit> candidates(const GemmOutput& output) {
  std::vector<Unit> units = output.units;
  std::stable_partition(units.begin(), units.end(),
                        [&](const Unit& unit) { return unit == output.demanded; });
  return units;
}

// The arch's 13-bit unit, or else the stand-in for one. A probed one says nothing of its siblings.
Unit narrow_unit(const GemmOutput& output) {
  if (is_integer(output.gemm.a.codes.dtype())) return output.units.front();
  const auto found = std::find_if(output.units.begin(), output.units.end(), is_narrow);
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
  if (output.demanded && std::count(possible.begin(), possible.end(), output.demanded->name) == 0) {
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
  verdict.unit = is_modelled ? narrow.unit.name : is_wide ? "a wide one" : "a 13-bit one";
  const auto& demanded = output.demanded;
  if (demanded && demanded->evidence != Evidence::assumed && !demanded->probed &&
      is_narrow(*demanded) == is_wide) {
    add_fault(verdict, FaultKind::silent_fallback, fallback_note(demanded->name, verdict.unit));
  }
  return verdict;
}

// Whether the unit of an illegal schedule that fits could have come as close legally. Where no sum
// lies on a tie, for one, two roundings fit alike.
bool could_be_legal(const Gemm& gemm, ScheduleSearch& search, Schedule fit) {
  fit.rounding = Rounding::nearest_even;
  return (fault_of(gemm, fit).empty() && !search.rules_out(fit)) ||
         !search.rules_out(search.nearest(fit.unit)) ||
         search.find(family(gemm, fit.unit), ScheduleSearch::Kind::legal);
}

// An illegal schedule that reproduces the output explains a failure. It is a failure by itself if
// the same unit could not have come as close legally.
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
    if (verdict.status != Status::fail && could_be_legal(gemm, search, *fit)) return;
    verdict.schedule = describe(gemm, *fit);
    add_failure(verdict, "a schedule that the contract forbids reproduces every element");
    const FaultKind kind = parse_fault_kind(fault_of(gemm, *fit));
    if (kind != FaultKind::splitk_narrow_partials || fit->slice > kPromotion)
      return confirm(verdict, kind);
    // So short a slice may as well be one run of the unit.
    return rank_candidates(
        {{kind, "the slices are rounded to 16 bits"},
         {FaultKind::narrow_accumulator, "the unit's results are rounded to 16 bits"}},
        {}, verdict);
  }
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

}  // namespace

Verdict judge_gemm(const GemmOutput& output) {
  Verdict verdict = judge_values(output);
  if (verdict.evidence.empty()) verdict.evidence = name_of(candidates(output).front().evidence);
  if (verdict.status == Status::fail && verdict.method == Method::bound &&
      holds_only_bf16(output.out)) {
    verdict.notes.emplace_back(
        "'out' is f32, but every value is a bf16: save it in the kernel's own type");
  }
  const std::string origin = origin_of_non_finite(output);
  if (!origin.empty()) verdict.notes.push_back(origin);
  return verdict;
}

void name_illegal_schedule(const GemmOutput& output, Verdict& verdict) {
  ScheduleSearch search(output);
  look_for_illegal_schedule(output, search, verdict);
}

}  // namespace fp8check
