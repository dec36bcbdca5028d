// Naming what is wrong with a row operation, by replaying known faults on a few rows.
#include "ops/quant/diagnosis.h"

#include <fmt/format.h>

#include <set>

#include "fast/parallel.h"
#include "numerics/format_traits.h"
#include "ops/rowwise/faults.h"
#include "ops/rowwise/limits.h"

namespace fp8check {
namespace {

class RowDiagnosis {
 public:
  RowDiagnosis(const RowOperation& operation, const Case& failed, const RowLimits& limits,
               const Verdict& verdict)
      : operation_(operation),
        failed_(failed),
        limits_(limits),
        codes_(map_of(verdict, "out")),
        scales_(map_of(verdict, "out_scale")),
        length_(limits.out.shape()[1]) {
    const int64_t rows = limits.out.shape()[0];
    // The rows of a scale's map are the output's, in every layout.
    for (const int64_t i : wrong_in(verdict, "out", 4)) rows_.insert(i / length_);
    for (const int64_t i : wrong_in(verdict, "out_scale", 2)) {
      rows_.insert(i * rows / limits.scales.size());
    }
  }

  // Whether the kernel gives every wrong element of the sampled rows.
  bool gives_rows(const RowKernel& kernel, const Variant& variant, Candidate& candidate) {
    for (const int64_t row : rows_) {
      if (!replay(kernel, variant, row, candidate)) return false;
    }
    for (const int64_t row : spread(limits_.out.shape()[0], 3)) {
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
    for (const Interval& y : operation_.row(failed_, form, row)) {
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
    limits_.visit(
        variant, row, values,
        [&](int64_t i, const AllowedCodes& allowed) {
          if (allowed.contains(limits_.out.dtype(), limits_.out.code(i))) return;
          gives = gives && !is(codes_, i);
          const auto is_wrong = [&](int64_t other) { return is(codes_, other); };
          if (gives)
            ++(std::ranges::any_of(beside({i}, length_), is_wrong) ? candidate.near
                                                                   : candidate.far);
        },
        [&](int64_t i, const AllowedCodes& allowed) {
          if (allowed.contains(limits_.scales.dtype(), limits_.scales.code(i))) return;
          gives = gives && !is(scales_, i);
          ++candidate.far;
        });
    return gives;
  }

  const RowOperation& operation_;
  const Case& failed_;
  const RowLimits& limits_;
  std::vector<bool> codes_, scales_;  // which are wrong; empty if none is
  int64_t length_;
  std::set<int64_t> rows_;
  std::map<std::pair<int64_t, bool>, std::vector<double>> leeways_;
};

// Hands a fused quantizer the reference's values, as one on its own would have had them.
std::vector<Candidate> candidates_in_quantizer(const RowOperation& operation, const Case& failed,
                                               Case part, const RowForm& form,
                                               const Verdict& verdict) {
  Tensor& x = part.tensors["x"] = Tensor(Dtype::f32, failed.tensors.at("out").shape());
  std::vector<char> unsure(x.size());
  fast::parallel_for(x.shape()[0], [&](int64_t row) {
    int64_t i = row * x.shape()[1];
    for (const Interval& y : operation.row(failed, form, row)) {
      unsure[i] = static_cast<char>(form.rounds == Rounds::none ? y.is_open() : y.low != y.high);
      x.set_value(i++, y.value);
    }
  });
  Mismatches mismatches(verdict);
  mismatches.slack = form.rounds == Rounds::none ? 0x1p-16F : 0;
  mismatches.is_unsure = [&](int64_t i) { return unsure[i] != 0; };
  std::erase_if(mismatches.codes, mismatches.is_unsure);
  const QuantContract setting(part);
  return quantizer_candidates(setting, QuantOutputs(setting, part), mismatches);
}

}  // namespace

void diagnose_rows(const Case& failed, Verdict& verdict) {
  if (wrong_in(verdict, "out", 1).empty() && wrong_in(verdict, "out_scale", 1).empty()) return;
  const RowOperation& operation = row_operation_of(failed);
  const RowLimits limits(failed, operation.setting_of(failed));
  const std::vector<RowForm> forms = forms_of(failed);
  const std::vector<Variant> forbidden = limits.variants(forbidden_forms(failed), limits.usual());
  std::vector<Candidate> candidates;
  for (size_t i = 0; i < forms.size() && limits.setting; ++i) {
    std::ranges::move(candidates_in_quantizer(operation, failed, operation.quantizer_case(failed),
                                              forms[i], verdict),
                      std::back_inserter(candidates));
  }
  if (const auto other = first_fit(operation, failed, limits, forbidden)) {
    candidates.push_back({FaultKind::skip_intermediate_round,
                          fmt::format("it has {}, not the declared {}", other->schedule,
                                      describe(failed, forms.front()))});
  }

  RowDiagnosis rows(operation, failed, limits, verdict);
  const RowKernel plain{plain_factors(failed)};
  const auto consider = [&](const RowKernel& kernel, const Variant& variant, Candidate candidate) {
    if (rows.gives_rows(kernel, variant, candidate)) candidates.push_back(candidate);
  };
  for (const Variant& variant : forbidden) {
    consider(plain, variant,
             {FaultKind::skip_intermediate_round, "it has " + describe(failed, variant.form)});
  }
  Names recipes = limits.usual();
  // Its division is approximate, so it stands for most others.
  if (limits.setting && !limits.setting->declared) recipes.emplace_back("aiter-triton-fused");
  for (const Variant& variant : limits.variants(forms, recipes)) {
    // Where a right kernel gives these rows too, a fault adds nothing.
    if (Candidate unused{}; rows.gives_rows(plain, variant, unused)) continue;
    for (const Fault<RowKernel>& fault : row_faults(failed)) {
      consider(fault.applied_to(plain), variant, {fault.kind, fault.description});
    }
  }
  if (limits.setting && limits.setting->declared) {
    if (const auto other = first_fit(operation, failed, limits, limits.variants(forms, {}))) {
      candidates.push_back({FaultKind::other_recipe, "it has " + other->schedule});
      add_failure(verdict, fmt::format("it matches {}, not the declared recipe {}", other->schedule,
                                       *limits.setting->declared));
    }
  }
  rank_candidates(candidates, Mismatches(verdict).held_in(limits.out, limits.scales), verdict);
}

}  // namespace fp8check
