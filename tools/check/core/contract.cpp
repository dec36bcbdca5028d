#include "core/contract.h"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <cmath>

#include "core/profile.h"
#include "core/tensor_forms.h"
#include "numerics/format_traits.h"

namespace fp8check {
namespace {

std::optional<double> as_number(const std::string& text) {
  double number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc() || end != text.data() + text.size()) return std::nullopt;
  return number;
}

std::string canonical_value(const Key& key, const std::string& typed) {
  const bool listed = std::find(key.choices.begin(), key.choices.end(), typed) != key.choices.end();
  if (const auto number = as_number(typed); number && key.or_number && !listed) {
    if (*number > 0 && std::isfinite(*number)) return typed;
    throw Error(fmt::format("{}={} is out of range: it must be positive", key.name, typed));
  }
  std::string value = lower_case(typed);
  if (key.or_text) return value;
  if (!key.tensor.empty()) value = name_of(parse_dtype(value));
  return key.choices[find_name(key.name, value, key.choices)];
}

void take_dtype_from_tensor(const Key& key, Case& partial) {
  const auto tensor = partial.tensors.find(key.tensor);
  if (tensor == partial.tensors.end()) return;
  // Older tools have no FP8 or e8m0 types, and save the codes as bytes.
  const auto given = partial.keys.find(key.name);
  if (tensor->second.dtype() == Dtype::uint8 && given != partial.keys.end() &&
      size_of(parse_dtype(given->second)) == 1 && !is_integer(parse_dtype(given->second))) {
    tensor->second = tensor->second.view(parse_dtype(given->second), tensor->second.shape());
  }
  const std::string stored(name_of(tensor->second.dtype()));
  if (std::find(key.choices.begin(), key.choices.end(), stored) == key.choices.end()) {
    const std::string hint =
        stored == "uint8"
            ? fmt::format("; if it holds FP8 codes, name their format in {}", key.name)
            : "";
    throw Error(fmt::format("tensor '{}' is {}, but {} takes {}{}", key.tensor, stored,
                            partial.kernel, fmt::join(key.choices, ", "), hint));
  }
  const std::string& declared = partial.keys.try_emplace(key.name, stored).first->second;
  if (declared != stored) {
    throw Error(
        fmt::format("tensor '{}' is {}, but {}={}", key.tensor, stored, key.name, declared));
  }
}

void take_keys_from_optional_inputs(const Operation& operation, Case& partial) {
  if (partial.tensors.empty()) return;  // signature() is itself made from such a case
  for (const TensorDeclaration& tensor : operation.signature().tensors) {
    if (!tensor.only_if || is_output(tensor.name) || !partial.tensors.contains(tensor.name))
      continue;
    const auto& [key, value] = *tensor.only_if;
    if (const std::string& set = partial.keys.try_emplace(key, value).first->second; set != value) {
      throw Error(fmt::format("there is a tensor '{}', but {}={}", tensor.name, key, set));
    }
  }
}

}  // namespace

Case with_complete_contract(Case partial) {
  if (partial.kernel.empty()) throw Error("no kernel is named: give one with --set kernel=NAME");
  if (partial.arch.empty()) throw Error("no arch is named: give one with --set arch=NAME");
  const Operation& operation = find_operation(partial.kernel);
  const Arch& arch = arch_of(partial);
  partial.arch = arch.name;
  const std::vector<Key> keys = operation.keys(arch);
  for (auto& [name, value] : partial.keys) {
    value = canonical_value(keys[find_name("key", name, names_in(keys))], value);
  }
  for (auto& [name, tensor] : partial.tensors) {
    if (!is_output(name)) find_name("tensor", name, operation.inputs());
    tensor = tensor.contiguous();
  }
  flatten_tokens(operation, partial);
  for (const Key& key : keys) take_dtype_from_tensor(key, partial);
  take_keys_from_optional_inputs(operation, partial);
  operation.infer_keys(partial);
  for (const Key& key : keys) {
    if (!key.optional) partial.keys.try_emplace(key.name, key.choices.front());
  }
  take_declared_shapes(operation.signature_for(partial), partial);
  return partial;
}

Case contract_of(const Request& request) {
  Case partial{"", request.kernel, request.arch, request.keys, {}, {}};
  partial.profile = request.profile;
  return with_complete_contract(std::move(partial));
}

Case contract_like(const Case& other, const std::string& kernel, const Keys& keys) {
  Case made{"", kernel, other.arch, keys, {}, {}};
  made.profile = other.profile;
  return made;
}

