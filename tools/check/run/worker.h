// A kernel in a process of its own, where a crash, a hang or a ruined GPU context costs one call.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>

#include "run/worker_process.h"

namespace fp8check {

// The main function of a worker's process. It returns when the worker is dismissed. `load` throws
// Error or Unavailable. Faults can be located if the kernel runs on the very memory of its plug-in.
using KernelLoader = std::function<std::shared_ptr<KernelHost>()>;
void serve_kernel(const KernelLoader& load, bool locates_faults);

struct WorkerProgram {
  Names argv;        // it must call serve_kernel()
  std::string name;  // of what it loads
  double seconds;    // for one call of the kernel; 0 for the default
  SourceFiles sources{};
  const char* noun = "the plug-in";  // is blamed for what happens outside a call of the kernel
  bool is_slow_to_start = false;

  // The environment variables that a row of a tuning table needs. A library reads them once, so a
  // row that needs others gets a new process.
  std::function<Keys(const Keys& tuning)> variables_for{};

  // Called now and then while the kernel loads or runs. It may throw, which ends the process.
  std::function<void()> poll{};
};

class Worker final : public KernelHost {
 public:
  // Throws Error if the program has no such kernel, and Unavailable if it cannot be started.
  explicit Worker(WorkerProgram program);
  ~Worker() override { stop(true); }

  // Stands for the kernel's plug-in, and always has the memory functions. If the process does not
  // survive a call, the next one starts another. Allocations outlive that, but their contents do
  // not. In host memory, each ends at a page that faults.
  fp8check_plugin plugin() override;

  KernelFacts facts() override { return facts_; }
  std::shared_ptr<KernelHost> prepare(const Case& next) override;

 private:
  // Callers know it by a made-up address, which stays the same from one process to the next.
  struct Allocation {
    size_t bytes;
    uint64_t address = 0;  // in the present process, or 0
  };

  void start();
  void stop(bool gently);
  void ready();
  WorkerReply receive(WorkerRequest::What what);
  WorkerReply ask(const WorkerRequest& request);
  void fetch_facts();
  static fp8check_status attempt(void* worker, char* message,
                                 const std::function<void(Worker&)>& work);
  uint64_t address_of(const void* handle);
  void* allocate(size_t bytes);
  void release(void* handle);
  void transfer(WorkerRequest::What what, const void* handle, std::byte* host, size_t bytes);
  std::string run(const fp8check_call& call);

  WorkerProgram program_;
  Keys variables_;
  std::unique_ptr<WorkerProcess> process_;  // or null
  bool process_survives_ = false;           // the error that is being thrown
  Names failed_starts_;                     // in a row, each with its reason
  std::string name_;
  bool opens_ = false;
  bool has_run_ = false;
  KernelFacts facts_;
  std::map<uint64_t, Allocation> allocations_;
  uint64_t next_handle_ = 1 << 20;
  std::string unreported_;  // a death in `release`, which has no way to tell of it
};

}  // namespace fp8check
