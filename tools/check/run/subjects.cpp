// A Subject is one kernel with the buffers that it runs on. This opens them, and hands them cases.
#include "run/subjects.h"

#include <dlfcn.h>
#include <fmt/format.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "core/contract.h"
#include "core/supports.h"
#include "io/sources.h"
#include "kernels/archs.h"
#include "run/case_runner.h"
#include "run/worker.h"
#include "units/arch_names.h"

namespace fp8check {
namespace {

namespace fs = std::filesystem;

constexpr const char* kNeedsArch =
    "no GPU is here to decide the arch: name one, as in --arch gfx950";

struct Isolation {
  Names worker;        // as in Environment
  double seconds = 0;  // as in SubjectOptions
};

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

// A back end that comes with fp8check. `advice` says how to get one that runs.
Subject open_module(const std::string& module, const std::string& advice, const std::string& arch,
                    const Isolation& isolation) {
  std::string why = fmt::format("this build has no {} back end", module);
  for (const char* folder : {".", "fp8check", "../lib/fp8check", "../lib64/fp8check"}) {
    const fs::path library = home() / folder / ("libfp8check-" + module + ".so");
    if (!fs::exists(library)) continue;
    try {
      return open_library(library, arch, isolation);
    } catch (const Error& error) {
      why = error.what();
    } catch (const Unavailable& error) {
      why = error.what();
    }
    break;
  }
  throw Unavailable(fmt::format("{}. {}", why, advice));
}

std::string describe_gpus(Names gpus) {
  std::ranges::replace(gpus, "", "an unusable one");
  std::string text = gpus.empty() ? "this machine has no GPU"
                                  : fmt::format("this machine has {}", fmt::join(gpus, ", "));
  const char* joint = " under";
  for (const char* name : {"ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"}) {
    if (const char* value = std::getenv(name)) {
      text += fmt::format("{} {}={:.80}", std::exchange(joint, " and"), name, value);
    }
  }
  return text;
}

const char* variable_that_picks(const std::string& arch) {
  return arch.starts_with("gfx") ? "HIP_VISIBLE_DEVICES" : "CUDA_VISIBLE_DEVICES";
}

// The built-in kernels or cuBLASLt, on a GPU that is present.
Subject open_on_gpu(bool cublaslt, const std::string& arch, const Isolation& isolation) {
  if (!device::has_gpu_code(arch)) {
    throw Unavailable(fmt::format(
        "{} has no code for {}: name your own kernel with --impl or --plugin, or run the built-in "
        "one on the CPU with --backend emulated",
        cublaslt ? "the cuBLASLt back end" : "the built-in kernel", arch));
  }
  const bool is_amd = find_arch(arch).vendor == Vendor::amd;
  const std::string advice = fmt::format(
      "The back end must be built and run with {}: once that is installed, `tools/run "
      "--gpu-targets {}` builds it again{}",
      is_amd ? "ROCm 7 or later, in /opt/rocm or $ROCM_PATH" : "CUDA 12.9 or later", arch,
      cublaslt ? "" : ". Or run the kernel on the CPU with --backend emulated");
  return open_module(cublaslt ? "cublaslt" : is_amd ? "hip" : "cuda", advice, arch, isolation);
}

// Subject::backend(), with a GPU's library in a worker if there is one.
Subject open_backend(const std::string& name, const std::string& arch, const Isolation& isolation) {
  find_name("back end", name, {"auto", "device", "emulated", "cublaslt"});
  std::string chosen = canonical_arch(arch);
  const Names gpus = name == "emulated" && !arch.empty() ? Names{} : gpus_present();
  const auto match = std::ranges::find_if(gpus, [&](const std::string& gpu) {
    if (chosen.empty()) return !archs_named(gpu).empty();
    return gpu == chosen || (gpu.empty() && find_arch(chosen).vendor == Vendor::nvidia);
  });
  const bool present = match != gpus.end();
  if (present && chosen.empty()) chosen = *match;
  const bool is_amd = !chosen.empty() && find_arch(chosen).vendor == Vendor::amd;

  if (name == "cublaslt" && is_amd) {
    throw Error("cuBLASLt runs on NVIDIA GPUs, and " + chosen + " is AMD's");
  }
  if ((name == "device" || name == "cublaslt") && !present) {
    const bool has_another = !gpus.empty() && !archs_named(gpus.front()).empty();
    throw Unavailable(fmt::format("the back end '{}' needs a {}GPU, but {}{}", name,
                                  chosen.empty() || chosen == "cpu" ? "" : chosen + ' ',
                                  chosen == "cpu" ? "the arch is cpu" : describe_gpus(gpus),
                                  has_another ? ": leave out --arch to use " + gpus.front() : ""));
  }
  if (chosen.empty()) throw Error(kNeedsArch);
  if (name == "emulated" || !present)
    return {std::make_shared<Emulation>(find_arch(chosen), isolation.seconds), chosen};
  // A back end opens the first GPU of its vendor.
  const auto first = std::ranges::find_if(
      gpus, [&](const std::string& gpu) { return gpu.starts_with("gfx") == is_amd; });
  if (first != match) {
    throw Unavailable(fmt::format("{}, and the back end runs on the first: pick the {} with {}",
                                  describe_gpus(gpus), chosen, variable_that_picks(chosen)));
  }
  return open_on_gpu(name == "cublaslt", chosen, isolation);
}

// A plug-in that the caller keeps alive.
class BorrowedPlugin final : public KernelHost {
 public:
  explicit BorrowedPlugin(const fp8check_plugin& plugin) : plugin_(plugin) {}
  fp8check_plugin plugin() override { return plugin_; }

