// Where a kernel under test lives: in a library, a worker, a Python interpreter or the emulation.
#pragma once

#include <sys/types.h>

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

// While one lasts, exit() ends the process with status 1, whatever status it was given. A child
// that the kernel forked, and that returns from the call too, ends there.
class KernelCall {
 public:
  KernelCall();
  ~KernelCall();
  KernelCall(const KernelCall&) = delete;
  KernelCall& operator=(const KernelCall&) = delete;

 private:
  pid_t process_;
};

// Ends this process unless it is the one given.
void end_if_forked_from(pid_t process);

}  // namespace fp8check
