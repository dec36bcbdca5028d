// What a kernel may do to the process that calls it.
#pragma once

#include <sys/types.h>

namespace fp8check {

// While one lasts, exit() ends the process with status 1, whatever status it was given. A child
// that the kernel forked, and that returns from the call too, ends there.
class KernelCall {
 public:
  KernelCall();
  ~KernelCall();
  KernelCall(const KernelCall&) = delete;
  KernelCall& operator=(const KernelCall&) = delete;

 private:
  pid_t process_;
};

// Ends this process unless it is the one given.
void end_if_forked_from(pid_t process);

}  // namespace fp8check
