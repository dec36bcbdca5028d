// FMS's bmm and linear. Each case is turned into one of a8w8 or a16w16, which is then judged.
#include <fmt/format.h>

#include "contract.h"
#include "fast/parallel.h"
#include "fast/quantizer.h"
#include "format_traits.h"
#include "judge/tally.h"
#include "ops/fms/probes.h"

namespace fp8check {
namespace {

const Operation& a8w8() { return find_operation("a8w8"); }
bool dequantizes(const Case& contract) { return contract.keys.at("dequantize") != "none"; }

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

// An a8w8 case with `dequantize` as the a16w16 case that it is.
Case widened(Case gemm) {
  const Dtype dtype = dtype_key(gemm, "dequantize");
  gemm.kernel = "a16w16";
  gemm.keys["a_dtype"] = gemm.keys["b_dtype"] = name_of(dtype);
  for (const std::string name : {"a", "b", "bias"}) {
    if (!gemm.tensors.contains(name)) continue;
    const auto scales = gemm.tensors.find(name + "_scale");
    gemm.tensors[name] = dequantized(
        gemm.tensors[name], scales == gemm.tensors.end() ? nullptr : &scales->second, dtype);
  }
  return gemm;
}

class Bmm : public Operation {
 public:
  [[nodiscard]] std::string name() const override { return "bmm"; }
  [[nodiscard]] std::string summary() const override {
    return "FMS's batched FP8 product, which may dequantize first";
  }
  [[nodiscard]] Names dimensions() const override { return a8w8().dimensions(); }
  [[nodiscard]] size_t optional_dimensions() const override { return 1; }
  [[nodiscard]] Names inputs() const override { return a8w8().inputs(); }

  [[nodiscard]] std::vector<Key> keys(const Arch& arch) const override {
    std::vector<Key> all = a8w8().keys(arch);
    for (Key& key : all) {
      std::erase(key.choices, "int8");
      if (key.name.ends_with("_layout")) key.choices = {"row-major"};
      if (key.name == "a_scale_per") key.choices = {"tensor", "token"};
      if (key.name == "b_scale_per") key.choices = {"tensor", "channel"};
      if (key.name == "batched") key.choices = {"true", "false"};
    }
    all.push_back({"dequantize", {"none", "bf16", "f16"}});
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

  void check_keys(const Case& contract) const override {
    Case gemm = contract;
    if (dequantizes(contract)) {
      gemm.keys["a_dtype"] = gemm.keys["b_dtype"] = contract.keys.at("dequantize");
    }
    a8w8().check_keys(gemm);
  }

  [[nodiscard]] std::map<std::string, TensorSpec> outputs(const Case& inputs) const override {
    return a8w8().outputs(inputs);
  }
  [[nodiscard]] Names stridable(const Case& /*inputs*/) const override {
    return {inputs().front(), "b", "out"};
  }
  [[nodiscard]] int64_t multiply_adds(const Case& given) const override {
    return given.tensors.at(inputs().front()).size() * given.tensors.at("b").shape().end()[-2];
  }
  [[nodiscard]] std::vector<Probe> probes(const Plan& plan) const override {
    return bmm_probes(plan);
  }

  std::string reference(Case& filled) const override {
    Case gemm = lowered(filled).front();
    return find_operation(gemm.kernel).reference(gemm);
  }

  [[nodiscard]] Verdict judge(const Case& judged) const override {
    Verdict verdict = judge_lowered(judged);
    if (verdict.status != Status::fail || judged.keys.at("unit") != "any") return verdict;
    Case other = judged;
    const std::string& out = judged.keys.at("out_dtype");
    other.keys["dequantize"] = dequantizes(judged) || out == "f32" ? "none" : out;
    if (other.keys == judged.keys || !has_codes(judged)) return verdict;
    if (const Verdict found = judge_lowered(other); found.status == Status::pass) {
      add_fault(verdict, "skip-intermediate-round",
                "it passes with dequantize=" + other.keys.at("dequantize"));
    }
    return verdict;
  }

  [[nodiscard]] Shape golden_shape() const override { return {2, 3, 16, 160}; }
  [[nodiscard]] bool agrees_with_oracle(const Case& computed) const override {
    const Case gemm = lowered(computed).front();
    return find_operation(gemm.kernel).agrees_with_oracle(gemm);
  }

 protected:
  // The a8w8 cases that this one may stand for, the reference's first. They share its `out`.
  [[nodiscard]] virtual std::vector<Case> products(const Case& whole) const { return {whole}; }

  // Whether both operands are FP8.
  static bool has_codes(const Case& contract) {
    return !contract.keys.contains("quant") || contract.keys.at("quant") != "none";
  }

 private:
  [[nodiscard]] std::vector<Case> lowered(const Case& whole) const {
    std::vector<Case> gemms = products(whole);
    for (Case& gemm : gemms) {
      gemm.kernel = "a8w8";
      if (dequantizes(whole)) gemm = widened(std::move(gemm));
    }
    return gemms;
  }

  // By the product that the output follows most closely.
  [[nodiscard]] Verdict judge_lowered(const Case& judged) const {
    std::vector<Verdict> verdicts;
    for (const Case& gemm : lowered(judged)) {
      verdicts.push_back(find_operation(gemm.kernel).judge(gemm));
      if (verdicts.back().status != Status::fail) return verdicts.back();
    }
    return *std::ranges::min_element(verdicts, {}, &Verdict::wrong);
  }
};

class Linear final : public Bmm {
 public:
  [[nodiscard]] std::string name() const override { return "linear"; }
  [[nodiscard]] std::string summary() const override {
    return "FMS's FP8Linear, which quantizes its input and multiplies it by FP8 weights";
  }
  [[nodiscard]] Names dimensions() const override { return {"M", "N", "K"}; }
  [[nodiscard]] size_t optional_dimensions() const override { return 0; }
  [[nodiscard]] Names inputs() const override { return {"x", "b", "b_scale", "scale", "bias"}; }

