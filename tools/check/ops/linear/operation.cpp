// The keys and tensors of bmm and linear, and how a case becomes one of a8w8 or a16w16.
#include "ops/linear/operation.h"

#include <fmt/format.h>

#include "core/recipe_keys.h"
#include "fast/parallel.h"
#include "fast/quantizer.h"
#include "io/file.h"
#include "numerics/format_traits.h"
#include "ops/quant/contract.h"

namespace fp8check {
namespace {

// T(f32(value * scale)), with one scale for all or for each row; or with no scale, T(value).
Tensor dequantized(const Tensor& codes, const Tensor* scales, Dtype dtype) {
  const auto scaled = [&](double value, int64_t row) {
    const double scale = scales == nullptr ? 1 : scales->value(scales->size() == 1 ? 0 : row);
    return static_cast<float>(value * scale);
  };
  if (is_fp8(codes.dtype())) return scaled_codes(codes, dtype, scaled);
  Tensor values(dtype, codes.shape());
  for (int64_t i = 0; i < values.size(); ++i) values.set_value(i, scaled(codes.value(i), 0));
  return values;
}

// Rounds each code that a row holds once.
template <class Stored>
void scale_row(const uint8_t* codes, std::span<Stored> row,
               const std::function<uint32_t(uint8_t)>& rounded) {
  std::array<bool, 256> is_held{};
  for (size_t k = 0; k < row.size(); ++k) is_held[codes[k]] = true;
  std::array<Stored, 256> table{};
  for (size_t code = 0; code < table.size(); ++code) {
    if (is_held[code]) table[code] = static_cast<Stored>(rounded(code));
  }
  for (size_t k = 0; k < row.size(); ++k) row[k] = table[codes[k]];
}

// Adds `a` and its scales to the tensors of linear, once for each way to quantize x that differs.
std::vector<Case> with_codes(Case linear, const QuantHooks* hooks) {
  const Tensor x = linear.tensors["a"] = linear.tensors.at("x");
  if (!has_codes(linear)) return {linear};

  const bool by_token = key_is(linear, "quant", "token");
  const int64_t m = x.shape()[0];
  const int64_t k = x.shape()[1];
  const Blocks blocks{m, k, by_token ? 1 : std::max<int64_t>(m, 1), std::max<int64_t>(k, 1)};
  std::optional<float> fixed;
  if (linear.tensors.contains("scale"))
    fixed = static_cast<float>(linear.tensors.at("scale").value(0));
  std::vector<Case> gemms;
  for (const Quantizer& quantizer : quantizers_of(linear)) {
    Operand a = hooks != nullptr ? hooks->quantize({{x, x.dtype(), blocks, fixed}, quantizer})
                : fixed
                    ? Operand{fast::cast(x, quantizer, blocks, {quantizer.given(*fixed)}), {*fixed}}
                    : fast::quantize(x, quantizer, blocks);
    a.scales.resize(by_token ? m : 1, 1);
    linear.tensors["a"] = a.codes;
    const Tensor& scales = linear.tensors["a_scale"] =
        tensor_from(Dtype::f32, {std::ssize(a.scales), 1}, a.scales);
    const auto is_same = [&](const Case& other) {
      return bytes_of(other.tensors.at("a_scale")) == bytes_of(scales) &&
             bytes_of(other.tensors.at("a")) == bytes_of(a.codes);
    };
    if (std::ranges::none_of(gemms, is_same)) gemms.push_back(linear);
  }
  return gemms;
}

void dequantize_operands(Case& gemm) {
  for (const std::string name : {"a", "b", "bias"}) {
    if (!gemm.tensors.contains(name)) continue;
    const auto scales = gemm.tensors.find(name + "_scale");
    gemm.tensors[name] =
        dequantized(gemm.tensors[name], scales == gemm.tensors.end() ? nullptr : &scales->second,
                    dtype_key(gemm, "dequantize"));
  }
}

const GemmOperation& a8w8() { return gemm_operation("a8w8"); }

class Bmm : public Operation {
 public:
  using Operation::Operation;

