// Where a kernel under test lives: in a library, a worker, a Python interpreter or the emulation.
#pragma once

#include <filesystem>
#include <functional>
#include <memory>

#include "fp8check/case.h"
#include "fp8check/plugin.h"
#include "fp8check/report.h"

namespace fp8check {

// What is known of a kernel once it is loaded.
struct KernelFacts {
  Keys versions;
  SourceFiles sources;
  Keys placement{};  // of a Python function: the "framework" and "device" of its arrays
  // Of an adapter: the paths of the tuning tables that its library has for this GPU and kernel.
  std::vector<std::string> tables{};
  std::vector<std::string> warnings{};  // for the report
  bool is_emulated = false;
  // Of an adapter whose plan keeps to narrower limits: those that hold for the rows of its tables.
  Keys table_limits{};
  // Of an adapter whose contract depends on the shape: see run/picked_keys.h. It calls the host.
  std::function<Keys(const Case& contract, const Shape& shape)> keys_at{};
};

// How a Python function is called. No other kernel is told of this.
struct CallMode {
  enum Kind : uint8_t {
    plain,
    observed,  // as `plain`, and the host fills in its Observation
    forced,    // with `config`, in place of the one that its autotuner would choose
    captured,  // into a CUDA or HIP graph, so the outputs mean nothing
    replayed,  // from that graph, on the same buffers
    asked      // with no tensors, for its keys at the lengths in `config`; both are "A=1 B=2"
  };
  Kind kind = plain;
  std::string config{};

  [[nodiscard]] bool observes() const { return kind == observed || kind == forced; }
};

// A config of an autotuner that survived its pruning in a call.
struct TunedConfig {
  std::string name;    // such as "BM=64 BK=256 of gemm_kernel"
  std::string kernel;  // such as "gemm_kernel"
  bool was_chosen = false;
};

// What a host saw of a call, even one that ended with an error.
struct Observation {
  std::string path;  // empty if it is unknown, or if a forced config did not compile
  std::vector<TunedConfig> configs{};
  bool may_capture = false;
};

class KernelHost {
 public:
  KernelHost() = default;
  virtual ~KernelHost() = default;
  KernelHost(const KernelHost&) = delete;
  KernelHost& operator=(const KernelHost&) = delete;

  // It must not outlive this host.
  virtual fp8check_plugin plugin() = 0;

  virtual KernelFacts facts() { return {}; }

  // Called before each case. Returns another host that is to run it and all later ones, or null.
  virtual std::shared_ptr<KernelHost> prepare(const Case& /*next*/) { return nullptr; }

  // In a worker, these two are asked after a call: whether facts() has changed since it was last
  // read, and whether the process can go on after this status. An error may have ruined a GPU's
  // context.
  virtual bool has_new_facts() { return false; }
  virtual bool survives(fp8check_status status) { return status == FP8CHECK_UNSUPPORTED; }

  CallMode mode;            // of the next calls
  Observation observation;  // of the last call, if its mode observes
};

// A plug-in's shared library, in this process. Both throw Error. The library stays loaded: GPU
// runtimes do not survive being unloaded.
const fp8check_plugin& load_plugin(const std::filesystem::path& library);
void check_complete(const fp8check_plugin& plugin);

// The main function of a library's worker.
void serve_library(const std::filesystem::path& library);

}  // namespace fp8check
