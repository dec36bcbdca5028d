// Wrong and right row kernels, in plain f32, for the self-test.
#include "core/random_data.h"
#include "ops/rowwise/faults.h"

namespace fp8check {
namespace {

// A fault of the quantizer is put into the reference's form, where its input is known best.
constexpr Needs kFirstForm = own_need(2);

std::vector<MutantConfig> row_configs(const std::string& operation) {
  const bool norm = operation == "rmsnorm";
  const auto with = [norm](Keys keys) {
    if (norm) keys["residual"] = "true";
    return keys;
  };
  const auto few_and = [norm](Names names) {
    names.insert(names.end(), {"truncation.all", "flush-subnormal.results", "amax-wrong-set.last",
                               "narrow-intermediate.scale-bf16", "skip-intermediate-round",
                               norm ? "eps-misplaced.outside" : "halves-misplaced.interleaved",
                               norm ? "sum-wrong-set.last" : "narrow-intermediate.log2e"});
    return names;
  };
  const Exclusion no_ties{Exclusion::Why::equivalent,
                          {"ties-away"},
                          "without a quantizer, only rounds=each has exact ties"};
  const std::vector<Trigger> triggers{Trigger::range("M", 1, 1).hiding(kSeveralRows),
                                      Trigger::range("M", 17, 64),
                                      Trigger::slice("rows", 0, 8, 15)};
  const Keys transposed{{"recipe", "aiter-triton-fused"}, {"out_scale_layout", "transposed"}};
  const Keys fixed{{"recipe", "vllm-cuda"}, {"quant", "static"}};
  const Keys groups{{"recipe", "vllm-cuda"}, {"quant", "group"}};
  const Keys open{{"quant", "group"}};
  const Keys stated{
      {"quant", "token"}, {"floor", "0.001"}, {"floor_on", "scale"}, {"fp8_max", "240"}};
  const Names floors{"floor-wrong.high", "floor-wrong.flat", "floor-wrong.odd-rows"};
  std::vector<MutantConfig> all{
      {"sm_90", {}, {}, {}, {no_ties}, triggers},
      {"gfx950", with({{"rounds", "each"}, {"x_dtype", "f16"}}), {{5, 1000}}},
      {"sm_90", with({{"recipe", "vllm-cuda"}}), {}, few_and({"ties-away.all"}), {}, triggers},
      {"gfx942", with(transposed), {{6, 512}}, few_and({"fnuz-negative-zero", "scale-layout"})},
      {"sm_90",
       with(fixed),
       {{4, 1024}},
       {"skip-intermediate-round", "no-saturate.all", "scale-inverted", "ties-away.all",
        "scale-sanitized"}},
      {"sm_90", {{"quant", "static"}}, {{4, 1024}}, {"no-saturate.all"}},
      {"sm_90", with(groups), {{2, 256}}, {"ties-away", "column", "negative-column"}},
      {"sm_90", groups, {{9, 256}}, {"only-zero", "floor-wrong.swapped", "other-floor"}},
      {"sm_90", open, {{9, 256}}, floors},
      {"sm_90",
       stated,
       {{9, 256}},
       {"floor-wrong.swapped", "range-wrong.other", "truncation.all", "amax-wrong-set.last"}}};
  if (!norm) return all;
  all.push_back({"sm_90", {{"weight_dtype", "f32"}}, {{5, 1000}}, {}, {no_ties}});
  all.push_back({"gfx950",
                 {{"weight_dtype", "f32"}, {"x_dtype", "f16"}, {"quant", "token"}},
                 {{5, 1000}},
                 {"weight-as-x"}});
  return all;
}

RowKernel base_rows(const FaultSite& site, Needs needs, Random random) {
  const RowCase contract(site.contract);
  RowKernel kernel{plain_factors(contract)};
  kernel.form = (needs & kFirstForm) != 0 ? contract.forms.front() : one_of(random, contract.forms);
  if (contract.quant) kernel.quantizer = {contract.quant->allowed().front()};
  return kernel;
}

// With the forbidden forms and the quantizer's faults, which the diagnosis tries in other ways.
Faults<RowKernel> tested_row_faults(const FaultSite& site) {
  const RowCase contract(site.contract);
  Faults<RowKernel> faults = row_faults(contract);
  for (const RowForm& form : contract.forbidden_forms) {
    const std::string& rounds = rounds_names()[static_cast<size_t>(form.rounds)];
    faults.emplace_back(FaultKind::skip_intermediate_round,
                        rounds + (form.rounds_residual ? "-residual" : ""), contract.describe(form),
                        &RowKernel::form, form, kFirstForm);
  }
  if (!contract.quant) return faults;
  for (const auto& fault : quant_faults(*contract.quant, contract.quant->allowed().front())) {
    faults.push_back(fault.within<RowKernel>(
        [](RowKernel & kernel) -> auto& { return kernel.quantizer->hooks; }));
    faults.back().needs |= kFirstForm;
  }
  return faults;
}

CpuKernel right_rows(const Operation& operation, Random random) {
  const std::string quant = one_of<std::string>(random, {"none", "static", "token", "group"});
  Case contract{"", operation.name(), one_of(random, all_archs()).name, {}, {}, {}};
  if (quant != "none") {
    do {
      contract =
          random_quantizer_contract(quant == "static" ? "quant-tensor" : "quant-" + quant, random);
    } while (quant == "static" && !flag_key(contract, "static"));
    contract.keys.erase("static");
    contract.kernel = operation.name();
  }
  contract.keys["quant"] = quant;
  for (const Key& key : operation.keys(arch_of(contract))) {
    const bool is_drawn = key.name == "weight_dtype" ? random.below(2) == 0 : !key.optional;
    if (!is_drawn || key.name == "quant" || key.name == "out_dtype") continue;
    contract.keys[key.name] = key.name == "eps"
                                  ? one_of<std::string>(random, {"1e-06", "1e-05", "1e-12"})
                                  : one_of(random, key.choices);
  }
  contract = with_complete_contract(contract);

  CpuKernel right{"", request_of(contract.kernel, contract.arch, contract.keys), {}};
  const RowCase parsed(contract);
  RowKernel kernel{{}, Rounding::nearest_even, one_of(random, parsed.forms)};
  kernel.factors = right_factors(parsed, random, right.description);
  right.description += ", " + parsed.describe(kernel.form) + ". ";
  if (parsed.quant) {
    kernel.quantizer = random_quantizer(*parsed.quant, random, right);
  } else {
    right.request.shapes = {shape_text(draw_matrix_shape(random))};
  }
  right.run = runner_of(kernel);
  return right;
}

}  // namespace

const FaultModel& row_fault_model() {
  static const FaultModel model = fault_model<RowKernel>(
      {tested_row_faults, row_configs, base_rows, right_rows, diagnose_rows});
  return model;
}

}  // namespace fp8check
