// The GEMMs on cuBLASLt. Tensors are copied into the padded, dense layouts that it demands.
#include <cublasLt.h>
#include <dlfcn.h>

#include <cstdlib>
#include <memory>
#include <optional>

#include "kernels/epilogue.h"
#include "kernels/gemm_call.h"

namespace fp8check::device {
namespace {

// The library is too large to ship, and is only loaded once there is a GPU to use it.
void* library_function(const char* name) {
  static void* const library = [] {
    const std::string file = "libcublasLt.so." + std::to_string(CUBLAS_VER_MAJOR);
    for (const char* folder : {"", FP8CHECK_CUDA_LIBRARIES "/", "/usr/local/cuda/lib64/"}) {
      if (void* handle = dlopen((folder + file).c_str(), RTLD_NOW)) return handle;
    }
    throw Refusal(FP8CHECK_UNAVAILABLE, "cannot load " + file + "; add it to LD_LIBRARY_PATH");
  }();
  void* function = dlsym(library, name);
  if (function == nullptr) throw Refusal(FP8CHECK_UNAVAILABLE, dlerror());
  return function;
}

#define LT(name) reinterpret_cast<decltype(&cublasLt##name)>(library_function("cublasLt" #name))

void check(cublasStatus_t status, fp8check_status otherwise = FP8CHECK_FAILED) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  throw Refusal(status == CUBLAS_STATUS_ALLOC_FAILED ? FP8CHECK_UNAVAILABLE : otherwise,
                std::string("cuBLASLt: ") + LT(GetStatusString)(status));
}

template <class Handle, class... Parameters, class... Arguments>
auto create(cublasStatus_t (*make)(Handle**, Parameters...), cublasStatus_t (*destroy)(Handle*),
            Arguments... arguments) {
  Handle* handle = nullptr;
  check(make(&handle, arguments...), FP8CHECK_UNAVAILABLE);
  return std::unique_ptr<Handle, decltype(destroy)>(handle, destroy);
}

constexpr int64_t kGroup = 128;   // K under one of cuBLASLt's f32 block scales
constexpr int64_t kMxGroup = 32;  // and under one of its e8m0 scales

template <class Visit>
struct EachElement {
  static constexpr int kThreads = 256;
  struct Shared {};

  int64_t rows, columns;
  Visit visit;

  FP8CHECK_DEVICE void operator()(Shared& /*shared*/, int64_t block, int thread) const {
    const int64_t i = block * kThreads + thread;
    if (i < rows * columns) visit(i / columns, i % columns);
  }
};

template <class Visit>
void each_element(const Call& call, int64_t rows, int64_t columns, Visit visit) {
  using Kernel = EachElement<Visit>;
  launch(call, pieces(rows * columns, Kernel::kThreads), Kernel{rows, columns, visit});
}

// A shorter group is followed by zeros, which change no sum.
struct CopyCode {
  Matrix to;
  Operand from;
  int64_t group;

  FP8CHECK_DEVICE void operator()(int64_t row, int64_t k) const {
    uint8_t* code = to.at(row, group == 0 ? k : k / group * kGroup + k % group);
    for (int i = 0; i < bytes_in(to.format); ++i) code[i] = from.at(row, k)[i];
  }
};

struct CopyFloat {
  Matrix to, from;

  FP8CHECK_DEVICE void operator()(int64_t row, int64_t column) const {
    to.store(row, column, from.load(row, column));
  }
};

struct CopyScale {
  Matrix to;
  OperandScales from;
  int64_t rows = 1;  // of the operand, for each row of `to`

  FP8CHECK_DEVICE void operator()(int64_t row, int64_t group) const {
    to.store(row, group, from.load(row * rows, group));
  }
};

struct CopyMxScale {
  Scales to;
  OperandScales from;
  int64_t group;

