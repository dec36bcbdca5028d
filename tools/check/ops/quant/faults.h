// The ways in which a quantizer goes wrong. The self-test runs them, and the diagnosis tries them.
#pragma once

#include "faults/diagnosis.h"
#include "faults/model.h"
#include "ops/quant/cpu_kernel.h"

namespace fp8check {

constexpr Needs kSeveralRows = own_need(0);  // one row can show no misplaced scale
constexpr Needs kRaggedRows = own_need(1);   // rows that end in a partial vector or group

// The parameters of some faults. A diagnosis reads them off the output.
struct FaultParams {
  int64_t column = 29;             // of a block, which amax misses
  float least_scale = 0x1.4p-49F;  // a floor that is not the recipe's
  float scale_of_zeros = 0;        // if some lesser scale shows that it is no floor
  float range = 440;               // an F that is not the recipe's
};

// The faults that can arise in a kernel that should follow `quantizer`.
Faults<QuantHooks> quant_faults(const QuantContract& contract, const Quantizer& quantizer,
                                const FaultParams& params = {});

// That list while it is made.
struct QuantFaultList {
  const QuantContract& contract;
  const Quantizer& quantizer;
  const FaultParams& params;
  Faults<QuantHooks> faults{};

  // A fault in the stage that gives a block its scale, and in the one that gives an element its
  // code.
  using Text = const std::string&;
  void scaling(FaultKind kind, Text id, Text description, const decltype(QuantHooks::scaling)& hook,
               Needs needs = 0) {
    faults.emplace_back(kind, id, description, &QuantHooks::scaling, hook, needs | kOtherOutputs);
  }
  void coding(FaultKind kind, Text id, Text description, const decltype(QuantHooks::code)& hook,
              Needs needs = 0) {
    faults.emplace_back(kind, id, description, &QuantHooks::code, hook, needs);
  }
};

// Faults in how amax becomes a scale.
void add_scale_faults(QuantFaultList& list);

// The few that are tried in a quantizer inside a GEMM or an expert, which shows only in the
// product. They hold for any recipe. Each has the id KIND.quantizer.
Faults<QuantHooks> activation_faults(Dtype out, bool is_static);

// A contract of this quantizer with a recipe declared, and whichever other keys go with it. Some
// state parameters.
Case random_quantizer_contract(const std::string& operation, Random& random);

// A quantizer that takes a random set of the freedoms that its recipe gives. It adds them to the
// description of `kernel`, and a shape to its request. Some keep finite input finite, and for them
// the recipe is taken out of the request; those may take another floor and other divisions.
QuantKernel random_quantizer(const QuantContract& contract, Random& random, CpuKernel& kernel);

const FaultModel& quant_fault_model();

// The wrong elements to explain: positions in `out`, and blocks.
struct Mismatches {
  std::vector<int64_t> codes, scales;
  // For a fused kernel, whose `x` is known only roughly: how far off a scale may be, relative to
  // itself, and which elements tell nothing.
  float slack = 0;
  std::function<bool(int64_t)> is_unsure = [](int64_t) { return false; };

  explicit Mismatches(const Verdict& verdict);

  // What the wrong elements hold, given the codes and the unpacked scales.
  [[nodiscard]] std::vector<uint64_t> held_in(const Tensor& out, const Tensor& out_scale) const;
};

// The faults that give these mismatches, under any recipe that the contract allows.
std::vector<Candidate> quantizer_candidates(const QuantContract& contract,
                                            const QuantOutputs& outputs,
                                            const Mismatches& mismatches);

// Names the guard against a small amax, if only zero and tiny blocks have wrong scales.
bool blame_guard(const QuantOutputs& outputs, const std::vector<int64_t>& wrong_scales,
                 Verdict& verdict);

// Adds the floor and the largest code that wrong scales point to, if the case passes with them.
void suggest_recipe_keys(const Case& failed, const QuantContract& contract,
                         const QuantOutputs& outputs, Verdict& verdict);

void diagnose_quantizer(const Case& failed, Verdict& verdict);

}  // namespace fp8check
