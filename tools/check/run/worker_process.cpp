// Starting a worker's process, exchanging messages with it, and ending it.
#include <fcntl.h>
#include <fmt/format.h>
#include <poll.h>
#include <sched.h>
#include <spawn.h>
#include <sys/shm.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <csignal>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <sstream>
#include <thread>
#include <utility>

#include "run/worker.h"

namespace fp8check {
namespace {

using Clock = std::chrono::steady_clock;

// A process that is stuck in a driver outlives SIGKILL for a while.
constexpr double kSecondsToDie = 30;
constexpr double kSecondsToExit = 5;
constexpr double kSecondsToSpin = 50e-6;
constexpr double kSecondsBetweenLooks = 1;  // for a compiler
constexpr double kMostSecondsToCompile = 4 * 3600;
constexpr double kMostTimeoutsToCompile = 24;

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

// The CPU time of the other processes in a worker's session, if one of them is a build tool, and
// otherwise 0. At their first call, aiter and other libraries compile for many minutes.
int64_t compiler_ticks(pid_t worker) {
  // The fields of /proc/ID/stat after the name. The times are its own and its reaped children's.
  constexpr int kSession = 3, kFirstTime = 11, kFields = 15;
  bool has_build_tool = false;
  int64_t ticks = 0;
  std::error_code error;
  for (std::filesystem::directory_iterator entry("/proc", error), end; !error && entry != end;
       entry.increment(error)) {
    std::ifstream stat(entry->path() / "stat");
    pid_t id = 0;
    std::string line;
    if (!std::getline(stat >> id >> std::ws, line) || id == worker) continue;
    const std::string name = line.substr(0, line.rfind(')') + 1);
    std::istringstream rest(line.substr(name.size()));
    std::array<std::string, kFields> fields;
    for (std::string& field : fields) rest >> field;
    if (fields[kSession] != std::to_string(worker)) continue;
    has_build_tool |= name == "(ninja)" || name == "(hipcc)" || name == "(nvcc)";
    for (int i = kFirstTime; i < kFields; ++i)
      ticks += std::strtoll(fields[i].c_str(), nullptr, 10);
  }
  return has_build_tool ? ticks : 0;
}

// Moves a descriptor out of the way of the one that the worker is given.
int raised(int descriptor) {
  const int moved = fcntl(descriptor, F_DUPFD_CLOEXEC, kWorkerSocket + 1);
  const int cause = errno;
  close(descriptor);
  errno = cause;
  return moved;
}

std::vector<char*> null_terminated(const Names& texts) {
  std::vector<char*> pointers;
  for (const std::string& text : texts) pointers.push_back(const_cast<char*>(text.c_str()));
  pointers.push_back(nullptr);
  return pointers;
}

// Returns an errno. No code of ours runs between fork and exec, so threads and CUDA do no harm.
int spawn(const Names& argv, const Keys& variables, int socket, pid_t& id) {
  Names environment;
  for (const auto& [name, value] : variables) environment.push_back((name + '=').append(value));
  for (char** entry = environ; *entry != nullptr; ++entry) {
    if (!variables.contains({*entry, std::strcspn(*entry, "=")})) environment.emplace_back(*entry);
  }
  posix_spawn_file_actions_t files;
  posix_spawn_file_actions_init(&files);
  posix_spawn_file_actions_addopen(&files, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  posix_spawn_file_actions_adddup2(&files, socket, kWorkerSocket);
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  // In a session of its own, Ctrl-C does not look like a crash, and its children die with it.
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSID);
  const int error = posix_spawn(&id, argv[0].c_str(), &files, &attributes,
                                null_terminated(argv).data(), null_terminated(environment).data());
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&files);
  return error;
}

// A kind, and up to three texts. In the slots, each of the four ends in NUL.
using SharedRecord = std::array<std::string, 4>;

void write_records(const std::vector<SharedRecord>& records, SharedMemory& memory) {
  std::string all;
  for (const SharedRecord& record : records) {
    for (const std::string& text : record) all += text.substr(0, text.find('\0')) + '\0';
  }
  if (all.size() > sizeof memory.slots) {
    throw Error("the kernel has too many source files or configs to list");
  }
  std::memcpy(&memory.slots, all.data(), all.size());
  memory.text_bytes = all.size();
}

std::vector<SharedRecord> read_records(const SharedMemory& memory) {
  std::istringstream all(std::string(reinterpret_cast<const char*>(&memory.slots),
                                     std::min(memory.text_bytes, sizeof memory.slots)));
  const auto next = [&](std::string& text) { return !std::getline(all, text, '\0').fail(); };
  std::vector<SharedRecord> records;
  for (SharedRecord record; std::ranges::all_of(record, next);) records.push_back(record);
  return records;
}

}  // namespace

void spin_for_message(int socket) {
  pollfd watched{socket, POLLIN, 0};
  for (const auto start = Clock::now(); seconds_since(start) < kSecondsToSpin;) {
    if (poll(&watched, 1, 0) != 0) return;
    sched_yield();  // the other process may be waiting for this core
  }
}

SharedMemory* attach_memory(int id) {
  void* attached = shmat(id, nullptr, 0);
  return reinterpret_cast<intptr_t>(attached) == -1 ? nullptr
                                                    : static_cast<SharedMemory*>(attached);
}

void write_facts(const KernelFacts& facts, SharedMemory& shared) {
  std::vector<SharedRecord> records;
  for (const auto& [name, number] : facts.versions) records.push_back({"version", name, number});
  for (const auto& [name, value] : facts.placement) records.push_back({"placement", name, value});
  for (const auto& [name, file] : facts.sources) {
    records.push_back({"source", name, file.path, file.checksum});
  }
  for (const std::string& path : facts.tables) records.push_back({"table", path});
  for (const std::string& text : facts.warnings) records.push_back({"warning", text});
  write_records(records, shared);
}

