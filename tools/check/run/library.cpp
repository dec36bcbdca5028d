// A plug-in's shared library, and the versions of the GPU software that it loads.
#include <dlfcn.h>
#include <fmt/format.h>

#include <array>
#include <fstream>
#include <sstream>

#include "io/sources.h"
#include "run/worker.h"

namespace fp8check {
namespace {

namespace fs = std::filesystem;

// Null unless the library is loaded already.
template <class Function>
Function* function_in(const char* library, const char* name) {
  void* handle = dlopen(library, RTLD_NOW | RTLD_NOLOAD);
  return handle == nullptr ? nullptr : reinterpret_cast<Function*>(dlsym(handle, name));
}

// A version of the form major * scale + minor * step + ...
struct Numbered {
  const char* name;
  const char* library;  // null for the plug-in, with those that it links
  const char* function;
  int scale, step;
};

constexpr std::array<Numbered, 3> kNumbered{
    {{"cuda-driver", "libcuda.so.1", "cuDriverGetVersion", 1000, 10},
     {"cuda-runtime", nullptr, "cudaRuntimeGetVersion", 1000, 10},
     {"hip-runtime", nullptr, "hipRuntimeGetVersion", 10'000'000, 100'000}}};

// Takes the first word of a file that looks like a version.
void add_version_in(Keys& versions, const char* name, const char* path) {
  std::ifstream file(path);
  for (std::string word; !versions.contains(name) && file >> word;) {
    if (word[0] >= '0' && word[0] <= '9' && word.find('.') != std::string::npos)
      versions[name] = word;
  }
}

// Of the GPU software that a loaded library has loaded, and those that it states itself.
Keys versions_around(const fs::path& library) {
  Keys versions;
  for (const auto& [name, holder, function, scale, step] : kNumbered) {
    auto* get = function_in<int(int*)>(holder != nullptr ? holder : library.c_str(), function);
    if (int number = 0; get != nullptr && get(&number) == 0) {
      versions[name] = fmt::format("{}.{}", number / scale, number % scale / step);
    }
  }
  for (const char* holder : {"libcublasLt.so.12", "libcublasLt.so.13"}) {
    if (auto* get = function_in<size_t()>(holder, "cublasLtGetVersion")) {
      versions["cublaslt"] = fmt::format("{}.{}.{}", get() / 10000, get() / 100 % 100, get() % 100);
    }
  }
  if (versions.contains("cuda-driver") || versions.contains("cuda-runtime")) {
    add_version_in(versions, "driver", "/proc/driver/nvidia/version");
  } else if (versions.contains("hip-runtime")) {
    add_version_in(versions, "driver", "/sys/module/amdgpu/version");
    // That of the ROCm which holds the runtime, wherever it is.
    Dl_info runtime{};
    if (dladdr(function_in<void>(library.c_str(), "hipRuntimeGetVersion"), &runtime) != 0) {
      const fs::path rocm = fs::path(runtime.dli_fname).parent_path().parent_path();
      add_version_in(versions, "rocm", (rocm / ".info/version").c_str());
    }
  }
  auto* own = function_in<const char*()>(library.c_str(), "fp8check_plugin_versions");
  const char* stated = own != nullptr ? own() : nullptr;
  std::istringstream lines(stated != nullptr ? stated : "");
  for (std::string line; std::getline(lines, line);) {
    const size_t equals = line.find('=');
    if (equals != std::string::npos) versions[line.substr(0, equals)] = line.substr(equals + 1);
  }
  return versions;
}

class Library final : public KernelHost {
 public:
  explicit Library(const fs::path& file) : file_(file), plugin_(load_plugin(file)) {}

  fp8check_plugin plugin() override { return plugin_; }

  KernelFacts facts() override {
    KernelFacts facts{versions_around(file_), {}};
    add_loaded_libraries(facts.sources, file_);
    return facts;
  }

 private:
  fs::path file_;
  fp8check_plugin plugin_;
};

}  // namespace

const fp8check_plugin& load_plugin(const fs::path& library) {
  void* handle = dlopen(fs::absolute(library).c_str(), RTLD_NOW | RTLD_LOCAL);
  if (handle == nullptr) throw Error(fmt::format("cannot load {}", dlerror()));
  const auto entry =
      reinterpret_cast<decltype(&fp8check_plugin_v1)>(dlsym(handle, "fp8check_plugin_v1"));
  const fp8check_plugin* plugin = entry == nullptr ? nullptr : entry();
  if (plugin == nullptr) {
    throw Error(library.string() + " is no plug-in: it must export fp8check_plugin_v1");
  }
  check_complete(*plugin);
  return *plugin;
}

void check_complete(const fp8check_plugin& plugin) {
  const bool remote = plugin.allocate != nullptr;
  if (plugin.name == nullptr || plugin.run == nullptr || (plugin.release != nullptr) != remote ||
      (plugin.upload != nullptr) != remote || (plugin.download != nullptr) != remote) {
    throw Error("a plug-in needs a name, `run`, and either all four memory functions or none");
  }
}

void serve_library(const fs::path& library) {
  serve_kernel([&] { return std::make_shared<Library>(library); }, true);
}

}  // namespace fp8check
