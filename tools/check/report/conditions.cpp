#include "report/conditions.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

#include "core/plan.h"
#include "core/supports.h"
#include "faults/diagnosis.h"
#include "io/file.h"
#include "io/text.h"
#include "judge/comparison.h"
#include "report/paths.h"

namespace fp8check {
namespace {

constexpr int64_t kLargestModulus = 256;
constexpr size_t kMostRules = 3;

using Indices = std::vector<size_t>;  // in Report::cases

// A dimension's length, or its ratio to the dimension that divides it.
struct Quantity {
  std::string name;
  std::string dimension, divisor{};
  int64_t step = 1;  // every length that the kernel takes is a multiple of it
};

using Values = std::vector<int64_t>;  // of each quantity, at one shape
using Points = std::set<Values>;

struct Condition {
  // Of several moduli that fit, the first is the weakest claim.
  enum Test : uint8_t { at_least, at_most, multiple, no_multiple, no_power_of_two };
  size_t quantity;
  Test test;
  int64_t number = 0;

  [[nodiscard]] bool is_threshold() const { return test <= at_most; }
  [[nodiscard]] bool holds(int64_t x) const {
    if (is_threshold()) return test == at_least ? x >= number : x <= number;
    if (test == no_power_of_two) return !std::has_single_bit(static_cast<uint64_t>(x));
    return (x % number == 0) == (test == multiple);
  }
  bool operator()(const Values& values) const { return holds(values[quantity]); }
};
using Conditions = std::vector<Condition>;

// Such as "16,384".
std::string with_commas(int64_t number) {
  std::string text = std::to_string(number);
  for (auto place = std::ssize(text) - 3; place > 0; place -= 3) text.insert(place, ",");
  return text;
}

// The logarithm of the number of ways to choose the failing shapes among all of them.
double bits_of_evidence(size_t failing, size_t passing) {
  double bits = 0;
  for (size_t i = 1; i <= failing; ++i) {
    bits += std::log2(static_cast<double>(passing + i) / static_cast<double>(i));
  }
  return bits;
}

// A row of a table gets several kinds, and a call that crashed was judged by none.
std::string probe_of(const Verdict& verdict) {
  return verdict.probes.empty() || verdict.row ? "" : verdict.probes.front();
}

// Some failures, and passes that could have shown the same fault.
struct Contrast {
  Indices failed, passed;
};

class RuleFinder {
 public:
  explicit RuleFinder(const Report& report) : cases_(report.cases) {
    std::set<std::pair<std::string, std::string>> subjects;
    for (size_t i = 0; i < cases_.size(); ++i) {
      const Verdict& verdict = cases_[i];
      const bool fails = verdict.status == Status::fail && verdict.known.empty();
      if (!fails && verdict.status != Status::pass) continue;
      (fails ? all_.failed : all_.passed).push_back(i);
      subjects.emplace(verdict.kernel, verdict.arch);
    }
    if (subjects.size() != 1) all_.failed.clear();
    if (all_.failed.empty()) return;
    if (const Signature* signature = signature_of(cases_[all_.failed.front()])) {
      measure(*signature, report.scope.supports);
    }
  }

  [[nodiscard]] std::vector<FailureRule> rules() const {
    if (all_.failed.empty()) return {};
    if (std::optional<FailureRule> rule = rule_for(all_.failed)) return {*rule};
    std::map<std::string, Indices> by_fault;
    for (const size_t i : all_.failed) {
      const Verdict& verdict = cases_[i];
      const Names kinds = verdict.method ? verdict.confirmed : failures_of(verdict).front();
      if (!kinds.empty()) by_fault[kinds.front()].push_back(i);
    }
    std::vector<FailureRule> rules;
    for (const auto& [fault, failed] : by_fault) {
      std::optional<FailureRule> rule = rule_for(failed);
      if (rule) rules.emplace_back(*rule).fault = fault;
    }
    std::ranges::stable_sort(rules, std::greater(),
                             [](const FailureRule& rule) { return rule.cases.size(); });
    rules.resize(std::min(rules.size(), kMostRules));
    return rules;
  }

