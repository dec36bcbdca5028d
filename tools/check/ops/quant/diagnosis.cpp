#include "ops/quant/diagnosis.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <unordered_map>

#include "numerics/format_traits.h"
#include "ops/quant/faults.h"

namespace fp8check {
namespace {

// Every recipe's guard against a small amax acts below this.
constexpr float kTiny = 0x1p-8F;

// One mutant, run only as far as it is asked about.
class Replay {
 public:
  Replay(const QuantCall& call, const Fault<QuantHooks>& fault, const Mismatches& mismatches,
         bool declared)
      : call_(call),
        data_(call.data),
        kind_(fault.kind),
        hooks_(fault.applied_to({})),
        mismatches_(mismatches),
        declared_(declared) {}

  [[nodiscard]] bool gives_scale(int64_t block) { return is_stored(block, scale_code_of(block)); }

  [[nodiscard]] bool gives_code(int64_t index) {
    const Scaling& scaling = scaling_of(data_.blocks.block_of(index));
    const auto gives = [&](const Scaling& used) {
      return same_code(call_.quantizer.out(), hooks_.code_of(call_, index, used),
                       data_.codes.code(index));
    };
    if (gives(scaling)) return true;
    // Kernels differ in what they make of the 0/0 or Inf that a missing guard leads to.
    const float x = data_.input(index);
    if (kind_ == FaultKind::unguarded_amax && !std::isnan(x) && !std::isfinite(scaling.apply(x))) {
      const double got = std::abs(data_.codes.value(index));
      return std::isnan(got) || got >= call_.quantizer.limit() || (got == 0 && x == 0);
    }
    if (!is_approximate(scaling)) return false;
    return std::ranges::any_of(std::array{1, -1, 2, -2, 3, -3}, [&](int steps) {
      const auto operand = std::bit_cast<float>(std::bit_cast<int32_t>(scaling.operand) + steps);
      return gives({scaling.scale, operand, scaling.divides});
    });
  }

  // Whether the mutant differs from the right kernel here.
  [[nodiscard]] bool changes_scale(int64_t block) {
    const Dtype dtype = data_.scales.dtype();
    return !same_code(dtype, scale_code_of(block), scale_code(dtype, call_.scaling(block).scale));
  }
  [[nodiscard]] bool changes_code(int64_t index) {
    const int64_t block = data_.blocks.block_of(index);
    return hooks_.code_of(call_, index, scaling_of(block)) !=
           call_.quantizer.code(data_.input(index), call_.scaling(block));
  }

 private:
  [[nodiscard]] bool is_approximate(const Scaling& scaling) const {
    const bool may =
        call_.quantizer.recipe().approximate > 0 || !declared_ || mismatches_.slack > 0;
    return may && std::bit_cast<uint32_t>(scaling.operand) << 9 != 0;
  }

  const Scaling& scaling_of(int64_t block) {
    const auto found = scalings_.find(block);
    if (found != scalings_.end()) return found->second;
    return scalings_[block] = hooks_.scaling_of(call_, block);
  }

  uint64_t scale_code_of(int64_t block) {
    if (!hooks_.scales) return scale_code(data_.scales.dtype(), scaling_of(block).scale);
    if (scales_.size() == 0) scales_ = hooks_.scales(call_);
    return scales_.code(block);
  }

  [[nodiscard]] bool is_stored(int64_t block, uint64_t code) const {
    const Dtype dtype = data_.scales.dtype();
    const double got = data_.scales.value(block);
    return same_code(dtype, code, data_.scales.code(block)) ||
           std::abs(decode(dtype, code) / got - 1) < mismatches_.slack;
  }

