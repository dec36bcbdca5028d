#include "run/freedoms.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <deque>
#include <numeric>
#include <set>

#include "core/contract.h"
#include "core/tensors.h"
#include "fp8check/check.h"
#include "judge/fault_kind.h"
#include "run/verify.h"

namespace fp8check {
namespace {

constexpr size_t kMostKept = 6;
constexpr double kMostWorkOfAKeptCase = 0x1p27;  // but for the only one
constexpr double kMostWorkForPairs = 0x1p24;
constexpr size_t kMostChoicesInPairs = 14;  // a recipe's many parameters come after these
constexpr int kMostRunsWithKeys = 4;
constexpr int kMostSetsOfKeys = 16;

// In multiply-adds, of which one element is worth many.
double work_of(const Case& judged) {
  double work = static_cast<double>(find_operation(judged.kernel).multiply_adds(judged));
  for (const auto& entry : judged.tensors) work += 16 * static_cast<double>(entry.second.size());
  return work;
}

// Keeps those that rank highest, as long as they are small or there is no other.
void trim_kept(std::vector<KeptCase>& cases) {
  std::ranges::stable_sort(cases, {}, [](const KeptCase& kept) {
    return std::pair(std::max(kept.work, kMostWorkOfAKeptCase), -kept.rank);
  });
  while (cases.size() > kMostKept ||
         (cases.size() > 1 && cases.back().work > kMostWorkOfAKeptCase)) {
    cases.pop_back();
  }
}

// The tile of a large product that holds this element of its output.
Case tile_around(Case product, const Shape& index) {
  constexpr int64_t kSide = 128;
  const Operation& operation = find_operation(product.kernel);
  if (!operation.is_matrix_product() || index.size() != 2) return product;
  for (int axis = 0; axis < 2; ++axis) {
    const Tensor out = product.tensors.at("out");
    const int64_t first = index[axis] / kSide * kSide;
    const int64_t length = std::min(kSide, out.shape()[axis] - first);
    const std::optional<Case> part =
        operation.crop(product, {axis == 0 ? "M" : "N", first, length});
    if (!part) continue;
    product = *part;
    product.tensors["out"] = part_of(out, axis, first, length);
  }
  return product;
}

Keys merged_keys(Keys first, Keys second) {
  second.merge(first);
  return second;
}

bool has_realistic_data(const Case& judged) {
  return judged.probe == "realistic" || judged.probe.empty();
}

// A freedom of arithmetic moves all outputs a little. A loose bound may also cover a large error in
// a few of them, but the freedom did not cause that.
bool has_isolated_errors(Case judged) {
  constexpr int64_t kFewIsOneIn = 100;
  const Operation& operation = find_operation(judged.kernel);
  Case right = reference(judged);
  for (Case* filled : {&judged, &right}) operation.reset_padding(*filled);
  const Tensor& got = judged.tensors.at("out");
  const Tensor& wanted = right.tensors.at("out");
  std::vector<double> large;  // each squared, as are the next two
  double all = 0;
  double size = 0;
  for (int64_t i = 0; i < got.size(); ++i) {
    const double square = std::pow(got.value(i) - wanted.value(i), 2);
    if (!std::isfinite(square)) continue;
    all += square;
    size += std::pow(wanted.value(i), 2) / static_cast<double>(got.size());
    if (ulp_distance(got.dtype(), got.code(i), wanted.code(i)) > 1) large.push_back(square);
  }
  std::ranges::sort(large, std::greater{});
  large.resize(std::min<size_t>(large.size(), got.size() / kFewIsOneIn));
  return !large.empty() && large.front() > size / 256 &&
         std::accumulate(large.begin(), large.end(), 0.0) > 0.9 * all;
}

// No key lets a kernel lose or misplace a term, though a loose bound can cover one.
bool has_misplaced_terms(const KeptCase& failure) {
  // On realistic data, even a mere hypothesis has matched the errors.
  const Names& named =
      has_realistic_data(failure.judged) ? failure.verdict.diagnosis : failure.verdict.confirmed;
  using enum FaultKind;
  constexpr std::array kKinds{
      descale_wrong_slot, edge_misplaced,       expert_dropped,    k_tail_dropped, key_dropped,
      mask_edge,          operand_layout,       padding_consumed,  scale_layout,   scale_per_tile,
      splitk_overlap,     splitk_scale_restart, stale_accumulator, tail_scale};
  return std::ranges::any_of(
      kKinds, [&](FaultKind kind) { return std::ranges::count(named, name_of(kind)) > 0; });
}

// How well the outputs pass with these keys, from 1 up. 0 if they do not.
int strength_with(const KeptCase& failure, const Keys& added) {
  if (failure.verdict.altered) return 0;
  try {
    const Case changed = with_keys_added(failure.judged, failure.given, added);
    const bool is_flaky =
        std::ranges::count(failure.verdict.confirmed, name_of(FaultKind::flaky_tile)) > 0;
    if (is_flaky && is_deterministic(changed)) return 0;
    const Verdict verdict = verify(changed, Depth::verdict);
    if (verdict.status == Status::pass && verdict.method != Method::bound) return 3;
    if (has_misplaced_terms(failure)) return 0;
    if (verdict.status != Status::pass) return verdict.status == Status::skipped ? 1 : 0;
    return has_realistic_data(changed) && has_isolated_errors(changed) ? 0 : 2;
  } catch (const Error&) {  // the keys do not go together
    return 0;
  }
}

// What the diagnosis suggests, and then each freedom of the operation.
std::vector<Keys> single_choices(const KeptCase& failure) {
  std::vector<Keys> choices = failure.verdict.suggested_keys;
  const Case& judged = failure.judged;
  for (const Key& key : find_operation(judged.kernel).keys(arch_of(judged))) {
    const auto set = judged.keys.find(key.name);
    for (const std::string& value : key.freedoms) {
      if (value != (set == judged.keys.end() ? key.choices.front() : set->second))
        choices.push_back({{key.name, value}});
    }
  }
  return choices;
}

class KeySearch {
 public:
  KeySearch(const KeptCases& kept, const RunWithKeys& run)
      : failures_(kept.failures.begin(), kept.failures.end()), run_(run) {}