 private:
  void measure(const Signature& signature, const Keys& limits) {
    Supports supports = read_as([&] { return parse_supports(limits); }).value_or(Supports());
    for (const Dimension& dimension : signature.dimensions) {
      const int64_t own = supports.dimensions[dimension.name].multiple;
      quantities_.push_back({dimension.name, dimension.name, "",
                             std::lcm(dimension.multiple, std::clamp<int64_t>(own, 1, INT32_MAX))});
      if (dimension.multiple_of.empty()) continue;
      quantities_.push_back(
          {dimension.name + '/' + dimension.multiple_of, dimension.name, dimension.multiple_of});
    }
    values_.resize(cases_.size());
    for (size_t i = 0; i < cases_.size(); ++i) {
      // A row is given its kernel, whatever its shape.
      if (cases_[i].row || !has_shape(cases_[i], signature)) continue;
      for (const Quantity& quantity : quantities_) {
        values_[i].push_back(signature.length_in(cases_[i].shape, quantity.dimension) /
                             signature.length_in(cases_[i].shape, quantity.divisor));
      }
    }
  }

  [[nodiscard]] Points points_of(const Indices& indices) const {
    Points points;
    for (const size_t i : indices) points.insert(values_[i]);
    points.erase(Values());
    return points;
  }

  // What to compare these failures with, the most demanding first. A kind of probe that cannot see
  // the fault passes everywhere, and one that sees it only on some data passes here and there.
  [[nodiscard]] std::vector<Contrast> contrasts_for(const Indices& failed) const {
    std::set<Shape> shapes;
    std::map<std::string, std::set<Shape>> shapes_by_kind;
    for (const size_t i : failed) {
      shapes.insert(cases_[i].shape);
      shapes_by_kind[probe_of(cases_[i])].insert(cases_[i].shape);
    }
    std::set<std::string> blind;
    for (const size_t i : all_.passed) {
      const auto own = shapes_by_kind.find(probe_of(cases_[i]));
      const bool saw = own != shapes_by_kind.end() && own->second.contains(cases_[i].shape);
      if (!saw && shapes.contains(cases_[i].shape)) blind.insert(probe_of(cases_[i]));
    }
    const auto contrast_of = [&](const auto& counts) {
      Contrast contrast{failed, all_.passed};
      std::erase_if(contrast.failed, [&](size_t i) { return !counts(probe_of(cases_[i])); });
      std::erase_if(contrast.passed, [&](size_t i) {
        return !counts(probe_of(cases_[i])) || shapes.contains(cases_[i].shape);
      });
      return contrast;
    };
    const Contrast steady = contrast_of([&](const std::string& kind) {
      return !blind.contains(kind) &&
             (shapes_by_kind.contains(kind) || shapes_by_kind.contains(""));
    });
    const std::string lead = std::ranges::max_element(shapes_by_kind, {}, [](const auto& entry) {
                               return entry.second.size();
                             })->first;
    const Contrast leading = contrast_of([&](const std::string& kind) { return kind == lead; });
    return {steady, leading, without_small_passes(leading)};
  }

  // A fault that spoils one element in a hundred may well miss an output of fifty. One that
  // spoils about as many in any output does not.
  [[nodiscard]] Contrast without_small_passes(Contrast contrast) const {
    constexpr double kLeastExpectedWrong = 4;
    const auto [fewest, most] =
        std::ranges::minmax(contrast.failed, {}, [&](size_t i) { return cases_[i].wrong; });
    if (cases_[most].wrong < 4 * cases_[fewest].wrong) return contrast;
    std::vector<double> shares;
    for (const size_t i : contrast.failed) {
      shares.push_back(static_cast<double>(cases_[i].wrong) /
                       static_cast<double>(std::max<int64_t>(cases_[i].elements, 1)));
    }
    std::ranges::sort(shares);
    std::erase_if(contrast.passed, [&](size_t i) {
      return shares[shares.size() / 2] * static_cast<double>(cases_[i].elements) <
             kLeastExpectedWrong;
    });
    return contrast;
  }

