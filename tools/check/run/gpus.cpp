// Asking the vendors' drivers which GPUs the machine has.
#include <dlfcn.h>
#include <fmt/format.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <sstream>

#include "run/subjects.h"

namespace fp8check {
namespace {

// From the CUDA driver API.
constexpr int kStubLibrary = 34;
constexpr int kNoDevice = 100;
constexpr int kCapabilityMajor = 75;
constexpr int kCapabilityMinor = 76;

// The driver heeds CUDA_VISIBLE_DEVICES.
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

struct AmdGpu {
  std::string arch;
  std::string uuid;  // as ROCR_VISIBLE_DEVICES may name it
};

// The kernel driver lists each node with its version: 90500 is gfx950, and 0 is a CPU.
std::vector<AmdGpu> amd_gpus_in(const std::filesystem::path& sysfs) {
  std::map<int64_t, AmdGpu> by_node;
  std::error_code ignored;
  for (const auto& node :
       std::filesystem::directory_iterator(sysfs / "class/kfd/kfd/topology/nodes", ignored)) {
    std::ifstream file(node.path() / "properties");
    std::map<std::string, uint64_t> properties;
    std::string key;
    for (uint64_t value = 0; file >> key >> value;) properties[key] = value;
    const uint64_t version = properties["gfx_target_version"];
    if (version == 0) continue;
    by_node[std::strtol(node.path().filename().c_str(), nullptr, 10)] = {
        fmt::format("gfx{}{:x}{:x}", version / 10000, version / 100 % 100, version % 100),
        fmt::format("gpu-{:016x}", properties["unique_id"])};
  }
  std::vector<AmdGpu> gpus;
  gpus.reserve(by_node.size());
  for (const auto& entry : by_node) gpus.push_back(entry.second);
  return gpus;
}

// Those that a list of numbers or UUIDs names, in its order. It ends at one that is no GPU's.
std::vector<AmdGpu> visible_among(const std::vector<AmdGpu>& gpus, const char* list) {
  if (list == nullptr) return gpus;
  std::string text = lower_case(list);
  std::erase(text, ' ');
  std::istringstream names(text);
  std::vector<AmdGpu> visible;
  for (std::string name; std::getline(names, name, ',');) {
    size_t i = 0;
    while (i < gpus.size() && name != std::to_string(i) &&
           !(name.starts_with("gpu-") && gpus[i].uuid.starts_with(name))) {
      ++i;
    }
    if (i == gpus.size()) break;
    visible.push_back(gpus[i]);
  }
  return visible;
}

// HIP numbers the GPUs that ROCR_VISIBLE_DEVICES leaves, and also takes CUDA's variable.
void add_amd(Names& gpus) {
  // Tests name a folder to read in place of /sys, and so simulate AMD GPUs.
  const char* sysfs = std::getenv("FP8CHECK_SYSFS");
  const char* hip = std::getenv("HIP_VISIBLE_DEVICES");
  const std::vector<AmdGpu> all = amd_gpus_in(sysfs != nullptr ? sysfs : "/sys");
  for (const AmdGpu& gpu :
       visible_among(visible_among(all, std::getenv("ROCR_VISIBLE_DEVICES")),
                     hip != nullptr ? hip : std::getenv("CUDA_VISIBLE_DEVICES"))) {
    gpus.push_back(gpu.arch);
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
