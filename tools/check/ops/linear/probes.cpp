// The probes of bmm and linear, which are made from a8w8's.
#include <cmath>

#include "core/random_data.h"
#include "numerics/format_traits.h"
#include "ops/linear/operation.h"

namespace fp8check {
namespace {

// Replaces `a` and its scales by an x that the recipe turns back into them. For that, each row has
// the largest code in one column, where the weights are zero.
void unquantize(Case& made, Random random) {
  const Tensor a = made.tensors.extract("a").mapped();
  Tensor scales = made.tensors.extract("a_scale").mapped();
  const Dtype dtype = dtype_key(made, "x_dtype");
  const bool is_static = key_is(made, "quant", "static");
  const int64_t k = a.shape()[1];
  const double range = quantizers_of(made).front().range();
  // Scales stay above the recipes' floors, and x within its format.
  const int least = dtype == Dtype::f16 ? -10 : -17;
  const int most =
      dtype == Dtype::f16 || key_is(made, "dequantize", "f16") ? 14 - exponent_of(range) : 64;
  Tensor x(dtype, a.shape());
  const int64_t anchor = k > 1 && has_codes(made) && !is_static ? random.below(k - 1) : -1;
  for (int64_t i = 0; i < scales.size(); ++i) {
    const double scale = std::isnormal(scales.value(i)) ? std::abs(scales.value(i)) : 1;
    const int exponent = exponent_of(scale);
    scales.set_value(i, scale * pow2(std::clamp(exponent, least, most) - exponent));
  }
  for (int64_t i = 0; i < x.size(); ++i) {
    const double code = i % k == anchor ? range : a.value(i);
    x.set_value(i, code * scales.value(scales.size() == 1 ? 0 : i / k));
  }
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

// The table with each of its probes replaced by those that `derive` gives.
ProbeTable derived(ProbeTable table, const std::function<Probes(const Probe&)>& derive) {
  const auto wrap = [&](auto& make) {
    make = [derive, make](const auto&... arguments) {
      Probes all;
      for (const Probe& probe : make(arguments...))
        std::ranges::move(derive(probe), std::back_inserter(all));
      return all;
    };
  };
  for (ProbeGroup& group : table.groups) wrap(group.at);
  wrap(table.for_weight);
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
  const auto blank = std::make_shared<const Case>(inner.blank);
  return derived(find_operation("a8w8").probes(inner), [=](const Probe& probe) -> Probes {
    if ((short_range && probe.kind == "scale-range") ||
        (rounds_scales && (probe.kind == "output-range" || probe.kind == "subnormal-outputs"))) {
      return {};
    }
    return {{probe.kind, probe.shape, [blank, fill = probe.fill](Case& made, Random random) {
               Case gemm = *blank;
               fill(gemm, random);
               made.tensors = gemm.tensors;
               made.notes = gemm.notes;
               if (made.keys.contains("batched")) made.keys["batched"] = gemm.keys.at("batched");
             }}};
  });
}

ProbeTable linear_probes(const Plan& plan) {
  Plan inner = plan;
  inner.blank = with_product_keys(plan.blank);
  return derived(bmm_probes(inner), [quantizes = has_codes(plan.blank)](const Probe& probe) {
    Probes probes;
    const auto add = [&](const std::string& kind, void (*change)(Case&, const Shape&, Random)) {
      probes.push_back({kind, probe.shape, [probe, change](Case& made, Random random) {
                          probe.fill(made, random);
                          unquantize(made, random.fork(1000));
                          if (change != nullptr) change(made, probe.shape, random.fork(1001));
                        }});
    };
    const bool real = probe.kind == "realistic" || probe.kind == "checkpoint";
    if (probe.kind != "scale-range") add(probe.kind, real ? add_activations : nullptr);
    if (probe.kind == "codes-a") add("quantizer", pick_codes);
    if (probe.kind == "codes-a" && quantizes) add("quantizer-ties", pick_ties);
    return probes;
  });
}

}  // namespace fp8check
