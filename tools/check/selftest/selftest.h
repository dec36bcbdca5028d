// Scoring the checker on kernels that are known to be wrong, and on some known to be right.
#pragma once

#include "faults/model.h"
#include "fp8check/plugin.h"

namespace fp8check {

// The criteria that kernels are merged on today, each applied to the realistic cases alone.
constexpr std::array kBaselines{"cosine", "allclose", "5% allowance"};
using Rejections = std::array<bool, kBaselines.size()>;

// Every mutant of an operation. Each may be scored once.
std::vector<Mutant> mutants_of(const Operation& operation);

// Those among them whose arithmetic is right, but whose use of memory is not.
std::vector<Mutant> memory_mutants(const Operation& operation);

// Faults that a kernel can have at any shape, for a trigger on shapes to switch on.
std::vector<Mutant> indexing_mutants(const Operation& operation, const std::string& arch);

// A call as a case, whose tensors are views of host memory.
Case views_of(const fp8check_call& call);

// The request as the command's flags.
std::string flags_of(const Request& request);

struct MutantScore {
  bool caught = false;
  Names diagnosis;  // the likeliest first
  Rejections rejected{};
  // Each failing case that confirms another kind than the mutant's, even beside its own.
  Names wrong_confirmations;
};

// Runs each mutant on the cases of its request at the level `quick`, from the smallest up, until
// a few have failed. `progress` hears now and then how many have been scored.
std::vector<MutantScore> score(const std::vector<Mutant>& mutants, uint64_t seed,
                               const std::function<void(size_t done)>& progress = {});

struct RightKernelScore {
  int64_t cases = 0;
  Names false_alarms;  // each a description, with the report
  int64_t realistic = 0;
  std::array<int64_t, kBaselines.size()> rejected{};

  void add(const RightKernelScore& part);
};

// Judges `cases` outputs of the operation's right kernels. A skipped case does not count.
RightKernelScore score_right_kernels(const Operation& operation, int64_t cases, uint64_t seed);

}  // namespace fp8check
