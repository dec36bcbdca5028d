// The worker's side: it does what it is told, with the plug-in's own functions.
#include <fcntl.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <cstring>
#include <thread>

#include "gemm/gemm.h"
#include "run/worker.h"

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
      fail(FP8CHECK_FAILED, "the kernel threw: ", error.what());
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
        return host ? allocate_on_host(request.bytes, memory)
                    : plugin_.allocate(plugin_.context, request.bytes, &memory, message);
      case WorkerRequest::release:
        host ? void(on_host_.erase(memory)) : plugin_.release(plugin_.context, memory);
        return FP8CHECK_OK;
      case WorkerRequest::upload:
        return (host ? copy : plugin_.upload)(plugin_.context, memory, slot, request.bytes,
                                              message);
      case WorkerRequest::download:
        return (host ? copy : plugin_.download)(plugin_.context, slot, memory, request.bytes,
                                                message);
      default:
        return run(request, static_cast<const fp8check_call*>(memory), message);
    }
  }

  fp8check_status run(const WorkerRequest& request, const fp8check_call* call, char* message) {
    host_->mode = {request.mode, request.config};
    shared->text_bytes = 0;
    const auto tell = [&] {
      if (host_->mode.observes()) write_observation(host_->observation, *shared);
    };
    try {
      const fp8check_status status = plugin_.run(plugin_.context, call, message);
      tell();
      return status;
    } catch (const PluginError&) {
      tell();
      throw;
    }
  }

  // The memory ends at a page that faults, if its size is a multiple of the alignment.
  fp8check_status allocate_on_host(int64_t bytes, void*& memory) {
    try {
      const auto fenced = fenced_memory(round_up(bytes, kBufferAlignment), kFenceBytes);
      memory = fenced.get();
      on_host_[memory] = fenced;
      return FP8CHECK_OK;
    } catch (const std::bad_alloc&) {
      throw PluginError(FP8CHECK_UNAVAILABLE, "out of memory");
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
  std::map<void*, std::shared_ptr<std::byte>> on_host_;  // for a plug-in with no memory functions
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
