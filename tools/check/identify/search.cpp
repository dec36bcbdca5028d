// A local search on a small sample of sparse dot products. Where it is stuck, those that it misses
// gain weight, until a move that mends them is worth what it breaks. Where it fits the sample, the
// observations that it still misses join the sample.
#include <algorithm>
#include <array>
#include <limits>
#include <numeric>
#include <optional>

#include "core/profile.h"
#include "identify/fit.h"
#include "identify/parameters.h"
#include "numerics/random.h"

namespace fp8check {
namespace {

constexpr size_t kFirstSample = 600;
constexpr size_t kAddedAtATime = 48;
constexpr size_t kGlance = 40;  // a move must mend one of this many misses
constexpr int kStallsInAStart = 8;
constexpr int kRoundsOfMending = 3;

// The dot products that a start attends to first. Those of one kind depend on few parameters.
using Focus = bool (*)(const Dot&);
constexpr std::array<Focus, 5> kFocuses{[](const Dot&) { return true; },
                                        [](const Dot& dot) { return dot.c << 1 == 0; },
                                        [](const Dot& dot) { return dot.products.size() <= 1; },
                                        [](const Dot& dot) { return dot.products.empty(); },
                                        [](const Dot& dot) { return dot.products.size() == 2; }};

// With a few parameters forgotten, and then a move at random.
ParametricUnit shaken(ParametricUnit unit, Random& random) {
  const ParametricUnit plain;
  for (const auto member : kCuts) {
    if (random.below(3) == 0) unit.*member = plain.*member;
  }
  for (const Parameter& parameter : parameters()) {
    if (parameter.name != "length" && random.below(6) == 0)
      parameter.set(unit, parameter.get(plain));
  }
  const std::vector<ParametricUnit> next = moves()[random.below(std::ssize(moves()))](unit);
  return next.empty() ? unit : next[random.below(std::ssize(next))];
}

class Search {
 public:
  Search(const Observations& seen, int64_t effort) : seen_(seen), effort_(effort) {
    std::vector<size_t> all(seen.elements().size());
    std::iota(all.begin(), all.end(), 0);
    add(all, kFirstSample);
  }

  [[nodiscard]] bool is_spent() const { return effort_ <= 0; }
  [[nodiscard]] const ParametricUnit& best() const { return best_; }

  // True if it reaches a unit that misses nothing.
  bool start_from(const ParametricUnit& unit, Focus focus) {
    for (size_t i = 0; i < sample_.size(); ++i) weights_[i] = focus(sample_[i]) ? 64 : 1;
    adopt(unit);
    ParametricUnit nearest = unit;
    size_t fewest = std::numeric_limits<size_t>::max();
    for (int stalls = 0; stalls < kStallsInAStart && !is_spent();) {
      if (improve()) continue;
      simplify();
      if (wrong_.empty()) {
        if (check(unit_)) return true;
        fewest = std::numeric_limits<size_t>::max();
        adopt(unit_);
        continue;
      }
      ++stalls;
      if (wrong_.size() < fewest)
        std::tie(nearest, fewest, stalls) = std::tuple(unit_, wrong_.size(), 0);
      for (const size_t i : wrong_) weights_[i] *= 2;
    }
    return check(nearest);
  }

  // One cut can make up for a wrong value elsewhere. So each is taken out in turn, and stays out if
  // the other parameters can then be mended.
  void prune() {
    for (const auto member : kCuts) {
      const ParametricUnit before = best_;
      ParametricUnit without = before;
      without.*member = ParametricUnit{}.*member;
      if (without == before) continue;
      std::ranges::fill(weights_, 1);
      adopt(without);
      for (int round = 0; round < kRoundsOfMending && !wrong_.empty();) {
        round += improve(complexity(before) - 1) ? 1 : kRoundsOfMending;
      }
      if (wrong_.empty() && complexity(unit_) < complexity(before) && check(unit_)) best_ = unit_;
    }
  }

 private:
  void add(const std::vector<size_t>& indices, size_t count) {
    for (const size_t i : seen_.simplest(indices, count)) sample_.push_back(seen_.dot(i));
    weights_.resize(sample_.size(), 1);
  }

  // Against all the observations.
  bool check(const ParametricUnit& unit) {
    const std::vector<size_t> missed = seen_.misses(unit_with(unit));
    effort_ -= 8 * std::ssize(seen_.elements());
    if (missed.size() < best_misses_)
      std::tie(best_, best_misses_) = std::pair(unit, missed.size());
    add(missed, kAddedAtATime);
    return missed.empty();
  }

  bool fits(const ParametricUnit& unit, size_t i) {
    effort_ -= 4 + std::ssize(sample_[i].products);
    return sample_[i].fits(unit);
  }

  void adopt(const ParametricUnit& unit) {
    unit_ = unit;
    wrong_.clear();
    right_.clear();
    for (size_t i = 0; i < sample_.size(); ++i) (fits(unit, i) ? right_ : wrong_).push_back(i);
    std::ranges::stable_sort(right_, std::greater(), [&](size_t i) { return weights_[i]; });
  }

  // The weight that a unit mends less the weight that it breaks, if that is at least `least`.
  std::optional<double> gain(const ParametricUnit& unit, double least) {
    double gained = 0;
    for (size_t n = 0; n < wrong_.size(); ++n) {
      if (n == kGlance && gained == 0 && least > 0) return std::nullopt;
      if (fits(unit, wrong_[n])) gained += weights_[wrong_[n]];
    }
    for (size_t n = 0; n < right_.size() && gained >= least; ++n) {
      if (fits(unit, right_[n])) continue;
      gained -= weights_[right_[n]];
      std::swap(right_[n], right_[n / 4]);  // it is likely to stop the next one too
    }
    return gained >= least ? std::optional(gained) : std::nullopt;
  }

  bool improve(int most_complex = std::numeric_limits<int>::max()) {
    bool improved = false;
    for (const Move& move : moves()) {
      if (wrong_.empty() || is_spent()) break;
      std::optional<ParametricUnit> chosen;
      double least = 1;
      for (const ParametricUnit& next : move(unit_)) {
        const auto gained = gain(next, least);
        if (gained && complexity(next) <= most_complex)
          std::tie(chosen, least) = std::pair(next, *gained + 1);
      }
      if (chosen) adopt(*chosen);
      improved = improved || chosen;
    }
    return improved;
  }

  void simplify() {
    for (bool again = true; again;) {
      again = false;
      for (const Move& move : moves()) {
        const int before = complexity(unit_);
        for (const ParametricUnit& next : move(unit_)) {
          if (complexity(next) >= before || !gain(next, 0)) continue;
          adopt(next);
          again = true;
          break;
        }
      }
    }
  }

  const Observations& seen_;
  int64_t effort_;
  std::vector<Dot> sample_;
  std::vector<double> weights_;
  ParametricUnit unit_;
  std::vector<size_t> wrong_, right_;  // in the sample, under `unit_`
  ParametricUnit best_;
  size_t best_misses_ = std::numeric_limits<size_t>::max();
};

}  // namespace

ParametricUnit search(const Observations& seen, int64_t effort) {
  Search search(seen, effort);
  Random random(1);
  bool found = search.start_from({}, kFocuses[0]);
  for (size_t i = 0; !found && !search.is_spent(); ++i) {
    const ParametricUnit start = i % 3 == 0 ? ParametricUnit{} : shaken(search.best(), random);
    found = search.start_from(start, kFocuses[(i + 1) % kFocuses.size()]);
  }
  if (found) search.prune();
  return search.best();
}

}  // namespace fp8check
