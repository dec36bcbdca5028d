// The tensors and the reference of the mixture of experts.
#include "ops/moe/operation.h"

#include <fmt/format.h>

#include "core/repeated_rows.h"
#include "judge/comparison.h"
#include "numerics/format_traits.h"
#include "oracle/layer.h"
#include "oracle/oracle.h"

namespace fp8check {
namespace {

std::vector<Operand> experts_in(const Case& inputs, const std::string& name) {
  const Tensor& codes = inputs.tensors.at(name);
  const Tensor& scales = inputs.tensors.at(name + "_scale");
  std::vector<Operand> experts;
  experts.reserve(codes.shape()[0]);
  for (int64_t id = 0; id < codes.shape()[0]; ++id) {
    experts.push_back(
        {matrix_in(codes, id), floats_of(matrix_in(scales, id)), kMoeBlock, scales.shape()[2]});
  }
  return experts;
}

void check_ids(const Tensor& ids, int64_t experts) {
  for (int64_t i = 0; i < ids.size(); ++i) {
    if (ids.value(i) >= 0 && ids.value(i) < static_cast<double>(experts)) continue;
    throw Error(fmt::format("topk_ids{} is {}, but there are {} experts",
                            to_string(index_in(ids.shape(), i)), ids.value(i), experts));
  }
}

// One token of each set, on the arch's default schedule, which `description` is then set to.
std::vector<MoeElement> by_default_schedule(const Case& inputs, const EqualRows& tokens,
                                            std::string& description) {
  const Unit unit = default_unit(moe_product_contract(inputs));
  Moe layer = with_tokens(layer_of(inputs), tokens.firsts);
  layer.roundings.sum = MoeRoundings::Sum::f32;  // an atomic sum has no one result
  const Multiply multiply = [&](const Gemm& gemm) {
    Tensor sums(Dtype::f32, {gemm.m(), gemm.n()});
    description = compute_gemm(gemm, unit, sums);
    std::vector<ProductSum> points;
    points.reserve(sums.size());
    for (int64_t i = 0; i < sums.size(); ++i) points.push_back({{sums.value(i)}});
    return points;
  };
  return moe(layer, {multiply, multiply});
}

// Whether `out` is what each token gets, one expert at a time. The inputs are finite.
// A unit's sums are not the exact ones, so they are taken from its model once the oracle has
// confirmed them. The quantizer has its own golden files.
bool moe_agrees_with_oracle(const Case& computed) {
  const Moe layer = layer_of(computed);
  const Unit unit = default_unit(moe_product_contract(computed));
  const Tensor& out = computed.tensors.at("out");
  const int64_t hidden = out.shape()[1];
  const int64_t topk = layer.ids.shape()[1];
  const MoeRoundings& form = layer.roundings;
  // To T, or else to f32.
  const auto rounded = [&](const std::vector<std::pair<double, double>>& products,
                           bool to_t = true) {
    const Dtype dtype = to_t ? out.dtype() : Dtype::f32;
    return oracle::decode(dtype, oracle::sum_of_products(dtype, products, Rounding::nearest_even));
  };
  bool agrees = true;
  const auto project = [&](const Tensor& row, const Operand& weights, size_t stage) {
    const Operand codes =
        quantize(row, layer.quantizers[stage].variants.front(), {1, row.size(), 1, kMoeBlock});
    const Gemm gemm{codes, weights, kMoeBlock, {}, {Dtype::f32}};
    Tensor sums(Dtype::f32, {1, gemm.n()});
    compute_gemm(gemm, unit, sums);
    agrees = agrees && gemm_agrees_with_oracle(gemm, unit, sums);
    return values_in(sums, 0);
  };

  for (int64_t token = 0; token < out.shape()[0]; ++token) {
    const Tensor x = part_of(layer.x, 0, token, 1);
    std::vector<std::vector<std::pair<double, double>>> terms(hidden);
    for (int64_t choice = token * topk; choice < (token + 1) * topk; ++choice) {
      const uint64_t expert = layer.ids.code(choice);
      const double weight = layer.weights.value(choice);
      std::vector<double> halves = project(x, layer.w1[expert], 0);
      for (double& half : halves)
        half = rounded({{half, layer.weights_first ? weight : 1}}, form.halves);
      const int64_t inner = std::ssize(halves) / 2;
      Tensor activations(Dtype::f32, {1, inner});
      for (int64_t j = 0; j < inner; ++j) {
        double silu = oracle::silu(halves[j]);
        if (form.activation == Rounds::each) silu = rounded({{silu, 1}});
        activations.set_value(
            j, rounded({{silu, halves[inner + j]}}, form.activation != Rounds::none));
      }
      const std::vector<double> results = project(activations, layer.w2[expert], 1);
      for (int64_t k = 0; k < hidden; ++k) {
        const double result = rounded({{results[k], 1}}, form.unweighted);
        terms[k].emplace_back(rounded({{result, layer.weights_first ? 1 : weight}}, form.weighted),
                              1);
      }
    }
    for (int64_t k = 0; k < hidden; ++k) {
      if (out.value(token * hidden + k) != rounded(terms[k])) return false;
    }
  }
  return agrees;
}

class MoeOperation final : public Operation {
 public:
  MoeOperation()
      : Operation({"moe",
                   "fused mixture of experts with 128x128 FP8 weights",
                   {3, 128, 128, 2, 2},
                   moe_fault_model}) {}

