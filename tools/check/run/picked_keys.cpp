#include "run/picked_keys.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "core/contract.h"
#include "core/plan.h"
#include "io/file.h"
#include "run/kernel_host.h"

namespace fp8check {
namespace {

Key key_named(const Case& contract, const std::string& name) {
  const std::vector<Key> keys = find_operation(contract.kernel).keys(arch_of(contract));
  return keys[find_name("key", name, names_in(keys))];
}

// The planner and `gen` write out every default, so only another value was stated there.
bool is_stated(const Request& request, const Case& inputs, const Key& key) {
  return request.keys.contains(key.name) ||
         (inputs.keys.contains(key.name) &&
          (inputs.probe.empty() || !key_is(inputs, key.name, key.choices.front())));
}

std::vector<PlannedCase> listed_at(Request request, const Shape& shape) {
  if (!shape.empty()) {
    request.shapes = {shape_text(shape)};
    request.checkpoint.clear();
  }
  request.supports.waived.clear();  // the whole plan would be made to check their names
  return read_as([&] { return listed_cases(request); }).value_or(std::vector<PlannedCase>());
}

// Gives a planned case the data that it has under the request's keys. It keeps its own if those
// keys have no use for its probe.
void make_anew(const Request& request, const Shape& shape, Case& planned) {
  for (const Shape& at : {shape, Shape()}) {  // --shape plans most cases, and does so sooner
    const std::vector<PlannedCase> cases = listed_at(request, at);
    const auto found = std::ranges::find(cases, planned.name, &PlannedCase::name);
    if (found == cases.end()) continue;
    if (const auto anew = read_as(found->make)) planned.tensors = anew->tensors;
    return;
  }
}

// A probe may need more cases under other keys, as when a narrower sum tells fewer positions apart.
// Those go with the first case of their kind, or else with the realistic one.
std::vector<PlannedCase> further_cases(const Request& before, const Request& after,
                                       const Shape& shape, const std::string& name) {
  std::vector<PlannedCase> old = listed_at(before, shape);
  std::vector<PlannedCase> further = listed_at(after, shape);
  std::erase_if(old, [&](const PlannedCase& one) { return one.shape != shape; });
  std::erase_if(further, [&](const PlannedCase& one) {
    auto first = std::ranges::find(old, one.probe, &PlannedCase::probe);
    if (first == old.end()) first = std::ranges::find(old, "realistic", &PlannedCase::probe);
    return first == old.end() || first->name != name || one.shape != shape ||
           std::ranges::count(old, one.name, &PlannedCase::name) > 0 ||
           after.supports.waived.contains(one.probe);
  });
  return further;
}

// Until one fails. That one then takes the place of `inputs`, under its name. So does the first
// that passes, if `inputs` was skipped.
void run_further_cases(Subject& subject, const std::vector<PlannedCase>& further,
                       const Supports& supports, Case& inputs, Verdict& verdict) {
  for (const PlannedCase& planned : further) {
    if (verdict.status != Status::pass && verdict.status != Status::skipped) return;
    std::optional<Case> made = read_as(planned.make);
    if (!made) continue;
    made->name = inputs.name;
    made->effort.seeks_races = false;
    Verdict other = subject.run(*made, supports);
    if (other.status == Status::pass && verdict.status == Status::pass) {
      verdict.elements += other.elements;
      verdict.multiply_adds += other.multiply_adds;
    } else if (other.status != Status::skipped) {
      inputs = *made;
      std::swap(verdict, other);
      verdict.notes.push_back("this was on the data of " + planned.name);
    }
    if (other.status == Status::skipped) {
      std::ranges::copy(other.refused, std::back_inserter(verdict.refused));
    }
  }
}

}  // namespace

bool is_only_judged(const Key& key) { return !key.freedoms.empty() || key.name == "unit"; }

Keys picked_keys(const Subject& subject, const Case& contract, const Shape& shape) {
  const auto keys_at = subject.facts().keys_at;
  if (!keys_at || contract.arch != subject.arch()) return {};
  Keys keys = keys_at(contract, shape);
  for (const auto& entry : keys) {
    if (is_only_judged(key_named(contract, entry.first))) continue;
    throw Error(
        fmt::format("the adapter sets {} by shape, but only a key that changes nothing "
                    "except the judgement may be set so",
                    entry.first));
  }
  return keys;
}

Keys picked_keys(const Subject& subject, Case inputs) {
  if (!subject.facts().keys_at) return {};
  if (inputs.arch.empty()) inputs.arch = subject.arch();
  inputs = with_blank_outputs(std::move(inputs));
  return picked_keys(subject, inputs, find_operation(inputs.kernel).lengths(inputs));
}

Verdict run_with_picked_keys(Subject& subject, const Request& request, Case& inputs,
                             const Supports& supports, Names& warnings) {
  Keys taken = picked_keys(subject, inputs);
  if (inputs.arch.empty()) inputs.arch = subject.arch();
  std::erase_if(taken, [&](const auto& entry) {
    return key_is(inputs, entry.first, entry.second) ||
           is_stated(request, inputs, key_named(inputs, entry.first));
  });
  if (taken.empty()) return subject.run(inputs, supports);

  Request again = request;
  Names words;
  for (const auto& [key, value] : taken) {
    inputs.keys[key] = again.keys[key] = value;
    words.push_back(fmt::format("{}={}", key, value));
  }
  const Shape shape = find_operation(inputs.kernel).lengths(with_blank_outputs(inputs));
  const bool is_planned = !inputs.probe.empty() && !inputs.generated && !request.kernel.empty();
  if (is_planned) make_anew(again, shape, inputs);
  Verdict verdict = subject.run(inputs, supports);
  if (is_planned) {
    run_further_cases(subject, further_cases(request, again, shape, inputs.name), supports, inputs,
                      verdict);
  }

  const std::string note = fmt::format(
      "judged with {}, as the kernel that the library picks there needs", fmt::join(words, " "));
  if (std::ranges::none_of(warnings, [&](const auto& old) { return old.ends_with(note); })) {
    warnings.push_back(
        fmt::format("at some shapes, such as {}, cases were {}", shape_text(shape), note));
  }
  verdict.notes.push_back(fmt::format("at {}, it was {}", shape_text(shape), note));
  return verdict;
}

}  // namespace fp8check