 private:
  fp8check_plugin plugin_;
};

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

// `wanted` is the user's, and may be empty. A chip of another vendor can be judged only as cpu.
std::string arch_to_judge(const std::string& wanted, const std::string& reported,
                          const std::string& product) {
  const Names archs = archs_named(reported);
  if (archs.size() != 1) {
    if (wanted == "cpu") return wanted;
    throw Unavailable(fmt::format(
        "the GPU in use, {}, is '{}', which fp8check has no name for: check it with --arch cpu",
        product, reported));
  }
  const std::string& found = archs.front();
  if (wanted.empty() || wanted == found) return found;
  throw Unavailable(fmt::format(
      "the GPU in use, {}, is {}, and not {}: leave out --arch, or give --arch {}{}", product,
      found, wanted, found,
      wanted == "cpu" ? "" : fmt::format("; {} picks another GPU", variable_that_picks(found))));
}

Verdict unjudged(const Case& tried, const PluginError& error) {
  Verdict verdict;
  verdict.name = tried.name;
  verdict.kernel = tried.kernel;
  verdict.arch = tried.arch;
  const bool absent = error.status == FP8CHECK_NO_DEVICE || error.status == FP8CHECK_UNAVAILABLE;
  const bool optional = !tried.optional.empty();
  verdict.notes = {error.what()};
  if (error.is_refusal(optional)) {
    verdict.status = Status::skipped;
    if (error.detail == PluginError::Detail::for_another_gpu) {
      verdict.row.emplace().for_another_gpu = true;
    }
    if (!tried.probe.empty()) verdict.refused = {{tried.probe, error.what(), optional}};
  } else if (!absent) {
    verdict.status = Status::fail;
    verdict.failures = {{kCrash}};
    if (error.detail == PluginError::Detail::may_be_refusal) {
      verdict.notes.emplace_back("if it does not take this case, state its limits with supports=");
    }
  }
  if (optional && !absent) verdict.notes.push_back(tried.optional);
  return verdict;
}

}  // namespace

struct Subject::State {
  std::string name;
  std::string arch;
  std::string device;
  RanOn ran_on;
  std::shared_ptr<KernelHost> host;  // it must outlive the buffers
  Buffers buffers;
};

Subject::Subject(const fp8check_plugin& plugin, const std::string& arch)
    : Subject(std::make_shared<BorrowedPlugin>(plugin), arch) {}

Subject::Subject(std::shared_ptr<KernelHost> host, const std::string& arch) {
  const fp8check_plugin plugin = host->plugin();
  check_complete(plugin);
  state_ = std::make_shared<State>(State{plugin.name, canonical_arch(arch), "", RanOn::external,
                                         std::move(host), Buffers(plugin)});
  if (dynamic_cast<Emulation*>(state_->host.get()) != nullptr) state_->ran_on = RanOn::emulated;
  if (plugin.open == nullptr) {
    if (arch.empty()) throw Error(kNeedsArch);
    return;
  }
  const auto [reported, product] = open_device(plugin);
  state_->arch = arch_to_judge(state_->arch, reported, product);
  state_->device = product;
  state_->ran_on = RanOn::device;
}

Subject Subject::plugin(const std::filesystem::path& library, const std::string& arch) {
  return {load_plugin(library), arch};
}

Subject Subject::backend(const std::string& name, const std::string& arch) {
  return open_backend(name, arch, {});
}

const std::string& Subject::arch() const { return state_->arch; }

KernelFacts Subject::facts() const { return state_->host->facts(); }

Report Subject::new_report() const {
  KernelFacts facts = state_->host->facts();
  Report report{state_->name, state_->device, std::nullopt, {}, std::move(facts.versions)};
  report.sources = std::move(facts.sources);
  report.warnings = std::move(facts.warnings);
  return report;
}

Verdict Subject::run(Case& inputs, const Supports& supports) {
  if (inputs.arch.empty()) inputs.arch = state_->arch;
  inputs = with_blank_outputs(inputs);
  Verdict verdict;
  try {
    if (inputs.arch != state_->arch) {
      throw PluginError(FP8CHECK_UNAVAILABLE, fmt::format("it is for {}, but the kernel runs on {}",
                                                          inputs.arch, state_->arch));
    }
    if (std::shared_ptr<KernelHost> successor = state_->host->prepare(inputs)) {
      state_->buffers = Buffers(successor->plugin());
      state_->host = std::move(successor);
    }
    verdict = run_case(state_->buffers, *state_->host, state_->ran_on, inputs, supports);
  } catch (const PluginError& error) {
    verdict = unjudged(inputs, error);
    const std::string& path = state_->host->observation.path;
    if (verdict.status == Status::fail && !path.empty()) verdict.paths = {{path, true}};
    std::erase_if(inputs.tensors, [](const auto& entry) { return is_output(entry.first); });
  }
  verdict.ran_on = state_->ran_on;
  return verdict;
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
