// FMS's bmm and linear. Each case is turned into one of a8w8 or a16w16, which is then judged.
#include <fmt/format.h>

#include "core/contract.h"
#include "ops/linear/faults.h"
#include "ops/linear/lowering.h"
#include "ops/linear/probes.h"

namespace fp8check {
namespace {

const Operation& a8w8() { return find_operation("a8w8"); }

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
    return judge_lowered(judged).verdict;
  }
  [[nodiscard]] const FaultModel& faults() const override { return linear_fault_model(); }
  [[nodiscard]] Shape lengths(const Case& inputs) const override { return a8w8().lengths(inputs); }
  [[nodiscard]] std::optional<Case> cropped(const Case& inputs, size_t axis, int64_t first,
                                            int64_t length) const override {
    return a8w8().cropped(inputs, axis, first, length);
  }

  [[nodiscard]] Shape golden_shape() const override { return {2, 3, 16, 160}; }
  [[nodiscard]] bool agrees_with_oracle(const Case& computed) const override {
    const Case gemm = lowered(computed).front();
    return find_operation(gemm.kernel).agrees_with_oracle(gemm);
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
    return a8w8().outputs(with_x_as_a(inputs));
  }

  [[nodiscard]] std::vector<Probe> probes(const Plan& plan) const override {
    return linear_probes(plan);
  }
  [[nodiscard]] Shape lengths(const Case& inputs) const override {
    return a8w8().lengths(with_x_as_a(inputs));
  }
  [[nodiscard]] std::optional<Case> cropped(const Case& inputs, size_t axis, int64_t first,
                                            int64_t length) const override {
    std::optional<Case> part = a8w8().cropped(with_x_as_a(inputs), axis, first, length);
    if (!part) return part;
    part->keys = inputs.keys;
    part->tensors["x"] = part->tensors.extract("a").mapped();
    part->tensors.erase("a_scale");
    return part;
  }
  [[nodiscard]] Shape golden_shape() const override { return {3, 24, 160}; }

 private:
  // A case with the shapes of a8w8's, but not its values.
  static Case with_x_as_a(const Case& inputs) {
    Case gemm = with_product_keys(inputs);
    gemm.keys["a_scale_per"] = "tensor";
    gemm.tensors["a"] = inputs.tensors.at("x");
    gemm.tensors["a_scale"] = Tensor(Dtype::f32, {1});
    return gemm;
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
