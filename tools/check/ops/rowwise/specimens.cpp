// Wrong and right row kernels, in plain f32, for the self-test.
#include "ops/quant/specimens.h"

#include "contract.h"
#include "format_traits.h"
#include "ops/rowwise/row_operation.h"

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

std::vector<RowFault> RowOperation::all_faults(const Case& contract) const {
  std::vector<RowFault> all = faults(contract);
  if (is_quantized(contract)) return all;
  all.push_back({"truncation", "it truncates", plain_kernel(), Rounding::toward_zero});
  all.push_back({"ties-away", "ties go away from zero", plain_kernel(), Rounding::nearest_away});
  return all;
}

void RowOperation::run(Case& filled, const RowForm& form, const RowFault& kernel,
                       const std::function<void(Case&)>& quantize) const {
  const Shape shape = filled.tensors.at("out").shape();
  const Dtype last = form.rounds == Rounds::none ? Dtype::f32 : form.dtype;
  Tensor values(is_quantized(filled) ? Dtype::f32 : form.dtype, shape);
  for (int64_t row = 0, i = 0; row < shape[0]; ++row) {
    for (auto [f, w] : kernel.factors(filled, form, row)) {
      if (form.rounds == Rounds::each) f = static_cast<float>(round_to(form.dtype, f));
      values.set_value(i++, decode(last, encode(last, f * w, kernel.rounding, Overflow::ieee)));
    }
  }
  store(filled, values, quantize);
}

std::vector<Specimen> RowOperation::mutants() const {
  std::vector<Specimen> mutants;
  for (const Target& target : targets_of(name() == "rmsnorm")) {
    const Request request = target.request(name());
    const Case contract = contract_of(request);
    const std::vector<RowForm> forms = forms_of(contract);
    const std::optional<QuantSetting> setting = setting_of(contract);
    const auto kernel = [&](const RowForm& form, const RowFault& fault, const QuantFault& cast) {
      return [this, form, fault, cast, setting](Case& filled) {
        run(filled, form, fault, [&](Case& part) {
          if (setting) run_quantizer(part, setting->allowed().front(), cast);
        });
      };
    };
    const RowFault right{"", "", plain_kernel()};
    const auto add = [&](const std::string& kind, const std::string& how, const RowForm& form,
                         const RowFault& fault, const QuantFault& cast) {
      if (!target.takes(kind, how)) return;
      const Specimen mutant{kind, how + ", with quant=" + contract.keys.at("quant"), request,
                            kernel(form, fault, cast)};
      const std::vector<Gate> gates{Gate::range("M", 1, 1), Gate::range("M", 17, 64),
                                    Gate::slice("rows", 0, 8, 15)};
      const Gate& gate = gates[mutants.size() / 2 % gates.size()];
      mutants.push_back(mutant);
      const RowForm& legal = kind == "skip-intermediate-round" ? forms.front() : form;
      if (target.gates) mutants.push_back(gated(mutant, kernel(legal, right, {}), gate));
    };
    for (const RowFault& fault : all_faults(contract)) {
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

std::optional<Specimen> RowOperation::legal_kernel(Random random) const {
  const std::string quant = one_of<std::string>({"none", "static", "token", "group"}, random);
  Case contract{"", name(), one_of(all_archs(), random).name, {}, {}, {}};
  if (quant != "none") {
    do {
      contract =
          random_quantizer_contract(quant == "static" ? "quant-tensor" : "quant-" + quant, random);
    } while (quant == "static" && contract.keys.at("static") != "true");
    contract.keys.erase("static");
    contract.kernel = name();
  }
  contract.keys["quant"] = quant;
  for (const Key& key : keys(find_arch(contract.arch))) {
    if (key.optional || key.name == "quant" || key.name == "out_dtype") continue;
    contract.keys[key.name] = key.name == "eps"
                                  ? one_of<std::string>({"1e-06", "1e-05", "1e-12"}, random)
                                  : one_of(key.choices, random);
  }
  contract = with_complete_contract(contract);

  const RowForm form = one_of(forms_of(contract), random);
  const RowFault kernel = random_kernel(form, random);
  std::string how = kernel.how + ", " + describe(contract, form);
  Target target{.arch = contract.arch, .keys = contract.keys};
  std::function<void(Case&)> quantize;
  if (quant == "none") {
    target.shapes = {random_shape(nullptr, random)};
  } else {
    const QuantSetting setting(quantizer_case(contract));
    const Quantizer quantizer = one_of(setting.allowed(), random);
    const QuantFault freedoms = random_freedoms(quantizer, target.keys, random);
    quantize = [quantizer, freedoms](Case& part) { run_quantizer(part, quantizer, freedoms); };
    how += ", " + freedoms.how;
    target.shapes = {random_shape(&setting, random)};
  }
  return Specimen{"", how, target.request(name()), [this, form, kernel, quantize](Case& filled) {
                    run(filled, form, kernel, quantize);
                  }};
}

}  // namespace fp8check
