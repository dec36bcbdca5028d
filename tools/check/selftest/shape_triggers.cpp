// The triggers know nothing of the classes that the covering design works with.
#include "selftest/shape_triggers.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <bit>

#include "core/random_data.h"
#include "core/shape_size.h"
#include "io/checksum.h"
#include "selftest/selftest.h"

namespace fp8check {
namespace {

struct Condition {
  std::string dimension, text;
  std::function<bool(int64_t)> holds;
};

// A threshold, an octave or a remainder.
Condition draw_condition(const Dimension& dimension, Random& random) {
  const auto condition = [&](const std::string& text, std::function<bool(int64_t)> holds) {
    return Condition{dimension.name, dimension.name + " " + text, std::move(holds)};
  };
  const int64_t power = int64_t{1} << random.below(std::bit_width<uint64_t>(dimension.production));
  const int64_t threshold =
      one_of(random, {power, power + random.below(power), 1 + random.below(dimension.production)});
  const int64_t low = power + random.below(2);  // M < 32 or M <= 32 may end a range
  const int64_t high = low + power - 1;
  const int64_t step = one_of(random, {2, 8, 16, 64, 128, 256});
  switch (one_of(random, {0, 0, 0, 1, 1, 1, 2, 2, 2, 2, 2, 2, 3, 3, 4, 4, 5, 5})) {
    case 0:
      return condition(fmt::format("> {}", threshold), [=](int64_t x) { return x > threshold; });
    case 1:
      return condition(fmt::format("<= {}", threshold), [=](int64_t x) { return x <= threshold; });
    case 2:
      return condition(fmt::format("is from {} to {}", low, high),
                       [=](int64_t x) { return low <= x && x <= high; });
    case 3:
      return condition(fmt::format("% {} == 0", step), [=](int64_t x) { return x % step == 0; });
    case 4:
      return condition(fmt::format("% {} != 0", step), [=](int64_t x) { return x % step != 0; });
    default:
      return condition(fmt::format("% {} == {}", 2 * step, step),
                       [=](int64_t x) { return x % (2 * step) == step; });
  }
}

struct ShapeTrigger {
  std::vector<Condition> conditions;

  [[nodiscard]] bool allows(const std::string& dimension, int64_t length) const {
    return std::ranges::all_of(conditions, [&](const Condition& condition) {
      return condition.dimension != dimension || condition.holds(length);
    });
  }
  [[nodiscard]] bool is_on(const Signature& signature, const Shape& shape) const {
    return std::ranges::all_of(conditions, [&](const Condition& condition) {
      return condition.holds(signature.length_in(shape, condition.dimension));
    });
  }
  [[nodiscard]] std::string text() const {
    return conditions.front().text +
           (conditions.size() > 1 ? " and " + conditions.back().text : "");
  }
};

// The smallest shape at which the trigger is on, or none.
std::optional<Shape> least_shape(const ShapeTrigger& trigger, const Plan& plan,
                                 std::span<const Dimension> dimensions) {
  // The first length for which `fits` holds too; 0 if there is none.
  const auto least = [&](const Dimension& dimension, const std::function<bool(int64_t)>& fits) {
    const Range& range = plan.supports.dimensions.at(dimension.name);
    for (int64_t length = fit_length(1, range); length <= std::min(dimension.production, range.max);
         length += range.multiple) {
      if (trigger.allows(dimension.name, length) && fits(length)) return length;
    }
    return int64_t{0};
  };
  Shape shape;
  for (const Dimension& dimension : dimensions) {
    shape.push_back(least(dimension, [](int64_t) { return true; }));
  }
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    const Dimension& tied = dimensions[axis];
    const auto other =
        std::ranges::find(dimensions, tied.multiple_of + tied.at_most, &Dimension::name);
    if (other == dimensions.end()) continue;
    shape[axis] = least(tied, [&](int64_t length) {
      return 0 < (shape[other - dimensions.begin()] = least(*other, [&](int64_t partner) {
                    return tied.at_most.empty() ? length % partner == 0 : length <= partner;
                  }));
    });
  }
  return std::ranges::count(shape, 0) == 0 ? std::optional(shape) : std::nullopt;
}

}  // namespace

ReachScore score_reach(const Request& request, int64_t triggers, int64_t mutants) {
  const Operation& operation = find_operation(request.kernel);
  const Plan valid = validated(request);
  const Covering covering = operation.probes(valid).covering;
  const ShapeSize size(valid, covering);
  const std::span<const Dimension> dimensions = covering.dimensions_in(valid.signature);
  std::vector<PlannedCase> cases = plan(request);
  std::ranges::stable_sort(cases, {}, [&](const PlannedCase& one) { return size.cost(one.shape); });

  ReachScore score;
  for (Random random = Random(request.seed).fork(checksum(request.kernel));
       score.triggers < triggers;) {
    ShapeTrigger trigger;
    for (int count = random.below(4) == 0 ? 1 : 2; count > 0; --count) {
      const Dimension& dimension = dimensions[random.below(std::ssize(dimensions))];
      trigger.conditions.push_back(draw_condition(dimension, random));
    }
    const std::optional<Shape> least = least_shape(trigger, valid, dimensions);
    if (!least || size.largest(*least) > kMostElements) continue;
    ++score.triggers;
    const auto is_on = [&](const PlannedCase& one) {
      return trigger.is_on(valid.signature, one.shape);
    };
    score.reached_by_lists += std::ranges::any_of(
        cases, [&](const PlannedCase& one) { return !one.is_covering && is_on(one); });
    if (std::ranges::none_of(cases, is_on)) {
      score.not_reached.push_back(trigger.text());
    } else if (score.mutants < mutants) {
      // Where the trigger is off, the kernel is the reference, and need not run.
      const std::vector<Mutant> faults = indexing_mutants(operation, request.arch);
      const Mutant& fault = faults[score.mutants++ % faults.size()];
      const bool caught = std::ranges::any_of(cases, [&](const PlannedCase& one) {
        if (!is_on(one)) return false;
        Case made = one.make();
        return fault.on_buffers(made).status == Status::fail;
      });
      if (!caught) score.not_caught.push_back(fault.kernel.description + " if " + trigger.text());
    }
  }
  return score;
}

}  // namespace fp8check
