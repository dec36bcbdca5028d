// Cutting a failure down to a small case, and saving it.
#include <fmt/ranges.h>

#include <algorithm>
#include <bit>

#include "core/contract.h"
#include "core/orderings.h"
#include "core/pool.h"
#include "core/supports.h"
#include "io/checksum.h"
#include "io/file.h"
#include "run/check_run.h"
#include "run/picked_keys.h"

namespace fp8check {
namespace {

constexpr int kMostShrunk = 3;  // each of another fault
constexpr int kMostTries = 150;
// All tries together may cost this many times the failing case, and a little more.
constexpr double kMostCost = 8;
constexpr double kSpareCost = 2e9;
constexpr int64_t kWidestTile = 128;

// Otherwise the kernel crashed, or hung.
bool fails_with_outputs(const Verdict& verdict) {
  return verdict.status == Status::fail && verdict.elements > 0;
}

struct IndexRange {
  int64_t first, length;
  bool operator==(const IndexRange&) const = default;
};

// Parts of a dimension, the smaller first. Each keeps the tiles where they were, or the ragged edge
// as it was.
std::vector<IndexRange> windows_in(int64_t length, int64_t grain) {
  const auto half = static_cast<int64_t>(std::bit_floor<uint64_t>(length - 1));
  std::vector<IndexRange> windows;
  for (int64_t step = half; step >= std::max({half / 4, grain, int64_t{1}}); step /= 2) {
    windows.insert(windows.end(), {{0, step}, {step, length - step}, {0, length - step}});
  }
  std::ranges::stable_sort(windows, {}, &IndexRange::length);
  windows.erase(std::unique(windows.begin(), windows.end()), windows.end());
  return windows;
}

class Shrinker {
 public:
  Shrinker(Subject& subject, const Case& failed, const Verdict& verdict, const Supports& supports)
      : subject_(subject),
        verdict_(verdict),
        supports_(supports),
        operation_(find_operation(failed.kernel)),
        best_(failed),
        budget_(kMostCost * cost_of(failed) + kSpareCost) {}

  Case run() {
    for (bool shrank = true; shrank;) {
      shrank = false;
      for (size_t axis = 0; axis < operation_.lengths(best_).size(); ++axis) {
        while (shorten(axis)) shrank = true;
      }
    }
    return best_;
  }

 private:
  [[nodiscard]] double cost_of(const Case& tried) const {
    constexpr double kCostOfAnElement = 20;  // in multiply-adds
    auto cost = static_cast<double>(operation_.multiply_adds(tried));
    for (const auto& entry : tried.tensors) cost += kCostOfAnElement * entry.second.size();
    const std::optional<Pool> pool = pool_of(tried);
    return cost + static_cast<double>(pool ? pool->output_bytes() : 0);
  }

  // A cut of one dimension can change others, and the lengths of single sequences.
  [[nodiscard]] bool is_supported(const Case& part) const {
    const CaseSize size = operation_.size_of_case(part);
    for (const auto& [dimension, lengths] : size.sequence_lengths) {
      const auto range = supports_.dimensions.find(dimension);
      if (range == supports_.dimensions.end()) continue;
      for (const int64_t length : lengths) {
        if (fit_sequence_length(length, range->second) != length) return false;
      }
    }
    const Names dimensions = operation_.dimensions();
    const size_t sequences =
        size.sequence_lengths.empty() ? 0 : size.sequence_lengths.begin()->second.size();
    for (size_t i = 0; i < sequences; ++i) {
      Shape own = size.lengths;
      for (const auto& [dimension, lengths] : size.sequence_lengths) {
        own[find_name("dimension", dimension, dimensions)] = lengths[i];
      }
      if (!keeps_orderings(own, dimensions, supports_)) return false;
    }
    return std::ranges::count(size.lengths, 0) <=
               std::ranges::count(operation_.lengths(best_), 0) &&
           fit_shape(size.lengths, dimensions, supports_) == size.lengths;
  }

