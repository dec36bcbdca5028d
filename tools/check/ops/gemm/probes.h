// Inputs for any operation that is a GEMM underneath.
#pragma once

#include "core/checkpoint.h"
#include "core/plan.h"
#include "ops/gemm/operation.h"
#include "quant/quantize.h"

namespace fp8check {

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
  bool result_scale;                   // whether it takes one
  int64_t case_index = 0;              // which of a probe's cases this is
};

// Inputs whose answer is the same under every legal schedule. The judge does not take that on
// trust: it computes exactness from the data.
// A shape with few rows or scales cannot show everything at once, so a probe has several cases.
struct ExactProbe {
  std::string kind;
  // Fills a Gemm whose codes and bias are zero and whose scales are one. Each row of one operand is
  // exact with each of the other, and a bias shorter than N repeats, so a batch can be stacked.
  // For an FP8 output it may set `result_scale`, as a factor: see fit_to_fp8_output().
  void (*fill)(Gemm& gemm, const ProbeSetting& setting, Random random);
  int64_t cases;        // that make it complete
  int64_t least_cases;  // that it gets however large the shape is
};

// For matrices of this shape, [B,]M,N,K, under the contract of a GemmOperation.
ProbeSetting probe_setting(const Case& contract, const Shape& shape, bool nan);

// The first is "positions", which alone finds faults of indexing.
std::vector<ExactProbe> exact_probes(const ProbeSetting& setting);

// For K over 256 under one scale: faint terms that a narrow unit loses unless it is emptied after
// the first 128 products. Every legal schedule is exact here, but `Exactness` cannot prove that.
void fill_to_show_promotion(Gemm& gemm, Random random);

// Fills a blank Gemm with quantized activations that have outlier channels. The weights are the
// first rows and columns of `weight`, or are random if it is null.
void fill_realistically(Gemm& gemm, ScaleKind scales, const Weight* weight, Random random);

// The same with lesser activations, beside two of the largest products in every 32, which cancel.
// A narrow unit then cuts much from each term, so that a few outputs tell it from a wide one.
void fill_to_show_the_unit(Gemm& gemm, ScaleKind scales, Random random);

// Fills a blank Gemm.
using GemmFill = std::function<void(Gemm&, Random)>;

// Realistic data repeats only in far larger cases, and from more rows.
enum class Data : uint8_t { exact, realistic };

// An FP8 output has little range, so the sums of a filled Gemm get a factor that brings most of
// them into it: the `result_scale` that it has, or else one chosen from the data. That becomes the
// result scale, or its reciprocal, or where the contract has none, goes into `a` and the bias.
void fit_to_fp8_output(Gemm& gemm, const GemmStorage& stored, Data data, Random random);

// The shape [B,]M,N,K that a probe is made at: this one, or else one with fewer rows and all of K.
Shape core_shape(Shape shape, const ScaleBlocks& blocks, Data data);

// Adds the input tensors of this shape to a case. `fill` gets a Gemm of the core_shape(), and every
// stretch of the case's rows is the core's, shuffled anew. With exact data each stretch also has
// its own power of two in its scales, as far as f32 has the range to keep it exact.
void fill_from_core(const GemmOperation& operation, const Shape& shape, Data data,
                    const GemmFill& fill, Random random, Case& made);

// Three whole blocks of K, so that one is neither the first nor the last, and one of N.
std::map<std::string, Range> ordinary_gemm_lengths();

// The shapes M,N,K of the linear layers of DeepSeek and Qwen3 models, on which tuning tables are
// keyed, and one with more output tiles than any GPU has processors. Then those for `thorough`.
std::vector<ShapeList> model_layers(const Plan& plan);

// Activations that show a quantizer's faults. Divided by kTieScale, they lie on or beside ties of
// the codes. The element at `anchor` in each `group` of a row makes that the scale. Its reciprocal
// is far from an f32.
constexpr double kTieScale = 0.875;
Tensor tied_activations(Dtype dtype, const Quantizer& quantizer, const Shape& shape, int64_t group,
                        int64_t anchor, Random random);

}  // namespace fp8check
