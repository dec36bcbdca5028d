// Judging attention under p_scale=any, by what the output shows of the factor by which the kernel
// multiplies its FP8 weights. docs/bounds.md#attention derives it.
#include <fmt/format.h>

#include <numeric>
#include <set>

#include "gemm/bound.h"
#include "numerics/exp2.h"
#include "ops/attention/judge.h"

namespace fp8check {
namespace {

constexpr double kPScaleStep = 0x1p-12;
constexpr double kMostLeeway = 1 + 0x1p-6;  // weights less certain than this show no cast
constexpr int64_t kMostWork = 1 << 26;      // multiply-adds, since the scalar model reads the rows

// Every row is read if this is 1, and otherwise one in this many.
int64_t row_step(const Attention& attention) {
  int64_t keys = 1;
  for (const Sequence& sequence : attention.sequences) keys = std::max(keys, sequence.keys);
  return ceil_div(attention.q.size() * keys, kMostWork);
}

// The values that round to an element, over `unit`.
MinMax before_rounding(const Tensor& out, int64_t index, double unit) {
  const double got = out.value(index) / unit;
  const double half = ulp_at(out.dtype(), out.value(index)) / 2 / std::abs(unit);
  return {got - half, got + half};
}

// An element that holds one key alone, over that key's scaled value.
struct Reading {
  double weight;
  MinMax share;  // of the denominator
  double slack;  // the most that all but the cast can add to a share as large as the exact one
};

struct RowReadings {
  double leeway;
  double maxima, others;  // the sums of their exact weights
  std::vector<Reading> readings{};
};

// Whether every key from this logit up gives the same products with the query, and so has the same
// weight in any kernel.
bool has_equal_weights(const Head& head, const Query& query, const Logits& logits, double level) {
  std::vector<double> first;
  std::vector<double> k(query.values.size());
  for (int64_t j = 0; j < query.keys.size(); ++j) {
    if (logits.values[j] < level) continue;
    head.key(query.keys.begin + j, k.data());
    std::ranges::transform(k, query.values, k.begin(), std::multiplies());
    if (first.empty()) first = k;
    if (k != first) return false;
  }
  return true;
}

// The keys whose value is not zero, for each column.
std::vector<std::vector<int64_t>> terms_of(const Head& head) {
  std::vector<double> v(head.attention().value_d());
  std::vector<std::vector<int64_t>> terms(v.size());
  for (int64_t key = 0; key < head.keys(); ++key) {
    head.value(key, v.data());
    for (size_t d = 0; d < v.size(); ++d) {
      if (v[d] != 0) terms[d].push_back(key);
    }
  }
  return terms;
}

// `terms` is terms_of() the head, which the first row that needs it fills in.
RowReadings read_row(const Head& head, const HeadFacts& facts, int64_t row, const Tensor& out,
                     std::vector<std::vector<int64_t>>& terms) {
  const Query query = head.query(row);
  const Logits logits(head, facts, query, head.dots(query));
  const std::vector<int64_t> between = logits.keys_between_maxima();
  RowReadings found{logits.leeway(), static_cast<double>(logits.values.size() - between.size()), 0};
  if (between.empty() || !logits.finite || found.leeway > kMostLeeway ||
      !has_equal_weights(head, query, logits, 0))
    return found;
  for (const int64_t key : between) found.others += two_to(logits.values[key]);
  if (terms.empty()) terms = terms_of(head);

  const RowEstimate bound = estimate(head, facts, query, logits, 0);
  std::vector<double> v(terms.size());
  for (int64_t d = 0; d < std::ssize(v); ++d) {
    const auto key = std::ranges::lower_bound(terms[d], query.keys.begin);
    if (std::ranges::lower_bound(terms[d], query.keys.end) - key != 1) continue;
    const double logit = logits.values[*key - query.keys.begin];
    const AttentionEstimate& element = bound.elements[d];
    head.value(*key, v.data());
    const double unit = v[d] * head.v_scale();
    const int64_t index = query.row * std::ssize(v) + d;
    // The bound judges what is left out here.
    if (logit == 0 || logit < logits.faint_level() || unit == 0 ||
        !std::isfinite(element.exact + element.high + out.value(index))) {
      continue;
    }
    found.readings.push_back(
        {two_to(logit), before_rounding(out, index, unit), element.slack / std::abs(unit)});
  }
  return found;
}

// The kernels whose p_scale lies in one step.
struct PScaleStep {
  static constexpr int64_t kRuledOut = int64_t{1} << 60;  // more than any head has readings

