// Wrong and right row kernels, in plain f32, for the self-test.
#include "ops/quant/mutants.h"

#include "core/contract.h"
#include "core/random_data.h"
#include "numerics/format_traits.h"
#include "ops/rowwise/faults.h"
#include "ops/rowwise/operation.h"

namespace fp8check {
namespace {

std::vector<Target> targets_of(bool norm) {
  const auto with = [norm](Keys keys) {
    if (norm) keys["residual"] = "true";
    return keys;
  };
  const Names quantizing{"ties-away: ties go away",
                         "it truncates",
                         "subnormal results",
                         "misses the last element",
                         "the scale is bf16",
                         "fnuz-negative-zero",
                         "scale-layout",
                         "skip-intermediate-round",
                         "outside the root",
                         "sum misses the last",
                         "interleaved",
                         "log2(e)"};
  // Without a quantizer, only `each` has exact ties.
  return {
      {"sm_90", {}, {}, {"ties go away"}, true},
      {"gfx950", with({{"rounds", "each"}, {"x_dtype", "f16"}}), {}, {}, false, {"5x1000"}},
      {"sm_90", with({{"recipe", "vllm-cuda"}}), quantizing, {}, true},
      {"gfx942",
       with({{"recipe", "aiter-triton-fused"}, {"out_scale_layout", "transposed"}}),
       quantizing,
       {"ties go"},
       false,
       {"6x512"}},
      {"sm_90",
       with({{"recipe", "vllm-cuda"}, {"quant", "static"}}),
       {"skip-intermediate-round", "does not clamp", "scale-inverted", "ties-away: ties go away"},
       {},
       false,
       {"4x1024"}},
      {"sm_90", {{"quant", "static"}}, {"does not clamp"}, {}, false, {"4x1024"}},
      {"sm_90",
       with({{"recipe", "vllm-cuda"}, {"quant", "group"}}),
       {"ties go away", "column 29"},
       {},
       false,
       {"2x256"}}};
}

}  // namespace

std::vector<RowFault> row_faults(const Case& contract) {
  std::vector<RowFault> all =
      contract.kernel == "rmsnorm" ? norm_faults(contract) : silu_faults(contract);
  if (is_quantized(contract)) return all;
  all.push_back({"truncation", "it truncates", plain_row_kernel(contract), Rounding::toward_zero});
  all.push_back(
      {"ties-away", "ties go away from zero", plain_row_kernel(contract), Rounding::nearest_away});
  return all;
}

static void run_rows(Case& filled, const RowForm& form, const RowFault& kernel,
                     const std::function<void(Case&)>& quantize) {
  const Shape shape = filled.tensors.at("out").shape();
  const Dtype last = form.rounds == Rounds::none ? Dtype::f32 : form.dtype;
  Tensor values(is_quantized(filled) ? Dtype::f32 : form.dtype, shape);
  for (int64_t row = 0, i = 0; row < shape[0]; ++row) {
    for (auto [f, w] : kernel.factors(filled, form, row)) {
      if (form.rounds == Rounds::each) f = static_cast<float>(round_to(form.dtype, f));
      values.set_value(i++, decode(last, encode(last, f * w, kernel.rounding, Overflow::ieee)));
    }
  }
  row_operation_of(filled).store(filled, values, quantize);
}

static std::vector<Specimen> row_mutants(const Operation& operation) {
  std::vector<Specimen> mutants;
  for (const Target& target : targets_of(operation.name() == "rmsnorm")) {
    const Request request = target.request(operation.name());
    const Case contract = contract_of(request);
    const std::vector<RowForm> forms = forms_of(contract);
    const std::optional<QuantContract> setting = row_operation_of(contract).setting_of(contract);
    const auto kernel = [&](const RowForm& form, const RowFault& fault, const QuantFault& cast) {
      return [form, fault, cast, setting](Case& filled) {
        run_rows(filled, form, fault, [&](Case& part) {
          if (setting) run_quantizer(part, setting->allowed().front(), cast);
        });
      };
    };
    const RowFault right{"", "", plain_row_kernel(contract)};
    const auto add = [&](const std::string& kind, const std::string& how, const RowForm& form,
                         const RowFault& fault, const QuantFault& cast) {
      if (!target.takes(kind, how)) return;
      const Specimen mutant{kind, how + ", with quant=" + contract.keys.at("quant"), request,
                            kernel(form, fault, cast)};
      const std::vector<Trigger> gates{Trigger::range("M", 1, 1), Trigger::range("M", 17, 64),
                                       Trigger::slice("rows", 0, 8, 15)};
      const Trigger& gate = gates[mutants.size() / 2 % gates.size()];
      mutants.push_back(mutant);
      const RowForm& legal = kind == "skip-intermediate-round" ? forms.front() : form;
      if (target.gates) mutants.push_back(triggered(mutant, kernel(legal, right, {}), gate));
    };
    for (const RowFault& fault : row_faults(contract)) {
      add(fault.kind, fault.how, forms[mutants.size() / 2 % forms.size()], fault, {});
    }
    for (const RowForm& form : forbidden_forms(contract)) {
      add("skip-intermediate-round", describe(contract, form), form, right, {});
    }
    if (!setting) continue;
    for (const QuantFault& cast : quant_faults(*setting, setting->allowed().front())) {
      add(cast.kind, cast.how, forms.front(), right, cast);
    }
  }
  return mutants;
}

static Specimen legal_rows(const Operation& operation, Random random) {
  const std::string quant = one_of<std::string>(random, {"none", "static", "token", "group"});
  Case contract{"", operation.name(), one_of(random, all_archs()).name, {}, {}, {}};
  if (quant != "none") {
    do {
      contract =
          random_quantizer_contract(quant == "static" ? "quant-tensor" : "quant-" + quant, random);
    } while (quant == "static" && contract.keys.at("static") != "true");
    contract.keys.erase("static");
    contract.kernel = operation.name();
  }
  contract.keys["quant"] = quant;
  for (const Key& key : operation.keys(arch_of(contract))) {
    if (key.optional || key.name == "quant" || key.name == "out_dtype") continue;
    contract.keys[key.name] = key.name == "eps"
                                  ? one_of<std::string>(random, {"1e-06", "1e-05", "1e-12"})
                                  : one_of(random, key.choices);
  }
  contract = with_complete_contract(contract);

  const RowForm form = one_of(random, forms_of(contract));
  const RowFault kernel =
      contract.kernel == "rmsnorm" ? random_norm(random) : random_silu(form, random);
  std::string how = kernel.how + ", " + describe(contract, form);
  Target target{.arch = contract.arch, .keys = contract.keys};
  std::function<void(Case&)> quantize;
  if (quant == "none") {
    target.shapes = {random_shape(nullptr, random)};
  } else {
    const QuantContract setting(row_operation_of(contract).quantizer_case(contract));
    const Quantizer quantizer = one_of(random, setting.allowed());
    const QuantFault freedoms = random_freedoms(quantizer, target.keys, random);
    quantize = [quantizer, freedoms](Case& part) { run_quantizer(part, quantizer, freedoms); };
    how += ", " + freedoms.how;
    target.shapes = {random_shape(&setting, random)};
  }
  return Specimen{
      "", how, target.request(operation.name()),
      [form, kernel, quantize](Case& filled) { run_rows(filled, form, kernel, quantize); }};
}

const FaultModel& row_fault_model() {
  static const FaultModel model{row_mutants, legal_rows, diagnose_rows};
  return model;
}

}  // namespace fp8check
