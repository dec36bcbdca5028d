#include "core/plan.h"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <numeric>
#include <set>
#include <sstream>

#include "core/checkpoint.h"
#include "core/contract.h"
#include "core/covering_probes.h"
#include "core/magnitude.h"
#include "core/orderings.h"
#include "gemm/gemm.h"
#include "io/checksum.h"

namespace fp8check {
namespace {

Names level_names() { return {"quick", "standard", "thorough"}; }

// Sets the lengths that a shape given by name left at zero, if their dimensions have a usual one.
void use_usual_lengths(const Signature& signature, Shape& shape) {
  const std::span<const Dimension> dimensions = signature.dimensions_of(shape);
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] != 0 || !dimensions[axis].multiple_of.empty()) continue;
    shape[axis] = dimensions[axis].usual;
    for (size_t other = 0; other < shape.size(); ++other) {
      if (dimensions[other].multiple_of != dimensions[axis].name) continue;
      shape[axis] = std::gcd(shape[axis], shape[other]);
    }
  }
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    const Dimension& dimension = dimensions[axis];
    if (shape[axis] != 0 || dimension.multiple_of.empty()) continue;
    shape[axis] = dimension.usual * signature.length_in(shape, dimension.multiple_of);
  }
}

// "6x576x7168" or "M=6,N=576,K=7168".
Shape parse_shape(const std::string& text, const Signature& signature) {
  Names dimensions = names_in(signature.dimensions);
  const size_t optional = signature.dimensions.front().is_batch ? 1 : 0;
  const auto refuse = [&] {
    return Error(fmt::format("shape '{}' must be {}, each a whole number from 1 to 2^31-1", text,
                             fmt::join(dimensions, "x")));
  };
  const bool named = text.find('=') != std::string::npos;
  const char separator = named ? ',' : 'x';
  const std::string all = (named ? text : lower_case(text)) + separator;
  if (std::count(all.begin(), all.end(), separator) + optional == dimensions.size()) {
    dimensions.erase(dimensions.begin(), dimensions.begin() + static_cast<ptrdiff_t>(optional));
  }
  Shape shape(dimensions.size());
  std::istringstream fields(all);
  size_t count = 0;
  for (std::string field; std::getline(fields, field, separator); ++count) {
    std::erase(field, ' ');
    if (count == dimensions.size()) throw refuse();
    const size_t equals = field.find('=');
    const size_t axis = named ? find_name("dimension", field.substr(0, equals), dimensions) : count;
    const char* end = field.data() + field.size();
    const auto parsed = std::from_chars(field.data() + (equals + 1), end, shape[axis]);
    if (parsed.ptr != end || shape[axis] < 1 || shape[axis] > INT32_MAX) throw refuse();
  }
  if (named) use_usual_lengths(signature, shape);
  for (const int64_t length : shape) {
    if (length < 1 || length > INT32_MAX) throw refuse();
  }
  return shape;
}

// Throws Error unless the kernel and the contract take a shape that the user gave.
void check_user_shape(const Plan& plan, const Shape& shape, const std::string& text) {
  const Signature& signature = plan.signature;
  const Shape nearest = fit_shape(shape, names_in(signature.dimensions), plan.supports);
  if (nearest != shape) {
    throw Error(fmt::format("the kernel does not support shape {}; the nearest it takes is {}",
                            text, shape_text(nearest)));
  }
  signature.check(shape, plan.blank.kernel);
  for (const Dimension& dimension : signature.dimensions) {
    const int64_t length = signature.length_in(shape, dimension.name);
    const int64_t most = signature.length_in(shape, dimension.at_most);
    if (dimension.at_most.empty() || length <= most) continue;
    throw Error(fmt::format("{} = {} is more than {} = {}", dimension.name, length,
                            dimension.at_most, most));
  }
}

// The probes of one group in one round. A later round has only the shapes of `standard`.
void add_round(const Plan& plan, const ProbeGroup& group, int round, Probes& all) {
  const auto add = [&](const Shape& shape, const std::set<std::string>& kinds) {
    for (Probe& probe : group.at(shape)) {
      const bool wanted = kinds.empty() || kinds.contains(probe.kind);
      if (wanted && (plan.supports.nan || !probe.has_nan)) all.push_back(std::move(probe));
    }
  };
  for (const Shape& shape : plan.shapes) {
    if (group.at_user_shapes) add(shape, {});
  }
  for (const ShapeList& list : group.lists) {
    if (!plan.shapes.empty() || list.from > (round == 0 ? plan.level : Level::standard)) continue;
    for (const Shape& shape : list.shapes) add(plan.fit(shape), list.kinds);
  }
}

