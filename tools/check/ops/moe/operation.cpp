// The block-scaled fused mixture of experts.
#include <fmt/format.h>

#include "core/contract.h"
#include "judge/comparison.h"
#include "layer/moe.h"
#include "numerics/format_traits.h"
#include "ops/gemm/reference.h"
#include "ops/moe/faults.h"
#include "ops/moe/oracle.h"
#include "ops/moe/probes.h"
#include "ops/moe/tensors.h"

namespace fp8check {
namespace {

void check_ids(const Tensor& ids, int64_t experts) {
  for (int64_t i = 0; i < ids.size(); ++i) {
    if (ids.value(i) >= 0 && ids.value(i) < static_cast<double>(experts)) continue;
    throw Error(fmt::format("topk_ids{} is {}, but there are {} experts",
                            to_string(index_in(ids.shape(), i)), ids.value(i), experts));
  }
}

// The layer on the arch's default schedule, which `how` then describes.
std::vector<MoeElement> by_default_schedule(const Case& inputs, std::string& how) {
  const Unit unit = default_unit(moe_product_contract(inputs));
  return moe(layer_of(inputs), [&](const Gemm& gemm) {
    Tensor sums(Dtype::f32, {gemm.m(), gemm.n()});
    how = compute_gemm(gemm, unit, sums);
    std::vector<ProductSum> points;
    points.reserve(sums.size());
    for (int64_t i = 0; i < sums.size(); ++i) points.push_back({{sums.value(i)}});
    return points;
  });
}

// The worst case is far above real noise, so each token's errors are also tested together.
struct TokenErrors {
  double error = 0, noise = 0, signal = 0;  // sums of squares

  void add(const MoeElement& element, double got) {
    if (!std::isfinite(element.out.high - element.out.low + element.noise + got)) return;
    const double value = element.out.value;
    const double allowed = element.noise + std::abs(value) / 64;  // a unit that cuts has a bias
    error += (got - value) * (got - value);
    noise += allowed * allowed;
    signal += value * value;
  }
};

class MoeOperation final : public Operation {
 public:
  [[nodiscard]] std::string name() const override { return "moe"; }
  [[nodiscard]] std::string summary() const override {
    return "fused mixture of experts with 128x128 FP8 weights";
  }
  [[nodiscard]] Names dimensions() const override { return {"M", "H", "I", "E", "topk"}; }
  [[nodiscard]] Names inputs() const override {
    return {"x", "w1", "w2", "w1_scale", "w2_scale", "topk_ids", "topk_weights"};
  }

  [[nodiscard]] std::vector<Key> keys(const Arch& arch) const override {
    return {{"x_dtype", {"bf16", "f16"}, "x"},
            {"w_dtype", dtype_choices(arch.e4m3, {Dtype::e4m3fn, Dtype::e4m3fnuz}), "w1"},
            {"recipe",
             {"vllm-cuda", "vllm-triton", "vllm-cuda-ue8m0", "vllm-triton-ue8m0", "sglang-cuda",
              "sglang-triton", "aiter-hip", "aiter-triton-fused", "deepgemm", "deepgemm-ue8m0"}},
            {"weight_at", {"output", "input"}},
            {"unit", {"any"}},
            {"deterministic", {"true", "false"}}};
  }

  [[nodiscard]] std::map<std::string, TensorSpec> outputs(const Case& inputs) const override {
    const Tensor& x = tensor_of(inputs, "x");
    const Shape& w2 = tensor_of(inputs, "w2").shape();
    const Shape& ids = tensor_of(inputs, "topk_ids").shape();
    if (x.shape().size() != 2 || w2.size() != 3 || ids.size() != 2) {
      throw Error(
          fmt::format("tensors 'x', 'w2' and 'topk_ids' must be [M,H], [E,H,I] and [M,topk], but "
                      "are {}, {} and {}",
                      to_string(x.shape()), to_string(w2), to_string(ids)));
    }
    const int64_t experts = w2[0];
    const int64_t hidden = x.shape()[1];
    check_moe_widths(hidden, w2[2]);
    const std::vector floats{Dtype::f32, Dtype::bf16, Dtype::f16};
    const std::string because = fmt::format("for E, H, I = {}, {}, {}", experts, hidden, w2[2]);
    const auto expect_weights = [&](const std::string& name, int64_t rows, int64_t k) {
      expect_tensor(inputs, name, {dtype_key(inputs, "w_dtype")}, {experts, rows, k}, because);
      expect_tensor(inputs, name + "_scale", floats, {experts, rows / kMoeBlock, k / kMoeBlock},
                    because);
    };
    expect_weights("w1", 2 * w2[2], hidden);
    expect_weights("w2", hidden, w2[2]);
    const Shape routes{x.shape()[0], ids[1]};
    expect_tensor(inputs, "topk_weights", floats, routes, "for M and topk");
    check_ids(expect_tensor(inputs, "topk_ids", {Dtype::int32, Dtype::int64}, routes, "for M"),
              experts);
    return {{"out", {x.dtype(), x.shape()}}};
  }

