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

// The planned case of this name. Most are among those that --shape plans at their shape.
std::optional<Case> made_anew(Request request, const std::string& name, const Shape& shape) {
  request.supports.waived.clear();  // the whole plan would be made to check their names
  Request at_shape = request;
  at_shape.shapes = {shape_text(shape)};
  at_shape.checkpoint.clear();
  for (const Request& each : {at_shape, request}) {
    const auto cases =
        read_as([&] { return listed_cases(each); }).value_or(std::vector<PlannedCase>());
    const auto found = std::ranges::find(cases, name, &PlannedCase::name);
    if (found != cases.end()) return read_as(found->make);
  }
  return std::nullopt;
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

std::string take_picked_keys(const Subject& subject, const Request& request, Case& inputs,
                             Names& warnings) {
  Keys taken = picked_keys(subject, inputs);
  if (taken.empty()) return "";
  if (inputs.arch.empty()) inputs.arch = subject.arch();
  std::erase_if(taken, [&](const auto& entry) {
    return key_is(inputs, entry.first, entry.second) ||
           is_stated(request, inputs, key_named(inputs, entry.first));
  });
  if (taken.empty()) return "";

  Request again = request;
  Names words;
  for (const auto& [key, value] : taken) {
    inputs.keys[key] = again.keys[key] = value;
    words.push_back(fmt::format("{}={}", key, value));
  }
  const Shape shape = find_operation(inputs.kernel).lengths(with_blank_outputs(inputs));
  // A probe that these keys have no use for keeps its data.
  if (!inputs.probe.empty() && !inputs.generated && !request.kernel.empty()) {
    if (const auto anew = made_anew(again, inputs.name, shape)) inputs.tensors = anew->tensors;
  }

  std::string note = fmt::format("judged with {}, as the kernel that the library picks there needs",
                                 fmt::join(words, " "));
  if (std::ranges::none_of(warnings, [&](const auto& old) { return old.ends_with(note); })) {
    warnings.push_back(
        fmt::format("at some shapes, such as {}, cases were {}", shape_text(shape), note));
  }
  return fmt::format("at {}, it was {}", shape_text(shape), note);
}

}  // namespace fp8check
