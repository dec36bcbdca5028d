// Naming what is wrong with a quantizer, by replaying known faults.
#include <fmt/format.h>

#include <unordered_map>

#include "judge/one_recipe.h"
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
      : call_(call), fault_(fault), mismatches_(mismatches), declared_(declared) {}

  // Whether it gives every wrong element, and differs from the right kernel in one of them.
  [[nodiscard]] bool explains() {
    const auto bound = [this](auto test) { return std::bind_front(test, this); };
    // It may not explain a code by a scale that is not the stored one.
    const auto has_other_scale = [this](int64_t index) {
      return !data_.given && contradicts_scale(data_.blocks.block_of(index));
    };
    return std::ranges::all_of(mismatches_.codes, bound(&Replay::gives_code)) &&
           std::ranges::all_of(mismatches_.scales, bound(&Replay::gives_scale)) &&
           (std::ranges::any_of(mismatches_.scales, bound(&Replay::changes_scale)) ||
            std::ranges::any_of(mismatches_.codes, bound(&Replay::changes_code))) &&
           std::ranges::none_of(mismatches_.codes, has_other_scale);
  }

  [[nodiscard]] Candidate weighed() {
    const auto of_code = [this](int64_t index) {
      return !mismatches_.is_unsure(index) && changes_code(index) && !gives_code(index);
    };
    const auto of_scale = [this](int64_t block) { return contradicts_scale(block); };
    return {fault_.kind, fault_.description,
            std::ranges::count_if(beside(mismatches_.codes, data_.blocks.columns), of_code),
            std::ranges::count_if(spread(data_.x.size(), 512), of_code) +
                std::ranges::count_if(spread(data_.scales.size(), 256), of_scale)};
  }

 private:
  [[nodiscard]] bool gives_scale(int64_t block) {
    const Dtype dtype = data_.scales.dtype();
    const uint64_t code = scale_code_of(block);
    return same_code(dtype, code, data_.scales.code(block)) ||
           std::abs(decode(dtype, code) / data_.scales.value(block) - 1) < mismatches_.slack;
  }

  [[nodiscard]] bool gives_code(int64_t index) {
    const Scaling& scaling = scaling_of(data_.blocks.block_of(index));
    const auto gives = [&](const Scaling& used) {
      return same_code(call_.quantizer.out(), hooks_.code_of(call_, index, used),
                       data_.codes.code(index));
    };
    if (gives(scaling)) return true;
    // Kernels differ in what they make of the 0/0 or Inf that a missing guard leads to.
    const float x = data_.input(index);
    if (fault_.kind == FaultKind::unguarded_amax && !std::isnan(x) &&
        !std::isfinite(scaling.apply(x))) {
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
           call_.code(index, call_.scaling(block));
  }
  bool contradicts_scale(int64_t block) { return changes_scale(block) && !gives_scale(block); }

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

  const QuantCall& call_;
  const QuantOutputs& data_ = call_.data;
  const Fault<QuantHooks>& fault_;
  QuantHooks hooks_ = fault_.applied_to({});
  const Mismatches& mismatches_;
  bool declared_;  // whether the contract has a recipe
  std::unordered_map<int64_t, Scaling> scalings_;
  Tensor scales_;
};

// Whether no scale is under this one, and every block of zeros has it.
bool is_guarded_at(const QuantOutputs& data, float scale) {
  for (int64_t block = 0; block < data.scales.size(); ++block) {
    const bool is_zero = data.is_finite(block) && data.amaxes[block].value == 0;
    if (is_zero && data.scales.value(block) != scale) return false;
  }
  return scale > 0 && least_scale_in(data.scales) == scale;
}

FaultParams params_in(const QuantOutputs& data, const std::vector<int64_t>& wrong_scales) {
  FaultParams params;
  if (wrong_scales.empty()) return params;
  const auto amax = [&](int64_t block) { return data.amaxes[block].value; };
  const auto got = [&](int64_t block) { return static_cast<float>(data.scales.value(block)); };
  const auto [least, most] = std::ranges::minmax(wrong_scales, {}, amax);
  // Any one small scale could be a floor.
  const bool is_floor = (amax(most) < kTiny || got(most) == got(least)) &&
                        (amax(least) == 0 || wrong_scales.size() > 1);
  if (is_floor && is_guarded_at(data, got(least)) && got(least) < kTiny)
    params.least_scale = got(least);
  if (amax(least) == 0 && got(least) < kTiny && got(least) > least_scale_in(data.scales)) {
    params.scale_of_zeros = got(least);
  }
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
  return std::ranges::includes(sorted(data.stored.view(dtype, {count})),
                               sorted(call.right_scales()));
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
  } else if (!blame_guard(call.data, scales, verdict) &&
             call.quantizer.recipe().power == Recipe::Power::none &&
             std::ranges::all_of(spread(std::ssize(scales), 64),
                                 [&](int64_t i) { return from_another(call, scales[i]); })) {
    add_fault(verdict, FaultKind::amax_wrong_set,
              "each wrong scale is that of another element nearby");
  }
}