  MinMax p_scale;
  bool sums_casts;     // in its denominator
  int64_t uncast = 0;  // readings of this head that only a key alone in its tile explains

  // What a weight becomes, over the p_scale. The two differ if it lies on a tie.
  [[nodiscard]] std::pair<MinMax, MinMax> casts(Dtype dtype, double weight, double leeway) const {
    const auto cast = [&](double x) {
      const double y = decode(dtype, encode(dtype, x, Rounding::nearest_even, Overflow::saturate));
      return MinMax{y / p_scale.high, y / p_scale.low};
    };
    return {cast(weight * p_scale.low / leeway), cast(weight * p_scale.high * leeway)};
  }

  // How many readings are of a key that was alone in its tile, and so its own reference, if the
  // keys at the maximum have the weight `top`. kRuledOut if some reading fits neither that nor a
  // cast.
  [[nodiscard]] int64_t uncast_in(Dtype dtype, const RowReadings& row, const MinMax& top) const {
    const MinMax total{row.maxima * (sums_casts ? top.low : 1) + row.others,
                       row.maxima * (sums_casts ? top.high : 1) + row.others};
    int64_t count = 0;
    for (const Reading& reading : row.readings) {
      const auto gives = [&](const MinMax& weight) {
        const double high = weight.high / total.low;
        const double exact = reading.weight / (row.maxima + row.others);
        const double slack = reading.slack * std::max(high / exact, 1.0);
        return weight.low / total.high - slack <= reading.share.high &&
               high + slack >= reading.share.low;
      };
      const auto [down, up] = casts(dtype, reading.weight, row.leeway);
      if (gives(down) || gives(up)) continue;
      const auto [least, most] = casts(dtype, 1, row.leeway);
      const auto own = [&](const MinMax& one) {
        return gives({reading.weight * one.low, reading.weight * one.high});
      };
      if (!own(least) && !own(most)) return kRuledOut;
      ++count;
    }
    return count;
  }

