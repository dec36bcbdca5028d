#include "tools/subjects.h"

#include <fmt/format.h>
#include <sys/wait.h>

#include <algorithm>
#include <fstream>
#include <sstream>

#include "core/contract.h"
#include "selftest/selftest.h"
#include "support/paths.h"

namespace fp8check::testing {

Tampered::Tampered(const std::string& arch, Wrapper wrapper)
    : emulation_(find_arch(arch)), wrapper_(std::move(wrapper)), subject_(plugin(), arch) {}

fp8check_plugin Tampered::plugin() {
  fp8check_plugin outer{};
  outer.name = "tampered";
  outer.context = this;
  outer.run = [](void* context, const fp8check_call* call, char* message) {
    auto& self = *static_cast<Tampered*>(context);
    const fp8check_plugin inner = self.emulation_.plugin();
    return self.wrapper_(*call, [&](const fp8check_call& passed) {
      return inner.run(inner.context, &passed, message);
    });
  };
  return outer;
}

Tensor tensor_in(const fp8check_call& call, const std::string& name) {
  return tensor_of(views_of(call), name);
}

Tensor tensor_with(Dtype dtype, const Shape& shape, const std::vector<double>& values) {
  Tensor tensor(dtype, shape);
  for (int64_t i = 0; i < tensor.size(); ++i) tensor.set_value(i, values[i % values.size()]);
  return tensor;
}

Tensor clone(const Tensor& tensor) {
  return Tensor::copy_of(tensor.dtype(), tensor.shape(), tensor.contiguous().data());
}

Request request_for(const std::string& kernel, const std::string& arch,
                    const std::vector<std::string>& shapes, const Keys& keys) {
  return {kernel, arch, shapes, keys, Level::quick, 1, {}, {}};
}

Case case_of_kind(const Request& request, const std::string& kind) {
  const std::string start = fmt::format("{}-{}-", request.kernel, kind);
  for (const PlannedCase& planned : plan(request)) {
    if (planned.name.starts_with(start)) return planned.make();
  }
  throw Error("no planned case is of the kind " + kind);
}

Case capture(const std::string& name, const Keys& settings) {
  Case loaded = load_case(source_dir() / "golden/captures" / (name + ".safetensors"), settings);
  for (auto& entry : loaded.tensors) entry.second = clone(entry.second);
  return loaded;
}

std::string text_of(const Verdict& verdict) {
  Report report;
  report.cases = {verdict};
  return report.to_text(true);
}

Finished run_fp8check(const std::string& arguments) {
  const TempDir streams;
  const std::string command =
      fmt::format("'{}' {} >'{}' 2>'{}'", (build_dir() / "fp8check").string(), arguments,
                  (streams / "out").string(), (streams / "err").string());
  // NOLINTNEXTLINE(bugprone-command-processor,cert-env33-c): users run it from a shell too
  const int status = std::system(command.c_str());
  return {WIFEXITED(status) ? WEXITSTATUS(status) : -1, read_text(streams / "out"),
          read_text(streams / "err")};
}

std::string read_text(const std::filesystem::path& path) {
  std::ostringstream text;
  text << std::ifstream(path, std::ios::binary).rdbuf();
  return text.str();
}

}  // namespace fp8check::testing
