#include "core/magnitude.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "core/contract.h"
#include "fast/parallel.h"
#include "gemm/gemm.h"

namespace fp8check {
namespace {

// Values that are further apart than this many binades mean nothing to each other, under one scale
// or in one f32 sum. e5m2 spans 32.
constexpr int kBinadesTogether = 36;

// How many consecutive indices of an axis share a scale or an output. 1 if they are independent.
int64_t tied_indices(const Signature& signature, const Case& made, const Axis& axis,
                     int64_t length) {
  int64_t tied = 1;
  for (const TensorDeclaration& other : signature.tensors) {
    if (!other.is_in(made)) continue;
    const auto found = std::ranges::find(other.axes, axis.dimension, &Axis::dimension);
    if (found != other.axes.end()) {
      tied = std::max(tied, found->per);
    } else if (is_output(other.name)) {
      return length;
    }
  }
  return tied;
}

// A tensor is cut into blocks of its last two axes.
struct TiedBlock {
  int64_t height, width;
  bool moves_whole;  // its elements are tied, so those within the limit move with the others
};

// `indices` are those of one block.
void scale_down(const TiedBlock& block, const std::vector<int64_t>& indices, double limit,
                Tensor& tensor) {
  std::vector<std::pair<double, int64_t>> sizes;
  for (const int64_t i : indices) {
    const double size = std::abs(tensor.value(i));
    if (std::isfinite(size) && size > (block.moves_whole ? 0 : limit)) sizes.emplace_back(size, i);
  }
  // The largest value decides the factor of all that are near it, and so on with those that are
  // left.
  while (!sizes.empty()) {
    const double top = std::ranges::max(sizes).first;
    if (top <= limit) return;
    double factor = pow2(exponent_of(limit) - exponent_of(top));
    if (top * factor > limit) factor /= 2;
    std::erase_if(sizes, [&](const auto& entry) {
      if (entry.first < top * pow2(-kBinadesTogether)) return false;
      tensor.set_value(entry.second, tensor.value(entry.second) * factor);
      return true;
    });
  }
}

bool is_over(const Tensor& tensor, double limit) {
  for (int64_t i = 0; i < tensor.size(); ++i) {
    const double size = std::abs(tensor.value(i));
    if (size > limit && std::isfinite(size)) return true;
  }
  return false;
}

void limit_tensor(const TiedBlock& block, double limit, Tensor& tensor) {
  tensor = Tensor::copy_of(tensor.dtype(), tensor.shape(), tensor.contiguous().data());
  const int64_t columns = tensor.shape().empty() ? 1 : tensor.shape().back();
  const int64_t rows = tensor.size() / columns;
  fast::parallel_for(ceil_div(rows, block.height), [&](int64_t band) {
    std::vector<int64_t> indices;
    for (int64_t left = 0; left < columns; left += block.width) {
      indices.clear();
      for (int64_t row = band * block.height; row < std::min((band + 1) * block.height, rows);
           ++row) {
        for (int64_t j = left; j < std::min(left + block.width, columns); ++j) {
          indices.push_back(row * columns + j);
        }
      }
      scale_down(block, indices, limit, tensor);
    }
  });
}

}  // namespace

void check_magnitude(double limit) {
  constexpr double kLeast = 512;
  if (limit >= kLeast) return;
  throw Error(fmt::format(
      "supports magnitude={}: it must be {} or more, since probes need room for e4m3's largest "
      "code, 448, and for a value that saturates it",
      limit, kLeast));
}

void limit_magnitude(const Signature& signature, double limit, Case& made) {
  for (const TensorDeclaration& declared : signature.tensors) {
    const auto found = made.tensors.find(declared.name);
    if (found == made.tensors.end() || declared.name.ends_with("scale")) continue;
    Tensor& tensor = found->second;
    if (std::ranges::count(float_dtypes(), tensor.dtype()) == 0 || !is_over(tensor, limit))
      continue;
    const auto length = [&](int64_t back) {
      return back <= std::ssize(tensor.shape()) ? tensor.shape().end()[-back] : 1;
    };
    const auto tied = [&](int64_t back) {
      if (back > std::ssize(declared.axes)) return length(back);
      return tied_indices(signature, made, declared.axes.end()[-back], length(back));
    };
    const bool moves_whole = tied(1) > 1;
    limit_tensor({tied(2), moves_whole ? tied(1) : length(1), moves_whole}, limit, tensor);
  }
}

}  // namespace fp8check