// What would allow a wrong code under a right scale, if it is that of a NaN or of a clamp.
Keys keys_for_code(const QuantOutputs& outputs, int64_t index) {
  const double got = outputs.codes.value(index);
  const float x = outputs.input(index);
  if (outputs.given && std::abs(x / *outputs.given) > std::abs(got))
    return {{"fp8_max", fmt::to_string(std::abs(got))}};
  if (std::isfinite(x)) return {};
  return {{"nan_code", std::isnan(got) ? "nan"
                       : got == 0      ? "zero"
                       : got > 0       ? "highest"
                                       : "lowest"}};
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

std::vector<Candidate> quantizer_candidates(const QuantContract& contract,
                                            const QuantOutputs& outputs,
                                            const Mismatches& mismatches) {
  const FaultParams params = outputs.given ? FaultParams{} : params_in(outputs, mismatches.scales);
  std::vector<Candidate> candidates;
  for (const Quantizer& quantizer : by_nearness(outputs, likely_quantizers(contract, outputs))) {
    const QuantCall call{outputs, quantizer};
    for (const Fault<QuantHooks>& fault : quant_faults(contract, quantizer, params)) {
      // Where a scale may be off anyway, only these would explain it.
      if (mismatches.slack > 0 && (fault.kind == FaultKind::scale_off_by_ulp ||
                                   fault.kind == FaultKind::reciprocal_multiply)) {
        continue;
      }
      Replay replay(call, fault, mismatches, contract.declared.has_value());
      if (replay.explains()) candidates.push_back(replay.weighed());
    }
  }
  return candidates;
}

bool blame_guard(const QuantOutputs& outputs, const std::vector<int64_t>& wrong_scales,
                 Verdict& verdict) {
  if (wrong_scales.size() < 2 || wrong_scales.size() == outputs.amaxes.size()) return false;
  const auto amax = [&](int64_t block) { return outputs.amaxes[block].value; };
  const auto [least, most] = std::ranges::minmax(wrong_scales, {}, amax);
  if (amax(least) > 0 || amax(most) >= kTiny) return false;
  // With no floor, or one for zeros alone, some scale lies under that of every block of zeros.
  const float smallest = least_scale_in(outputs.scales);
  bool is_guarded = false;
  for (int64_t block = 0; block < outputs.scales.size(); ++block) {
    is_guarded = is_guarded || (amax(block) == 0 && outputs.scales.value(block) == smallest);
  }
  add_fault(verdict,
            is_guarded && smallest > 0x1p-127F ? FaultKind::floor_wrong : FaultKind::unguarded_amax,
            "only zero and tiny blocks have wrong scales");
  return true;
}

void suggest_recipe_keys(const Case& failed, const QuantContract& contract,
                         const QuantOutputs& outputs, Verdict& verdict) {
  const auto suggest = [&](const Keys& keys) {
    Case changed = failed;
    for (const auto& [key, value] : keys) changed.keys[key] = value;
    try {
      changed = with_complete_contract(changed);
    } catch (const Error&) {
      return false;  // the number is out of range
    }
    if (find_operation(failed.kernel).judge(changed).status == Status::fail) return false;
    verdict.suggested_keys.push_back(keys);
    return true;
  };
  const std::vector<int64_t> wrong = wrong_in(verdict, "out_scale", 64);
  if (wrong.empty() || outputs.given) {
    const std::vector<int64_t> codes = wrong_in(verdict, "out", 1);
    if (const Keys keys = codes.empty() ? Keys{} : keys_for_code(outputs, codes[0]); !keys.empty())
      suggest(keys);
    return;
  }
  const float least = least_scale_in(outputs.scales);
  const auto is_least = [&](int64_t block) { return outputs.scales.value(block) == least; };
  // Without and then with the floor that the least scale may be.
  const auto suggest_under = [&](const Quantizer& quantizer, const Keys& keys) {
    if (!keys.empty() && suggest(keys)) return true;
    const auto floored = with_floor_giving(quantizer, least);
    if (!floored || std::ranges::none_of(wrong, is_least)) return false;
    Keys both = keys_of(floored->choice);
    both.insert(keys.begin(), keys.end());
    return suggest(both);
  };
  std::vector<Quantizer> bases = contract.allowed();
  std::erase_if(bases, [&](const Quantizer& one) {
    return !contract.declared && !contract.takes_any_floor(one.recipe());
  });
  if (bases.empty()) return;
  if (std::ranges::all_of(wrong, is_least) &&
      suggest_under(by_nearness(outputs, bases).front(), {})) {
    return;
  }

  // A power of two does not show F.
  std::erase_if(bases,
                [](const Quantizer& one) { return one.recipe().power != Recipe::Power::none; });
  if (bases.empty()) return;
  const Quantizer nearest = by_nearness(outputs, bases).front();
  const int64_t top = std::ranges::max(wrong, {}, [&](int64_t block) {
    return outputs.is_finite(block) ? outputs.amaxes[block].value : 0;
  });
  const double ratio = outputs.amaxes[top].value / outputs.scales.value(top);
  // A fused kernel's amax is known only roughly, but F is mostly the value of a code.
  const double code = decode(contract.out, nearest_code(contract.out, ratio));
  Recipe ranged = nearest.recipe();
  for (const double range : {std::round(ratio), code}) {
    if (!(std::abs(range / ratio - 1) < 0x1p-7) || range == nearest.range() ||
        range == ranged.range)
      continue;
    ranged.range = static_cast<float>(range);
    if (suggest_under(nearest.with(ranged), {{"fp8_max", fmt::to_string(range)}})) return;
  }
}

void diagnose_quantizer(const Case& failed, Verdict& verdict) {
  const QuantContract contract(failed);
  const QuantOutputs outputs(contract, failed);
  const Mismatches mismatches(verdict);
  std::vector<Candidate> candidates = quantizer_candidates(contract, outputs, mismatches);
  suggest_recipe_keys(failed, contract, outputs, verdict);
  const auto is_inf = [&](int64_t index) { return std::isinf(outputs.input(index)); };
  if (contract.states("inf_code") && mismatches.scales.empty() && !mismatches.codes.empty() &&
      std::ranges::all_of(mismatches.codes, is_inf)) {
    add_fault(verdict, FaultKind::nan_miscast, "every wrong code is that of an Inf");
  }
  if (const auto& declared = contract.declared) {
    std::vector<RecipeFit> fits = fitting(outputs, contract.as_judged(contract.all()));
    // If only near ties are wrong, then any recipe that leaves them open fits, which shows nothing.
    const bool near_ties =
        contract.divider != nullptr && !fitting(outputs, contract.allowed()).empty();
    std::erase_if(fits, [&](const RecipeFit& fit) { return near_ties && fit.free_codes > 0; });
    const char* const no_other =
        near_ties ? "every wrong code is at a near tie, which division_ulps=1 leaves open"
                  : "no other recipe fits either";
    const Names others = names_of(fits);
    if (!others.empty())
      candidates.push_back({FaultKind::other_recipe, "it follows recipe " + others.front()});
    for (const std::string& other : others) verdict.suggested_keys.push_back({{"recipe", other}});
    add_failure(verdict, others.empty() ? no_other
                                        : fmt::format("it matches recipe {}, not the declared {}",
                                                      fmt::join(others, " or "), *declared));
  }
  rank_candidates(candidates, mismatches.held_in(outputs.codes, outputs.scales), verdict);
  if (!candidates.empty()) return;
  const auto is_negative = [&](int64_t block) { return outputs.scales.value(block) < 0; };
  if (std::ranges::any_of(mismatches.scales, is_negative)) {
    add_fault(verdict, FaultKind::amax_wrong_set,
              "a scale is negative, as if amax were the largest x and not the largest |x|");
  }
  add_hypotheses({outputs, by_nearness(outputs, likely_quantizers(contract, outputs)).front()},
                 mismatches, verdict);
}

}  // namespace fp8check
