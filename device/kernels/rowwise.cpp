// rmsnorm and silu-mul. Values that are to be quantized go to the quantizer through scratch.
#include <cstdlib>

#include "kernels/activation.h"
#include "kernels/for_each.h"
#include "kernels/subcall.h"

namespace fp8check::device {
namespace {

// The last step of both.
struct Product {
  Matrix out;
  Format first, second;  // what the factor and the product are rounded to

  FP8CHECK_DEVICE void store(int64_t row, int64_t column, float factor, float weight) const {
    out.store(row, column, rounded(second, rounded(first, factor) * weight));
  }
};

template <class Launch>
void with_product(const Call& call, const Matrix& x, int64_t columns, Launch launch_rows) {
  const int rounds = call.choice("rounds", {"each", "none", "last", "any"});
  const Format first = rounds == 0 ? x.format : Format::f32;
  const Format second = rounds == 1 ? Format::f32 : x.format;
  const Matrix out = call.matrix("out");
  require(out.rows == x.rows && out.columns == columns, "an out that fits x");
  const std::string quant = call.key("quant");
  if (quant == "none") return launch_rows(Product{call.floats("out"), first, second});

  const ScratchTensor values(Format::f32, 1, x.rows, columns);
  launch_rows(Product{values.matrix(), first, second});
  Subcall quantizer(call, quant == "static" ? "quant-tensor" : "quant-" + quant);
  quantizer.set("x", values);
  quantizer.run();
}

}  // namespace

// One block for each row.
struct Rmsnorm {
  static constexpr int kThreads = 64, kLanes = 32;
  struct Shared {
    float sums[kThreads];
  };

  Matrix x, weight, residual, out_residual;
  Format sum_format;
  float eps;
  Product product;

  [[nodiscard]] FP8CHECK_DEVICE float input(int64_t row, int64_t k) const {
    if (residual.data == nullptr) return x.load(row, k);
    return rounded(sum_format, x.load(row, k) + residual.load(row, k));
  }

  FP8CHECK_DEVICE void operator()(Shared& shared, int64_t row, int thread) const {
    float sum = 0;
    for (int64_t k = thread; k < x.columns; k += kThreads) {
      const float z = input(row, k);
      sum = fmaf(z, z, sum);
    }
    shared.sums[thread] = sum;
    barrier();
    sum = 0;
    for (const float part : shared.sums) sum += part;
    const float r = inverse_root(sum / static_cast<float>(x.columns) + eps);
    for (int64_t k = thread; k < x.columns; k += kThreads) {
      const float z = input(row, k);
      if (residual.data != nullptr) out_residual.store(row, k, z);
      product.store(row, k, z * r, weight.load(0, k));
    }
  }
};

struct SiluMul {
  Matrix x;
  Product product;

  FP8CHECK_DEVICE void operator()(int64_t index) const {
    const int64_t half = x.columns / 2;
    const int64_t row = index / half;
    const int64_t column = index % half;
    product.store(row, column, silu(x.load(row, column)), x.load(row, half + column));
  }
};

void run_rmsnorm(const Call& call) {
  Rmsnorm norm{};
  const Matrix& x = norm.x = call.floats("x");
  norm.weight = call.floats("weight");
  require(norm.weight.rows == 1 && norm.weight.columns == x.columns, "a weight of [K]");
  if (call.has("residual")) {
    norm.residual = call.floats("residual");
    norm.out_residual = call.floats("out_residual");
    for (const Matrix& other : {norm.residual, norm.out_residual}) {
      require(other.rows == x.rows && other.columns == x.columns, "residuals of x's shape");
    }
  }
  norm.sum_format = call.key("residual_sum") == "rounded" ? x.format : Format::f32;
  norm.eps = std::strtof(call.key("eps").c_str(), nullptr);
  with_product(call, x, x.columns, [&](const Product& product) {
    norm.product = product;
    launch(call, x.rows, norm);
  });
}

void run_silu_mul(const Call& call) {
  const Matrix x = call.floats("x");
  require(x.columns % 2 == 0, "an x of [M,2N]");
  with_product(call, x, x.columns / 2, [&](const Product& product) {
    for_each(call, x.rows * x.columns / 2, SiluMul{x, product});
  });
}

}  // namespace fp8check::device
