// Inputs whose answer is the same under every legal schedule. The judge does not take that on
// trust: it computes exactness from the data.
#pragma once

#include <string>
#include <vector>

#include "gemm.h"
#include "random.h"

namespace fp8check {

// The values that an operation's scales can take.
enum class ScaleKind : uint8_t { none, power_of_two, any };

struct ExactProbe {
  std::string kind;
  // Fills a Gemm whose codes and bias are zero and whose scales are one.
  void (*fill)(Gemm& gemm, ScaleKind scales, Random random);
};

// What decides which probes can be exact.
struct ProbeSetting {
  GemmContract contract;
  Dtype operands;
  ScaleKind scales;
  bool scales_along_k;  // whether K has several
  int64_t blocks;       // of K
  bool nan;             // whether the kernel takes NaN and Inf
};

// The first is "positions", which alone finds faults of indexing.
std::vector<ExactProbe> exact_probes(const ProbeSetting& setting);

}  // namespace fp8check
