#include "ops/gemm/cpu_kernel.h"

#include <algorithm>
#include <cmath>

#include "core/tensors.h"
#include "fast/multiply.h"

namespace fp8check {
namespace {

std::vector<KRun> runs_of(const GemmKernel& kernel, const Gemm& gemm) {
  if (kernel.hooks.runs) return kernel.hooks.runs(gemm);
  Random random(gemm.k());
  const int64_t slice = round_up(ceil_div(gemm.k(), kernel.splits), gemm.k() > 512 ? 128 : kCut);
  std::vector<KRun> runs;
  for (int64_t k = 0; k < gemm.k(); k = runs.back().end) {
    const int64_t length =
        kernel.uneven && random.below(4) == 0 ? kCut * (1 + random.below(3)) : kernel.run_length;
    runs.push_back(
        {k, std::min({k + length, round_up(k + 1, gemm.group), round_up(k + 1, slice), gemm.k()})});
  }
  if (kernel.order == GemmKernel::Order::reversed) std::ranges::reverse(runs);
  for (size_t i = runs.size(); kernel.order == GemmKernel::Order::shuffled && i > 1; --i) {
    std::swap(runs[i - 1], runs[random.below(static_cast<int64_t>(i))]);
  }
  for (size_t i = 0; i + 1 < runs.size(); ++i) {
    runs[i].ends_slice = runs[i].begin / slice != runs[i + 1].begin / slice ||
                         (kernel.uneven && random.below(3) == 0);
  }
  return runs;
}

// One operand, as a kernel reads it.
struct Reading {
  const Gemm& gemm;
  const Operand& operand;
  const GemmHooks::Reader &misread_code, &misread_scale;

  Reading(const GemmKernel& kernel, const Gemm& whole, size_t side)
      : gemm(whole),
        operand(side == 0 ? whole.a : whole.b),
        misread_code(kernel.hooks.code[side]),
        misread_scale(kernel.hooks.scale[side]) {}

  [[nodiscard]] double code(int64_t row, int64_t k) const {
    const OperandElement at{gemm, operand, row, k};
    return misread_code ? misread_code(at) : at.value();
  }
  [[nodiscard]] double scale(int64_t row, const KRun& run) const {
    const int64_t k = std::min(run.scale_at, gemm.k() - 1);
    return misread_scale ? misread_scale({gemm, operand, row, run.scale_at})
                         : operand.scale(row, gemm.group_at(k));
  }

  // Rows of this length, in the first format that holds them. Misread codes may need a wider one.
  [[nodiscard]] Tensor codes(int64_t length) const {
    if (!misread_code && length == gemm.k()) return operand.codes;
    const int64_t rows = operand.codes.shape()[0];
    std::vector<double> values(rows * length);
    for (int64_t i = 0; i < std::ssize(values); ++i) values[i] = code(i / length, i % length);
    Tensor held;
    for (const Dtype dtype : {operand.codes.dtype(), Dtype::bf16, Dtype::f16}) {
      held = Tensor(dtype, {rows, length});
      int64_t i = 0;
      for (; i < held.size(); ++i) {
        held.set_value(i, values[i]);
        const double kept = held.value(i);
        if (kept != values[i] && !(std::isnan(kept) && std::isnan(values[i]))) break;
      }
      if (i == held.size()) break;
    }
    return held;
  }
};

// The arithmetic after the unit, for one element.
class Accumulator {
 public:
  Accumulator(const GemmKernel& kernel, const Gemm& gemm, int64_t row, int64_t column)
      : kernel_(&kernel),
        gemm_(&gemm),
        bias_(gemm.bias.empty()   ? 0
              : kernel.hooks.bias ? kernel.hooks.bias(gemm, row, column)
                                  : gemm.bias[column]),
        after_round_(gemm.contract.bias_after_round != kernel.hooks.other_bias_add),
        slice_(adds_bias() && kernel.bias_first ? folded(bias_) : 0) {}

  void add(const KRun& run, double sum, double a_scale, double b_scale) {
    const GemmHooks& hooks = kernel_->hooks;
    if (hooks.stale_unit) sum = last_run_ += sum;
    if (hooks.run_sum) sum = hooks.run_sum(sum);
    double factor = kernel_->scaling == Schedule::Order::a_then_b ? b_scale : a_scale;
    if (kernel_->scaling == Schedule::Order::product || hooks.scale_product || folds()) {
      factor = held(a_scale * b_scale);
      factor = folded(hooks.scale_product ? hooks.scale_product(factor) : factor);
    } else {
      sum = held(sum * (kernel_->scaling == Schedule::Order::a_then_b ? a_scale : b_scale));
    }
    slice_ = held(slice_ + (kernel_->fused ? sum * factor : held(sum * factor)));
    if (hooks.running_sum) slice_ = hooks.running_sum(slice_);
    if (run.ends_slice) end_slice();
  }

