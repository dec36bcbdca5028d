// The probes of bmm and linear, which are made from a8w8's.
#include <cmath>

#include "core/covering_probes.h"
#include "core/random_data.h"
#include "numerics/format_traits.h"
#include "ops/linear/operation.h"

namespace fp8check {
namespace {

// The scales of `a`, moved to where they stay above the recipes' floors, and x within its format.
Tensor usual_scales(const Case& made) {
  Tensor scales = made.tensors.at("a_scale");
  const Dtype dtype = dtype_key(made, "x_dtype");
  const double range = quantizers_of(made).front().range();
  const int least = dtype == Dtype::f16 ? -10 : -17;
  const int most =
      dtype == Dtype::f16 || key_is(made, "dequantize", "f16") ? 14 - exponent_of(range) : 64;
  for (int64_t i = 0; i < scales.size(); ++i) {
    const double scale = std::isnormal(scales.value(i)) ? std::abs(scales.value(i)) : 1;
    const int exponent = exponent_of(scale);
    scales.set_value(i, scale * pow2(std::clamp(exponent, least, most) - exponent));
  }
  return scales;
}

// Replaces `a` and its scales by an x that the recipe turns back into its codes, under `scales`.
// For that, each row has the largest code in one column, where the weights are zero.
void unquantize(Case& made, const Tensor& scales, Random random) {
  const Tensor a = made.tensors.extract("a").mapped();
  made.tensors.erase("a_scale");
  const Dtype dtype = dtype_key(made, "x_dtype");
  const bool is_static = key_is(made, "quant", "static");
  const int64_t k = a.shape()[1];
  const double range = quantizers_of(made).front().range();
  const int64_t anchor = k > 1 && has_codes(made) && !is_static ? random.below(k - 1) : -1;
  const auto scaled = [&](double code, int64_t row) {
    return code * scales.value(scales.size() == 1 ? 0 : row);
  };
  Tensor x = scaled_codes(a, dtype, scaled);
  for (int64_t i = anchor; i >= 0 && i < x.size(); i += k) x.set_value(i, scaled(range, i / k));
  Tensor& b = made.tensors.at("b");
  for (int64_t i = anchor; i >= 0 && i < b.size(); i += k) b.set_code(i, 0);
  made.tensors["x"] = x;
  if (is_static) made.tensors["scale"] = scales;
}

// Activations that are on no grid. Some of them saturate a static scale.
void add_activations(Case& made, const Shape& shape, Random random) {
  made.tensors["x"] = random_activations(dtype_key(made, "x_dtype"), shape[0], shape[2], random);
  if (!made.tensors.contains("scale")) return;
  const double scale = (2.5 + random.uniform()) / quantizers_of(made).front().range();
  made.tensors.at("scale").set_value(0, scale);
}

// Each output shows one of x's codes. The first row's amax is in its last element, and the second
// row is zero.
void pick_codes(Case& made, const Shape& shape, Random random) {
  add_activations(made, shape, random.fork(0));
  const int64_t k = shape[2];
  Tensor& x = made.tensors.at("x");
  x.set_value(k - 1, 100 + 100 * random.uniform());
  for (int64_t i = k; i < 2 * k && shape[0] > 2; ++i) x.set_value(i, 0);
  Tensor& b = made.tensors.at("b") = Tensor(made.tensors.at("b").dtype(), {shape[1], k});
  for (int64_t row = 0; row < shape[1]; ++row) {
    const int64_t column = row == 0 ? k - 1 : random.below(k);
    b.set_value(row * k + column, random.sign());
  }
  Tensor& scales = made.tensors.at("b_scale");
  for (int64_t i = 0; i < scales.size(); ++i) scales.set_value(i, pow2(random.between(-2, 2)));
}

// The same, where x lies on and beside the ties of its codes.
void pick_ties(Case& made, const Shape& shape, Random random) {
  pick_codes(made, shape, random.fork(0));
  made.tensors["x"] =
      tied_activations(dtype_key(made, "x_dtype"), quantizers_of(made).front(),
                       {shape[0], shape[2]}, shape[2], shape[2] - 1, random.fork(1));
  if (made.tensors.contains("scale")) made.tensors.at("scale").set_value(0, kTieScale);
}

// The exponents of the scales of x, by row, and of those of the weights.
struct ScaleExponents {
  std::vector<int> of_x;
  int of_b;
};

// Each pair leaves every scaled sum, and the product of the two scales, a normal f32.
std::vector<ScaleExponents> far_exponents(const Case& contract) {
  if (key_is(contract, "dequantize", "f16")) return {{{6}, -8}, {{-8}, 6}};
  if (key_is(contract, "x_dtype", "f16")) return {{{6}, -16}, {{-15}, 5}};
  const int middle = key_is(contract, "out_dtype", "f16") ? -10 : 0;  // of the product
  std::vector<ScaleExponents> all{{{96}, middle - 96}};
  int least = -100;
  const float floor = quantizers_of(contract).front().scaling({}).scale;
  if (floor > 0 && has_codes(contract) && !key_is(contract, "quant", "static")) {
    // Just under the recipe's floor, and then just over it. Beside those last tokens come some far
    // under it, and some at which F / amax overflows.
    all.push_back({{exponent_of(floor) - 1}, middle - exponent_of(floor)});
    least = exponent_of(floor) + 1;
  }
  all.push_back({{least}, middle - least - 4});
  if (floor > 0 && key_is(contract, "quant", "token")) all.back().of_x = {least, least - 30, -132};
  if (middle == 0) all.insert(all.end(), {{{least}, -96 - least}, {{44}, 44}});
  return all;
}

// For a case of a8w8 whose scales are powers of two.
void move_scales(Case& made, const ScaleExponents& exponents, Random random) {
  const auto set = [](Tensor& scales, const std::vector<int>& cycle) {
    for (int64_t i = 0; i < scales.size(); ++i) scales.set_value(i, pow2(cycle[i % cycle.size()]));
  };
  Tensor scales(Dtype::f32, made.tensors.at("a_scale").shape());
  set(scales, exponents.of_x);
  set(made.tensors.at("b_scale"), {exponents.of_b});
  if (made.tensors.contains("bias")) {
    Tensor& bias = made.tensors.at("bias");
    bias = Tensor(bias.dtype(), bias.shape());
  }
  unquantize(made, scales, random);
}

// The table with the probes at each shape replaced by those that `derive` gives for them.
ProbeTable derived(ProbeTable table, const std::function<Probes(Probes)>& derive) {
  const auto wrap = [&](auto& make) {
    if (!make) return;
    make = [derive, make](const auto&... arguments) { return derive(make(arguments...)); };
  };
  for (ProbeGroup& group : table.groups) wrap(group.at);
  wrap(table.for_weight);
  wrap(table.covering.at);
  return table;
}

}  // namespace

ProbeTable bmm_probes(const Plan& plan) {
  Plan inner = plan;
  inner.blank.kernel = "a8w8";
  // Probes for an f16 output keep their values within f16's range.
  const bool short_range =
      key_is(plan.blank, "dequantize", "f16") || key_is(plan.blank, "x_dtype", "f16");
  if (short_range) inner.blank.keys["out_dtype"] = "f16";
  // A scale that is rounded on its way would leave the output's range.
  const bool rounds_scales = plan.blank.kernel == "linear" || dequantizes(plan.blank);
  const bool takes_ends = !(rounds_scales && key_is(inner.blank, "out_dtype", "f16"));
  const auto blank = std::make_shared<const Case>(inner.blank);
  return derived(find_operation("a8w8").probes(inner), [=](Probes probes) {
    std::erase_if(probes, [&](const Probe& probe) {
      return (short_range && probe.kind == "scale-range") ||
             (!takes_ends && probe.kind == "scale-ends") ||
             (rounds_scales && (probe.kind == "output-range" || probe.kind == "subnormal-outputs"));
    });
    for (Probe& probe : probes) {
      probe.fill = [blank, fill = probe.fill](Case& made, Random random) {
        Case gemm = *blank;
        fill(gemm, random);
        made.tensors = gemm.tensors;
        made.notes = gemm.notes;
        if (made.keys.contains("batched")) made.keys["batched"] = gemm.keys.at("batched");
      };
    }
    return probes;
  });
}

ProbeTable linear_probes(const Plan& plan) {
  Plan inner = plan;
  inner.blank = with_product_keys(plan.blank);
  const bool quantizes = has_codes(plan.blank);
  const std::vector<ScaleExponents> ranges = far_exponents(plan.blank);
  ProbeTable table = derived(bmm_probes(inner), [=](const Probes& of_product) {
    Probes probes;
    const auto add = [&](const std::string& kind, const Probe& probe,
                         const decltype(Probe::fill)& change) {
      probes.push_back(probe);
      probes.back().kind = kind;
      probes.back().fill = [fill = probe.fill, change](Case& made, Random random) {
        fill(made, random);
        change(made, random);
      };
    };
    for (const Probe& probe : of_product) {
      const auto add_with = [&](const std::string& kind,
                                void (*then)(Case&, const Shape&, Random)) {
        add(kind, probe, [then, shape = probe.shape](Case& made, Random random) {
          unquantize(made, usual_scales(made), random.fork(1000));
          if (then != nullptr) then(made, shape, random.fork(1001));
        });
      };
      const bool real = probe.kind == "realistic" || probe.kind == "checkpoint";
      if (probe.kind != "scale-range") add_with(probe.kind, real ? add_activations : nullptr);
      if (probe.kind == "codes-a") add_with("quantizer", pick_codes);
      if (probe.kind == "codes-a" && quantizes) add_with("quantizer-ties", pick_ties);
    }
    const auto positions = std::ranges::find(of_product, "positions", &Probe::kind);
    if (positions == of_product.end()) return probes;
    for (const ScaleExponents& exponents : ranges) {
      add("scale-range", *positions, [exponents](Case& made, Random random) {
        move_scales(made, exponents, random.fork(1000));
      });
    }
    return probes;
  });
  table.covering.exempt.push_back({{{kPastGridLimit, 128, 128}}});
  table.covering.thorough_cap = 0x1p28;
  return table;
}

}  // namespace fp8check
