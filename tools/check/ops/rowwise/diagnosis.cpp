// Naming what is wrong with a row operation, by replaying known faults on a few rows.
#include <fmt/format.h>

#include <set>

#include "ops/rowwise/faults.h"
#include "ops/rowwise/judge.h"

namespace fp8check {
namespace {

class RowDiagnosis {
 public:
  RowDiagnosis(const RowJudge& failed, const Verdict& verdict)
      : failed_(failed), codes_(map_of(verdict, "out")), scales_(map_of(verdict, "out_scale")) {
    const int64_t rows = failed.out.shape()[0];
    // The rows of a scale's map are the output's, in every layout.
    for (const int64_t i : wrong_in(verdict, "out", 4)) rows_.insert(i / length_);
    for (const int64_t i : wrong_in(verdict, "out_scale", 2)) {
      rows_.insert(i * rows / failed.scales.size());
    }
  }

  // Whether the kernel gives every wrong element of the sampled rows.
  bool gives_rows(const RowKernel& kernel, const Variant& variant, Candidate& candidate) {
    for (const int64_t row : rows_) {
      if (!replay(kernel, variant, row, candidate)) return false;
    }
    for (const int64_t row : spread(failed_.out.shape()[0], 3)) {
      if (!rows_.contains(row) && !replay(kernel, variant, row, candidate)) return false;
    }
    return !rows_.empty();
  }

 private:
  static std::vector<bool> map_of(const Verdict& verdict, const char* output) {
    const auto map = std::ranges::find(verdict.maps, output, &ErrorMap::tensor);
    return map == verdict.maps.end() ? std::vector<bool>{} : map->wrong;
  }

  // How far a legal schedule may move each first factor, relative to itself.
  const std::vector<double>& leeway(RowForm form, int64_t row) {
    std::vector<double>& shares = leeways_[{row, form.rounds_residual}];
    if (!shares.empty()) return shares;
    form.rounds = Rounds::none;
    for (const Interval& y : failed_.operation.row(failed_, form, row)) {
      const double share = y.radius() / std::abs(y.value);
      shares.push_back(share < 1 ? share : 32 * kRoundoff);
    }
    return shares;
  }

  bool replay(const RowKernel& kernel, const Variant& variant, int64_t row, Candidate& candidate) {
    const RowForm& form = variant.form;
    const std::vector<double>& shares = leeway(form, row);
    std::vector<Interval> values;
    for (const auto& [f, w] : kernel.factors(failed_, form, row)) {
      const Interval first = Interval{f}.widened(shares[values.size()]);
      if (kernel.rounding == Rounding::nearest_even) {
        values.push_back(form.product(first, {w}));
        continue;
      }
      const Interval y =
          (form.rounds == Rounds::each ? first.rounded(form.dtype) : first) * Interval{w};
      const auto cast = [&](double x) {
        return decode(form.dtype, encode(form.dtype, x, kernel.rounding, Overflow::ieee));
      };
      values.push_back({cast(y.value), cast(y.low), cast(y.high)});
    }
    bool gives = true;
    const auto is = [](const std::vector<bool>& wrong, int64_t i) {
      return !wrong.empty() && wrong[i];
    };
    failed_.visit(
        variant, row, values,
        [&](int64_t i, const AllowedCodes& allowed) {
          if (allowed.contains(failed_.out.dtype(), failed_.out.code(i))) return;
          gives = gives && !is(codes_, i);
          const auto is_wrong = [&](int64_t other) { return is(codes_, other); };
          if (!gives) return;
          ++(std::ranges::any_of(beside({i}, length_), is_wrong) ? candidate.near : candidate.far);
        },
        [&](int64_t i, const AllowedCodes& allowed) {
          if (allowed.contains(failed_.scales.dtype(), failed_.scales.code(i))) return;
          gives = gives && !is(scales_, i);
          ++candidate.far;
        });
    return gives;
  }

