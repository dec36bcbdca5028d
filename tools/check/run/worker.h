// A kernel in a process of its own, where a crash, a hang or a ruined GPU context costs one call.
// Requests go to it over a socket, and data through shared memory.
#pragma once

#include <array>

#include "run/buffers.h"
#include "run/kernel_host.h"

namespace fp8check {

// The worker's descriptor. The first message on it is the id of the shared memory, which is System
// V's because `ulimit -f` limits every other kind.
constexpr int kWorkerSocket = 3;

// A large transfer goes through the slots in turn, so that both processes copy at once, and within
// the cache.
constexpr size_t kSlotBytes = 1 << 20;
constexpr size_t kSlots = 4;

struct SharedMemory {
  std::array<std::array<std::byte, kSlotBytes>, kSlots> slots;
  // The worker fills in the rest.
  uint64_t own_address;
  uint64_t fault_address;  // of the access that killed it, or 0
  size_t text_bytes;       // in the slots
  bool opens;
  fp8check_device device;
};

struct WorkerRequest {
  enum What : uint64_t { load, open, describe, allocate, release, upload, download, run, quit };
  What what;
  uint64_t address = 0;
  uint64_t bytes = 0;
  uint64_t slot = 0;
  CallMode::Kind mode = CallMode::plain;  // of a run
  const char* config = nullptr;           // of that mode, in the worker's memory
};

struct WorkerReply {
  int64_t status;  // an fp8check_status
  PluginError::Detail detail;
  bool survives;       // the process can go on
  bool has_new_facts;  // which `describe` fetches
  uint64_t address;
  std::array<char, 4 * FP8CHECK_MESSAGE_BYTES> message;  // Python's may be longer than a plug-in's
};

// The reply to `describe` is in the slots, and so is what was seen of a run.
void write_facts(const KernelFacts& facts, SharedMemory& shared);
KernelFacts read_facts(const SharedMemory& shared);
void write_observation(const Observation& seen, SharedMemory& shared);
Observation read_observation(const SharedMemory& shared);

std::string timed_out(const char* who, double seconds);

// Returns once the socket has a message, or after a few tens of microseconds. Most requests and
// replies follow each other more quickly than a sleeping process can be woken.
void spin_for_message(int socket);

// Null on a failure.
SharedMemory* attach_memory(int id);

class WorkerProcess {
 public:
  // `variables` are added to this process's environment. Throws PluginError.
  WorkerProcess(const Names& argv, const Keys& variables);
  ~WorkerProcess();  // kills it, and whatever it started
  WorkerProcess(const WorkerProcess&) = delete;
  WorkerProcess& operator=(const WorkerProcess&) = delete;

  [[nodiscard]] SharedMemory& shared() const { return *shared_; }

  // False in a child that was forked from the process which started it. That must leave it alone.
  [[nodiscard]] bool is_ours() const;

  void send(const WorkerRequest& request) const;

  // The reply to the oldest request that has had none. Throws PluginError for a crash or a hang,
  // which is blamed on `who`. The time in which it runs a compiler does not count. `poll` is called
  // now and then, if it is set, and may throw.
  WorkerReply receive(double seconds, const char* who, const std::function<void()>& poll);

  // Lets it exit by itself, so that profilers and sanitizers can report.
  void dismiss() const;

 private:
  bool has_reply_within(double seconds, const std::function<void()>& poll) const;
  std::string stop();

  std::shared_ptr<SharedMemory> shared_;
  int socket_ = -1;
  pid_t id_ = 0;
  pid_t parent_;
};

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

  Keys table_limits{};           // as in KernelFacts
  bool has_picked_keys = false;  // it answers CallMode::asked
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

  KernelFacts facts() override;
  std::shared_ptr<KernelHost> prepare(const Case& next) override;

 private:
  // Callers know it by a made-up address, which stays the same from one process to the next.
  struct Allocation {
    size_t bytes;
    uint64_t address = 0;  // in the present process, or 0
  };

  void start();
  void stop(bool gently);
  void leave_if_forked();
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
  Keys keys_at(const Case& contract, const Shape& shape);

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
  std::string unanswered_;  // a warning, if keys_at() has failed
};

}  // namespace fp8check
