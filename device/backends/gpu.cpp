#include "backends/gpu.h"

#include <unistd.h>

#include <algorithm>
#include <string>

#if defined(__HIP_PLATFORM_AMD__)
#include <hip/hip_runtime_api.h>
#define GPU(name) hip##name
#else
#include <cuda_runtime_api.h>
#define GPU(name) cuda##name
#endif

namespace fp8check::device::gpu {
namespace {

using Error = GPU(Error_t);

#if defined(__HIP_PLATFORM_AMD__)

using Properties = hipDeviceProp_t;
constexpr const char* kVendor = "AMD";
constexpr Error kNoCode = hipErrorNoBinaryForGpu;

// A runtime that is older than the GPU, or that may not open it, also counts no devices.
bool is_absent(Error /*error*/) { return access("/dev/kfd", F_OK) != 0; }

std::string arch_of(const Properties& properties) {
  const std::string target = properties.gcnArchName;  // such as gfx942:sramecc+:xnack-
  return target.substr(0, target.find(':'));
}

#else

using Properties = cudaDeviceProp;
constexpr const char* kVendor = "NVIDIA";
constexpr Error kNoCode = cudaErrorNoKernelImageForDevice;

// A driver that is too old gives the same error as none, but has a version.
bool is_absent(Error error) {
  int version = 0;
  return error == cudaErrorNoDevice || error == cudaErrorStubLibrary ||
         cudaDriverGetVersion(&version) != cudaSuccess || version == 0;
}

std::string arch_of(const Properties& properties) {
  return "sm_" + std::to_string(properties.major * 10 + properties.minor);
}

#endif

std::string opened_arch;

void check(Error error, const char* doing, fp8check_status status = FP8CHECK_UNAVAILABLE) {
  if (error == GPU(Success)) return;
  (void)GPU(GetLastError)();  // or the next launch would be blamed for it
  const std::string message = std::string(doing) + ": " + GPU(GetErrorString)(error);
  if (error != kNoCode) throw Refusal(status, message);
  throw Refusal(FP8CHECK_UNAVAILABLE,
                message + "; build for it with `tools/run --gpu-targets " + opened_arch + "`");
}

void open(fp8check_device& device) {
  int count = 0;
  Error error = GPU(GetDeviceCount)(&count);
  if (error == GPU(Success) && count == 0) error = GPU(ErrorNoDevice);
  if (error != GPU(Success) && is_absent(error)) {
    throw Refusal(FP8CHECK_NO_DEVICE, std::string("no ") + kVendor + " GPU or driver was found");
  }
  check(error, "the driver is there, but cannot list its GPUs");
  Properties properties{};
  check(GPU(GetDeviceProperties)(&properties, 0), "cannot identify the GPU");
  opened_arch = arch_of(properties);
  opened_arch.copy(device.arch, sizeof device.arch - 1);
  std::string(properties.name).copy(device.name, sizeof device.name - 1);
#if defined(FP8CHECK_AMD_ARCHS)
  // Each release of HIP has another error for a kernel that has no code for the GPU.
  if (std::string("," FP8CHECK_AMD_ARCHS ",").find(',' + opened_arch + ',') == std::string::npos) {
    throw Refusal(FP8CHECK_UNAVAILABLE,
                  "it was built for " FP8CHECK_AMD_ARCHS ", and the GPU is " + opened_arch);
  }
#endif
  check(GPU(Free)(nullptr), "cannot start the GPU");
}

void* allocate(size_t bytes) {
  void* memory = nullptr;
  check(GPU(Malloc)(&memory, std::max<size_t>(bytes, 1)), "cannot allocate GPU memory");
  return memory;
}

template <GPU(MemcpyKind) kDirection>
fp8check_status transfer(void* /*context*/, void* to, const void* from, size_t bytes,
                         char* message) {
  return guarded(message,
                 [&] { check(GPU(Memcpy)(to, from, bytes, kDirection), "cannot copy a tensor"); });
}

fp8check_status run_on_its_arch(void* run, const fp8check_call* call, char* message) {
  return guarded(message, [&] {
    if (call->arch != opened_arch) {
      throw Refusal(FP8CHECK_UNAVAILABLE, "the GPU is " + opened_arch + ", not " + call->arch);
    }
    reinterpret_cast<Run>(run)(Call(*call));
  });
}

}  // namespace

void wait() {
  check(GPU(GetLastError)(), "cannot launch the kernel", FP8CHECK_FAILED);
  check(GPU(DeviceSynchronize)(), "the kernel failed", FP8CHECK_FAILED);
}

Buffer::Buffer(size_t bytes, uint8_t fill) : memory_(allocate(bytes)) {
  const Error error = GPU(Memset)(memory_, fill, bytes);
  if (error != GPU(Success)) (void)GPU(Free)(memory_);
  check(error, "cannot fill GPU memory");
}

Buffer::~Buffer() { (void)GPU(Free)(memory_); }

fp8check_plugin plugin(const char* name, Run run) {
  return {name,
          reinterpret_cast<void*>(run),
          [](void* /*context*/, fp8check_device* device, char* message) {
            *device = {};
            return guarded(message, [&] { open(*device); });
          },
          [](void* /*context*/, size_t bytes, void** memory, char* message) {
            return guarded(message, [&] { *memory = allocate(bytes); });
          },
          [](void* /*context*/, void* memory) { (void)GPU(Free)(memory); },
          transfer<GPU(MemcpyHostToDevice)>,
          transfer<GPU(MemcpyDeviceToHost)>,
          run_on_its_arch};
}

}  // namespace fp8check::device::gpu

#if !defined(__HIP_PLATFORM_AMD__)
// CUDA's runtime is linked statically, so nobody else can ask it.
extern "C" __attribute__((visibility("default"))) const char* fp8check_plugin_versions() {
  static const std::string line = "cuda-runtime=" + std::to_string(CUDART_VERSION / 1000) + "." +
                                  std::to_string(CUDART_VERSION % 1000 / 10);
  return line.c_str();
}
#endif