  // Every condition that may be tested, with each threshold at the edge of these points.
  [[nodiscard]] Conditions conditions_around(const Points& points) const {
    Conditions all;
    for (size_t q = 0; q < quantities_.size(); ++q) {
      const auto [least, most] =
          std::ranges::minmax_element(points, {}, [&](const Values& at) { return at[q]; });
      all.push_back({q, Condition::at_least, (*least)[q]});
      all.push_back({q, Condition::at_most, (*most)[q]});
      for (int64_t modulus = 2; modulus <= kLargestModulus; modulus *= 2) {
        all.push_back({q, Condition::multiple, modulus});
        all.push_back({q, Condition::no_multiple, 2 * kLargestModulus / modulus});
      }
      all.push_back({q, Condition::no_power_of_two});
    }
    return all;
  }

  // The one or two conditions that every failure meets and no pass does. The more rules there are
  // to choose from, the more shapes it takes to show that the fit is no accident.
  [[nodiscard]] Conditions simplest(const Points& failing, const Points& passing,
                                    double evidence) const {
    constexpr double kSpareBits = 2;
    double thresholds = 0;
    double remainders = 0;
    for (size_t q = 0; q < quantities_.size(); ++q) {
      std::set<int64_t> seen;
      for (const Points* points : {&failing, &passing}) {
        for (const Values& at : *points) seen.insert(at[q]);
      }
      thresholds += 2 * static_cast<double>(seen.size() - 1);
      remainders += static_cast<double>(std::min<size_t>(2 * (seen.size() - 1), 17));
    }
    const auto bits_of = [&](const Condition& one) {
      return std::log2(one.is_threshold() ? thresholds : remainders);
    };
    Conditions held = conditions_around(failing);
    std::erase_if(held, [&](const Condition& one) { return !std::ranges::all_of(failing, one); });
    Conditions best;
    double least = evidence - kSpareBits;
    for (const bool alone : {true, false}) {
      for (auto first = held.begin(); first != held.end(); ++first) {
        for (auto second = first + (alone ? 0 : 1); second != (alone ? first + 1 : held.end());
             ++second) {
          // Two conditions have no order, and the two ends of a range have no direction either.
          const bool is_range = first->quantity == second->quantity && second->is_threshold();
          const double bits = bits_of(*first) + (alone ? 0 : bits_of(*second) - (is_range ? 3 : 1));
          const auto meets = [&](const Values& at) { return (*first)(at) && (*second)(at); };
          if (bits >= least || std::ranges::any_of(passing, meets)) continue;
          least = bits;
          best = alone ? Conditions{*first} : Conditions{*first, *second};
        }
      }
      if (!best.empty()) break;
    }
    return best;
  }

  // Moves a threshold out to the nearest pass, which makes the weakest claim that fits. Returns
  // whether the kernel takes lengths between that pass and the failures.
  bool loosen(Condition& threshold, const Condition& other, const Points& passing) const {
    const int64_t failed = threshold.number;
    const int64_t outward = threshold.test == Condition::at_least ? -1 : 1;
    int64_t distance = INT64_MAX;
    for (const Values& at : passing) {
      if (!other(at) || threshold(at)) continue;
      distance = std::min(distance, std::abs(at[threshold.quantity] - failed));
    }
    if (distance == INT64_MAX) return false;
    threshold.number += outward * (distance - 1);
    const int64_t step = quantities_[threshold.quantity].step;
    for (int64_t away = step; away < distance; away += step) {
      if (other.quantity != threshold.quantity || other.holds(failed + outward * away)) return true;
      if (away > kLargestModulus * step) break;
    }
    return false;
  }

