#include "run/buffers.h"

#include <fmt/format.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <utility>

#include "core/contract.h"
#include "core/pool.h"
#include "fast/memory.h"
#include "gemm/gemm.h"
#include "io/file.h"

namespace fp8check {
namespace {

constexpr int64_t kGap = 128;  // between padded rows; it keeps their alignment

std::shared_ptr<std::byte> host_memory(int64_t bytes) {
  void* memory = std::aligned_alloc(kBufferAlignment, round_up(bytes, kBufferAlignment));
  if (memory == nullptr) throw std::bad_alloc();
  fast::prefer_huge_pages(static_cast<std::byte*>(memory), bytes);
  return {static_cast<std::byte*>(memory), std::free};
}

// Each tensor has a gap of its own, so that one's stride cannot stand in for another's.
GuardedBuffer guarded_buffer_of(const std::string& name, const Tensor& tensor,
                                const Placement& placement) {
  const uint8_t poison = poison_of(tensor.dtype(), placement.finite_poison && is_output(name));
  if (name == placement.far) return GuardedBuffer::far_apart(tensor, poison);
  const auto padded = std::ranges::find(placement.padded, name);
  return {tensor, poison,
          padded == placement.padded.end() ? 0 : kGap * (placement.padded.end() - padded),
          placement.tight && !is_output(name)};
}

std::map<std::string, Shape> shapes_of(const Case& call) {
  std::map<std::string, Shape> shapes;
  for (const auto& [name, tensor] : call.tensors) shapes[name] = tensor.shape();
  return shapes;
}

// Takes an output from its image, or compares an input with it. Returns any damage, in words.
std::string read_back(const std::string& name, Tensor& tensor, const GuardedBuffer& buffer,
                      const std::byte* image) {
  if (is_output(name)) {
    tensor = Tensor(tensor.dtype(), tensor.shape());
    buffer.read(image, tensor.data());
  } else if (const int64_t row = buffer.changed_row(image, tensor.data()); row >= 0) {
    return fmt::format("the kernel changed row {} of its input '{}'", row, name);
  }
  const std::string where = buffer.damage(image);
  return where.empty() ? "" : fmt::format("the kernel wrote {} '{}'", where, name);
}

// The bytes that a process can still fill, by the kernel's estimate and a container's limit.
int64_t available_host_memory() {
  int64_t available = INT64_MAX;
  std::ifstream counts("/proc/meminfo");
  for (std::string word; counts >> word;) {
    int64_t kilobytes = 0;
    if (word == "MemAvailable:" && counts >> kilobytes) available = kilobytes << 10;
  }
  for (const char* file :
       {"/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"}) {
    if (int64_t limit = 0; std::ifstream(file) >> limit) available = std::min(available, limit);
  }
  return available;
}

// Frameworks and the system have no common status for it.
bool tells_of_no_memory(std::string_view message) {
  return std::ranges::any_of(
      std::array{"out of memory", "lack of memory", "allocate memory", "bad_alloc"},
      [&](const char* words) { return message.find(words) != std::string_view::npos; });
}

// A handler of exit() can reach nothing else.
std::atomic<int> calls_under_way = 0;
std::atomic<pid_t> calling_process = 0;

void fail_the_exit() {
  if (calls_under_way == 0 || getpid() != calling_process) return;
  std::fflush(nullptr);
  write_all(STDERR_FILENO, "fp8check: FAIL: the kernel under test ended the process\n");
  _exit(1);
}

// While one lasts, exit() ends the process with status 1, whatever status it was given.
class KernelCall {
 public:
  KernelCall() {
    [[maybe_unused]] static const int registered =
        std::atexit(fail_the_exit) + std::at_quick_exit(fail_the_exit);
    calling_process = process_;
    ++calls_under_way;
  }
  ~KernelCall() {
    end_if_forked_from(process_);
    --calls_under_way;
  }
  KernelCall(const KernelCall&) = delete;
  KernelCall& operator=(const KernelCall&) = delete;

