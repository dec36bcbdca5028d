// How FlashKernel computes a row.
#include <algorithm>
#include <cmath>
#include <numbers>
#include <utility>

#include "core/tensors.h"
#include "fast/multiply.h"
#include "fast/parallel.h"
#include "gemm/gemm.h"
#include "ops/attention/faults.h"

namespace fp8check {
namespace {

using Contract = AttentionContract;
using What = FlashHooks::What;
using Point = FlashHooks::Point;

float rounded(Dtype dtype, float x) {
  if (dtype == Dtype::f32) return x;
  const Overflow overflow = is_fp8(dtype) ? Overflow::saturate : Overflow::ieee;
  return static_cast<float>(decode(dtype, encode(dtype, x, Rounding::nearest_even, overflow)));
}

// A code's value, to a kernel that may misread the operand `name`.
float misread(const FlashHooks& hooks, char name, Dtype dtype, uint64_t code) {
  double x = decode(dtype, code);
  const bool among =
      name != 'p' && (hooks.of == Point::operands || (hooks.of == Point::caches && name != 'q'));
  if ((hooks.of != name && !among) || !is_fp8(dtype)) return static_cast<float>(x);
  const double least_normal = pow2(format_of(dtype).min_exponent());
  if (hooks.what == What::swaps_fnuz) x = decode(sibling_of(dtype), code);
  if (hooks.what == What::flushes_subnormals && std::abs(x) < least_normal) x = 0;
  if (hooks.what == What::decodes_as_normal && std::abs(x) < least_normal) {
    x = std::copysign(least_normal / 2, x) + x / 2;
  }
  return static_cast<float>(x);
}

// The keys or the values of one KV head of one sequence.
struct Codes {
  const Cache& cache;
  std::array<float, 256> values{};  // of each code, as it is multiplied
  std::vector<int64_t> starts{};    // of each key that is loaded
  std::vector<int64_t> places{};    // of each column

  // A key that is not loaded is zero, as a masked load gives.
  [[nodiscard]] uint8_t code(int64_t key, int64_t d) const {
    return key < std::ssize(starts) ? cache.code(starts[key] + places[d]) : 0;
  }
};

// What a row holds after some of its keys.
struct State {
  float top = -INFINITY, total = 0;
  std::vector<float> sums;
};

// One query head of one sequence.
class HeadRun {
 public:
  HeadRun(const FlashKernel& kernel, const Attention& in, int64_t batch, int64_t head)
      : schedule_(kernel.schedule),
        hooks_(kernel.hooks),
        least_keys_(kernel.least_keys),
        in_(in),
        contract_(in.contract),
        sequence_(in.sequences[batch]),
        batch_(batch),
        head_(head),
        kv_head_(is(What::heads_by_modulo) ? head % in.kv_heads() : head / in.group()),
        q_scale_(in.q_scales[batch * in.heads() + head]),
        k_scale_(in.k_scales[batch * in.kv_heads() + kv_head_]),
        v_scale_(in.v_scales[batch * in.kv_heads() + kv_head_]),
        k_(load(in.k, 'k', k_scale_)),
        v_(load(in.v, 'v', v_scale_)) {
    std::vector<Term> own(value_size_);
    for (const int64_t start : v_.starts) {
      first_terms_.push_back(std::ssize(terms_));
      Term* next = own.data();
      int32_t column = 0;
      for (const int64_t place : v_.places) {
        const uint8_t code = in.v.code(start + place);
        *next = {column++, v_.values[code]};
        next += code != 0 || v_.values[0] != 0 ? 1 : 0;
      }
      terms_.insert(terms_.end(), own.data(), next);
    }
    first_terms_.resize(keys_ + 1, std::ssize(terms_));
  }

  std::vector<uint32_t> row(int64_t query) {
    mask(query);
    if (end_ - begin_ < least_keys_) return std::vector(value_size_, unwritten_code(contract_.out));
    score(query);
    State all{-INFINITY, 0, std::vector<float>(value_size_)};
    for (const auto [begin, end] : splits()) merge(all, run_split(begin, end));
    if (is(What::pads_total)) all.total += amount();
    const bool empty = all.total == 0 && !is(What::divides_by_zero);
    const float factor = at(Point::inverse, 1 / at(Point::divisor, all.total)) * unrounded_scale();
    const float most = is(What::clamps_output) ? amount() : INFINITY;
    std::vector<uint32_t> codes;
    for (const float sum : all.sums) {
      float y = sum * factor;
      if (contract_.late_v_scale) {
        const Rounding first = rounding_of(Point::unscaled);
        y = static_cast<float>(
            decode(contract_.out, encode(contract_.out, y, first, Overflow::ieee)));
        y *= late(v_scale_);
      }
      y = empty ? 0 : at('o', std::clamp(y, -most, most));
      codes.push_back(encode(contract_.out, y, rounding_of('o'), Overflow::ieee));
    }
    return codes;
  }

