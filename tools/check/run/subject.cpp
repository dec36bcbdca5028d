// The public Subject: one kernel, with the buffers that it runs on.
#include <fmt/format.h>

#include <algorithm>
#include <cstring>

#include "core/contract.h"
#include "run/case_runner.h"
#include "run/library.h"
#include "run/subjects.h"

namespace fp8check {
namespace {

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

  [[nodiscard]] Emulation* emulation() const { return dynamic_cast<Emulation*>(host.get()); }
};

Subject::Subject(const fp8check_plugin& plugin, const std::string& arch)
    : Subject(std::make_shared<BorrowedPlugin>(plugin), arch) {}

Subject::Subject(std::shared_ptr<KernelHost> host, const std::string& arch) {
  const fp8check_plugin plugin = host->plugin();
  check_complete(plugin);
  state_ = std::make_shared<State>(State{plugin.name, canonical_arch(arch), "", RanOn::external,
                                         std::move(host), Buffers(plugin)});
  if (state_->emulation() != nullptr) state_->ran_on = RanOn::emulated;
  if (plugin.open == nullptr) {
    if (arch.empty()) throw Error(kNeedsArch);
    return;
  }
  const auto [found, product] = open_device(plugin);
  if (arch.empty() ? !is_known_arch(found) : found != state_->arch) {
    throw Unavailable(
        fmt::format("the GPU in use, {}, is {}, {}", product, found,
                    arch.empty() ? "which fp8check has no model of" : "and not " + state_->arch));
  }
  state_->arch = found;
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

Report Subject::new_report() const {
  KernelFacts facts = state_->host->facts();
  Report report{state_->name, state_->device, std::nullopt, {}, std::move(facts.versions)};
  report.sources = std::move(facts.sources);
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
    verdict = run_case(state_->buffers, state_->emulation(), state_->ran_on, inputs, supports);
    verdict.picked = state_->buffers.picked();
  } catch (const PluginError& error) {
    verdict = unjudged(inputs, error);
    std::erase_if(inputs.tensors, [](const auto& entry) { return is_output(entry.first); });
  }
  verdict.ran_on = state_->ran_on;
  return verdict;
}

}  // namespace fp8check
