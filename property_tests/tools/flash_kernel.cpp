#include "tools/flash_kernel.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <utility>

#include "arch.h"
#include "fast/multiply.h"
#include "fast/parallel.h"
#include "format_traits.h"

namespace fp8check::testing {
namespace {

struct State {
  double top = -INFINITY, total = 0;
  std::vector<double> sums;
};

// One query head of one sequence.
class HeadRun {
 public:
  HeadRun(const FlashKernel& kernel, const Case& inputs, int64_t batch, int64_t head)
      : kernel_(kernel), in_(inputs), batch_(batch), head_(head) {
    const Tensor& k = in_.tensors.at("k");
    const Tensor& v = in_.tensors.at("v");
    const int64_t kv_heads = k.shape()[2];
    const int64_t kv_head =
        is(Fault::heads_by_modulo) ? head % kv_heads : head / (heads_ / kv_heads);
    q_scale_ = scale("q_scale", is(Fault::q_scale_by_kv_head) ? kv_head : head);
    k_scale_ = is(Fault::k_scale_ignored) ? 1 : scale("k_scale", kv_head);
    v_scale_ = bf16_if(Fault::v_scale_in_bf16, scale("v_scale", kv_head));
    if (in_.keys.at("p_dtype") != "e4m3") {
      weights_ = parse_dtype(in_.keys.at("p_dtype"));
    } else if (v.dtype() == Dtype::e4m3fnuz || v.dtype() == Dtype::e5m2fnuz) {
      weights_ = Dtype::e4m3fnuz;
    }

    // Zeros follow the last key, as a masked load gives.
    k_codes_ = Tensor(k.dtype(), {stored_, size_});
    v_codes_ = Tensor(v.dtype(), {size_, stored_});
    const int64_t loaded = is(Fault::multiplies_padding) ? k.shape()[1] : keys_;
    const auto k_values = table(k.dtype(), is(Fault::flushes_subnormal_k));
    const auto v_values = table(v.dtype(), is(Fault::flushes_subnormal_v));
    k_.resize(stored_ * size_);
    v_.resize(stored_ * size_);
    for (int64_t j = 0; j < loaded; ++j) {
      const int64_t from = ((batch * k.shape()[1] + j) * kv_heads + kv_head) * size_;
      for (int64_t d = 0; d < size_; ++d) {
        k_[j * size_ + d] = k_values[uint8_t(k_codes_.data()[j * size_ + d] = k.data()[from + d])];
        v_[j * size_ + d] =
            v_values[uint8_t(v_codes_.data()[d * stored_ + j] = v.data()[from + d])];
      }
    }
  }

  void write_row(int64_t query, Tensor& out) {
    const int64_t first = ((batch_ * out.shape()[1] + query) * heads_ + head_) * size_;
    score(query, first);
    const int64_t length = (std::ssize(dots_) + kernel_.splits - 1) / kernel_.splits;
    const int64_t split = std::max<int64_t>(length, 16);
    State all{-INFINITY, 0, std::vector<double>(size_)};
    for (int64_t begin = 0; begin < std::ssize(dots_); begin += split) {
      merge(all, run_split(begin, std::min<int64_t>(begin + split, std::ssize(dots_))));
    }
    const Rounding rounding =
        is(Fault::output_truncated) ? Rounding::toward_zero : Rounding::nearest_even;
    for (int64_t d = 0; d < size_; ++d) {
      const double x = all.total == 0 && !is(Fault::empty_gives_nan)
                           ? 0
                           : r(all.sums[d] * r(r(1 / all.total) * v_scale_));
      out.set_code(first + d, encode(out.dtype(), x, rounding, Overflow::ieee));
    }
  }

 private:
  [[nodiscard]] bool is(Fault fault) const { return kernel_.fault == fault; }
  [[nodiscard]] double r(double x) const { return kernel_.f64 ? x : static_cast<float>(x); }
  [[nodiscard]] double bf16_if(Fault fault, double x) const {
    return is(fault) ? round_to(Dtype::bf16, x) : r(x);
  }
  [[nodiscard]] int64_t length(const std::string& name, const std::string& of) const {
    if (!in_.tensors.contains(name)) return in_.tensors.at(of).shape()[1];
    return static_cast<int64_t>(in_.tensors.at(name).value(batch_));
  }
  [[nodiscard]] double scale(const std::string& name, int64_t head) const {
    const Tensor& scales = in_.tensors.at(name);
    if (scales.shape().size() == 1) return scales.value(0);
    return scales.value((is(Fault::scales_of_sequence_0) ? 0 : batch_) * scales.shape()[1] +
                        (is(Fault::scales_of_head_0) ? 0 : head));
  }
  static double flushed(Dtype dtype, double x, bool flushes) {
    return flushes && std::abs(x) < pow2(format_of(dtype).min_exponent()) ? 0 : x;
  }
  static std::vector<double> table(Dtype dtype, bool flushes) {
    std::vector<double> values;
    for (int code = 0; code < 256; ++code)
      values.push_back(flushed(dtype, decode(dtype, code), flushes));
    return values;
  }

