// Opening the kernels that options name.
#pragma once

#include <map>

#include "fp8check/check.h"
#include "run/options.h"

namespace fp8check {

constexpr const char* kNeedsArch =
    "no GPU is here to decide the arch: name one, as in --arch gfx950";

bool is_known_arch(const std::string& arch);

struct Isolation {
  Names worker;        // as in Environment
  double seconds = 0;  // as in SubjectOptions
};

// Subject::backend(), with a GPU's library in a worker if there is one.
Subject open_backend(const std::string& name, const std::string& arch, const Isolation& isolation);

// The subjects of a run, which may span operations, archs and adapters.
class Subjects {
 public:
  Subjects(SubjectOptions options, const Environment& environment)
      : options_(std::move(options)), environment_(environment) {}

  // Opens it when it is first needed. With an empty arch, the GPU present decides. `adapter` takes
  // the place of --impl unless it is empty. Throws Error or Unavailable.
  OpenSubject& of(const std::string& kernel, const std::string& arch,
                  const std::string& adapter = "");

  // Adds what the subject decides to the request: the arch, and an adapter's keys and limits.
  Subject& completing(Request& request);

  [[nodiscard]] const std::map<Names, OpenSubject>& opened() const { return opened_; }

 private:
  SubjectOptions options_;
  const Environment& environment_;
  std::map<Names, OpenSubject> opened_;
};

}  // namespace fp8check