  std::optional<PassesWith> from(Keys added) {
    if (runs_ == kMostRunsWithKeys || std::ssize(tried_) == kMostSetsOfKeys ||
        !tried_.insert(added).second) {
      return std::nullopt;
    }
    const KeptCase* unexplained = smallest_failure_with(added);
    if (unexplained == nullptr) {
      drop_needless(added);
      if (added.empty() || !ran_.insert(added).second) return std::nullopt;
      ++runs_;
      KeptCases kept{.keeps_realistic = true};
      if (const int64_t cases = run_(added, kept); cases > 0) return result(added, cases, kept);
      if (kept.failures.empty()) return std::nullopt;
      // The run's keys are taken out again, so that any others can be tried on this failure too.
      KeptCase& next = failures_.emplace_back(kept.failures.front());
      next.judged = without_keys(next.judged, added);
      next.given = failures_.front().given;
      unexplained = &next;
    }
    for (const Keys& more : explanations_of(*unexplained, added)) {
      if (std::optional<PassesWith> found = from(more)) return found;
    }
    return std::nullopt;
  }

 private:
  [[nodiscard]] const KeptCase* smallest_failure_with(const Keys& added) const {
    const KeptCase* smallest = nullptr;
    for (const KeptCase& failure : failures_) {
      if (smallest != nullptr && failure.work >= smallest->work) continue;
      if (added.empty() || strength_with(failure, added) == 0) smallest = &failure;
    }
    return smallest;
  }

  void drop_needless(Keys& added) const {
    for (const auto& entry : Keys(added)) {
      Keys fewer = added;
      fewer.erase(entry.first);
      if (smallest_failure_with(fewer) == nullptr) added = fewer;
    }
  }

  // `added` with one more choice, or else two, under which this failure passes. A loose freedom
  // explains much, so those come first that give every bit of the most failures.
  [[nodiscard]] std::vector<Keys> explanations_of(const KeptCase& failure,
                                                  const Keys& added) const {
    std::multimap<int, Keys, std::greater<>> by_strength;
    const auto weigh = [&](const Keys& more) {
      const Keys all = merged_keys(added, more);
      if (all == added || strength_with(failure, all) == 0) return;
      int strength = 0;
      for (const KeptCase& other : failures_) strength += strength_with(other, all);
      by_strength.emplace(strength, all);
    };
    const std::vector<Keys> choices = single_choices(failure);
    std::ranges::for_each(choices, weigh);
    const bool tries_pairs = by_strength.empty() && failure.work <= kMostWorkForPairs;
    for (size_t i = 0; tries_pairs && i < std::min(choices.size(), kMostChoicesInPairs); ++i) {
      for (size_t j = 0; j < i; ++j) {
        const Keys both = merged_keys(choices[i], choices[j]);
        if (both != choices[j]) weigh(both);
      }
    }
    std::vector<Keys> ranked;
    ranked.reserve(by_strength.size());
    for (const auto& entry : by_strength) ranked.push_back(entry.second);
    return ranked;
  }

