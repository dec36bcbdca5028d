// The verdict on a mixture of experts: its bound, and then a replay where that is loose.
#include <fmt/format.h>

#include <atomic>

#include "core/repeated_rows.h"
#include "fast/parallel.h"
#include "io/text.h"
#include "judge/compare_rows.h"
#include "numerics/format_traits.h"
#include "ops/moe/replay.h"

namespace fp8check {
namespace {

// The worst case is far above real noise, so each token's errors are also tested together.
struct TokenErrors {
  double error = 0, noise = 0, signal = 0;  // sums of squares

  void add(const MoeElement& element, double got) {
    if (!std::isfinite(element.out.high - element.out.low + element.noise + got)) return;
    const double value = element.out.value;
    const double allowed = element.noise + std::abs(value) / 64;  // a unit that cuts has a bias
    error += (got - value) * (got - value);
    noise += allowed * allowed;
    signal += value * value;
  }
};

struct Bounded {
  Verdict verdict;
  bool is_loose;  // most elements of some token have more than one legal code
};

// `outputs` has the sets of tokens whose inputs and outputs are equal.
Bounded bound_tokens(const Moe& layer, const Tensor& out, const EqualRows& outputs) {
  const int64_t hidden = out.shape()[1];
  const EqualRows inputs(token_inputs(layer));
  const std::vector<MoeElement> elements =
      moe(with_tokens(layer, inputs.firsts), {legal_sums, legal_sums});
  Comparison comparison("out", out);
  std::vector<TokenErrors> tokens(out.shape()[0]);
  std::atomic<int64_t> free = 0;
  std::atomic<bool> is_loose = false;
  fast::parallel_for(std::ssize(outputs.sets), [&](int64_t set) {
    const std::vector<int64_t>& rows = outputs.sets[set];
    std::vector<AllowedCodes> allowed;
    TokenErrors errors;
    int64_t free_in_row = 0;
    for (int64_t k = 0; k < hidden; ++k) {
      const MoeElement& element = elements[inputs.set_of[rows.front()] * hidden + k];
      allowed.push_back(codes_of(out.dtype(), element.out));
      errors.add(element, out.value(rows.front() * hidden + k));
      free_in_row += element.out.low == element.out.high ? 0 : 1;
    }
    compare_equal_rows(comparison, rows, allowed);
    for (const int64_t row : rows) tokens[row] = errors;
    free += free_in_row * std::ssize(rows);
    if (2 * free_in_row > hidden) is_loose = true;
  });
  for (const TokenErrors& token : tokens) {
    if (token.signal > 0) comparison.note_gain_limit(std::sqrt(token.noise / token.signal));
  }
  if (std::ranges::any_of(tokens, [](const auto& token) { return token.signal > token.noise; })) {
    comparison.mark_informative();
  }
  Verdict verdict = comparison.verdict(free == 0 ? Method::exact : Method::bound);
  const auto noisy =
      std::ranges::find_if(tokens, [](const auto& token) { return token.error > token.noise; });
  if (noisy != tokens.end()) {
    add_failure(verdict,
                fmt::format("token {} has {:.3g} times the RMS error that its roundings explain",
                            noisy - tokens.begin(), std::sqrt(noisy->error / noisy->noise)));
  }
  for (int64_t i = 0; noisy != tokens.end() && verdict.wrong == 0 && i < out.size(); ++i) {
    const TokenErrors& token = tokens[i / hidden];
    verdict.maps.front().wrong.push_back(token.error > token.noise);
  }
  if (free > 0) {
    verdict.notes.push_back(fmt::format("{} elements have more than one legal code", free.load()));
  }
  return {verdict, is_loose};
}

std::optional<Verdict> altered_tokens(const MoeReplay& replay, const MoeFit& fit,
                                      const EqualRows& outputs) {
  const int64_t hidden = replay.out.shape()[1];
  Comparison comparison("out", replay.out);
  std::string note;
  int64_t count = 0;
  bool has_gain = false;
  for (size_t set = 0; set < fit.tokens.size(); ++set) {
    if (!fit.tokens[set].may_be_altered()) continue;
    const int64_t token = outputs.firsts[set];
    // The output is wrong by then, and a whole output with a gain would take long to examine.
    const bool is_another_gain = has_gain && fit.tokens[set].may_have_gain();
    const std::optional<Alteration> found =
        is_another_gain ? Alteration{} : token_alteration(replay, fit.schedule, token);
    if (!found) continue;
    has_gain = has_gain || found->columns.empty();
    if (count == 0) {
      note = found->columns.empty()
                 ? fmt::format("token {} is {:.4g} times what its schedule gives", token,
                               fit.tokens[set].gain)
                 : fmt::format("token {} matches its schedule except for {}", token,
                               counted(found->columns.size(), "element"));
    }
    const std::vector<MoeElement> row = replay.elements(fit.schedule, {token});
    for (const int64_t equal : outputs.sets[set]) {
      for (const int64_t k : found->columns.empty() ? consecutive(0, hidden) : found->columns) {
        comparison.add(equal * hidden + k, {nearest_code(replay.out.dtype(), row[k].out.value)});
      }
    }
    count += std::ssize(outputs.sets[set]);
  }
  if (count == 0) return std::nullopt;
  Verdict verdict = comparison.verdict(Method::replay);
  verdict.elements = replay.out.size();
  verdict.altered = true;
  add_failure(verdict, note + ", which no other legal schedule explains");
  if (count > 1) verdict.notes.push_back(fmt::format("{} tokens are changed in such ways", count));
  verdict.notes.push_back("the schedule is " + fit.description);
  return verdict;
}

// For an output that is within its bound.
Verdict replay_tokens(const MoeReplay& replay, const EqualRows& outputs, Verdict bounded) {
  const MoeFit fit = search_moe(replay, outputs.firsts);
  if (std::optional<Verdict> failure = altered_tokens(replay, fit, outputs)) return *failure;
  int64_t equal = 0;
  int64_t within_doubt = 0;
  for (size_t set = 0; set < fit.tokens.size(); ++set) {
    const TokenFit& token = fit.tokens[set];
    if (token.fits()) (token.unlike == 0 ? equal : within_doubt) += std::ssize(outputs.sets[set]);
  }
  const int64_t all = replay.out.shape()[0];
  if (equal == all) {
    Comparison comparison("out", replay.out);
    comparison.add_matches(replay.out.size());
    comparison.mark_informative();
    Verdict verdict = comparison.verdict(Method::replay);
    verdict.schedule = fit.description;
    verdict.evidence = name_of(
        std::max(fit.schedule[0].schedule.unit.evidence, fit.schedule[1].schedule.unit.evidence));
    return verdict;
  }
  if (equal + within_doubt == 0) {
    bounded.notes.emplace_back(
        "no schedule that was tried gives these bits, so only the error bound was applied");
    return bounded;
  }
  bounded.notes = {
      fmt::format("of {}, {} match one schedule bit for bit, {} match it where the contract "
                  "leaves nothing open, and {} were held only to the error bound",
                  counted(all, "token"), equal, within_doubt, all - equal - within_doubt),
      "the schedule is " + fit.description};
  return bounded;
}

}  // namespace

Verdict judge_moe(const Case& judged) {
  const Moe layer = layer_of(judged);
  const Tensor& out = judged.tensors.at("out");
  std::vector<Tensor> by_token = token_inputs(layer);
  by_token.push_back(out);
  const EqualRows outputs(by_token);
  const auto [verdict, is_loose] = bound_tokens(layer, out, outputs);
  if (verdict.status != Status::pass || !is_loose) return verdict;
  const MoeReplay replay(judged);
  return replay.units.empty() ? verdict : replay_tokens(replay, outputs, verdict);
}

}  // namespace fp8check
