// The command `selftest`: scores every operation, and prints the table.
#include "selftest/selftest.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <set>

#include "commands.h"
#include "run/progress.h"
#include "selftest/shape_triggers.h"

namespace fp8check::cli {
namespace {

constexpr int64_t kLeastPercentNamed = 90;
constexpr int64_t kShapeTriggers = 2000;  // for each operation
constexpr int64_t kShapeMutants = 8;
constexpr int64_t kLeastPercentReached = 99;

struct Row {
  int64_t mutants = 0, caught = 0, missed = 0, named = 0, wrong_confirmations = 0;
  std::array<int64_t, kBaselines.size()> rejected{};

  void add(const Mutant& mutant, const MutantScore& scored) {
    ++mutants;
    caught += scored.caught ? 1 : 0;
    missed += scored.caught || !mutant.not_caught.empty() ? 0 : 1;
    named += !scored.diagnosis.empty() && scored.diagnosis.front() == name_of(mutant.kind) ? 1 : 0;
    wrong_confirmations += std::ssize(scored.wrong_confirmations);
    std::ranges::transform(rejected, scored.rejected, rejected.begin(), std::plus());
  }
  void print(const std::string& title) const {
    fmt::print("{:<28} {:>7} {:>7} {:>7}  {:>12}\n", title, mutants, caught, named,
               fmt::join(rejected, " "));
  }
};

void print_exception(const Mutant& mutant, const MutantScore& scored) {
  const CpuKernel& kernel = mutant.kernel;
  const std::string title =
      fmt::format("{} ({}), with {}", mutant.id, kernel.description, flags_of(kernel.request));
  if (!mutant.not_caught.empty()) {
    fmt::print("{}: {}: {}\n", scored.caught ? "caught, though listed as not caught" : "not caught",
               title, mutant.not_caught);
  } else if (!scored.caught) {
    fmt::print("MISSED {}\n", title);
  } else if (scored.diagnosis.empty()) {
    fmt::print("not named: {}\n", title);
  } else if (scored.diagnosis.front() != name_of(mutant.kind)) {
    fmt::print("taken for {}: {}\n", scored.diagnosis.front(), title);
  }
  for (const std::string& wrong : scored.wrong_confirmations) {
    fmt::print("WRONGLY CONFIRMED {}, of {}\n", wrong, title);
  }
}

// The mutants of each operation, or only those of some kinds.
std::vector<std::vector<Mutant>> chosen_mutants(const std::vector<const Operation*>& operations,
                                                const Names& kinds) {
  std::vector<std::vector<Mutant>> chosen;
  std::set<std::string> known;
  for (const Operation* operation : operations) {
    std::erase_if(chosen.emplace_back(mutants_of(*operation)), [&](const Mutant& mutant) {
      known.insert(name_of(mutant.kind));
      return !kinds.empty() && std::ranges::count(kinds, name_of(mutant.kind)) == 0;
    });
  }
  for (const std::string& kind : kinds) find_name("fault", kind, {known.begin(), known.end()});
  return chosen;
}

// Prints what the plans of `standard` reach, and returns whether that is enough.
bool reaches_enough(const std::vector<const Operation*>& operations, uint64_t seed) {
  constexpr const char* kRow = "{:<28} {:>8} {:>8} {:>12} {:>8} {:>7}\n";
  fmt::print("\n");
  fmt::print(kRow, "faults at some shapes", "tried", "reached", "fixed shapes", "mutants",
             "caught");
  bool enough = true;
  Progress progress;
  size_t done = 0;
  for (const Operation* operation : operations) {
    progress.show(done++, operations.size(), operation->name() + ", faults at some shapes");
    Request request = request_of(operation->name(), "sm_90");
    request.level = Level::standard;
    request.seed = seed;
    const ReachScore score = score_reach(request, kShapeTriggers, kShapeMutants);
    progress.clear();
    const int64_t reached = score.triggers - std::ssize(score.not_reached);
    fmt::print(kRow, operation->name(), score.triggers, reached, score.reached_by_lists,
               score.mutants, score.mutants - std::ssize(score.not_caught));
    for (const std::string& mutant : score.not_caught) fmt::print("MISSED {}\n", mutant);
    enough = enough && score.not_caught.empty() &&
             100 * reached >= kLeastPercentReached * score.triggers;
  }
  return enough;
}

}  // namespace

int selftest(const Options& options) {
  const std::string& kernel = options.request.kernel;
  const auto operations = kernel.empty() ? all_operations() : std::vector{&find_operation(kernel)};
  const auto mutants = chosen_mutants(operations, options.only);
  const int64_t count = std::ssize(operations);

  std::map<std::string, Row> by_kind;
  Row all;
  RightKernelScore right;
  Progress progress;
  for (int64_t i = 0; i < count; ++i) {
    const std::string& name = operations[i]->name();
    const std::vector<MutantScore> scores =
        score(mutants[i], options.request.seed, [&](size_t done) {
          progress.show(i, count,
                        fmt::format("{}, mutant {} of {}", name, done + 1, mutants[i].size()));
        });
    progress.show(i, count, name + ", right kernels");
    const RightKernelScore own = score_right_kernels(
        *operations[i], (options.legal_cases + i) / count, options.request.seed);
    progress.clear();
    for (size_t j = 0; j < scores.size(); ++j) {
      const Mutant& mutant = mutants[i][j];
      by_kind[name_of(mutant.kind)].add(mutant, scores[j]);
      all.add(mutant, scores[j]);
      print_exception(mutant, scores[j]);
    }
    for (const std::string& alarm : own.false_alarms) fmt::print("FALSE ALARM {}", alarm);
    right.add(own);
    std::fflush(stdout);
  }

  fmt::print(
      "\nA mutant is a kernel with one fault. It is named if the diagnosis puts that fault first.\n"
      "The last columns count the mutants that three common tolerance tests catch.\n");
  fmt::print("\n{:<28} {:>7} {:>7} {:>7}  {:>12}\n", "fault", "mutants", "caught", "named",
             fmt::join(kBaselines, " "));
  for (const auto& [kind, row] : by_kind) row.print(kind);
  all.print("all");
  fmt::print("\nfalse alarms: {} in {} cases of right kernels\n", right.false_alarms.size(),
             right.cases);
  for (size_t i = 0; i < kBaselines.size() && right.realistic > 0; ++i) {
    fmt::print("  {}: {} in the {} realistic ones\n", kBaselines[i], right.rejected[i],
               right.realistic);
  }
  const bool reaches = !options.only.empty() || reaches_enough(operations, options.request.seed);
  const bool passed = reaches && right.cases >= options.legal_cases && all.missed == 0 &&
                      right.false_alarms.empty() && all.wrong_confirmations == 0 &&
                      100 * all.named >= kLeastPercentNamed * all.mutants;
  fmt::print(
      "{}: of {} mutants, {} were caught and {} named first; {} wrong confirmations; "
      "{} false alarms; seed {}\n",
      passed ? "PASS" : "FAIL", all.mutants, all.caught, all.named, all.wrong_confirmations,
      right.false_alarms.size(), options.request.seed);
  return passed ? 0 : 1;
}

}  // namespace fp8check::cli