  // Gives the keys that `added` changes the values that they had in the run that failed.
  [[nodiscard]] Case without_keys(Case judged, const Keys& added) const {
    const KeptCase& first = failures_.front();
    for (const auto& [key, value] : with_keys_added(first.judged, first.given, added).keys) {
      if (key_is(first.judged, key, value)) continue;
      judged.keys.erase(key);
      if (first.judged.keys.contains(key)) judged.keys[key] = first.judged.keys.at(key);
    }
    return judged;
  }

  // The cost is that on the realistic case where it is greatest.
  [[nodiscard]] PassesWith result(const Keys& added, int64_t cases, const KeptCases& kept) const {
    PassesWith passes{added, cases};
    for (const KeptCase& realistic : kept.realistic) {
      Case judged = realistic.judged;
      const Operation& operation = find_operation(judged.kernel);
      operation.reset_padding(judged);
      const KeyCost cost{judged.name, operation.relative_error(judged),
                         operation.relative_error(reference(without_keys(judged, added)))};
      const auto rise = [](const KeyCost& of) { return of.error - of.reference_error; };
      if (std::isfinite(rise(cost)) && (!passes.cost || rise(cost) > rise(*passes.cost))) {
        passes.cost = cost;
      }
    }
    return passes;
  }

  std::deque<KeptCase> failures_;
  const RunWithKeys& run_;
  std::set<Keys> tried_, ran_;
  int runs_ = 0;
};

}  // namespace

void KeptCases::offer(const Case& judged, const Keys& given, const Verdict& verdict) {
  if (!verdict.method) return;
  if (verdict.status == Status::fail) {
    Case kept = with_complete_contract(judged);
    if (work_of(kept) > kMostWorkOfAKeptCase && !verdict.worst.empty()) {
      Case tile = tile_around(kept, verdict.worst.front().index);
      if (verify(tile, Depth::verdict).status == Status::fail) kept = std::move(tile);
    }
    const double work = work_of(kept);
    // One failure of each kind of probe says more than many of one kind.
    const auto alike = std::ranges::count(failures, kept.probe,
                                          [](const KeptCase& other) { return other.judged.probe; });
    failures.push_back({std::move(kept), given, verdict, work, -static_cast<double>(alike)});
    trim_kept(failures);
  } else if (keeps_realistic && verdict.status == Status::pass && has_realistic_data(judged)) {
    // Errors grow with the length of a sum, but a few outputs do not measure them.
    constexpr int64_t kEnoughOutputs = 1024;
    const double rank =
        verdict.elements < kEnoughOutputs
            ? -1 / static_cast<double>(verdict.elements)
            : static_cast<double>(verdict.multiply_adds) / static_cast<double>(verdict.elements);
    Case kept = with_complete_contract(judged);
    const double work = work_of(kept);
    realistic.push_back({std::move(kept), given, verdict, work, rank});
    trim_kept(realistic);
  }
}

std::optional<PassesWith> find_passing_keys(const KeptCases& kept, const RunWithKeys& run) {
  if (kept.failures.empty()) return std::nullopt;
  try {
    return KeySearch(kept, run).from({});
  } catch (const Error&) {  // as for a folder whose other files are of another operation
    return std::nullopt;
  } catch (const Unavailable&) {
    return std::nullopt;
  }
}

Case with_keys_added(Case judged, const Keys& given, const Keys& added) {
  const auto contract = [&](const Keys& keys) {
    return with_complete_contract(contract_like(judged, judged.kernel, keys)).keys;
  };
  const Keys before = contract(given);
  for (const auto& [key, value] : contract(merged_keys(given, added))) {
    if (added.contains(key) || !before.contains(key) || before.at(key) != value) {
      judged.keys[key] = value;
    }
  }
  return judged;
}

}  // namespace fp8check