  FP8CHECK_DEVICE void operator()(int64_t row, int64_t block) const {
    *to.at(row, block) = *from.stored.at(row / from.rows, block * kMxGroup / group);
  }
};

// Scales the sums over one group of K, which cuBLASLt was given no scales for.
struct AddGroup {
  GemmCall gemm;
  Matrix total, sums;
  int64_t group;

  FP8CHECK_DEVICE void operator()(int64_t row, int64_t column) const {
    const float sum = sums.format == Format::int32
                          ? static_cast<float>(read<int32_t>(sums.at(row, column)))
                          : sums.load(row, column);
    const float scale = gemm.a_scale.load(row, group) * gemm.b_scale.load(column, group);
    total.store(row, column, group == 0 ? sum * scale : fmaf(sum, scale, total.load(row, column)));
  }
};

struct Finish {
  Epilogue epilogue;
  Matrix sums;

  FP8CHECK_DEVICE void operator()(int64_t row, int64_t column) const {
    if (is_fp8(sums.format)) {
      *epilogue.out.at(row, column) = *sums.at(row, column);
    } else {
      epilogue.finish(row, column, sums.load(row, column));
    }
  }
};

cudaDataType type_of(Format format) {
  if (format == Format::e4m3fn) return CUDA_R_8F_E4M3;
  if (format == Format::e5m2) return CUDA_R_8F_E5M2;
  if (format == Format::int8) return CUDA_R_8I;
  if (format == Format::int32) return CUDA_R_32I;
  if (format == Format::f16) return CUDA_R_16F;
  if (format == Format::bf16) return CUDA_R_16BF;
  if (format == Format::f32) return CUDA_R_32F;
  unsupported("cuBLASLt lacks " + std::string(name_of(format)));
}

// A row-major matrix with `fill` in every byte.
class Dense {
 public:
  Dense(Format format, int64_t rows, int64_t columns, uint8_t fill = 0)
      : buffer_(rows * columns * bytes_in(format), fill), matrix_{buffer_.data(),
                                                                  format,
                                                                  rows,
                                                                  columns,
                                                                  columns * bytes_in(format),
                                                                  bytes_in(format)} {}

  [[nodiscard]] const Matrix& matrix() const { return matrix_; }
  [[nodiscard]] uint8_t* data() const { return matrix_.data; }

  // Of that many columns. cuBLASLt is column-major, so it sees the transpose.
  [[nodiscard]] auto layout(int64_t columns) const {
    return create(LT(MatrixLayoutCreate), LT(MatrixLayoutDestroy), type_of(matrix_.format), columns,
                  matrix_.rows, matrix_.columns);
  }

 private:
  gpu::Buffer buffer_;
  Matrix matrix_;
};

constexpr int64_t padded(int64_t size, int64_t multiple) {
  return pieces(size, multiple) * multiple;
}

// How cuBLASLt takes a product's scales. With `outside` it takes none, and AddGroup applies them.
enum class Scaling : uint8_t { none, tensors, rows, groups, mx, outside };

// Every GPU takes a scale for each tensor. Only sm_90 takes f32 scales by row or by block, and only
// sm_100 and later take e8m0 ones.
Scaling scaling_of(const Call& call, const GemmCall& gemm) {
  if (gemm.a.codes.format == Format::int8) return Scaling::outside;
  if (!is_fp8(gemm.a.codes.format)) return Scaling::none;
  if (gemm.group == 0 && gemm.a_scale.single && gemm.b_scale.single) return Scaling::tensors;
  const char* as = std::getenv("FP8CHECK_CUBLASLT_AS");
  const std::string arch = as != nullptr ? as : call.arch();
  if (arch == "sm_90") return gemm.group > 0 ? Scaling::groups : Scaling::rows;
  const bool has_mx = arch.size() > std::string_view("sm_90").size();
  const bool are_bytes = gemm.a_scale.stored.are_bytes() && gemm.b_scale.stored.are_bytes();
  return has_mx && gemm.group > 0 && are_bytes ? Scaling::mx : Scaling::outside;
}

// One operand's scales, in the form that cuBLASLt takes.
struct PackedScales {
  cublasLtMatmulMatrixScale_t mode = CUBLASLT_MATMUL_MATRIX_SCALE_SCALAR_32F;
  std::optional<Dense> values;

