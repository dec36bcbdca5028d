// Kernels, right and wrong, and the command, for the checker's tests.
#pragma once

#include <filesystem>
#include <functional>
#include <string>

#include "fp8check/check.h"
#include "run/emulation.h"

namespace fp8check::testing {

// The emulated built-in kernel, inside a function that may tamper with each call.
class Tampered {
 public:
  using Kernel = std::function<fp8check_status(const fp8check_call&)>;
  using Wrapper = std::function<fp8check_status(const fp8check_call&, const Kernel&)>;

  Tampered(const std::string& arch, Wrapper wrapper);
  Subject& subject() { return subject_; }

 private:
  fp8check_plugin plugin();

  Emulation emulation_;
  Wrapper wrapper_;
  Subject subject_;
};

// A view of one of a call's tensors, in host memory.
Tensor tensor_in(const fp8check_call& call, const std::string& name);

// The values are repeated until it is full.
Tensor tensor_with(Dtype dtype, const Shape& shape, const std::vector<double>& values);

// A copy that shares no storage.
Tensor clone(const Tensor& tensor);

Request request_for(const std::string& kernel, const std::string& arch,
                    const std::vector<std::string>& shapes = {}, const Keys& keys = {});

// The first planned case of a kind of probe, such as "realistic".
Case case_of_kind(const Request& request, const std::string& kind);

// A hardware capture of the golden set, by its stem.
Case capture(const std::string& name, const Keys& settings = {});

std::string text_of(const Verdict& verdict);

struct Finished {
  int status;
  std::string out, err;
};

// Runs the fp8check command with these arguments, which a shell splits.
Finished run_fp8check(const std::string& arguments);

std::string read_text(const std::filesystem::path& path);

}  // namespace fp8check::testing