  [[nodiscard]] std::vector<Key> keys(const Arch& arch) const override {
    std::vector<Key> all = Bmm::keys(arch);
    std::erase_if(
        all, [](const Key& key) { return key.name == "batched" || key.name == "a_scale_per"; });
    std::ranges::find(all, "b_scale_per", &Key::name)->choices = {"channel", "tensor"};
    all.push_back({"x_dtype", {"bf16", "f16", "f32"}, "x"});
    all.push_back({"quant", {"token", "tensor", "static", "none"}});
    // The codes are never seen, so a recipe must leave none of them open.
    all.push_back({"recipe", {"fms-linear", "vllm-cuda"}});
    return all;
  }

  void infer_keys(Case& partial) const override {
    Keys& keys = partial.keys;
    keys.try_emplace("x_dtype", "bf16");
    keys.try_emplace("out_dtype", keys.at("x_dtype"));
    if (partial.tensors.contains("scale")) keys.try_emplace("quant", "static");
    if (!has_codes(partial) && keys.at("x_dtype") != "f32") {
      keys.try_emplace("dequantize", keys.at("x_dtype"));
    }
    Bmm::infer_keys(partial);
  }

  void check_keys(const Case& contract) const override {
    if (contract.tensors.contains("scale") && contract.keys.at("quant") != "static") {
      throw Error(
          fmt::format("there is a tensor 'scale', but quant={}", contract.keys.at("quant")));
    }
    if (!has_codes(contract) && !dequantizes(contract)) {
      throw Error("quant=none multiplies x by dequantized weights: set dequantize=bf16 or f16");
    }
    Bmm::check_keys(with_product_keys(contract));
  }

  [[nodiscard]] std::map<std::string, TensorSpec> outputs(const Case& inputs) const override {
    const Tensor& x = tensor_of(inputs, "x");
    const Shape& b = tensor_of(inputs, "b").shape();
    if (x.shape().size() != 2 || b.size() != 2 || x.shape()[1] != b[1]) {
      throw Error(fmt::format("tensors 'x' and 'b' must be [M,K] and [N,K], but are {} and {}",
                              to_string(x.shape()), to_string(b)));
    }
    if (inputs.keys.at("quant") == "static") {
      const Tensor& scale = tensor_of(inputs, "scale");
      expect_tensor(inputs, "scale", {Dtype::f32}, scale.size() == 1 ? scale.shape() : Shape{1},
                    "for the whole tensor");
    }
    Case gemm = with_product_keys(inputs);
    gemm.keys["a_scale_per"] = "tensor";
    gemm.tensors["a"] = x;
    gemm.tensors["a_scale"] = Tensor(Dtype::f32, {1});
    return a8w8().outputs(gemm);
  }

  [[nodiscard]] std::vector<Probe> probes(const Plan& plan) const override {
    return linear_probes(plan);
  }
  [[nodiscard]] Shape golden_shape() const override { return {3, 24, 160}; }

 private:
  [[nodiscard]] std::vector<Case> products(const Case& whole) const override {
    const Tensor& x = whole.tensors.at("x");
    Case gemm = with_product_keys(whole);
    gemm.tensors["a"] = x;
    if (!has_codes(whole)) return {gemm};

    const bool by_token = whole.keys.at("quant") == "token";
    const int64_t m = x.shape()[0];
    const int64_t k = x.shape()[1];
    const Blocks blocks{m, k, by_token ? 1 : std::max<int64_t>(m, 1), std::max<int64_t>(k, 1)};
    std::vector<Case> gemms;
    std::vector<float> before;
    for (const Quantizer& quantizer : quantizers_of(whole)) {
      Operand a;
      if (whole.tensors.contains("scale")) {
        a.scales = {static_cast<float>(whole.tensors.at("scale").value(0))};
        a.codes = fast::cast(x, quantizer, blocks, {quantizer.given(a.scales[0])});
      } else {
        a = fast::quantize(x, quantizer, blocks);
      }
      a.scales.resize(by_token ? m : 1, 1);
      if (!gemms.empty() && a.scales == before) continue;
      before = a.scales;
      gemm.tensors["a"] = a.codes;
      Tensor& scales = gemm.tensors["a_scale"] = Tensor(Dtype::f32, {std::ssize(a.scales), 1});
      for (int64_t i = 0; i < scales.size(); ++i) scales.set_value(i, a.scales[i]);
      gemms.push_back(gemm);
    }
    return gemms;
  }
};

}  // namespace

const Operation& bmm_operation() {
  static const Bmm operation;
  return operation;
}

const Operation& linear_operation() {
  static const Linear operation;
  return operation;
}

}  // namespace fp8check
