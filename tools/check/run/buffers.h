// The memory that a kernel runs on. Each tensor lies between guard zones, and every byte that is
// not an input is poisoned.
#pragma once

#include <sys/types.h>

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include "fp8check/case.h"
#include "fp8check/plugin.h"
#include "numerics/names.h"

namespace fp8check {

struct Pool;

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

// They point into `keys`.
std::vector<fp8check_setting> settings_of(const Keys& keys);

// Ends this process unless it is the one given. A child that a kernel forks may return from the
// call too.
void end_if_forked_from(pid_t process);

constexpr int64_t kBufferAlignment = 256;

// Host memory that ends where `fence` bytes begin that fault, with as many before its first page.
// `fence` is a multiple of the page size. Throws std::bad_alloc.
std::shared_ptr<std::byte> fenced_memory(int64_t bytes, int64_t fence);

// Where a tensor lies in its buffer: between guard zones, and perhaps with gaps between its rows.
// The host has an image of the buffer, in which every byte that is not an input is poison.
class GuardedBuffer {
 public:
  // A stretch of the image, and where it starts in the buffer.
  struct Piece {
    int64_t in_image, in_buffer, bytes;
  };

  // A tight buffer has no guard behind it.
  GuardedBuffer(const Tensor& tensor, uint8_t poison, int64_t gap, bool tight);

  // Its last slices lie past 2^31 elements and 2^32 bytes, though no stride is that long. The
  // image leaves out most of what is between them.
  static GuardedBuffer far_apart(const Tensor& tensor, uint8_t poison);
  static bool can_be_far_apart(const Tensor& tensor);

  // Leaves `bytes` of the buffer unused after the first `before` bytes of a tensor with no gaps.
  // The image leaves them out.
  void add_hole(int64_t before, int64_t bytes);

  [[nodiscard]] const Shape& strides() const { return strides_; }
  [[nodiscard]] int64_t first_element() const { return guard_; }
  [[nodiscard]] int64_t image_bytes() const { return image_bytes_; }
  [[nodiscard]] int64_t buffer_bytes() const {
    return image_bytes_ + (rows_ - 1) * left_out_ + hole_bytes_;
  }
  [[nodiscard]] std::vector<Piece> pieces() const;

  // `elements` is null for an output.
  void fill(std::byte* image, const std::byte* elements) const;
  void read(const std::byte* image, std::byte* elements) const;

  // The first row that differs from `elements`, or -1.
  [[nodiscard]] int64_t changed_row(const std::byte* image, const std::byte* elements) const;

  // Where the poison was overwritten, in words; empty if it was not.
  [[nodiscard]] std::string damage(const std::byte* image) const;

 private:
  // A row is an index of the axes before `inner`.
  GuardedBuffer(const Tensor& tensor, uint8_t poison, int64_t inner, int64_t gap, int64_t left_out,
                bool tight);
  [[nodiscard]] int64_t start_of(int64_t row) const { return guard_ + row * (row_bytes_ + gap_); }

  std::byte poison_;
  int64_t gap_, left_out_;  // after each row
  int64_t rows_ = 1, row_bytes_, guard_, image_bytes_;
  int64_t hole_start_ = 0, hole_bytes_ = 0;  // in the image
  Shape strides_;
};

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
  // buffer in which it wrote where it must not. Throws PluginError. A case with Effort::far_block
  // runs in a large pool: see core/pool.h.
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
    GuardedBuffer buffer;
    Memory memory;
    std::string dtype;
    Shape shape;                    // as the kernel gets it
    std::optional<Tensor> moved{};  // what it gets in place of an index into a pool
  };
  Names run_in(Case& call, const Placement& placement, const Pool* pool);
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
  bool has_pools_ = false;                // among `kept_`
  int64_t host_bytes_granted_ = 0;        // for pools; the kernel may be holding them by now
};

}  // namespace fp8check