  const QuantCall& call_;
  const QuantOutputs& data_;
  FaultKind kind_;
  QuantHooks hooks_;
  const Mismatches& mismatches_;
  bool declared_;  // whether the contract has a recipe
  std::unordered_map<int64_t, Scaling> scalings_;
  Tensor scales_;
};

std::optional<Candidate> candidate_of(const QuantCall& call, const Fault<QuantHooks>& fault,
                                      const Mismatches& mismatches, bool declared) {
  Replay replay(call, fault, mismatches, declared);
  const auto gives_scale = std::bind_front(&Replay::gives_scale, &replay);
  const auto gives_code = std::bind_front(&Replay::gives_code, &replay);
  const auto changes_scale = std::bind_front(&Replay::changes_scale, &replay);
  const auto changes_code = std::bind_front(&Replay::changes_code, &replay);
  if (!std::ranges::all_of(mismatches.codes, gives_code) ||
      !std::ranges::all_of(mismatches.scales, gives_scale) ||
      !(std::ranges::any_of(mismatches.scales, changes_scale) ||
        std::ranges::any_of(mismatches.codes, changes_code))) {
    return std::nullopt;
  }
  // It may not explain a code by a scale that is not the stored one.
  if (!call.data.given && std::ranges::any_of(mismatches.codes, [&](int64_t index) {
        const int64_t block = call.data.blocks.block_of(index);
        return changes_scale(block) && !gives_scale(block);
      })) {
    return std::nullopt;
  }
  const auto contradicts = [&](int64_t index) {
    return !mismatches.is_unsure(index) && changes_code(index) && !gives_code(index) ? 1 : 0;
  };
  Candidate candidate{fault.kind, fault.description};
  for (const int64_t index : beside(mismatches.codes, call.data.blocks.columns)) {
    candidate.near += contradicts(index);
  }
  for (const int64_t index : spread(call.data.x.size(), 512)) candidate.far += contradicts(index);
  for (const int64_t block : spread(call.data.scales.size(), 256)) {
    candidate.far += changes_scale(block) && !gives_scale(block) ? 1 : 0;
  }
  return candidate;
}

FaultParams params_in(const QuantOutputs& data, const std::vector<int64_t>& wrong_scales) {
  FaultParams params;
  if (wrong_scales.empty()) return params;
  const auto amax = [&](int64_t block) { return data.amaxes[block].value; };
  const auto got = [&](int64_t block) { return static_cast<float>(data.scales.value(block)); };
  const auto [least, most] = std::ranges::minmax(wrong_scales, {}, amax);
  // Any one small scale could be a floor.
  const bool is_floor = amax(most) < kTiny && (amax(least) == 0 || wrong_scales.size() > 1);
  if (is_floor && got(least) > 0 && got(least) < kTiny) params.least_scale = got(least);
  // One scale is amax / F for some F, whatever is wrong with it; but seldom for a whole number.
  const float range = amax(most) / got(most);
  if (range >= 1 && std::abs(range / std::round(range) - 1) < 0x1p-22F && wrong_scales.size() > 1) {
    params.range = std::round(range);
  }
  data.all_in(most, [&](int64_t index) {
    params.column = index % data.blocks.columns % data.blocks.width;
    return std::abs(data.input(index)) != amax(most);
  });
  return params;
}

// Whether the stored tensor holds all the right scales, somewhere.
bool only_misplaced(const QuantCall& call) {
  const QuantOutputs& data = call.data;
  const Dtype dtype = data.scales.dtype();
  const auto sorted = [](const Tensor& tensor) {
    std::vector<uint64_t> codes(tensor.size());
    for (int64_t i = 0; i < tensor.size(); ++i) codes[i] = tensor.code(i);
    std::ranges::sort(codes);
    return codes;
  };
  const int64_t count = data.stored.size() * size_of(data.stored.dtype()) / size_of(dtype);
  return std::ranges::includes(
      sorted(data.stored.view(dtype, {count})),
      sorted(call.scale_matrix([&](int64_t block) { return call.scaling(block).scale; })));
}

// Whether the block's scale is that of another element, in the block or beside it.
bool from_another(const QuantCall& call, int64_t block) {
  const QuantOutputs& data = call.data;
  const auto gives_it = [&](int64_t index) {
    if (index < 0 || index >= data.x.size()) return false;
    const float size = std::abs(data.input(index));
    return size >= 0 && data.has_scale(block, call.quantizer.scaling({size}).scale);
  };
  const int64_t width = data.blocks.width;
  return !data.all_in(block, [&](int64_t index) {
    return !gives_it(index) && !gives_it(index - width) && !gives_it(index + width);
  });
}

// For faults that no mutant has the details of.
void add_hypotheses(const QuantCall& call, const Mismatches& mismatches, Verdict& verdict) {
  const std::vector<int64_t>& scales = mismatches.scales;
  if (scales.size() < 2) return;
  if (mismatches.codes.empty() && only_misplaced(call)) {
    add_fault(verdict, FaultKind::scale_layout,
              "every right scale is stored, but some in other places");
  } else if (std::ranges::all_of(
                 scales, [&](int64_t block) { return call.data.amaxes[block].value < kTiny; }) &&
             scales.size() < call.data.amaxes.size() &&
             std::ranges::any_of(
                 scales, [&](int64_t block) { return call.data.amaxes[block].value == 0; })) {
    add_fault(verdict, FaultKind::unguarded_amax, "only zero and tiny blocks have wrong scales");
  } else if (call.quantizer.recipe().power == Recipe::Power::none &&
             std::ranges::all_of(spread(std::ssize(scales), 64),
                                 [&](int64_t i) { return from_another(call, scales[i]); })) {
    add_fault(verdict, FaultKind::amax_wrong_set,
              "each wrong scale is that of another element nearby");
  }
}

}  // namespace

Mismatches::Mismatches(const Verdict& verdict)
    : codes(wrong_in(verdict, "out")), scales(wrong_in(verdict, "out_scale")) {}

std::vector<uint64_t> Mismatches::held_in(const Tensor& out, const Tensor& out_scale) const {
  std::vector<uint64_t> held;
  for (const int64_t index : codes) held.push_back(out.code(index));
  for (const int64_t block : scales) held.push_back(out_scale.code(block));
  return held;
}

std::vector<Candidate> quantizer_candidates(const QuantContract& setting,
                                            const QuantOutputs& outputs,
                                            const Mismatches& mismatches) {
  const FaultParams params = outputs.given ? FaultParams{} : params_in(outputs, mismatches.scales);
  std::vector<Candidate> candidates;
  for (const Quantizer& quantizer : by_nearness(outputs, setting.allowed())) {
    const QuantCall call{outputs, quantizer};
    for (const Fault<QuantHooks>& fault : quant_faults(setting, quantizer, params)) {
      // Where a scale may be off anyway, only these would explain it.
      if (mismatches.slack > 0 && (fault.kind == FaultKind::scale_off_by_ulp ||
                                   fault.kind == FaultKind::reciprocal_multiply)) {
        continue;
      }
      if (auto candidate = candidate_of(call, fault, mismatches, setting.declared.has_value()))
        candidates.push_back(*candidate);
    }
  }
  return candidates;
}

void diagnose_quantizer(const Case& failed, Verdict& verdict) {
  const QuantContract setting(failed);
  const QuantOutputs outputs(setting, failed);
  const Mismatches mismatches(verdict);
  std::vector<Candidate> candidates = quantizer_candidates(setting, outputs, mismatches);
  if (const auto& declared = setting.declared) {
    const Names others = names_of(fitting(outputs, setting.all()));
    if (!others.empty())
      candidates.push_back({FaultKind::other_recipe, "it follows recipe " + others.front()});
    add_failure(verdict, others.empty() ? "no other recipe fits either"
                                        : fmt::format("it matches recipe {}, not the declared {}",
                                                      fmt::join(others, " or "), *declared));
  }
  rank_candidates(candidates, mismatches.held_in(outputs.codes, outputs.scales), verdict);
  if (!candidates.empty()) return;
  add_hypotheses({outputs, by_nearness(outputs, setting.allowed()).front()}, mismatches, verdict);
}

}  // namespace fp8check
