// The quantizers: x [M,K] becomes FP8 codes, with one scale for each tensor, token, group or block.
#include <fmt/format.h>

#include <cmath>

#include "core/contract.h"
#include "core/tensors.h"
#include "fast/quantizer.h"
#include "numerics/format_traits.h"
#include "ops/quant/diagnosis.h"
#include "ops/quant/judge.h"
#include "ops/quant/mutants.h"
#include "ops/quant/probes.h"
#include "oracle/oracle.h"

namespace fp8check {
namespace {

Blocks blocks_of(const QuantContract& setting, const Case& inputs) {
  const Shape& x = tensor_of(inputs, "x").shape();
  if (x.size() != 2) throw Error(fmt::format("tensor 'x' must be [M,K], but is {}", to_string(x)));
  return setting.blocks(x[0], x[1]);
}

class Quant final : public Operation {
 public:
  // `own` is the key that tells it from the others.
  Quant(std::string name, std::string summary, Key own)
      : name_(std::move(name)), summary_(std::move(summary)), own_(std::move(own)) {}

  [[nodiscard]] std::string name() const override { return name_; }
  [[nodiscard]] std::string summary() const override { return summary_; }
  [[nodiscard]] Names dimensions() const override { return {"M", "K"}; }
  [[nodiscard]] Names inputs() const override {
    return own_.name == "static" ? Names{"x", "scale"} : Names{"x"};
  }

  [[nodiscard]] std::vector<Key> keys(const Arch& arch) const override {
    std::vector<Dtype> scales{Dtype::f32, Dtype::e8m0, Dtype::uint8};
    if (has_layout()) scales.push_back(Dtype::int32);
    std::vector<Key> keys{
        recipe_key(),
        {"x_dtype", {"bf16", "f16", "f32"}, "x"},
        {"out_dtype", dtype_choices(arch.e4m3, fp8_dtypes()), "out"},
        {"out_scale_dtype", dtype_choices(name_ == "quant-mx" ? Dtype::e8m0 : Dtype::f32, scales),
         "out_scale"},
        own_};
    keys.push_back({"out_scale_layout", has_layout() ? scale_layouts() : Names{"row-major"}});
    return keys;
  }

  void infer_keys(Case& partial) const override {
    if (partial.tensors.contains("scale")) partial.keys.try_emplace("static", "true");
    const auto found = partial.keys.find("out_scale_layout");
    if (found == partial.keys.end() || !needs_e8m0(parse_layout(found->second))) return;
    partial.keys.try_emplace("out_scale_dtype",
                             name_of(stored_dtype(parse_layout(found->second), Dtype::e8m0)));
  }

  void check_keys(const Case& contract) const override {
    if (!QuantContract(contract).is_static && contract.tensors.contains("scale")) {
      throw Error("there is a tensor 'scale', but static=false");
    }
  }

  [[nodiscard]] std::map<std::string, TensorSpec> outputs(const Case& inputs) const override {
    const QuantContract setting(inputs);
    const Blocks blocks = blocks_of(setting, inputs);
    std::map<std::string, TensorSpec> outputs{
        {"out", {setting.out, {blocks.rows, blocks.columns}}}};
    const auto stored = inputs.tensors.find("out_scale");
    if (setting.is_static) {
      const Tensor& scale = tensor_of(inputs, "scale");
      expect_tensor(inputs, "scale", {Dtype::f32}, scale.size() == 1 ? scale.shape() : Shape{1},
                    "for the whole tensor");
      if (stored == inputs.tensors.end()) return outputs;
    }
    Shape shape = setting.scope == Scope::tensor
                      ? Shape{1}
                      : stored_shape(setting.layout, blocks.down, blocks.across);
    // A file may give a tensor's scale as a scalar, and the tokens' as a vector.
    if (stored != inputs.tensors.end() && !has_layout() && stored->second.size() == blocks.down) {
      shape = stored->second.shape();
    }
    outputs["out_scale"] = {setting.scale_dtype, shape};
    return outputs;
  }

  void reset_padding(Case& judged) const override {
    if (!has_layout()) return;
    const QuantContract setting(judged);
    const Blocks blocks = blocks_of(setting, judged);
    Tensor& stored = judged.tensors.at("out_scale");
    stored = pack(setting.layout, unpack(setting.layout, stored, blocks.down, blocks.across));
  }

  // Libraries allocate their outputs themselves, and some take strided inputs.
  [[nodiscard]] Names stridable(const Case& /*inputs*/) const override { return {"x"}; }
  [[nodiscard]] int64_t multiply_adds(const Case& /*inputs*/) const override { return 0; }
  [[nodiscard]] std::vector<Probe> probes(const Plan& plan) const override {
    return quantizer_probes(plan);
  }

