// What the Python package adds to the command.
#pragma once

#include <string>
#include <vector>

#include "fp8check/check.h"
#include "options.h"

namespace fp8check::cli {

struct OpenedImpl {
  Subject subject;
  Keys keys;      // what its contract sets; the user's keys come before these
  Keys supports;  // its limits with the user's, for parse_supports()
};

// What came back from a cluster: a JSON report, or else why there is none.
struct RemoteShard {
  std::string json;
  std::string lost;
};

class PythonSide {
 public:
  virtual ~PythonSide() = default;

  // The subject that --impl names. Throws Error or Unavailable.
  virtual OpenedImpl open(const Options& options, const std::string& kernel,
                          const std::string& arch) = 0;

  // The adapters, for `list`.
  virtual std::string adapters() = 0;

  // Points to the adapters of the libraries that are installed; empty if there are none.
  virtual std::string advice(const std::string& kernel, const std::string& arch) = 0;

  // Runs each shard of a sweep on the cluster that --ray names. Throws Error or Unavailable.
  virtual std::vector<RemoteShard> run_on_ray(const Options& options) = 0;

  // Of the libraries that the subjects opened so far have loaded.
  virtual Keys versions() { return {}; }

  // The files of code that they have loaded.
  virtual SourceFiles sources() { return {}; }

  // The words that start this command in another process.
  virtual std::vector<std::string> program() { return {"/proc/self/exe"}; }
};

}  // namespace fp8check::cli
