// `blockscale` on cuBLASLt. Tensors are copied into the padded, dense layouts that it demands.
#include <cublasLt.h>
#include <dlfcn.h>

#include <memory>

#include "kernels/blockscale_call.h"
#include "kernels/launch.h"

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

struct CopyMatrix {
  static constexpr int kThreads = 256;
  struct Shared {};

  Matrix to, from;

  FP8CHECK_DEVICE void operator()(Shared& /*shared*/, int64_t block, int thread) const {
    const int64_t columns = least(to.columns, from.columns);
    const int64_t row = (block * kThreads + thread) / columns;
    const int64_t column = (block * kThreads + thread) % columns;
    if (row >= least(to.rows, from.rows)) return;
    for (int i = 0; i < bytes_in(to.format); ++i) to.at(row, column)[i] = from.at(row, column)[i];
  }
};

// Copies the elements that both have.
void copy_matrix(const Call& call, const Matrix& to, const Matrix& from) {
  const int64_t size = std::min(to.rows, from.rows) * std::min(to.columns, from.columns);
  launch(call, pieces(size, CopyMatrix::kThreads), CopyMatrix{to, from});
}

cudaDataType type_of(Format format) {
  if (format == Format::e4m3fn) return CUDA_R_8F_E4M3;
  if (format == Format::e5m2) return CUDA_R_8F_E5M2;
  if (format == Format::f16) return CUDA_R_16F;
  if (format == Format::bf16) return CUDA_R_16BF;
  if (format == Format::f32) return CUDA_R_32F;
  unsupported("cuBLASLt lacks " + std::string(name_of(format)));
}

// A dense row-major copy, padded with zeros to multiples of these numbers of rows and columns.
class Packed {
 public:
  Packed(const Call& call, const Matrix& from, int64_t rows, int64_t columns)
      : matrix_(padded(from, rows, columns)), buffer_(matrix_.rows * matrix_.row_stride, 0) {
    matrix_.data = buffer_.data();
    copy_matrix(call, matrix_, from);
  }

  [[nodiscard]] const Matrix& matrix() const { return matrix_; }
  [[nodiscard]] void* data() const { return matrix_.data; }

  // cuBLASLt is column-major, so it sees the transpose.
  [[nodiscard]] auto layout() const {
    return create(LT(MatrixLayoutCreate), LT(MatrixLayoutDestroy), type_of(matrix_.format),
                  matrix_.columns, matrix_.rows, matrix_.columns);
  }

 private:
  static Matrix padded(Matrix matrix, int64_t rows, int64_t columns) {
    matrix.rows = pieces(matrix.rows, rows) * rows;
    matrix.columns = pieces(matrix.columns, columns) * columns;
    matrix.column_stride = bytes_in(matrix.format);
    matrix.row_stride = matrix.columns * matrix.column_stride;
    return matrix;
  }

  Matrix matrix_;
  gpu::Buffer buffer_;
};

void refuse_what_it_lacks(const Call& call, const BlockscaleCall& gemm) {
  if (gemm.group != 128 || (gemm.block_rows != 1 && gemm.block_rows != 128)) {
    unsupported("cuBLASLt has only 1x128 and 128x128 scales");
  }
  if (gemm.preshuffled) unsupported("cuBLASLt has no preshuffled weights");
  if (gemm.a_scale.format != Format::f32 || gemm.b_scale.format != Format::f32) {
    unsupported("cuBLASLt needs f32 scales");
  }
  if (gemm.a.rows == 0 || gemm.b.rows == 0 || gemm.a.columns == 0) {
    unsupported("cuBLASLt takes no empty tensor");
  }
  if (call.has("bias") && call.key("bias_add") != "f32") {
    unsupported("cuBLASLt adds the bias before it rounds");
  }
}

// out' = b * a', so cuBLASLt's A is our b.
void run(const Call& call) {
  if (call.kernel() != "blockscale") unsupported("the cuBLASLt back end runs only blockscale");
  const BlockscaleCall gemm(call);
  refuse_what_it_lacks(call, gemm);
  constexpr int64_t kM = 4, kN = 16, kK = 16;  // what the dimensions must be multiples of
  const bool blocks = gemm.block_rows == 128;
  const Packed a(call, gemm.a, kM, kK);
  const Packed b(call, gemm.b, kN, kK);
  const Packed out(call, gemm.out, kM, kN);  // copied, so that an unwritten element shows
  const Packed a_scale(call, gemm.a_scale.transposed(), 1, kM);
  const Packed b_scale(call, blocks ? gemm.b_scale : gemm.b_scale.transposed(), 1, blocks ? 4 : kN);

  const auto product =
      create(LT(MatmulDescCreate), LT(MatmulDescDestroy), CUBLAS_COMPUTE_32F, CUDA_R_32F);
  const auto set = [&](cublasLtMatmulDescAttributes_t attribute, auto value) {
    check(LT(MatmulDescSetAttribute)(product.get(), attribute, &value, sizeof value),
          FP8CHECK_UNSUPPORTED);
  };
  set(CUBLASLT_MATMUL_DESC_TRANSA, CUBLAS_OP_T);
  set(CUBLASLT_MATMUL_DESC_A_SCALE_MODE, blocks ? CUBLASLT_MATMUL_MATRIX_SCALE_BLK128x128_32F
                                                : CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F);
  set(CUBLASLT_MATMUL_DESC_B_SCALE_MODE, CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F);
  set(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, b_scale.data());
  set(CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, a_scale.data());
  std::string formats = std::string(name_of(gemm.a.format)) + " x " +
                        std::string(name_of(gemm.b.format)) + " to " +
                        std::string(name_of(gemm.out.format));
  std::unique_ptr<Packed> bias;
  if (call.has("bias")) {
    bias = std::make_unique<Packed>(call, call.floats("bias"), 1, kN);
    set(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
    set(CUBLASLT_MATMUL_DESC_BIAS_DATA_TYPE, type_of(bias->matrix().format));
    set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias->data());
    formats += " with a bias in " + std::string(name_of(bias->matrix().format));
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
    unsupported("cuBLASLt has no block-scaled kernel for " + formats + " on " + call.arch());
  }
  const float alpha = 1;
  const float beta = 0;
  check(LT(Matmul)(handle, product.get(), &alpha, b.data(), b_layout.get(), a.data(),
                   a_layout.get(), &beta, out.data(), out_layout.get(), out.data(),
                   out_layout.get(), &best.algo, workspace.data(), kWorkspace, nullptr));
  gpu::wait();
  copy_matrix(call, gemm.out, out.matrix());
}

}  // namespace
}  // namespace fp8check::device

const fp8check_plugin* fp8check_plugin_v1() {
  using namespace fp8check::device;
  static const fp8check_plugin plugin =
      gpu::plugin("cublaslt", [](void* /*context*/, const fp8check_call* call, char* message) {
        return guarded(message, [&] {
          gpu::require_arch(*call);
          run(Call(*call));
        });
      });
  return &plugin;
}
