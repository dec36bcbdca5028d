// The checker's bit-exact references, as plain functions. docs/numerics.md has examples.
//
// Inputs may have any strides, and are never changed. Results are new and contiguous. Every
// function throws Error for bad input. No result depends on the number of threads.
// Later releases may add members at the end of these structures.
#pragma once

#include <optional>
#include <string>

#include "fp8check/case.h"
#include "fp8check/layout.h"

namespace fp8check::numerics {

/// Each element rounded once to a floating-point format, as encode() does.
Tensor cast(const Tensor& x, Dtype dtype, Overflow overflow,
            Rounding rounding = Rounding::nearest_even);

/// The steps between the elements of two tensors of one shape, as f64, by the rules of the scalar
/// ulp_distance(). Both are first rounded to `dtype`, which by default is the narrower of theirs.
/// That rounding saturates if the format has no Inf, so that no number is taken for a NaN.
Tensor ulp_distance(const Tensor& first, const Tensor& second, std::optional<Dtype> dtype = {});

/// What one scale covers, in a tensor [..., rows, columns].
enum class Granularity : uint8_t {
  tensor,  ///< Everything. The scale has the shape [1].
  token,   ///< A row.
  group,   ///< `size` elements of a row; 128 by default.
  block,   ///< `size` rows by `size` columns; 128 by default.
  mx       ///< 32 elements of a row, under an e8m0 scale.
};

struct QuantizeOptions {
  Dtype dtype = Dtype::e4m3fn;
  std::optional<int64_t> size{};
  std::string recipe{};                ///< Whose arithmetic to follow: see docs/quantizers.md.
  std::optional<Dtype> scale_dtype{};  ///< f32, or e8m0 for scales that are powers of two.
  std::optional<Tensor> scale{};       ///< A static scale for the whole tensor.
  Keys parameters{};                   ///< Of the recipe, such as {"floor", "1e-4"}.
};

/// x is about codes * scales. The scales are row-major.
struct Quantized {
  Tensor codes, scales;
};

/// A recipe's arithmetic is f32, so an `x` of f64 is rounded to f32 first.
Quantized quantize(const Tensor& x, Granularity by, const QuantizeOptions& options = {});

/// Each code times its scale in f32, rounded to `dtype`. For f64, the product is taken in f64.
Tensor dequantize(const Quantized& quantized, Granularity by, std::optional<int64_t> size = {},
                  Dtype dtype = Dtype::f32);

/// Matrices [..., rows, columns] as a kernel stores them. Padding that a kernel must not read is
/// NaN. For a layout that holds e8m0, scales may be powers of two in any floating-point format.
Tensor to_layout(const Tensor& matrices, Layout layout);

/// The inverse, for matrices of this size.
Tensor from_layout(const Tensor& stored, Layout layout, int64_t rows, int64_t columns);

// No tensor core takes f32 or f64. The next three functions take such operands if their values are
// exactly those of `operand_dtype`, which by default is the arch's e4m3. Scales, a bias or an
// accumulator of f64 are rounded to f32.

struct MmaOptions {
  std::optional<Tensor> c{};  ///< The accumulator, [..., M, N]. By default, zeros of f32 or int32.
  std::optional<Tensor> a_scale{}, b_scale{};  ///< e8m0, for an instruction that applies them.
  std::string unit{};  ///< The instruction, such as "mma.sync". By default, the arch's fastest.
  std::optional<Dtype> operand_dtype{};
};

/// c + a * transpose(b) for a [..., M, K] and b [..., N, K], by one chain of the arch's matrix
/// instruction in ascending k. Where the arch has no model, it is the correctly rounded exact
/// value.
Tensor mma(const Tensor& a, const Tensor& b, const std::string& arch,
           const MmaOptions& options = {});

/// How a GEMM kernel orders its arithmetic. What is left out is as the arch's usual kernels do it.
struct GemmSchedule {
  /// What the scales multiply. The last two need one scale along K.
  enum class ScaleAt : uint8_t { promotion, split, end };
  /// For a partial sum P: P * (sa * sb), (P * sa) * sb or (P * sb) * sa.
  enum class ScaleOrder : uint8_t { product, a_first, b_first };
  /// For four slices: ((s0+s1)+s2)+s3, (s0+s1)+(s2+s3) or (s0+s2)+(s1+s3).
  enum class Reduction : uint8_t { in_order, neighbours, halves };

  std::string unit{};  ///< As in MmaOptions.
  /// The tensor core's sum is added to an f32 accumulator after this much of K. With 0, that
  /// happens only where the scales change.
  std::optional<int64_t> promote_every{};
  std::optional<ScaleAt> scale_at{};
  ScaleOrder scale_order = ScaleOrder::product;
  std::optional<bool> fma{};  ///< Whether the last scale and the next addition are one FMA.
  int64_t k_per_split = 0;    ///< The length of each split-K slice. 0 means no split.
  Reduction reduction = Reduction::in_order;
  Dtype partials = Dtype::f32;  ///< Slices are rounded to this, and added in it.
  bool bias_first = false;      ///< The accumulator starts from the bias.
};

struct GemmOptions {
  /// Their shapes say what each covers: a tensor, a row, or groups or blocks of 128, 64 or 32.
  std::optional<Tensor> a_scale{}, b_scale{};
  std::optional<int64_t> size{};  ///< States the length of those groups, so that it is checked.
  std::optional<Tensor> bias{};   ///< [N]
  Dtype out_dtype = Dtype::bf16;
  std::optional<GemmSchedule> schedule{};  ///< It needs an arch with a model, or "cpu".
  std::optional<Dtype> operand_dtype{};
};

/// (a * a_scale) * transpose(b * b_scale) + bias for a [..., M, K] and b [N, K], as a kernel on the
/// arch computes it. Where the arch has no model, it is the correctly rounded exact value.
Tensor gemm(const Tensor& a, const Tensor& b, const std::string& arch,
            const GemmOptions& options = {});

struct AttentionOptions {
  /// [1], [B], [1, heads] or [B, heads]. Each is 1 by default.
  std::optional<Tensor> q_scale{}, k_scale{}, v_scale{};
  std::optional<Tensor> q_lens{}, k_lens{};  ///< [B]
  bool causal = false;
  std::optional<int64_t> window{};        ///< A causal row sees this many keys.
  std::optional<double> softmax_scale{};  ///< 1 / sqrt(D) by default.
  std::optional<Dtype> p_dtype{};         ///< Of the softmax weights: e4m3, bf16 or f16.
  std::optional<double> p_scale{};        ///< It multiplies the weights before that cast.
  std::optional<Dtype> out_dtype{};
  std::string schedule{};  ///< As a report prints it, such as "tile:32,splits:16".
  std::optional<Dtype> operand_dtype{};
  Keys keys{};  ///< Any other contract key of docs/attention.md.
};

/// Attention for q [B, Sq, Hq, D] and FP8 k and v [B, Sk, Hkv, D]. With a schedule, it has the bits
/// of a kernel that follows it. With none, the weights are cast and all else is done in f64.
Tensor attention(const Tensor& q, const Tensor& k, const Tensor& v, const std::string& arch,
                 const AttentionOptions& options = {});

}  // namespace fp8check::numerics
