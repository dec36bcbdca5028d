// The worker's side: it does what it is told, with the plug-in's own functions.
#include <fcntl.h>
#include <poll.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <cstring>
#include <thread>

#include "gemm/gemm.h"
#include "run/kernel_host.h"
#include "run/worker.h"
#include "run/worker_process.h"

namespace fp8check {
namespace {

// Wide enough to stop an access that is a whole tile of long rows away. It takes no memory.
constexpr int64_t kFenceBytes = 1 << 22;

SharedMemory* shared = nullptr;  // a signal handler can reach nothing else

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
  explicit Server(const KernelLoader& load) : load_(load), process_(getpid()) {}

  WorkerReply reply_to(const WorkerRequest& request) {
    WorkerReply reply{};
    auto* memory = reinterpret_cast<void*>(request.address);
    const auto fail = [&](fp8check_status status, const char* prefix, const char* why) {
      reply.status = status;
      std::snprintf(reply.message.data(), reply.message.size(), "%s%s", prefix, why);
    };
    try {
      reply.status = obey(request, memory, reply.message.data());
    } catch (const PluginError& error) {
      fail(error.status, "", error.what());
      reply.detail = error.detail;
    } catch (const std::exception& error) {
      fail(FP8CHECK_FAILED, "the plug-in threw: ", error.what());
    }
    end_if_forked_from(process_);
    if (reply.status < FP8CHECK_OK || reply.status > FP8CHECK_UNAVAILABLE) {
      reply.status = FP8CHECK_FAILED;  // the plug-in made it up
    }
    reply.address = reinterpret_cast<uint64_t>(memory);
    reply.survives = reply.status == FP8CHECK_OK ||
                     (host_ && host_->survives(static_cast<fp8check_status>(reply.status)));
    reply.has_new_facts = host_ && host_->has_new_facts();
    return reply;
  }

 private:
  // `memory` is the request's address, and then the reply's.
  fp8check_status obey(const WorkerRequest& request, void*& memory, char* message) {
    const bool host = plugin_.allocate == nullptr;
    std::byte* slot = shared->slots.at(request.slot).data();
    switch (request.what) {
      case WorkerRequest::load:
        return load(message);
      case WorkerRequest::open:
        return plugin_.open(plugin_.context, &shared->device, message);
      case WorkerRequest::describe:
        write_facts(host_->facts(), *shared);
        return FP8CHECK_OK;
      case WorkerRequest::allocate:
        return host ? Fenced(request.bytes).allocate(&memory, message)
                    : plugin_.allocate(plugin_.context, request.bytes, &memory, message);
      case WorkerRequest::release:
        host ? Fenced(request.bytes).release(memory) : plugin_.release(plugin_.context, memory);
        return FP8CHECK_OK;
      case WorkerRequest::upload:
        return (host ? copy : plugin_.upload)(plugin_.context, memory, slot, request.bytes,
                                              message);
      case WorkerRequest::download:
        return (host ? copy : plugin_.download)(plugin_.context, slot, memory, request.bytes,
                                                message);
      default:
        return plugin_.run(plugin_.context, static_cast<const fp8check_call*>(memory), message);
    }
  }

  fp8check_status load(char* message) {
    try {
      host_ = load_();
    } catch (const Unavailable& error) {
      throw PluginError(FP8CHECK_UNAVAILABLE, error.what());
    } catch (const Error& error) {
      throw PluginError(FP8CHECK_UNSUPPORTED, error.what());
    }
    plugin_ = host_->plugin();
    std::snprintf(message, FP8CHECK_MESSAGE_BYTES, "%s", plugin_.name);
    shared->opens = plugin_.open != nullptr;
    return FP8CHECK_OK;
  }

  const KernelLoader& load_;
  pid_t process_;
  std::shared_ptr<KernelHost> host_;  // or null
  fp8check_plugin plugin_{};
};

}  // namespace

void serve_kernel(const KernelLoader& load, bool locates_faults) {
  int id = -1;
  if (recv(kWorkerSocket, &id, sizeof id, MSG_DONTWAIT) == sizeof id) shared = attach_memory(id);
  if (shared == nullptr) throw Error("only fp8check itself starts a worker");
  shared->own_address = reinterpret_cast<uint64_t>(shared);
  fcntl(kWorkerSocket, F_SETFD, FD_CLOEXEC);
  prctl(PR_SET_NAME, "fp8check-worker");
  if (locates_faults) note_faults();
  std::thread(die_with_the_command).detach();

  Server server(load);
  for (WorkerRequest request{};;) {
    spin_for_message(kWorkerSocket);
    const ssize_t received = recv(kWorkerSocket, &request, sizeof request, 0);
    if (received < 0 && errno == EINTR) continue;
    if (received != sizeof request) kill(-getpid(), SIGKILL);
    if (request.what == WorkerRequest::quit) return;
    const WorkerReply reply = server.reply_to(request);
    std::fflush(stdout);
    while (send(kWorkerSocket, &reply, sizeof reply, MSG_NOSIGNAL) < 0 && errno == EINTR) {
    }
  }
}

}  // namespace fp8check