void add_checkpoint(const Plan& plan, const ProbeTable& table, Probes& all) {
  constexpr std::array<size_t, 3> kWeights{2, 6, 48};  // by level
  size_t used = 0;
  for (const Weight& weight : plan.checkpoint->varied(kWeights[static_cast<size_t>(plan.level)])) {
    const Probes probes = table.for_weight(weight, used);
    all.insert(all.end(), probes.begin(), probes.end());
    used += probes.empty() ? 0 : 1;
  }
  if (used == 0) throw Error("the checkpoint's weights are too small for this kernel");
}

Probes listed_probes(const Plan& plan, const ProbeTable& table) {
  if (plan.checkpoint && !table.for_weight) {
    throw Error(plan.blank.kernel + " takes no weights, so it has no use for a checkpoint");
  }
  const int rounds = plan.level == Level::thorough
                         ? std::ranges::max(table.groups, {}, &ProbeGroup::rounds).rounds
                         : 1;
  Probes all;
  for (int round = 0; round < rounds; ++round) {
    for (const ProbeGroup& group : table.groups) {
      if (round < group.rounds) add_round(plan, group, round, all);
    }
  }
  if (plan.checkpoint) add_checkpoint(plan, table, all);
  return all;
}

// The nearest length to `wanted`, and a lesser one if possible, of which `range` has a multiple.
int64_t divisor_for(const Range& range, int64_t wanted, const Range& own) {
  constexpr int64_t kMostTries = 1 << 12;
  for (const int64_t step : {-own.multiple, own.multiple}) {
    for (int64_t i = 0, length = wanted; i < kMostTries && own.min <= length && length <= own.max;
         ++i, length += step) {
      if (round_up(range.min, std::lcm(range.multiple, length)) <= range.max) return length;
    }
  }
  return wanted;
}

// Where a length passes the one that limits it, that one grows, so that a shape which is listed for
// its many queries keeps them. If their product would grow over 16 times, they meet in between.
// Returns the ranges within which any one length can then move.
std::map<std::string, Range> put_in_order(Shape& shape, const Names& dimensions,
                                          const Supports& supports) {
  constexpr double kMostGrowth = 16;
  std::map<std::string, Range> ranges = supports.dimensions;
  const std::vector<Ordering> orderings = orderings_in(dimensions, supports);
  if (orderings.empty() || std::ranges::count(shape, 0) > 0) return ranges;
  for (const auto& [lesser, greater] : orderings) {
    const double most =
        std::sqrt(kMostGrowth * static_cast<double>(shape[lesser] * shape[greater]));
    const int64_t wanted = std::min(shape[lesser], static_cast<int64_t>(most));
    shape[greater] = fit_length(std::max(shape[greater], wanted), ranges.at(dimensions[greater]));
  }
  shape = fit_shape(shape, dimensions, supports);
  for (const auto& [lesser, greater] : orderings) {
    int64_t& most = ranges.at(dimensions[lesser]).max;
    int64_t& least = ranges.at(dimensions[greater]).min;
    most = std::min(most, shape[greater]);
    least = std::max(least, shape[lesser]);
  }
  return ranges;
}

// A race shows best on dense data, so every realistic case looks for one. At `thorough` the first
// case of each shape does too.
Effort effort_for(const Probe& probe, Level level, bool first_of_shape) {
  const bool thorough = level == Level::thorough && first_of_shape;
  return {.seeks_races = !probe.only_once && (thorough || probe.kind == "realistic"),
          .far_strides = thorough,
          .only_once = probe.only_once};
}

// Those of `standard` spare the covering design some probes, at every level alike.
Probes probes_beyond_lists(const Plan& plan, const ProbeTable& table, uint64_t seed) {
  if (!plan.shapes.empty()) return {};
  Plan standard = plan;
  standard.level = Level::standard;
  standard.checkpoint = nullptr;
  const Operation& operation = find_operation(plan.blank.kernel);
  const Probes listed =
      plan.level == Level::quick ? Probes() : listed_probes(standard, operation.probes(standard));
  return covering_probes(plan, table, listed, seed);
}

