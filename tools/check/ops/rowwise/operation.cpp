#include "ops/rowwise/operation.h"

#include <fmt/format.h>

#include "core/contract.h"
#include "core/tensors.h"
#include "fast/parallel.h"
#include "numerics/format_traits.h"
#include "oracle/oracle.h"

namespace fp8check {
namespace {

// In the order of Rounds.
const Names& rounds_names() {
  static const Names names{"last", "each", "none"};
  return names;
}

// How a case that has no key `quant` is quantized.
std::string implied_quant(const Case& partial) {
  const auto stored = [&](const char* name) { return partial.tensors.contains(name); };
  const auto given = [&](const char* key) { return partial.keys.contains(key); };
  const auto recipe = declared_recipe(partial);
  if (given("out_dtype") ? !is_fp8(dtype_key(partial, "out_dtype")) : !recipe) return "none";
  if (given("group") || given("out_scale_layout")) return "group";
  if (stored("out_scale") && stored("x") && !partial.tensors.at("x").shape().empty()) {
    const int64_t rows = partial.tensors.at("x").shape()[0];
    if (partial.tensors.at("out_scale").size() != rows) return "group";
    if (stored("out") && partial.tensors.at("out").size() > 128 * rows) return "token";
  }
  return recipe == "vllm-cuda" ? "token" : "group";
}

std::vector<RowForm> forms_that(const Case& contract, bool are_allowed) {
  const auto allows = [&](const char* key, const std::string& value) {
    return contract.keys.at(key) == "any" || contract.keys.at(key) == value;
  };
  const bool residual = has_residual(contract);
  std::vector<RowForm> forms;
  for (size_t i = 0; i < (is_quantized(contract) ? 3 : 2); ++i) {
    for (const bool rounded : {false, true}) {
      if (rounded && !residual) continue;
      const bool allowed = allows("rounds", rounds_names()[i]) &&
                           (!residual || allows("residual_sum", rounded ? "rounded" : "f32"));
      if (allowed != are_allowed) continue;
      forms.push_back({dtype_key(contract, "x_dtype"), static_cast<Rounds>(i), rounded,
                       key_is(contract, "sigmoid", "tanh")});
    }
  }
  return forms;
}

}  // namespace

std::vector<RowForm> forms_of(const Case& contract) { return forms_that(contract, true); }
std::vector<RowForm> forbidden_forms(const Case& contract) { return forms_that(contract, false); }

std::string describe(const Case& contract, const RowForm& form) {
  std::string rounds = "rounds=" + rounds_names()[static_cast<size_t>(form.rounds)];
  if (!has_residual(contract)) return rounds;
  return rounds + (form.rounds_residual ? ", residual_sum=rounded" : ", residual_sum=f32");
}

std::vector<Key> RowOperation::keys(const Arch& arch) const {
  std::vector<Dtype> outs = fp8_dtypes();
  outs.insert(outs.begin(), {Dtype::f16, Dtype::f32});
  std::vector<Key> all{{"x_dtype", {"bf16", "f16", "f32"}, "x"},
                       {"out_dtype", dtype_choices(Dtype::bf16, outs), "out"},
                       {"rounds", {"any", "last", "each", "none"}},
                       {"quant", {"none", "static", "token", "group"}}};
  for (const char* quantizer : {"quant-group", "quant-token"}) {
    for (Key key : find_operation(quantizer).keys(arch)) {
      key.optional = true;
      if (std::ranges::count(all, key.name, &Key::name) == 0) all.push_back(key);
    }
  }
  return all;
}

void RowOperation::infer_keys(Case& partial) const {
  Keys& keys = partial.keys;
  keys.try_emplace("x_dtype", "bf16");
  keys.try_emplace("quant", implied_quant(partial));
  keys.try_emplace("out_dtype",
                   is_quantized(partial) ? name_of(arch_of(partial).e4m3) : keys.at("x_dtype"));
  // A library's fused kernel has its own roundings.
  const std::string recipe = declared_recipe(partial).value_or("");
  if (recipe.starts_with("vllm-cuda") || recipe.starts_with("sglang-cuda")) {
    keys.try_emplace("rounds", "each");
  }
  if (recipe == "aiter-triton-fused") keys.try_emplace("rounds", "none");
  if (!is_quantized(partial)) {
    if (keys.contains("rounds") && keys.at("rounds") == "none") keys["rounds"] = "last";
    return;
  }
  for (const auto& [key, value] : quantizer_case(partial).keys) {
    if (key != "static") keys.try_emplace(key, value);
  }
}

Signature RowOperation::declare(const Case& contract, const char* columns,
                                const std::vector<TensorDeclaration>& others) const {
  const Keys& keys = contract.keys;
  const Dtype dtype = dtype_key(contract, "x_dtype");
  Signature declared{.dimensions = {{"M", 70, 16384}, {columns, 420, 32768}},
                     .tensors = {{"x", {dtype}, {"M", vectors_ * Axis(columns)}, kStrided}}};
  declared.tensors.insert(declared.tensors.end(), others.begin(), others.end());
  declared.tensors.push_back(static_scale(contract, {"quant", "static"}));
  if (const std::optional<QuantContract> setting = setting_of(contract)) {
    setting->declare_outputs(contract, declared);
    return declared;
  }
  if (keys.at("out_dtype") != keys.at("x_dtype")) {
    throw Error(fmt::format("with quant=none, 'out' must be {} as 'x' is, and not {}",
                            keys.at("x_dtype"), keys.at("out_dtype")));
  }
  for (const char* key : {"group", "out_scale_layout", "out_scale_dtype", "scale_ub"}) {
    if (keys.contains(key)) throw Error(fmt::format("the key {} needs quant=token or group", key));
  }
  declared.tensors.push_back({"out", {dtype}, {"M", columns}});
  return declared;
}

Case RowOperation::quantizer_case(const Case& whole) const {
  const std::string& quant = whole.keys.at("quant");
  Case part = contract_like(whole, quant == "static" ? "quant-tensor" : "quant-" + quant, {});
  for (const char* key :
       {"recipe", "out_dtype", "group", "out_scale_layout", "out_scale_dtype", "scale_ub"}) {
    if (whole.keys.contains(key)) part.keys[key] = whole.keys.at(key);
  }
  if (quant == "static") part.keys["static"] = "true";
  part.keys["x_dtype"] = "f32";
  part = with_complete_contract(std::move(part));
  for (const auto& [name, tensor] : whole.tensors) {
    if (name == "scale" || name == "out" || name == "out_scale") part.tensors[name] = tensor;
    if (const Shape& x = tensor.shape(); name == "x" && x.size() == 2) {
      part.tensors[name] = tensor.view(tensor.dtype(), {x[0], x[1] / vectors_});
    }
  }
  return part;
}

std::optional<QuantContract> RowOperation::setting_of(const Case& contract) const {
  return is_quantized(contract) ? std::optional(QuantContract(quantizer_case(contract)))
                                : std::nullopt;
}

std::string RowOperation::reference(Case& filled) const {
  const RowForm form = forms_of(filled).front();
  const Shape shape = filled.tensors.at("out").shape();
  Tensor values = is_quantized(filled) ? Tensor(Dtype::f32, shape) : filled.tensors.at("out");
  fast::parallel_for(shape[0], [&](int64_t index) {
    int64_t i = index * shape[1];
    for (const Interval& y : row(filled, form, index)) {
      values.set_value(i++, std::isnan(y.value) ? NAN : y.value);  // one NaN, on every CPU
    }
  });
  std::string how = "exact but for its roundings, with " + describe(filled, form);
  store(filled, values,
        [&](Case& part) { how += " and " + find_operation(part.kernel).reference(part); });
  return how;
}

void RowOperation::store(Case& filled, const Tensor& values,
                         const std::function<void(Case&)>& quantize) const {
  fill_other_outputs(filled);
  if (!is_quantized(filled)) {
    filled.tensors.at("out") = values;
    return;
  }
  Case part = quantizer_case(filled);
  part.tensors["x"] = values;
  quantize(part);
  for (const auto& [name, tensor] : part.tensors) {
    if (is_output(name)) filled.tensors[name] = tensor;
  }
}

// The quantizer has its own golden files, so it is trusted with the oracle's values.
bool RowOperation::agrees_with_oracle(const Case& computed) const {
  const RowForm form = forms_of(computed).front();
  const Tensor& out = computed.tensors.at("out");
  const auto nearest = [](Dtype dtype, double x) {
    return oracle::decode(dtype, oracle::encode(dtype, x, Rounding::nearest_even, Overflow::ieee));
  };
  Tensor values(Dtype::f32, out.shape());
  for (int64_t index = 0, i = 0; index < out.shape()[0]; ++index) {
    for (const auto& [f, w] : exact_factors(computed, form, index)) {
      const double y = (form.rounds == Rounds::each ? nearest(form.dtype, f) : f) * w;
      values.set_value(i++, nearest(form.rounds == Rounds::none ? Dtype::f32 : form.dtype, y));
    }
  }
  if (is_quantized(computed)) {
    Case part = quantizer_case(computed);
    part.tensors["x"] = values;
    part = with_blank_outputs(std::move(part));
    find_operation(part.kernel).reference(part);
    values = part.tensors.at("out");
  }
  for (int64_t i = 0; i < out.size(); ++i) {
    if (out.value(i) != values.value(i)) return false;
  }
  return true;
}

const RowOperation& row_operation_of(const Case& contract) {
  return dynamic_cast<const RowOperation&>(find_operation(contract.kernel));
}

}  // namespace fp8check