  [[nodiscard]] bool sees(int64_t query, int64_t key) const {
    const bool last_row = query == queries_ - 1 && head_ == heads_ - 1;
    if (query >= queries_ || (key >= keys_ && !is(Fault::sees_zeros_past_the_end)) ||
        (is(Fault::drops_a_key) && last_row && key == kernel_.key)) {
      return false;
    }
    const bool top_left = causal_ == "top-left" || is(Fault::aligned_top_left);
    const int64_t behind = query + (top_left ? 0 : keys_ - queries_) - key;
    const int64_t least = is(Fault::sees_next_key) ? -1 : is(Fault::misses_own_key) ? 1 : 0;
    const int64_t window =
        window_ + (is(Fault::window_too_long) ? 1 : 0) - (is(Fault::window_too_short) ? 1 : 0);
    return (causal_ == "false" || behind >= least) && (window_ == 0 || std::abs(behind) < window);
  }

  // Sets dots_, with NaN for a hidden key, and the factor that takes one to an exponent.
  void score(int64_t query, int64_t first) {
    const Tensor& q = in_.tensors.at("q");
    const bool whole_tiles = is(Fault::sees_zeros_past_the_end) || is(Fault::multiplies_padding);
    const int64_t count = whole_tiles ? (keys_ + 63) / 64 * 64 : keys_;
    dots_.assign(count, 0);
    const bool narrow = kernel_.narrow && is_fp8(q.dtype());
    if (narrow && count > 0) {
      std::vector<float> sums(count);
      fast::multiply(narrow_stand_in(), {{q.dtype(), q.data() + first}, 1, size_},
                     {{k_codes_.dtype(), k_codes_.data()}, count, size_}, size_, sums.data());
      dots_.assign(sums.begin(), sums.end());
    }
    for (int64_t d = 0; d < size_ && !narrow; ++d) {
      const double x = flushed(q.dtype(), q.value(first + d), is(Fault::flushes_subnormal_q));
      for (int64_t j = 0; j < count && x != 0; ++j) {
        const double k = k_[j * size_ + d];
        dots_[j] =
            r(dots_[j] + (kernel_.dequantizes ? r(r(x * q_scale_) * r(k * k_scale_)) : x * k));
      }
    }
    for (int64_t j = 0; j < count; ++j) {
      dots_[j] = sees(query, j) ? bf16_if(Fault::dot_in_bf16, dots_[j]) : NAN;
    }
    factor_ = bf16_if(Fault::softmax_scale_in_bf16, std::stod(in_.keys.at("softmax_scale")));
    if (!kernel_.natural) factor_ = r(factor_ * bf16_if(Fault::log2e_in_bf16, std::numbers::log2e));
    if (!kernel_.dequantizes) factor_ = r(r(factor_ * q_scale_) * k_scale_);
  }

  [[nodiscard]] double logit(int64_t key) const {
    const double x = bf16_if(Fault::logits_in_bf16, dots_[key] * factor_);
    return is(Fault::logits_in_f16) ? round_to(Dtype::f16, x) : x;
  }

  [[nodiscard]] double power(double x, double error = 0) const {
    if (kernel_.approximate) error += 0x1p-22;
    const double wobble = std::isfinite(x) && error > 0 ? std::sin(x * 1000) * error : 0;
    return r((kernel_.natural ? std::exp(x) : std::exp2(x)) * (1 + wobble));
  }

  [[nodiscard]] State run_split(int64_t begin, int64_t end) const {
    State state{is(Fault::maximum_starts_at_0) ? 0 : -INFINITY, 0, std::vector<double>(size_)};
    const int64_t tile = kernel_.tile == 0 ? end - begin : kernel_.tile;
    const int64_t tiles = (end - begin + tile - 1) / tile;
    for (int64_t i = 0; i < tiles; ++i) {
      const int64_t first = begin + (kernel_.descending ? tiles - 1 - i : i) * tile;
      run_tile(state, first, std::min(first + tile, end));
    }
    return state;
  }