Case with_blank_outputs(Case partial) {
  // An old output gives its type only where no key does.
  for (const Key& key : partial.kernel.empty() || partial.arch.empty()
                            ? std::vector<Key>{}
                            : find_operation(partial.kernel).keys(arch_of(partial))) {
    if (is_output(key.tensor) && partial.keys.contains(key.name)) partial.tensors.erase(key.tensor);
  }
  Case complete = with_complete_contract(std::move(partial));
  std::erase_if(complete.tensors, [](const auto& entry) { return is_output(entry.first); });
  for (const auto& [name, spec] : find_operation(complete.kernel).outputs(complete)) {
    complete.tensors[name] = Tensor(spec.dtype, spec.shape);
  }
  return complete;
}

Keys keys_for_kernel(const Case& contract) {
  Keys keys = find_operation(contract.kernel).signature_for(contract).settled_keys;
  keys.insert(contract.keys.begin(), contract.keys.end());
  return keys;
}

bool key_is(const Case& contract, const std::string& key, std::string_view value) {
  const auto found = contract.keys.find(key);
  return found != contract.keys.end() && found->second == value;
}

const Tensor& tensor_of(const Case& from, const std::string& name) {
  const auto found = from.tensors.find(name);
  if (found == from.tensors.end()) {
    throw Error(fmt::format("tensor '{}' is missing, and {} needs it", name, from.kernel));
  }
  return found->second;
}

const Tensor& expect_tensor(const Case& from, const std::string& name,
                            const std::vector<Dtype>& dtypes, const Shape& shape,
                            std::string_view because) {
  const Tensor& tensor = tensor_of(from, name);
  if (std::find(dtypes.begin(), dtypes.end(), tensor.dtype()) == dtypes.end()) {
    throw Error(fmt::format("tensor '{}' is {}, but must be {}", name, name_of(tensor.dtype()),
                            fmt::join(dtype_choices(dtypes.front(), dtypes), " or ")));
  }
  if (tensor.shape() != shape) {
    throw Error(fmt::format("tensor '{}' has shape {}, but must have {}{}", name,
                            to_string(tensor.shape()), to_string(shape), because));
  }
  return tensor;
}

Dtype dtype_key(const Case& from, const std::string& key) { return parse_dtype(from.keys.at(key)); }

std::optional<double> number_key(const Case& from, const std::string& key) {
  return as_number(from.keys.at(key));
}

std::optional<int64_t> integer_key(const Case& from, const std::string& key) {
  const auto number = as_number(from.keys.at(key));
  if (!number) return std::nullopt;
  if (*number != std::floor(*number) || *number > INT32_MAX) {
    throw Error(fmt::format("{}={} must be a whole number under 2^31", key, from.keys.at(key)));
  }
  return static_cast<int64_t>(*number);
}

Names dtype_choices(Dtype first, const std::vector<Dtype>& all) {
  Names names{std::string(name_of(first))};
  for (const Dtype dtype : all) {
    if (dtype != first) names.emplace_back(name_of(dtype));
  }
  return names;
}

Key unit_key() {
  Names choices = unit_names();
  choices.insert(choices.begin(), "any");
  return {"unit", choices};
}

std::vector<Unit> units_of(const Case& contract) {
  return units_for(arch_of(contract), dtype_key(contract, "a_dtype"),
                   dtype_key(contract, "b_dtype"));
}

std::optional<Unit> demanded_unit(const Case& contract) {
  const std::string& name = contract.keys.at("unit");
  if (name == "any") return std::nullopt;
  const std::vector<Unit> units = units_of(contract);
  for (const Unit& unit : units) {
    if (unit.name == name) return unit;
  }
  throw Error(
      fmt::format("{} has no matrix instruction '{}' for {} times {} (it has: {})", contract.arch,
                  name, contract.keys.at("a_dtype"), contract.keys.at("b_dtype"),
                  units.empty() ? "none" : fmt::to_string(fmt::join(names_in(units), ", "))));
}

Unit default_unit(const Case& contract) {
  const std::vector<Unit> units = units_of(contract);
  return demanded_unit(contract).value_or(units.empty() ? exact_stand_in() : units.front());
}

std::string shape_text(const Shape& shape) { return fmt::to_string(fmt::join(shape, "x")); }

std::string to_string(const Shape& shape) { return fmt::format("[{}]", fmt::join(shape, ",")); }

}  // namespace fp8check
