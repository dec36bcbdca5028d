// The checker. Everything that is not declared under include/fp8check/ is internal. Later releases
// may add members at the end of these structures, and values to these enumerations.
#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <string>

#include "fp8check/case.h"
#include "fp8check/report.h"

struct fp8check_plugin;

namespace fp8check {

/// Judges every element of a case's outputs. Throws Error if the case is malformed.
Verdict verify(const Case& judged);

/// The case with its outputs filled in, bit for bit as the arch's default schedule computes them.
/// Its "source" note says how. Throws Error.
Case reference(const Case& inputs);

class KernelHost;
struct KernelFacts;

/// A kernel under test, with the buffers that it runs on.
class Subject {
 public:
  /// "auto", "device", "emulated" or "cublaslt". With an empty `arch`, the GPU present decides.
  /// Throws Error or Unavailable, as the next two do.
  static Subject backend(const std::string& name, const std::string& arch);

  /// A shared library that implements fp8check/plugin.h.
  static Subject plugin(const std::filesystem::path& library, const std::string& arch);

  /// A plug-in in this process. Its context must outlive the subject.
  Subject(const fp8check_plugin& plugin, const std::string& arch);

  /// These two are for fp8check's own use.
  Subject(std::shared_ptr<KernelHost> host, const std::string& arch);
  [[nodiscard]] KernelFacts facts() const;

  [[nodiscard]] const std::string& arch() const;

  /// A report with no cases yet, which names this subject and its device.
  [[nodiscard]] Report new_report() const;

  /// Runs the kernel on the case's inputs, and judges it. Afterwards the case holds the outputs
  /// that were judged.
  Verdict run(Case& inputs, const Supports& supports = {});

 private:
  struct State;
  std::shared_ptr<State> state_;
};

/// Plans the request's cases, and runs each one.
Report check(const Request& request, Subject& subject);

/// Checks that a golden set still holds: see docs/cases.md#golden-files.
Report check_golden(const std::filesystem::path& directory);

/// Recomputes a golden set's computed files, and returns what changed, as text.
std::string regenerate_golden(const std::filesystem::path& directory);

/// The kernels, keys, archs and units, as text.
std::string catalog(const Profile* profile = nullptr);

/// Limits the whole process to this many threads; 0 lifts the limit. No result depends on it.
void set_threads(int threads);

std::string version();

}  // namespace fp8check