  std::string reference(Case& filled) const override {
    const QuantContract setting(filled);
    const Quantizer quantizer = setting.variants_of(setting.usual).front();
    const Blocks blocks = blocks_of(setting, filled);
    const Tensor& x = filled.tensors.at("x");
    if (setting.is_static) {
      const auto scale = static_cast<float>(filled.tensors.at("scale").value(0));
      filled.tensors.at("out") = fast::cast(x, quantizer, blocks, {quantizer.given(scale)});
    } else {
      const Operand result = fast::quantize(x, quantizer, blocks);
      Tensor& stored = filled.tensors.at("out_scale");
      Tensor scales(setting.scale_dtype == Dtype::int32 ? Dtype::e8m0 : setting.scale_dtype,
                    has_layout() ? Shape{blocks.down, blocks.across} : stored.shape());
      const bool as_they_are = scales.dtype() == Dtype::f32;
      if (as_they_are) scales = Tensor::copy_of(Dtype::f32, scales.shape(), result.scales.data());
      for (int64_t i = 0; i < scales.size() && !as_they_are; ++i) {
        scales.set_code(i, scale_code(scales.dtype(), result.scales[i]));
      }
      stored = pack(setting.layout, scales);
      filled.tensors.at("out") = result.codes;
    }
    return fmt::format("recipe {} ({})", setting.usual, name_of(quantizer.recipe().evidence));
  }

  [[nodiscard]] Verdict judge(const Case& judged) const override { return judge_quantizer(judged); }

  [[nodiscard]] const FaultModel& faults() const override { return quant_fault_model(); }

  [[nodiscard]] Names axes(const Case& /*judged*/, const std::string& output) const override {
    if (output != "out_scale") return {};
    return name_ == "quant-block" ? Names{"block row", "block column"} : Names{"row", "group"};
  }

  [[nodiscard]] Shape lengths(const Case& inputs) const override {
    return tensor_of(inputs, "x").shape();
  }

  [[nodiscard]] std::optional<Case> cropped(const Case& inputs, size_t axis, int64_t first,
                                            int64_t length) const override {
    if (!QuantContract(inputs).can_cut(lengths(inputs), axis, first, length)) return {};
    Case cut = inputs;
    cut.tensors["x"] = part_of(inputs.tensors.at("x"), static_cast<int64_t>(axis), first, length);
    return cut;
  }

  [[nodiscard]] Shape golden_shape() const override { return {3, 256}; }

  // Each block's amax is scaled to within a factor of two of F, and each code is the
  // rounded quotient, give or take the roundings of a reciprocal.
  [[nodiscard]] bool agrees_with_oracle(const Case& computed) const override {
    const QuantContract setting(computed);
    const QuantOutputs outputs(setting, computed);
    for (int64_t block = 0; block < outputs.blocks.count(); ++block) {
      const double scale = oracle::decode(outputs.scales.dtype(), outputs.scales.code(block));
      double most = 0;
      const bool rounded = outputs.all_in(block, [&](int64_t i) {
        const double quotient = oracle::decode(setting.in, outputs.x.code(i)) / scale;
        const auto is = [&](double gain) {
          return outputs.codes.code(i) == oracle::encode(setting.out, quotient * gain,
                                                         Rounding::nearest_even,
                                                         Overflow::saturate);
        };
        most = std::max(most, std::abs(quotient));
        return is(1) || is(1 + 0x1p-22) || is(1 - 0x1p-22);
      });
      if (!rounded || most < largest(setting.out) / 2 || most > largest(setting.out) * 2)
        return false;
    }
    return true;
  }

 private:
  [[nodiscard]] bool has_layout() const { return own_.name == "group"; }

  std::string name_, summary_;
  Key own_;
};

}  // namespace

const Operation& quant_operation(std::string_view name) {
  static const std::map<std::string_view, Quant> operations = [] {
    std::map<std::string_view, Quant> all;
    const auto add = [&](const char* kernel, const char* summary, const Key& own) {
      all.try_emplace(kernel, kernel, summary, own);
    };
    add("quant-tensor", "FP8 codes under one scale, static or dynamic",
        {"static", {"false", "true"}});
    add("quant-token", "FP8 codes with a scale for each row",
        {"scale_ub", {"none"}, "", true, true});
    add("quant-group", "FP8 codes with a scale for each group along a row",
        {"group", {"128", "64", "32"}, "", true});
    add("quant-block", "FP8 codes with a scale for each square block",
        {"group", {"128x128", "64x64", "32x32"}, "", true});
    add("quant-mx", "FP8 codes with an e8m0 scale for each 32 along a row", {"group", {"32"}});
    return all;
  }();
  return operations.at(name);
}

}  // namespace fp8check
