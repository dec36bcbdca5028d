#include "ops/attention/explain.h"

#include <fmt/format.h>

#include <algorithm>

#include "arch.h"
#include "ops/attention/judge.h"
#include "ops/gemm/judge.h"

namespace fp8check {
namespace {

using Contract = AttentionContract;

// Rows that are replayed on a narrow unit. The last of a head sees the most keys.
constexpr int64_t kSampledHeads = 4, kSampledRows = 2;

// The row of the element at `index`, by the scalar model.
struct OneRow {
  Head head;
  Query query;

  OneRow(const Attention& attention, const Shape& index)
      : head(attention, index[0] * attention.kv_heads() + index[2] / attention.group()),
        query(head.query(index[1] * attention.group() + index[2] % attention.group())) {}

  struct Fit {
    int64_t shrunk = 0, otherwise_wrong = 0;  // elements outside their limits
    bool tight = true;                        // every limit is small beside the row's values
  };

  [[nodiscard]] Fit fit(const Tensor& out) const {
    const HeadFacts facts(head);
    const Logits logits(head, facts, query, head.dots(query));
    Fit found;
    double widest = 0;
    double largest = 0;
    int64_t index = query.row * head.attention().d();
    for (const AttentionEstimate& x : estimate(head, facts, query, logits, 0).elements) {
      widest = std::max(widest, x.high - x.low);
      largest = std::max(largest, std::abs(x.exact));
      const uint64_t got = out.code(index++);
      if (allowed_codes(x, out.dtype(), got).contains(out.dtype(), got)) continue;
      ++(std::abs(decode(out.dtype(), got)) < std::abs(x.exact) ? found.shrunk
                                                                : found.otherwise_wrong);
    }
    found.tight = widest <= largest / 2;
    return found;
  }
};

// Another attention that the kernel may have computed. `kind` is empty for a matter of contract.
struct Suspect {
  std::string kind, note;
  std::function<void(Attention&)> change;
  bool loses_terms = false;  // it only widens the limits, and makes much of a row shrink
};

std::vector<Suspect> suspects(const Contract& declared) {
  std::vector<Suspect> all;
  for (const auto& [name, scales] : {std::pair("q_scale", &Attention::q_scales),
                                     {"k_scale", &Attention::k_scales},
                                     {"v_scale", &Attention::v_scales}}) {
    all.push_back({"scale-ignored", fmt::format("{} taken as 1", name),
                   [member = scales](Attention& x) { std::ranges::fill(x.*member, 1); }});
  }
  for (const bool sequences : {false, true}) {
    for (const bool heads : {false, true}) {
      const auto change = [=](Attention& x) {
        for (std::vector<float>* scales : {&x.q_scales, &x.k_scales, &x.v_scales}) {
          const size_t count = scales->size() / x.sequences.size();
          for (size_t i = 0; i < scales->size(); ++i) {
            (*scales)[i] = (*scales)[(sequences ? 0 : i - i % count) + (heads ? 0 : i % count)];
          }
        }
      };
      const char* whose = !heads ? "sequence 0" : sequences ? "sequence 0, head 0" : "head 0";
      if (sequences || heads) {
        all.push_back({"descale-wrong-slot", fmt::format("the scales of {}", whose), change});
      }
    }
  }
  for (const auto& [name, causal] : {std::pair("false", Contract::Causal::none),
                                     {"true", Contract::Causal::bottom_right},
                                     {"top-left", Contract::Causal::top_left}}) {
    all.push_back({"", fmt::format("causal={}", name),
                   [value = causal](Attention& x) { x.contract.causal = value; }});
  }
  for (const int64_t window : {declared.window - 1, declared.window + 1}) {
    if (declared.window == 0 || window == 0) continue;
    all.push_back(
        {"", fmt::format("window={}", window), [=](Attention& x) { x.contract.window = window; }});
  }
  if (declared.scores == Dtype::f32) {
    all.push_back(
        {"", "prescale=q", [](Attention& x) { x.contract.prescale = Contract::Prescale::q; }});
  }
  const auto unlift = [](Attention& x) {
    x.contract.lift = 1;
    x.contract.lift_per_tile = false;
  };
  all.push_back({"p-underflow", "p_scale=1, which loses small weights", unlift, true});
  all.push_back(
      {"no-promotion", "accumulate=fast", [](Attention& x) { x.contract.promoted = false; }, true});
  return all;
}

bool holds_nan(const Cache& cache) {
  const auto [blocks, page, heads, d] = cache.size();
  for (int64_t i = 0; i < blocks * page * heads * d; ++i) {
    if (cache.code(i) == format_of(cache.dtype()).nan_code) return true;
  }
  return false;
}

}  // namespace

void diagnose(const Attention& attention, const Tensor& out, Verdict& verdict) {
  if (verdict.worst.empty()) return;
  if (const WrongElement worst = verdict.worst.front(); std::isnan(worst.got)) {
    if (OneRow(attention, worst.index).query.keys.size() == 0) {
      add_fault(verdict, "empty-sequence-nan", "a row that sees no key must be zero");
    } else if (holds_nan(attention.v)) {
      add_fault(verdict, "padding-consumed", "slots that must not be read hold NaN");
    }
    return;
  }
  const OneRow::Fit declared = OneRow(attention, verdict.worst.front().index).fit(out);
  const bool lost_terms = declared.otherwise_wrong == 0 && 4 * declared.shrunk >= attention.d();
  for (const Suspect& suspect : suspects(attention.contract)) {
    if (suspect.loses_terms && !lost_terms) continue;
    Attention changed = attention;
    suspect.change(changed);
    if (std::ranges::all_of(verdict.worst, [&](const WrongElement& wrong) {
          const OneRow::Fit fit = OneRow(changed, wrong.index).fit(out);
          return fit.shrunk + fit.otherwise_wrong == 0 && (fit.tight || suspect.loses_terms);
        })) {
      return add_fault(verdict, suspect.kind, "the worst rows would be right with " + suspect.note);
    }
  }
}

void identify_unit(const Attention& attention, const Tensor& out, const LogitUnits& units,
                   Verdict& verdict) {
  verdict.unit = "undetermined";
  if (units.all.empty()) return;
  verdict.evidence = name_of(units.all.front().evidence);
  const auto narrow = std::ranges::find_if(units.all, is_narrow);
  if (narrow == units.all.end()) return;

  std::array<int64_t, 2> like{};  // telling elements that fit a wide unit, and the narrow one
  int64_t telling = 0;
  const int64_t heads = std::ssize(attention.k_scales);
  for (int64_t sample = 0; sample < std::min(heads, kSampledHeads); ++sample) {
    const Head head(attention, heads * sample / std::min(heads, kSampledHeads));
    const HeadFacts facts(head);
    for (int64_t row = std::max<int64_t>(head.rows() - kSampledRows, 0); row < head.rows(); ++row) {
      const Query query = head.query(row);
      const std::vector<double> exact = head.dots(query);
      if (!Logits(head, facts, query, exact).inexact_if_narrow) continue;
      const auto with = [&](const std::vector<double>& dots) {
        return estimate(head, facts, query, Logits(head, facts, query, dots, false), 0).elements;
      };
      const std::array rows{with(exact), with(head.dots(query, *narrow))};
      for (int64_t d = 0; d < attention.d(); ++d) {
        const uint64_t got = out.code(query.row * attention.d() + d);
        const std::array codes{allowed_codes(rows[0][d], out.dtype(), got),
                               allowed_codes(rows[1][d], out.dtype(), got)};
        if (codes[0].contains(out.dtype(), codes[1].expected) ||
            codes[1].contains(out.dtype(), codes[0].expected)) {
          continue;
        }
        ++telling;
        for (size_t i = 0; i < like.size(); ++i)
          like[i] += codes[i].contains(out.dtype(), got) ? 1 : 0;
      }
    }
  }
  const bool is_wide = like[0] == telling;
  if (is_wide == (like[1] == telling)) return;
  std::vector<Unit> wide = units.all;
  std::erase_if(wide, is_narrow);
  verdict.unit = !is_wide       ? narrow->name
                 : wide.empty() ? "wider than " + narrow->name
                                : fmt::to_string(fmt::join(names_in(wide), " or "));
  if (units.demanded && is_narrow(*units.demanded) == is_wide) {
    add_fault(verdict, "silent-fallback", fallback_note(units.demanded->name, verdict.unit));
  }
}

}  // namespace fp8check