  void run_tile(State& state, int64_t begin, int64_t end) const {
    double top = -INFINITY;
    for (int64_t j = begin; j < end; ++j) top = std::fmax(top, logit(j));
    if (top == -INFINITY) return;
    if (top <= state.top + kernel_.lazy) top = state.top;
    double rescale = power(r(state.top - top));
    if (is(Fault::skips_small_rescales) && rescale > 0.9) rescale = 1;
    state.top = top;

    const bool per_tile = in_.keys.at("p_scale") == "per-tile";
    double lift = per_tile || is(Fault::not_lifted) ? 1 : std::stod(in_.keys.at("p_scale"));
    std::vector<double> weights;
    double total = 0;
    for (int64_t j = begin; j < end; ++j) {
      const double error = kernel_.polynomial ? 1e-4 : 0;
      const double weight = kernel_.fused ? power(r(dots_[j] * factor_ - r(top - 8)), error) / 256
                                          : power(r(logit(j) - top), error);
      total = r(total + weights.emplace_back(std::isnan(dots_[j]) ? 0 : weight));
    }
    if (per_tile) lift = r(largest(weights_) / std::max(std::ranges::max(weights), 1e-9));
    if (kernel_.normalizes) lift = r(lift / total);

    const bool spared = is(Fault::weights_not_cast) && head_ == heads_ - 1;
    const Dtype format = spared ? Dtype::bf16 : weights_;
    const Rounding rounding =
        is(Fault::weights_truncated) ? Rounding::toward_zero : Rounding::nearest_even;
    Tensor codes(format, {end - begin});
    if (kernel_.totals_casts) total = 0;
    for (int64_t j = 0; j < codes.size(); ++j) {
      codes.set_code(j, encode(format, r(weights[j] * lift), rounding, Overflow::saturate));
      if (kernel_.totals_casts) total = r(total + r(codes.value(j) / lift));
    }
    state.total = bf16_if(Fault::total_in_bf16,
                          state.total * (is(Fault::total_not_rescaled) ? 1 : rescale) + total);
    for (double& sum : state.sums) sum = r(sum * (is(Fault::sums_not_rescaled) ? 1 : rescale));
    add_products(state.sums, codes, begin, lift);
    for (double& sum : state.sums) sum = bf16_if(Fault::sums_in_bf16, sum);
  }

  void add_products(std::vector<double>& sums, const Tensor& weights, int64_t begin,
                    double lift) const {
    const bool held = is(Fault::not_promoted) || in_.keys.at("accumulate") == "fast";
    const bool narrow = is_fp8(weights.dtype()) && (kernel_.narrow || is(Fault::not_promoted));
    for (int64_t j = 0; j < weights.size() && narrow; j += 128) {
      std::vector<float> run(size_);
      for (int64_t d = 0; d < size_ && held; ++d)
        run[d] = static_cast<float>(std::exchange(sums[d], 0) * lift);
      fast::multiply(narrow_stand_in(), {{weights.dtype(), weights.data() + j}, 1, 128},
                     {{v_codes_.dtype(), v_codes_.data() + begin + j}, size_, stored_},
                     std::min<int64_t>(weights.size() - j, 128), run.data());
      for (int64_t d = 0; d < size_; ++d) sums[d] = r(sums[d] + r(run[d] / lift));
    }
    for (int64_t j = 0; j < weights.size() && !narrow; ++j) {
      const double weight = r(weights.value(j) / lift);
      const double* v = &v_[(begin + j) * size_];
      for (int64_t d = 0; d < size_; ++d) {
        if (v[d] != 0) sums[d] = r(sums[d] + weight * v[d]);
      }
    }
  }

  void merge(State& all, const State& part) const {
    if (part.total == 0) return;
    const double top = std::max(all.top, part.top);
    const bool rescales = !is(Fault::merges_without_rescaling);
    const double old = rescales ? power(r(all.top - top)) : 1;
    const double added = rescales ? power(r(part.top - top)) : 1;
    all.top = top;
    all.total = r(r(all.total * old) + r(part.total * added));
    for (int64_t d = 0; d < size_; ++d)
      all.sums[d] = r(r(all.sums[d] * old) + r(part.sums[d] * added));
  }

  const FlashKernel& kernel_;
  const Case& in_;
  int64_t batch_, head_;
  int64_t heads_ = in_.tensors.at("q").shape()[2], size_ = in_.tensors.at("q").shape()[3];
  int64_t queries_ = length("q_lens", "q"), keys_ = length("k_lens", "k");
  int64_t stored_ = in_.tensors.at("k").shape()[1] + 64;
  int64_t window_ = std::stoll(in_.keys.at("window"));
  std::string causal_ = in_.keys.at("causal");
  Dtype weights_ = Dtype::e4m3fn;
  double q_scale_, k_scale_, v_scale_, factor_ = 0;
  Tensor k_codes_, v_codes_;  // the second is transposed
  std::vector<double> k_, v_, dots_;
};

}  // namespace

Case FlashKernel::run(Case inputs) const {
  const Shape shape = inputs.tensors.at("q").shape();
  Tensor out(parse_dtype(inputs.keys.at("out_dtype")), shape);
  fast::parallel_for(shape[0] * shape[2], [&](int64_t i) {
    HeadRun head(*this, inputs, i / shape[2], i % shape[2]);
    for (int64_t query = 0; query < shape[1]; ++query) head.write_row(query, out);
  });
  inputs.tensors["out"] = out;
  return inputs;
}

}  // namespace fp8check::testing