  [[nodiscard]] std::string words_for(const Condition& one) const {
    const std::string& name = quantities_[one.quantity].name;
    if (one.test == Condition::no_power_of_two) return name + " is no power of two";
    const bool is_multiple = one.test == Condition::multiple;
    if (one.number == 2) return name + (is_multiple ? " is even" : " is odd");
    return fmt::format("{} is {} multiple of {}", name, is_multiple ? "a" : "no", one.number);
  }

  // Its text is such as "when K > 1,024".
  [[nodiscard]] FailureRule worded(const Conditions& tight, const Contrast& contrast) const {
    const Points passing = points_of(contrast.passed);
    const Condition always{0, Condition::at_least, 0};
    Conditions loose = tight;
    FailureRule rule;
    Names parts;
    Names remarks;
    for (size_t i = 0; i < tight.size(); ++i) {
      const Quantity& quantity = quantities_[tight[i].quantity];
      rule.dimensions.push_back(quantity.dimension);
      if (!tight[i].is_threshold()) {
        parts.push_back(words_for(tight[i]));
        continue;
      }
      const bool is_open = loosen(loose[i], tight.size() > 1 ? loose[1 - i] : always, passing);
      const bool is_lower = tight[i].test == Condition::at_least;
      const int64_t failed = tight[i].number;
      const int64_t passed = loose[i].number + (is_lower ? -1 : 1);
      if (is_open) {
        remarks.push_back(fmt::format("the {} {} that failed is {}",
                                      is_lower ? "least" : "greatest", quantity.name,
                                      with_commas(failed)));
        if (quantity.divisor.empty())
          rule.open.push_back({quantity.name, passed, failed, contrast.failed});
      }
      const std::string upper = is_open ? "< " + with_commas(passed) : "<= " + with_commas(failed);
      if (is_lower) {
        parts.push_back(quantity.name + " > " + with_commas(passed));
      } else if (i == 0 || tight[0].test != Condition::at_least ||
                 tight[0].quantity != tight[i].quantity) {
        parts.push_back(quantity.name + ' ' + (upper == "<= 1" ? "= 1" : upper));
      } else if (remarks.empty() && tight[0].number == failed) {
        parts[0] = quantity.name + " = " + with_commas(failed);
      } else {
        parts[0] =
            fmt::format("{} < {} {}", with_commas(loose[0].number - 1), quantity.name, upper);
      }
    }
    rule.text = fmt::format("when {}", fmt::join(parts, " and "));
    if (!remarks.empty()) rule.text += fmt::format(" ({})", fmt::join(remarks, ", and "));
    return rule;
  }

  // With `paths`, only passes on one of those count.
  [[nodiscard]] std::optional<FailureRule> by_shape(const Indices& failed,
                                                    const std::set<std::string>& paths = {}) const {
    if (values_.empty() ||
        std::ranges::any_of(failed, [&](size_t i) { return values_[i].empty(); }))
      return std::nullopt;
    for (Contrast& contrast : contrasts_for(failed)) {
      std::erase_if(contrast.passed,
                    [&](size_t i) { return !paths.empty() && !took_any(cases_[i], paths); });
      const Points passing = points_of(contrast.passed);
      if (passing.empty()) continue;
      const double evidence = bits_of_evidence(points_of(contrast.failed).size(), passing.size());
      const Conditions found = simplest(points_of(failed), passing, evidence);
      if (!found.empty()) return worded(found, contrast);
    }
    return std::nullopt;
  }

