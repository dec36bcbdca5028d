// A worker's process, and what it is told. Requests go over a socket, and data through shared
// memory.
#pragma once

#include <sys/types.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>

#include "fp8check/plugin.h"
#include "numerics/names.h"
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
  size_t facts_bytes;      // in the slots
  bool opens;
  fp8check_device device;
};

struct WorkerRequest {
  enum What : uint64_t { load, open, describe, allocate, release, upload, download, run, quit };
  What what;
  uint64_t address = 0;
  uint64_t bytes = 0;
  uint64_t slot = 0;
};

struct WorkerReply {
  int64_t status;  // an fp8check_status
  PluginError::Detail detail;
  bool survives;       // the process can go on
  bool has_new_facts;  // which `describe` fetches
  uint64_t address;
  std::array<char, 4 * FP8CHECK_MESSAGE_BYTES> message;  // Python's may be longer than a plug-in's
};

// The reply to `describe` is in the slots.
void write_facts(const KernelFacts& facts, SharedMemory& shared);
KernelFacts read_facts(const SharedMemory& shared);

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

  void send(const WorkerRequest& request) const;

  // The reply to the oldest request that has had none. Throws PluginError for a crash or a hang,
  // which is blamed on `who`. `poll` is called now and then, if it is set, and may throw.
  WorkerReply receive(double seconds, const char* who, const std::function<void()>& poll);

  // Lets it exit by itself, so that profilers and sanitizers can report.
  void dismiss() const;

 private:
  bool has_reply_within(double seconds, const std::function<void()>& poll) const;
  std::string stop();
  void close_all() const;

  SharedMemory* shared_ = nullptr;
  int socket_ = -1;
  pid_t id_ = 0;
};

}  // namespace fp8check
