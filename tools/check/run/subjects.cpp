#include "run/subjects.h"

#include <dlfcn.h>
#include <fmt/format.h>

#include <algorithm>
#include <cstring>

#include "core/operation.h"
#include "core/supports.h"
#include "io/sources.h"
#include "run/emulation.h"
#include "run/gpus.h"
#include "run/worker.h"

namespace fp8check {
namespace {

namespace fs = std::filesystem;

// The folder of the program or library that holds this code.
fs::path home() {
  Dl_info own{};
  dladdr(reinterpret_cast<const void*>(&home), &own);
  std::error_code ignored;
  const bool library = own.dli_fname != nullptr && std::strstr(own.dli_fname, ".so") != nullptr;
  return fs::canonical(library ? own.dli_fname : "/proc/self/exe", ignored).parent_path();
}

Subject open_library(const fs::path& library, const std::string& arch, const Isolation& isolation) {
  if (isolation.worker.empty()) return Subject::plugin(library, arch);
  WorkerProgram program{isolation.worker, library.string(), isolation.seconds};
  program.argv.push_back(fs::absolute(library));
  add_source(program.sources, library.filename(), library);
  return {std::make_shared<Worker>(std::move(program)), arch};
}

Subject open_module(const std::string& module, const std::string& toolkit, const std::string& arch,
                    const Isolation& isolation) {
  for (const char* folder : {".", "fp8check", "../lib/fp8check", "../lib64/fp8check"}) {
    const fs::path library = home() / folder / ("libfp8check-" + module + ".so");
    try {
      if (fs::exists(library)) return open_library(library, arch, isolation);
    } catch (const Error& error) {
      throw Unavailable(error.what());
    }
  }
  throw Unavailable(
      fmt::format("this build has no {} back end: install {} and build again, as with `tools/run "
                  "--gpu-targets {}`",
                  module, toolkit, arch));
}

std::string describe_gpus(Names gpus) {
  std::ranges::replace(gpus, "", "an unusable one");
  return gpus.empty() ? "this machine has no GPU"
                      : fmt::format("this machine has {}", fmt::join(gpus, ", "));
}

}  // namespace

bool is_known_arch(const std::string& arch) {
  return std::ranges::count(all_archs(), arch, &Arch::name) > 0;
}

Subject open_backend(const std::string& name, const std::string& arch, const Isolation& isolation) {
  find_name("back end", name, {"auto", "device", "emulated", "cublaslt"});
  std::string chosen = canonical_arch(arch);
  const Names gpus = name == "emulated" && !arch.empty() ? Names{} : gpus_present();
  const auto match = std::ranges::find_if(gpus, [&](const std::string& gpu) {
    if (chosen.empty()) return is_known_arch(gpu);
    return gpu == chosen || (gpu.empty() && find_arch(chosen).vendor == Vendor::nvidia);
  });
  const bool present = match != gpus.end();
  if (present && chosen.empty()) chosen = *match;
  const bool is_amd = !chosen.empty() && find_arch(chosen).vendor == Vendor::amd;

  if (name == "cublaslt" && is_amd) {
    throw Error("cuBLASLt runs on NVIDIA GPUs, and " + chosen + " is AMD's");
  }
  if ((name == "device" || name == "cublaslt") && !present) {
    throw Unavailable(fmt::format("the back end '{}' needs a {} GPU, but {}", name,
                                  chosen.empty() ? "supported" : chosen, describe_gpus(gpus)));
  }
  if (chosen.empty()) throw Error(kNeedsArch);
  if (name == "cublaslt") return open_module("cublaslt", "CUDA with cuBLASLt", chosen, isolation);
  if (name == "emulated" || !present)
    return {std::make_shared<Emulation>(find_arch(chosen), isolation.seconds), chosen};
  return is_amd ? open_module("hip", "ROCm", chosen, isolation)
                : open_module("cuda", "CUDA", chosen, isolation);
}

OpenSubject& Subjects::of(const std::string& kernel, const std::string& arch,
                          const std::string& adapter) {
  SubjectOptions named = options_;
  if (!adapter.empty()) named.impl = adapter;
  // A library serves every operation, and a function only one.
  const auto key = [&](const std::string& on) {
    return Names{named.impl, named.impl.empty() ? "" : kernel, on};
  };
  if (opened_.contains(key(arch))) return opened_.at(key(arch));
  const Isolation isolation{environment_.worker, named.timeout};
  const OpenSubject opened =
      !named.impl.empty()
          ? environment_.open_impl(named, find_operation(kernel).name(), arch)
          : OpenSubject{named.plugin.empty() ? open_backend(named.backend, arch, isolation)
                                             : open_library(named.plugin, arch, isolation),
                        {},
                        parse_supports(named.supports)};
  opened_.try_emplace(key(opened.subject.arch()), opened);
  return opened_.try_emplace(key(arch), opened).first->second;
}

Subject& Subjects::completing(Request& request) {
  OpenSubject& opened = of(request.kernel, request.arch);
  request.arch = opened.subject.arch();
  request.keys.merge(Keys(opened.keys));
  request.supports = opened.supports;
  return opened.subject;
}

}  // namespace fp8check
