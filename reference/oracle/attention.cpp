#include <boost/multiprecision/cpp_bin_float.hpp>

#include "oracle/oracle.h"

namespace fp8check::oracle {
namespace {

using Real = boost::multiprecision::number<
    boost::multiprecision::cpp_bin_float<160, boost::multiprecision::digit_base_2>,
    boost::multiprecision::et_off>;
using Contract = AttentionContract;

double rounded(Dtype dtype, const Real& x) {
  const Overflow overflow = size_of(dtype) == 1 ? Overflow::saturate : Overflow::ieee;
  const auto near = x.convert_to<double>();
  return oracle::decode(dtype, oracle::encode(dtype, near, Rounding::nearest_even, overflow));
}

// Both factors and the product pass through f32.
double product_in(Dtype dtype, const Real& x, const Real& y) {
  return rounded(dtype, rounded(Dtype::f32, Real(rounded(Dtype::f32, x)) * rounded(Dtype::f32, y)));
}

bool sees(const Contract& contract, const Sequence& sequence, int64_t query, int64_t key) {
  const bool from_end = contract.causal != Contract::Causal::top_left;
  const int64_t ahead = from_end ? (sequence.queries - query) - (sequence.keys - key) : key - query;
  return query < sequence.queries && (contract.causal == Contract::Causal::none || ahead <= 0) &&
         (contract.window == 0 || std::abs(ahead) < contract.window);
}

}  // namespace

uint32_t quotient(double x, double scale, Dtype through, Dtype out) {
  const double scaled = rounded(through, rounded(Dtype::f32, Real(x) / scale));
  return oracle::encode(out, scaled, Rounding::nearest_even, Overflow::saturate);
}

std::vector<double> attention_row(const Attention& attention, int64_t row, bool cast_weights) {
  const Contract& contract = attention.contract;
  const int64_t size = attention.d();
  const int64_t head = row % attention.heads();
  const int64_t query = row / attention.heads() % attention.queries();
  const int64_t batch = row / attention.heads() / attention.queries();
  const int64_t kv_head = head * attention.kv_heads() / attention.heads();
  const Sequence& sequence = attention.sequences[batch];
  const Real ln2 = log(Real(2));
  const Real scale = contract.softmax_scale;

  const bool early = contract.dequantize != Dtype::f32;
  const double q_scale = attention.q_scales[batch * attention.heads() + head];
  const double k_scale = attention.k_scales[batch * attention.kv_heads() + kv_head];
  const double v_scale = attention.v_scales[batch * attention.kv_heads() + kv_head];
  const auto element = [&](const Cache& cache, int64_t key, int64_t d, double descale) {
    const int64_t page = cache.size().page;
    const int64_t at = sequence.start + key;
    const int64_t start = cache.start_of(sequence.blocks[at / page] * page + at % page, kv_head);
    const double x = oracle::decode(cache.dtype(), cache.code(start + cache.place_of(d)));
    return early ? product_in(contract.dequantize, x, descale) : x;
  };

  const Dtype q_format = early ? contract.dequantize : attention.q.dtype();
  const bool split_scale = contract.prescale == Contract::Prescale::qk;
  std::vector<double> q(size);
  for (int64_t d = 0; d < size; ++d) {
    q[d] = oracle::decode(attention.q.dtype(), attention.q.code(row * size + d));
    if (early) q[d] = product_in(q_format, q[d], q_scale);
    if (split_scale) q[d] = product_in(q_format, q[d], sqrt(scale));
    if (contract.prescale == Contract::Prescale::q) {
      q[d] = product_in(q_format, q[d], product_in(Dtype::f32, scale, 1 / ln2));
    }
  }
  Real factor = early ? Real(1) : Real(q_scale) * k_scale;
  if (!split_scale) factor *= contract.prescale == Contract::Prescale::q ? ln2 : scale;

  std::vector<std::pair<int64_t, Real>> logits;
  Real top = 0;
  for (int64_t key = 0; key < sequence.keys; ++key) {
    if (!sees(contract, sequence, query, key)) continue;
    Real dot = 0;
    for (int64_t d = 0; d < size; ++d) {
      const double k = element(attention.k, key, d, k_scale);
      dot += Real(q[d]) * (split_scale ? product_in(q_format, k, sqrt(scale)) : k);
    }
    const Real logit = contract.scores == Dtype::f32
                           ? dot * factor
                           : product_in(contract.scores, rounded(contract.scores, dot), factor);
    if (logits.empty() || logit > top) top = logit;
    logits.emplace_back(key, logit);
  }

  Real total = 0;
  std::vector<Real> sums(attention.value_d());
  for (const auto& [key, logit] : logits) {
    Real weight = exp(logit - top);
    total += weight;
    if (cast_weights)
      weight = Real(rounded(contract.weights, weight * contract.p_scale)) / contract.p_scale;
    for (int64_t d = 0; d < std::ssize(sums); ++d) {
      sums[d] += weight * element(attention.v, key, d, v_scale);
    }
  }
  std::vector<double> out(sums.size());
  for (int64_t d = 0; d < std::ssize(out) && total != 0; ++d) {
    out[d] = (sums[d] * (early ? 1 : v_scale) / total).convert_to<double>();
  }
  return out;
}

}  // namespace fp8check::oracle
