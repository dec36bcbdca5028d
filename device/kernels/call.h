// The host's side of a kernel: reading a call, and refusing it.
#pragma once

#include <initializer_list>
#include <stdexcept>
#include <string>
#include <string_view>

#include "fp8check/plugin.h"
#include "kernels/view.h"

namespace fp8check::device {

struct EmulatedMachine;

struct Refusal : std::runtime_error {
  Refusal(fp8check_status why, const std::string& reason)
      : std::runtime_error(reason), status(why) {}
  fp8check_status status;
};

[[noreturn]] void unsupported(const std::string& reason);

// Fails a call that contradicts itself.
void require(bool condition, const std::string& what);

// The status for the exception being handled, whose text goes to `message`.
fp8check_status report_exception(char* message);

// No exception may cross the C interface.
template <class Work>
fp8check_status guarded(char* message, Work work) {
  try {
    work();
    return FP8CHECK_OK;
  } catch (...) {
    return report_exception(message);
  }
}

std::string_view name_of(Format format);
Format format_named(std::string_view name);

constexpr int64_t pieces(int64_t total, int64_t length) { return (total + length - 1) / length; }

class Call {
 public:
  explicit Call(const fp8check_call& call, const EmulatedMachine* machine = nullptr)
      : call_(call), machine_(machine) {}

  [[nodiscard]] std::string kernel() const { return call_.kernel; }
  [[nodiscard]] std::string arch() const { return call_.arch; }
  [[nodiscard]] const EmulatedMachine& machine() const { return *machine_; }
  [[nodiscard]] const fp8check_call& raw() const { return call_; }
  // Another call on the same machine.
  [[nodiscard]] Call with(const fp8check_call& other) const { return Call(other, machine_); }

  [[nodiscard]] bool has(std::string_view tensor) const { return find(tensor) != nullptr; }
  [[nodiscard]] size_t rank(std::string_view tensor) const { return find(tensor)->rank; }
  [[nodiscard]] Batch batch(std::string_view tensor) const;
  [[nodiscard]] Matrix matrix(std::string_view tensor) const;
  // A matrix that is unsupported unless it is f32, bf16 or f16.
  [[nodiscard]] Matrix floats(std::string_view tensor) const;

  [[nodiscard]] bool has_key(std::string_view name) const;
  [[nodiscard]] std::string key(std::string_view name) const;
  // The position of the key's value among those supported.
  [[nodiscard]] int choice(std::string_view name,
                           std::initializer_list<std::string_view> supported) const;

 private:
  [[nodiscard]] const fp8check_tensor* find(std::string_view tensor) const;

  const fp8check_call& call_;
  const EmulatedMachine* machine_;
};

// Runs the built-in kernel that the call names.
void run_operation(const Call& call);

}  // namespace fp8check::device
