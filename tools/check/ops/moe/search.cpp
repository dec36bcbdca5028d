// The search for the schedules of both products. Nothing between them shows in the output, so each
// candidate is replayed through the whole layer, on one token.
#include <fmt/format.h>

#include "ops/moe/replay.h"

namespace fp8check {
namespace {

constexpr int kMostSearches = 8;
constexpr int kMostVainSearches = 2;
// If none of the first tokens is close to a replay, the rest are not replayed.
constexpr int64_t kTokensBeforeGivingUp = 16;

// Changes one choice at a time, in both products or else in the second alone, and keeps each change
// that brings the replay closer to the token. Gains do not count, so a token that has one also
// shows its schedule. Those in `tried` are left out.
std::pair<MoeSchedule, TokenFit> closest_schedule(const MoeReplay& replay, MoeSchedule best,
                                                  int64_t token, TokenFit fit,
                                                  std::vector<MoeSchedule> tried) {
  const auto changes = product_changes(replay.layer, replay.units);
  for (size_t i = 0, last = 2 * changes.size(); i < last && fit.outside > 0; ++i) {
    MoeSchedule next = best;
    const auto& change = changes[i % changes.size()];
    if (i / changes.size() % 2 == 0) change(next[0]);
    change(next[1]);
    if (std::ranges::count(tried, next) > 0) continue;
    tried.push_back(next);
    const TokenFit own = replay.fits(next, {token}).front();
    if (own.outside > 0 && !(own.residual < fit.residual)) continue;
    std::tie(best, fit, last) = std::tuple(next, own, i + 2 * changes.size());
  }
  return {best, fit};
}

// Less is better.
std::pair<int64_t, double> misfit_of(const std::vector<TokenFit>& tokens) {
  std::pair<int64_t, double> total{0, 0};
  for (const TokenFit& token : tokens) {
    total = {total.first + (token.fits() ? 0 : 1), total.second + token.residual};
  }
  return total;
}

std::string describe_products(const MoeSchedule& schedule) {
  std::array<std::string, 2> texts;
  for (size_t i = 0; i < texts.size(); ++i) {
    // Its scales differ from one, as those of any activations may.
    const Gemm scaled{{Tensor(), {2}}, {}, kMoeBlock, {}, {}};
    texts[i] = describe(scaled, schedule[i].schedule);
  }
  return texts[0] == texts[1] ? fmt::format("{}, in both products", texts[0])
                              : fmt::format("{} for w1, and {} for w2", texts[0], texts[1]);
}

}  // namespace

std::vector<std::function<void(MoeProduct&)>> product_changes(const Moe& layer,
                                                              const std::vector<Unit>& units) {
  using enum Schedule::Order;
  std::vector<std::function<void(MoeProduct&)>> changes;
  const auto& [first, second] = layer.quantizers;
  for (size_t i = 0; i < std::max(first.variants.size(), second.variants.size()); ++i) {
    changes.emplace_back([i](MoeProduct& one) { one.variant = i; });
  }
  for (const bool fused : {true, false}) {
    for (const Schedule::Order order : {a_then_b, b_then_a, product}) {
      changes.emplace_back([=](MoeProduct& one) {
        one.schedule.order = order;
        one.schedule.fused = fused;
      });
    }
  }
  for (const int64_t run : {128, 64, 32}) {
    for (const Unit& unit : units) {
      changes.emplace_back([=](MoeProduct& one) {
        one.schedule.unit = unit;
        one.schedule.run = run;
      });
    }
  }
  return changes;
}

// Tokens are confirmed in batches that grow, so that a wrong schedule costs little. A token that
// misfits is searched on, and what it shows is kept if that fits the tokens so far better.
MoeFit search_moe(const MoeReplay& replay, const std::vector<int64_t>& tokens) {
  const MoeProduct usual{{replay.units.front()}};
  MoeFit best{{usual, usual}};
  std::vector<MoeSchedule> confirmed{best.schedule};  // each was replayed on all tokens so far
  int searches = 0;
  int in_vain = 0;
  for (auto end = tokens.begin(); end != tokens.end();) {
    const auto begin = end;
    end += std::min(tokens.end() - begin, 3 * (begin - tokens.begin()) + 1);
    std::ranges::copy(replay.fits(best.schedule, {begin, end}), std::back_inserter(best.tokens));
    for (size_t i = begin - tokens.begin(); i < best.tokens.size();) {
      if (best.tokens[i].outside == 0 || searches == kMostSearches ||
          in_vain == kMostVainSearches) {
        ++i;
        continue;
      }
      ++searches;
      const auto [schedule, fit] =
          closest_schedule(replay, best.schedule, tokens[i], best.tokens[i], confirmed);
      bool is_better = false;
      if (schedule != best.schedule) {
        confirmed.push_back(schedule);
        MoeFit other{schedule, replay.fits(schedule, {tokens.begin(), end})};
        is_better = misfit_of(other.tokens) < misfit_of(best.tokens);
        if (is_better) best = std::move(other);
      }
      in_vain += is_better && fit.fits() ? 0 : 1;
      // A schedule that fits this token may misfit an earlier one, and another may fit both.
      i = fit.fits() ? 0 : i + 1;
    }
    const auto is_close = [](const TokenFit& one) { return one.fits() || one.may_be_altered(); };
    if (std::ssize(best.tokens) >= kTokensBeforeGivingUp &&
        std::ranges::none_of(best.tokens, is_close)) {
      break;
    }
  }
  best.description = describe_products(best.schedule);
  return best;
}

}  // namespace fp8check
