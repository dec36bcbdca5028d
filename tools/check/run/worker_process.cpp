#include "run/worker_process.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <poll.h>
#include <spawn.h>
#include <sys/shm.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <chrono>
#include <csignal>
#include <cstring>
#include <thread>
#include <utility>

#include "run/buffers.h"
#include "run/worker.h"

namespace fp8check {
namespace {

using Clock = std::chrono::steady_clock;

// A process that is stuck in a driver outlives SIGKILL for a while.
constexpr double kSecondsToDie = 30;
constexpr double kSecondsToExit = 5;

double seconds_since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

// Leaves it unreaped, so that its number cannot go to another process.
bool has_ended(pid_t id) {
  siginfo_t info{};
  return waitid(P_PID, id, &info, WEXITED | WNOHANG | WNOWAIT) != 0 || info.si_pid != 0;
}

void await_end(pid_t id, double seconds) {
  for (const auto start = Clock::now(); !has_ended(id) && seconds_since(start) < seconds;) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

// Moves a descriptor out of the way of the one that the worker is given.
int raised(int descriptor) {
  const int moved = fcntl(descriptor, F_DUPFD_CLOEXEC, kWorkerSocket + 1);
  const int cause = errno;
  close(descriptor);
  errno = cause;
  return moved;
}

// Returns an errno. No code of ours runs between fork and exec, so threads and CUDA do no harm.
int spawn(const Names& command, int socket, pid_t& id) {
  std::vector<char*> words;
  for (const std::string& word : command) words.push_back(const_cast<char*>(word.c_str()));
  words.push_back(nullptr);
  posix_spawn_file_actions_t files;
  posix_spawn_file_actions_init(&files);
  posix_spawn_file_actions_addopen(&files, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  posix_spawn_file_actions_adddup2(&files, STDERR_FILENO, STDOUT_FILENO);
  posix_spawn_file_actions_adddup2(&files, socket, kWorkerSocket);
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  // In a session of its own, Ctrl-C does not look like a crash, and its children die with it.
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSID);
  const int error = posix_spawn(&id, words[0], &files, &attributes, words.data(), environ);
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&files);
  return error;
}

}  // namespace

SharedMemory* attach_memory(int id) {
  void* attached = shmat(id, nullptr, 0);
  return reinterpret_cast<intptr_t>(attached) == -1 ? nullptr
                                                    : static_cast<SharedMemory*>(attached);
}

WorkerProcess::WorkerProcess(const Names& command) {
  const int memory = shmget(IPC_PRIVATE, sizeof(SharedMemory), 0600);
  if (memory >= 0) {
    shared_ = attach_memory(memory);
    shmctl(memory, IPC_RMID, nullptr);  // it lasts while a process has it attached
  }
  std::array<int, 2> ends{-1, -1};
  int error = 0;
  if (shared_ != nullptr &&
      socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends.data()) == 0) {
    socket_ = ends[0];
    ends[1] = raised(ends[1]);
    ::send(socket_, &memory, sizeof memory, MSG_NOSIGNAL);
    error = spawn(command, ends[1], id_);
  } else {
    error = errno;
  }
  close(ends[1]);
  if (error == 0) return;
  close_all();
  throw PluginError(FP8CHECK_UNAVAILABLE,
                    fmt::format("cannot start a process for the kernel: {}", std::strerror(error)));
}

WorkerProcess::~WorkerProcess() {
  stop();
  close_all();
}

void WorkerProcess::close_all() const {
  close(socket_);
  if (shared_ != nullptr) shmdt(shared_);
}

// A dead worker shows in receive().
void WorkerProcess::send(const Order& order) const {
  while (::send(socket_, &order, sizeof order, MSG_NOSIGNAL) < 0 && errno == EINTR) {
  }
}

// Also true if it has died. Its own children may keep the socket open.
bool WorkerProcess::has_answer_within(double seconds) const {
  for (const auto start = Clock::now();;) {
    const double left = std::clamp(seconds - seconds_since(start), 0.0, 0.1);
    pollfd watched{socket_, POLLIN, 0};
    if (poll(&watched, 1, static_cast<int>(left * 1000) + 1) > 0 || has_ended(id_)) return true;
    if (left == 0) return false;
  }
}

Answer WorkerProcess::receive(double seconds, const char* who) {
  if (!has_answer_within(seconds)) {
    stop();
    throw PluginError(FP8CHECK_FAILED, timed_out(who, seconds));
  }
  Answer answer{};
  if (recv(socket_, &answer, sizeof answer, MSG_DONTWAIT) != sizeof answer) {
    await_end(id_, kSecondsToExit);
    throw PluginError(FP8CHECK_FAILED,
                      fmt::format("{} crashed, or ended its process ({})", who, stop()));
  }
  answer.message.back() = 0;
  if (answer.status == FP8CHECK_OK) return answer;
  const bool known = answer.status > FP8CHECK_OK && answer.status <= FP8CHECK_UNAVAILABLE;
  throw PluginError(known ? static_cast<fp8check_status>(answer.status) : FP8CHECK_FAILED,
                    answer.message.data());
}

void WorkerProcess::dismiss() const {
  send({Order::quit});
  await_end(id_, kSecondsToExit);
}

// Says how it ended.
std::string WorkerProcess::stop() {
  if (id_ == 0) return "";
  kill(-id_, SIGKILL);
  await_end(id_, kSecondsToDie);
  int status = 0;
  if (waitpid(std::exchange(id_, 0), &status, WNOHANG) <= 0) return "cause unknown";
  if (WIFEXITED(status)) return fmt::format("exit status {}", WEXITSTATUS(status));
  return WTERMSIG(status) == SIGKILL ? "killed, perhaps for lack of memory"
                                     : strsignal(WTERMSIG(status));
}

}  // namespace fp8check
