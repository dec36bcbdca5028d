#include "ops/attention/any_lift.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "format_traits.h"
#include "ops/attention/judge.h"
#include "ops/attention/logit_unit.h"
#include "ops/attention/shown_lift.h"

namespace fp8check {
namespace {

// From the tightest bound to the widest. Each bound holds for the kinds before it too, but for
// weights whose casts are known.
enum class Kind : uint8_t { handed, least, near_a_value, other };

constexpr double kSame = 0x1p-10;  // no probe tells a lift from a power of two that is this near
constexpr double kNear = 0x1p-8;
constexpr double kMostRounding = 1.0 / 17;  // of a cast to e4m3: 136 becomes 128

Attention with_lift(Attention attention, double lift) {
  attention.contract.lift = lift;
  return attention;
}

// For every safe lift that its cast moves by no more than this share, and for one per tile.
Attention with_unknown_lift(Attention attention, double rounding) {
  attention.contract.lift = kLeastSafeLift;
  attention.contract.lift_per_tile = true;
  attention.contract.lift_rounding = rounding;
  return attention;
}

Kind kind_of(const AttentionContract& contract, double lift) {
  if (std::abs(lift / contract.lift - 1) <= kSame) return Kind::handed;
  if (std::abs(lift / kLeastSafeLift - 1) <= kSame) return Kind::least;
  const double rounding = std::abs(round_to(contract.weights, lift) / lift - 1);
  return rounding <= kNear ? Kind::near_a_value : Kind::other;
}

std::set<Kind> all_kinds(const AttentionContract& contract) {
  return {Kind::handed, kind_of(contract, kLeastSafeLift), Kind::near_a_value, Kind::other};
}

// Empty if the output shows no casts.
std::optional<std::set<Kind>> kinds_shown(const Attention& attention, const Tensor& out) {
  const auto lifts = lifts_shown(with_lift(attention, kLeastSafeLift), out);
  if (!lifts) return std::nullopt;
  std::set<Kind> kinds;
  for (const double lift : *lifts) kinds.insert(kind_of(attention.contract, lift));
  return kinds;
}

Names names_of(const AttentionContract& contract, const std::set<Kind>& kinds) {
  const Names all{
      fmt::format("p_scale={}", contract.lift), fmt::format("p_scale={}", kLeastSafeLift),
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
      fmt::format("it fails with p_scale={}, and so was judged by wider limits", contract.lift);
  kinds.erase(Kind::handed);
  std::optional<double> most_rounding;
  for (; !kinds.empty(); kinds.erase(kinds.begin())) {
    const Kind kind = *kinds.begin();
    if (kind == Kind::least) {
      verdict = judge_attention(with_lift(attention, kLeastSafeLift), out, units);
    } else {
      if (most_rounding && *most_rounding <= kNear) break;  // the same bound again
      if (!most_rounding) {
        most_rounding =
            rounding_shown(with_unknown_lift(attention, 0), out).value_or(kMostRounding);
      }
      const double rounding = std::min(*most_rounding, kind == Kind::other ? kMostRounding : kNear);
      verdict = judge_attention(with_unknown_lift(attention, rounding), out, units);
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
                    kLeastSafeLift, contract.lift));
  }
  if (judge_attention(with_lift(attention, 1), out, units).status != Status::fail) {
    add_fault(
        verdict, "p-underflow",
        fmt::format(
            "this case passes with p_scale=1, which declares that faint weights are lost; with no "
            "p_scale, the weights must be multiplied by {} or more before their cast",
            kLeastSafeLift));
  }
  return verdict;
}

}  // namespace

Verdict judge_any_lift(const Attention& attention, const Tensor& out, const LogitUnits& units) {
  Verdict verdict = judge_by_kinds(attention, out, {units.all, std::nullopt});
  if (!units.demanded) return verdict;
  // The wider bounds cannot tell units apart. Under these, a kernel with another lift fits its own
  // unit or neither.
  for (const double lift : {attention.contract.lift, largest(attention.contract.weights)}) {
    identify_unit(with_lift(attention, lift), out, units, verdict);
    if (verdict.unit != "undetermined") break;
  }
  return verdict;
}

}  // namespace fp8check
