#include "run/verify.h"

#include <fmt/format.h>

#include <algorithm>

#include "core/contract.h"
#include "core/profile.h"
#include "core/tensor_forms.h"
#include "faults/diagnosis.h"
#include "faults/model.h"
#include "fp8check/check.h"
#include "io/file.h"
#include "judge/comparison.h"
#include "judge/locate.h"
#include "units/parametric_unit.h"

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

bool is_weak(const Unit& unit) { return unit.probed && !bounds_hold_for(as_parametric(unit)); }

bool may_use_weak_unit(const Case& judged, const Operation& operation) {
  const UnitUse use = operation.signature_for(judged).units;
  if (use == UnitUse::replayed) return std::ranges::any_of(units_of(judged), is_weak);
  const Arch& arch = arch_of(judged);
  const auto too_narrow = [&](const Unit& unit) {
    return is_weak(unit) || (unit.probed && is_narrow(unit) && use == UnitUse::wide_halves);
  };
  return use != UnitUse::none && operation.multiply_adds(judged) > 0 &&
         (std::ranges::any_of(arch.fp8_units(), is_weak) ||
          std::ranges::any_of(arch.half_units(), too_narrow));
}

// A profile's unit may lose more than probes and bounds allow for. A failure that it could explain
// becomes a pass if the unit gives every bit, and is otherwise not judged.
void allow_for_weak_unit(const Case& judged, Verdict& verdict) {
  // A schedule in a failure is an illegal one that gave every bit.
  if (!judged.profile || verdict.status != Status::fail || verdict.method == Method::replay ||
      !verdict.schedule.empty()) {
    return;
  }
  const Operation& operation = find_operation(judged.kernel);
  if (!may_use_weak_unit(judged, operation)) return;
  if (operation.is_matrix_product()) {
    const Case expected = reference(judged);
    const Tensor& codes = expected.tensors.at("out");
    Comparison comparison("out", judged.tensors.at("out"));
    for (int64_t i = 0; i < codes.size(); ++i)
      comparison.add(i, {static_cast<uint32_t>(codes.code(i))});
    if (comparison.wrong() == 0) {
      verdict = comparison.verdict(Method::replay);
      verdict.unit = default_unit(judged).name;
      verdict.schedule = verdict.unit + ": the default schedule";
      verdict.evidence = name_of(Evidence::measured);
      return;
    }
    // Where the unit loses nothing of an exact sum, it is not to blame.
    if (verdict.method == Method::exact && operation.judge(expected).status != Status::fail) return;
  }
  verdict = {};
  verdict.status = Status::not_run;
  verdict.notes = {
      "it cannot be judged: no schedule replays it, and it misses error bounds that do not hold "
      "for the profile's tensor core"};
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
      expect_tensor(complete, name, {spec.dtype}, spec.shape, " for these inputs");
    }
    verdict = operation.judge(complete);
    allow_for_weak_unit(complete, verdict);
    const CaseSize size = operation.size_of_case(complete);
    verdict.multiply_adds = size.multiply_adds;
    verdict.shape = size.lengths;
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
  restore_given_shapes(inputs, filled);
  return filled;
}

bool is_from_reference(const Case& filled) {
  const auto source = filled.notes.find("source");
  return source != filled.notes.end() && source->second.starts_with(kReferenceSource);
}

}  // namespace fp8check