std::vector<PlannedCase> cases_of(const Request& request, bool covers) {
  const Operation& operation = find_operation(request.kernel);
  const Plan valid = validated(request);
  const std::set<std::string>& waived = request.supports.waived;
  const Names kinds = waived.empty() ? Names() : probe_kinds(request);
  for (const std::string& kind : waived) find_name("probe", kind, kinds);
  std::vector<PlannedCase> cases;
  std::map<std::string, int> seen;
  const Names dimensions = operation.dimensions();
  const auto add = [&](Probe& probe, bool is_covering) {
    // Shapes are fitted to the limits, but a probe that chooses its own may not know of them all.
    if (waived.contains(probe.kind) || !keeps_orderings(probe.shape, dimensions, valid.supports)) {
      return;
    }
    Case blank = valid.blank;
    blank.name = fmt::format("{}-{}-{}", operation.name(), probe.kind, shape_text(probe.shape));
    const int repeat = ++seen[blank.name];
    if (repeat > 1 && is_covering) return;
    if (repeat > 1) blank.name += fmt::format("-{}", repeat);
    blank.probe = probe.kind;
    blank.optional = probe.optional;
    const bool first_of_shape = cases.empty() || cases.back().shape != probe.shape;
    blank.effort = effort_for(probe, request.level, first_of_shape && !is_covering);
    // A case's data depends on its name and the seed alone, whatever else is planned.
    const Random random = Random(request.seed).fork(checksum(blank.name));
    const auto make = [blank, random, fill = std::move(probe.fill), &operation,
                       limit = valid.supports.magnitude] {
      Case made = blank;
      fill(made, random);
      if (std::isfinite(limit)) limit_magnitude(operation.signature_for(made), limit, made);
      return made;
    };
    cases.push_back({blank.name, make, probe.kind, probe.shape, is_covering});
  };
  const ProbeTable table = operation.probes(valid);
  for (Probe& probe : listed_probes(valid, table)) add(probe, false);
  for (Probe& probe : covers ? probes_beyond_lists(valid, table, request.seed) : Probes()) {
    add(probe, true);
  }
  if (cases.empty() && !waived.empty()) throw Error("supports waives every kind of probe");
  return cases;
}

}  // namespace

Plan validated(const Request& request) {
  const Operation& operation = find_operation(request.kernel);
  Case blank = contract_of(request);
  blank.notes["seed"] = std::to_string(request.seed);
  Plan valid{
      blank,
      operation.signature_for(blank),
      request.level,
      {},
      request.supports,
      request.checkpoint.empty() ? nullptr : std::make_shared<Checkpoint>(request.checkpoint)};
  check_magnitude(valid.supports.magnitude);
  const Names dimensions = operation.dimensions();
  for (auto& [name, range] : valid.supports.dimensions) {
    find_name("dimension", name, dimensions);
    range = narrowed(range, 1);
    if (range.at_most.empty()) continue;
    if (valid.signature.dimensions[find_name("dimension", range.at_most, dimensions)].is_batch) {
      throw Error(fmt::format("supports: {} cannot limit {}, since a shape may lack the batch",
                              range.at_most, name));
    }
  }
  check_orderings(valid.supports, dimensions);
  for (const std::string& text : request.shapes) {
    check_user_shape(valid, valid.shapes.emplace_back(parse_shape(text, valid.signature)), text);
  }
  for (const Dimension& dimension : valid.signature.dimensions) {
    Range& range = valid.supports.dimensions[dimension.name];
    range = narrowed(range, dimension.multiple);
  }
  check_orderings(valid.supports, dimensions);
  valid.supports = with_implied_limits(valid.supports, dimensions);
  return valid;
}

Range narrowed(Range range, int64_t multiple) {
  range.max = std::min<int64_t>(range.max, INT32_MAX);
  if (range.multiple >= 1 && range.multiple <= range.max && range.min <= range.max) {
    range.multiple = std::lcm(range.multiple, multiple);
    range.min = std::max<int64_t>(range.min, 1);
    if (round_up(range.min, range.multiple) <= range.max) return range;
  }
  throw Error(fmt::format("no length from {} to {} is a positive multiple of {}", range.min,
                          range.max, range.multiple));
}

int64_t fit_length(int64_t length, const Range& range) {
  return std::min(round_up(std::max(length, range.min), range.multiple),
                  range.max / range.multiple * range.multiple);
}

