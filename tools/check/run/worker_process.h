// A worker's process, and what it is told. Orders go over a socket, and data through shared memory.
#pragma once

#include <sys/types.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <string>

#include "fp8check/plugin.h"
#include "numerics/names.h"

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
  bool opens;
  fp8check_device device;
  std::array<char, 4096> versions;  // lines of NAME=VERSION
};

struct Order {
  enum What : uint64_t { load, open, versions, allocate, release, upload, download, run, quit };
  What what;
  uint64_t address = 0;
  uint64_t bytes = 0;
  uint64_t slot = 0;
};

struct Answer {
  int64_t status;  // an fp8check_status, unless the plug-in made one up
  uint64_t address;
  std::array<char, FP8CHECK_MESSAGE_BYTES> message;
};

// Null on a failure.
SharedMemory* attach_memory(int id);

class WorkerProcess {
 public:
  explicit WorkerProcess(const Names& command);  // throws PluginError
  ~WorkerProcess();                              // kills it, and whatever it started
  WorkerProcess(const WorkerProcess&) = delete;
  WorkerProcess& operator=(const WorkerProcess&) = delete;

  [[nodiscard]] SharedMemory& shared() const { return *shared_; }
  [[nodiscard]] pid_t id() const { return id_; }

  void send(const Order& order) const;

  // The answer to the oldest order that has had none. Throws PluginError unless it is FP8CHECK_OK
  // and comes in time. `who` is blamed for a crash or a hang.
  Answer receive(double seconds, const char* who = "the plug-in");

  // Lets it exit by itself, so that profilers and sanitizers can report.
  void dismiss() const;

 private:
  bool has_answer_within(double seconds) const;
  std::string stop();
  void close_all() const;

  SharedMemory* shared_ = nullptr;
  int socket_ = -1;
  pid_t id_ = 0;
};

}  // namespace fp8check
