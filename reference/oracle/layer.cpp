#include "oracle/layer.h"

#include <boost/multiprecision/cpp_bin_float.hpp>

namespace fp8check::oracle {
namespace {

using LayerReal = boost::multiprecision::number<
    boost::multiprecision::cpp_bin_float<100, boost::multiprecision::digit_base_2>,
    boost::multiprecision::et_off>;

}  // namespace

std::vector<double> normalised(const std::vector<double>& z, double eps) {
  LayerReal squares = 0;
  for (const double x : z) squares += LayerReal(x) * x;
  const LayerReal root = sqrt(squares / z.size() + eps);
  std::vector<double> row = z;
  for (double& x : row) x = static_cast<double>(x / root);
  return row;
}

double silu(double gate) { return static_cast<double>(gate / (1 + exp(LayerReal(-gate)))); }

}  // namespace fp8check::oracle
