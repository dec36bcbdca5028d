#include <fmt/format.h>

#include "core/contract.h"
#include "fast/parallel.h"
#include "run/case_runner.h"
#include "run/ledger.h"
#include "run/state.h"

namespace fp8check {
namespace {

Verdict unjudged(const Case& tried, const PluginError& error) {
  Verdict verdict;
  verdict.name = tried.name;
  verdict.kernel = tried.kernel;
  verdict.arch = tried.arch;
  const bool absent = error.status == FP8CHECK_NO_DEVICE || error.status == FP8CHECK_UNAVAILABLE;
  const bool optional = !tried.optional.empty();
  verdict.notes = {error.what()};
  if (error.is_refusal(optional)) {
    verdict.status = Status::skipped;
    if (error.detail == PluginError::Detail::for_another_gpu) {
      verdict.row.emplace().for_another_gpu = true;
    }
    if (!tried.probe.empty()) verdict.refused = {{tried.probe, error.what(), optional}};
  } else if (!absent) {
    verdict.status = Status::fail;
    verdict.failures = {{kCrash}};
    if (error.detail == PluginError::Detail::may_be_refusal) {
      verdict.notes.emplace_back("if it does not take this case, state its limits with supports=");
    }
  }
  if (optional && !absent) verdict.notes.push_back(tried.optional);
  return verdict;
}

}  // namespace

Verdict Subject::run(Case& inputs, const Supports& supports) {
  if (inputs.arch.empty()) inputs.arch = state_->arch;
  inputs = with_blank_outputs(inputs);
  Verdict verdict;
  try {
    if (inputs.arch != state_->arch) {
      throw PluginError(FP8CHECK_UNAVAILABLE, fmt::format("it is for {}, but the kernel runs on {}",
                                                          inputs.arch, state_->arch));
    }
    verdict = run_case(state_->buffers, state_->emulation.get(), state_->ran_on, inputs, supports);
    verdict.picked = state_->buffers.picked();
  } catch (const PluginError& error) {
    verdict = unjudged(inputs, error);
    std::erase_if(inputs.tensors, [](const auto& entry) { return is_output(entry.first); });
  }
  verdict.ran_on = state_->ran_on;
  return verdict;
}

Report check(const Request& request, Subject& subject) {
  Request complete = request;
  if (complete.arch.empty()) complete.arch = subject.arch();
  return Ledger(subject.new_report()).judge_all(plan(complete), complete, [&](Case& made) {
    return subject.run(made, request.supports);
  });
}

void set_threads(int threads) {
  if (threads < 0) throw Error("the number of threads cannot be negative");
  fast::limit_threads(threads);
}

}  // namespace fp8check
