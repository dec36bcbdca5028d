#include "report/html.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cctype>
#include <cmath>

#include "io/text.h"
#include "report/charts.h"
#include "report/scope.h"

namespace fp8check {
namespace {

constexpr size_t kMostUnfolded = 5;  // failures

constexpr std::string_view kHead = R"(<!DOCTYPE html>
<html lang="en"><head><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<style>
:root { color-scheme: light dark; --red: #d1242f; --green: #1a7f37; --amber: #9a6700; }
@media (prefers-color-scheme: dark) { :root { --red: #ff6a69; --green: #3fb950; --amber: #d29922; } }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 1200px; margin: 2em auto; padding: 0 1em;
  overflow-wrap: anywhere; }
.pass { color: var(--green); } .fail { color: var(--red); } .not-run, .skipped { color: var(--amber); }
details { border: 1px solid #8885; border-radius: 6px; margin: .5em 0; padding: .5em 1em; }
summary { cursor: pointer; font-weight: 600; }
pre { font-size: 13px; white-space: pre-wrap; }
figure { display: inline-block; vertical-align: top; max-width: 564px; margin: .7em 0 0; }
figure > svg { max-width: 100%; height: auto; }
figcaption { font-size: 13px; opacity: .75; margin: 0 28px 0 56px; }
text { font-size: 11px; fill: currentColor; }
.right { fill: #8882; } .wrong { stroke: var(--red); shape-rendering: crispEdges; }
.tiles { stroke: currentColor; stroke-opacity: .35; shape-rendering: crispEdges; }
.bar { fill: #4184e4; }
table { border-collapse: collapse; width: 100%; font-size: 13px; }
th, td { text-align: left; vertical-align: top; padding: .25em .6em; border-bottom: 1px solid #8884; }
th, td:not(:nth-child(2), :last-child) { white-space: nowrap; }
</style>
)";

std::string paragraph(const std::string& title, const std::string& text) {
  return text.empty() ? "" : fmt::format("<p><b>{}:</b> {}</p>\n", title, xml_text(text));
}

std::string overview(const Report& report) {
  std::string html = fmt::format(
      "<title>fp8check: {0}</title></head><body>\n<h1>fp8check: <span "
      "class=\"{1}\">{0}</span></h1>\n",
      outcome_of(report), name_of(report.status()));
  html += paragraph("Tested", subject_of(report));
  if (report.shard) {
    html += paragraph("Shard", fmt::format("{} of {}", report.shard->index, report.shard->count));
  }
  for (auto [label, text] : scope_lines(report)) {
    label[0] = static_cast<char>(std::toupper(label[0]));
    html += paragraph(label, text);
  }
  html += paragraph("Totals", totals_of(report));
  html += paragraph("Likeliest faults", likeliest_of(report));
  for (const std::string& warning : report.warnings) html += paragraph("Warning", warning);
  html += paragraph("Versions", versions_line(report));

  std::vector<int64_t> all;
  for (const Verdict& verdict : report.cases) {
    all.resize(std::max(all.size(), verdict.ulp_histogram.size()));
    std::ranges::transform(verdict.ulp_histogram, all, all.begin(), std::plus());
  }
  return html + draw_histogram(all);
}

std::string failures(const Report& report) {
  std::string html;
  size_t shown = 0;
  for (size_t i = 0; i < report.cases.size(); ++i) {
    const Verdict& verdict = report.cases[i];
    if (verdict.status != Status::fail) continue;
    const bool unfolded = is_surprise(verdict) && shown++ < kMostUnfolded;
    html += fmt::format("<details{}><summary>{}</summary><div id=\"case-{}\">\n",
                        unfolded ? " open" : "", xml_text(headline(verdict)), i);
    html += paragraph("Known to fail", verdict.known);
    for (const ErrorMap& map : verdict.maps) {
      if (verdict.maps.size() > 1 || map.tensor != "out") html += paragraph("Output", map.tensor);
      html += draw_error_map(map);
    }
    html += draw_histogram(verdict.ulp_histogram);
    html += fmt::format("<pre>{}</pre></div></details>\n", xml_lines(details_of(verdict)));
  }
  return html.empty() ? "" : "<h2>Failures</h2>\n" + html;
}

std::string remark_on(const Verdict& verdict) {
  std::vector<std::string> parts{row_of(verdict), diagnosis_of(verdict), verdict.schedule};
  if (!verdict.known.empty()) parts.push_back("listed as known to fail: " + verdict.known);
  if (verdict.status == Status::pass && verdict.method == Method::bound) {
    parts.push_back(margin_of({&verdict}));
  }
  if (verdict.status != Status::fail) {
    parts.insert(parts.end(), verdict.notes.begin(), verdict.notes.end());
  }
  std::erase(parts, "");
  return fmt::to_string(fmt::join(parts, "; "));
}

std::string table(const Report& report) {
  std::string html =
      "<h2>Cases</h2>\n<table><tr><th>Verdict<th>Case<th>Method<th>Elements<th>Wrong"
      "<th>Most ULPs<th>Remarks\n";
  for (size_t i = 0; i < report.cases.size(); ++i) {
    const Verdict& verdict = report.cases[i];
    std::string name = xml_text(verdict.name);
    if (verdict.status == Status::fail) name = fmt::format("<a href=\"#case-{}\">{}</a>", i, name);
    html += fmt::format("<tr><td class=\"{0}\">{0}<td>{1}<td>{2}<td>{3}<td>{4}<td>{5}<td>{6}\n",
                        name_of(verdict.status), name,
                        verdict.method ? name_of(*verdict.method) : "", verdict.elements,
                        verdict.wrong, verdict.method ? fmt::to_string(verdict.max_ulp) : "",
                        xml_text(remark_on(verdict)));
  }
  return html + "</table>\n";
}

}  // namespace

bool is_html_report(std::string_view text) {
  return text.starts_with("<!DOCTYPE html>") && text.find("<title>fp8check: ") < 2 * kHead.size();
}

std::string to_html(const Report& report) {
  return fmt::format("{}{}{}{}</body></html>\n", kHead, overview(report), failures(report),
                     table(report));
}

}  // namespace fp8check
