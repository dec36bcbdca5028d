#include "attention/attention.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>

#include "fast/multiply.h"
#include "numerics/exp2.h"
#include "numerics/format_traits.h"

namespace fp8check {
namespace {

using Causal = AttentionContract::Causal;
using Prescale = AttentionContract::Prescale;

// An f32 product, cast to `dtype`. FP8 casts saturate.
double rounded_product(Dtype dtype, double x, double y) {
  const float product = static_cast<float>(x) * static_cast<float>(y);
  const Overflow overflow = is_fp8(dtype) ? Overflow::saturate : Overflow::ieee;
  return decode(dtype, encode(dtype, product, Rounding::nearest_even, overflow));
}

double dequantized(const AttentionContract& contract, double x, float scale) {
  return contract.dequantize == Dtype::f32 ? x : rounded_product(contract.dequantize, x, scale);
}

// A batch may have tens of thousands of heads, each of which needs two of these.
const Head::CodeValues& decoded(Dtype dtype) {
  static const auto tables = [] {
    std::array<Head::CodeValues, kFormats.size()> all{};
    for (const Dtype each : fp8_dtypes()) {
      for (size_t code = 0; code < all[0].size(); ++code)
        all[static_cast<size_t>(each)][code] = decode(each, code);
    }
    return all;
  }();
  return tables[static_cast<size_t>(dtype)];
}

double scale_left(const AttentionContract& contract, float scale) {
  return contract.dequantize == Dtype::f32 ? scale : 1;
}

}  // namespace

std::array<Dtype, 2> AttentionContract::logit_formats(Dtype q, Dtype k) const {
  if (dequantize != Dtype::f32) return {dequantize, dequantize};
  return {q, is_fp8(q) ? k : q};
}

std::array<Dtype, 2> AttentionContract::value_formats(Dtype v) const {
  if (dequantize != Dtype::f32) return {weights, dequantize};
  return {weights, is_fp8(weights) ? v : weights};
}

KeyRange visible_keys(const AttentionContract& contract, const Sequence& sequence, int64_t query) {
  if (query >= sequence.queries) return {};
  const int64_t own =
      contract.causal == Causal::top_left ? query : query + sequence.keys - sequence.queries;
  KeyRange keys{0, sequence.keys};
  if (contract.window > 0) keys = {own - contract.window + 1, own + contract.window};
  if (contract.causal != Causal::none) keys.end = own + 1;
  return keys.within({0, sequence.keys});
}

bool Attention::has_fp8_logits() const {
  return is_fp8(q.dtype()) && contract.dequantize == Dtype::f32;
}

bool Attention::sees_no_key(int64_t row) const {
  const int64_t token = row / heads();
  return visible_keys(contract, sequences[token / queries()], token % queries()).size() == 0;
}

Head::Head(const Attention& attention, int64_t index)
    : attention_(attention),
      sequence_(attention.sequences[index / attention.kv_heads()]),
      index_(index),
      k_{attention.k, decoded(attention.k.dtype())},
      v_{attention.v, decoded(attention.v.dtype())},
      k_scale_(scale_left(contract(), attention.k_scales[index])),
      v_scale_(scale_left(contract(), attention.v_scales[index])) {
  locate_keys(k_);
  locate_keys(v_);
  if (contract().dequantize == Dtype::f32 && contract().prescale != Prescale::qk) return;
  for (size_t code = 0; code < k_.values.size(); ++code) {
    double& key = k_.values[code];
    key = dequantized(contract(), key, attention.k_scales[index]);
    if (contract().prescale == Prescale::qk) {
      key = rounded_product(contract().dequantize, key, std::sqrt(contract().softmax_scale));
    }
    v_.values[code] = dequantized(contract(), v_.values[code], attention.v_scales[index]);
  }
}

void Head::locate_keys(Source& source) const {
  const Cache& cache = source.cache;
  const int64_t page = cache.size().page;
  source.starts.resize(keys());
  for (int64_t key = 0; key < keys();) {
    int64_t start = cache.start_of(sequence_.slot_of(key, page), index_ % attention_.kv_heads());
    const int64_t end = std::min(keys(), key + page - (sequence_.start + key) % page);
    for (; key < end; ++key, start += cache.position_stride()) source.starts[key] = start;
  }
}

Query Head::query(int64_t row) const {
  const Attention& all = attention_;
  const int64_t batch = index_ / all.kv_heads();
  const int64_t position = row / all.group();
  const int64_t head = index_ % all.kv_heads() * all.group() + row % all.group();
  const float q_scale = all.q_scales[batch * all.heads() + head];
  Query query{(batch * all.queries() + position) * all.heads() + head,
              visible_keys(contract(), sequence_, position), std::vector<double>(all.d()),
              scale_left(contract(), q_scale) * k_scale_,
              static_cast<float>(scale_left(contract(), q_scale))};

  const double scale = contract().softmax_scale;
  double prescale = 1;
  if (contract().prescale == Prescale::none) {
    query.scale *= scale;
  } else if (contract().prescale == Prescale::q) {
    prescale = rounded_product(Dtype::f32, scale, std::numbers::log2e);
    query.scale *= std::numbers::ln2;
  } else {
    prescale = std::sqrt(scale);
  }
  const Dtype format = all.logit_formats()[0];
  for (int64_t d = 0; d < all.d(); ++d) {
    const double x = dequantized(contract(), all.q.value(query.row * all.d() + d), q_scale);
    query.values[d] = prescale == 1 ? x : rounded_product(format, x, prescale);
  }
  return query;
}

int64_t Head::start_of(const Source& source, int64_t key) const {
  // Keys are read in order, but lie too far apart for the CPU to notice.
  const int64_t later = source.starts[std::min(key + 8, keys() - 1)];
  for (int64_t d = 0; d < source.cache.size().d; d += 32) {
    source.cache.prefetch(later + source.cache.place_of(d));
  }
  return source.starts[key];
}

const uint8_t* Head::codes_of(const Source& source, int64_t key, uint8_t* spare) const {
  return source.cache.head_at(start_of(source, key), spare);
}

void Head::fetch(const Source& source, int64_t key, double* values) const {
  const Cache& cache = source.cache;
  const int64_t start = start_of(source, key);
  const int64_t size = cache.size().d;
  if (cache.has_whole_heads()) {
    const uint8_t* codes = cache.head_at(start, nullptr);
    for (int64_t d = 0; d < size; ++d) values[d] = source.values[codes[d]];
  } else {
    for (int64_t d = 0; d < size; ++d)
      values[d] = source.values[cache.code(start + cache.place_of(d))];
  }
}

Tensor Head::key_codes(KeyRange keys) const {
  const int64_t size = attention_.d();
  Tensor codes(k_.cache.dtype(), {keys.size(), size});
  auto* to = reinterpret_cast<uint8_t*>(codes.data());
  for (int64_t key = keys.begin; key < keys.end; ++key, to += size) {
    if (const uint8_t* from = key_codes(key, to); from != to) std::copy_n(from, size, to);
  }
  return codes;
}

double Head::logit(const Query& query, double dot) const {
  const Dtype scores = contract().scores;
  const double natural = scores == Dtype::f32
                             ? dot * query.scale
                             : rounded_product(scores, round_to(scores, dot), query.scale);
  return natural * std::numbers::log2e;
}

std::vector<double> Head::dots(const Query& query, const std::optional<Unit>& unit) const {
  const int64_t size = attention_.d();
  if (unit) {
    Tensor q(attention_.q.dtype(), {size});
    for (int64_t d = 0; d < size; ++d) q.set_value(d, query.values[d]);
    const Tensor k = key_codes(query.keys);
    std::vector<float> sums(query.keys.size());
    fast::multiply(*unit, {{q.dtype(), q.data()}, 1, size},
                   {{k.dtype(), k.data()}, query.keys.size(), size}, size, sums.data());
    return {sums.begin(), sums.end()};
  }
  std::vector<double> dots;
  std::vector<double> k(size);
  for (int64_t j = query.keys.begin; j < query.keys.end; ++j) {
    key(j, k.data());
    dots.push_back(std::inner_product(k.begin(), k.end(), query.values.begin(), 0.0));
  }
  return dots;
}

double cast_softmax(const Head& head, const Query& query, std::span<double> dots) {
  const AttentionContract& contract = head.contract();
  double top = -INFINITY;
  for (const double dot : dots) top = std::max(top, head.logit(query, dot));
  for (double& x : dots) x = two_to(head.logit(query, x) - top);
  const double total = std::accumulate(dots.begin(), dots.end(), 0.0);  // before the cast
  for (double& weight : dots) weight = round_to(contract.weights, weight * contract.p_scale);
  return total * contract.p_scale;
}

std::vector<double> attend(const Head& head, const Query& query, std::vector<double> dots) {
  std::vector<double> out(head.attention().value_d());
  if (dots.empty()) return out;
  const double denominator = cast_softmax(head, query, dots);
  std::vector<double> v(out.size());
  for (int64_t j = 0; j < query.keys.size(); ++j) {
    head.value(query.keys.begin + j, v.data());
    for (size_t d = 0; d < out.size(); ++d) out[d] += dots[j] * v[d];
  }
  for (double& x : out) x = x * head.v_scale() / denominator;
  return out;
}

}  // namespace fp8check
