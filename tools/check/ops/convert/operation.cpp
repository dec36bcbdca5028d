// A cast of each element, as the arch's convert instruction makes it.
#include "ops/convert/operation.h"

#include <fmt/format.h>

#include "fast/cast.h"
#include "ops/quant/judge.h"
#include "oracle/oracle.h"

namespace fp8check {
namespace {

// Calls body(first, end) for parts of [0, count), in parallel.
void in_parts(int64_t count, const std::function<void(int64_t, int64_t)>& body) {
  constexpr int64_t kPart = 1 << 14;
  fast::parallel_for(ceil_div(count, kPart),
                     [&](int64_t i) { body(i * kPart, std::min((i + 1) * kPart, count)); });
}

class Convert final : public Operation {
 public:
  Convert()
      : Operation({"convert",
                   "elementwise cast to or from FP8, or from e4m3fn to e4m3fnuz",
                   {4, 256},
                   convert_fault_model}) {}

  [[nodiscard]] std::vector<Key> keys(const Arch& arch) const override {
    std::vector<Dtype> to = fp8_dtypes();
    to.insert(to.end(), {Dtype::f32, Dtype::bf16, Dtype::f16});
    std::vector<Dtype> from = to;
    from.push_back(Dtype::e8m0);
    return {{"x_dtype", dtype_choices(Dtype::f32, from), "x"},
            {"out_dtype", dtype_choices(arch.e4m3, to), "out"},
            {"saturate", {"false", "true"}},
            {.name = "with_scale", .choices = {"false", "true"}, .optional = true}};
  }

  void infer_keys(Case& partial) const override {
    const Arch& arch = arch_of(partial);
    const std::string& to = partial.keys.try_emplace("out_dtype", name_of(arch.e4m3)).first->second;
    if (converter_of(arch, parse_dtype(to)).saturates) partial.keys.try_emplace("saturate", "true");
  }

  [[nodiscard]] Signature signature_for(const Case& contract) const override {
    const Conversion conversion = conversion_of(contract);
    if (flag_key(contract, "with_scale") && !conversion.keeps_bytes()) {
      throw Error("only a conversion from e4m3fn to e4m3fnuz takes a scale");
    }
    // `x` may also be a vector or a scalar, and its scales are doubled whatever their shape.
    std::vector<Axis> axes{"B", "M", "K"};
    if (const std::optional<Shape> x = given_shape(contract, "x"); x && x->size() < 2) {
      axes.assign(x->size(), "K");
    }
    const auto scale = contract.tensors.find("scale");
    const Dtype scale_dtype = scale == contract.tensors.end() ? Dtype::f32 : scale->second.dtype();
    const KeyValue scaled{"with_scale", "true"};
    return {
        .dimensions = {batch_dimension(), {"M", 70, 16384}, {"K", 420, 32768}},
        .tensors = {{"x", {conversion.from}, axes, kStrided},
                    {"scale", float_dtypes(), axes_as_given(contract, "scale"), false, scaled},
                    {"out", {conversion.to}, axes},
                    {"out_scale", {scale_dtype}, axes_as_given(contract, "scale"), false, scaled}}};
  }

  [[nodiscard]] ProbeTable probes(const Plan& plan) const override { return convert_probes(plan); }

  std::string reference(Case& filled) const override {
    const Conversion conversion = conversion_of(filled);
    const Tensor& x = filled.tensors.at("x");
    Tensor& out = filled.tensors.at("out");
    if (conversion.keeps_bytes()) {
      in_parts(x.size(), [&](int64_t first, int64_t end) {
        for (int64_t i = first; i < end; ++i) out.set_code(i, conversion.code(x.code(i)));
      });
    } else {
      out = fast::cast(x, conversion.to, Rounding::nearest_even,
                       [&](double value) { return conversion.code_of_value(value); });
    }
    rescale(filled, 2);
    if (conversion.keeps_bytes()) return "the same bytes without -0, under twice the scale";
    return fmt::format("nearest even ({})", name_of(conversion.converter.evidence));
  }

  [[nodiscard]] Verdict judge(const Case& judged) const override {
    const Conversion conversion = conversion_of(judged);
    const Tensor& x = judged.tensors.at("x");
    const Tensor& out = judged.tensors.at("out");
    Comparison codes("out", out);
    in_parts(x.size(), [&](int64_t first, int64_t end) {
      Comparison part = codes.part();
      for (int64_t i = first; i < end; ++i) {
        compare_code(part, i, conversion.to, out.code(i), conversion.legal_codes(x.code(i)));
      }
      codes.merge(part);
    });
    std::vector<Verdict> parts{codes.verdict(Method::exact)};
    if (flag_key(judged, "with_scale")) {
      const Tensor& scale = judged.tensors.at("scale");
      Comparison scales("out_scale", judged.tensors.at("out_scale"));
      for (int64_t i = 0; i < scale.size(); ++i)
        scales.add(i, {nearest_code(scale.dtype(), 2 * scale.value(i))});
      parts.push_back(scales.verdict(Method::exact));
    }
    Verdict verdict = combine(parts);
    verdict.evidence = name_of(conversion.converter.evidence);
    return verdict;
  }

  [[nodiscard]] bool agrees_with_oracle(const Case& computed) const override {
    const Conversion conversion = conversion_of(computed);
    const Tensor& x = computed.tensors.at("x");
    for (int64_t i = 0; i < x.size(); ++i) {
      const uint32_t code = oracle::encode(
          conversion.to, oracle::decode(conversion.from, x.code(i)), Rounding::nearest_even,
          conversion.saturate ? Overflow::saturate : Overflow::ieee);
      if (ulp_distance(conversion.to, code, computed.tensors.at("out").code(i)) > 0) return false;
    }
    return true;
  }
};

}  // namespace

Conversion conversion_of(const Case& contract) {
  const Dtype to = dtype_key(contract, "out_dtype");
  return {converter_of(arch_of(contract), to), dtype_key(contract, "x_dtype"), to,
          flag_key(contract, "saturate")};
}

void rescale(Case& filled, double factor) {
  if (!filled.tensors.contains("out_scale")) return;
  const Tensor& scale = filled.tensors.at("scale");
  Tensor& out = filled.tensors.at("out_scale");
  for (int64_t i = 0; i < scale.size(); ++i) out.set_value(i, factor * scale.value(i));
}

const Operation& convert_operation() {
  static const Convert operation;
  return operation;
}

}  // namespace fp8check