  [[nodiscard]] Names stridable(const Case& /*inputs*/) const override { return {"x"}; }
  [[nodiscard]] int64_t multiply_adds(const Case& inputs) const override {
    const Shape& w2 = inputs.tensors.at("w2").shape();
    return inputs.tensors.at("topk_ids").size() * 3 * w2[1] * w2[2];
  }
  [[nodiscard]] std::vector<Probe> probes(const Plan& plan) const override {
    return moe_probes(plan);
  }

  std::string reference(Case& filled) const override {
    std::string schedule = "no product";
    const auto elements = by_default_schedule(filled, schedule);
    Tensor& out = filled.tensors.at("out");
    for (int64_t i = 0; i < out.size(); ++i) {
      const double value = elements[i].out.value;
      out.set_value(i, std::isnan(value) ? NAN : value);  // one NaN, on every CPU
    }
    return schedule + ", with recipe " + filled.keys.at("recipe");
  }

  [[nodiscard]] Verdict judge(const Case& judged) const override {
    const Tensor& out = judged.tensors.at("out");
    const std::vector<MoeElement> elements = moe(layer_of(judged), legal_sums);
    Comparison comparison("out", out);
    std::vector<TokenErrors> tokens(out.shape()[0]);
    int64_t free = 0;
    for (int64_t i = 0; i < out.size(); ++i) {
      const Interval& interval = elements[i].out;
      const AllowedCodes allowed = codes_of(out.dtype(), interval);
      comparison.add(i, allowed);
      comparison.note_limit(allowed);
      tokens[i / out.shape()[1]].add(elements[i], out.value(i));
      free += interval.low == interval.high ? 0 : 1;
    }
    for (const TokenErrors& token : tokens) {
      if (token.signal > 0) comparison.note_gain_limit(std::sqrt(token.noise / token.signal));
    }
    if (std::ranges::any_of(tokens, [](const auto& token) { return token.signal > token.noise; })) {
      comparison.mark_informative();
    }
    Verdict verdict = comparison.verdict(free == 0 ? Method::exact : Method::bound);
    const auto noisy =
        std::ranges::find_if(tokens, [](const auto& token) { return token.error > token.noise; });
    if (noisy != tokens.end()) {
      add_failure(verdict,
                  fmt::format("token {} has {:.3g} times the RMS error that its roundings explain",
                              noisy - tokens.begin(), std::sqrt(noisy->error / noisy->noise)));
    }
    for (int64_t i = 0; noisy != tokens.end() && verdict.wrong == 0 && i < out.size(); ++i) {
      const TokenErrors& token = tokens[i / out.shape()[1]];
      verdict.maps.front().wrong.push_back(token.error > token.noise);
    }
    if (free > 0) {
      verdict.notes.push_back(fmt::format("{} elements have more than one legal code", free));
    }
    return verdict;
  }

  [[nodiscard]] const FaultModel& faults() const override { return moe_fault_model(); }
  [[nodiscard]] Names axes(const Case& /*judged*/, const std::string& /*output*/) const override {
    return {"token", "channel"};
  }
  [[nodiscard]] Shape lengths(const Case& inputs) const override { return moe_lengths(inputs); }
  [[nodiscard]] std::optional<Case> cropped(const Case& inputs, size_t axis, int64_t first,
                                            int64_t length) const override {
    return cropped_moe(inputs, axis, first, length);
  }

  [[nodiscard]] Shape golden_shape() const override { return {3, 128, 128, 2, 2}; }

  [[nodiscard]] bool agrees_with_oracle(const Case& computed) const override {
    return moe_agrees_with_oracle(computed);
  }
};

}  // namespace

const Operation& moe_operation() {
  static const MoeOperation operation;
  return operation;
}

}  // namespace fp8check
