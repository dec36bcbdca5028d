// The worker's side: it does what it is told, with the plug-in's own functions.
#include <fcntl.h>
#include <poll.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <thread>

#include "gemm/gemm.h"
#include "run/kernel_call.h"
#include "run/library.h"
#include "run/worker.h"
#include "run/worker_process.h"

namespace fp8check {
namespace {

// Wide enough to stop an access that is a whole tile of long rows away. It takes no memory.
constexpr int64_t kFenceBytes = 1 << 22;

SharedMemory* shared = nullptr;

void note_fault(int signal, siginfo_t* info, void* /*context*/) {
  if (info->si_code > 0) shared->fault_address = reinterpret_cast<uint64_t>(info->si_addr);
  raise(signal);
}

// A sanitizer's handler says more than ours, so it stays.
void note_faults() {
  struct sigaction action {};
  sigaction(SIGSEGV, nullptr, &action);
  if (action.sa_handler != SIG_DFL) return;
  action.sa_sigaction = note_fault;
  action.sa_flags = SA_SIGINFO | SA_RESETHAND;
  sigaction(SIGSEGV, &action, nullptr);
}

// However the command ends, its end of the socket closes, even while a kernel hangs here.
void die_with_the_command() {
  pollfd watched{kWorkerSocket, POLLRDHUP, 0};
  while (poll(&watched, 1, -1) <= 0) {
  }
  kill(-getpid(), SIGKILL);
}

// Host memory between pages that fault. It ends at one, if its size is a multiple of 256.
struct Fenced {
  explicit Fenced(uint64_t bytes)
      : used(round_up(static_cast<int64_t>(bytes), 256)), open(round_up(used, getpagesize())) {}

  [[nodiscard]] fp8check_status allocate(void** memory, char* message) const {
    void* mapped = mmap(nullptr, whole(), PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    auto* start = static_cast<std::byte*>(mapped) + kFenceBytes;
    if (mapped == MAP_FAILED || mprotect(start, open, PROT_READ | PROT_WRITE) != 0) {
      std::snprintf(message, FP8CHECK_MESSAGE_BYTES, "out of memory");
      return FP8CHECK_UNAVAILABLE;
    }
    *memory = start + open - used;
    return FP8CHECK_OK;
  }

  void release(void* memory) const {
    munmap(static_cast<std::byte*>(memory) + used - open - kFenceBytes, whole());
  }

  [[nodiscard]] int64_t whole() const { return open + 2 * kFenceBytes; }

  int64_t used, open;
};

fp8check_status copy(void* /*context*/, void* to, const void* from, size_t bytes, char* /*why*/) {
  std::memcpy(to, from, bytes);
  return FP8CHECK_OK;
}

class Server {
 public:
  explicit Server(std::filesystem::path library) : library_(std::move(library)) {}

  // `memory` is the order's address, and then the answer's.
  fp8check_status obey(const Order& order, void*& memory, char* message) {
    const bool host = plugin_.allocate == nullptr;
    std::byte* slot = shared->slots.at(order.slot).data();
    switch (order.what) {
      case Order::load:
        return load(message);
      case Order::open:
        return plugin_.open(plugin_.context, &shared->device, message);
      case Order::versions:
        std::snprintf(shared->versions.data(), shared->versions.size(), "%s",
                      versions_around(library_).c_str());
        return FP8CHECK_OK;
      case Order::allocate:
        return host ? Fenced(order.bytes).allocate(&memory, message)
                    : plugin_.allocate(plugin_.context, order.bytes, &memory, message);
      case Order::release:
        host ? Fenced(order.bytes).release(memory) : plugin_.release(plugin_.context, memory);
        return FP8CHECK_OK;
      case Order::upload:
        return (host ? copy : plugin_.upload)(plugin_.context, memory, slot, order.bytes, message);
      case Order::download:
        return (host ? copy : plugin_.download)(plugin_.context, slot, memory, order.bytes,
                                                message);
      case Order::run:
        return plugin_.run(plugin_.context, static_cast<const fp8check_call*>(memory), message);
      default:
        std::exit(0);
    }
  }

 private:
  fp8check_status load(char* message) {
    try {
      plugin_ = load_plugin(library_);
    } catch (const Error& error) {
      std::snprintf(message, FP8CHECK_MESSAGE_BYTES, "%s", error.what());
      return FP8CHECK_UNSUPPORTED;
    }
    std::snprintf(message, FP8CHECK_MESSAGE_BYTES, "%s", plugin_.name);
    shared->opens = plugin_.open != nullptr;
    return FP8CHECK_OK;
  }

  std::filesystem::path library_;
  fp8check_plugin plugin_{};
};

}  // namespace

void serve_plugin(const std::filesystem::path& library) {
  int id = -1;
  if (recv(kWorkerSocket, &id, sizeof id, MSG_DONTWAIT) == sizeof id) shared = attach_memory(id);
  if (shared == nullptr) throw Error("only fp8check itself starts a worker");
  shared->own_address = reinterpret_cast<uint64_t>(shared);
  const pid_t process = getpid();
  fcntl(kWorkerSocket, F_SETFD, FD_CLOEXEC);
  prctl(PR_SET_NAME, "fp8check-worker");
  note_faults();
  std::thread(die_with_the_command).detach();

  Server server(library);
  for (Order order{};;) {
    const ssize_t received = recv(kWorkerSocket, &order, sizeof order, 0);
    if (received < 0 && errno == EINTR) continue;
    if (received != sizeof order) kill(-getpid(), SIGKILL);
    Answer answer{};
    auto* memory = reinterpret_cast<void*>(order.address);
    try {
      answer.status = server.obey(order, memory, answer.message.data());
    } catch (const std::exception& error) {
      answer.status = FP8CHECK_FAILED;
      std::snprintf(answer.message.data(), answer.message.size(), "the plug-in threw: %s",
                    error.what());
    }
    end_if_forked_from(process);
    answer.address = reinterpret_cast<uint64_t>(memory);
    std::fflush(stdout);
    while (send(kWorkerSocket, &answer, sizeof answer, MSG_NOSIGNAL) < 0 && errno == EINTR) {
    }
  }
}

}  // namespace fp8check