  // `blocks`: one scale for each 128 rows. Otherwise a block's is repeated for each of its rows.
  PackedScales(const Call& call, const GemmCall& gemm, Scaling scaling, const OperandScales& from,
               int64_t rows, int64_t padded_rows, bool blocks) {
    const int64_t groups = gemm.groups();
    if (scaling == Scaling::mx) {
      constexpr int kSwizzled = 4;  // as Scales::layout_of numbers swizzle-128x4
      const int64_t count = pieces(gemm.k(), kMxGroup);
      mode = CUBLASLT_MATMUL_MATRIX_SCALE_VEC32_UE8M0;
      values.emplace(Format::e8m0, padded(rows, 128), padded(count, 4));
      const Scales to(values->matrix(), kSwizzled, rows, count);
      each_element(call, rows, count, CopyMxScale{to, from, gemm.group});
    } else if (scaling == Scaling::groups && blocks) {
      mode = CUBLASLT_MATMUL_MATRIX_SCALE_BLK128x128_32F;
      values.emplace(Format::f32, pieces(rows, 128), padded(groups, 4));
      each_element(call, pieces(rows, 128), groups, CopyScale{values->matrix(), from, 128});
    } else if (scaling != Scaling::none && scaling != Scaling::outside) {
      if (scaling == Scaling::rows) mode = CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F;
      if (scaling == Scaling::groups) mode = CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F;
      values.emplace(Format::f32, groups, padded_rows);
      each_element(call, rows, groups, CopyScale{values->matrix().transposed(), from});
    }
  }
};

// A product in the form that cuBLASLt takes.
struct Packed {
  Scaling scaling;
  int64_t group;  // K under one scale, if each such group is padded to kGroup; otherwise 0
  int64_t m, n, k;
  Dense a, b;
  PackedScales a_scale, b_scale;  // only one of them can have blocks of 128 rows

  Packed(const Call& call, const GemmCall& gemm)
      : scaling(scaling_of(call, gemm)),
        group(scaling == Scaling::mx ? 0 : gemm.group),
        m(padded(gemm.out.rows, gemm.group > 0 ? 4 : 1)),
        n(padded(gemm.out.columns, bytes_in(gemm.b.codes.format) == 1 ? 16 : 1)),
        k(padded_k(gemm)),
        a(gemm.a.codes.format, m, k),
        b(gemm.b.codes.format, n, k),
        a_scale(call, gemm, scaling, gemm.a_scale, gemm.out.rows, m,
                gemm.a_scale.rows == 128 && gemm.b_scale.rows != 128),
        b_scale(call, gemm, scaling, gemm.b_scale, gemm.out.columns, n, gemm.b_scale.rows == 128) {
    each_element(call, gemm.out.rows, gemm.k(), CopyCode{a.matrix(), gemm.a, group});
    each_element(call, gemm.out.columns, gemm.k(), CopyCode{b.matrix(), gemm.b, group});
  }

  // The part of K that one call of cuBLASLt sums.
  [[nodiscard]] int64_t slice() const {
    return scaling == Scaling::outside && group > 0 ? kGroup : k;
  }

