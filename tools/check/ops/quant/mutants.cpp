// Which faults get mutants under which contracts. Each list leaves out the faults that change no
// legal result under its recipe.
#include "ops/quant/mutants.h"

#include <algorithm>

#include "core/contract.h"
#include "ops/quant/diagnosis.h"

namespace fp8check {
namespace {

Names operator+(Names first, const Names& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

std::vector<Target> targets_of(const std::string& kernel) {
  // Under a dynamic scale of amax / F or more, nothing finite overflows.
  const Names hidden{"no-saturate"};
  // With no recipe declared, these are some library's own.
  const Names recipes =
      hidden + Names{"reciprocal-multiply", "NaN", "gets the scale 1", "only 8 bits"};
  const Target unguarded{"sm_90", {}, {"amax has no floor"}, {}, false, {}, "deepseek-v3.1"};
  const Names casts{"ties go away", "f16 first", "under the least normal", "every zero"};
  const Names spread = casts + Names{"the last element", "the first element",    "lane 29",
                                     "the next element", "only an amax of zero", "one ULP high"};
  const auto recipe = [](const char* name, Keys keys = {}) {
    keys["recipe"] = name;
    return keys;
  };
  const Keys f32{{"x_dtype", "f32"}};
  if (kernel == "quant-group") {
    return {{"sm_90", recipe("vllm-cuda"), {}, hidden, true},
            {"gfx950", {}, {}, recipes, true, {}, "aiter-hip"},
            {"sm_90", recipe("vllm-cuda"), {}, hidden, false, {"6x384"}},
            {"sm_90",
             recipe("vllm-triton", f32),
             {"ties-", "truncation", "double-round: it", "narrow-", "ULP"}},
            {"gfx942", recipe("vllm-cuda"), {"fnuz", "range-wrong", "ties go"}, {}, true},
            {"gfx942",
             recipe("aiter-hip", {{"group", "64"}, {"out_scale_layout", "transposed"}}),
             {"fnuz", "range-wrong", "reciprocal-multiply", "scale-layout"}},
            {"sm_90",
             recipe("deepgemm", {{"out_scale_layout", "tma-aligned"}, {"x_dtype", "f16"}}),
             {"amax-wrong-set", "tail", "scale-layout", "nan-miscast"},
             {},
             false,
             {"5x300"}},
            {"sm_100",
             recipe("deepgemm-ue8m0", {{"out_scale_layout", "packed-ue8m0"}}),
             {"e8m0-", "scale-rounded-late", "scale-layout", "unrounded scales", "tail-scale"}},
            {"sm_90", recipe("transformer-engine", {{"out_dtype", "e5m2"}, {"x_dtype", "f32"}}),
             casts + Names{"may overflow", "reciprocal-multiply"}}};
  }
  if (kernel == "quant-mx") {
    return {{"gfx950", recipe("mx-floor", f32), {}, {"without its last bit"}, false},
            {"sm_100",
             recipe("mx-rceil", {{"x_dtype", "f32"}, {"out_scale_layout", "swizzle-128x4"}}),
             {"e8m0-", "scale-layout"},
             {},
             true},
            {"sm_100",
             recipe("torchao-even", {{"out_scale_layout", "packed-ue8m0"}}),
             {"scale-pack-spill", "misses NaN", "no-saturate"},
             {},
             true},
            {"gfx950",
             {{"out_scale_layout", "aiter-shuffle"}},
             {"ties go away", "lane 29", "scale-layout", "scale-rounded-late", "tail-scale"},
             {},
             false,
             {},
             "aiter-hip-ue8m0"}};
  }
  if (kernel == "quant-token") {
    return {{"sm_90", recipe("vllm-cuda"), {}, hidden},
            {"gfx942",
             recipe("vllm-cuda", {{"scale_ub", "1200"}}),
             {"scale_ub", "no-saturate", "fnuz-negative-zero"},
             {},
             true},
            {"cpu", recipe("fms-linear"), {"skip-intermediate-round", "misses NaN"}},
            {"gfx950", {}, spread, {}, false, {}, "aiter-torch"},
            unguarded};
  }
  if (kernel == "quant-block") {
    return {
        {"sm_90", recipe("deepgemm"),
         spread + Names{"the last row", "tail-scale", "scale-layout", "scale-rounded-late"}},
        {"gfx942", {{"group", "32"}}, spread + Names{"fnuz-negative"}, {}, true, {}, "vllm-cuda"},
        unguarded};
  }
  return {{"sm_90", recipe("sglang-triton"), spread + Names{"lane", "vectors", "the last row"}},
          {"gfx942", recipe("vllm-cuda", {{"static", "true"}}), {}, {}},
          {"sm_90", {{"static", "true"}}, {"does not clamp"}, {}, false, {}, "vllm-cuda"},
          unguarded};
}

// They take turns. A tile holds only codes, one row can show no misplaced scale, and only row-major
// scales of groups have the rows of their codes.
Trigger trigger_for(const QuantContract& setting, const QuantFault& fault, size_t turn) {
  const std::vector<Trigger> ranges{Trigger::range("M", 2, 16), Trigger::range("M", 17, 64),
                                    Trigger::range("M", 256, INT32_MAX), Trigger::range("M", 1, 1)};
  const auto says = [&](const char* words) { return fault.how.find(words) != std::string::npos; };
  if (fault.kind.find("tail") != std::string::npos || says("runs on") || says("vectors")) {
    return Trigger::range("M", 128, INT32_MAX);
  }
  if (fault.scales || says("the last row")) return ranges[turn % 2];
  if (turn % 2 == 0) return ranges[turn / 2 % ranges.size()];
  if (!fault.scaling && fault.kind != "nan-miscast" && fault.kind != "scale-wrong-slot") {
    return Trigger::tile(16, 32, turn % 4 == 1 ? -1 : 1, turn % 3 == 0 ? -1 : 1);
  }
  const bool by_rows = setting.layout == Layout::row_major && setting.height == 1;
  return by_rows ? Trigger::slice("rows", 0, 16, 47) : ranges[turn / 2 % ranges.size()];
}

}  // namespace

Request Target::request(const std::string& kernel) const {
  return request_of(kernel, arch, shapes, keys);
}

bool Target::takes(const std::string& kind, const std::string& how) const {
  const std::string name = kind + ": " + how;
  const auto in_name = [&](const std::string& part) {
    return name.find(part) != std::string::npos;
  };
  return (only.empty() || std::ranges::any_of(only, in_name)) &&
         std::ranges::none_of(except, in_name);
}

std::vector<Specimen> quantizer_mutants(const std::string& kernel) {
  std::vector<Specimen> mutants;
  for (const Target& target : targets_of(kernel)) {
    const Request request = target.request(kernel);
    const QuantContract setting(contract_of(request));
    const Quantizer quantizer =
        setting.variants_of(setting.declared.value_or(target.follows)).front();
    const auto kernel_with = [](const Quantizer& followed, const QuantFault& fault) {
      return [followed, fault](Case& filled) { run_quantizer(filled, followed, fault); };
    };
    const std::string under =
        setting.declared ? ", under " + *setting.declared : ", with no recipe";
    size_t turn = 0;
    for (const QuantFault& fault : quant_faults(setting, quantizer)) {
      if (!target.takes(fault.kind, fault.how)) continue;
      const Specimen mutant{fault.kind, fault.how + under, request, kernel_with(quantizer, fault)};
      mutants.push_back(mutant);
      if (!target.gates) continue;
      mutants.push_back(
          triggered(mutant, kernel_with(quantizer, {}), trigger_for(setting, fault, turn++)));
    }
    if (!setting.declared || setting.powers_only || setting.is_static || !target.only.empty())
      continue;
    mutants.push_back({"other-recipe", "it follows deepgemm-ue8m0" + under, request,
                       kernel_with(setting.variants_of("deepgemm-ue8m0").front(), {})});
  }
  return mutants;
}

const FaultModel& quant_fault_model() {
  static const FaultModel model{[]([[maybe_unused]] const Operation& operation) {
                                  return quantizer_mutants(operation.name());
                                },
                                []([[maybe_unused]] const Operation& operation, Random random) {
                                  return legal_quantizer(operation.name(), random);
                                },
                                diagnose_quantizer};
  return model;
}

}  // namespace fp8check
