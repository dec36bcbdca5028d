// Opening a subject.
#include <dlfcn.h>
#include <fmt/format.h>

#include <algorithm>
#include <cstring>

#include "run/gpus.h"
#include "run/state.h"

namespace fp8check {
namespace {

namespace fs = std::filesystem;

constexpr const char* kNeedsArch =
    "no GPU is here to decide the arch: name one, as in --arch gfx950";

// Throws `Failure`. The library stays loaded: GPU runtimes do not survive being unloaded.
template <class Failure>
const fp8check_plugin& load_plugin(const fs::path& library) {
  void* handle = dlopen(fs::absolute(library).c_str(), RTLD_NOW | RTLD_LOCAL);
  if (handle == nullptr) throw Failure(fmt::format("cannot load {}", dlerror()));
  const auto entry =
      reinterpret_cast<decltype(&fp8check_plugin_v1)>(dlsym(handle, "fp8check_plugin_v1"));
  const fp8check_plugin* plugin = entry == nullptr ? nullptr : entry();
  if (plugin == nullptr) {
    throw Failure(library.string() + " is no plug-in: it must export fp8check_plugin_v1");
  }
  return *plugin;
}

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
    if (fs::exists(library)) return {load_plugin<Unavailable>(library), arch};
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

}  // namespace

Subject::Subject(std::shared_ptr<State> state) : state_(std::move(state)) {}

Subject::Subject(const fp8check_plugin& plugin, const std::string& arch) {
  const bool remote = plugin.allocate != nullptr;
  if (plugin.name == nullptr || plugin.run == nullptr || (plugin.release != nullptr) != remote ||
      (plugin.upload != nullptr) != remote || (plugin.download != nullptr) != remote) {
    throw Error("a plug-in needs a name, `run`, and either all four memory functions or none");
  }
  state_ = std::make_shared<State>(State{plugin.name, arch.empty() ? "" : find_arch(arch).name, "",
                                         RanOn::external, nullptr, Buffers(plugin)});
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
  return {load_plugin<Error>(library), arch};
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
  const fp8check_plugin plugin = emulation->plugin();
  return Subject(std::make_shared<State>(
      State{plugin.name, chosen, "", RanOn::emulated, std::move(emulation), Buffers(plugin)}));
}

const std::string& Subject::arch() const { return state_->arch; }

Report Subject::new_report() const { return {state_->name, state_->device, std::nullopt, {}}; }

}  // namespace fp8check
