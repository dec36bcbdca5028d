#include "report/findings.h"

#include <fmt/ranges.h>

#include <functional>

#include "judge/comparison.h"
#include "units/arch.h"
#include "units/arch_names.h"

namespace fp8check {
namespace {

bool is_unlisted(const std::string& arch) {
  return !is_listed_arch(arch) && archs_named(arch) == Names{arch};
}

std::string why_unknown(const std::string& arch) {
  if (arch == "cpu") return "The arch cpu stands for any tensor core";
  if (!is_listed_arch(arch)) return "fp8check has no model of " + arch;
  if (find_arch(arch).fp8_unit().evidence != Evidence::assumed) {
    return fmt::format("fp8check has no model of {} for these types", arch);
  }
  return fmt::format("{}'s {} rounding is not public", arch,
                     arch.starts_with("gfx9") ? "MFMA" : "tensor core");
}

std::set<std::string> determined(const Report& report, std::string Verdict::*field) {
  std::set<std::string> values = distinct(report, field);
  values.erase("undetermined");
  return values;
}

void add_accumulator(Names& sentences, const Report& report) {
  std::set<std::string> units = determined(report, &Verdict::unit);
  const bool used_stand_ins = units.erase(kBothStandIns) > 0;
  std::set<std::string> unknown = distinct(report, &Verdict::arch);
  std::erase_if(unknown, std::not_fn(is_unlisted));
  std::set<std::string> grades;
  for (const Verdict& verdict : report.cases) {
    const bool is_assumed = !verdict.unit.empty() && verdict.evidence == "assumed";
    if (verdict.unit == kBothStandIns || (is_assumed && verdict.arch != "cpu")) {
      unknown.insert(verdict.arch);
    }
    if (units.contains(verdict.unit)) grades.insert(verdict.evidence);
  }
  for (const std::string& arch : unknown) {
    sentences.push_back(
        why_unknown(arch) +
        (used_stand_ins
             ? ", so the emulation ran with both a low-precision and an exact accumulator."
             : ", so sums that round get error bounds. `fp8check probe` can measure it."));
  }
  if (units.empty()) return;
  Names words;
  for (const std::string& unit : units) words.push_back(unit_in_words(unit));
  const char* model = "";
  if (grades == std::set<std::string>{"measured"}) model = ", as measured on hardware";
  if (grades.contains("published")) model = ", as published and not measured by fp8check";
  sentences.push_back(
      fmt::format("The outputs match the rounding of {}{}.", fmt::join(words, ", and of "), model));
}

// Each case rules out some recipes, and only all of them together say which the kernel follows.
void add_recipes(Names& sentences, const Cases& passed) {
  std::map<std::string, size_t> fits;
  size_t cases = 0;
  for (const Verdict* verdict : passed) {
    if (verdict->kernel != passed.front()->kernel) return;
    cases += verdict->recipes.empty() ? 0 : 1;
    for (const std::string& recipe : verdict->recipes) ++fits[recipe];
  }
  Names fitting;
  for (const auto& [recipe, count] : fits) {
    if (count >= cases) fitting.push_back(recipe);
  }
  if (fitting.empty()) return;
  const bool are_recipes = passed.front()->weights.empty();  // attention's are kinds of p_scale
  sentences.push_back(fmt::format("{} that fit every passing case: {}.",
                                  are_recipes ? "Recipes" : "Choices", fmt::join(fitting, ", ")));
}

}  // namespace

Names findings_of(const Report& report) {
  Names sentences;
  add_accumulator(sentences, report);
  add_recipes(sentences, with_status(report, Status::pass));
  if (const auto weights = determined(report, &Verdict::weights); !weights.empty()) {
    sentences.push_back(fmt::format("The softmax weights are {}.", fmt::join(weights, " and ")));
  }
  return sentences;
}

}  // namespace fp8check
