#include "ops/linear/probes.h"

#include <cmath>

#include "core/contract.h"
#include "core/random_data.h"
#include "numerics/format_traits.h"
#include "ops/linear/lowering.h"

namespace fp8check {
namespace {

bool has_f16(const Case& contract, const char* key) {
  return contract.keys.contains(key) && contract.keys.at(key) == "f16";
}

// Replaces `a` and its scales by an x that the recipe turns back into them. For that, each row has
// the largest code in one column, where the weights are zero.
void unquantize(Case& made, Random random) {
  const Tensor a = made.tensors.extract("a").mapped();
  Tensor scales = made.tensors.extract("a_scale").mapped();
  const Dtype dtype = dtype_key(made, "x_dtype");
  const std::string& quant = made.keys.at("quant");
  const int64_t k = a.shape()[1];
  const double range = quantizers_of(made).front().range();
  // Scales stay above the recipes' floors, and x within its format.
  const int least = dtype == Dtype::f16 ? -10 : -17;
  const int most =
      dtype == Dtype::f16 || has_f16(made, "dequantize") ? 14 - exponent_of(range) : 64;
  Tensor x(dtype, a.shape());
  const int64_t anchor =
      k > 1 && (quant == "token" || quant == "tensor") ? random.below(k - 1) : -1;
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
  if (quant == "static") made.tensors["scale"] = scales;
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

}  // namespace

std::vector<Probe> bmm_probes(const Plan& plan) {
  Plan inner = plan;
  inner.blank.kernel = "a8w8";
  // Probes for an f16 output keep their values within f16's range.
  const bool short_range = has_f16(plan.blank, "dequantize") || has_f16(plan.blank, "x_dtype");
  if (short_range) inner.blank.keys["out_dtype"] = "f16";
  std::vector<Probe> probes = find_operation("a8w8").probes(inner);
  // A scale that is rounded on its way would leave the output's range.
  const bool rounds_scales =
      plan.blank.kernel == "linear" || plan.blank.keys.at("dequantize") != "none";
  std::erase_if(probes, [&](const Probe& p) {
    return (short_range && p.kind == "scale-range") ||
           (rounds_scales && (p.kind == "output-range" || p.kind == "subnormal-outputs"));
  });
  for (Probe& probe : probes) {
    probe.fill = [blank = inner.blank, fill = std::move(probe.fill)](Case& made, Random random) {
      Case gemm = blank;
      fill(gemm, random);
      made.tensors = gemm.tensors;
      made.notes = gemm.notes;
      if (made.keys.contains("batched")) made.keys["batched"] = gemm.keys.at("batched");
    };
  }
  return probes;
}

std::vector<Probe> linear_probes(const Plan& plan) {
  Plan inner = plan;
  inner.blank = with_product_keys(plan.blank);
  std::vector<Probe> probes;
  for (const Probe& probe : bmm_probes(inner)) {
    const auto add = [&](const std::string& kind, void (*change)(Case&, const Shape&, Random)) {
      probes.push_back({kind, probe.shape, [probe, change](Case& made, Random random) {
                          probe.fill(made, random);
                          unquantize(made, random.fork(1000));
                          if (change != nullptr) change(made, probe.shape, random.fork(1001));
                        }});
    };
    const bool real = probe.kind == "realistic" || probe.kind == "checkpoint";
    if (probe.kind != "scale-range") add(probe.kind, real ? add_activations : nullptr);
    if (probe.kind != "codes-a") continue;
    add("quantizer", pick_codes);
    if (has_codes(plan.blank)) add("quantizer-ties", pick_ties);
  }
  return probes;
}

}  // namespace fp8check
