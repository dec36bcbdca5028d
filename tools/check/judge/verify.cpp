#include "judge/verify.h"

#include <fmt/format.h>

#include "contract.h"
#include "fp8check/check.h"
#include "judge/diagnosis.h"
#include "judge/where.h"
#include "plan.h"
#include "probe/profile.h"

namespace fp8check {

Verdict verify(const Case& judged) { return verify(judged, Depth::diagnosis); }

Verdict verify(const Case& judged, Depth depth) {
  const Case complete = with_complete_contract(judged);
  const Operation& operation = find_operation(complete.kernel);
  const auto outputs = operation.outputs(complete);
  Names names;
  for (const auto& entry : outputs) names.push_back(entry.first);
  size_t present = 0;
  for (const auto& entry : complete.tensors) {
    if (!is_output(entry.first)) continue;
    find_name("output tensor", entry.first, names);
    ++present;
  }

  Verdict verdict;
  if (present == 0) {
    verdict.notes = {fmt::format("it holds no output: fill in '{}'", fmt::join(names, "', '"))};
  } else {
    for (const auto& [name, spec] : outputs) {
      expect_tensor(complete, name, {spec.dtype}, spec.shape, "for these inputs");
    }
    verdict = operation.judge(complete);
    allow_for_weak_unit(complete, verdict);
    verdict.multiply_adds = operation.multiply_adds(complete);
    verdict.shape = operation.lengths(complete);
    fit_maps(complete, verdict);
    if (verdict.status == Status::fail && depth == Depth::diagnosis) {
      operation.diagnose(complete, verdict);
      diagnose_blanks(complete, verdict);
      locate(complete, verdict);
    }
    condense(verdict);
  }
  const bool explained = verdict.status == Status::fail && depth == Depth::diagnosis;
  if ((explained || present == 0) && complete.notes.contains(kOptionalNote)) {
    verdict.notes.push_back(complete.notes.at(kOptionalNote));
  }
  verdict.name = complete.name;
  verdict.kernel = complete.kernel;
  verdict.arch = complete.arch;
  return verdict;
}

Case reference(const Case& inputs) {
  Case filled = with_blank_outputs(inputs);
  filled.notes["source"] = "fp8check reference: " + find_operation(filled.kernel).reference(filled);
  filled.notes.erase("device");
  return filled;
}

}  // namespace fp8check