  const RowJudge& failed_;
  std::vector<bool> codes_, scales_;  // which are wrong; empty if none is
  int64_t length_ = failed_.out.shape()[1];
  std::set<int64_t> rows_;
  std::map<std::pair<int64_t, bool>, std::vector<double>> leeways_;
};

// Hands a fused quantizer the reference's values, as one on its own would have had them.
std::vector<Candidate> candidates_in_quantizer(const RowCase& failed, const RowForm& form,
                                               const Verdict& verdict) {
  const Tensor x =
      failed.values(form, Dtype::f32, [](int64_t, const Interval& y) { return y.value; });
  const Tensor unsure = failed.values(form, Dtype::uint8, [&](int64_t, const Interval& y) {
    return (form.rounds == Rounds::none ? y.is_open() : y.low != y.high) ? 1 : 0;
  });
  Mismatches mismatches(verdict);
  mismatches.slack = form.rounds == Rounds::none ? 0x1p-16F : 0;
  mismatches.is_unsure = [&](int64_t i) { return unsure.code(i) != 0; };
  std::erase_if(mismatches.codes, mismatches.is_unsure);
  const QuantOutputs outputs(failed.quant_contract(), quantizer_case(failed.whole, x));
  return quantizer_candidates(failed.quant_contract(), outputs, mismatches);
}

}  // namespace

void diagnose_rows(const Case& failed, Verdict& verdict) {
  if (wrong_in(verdict, "out", 1).empty() && wrong_in(verdict, "out_scale", 1).empty()) return;
  const RowJudge judge(failed);
  const std::vector<RowForm>& forms = judge.forms;
  std::vector<Candidate> candidates;
  for (size_t i = 0; i < forms.size() && judge.quant; ++i) {
    std::ranges::move(candidates_in_quantizer(judge, forms[i], verdict),
                      std::back_inserter(candidates));
  }
  if (const auto other = judge.first_fit(judge.forbidden_forms, judge.usual())) {
    candidates.push_back({FaultKind::skip_intermediate_round,
                          fmt::format("it has {}, not the declared {}", other->schedule,
                                      judge.describe(forms.front()))});
  }

  RowDiagnosis rows(judge, verdict);
  const RowKernel plain{plain_factors(judge)};
  const auto consider = [&](const RowKernel& kernel, const Variant& variant, Candidate candidate) {
    if (rows.gives_rows(kernel, variant, candidate)) candidates.push_back(candidate);
  };
  for (const Variant& variant : judge.variants(judge.forbidden_forms, judge.usual())) {
    consider(plain, variant,
             {FaultKind::skip_intermediate_round, "it has " + judge.describe(variant.form)});
  }
  Names recipes = judge.usual();
  // Its division is approximate, so it stands for most others.
  if (judge.quant && !judge.quant->declared) recipes.emplace_back("aiter-triton-fused");
  for (const Variant& variant : judge.variants(forms, recipes)) {
    // Where a right kernel gives these rows too, a fault adds nothing.
    if (Candidate unused{}; rows.gives_rows(plain, variant, unused)) continue;
    for (const Fault<RowKernel>& fault : row_faults(judge)) {
      consider(fault.applied_to(plain), variant, {fault.kind, fault.description});
    }
  }
  Keys other_recipe;
  if (judge.quant && judge.quant->declared) {
    if (const auto other = judge.first_fit(forms, recipe_names())) {
      candidates.push_back({FaultKind::other_recipe, "it has " + other->schedule});
      const std::string& schedule = other->schedule;
      other_recipe["recipe"] = schedule.substr(schedule.rfind('=') + 1);
      add_failure(verdict, fmt::format("it matches {}, not the declared recipe {}", other->schedule,
                                       *judge.quant->declared));
    }
  }
  rank_candidates(candidates, Mismatches(verdict).held_in(judge.out, judge.scales), verdict);
  if (!judge.quant) return;
  const Tensor x =
      judge.values(forms.front(), Dtype::f32, [](int64_t, const Interval& y) { return y.value; });
  const QuantOutputs outputs(*judge.quant, quantizer_case(failed, x));
  suggest_recipe_keys(failed, *judge.quant, outputs, verdict);
  // It may loosen more than a key of the declared recipe does, and so comes last.
  if (!other_recipe.empty()) verdict.suggested_keys.push_back(other_recipe);
  if (candidates.empty()) blame_guard(outputs, wrong_in(verdict, "out_scale"), verdict);
}

}  // namespace fp8check