 private:
  struct Term {
    int32_t column;
    float value;
  };

  [[nodiscard]] bool is(What what) const { return hooks_.what == what; }
  [[nodiscard]] bool is(What what, char of) const { return is(what) && hooks_.of == of; }
  [[nodiscard]] float amount() const { return static_cast<float>(hooks_.amount); }
  [[nodiscard]] int64_t count_if(What what) const {
    return is(what) ? static_cast<int64_t>(hooks_.amount) : 0;
  }
  [[nodiscard]] float at(char point, float x) const {
    return is(What::rounds, point) ? rounded(hooks_.format, x) : x;
  }
  [[nodiscard]] Rounding rounding_of(char point) const {
    return is(What::truncates, point) ? Rounding::toward_zero : Rounding::nearest_even;
  }
  [[nodiscard]] bool dequantizes() const { return contract_.dequantize != Dtype::f32; }
  [[nodiscard]] float late(float scale) const { return dequantizes() ? 1 : scale; }
  // What is applied of v_scale before any output is rounded.
  [[nodiscard]] float unrounded_scale() const {
    return contract_.late_v_scale ? 1 : late(v_scale_);
  }
  [[nodiscard]] float per_natural() const {
    return schedule_.natural ? 1 : at(Point::log2e, std::numbers::log2e_v<float>);
  }
  [[nodiscard]] int64_t column_of(char name, int64_t d) const {
    const int64_t first = count_if(What::swaps_neighbours);
    const bool swaps =
        is(What::swaps_neighbours, name) && first + 1 < (name == 'v' ? value_size_ : size_);
    return swaps && (d == first || d == first + 1) ? 2 * first + 1 - d : d;
  }

  // An element after the roundings that the contract states.
  [[nodiscard]] float prepared(char name, Dtype stored, uint64_t code, float scale) const {
    float x = misread(hooks_, name, stored, code);
    if (dequantizes()) x = rounded(contract_.dequantize, x * scale);
    const Dtype format = dequantizes() ? contract_.dequantize : stored;
    if (contract_.prescale == Contract::Prescale::qk && name != 'v') {
      x = rounded(format, x * static_cast<float>(std::sqrt(contract_.softmax_scale)));
    } else if (contract_.prescale == Contract::Prescale::q && name == 'q') {
      const auto softmax_scale = static_cast<float>(contract_.softmax_scale);
      x = rounded(format, x * (softmax_scale * std::numbers::log2e_v<float>));
    }
    return scales_first_ && name != 'v' ? x * scale : x;
  }

  [[nodiscard]] Codes load(const Cache& cache, char name, float scale) const {
    Codes codes{cache};
    for (size_t code = 0; code < codes.values.size(); ++code) {
      codes.values[code] = prepared(name, cache.dtype(), code, scale);
    }
    for (int64_t d = 0; d < cache.size().d; ++d)
      codes.places.push_back(cache.place_of(column_of(name, d)));
    const int64_t page = cache.size().page;
    if (page == 0) return codes;  // dense keys with Sk = 0
    const int64_t end = sequence_.start + (is(What::multiplies_padding) ? keys_ : sequence_.keys);
    const int64_t step = cache.start_of(1, 0);
    for (int64_t i = sequence_.start; i < std::min(end, std::ssize(sequence_.blocks) * page);) {
      const int64_t block = std::max<int64_t>(sequence_.blocks[i / page], 0);
      int64_t start = cache.start_of(block * page + i % page, kv_head_);
      for (const int64_t last = std::min(end, round_up(i + 1, page)); i < last;
           ++i, start += step) {
        codes.starts.push_back(start);
      }
    }
    return codes;
  }

  [[nodiscard]] std::vector<KeyRange> splits() const {
    const int64_t even = is(What::drops_split_remainder) ? keys_ / schedule_.splits
                                                         : ceil_div(keys_, schedule_.splits);
    const int64_t split = round_up(std::max<int64_t>(even, 16), schedule_.whole_tiles ? tile_ : 1);
    const int64_t length = is(What::overlaps_splits) ? round_up(split, tile_) : split;
    std::vector<KeyRange> all;
    if (schedule_.uneven == 0) {
      for (int64_t begin = 0; begin < std::min(keys_, split * schedule_.splits); begin += split) {
        all.push_back({begin, std::min(begin + length, keys_)});
      }
      return all;
    }
    Random random = Random(schedule_.uneven).fork(batch_ * in_.heads() + head_);
    for (int64_t begin = 0; begin < keys_; begin = all.back().end) {
      const int64_t own = round_up(16 + random.below(split), schedule_.whole_tiles ? tile_ : 1);
      all.push_back({begin, std::min(begin + own, keys_)});
    }
    return all;
  }

