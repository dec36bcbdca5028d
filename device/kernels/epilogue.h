// From a GEMM's f32 sums to its output: slices of K, the bias and the rounding.
#pragma once

#include <algorithm>
#include <cstdlib>

#include "kernels/launch.h"

namespace fp8check::device {

struct Epilogue {
  Matrix out, bias;
  bool bias_after_round;
  Format partials;
  int64_t slices, slice_length;
  bool atomic;       // slices are added as they finish, in any order
  float* workspace;  // if there are several slices: [planes(), M, N]

  [[nodiscard]] FP8CHECK_ANYWHERE int64_t planes() const { return atomic ? 1 : slices; }

  // Takes one element's sum over one slice.
  FP8CHECK_DEVICE void deliver(int64_t slice, int64_t row, int64_t column, float sum) const {
    sum = rounded(partials, sum);
    if (slices == 1) {
      finish(row, column, sum);
    } else if (atomic) {
      update(&workspace[row * out.columns + column],
             [&](float before) { return rounded(partials, before + sum); });
    } else {
      workspace[(slice * out.rows + row) * out.columns + column] = sum;
    }
  }

  FP8CHECK_DEVICE void finish(int64_t row, int64_t column, float sum) const {
    if (bias.data != nullptr) {
      sum = (bias_after_round ? rounded(out.format, sum) : sum) + bias.load(0, column);
    }
    out.store(row, column, sum);
  }
};

struct AddSlices {
  static constexpr int kThreads = 64, kLanes = 64;
  static constexpr int64_t kElements = 4096;  // for each block
  struct Shared {};

  Epilogue epilogue;

  FP8CHECK_DEVICE void operator()(Shared& /*shared*/, int64_t block, int thread) const {
    const int64_t columns = epilogue.out.columns;
    const int64_t size = epilogue.out.rows * columns;
    const int64_t end = least((block + 1) * kElements, size);
    for (int64_t i = block * kElements + thread; i < end; i += kThreads) {
      float sum = epilogue.workspace[i];
      for (int64_t slice = 1; slice < epilogue.planes(); ++slice) {
        sum = rounded(epilogue.partials, sum + epilogue.workspace[slice * size + i]);
      }
      epilogue.finish(i / columns, i % columns, sum);
    }
  }
};

// One that can finish(), and takes no slices.
inline Epilogue epilogue_of(const Call& call, const Matrix& out) {
  Epilogue epilogue{};
  epilogue.out = out;
  if (call.has("bias")) {
    epilogue.bias = call.floats("bias");
    require(epilogue.bias.rows == 1 && epilogue.bias.columns == out.columns, "a bias of [N]");
  }
  epilogue.bias_after_round = call.choice("bias_add", {"f32", "after-round"}) == 1;
  return epilogue;
}

// Calls multiply(epilogue), which launches a kernel that delivers every slice of every element of
// `out`, and then adds the slices.
template <class Launch>
void with_epilogue(const Call& call, const Matrix& out, int64_t k, Launch multiply) {
  Epilogue epilogue = epilogue_of(call, out);
  const bool narrow = call.choice("partials", {"f32", "bf16", "f16"}) > 0;
  epilogue.partials = format_named(call.key("partials"));
  const std::string splits = call.key("splits");
  int64_t most = narrow ? 2 : 1;
  if (splits != "any") most = std::strtoll(splits.c_str(), nullptr, 10);
  require(most >= 1, "splits to be `any` or a positive number");
  k = std::max<int64_t>(k, 1);
  epilogue.slice_length = pieces(pieces(k, std::min(most, k)), 128) * 128;
  epilogue.slices = pieces(k, epilogue.slice_length);
  if (epilogue.slices == 1) return multiply(epilogue);

  const int64_t size = out.rows * out.columns;
  epilogue.atomic = call.choice("deterministic", {"true", "false"}) == 1;
  Scratch workspace(epilogue.planes() * size * sizeof(float), epilogue.atomic ? 0 : 0xFF);
  epilogue.workspace = reinterpret_cast<float*>(workspace.data());
  multiply(epilogue);
  launch(call, pieces(size, AddSlices::kElements), AddSlices{epilogue});
}

}  // namespace fp8check::device
