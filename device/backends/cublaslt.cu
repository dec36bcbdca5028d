// The GEMMs on cuBLASLt. Tensors are copied into the padded, dense layouts that it demands.
#include <cublasLt.h>
#include <dlfcn.h>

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

constexpr int64_t kGroup = 128;  // K under one of cuBLASLt's block scales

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

struct CopyBias {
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

// cuBLASLt has no scales for int8, so its int32 sums are scaled here.
struct Finish {
  GemmCall gemm;
  Epilogue epilogue;
  Matrix sums;

  FP8CHECK_DEVICE void operator()(int64_t row, int64_t column) const {
    epilogue.finish(row, column,
                    sums.format != Format::int32
                        ? sums.load(row, column)
                        : static_cast<float>(read<int32_t>(sums.at(row, column))) *
                              (gemm.a_scale.load(row, 0) * gemm.b_scale.load(column, 0)));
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
  [[nodiscard]] void* data() const { return matrix_.data; }

  // cuBLASLt is column-major, so it sees the transpose.
  [[nodiscard]] auto layout() const {
    return create(LT(MatrixLayoutCreate), LT(MatrixLayoutDestroy), type_of(matrix_.format),
                  matrix_.columns, matrix_.rows, matrix_.columns);
  }

 private:
  gpu::Buffer buffer_;
  Matrix matrix_;
};

constexpr int64_t padded(int64_t size, int64_t multiple) {
  return pieces(size, multiple) * multiple;
}

// How cuBLASLt takes a product's scales.
enum class Scaling : uint8_t { none, tensors, rows, row_groups, weight_blocks };

Scaling scaling_of(const GemmCall& gemm) {
  if (!is_fp8(gemm.a.codes.format)) return Scaling::none;
  if (gemm.group > 0)
    return gemm.b_scale.rows == 128 ? Scaling::weight_blocks : Scaling::row_groups;
  return gemm.a_scale.single && gemm.b_scale.single ? Scaling::tensors : Scaling::rows;
}

// A product in the form that cuBLASLt takes.
struct Packed {
  Scaling scaling;
  bool blocks;  // b has 128x128 scales; otherwise they are repeated for each row
  int64_t m, n, k, groups;
  Dense a, b, a_scale, b_scale;

