// Inputs whose answer is the same under every legal schedule. The judge does not take that on
// trust: it computes exactness from the data.
#pragma once

#include <string>
#include <vector>

#include "fp8check/case.h"
#include "gemm/gemm.h"
#include "numerics/random.h"

namespace fp8check {

// The values that an operation's scales can take.
enum class ScaleKind : uint8_t { none, e8m0, any };

// What decides which probes can be exact, and how many cases each needs.
struct ProbeSetting {
  GemmContract contract;
  Dtype operands;
  ScaleKind scales;
  int64_t m, n, k;                     // of one matrix
  int64_t a_scale_rows, b_scale_rows;  // likewise
  int64_t groups;                      // scales along K
  int64_t blocks;                      // of K
  bool nan;                            // whether the kernel takes NaN and Inf
  bool bf16_subnormals;                // whether its unit keeps them
  bool f32_subnormals;                 // whether it promises to keep those
  int64_t turn = 0;                    // which of a probe's cases this is
};

// A shape with few rows or scales cannot show everything at once, so a probe takes several turns.
struct ExactProbe {
  std::string kind;
  // Fills a Gemm whose codes and bias are zero and whose scales are one. Each row of one operand is
  // exact with each of the other, and a bias shorter than N repeats, so a batch can be stacked.
  void (*fill)(Gemm& gemm, const ProbeSetting& setting, Random random);
  int64_t turns;        // that make it complete
  int64_t least_turns;  // that it gets however large the shape is
};

// For matrices of this shape, [B,]M,N,K, under the contract of a GemmOperation.
ProbeSetting probe_setting(const Case& contract, const Shape& shape, bool nan);

// The first is "positions", which alone finds faults of indexing.
std::vector<ExactProbe> exact_probes(const ProbeSetting& setting);

// For K over 256 under one scale: faint terms that a narrow unit loses unless it is emptied after
// the first 128 products. Every legal schedule is exact here, but `Exactness` cannot prove that.
void fill_to_show_promotion(Gemm& gemm, Random random);

}  // namespace fp8check