Shape fit_shape(Shape shape, const Names& dimensions, const Supports& supports) {
  const Names present(dimensions.end() - std::ssize(shape), dimensions.end());
  const std::map<std::string, Range> ranges = with_implied_limits(supports, present).dimensions;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    const auto range = ranges.find(present[axis]);
    if (range != ranges.end()) shape[axis] = fit_length(shape[axis], range->second);
  }
  const std::vector<Ordering> orderings = orderings_in(present, supports);
  for (size_t pass = 0; pass < orderings.size(); ++pass) {  // they may form a chain
    for (const auto& [lesser, greater] : orderings) {
      Range range = ranges.at(present[lesser]);
      range.max = std::min(range.max, shape[greater]);
      shape[lesser] = fit_length(shape[lesser], range);
    }
  }
  return shape;
}

Shape Plan::fit(Shape shape) const {
  const std::span<const Dimension> dimensions = signature.dimensions_of(shape);
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] == 0) continue;
    shape[axis] = fit_length(shape[axis], supports.dimensions.at(dimensions[axis].name));
  }
  const std::map<std::string, Range> ranges = put_in_order(shape, names_in(dimensions), supports);
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    const Dimension& dimension = dimensions[axis];
    if (!dimension.multiple_of.empty()) {
      const Range& range = ranges.at(dimension.name);
      int64_t& divisor = shape[find_name("dimension", dimension.multiple_of, names_in(dimensions))];
      divisor = divisor_for(range, divisor, ranges.at(dimension.multiple_of));
      shape[axis] = fit_length(shape[axis], narrowed(range, divisor));
    }
    if (!dimension.at_most.empty()) {
      // The other length grows if the limits let this one go no lower.
      Range range = ranges.at(dimension.name);
      int64_t& most = shape[find_name("dimension", dimension.at_most, names_in(dimensions))];
      most = fit_length(std::max(most, fit_length(1, range)), ranges.at(dimension.at_most));
      range.max = std::min(range.max, most);
      shape[axis] = fit_length(shape[axis], narrowed(range, 1));
    }
  }
  return shape;
}

int64_t Plan::round_down(const std::string& dimension, int64_t length) const {
  return length - length % supports.dimensions.at(dimension).multiple;
}

bool Plan::takes_batches() const {
  const Dimension& first = signature.dimensions.front();
  return first.is_batch && fit_length(2, supports.dimensions.at(first.name)) > 1;
}

Probes ProbeTable::unlisted_at(const Shape& shape) const {
  if (covering.at) return covering.at(shape);
  Probes probes;
  for (const ProbeGroup& group : groups) {
    if (group.at_user_shapes) std::ranges::move(group.at(shape), std::back_inserter(probes));
  }
  return probes;
}

ProbeTable each_kind_at(const std::vector<ProbeKind>& kinds, const std::vector<ShapeList>& lists) {
  const auto at = [kinds](const Shape& shape) {
    Probes probes;
    for (const ProbeKind& kind : kinds) {
      const auto fill = [shape, kind](Case& made, Random random) {
        find_operation(made.kernel).add_inputs(made, shape);
        kind.fill(made, random);
      };
      probes.push_back({kind.name, shape, fill, kind.has_nan});
    }
    return probes;
  };
  return {{{at, lists}}};
}

Level parse_level(const std::string& name) {
  return static_cast<Level>(find_name("level", name, level_names()));
}

std::string name_of(Level level) { return level_names().at(static_cast<size_t>(level)); }

Names probe_kinds(const Request& request) {
  const Operation& operation = find_operation(request.kernel);
  Request unlimited = request;
  unlimited.shapes.clear();
  unlimited.supports = {};
  std::set<std::string> kinds{"checkpoint"};
  for (const Request& each : {request, unlimited}) {
    const Plan valid = validated(each);
    const ProbeTable table = operation.probes(valid);
    for (const Probe& probe : listed_probes(valid, table)) kinds.insert(probe.kind);
    for (const ShapeList& list : table.covering.exempt) {
      kinds.insert(list.kinds.begin(), list.kinds.end());
    }
  }
  return {kinds.begin(), kinds.end()};
}

std::vector<PlannedCase> plan(const Request& request) { return cases_of(request, true); }

std::vector<PlannedCase> listed_cases(const Request& request) { return cases_of(request, false); }

}  // namespace fp8check
