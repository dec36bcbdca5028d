#include "run/kernel_host.h"

#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>

#include "io/file.h"

namespace fp8check {
namespace {

// A handler of exit() can reach nothing else.
std::atomic<int> calls_under_way = 0;
std::atomic<pid_t> calling_process = 0;

void fail_the_exit() {
  if (calls_under_way == 0 || getpid() != calling_process) return;
  std::fflush(nullptr);
  write_all(STDERR_FILENO, "fp8check: FAIL: the kernel under test ended the process\n");
  _exit(1);
}

}  // namespace

KernelCall::KernelCall() : process_(getpid()) {
  [[maybe_unused]] static const int registered =
      std::atexit(fail_the_exit) + std::at_quick_exit(fail_the_exit);
  calling_process = process_;
  ++calls_under_way;
}

KernelCall::~KernelCall() {
  end_if_forked_from(process_);
  --calls_under_way;
}

void end_if_forked_from(pid_t process) {
  if (getpid() != process) _exit(0);
}

}  // namespace fp8check
