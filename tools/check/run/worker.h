// A plug-in in a process of its own, where a crash, a hang or a ruined GPU context costs one call.
#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <string>

#include "fp8check/case.h"
#include "fp8check/plugin.h"
#include "fp8check/report.h"
#include "numerics/names.h"

namespace fp8check {

// While one lasts, each library that a Subject opens runs in a Worker.
struct Isolation {
  Isolation(Names words, double limit);
  ~Isolation();
  Isolation(const Isolation&) = delete;
  Isolation& operator=(const Isolation&) = delete;

  static const Isolation* current();

  Names program;   // with a library's path added, it must call serve_plugin()
  double seconds;  // for one run of a kernel; 0 for ten minutes, and no limit in emulation
};

std::string timed_out(const char* who, double seconds);

// The main function of a worker's process.
[[noreturn]] void serve_plugin(const std::filesystem::path& library);

class WorkerProcess;

class Worker {
 public:
  // Throws Error if the library is no plug-in, and Unavailable if no process can be started.
  Worker(const Isolation& isolation, const std::filesystem::path& library);
  ~Worker();
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;

  // Stands for the plug-in, and always has the memory functions. Any answer but FP8CHECK_OK and
  // FP8CHECK_UNSUPPORTED ends the process, and the next call starts another. Allocations outlive
  // that, but their contents do not. In host memory, each ends at a page that faults.
  [[nodiscard]] fp8check_plugin plugin();

  [[nodiscard]] const Keys& versions() const { return versions_; }
  [[nodiscard]] const SourceFiles& sources() const { return sources_; }

 private:
  // Callers know it by a made-up address, which stays the same from one process to the next.
  struct Allocation {
    size_t bytes;
    uint64_t address = 0;  // in the present process, or 0
  };

  void start();
  void ready();
  template <class Work>
  fp8check_status attempt(char* message, const Work& work);
  uint64_t address_of(const void* handle);
  void* allocate(size_t bytes);
  void release(void* handle);
  std::string run(const fp8check_call& call);

  Names command_;
  double seconds_;
  std::unique_ptr<WorkerProcess> process_;  // or null
  std::string name_;
  bool opens_ = false;
  bool has_run_ = false;
  Keys versions_;
  SourceFiles sources_;
  std::map<uint64_t, Allocation> allocations_;
  uint64_t next_handle_ = 1 << 20;
  std::string unreported_;  // a death in `release`, which has no way to tell of it
};

}  // namespace fp8check
