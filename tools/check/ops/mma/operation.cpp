// The keys, tensors, reference and verdict of the bare matrix instruction.
#include "ops/gemm/operation.h"

#include <fmt/format.h>

#include "core/profile.h"
#include "fast/parallel.h"
#include "judge/comparison.h"
#include "ops/gemm/judge.h"
#include "ops/mma/operation.h"

namespace fp8check {
namespace {

Verdict replayed_chain(const MmaOperands& in, const Tensor& out, const Unit& unit) {
  const Tensor expected = chain(in, unit);
  Comparison comparison("out", out);
  for (int64_t i = 0; i < out.size(); ++i)
    comparison.add(i, {static_cast<uint32_t>(expected.code(i))});
  Verdict verdict = comparison.verdict(Method::replay);
  verdict.evidence = name_of(unit.evidence);
  if (verdict.wrong == 0) verdict.schedule = unit.name + ": one chain";
  verdict.unit = unit.name;
  return verdict;
}

Verdict judge_on_known_units(const Case& judged) {
  const MmaOperands in(judged);
  const std::optional<Unit> demanded = demanded_unit(judged);
  std::vector<Verdict> tried;
  Names fitting;
  for (const Unit& unit : units_of(judged)) {
    if (unit.evidence == Evidence::assumed) continue;
    if (is_scaled(judged) && !arch_of(judged).applies_scales(unit)) continue;
    tried.push_back(replayed_chain(in, judged.tensors.at("out"), unit));
    if (tried.back().wrong == 0) fitting.push_back(unit.name);
  }
  const auto rank = [&](const Verdict& verdict) {
    return std::pair(demanded && verdict.unit != demanded->name, verdict.wrong);
  };
  Verdict best = *std::ranges::min_element(tried, {}, rank);
  if (fitting.empty()) best.notes.push_back("it was compared with the instruction " + best.unit);
  const bool tells = !fitting.empty() && (fitting.size() < tried.size() || tried.size() == 1);
  best.unit = tells ? fmt::to_string(fmt::join(fitting, " or ")) : kUndetermined;
  if (demanded && best.wrong > 0 && tells) {
    add_fault(best, FaultKind::silent_fallback, fallback_note(demanded->name, best.unit));
    confirm(best, FaultKind::silent_fallback);
  }
  return best;
}

Verdict judge_on_assumed_unit(const Case& judged) {
  const MmaOperands in(judged);
  const Tensor& out = judged.tensors.at("out");
  std::vector<Verdict> parts(std::max<int64_t>(in.rows, 1),
                             Comparison("out", out).verdict(Method::exact));
  fast::parallel_for(in.rows, [&](int64_t row) {
    const Gemm gemm = in.as_gemm(row);
    const Tensor got = MmaOperands::row_of(out, row);
    const GemmOutput output{gemm, got, {exact_stand_in()}, std::nullopt};
    std::optional<Verdict> exact = judge_if_exact(output);
    Schedule noisiest = default_schedule(gemm, narrow_stand_in());
    noisiest.bias = Schedule::Bias::first;
    parts[row] = exact ? *exact : judge_by_bound(output, noisiest, AccumulatorClass::unknown);
    for (WrongElement& wrong : parts[row].worst) {
      wrong.index = index_in(out.shape(), row * in.n + wrong.index[1]);
    }
  });
  Verdict verdict = combine(parts);
  verdict.unit = kUndetermined;
  verdict.evidence = name_of(Evidence::assumed);
  return verdict;
}

class Mma final : public Operation {
 public:
  Mma()
      : Operation({"mma",
                   "a bare tensor-core instruction, such as wgmma or MFMA: out = c + a * b^T",
                   {16, 24, 128},
                   mma_fault_model}) {}

  [[nodiscard]] std::vector<Key> keys(const Arch& arch) const override {
    std::vector<Dtype> dtypes = fp8_dtypes();
    dtypes.insert(dtypes.end(), {Dtype::f16, Dtype::bf16, Dtype::int8});
    return {{"a_dtype", dtype_choices(arch.e4m3, dtypes), "a"},
            {"b_dtype", dtype_choices(arch.e4m3, dtypes), "b"},
            {"out_dtype", {"f32", "f16", "int32"}, "c"},
            unit_key(),
            {.name = "scaled", .choices = {"false", "true"}, .optional = true}};
  }

