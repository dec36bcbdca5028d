#include "core/plan.h"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <numeric>
#include <set>
#include <sstream>

#include "core/checkpoint.h"
#include "core/contract.h"
#include "gemm/gemm.h"
#include "io/checksum.h"

namespace fp8check {
namespace {

Names level_names() { return {"quick", "standard", "thorough"}; }

// "6x576x7168" or "M=6,N=576,K=7168".
Shape parse_shape(const std::string& text, const Operation& operation) {
  Names dimensions = operation.dimensions();
  const size_t optional = operation.optional_dimensions();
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
  if (named) operation.default_lengths(shape);
  for (const int64_t length : shape) {
    if (length < 1 || length > INT32_MAX) throw refuse();
  }
  return shape;
}

Plan validate(const Request& request, const Operation& operation) {
  Plan valid{
      contract_of(request),
      request.level,
      {},
      request.supports,
      request.checkpoint.empty() ? nullptr : std::make_shared<Checkpoint>(request.checkpoint)};
  valid.blank.notes["seed"] = std::to_string(request.seed);
  const Names dimensions = operation.dimensions();
  for (auto& [name, range] : valid.supports.dimensions) {
    find_name("dimension", name, dimensions);
    range = narrowed(range, 1);
  }
  for (const std::string& text : request.shapes) {
    valid.shapes.push_back(parse_shape(text, operation));
    const Shape nearest = fit_shape(valid.shapes.back(), dimensions, valid.supports);
    if (nearest != valid.shapes.back()) {
      throw Error(fmt::format("the kernel does not support shape {}; the nearest it takes is {}",
                              text, fmt::join(nearest, "x")));
    }
  }
  return valid;
}

// A race shows best on dense data, so every realistic case looks for one. At `thorough` the first
// case of each shape does too.
Effort effort_for(const Probe& probe, Level level, bool first_of_shape) {
  const bool thorough = level == Level::thorough && first_of_shape;
  return {.seeks_races = thorough || probe.kind == "realistic", .far_strides = thorough};
}

}  // namespace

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
  const size_t omitted = dimensions.size() - shape.size();
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    const auto range = supports.dimensions.find(dimensions[omitted + axis]);
    if (range != supports.dimensions.end()) shape[axis] = fit_length(shape[axis], range->second);
  }
  return shape;
}

void make_optional(Probe& probe, const std::string& why) {
  probe.fill = [why, fill = probe.fill](Case& made, Random random) {
    fill(made, random);
    made.optional = why;
  };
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
    for (const Probe& probe : operation.probes(validate(each, operation))) kinds.insert(probe.kind);
  }
  return {kinds.begin(), kinds.end()};
}

std::vector<PlannedCase> plan(const Request& request) {
  const Operation& operation = find_operation(request.kernel);
  const Plan valid = validate(request, operation);
  const std::set<std::string>& waived = request.supports.waived;
  const Names kinds = waived.empty() ? Names() : probe_kinds(request);
  for (const std::string& kind : waived) find_name("probe", kind, kinds);
  std::vector<PlannedCase> cases;
  std::map<std::string, int> seen;
  for (Probe& probe : operation.probes(valid)) {
    if (waived.contains(probe.kind)) continue;
    Case blank = valid.blank;
    blank.name = fmt::format("{}-{}-{}", operation.name(), probe.kind, fmt::join(probe.shape, "x"));
    if (const int repeat = ++seen[blank.name]; repeat > 1) blank.name += fmt::format("-{}", repeat);
    blank.probe = probe.kind;
    blank.effort =
        effort_for(probe, request.level, cases.empty() || cases.back().shape != probe.shape);
    // A case's data depends on its name and the seed alone, whatever else is planned.
    const Random random = Random(request.seed).fork(checksum(blank.name));
    const auto make = [blank, random, fill = std::move(probe.fill)] {
      Case made = blank;
      fill(made, random);
      return made;
    };
    cases.push_back({blank.name, make, probe.kind, probe.shape});
  }
  if (cases.empty() && !waived.empty()) throw Error("supports waives every kind of probe");
  return cases;
}

}  // namespace fp8check
