#include "function.h"

#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstring>
#include <span>
#include <utility>

#include "numerics/names.h"
#include "run/buffers.h"

namespace fp8check::python {
namespace {

namespace nb = nanobind;

constexpr std::array kModes{"plain", "observed", "forced", "captured", "replayed", "asked"};

Function& self(void* context) { return *static_cast<Function*>(context); }

}  // namespace

Function::Function(std::string name, nb::handle runner, WorkerProgram successor)
    : name_(std::move(name)),
      runner_(runner),
      successor_(std::move(successor)),
      gpu_(nb::cast<decltype(gpu_)>(runner.attr("gpu"))) {
  facts_.placement = nb::cast<Keys>(runner.attr("placement"));
  for (const nb::handle path : runner.attr("tables")) {
    facts_.tables.emplace_back(nb::bytes(nb::steal(PyUnicode_EncodeFSDefault(path.ptr()))).c_str());
  }
  update_facts();
}

void Function::update_facts() {
  const nb::object latest = runner_.attr("new_facts")();
  if (latest.is_none()) return;
  facts_.versions = nb::cast<Keys>(latest[0]);
  facts_.sources = files_of(nb::cast<Sources>(latest[1]));
  facts_.warnings = nb::cast<Names>(latest[2]);
  has_new_facts_ = true;
}

void Function::update_observation() {
  const nb::object seen = runner_.attr("observation");
  observation = {nb::cast<std::string>(seen[0]), {}, nb::cast<bool>(seen[2])};
  for (const auto& [name, kernel, was_chosen] :
       nb::cast<std::vector<std::tuple<std::string, std::string, bool>>>(seen[1])) {
    observation.configs.push_back({name, kernel, was_chosen});
  }
}

KernelFacts Function::facts() {
  has_new_facts_ = false;
  return facts_;
}

bool Function::survives(fp8check_status /*status*/) {
  const nb::gil_scoped_acquire gil;
  return nb::cast<bool>(runner_.attr("is_healthy")());
}

std::shared_ptr<KernelHost> Function::prepare(const Case& /*next*/) {
  if (successor_.argv.empty() || survives(FP8CHECK_OK)) return nullptr;
  return std::make_shared<Worker>(successor_);
}

fp8check_plugin Function::plugin() {
  const auto open = [](void* context, fp8check_device* device, char*) {
    const auto [arch, product] = self(context).gpu_.value_or(decltype(gpu_)::value_type());
    std::snprintf(device->arch, sizeof device->arch, "%s", arch.c_str());
    std::snprintf(device->name, sizeof device->name, "%s", product.c_str());
    return FP8CHECK_OK;
  };
  const auto allocate = [](void* context, size_t bytes, void** memory, char* message) {
    *memory = self(context).allocate(bytes);
    if (*memory != nullptr) return FP8CHECK_OK;
    std::snprintf(message, FP8CHECK_MESSAGE_BYTES, "out of memory on the host");
    return FP8CHECK_UNAVAILABLE;
  };
  const auto release = [](void* context, void* memory) { self(context).buffers_.erase(memory); };
  const auto upload = [](void* context, void* to, const void* from, size_t bytes, char*) {
    self(context).upload(to, from, bytes);
    return FP8CHECK_OK;
  };
  const auto download = [](void*, void* to, const void* from, size_t bytes, char*) {
    std::memcpy(to, from, bytes);
    return FP8CHECK_OK;
  };
  const auto launch = [](void* context, const fp8check_call* call, char* message) {
    return self(context).run(*call, message);
  };
  return {name_.c_str(), this, gpu_ ? +open : nullptr, allocate, release, upload, download, launch};
}

void* Function::allocate(size_t bytes) {
  void* start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) return nullptr;
  int slot = 0;
  while (std::ranges::any_of(buffers_, [&](const auto& old) { return old.second.slot == slot; })) {
    ++slot;
  }
  const auto unmap = [bytes](uint8_t* old) { munmap(old, bytes); };
  buffers_[start] = {{static_cast<uint8_t*>(start), unmap}, bytes, slot};
  return start;
}

