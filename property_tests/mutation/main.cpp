// Runs each mutation of the built-in kernels through the checker, emulated, at the level `quick`.
// usage: mutation_test SITES HARMLESS [REGEX [KERNEL]...]
#include <fmt/format.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <regex>
#include <set>

#include "core/contract.h"
#include "fp8check/check.h"
#include "mutation/switch.h"

namespace fp8check {
namespace {

constexpr unsigned kSecondsToHang = 20;  // of CPU time, on one case
constexpr rlim_t kMostMemory = rlim_t{3} << 30;
// What is spent on killing a mutation. One that is listed as harmless gets the brief try.
constexpr int64_t kFullTry = 30'000'000'000, kBriefTry = 500'000'000;

struct Trial {
  PlannedCase planned;
  int64_t cost;
  int64_t order;
  mutation::Sites reached{};
};

struct Suite {
  Request request;
  bool sampled;  // only some dozens of its cheap cases are tried, with each kind among them
};

// Each operation on three archs. Then, at small shapes, each value of each key, some random
// contracts, and the few rare ones that have code of their own.
std::vector<Suite> suites() {
  constexpr int64_t kLongest = 300;
  constexpr int kRandomContracts = 12;
  const Names archs{"sm_90", "gfx942", "gfx950"};
  std::vector<Suite> all;
  const auto add_whole = [&](const std::string& kernel, const std::string& arch, const Keys& keys) {
    all.push_back({{kernel, arch, {}, keys, Level::quick, 1, {}, {}}, false});
  };
  Random random(1);
  for (const Operation* operation : all_operations()) {
    Supports small;
    for (const std::string& name : operation->dimensions()) small.dimensions[name].max = kLongest;
    const auto add = [&](const std::string& arch, const Keys& keys) {
      all.push_back({{operation->name(), arch, {}, keys, Level::quick, 1, {}, small}, true});
    };
    for (const std::string& arch : archs) add_whole(operation->name(), arch, {});
    const std::vector<Key> keys = operation->keys(find_arch("sm_90"));
    for (const Key& key : keys) {
      for (size_t i = key.optional ? 0 : 1; i < key.choices.size(); ++i)
        add("sm_90", {{key.name, key.choices[i]}});
      if (key.or_number) add("sm_90", {{key.name, "3"}});
    }
    for (int i = 0; i < kRandomContracts; ++i) {
      Keys drawn;
      for (const Key& key : keys) {
        if (random.below(3) == 0)
          drawn[key.name] = key.choices[random.below(std::ssize(key.choices))];
      }
      add(archs[i % archs.size()], drawn);
    }
    for (const Keys& rare : std::vector<Keys>{
             {{"bias", "true"}, {"bias_add", "after-round"}},
             {{"partials", "bf16"}, {"deterministic", "true"}},
             {{"window", "1"}},
             {{"window", "1"}, {"causal", "true"}},
             {{"k_starts", "true"}, {"window", "40"}, {"causal", "true"}},
             {{"dequantize", "bf16"}, {"p_dtype", "bf16"}, {"q_dtype", "bf16"}, {"prescale", "qk"}},
             {{"x_dtype", "e4m3fn"}, {"out_dtype", "e4m3fnuz"}},
             {{"out_dtype", "f16"}, {"saturate", "true"}},
             {{"out_dtype", "bf16"}, {"saturate", "true"}},
             {{"out_dtype", "f32"}, {"saturate", "true"}},
             {{"out_dtype", "f16"}, {"out_rounding", "toward-zero"}},
             {{"out_dtype", "e5m2"}, {"out_rounding", "toward-zero"}, {"saturate", "false"}},
             {{"out_dtype", "e4m3fn"}, {"out_rounding", "toward-zero"}, {"saturate", "false"}},
             {{"out_dtype", "e4m3fnuz"}, {"out_rounding", "toward-zero"}},
             {{"out_dtype", "e4m3fn"}, {"result_scaling", "divide"}},
             {{"recipe", "transformer-engine"}, {"x_dtype", "f32"}},
             {{"recipe", "torchao-rceil"}, {"x_dtype", "f32"}},
             {{"recipe", "mx-rceil"}, {"x_dtype", "f32"}},
             {{"recipe", "vllm-cuda"}, {"out_dtype", "e4m3fnuz"}},
             {{"quant", "none"}, {"dequantize", "bf16"}, {"bias", "true"}},
             {{"dequantize", "bf16"}, {"a_scale_per", "token"}, {"b_scale_per", "channel"}}}) {
      add("sm_90", rare);
    }
    add("gfx950", {{"scaled", "true"}});
    add("gfx1201", {{"p_dtype", "bf16"}});
  }
  // These have code that only one or two of their cases show, so none is left out.
  add_whole("blockscale", "gfx950",
            {{"scale_dtype", "e8m0"}, {"accumulate", "fast"}, {"block", "1x32"}});
  add_whole("quant-token", "sm_90", {{"recipe", "sglang-cuda"}});
  add_whole("mma", "gfx950", {{"scaled", "true"}});
  return all;
}

Status run(const PlannedCase& planned) {
  Case made = planned.make();
  return Subject::backend("emulated", made.arch).run(made).status;
}

// The cases that the kernels pass as they are. Cheap ones of many contracts come first.
std::vector<Trial> trials(const Names& kernels) {
  constexpr int64_t kCostliestVariant = 8'000'000;
  constexpr int64_t kCasesOfAVariant = 60;
  const std::regex from_the_shape("-[0-9].*");
  std::vector<Trial> all;
  Random random(1);
  for (const auto& [request, sampled] : suites()) {
    if (!kernels.empty() && std::ranges::count(kernels, request.kernel) == 0) continue;
    std::vector<PlannedCase> planned;
    try {
      planned = plan(request);
    } catch (const Error&) {
      continue;  // not a contract of this operation
    }
    const int64_t one_in = sampled ? std::ssize(planned) / kCasesOfAVariant + 1 : 1;
    std::set<std::string> kinds;
    for (const PlannedCase& one : planned) {
      const std::string kind = std::regex_replace(one.name, from_the_shape, "");
      if (random.below(one_in) != 0 && kinds.contains(kind)) continue;
      const Case made = one.make();
      int64_t cost = 500'000 + find_operation(made.kernel).multiply_adds(made);
      for (const auto& entry : made.tensors) cost += 30 * entry.second.size();
      if (sampled && cost > kCostliestVariant) continue;
      kinds.insert(kind);
      std::ranges::fill(mutation::reached, false);
      const Status status = run(one);
      if (status == Status::fail) throw Error(one.name + " fails with no mutation");
      if (status != Status::pass) continue;
      Trial& trial = all.emplace_back(one, cost, cost * (1 + random.below(std::ssize(planned))));
      for (size_t i = 0; i < mutation::kMostSites; ++i) trial.reached[i] = mutation::reached[i];
    }
  }
  std::ranges::stable_sort(all, {}, &Trial::order);
  return all;
}

// Whether a case fails, crashes or hangs. Such a case is moved to the front, for the next mutation.
bool is_killed(int site, std::vector<Trial>& all, int64_t budget) {
  static auto& running = *static_cast<int64_t*>(
      mmap(nullptr, sizeof(int64_t), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0));
  std::fflush(stdout);
  const pid_t child = fork();
  if (child < 0) throw Error("cannot start a process");
  if (child == 0) {
    mutation::chosen = site;
    close(STDERR_FILENO);
    const rlimit memory{kMostMemory, kMostMemory}, none{};
    setrlimit(RLIMIT_AS, &memory);
    setrlimit(RLIMIT_CORE, &none);
    for (running = 0; running < std::ssize(all) && budget > 0; ++running) {
      if (!all[running].reached[site]) continue;
      const itimerval limit{{}, {kSecondsToHang, 0}};
      setitimer(ITIMER_VIRTUAL, &limit, nullptr);
      if (run(all[running].planned) == Status::fail) _exit(1);
      budget -= all[running].cost;
    }
    _exit(0);
  }
  int status = 0;
  waitpid(child, &status, 0);
  if (status != 0) std::rotate(all.begin(), all.begin() + running, all.begin() + running + 1);
  return status != 0;
}

Names lines_of(const char* path) {
  std::ifstream file(path);
  if (!file) throw Error(fmt::format("cannot read {}", path));
  Names lines;
  for (std::string line; std::getline(file, line);) {
    if (!line.empty() && line.front() != '#') lines.push_back(line);
  }
  return lines;
}

int mutate(const Names& sites, const Names& harmless, const std::string& only,
           const Names& kernels) {
  if (sites.size() > mutation::kMostSites) throw Error("there are too many mutations");
  set_threads(1);  // or fork() would not do
  std::vector<Trial> all = trials(kernels);
  fmt::print("{} mutations, and {} cases\n", sites.size(), all.size());
  int killed = 0, excused = 0, wrong = 0;
  const auto complain = [&](const std::string& what, const std::string& site) {
    fmt::print("{}: {}\n", what, site);
    ++wrong;
  };
  for (const std::string& site : harmless) {
    if (std::ranges::count(sites, site) == 0) complain("listed, but gone", site);
  }
  for (int i = 0; i < std::ssize(sites); ++i) {
    if (!std::regex_search(sites[i], std::regex(only))) continue;
    const bool listed = std::ranges::count(harmless, sites[i]) > 0;
    const bool reached = std::ranges::any_of(all, [&](const Trial& one) { return one.reached[i]; });
    const bool dies = reached && is_killed(i, all, listed ? kBriefTry : kFullTry);
    (dies ? killed : excused) += dies || listed ? 1 : 0;
    if (dies && listed) complain("listed, but killed by " + all.front().planned.name, sites[i]);
    if (!dies && !listed) complain(reached ? "survived" : "never reached", sites[i]);
  }
  fmt::print("{} mutations killed, {} harmless, {} unexplained\n", killed, excused, wrong);
  return wrong == 0 && killed > 0 ? 0 : 1;
}

}  // namespace
}  // namespace fp8check

int main(int argc, char** argv) {
  if (argc < 3) return 2;
  return fp8check::mutate(fp8check::lines_of(argv[1]), fp8check::lines_of(argv[2]),
                          argc > 3 ? argv[3] : "", {argv + std::min(argc, 4), argv + argc});
}
