// The memory that a kernel runs on. Each tensor lies between guard zones, and every byte that is
// not an input is poisoned.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <stdexcept>
#include <string>

#include "fp8check/case.h"
#include "fp8check/plugin.h"
#include "numerics/names.h"
#include "run/guarded_buffer.h"

namespace fp8check {

// A plug-in answered with something other than FP8CHECK_OK.
struct PluginError : std::runtime_error {
  // What a Python function can say beyond its status. `may_be_refusal` goes with FP8CHECK_FAILED:
  // it raised the sort of error that code raises for inputs that it does not take. `bad_usage`
  // is the user's mistake, and ends the run.
  enum class Detail : uint8_t { none, may_be_refusal, for_another_gpu, bad_usage };

  PluginError(fp8check_status answer, const std::string& message, Detail more = Detail::none)
      : std::runtime_error(message), status(answer), detail(more) {}
  fp8check_status status;
  Detail detail;

  // `optional` says that the kernel need not take this call.
  [[nodiscard]] bool is_refusal(bool optional) const {
    return status == FP8CHECK_UNSUPPORTED || (optional && detail == Detail::may_be_refusal);
  }
};

// Calls function(message), and returns the message. Throws PluginError if it fails.
std::string call_plugin(const std::function<fp8check_status(char* message)>& function);

struct Placement {
  Names padded;                // tensors with gaps between their rows
  bool finite_poison = false;  // of the outputs, which otherwise start as NaN
  bool tight = false;          // each input ends where its memory does, as nearly as it is aligned
  std::string far{};           // a tensor with offsets past 2^31: see GuardedBuffer::far_apart
};

// The byte that an output is filled with.
uint8_t poison_of(Dtype dtype, bool finite);

class Buffers {
 public:
  explicit Buffers(const fp8check_plugin& plugin) : plugin_(plugin) {}

  // Runs the kernel, and replaces the case's outputs with its results. Returns a sentence for each
  // buffer in which it wrote where it must not. Throws PluginError.
  Names run(Case& call, const Placement& placement);

  // The last run again, on the inputs that it left in memory. Only the outputs are looked at.
  Names rerun(Case& call);

  // A sentence for each input of the last run that has been changed since it was put in memory.
  Names check_inputs(Case& call);

  // What the last run said that it ran; mostly nothing.
  [[nodiscard]] const std::string& picked() const { return picked_; }

  // The outputs of the last run, if it was on tensors of the same shapes as these; otherwise null.
  [[nodiscard]] const Case* last_like(const Case& call) const;

 private:
  struct Memory {
    std::shared_ptr<std::byte> start;
    int64_t bytes = 0;
  };
  struct Placed {
    GuardedBuffer frame;
    Memory memory;
    std::string dtype;
  };
  [[nodiscard]] Memory allocate(int64_t bytes) const;
  Memory kept(const std::string& name, int64_t bytes);
  std::byte* image_of(const Placed& placed);
  template <class Transfer>
  void copy(Transfer transfer, std::byte* to, const std::byte* from, int64_t bytes) const;
  void upload(const std::string& name, const Tensor& tensor);
  void launch(const Case& call);
  Names download(Case& call, bool outputs);

  fp8check_plugin plugin_;
  std::string picked_;
  std::map<std::string, Shape> last_shapes_;
  Case last_;                             // its outputs alone
  std::map<std::string, Memory> kept_;    // between calls, so that stale results show
  std::map<std::string, Placed> placed_;  // for the last run
  Memory staging_;                        // for one image at a time; kept, since new pages are slow
};

}  // namespace fp8check
