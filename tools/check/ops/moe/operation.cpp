// The block-scaled fused mixture of experts.
#include <fmt/format.h>

#include "core/contract.h"
#include "core/tensors.h"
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
  MoeOperation()
      : Operation({"moe",
                   "fused mixture of experts with 128x128 FP8 weights",
                   {3, 128, 128, 2, 2},
                   moe_fault_model}) {}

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

  [[nodiscard]] Signature signature_for(const Case& contract) const override {
    const Dtype x = dtype_key(contract, "x_dtype");
    const Dtype w = dtype_key(contract, "w_dtype");
    const Axis h_blocks = Axis("H") / kMoeBlock;
    const Axis i_blocks = Axis("I") / kMoeBlock;
    return {.dimensions = {{"M", 70, 16384, "token"},
                           {.name = "H",
                            .small = 256,
                            .production = 8192,
                            .label = "channel",
                            .may_be_empty = false,
                            .multiple = kMoeBlock},
                           {.name = "I",
                            .small = 256,
                            .production = 16384,
                            .may_be_empty = false,
                            .multiple = kMoeBlock},
                           {"E", 3, 512},
                           {.name = "topk", .small = 2, .production = 10, .at_most = "E"}},
            .tensors = {{"x", {x}, {"M", "H"}, kStrided},
                        {"w1", {w}, {"E", 2 * Axis("I"), "H"}},
                        {"w2", {w}, {"E", "H", "I"}},
                        {"w1_scale", float_dtypes(), {"E", 2 * i_blocks, h_blocks}},
                        {"w2_scale", float_dtypes(), {"E", h_blocks, i_blocks}},
                        {"topk_ids", index_dtypes(), {"M", "topk"}},
                        {"topk_weights", float_dtypes(), {"M", "topk"}},
                        {"out", {x}, {"M", "H"}}},
            .work_dimensions = {"M", "topk", "H", "I"},
            .work_factor = 3,
            .units = UnitUse::bounded};
  }

  [[nodiscard]] CaseSize size_of_case(const Case& inputs) const override {
    CaseSize size = Operation::size_of_case(inputs);
    check_ids(inputs.tensors.at("topk_ids"), signature().length_in(size.lengths, "E"));
    return size;
  }

  // Only experts that no token takes can go.
  [[nodiscard]] std::optional<Case> crop(const Case& inputs, const Slice& slice) const override {
    std::optional<Case> part = Operation::crop(inputs, slice);
    if (!part || slice.dimension != "E") return part;
    Tensor& ids = part->tensors.at("topk_ids");
    std::vector<int64_t> renumbered = integers_in(ids);
    for (int64_t& id : renumbered) {
      id -= slice.first;
      if (id < 0 || id >= slice.length) return std::nullopt;
    }
    ids = integer_tensor(ids.dtype(), ids.shape(), renumbered);
    return part;
  }

  [[nodiscard]] ProbeTable probes(const Plan& plan) const override { return moe_probes(plan); }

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
