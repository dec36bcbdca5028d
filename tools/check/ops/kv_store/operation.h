// `paged-store`: quantizing new keys and values into their slots of a cache.
#pragma once

#include "attention/paged_store.h"
#include "core/contract.h"
#include "core/plan.h"
#include "ops/attention/tensors.h"

namespace fp8check {

StoreRecipe store_recipe(const Case& contract);

// The stores of "k" and of "v".
std::map<std::string, Store> read_stores(const Case& from);

inline std::string output_of(const std::string& operand) { return "out_" + operand + "_cache"; }

// Sets an operand's output to a copy of its cache, and returns it.
Tensor& copy_cache_to_output(Case& filled, const std::string& operand);

ProbeTable store_probes(const Plan& plan);
const FaultModel& kv_store_fault_model();

}  // namespace fp8check
