// A local search among units, and its moves. It works on a small sample of sparse dot products.
// Where it is stuck, those that it misses gain weight, until a move that mends them is worth what
// it breaks. Where it fits the sample, the observations that it still misses join the sample.
#include <algorithm>
#include <array>
#include <bit>
#include <limits>
#include <numeric>
#include <optional>

#include "core/profile.h"
#include "identify/fit.h"
#include "identify/parameters.h"
#include "numerics/random.h"

namespace fp8check {
namespace {

using Units = std::vector<ParametricUnit>;

// Each changes one aspect of a unit, in every way. A search takes the best of them, or none.
using Move = std::function<Units(const ParametricUnit&)>;

constexpr int kLongest = 128;
constexpr size_t kFirstSample = 600;
constexpr size_t kAddedAtATime = 48;
constexpr size_t kGlance = 40;  // a move must mend one of this many misses
constexpr int kStallsInAStart = 8;
constexpr int kRoundsOfMending = 3;

const Parameter& parameter(std::string_view name) {
  return *std::ranges::find(parameters(), name, &Parameter::name);
}

Units varied(const Units& units, const Parameter& changed) {
  Units all;
  for (ParametricUnit unit : units) {
    for (const int value : changed.values) {
      changed.set(unit, value);
      all.push_back(unit);
    }
  }
  return all;
}

// `steps` has a bit for each bit of k that does not change within a step.
ParametricUnit laid_out(ParametricUnit unit, int length, int steps, int groups) {
  unit.length =
      std::max<int>(length, std::bit_ceil(static_cast<unsigned>(~steps & (kLongest - 1)) + 1));
  unit.step_mask = steps & (unit.length - 1);
  unit.group_mask = groups;
  return unit;
}

int steps_of(const ParametricUnit& unit) { return unit.step_mask | -unit.length; }

// Steps of consecutive k, in groups that are consecutive or interleaved.
Units plain_layouts(const ParametricUnit& unit) {
  Units all;
  for (int step = 1; step <= kLongest; step *= 2) {
    for (int group = 1; group <= step; group *= 2) {
      const int length = unit.adds_c_last ? unit.length : 1;
      all.push_back(laid_out(unit, length, -step, step - group));
      if (group > 1 && group < step) all.push_back(laid_out(unit, length, -step, group - 1));
    }
  }
  return all;
}

// One or two bits of k get another part to play.
Units other_bits(const ParametricUnit& unit) {
  const auto recast = [](const ParametricUnit& from, int bit) {
    const int steps = steps_of(from) & ~bit;
    const int groups = from.group_mask & ~bit;
    return std::array{laid_out(from, from.length, steps, groups),
                      laid_out(from, from.length, steps | bit, groups),
                      laid_out(from, from.length, steps, groups | bit)};
  };
  Units all;
  for (int bit = 1; bit < kLongest; bit *= 2) {
    for (const ParametricUnit& once : recast(unit, bit)) {
      all.push_back(once);
      for (int other = 1; other < bit && once != unit; other *= 2) {
        for (const ParametricUnit& twice : recast(once, other)) {
          if (twice != once) all.push_back(twice);
        }
      }
    }
  }
  return all;
}

Units other_lengths(const ParametricUnit& unit) {
  Units all;
  for (int length = 1; length <= kLongest; length *= 2) {
    all.push_back(laid_out(unit, length, steps_of(unit), unit.group_mask));
  }
  return varied(all, parameter("adds_c_last"));
}

// A cut at one stage often passes for the same cut at another.
Units cuts_elsewhere(const ParametricUnit& unit) {
  Units all;
  for (const auto from : kCuts) {
    for (const auto to : kCuts) {
      if (unit.*from == unit.*to || (unit.*from).bits == ParametricUnit::kAll) continue;
      for (const ParametricUnit::Cut left : {unit.*from, unit.*to, ParametricUnit{}.*from}) {
        ParametricUnit next = unit;
        next.*to = unit.*from;
        next.*from = left;
        all.push_back(next);
      }
    }
  }
  return varied(varied(all, parameter("c_enters")), parameter("adds_c_last"));
}

// Cuts that share a window move together, and so does c's place in it.
Units shifted_windows(const ParametricUnit& unit) {
  const std::array windowed{&ParametricUnit::product, &ParametricUnit::group,
                            &ParametricUnit::total, &ParametricUnit::c};
  Units all;
  for (const int by : {-1, 1, -2, 2, -3, 3, -4, 4}) {
    for (int which = 1; which < 1 << windowed.size(); ++which) {
      ParametricUnit next = unit;
      for (size_t i = 0; i < windowed.size(); ++i) {
        if ((which >> i & 1) != 0) (next.*windowed[i]).bits += by;
      }
      all.push_back(next);
      next.c_lead -= by;
      all.push_back(next);
    }
  }
  return all;
}

// Groups, with the cut of the products handed to their sums, or back.
Units regrouped(const ParametricUnit& unit) {
  Units all;
  for (const auto other :
       {&ParametricUnit::group, &ParametricUnit::group_sum, &ParametricUnit::total}) {
    ParametricUnit swapped = unit;
    std::swap(swapped.product, swapped.*other);
    ParametricUnit copied = unit;
    copied.group = unit.*other;
    for (const ParametricUnit& next : {swapped, copied}) {
      if (next != unit) std::ranges::copy(plain_layouts(next), std::back_inserter(all));
    }
  }
  return all;
}

// Only the last rounding can saturate, so an earlier one may have been taken for it.
Units saturating(ParametricUnit unit) {
  unit.saturates = true;
  ParametricUnit earlier = unit;
  earlier.guard = unit.result;
  return varied(varied({unit, earlier}, parameter("result_bits")), parameter("result_rounding"));
}

bool is_member(const ParametricUnit& unit) {
  return is_consistent(unit) && std::ranges::all_of(parameters(), [&](const Parameter& parameter) {
           return std::ranges::count(parameter.values, parameter.get(unit)) > 0;
         });
}

std::vector<Move> make_moves() {
  const auto of = [](const Names& names) -> Move {
    return [names](const ParametricUnit& unit) {
      Units all{unit};
      for (const std::string& name : names) all = varied(all, parameter(name));
      return all;
    };
  };
  const auto members = [](Move move) -> Move {
    return [move = std::move(move)](const ParametricUnit& unit) {
      Units all = move(unit);
      std::erase_if(all, [](const ParametricUnit& next) { return !is_member(next); });
      return all;
    };
  };
  std::vector<Move> all;
  for (const std::string cut : {"result", "c", "product", "total", "group", "group_sum", "guard"}) {
    all.push_back(of({cut + "_bits", cut + "_rounding"}));
  }
  all.insert(
      all.end(),
      {[](const ParametricUnit& unit) {
         return varied(plain_layouts(unit), parameter("c_enters"));
       },
       other_bits, other_lengths, members(cuts_elsewhere), members(shifted_windows), regrouped,
       saturating, of({"c_enters", "normalises_products", "normalises_groups", "normalises_total"}),
       of({"c_enters", "c_lead"}), of({"c_reach"}), of({"zero_c_exponent"}),
       of({"subnormal_factors", "normalises_products"}), of({"subnormal_c", "subnormal_results"}),
       of({"products_overflow", "saturates"})});
  return all;
}

const std::vector<Move>& moves() {
  static const std::vector<Move> all = make_moves();
  return all;
}

// How much there is to say about a unit. Of two that fit alike, the plainer is kept.
int complexity(const ParametricUnit& unit) {
  const ParametricUnit plain;
  int count = 0;
  for (const Parameter& parameter : parameters()) {
    if (parameter.name != "length" && parameter.get(unit) != parameter.get(plain)) count += 8;
  }
  if (unit.guard != plain.guard) count += 9;  // it can pass for the result's own rounding
  // One window for everything is the commonest design.
  if (unit.c_enters == ParametricUnit::Stage::products && unit.c == unit.product &&
      unit.c != plain.c)
    count -= 9;
  return count + std::popcount(static_cast<unsigned>(unit.step_mask | unit.group_mask));
}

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
  const Units next = moves()[random.below(std::ssize(moves()))](unit);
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