 private:
  pid_t process_ = getpid();
};

}  // namespace

std::vector<fp8check_setting> settings_of(const Keys& keys) {
  std::vector<fp8check_setting> settings;
  for (const auto& [key, value] : keys) settings.push_back({key.c_str(), value.c_str()});
  return settings;
}

std::string call_plugin(const std::function<fp8check_status(char* message)>& function) {
  std::array<char, FP8CHECK_MESSAGE_BYTES + 1> message{};
  fp8check_status status = FP8CHECK_OK;
  try {
    status = function(message.data());
  } catch (const PluginError& error) {
    if (error.detail == PluginError::Detail::bad_usage) throw Error(error.what());
    throw;
  }
  if (status != FP8CHECK_OK) {
    throw PluginError(status, message[0] == 0 ? "the plug-in gave no reason" : message.data());
  }
  return message.data();
}

void end_if_forked_from(pid_t process) {
  if (getpid() != process) _exit(0);
}

std::shared_ptr<std::byte> fenced_memory(int64_t bytes, int64_t fence) {
  const int64_t usable = round_up(bytes, getpagesize());
  const int64_t whole = usable + 2 * fence;
  void* mapped =
      mmap(nullptr, whole, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapped == MAP_FAILED) throw std::bad_alloc();
  std::byte* start = static_cast<std::byte*>(mapped) + fence;
  std::shared_ptr<std::byte> memory(start + usable - bytes,
                                    [=](std::byte*) { munmap(mapped, whole); });
  if (mprotect(start, usable, PROT_READ | PROT_WRITE) != 0) throw std::bad_alloc();
  return memory;
}

uint8_t poison_of(Dtype dtype, bool finite) {
  if (finite) return 0x5A;
  return format_of(dtype).poison_byte();
}

std::byte* Buffers::image_of(const Placed& placed) {
  const int64_t bytes = placed.buffer.image_bytes();
  if (plugin_.allocate == nullptr && bytes == placed.buffer.buffer_bytes()) {
    return placed.memory.start.get();
  }
  if (staging_.bytes < bytes) {
    staging_ = {};
    staging_ = {host_memory(bytes), bytes};
  }
  return staging_.start.get();
}

Buffers::Memory Buffers::allocate(int64_t bytes) const {
  if (plugin_.allocate == nullptr) return {fenced_memory(bytes, getpagesize()), bytes};
  void* start = nullptr;
  call_plugin([&](char* why) { return plugin_.allocate(plugin_.context, bytes, &start, why); });
  const auto release = [plugin = plugin_](std::byte* old) { plugin.release(plugin.context, old); };
  return {{static_cast<std::byte*>(start), release}, bytes};
}

Buffers::Memory Buffers::kept(const std::string& name, int64_t bytes) {
  Memory& memory = kept_[name];
  if (memory.bytes < bytes) {
    memory = {};
    memory = allocate(bytes);
  }
  return memory;
}

const Case* Buffers::last_like(const Case& call) const {
  return shapes_of(call) == last_shapes_ ? &last_ : nullptr;
}

template <class Transfer>
void Buffers::copy(Transfer transfer, std::byte* to, const std::byte* from, int64_t bytes) const {
  if (transfer != nullptr) {
    call_plugin([&](char* why) { return transfer(plugin_.context, to, from, bytes, why); });
  } else if (to != from) {
    std::memcpy(to, from, bytes);
  }
}

void Buffers::upload(const std::string& name, const Tensor& tensor) {
  const Placed& placed = placed_.at(name);
  std::byte* image = image_of(placed);
  placed.buffer.fill(image, is_output(name) ? nullptr : placed.moved.value_or(tensor).data());
  for (const GuardedBuffer::Piece& piece : placed.buffer.pieces()) {
    copy(plugin_.upload, placed.memory.start.get() + piece.in_buffer, image + piece.in_image,
         piece.bytes);
  }
}

void Buffers::launch(const Case& call) {
  std::vector<fp8check_tensor> tensors;
  for (const auto& [name, tensor] : call.tensors) {
    const Placed& placed = placed_.at(name);
    tensors.push_back({name.c_str(), placed.dtype.c_str(), placed.shape.size(), placed.shape.data(),
                       placed.buffer.strides().data(),
                       placed.memory.start.get() + placed.buffer.first_element()});
  }
  const Keys settled = keys_for_kernel(call);
  const std::vector<fp8check_setting> keys = settings_of(settled);
  const std::vector<fp8check_setting> tuning = settings_of(call.tuning);
  const fp8check_call arguments{call.kernel.c_str(), call.arch.c_str(), tensors.size(),
                                tensors.data(),      keys.size(),       keys.data(),
                                tuning.size(),       tuning.data()};
  picked_ = call_plugin([&](char* why) {
    const KernelCall guard;
    return plugin_.run(plugin_.context, &arguments, why);
  });
  last_shapes_ = shapes_of(call);
  last_ = {};
}

// Either the outputs or the inputs.
Names Buffers::download(Case& call, bool outputs) {
  Names damage;
  for (auto& [name, tensor] : call.tensors) {
    if (is_output(name) != outputs) continue;
    Placed& placed = placed_.at(name);
    std::byte* image = image_of(placed);
    for (const GuardedBuffer::Piece& piece : placed.buffer.pieces()) {
      copy(plugin_.download, image + piece.in_image, placed.memory.start.get() + piece.in_buffer,
           piece.bytes);
    }
    const std::string found =
        read_back(name, placed.moved ? *placed.moved : tensor, placed.buffer, image);
    if (!found.empty()) damage.push_back(found);
    if (outputs) last_.tensors[name] = tensor;
  }
  return damage;
}

Names Buffers::run(Case& call, const Placement& placement) {
  const std::optional<Pool> pool = pool_of(call);
  if (!pool) {
    // Pools are too large to keep for the rest of a check.
    if (std::exchange(has_pools_, false)) kept_.clear();
    return run_in(call, placement, nullptr);
  }
  const std::string where = "; " + pool->describe(call.probe);
  try {
    // A kernel on the host fills its outputs' pools, and perhaps a copy of each.
    const int64_t wanted = 2 * pool->output_bytes();
    if (plugin_.open == nullptr && wanted > host_bytes_granted_) {
      if (wanted > available_host_memory()) throw std::bad_alloc();
      host_bytes_granted_ = wanted;
    }
    has_pools_ = true;
    return run_in(call, placement, &*pool);
  } catch (const std::bad_alloc&) {
    throw PluginError(FP8CHECK_UNAVAILABLE, "the host has too little memory" + where);
  } catch (const PluginError& error) {
    if (tells_of_no_memory(error.what()))
      throw PluginError(FP8CHECK_UNAVAILABLE, error.what() + where);
    throw PluginError(error.status, error.what() + where, error.detail);
  }
}

Names Buffers::run_in(Case& call, const Placement& placement, const Pool* pool) {
  placed_.clear();
  for (const auto& [name, tensor] : call.tensors) {
    Placed placed{guarded_buffer_of(name, tensor, placement),
                  {},
                  std::string(name_of(tensor.dtype())),
                  tensor.shape()};
    if (pool != nullptr && std::ranges::count(pool->caches, name) > 0) {
      placed.buffer.add_hole(pool->near_blocks * tensor.strides().front(), pool->hole_bytes);
      placed.shape.front() += pool->unused_blocks;
    }
    if (pool != nullptr && name == pool->index) placed.moved = pool->moved(tensor);
    const int64_t bytes = placed.buffer.buffer_bytes();
    placed.memory = placement.tight && !is_output(name)
                        ? allocate(bytes)
                        : kept(name == placement.far ? "" : name, bytes);
    placed_.emplace(name, std::move(placed));
    if (!is_output(name)) upload(name, tensor);
  }
  const Names around_outputs = rerun(call);
  Names damage = check_inputs(call);
  damage.insert(damage.end(), around_outputs.begin(), around_outputs.end());
  return damage;
}

Names Buffers::rerun(Case& call) {
  for (const auto& [name, tensor] : call.tensors) {
    if (is_output(name)) upload(name, tensor);
  }
  launch(call);
  return download(call, true);
}

Names Buffers::check_inputs(Case& call) { return download(call, false); }

}  // namespace fp8check