  [[nodiscard]] std::vector<Key> keys(const Arch& arch) const override {
    std::vector<Key> all = a8w8().keys(arch);
    // FMS has no FP8 output.
    std::erase_if(
        all, [](const Key& key) { return std::ranges::count(fp8_output_keys(), key.name) > 0; });
    for (Key& key : all) {
      std::erase(key.choices, "int8");
      if (key.name == "out_dtype") key.choices = {"bf16", "f16", "f32"};
      if (key.name.ends_with("_layout")) key.choices = {"row-major"};
      if (key.name == "a_scale_per") key.choices = {"tensor", "token"};
      if (key.name == "b_scale_per") key.choices = {"tensor", "channel"};
      if (key.name == "batched") key.choices = {"true", "false"};
    }
    all.push_back({.name = "dequantize",
                   .choices = {"none", "bf16", "f16"},
                   .freedoms = {"none", "f16", "bf16"}});
    return all;
  }

  void infer_keys(Case& partial) const override {
    a8w8().infer_keys(partial);
    if (partial.tensors.contains("a_scale")) partial.keys.try_emplace("a_scale_per", "token");
    if (partial.tensors.contains("b_scale")) partial.keys.try_emplace("b_scale_per", "channel");
    if (partial.keys.contains("dequantize") && dequantizes(partial)) {
      partial.keys.try_emplace("out_dtype", partial.keys.at("dequantize"));
    }
  }

  [[nodiscard]] Signature signature_for(const Case& contract) const override {
    Case gemm = contract;
    if (dequantizes(contract)) {
      gemm.keys["a_dtype"] = gemm.keys["b_dtype"] = contract.keys.at("dequantize");
    }
    a8w8().check_keys(gemm);
    Signature declared = a8w8().declare(contract);
    std::erase_if(declared.tensors,
                  [](const auto& tensor) { return tensor.name == "result_scale"; });
    if (dequantizes(contract)) declared.units = UnitUse::bounded;
    return declared;
  }

  [[nodiscard]] ProbeTable probes(const Plan& plan) const override { return bmm_probes(plan); }

  std::string reference(Case& filled) const override {
    Case gemm = lowered(filled).front();
    return find_operation(gemm.kernel).reference(gemm);
  }

  [[nodiscard]] Verdict judge(const Case& judged) const override {
    return judge_lowered(judged).verdict;
  }
  [[nodiscard]] bool agrees_with_oracle(const Case& computed) const override {
    const Case gemm = lowered(computed).front();
    return find_operation(gemm.kernel).agrees_with_oracle(gemm);
  }
};

class Linear final : public Bmm {
 public:
  using Bmm::Bmm;

  [[nodiscard]] std::vector<Key> keys(const Arch& arch) const override {
    std::vector<Key> all = Bmm::keys(arch);
    std::erase_if(
        all, [](const Key& key) { return key.name == "batched" || key.name == "a_scale_per"; });
    std::ranges::find(all, "b_scale_per", &Key::name)->choices = {"channel", "tensor"};
    all.push_back({"x_dtype", {"bf16", "f16", "f32"}, "x"});
    all.push_back({.name = "quant",
                   .choices = {"token", "tensor", "static", "none"},
                   .freedoms = {"token", "tensor"}});
    // The codes are never seen, so a recipe must leave none of them open.
    const Names recipes{"fms-linear", "vllm-cuda"};
    all.push_back({.name = "recipe", .choices = recipes, .freedoms = recipes});
    return with_recipe_keys(RecipeUse::exact_product, all);
  }

  void infer_keys(Case& partial) const override {
    Keys& keys = partial.keys;
    keys.try_emplace("x_dtype", "bf16");
    keys.try_emplace("out_dtype", keys.at("x_dtype"));
    if (!has_codes(partial) && keys.at("x_dtype") != "f32") {
      keys.try_emplace("dequantize", keys.at("x_dtype"));
    }
    Bmm::infer_keys(partial);
  }

