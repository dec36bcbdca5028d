#include "selftest/selftest.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "core/plan.h"
#include "core/supports.h"
#include "fast/parallel.h"
#include "faults/diagnosis.h"
#include "io/checksum.h"
#include "run/check_run.h"
#include "run/verify.h"

namespace fp8check {
namespace {

constexpr int kEnoughFailures = 6;  // of one mutant, to rank its diagnoses
constexpr int64_t kCasesOfOneRightKernel = 4;

bool is_realistic(const Case& made) { return made.probe == "realistic"; }

std::vector<PlannedCase> plan_quick(Request request, uint64_t seed) {
  request.level = Level::quick;
  request.seed = seed;
  return listed_cases(request);
}

// Which baselines reject `got`, taking `expected` for the truth. DeepGEMM's tests ask for a
// similarity within 10^-3 of one. aiter's checkAllclose has rtol and atol of 10^-2, and lets 5% of
// the elements exceed them.
Rejections baselines_reject(Case got, const Case& expected) {
  constexpr double kMostDissimilar = 1e-3;
  constexpr double kTolerance = 1e-2;
  constexpr double kAllowance = 0.05;
  find_operation(got.kernel).reset_padding(got);
  Rejections rejected{};
  for (const auto& [name, truth] : expected.tensors) {
    if (!is_output(name)) continue;
    const Tensor& output = got.tensors.at(name);
    double dot = 0, own_squares = 0, true_squares = 0, far = 0;
    for (int64_t i = 0; i < truth.size(); ++i) {
      const double x = output.value(i);
      const double y = truth.value(i);
      if (!std::isfinite(y)) continue;  // padding
      dot += x * y;
      own_squares += x * x;
      true_squares += y * y;
      far += std::abs(x - y) <= kTolerance * (1 + std::abs(y)) ? 0 : 1;
    }
    rejected[0] |=
        true_squares > 0 && !(1 - dot / std::sqrt(own_squares * true_squares) <= kMostDissimilar);
    rejected[1] |= far > 0;
    rejected[2] |= far > kAllowance * static_cast<double>(truth.size());
  }
  return rejected;
}

// The cases of one request, from the smallest up, and the reference's answers to the realistic.
struct Suite {
  std::vector<Case> cases;
  std::map<std::string, Case> answers;