KernelFacts read_facts(const SharedMemory& shared) {
  KernelFacts facts;
  for (const auto& [kind, name, value, checksum] : read_records(shared)) {
    if (kind == "version") facts.versions[name] = value;
    if (kind == "placement") facts.placement[name] = value;
    if (kind == "source") facts.sources[name] = {value, checksum};
    if (kind == "table") facts.tables.push_back(name);
    if (kind == "warning") facts.warnings.push_back(name);
  }
  return facts;
}

void write_observation(const Observation& seen, SharedMemory& shared) {
  std::vector<SharedRecord> records{{"path", seen.path, "", seen.may_capture ? "true" : ""}};
  for (const TunedConfig& config : seen.configs) {
    records.push_back({"config", config.name, config.kernel, config.was_chosen ? "true" : ""});
  }
  write_records(records, shared);
}

Observation read_observation(const SharedMemory& shared) {
  Observation seen;
  for (const auto& [kind, name, kernel, flag] : read_records(shared)) {
    if (kind == "path") seen = {name, {}, !flag.empty()};
    if (kind == "config") seen.configs.push_back({name, kernel, !flag.empty()});
  }
  return seen;
}

std::string timed_out(const char* who, double seconds) {
  return fmt::format("{} timed out after {} s (see --timeout)", who, seconds);
}

WorkerProcess::WorkerProcess(const Names& argv, const Keys& variables) : parent_(getpid()) {
  const int memory = shmget(IPC_PRIVATE, sizeof(SharedMemory), 0600);
  if (memory >= 0) {
    if (SharedMemory* attached = attach_memory(memory)) shared_.reset(attached, shmdt);
    shmctl(memory, IPC_RMID, nullptr);  // it lasts while a process has it attached
  }
  std::array<int, 2> ends{-1, -1};
  int error = 0;
  if (shared_ != nullptr &&
      socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends.data()) == 0) {
    socket_ = ends[0];
    ends[1] = raised(ends[1]);
    ::send(socket_, &memory, sizeof memory, MSG_NOSIGNAL);
    error = spawn(argv, variables, ends[1], id_);
  } else {
    error = errno;
  }
  close(ends[1]);
  if (error == 0) return;
  close(socket_);
  throw PluginError(FP8CHECK_UNAVAILABLE,
                    fmt::format("cannot start a process for the kernel: {}", std::strerror(error)));
}

WorkerProcess::~WorkerProcess() {
  stop();
  close(socket_);
}

// A dead worker shows in receive().
void WorkerProcess::send(const WorkerRequest& request) const {
  while (::send(socket_, &request, sizeof request, MSG_NOSIGNAL) < 0 && errno == EINTR) {
  }
}

// Also true if it has died. Its own children may keep the socket open.
bool WorkerProcess::has_reply_within(double seconds, const std::function<void()>& poll) const {
  spin_for_message(socket_);
  double looked = 0;
  double compiled = 0;
  int64_t ticks = 0;
  for (const auto start = Clock::now();;) {
    const double now = seconds_since(start);
    if (now - looked >= kSecondsBetweenLooks || now - compiled >= seconds) {
      // A build tool that is idle excuses nothing. One that has just ended was still at work.
      const int64_t before = std::exchange(ticks, compiler_ticks(id_));
      if (ticks != before) compiled += now - looked;
      looked = now;
    }
    if (compiled > std::min(kMostTimeoutsToCompile * seconds, kMostSecondsToCompile)) {
      throw PluginError(
          FP8CHECK_UNAVAILABLE,
          fmt::format("a compiler was still running after {:.0f} s (see --timeout)", now));
    }
    const double left = std::clamp(seconds + compiled - now, 0.0, 0.1);
    pollfd watched{socket_, POLLIN, 0};
    if (::poll(&watched, 1, static_cast<int>(left * 1000) + 1) > 0 || has_ended(id_)) return true;
    if (left == 0) return false;
    if (poll) poll();
  }
}

WorkerReply WorkerProcess::receive(double seconds, const char* who,
                                   const std::function<void()>& poll) {
  if (!has_reply_within(seconds, poll)) {
    stop();
    throw PluginError(FP8CHECK_FAILED, timed_out(who, seconds));
  }
  WorkerReply reply{};
  if (recv(socket_, &reply, sizeof reply, MSG_DONTWAIT) != sizeof reply) {
    await_end(id_, kSecondsToExit);
    throw PluginError(FP8CHECK_FAILED,
                      fmt::format("{} crashed, or ended its process ({})", who, stop()));
  }
  reply.message.back() = 0;
  return reply;
}

bool WorkerProcess::is_ours() const { return getpid() == parent_; }

void WorkerProcess::dismiss() const {
  if (!is_ours()) return;
  send({WorkerRequest::quit});
  await_end(id_, kSecondsToExit);
}

// Says how it ended.
std::string WorkerProcess::stop() {
  if (id_ == 0 || !is_ours()) return "";
  kill(-id_, SIGKILL);
  await_end(id_, kSecondsToDie);
  int status = 0;
  if (waitpid(std::exchange(id_, 0), &status, WNOHANG) <= 0) return "cause unknown";
  if (WIFEXITED(status)) return fmt::format("exit status {}", WEXITSTATUS(status));
  return WTERMSIG(status) == SIGKILL ? "killed, perhaps for lack of memory"
                                     : strsignal(WTERMSIG(status));
}

}  // namespace fp8check