  [[nodiscard]] std::vector<Key> keys(const Arch& arch) const override { return moe_keys(arch); }

  void infer_keys(Case& partial) const override {
    if (moe_roundings(partial).sum != MoeRoundings::Sum::f32) {
      partial.keys.try_emplace("deterministic", "false");
    }
  }

  [[nodiscard]] Signature signature_for(const Case& contract) const override {
    moe_quantizers(contract);  // it throws for keys that make no sense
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

  void check_values(const Case& inputs, CaseSize& size) const override {
    check_ids(inputs.tensors.at("topk_ids"), signature().length_in(size.lengths, "E"));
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
    ids = tensor_from(ids.dtype(), ids.shape(), renumbered);
    return part;
  }

  [[nodiscard]] ProbeTable probes(const Plan& plan) const override { return moe_probes(plan); }

  std::string reference(Case& filled) const override {
    std::string schedule = "no product";
    const EqualRows tokens(token_inputs(layer_of(filled)));
    const auto elements = by_default_schedule(filled, tokens, schedule);
    Tensor& out = filled.tensors.at("out");
    Tensor distinct(out.dtype(), {std::ssize(tokens.sets), out.shape()[1]});
    for (int64_t i = 0; i < distinct.size(); ++i) {
      const double value = elements[i].out.value;
      distinct.set_value(i, std::isnan(value) ? NAN : value);  // one NaN, on every CPU
    }
    out = gather(distinct, 0, tokens.set_of);
    return schedule + ", with recipe " + filled.keys.at("recipe");
  }

  [[nodiscard]] Verdict judge(const Case& judged) const override { return judge_moe(judged); }

  [[nodiscard]] bool agrees_with_oracle(const Case& computed) const override {
    return moe_agrees_with_oracle(computed);
  }
};

}  // namespace

Moe layer_of(const Case& inputs) {
  return {inputs.tensors.at("x"),
          experts_in(inputs, "w1"),
          experts_in(inputs, "w2"),
          inputs.tensors.at("topk_ids"),
          inputs.tensors.at("topk_weights"),
          {{{moe_quantizers(inputs)}, second_quantizer(inputs)}},
          key_is(inputs, "weight_at", "input"),
          moe_roundings(inputs)};
}

std::vector<Tensor> token_inputs(const Moe& layer) { return {layer.x, layer.ids, layer.weights}; }

Moe with_tokens(Moe layer, const std::vector<int64_t>& tokens) {
  for (Tensor* rows : {&layer.x, &layer.ids, &layer.weights}) *rows = gather(*rows, 0, tokens);
  return layer;
}

Case moe_product_contract(const Case& contract, const char* out_dtype) {
  const std::string& codes = contract.keys.at("w_dtype");
  const Keys keys{{"a_dtype", codes}, {"b_dtype", codes}, {"out_dtype", out_dtype}};
  return with_complete_contract(contract_like(contract, "blockscale", keys));
}

const Operation& moe_operation() {
  static const MoeOperation operation;
  return operation;
}

}  // namespace fp8check
