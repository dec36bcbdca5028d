#include "ops/rowwise/operation.h"

#include <fmt/format.h>

#include "core/recipe_keys.h"
#include "core/tensors.h"
#include "fast/parallel.h"
#include "numerics/format_traits.h"
#include "ops/quant/judge.h"
#include "oracle/oracle.h"

namespace fp8check {
namespace {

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

bool is_quantized(const Case& partial) { return !key_is(partial, "quant", "none"); }

}  // namespace

const Names& rounds_names() {
  static const Names names{"last", "each", "none"};
  return names;
}

RowCase::RowCase(const Case& complete)
    : whole(complete),
      operation(dynamic_cast<const RowOperation&>(find_operation(whole.kernel))),
      dtype(dtype_key(whole, "x_dtype")),
      weight_dtype(whole.keys.contains("weight_dtype") ? dtype_key(whole, "weight_dtype") : dtype),
      is_norm(whole.kernel == "rmsnorm"),
      has_residual(flag_key(whole, "residual")),
      may_use_tanh(key_is(whole, "sigmoid", "tanh")),
      eps(is_norm ? number_key(whole, "eps").value_or(0) : 0) {
  if (is_quantized(whole)) {
    quant.emplace(quantizer_case(whole)).source = dtype;
    quant->divider = nullptr;  // what is divided is itself known only within an interval
  }
  const auto allows = [&](const char* key, const std::string& value) {
    return key_is(whole, key, "any") || key_is(whole, key, value);
  };
  for (size_t i = 0; i < (quant ? 3 : 2); ++i) {
    for (const bool rounded : {false, true}) {
      if (rounded && !has_residual) continue;
      const bool allowed = allows("rounds", rounds_names()[i]) &&
                           (!has_residual || allows("residual_sum", rounded ? "rounded" : "f32"));
      (allowed ? forms : forbidden_forms)
          .push_back({dtype, static_cast<Rounds>(i), rounded, may_use_tanh});
    }
  }
}

std::string RowCase::describe(const RowForm& form) const {
  std::string rounds = "rounds=" + rounds_names()[static_cast<size_t>(form.rounds)];
  if (!has_residual) return rounds;
  return rounds + (form.rounds_residual ? ", residual_sum=rounded" : ", residual_sum=f32");
}

std::vector<double> RowCase::sums(int64_t row, bool rounded) const {
  std::vector<double> z = values_in(tensor("x"), row);
  if (!has_residual) return z;
  const std::vector<double> residual = values_in(tensor("residual"), row);
  for (size_t k = 0; k < z.size(); ++k) {
    const float sum = static_cast<float>(z[k]) + static_cast<float>(residual[k]);
    z[k] = rounded ? round_to(dtype, sum) : sum;
  }
  return z;
}

std::vector<Tensor> RowCase::row_inputs() const {
  return has_residual ? std::vector{tensor("x"), tensor("residual")} : std::vector{tensor("x")};
}

Tensor RowCase::by_row(Dtype type, const RowValues& values_of) const {
  const EqualRows rows(row_inputs());
  Tensor distinct(type, {std::ssize(rows.sets), tensor("out").shape()[1]});
  fast::parallel_for(distinct.shape()[0], [&](int64_t set) {
    int64_t index = set * distinct.shape()[1];
    for (const double value : values_of(rows.firsts[set])) distinct.set_value(index++, value);
  });
  return rows.sets.size() == rows.set_of.size() ? distinct : gather(distinct, 0, rows.set_of);
}

Tensor RowCase::values(const RowForm& form, Dtype type, const Convert& convert) const {
  return by_row(type, [&](int64_t row) {
    const std::vector<Interval> intervals = operation.row(*this, form, row);
    std::vector<double> converted(intervals.size());
    for (int64_t k = 0; k < std::ssize(intervals); ++k) {
      converted[k] = convert(row * std::ssize(intervals) + k, intervals[k]);
    }
    return converted;
  });
}

std::vector<Key> RowOperation::keys(const Arch& arch) const {
  std::vector<Dtype> outs = fp8_dtypes();
  outs.insert(outs.begin(), {Dtype::f16, Dtype::f32});
  std::vector<Key> all{
      {"x_dtype", {"bf16", "f16", "f32"}, "x"},
      {"out_dtype", dtype_choices(Dtype::bf16, outs), "out"},
      {.name = "rounds", .choices = {"any", "last", "each", "none"}, .freedoms = rounds_names()},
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
  // vLLM 0.36.0's silu_mul_token_quant has no recipe of its own. As read in its source, it follows
  // recipe=vllm-triton quant=token rounds=each floor=0.001953125.
  const std::string recipe = declared_recipe(partial).value_or("");
  if (recipe == "vllm-cuda-fused" && partial.kernel == "silu-mul")
    keys.try_emplace("rounds", "none");
  if (recipe == "vllm-silu-packed") keys.try_emplace("rounds", "last");
  if (recipe.starts_with("vllm-cuda") || recipe.starts_with("sglang-cuda")) {
    keys.try_emplace("rounds", "each");
  }
  if (recipe == "aiter-triton-fused") keys.try_emplace("rounds", "none");
  if (!is_quantized(partial)) {
    if (key_is(partial, "rounds", "none")) keys["rounds"] = "last";
    return;
  }
  for (const auto& [key, value] : quantizer_case(partial).keys) {
    if (key != "static") keys.try_emplace(key, value);
  }
}

Signature RowOperation::declare(const RowCase& contract, const char* columns,
                                std::vector<TensorDeclaration> tensors) {
  const Keys& keys = contract.whole.keys;
  Signature declared{{{"M", 70, 16384}, {columns, 420, 32768}}, std::move(tensors)};
  declared.tensors.push_back(static_scale(contract.whole, {"quant", "static"}));
  if (contract.quant) {
    contract.quant->declare_outputs(contract.whole, declared);
    return declared;
  }
  if (keys.at("out_dtype") != keys.at("x_dtype")) {
    throw Error(fmt::format("with quant=none, 'out' must be {} as 'x' is, and not {}",
                            keys.at("x_dtype"), keys.at("out_dtype")));
  }
  for (const char* key : {"group", "out_scale_layout", "out_scale_dtype", "scale_ub"}) {
    if (keys.contains(key)) throw Error(fmt::format("the key {} needs quant=token or group", key));
  }
  if (const Keys stated = stated_recipe_keys(contract.whole); !stated.empty()) {
    throw Error(
        fmt::format("the key {} needs quant=static, token or group", stated.begin()->first));
  }
  declared.tensors.push_back({"out", {contract.dtype}, {"M", columns}});
  return declared;
}

Case quantizer_case(const Case& whole, const Tensor& values) {
  const std::string& quant = whole.keys.at("quant");
  Case part = contract_like(whole, quant == "static" ? "quant-tensor" : "quant-" + quant,
                            stated_recipe_keys(whole));
  for (const char* key :
       {"recipe", "out_dtype", "group", "out_scale_layout", "out_scale_dtype", "scale_ub"}) {
    if (whole.keys.contains(key)) part.keys[key] = whole.keys.at(key);
  }
  if (quant == "static") part.keys["static"] = "true";
  part.keys["x_dtype"] = "f32";
  part = with_complete_contract(std::move(part));
  for (const auto& [name, tensor] : whole.tensors) {
    if (name == "scale" || name == "out" || name == "out_scale") part.tensors[name] = tensor;
  }
  part.tensors["x"] = values;
  return part;
}

std::string RowOperation::reference(Case& filled) const {
  const RowCase inputs(filled);
  const RowForm& form = inputs.forms.front();
  const Tensor values = inputs.values(form, inputs.value_dtype(), [](int64_t, const Interval& y) {
    return std::isnan(y.value) ? NAN : y.value;  // one NaN, on every CPU
  });
  std::string method = "exact but for its roundings, with " + inputs.describe(form);
  store(filled, values,
        [&](Case& part) { method += " and " + find_operation(part.kernel).reference(part); });
  return method;
}

void RowOperation::store(Case& filled, const Tensor& values,
                         const std::function<void(Case&)>& quantize) const {
  fill_other_outputs(filled);
  if (!is_quantized(filled)) {
    filled.tensors.at("out") = values;
    return;
  }
  Case part = quantizer_case(filled, values);
  quantize(part);
  for (const auto& [name, tensor] : part.tensors) {
    if (is_output(name)) filled.tensors[name] = tensor;
  }
}

double RowOperation::relative_error(const Case& filled) const {
  const RowCase inputs(filled);
  if (!inputs.quant) return Operation::relative_error(filled);
  const Tensor exact = inputs.values({inputs.dtype, Rounds::none}, Dtype::f32,
                                     [](int64_t, const Interval& y) { return y.value; });
  return quantization_error({*inputs.quant, quantizer_case(filled, exact)});
}

// The quantizer has its own golden files, so it is trusted with the oracle's values.
bool RowOperation::agrees_with_oracle(const Case& computed) const {
  const RowCase inputs(computed);
  const RowForm& form = inputs.forms.front();
  const Tensor& out = computed.tensors.at("out");
  const auto nearest = [](Dtype dtype, double x) {
    return oracle::decode(dtype, oracle::encode(dtype, x, Rounding::nearest_even, Overflow::ieee));
  };
  Tensor values(Dtype::f32, out.shape());
  for (int64_t index = 0, i = 0; index < out.shape()[0]; ++index) {
    for (const auto& [f, w] : exact_factors(inputs, form, index)) {
      const double y = (form.rounds == Rounds::each ? nearest(form.dtype, f) : f) * w;
      values.set_value(i++, nearest(form.rounds == Rounds::none ? Dtype::f32 : form.dtype, y));
    }
  }
  if (inputs.quant) {
    Case part = with_blank_outputs(quantizer_case(computed, values));
    find_operation(part.kernel).reference(part);
    values = part.tensors.at("out");
  }
  for (int64_t i = 0; i < out.size(); ++i) {
    if (out.value(i) != values.value(i)) return false;
  }
  return true;
}

}  // namespace fp8check
