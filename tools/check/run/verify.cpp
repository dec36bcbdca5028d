#include "run/verify.h"

#include <fmt/format.h>

#include "core/contract.h"
#include "faults/diagnosis.h"
#include "faults/model.h"
#include "fp8check/check.h"
#include "identify/profile.h"
#include "io/file.h"
#include "judge/locate.h"

namespace fp8check {
namespace {

constexpr std::string_view kReferenceSource = "fp8check reference";

// Outputs that are right for other inputs than gen's say nothing about gen's case.
void demand_generated_inputs(const Case& judged, const Generated& generated, Verdict& verdict) {
  Names changed;
  for (const auto& [name, written] : generated.checksums) {
    const auto now = judged.tensors.find(name);
    if (now == judged.tensors.end() || checksum_of(now->second.contiguous()) != written) {
      changed.push_back(name);
    }
  }
  if (changed.empty()) return;
  if (verdict.status != Status::fail) verdict.status = Status::not_run;
  verdict.notes.push_back(fmt::format(
      "the bytes of '{}' are not those that `gen` wrote: the kernel, or the program around it, "
      "changed them. If that is meant, remove note_gen from the file's metadata",
      fmt::join(changed, "', '")));
}

}  // namespace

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
    verdict.contract = complete.keys;
    if (!complete.probe.empty()) verdict.probes = {complete.probe};
    fit_maps(complete, verdict);
    if (verdict.status == Status::fail && depth == Depth::diagnosis) {
      operation.faults().diagnose(complete, verdict);
      diagnose_blanks(complete, verdict);
      locate(complete, verdict);
    }
    condense(verdict);
  }
  const bool explained = verdict.status == Status::fail && depth == Depth::diagnosis;
  if ((explained || present == 0) && !complete.optional.empty()) {
    verdict.notes.push_back(complete.optional);
  }
  if (judged.generated) demand_generated_inputs(judged, *judged.generated, verdict);
  verdict.name = complete.name;
  verdict.kernel = complete.kernel;
  verdict.arch = complete.arch;
  return verdict;
}

Case reference(const Case& inputs) {
  Case filled = with_blank_outputs(inputs);
  filled.notes["source"] =
      fmt::format("{}: {}", kReferenceSource, find_operation(filled.kernel).reference(filled));
  filled.notes.erase("device");
  return filled;
}

bool is_from_reference(const Case& filled) {
  const auto source = filled.notes.find("source");
  return source != filled.notes.end() && source->second.starts_with(kReferenceSource);
}

}  // namespace fp8check
