// The command, and what the Python package adds to it.
#pragma once

#include "options.h"

namespace fp8check::cli {

class PythonSide {
 public:
  virtual ~PythonSide() = default;

  // The subject that --impl names. Throws Error or Unavailable.
  virtual OpenSubject open(const SubjectOptions& options, const std::string& kernel,
                           const std::string& arch) = 0;

  // Adds the keys and limits of that subject to the request, without loading it.
  virtual void complete(const SubjectOptions& options, Request& request) = 0;

  // For `list`: the adapters of one of our kernels, or if it is empty of all.
  virtual std::string adapters(const std::string& kernel) = 0;

  // Points to the adapters of the libraries that are installed; empty if there are none.
  virtual std::string advice(const std::string& kernel, const std::string& arch) = 0;

  // Runs each shard of a sweep on the cluster that --ray names. Throws Error or Unavailable.
  virtual std::vector<RemoteShard> run_on_ray(const Options& options) = 0;

  // The arguments that start this command in another process.
  virtual Names program() { return {"/proc/self/exe"}; }
};

// The command `selftest`. Returns the exit status.
int selftest(const Options& options);

// The whole command, with the program's name first. Returns the exit status.
int run_command(const Names& arguments, PythonSide& python);

}  // namespace fp8check::cli