  // Failures in two regions: one that a single condition marks off, and the rest.
  [[nodiscard]] std::optional<FailureRule> by_two_shapes(const Indices& failed) const {
    if (values_.empty()) return std::nullopt;
    for (const Contrast& contrast : contrasts_for(failed)) {
      const Points passing = points_of(contrast.passed);
      if (passing.empty()) continue;
      Indices most;
      for (Condition beyond : conditions_around(passing)) {
        if (beyond.test == Condition::at_least) {
          beyond = {beyond.quantity, Condition::at_most, beyond.number - 1};
        } else if (beyond.test == Condition::at_most) {
          beyond = {beyond.quantity, Condition::at_least, beyond.number + 1};
        }
        if (std::ranges::any_of(passing, beyond)) continue;
        Indices met = failed;
        std::erase_if(met, [&](size_t i) { return values_[i].empty() || !beyond(values_[i]); });
        if (met.size() > most.size()) most = met;
      }
      Indices rest;
      std::ranges::set_difference(failed, most, std::back_inserter(rest));
      if (most.empty() || rest.empty()) continue;
      std::optional<FailureRule> first = by_shape(most);
      const std::optional<FailureRule> second = by_shape(rest);
      if (!first || !second) continue;
      first->text += ", or " + second->text;
      std::ranges::copy(second->dimensions, std::back_inserter(first->dimensions));
      std::ranges::copy(second->open, std::back_inserter(first->open));
      return first;
    }
    return std::nullopt;
  }

  static bool took_any(const Verdict& verdict, const std::set<std::string>& paths) {
    return std::ranges::any_of(verdict.paths,
                               [&](const PathRun& path) { return paths.contains(path.name); });
  }

  // An autotuner's own call may fail where each of its configs is right, as if it resets nothing.
  static bool is_failure_of_a_path(const Verdict& verdict) {
    const auto names_configs = [](const auto& note) { return note.starts_with(kWrongConfigsNote); };
    const bool has_right_path = !std::ranges::all_of(verdict.paths, &PathRun::failed);
    const bool is_flaky = std::ranges::count(verdict.diagnosis, name_of(FaultKind::flaky_tile)) > 0;
    return !verdict.paths.empty() &&
           (!is_flaky || !has_right_path || std::ranges::any_of(verdict.notes, names_configs));
  }

  [[nodiscard]] std::optional<FailureRule> rule_for(const Indices& failed) const {
    std::set<std::string> wrong;
    std::set<std::string> right;
    const auto add_right = [&](const Indices& indices) {
      for (const size_t i : indices) {
        for (const PathRun& path : cases_[i].paths) {
          if (!wrong.contains(path.name)) right.insert(path.name);
        }
      }
    };
    bool all_have_paths = true;
    for (const size_t i : failed) {
      all_have_paths = all_have_paths && is_failure_of_a_path(cases_[i]);
      for (std::string& name : failed_paths(cases_[i])) wrong.insert(std::move(name));
    }
    // The path decides if another was right on the same case, or if none of these ever passed.
    add_right(failed);
    const Indices passed = contrasts_for(failed)[1].passed;
    const bool path_decides = !right.empty() || std::ranges::none_of(passed, [&](size_t i) {
      return took_any(cases_[i], wrong);
    });
    if (right.empty()) add_right(passed);
    const std::string where = all_have_paths ? told_apart(wrong, right) : "";

    std::optional<FailureRule> rule = by_shape(failed);
    bool names_path = path_decides && !where.empty();
    if (!rule && !where.empty()) {
      rule = by_shape(failed, wrong);
      names_path = names_path || rule.has_value();
    }
    if (!rule) rule = by_two_shapes(failed);
    if (!rule && !names_path) return std::nullopt;
    FailureRule whole = rule.value_or(FailureRule());
    Names parts;
    if (rule) parts.push_back(whole.text);
    if (names_path) parts.push_back(where);
    whole.text = fmt::format("only {}", fmt::join(parts, ", and only "));
    whole.cases = failed;
    return whole;
  }

  const std::vector<Verdict>& cases_;
  Contrast all_;
  std::vector<Quantity> quantities_;
  std::vector<Values> values_;  // of each case; empty if its shape says nothing
};

}  // namespace

std::vector<FailureRule> failure_rules(const Report& report) { return RuleFinder(report).rules(); }

std::string sentence_of(const FailureRule& rule) {
  if (rule.fault.empty()) return rule.text;
  return fmt::format("with {} ({}) {}", rule.fault, counted(rule.cases.size(), "case"), rule.text);
}

}  // namespace fp8check
