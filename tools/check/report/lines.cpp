#include "report/lines.h"

#include <fmt/ranges.h>

#include <span>

namespace fp8check {

Cases with_status(const Report& report, Status status, bool known) {
  Cases cases;
  for (const Verdict& verdict : report.cases) {
    if (verdict.status == status && verdict.known.empty() != known) cases.push_back(&verdict);
  }
  return cases;
}

std::set<std::string> distinct(const Report& report, std::string Verdict::*field) {
  std::set<std::string> values;
  for (const Verdict& verdict : report.cases) values.insert(verdict.*field);
  values.erase("");
  return values;
}

std::string values_of(const Report& report, std::string Verdict::*field) {
  return fmt::to_string(fmt::join(distinct(report, field), ", "));
}

std::map<std::string, size_t> count_by_schedule(const Cases& cases) {
  std::map<std::string, size_t> counts;
  for (const Verdict* verdict : cases) {
    if (!verdict->schedule.empty() && verdict->recipes.empty()) ++counts[verdict->schedule];
  }
  return counts;
}

std::string first_few(const Names& names, size_t most) {
  const size_t shown = std::min(names.size(), most);
  const std::string text = fmt::to_string(fmt::join(std::span(names).first(shown), ", "));
  return shown < names.size() ? fmt::format("{} and {} more", text, names.size() - shown) : text;
}

std::string first_of(const Cases& cases) {
  std::string text = cases[0]->name;
  if (cases[0]->row) text += " at " + row_of(*cases[0]);
  return cases.size() > 1 ? fmt::format("{} and {} more", text, cases.size() - 1) : text;
}

}  // namespace fp8check
