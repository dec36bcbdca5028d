#include "run/worker.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <sstream>
#include <utility>

#include "gemm/gemm.h"
#include "io/sources.h"
#include "run/buffers.h"
#include "run/worker_process.h"

namespace fp8check {
namespace {

constexpr double kUsualSeconds = 600;
// For all but running the kernel: a short --timeout must not fail the start of a GPU.
constexpr double kLeastSeconds = 60;

const Isolation* current_isolation = nullptr;

// Lays a call out in shared memory, with pointers that are valid in the worker.
class Packer {
 public:
  explicit Packer(SharedMemory& shared) : shared_(shared) {}

  template <class T>
  const T* add(const T* items, size_t count) {
    const size_t start = used_;
    used_ += round_up(static_cast<int64_t>(count * sizeof(T)), 8);
    if (used_ > sizeof shared_.slots) {
      throw PluginError(FP8CHECK_UNAVAILABLE, "the case's keys and tuning are too long");
    }
    if (count > 0) {
      std::memcpy(reinterpret_cast<std::byte*>(&shared_) + start, items, count * sizeof(T));
    }
    return reinterpret_cast<const T*>(shared_.own_address + start);
  }

  const char* add(const char* text) { return add(text, std::strlen(text) + 1); }

  const fp8check_setting* add_settings(const fp8check_setting* settings, size_t count) {
    std::vector<fp8check_setting> moved(settings, settings + count);
    for (fp8check_setting& setting : moved) setting = {add(setting.key), add(setting.value)};
    return add(moved.data(), count);
  }