 private:
  [[nodiscard]] int64_t padded_k(const GemmCall& gemm) const {
    if (scaling == Scaling::mx) return padded(gemm.k(), 4 * kMxGroup);
    if (group == 0) return padded(gemm.k(), bytes_in(gemm.b.codes.format) == 1 ? 16 : 1);
    return padded(gemm.k() / group * kGroup + gemm.k() % group,
                  scaling == Scaling::outside ? kGroup : 16);
  }
};

// What cuBLASLt does to the sums, if anything.
struct Fused {
  std::optional<Dense> bias, result_scale;
};

// out' = b * a', so cuBLASLt's A is our b. Calls done(i) when `out` holds the sums over slice i.
template <class Done>
void multiply(const Packed& packed, bool fast, const Fused& fused, const Dense& out, Done done) {
  const auto& [scaling, group, m, n, k, a, b, a_scale, b_scale] = packed;
  const auto& [bias, result_scale] = fused;
  const bool integers = out.matrix().format == Format::int32;
  const auto product = create(LT(MatmulDescCreate), LT(MatmulDescDestroy),
                              integers ? CUBLAS_COMPUTE_32I : CUBLAS_COMPUTE_32F,
                              integers ? CUDA_R_32I : CUDA_R_32F);
  const auto set = [&](cublasLtMatmulDescAttributes_t attribute, auto value) {
    check(LT(MatmulDescSetAttribute)(product.get(), attribute, &value, sizeof value),
          FP8CHECK_UNSUPPORTED);
  };
  set(CUBLASLT_MATMUL_DESC_TRANSA, CUBLAS_OP_T);
  if (a_scale.values && b_scale.values) {
    set(CUBLASLT_MATMUL_DESC_A_SCALE_MODE, b_scale.mode);
    set(CUBLASLT_MATMUL_DESC_B_SCALE_MODE, a_scale.mode);
    set(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, b_scale.values->data());
    set(CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, a_scale.values->data());
  }
  if (fast && is_fp8(a.matrix().format) && group == 0 && scaling != Scaling::mx) {
    set(CUBLASLT_MATMUL_DESC_FAST_ACCUM, int8_t{1});
  }
  if (bias) {
    set(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
    set(CUBLASLT_MATMUL_DESC_BIAS_DATA_TYPE, type_of(bias->matrix().format));
    set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias->data());
  }
  if (result_scale) set(CUBLASLT_MATMUL_DESC_D_SCALE_POINTER, result_scale->data());
  // C is multiplied by zero. It has the output's type, or beside an FP8 output the bias's.
  std::optional<Dense> wide_c;
  if (is_fp8(out.matrix().format))
    wide_c.emplace(bias ? bias->matrix().format : Format::bf16, m, n);
  const Dense& c = wide_c ? *wide_c : out;

  constexpr size_t kWorkspace = size_t{32} << 20;
  const gpu::Buffer workspace(kWorkspace);
  const auto preference = create(LT(MatmulPreferenceCreate), LT(MatmulPreferenceDestroy));
  const auto prefer = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
    check(LT(MatmulPreferenceSetAttribute)(preference.get(), attribute, &value, sizeof value));
  };
  prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, kWorkspace);
  prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE);
  const int64_t slice = packed.slice();
  if (slice < k) {
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, uint32_t{kGroup});
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, uint32_t{kGroup});
  }

  static const cublasLtHandle_t handle = create(LT(Create), LT(Destroy)).release();
  const auto a_layout = a.layout(slice);
  const auto b_layout = b.layout(slice);
  const auto c_layout = c.layout(n);
  const auto out_layout = out.layout(n);
  const auto c_descriptor = wide_c ? c_layout.get() : out_layout.get();
  cublasLtMatmulHeuristicResult_t best{};
  int found = 0;
  const cublasStatus_t status = LT(MatmulAlgoGetHeuristic)(
      handle, product.get(), b_layout.get(), a_layout.get(), c_descriptor, out_layout.get(),
      preference.get(), 1, &best, &found);
  if (status != CUBLAS_STATUS_NOT_SUPPORTED && status != CUBLAS_STATUS_INVALID_VALUE) check(status);
  if (found == 0) {
    const auto format = [](const Dense& x) { return std::string(name_of(x.matrix().format)); };
    unsupported("cuBLASLt has no kernel with such scales on this GPU for " + format(a) + " x " +
                format(b) + " to " + format(out) + (bias ? " with a bias" : ""));
  }
  const uint32_t alpha = integers ? 1 : 0x3F800000;  // one, in the type of the sums
  const uint32_t beta = 0;
  for (int64_t first = 0; first < k; first += slice) {  // only one-byte codes have several slices
    check(LT(Matmul)(handle, product.get(), &alpha, b.data() + first, b_layout.get(),
                     a.data() + first, a_layout.get(), &beta, c.data(), c_descriptor, out.data(),
                     out_layout.get(), &best.algo, workspace.data(), kWorkspace, nullptr));
    gpu::wait();
    done(first / slice);
  }
}

