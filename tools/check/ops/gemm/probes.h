// Inputs whose answer is the same under every legal schedule. The judge does not take that on
// trust: it computes exactness from the data.
#pragma once

#include <string>
#include <vector>

#include "gemm.h"
#include "random.h"

namespace fp8check {

// The values that an operation's scales can take.
enum class ScaleKind : uint8_t { none, e8m0, any };

struct ExactProbe {
  std::string kind;
  // Fills a Gemm whose codes and bias are zero and whose scales are one. Each row of one operand is
  // exact with each of the other, and a bias shorter than N repeats, so a batch can be stacked.
  void (*fill)(Gemm& gemm, ScaleKind scales, Random random);
};

// What decides which probes can be exact.
struct ProbeSetting {
  GemmContract contract;
  Dtype operands;
  ScaleKind scales;
  bool single_a_scale, single_b_scale;
  bool scales_along_k;  // whether K has several
  int64_t m, k;
  int64_t blocks;                        // of K
  int64_t a_scale_pairs, b_scale_pairs;  // of neighbours along K
  bool nan;                              // whether the kernel takes NaN and Inf
};

// The first is "positions", which alone finds faults of indexing.
std::vector<ExactProbe> exact_probes(const ProbeSetting& setting);

}  // namespace fp8check
