#include "ops/attention/any_p_scale.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "numerics/format_traits.h"
#include "ops/attention/judge.h"
#include "ops/attention/logit_unit.h"
#include "ops/attention/shown_p_scale.h"

namespace fp8check {
namespace {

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
  for (const double p_scale : *p_scales) kinds.insert(kind_of(attention.contract, p_scale));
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

Verdict judge_by_kinds(const Attention& attention, const Tensor& out, const LogitUnits& units) {
  const AttentionContract& contract = attention.contract;
  Verdict verdict = judge_attention(attention, out, units);
  if (verdict.status != Status::fail && verdict.weights != "e4m3") return verdict;
  const auto shown = kinds_shown(attention, out);
  std::set<Kind> kinds = shown.value_or(all_kinds(contract));
  if (verdict.status != Status::fail) {
    kinds.insert(Kind::handed);
    verdict.recipes = names_of(contract, kinds);
    return verdict;
  }

  const std::string misfit =
      fmt::format("it fails with p_scale={}, and so was judged by wider limits", contract.p_scale);
  kinds.erase(Kind::handed);
  std::optional<double> most_rounding;
  for (; !kinds.empty(); kinds.erase(kinds.begin())) {
    const Kind kind = *kinds.begin();
    if (kind == Kind::least) {
      verdict = judge_attention(with_p_scale(attention, kLeastSafePScale), out, units);
    } else {
      if (most_rounding && *most_rounding <= kNear) break;  // the same bound again
      if (!most_rounding) {
        most_rounding =
            rounding_shown(with_unknown_p_scale(attention, 0), out).value_or(kMostRounding);
      }
      const double rounding = std::min(*most_rounding, kind == Kind::other ? kMostRounding : kNear);
      verdict = judge_attention(with_unknown_p_scale(attention, rounding), out, units);
      if (shown) verdict.weights = "e4m3";
    }
    if (verdict.status == Status::fail) continue;
    verdict.recipes = names_of(contract, kinds);
    verdict.notes.push_back(misfit);
    return verdict;
  }
  if (shown && shown->empty() && verdict.weights != kWiderWeights) {
    verdict.notes.push_back(
        fmt::format("no p_scale from {} up gives these weights; the counts are for p_scale={}",
                    kLeastSafePScale, contract.p_scale));
  }
  if (judge_attention(with_p_scale(attention, 1), out, units).status != Status::fail) {
    add_fault(
        verdict, FaultKind::p_underflow,
        fmt::format(
            "this case passes with p_scale=1, which declares that faint weights are lost; with no "
            "p_scale, the weights must be multiplied by {} or more before their cast",
            kLeastSafePScale));
  }
  return verdict;
}

}  // namespace

Verdict judge_any_p_scale(const Attention& attention, const Tensor& out, const LogitUnits& units) {
  Verdict verdict = judge_by_kinds(attention, out, {units.all, std::nullopt});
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
