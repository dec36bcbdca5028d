#include "ops/linear/faults.h"

#include "core/contract.h"
#include "faults/diagnosis.h"
#include "faults/sampling.h"
#include "faults/trigger.h"
#include "ops/gemm/mutants.h"
#include "ops/linear/lowering.h"

namespace fp8check {
namespace {

// Each fault that is tried costs a verdict.
constexpr int64_t kMostMultiplyAdds = int64_t{1} << 30;

std::vector<ActivationFault> quantizer_faults(const Case& contract) {
  if (contract.kernel != "linear" || !has_codes(contract)) return {};
  return activation_faults(dtype_key(contract, "x_dtype"), contract.keys.at("quant") == "static");
}

// The case under the other choice of `dequantize`, if there is one.
std::optional<Case> dequantizing_otherwise(Case whole) {
  const std::string& out = whole.keys.at("out_dtype");
  if (!has_codes(whole) || whole.keys.at("unit") != "any") return std::nullopt;
  if (!dequantizes(whole) && out == "f32") return std::nullopt;
  whole.keys["dequantize"] = dequantizes(whole) ? "none" : out;
  return whole;
}

void multiply(const GemmKernel& kernel, const Case& filled,
              const ActivationFault* fault = nullptr) {
  Case gemm = lowered(filled, fault).front();
  run_gemm_kernel(kernel, gemm);
}

std::vector<Specimen> mutants_of_products(const std::string& kernel,
                                          const std::vector<Trials>& all) {
  std::vector<Specimen> mutants;
  for (const Trials& trials : all) {
    const Request request = request_of(kernel, trials.arch, trials.shapes, trials.keys);
    const Case product = product_contract(contract_of(request));
    const auto run = [](const GemmKernel& wrong, Case& filled) { multiply(wrong, filled); };
    std::ranges::move(gemm_mutants(kernel, trials, product, run), std::back_inserter(mutants));
    if (product.kernel != "a16w16" || !dequantizing_otherwise(contract_of(request))) continue;
    mutants.push_back(
        {"skip-intermediate-round", "it does not dequantize", request, [](Case& filled) {
           multiply({exact_stand_in()}, dequantizing_otherwise(filled).value_or(filled));
         }});
  }
  return mutants;
}

bool overlap(const Verdict& x, const Verdict& y) {
  if (x.maps.empty() || y.maps.empty()) return true;
  const std::vector<bool>& first = x.maps.front().wrong;
  const std::vector<bool>& second = y.maps.front().wrong;
  for (size_t i = 0; i < std::min(first.size(), second.size()); ++i) {
    if (first[i] && second[i]) return true;
  }
  return false;
}

// A fault outside the product explains a failure if the wrong elements are right under it.
void diagnose_operands(const Case& failed, Verdict& verdict) {
  std::vector<Candidate> candidates;
  bool same_bits = true;
  const auto weigh = [&](Candidate candidate, const Verdict& found) {
    const bool explains = found.method == Method::exact && !overlap(found, verdict);
    if (found.status != Status::pass && !explains) return;
    candidate.far = found.wrong;
    candidates.push_back(candidate);
    same_bits = same_bits && found.method != Method::bound;
  };
  if (const std::optional<Case> other = dequantizing_otherwise(failed)) {
    weigh({"skip-intermediate-round", "the contract is dequantize=" + other->keys.at("dequantize")},
          judge_lowered(*other).verdict);
  }
  for (const ActivationFault& fault : quantizer_faults(failed)) {
    weigh({fault.kind, fault.how + ", in the quantizer"}, judge_lowered(failed, &fault).verdict);
  }
  rank_candidates(candidates, same_bits ? wrong_codes(failed, verdict) : std::vector<uint64_t>{},
                  verdict);
}

}  // namespace

std::vector<Specimen> bmm_mutants() {
  return mutants_of_products("bmm",
                             {{"sm_90", {"2x6x24x168"}, {{"b_scale_per", "channel"}}, 4},
                              {"gfx942",
                               {"2x5x24x168"},
                               {{"dequantize", "bf16"}},
                               1,
                               {"k-tail-dropped", "operand-layout", "ties-away", "truncation"}}});
}

std::vector<Specimen> linear_mutants() {
  const Names kinds{"scale-ignored",  "scale-rounded-late",    "scale-layout",
                    "k-tail-dropped", "bias-misplaced",        "flush-subnormal",
                    "fn-fnuz-swap",   "splitk-narrow-partials"};
  const Keys bias{{"bias", "true"}};
  std::vector<Specimen> mutants = mutants_of_products(
      "linear", {{"sm_90", {"18x40x168"}, bias, 2, kinds, false},
                 {"gfx950", {"5x24x168"}, {{"dequantize", "bf16"}}, 1, {"k-tail-dropped"}, false}});
  const GemmKernel product{exact_stand_in()};
  const Keys dividing{{"recipe", "vllm-cuda"}};
  const Keys fixed{{"quant", "static"}};
  for (const Request& request : {request_of("linear", "sm_90", {"18x40x168"}, dividing),
                                 request_of("linear", "gfx942", {"6x40x96"}, fixed)}) {
    for (const ActivationFault& fault : quantizer_faults(contract_of(request))) {
      const Specimen mutant{fault.kind, "in its quantizer, " + fault.how, request,
                            [=](Case& filled) { multiply(product, filled, &fault); }};
      mutants.push_back(mutant);
      mutants.push_back(triggered(
          mutant, [=](Case& filled) { multiply(product, filled); }, Trigger::tile(16, 32, 0, 0)));
    }
  }
  return mutants;
}

Specimen random_right_fms(const Operation& operation, Random random) {
  Specimen kernel;
  kernel.request = draw_request(operation, random);
  const Case product = product_contract(contract_of(kernel.request));
  kernel.request.shapes = {draw_shape(product.keys.at("batched") == "true", 1, 1, random)};
  kernel.run = [run = random_right_gemm(product, random.fork(1), kernel.how),
                variant = random.bits()](Case& filled) {
    std::vector<Case> gemms = lowered(filled);
    run(gemms[variant % gemms.size()]);
  };
  return kernel;
}

void diagnose_fms(const Case& failed, Verdict& verdict) {
  const std::vector<Case> gemms = lowered(failed);
  const Case gemm = gemms.size() == 1 ? gemms.front() : judge_lowered(failed).product;
  const Operation& product = find_operation(gemm.kernel);
  product.faults().diagnose(gemm, verdict);
  if (product.multiply_adds(gemm) <= kMostMultiplyAdds) diagnose_operands(failed, verdict);
}

const FaultModel& linear_fault_model() {
  static const FaultModel model{[]([[maybe_unused]] const Operation& operation) {
                                  return operation.name() == "bmm" ? bmm_mutants()
                                                                   : linear_mutants();
                                },
                                random_right_fms, diagnose_fms};
  return model;
}

}  // namespace fp8check