  void mask(int64_t query) {
    const bool top_left = contract_.causal == Contract::Causal::top_left;
    const int64_t own = query + (top_left ? 0 : sequence_.keys - sequence_.queries);
    begin_ = 0;
    end_ = is(What::sees_zeros_past_the_end) ? keys_ : sequence_.keys;
    if (is(What::drops_last_tile)) end_ = end_ / tile_ * tile_;
    if (contract_.window > 0) {
      const int64_t window = contract_.window + count_if(What::moves_window);
      begin_ = std::max<int64_t>(own - window + 1, 0);
      end_ = std::min(end_, own + window);
    }
    if (contract_.causal != Contract::Causal::none) {
      end_ = std::min(end_, own + 1 + count_if(What::moves_mask));
    }
    if (query >= sequence_.queries || end_ < begin_) begin_ = end_ = 0;
  }

  [[nodiscard]] bool sees(int64_t key) const {
    return key >= begin_ && key < end_ &&
           !(is(What::drops_key) && key == count_if(What::drops_key));
  }

  // Sets dots_, and the factor that takes one to an exponent.
  void score(int64_t query) {
    const Tensor& q = in_.q;
    const int64_t first = ((batch_ * in_.queries() + query) * in_.heads() + head_) * size_;
    const int64_t end = std::min(end_, std::ssize(k_.starts));
    dots_.assign(keys_, 0);
    if (schedule_.narrow && in_.has_fp8_logits() && !scales_first_ && begin_ < end) {
      Tensor q_codes(q.dtype(), {size_});
      std::vector<std::byte> k_codes((end - begin_) * size_);
      for (int64_t d = 0; d < size_; ++d) {
        q_codes.set_value(d, prepared('q', q.dtype(), q.code(first + d), q_scale_));
        for (int64_t key = begin_; key < end; ++key) {
          k_codes[(key - begin_) * size_ + d] = std::byte{k_.code(key, d)};
        }
      }
      fast::multiply(narrow_stand_in(), {{q.dtype(), q_codes.data()}, 1, size_},
                     {{in_.k.dtype(), k_codes.data()}, end - begin_, size_}, size_, &dots_[begin_]);
    } else {
      const int64_t whole = count_if(What::drops_last_columns);
      std::vector<std::pair<int64_t, float>> terms;  // with their places in a key
      for (int64_t d = 0; d < (whole > 0 ? size_ / whole * whole : size_); ++d) {
        const float x = prepared('q', q.dtype(), q.code(first + column_of('q', d)), q_scale_);
        if (x != 0) terms.emplace_back(k_.places[d], x);
      }
      for (int64_t key = begin_; key < end; ++key) {
        float sum = 0;
        for (const auto& [place, x] : terms)
          sum += x * k_.values[in_.k.code(k_.starts[key] + place)];
        dots_[key] = sum;
      }
    }
    const std::array scales{static_cast<float>(contract_.softmax_scale), std::numbers::ln2_v<float>,
                            1.0F};
    factor_ = scales[static_cast<size_t>(contract_.prescale)];
    for (int64_t key = begin_; key < end; ++key) {
      dots_[key] = at(Point::dot, dots_[key]);
      if (contract_.scores == Dtype::f32) continue;
      dots_[key] = rounded(contract_.scores, rounded(contract_.scores, dots_[key]) * factor_);
    }
    factor_ = (contract_.scores == Dtype::f32 ? factor_ : 1) * per_natural();
    if (!scales_first_) factor_ = at(Point::factor, factor_ * late(q_scale_) * late(k_scale_));
  }

  [[nodiscard]] float logit(int64_t key) const {
    if (sees(key)) return at(Point::logit, dots_[key] * factor_);
    return is(What::hides_by_finite_logit) ? amount() * per_natural() : -INFINITY;
  }

  [[nodiscard]] float power(float x, double error = 0) const {
    if (schedule_.approximate) error += 0x1p-22;
    const double wobble = std::isfinite(x) && error > 0 ? std::cos(x * 1000.0) * error : 0;
    const double exact = schedule_.natural ? std::exp(double{x}) : std::exp2(double{x});
    return static_cast<float>(exact * (1 + wobble));
  }