  Suite(const Request& request, uint64_t seed) {
    for (const PlannedCase& planned : plan_quick(request, seed)) cases.push_back(planned.make());
    const Operation& operation = find_operation(request.kernel);
    std::ranges::stable_sort(cases, {}, [&](const Case& made) {
      return operation.multiply_adds(made) + tensor_of(made, operation.inputs().front()).size();
    });
    for (const Case& made : cases) {
      if (is_realistic(made)) answers[made.name] = reference(made);
    }
  }
};

MutantScore score_one(const Mutant& mutant, const Suite& suite) {
  MutantScore result;
  int failures = 0;
  const auto judge = [&](size_t i) -> std::optional<Verdict> {
    const Case& made = suite.cases[i];
    const bool judges = failures < kEnoughFailures;
    const auto answer = suite.answers.find(made.name);
    const bool compares =
        answer != suite.answers.end() && std::ranges::count(result.rejected, false) > 0;
    if (!judges && !compares) return std::nullopt;
    Case filled = with_blank_outputs(made);
    if (compares || !mutant.on_buffers) mutant.kernel.run(filled);
    if (compares) {
      std::ranges::transform(result.rejected, baselines_reject(filled, answer->second),
                             result.rejected.begin(), std::logical_or());
    }
    if (!judges) return std::nullopt;
    Verdict verdict = mutant.on_buffers ? mutant.on_buffers(filled) : verify(filled);
    failures += verdict.status == Status::fail ? 1 : 0;
    return verdict;
  };
  const Report report = CheckRun({}).judge_each(suite.cases.size(), Suites::shared, judge);
  result.caught = report.status() == Status::fail;
  result.diagnosis = likeliest_faults(report);
  for (const Verdict& verdict : report.cases) {
    Names others = verdict.confirmed;
    std::erase(others, name_of(mutant.kind));
    if (others.empty()) continue;
    result.wrong_confirmations.push_back(
        fmt::format("{} in {}", fmt::join(others, " and "), verdict.name));
  }
  return result;
}

// Up to `wanted` cases of one right kernel.
RightKernelScore score_kernel(const CpuKernel& kernel, int64_t wanted, Random random) {
  const uint64_t seed = random.bits();
  std::vector<PlannedCase> planned = plan_quick(kernel.request, seed);
  RightKernelScore result;
  const auto judge = [&](size_t) -> std::optional<Verdict> {
    if (result.cases == wanted) return std::nullopt;
    const auto drawn = planned.begin() + random.below(std::ssize(planned));
    Case filled = with_blank_outputs(drawn->make());
    planned.erase(drawn);
    kernel.run(filled);
    if (is_realistic(filled)) {
      ++result.realistic;
      std::ranges::transform(result.rejected, baselines_reject(filled, reference(filled)),
                             result.rejected.begin(), std::plus());
    }
    Verdict verdict = verify(filled);
    result.cases += verdict.status == Status::skipped ? 0 : 1;
    return verdict;
  };
  for (const Verdict& verdict :
       CheckRun({}).judge_each(planned.size(), Suites::shared, judge).cases) {
    if (verdict.status == Status::pass || verdict.status == Status::skipped) continue;
    Report alone;
    alone.cases = {verdict};
    result.false_alarms.push_back(fmt::format("{}, with {} --level quick --seed {}\n{}",
                                              kernel.description, flags_of(kernel.request), seed,
                                              alone.to_text(true)));
  }
  return result;
}

}  // namespace

std::string flags_of(const Request& request) {
  std::string text = fmt::format("--kernel {} --arch {}", request.kernel, request.arch);
  for (const std::string& shape : request.shapes) text += " --shape " + shape;
  for (const auto& [key, value] : request.keys) text += fmt::format(" --set {}={}", key, value);
  for (const auto& [name, limit] : limits_of(request.supports)) {
    text += fmt::format(" --supports {}={}", name, limit);
  }
  return text;
}

void RightKernelScore::add(const RightKernelScore& part) {
  cases += part.cases;
  realistic += part.realistic;
  std::ranges::copy(part.false_alarms, std::back_inserter(false_alarms));
  std::ranges::transform(rejected, part.rejected, rejected.begin(), std::plus());
}

std::vector<Mutant> mutants_of(const Operation& operation) {
  std::vector<Mutant> mutants = operation.faults().mutants(operation);
  for (Mutant& mutant : memory_mutants(operation)) mutants.push_back(std::move(mutant));
  return mutants;
}

std::vector<MutantScore> score(const std::vector<Mutant>& mutants, uint64_t seed,
                               const std::function<void(size_t)>& progress) {
  std::map<std::string, std::vector<size_t>> by_request;
  for (size_t i = 0; i < mutants.size(); ++i) {
    by_request[flags_of(mutants[i].kernel.request)].push_back(i);
  }
  std::vector<MutantScore> scores(mutants.size());
  size_t done = 0;
  for (const auto& entry : by_request) {
    const std::vector<size_t>& group = entry.second;
    if (progress) progress(std::exchange(done, done + group.size()));
    const Suite suite(mutants[group.front()].kernel.request, seed);
    fast::parallel_for(std::ssize(group),
                       [&](int64_t i) { scores[group[i]] = score_one(mutants[group[i]], suite); });
  }
  return scores;
}

RightKernelScore score_right_kernels(const Operation& operation, int64_t cases, uint64_t seed) {
  const Random random = Random(seed).fork(checksum(operation.name()));
  RightKernelScore total;
  for (int64_t first = 0; total.cases < cases;) {
    const int64_t wanted = cases - total.cases;
    std::vector<RightKernelScore> parts((wanted - 1) / kCasesOfOneRightKernel + 1);
    fast::parallel_for(std::ssize(parts), [&](int64_t i) {
      const Random own = random.fork(first + i);
      const CpuKernel kernel = operation.faults().right_kernel(operation, own.fork(0));
      const int64_t left = wanted - i * kCasesOfOneRightKernel;
      parts[i] = score_kernel(kernel, std::min(left, kCasesOfOneRightKernel), own.fork(1));
    });
    first += std::ssize(parts);
    for (const RightKernelScore& part : parts) total.add(part);
    if (total.cases == 0) break;  // it has no right kernel
  }
  return total;
}

}  // namespace fp8check
