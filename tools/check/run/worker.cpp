#include "run/worker.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <sstream>
#include <utility>

#include "core/contract.h"
#include "gemm/gemm.h"

namespace fp8check {
namespace {

constexpr double kUsualSeconds = 600;
// A library that is pointed at a table builds its kernels when it is called.
constexpr double kCompilingSeconds = 3600;
// For all but running the kernel: a short --timeout must not fail the start of a GPU.
constexpr double kLeastSeconds = 60;

constexpr size_t kMostSlowStarts = 3;  // that fail in a row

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

}  // namespace

Worker::Worker(WorkerProgram program) : program_(std::move(program)), facts_{{}, program_.sources} {
  try {
    start();
  } catch (const PluginError& error) {
    if (error.status == FP8CHECK_UNSUPPORTED) throw Error(error.what());
    if (error.status != FP8CHECK_FAILED) throw Unavailable(error.what());
    throw Unavailable(fmt::format("cannot load {}: {}", program_.name, error.what()));
  }
}

void Worker::start() {
  process_ = std::make_unique<WorkerProcess>(program_.argv, variables_);
  const WorkerReply loaded = ask({WorkerRequest::load});
  if (name_.empty()) name_ = loaded.message.data();
  opens_ = process_->shared().opens;
}

void Worker::stop(bool gently) {
  if (process_ && gently) process_->dismiss();
  process_.reset();
  for (auto& entry : allocations_) entry.second.address = 0;
}

KernelFacts Worker::facts() {
  KernelFacts all = facts_;
  all.table_limits = program_.table_limits;
  if (program_.has_picked_keys) all.keys_at = std::bind_front(&Worker::keys_at, this);
  if (!unanswered_.empty()) all.warnings.push_back(unanswered_);
  return all;
}

// With no answer the contract stays strict, and the call itself shows whatever else is wrong.
Keys Worker::keys_at(const Case& contract, const Shape& shape) {
  if (!unreported_.empty()) return {};
  prepare(contract);
  std::string lengths;
  const auto dimensions = find_operation(contract.kernel).signature().dimensions_of(shape);
  for (size_t i = 0; i < shape.size(); ++i) {
    lengths += fmt::format("{}={} ", dimensions[i].name, shape[i]);
  }
  const std::vector<fp8check_setting> keys = settings_of(contract.keys);
  const std::vector<fp8check_setting> tuning = settings_of(contract.tuning);
  const fp8check_call call{
      contract.kernel.c_str(), contract.arch.c_str(), 0, nullptr, keys.size(), keys.data(),
      tuning.size(),           tuning.data()};
  const CallMode before = std::exchange(mode, {CallMode::asked, lengths});
  std::istringstream answer;
  try {
    answer.str(call_plugin([&](char* message) { return plugin().run(this, &call, message); }));
  } catch (const PluginError& error) {
    if (error.status != FP8CHECK_UNSUPPORTED && unanswered_.empty()) {
      unanswered_ = fmt::format(
          "the adapter could not tell which kernel its library picks at {}, so no keys of that "
          "kernel were set: {}",
          shape_text(shape), error.what());
    }
  } catch (...) {
    mode = before;
    throw;
  }
  mode = before;
  Keys picked;
  for (std::string key, value; std::getline(answer >> std::ws, key, '=') >> value;) {
    picked[key] = value;
  }
  return picked;
}

std::shared_ptr<KernelHost> Worker::prepare(const Case& next) {
  const Keys wanted = program_.variables_for ? program_.variables_for(next.tuning) : Keys();
  if (std::exchange(variables_, wanted) != wanted) {
    stop(true);
    failed_starts_.clear();
  }
  return nullptr;
}

// A forked child of the caller starts a worker of its own, since it would disturb its parent's.
void Worker::leave_if_forked() {
  if (process_ && !process_->is_ours()) stop(false);
}

// Replaces a process that has ended.
void Worker::ready() {
  leave_if_forked();
  if (!unreported_.empty()) throw PluginError(FP8CHECK_FAILED, std::exchange(unreported_, ""));
  if (process_) return;
  try {
    if (!program_.is_slow_to_start || failed_starts_.size() < kMostSlowStarts) {
      start();
      if (opens_) ask({WorkerRequest::open});
      return failed_starts_.clear();
    }
  } catch (const PluginError& error) {
    failed_starts_.emplace_back(error.what());
    process_survives_ = false;
  }
  throw PluginError(FP8CHECK_UNAVAILABLE,
                    "the kernel cannot be started again: " + failed_starts_.back());
}

// Throws PluginError unless the reply is FP8CHECK_OK, and comes in time.
WorkerReply Worker::receive(WorkerRequest::What what) {
  const bool runs = what == WorkerRequest::run;
  const double usual = variables_.empty() ? kUsualSeconds : kCompilingSeconds;
  const double seconds = program_.seconds > 0 ? program_.seconds : usual;
  const double least = program_.is_slow_to_start ? kUsualSeconds : kLeastSeconds;
  // release() must not throw, so only the requests that take long are interrupted.
  const WorkerReply reply = process_->receive(
      runs ? seconds : std::max(seconds, least), runs ? "the kernel" : program_.noun,
      runs || what == WorkerRequest::load ? program_.poll : nullptr);
  if (runs) observation = read_observation(process_->shared());
  if (reply.has_new_facts && (runs || what == WorkerRequest::load)) fetch_facts();
  if (reply.status == FP8CHECK_OK) return reply;
  process_survives_ = reply.survives;
  throw PluginError(static_cast<fp8check_status>(reply.status), reply.message.data(), reply.detail);
}

WorkerReply Worker::ask(const WorkerRequest& request) {
  process_->send(request);
  return receive(request.what);
}

// A file keeps its first checksum, since it may be edited later.
void Worker::fetch_facts() {
  ask({WorkerRequest::describe});
  KernelFacts fresh = read_facts(process_->shared());
  facts_.sources.merge(fresh.sources);
  fresh.versions.merge(facts_.versions);
  facts_.versions = fresh.versions;
  facts_.placement = fresh.placement;
  facts_.tables = fresh.tables;
  if (facts_.warnings.empty()) facts_.warnings = fresh.warnings;  // a new process would repeat them
}

fp8check_status Worker::attempt(void* worker, char* message,
                                const std::function<void(Worker&)>& work) {
  Worker& self = *static_cast<Worker*>(worker);
  self.process_survives_ = false;
  try {
    self.ready();
    work(self);
    return FP8CHECK_OK;
  } catch (const PluginError& error) {
    if (!self.process_survives_) self.stop(false);
    std::snprintf(message, FP8CHECK_MESSAGE_BYTES, "%s", error.what());
    if (error.detail != PluginError::Detail::none) throw;  // a status has no room for it
    return error.status;
  } catch (...) {
    self.stop(false);  // it still owes a reply
    throw;
  }
}

uint64_t Worker::address_of(const void* handle) {
  const auto wanted = reinterpret_cast<uint64_t>(handle);
  auto& [start, allocation] = *std::prev(allocations_.upper_bound(wanted));
  if (allocation.address == 0) {
    allocation.address = ask({WorkerRequest::allocate, 0, allocation.bytes}).address;
  }
  return allocation.address + (wanted - start);
}

void* Worker::allocate(size_t bytes) {
  const uint64_t address = ask({WorkerRequest::allocate, 0, bytes}).address;
  allocations_[next_handle_] = {bytes, address};
  const uint64_t next = next_handle_ + round_up(static_cast<int64_t>(bytes) + 1, 1 << 12);
  return reinterpret_cast<void*>(std::exchange(next_handle_, next));
}

void Worker::release(void* handle) {
  leave_if_forked();
  const Allocation gone = allocations_.extract(reinterpret_cast<uint64_t>(handle)).mapped();
  if (gone.address == 0) return;
  std::array<char, FP8CHECK_MESSAGE_BYTES> why{};
  attempt(this, why.data(), [&](Worker&) {
    ask({WorkerRequest::release, gone.address, gone.bytes});
  });
  unreported_ = why.data();
}

// `host` is read for an upload, and written for a download.
void Worker::transfer(WorkerRequest::What what, const void* handle, std::byte* host, size_t bytes) {
  const uint64_t address = address_of(handle);
  const size_t pieces = (bytes + kSlotBytes - 1) / kSlotBytes;
  const auto length = [&](size_t i) { return std::min(kSlotBytes, bytes - i * kSlotBytes); };
  const auto slot = [&](size_t i) { return process_->shared().slots[i % kSlots].data(); };
  for (size_t sent = 0, done = 0; done < pieces; ++done) {
    for (; sent < std::min(pieces, done + kSlots); ++sent) {
      if (what == WorkerRequest::upload)
        std::memcpy(slot(sent), host + sent * kSlotBytes, length(sent));
      process_->send({what, address + sent * kSlotBytes, length(sent), sent % kSlots});
    }
    try {
      receive(what);
    } catch (const PluginError& error) {
      // Other pieces are under way, so the process cannot go on.
      process_survives_ = false;
      if (error.status != FP8CHECK_UNSUPPORTED) throw;
      throw PluginError(FP8CHECK_UNAVAILABLE, error.what());
    }
    if (what == WorkerRequest::download)
      std::memcpy(host + done * kSlotBytes, slot(done), length(done));
  }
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
  try {
    const WorkerReply reply = ask({.what = WorkerRequest::run,
                                   .address = reinterpret_cast<uint64_t>(packer.add(&moved, 1)),
                                   .mode = mode.kind,
                                   .config = packer.add(mode.config.c_str())});
    if (!std::exchange(has_run_, true)) fetch_facts();  // the first call may load libraries
    return reply.message.data();
  } catch (const PluginError& error) {
    const uint64_t address = process_->shared().fault_address;
    if (address == 0) throw;
    throw PluginError(error.status, error.what() + near_miss(address, call, tensors));
  }
}

fp8check_plugin Worker::plugin() {
  const auto open = [](void* worker, fp8check_device* device, char* message) {
    return attempt(worker, message, [&](Worker& self) {
      self.ask({WorkerRequest::open});
      *device = self.process_->shared().device;
      self.fetch_facts();
    });
  };
  const auto allocate = [](void* worker, size_t bytes, void** memory, char* message) {
    return attempt(worker, message, [&](Worker& self) { *memory = self.allocate(bytes); });
  };
  const auto release = [](void* worker, void* memory) {
    static_cast<Worker*>(worker)->release(memory);
  };
  const auto upload = [](void* worker, void* to, const void* from, size_t bytes, char* message) {
    return attempt(worker, message, [&](Worker& self) {
      self.transfer(WorkerRequest::upload, to, static_cast<std::byte*>(const_cast<void*>(from)),
                    bytes);
    });
  };
  const auto download = [](void* worker, void* to, const void* from, size_t bytes, char* message) {
    return attempt(worker, message, [&](Worker& self) {
      self.transfer(WorkerRequest::download, from, static_cast<std::byte*>(to), bytes);
    });
  };
  const auto run = [](void* worker, const fp8check_call* call, char* message) {
    return attempt(worker, message, [&](Worker& self) {
      std::snprintf(message, FP8CHECK_MESSAGE_BYTES, "%s", self.run(*call).c_str());
    });
  };
  return {name_.c_str(), this, opens_ ? +open : nullptr, allocate, release, upload, download, run};
}

}  // namespace fp8check
