// The text report, and the phrases that the other reports share with it.
#include "io/text.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "core/contract.h"
#include "faults/diagnosis.h"
#include "fp8check/check.h"
#include "report/conditions.h"
#include "report/coverage.h"
#include "report/paths.h"
#include "units/arch_names.h"

namespace fp8check {
namespace {

// So that a report fits a screen; the JSON report has every case.
constexpr size_t kMostListed = 10;
constexpr size_t kMostDetailed = 3;
constexpr size_t kLongestLine = 4000;

using Cases = std::vector<const Verdict*>;

class Lines {
 public:
  template <class... Args>
  void add(fmt::format_string<Args...> format, Args&&... args) {
    text_ +=
        printable(shortened(fmt::format(format, std::forward<Args>(args)...), kLongestLine)) + '\n';
  }
  void append(const std::string& lines) { text_ += lines; }
  [[nodiscard]] const std::string& text() const { return text_; }

 private:
  std::string text_;
};

// Those that a known-failures file names are apart from the rest.
Cases with_status(const Report& report, Status status, bool known = false) {
  Cases cases;
  for (const Verdict& verdict : report.cases) {
    if (verdict.status == status && verdict.known.empty() != known) cases.push_back(&verdict);
  }
  return cases;
}

std::string first_of(const Cases& cases) {
  std::string text = cases[0]->name;
  if (cases[0]->row) text += " at " + row_of(*cases[0]);
  return cases.size() > 1 ? fmt::format("{} and {} more", text, cases.size() - 1) : text;
}

// The distinct, non-empty values of a field.
std::set<std::string> distinct(const Report& report, std::string Verdict::*field) {
  std::set<std::string> values;
  for (const Verdict& verdict : report.cases) values.insert(verdict.*field);
  values.erase("");
  return values;
}

std::string values_of(const Report& report, std::string Verdict::*field) {
  return fmt::to_string(fmt::join(distinct(report, field), ", "));
}

void add_rest(Lines& lines, size_t count, size_t shown) {
  if (count > shown) lines.add("... and {} more; --json lists them all", count - shown);
}

void add_failures(Lines& lines, const Cases& failed) {
  for (size_t i = 0; i < std::min(failed.size(), kMostDetailed + kMostListed); ++i) {
    const bool brief = i >= kMostDetailed;
    lines.add("FAIL {}{}", headline(*failed[i]),
              brief && failed[i]->row ? " at " + row_of(*failed[i]) : "");
    if (!brief) lines.append(details_of(*failed[i]));
  }
  add_rest(lines, failed.size(), kMostDetailed + kMostListed);
}

void add_known(Lines& lines, const Cases& cases, const char* label, const char* advice) {
  std::map<std::string, Cases> by_entry;
  for (const Verdict* verdict : cases) by_entry[verdict->known].push_back(verdict);
  size_t shown = 0;
  for (const auto& [entry, same] : by_entry) {
    if (shown++ == kMostListed) break;
    lines.add("{} {}: {}{}", label, first_of(same), advice, entry);
  }
  add_rest(lines, by_entry.size(), kMostListed);
}

// Cases that were not judged, by their reason.
void add_unjudged(Lines& lines, const Cases& cases) {
  std::map<std::string, Cases> grouped;
  for (const Verdict* verdict : cases) {
    grouped[fmt::to_string(fmt::join(verdict->notes, "; "))].push_back(verdict);
  }
  // Why a run is unfinished matters most, then its gaps, and then the commonest reasons.
  std::vector<std::pair<std::string, Cases>> by_reason(grouped.begin(), grouped.end());
  std::ranges::stable_sort(by_reason, std::greater(), [](const auto& entry) {
    const Verdict& first = *entry.second[0];
    return std::tuple(first.name == kUnfinished, first.kernel.empty(), entry.second.size());
  });
  size_t shown = 0;
  size_t covered = 0;
  for (const auto& [reason, same] : by_reason) {
    if (shown++ == kMostListed / 2) break;
    lines.add("{} {}: {}", name_of(same[0]->status), first_of(same), reason);
    if (!same[0]->picked.empty()) lines.add("  picked: {}", same[0]->picked);
    covered += same.size();
  }
  add_rest(lines, cases.size(), covered);
}

void add_passes(Lines& lines, const Cases& passed) {
  const auto error = [](const Cases& same) {
    if (same[0]->method == Method::bound) return margin_of(same);
    return fmt::format("{} ULP", (*std::ranges::max_element(same, {}, &Verdict::max_ulp))->max_ulp);
  };
  if (passed.size() <= kMostListed / 2) {
    for (const Verdict* verdict : passed) {
      lines.add("pass {}: {}", headline(*verdict), error({verdict}));
      lines.append(details_of(*verdict));
    }
    return;
  }
  std::map<std::optional<Method>, Cases> by_method;
  std::map<std::string, size_t> schedules;
  for (const Verdict* verdict : passed) {
    by_method[verdict->method].push_back(verdict);
    if (!verdict->schedule.empty() && verdict->recipes.empty()) ++schedules[verdict->schedule];
  }
  for (const auto& [method, same] : by_method) {
    lines.add("pass {:>9} by {:<7} {}", counted(same.size(), "case"),
              std::string(method ? name_of(*method) : "") + ":", error(same));
  }
  size_t shown = 0;
  for (const auto& [schedule, count] : schedules) {
    if (shown++ < kMostListed / 2) lines.add("  {} reproduced by {}", count, schedule);
  }
}

// Each case rules out some recipes, and only all of them together say which the kernel follows.
void add_recipes(Lines& lines, const Cases& passed) {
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
  lines.add("{} that fit every passing case: {}", are_recipes ? "recipes" : "choices",
            fmt::join(fitting, ", "));
}

void add_units(Lines& lines, const Report& report) {
  std::set<std::string> units = distinct(report, &Verdict::unit);
  std::set<std::string> weights = distinct(report, &Verdict::weights);
  const std::set<std::string> picked = distinct(report, &Verdict::picked);
  if (units.size() > 1) units.erase("undetermined");
  if (!units.empty()) {
    lines.add("matrix unit: {}; evidence for its model: {}", fmt::join(units, ", "),
              values_of(report, &Verdict::evidence));
  }
  for (const std::string& arch : distinct(report, &Verdict::arch)) {
    if (is_listed_arch(arch) || archs_named(arch) != Names{arch}) continue;
    lines.add(
        "fp8check has no model of {}: floating-point sums are judged exactly or by a bound, unless "
        "a profile from `fp8check probe` has measured its unit",
        arch);
  }
  if (weights.size() > 1) weights.erase("undetermined");
  if (!weights.empty()) lines.add("softmax weights: {}", fmt::join(weights, ", "));
  const auto has_paths = [](const Verdict& verdict) { return !verdict.paths.empty(); };
  if (picked.empty() || report.cases.size() == 1 || std::ranges::any_of(report.cases, has_paths)) {
    return;
  }
  lines.add("picked: {}{}", *picked.begin(),
            picked.size() > 1 ? " and " + counted(picked.size() - 1, "other kernel") : "");
}

void add_paths(Lines& lines, const Report& report) {
  constexpr size_t kLongestName = 200;
  const std::vector<PathSummary> paths = summarize_paths(report);
  if (paths.empty()) return;
  lines.add("paths: {}", totals_of(paths));
  const size_t shown = std::min(paths.size(), paths[0].failed > 0 ? kMostListed : kMostListed / 2);
  for (const PathSummary& path : std::span(paths).first(shown)) {
    lines.add("  {} {}: {}{}; {}", path.failed > 0 ? "FAIL" : "pass",
              shortened(path.name, kLongestName),
              path.failed > 0 ? fmt::format("{} of ", path.failed) : "",
              counted(path.cases, "case"), ranges_in_words(path.dimensions));
  }
  add_rest(lines, paths.size(), shown);
}

}  // namespace

bool is_surprise(const Verdict& verdict) {
  return verdict.status == (verdict.known.empty() ? Status::fail : Status::pass);
}

std::string row_of(const Verdict& verdict) {
  if (!verdict.row) return "";
  const TableRow& row = *verdict.row;
  return fmt::format("{}:{}{}{}", row.file, row.line, row.kernel_name.empty() ? "" : " ",
                     row.kernel_name);
}

std::string headline(const Verdict& verdict) {
  std::string text = verdict.name;
  if (verdict.method) text += fmt::format(" ({})", name_of(*verdict.method));
  if (verdict.wrong > 0) {
    text += fmt::format(": {} of {} elements wrong", verdict.wrong, verdict.elements);
  }
  if (!verdict.diagnosis.empty()) text += fmt::format(" [{}]", diagnosis_of(verdict));
  return text;
}

std::string details_of(const Verdict& verdict) {
  Lines lines;
  if (verdict.row) lines.add("  row: {}", row_of(verdict));
  if (!verdict.picked.empty()) lines.add("  picked: {}", verdict.picked);
  Names paths = failed_paths(verdict);
  std::erase(paths, verdict.picked);
  if (!paths.empty()) {
    lines.add("  path: {}{}", paths[0],
              paths.size() > 1 ? " and " + counted(paths.size() - 1, "other") : "");
  }
  if (!verdict.where.empty()) lines.add("  where: {}", verdict.where);
  for (const std::string& note : verdict.notes) lines.add("  {}", note);
  if (!verdict.schedule.empty()) lines.add("  reproduced by {}", verdict.schedule);
  constexpr std::string_view kRow = "  {:<18} {:>30} {:>30} {:>8} {:>6}";
  if (!verdict.worst.empty()) lines.add(kRow, "element", "got", "expected", "ULPs", "limit");
  const auto show = [](double x) { return fmt::format("{0:.7g} ({0:a})", x); };
  for (const WrongElement& element : verdict.worst) {
    lines.add(kRow, printable(element.tensor) + to_string(element.index), show(element.got),
              show(element.expected), element.ulps, element.limit);
  }
  if (!verdict.repeat.empty()) lines.add("  repeat: {}", verdict.repeat);
  if (!verdict.shrunk.empty()) lines.add("  shrunk: {}", verdict.shrunk);
  return lines.text();
}

std::string subject_of(const Report& report) {
  if (values_of(report, &Verdict::kernel).empty()) return report.subject;
  const std::string what = fmt::format("{} for {}", values_of(report, &Verdict::kernel),
                                       values_of(report, &Verdict::arch));
  if (report.subject == "golden") return "fp8check's reference, against its golden files";
  if (report.subject == "reference") {
    return "outputs of " + what + " from fp8check's own reference. Your own kernel was not tested";
  }
  if (report.subject == "external") return "outputs of " + what + " that were computed elsewhere";
  std::string where = "run on " + (report.device.empty() ? "the host" : report.device);
  if (std::ranges::count(report.cases, RanOn::emulated, &Verdict::ran_on) > 0) {
    where = "emulated on the CPU";
  } else if (with_status(report, Status::skipped).size() == report.cases.size()) {
    where = "with every case skipped";
  }
  if (report.subject != "built-in") return fmt::format("{}: {}, {}", report.subject, what, where);
  return fmt::format("fp8check's built-in kernel: {}, {}. Your own kernel was not tested", what,
                     where);
}

std::string totals_of(const Report& report) {
  double work = 0;
  uint64_t elements = 0;
  for (const Verdict& verdict : report.cases) {
    elements += verdict.elements;
    work += static_cast<double>(verdict.multiply_adds);
  }
  const auto count = [&](Status status) {
    return std::ranges::count(report.cases, status, &Verdict::status);
  };
  const size_t known = with_status(report, Status::fail, true).size();
  return fmt::format(
      "{}: {} passed, {} failed{}, {} not run, {} skipped; {} elements, {:.3g} multiply-adds{}",
      counted(report.cases.size(), "case"), count(Status::pass), count(Status::fail),
      known > 0 ? fmt::format(" ({} known)", known) : "", count(Status::not_run),
      count(Status::skipped), elements, work,
      report.seed ? fmt::format("; seed {}", *report.seed) : "");
}

std::string_view outcome_of(const Report& report) {
  constexpr std::array<std::string_view, 3> kWords{"PASS", "FAIL", "NOT RUN"};
  return kWords[static_cast<size_t>(report.status())];
}

std::string likeliest_of(const Report& report) {
  Report surprises;
  Verdict all;
  for (const Verdict* verdict : with_status(report, Status::fail)) {
    surprises.cases.push_back(*verdict);
    all.confirmed.insert(all.confirmed.end(), verdict->confirmed.begin(), verdict->confirmed.end());
  }
  all.diagnosis = likeliest_faults(surprises);
  all.diagnosis.resize(std::min(all.diagnosis.size(), kMostDetailed));
  return diagnosis_of(all);
}

std::string passing_keys_of(const Report& report) {
  if (!report.passes_with) return "";
  const PassesWith& passes = *report.passes_with;
  std::string text;
  for (const auto& [key, value] : passes.keys) text += fmt::format("--set {}={} ", key, value);
  text += passes.whole ? fmt::format("({} run again).", counted(passes.cases, "case"))
                       : "(what failed was run again, and not the whole check).";
  if (!passes.cost) return text;
  const KeyCost& cost = *passes.cost;
  if (cost.reference_error == 0) {
    return text + fmt::format(" On {}, its outputs are {:.2g}% RMS from the reference's.",
                              cost.name, 100 * cost.error);
  }
  if (cost.error <= cost.reference_error) {
    return text + fmt::format(" On {}, its RMS error is {:.3g}%, no more than the reference's.",
                              cost.name, 100 * cost.error);
  }
  return text + fmt::format(" On {}, its RMS error is {:.3g}%, and the reference's is {:.3g}%.",
                            cost.name, 100 * cost.error, 100 * cost.reference_error);
}

std::map<std::string, std::string> versions_of(const Report& report) {
  auto versions = report.versions;
  versions.try_emplace("fp8check", version());
  return versions;
}

std::string versions_line(const Report& report) {
  Names named;
  for (const auto& [name, number] : versions_of(report))
    named.push_back((name + ' ').append(number));
  return fmt::to_string(fmt::join(named, ", "));
}

std::string_view name_of(Status status) {
  constexpr std::array<std::string_view, 4> kNames{"pass", "fail", "not-run", "skipped"};
  return kNames[static_cast<size_t>(status)];
}

std::string_view name_of(Method method) {
  constexpr std::array<std::string_view, 3> kNames{"exact", "replay", "bound"};
  return kNames[static_cast<size_t>(method)];
}

std::string_view name_of(RanOn ran_on) {
  constexpr std::array<std::string_view, 3> kNames{"external", "device", "emulated"};
  return kNames[static_cast<size_t>(ran_on)];
}

std::string diagnosis_of(const Verdict& verdict) {
  Names kinds;
  for (const std::string& kind : verdict.diagnosis) {
    kinds.push_back((std::ranges::count(verdict.confirmed, kind) > 0 ? "" : "perhaps ") + kind);
  }
  return fmt::to_string(fmt::join(kinds, ", "));
}

Status Report::status() const {
  if (std::ranges::any_of(cases, is_surprise)) return Status::fail;
  const auto any = [&](Status status) {
    return std::ranges::count(cases, status, &Verdict::status) > 0;
  };
  const bool enough = any(Status::pass) || (any(Status::fail) && !is_whole());
  return enough && !any(Status::not_run) ? Status::pass : Status::not_run;
}

std::string Report::to_text() const {
  Lines lines;
  for (size_t i = 0; i < std::min(warnings.size(), kMostListed); ++i)
    lines.add("warning: {}", warnings[i]);
  add_rest(lines, warnings.size(), kMostListed);
  if (cases.empty()) return lines.text() + "NOT RUN: there were no cases.\n";
  add_failures(lines, with_status(*this, Status::fail));
  const Cases known = with_status(*this, Status::fail, true);
  const Cases mended = with_status(*this, Status::pass, true);
  add_known(lines, known, "known failure", "");
  add_known(lines, mended, "NOW PASSES", "remove its entry, ");
  add_unjudged(lines, with_status(*this, Status::not_run));
  add_unjudged(lines, with_status(*this, Status::skipped));
  add_passes(lines, with_status(*this, Status::pass));
  add_recipes(lines, with_status(*this, Status::pass));
  add_units(lines, *this);
  add_paths(lines, *this);
  for (const FailureRule& rule : failure_rules(*this)) lines.add("fails {}", sentence_of(rule));
  if (const std::string faults = likeliest_of(*this); !faults.empty()) {
    lines.add("likeliest faults: {}", faults);
  }
  if (passes_with) {
    lines.add("passes with {}", passing_keys_of(*this));
    lines.add("  Declare that only if the kernel is meant to work so.");
  }
  if (!versions.empty()) lines.add("versions: {}", versions_line(*this));
  for (const auto& [label, text] : scope_lines(*this)) lines.add("{}: {}", label, text);
  lines.add("{}", totals_of(*this));

  std::string caveats = shard ? fmt::format(" Only shard {}/{}.", shard->index, shard->count) : "";
  if (status() == Status::fail && cases.back().name == kUnfinished) {
    caveats += " The run stopped early.";
  }
  for (const auto& [label, count] :
       {std::pair("Skipped", with_status(*this, Status::skipped).size()),
        {"Known to fail", known.size()},
        {"Listed as known to fail, but passing", mended.size()}}) {
    if (count > 0)
      caveats += fmt::format(" {}: {} of {}.", label, count, counted(cases.size(), "case"));
  }
  if (status() == Status::not_run && !known.empty() && with_status(*this, Status::pass).empty()) {
    caveats += " No case passed: add a shape or a row that the kernel gets right.";
  }
  lines.add("{}: {}.{}", outcome_of(*this), subject_of(*this), caveats);
  return lines.text();
}

}  // namespace fp8check