  // That of bmm with no batch, and with `x` and any static scale in place of `a` and its scales.
  [[nodiscard]] Signature signature_for(const Case& contract) const override {
    if (!has_codes(contract) && !dequantizes(contract)) {
      throw Error("quant=none multiplies x by dequantized weights: set dequantize=bf16 or f16");
    }
    quantizers_of(contract);  // it throws for keys that make no sense
    Signature declared = Bmm::signature_for(with_product_keys(contract));
    declared.dimensions.erase(declared.dimensions.begin());
    declared.tensors = {{"x", {dtype_key(contract, "x_dtype")}, {"M", "K"}, kStrided},
                        declared.tensor("b"),
                        declared.tensor("b_scale"),
                        static_scale(contract, {"quant", "static"}),
                        declared.tensor("bias"),
                        declared.tensor("out")};
    return declared;
  }

  [[nodiscard]] ProbeTable probes(const Plan& plan) const override { return linear_probes(plan); }
};

}  // namespace

Tensor scaled_codes(const Tensor& codes, Dtype dtype,
                    const std::function<double(double value, int64_t row)>& scaled) {
  Tensor values(dtype, codes.shape());
  const int64_t k = codes.shape().back();
  fast::parallel_for(k == 0 ? 0 : codes.size() / k, [&](int64_t row) {
    const auto* from = reinterpret_cast<const uint8_t*>(codes.data()) + row * k;
    const auto rounded = [&](uint8_t code) {
      return nearest_code(dtype, scaled(decode(codes.dtype(), code), row));
    };
    if (dtype == Dtype::f32) {
      scale_row(from, std::span(reinterpret_cast<uint32_t*>(values.data()) + row * k, k), rounded);
    } else {
      scale_row(from, std::span(reinterpret_cast<uint16_t*>(values.data()) + row * k, k), rounded);
    }
  });
  return values;
}

Case with_product_keys(Case linear) {
  linear.keys["a_scale_per"] = key_is(linear, "quant", "token") ? "token" : "tensor";
  linear.keys["batched"] = "false";
  return linear;
}

std::vector<Quantizer> quantizers_of(const Case& linear) {
  const Scope scope = key_is(linear, "quant", "token") ? Scope::token : Scope::tensor;
  return stated_quantizers(linear, scope, dtype_key(linear, "a_dtype"));
}

Case product_contract(Case whole) {
  if (whole.kernel == "linear") whole = with_product_keys(std::move(whole));
  whole.tensors.clear();
  whole.kernel = dequantizes(whole) ? "a16w16" : "a8w8";
  if (dequantizes(whole))
    whole.keys["a_dtype"] = whole.keys["b_dtype"] = whole.keys.at("dequantize");
  return whole;
}

std::vector<Case> lowered(const Case& whole, const QuantHooks* hooks) {
  const Case contract = product_contract(whole);
  std::vector<Case> gemms =
      whole.kernel == "linear" ? with_codes(whole, hooks) : std::vector{whole};
  for (Case& gemm : gemms) {
    gemm.kernel = contract.kernel;
    gemm.keys = contract.keys;
    if (dequantizes(whole)) dequantize_operands(gemm);
  }
  return gemms;
}

JudgedProduct judge_lowered(const Case& judged, const QuantHooks* hooks) {
  std::vector<JudgedProduct> all;
  for (const Case& gemm : lowered(judged, hooks)) {
    all.push_back({gemm, find_operation(gemm.kernel).judge(gemm)});
    if (all.back().verdict.status != Status::fail) return all.back();
  }
  return *std::ranges::min_element(all, {}, [](const auto& one) { return one.verdict.wrong; });
}

const Operation& bmm_operation() {
  static const Bmm operation({"bmm",
                              "FMS's batched FP8 product, which may dequantize first",
                              {2, 3, 16, 160},
                              linear_fault_model});
  return operation;
}

const Operation& linear_operation() {
  static const Linear operation(
      {"linear",
       "FMS's FP8Linear, which quantizes its input and multiplies it by FP8 weights",
       {3, 24, 160},
       linear_fault_model});
  return operation;
}

}  // namespace fp8check
