#include "ops/attention/logit_unit.h"

#include <fmt/format.h>

#include <algorithm>

#include "judge/comparison.h"
#include "ops/attention/judge.h"
#include "units/arch.h"

namespace fp8check {
namespace {

// Rows that are replayed on a narrow unit. The last of a head sees the most keys.
constexpr int64_t kSampledHeads = 4, kSampledRows = 2;

}  // namespace

void identify_unit(const Attention& attention, const Tensor& out, const LogitUnits& units,
                   Verdict& verdict) {
  verdict.unit = "undetermined";
  if (units.all.empty()) return;
  verdict.evidence = name_of(units.all.front().evidence);
  const auto narrow = std::ranges::find_if(units.all, is_narrow);
  if (narrow == units.all.end()) return;

  std::array<int64_t, 2>
      like{};  // discriminating elements that fit a wide unit, and the narrow one
  int64_t discriminating = 0;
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
        ++discriminating;
        for (size_t i = 0; i < like.size(); ++i)
          like[i] += codes[i].contains(out.dtype(), got) ? 1 : 0;
      }
    }
  }
  const bool is_wide = like[0] == discriminating;
  if (is_wide == (like[1] == discriminating)) return;
  std::vector<Unit> wide = units.all;
  std::erase_if(wide, is_narrow);
  verdict.unit = !is_wide       ? narrow->name
                 : wide.empty() ? "wider than " + narrow->name
                                : fmt::to_string(fmt::join(names_in(wide), " or "));
  if (units.demanded && !units.demanded->probed && is_narrow(*units.demanded) == is_wide) {
    add_fault(verdict, FaultKind::silent_fallback,
              fallback_note(units.demanded->name, verdict.unit));
  }
}

}  // namespace fp8check
