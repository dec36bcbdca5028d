// The HTML report, with its charts.
#include <fmt/ranges.h>

#include <algorithm>
#include <cctype>
#include <cmath>
#include <numeric>

#include "gemm/gemm.h"
#include "io/text.h"
#include "report/conditions.h"
#include "report/coverage.h"
#include "report/fault_groups.h"
#include "report/files.h"
#include "report/findings.h"
#include "report/paths.h"

namespace fp8check {
namespace {

constexpr double kWidth = 480;  // of a plot, in pixels
constexpr double kMostHeight = 320;
constexpr double kLeastGap = 12;    // between tile lines
constexpr double kLabelGap = 44;    // between labels
constexpr int64_t kLeastTile = 16;  // the side of a matrix instruction's tile

std::string figure(double height, const std::string& plot, const std::string& caption) {
  return fmt::format(
      R"(<figure><svg width="{0}" height="{1}" viewBox="-56 -22 {0} {1}" role="img">{2}</svg>)"
      "<figcaption>{3}</figcaption></figure>\n",
      kWidth + 84, height + 46, plot, caption);
}

std::string label(double x, double y, const char* anchor, const std::string& text) {
  return fmt::format(R"(<text x="{:.1f}" y="{:.1f}" text-anchor="{}">{}</text>)", x, y, anchor,
                     text);
}

struct ChartAxis {
  int64_t length;
  double pixels;
  int64_t tile;