void Function::upload(void* to, const void* from, size_t bytes) {
  Buffer& buffer = buffer_at(to);
  if (std::exchange(buffer.has_run, false)) buffer.pieces.clear();
  const size_t offset = static_cast<uint8_t*>(to) - buffer.start.get();
  // A worker gets a large piece in parts.
  const auto last = buffer.pieces.rbegin();
  if (last != buffer.pieces.rend() && last->first + last->second == offset) {
    last->second += bytes;
  } else {
    buffer.pieces[offset] = bytes;
  }
  std::memcpy(to, from, bytes);
}

Function::Buffer& Function::buffer_at(const void* address) {
  return std::prev(buffers_.upper_bound(address))->second;
}

fp8check_status Function::run(const fp8check_call& call, char* message) {
  const nb::gil_scoped_acquire gil;
  nb::dict keys;
  for (const auto& [key, value] : std::span(call.keys, call.key_count)) keys[key] = value;
  Keys tuning;
  for (const auto& [key, value] : std::span(call.tuning, call.tuning_count)) tuning[key] = value;
  nb::list tensors;
  for (const fp8check_tensor& tensor : std::span(call.tensors, call.tensor_count)) {
    Buffer& buffer = buffer_at(tensor.data);
    buffer.has_run = true;
    using Start = decltype(buffer.start);
    const nb::capsule owner(new Start(buffer.start),
                            [](void* old) noexcept { delete static_cast<Start*>(old); });
    nb::dict pieces;
    for (const auto& [offset, bytes] : buffer.pieces) {
      pieces[nb::int_(offset)] =
          nb::ndarray<nb::numpy, uint8_t>(buffer.start.get() + offset, {bytes}, owner).cast();
    }
    tensors.append(nb::make_tuple(tensor.name, tensor.dtype,
                                  Shape(tensor.shape, tensor.shape + tensor.rank),
                                  Shape(tensor.strides, tensor.strides + tensor.rank),
                                  static_cast<uint8_t*>(tensor.data) - buffer.start.get(),
                                  buffer.slot, buffer.bytes, pieces));
  }
  try {
    const auto [answer, reason] = nb::cast<std::pair<std::string, std::string>>(
        runner_(call.arch, keys, tuning_of(tuning), tensors, kModes.at(mode.kind), mode.config));
    update_facts();
    update_observation();
    using enum PluginError::Detail;
    if (answer == "raised") throw PluginError(FP8CHECK_FAILED, reason, may_be_refusal);
    if (answer == "other-gpu") throw PluginError(FP8CHECK_UNSUPPORTED, reason, for_another_gpu);
    std::snprintf(message, FP8CHECK_MESSAGE_BYTES, "%s", reason.c_str());
    return static_cast<fp8check_status>(
        find_name("answer", answer, {"ok", "unsupported", "failed", "no-device", "unavailable"}));
  } catch (const nb::python_error& error) {
    if (!error.matches(nb::module_::import_("fp8check._core").attr("Error"))) rethrow_native(error);
    throw PluginError(FP8CHECK_UNSUPPORTED, nb::str(error.value()).c_str(),
                      PluginError::Detail::bad_usage);
  }
}

nb::dict tuning_of(const Keys& tuning) {
  const auto text_of = [](const std::string& bytes) {
    return nb::steal(PyUnicode_DecodeFSDefault(bytes.c_str()));
  };
  nb::dict columns;
  for (const auto& [name, cell] : tuning) columns[text_of(name)] = text_of(cell);
  return columns;
}

SourceFiles files_of(const Sources& sources) {
  SourceFiles files;
  for (const auto& [name, file] : sources) files[name] = {file.first, file.second};
  return files;
}

void rethrow_native(const nb::python_error& error) {
  const nb::module_ core = nb::module_::import_("fp8check._core");
  if (error.matches(core.attr("Error"))) throw Error(nb::str(error.value()).c_str());
  if (error.matches(core.attr("Unavailable"))) throw Unavailable(nb::str(error.value()).c_str());
  throw;
}

}  // namespace fp8check::python