  double finish() {
    end_slice();
    double sum = held(total_ + (adds_bias() && !kernel_->bias_first ? folded(bias_) : 0));
    if (gemm_->result_scale && !folds()) sum = with_result_scale(sum);
    if (kernel_->hooks.bias_unscaled) sum += bias_;
    sum = narrowed(kernel_->rounded_first, sum, Rounding::nearest_even);
    return kernel_->hooks.total ? kernel_->hooks.total(sum) : sum;
  }

  uint32_t output(Dtype out) {
    const GemmContract& contract = gemm_->contract;
    const double sum = finish();
    if (kernel_->hooks.cast && !std::isnan(sum)) {
      return kernel_->hooks.cast(sum, contract.saturates() ? largest(out) : INFINITY);
    }
    const uint32_t code = encode(out, sum, rounding(), contract.overflow);
    if (!after_round_) return code;
    return encode(out, static_cast<float>(decode(out, code) + bias_), later_rounding(),
                  contract.overflow);
  }

 private:
  [[nodiscard]] Rounding rounding() const {
    return kernel_->rounding.value_or(gemm_->contract.rounding);
  }
  [[nodiscard]] Rounding later_rounding() const {
    return kernel_->rounds_alike ? gemm_->contract.rounding : Rounding::nearest_even;
  }
  [[nodiscard]] bool adds_bias() const { return !after_round_ && !kernel_->hooks.bias_unscaled; }

  [[nodiscard]] double with_result_scale(double x) const {
    double scale = gemm_->result_scale.value_or(1);
    if (kernel_->hooks.result_scale) scale = kernel_->hooks.result_scale(scale);
    if (!gemm_->contract.divides) return held(x * scale);
    return held(kernel_->result == GemmKernel::Result::last ? x / scale : x * held(1 / scale));
  }
  [[nodiscard]] bool folds() const {
    return gemm_->result_scale && kernel_->result == GemmKernel::Result::folded;
  }
  [[nodiscard]] double folded(double x) const { return folds() ? with_result_scale(x) : x; }

  [[nodiscard]] double held(double x) const { return kernel_->f64 ? x : static_cast<float>(x); }
  [[nodiscard]] double narrowed(Dtype dtype, double x, Rounding how) const {
    if (dtype == Dtype::f32) return held(x);
    return decode(dtype, encode(dtype, held(x), how, Overflow::ieee));
  }
  void end_slice() {
    const double slice = narrowed(kernel_->partials, slice_, rounding());
    total_ = narrowed(kernel_->partials, total_ + slice, later_rounding());
    slice_ = 0;
  }