// Refuses what this back end would have to do in cuBLASLt's place, so that a pass would not be its.
void refuse_other_outputs(const Epilogue& epilogue, Scaling scaling) {
  if (epilogue.truncates) unsupported("cuBLASLt lacks out_rounding=toward-zero");
  if (!is_fp8(epilogue.out.format)) return;
  if (scaling != Scaling::tensors) {
    unsupported("cuBLASLt gives an FP8 output only from FP8 operands with one scale each");
  }
  if (epilogue.divides) unsupported("cuBLASLt lacks result_scaling=divide");
  if (!epilogue.saturates) unsupported("cuBLASLt lacks saturate=false");
  if (epilogue.bias.data != nullptr && !is_half(epilogue.bias.format)) {
    unsupported("cuBLASLt adds only a 16-bit bias to an FP8 output");
  }
}

void run_one(const Call& call, const GemmCall& gemm) {
  const int64_t rows = gemm.out.rows;
  const int64_t columns = gemm.out.columns;
  if (rows == 0 || columns == 0 || gemm.k() == 0) unsupported("cuBLASLt takes no empty tensor");
  Epilogue epilogue = unsplit_epilogue(call, gemm.out);
  refuse_other_outputs(epilogue, scaling_of(call, gemm));
  const Packed packed(call, gemm);
  const bool outside = packed.scaling == Scaling::outside;
  Format sums = outside ? Format::f32 : gemm.out.format;
  Fused fused;
  // cuBLASLt adds a bias before it rounds, and only a 16-bit one that its output could hold.
  if (epilogue.bias.data != nullptr && !epilogue.bias_after_round) {
    if (is_fp8(sums) || (epilogue.bias.format == sums && is_half(sums))) {
      fused.bias.emplace(epilogue.bias.format, 1, packed.n);
      each_element(call, 1, columns, CopyFloat{fused.bias->matrix(), epilogue.bias});
      epilogue.bias.data = nullptr;
    } else {
      sums = Format::f32;
    }
  }
  if (epilogue.result_scale.data != nullptr) {
    fused.result_scale.emplace(Format::f32, 1, 1);
    each_element(call, 1, 1, CopyFloat{fused.result_scale->matrix(), epilogue.result_scale});
  }
  const Dense out(sums, packed.m, packed.n, 0xFF);  // NaN, so that an unwritten element shows
  if (outside) {
    const bool integers = gemm.a.codes.format == Format::int8;
    const Dense unscaled(integers ? Format::int32 : Format::f32, packed.m, packed.n, 0xFF);
    multiply(packed, gemm.fast, fused, unscaled, [&](int64_t group) {
      each_element(call, rows, columns, AddGroup{gemm, out.matrix(), unscaled.matrix(), group});
    });
  } else {
    multiply(packed, gemm.fast, fused, out, [](int64_t /*slice*/) {});
  }
  each_element(call, rows, columns, Finish{epilogue, out.matrix()});
}

void run(const Call& call) {
  const std::string kernel = call.kernel();
  if (kernel != "blockscale" && kernel != "mxfp8" && kernel != "a8w8" && kernel != "a16w16") {
    unsupported("the cuBLASLt back end runs only blockscale, mxfp8, a8w8 and a16w16");
  }
  for (int64_t index = 0; index < GemmCall::count(call); ++index) run_one(call, {call, index});
}

}  // namespace
}  // namespace fp8check::device

const fp8check_plugin* fp8check_plugin_v1() {
  using namespace fp8check::device;
  static const fp8check_plugin plugin = gpu::plugin("cublaslt", run);
  return &plugin;
}