  [[nodiscard]] float weight(int64_t key, float top) const {
    const double error = is(What::coarse_exponential) ? hooks_.amount
                         : schedule_.polynomial       ? 1e-4
                                                      : 0;
    if (!schedule_.fused || !sees(key)) return power(at(Point::exponent, logit(key) - top), error);
    if (schedule_.natural) return power(std::fma(dots_[key], factor_, -top), error);
    return power(std::fma(dots_[key], factor_, 8 - top), error) / 256;
  }

  [[nodiscard]] float before_cast(float weight) const {
    if (!is(What::moves_tie)) return at('p', weight);
    const float gap = (std::abs(amount()) - weight) / amount();
    return gap > 0 && gap < 0x1p-7F ? weight + 2 * gap * amount() : weight;
  }

  [[nodiscard]] State run_split(int64_t begin, int64_t end) const {
    State state{is(What::starts_maximum_at) ? amount() * per_natural() : -INFINITY, 0,
                std::vector<float>(value_size_)};
    const int64_t tiles = ceil_div(end - begin, tile_);
    for (int64_t i = 0; i < tiles; ++i) {
      const int64_t first = begin + (schedule_.descending ? tiles - 1 - i : i) * tile_;
      run_tile(state, first, std::min(first + tile_, end));
    }
    return state;
  }

  void run_tile(State& state, int64_t begin, int64_t end) const {
    float top = -INFINITY;
    for (int64_t key = begin; key < end; ++key) top = std::fmax(top, logit(key));
    if (top == -INFINITY && !is(What::subtracts_infinities)) return;
    if (is(What::skips_low_tiles) && power(top - state.top) < std::exp2(-amount())) return;
    const float lazy = is(What::keeps_stale_maximum) ? amount() : schedule_.lazy;
    if (top <= state.top + lazy * (schedule_.natural ? std::numbers::ln2_v<float> : 1)) {
      top = state.top;
    }
    float rescale = at(Point::rescale, power(state.top - top));
    if (is(What::skips_small_rescales) && rescale > amount()) rescale = 1;
    if (is(What::flushes_rescale) && rescale < std::exp2(-amount())) rescale = 0;
    state.top = top;

    std::vector<float> weights(end - begin);
    float total = 0;
    for (int64_t key = begin; key < end; ++key) total += weights[key - begin] = weight(key, top);
    auto p_scale = static_cast<float>(contract_.p_scale);
    if (contract_.p_scale_per_tile) {
      const float peak = std::max(std::ranges::max(weights), 1e-9F);
      p_scale = is(What::p_scale_times_peak) ? p_scale * peak : p_scale / peak;
    }
    if (schedule_.normalizes || is(What::normalizes_first)) p_scale /= total;

    std::vector<std::byte> codes;
    if (schedule_.totals_casts) total = 0;
    for (float& x : weights) {
      const uint32_t code =
          encode(contract_.weights, before_cast(x * p_scale), rounding_of('p'), Overflow::saturate);
      codes.push_back(static_cast<std::byte>(code));
      x = misread(hooks_, 'p', contract_.weights, code) / p_scale;
      if (schedule_.totals_casts) total += x;
    }
    state.total = at(Point::total,
                     state.total * (is(What::skips_rescale, Point::total) ? 1 : rescale) + total);
    for (float& sum : state.sums) sum *= is(What::skips_rescale, Point::sums) ? 1 : rescale;
    if (is_fp8(contract_.weights) && (schedule_.narrow || is(What::never_promotes))) {
      add_on_the_unit(state.sums, codes, begin, p_scale);
    } else {
      add_in_f32(state.sums, weights, begin);
    }
    for (float& sum : state.sums) sum = at(Point::sums, sum);
  }

  void add_in_f32(std::vector<float>& sums, const std::vector<float>& weights,
                  int64_t begin) const {
    std::vector<float> products(value_size_);
    for (int64_t key = begin; key < begin + std::ssize(weights); ++key) {
      const float weight = weights[key - begin];
      for (int64_t i = first_terms_[key]; i < first_terms_[key + 1]; ++i) {
        products[terms_[i].column] += weight * terms_[i].value;
      }
    }
    for (int64_t d = 0; d < value_size_; ++d) sums[d] += at(Point::products, products[d]);
  }