  const GemmKernel* kernel_;
  const Gemm* gemm_;
  double bias_;
  bool after_round_;
  double slice_, total_ = 0, last_run_ = 0;
};

std::vector<float> unit_sums(const Unit& unit, const Tensor& a, const Tensor& b, const KRun& run) {
  const int64_t n = b.shape()[0];
  const int64_t length = run.end - run.begin;
  const auto panel = [&](const Tensor& codes) {
    return fast::Panel{{codes.dtype(), codes.data() + run.begin * codes.strides()[1]},
                       codes.shape()[0],
                       codes.strides()[0]};
  };
  std::vector<float> sums(a.shape()[0] * n);
  if (a.dtype() != Dtype::int8 || b.dtype() != Dtype::int8) {
    const bool for_integers = std::holds_alternative<IntegerStep>(unit.family);
    fast::multiply(for_integers ? exact_stand_in() : unit, panel(a), panel(b), length, sums.data());
    return sums;
  }
  for (int64_t i = 0; i < std::ssize(sums); ++i) {
    const std::byte* x = a.data() + i / n * a.strides()[0] + run.begin;
    const std::byte* y = b.data() + i % n * b.strides()[0] + run.begin;
    int sum = 0;
    for (int64_t k = 0; k < length; ++k)
      sum += static_cast<int8_t>(x[k]) * static_cast<int8_t>(y[k]);
    sums[i] = static_cast<float>(sum);
  }
  return sums;
}

// A unit takes int8 only with int8.
void match_formats(Tensor& codes, const Tensor& other) {
  if (codes.dtype() != Dtype::int8 || other.dtype() == Dtype::int8) return;
  codes = tensor_from(Dtype::bf16, codes.shape(), floats_of(codes));
}

std::vector<Accumulator> accumulate_all(const GemmKernel& kernel, const Gemm& gemm) {
  const std::vector<KRun> runs = runs_of(kernel, gemm);
  int64_t length = gemm.k();
  for (const KRun& run : runs) length = std::max(length, run.end);
  const Reading a(kernel, gemm, 0);
  const Reading b(kernel, gemm, 1);
  Tensor a_codes = a.codes(length);
  Tensor b_codes = b.codes(length);
  match_formats(a_codes, b_codes);
  match_formats(b_codes, a_codes);
  const int64_t n = gemm.n();
  std::vector<Accumulator> all;
  all.reserve(gemm.m() * n);
  for (int64_t i = 0; i < gemm.m() * n; ++i) all.emplace_back(kernel, gemm, i / n, i % n);
  std::vector<double> b_scales(n);
  for (const KRun& run : runs) {
    const std::vector<float> sums = unit_sums(kernel.unit, a_codes, b_codes, run);
    for (int64_t j = 0; j < n; ++j) b_scales[j] = b.scale(j, run);
    for (int64_t i = 0; i < gemm.m(); ++i) {
      const double a_scale = a.scale(i, run);
      for (int64_t j = 0; j < n; ++j)
        all[i * n + j].add(run, sums[i * n + j], a_scale, b_scales[j]);
    }
  }
  return all;
}

}  // namespace

std::vector<KRun> slice_of(const Gemm& gemm, int64_t begin, int64_t end, int64_t run) {
  std::vector<KRun> runs;
  for (int64_t k = begin; k < end; k = runs.back().end) {
    runs.push_back({k, std::min({k + run, round_up(k + 1, gemm.group), end})});
  }
  if (!runs.empty()) runs.back().ends_slice = true;
  return runs;
}

double code_value(const Operand& operand, int64_t index) {
  static const auto tables = [] {
    std::array<std::array<double, 256>, kFormats.size()> all{};
    for (size_t i = 0; i < all.size() * 256; ++i) {
      all[i / 256][i % 256] = decode(static_cast<Dtype>(i / 256), i % 256);
    }
    return all;
  }();
  const Tensor& codes = operand.codes;
  if (index >= codes.size()) return 0;
  if (!is_fp8(codes.dtype())) return codes.value(index);
  return tables[static_cast<size_t>(codes.dtype())][static_cast<uint8_t>(codes.data()[index])];
}

std::vector<double> GemmKernel::sums(const Gemm& gemm) const {
  std::vector<double> all;
  for (Accumulator& sum : accumulate_all(*this, gemm)) all.push_back(sum.finish());
  return all;
}

void GemmKernel::multiply(const Gemm& gemm, Tensor out) const {
  std::vector<Accumulator> all = accumulate_all(*this, gemm);
  for (int64_t i = 0; i < out.size(); ++i) out.set_code(i, all[i].output(out.dtype()));
}

void for_each_matrix(Case& filled,
                     const std::function<void(const Gemm&, const Gemm&, Tensor)>& fill) {
  const std::vector<Gemm> gemms = gemm_operation_of(filled).load(filled);
  for (int64_t i = 0; i < std::ssize(gemms) && filled.tensors.at("out").size() > 0; ++i) {
    fill(gemms[i], gemms.front(), matrix_in(filled.tensors.at("out"), i));
  }
}

void GemmKernel::run(Case& filled) const {
  for_each_matrix(filled, [&](const Gemm& gemm, const Gemm& first, const Tensor& out) {
    multiply(hooks.first_scales ? with_scales_of(gemm, first) : gemm, out);
  });
}

GemmKernel::Element GemmKernel::element(const Gemm& gemm, int64_t row, int64_t column) const {
  const Reading a(*this, gemm, 0);
  const Reading b(*this, gemm, 1);
  Accumulator total(*this, gemm, row, column);
  double squares = 0;
  for (const KRun& run : runs_of(*this, gemm)) {
    double sum = 0;
    double magnitude = 0;
    for (int64_t k = run.begin; k < run.end; ++k) {
      const double product = a.code(row, k) * b.code(column, k);
      sum += product;
      magnitude += std::abs(product);
    }
    if (std::holds_alternative<OneWindow>(unit.family)) {
      sum = run_sum(gemm, {unit}, row, column, run.begin, run.end, 0);
    }
    const double a_scale = a.scale(row, run);
    const double b_scale = b.scale(column, run);
    total.add(run, static_cast<float>(sum), a_scale, b_scale);
    squares += std::pow(magnitude * a_scale * b_scale, 2);
  }
  return {total.output(gemm.contract.out), gemm.scaled(std::sqrt(squares))};
}

Gemm with_scales_of(Gemm gemm, const Gemm& first) {
  gemm.a.scales = first.a.scales;
  gemm.b.scales = first.b.scales;
  return gemm;
}

}  // namespace fp8check
