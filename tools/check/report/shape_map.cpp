// The HTML report's maps of passes and failures over the shapes.
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <bit>

#include "report/files.h"
#include "report/paths.h"

namespace fp8check {
namespace {

constexpr size_t kMostGrids = 6;
constexpr int kLeastOctaves = 3;  // of a dimension that is worth an axis

// Kernels mostly switch just after a power of two, so octave i ends at 2^i.
int octave_of(int64_t length) { return std::bit_width(static_cast<uint64_t>(length - 1)); }

std::string end_of_octave(int octave) {
  return octave < 10 ? std::to_string(1 << octave)
                     : fmt::format("{}k", int64_t{1} << (octave - 10));
}

std::string lengths_of_octave(int octave) {
  const int64_t most = int64_t{1} << octave;
  return most <= 2 ? std::to_string(most) : fmt::format("{}-{}", most / 2 + 1, most);
}

struct GridAxis {
  std::string name;
  std::vector<int> octaves{};  // of each case
  int least = 0, most = 0;
  bool is_named = false;  // by a rule of the failures
};

using StatusCounts = std::array<int, 4>;

std::string grid_cell(const StatusCounts& counts, const std::string& place) {
  const auto [passed, failed, unrun, skipped] = counts;
  if (counts == StatusCounts{}) return "<td>";
  const char* look = failed > 0 ? (passed > 0 ? "mixed" : "bad") : passed > 0 ? "good" : "unjudged";
  // The count shows a failure to those who cannot tell the colours apart.
  return fmt::format(R"(<td class="{}" title="{}: {} passed, {} failed, {} not judged">{})", look,
                     place, passed, failed, unrun + skipped,
                     failed > 0 ? std::to_string(failed) : "");
}

std::string grid_of(const GridAxis& down, const GridAxis& across,
                    const std::vector<Status>& statuses) {
  std::map<std::pair<int, int>, StatusCounts> cells;
  for (size_t i = 0; i < statuses.size(); ++i) {
    ++cells[{down.octaves[i], across.octaves[i]}][static_cast<size_t>(statuses[i])];
  }
  std::string html = fmt::format(R"(<table class="grid"><tr><th><th colspan="{}">{}<tr><th>{})",
                                 across.most - across.least + 1, across.name, down.name);
  for (int x = across.least; x <= across.most; ++x) html += "<td>" + end_of_octave(x);
  for (int y = down.least; y <= down.most; ++y) {
    html += "\n<tr><td>" + end_of_octave(y);
    for (int x = across.least; x <= across.most; ++x) {
      html += grid_cell(cells[{y, x}], fmt::format("{} {}, {} {}", down.name, lengths_of_octave(y),
                                                   across.name, lengths_of_octave(x)));
    }
  }
  return html + "</table>\n";
}

// `cases` are of one operation.
std::string grids_of(const Signature& signature, const std::vector<const Verdict*>& cases,
                     const Names& named) {
  std::vector<Status> statuses;
  for (const Verdict* verdict : cases) statuses.push_back(verdict->status);
  std::vector<GridAxis> axes;
  for (const Dimension& dimension : signature.dimensions) {
    GridAxis& axis = axes.emplace_back(GridAxis{dimension.name});
    for (const Verdict* verdict : cases) {
      axis.octaves.push_back(octave_of(signature.length_in(verdict->shape, axis.name)));
    }
    axis.least = std::ranges::min(axis.octaves);
    axis.most = std::ranges::max(axis.octaves);
    axis.is_named = std::ranges::count(named, axis.name) > 0;
  }
  const auto span = [](const GridAxis* axis) { return axis->most - axis->least + 1; };
  const auto matters = [&](const GridAxis& axis) {
    return axis.is_named || span(&axis) >= kLeastOctaves;
  };
  // If only one dimension varies, it is drawn against any other.
  const bool both = std::ranges::count_if(axes, matters) > 1;
  std::vector<std::pair<const GridAxis*, const GridAxis*>> pairs;
  for (size_t i = 0; i < axes.size(); ++i) {
    for (size_t j = i + 1; j < axes.size(); ++j) {
      if (matters(axes[i]) + matters(axes[j]) > (both ? 1 : 0))
        pairs.emplace_back(&axes[i], &axes[j]);
    }
  }
  std::ranges::stable_sort(pairs, std::greater(), [&](const auto& pair) {
    return std::pair(pair.first->is_named + pair.second->is_named,
                     span(pair.first) * span(pair.second));
  });
  pairs.resize(std::min(pairs.size(), both ? kMostGrids : 1));
  std::string html;
  for (const auto& [down, across] : pairs) html += grid_of(*down, *across, statuses);
  return html;
}

}  // namespace

std::string draw_shape_maps(const Report& report, const std::vector<std::string>& named) {
  std::map<std::string, std::vector<const Verdict*>> by_kernel;
  for (const Verdict& verdict : report.cases) {
    const Signature* signature = signature_of(verdict);
    if (signature != nullptr && has_shape(verdict, *signature)) {
      by_kernel[verdict.kernel].push_back(&verdict);
    }
  }
  std::string html;
  for (const auto& [kernel, cases] : by_kernel) {
    const std::string grids = grids_of(*signature_of(*cases.front()), cases, named);
    if (!grids.empty() && by_kernel.size() > 1) html += "<h3>" + kernel + "</h3>\n";
    html += grids;
  }
  return html;
}

}  // namespace fp8check