  void infer_keys(Case& partial) const override {
    for (const char* name : {"a_scale", "b_scale"}) {
      const auto scales = partial.tensors.find(name);
      if (scales == partial.tensors.end()) continue;
      Tensor& codes = scales->second;
      if (codes.dtype() == Dtype::uint8) codes = codes.view(Dtype::e8m0, codes.shape());
    }
    const auto a = partial.keys.find("a_dtype");
    if (a == partial.keys.end() || is_fp8(parse_dtype(a->second))) return;
    partial.keys.try_emplace("b_dtype", a->second);
    if (a->second == "int8") partial.keys.try_emplace("out_dtype", "int32");
  }

  [[nodiscard]] Signature signature_for(const Case& contract) const override {
    const Unit unit = default_unit(contract);
    const Dtype out = dtype_key(contract, "out_dtype");
    const bool fits = (out == Dtype::int32) == std::holds_alternative<IntegerStep>(unit.family) &&
                      (out != Dtype::f16 || std::holds_alternative<OneWindow>(unit.family));
    if (units_of(contract).empty() || !fits) {
      throw Error(fmt::format("{} has no matrix instruction for {} times {} into {}", contract.arch,
                              contract.keys.at("a_dtype"), contract.keys.at("b_dtype"),
                              name_of(out)));
    }
    if (is_scaled(contract) && (out != Dtype::f32 || !arch_of(contract).applies_scales(unit) ||
                                !is_fp8(dtype_key(contract, "a_dtype")))) {
      throw Error(fmt::format("{} has no {} that applies block scales to {} into {}", contract.arch,
                              unit.name, contract.keys.at("a_dtype"), name_of(out)));
    }
    const Axis blocks = Axis("K") / kMxBlock;
    const KeyValue scaled{"scaled", "true"};
    return {.dimensions = {batch_dimension(), {"M", 70, 1024}, {"N", 150, 256}, {"K", 420, 1024}},
            .tensors = {{"a", {dtype_key(contract, "a_dtype")}, {"B", "M", "K"}, kStrided},
                        {"b", {dtype_key(contract, "b_dtype")}, {"B", "N", "K"}, kStrided},
                        {"c", {out}, {"B", "M", "N"}, kStrided},
                        {"a_scale", {Dtype::e8m0}, {"B", "M", blocks}, false, scaled},
                        {"b_scale", {Dtype::e8m0}, {"B", "N", blocks}, false, scaled},
                        {"out", {out}, {"B", "M", "N"}, kStrided}},
            .work_dimensions = {"B", "M", "N", "K"},
            .units = UnitUse::replayed};
  }

  [[nodiscard]] ProbeTable probes(const Plan& plan) const override { return mma_probes(plan); }

  std::string reference(Case& filled) const override {
    const MmaOperands in(filled);
    const Unit unit = default_unit(filled);
    Tensor& out = filled.tensors.at("out");
    std::string description = fmt::format("{}: one chain ({})", unit.name, name_of(unit.evidence));
    if (!is_confirmed_for(unit, filled)) description += ", but the profile is of other operands";
    if (unit.evidence != Evidence::assumed) out = chain(in, unit);
    for (int64_t row = 0; row < in.rows && unit.evidence == Evidence::assumed; ++row) {
      Tensor part = MmaOperands::row_of(out, row);
      description = compute_gemm(in.as_gemm(row), unit, part);
    }
    return description;
  }

  [[nodiscard]] Verdict judge(const Case& judged) const override {
    const Unit unit = default_unit(judged);
    if (unit.evidence == Evidence::assumed) return judge_on_assumed_unit(judged);
    Verdict verdict = judge_on_known_units(judged);
    // A profile may have measured only one of the units that the kernel is free to use.
    const bool may_use_another =
        !demanded_unit(judged) &&
        std::ranges::count(units_of(judged), Evidence::assumed, &Unit::evidence) > 0;
    if (verdict.status != Status::fail || (is_confirmed_for(unit, judged) && !may_use_another))
      return verdict;
    verdict = judge_on_assumed_unit(judged);
    verdict.notes.emplace_back(
        may_use_another ? "the profile does not fit, and it has not measured all of the arch's "
                          "matrix instructions"
                        : "the profile was not confirmed on these operands, and does not fit");
    return verdict;
  }

  [[nodiscard]] bool agrees_with_oracle(const Case& computed) const override {
    const MmaOperands in(computed);
    bool agrees = true;
    for (int64_t row = 0; row < in.rows && agrees; ++row) {
      agrees = gemm_agrees_with_oracle(in.as_gemm(row), default_unit(computed),
                                       MmaOperands::row_of(computed.tensors.at("out"), row));
    }
    return agrees;
  }
};

}  // namespace

const Operation& mma_operation() {
  static const Mma operation;
  return operation;
}

}  // namespace fp8check
