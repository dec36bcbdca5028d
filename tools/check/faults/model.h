// An operation's wrong and right kernels, and its diagnosis, made from a few tables.
#pragma once

#include "core/contract.h"
#include "faults/trigger.h"

namespace fp8check {

// A kernel on the CPU for the self-test, and what it is tested with.
struct CpuKernel {
  std::string description;
  Request request;
  RunKernel run;
};

struct Mutant {
  FaultKind kind;
  std::string id;       // its fault's
  std::string trigger;  // its trigger's id; empty if the fault is always on
  CpuKernel kernel;
  std::string not_caught{};  // why the probes miss it, if they are known to
  // For a fault of memory or state: runs a case on the checker's buffers, and leaves the outputs in
  // it. Otherwise `kernel.run` is judged as a file would be.
  std::function<Verdict(Case&)> on_buffers{};
};

struct Exclusion {
  enum class Why : uint8_t {
    equivalent,  // the kernel is right under this contract, so it is no mutant
    not_caught,  // it is wrong, and runs as a mutant, but a miss does not fail the self-test
    not_caught_if_triggered  // the same, but the form that is always on must be caught
  };
  Why why;
  Names faults;  // as in MutantConfig::only
  std::string reason;
};

// A request, and the faults that get mutants under it. To name a fault that it lacks is an Error.
struct MutantConfig {
  // The mutants of each fault. Its id picks one of the triggers that can show it, if any can.
  enum class Forms : uint8_t { plain_and_triggered, triggered, plain_and_each_trigger };

  std::string arch;
  Keys keys{};
  std::vector<Shape> shapes{};  // if not those of the level `quick`
  Names only{};                 // as FaultInfo::is_named_by() takes them; if empty, all
  std::vector<Exclusion> except{};
  std::vector<Trigger> triggers{};
  Forms forms = Forms::plain_and_triggered;
  std::string recipe{};  // the one that a quantizer follows, if `keys` declare none
};

// What decides which faults can arise.
struct FaultSite {
  const Case& contract;
  Shape shape{};         // the failed case's, or the last of a config's; it may be empty
  std::string recipe{};  // a config's
};

// The default contract at the shapes of `quick`, with each fault everywhere and in one tile.
std::vector<MutantConfig> default_configs(const std::string& operation);

// What Operation::faults() gives. fault_model() makes one.
struct FaultModel {
  std::function<std::vector<FaultyKernel>(const FaultSite&)> faulty_kernels;
  std::vector<MutantConfig> (*configs)(const std::string& operation);
  // A right kernel with a random arch, contract and schedule.
  std::function<CpuKernel(const Operation&, Random)> right_kernel;
  // Adds to the `diagnosis`, `confirmed` and `notes` of a failure. Its maps still have one cell for
  // each element. `where` takes what they cannot show, such as a block of K or a page.
  std::function<void(const Case& failed, Verdict&)> diagnose;

  // Throws Error for a mistake in the tables.
  [[nodiscard]] std::vector<Mutant> mutants(const Operation& operation) const;
};

template <class Kernel>
Kernel plain_kernel(const FaultSite& /*site*/, Needs /*needs*/, Random /*random*/) {
  return {};
}

// A Kernel has `void run(Case& filled) const`. Only `faults` has no default.
template <class Kernel>
struct FaultTables {
  Faults<Kernel> (*faults)(const FaultSite&);
  std::vector<MutantConfig> (*configs)(const std::string& operation) = default_configs;
  // A right kernel, for a fault with these needs to be put into. It may take random freedoms.
  Kernel (*base)(const FaultSite&, Needs, Random) = plain_kernel<Kernel>;
  // By default, `base` under a request that draw_request() gives.
  CpuKernel (*right_kernel)(const Operation&, Random) = nullptr;
  // By default, diagnose_by_running() with every fault.
  void (*diagnose)(const Case& failed, Verdict&) = nullptr;
};

template <class Kernel>
RunKernel runner_of(Kernel kernel) {
  return [kernel = std::move(kernel)](Case& filled) { kernel.run(filled); };
}

// The parts of fault_model() that are the same for every Kernel.
Random random_for(const FaultInfo& fault);
FaultModel with_defaults(FaultModel model,
                         const std::function<RunKernel(const FaultSite&, Random)>& base);

template <class Kernel>
FaultModel fault_model(const FaultTables<Kernel>& tables) {
  const auto faulty_kernels = [tables](const FaultSite& site) {
    std::vector<FaultyKernel> all;
    for (const Fault<Kernel>& fault : tables.faults(site)) {
      const Kernel right = tables.base(site, fault.needs, random_for(fault));
      all.push_back({fault, runner_of(fault.applied_to(right)), runner_of(right)});
    }
    return all;
  };
  return with_defaults({faulty_kernels, tables.configs, tables.right_kernel, tables.diagnose},
                       [base = tables.base](const FaultSite& site, Random random) {
                         return runner_of(base(site, 0, random));
                       });
}

// At the level `quick`.
Request request_of(const std::string& operation, const std::string& arch, const Keys& keys = {},
                   const std::vector<Shape>& shapes = {});

// A random arch and contract. One key in `one_in` gets a random value, if the others allow it.
Request draw_request(const Operation& operation, Random& random, int64_t one_in = 3);

// A small and mostly ragged matrix, whose rows are sometimes long.
Shape draw_matrix_shape(Random& random, int most_rows = 20, int64_t column_multiple = 1);

}  // namespace fp8check