  [[nodiscard]] double at(int64_t index) const {
    return pixels * static_cast<double>(index) / static_cast<double>(length);
  }
  // The least of tile, 2 * tile, 4 * tile, ... that spans `gap` pixels.
  [[nodiscard]] int64_t step(double gap) const {
    int64_t found = tile;
    while (found < length && at(found) < gap) found *= 2;
    return found;
  }
};

// With more than two dimensions, lines part the matrices that are stacked as rows.
int64_t row_tile(const Shape& shape, const ChartAxis& rows) {
  if (shape.size() <= 2) return kLeastTile;
  int64_t tile = 1;
  for (size_t axis = shape.size() - 2; axis > 0 && (tile == 1 || rows.at(tile) < kLeastGap);) {
    tile *= shape[axis--];
  }
  return tile == rows.length ? shape[shape.size() - 2] : tile;
}

// A line along each run of wrong cells, in units of cells.
std::string wrong_runs(const std::vector<bool>& wrong, int64_t width) {
  std::string path;
  for (int64_t i = 0; i < std::ssize(wrong); ++i) {
    if (!wrong[i]) continue;
    const int64_t first = i;
    while ((i + 1) % width != 0 && i + 1 < std::ssize(wrong) && wrong[i + 1]) ++i;
    path += fmt::format("M{} {}.5h{}", first % width, first / width, i + 1 - first);
  }
  return path;
}

std::string abbreviated(int64_t count) {
  const auto x = static_cast<double>(count);
  if (x < 1e3) return std::to_string(count);
  const int group = std::min(static_cast<int>(std::log10(x) / 3), 4);
  return fmt::format("{:.0f}{}", x / std::pow(1e3, group), " kMGT"[group]);
}

constexpr size_t kMostUnfolded = 5;  // failures
constexpr size_t kMostDrawn = 20;    // failures
constexpr size_t kMostRowsUnfolded = 40;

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
.grid { display: inline-table; vertical-align: top; width: auto; margin: 0 2em 1em 0; font-size: 10px; }
.grid th, .grid td { min-width: 22px; height: 18px; padding: 0; border: 1px solid #8882;
  text-align: center; vertical-align: middle; white-space: nowrap; }
.grid th { font-size: 13px; }
.good { background: #2da44e88; } .bad { background: #d1242f; color: #fff; }
.mixed { background: #f0a030; color: #000; } .unjudged { background: #8888; }
</style>
)";

std::string paragraph(const std::string& title, const std::string& text) {
  return text.empty() ? "" : fmt::format("<p><b>{}:</b> {}</p>\n", title, xml_text(text));
}

std::string folded_if(bool folds, const std::string& summary, const std::string& html) {
  return folds ? fmt::format("<details><summary>{}</summary>\n{}</details>\n", summary, html)
               : html;
}

std::string overview(const Report& report, const std::vector<FailureRule>& rules) {
  std::string html = fmt::format(
      "<title>fp8check: {0}</title></head><body>\n<h1>fp8check: <span "
      "class=\"{1}\">{0}</span></h1>\n",
      outcome_of(report), name_of(report.status()));
  html += paragraph("Tested", subject_of(report));
  if (const std::string faults = describe_faults(report); !faults.empty()) {
    html += fmt::format("<pre>{}</pre>\n", xml_lines(faults));
  }
  if (report.shard) {
    html += paragraph("Shard", fmt::format("{} of {}", report.shard->index, report.shard->count));
  }
  for (auto [label, text] : scope_lines(report)) {
    label[0] = static_cast<char>(std::toupper(label[0]));
    html += paragraph(label, text);
  }
  html += paragraph("Totals", totals_of(report));
  html += paragraph("Findings", fmt::to_string(fmt::join(findings_of(report), " ")));
  html += paragraph("Likeliest faults", likeliest_of(report));
  for (const FailureRule& rule : rules) html += paragraph("Fails", sentence_of(rule));
  html += paragraph("Passes with", passing_keys_of(report));
  for (const std::string& warning : report.warnings) html += paragraph("Warning", warning);
  html += paragraph("Versions", versions_line(report));

  std::vector<int64_t> all;
  for (const Verdict& verdict : report.cases) {
    all.resize(std::max(all.size(), verdict.ulp_histogram.size()));
    std::ranges::transform(verdict.ulp_histogram, all, all.begin(), std::plus());
  }
  return html + draw_histogram(all);
}

std::string shapes_section(const Report& report, const std::vector<FailureRule>& rules) {
  Names named;
  for (const FailureRule& rule : rules)
    std::ranges::copy(rule.dimensions, std::back_inserter(named));
  const std::string maps = draw_shape_maps(report, named);
  if (maps.empty()) return "";
  return R"(<h2>Shapes</h2>
<p>A cell holds the lengths above the label before it, up to its own. Its cases
<span class="good">all passed</span>, <span class="bad">all failed</span>,
<span class="mixed">did both</span> or <span class="unjudged">were not judged</span>.
A number counts its failures, and an empty cell had no case.</p>
)" + maps;
}

std::string paths_section(const Report& report) {
  const std::vector<PathSummary> paths = summarize_paths(report);
  if (paths.empty()) return "";
  std::string rows = "<table><tr><th>Verdict<th>Path<th>Cases<th>Failed<th>Shapes\n";
  for (const PathSummary& path : paths) {
    rows += fmt::format("<tr><td class=\"{0}\">{0}<td>{1}<td>{2}<td>{3}<td>{4}\n",
                        name_of(path.failed > 0 ? Status::fail : Status::pass), xml_text(path.name),
                        path.cases, path.failed, ranges_in_words(path.dimensions));
  }
  return "<h2>Paths</h2>\n" +
         folded_if(paths.size() > kMostRowsUnfolded, totals_of(paths), rows + "</table>\n");
}

// The first few have pictures, and known failures never take the place of others among them.
std::string failures(const Report& report) {
  std::string first;
  std::string rest;
  size_t shown = 0;
  size_t known = 0;
  size_t undrawn = 0;
  for (size_t i = 0; i < report.cases.size(); ++i) {
    const Verdict& verdict = report.cases[i];
    if (verdict.status != Status::fail) continue;
    const bool unfolded = is_surprise(verdict) && shown < kMostUnfolded;
    const bool drawn = (is_surprise(verdict) ? shown++ : known++) < kMostDrawn;
    undrawn += drawn ? 0 : 1;
    std::string& html = drawn ? first : rest;
    html += fmt::format("<details{}><summary>{}</summary><div id=\"case-{}\">\n",
                        unfolded ? " open" : "", xml_text(headline(verdict)), i);
    html += paragraph("Known to fail", verdict.known);
    for (const ErrorMap& map : verdict.maps) {
      if (!drawn) break;
      if (verdict.maps.size() > 1 || map.tensor != "out") html += paragraph("Output", map.tensor);
      html += draw_error_map(map);
    }
    if (drawn) html += draw_histogram(verdict.ulp_histogram);
    html += fmt::format("<pre>{}</pre></div></details>\n", xml_lines(details_of(verdict)));
  }
  if (first.empty()) return "";
  return "<h2>Failures</h2>\n" + first +
         folded_if(undrawn > 0, fmt::format("{} more", undrawn), rest);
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
      "<table><tr><th>Verdict<th>Case<th>Method<th>Elements<th>Wrong"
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
  return "<h2>Cases</h2>\n" + folded_if(report.cases.size() > kMostRowsUnfolded,
                                        counted(report.cases.size(), "case"), html + "</table>\n");
}

}  // namespace

bool is_html_report(std::string_view text) {
  return text.starts_with("<!DOCTYPE html>") && text.find("<title>fp8check: ") < 2 * kHead.size();
}

std::string to_html(const Report& report) {
  const std::vector<FailureRule> rules = failure_rules(report);
  return fmt::format("{}{}{}{}{}{}</body></html>\n", kHead, overview(report, rules),
                     shapes_section(report, rules), paths_section(report), failures(report),
                     table(report));
}

std::string draw_error_map(const ErrorMap& map) {
  if (map.shape.empty() || map.wrong.empty() || std::ranges::min(map.shape) < 1) return "";
  const int64_t height =
      std::accumulate(map.shape.begin(), map.shape.end() - 1, int64_t{1}, std::multiplies());
  const ChartAxis columns{map.shape.back(), kWidth, kLeastTile};
  const double square = kWidth * static_cast<double>(height) / static_cast<double>(columns.length);
  const double legible = 3.0 * static_cast<double>(ceil_div(height, map.cell_rows));
  ChartAxis rows{height, std::round(std::clamp(std::max(square, legible), 24.0, kMostHeight)), 1};
  rows.tile = row_tile(map.shape, rows);

  // The inner picture clips the last cells, which may reach past the tensor.
  std::string plot = fmt::format(
      R"svg(<rect class="right" width="{0}" height="{1}"/><svg width="{0}" height="{1}">)svg"
      R"svg(<path class="wrong" transform="scale({2:.5} {3:.5})" d="{4}"/></svg>)svg",
      kWidth, rows.pixels, columns.at(map.cell_columns), rows.at(map.cell_rows),
      wrong_runs(map.wrong, ceil_div(columns.length, map.cell_columns)));
  std::string lines;
  for (int64_t i = 0; i < columns.length; i += columns.step(kLeastGap)) {
    lines += fmt::format("M{:.1f} 0v{}", columns.at(i), rows.pixels);
    if (i % columns.step(kLabelGap) == 0) {
      plot += label(columns.at(i), -6, "middle", std::to_string(i));
    }
  }
  for (int64_t i = 0; i < rows.length; i += rows.step(kLeastGap)) {
    lines += fmt::format("M0 {:.1f}h{}", rows.at(i), kWidth);
    if (i % rows.step(kLabelGap / 2) == 0) {
      plot += label(-6, rows.at(i) + 4, "end", std::to_string(i));
    }
  }
  plot += fmt::format(R"(<path class="tiles" d="{}"/>)", lines);
  std::string caption = fmt::format("Wrong elements, in red, of {} rows and {} columns. ",
                                    rows.length, columns.length);
  caption +=
      fmt::format("Lines mark tiles of {}×{}.", rows.step(kLeastGap), columns.step(kLeastGap));
  if (map.cell_rows > 1 || map.cell_columns > 1) {
    caption += fmt::format(" A cell of {}×{} is red if any element of it is wrong.", map.cell_rows,
                           map.cell_columns);
  }
  return figure(rows.pixels - 16, plot, caption);
}

std::string draw_histogram(const std::vector<int64_t>& ulp_histogram) {
  constexpr double kHeight = 120;
  constexpr int64_t kLeastBars = 8;
  constexpr int64_t kMostPlainBars = 11;  // up to 512 ULPs
  if (ulp_histogram.empty() || std::ranges::max(ulp_histogram) < 1) return "";
  const auto size = [](int64_t count) { return std::log10(static_cast<double>(count)) + 0.5; };
  const double tallest = size(std::ranges::max(ulp_histogram));
  const ChartAxis bars{std::max(std::ssize(ulp_histogram), kLeastBars), kWidth, 1};
  std::string plot = fmt::format(R"(<path class="tiles" d="M0 {}h{}"/>)", kHeight, kWidth);
  for (int64_t i = 0; i < bars.length; ++i) {
    const std::string least = i < kMostPlainBars
                                  ? std::to_string((1 << i) / 2)
                                  : fmt::format(R"(2<tspan dy="-4">{}</tspan>)", i - 1);
    const double middle = bars.at(i) + bars.at(1) / 2;
    if (i % bars.step(24) == 0) plot += label(middle, kHeight + 16, "middle", least);
    if (i >= std::ssize(ulp_histogram) || ulp_histogram[i] < 1) continue;
    const double height = kHeight * size(ulp_histogram[i]) / tallest;
    plot += fmt::format(R"(<rect class="bar" x="{:.1f}" y="{:.1f}" width="{:.1f}" height="{:.1f}">)"
                        "<title>{}</title></rect>",
                        bars.at(i) + 1, kHeight - height, bars.at(1) - 2, height, ulp_histogram[i]);
    if (i % bars.step(24) == 0) {
      plot += label(middle, kHeight - height - 4, "middle", abbreviated(ulp_histogram[i]));
    }
  }
  return figure(kHeight, plot,
                "Elements, on a log scale, by ULPs from expected. A bar spans from its label to "
                "twice that.");
}

}  // namespace fp8check
