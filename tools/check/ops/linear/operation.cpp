// FMS's bmm and linear. Each case is turned into one of a8w8 or a16w16, which is then judged.
#include "ops/gemm/operation.h"

#include <fmt/format.h>

#include "core/contract.h"
#include "ops/linear/faults.h"
#include "ops/linear/lowering.h"
#include "ops/linear/probes.h"
#include "ops/quant/contract.h"

namespace fp8check {
namespace {

const GemmOperation& a8w8() { return gemm_operation("a8w8"); }

class Bmm : public Operation {
 public:
  using Operation::Operation;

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

  [[nodiscard]] Signature signature_for(const Case& contract) const override {
    Case gemm = contract;
    if (dequantizes(contract)) {
      gemm.keys["a_dtype"] = gemm.keys["b_dtype"] = contract.keys.at("dequantize");
    }
    a8w8().check_keys(gemm);
    Signature declared = a8w8().declare(contract);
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
    all.push_back({"quant", {"token", "tensor", "static", "none"}});
    // The codes are never seen, so a recipe must leave none of them open.
    all.push_back({"recipe", {"fms-linear", "vllm-cuda"}});
    return all;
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
