// The native command. For what needs Python, it turns to the package in the `python3` on the PATH.
#include <fmt/format.h>
#include <unistd.h>

#include <cstdio>
#include <memory>

#include "commands.h"

namespace fp8check::cli {
namespace {

constexpr const char* kNeedsPackage =
    "needs the Python package in the python3 on your PATH: run `pip install .` in "
    "fp8check's source folder";

// What the package prints for an expression; empty without the package.
std::string ask_package(const std::string& expression) {
  // The working directory is dropped from the path: nothing in it was asked to run.
  const std::string program =
      "import sys; sys.path = [p for p in sys.path if p]; import fp8check._adapters as a; "
      "print(a." +
      expression + ", end='')";
  const std::string command = "python3 -c " + for_shell(program) + " 2>/dev/null </dev/null";
  // NOLINTNEXTLINE(bugprone-command-processor): its one argument is quoted
  const std::unique_ptr<FILE, int (*)(FILE*)> output(popen(command.c_str(), "r"), pclose);
  std::string text;
  for (int c = 0; output && (c = std::fgetc(output.get())) != EOF;) text += static_cast<char>(c);
  return text;
}

class InstalledPackage final : public PythonSide {
 public:
  explicit InstalledPackage(std::vector<std::string> arguments)
      : arguments_(std::move(arguments)) {}

  OpenSubject open(const SubjectOptions& /*options*/, const std::string& /*kernel*/,
                   const std::string& /*arch*/) override {
    hand_over("--impl");
  }

  void complete(const SubjectOptions& /*options*/, Request& /*request*/) override {
    hand_over("--impl");
  }

  std::vector<RemoteShard> run_on_ray(const Options& /*options*/) override { hand_over("--ray"); }

  std::string adapters(const std::string& kernel) override {
    const std::string text = ask_package("listing('" + kernel + "')");
    return text.empty() ? fmt::format("Adapters: --impl {}\n", kNeedsPackage) : text;
  }

  // Which libraries are installed is not worth the start of Python.
  std::string advice(const std::string& /*kernel*/, const std::string& /*arch*/) override {
    return "fp8check: to test your own kernel, add --plugin or --impl; `fp8check list KERNEL` "
           "shows how\n";
  }

 private:
  // The package runs the whole command in this process's place.
  [[noreturn]] void hand_over(const char* option) const {
    if (!ask_package("listing()").empty()) {
      std::vector<const char*> argv{"python3", "-m", "fp8check"};
      for (size_t i = 1; i < arguments_.size(); ++i) argv.push_back(arguments_[i].c_str());
      argv.push_back(nullptr);
      dup2(output_, STDOUT_FILENO);
      execvp(argv[0], const_cast<char* const*>(argv.data()));
    }
    throw Unavailable(fmt::format("{} {}", option, kNeedsPackage));
  }

  std::vector<std::string> arguments_;
  int output_ = dup(STDOUT_FILENO);  // the command turns it aside while kernels run
};

}  // namespace
}  // namespace fp8check::cli

int main(int argc, char** argv) {
  const std::vector<std::string> arguments(argv, argv + argc);
  fp8check::cli::InstalledPackage package(arguments);
  return fp8check::cli::run_command(arguments, package);
}
