// The phrases that all reports share.
#include "io/text.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "core/contract.h"
#include "faults/diagnosis.h"
#include "fp8check/check.h"
#include "report/lines.h"

namespace fp8check {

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
  if (!verdict.picked.empty()) lines.add("  kernel: {}", verdict.picked);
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
  if (!verdict.worst.empty()) lines.add(kRow, "element", "got", "expected", "ULPs", "bound");
  const auto show = [](double x) {
    if (std::isnan(x)) return std::string("nan");
    return std::isinf(x) ? fmt::to_string(x) : fmt::format("{0:.7g} ({0:a})", x);
  };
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
  return fmt::format("{}: {} passed, {} failed{}, {} not run, {} skipped; {} elements{}{}",
                     counted(report.cases.size(), "case"), count(Status::pass), count(Status::fail),
                     known > 0 ? fmt::format(" ({} known)", known) : "", count(Status::not_run),
                     count(Status::skipped), elements,
                     work > 0 ? fmt::format(", {:.3g} multiply-adds", work) : "",
                     report.seed ? fmt::format("; seed {}", *report.seed) : "");
}

std::string_view outcome_of(const Report& report) {
  constexpr std::array<std::string_view, 3> kWords{"PASS", "FAIL", "NOT RUN"};
  return kWords[static_cast<size_t>(report.status())];
}

std::string likeliest_of(const Report& report) {
  constexpr size_t kMostNamed = 3;
  Report surprises;
  Verdict all;
  for (const Verdict* verdict : with_status(report, Status::fail)) {
    surprises.cases.push_back(*verdict);
    all.confirmed.insert(all.confirmed.end(), verdict->confirmed.begin(), verdict->confirmed.end());
  }
  all.diagnosis = likeliest_faults(surprises);
  all.diagnosis.resize(std::min(all.diagnosis.size(), kMostNamed));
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

}  // namespace fp8check