 private:
  SharedMemory& shared_;
  size_t used_ = 0;
};

// Says which tensor an access missed, if it came close to one.
std::string near_miss(uint64_t address, const fp8check_call& call,
                      const std::vector<fp8check_tensor>& placed) {
  std::string said;
  uint64_t nearest = 1 << 22;
  for (size_t i = 0; i < placed.size(); ++i) {
    const fp8check_tensor& tensor = call.tensors[i];
    const auto start = reinterpret_cast<uint64_t>(placed[i].data);
    uint64_t end = start + size_of(parse_dtype(tensor.dtype));
    for (size_t axis = 0; axis < tensor.rank; ++axis) {
      end += (tensor.shape[axis] - 1) * tensor.strides[axis];
    }
    const uint64_t distance = address < start ? start - address : address - end;
    if (distance >= nearest) continue;
    nearest = distance;
    said = fmt::format(", touching memory {} bytes {} of '{}'", distance,
                       address < start ? "before the start" : "past the end", tensor.name);
  }
  return said;
}

Answer ask(WorkerProcess& process, const Order& order, double seconds) {
  process.send(order);
  return process.receive(std::max(seconds, kLeastSeconds));
}

Keys ask_versions(WorkerProcess& process) {
  ask(process, {Order::versions}, 0);
  const auto& text = process.shared().versions;
  std::istringstream lines({text.data(), strnlen(text.data(), text.size())});
  Keys versions;
  for (std::string line; std::getline(lines, line);) {
    const size_t equals = line.find('=');
    if (equals != std::string::npos) versions[line.substr(0, equals)] = line.substr(equals + 1);
  }
  return versions;
}

// `host` is read for an upload, and written for a download.
void transfer(WorkerProcess& process, Order::What what, uint64_t address, std::byte* host,
              size_t bytes, double seconds) {
  const size_t pieces = (bytes + kSlotBytes - 1) / kSlotBytes;
  const auto length = [&](size_t i) { return std::min(kSlotBytes, bytes - i * kSlotBytes); };
  const auto slot = [&](size_t i) { return process.shared().slots[i % kSlots].data(); };
  for (size_t sent = 0, done = 0; done < pieces; ++done) {
    for (; sent < std::min(pieces, done + kSlots); ++sent) {
      if (what == Order::upload) std::memcpy(slot(sent), host + sent * kSlotBytes, length(sent));
      process.send({what, address + sent * kSlotBytes, length(sent), sent % kSlots});
    }
    try {
      process.receive(std::max(seconds, kLeastSeconds));
    } catch (const PluginError& error) {
      // Other pieces are under way, so the process cannot go on.
      if (error.status != FP8CHECK_UNSUPPORTED) throw;
      throw PluginError(FP8CHECK_UNAVAILABLE, error.what());
    }
    if (what == Order::download) std::memcpy(host + done * kSlotBytes, slot(done), length(done));
  }
}

Worker& self(void* context) { return *static_cast<Worker*>(context); }

}  // namespace

std::string timed_out(const char* who, double seconds) {
  return fmt::format("{} timed out after {} s (see --timeout)", who, seconds);
}

Isolation::Isolation(Names words, double limit) : program(std::move(words)), seconds(limit) {
  current_isolation = this;
}

Isolation::~Isolation() { current_isolation = nullptr; }

const Isolation* Isolation::current() { return current_isolation; }

Worker::Worker(const Isolation& isolation, const std::filesystem::path& library)
    : command_(isolation.program),
      seconds_(isolation.seconds > 0 ? isolation.seconds : kUsualSeconds) {
  command_.push_back(std::filesystem::absolute(library));
  add_source(sources_, library.filename(), library);
  try {
    start();
  } catch (const PluginError& error) {
    if (error.status == FP8CHECK_UNSUPPORTED) throw Error(error.what());
    throw Unavailable(fmt::format("cannot load {}: {}", library.string(), error.what()));
  }
}

Worker::~Worker() {
  if (process_) process_->dismiss();
}

void Worker::start() {
  process_ = std::make_unique<WorkerProcess>(command_);
  const Answer loaded = ask(*process_, {Order::load}, seconds_);
  if (name_.empty()) name_ = loaded.message.data();
  opens_ = process_->shared().opens;
}

// Replaces a process that has ended.
void Worker::ready() {
  if (!unreported_.empty()) throw PluginError(FP8CHECK_FAILED, std::exchange(unreported_, ""));
  if (process_) return;
  try {
    start();
    if (opens_) ask(*process_, {Order::open}, seconds_);
  } catch (const PluginError& error) {
    throw PluginError(FP8CHECK_UNAVAILABLE,
                      fmt::format("the kernel cannot be started again: {}", error.what()));
  }
}

template <class Work>
fp8check_status Worker::attempt(char* message, const Work& work) {
  try {
    ready();
    work();
    return FP8CHECK_OK;
  } catch (const PluginError& error) {
    std::snprintf(message, FP8CHECK_MESSAGE_BYTES, "%s", error.what());
    if (error.status != FP8CHECK_UNSUPPORTED) {
      process_.reset();
      for (auto& entry : allocations_) entry.second.address = 0;
    }
    return error.status;
  }
}

uint64_t Worker::address_of(const void* handle) {
  const auto wanted = reinterpret_cast<uint64_t>(handle);
  auto& [start, allocation] = *std::prev(allocations_.upper_bound(wanted));
  if (allocation.address == 0) {
    allocation.address = ask(*process_, {Order::allocate, 0, allocation.bytes}, seconds_).address;
  }
  return allocation.address + (wanted - start);
}

void* Worker::allocate(size_t bytes) {
  const uint64_t address = ask(*process_, {Order::allocate, 0, bytes}, seconds_).address;
  allocations_[next_handle_] = {bytes, address};
  const uint64_t next = next_handle_ + round_up(static_cast<int64_t>(bytes) + 1, 1 << 12);
  return reinterpret_cast<void*>(std::exchange(next_handle_, next));
}

void Worker::release(void* handle) {
  const Allocation gone = allocations_.extract(reinterpret_cast<uint64_t>(handle)).mapped();
  if (gone.address == 0) return;
  std::array<char, FP8CHECK_MESSAGE_BYTES> why{};
  attempt(why.data(), [&] {
    ask(*process_, {Order::release, gone.address, gone.bytes}, seconds_);
  });
  unreported_ = why.data();
}

std::string Worker::run(const fp8check_call& call) {
  Packer packer(process_->shared());
  std::vector<fp8check_tensor> tensors(call.tensors, call.tensors + call.tensor_count);
  for (fp8check_tensor& tensor : tensors) {
    tensor = {packer.add(tensor.name),
              packer.add(tensor.dtype),
              tensor.rank,
              packer.add(tensor.shape, tensor.rank),
              packer.add(tensor.strides, tensor.rank),
              reinterpret_cast<void*>(address_of(tensor.data))};
  }
  const fp8check_call moved{
      packer.add(call.kernel), packer.add(call.arch),
      tensors.size(),          packer.add(tensors.data(), tensors.size()),
      call.key_count,          packer.add_settings(call.keys, call.key_count),
      call.tuning_count,       packer.add_settings(call.tuning, call.tuning_count)};
  process_->send({Order::run, reinterpret_cast<uint64_t>(packer.add(&moved, 1))});
  try {
    const Answer answer = process_->receive(seconds_, "the kernel");
    // Some libraries are loaded by the first call.
    if (!std::exchange(has_run_, true)) {
      versions_ = ask_versions(*process_);
      add_loaded_libraries(sources_, process_->id(), command_.back());
    }
    return answer.message.data();
  } catch (const PluginError& error) {
    const uint64_t address = process_->shared().fault_address;
    if (address == 0) throw;
    throw PluginError(error.status, error.what() + near_miss(address, call, tensors));
  }
}

fp8check_plugin Worker::plugin() {
  const auto open = [](void* context, fp8check_device* device, char* message) {
    Worker& worker = self(context);
    return worker.attempt(message, [&] {
      ask(*worker.process_, {Order::open}, worker.seconds_);
      *device = worker.process_->shared().device;
      worker.versions_ = ask_versions(*worker.process_);
    });
  };
  const auto allocate = [](void* context, size_t bytes, void** memory, char* message) {
    return self(context).attempt(message, [&] { *memory = self(context).allocate(bytes); });
  };
  const auto release = [](void* context, void* memory) { self(context).release(memory); };
  const auto upload = [](void* context, void* to, const void* from, size_t bytes, char* message) {
    Worker& worker = self(context);
    return worker.attempt(message, [&] {
      transfer(*worker.process_, Order::upload, worker.address_of(to),
               static_cast<std::byte*>(const_cast<void*>(from)), bytes, worker.seconds_);
    });
  };
  const auto download = [](void* context, void* to, const void* from, size_t bytes, char* message) {
    Worker& worker = self(context);
    return worker.attempt(message, [&] {
      transfer(*worker.process_, Order::download, worker.address_of(from),
               static_cast<std::byte*>(to), bytes, worker.seconds_);
    });
  };
  const auto run = [](void* context, const fp8check_call* call, char* message) {
    return self(context).attempt(message, [&] {
      std::snprintf(message, FP8CHECK_MESSAGE_BYTES, "%s", self(context).run(*call).c_str());
    });
  };
  return {name_.c_str(), this, opens_ ? +open : nullptr, allocate, release, upload, download, run};
}

}  // namespace fp8check