  Packed(const Call& call, const GemmCall& gemm)
      : scaling(scaling_of(gemm)),
        blocks(scaling == Scaling::weight_blocks),
        m(padded(gemm.out.rows, gemm.group > 0 ? 4 : 1)),
        n(padded(gemm.out.columns, bytes_in(gemm.b.codes.format) == 1 ? 16 : 1)),
        k(gemm.group > 0 ? padded(gemm.k() / gemm.group * kGroup + gemm.k() % gemm.group, 16)
                         : padded(gemm.k(), bytes_in(gemm.b.codes.format) == 1 ? 16 : 1)),
        groups(gemm.groups()),
        a(gemm.a.codes.format, m, k),
        b(gemm.b.codes.format, n, k),
        a_scale(Format::f32, groups, m),
        b_scale(Format::f32, blocks ? pieces(n, 128) : groups, blocks ? padded(groups, 4) : n) {
    const int64_t rows = gemm.out.rows;
    const int64_t columns = gemm.out.columns;
    each_element(call, rows, gemm.k(), CopyCode{a.matrix(), gemm.a, gemm.group});
    each_element(call, columns, gemm.k(), CopyCode{b.matrix(), gemm.b, gemm.group});
    each_element(call, rows, groups, CopyScale{a_scale.matrix().transposed(), gemm.a_scale});
    if (blocks) {
      each_element(call, pieces(n, 128), groups, CopyScale{b_scale.matrix(), gemm.b_scale, 128});
    } else {
      each_element(call, columns, groups, CopyScale{b_scale.matrix().transposed(), gemm.b_scale});
    }
  }
};

// out' = b * a', so cuBLASLt's A is our b. `bias` may be null.
void multiply(const Packed& packed, bool fast, const Dense* bias, const Dense& out) {
  const auto& [scaling, blocks, m, n, k, groups, a, b, a_scale, b_scale] = packed;
  const bool integers = out.matrix().format == Format::int32;
  const auto product = create(LT(MatmulDescCreate), LT(MatmulDescDestroy),
                              integers ? CUBLAS_COMPUTE_32I : CUBLAS_COMPUTE_32F,
                              integers ? CUDA_R_32I : CUDA_R_32F);
  const auto set = [&](cublasLtMatmulDescAttributes_t attribute, auto value) {
    check(LT(MatmulDescSetAttribute)(product.get(), attribute, &value, sizeof value),
          FP8CHECK_UNSUPPORTED);
  };
  set(CUBLASLT_MATMUL_DESC_TRANSA, CUBLAS_OP_T);
  if (scaling != Scaling::none) {
    const auto mode = scaling == Scaling::tensors ? CUBLASLT_MATMUL_MATRIX_SCALE_SCALAR_32F
                      : scaling == Scaling::rows  ? CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F
                                                  : CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F;
    set(CUBLASLT_MATMUL_DESC_A_SCALE_MODE,
        blocks ? CUBLASLT_MATMUL_MATRIX_SCALE_BLK128x128_32F : mode);
    set(CUBLASLT_MATMUL_DESC_B_SCALE_MODE, mode);
    set(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, b_scale.data());
    set(CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, a_scale.data());
    if (fast && scaling <= Scaling::rows) set(CUBLASLT_MATMUL_DESC_FAST_ACCUM, int8_t{1});
  }
  if (bias != nullptr) {
    set(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
    set(CUBLASLT_MATMUL_DESC_BIAS_DATA_TYPE, type_of(bias->matrix().format));
    set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias->data());
  }

  constexpr size_t kWorkspace = size_t{32} << 20;
  const gpu::Buffer workspace(kWorkspace);
  const auto preference = create(LT(MatmulPreferenceCreate), LT(MatmulPreferenceDestroy));
  const auto prefer = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
    check(LT(MatmulPreferenceSetAttribute)(preference.get(), attribute, &value, sizeof value));
  };
  prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, kWorkspace);
  prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE);

  static const cublasLtHandle_t handle = create(LT(Create), LT(Destroy)).release();
  const auto a_layout = a.layout();
  const auto b_layout = b.layout();
  const auto out_layout = out.layout();
  cublasLtMatmulHeuristicResult_t best{};
  int found = 0;
  const cublasStatus_t status = LT(MatmulAlgoGetHeuristic)(
      handle, product.get(), b_layout.get(), a_layout.get(), out_layout.get(), out_layout.get(),
      preference.get(), 1, &best, &found);
  if (status != CUBLAS_STATUS_NOT_SUPPORTED && status != CUBLAS_STATUS_INVALID_VALUE) check(status);
  if (found == 0) {
    const auto format = [](const Dense& x) { return std::string(name_of(x.matrix().format)); };
    unsupported("cuBLASLt has no kernel with such scales on this GPU for " + format(a) + " x " +
                format(b) + " to " + format(out) + (bias != nullptr ? " with a bias" : ""));
  }
  const uint32_t alpha = integers ? 1 : 0x3F800000;  // one, in the type of the sums
  const uint32_t beta = 0;
  check(LT(Matmul)(handle, product.get(), &alpha, b.data(), b_layout.get(), a.data(),
                   a_layout.get(), &beta, out.data(), out_layout.get(), out.data(),
                   out_layout.get(), &best.algo, workspace.data(), kWorkspace, nullptr));
  gpu::wait();
}

void run_one(const Call& call, const GemmCall& gemm) {
  if (gemm.out.rows == 0 || gemm.out.columns == 0 || gemm.k() == 0) {
    unsupported("cuBLASLt takes no empty tensor");
  }
  const Packed packed(call, gemm);
  Epilogue epilogue = epilogue_of(call, gemm.out);
  Format sums = gemm.a.codes.format == Format::int8 ? Format::int32 : gemm.out.format;
  // cuBLASLt adds a bias before it rounds, and only one in its output's 16-bit format.
  std::optional<Dense> bias;
  if (epilogue.bias.data != nullptr && !epilogue.bias_after_round && sums != Format::int32) {
    if (epilogue.bias.format == sums && sums != Format::f32) {
      bias.emplace(sums, 1, packed.n);
      each_element(call, 1, gemm.out.columns, CopyBias{bias->matrix(), epilogue.bias});
      epilogue.bias.data = nullptr;
    } else {
      sums = Format::f32;
    }
  }
  const Dense out(sums, packed.m, packed.n, 0xFF);  // NaN, so that an unwritten element shows
  multiply(packed, gemm.fast, bias ? &*bias : nullptr, out);
  each_element(call, gemm.out.rows, gemm.out.columns, Finish{gemm, epilogue, out.matrix()});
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
