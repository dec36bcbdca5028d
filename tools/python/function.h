// A Python callable as a plug-in. The checker fills, guards and reads its buffers as for any other;
// Python gets what was put in each, guard zones included, and moves it to where the function runs.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>

#include "binding.h"
#include "run/worker.h"

namespace fp8check::python {

class Function final : public KernelHost {
 public:
  // `runner` is a _runner.Runner, which must outlive this. Once a fault has made the GPU refuse all
  // work from this process, the `successor` takes over, if it has arguments. It needs the GIL, and
  // the other functions do not.
  Function(std::string name, nanobind::handle runner, WorkerProgram successor = {});

  fp8check_plugin plugin() override;
  KernelFacts facts() override;
  std::shared_ptr<KernelHost> prepare(const Case& next) override;
  bool has_new_facts() override { return has_new_facts_; }
  bool survives(fp8check_status status) override;

 private:
  // The host's copy of a buffer. Only the pieces that were uploaded take up memory.
  struct Buffer {
    std::shared_ptr<uint8_t> start;
    size_t bytes;
    int slot;                           // the least number that no other has
    std::map<size_t, size_t> pieces{};  // the length at each offset
    bool has_run = false;               // since the last upload
  };

  void update_facts();
  void update_observation();
  void* allocate(size_t bytes);
  void upload(void* to, const void* from, size_t bytes);
  Buffer& buffer_at(const void* address);
  fp8check_status run(const fp8check_call& call, char* message);

  std::string name_;
  nanobind::handle runner_;
  WorkerProgram successor_;
  std::optional<std::pair<std::string, std::string>> gpu_;  // the arch and the product name
  KernelFacts facts_;
  bool has_new_facts_ = false;
  std::map<const void*, Buffer> buffers_;  // by their start
};

// By name: a path and a checksum.
using Sources = std::map<std::string, std::pair<std::string, std::string>>;
SourceFiles files_of(const Sources& sources);

// A table need not be UTF-8.
nanobind::dict tuning_of(const Keys& tuning);

// Rethrows the package's two exceptions as the library's, and any other as it is.
[[noreturn]] void rethrow_native(const nanobind::python_error& error);

}  // namespace fp8check::python
