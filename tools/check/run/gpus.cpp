// Asking the vendors' drivers which GPUs the machine has.
#include <dlfcn.h>
#include <fmt/format.h>

#include <filesystem>
#include <fstream>

#include "run/subjects.h"

namespace fp8check {
namespace {

// From the CUDA driver API.
constexpr int kStubLibrary = 34;
constexpr int kNoDevice = 100;
constexpr int kCapabilityMajor = 75;
constexpr int kCapabilityMinor = 76;

void add_nvidia(Names& gpus) {
  void* driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  if (driver == nullptr) return;
  const auto init = reinterpret_cast<int (*)(unsigned)>(dlsym(driver, "cuInit"));
  const auto attribute =
      reinterpret_cast<int (*)(int*, int, int)>(dlsym(driver, "cuDeviceGetAttribute"));
  if (init == nullptr || attribute == nullptr) return;
  const int status = init(0);
  std::error_code ignored;
  if (status != 0 && status != kNoDevice && status != kStubLibrary &&
      std::filesystem::exists("/dev/nvidiactl", ignored)) {
    gpus.emplace_back();
  }
  int major = 0;
  int minor = 0;
  for (int device = 0; status == 0 && attribute(&major, kCapabilityMajor, device) == 0; ++device) {
    attribute(&minor, kCapabilityMinor, device);
    gpus.push_back(fmt::format("sm_{}{}", major, minor));
  }
}

// The kernel driver lists each node with its version: 90500 is gfx950, and 0 is a CPU.
void add_amd(Names& gpus) {
  std::error_code ignored;
  for (const auto& node :
       std::filesystem::directory_iterator("/sys/class/kfd/kfd/topology/nodes", ignored)) {
    std::ifstream properties(node.path() / "properties");
    std::string key;
    for (uint64_t value = 0; properties >> key >> value;) {
      if (key != "gfx_target_version" || value == 0) continue;
      gpus.push_back(fmt::format("gfx{}{:x}{:x}", value / 10000, value / 100 % 100, value % 100));
    }
  }
}

}  // namespace

Names gpus_present() {
  Names gpus;
  add_nvidia(gpus);
  add_amd(gpus);
  return gpus;
}

}  // namespace fp8check
