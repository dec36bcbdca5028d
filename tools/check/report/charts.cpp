#include "report/charts.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "gemm/gemm.h"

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

}  // namespace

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
