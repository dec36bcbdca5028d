#include "judge/locate.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <numeric>

#include "core/operation.h"
#include "gemm/gemm.h"

namespace fp8check {
namespace {

constexpr int64_t kMostCells = 128;  // along each side of a map
constexpr size_t kMostRuns = 4;      // of indices, in words

using Hits = std::vector<bool>;  // for each index of an axis: whether a wrong element has it

// The first and last index of each run of hits.
std::vector<std::pair<int64_t, int64_t>> runs_of(const Hits& hits) {
  std::vector<std::pair<int64_t, int64_t>> runs;
  for (int64_t i = 0; i < std::ssize(hits); ++i) {
    if (!hits[i]) continue;
    if (i == 0 || !hits[i - 1]) runs.emplace_back(i, i);
    runs.back().second = i;
  }
  return runs;
}

// How hits that span `first` to `last` sit in tiles, if they follow a pattern of tiles.
std::string tiling_of(const Hits& hits, int64_t first, int64_t last) {
  const int64_t length = std::ssize(hits);
  const int64_t count = std::ranges::count(hits, true);
  for (int64_t tile = 256; tile >= 16; tile /= 2) {
    if (first % tile != 0 || first / tile != last / tile || length <= tile) continue;
    if (last + 1 == length && length % tile != 0) {
      return fmt::format(" (the ragged edge of tiles of {})", tile);
    }
    if (last + 1 - first == tile) return fmt::format(" (one tile of {})", tile);
  }
  for (int64_t tile = 256; tile >= 4 && count >= 3; tile /= 2) {
    bool periodic = true;
    for (int64_t i = first; i <= last; ++i) periodic &= !hits[i] || (i - first) % tile == 0;
    if (periodic) return fmt::format(" (always at {} in a tile of {})", first % tile, tile);
  }
  return "";
}

std::string describe(const std::string& axis, const Hits& hits) {
  const auto runs = runs_of(hits);
  const int64_t count = std::ranges::count(hits, true);
  if (count == std::ssize(hits)) return "every " + axis;
  const auto [first, last] = std::pair(runs.front().first, runs.back().second);
  const std::string plural = axis + (axis.ends_with("ch") || axis.ends_with('x') ? "es" : "s");
  Names listed;
  for (const auto& [from, to] : runs) {
    listed.push_back(from == to ? fmt::to_string(from) : fmt::format("{}-{}", from, to));
  }
  return (runs.size() > kMostRuns
              ? fmt::format("{} {} from {} to {}", count, plural, first, last)
              : fmt::format("{} {}", count == 1 ? axis : plural, fmt::join(listed, ", "))) +
         fmt::format(" of {}", hits.size()) + tiling_of(hits, first, last);
}

Names axes_of(const Case& judged, const ErrorMap& map) {
  Names axes = find_operation(judged.kernel).axes(judged, map.tensor);
  if (axes.size() == map.shape.size()) return axes;
  if (map.shape.size() == 1) return {"element"};
  axes.assign(map.shape.size() - 2, "batch");
  axes.insert(axes.end(), {"row", "column"});
  return axes;
}

void coarsen(ErrorMap& map) {
  const int64_t columns = map.shape.back();
  const int64_t rows = std::ssize(map.wrong) / columns;
  const auto cell = [](int64_t length) {
    return static_cast<int64_t>(std::bit_ceil<uint64_t>(ceil_div(length, kMostCells)));
  };
  map.cell_rows = cell(rows);
  map.cell_columns = cell(columns);
  const int64_t width = ceil_div(columns, map.cell_columns);
  std::vector<bool> cells(ceil_div(rows, map.cell_rows) * width);
  for (int64_t i = 0; i < std::ssize(map.wrong); ++i) {
    if (map.wrong[i])
      cells[i / columns / map.cell_rows * width + i % columns / map.cell_columns] = true;
  }
  map.wrong = cells;
}

}  // namespace

void fit_maps(const Case& judged, Verdict& verdict) {
  std::erase_if(verdict.maps, [](const ErrorMap& map) { return map.wrong.empty(); });
  for (ErrorMap& map : verdict.maps) {
    const auto output = judged.tensors.find(map.tensor);
    if (output != judged.tensors.end() && output->second.size() == std::ssize(map.wrong) &&
        map.tensor == "out") {
      map.shape = output->second.shape();
    }
    if (map.shape.empty()) map.shape = {1};
  }
}

void locate(const Case& judged, Verdict& verdict) {
  if (verdict.maps.empty()) return;
  const ErrorMap& map = verdict.maps.front();
  std::vector<Hits> hits;
  for (const int64_t length : map.shape) hits.emplace_back(length);
  for (int64_t i = 0; i < std::ssize(map.wrong); ++i) {
    if (!map.wrong[i]) continue;
    int64_t rest = i;
    for (size_t axis = hits.size(); axis-- > 0; rest /= map.shape[axis]) {
      hits[axis][rest % map.shape[axis]] = true;
    }
  }
  const Names axes = axes_of(judged, map);
  Names parts;
  for (size_t axis = 0; axis < axes.size(); ++axis) {
    if (map.shape[axis] > 1) parts.push_back(describe(axes[axis], hits[axis]));
  }
  if (!verdict.where.empty()) parts.push_back(verdict.where);
  if (!parts.empty())
    verdict.where = fmt::format("in '{}', {}", map.tensor, fmt::join(parts, "; "));
}

void condense(Verdict& verdict) {
  for (ErrorMap& map : verdict.maps) coarsen(map);
  std::vector<int64_t>& counts = verdict.ulp_histogram;
  if (counts.empty()) return;
  counts[0] = std::max<int64_t>(
      verdict.elements - std::accumulate(counts.begin() + 1, counts.end(), int64_t{0}), 0);
  while (counts.size() > 1 && counts.back() == 0) counts.pop_back();
}

}  // namespace fp8check
