// Running attention kernels, right and wrong, on planned cases.
#pragma once

#include "core/contract.h"
#include "ops/attention/faults.h"
#include "run/verify.h"
#include "tools/subjects.h"

namespace fp8check::testing {

inline Attention attention_in(const Case& from) {
  return read_attention(with_complete_contract(from));
}

// A small shape that is enough to show the fault.
inline std::string shape_for(const FaultInfo& fault) {
  auto lengths = fault.lengths;
  lengths.insert({{"Sk", 141}, {"D", 40}});
  return "2x2x" + std::to_string(lengths["Sk"]) + "x4x2x" + std::to_string(lengths["D"]);
}

inline Case run(const FlashKernel& kernel, const Case& inputs) {
  Case filled = with_blank_outputs(inputs);
  kernel.run(attention_in(filled), filled.tensors.at("out"));
  return filled;
}

// The inputs, with the outputs that the reference gives for changed ones: a kernel misreads them.
inline Case misread(const Case& inputs, const std::function<void(Case&)>& change) {
  Case changed = inputs;
  for (auto& entry : changed.tensors) entry.second = clone(entry.second);
  change(changed);
  Case judged = inputs;
  for (const auto& [name, tensor] : reference(changed).tensors) {
    if (is_output(name)) judged.tensors[name] = tensor;
  }
  return judged;
}

// The cases of the probes whose kind starts with `kind`.
inline std::vector<Case> cases_of(const Request& request, const std::string& kind = "") {
  std::vector<Case> cases;
  for (const PlannedCase& planned : plan(request)) {
    if (planned.name.starts_with(request.kernel + '-' + kind)) cases.push_back(planned.make());
  }
  return cases;
}

inline bool fails(const Case& judged) {
  return verify(judged, Depth::verdict).status == Status::fail;
}

// The first of the cases on which a kernel fails.
inline std::optional<Case> first_failure(const std::vector<Case>& cases,
                                         const std::function<Case(const Case&)>& kernel) {
  for (const Case& inputs : cases) {
    if (Case filled = kernel(inputs); fails(filled)) return filled;
  }
  return std::nullopt;
}

inline std::optional<Case> first_failure(const std::vector<Case>& cases,
                                         const FlashKernel& kernel) {
  return first_failure(cases, [&](const Case& inputs) { return run(kernel, inputs); });
}

}  // namespace fp8check::testing
