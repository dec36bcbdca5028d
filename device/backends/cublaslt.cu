// `blockscale` on cuBLASLt. Tensors are copied into the padded, dense layouts that it demands.
#include <cublasLt.h>
#include <dlfcn.h>

#include <memory>
#include <optional>

#include "kernels/blockscale_call.h"
#include "kernels/epilogue.h"
#include "kernels/gemm.h"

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

constexpr int64_t kGroup = 128;  // K under one of cuBLASLt's scales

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
    *to.at(row, k / group * kGroup + k % group) = *from.at(row, k);
  }
};

struct CopyValue {
  Matrix to, from;
  int64_t repeats = 1;  // of each row

  FP8CHECK_DEVICE void operator()(int64_t row, int64_t column) const {
    to.store(row, column, from.load(row / repeats, column));
  }
};

struct Finish {
  Epilogue epilogue;
  Matrix sums;

  FP8CHECK_DEVICE void operator()(int64_t row, int64_t column) const {
    epilogue.finish(row, column, sums.load(row, column));
  }
};

cudaDataType type_of(Format format) {
  if (format == Format::e4m3fn) return CUDA_R_8F_E4M3;
  if (format == Format::e5m2) return CUDA_R_8F_E5M2;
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

// A product in the form that cuBLASLt takes.
struct Packed {
  bool blocks;  // b has 128x128 scales; otherwise they are repeated for each row
  int64_t m, n, k, groups;
  Dense a, b, a_scale, b_scale;

  Packed(const Call& call, const BlockscaleCall& gemm)
      : blocks(gemm.block_rows == 128),
        m(padded(gemm.a.rows, 4)),
        n(padded(gemm.b.rows, 16)),
        k(padded(gemm.a.columns / gemm.group * kGroup + gemm.a.columns % gemm.group, 16)),
        groups(gemm.a_scale.columns),
        a(gemm.a.format, m, k),
        b(gemm.b.format, n, k),
        a_scale(Format::f32, groups, m),
        b_scale(Format::f32, blocks ? gemm.b_scale.rows : groups, blocks ? padded(groups, 4) : n) {
    each_element(call, gemm.a.rows, gemm.a.columns, CopyCode{a.matrix(), {gemm.a}, gemm.group});
    each_element(call, gemm.b.rows, gemm.b.columns,
                 CopyCode{b.matrix(), {gemm.b, gemm.preshuffled}, gemm.group});
    each_element(call, gemm.a.rows, groups, CopyValue{a_scale.matrix().transposed(), gemm.a_scale});
    if (blocks) {
      each_element(call, gemm.b_scale.rows, groups, CopyValue{b_scale.matrix(), gemm.b_scale});
    } else {
      each_element(call, gemm.b.rows, groups,
                   CopyValue{b_scale.matrix().transposed(), gemm.b_scale, gemm.block_rows});
    }
  }
};

// out' = b * a', so cuBLASLt's A is our b. `bias` may be null.
void multiply(const Packed& packed, const Dense* bias, const Dense& out) {
  const auto& [blocks, m, n, k, groups, a, b, a_scale, b_scale] = packed;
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
    unsupported("cuBLASLt has no block-scaled kernel on this GPU for " + format(a) + " x " +
                format(b) + " to " + format(out) + (bias != nullptr ? " with a bias" : ""));
  }
  const float alpha = 1;
  const float beta = 0;
  check(LT(Matmul)(handle, product.get(), &alpha, b.data(), b_layout.get(), a.data(),
                   a_layout.get(), &beta, out.data(), out_layout.get(), out.data(),
                   out_layout.get(), &best.algo, workspace.data(), kWorkspace, nullptr));
  gpu::wait();
}

void run(const Call& call) {
  if (call.kernel() != "blockscale") unsupported("the cuBLASLt back end runs only blockscale");
  const BlockscaleCall gemm(call);
  if (gemm.a.rows == 0 || gemm.b.rows == 0 || gemm.a.columns == 0) {
    unsupported("cuBLASLt takes no empty tensor");
  }
  const Packed packed(call, gemm);
  Epilogue epilogue = epilogue_of(call, gemm.out);
  Format sums = gemm.out.format;
  // cuBLASLt adds a bias before it rounds, and only one in its output's 16-bit format.
  std::optional<Dense> bias;
  if (epilogue.bias.data != nullptr && !epilogue.bias_after_round) {
    if (epilogue.bias.format == sums && sums != Format::f32) {
      bias.emplace(sums, 1, packed.n);
      each_element(call, 1, gemm.b.rows, CopyValue{bias->matrix(), epilogue.bias});
      epilogue.bias.data = nullptr;
    } else {
      sums = Format::f32;
    }
  }
  const Dense out(sums, packed.m, packed.n, 0xFF);  // NaN, so that an unwritten element shows
  multiply(packed, bias ? &*bias : nullptr, out);
  each_element(call, gemm.out.rows, gemm.out.columns, Finish{epilogue, out.matrix()});
}

}  // namespace
}  // namespace fp8check::device

const fp8check_plugin* fp8check_plugin_v1() {
  using namespace fp8check::device;
  static const fp8check_plugin plugin = gpu::plugin("cublaslt", run);
  return &plugin;
}
