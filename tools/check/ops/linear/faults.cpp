// Right and wrong kernels for bmm and linear, and the diagnosis that tries the wrong ones.
#include "ops/gemm/faults.h"

#include <set>

#include "faults/diagnosis.h"
#include "ops/linear/operation.h"
#include "ops/quant/faults.h"
#include "ops/quant/floor_faults.h"

namespace fp8check {
namespace {

// A fault outside the product is put into a kernel whose product is exact.
constexpr Needs kExactProduct = own_need(1);

// Each fault that is tried costs a verdict.
constexpr int64_t kMostMultiplyAdds = int64_t{1} << 30;

Faults<QuantHooks> quantizer_faults(const Case& contract) {
  if (contract.kernel != "linear" || !has_codes(contract)) return {};
  const bool is_static = key_is(contract, "quant", "static");
  Faults<QuantHooks> faults = activation_faults(dtype_key(contract, "a_dtype"), is_static);
  if (is_static) {
    faults.emplace_back(FaultKind::scale_sanitized, "quantizer", "the scale is at least 1e-12",
                        &QuantHooks::scaling, [](const QuantCall& call, int64_t block) {
                          return call.quantizer.given(std::max(call.scaling(block).scale, 1e-12F));
                        });
  } else if (quantizers_of(contract).front().scaling({}).scale > 0) {
    std::ranges::move(floor_faults("quantizer."), std::back_inserter(faults));
  }
  return faults;
}

// The case under the other choice of `dequantize`, if there is one.
std::optional<Case> dequantizing_otherwise(Case whole) {
  if (!has_codes(whole) || !key_is(whole, "unit", "any")) return std::nullopt;
  if (!dequantizes(whole) && dtype_key(whole, "out_dtype") == Dtype::f32) return std::nullopt;
  whole.keys["dequantize"] = dequantizes(whole) ? "none" : whole.keys.at("out_dtype");
  return whole;
}

// The case with each square matrix of `b` transposed. A product that has dequantized `b` by channel
// cannot show that, since it no longer has the scales.
std::optional<Case> with_b_transposed(Case whole) {
  const Tensor b = whole.tensors.at("b");
  Shape strides = b.strides();
  if (b.shape().back() != b.shape().end()[-2]) return std::nullopt;
  std::swap(strides.back(), strides.end()[-2]);
  whole.tensors["b"] = b.view(b.dtype(), b.shape(), 0, strides).contiguous();
  return whole;
}

constexpr const char* kTransposedWeights = "'b' is transposed: it must be given as [N,K]";

struct LinearKernel {
  GemmKernel product;
  std::optional<QuantHooks> quantizer{};
  bool dequantizes_otherwise = false;
  bool transposes = false;