  void add_on_the_unit(std::vector<float>& sums, const std::vector<std::byte>& weights,
                       int64_t begin, float p_scale) const {
    const bool held = is(What::never_promotes) || !contract_.promoted;
    for (int64_t first = 0; first < std::ssize(weights); first += kPromotion) {
      const int64_t count = std::min(std::ssize(weights) - first, kPromotion);
      std::vector<std::byte> values(value_size_ * count);
      for (int64_t j = 0, key = begin + first; j < count; ++j, ++key) {
        for (int64_t i = first_terms_[key]; i < first_terms_[key + 1]; ++i) {
          values[terms_[i].column * count + j] = std::byte{v_.code(key, terms_[i].column)};
        }
      }
      std::vector<float> run(value_size_);
      for (int64_t d = 0; d < value_size_ && held; ++d)
        run[d] = std::exchange(sums[d], 0) * p_scale;
      fast::multiply(narrow_stand_in(), {{contract_.weights, &weights[first]}, 1, count},
                     {{in_.v.dtype(), values.data()}, value_size_, count}, count, run.data());
      for (int64_t d = 0; d < value_size_; ++d) sums[d] += run[d] / p_scale;
    }
  }

  void merge(State& all, State part) const {
    if (part.total == 0) return;
    const bool stored = contract_.partials != Dtype::f32 || is(What::rounds, Point::partials);
    const bool by_logs = schedule_.merges_logs || is(What::rounds, Point::log_total);
    if (schedule_.splits > 1 && (stored || by_logs)) {
      const float scale = unrounded_scale();
      for (float& sum : part.sums) {
        sum = at(Point::partials, rounded(contract_.partials, sum / part.total * scale)) / scale;
        if (!by_logs) sum *= part.total;
      }
      if (by_logs) {
        const float total = std::exchange(part.total, 1);
        part.top = at(Point::log_total,
                      part.top + (schedule_.natural ? std::log(total) : std::log2(total)));
      }
    }
    if (all.total == 0) {
      all = std::move(part);
      return;
    }
    const float top = std::max(all.top, part.top);
    const bool rescales = !is(What::skips_rescale, Point::partials);
    const float old = rescales ? power(all.top - top) : 1;
    const float added = rescales ? power(part.top - top) : 1;
    all.top = top;
    all.total = all.total * old + part.total * added;
    for (int64_t d = 0; d < value_size_; ++d)
      all.sums[d] = all.sums[d] * old + part.sums[d] * added;
  }

  const FlashSchedule& schedule_;
  const FlashHooks& hooks_;
  int64_t least_keys_;
  const Attention& in_;
  const Contract& contract_;
  const Sequence& sequence_;
  int64_t batch_, head_, kv_head_;
  int64_t size_ = in_.d(), value_size_ = in_.value_d();
  int64_t tile_ = schedule_.tile > 0 ? schedule_.tile : std::max<int64_t>(sequence_.keys, 1);
  int64_t keys_ = is(What::sees_zeros_past_the_end) || is(What::multiplies_padding)
                      ? round_up(sequence_.keys, tile_)
                      : sequence_.keys;
  bool scales_first_ = schedule_.scales_first && !dequantizes();
  float q_scale_, k_scale_, v_scale_;
  Codes k_, v_;
  std::vector<Term> terms_;           // the values that are not zero
  std::vector<int64_t> first_terms_;  // of each key

  // Of the row at hand.
  int64_t begin_ = 0, end_ = 0;
  std::vector<float> dots_;
  float factor_ = 0;
};

}  // namespace

uint32_t unwritten_code(Dtype out) {
  return format_of(out).poison_byte() * (0x01010101U >> (32 - 8 * size_of(out)));
}

std::vector<uint32_t> FlashKernel::rows(Attention attention,
                                        std::span<const int64_t> positions) const {
  if (misread) misread(attention);
  std::map<std::pair<int64_t, int64_t>, std::vector<size_t>> by_head;
  for (size_t i = 0; i < positions.size(); ++i) {
    const int64_t token = positions[i] / attention.heads();
    by_head[{token / attention.queries(), positions[i] % attention.heads()}].push_back(i);
  }
  const std::vector heads(by_head.begin(), by_head.end());
  std::vector<uint32_t> codes(positions.size() * attention.value_d());
  fast::parallel_for(std::ssize(heads), [&](int64_t index) {
    const auto& [place, own] = heads[index];
    HeadRun head(*this, attention, place.first, place.second);
    for (const size_t i : own) {
      std::ranges::copy(head.row(positions[i] / attention.heads() % attention.queries()),
                        &codes[i * attention.value_d()]);
    }
  });
  return codes;
}

void FlashKernel::run(const Attention& attention, Tensor& out) const {
  const std::vector<uint32_t> codes =
      rows(attention, consecutive(0, out.size() / attention.value_d()));
  for (int64_t i = 0; i < out.size(); ++i) out.set_code(i, codes[i]);
}

}  // namespace fp8check