  bool shorten(size_t axis) {
    const Shape lengths = operation_.lengths(best_);
    // A kernel may fail at a ragged length only because it was never meant for one. Without a
    // confirmed fault to tell the two apart, lengths stay as round as they were.
    const int64_t grain =
        verdict_.confirmed.empty() ? std::min(lengths[axis] & -lengths[axis], kWidestTile) : 1;
    for (const IndexRange& window : windows_in(lengths[axis], grain)) {
      Shape wanted = lengths;
      wanted[axis] = window.length;
      if (fit_shape(wanted, operation_.dimensions(), supports_) != wanted) continue;
      if (tries_ >= kMostTries || budget_ <= 0) return false;
      if (still_fails(axis, window)) return true;
    }
    return false;
  }

  bool still_fails(size_t axis, const IndexRange& window) {
    Case inputs = best_;
    std::erase_if(inputs.tensors, [](const auto& entry) { return is_output(entry.first); });
    try {
      std::optional<Case> part = operation_.cropped(inputs, axis, window.first, window.length);
      if (!part || !is_supported(*part)) return false;
      // The case's keys would not suit a kernel that needs others.
      if (picked_keys(subject_, *part) != picked_keys(subject_, best_)) return false;
      part->name = "shrinking";
      part->effort.seeks_races = std::ranges::count(verdict_.diagnosis, "flaky-tile") > 0;
      if (part->effort.seeks_races) part->effort.only_once = false;
      part->generated.reset();
      const Verdict found = subject_.run(*part, supports_);
      ++tries_;
      budget_ -= cost_of(*part);
      // Each further crash would cost a new process, or a timeout.
      if (found.status == Status::fail && !fails_with_outputs(found)) tries_ += kMostTries / 3;
      if (!is_same_failure(found)) return false;
      best_ = *part;
      return true;
    } catch (const Error&) {
      return false;  // the contract rules this shape out
    }
  }

  [[nodiscard]] bool is_same_failure(const Verdict& found) const {
    return fails_with_outputs(found) && found.picked == verdict_.picked &&
           (found.wrong > 0 || verdict_.wrong == 0) &&
           (verdict_.confirmed.empty() ||
            std::ranges::count(found.confirmed, verdict_.confirmed.front()) > 0);
  }

  Subject& subject_;
  const Verdict& verdict_;
  const Supports& supports_;
  const Operation& operation_;
  Case best_;
  double budget_;
  int tries_ = 0;
};

}  // namespace

std::string save_failure(Case failed, const Subject& subject, const std::filesystem::path& folder,
                         const std::string& stem, const std::string& identity) {
  const Report about = subject.new_report();
  failed.notes["source"] = about.subject;
  if (!about.device.empty()) failed.notes["device"] = about.device;
  const uint64_t digest =
      checksum(fmt::format("{} {} {}{}", about.subject, failed.arch, failed.keys, identity));
  const std::filesystem::path path =
      folder / fmt::format("{}-{:08x}.safetensors", stem, static_cast<uint32_t>(digest));
  std::error_code ignored;  // saving says what is wrong
  std::filesystem::create_directories(folder, ignored);
  save_case(failed, path);
  return path;
}

bool is_worth_shrinking(const Verdict& verdict, const std::vector<Verdict>& earlier) {
  int shrunk = 0;
  for (const Verdict& other : earlier) {
    if (other.shrunk.empty()) continue;
    const bool explained =
        verdict.confirmed.empty() ||
        std::ranges::find_first_of(other.confirmed, verdict.confirmed) != other.confirmed.end();
    if (explained || ++shrunk == kMostShrunk) return false;
  }
  return fails_with_outputs(verdict);
}

void shrink_and_save(Subject& subject, const Case& failed, const Supports& supports,
                     const std::filesystem::path& folder, Verdict& verdict) {
  Case shrunk = Shrinker(subject, failed, verdict, supports).run();
  shrunk.notes["note_shrunk_from"] = failed.name;
  shrunk.notes.erase("seed");  // it is no longer one of a generated suite
  shrunk.generated.reset();
  const std::string stem = fmt::format("{}-{}", shrunk.kernel,
                                       shape_text(find_operation(shrunk.kernel).lengths(shrunk)));
  std::string contents;
  for (const auto& entry : shrunk.tensors) {
    contents += std::to_string(checksum(bytes_of(entry.second)));
  }
  try {
    verdict.shrunk = save_failure(shrunk, subject, folder, stem, contents);
  } catch (const Error& error) {
    verdict.notes.push_back(fmt::format("the shrunk case could not be saved: {}", error.what()));
  }
}

}  // namespace fp8check