  void add(Dtype dtype, const RowReadings& row) {
    const auto [down, up] = casts(dtype, 1, row.leeway);
    const int64_t with_down = uncast_in(dtype, row, down);
    uncast += up.low == down.low ? with_down : std::min(with_down, uncast_in(dtype, row, up));
  }
};

std::vector<PScaleStep> all_steps(const AttentionContract& contract) {
  const double most = largest(contract.weights);
  std::vector<PScaleStep> all;
  for (double p_scale = contract.p_scale; p_scale < most;) {
    const double next = std::min(p_scale * (1 + kPScaleStep), most);
    for (const bool sums_casts : {false, true}) all.push_back({{p_scale, next}, sums_casts});
    p_scale = next;
  }
  return all;
}

// The steps of p_scale, from the contract's up, whose casts give every element
// that holds one key between two at the maximum. Empty if there is no such element.
std::optional<std::vector<PScaleStep>> p_scales_shown(const Attention& attention,
                                                      const Tensor& out) {
  constexpr int64_t kLeastUncast = 4;
  std::vector<PScaleStep> candidates = all_steps(attention.contract);
  const int64_t step = row_step(attention);
  bool any_readings = false;
  for (int64_t index = 0; index < std::ssize(attention.k_scales); ++index) {
    const Head head(attention, index);
    const HeadFacts facts(head);
    std::vector<std::vector<int64_t>> terms;
    int64_t count = 0;
    for (PScaleStep& candidate : candidates) candidate.uncast = 0;
    for (int64_t row = head.rows() - 1; row >= 0 && !candidates.empty(); row -= step) {
      const RowReadings found = read_row(head, facts, row, out, terms);
      if (found.readings.empty()) continue;
      any_readings = true;
      count += std::ssize(found.readings);
      for (PScaleStep& candidate : candidates) candidate.add(attention.contract.weights, found);
      // At most one key in 17 is alone in its tile.
      std::erase_if(candidates, [&](const PScaleStep& x) {
        return x.uncast >= std::max(kLeastUncast, count / 4);
      });
    }
  }
  if (!any_readings) return std::nullopt;
  return candidates;
}

// The most by which the cast can have moved the p_scale, as a share of it. That is the output's
// gain if each row's strong keys are all alike; otherwise this is empty. The contract's p_scale is
// one that no cast moves.
std::optional<double> rounding_shown(const Attention& attention, const Tensor& out) {
  if (row_step(attention) > 1) return std::nullopt;
  MinMax shared{0, INFINITY};     // the gains that every element allows
  double least_reach = INFINITY;  // the least, over elements, of the farthest gain from 1
  for (int64_t index = 0; index < std::ssize(attention.k_scales); ++index) {
    const Head head(attention, index);
    const HeadFacts facts(head);
    for (int64_t row = 0; row < head.rows(); ++row) {
      const Query query = head.query(row);
      const Logits logits(head, facts, query, head.dots(query));
      if (!logits.finite || !has_equal_weights(head, query, logits, logits.faint_level()))
        return std::nullopt;
      int64_t at = query.row * attention.value_d() - 1;
      for (const AttentionEstimate& x : estimate(head, facts, query, logits, 0).elements) {
        if (!std::isfinite(out.value(++at) + x.exact + x.high) || x.low * x.high <= 0) continue;
        const MinMax got = before_rounding(out, at, std::copysign(1, x.low));
        const double near = std::min(std::abs(x.low), std::abs(x.high));
        const double far = std::max(std::abs(x.low), std::abs(x.high));
        const MinMax gain{got.low / far, got.high / near};
        shared = {std::max(shared.low, gain.low), std::min(shared.high, gain.high)};
        least_reach = std::min(least_reach, std::max(1 - gain.low, gain.high - 1));
      }
    }
  }
  if (std::isinf(least_reach)) return std::nullopt;
  if (shared.low <= shared.high) return std::max(1 - shared.low, shared.high - 1);
  // Only a p_scale on a tie of its cast gives two gains, and both are then this far from 1.
  constexpr double kLeastAtATie = 1.0 / 31;
  return least_reach >= kLeastAtATie ? least_reach : 0;
}

// From the tightest bound to the widest. Each bound holds for the kinds before it too, but for
// weights whose casts are known.
enum class Kind : uint8_t { handed, least, near_a_value, other };

constexpr double kSame = 0x1p-10;  // no probe tells a p_scale from a power of two that is this near
constexpr double kNear = 0x1p-8;
constexpr double kMostRounding = 1.0 / 17;  // of a cast to e4m3: 136 becomes 128

Attention with_p_scale(Attention attention, double p_scale) {
  attention.contract.p_scale = p_scale;
  return attention;
}

// For every safe p_scale that its cast moves by no more than this share, and for one per tile.
Attention with_unknown_p_scale(Attention attention, double rounding) {
  attention.contract.p_scale = kLeastSafePScale;
  attention.contract.p_scale_per_tile = true;
  attention.contract.p_scale_rounding = rounding;
  return attention;
}

Kind kind_of(const AttentionContract& contract, double p_scale) {
  if (std::abs(p_scale / contract.p_scale - 1) <= kSame) return Kind::handed;
  if (std::abs(p_scale / kLeastSafePScale - 1) <= kSame) return Kind::least;
  const double rounding = std::abs(round_to(contract.weights, p_scale) / p_scale - 1);
  return rounding <= kNear ? Kind::near_a_value : Kind::other;
}

std::set<Kind> all_kinds(const AttentionContract& contract) {
  return {Kind::handed, kind_of(contract, kLeastSafePScale), Kind::near_a_value, Kind::other};
}

// Empty if the output shows no casts.
std::optional<std::set<Kind>> kinds_shown(const Attention& attention, const Tensor& out) {
  const auto p_scales = p_scales_shown(with_p_scale(attention, kLeastSafePScale), out);
  if (!p_scales) return std::nullopt;
  std::set<Kind> kinds;
  for (const PScaleStep& step : *p_scales) {
    kinds.insert(kind_of(attention.contract, std::midpoint(step.p_scale.low, step.p_scale.high)));
  }
  return kinds;
}

Names names_of(const AttentionContract& contract, const std::set<Kind>& kinds) {
  const Names all{
      fmt::format("p_scale={}", contract.p_scale), fmt::format("p_scale={}", kLeastSafePScale),
      "a p_scale that is per-tile or close to a value of e4m3", "a p_scale that e4m3 rounds"};
  Names names;
  for (const Kind kind : kinds) names.push_back(all[static_cast<size_t>(kind)]);
  return names;
}

Verdict judge_by_kinds(const Attention& attention, const Tensor& out, const LogitUnits& units,
                       const RowSet& rows) {
  const AttentionContract& contract = attention.contract;
  Verdict verdict = judge_attention(attention, out, units, rows);
  if (verdict.status != Status::fail && verdict.weights != "e4m3") return verdict;
  const auto shown = kinds_shown(attention, out);
  std::set<Kind> kinds = shown.value_or(all_kinds(contract));
  if (verdict.status != Status::fail) {
    kinds.insert(Kind::handed);
    verdict.recipes = names_of(contract, kinds);
    return verdict;
  }

  const std::string misfit = fmt::format(
      "it fails with p_scale={}, and so was judged by wider error bounds", contract.p_scale);
  kinds.erase(Kind::handed);
  std::optional<double> most_rounding;
  for (; !kinds.empty(); kinds.erase(kinds.begin())) {
    const Kind kind = *kinds.begin();
    if (kind == Kind::least) {
      verdict = judge_attention(with_p_scale(attention, kLeastSafePScale), out, units, rows);
    } else {
      if (most_rounding && *most_rounding <= kNear) break;  // the same bound again
      if (!most_rounding) {
        most_rounding =
            rounding_shown(with_unknown_p_scale(attention, 0), out).value_or(kMostRounding);
      }
      const double rounding = std::min(*most_rounding, kind == Kind::other ? kMostRounding : kNear);
      verdict = judge_attention(with_unknown_p_scale(attention, rounding), out, units, rows);
      if (shown) verdict.weights = "e4m3";
    }
    if (verdict.status == Status::fail) continue;
    verdict.recipes = names_of(contract, kinds);
    verdict.notes.push_back(misfit);
    return verdict;
  }
  if (shown && shown->empty() && verdict.weights != kWiderWeights) {
    verdict.notes.push_back(
        fmt::format("no p_scale from {} up gives these softmax weights, so the output was compared "
                    "with that of p_scale={}",
                    kLeastSafePScale, contract.p_scale));
  }
  if (judge_attention(with_p_scale(attention, 1), out, units, rows).status != Status::fail) {
    add_fault(
        verdict, FaultKind::p_underflow,
        fmt::format(
            "small softmax weights are lost in their cast. Multiply the weights by {} or more "
            "before it, or accept the loss: this case passes with p_scale=1",
            kLeastSafePScale));
  }
  return verdict;
}

}  // namespace

Verdict judge_any_p_scale(const Attention& attention, const Tensor& out, const LogitUnits& units,
                          const RowSet& rows) {
  Verdict verdict = judge_by_kinds(attention, out, {units.all, std::nullopt}, rows);
  if (!units.demanded) return verdict;
  // The wider bounds cannot tell units apart. Under these, a kernel with another p_scale fits its
  // own unit or neither.
  for (const double p_scale : {attention.contract.p_scale, largest(attention.contract.weights)}) {
    identify_unit(with_p_scale(attention, p_scale), out, units, verdict);
    if (verdict.unit != "undetermined") break;
  }
  return verdict;
}

}  // namespace fp8check
