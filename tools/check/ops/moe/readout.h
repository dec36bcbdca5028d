// Probes that carry one product's own outputs, or a quantizer's codes, through the rest of the
// layer. They fill in x and the weights, for any routing in which each token has one weight that is
// not 0.
#pragma once

#include "core/operation.h"
#include "ops/gemm/probes/exact.h"

namespace fp8check {

// The probes of blockscale that are read out of a product, for a shape M, H, I, E, topk. The first
// product is 0.
struct Readout {
  size_t product;
  ExactProbe probe;
  ProbeSetting setting;
};
std::vector<Readout> readouts_for(const Case& contract, const Shape& shape);

void fill_readout(Case& made, const Shape& shape, const Readout& readout, Random random);

// x lies on and beside the ties of its codes. Some groups have their amax last, and some are zero.
void fill_quantizer_probe(Case& made, const Shape& shape, Random random);

// The activations lie on the ties of their codes, with each group's amax last. Every other group of
// a token is zero, and the turns 0 and 1 differ in which.
void fill_second_quantizer_probe(Case& made, const Shape& shape, int64_t turn, Random random);

}  // namespace fp8check
