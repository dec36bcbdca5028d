// Where a kernel under test lives: in a library, a worker, a Python interpreter or the emulation.
#pragma once

#include <filesystem>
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
};

// A plug-in's shared library, in this process. Both throw Error. The library stays loaded: GPU
// runtimes do not survive being unloaded.
const fp8check_plugin& load_plugin(const std::filesystem::path& library);
void check_complete(const fp8check_plugin& plugin);

// The main function of a library's worker.
void serve_library(const std::filesystem::path& library);

}  // namespace fp8check
