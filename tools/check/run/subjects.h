// Opening the kernels that options name.
#pragma once

#include <map>

#include "run/options.h"

namespace fp8check {

// The arch of each GPU that the *_VISIBLE_DEVICES variables leave, found without any of our back
// ends; empty for one whose driver is too broken to say.
Names gpus_present();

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
