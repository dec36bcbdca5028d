#include "tools/free_kernel.h"

#include <algorithm>

#include "contract.h"
#include "fast/multiply.h"
#include "format_traits.h"
#include "ops/gemm/gemm_operation.h"

namespace fp8check::testing {
namespace {

using Run = std::pair<int64_t, int64_t>;

std::vector<Run> runs_of(const FreeKernel& kernel, const Gemm& gemm, Random& random) {
  std::vector<Run> runs;
  for (int64_t k = 0; k < gemm.k(); k = runs.back().second) {
    const int64_t length =
        kernel.uneven && random.below(4) == 0 ? 32 * (1 + random.below(3)) : kernel.run_length;
    runs.emplace_back(k, std::min({k + length, round_up(k + 1, gemm.group), gemm.k()}));
  }
  if (kernel.order == FreeKernel::Order::reversed) std::reverse(runs.begin(), runs.end());
  for (size_t i = runs.size(); kernel.order == FreeKernel::Order::shuffled && i > 1; --i) {
    std::swap(runs[i - 1], runs[random.below(static_cast<int64_t>(i))]);
  }
  return runs;
}

std::vector<float> run_sums(const Unit& unit, const Gemm& gemm, const Run& run) {
  std::vector<float> sums(gemm.m() * gemm.n());
  const int64_t length = run.second - run.first;
  if (gemm.a.codes.dtype() != Dtype::int8) {
    const int64_t stride = gemm.a.codes.strides()[0];
    fast::multiply(unit, {gemm.a.row(0, run.first), gemm.m(), stride},
                   {gemm.b.row(0, run.first), gemm.n(), stride}, length, sums.data());
    return sums;
  }
  for (int64_t i = 0; i < std::ssize(sums); ++i) {
    const std::byte* a = gemm.a.row(i / gemm.n(), run.first).codes;
    const std::byte* b = gemm.b.row(i % gemm.n(), run.first).codes;
    int sum = 0;
    for (int64_t k = 0; k < length; ++k) {
      sum += static_cast<int8_t>(a[k]) * static_cast<int8_t>(b[k]);
    }
    sums[i] = static_cast<float>(sum);
  }
  return sums;
}

void multiply(const FreeKernel& kernel, const Gemm& gemm, Tensor out) {
  Random random(gemm.k());
  const std::vector<Run> runs = runs_of(kernel, gemm, random);
  const auto rounded = [&](double x) { return kernel.f64 ? x : static_cast<float>(x); };
  const auto narrowed = [&](Dtype dtype, double x) {
    return dtype == Dtype::f32 ? rounded(x) : round_to(dtype, x);
  };
  const auto bias = [&](int64_t i) { return gemm.bias.empty() ? 0 : gemm.bias[i % gemm.n()]; };
  std::vector<double> total(out.size());
  std::vector<double> slice(out.size());
  for (int64_t i = 0; i < out.size() && kernel.bias_first; ++i) slice[i] = bias(i);
  for (const Run& run : runs) {
    const std::vector<float> sums = run_sums(kernel.unit, gemm, run);
    const bool ends_slice = &run == &runs.back() || (kernel.uneven && random.below(3) == 0);
    const int64_t group = gemm.group_at(run.first);
    for (int64_t i = 0; i < out.size(); ++i) {
      const double scale = static_cast<double>(gemm.a.scale(i / gemm.n(), group)) *
                           gemm.b.scale(i % gemm.n(), group);
      slice[i] = rounded(slice[i] + sums[i] * rounded(scale));
      if (!ends_slice) continue;
      total[i] = narrowed(kernel.partials, total[i] + narrowed(kernel.partials, slice[i]));
      slice[i] = 0;
    }
  }
  for (int64_t i = 0; i < out.size(); ++i) {
    const double sum = narrowed(kernel.rounded_first, total[i] + (kernel.bias_first ? 0 : bias(i)));
    out.set_code(i, encode(out.dtype(), sum, kernel.rounding, Overflow::ieee));
  }
}

}  // namespace

Case FreeKernel::run(Case made) const {
  made = with_blank_outputs(made);
  const std::vector<Gemm> gemms =
      dynamic_cast<const GemmOperation&>(find_operation(made.kernel)).load(made);
  for (int64_t i = 0; i < std::ssize(gemms); ++i) {
    multiply(*this, gemms[i], matrix_in(made.tensors.at("out"), i));
  }
  return made;
}

Verdict first_failure(const Request& request, const std::function<Case(const Case&)>& kernel) {
  for (const auto& planned : plan(request)) {
    Case made = planned.make();
    made.tensors["out"] = kernel(made).tensors.at("out");
    if (Verdict verdict = verify(made); verdict.status == Status::fail) return verdict;
  }
  return {};
}

Verdict misreading(const Request& request, const std::string& name,
                   const std::function<double(const Tensor&, int64_t)>& read) {
  return first_failure(request, [&](Case made) {
    const Tensor stored = made.tensors.at(name);
    // A misread e8m0 scale need not be one.
    Tensor& seen = made.tensors[name] =
        Tensor(stored.dtype() == Dtype::e8m0 ? Dtype::f32 : stored.dtype(), stored.shape());
    for (int64_t i = 0; i < seen.size(); ++i) seen.set_value(i, read(stored, i));
    return FreeKernel{{"wide", OneWindow{32, 25, 23, -133}, Evidence::assumed}}.run(made);
  });
}

}  // namespace fp8check::testing
