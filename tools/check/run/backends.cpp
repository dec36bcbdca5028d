// Opening a subject.
#include <dlfcn.h>
#include <fmt/format.h>

#include <algorithm>
#include <chrono>
#include <cstring>

#include "fast/parallel.h"
#include "run/gpus.h"
#include "run/library.h"
#include "run/state.h"

namespace fp8check {
namespace {

namespace fs = std::filesystem;

constexpr const char* kNeedsArch =
    "no GPU is here to decide the arch: name one, as in --arch gfx950";

// The folder of the program or library that holds this code.
fs::path home() {
  Dl_info own{};
  dladdr(reinterpret_cast<const void*>(&home), &own);
  std::error_code ignored;
  const bool library = own.dli_fname != nullptr && std::strstr(own.dli_fname, ".so") != nullptr;
  return fs::canonical(library ? own.dli_fname : "/proc/self/exe", ignored).parent_path();
}

Subject open_module(const std::string& module, const std::string& toolkit,
                    const std::string& arch) {
  for (const char* folder : {".", "fp8check", "../lib/fp8check", "../lib64/fp8check"}) {
    const fs::path library = home() / folder / ("libfp8check-" + module + ".so");
    try {
      if (fs::exists(library)) return Subject::plugin(library, arch);
    } catch (const Error& error) {
      throw Unavailable(error.what());
    }
  }
  throw Unavailable(
      fmt::format("this build has no {} back end: install {} and build again", module, toolkit));
}

Vendor vendor_of(const std::string& arch) {
  return arch.starts_with("gfx") ? Vendor::amd : Vendor::nvidia;
}

Subject open_built_in(const std::string& arch) {
  return vendor_of(arch) == Vendor::amd ? open_module("hip", "ROCm", arch)
                                        : open_module("cuda", "CUDA", arch);
}

bool is_known(const std::string& arch) {
  const Names known = names_in(all_archs());
  return std::count(known.begin(), known.end(), arch) > 0;
}

std::string describe(const std::vector<Gpu>& gpus) {
  Names archs;
  for (const Gpu& gpu : gpus) archs.push_back(gpu.arch.empty() ? "an unusable one" : gpu.arch);
  return gpus.empty() ? "this machine has no GPU"
                      : fmt::format("this machine has {}", fmt::join(archs, ", "));
}

// The arch of the GPU that a plug-in will use, and its name.
std::pair<std::string, std::string> open_device(const fp8check_plugin& plugin) {
  fp8check_device device{};
  try {
    call_plugin([&](char* why) { return plugin.open(plugin.context, &device, why); });
  } catch (const PluginError& error) {
    throw Unavailable(fmt::format("{} cannot run here: {}", plugin.name, error.what()));
  }
  return {{device.arch, strnlen(device.arch, sizeof device.arch)},
          {device.name, strnlen(device.name, sizeof device.name)}};
}

// Emulation is no process that could be killed, so it looks at the clock between its blocks.
struct Timed {
  fp8check_plugin inner;
  double seconds;

  static fp8check_status run(void* context, const fp8check_call* call, char* message) {
    const Timed& timed = *static_cast<Timed*>(context);
    const auto end =
        std::chrono::steady_clock::now() + std::chrono::duration<double>(timed.seconds);
    const auto late = [&] { return timed.seconds > 0 && std::chrono::steady_clock::now() > end; };
    std::optional<fast::Polling> polling;
    if (timed.seconds > 0) {
      polling.emplace([&] {
        if (late()) throw std::runtime_error("late");
      });
    }
    const fp8check_status status = timed.inner.run(timed.inner.context, call, message);
    if (!late()) return status;
    std::snprintf(message, FP8CHECK_MESSAGE_BYTES, "%s",
                  timed_out("the kernel", timed.seconds).c_str());
    return FP8CHECK_FAILED;
  }
};

}  // namespace

Subject::Subject(std::shared_ptr<State> state) : state_(std::move(state)) {}

Subject::Subject(const fp8check_plugin& plugin, const std::string& arch) {
  check_complete(plugin);
  state_ = std::make_shared<State>(State{plugin.name, arch.empty() ? "" : find_arch(arch).name, "",
                                         RanOn::external, nullptr, nullptr, Buffers(plugin)});
  if (plugin.open == nullptr) {
    if (arch.empty()) throw Error(kNeedsArch);
    return;
  }
  const auto [found, product] = open_device(plugin);
  if (arch.empty() ? !is_known(found) : found != state_->arch) {
    throw Unavailable(
        fmt::format("the GPU in use, {}, is {}, {}", product, found,
                    arch.empty() ? "which fp8check has no model of" : "and not " + state_->arch));
  }
  state_->arch = found;
  state_->device = product;
  state_->ran_on = RanOn::device;
}

Subject Subject::plugin(const fs::path& library, const std::string& arch) {
  if (Isolation::current() == nullptr) return {load_plugin(library), arch};
  const auto worker = std::make_shared<Worker>(*Isolation::current(), library);
  Subject subject(worker->plugin(), arch);
  subject.state_->context = worker;
  subject.state_->worker = worker.get();
  return subject;
}

Subject Subject::backend(const std::string& name, const std::string& arch) {
  find_name("back end", name, {"auto", "device", "emulated", "cublaslt"});
  std::string chosen = arch.empty() ? "" : find_arch(arch).name;
  const std::vector<Gpu> gpus =
      name == "emulated" && !arch.empty() ? std::vector<Gpu>{} : gpus_present();
  const auto match = std::find_if(gpus.begin(), gpus.end(), [&](const Gpu& gpu) {
    if (chosen.empty()) return is_known(gpu.arch);
    return gpu.arch == chosen || (gpu.arch.empty() && chosen.starts_with("sm_"));
  });
  const bool present = match != gpus.end();
  if (present && chosen.empty()) chosen = match->arch;

  if (name == "cublaslt" && vendor_of(chosen) == Vendor::amd) {
    throw Error("cuBLASLt runs on NVIDIA GPUs, and " + chosen + " is AMD's");
  }
  if ((name == "device" || name == "cublaslt") && !present) {
    throw Unavailable(fmt::format("the back end '{}' needs a {} GPU, but {}", name,
                                  chosen.empty() ? "supported" : chosen, describe(gpus)));
  }
  if (chosen.empty()) throw Error(kNeedsArch);
  if (name == "cublaslt") return open_module("cublaslt", "CUDA with cuBLASLt", chosen);
  if (name != "emulated" && present) return open_built_in(chosen);

  auto emulation = std::make_unique<Emulation>(find_arch(chosen));
  fp8check_plugin plugin = emulation->plugin();
  const auto timed = std::make_shared<Timed>(
      Timed{plugin, Isolation::current() != nullptr ? Isolation::current()->seconds : 0});
  plugin.context = timed.get();
  plugin.run = Timed::run;
  return Subject(std::make_shared<State>(State{plugin.name, chosen, "", RanOn::emulated,
                                               std::move(emulation), timed, Buffers(plugin)}));
}

const std::string& Subject::arch() const { return state_->arch; }

Report Subject::new_report() const {
  Report report{state_->name, state_->device, std::nullopt, {}};
  if (state_->worker != nullptr) {
    report.versions = state_->worker->versions();
    report.sources = state_->worker->sources();
  }
  return report;
}

}  // namespace fp8check
