#include <cmath>

#include "core/contract.h"
#include "selftest/selftest.h"

namespace fp8check {

// DeepGEMM's tests ask for a similarity within 10^-3 of one. aiter's checkAllclose has rtol and
// atol of 10^-2, and lets 5% of the elements exceed them.
Rejections baselines_reject(const Case& got, const Case& expected) {
  constexpr double kMostDissimilar = 1e-3;
  constexpr double kTolerance = 1e-2;
  constexpr double kAllowance = 0.05;
  Rejections rejected{};
  for (const auto& [name, truth] : expected.tensors) {
    if (!is_output(name)) continue;
    const Tensor& output = got.tensors.at(name);
    double dot = 0, own_squares = 0, true_squares = 0, far = 0;
    for (int64_t i = 0; i < truth.size(); ++i) {
      const double x = output.value(i);
      const double y = truth.value(i);
      if (!std::isfinite(y)) continue;  // padding
      dot += x * y;
      own_squares += x * x;
      true_squares += y * y;
      far += std::abs(x - y) <= kTolerance * (1 + std::abs(y)) ? 0 : 1;
    }
    rejected[0] |=
        true_squares > 0 && !(1 - dot / std::sqrt(own_squares * true_squares) <= kMostDissimilar);
    rejected[1] |= far > 0;
    rejected[2] |= far > kAllowance * static_cast<double>(truth.size());
  }
  return rejected;
}

}  // namespace fp8check
