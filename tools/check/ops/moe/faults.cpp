#include "ops/moe/faults.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <set>

#include "core/contract.h"
#include "core/random_data.h"
#include "faults/diagnosis.h"
#include "faults/trigger.h"
#include "ops/gemm/faults.h"
#include "ops/gemm/mutants.h"
#include "ops/gemm/operation.h"
#include "ops/moe/cpu_kernel.h"
#include "ops/moe/tensors.h"

namespace fp8check {
namespace {

// Each fault that is tried costs one token's work. A larger case is named once it is shrunk.
constexpr int64_t kMostMultiplyAdds = int64_t{1} << 23;
constexpr int64_t kCapacity = 16;  // of an expert that drops tokens

using Route = MoeKernel::Route;
using Slip = MoeKernel::Slip;

struct MoeFault {
  std::string kind, how;
  std::function<void(MoeKernel&)> inject;
};

void add_slips(std::vector<MoeFault>& faults) {
  const auto add = [&](const char* kind, const char* how, Slip slip) {
    faults.push_back({kind, how, [slip](MoeKernel& kernel) { kernel.slip = slip; }});
  };
  const char* const unrounded = "skip-intermediate-round";
  add("halves-misplaced", "the gate and the other half change places", Slip::halves_swapped);
  add(unrounded, "the first product is not rounded", Slip::halves_unrounded);
  add(unrounded, "the SiLU is not rounded", Slip::silu_unrounded);
  add(unrounded, "the activation is not rounded", Slip::activation_unrounded);
  add(unrounded, "an expert's results are not rounded", Slip::results_unrounded);
  add("routing-weight", "the weight goes on the other product", Slip::weight_on_other_product);
  add("routing-weight", "the weight is applied after the rounding", Slip::weight_after_rounding);
  add("routing-weight", "the weight is rounded to the type of x", Slip::weight_rounded);
  add("narrow-accumulator", "a token's results are added in the type of x", Slip::narrow_sum);
}

void add_routing_faults(std::vector<MoeFault>& faults, int64_t topk) {
  const auto add = [&](const char* kind, const std::string& how,
                       const decltype(MoeKernel::reroute)& change) {
    faults.push_back({kind, how, [change](MoeKernel& kernel) { kernel.reroute = change; }});
  };
  add("routing-weight", "the weights count as 1",
      [](Route& route, const auto&...) { route.weight = 1; });
  add("routing-weight", "a token's weights are in reverse order",
      [topk](Route& route, const Moe& layer, int64_t token, int64_t slot, int64_t) {
        route.weight = static_cast<float>(layer.weights.value((token + 1) * topk - 1 - slot));
      });
  add("scale-layout", "every expert takes the first one's scales",
      [](Route& route, const auto&...) { route.scales_of = 0; });
  add("expert-dropped", fmt::format("an expert takes only {} tokens", kCapacity),
      [](Route& route, const Moe&, int64_t, int64_t, int64_t place) {
        if (place >= kCapacity) route.weight = 0;
      });
  for (int64_t chosen = topk - 1; chosen >= 0; --chosen) {
    add("expert-dropped", fmt::format("a token's choice {} is left out", chosen),
        [chosen](Route& route, const Moe&, int64_t, int64_t slot, int64_t) {
          if (slot == chosen) route.weight = 0;
        });
    for (const int step : {1, -1}) {
      add("wrong-expert",
          fmt::format("a token's choice {} goes to the expert {}", chosen,
                      step > 0 ? "after" : "before"),
          [=](Route& route, const Moe& layer, int64_t, int64_t slot, int64_t) {
            const int64_t experts = std::ssize(layer.w1);
            if (slot == chosen) route = {(route.expert + experts + step) % experts, route.weight};
          });
    }
  }
}

// Of a GEMM's many faults, the first of each of these kinds that does not misread `a`.
void add_product_faults(std::vector<MoeFault>& faults, const Case& contract, size_t stage,
                        int64_t n, int64_t k) {
  std::set<std::string> kinds{"scale-ignored",  "scale-rounded-late", "scale-precision",
                              "scale-layout",   "scale-per-tile",     "splitk-scale-restart",
                              "k-tail-dropped", "narrow-accumulator", "flush-subnormal",
                              "fn-fnuz-swap"};
  const Case product = moe_product_contract(contract);
  const Gemm blank = gemm_operation_of(product).blank(product, {1, n, k});
  for (const GemmFault& fault : gemm_faults({blank, ScaleKind::any})) {
    if (fault.reads_a || fault.use != GemmFault::Use::anywhere || kinds.erase(fault.kind) == 0)
      continue;
    faults.push_back(
        {fault.kind, fmt::format("{}, in the product with w{}", fault.how, stage + 1),
         [stage, inject = fault.inject](MoeKernel& kernel) { inject(kernel.products[stage]); }});
  }
  for (const ActivationFault& fault : activation_faults(dtype_key(contract, "x_dtype"), false)) {
    faults.push_back({fault.kind,
                      fmt::format("{}, in the quantizer before w{}", fault.how, stage + 1),
                      [=](MoeKernel& kernel) { kernel.quantizers[stage] = fault; }});
  }
}

std::vector<MoeFault> moe_faults(const Case& contract, const Shape& shape) {
  std::vector<MoeFault> faults;
  add_slips(faults);
  add_routing_faults(faults, shape[4]);
  add_product_faults(faults, contract, 0, 2 * shape[2], shape[1]);
  add_product_faults(faults, contract, 1, shape[1], shape[2]);
  return faults;
}

std::function<void(Case&)> running(MoeKernel kernel) {
  return [kernel = std::move(kernel)](Case& filled) {
    const Moe layer = layer_of(filled);
    const Tensor rows = kernel.run(layer, 0, layer.x.shape()[0]);
    std::copy_n(rows.data(), rows.size() * size_of(rows.dtype()), filled.tensors.at("out").data());
  };
}

// Where a bound leaves an element several codes, a mutant need not give the kernel's.
std::optional<Candidate> candidate_of(const MoeFault& fault, const Tensor& row, const Tensor& out,
                                      int64_t first, const std::vector<bool>& wrong) {
  std::array<int64_t, 2> counts{};  // of the right elements, and of the wrong
  std::array<int64_t, 2> missed{};
  for (int64_t j = 0; j < row.size(); ++j) {
    const size_t sort = wrong[first + j] ? 1 : 0;
    ++counts[sort];
    missed[sort] += ulp_distance(out.dtype(), row.code(j), out.code(first + j)) == 0 ? 0 : 1;
  }
  if (missed[1] > counts[1] / 8) return std::nullopt;
  return Candidate{fault.kind, fault.how, missed[0] > counts[0] / 8 ? 1 : 0};
}

}  // namespace

std::vector<Specimen> moe_mutants() {
  std::vector<Specimen> mutants;
  const Shape shape{18, 256, 256, 4, 3};
  const Request request = request_of("moe", "gfx950", {fmt::to_string(fmt::join(shape, "x"))}, {});
  const GemmKernel product{exact_stand_in()};
  const MoeKernel right{{product, product}};
  for (const MoeFault& fault : moe_faults(contract_of(request), shape)) {
    MoeKernel wrong = right;
    fault.inject(wrong);
    Specimen mutant{fault.kind, fault.how, request, running(wrong)};
    // Of a kind's faults, the second is gated.
    if (std::ranges::count(mutants, fault.kind, &Specimen::fault) == 1) {
      mutant = triggered(mutant, running(right), Trigger::slice("token", 0, 16, 17));
    }
    mutants.push_back(mutant);
  }
  return mutants;
}

Specimen random_right_moe(Random random) {
  Specimen specimen;
  specimen.request = draw_request(find_operation("moe"), random);
  const int experts = random.between(1, 4);
  const Shape shape{random.between(1, 6), kMoeBlock * one_of<int>(random, {1, 1, 2, 3}),
                    kMoeBlock * random.between(1, 2), experts, random.between(1, experts)};
  specimen.request.shapes = {fmt::to_string(fmt::join(shape, "x"))};
  const Case product = moe_product_contract(contract_of(specimen.request));
  const MoeKernel kernel{
      {random_gemm_kernel(product, random.fork(0)), random_gemm_kernel(product, random.fork(1))},
      random.bits(),
      random.below(2) == 0,
      random.below(2) == 0};
  specimen.how =
      fmt::format("{}, then {}", kernel.products[0].unit.name, kernel.products[1].unit.name);
  specimen.run = running(kernel);
  return specimen;
}

void diagnose_moe(const Case& failed, Verdict& verdict) {
  if (verdict.maps.empty()) return;
  const std::vector<bool>& wrong = verdict.maps.front().wrong;
  const Tensor& out = failed.tensors.at("out");
  const Shape shape = find_operation("moe").lengths(failed);
  const int64_t hidden = shape[1];
  std::vector<int64_t> counts(shape[0]);
  for (int64_t i = 0; i < out.size(); ++i) counts[i / hidden] += wrong[i] ? 1 : 0;
  const int64_t token = std::ranges::max_element(counts) - counts.begin();
  const Moe layer = layer_of(failed);
  Shape experts;
  for (int64_t slot = 0; slot < shape[4]; ++slot)
    experts.push_back(static_cast<int64_t>(layer.ids.code(token * shape[4] + slot)));
  verdict.where =
      fmt::format("token {}, the worst, takes the experts {}", token, fmt::join(experts, ", "));
  if (3 * hidden * shape[2] * shape[4] > kMostMultiplyAdds) return;

  const GemmKernel product{default_unit(moe_product_contract(failed))};
  const std::vector<MoeFault> faults = moe_faults(failed, shape);
  const std::vector<Candidate> candidates = find_candidates(std::ssize(faults), [&](int64_t i) {
    MoeKernel kernel{{product, product}};
    faults[i].inject(kernel);
    return candidate_of(faults[i], kernel.run(layer, token, 1), out, token * hidden, wrong);
  });
  std::vector<uint64_t> codes;
  for (int64_t i = token * hidden; i < (token + 1) * hidden; ++i) {
    if (wrong[i]) codes.push_back(out.code(i));
  }
  rank_candidates(candidates, codes, verdict);
}

const FaultModel& moe_fault_model() {
  static const FaultModel model{
      []([[maybe_unused]] const Operation& operation) { return moe_mutants(); },
      []([[maybe_unused]] const Operation& operation, Random random) {
        return random_right_moe(random);
      },
      diagnose_moe};
  return model;
}

}  // namespace fp8check
