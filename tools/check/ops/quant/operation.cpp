// The quantizers: x [M,K] becomes FP8 codes, with one scale for each tensor, token, group or block.
#include <fmt/format.h>

#include "core/recipe_keys.h"
#include "fast/quantizer.h"
#include "ops/quant/faults.h"
#include "ops/quant/probes.h"
#include "oracle/oracle.h"

namespace fp8check {
namespace {

class Quant final : public Operation {
 public:
  // `own` is the key that tells it from the others.
  Quant(std::string name, std::string summary, Key own)
      : Operation({std::move(name), std::move(summary), {3, 256}, quant_fault_model}),
        own_(std::move(own)) {}

  [[nodiscard]] std::vector<Key> keys(const Arch& arch) const override {
    std::vector<Dtype> scales{Dtype::f32, Dtype::e8m0, Dtype::uint8};
    if (has_layout()) scales.push_back(Dtype::int32);
    return with_recipe_keys(
        RecipeUse::quantizer,
        {recipe_key(),
         {"x_dtype", {"bf16", "f16", "f32"}, "x"},
         {"out_dtype", dtype_choices(arch.e4m3, fp8_dtypes()), "out"},
         {"out_scale_dtype", dtype_choices(name() == "quant-mx" ? Dtype::e8m0 : Dtype::f32, scales),
          "out_scale"},
         own_,
         {"out_scale_layout", has_layout() ? scale_layouts() : Names{"row-major"}}});
  }

  void infer_keys(Case& partial) const override {
    const auto found = partial.keys.find("out_scale_layout");
    if (found == partial.keys.end() || !needs_e8m0(parse_layout(found->second))) return;
    partial.keys.try_emplace("out_scale_dtype",
                             name_of(stored_dtype(parse_layout(found->second), Dtype::e8m0)));
  }

  [[nodiscard]] Signature signature_for(const Case& complete) const override {
    const QuantContract contract(complete);
    // Libraries allocate their outputs themselves, and some take strided inputs.
    Signature declared{.dimensions = {{"M", 70, 16384}, {"K", 420, 32768}},
                       .tensors = {{"x", {contract.in}, {"M", "K"}, kStrided}}};
    if (contract.scope == Scope::tensor)
      declared.tensors.push_back(static_scale(complete, {"static", "true"}));
    contract.declare_outputs(complete, declared);
    return declared;
  }

  [[nodiscard]] ProbeTable probes(const Plan& plan) const override {
    return quantizer_probes(plan);
  }

  std::string reference(Case& filled) const override {
    const QuantContract contract(filled);
    const Quantizer quantizer = contract.variants_of(contract.usual).front();
    const Tensor& x = filled.tensors.at("x");
    const Blocks blocks = contract.blocks(x.shape());
    if (contract.is_static) {
      const auto scale = static_cast<float>(filled.tensors.at("scale").value(0));
      filled.tensors.at("out") = fast::cast(x, quantizer, blocks, {quantizer.given(scale)});
    } else {
      const Operand result = fast::quantize(x, quantizer, blocks);
      Tensor& stored = filled.tensors.at("out_scale");
      Tensor scales(contract.scale_dtype == Dtype::int32 ? Dtype::e8m0 : contract.scale_dtype,
                    has_layout() ? Shape{blocks.down, blocks.across} : stored.shape());
      const bool as_they_are = scales.dtype() == Dtype::f32;
      if (as_they_are) scales = Tensor::copy_of(Dtype::f32, scales.shape(), result.scales.data());
      for (int64_t i = 0; i < scales.size() && !as_they_are; ++i) {
        scales.set_code(i, scale_code(scales.dtype(), result.scales[i]));
      }
      stored = pack(contract.layout, scales);
      filled.tensors.at("out") = result.codes;
    }
    return fmt::format("recipe {} ({})", contract.usual, name_of(quantizer.recipe().evidence));
  }

  [[nodiscard]] Verdict judge(const Case& judged) const override { return judge_quantizer(judged); }

  [[nodiscard]] double relative_error(const Case& filled) const override {
    return quantization_error({QuantContract(filled), filled});
  }

  // Each block's amax is scaled to within a factor of two of F, and each code is the
  // rounded quotient, give or take the roundings of a reciprocal.
  [[nodiscard]] bool agrees_with_oracle(const Case& computed) const override {
    const QuantContract contract(computed);
    const QuantOutputs outputs(contract, computed);
    for (int64_t block = 0; block < outputs.blocks.count(); ++block) {
      const double scale = oracle::decode(outputs.scales.dtype(), outputs.scales.code(block));
      double most = 0;
      const bool rounded = outputs.all_in(block, [&](int64_t i) {
        const double quotient = oracle::decode(contract.in, outputs.x.code(i)) / scale;
        const auto is = [&](double gain) {
          return outputs.codes.code(i) == oracle::encode(contract.out, quotient * gain,
                                                         Rounding::nearest_even,
                                                         Overflow::saturate);
        };
        most = std::max(most, std::abs(quotient));
        return is(1) || is(1 + 0x1p-22) || is(1 - 0x1p-22);
      });
      if (!rounded || most < largest(contract.out) / 2 || most > largest(contract.out) * 2)
        return false;
    }
    return true;
  }

 private:
  [[nodiscard]] bool has_layout() const { return own_.name == "group"; }

  Key own_;
};

}  // namespace

const Operation& quant_operation(std::string_view name) {
  static const std::array<Quant, 5> operations{
      {{"quant-tensor",
        "quantizer with one scale for the tensor, static or dynamic",
        {"static", {"false", "true"}}},
       {"quant-token",
        "quantizer with a scale for each token (row)",
        {"scale_ub", {"none"}, "", true, true}},
       {"quant-group",
        "quantizer with a scale for each group along a row, such as 1x128",
        {"group", {"128", "64", "32"}, "", true}},
       {"quant-block",
        "quantizer with a scale for each square block, such as 128x128",
        {"group", {"128x128", "64x64", "32x32"}, "", true}},
       {"quant-mx", "MXFP8 quantizer, with an e8m0 scale for each 32", {"group", {"32"}}}}};
  return *std::ranges::find(operations, name, &Quant::name);
}

}  // namespace fp8check
