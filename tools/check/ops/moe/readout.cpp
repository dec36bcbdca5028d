#include "ops/moe/readout.h"

#include <cstring>

#include "core/contract.h"
#include "numerics/format_traits.h"
#include "ops/gemm/activations.h"
#include "ops/gemm/operation.h"
#include "ops/moe/tensors.h"

namespace fp8check {
namespace {

// Probes for an f16 output keep their values within a range that every step can hold.
Case short_range_contract(const Case& contract) { return moe_product_contract(contract, "f16"); }

// The experts' matrices are stacked. In the second product, each token needs a column of x.
Shape product_shape(const Shape& shape, size_t product) {
  if (product == 0) return {shape[0], shape[3] * shape[2], shape[1]};
  return {std::min(shape[0], shape[1] / kMoeBlock * (kMoeBlock - 1)), shape[3] * shape[1],
          shape[2]};
}

// Stacked weights, with zero codes and scales of one.
Gemm blank_product(const Case& made, const Shape& shape) {
  const Case contract = short_range_contract(made);
  return gemm_operation_of(contract).blank(contract, shape);
}

// Each expert's matrix is its rows of the first part, and then those of the next.
void store_weights(Case& made, const std::string& name, int64_t experts,
                   const std::vector<Operand>& parts) {
  const int64_t k = parts[0].codes.shape()[1];
  const int64_t rows = parts[0].codes.shape()[0] / experts;
  const int64_t count = std::ssize(parts);
  Tensor codes(parts[0].codes.dtype(), {experts, count * rows, k});
  Tensor scales(Dtype::f32, {experts, count * rows / kMoeBlock, k / kMoeBlock});
  const int64_t blocks = rows / kMoeBlock * (k / kMoeBlock);
  for (int64_t i = 0; i < experts * count; ++i) {
    const Operand& part = parts[i % count];
    std::memcpy(codes.data() + i * rows * k, part.codes.data() + i / count * rows * k, rows * k);
    std::memcpy(scales.data() + i * blocks * sizeof(float), &part.scales[i / count * blocks],
                blocks * sizeof(float));
  }
  made.tensors[name] = codes;
  made.tensors[name + "_scale"] = scales;
}

void set_columns(Tensor& matrix, int64_t place, double value) {
  for (int64_t i = place; i < matrix.size(); i += kMoeBlock) matrix.set_value(i, value);
}

// Each row of w2 picks one activation.
void pick_activations(Case& made, const Shape& shape, Random& random) {
  const int64_t inner = shape[2];
  Operand down = blank_product(made, product_shape(shape, 1)).b;
  std::ranges::fill(down.scales, 1.25F);
  const int64_t start = random.below(inner);
  for (int64_t row = 0; row < shape[3] * shape[1]; ++row) {
    down.codes.set_value(row * inner + (start + row * 127) % inner, random.sign() * 0x1p-4);
  }
  store_weights(made, "w2", shape[3], {down});
}

// Given x and the rows of `up`: the gate is a constant at which the SiLU changes nothing, taken
// from the anchor of x, and each row of w2 picks one activation.
void read_out_first(Case& made, const Shape& shape, const Operand& up, int64_t anchor,
                    Random& random) {
  const int64_t hidden = shape[1];
  Operand gate = blank_product(made, product_shape(shape, 0)).b;
  for (int64_t i = anchor; i < gate.codes.size(); i += hidden) gate.codes.set_value(i, 0x1p-3);
  store_weights(made, "w1", shape[3], {gate, up});
  pick_activations(made, shape, random);
}

// Given the codes that the activations are to have: each token's x picks a column of w1 that holds
// them, under a gate of 32.
void feed_second(Case& made, const Shape& shape, const Tensor& codes, int64_t anchor) {
  const int64_t hidden = shape[1];
  const int64_t inner = shape[2];
  const int64_t distinct = codes.shape()[0];
  const auto column_of = [&](int64_t token) {
    const int64_t spread = token % distinct;
    const int64_t groups = hidden / kMoeBlock;
    return spread % groups * kMoeBlock + (anchor + 1 + spread / groups) % kMoeBlock;
  };
  Tensor& x = made.tensors.at("x");
  for (int64_t token = 0; token < shape[0]; ++token)
    x.set_value(token * hidden + column_of(token), 1);
  Operand gate = blank_product(made, product_shape(shape, 0)).b;
  Operand up = blank_product(made, product_shape(shape, 0)).b;
  std::ranges::fill(up.scales, 0x1p-5F);
  for (int64_t row = 0; row < shape[3] * inner; ++row) {
    for (int64_t token = 0; token < distinct; ++token) {
      gate.codes.set_value(row * hidden + column_of(token), 32);
      up.codes.set_code(row * hidden + column_of(token), codes.code(token * inner + row % inner));
    }
  }
  store_weights(made, "w1", shape[3], {gate, up});
}

}  // namespace

std::vector<Readout> readouts_for(const Case& contract, const Shape& shape) {
  const Names kinds{"codes-b", "scale-bits-b", "scale-sums-b", "run-precision", "sum-precision"};
  std::vector<Readout> all;
  for (const size_t product : {0, 1}) {
    const ProbeSetting setting =
        probe_setting(short_range_contract(contract), product_shape(shape, product), false);
    for (const ExactProbe& probe : exact_probes(setting)) {
      if (std::ranges::count(kinds, probe.kind) > 0) all.push_back({product, probe, setting});
    }
  }
  return all;
}

// One place in each 128 holds the largest code over weights of zero, so that the recipe's scale is
// one and it gives the probe's codes back. The weights' scales take over those of the probe's `a`.
void fill_readout(Case& made, const Shape& shape, const Readout& readout, Random random) {
  Gemm gemm = blank_product(made, product_shape(shape, readout.product));
  readout.probe.fill(gemm, readout.setting, random.fork(0));
  for (float& scale : gemm.b.scales) scale *= std::min(gemm.a.scales[0], 0x1p8F);
  const double range = moe_quantizers(made).front().range();
  const int64_t anchor = random.below(kMoeBlock);
  set_columns(gemm.a.codes, anchor, range);
  set_columns(gemm.b.codes, anchor, 0);
  Tensor& x = made.tensors["x"] = Tensor(dtype_key(made, "x_dtype"), {shape[0], shape[1]});
  if (readout.product == 0) {
    for (int64_t i = 0; i < x.size(); ++i) x.set_value(i, gemm.a.codes.value(i));
    return read_out_first(made, shape, gemm.b, anchor, random);
  }
  set_columns(x, anchor, range);
  feed_second(made, shape, gemm.a.codes, anchor);
  store_weights(made, "w2", shape[3], {gemm.b});
}

void fill_quantizer_probe(Case& made, const Shape& shape, Random random) {
  constexpr int64_t kAnchor = kMoeBlock - 1;
  const int64_t hidden = shape[1];
  Tensor& x = made.tensors["x"] =
      tied_activations(dtype_key(made, "x_dtype"), moe_quantizers(made).front(), {shape[0], hidden},
                       kMoeBlock, kAnchor, random.fork(0));
  // Every other token has another scale, with many bits; every fourth ends in a group of zeros.
  for (int64_t i = 0; i < x.size(); ++i) {
    const int64_t token = i / hidden;
    if (token % 2 == 1 && i % kMoeBlock == kAnchor)
      x.set_value(i, x.value(i) * (1.25 + random.uniform()));
    if (token % 4 == 2 && i % hidden >= hidden - kMoeBlock) x.set_value(i, 0);
  }
  Operand up = blank_product(made, product_shape(shape, 0)).b;
  std::ranges::fill(up.scales, 1.25F);
  for (int64_t row = 0; row < shape[3] * shape[2]; ++row) {
    up.codes.set_value(row * hidden + random.below(hidden), 0x1p-2);
  }
  read_out_first(made, shape, up, kAnchor, random);
}

// A token picks two columns of w1, under a gate of 32. They hold neighbouring codes, whose mean is
// a tie. Even and odd tokens pick different ones.
void fill_second_quantizer_probe(Case& made, const Shape& shape, int64_t turn, Random random) {
  const int64_t hidden = shape[1];
  const Quantizer quantizer = moe_quantizers(made).front();
  const int64_t top = nearest_code(quantizer.out(), quantizer.range());
  Tensor& x = made.tensors["x"] = Tensor(dtype_key(made, "x_dtype"), {shape[0], hidden});
  set_columns(x, kMoeBlock - 1, quantizer.range());
  for (int64_t token = 0; token < shape[0]; ++token) {
    for (const int64_t side : {0, 1}) x.set_value(token * hidden + token % 2 * 2 + side, 1);
  }
  Operand gate = blank_product(made, product_shape(shape, 0)).b;
  Operand up = blank_product(made, product_shape(shape, 0)).b;
  std::ranges::fill(up.scales, static_cast<float>(kTieScale / 64));
  const int64_t start = random.below(top);
  for (int64_t row = 0; row < shape[3] * shape[2]; ++row) {
    const int64_t first = row * hidden + (row % shape[2] / kMoeBlock + turn) % 2 * 2;
    const bool last = row % kMoeBlock == kMoeBlock - 1;
    const double sign = random.sign();
    for (const int64_t side : {0, 1}) {
      gate.codes.set_value(first + side, 16);
      const int64_t code = last ? top : (start + row) % top + side;
      up.codes.set_value(first + side, sign * decode(quantizer.out(), code));
    }
  }
  store_weights(made, "w1", shape[3], {gate, up});
  pick_activations(made, shape, random);
}

}  // namespace fp8check