  void run(Case& filled) const {
    Case seen = dequantizes_otherwise ? dequantizing_otherwise(filled).value_or(filled) : filled;
    if (transposes) seen = with_b_transposed(seen).value_or(seen);
    product.run(lowered(seen, quantizer ? &*quantizer : nullptr).front());
  }
};

Faults<LinearKernel> linear_faults(const FaultSite& site) {
  const Case& contract = site.contract;
  Faults<LinearKernel> faults;
  for (const Fault<GemmKernel>& fault : gemm_faults(product_contract(contract), site.shape)) {
    if (contract.kernel == "linear" && (fault.needs & kInputA) != 0) continue;
    faults.push_back(fault.within<LinearKernel>(&LinearKernel::product));
  }
  for (const Fault<QuantHooks>& fault : quantizer_faults(contract)) {
    faults.emplace_back(
        fault, [hooks = fault.applied_to({})](LinearKernel& kernel) { kernel.quantizer = hooks; });
    faults.back().description = "in its quantizer, " + fault.description;
    faults.back().needs = kExactProduct;
  }
  if (dequantizes(contract)) {
    faults.emplace_back(FaultKind::skip_intermediate_round, "dequantize", "it does not dequantize",
                        &LinearKernel::dequantizes_otherwise, true, kExactProduct);
  }
  if (dequantizes(contract) && site.shape.back() == site.shape.end()[-2]) {
    faults.emplace_back(FaultKind::operand_layout, "transposed.codes", kTransposedWeights,
                        &LinearKernel::transposes, true, kExactProduct | kCertainElements);
  }
  return faults;
}

std::vector<MutantConfig> linear_configs(const std::string& operation) {
  const Keys dequantizing{{"dequantize", "bf16"}};
  const Keys truncating{{"out_rounding", "toward-zero"}};
  const Names roundings{"not-truncated", "double-round", "k-tail-dropped"};
  if (operation == "bmm") {
    return {
        gemm_config("sm_90", {{2, 6, 24, 168}}, {{"b_scale_per", "channel"}}),
        gemm_config("gfx942", {{2, 5, 24, 168}}, dequantizing,
                    {"k-tail-dropped", "operand-layout", "ties-away", "truncation", "dequantize"}),
        gemm_config("gfx950", {{2, 5, 24, 168}}, truncating, roundings),
        gemm_config("sm_90", {{2, 5, 40, 40}}, {{"dequantize", "bf16"}, {"b_scale_per", "channel"}},
                    {"transposed"})};
  }
  const Names kinds{"scale-ignored",  "scale-rounded-late",     "scale-layout",
                    "k-tail-dropped", "bias-misplaced",         "flush-subnormal",
                    "fn-fnuz-swap",   "splitk-narrow-partials", "scale-sanitized.floor"};
  const std::vector tile{Trigger::tile(16, 32, 0, 0)};
  return {gemm_config("sm_90", {{18, 40, 168}}, {{"bias", "true"}}, kinds),
          gemm_config("gfx950", {{5, 24, 168}}, dequantizing, {"k-tail-dropped", "dequantize"}),
          {"sm_90", {{"recipe", "vllm-cuda"}}, {{18, 40, 168}}, {"quantizer"}, {}, tile},
          {"gfx942", {{"quant", "static"}}, {{6, 40, 96}}, {"quantizer"}, {}, tile},
          gemm_config("gfx950", {{5, 24, 168}}, truncating, roundings),
          gemm_config("sm_90", {{5, 40, 40}}, {}, {"transposed"})};
}

LinearKernel base_linear(const FaultSite& site, Needs needs, Random random) {
  if ((needs & kExactProduct) != 0) return {{exact_stand_in()}};
  return {random_gemm_kernel(product_contract(site.contract), random)};
}

CpuKernel right_linear(const Operation& operation, Random random) {
  Request request = draw_request(operation, random);
  const Case product = product_contract(contract_of(request));
  request.shapes = {shape_text(draw_gemm_shape(flag_key(product, "batched"), 1, 1, random))};
  const CpuKernel gemm = random_right_gemm(product, random.fork(1));
  return {gemm.description, request, [run = gemm.run, variant = random.bits()](Case& filled) {
            std::vector<Case> gemms = lowered(filled);
            run(gemms[variant % gemms.size()]);
          }};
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
  std::set<std::string> reproducing;  // the kinds that give every element
  bool same_bits = true;
  const auto weigh = [&](Candidate candidate, const Verdict& found) {
    // A fault that is on only in places is wrong elsewhere. Under a bound, that says little unless
    // the failure itself is in an exact case.
    const bool is_sharp = found.method == Method::exact || verdict.method == Method::exact;
    if (found.status == Status::fail && (!is_sharp || overlap(found, verdict))) return;
    if (found.status != Status::fail && found.method != Method::bound) {
      reproducing.insert(name_of(candidate.kind));
    }
    candidate.far = found.wrong;
    candidates.push_back(candidate);
    same_bits = same_bits && found.method != Method::bound;
  };
  if (const std::optional<Case> other = dequantizing_otherwise(failed)) {
    weigh({FaultKind::skip_intermediate_round,
           "the contract is dequantize=" + other->keys.at("dequantize")},
          judge_lowered(*other).verdict);
  }
  // Dequantizing rounds to nearest, so on some probes it looks like an output that does.
  if (!candidates.empty() && key_is(failed, "out_rounding", "toward-zero")) {
    Case nearest = failed;
    nearest.keys.erase("out_rounding");
    weigh({FaultKind::not_truncated, "the output is rounded to nearest even"},
          judge_lowered(nearest).verdict);
  }
  for (const Fault<QuantHooks>& fault : quantizer_faults(failed)) {
    const QuantHooks hooks = fault.applied_to({});
    weigh({fault.kind, fault.description + ", in the quantizer"},
          judge_lowered(failed, &hooks).verdict);
  }
  rank_candidates(candidates, same_bits ? wrong_codes(failed, verdict) : std::vector<uint64_t>{},
                  verdict);
  // Those go before the guesses at a fault in the product, which were tried on a sample.
  if (!verdict.confirmed.empty()) return;
  std::ranges::stable_partition(
      verdict.diagnosis, [&](const std::string& kind) { return reproducing.contains(kind); });
}

void diagnose_linear(const Case& failed, Verdict& verdict) {
  const std::vector<Case> gemms = lowered(failed);
  const Case gemm = gemms.size() == 1 ? gemms.front() : judge_lowered(failed).product;
  const Operation& product = find_operation(gemm.kernel);
  if (const auto other = dequantizes(failed) ? with_b_transposed(failed) : std::nullopt;
      other && judge_lowered(*other).verdict.status == Status::pass) {
    rank_candidates({{FaultKind::operand_layout, kTransposedWeights}}, wrong_codes(failed, verdict),
                    verdict);
    if (!verdict.confirmed.empty()) return;
  }
  product.faults().diagnose(gemm, verdict);
  if (product.multiply_adds(gemm) <= kMostMultiplyAdds) diagnose_operands(failed, verdict);
}

}  // namespace

const FaultModel& linear_fault_model() {
  static const FaultModel model = fault_model<LinearKernel>(
      {linear_faults, linear_configs, base_linear, right_linear, diagnose_linear});
  return model;
}

}  // namespace fp8check
