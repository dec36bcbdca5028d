#include "ops/linear/lowering.h"

#include "core/contract.h"
#include "fast/parallel.h"
#include "fast/quantizer.h"
#include "io/file.h"

namespace fp8check {
namespace {

// T(f32(value * scale)), with one scale for all or for each row; or with no scale, T(value).
Tensor dequantized(const Tensor& codes, const Tensor* scales, Dtype dtype) {
  Tensor values(dtype, codes.shape());
  const int64_t k = codes.shape().back();
  fast::parallel_for(k == 0 ? 0 : codes.size() / k, [&](int64_t row) {
    const double scale = scales == nullptr ? 1 : scales->value(scales->size() == 1 ? 0 : row);
    for (int64_t i = row * k; i < (row + 1) * k; ++i) {
      values.set_value(i, static_cast<float>(codes.value(i) * scale));
    }
  });
  return values;
}

// Adds `a` and its scales to the tensors of linear, once for each way to quantize x that differs.
std::vector<Case> with_codes(Case linear, const QuantHooks* hooks) {
  const Tensor x = linear.tensors["a"] = linear.tensors.at("x");
  if (!has_codes(linear)) return {linear};

  const bool by_token = linear.keys.at("quant") == "token";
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
    Tensor& scales = linear.tensors["a_scale"] = Tensor(Dtype::f32, {std::ssize(a.scales), 1});
    for (int64_t i = 0; i < scales.size(); ++i) scales.set_value(i, a.scales[i]);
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

}  // namespace

bool dequantizes(const Case& contract) { return contract.keys.at("dequantize") != "none"; }

bool has_codes(const Case& contract) {
  return !contract.keys.contains("quant") || contract.keys.at("quant") != "none";
}

Case with_product_keys(Case linear) {
  linear.keys["a_scale_per"] = linear.keys.at("quant") == "token" ? "token" : "tensor";
  linear.keys["batched"] = "false";
  return linear;
}

std::vector<Quantizer> quantizers_of(const Case& linear) {
  const Scope scope = linear.keys.at("quant") == "token" ? Scope::token : Scope::tensor;
  std::vector<Quantizer> variants;
  for (const Recipe& recipe : find_recipe(linear.keys.at("recipe"), scope)) {
    variants.emplace_back(recipe, dtype_key(linear, "x_dtype"), dtype_key(linear, "a_dtype"));
  }
  return variants;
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

}  // namespace fp8check
