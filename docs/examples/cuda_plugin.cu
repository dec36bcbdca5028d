// A whole plug-in for a GPU: a simple `blockscale` kernel, and the functions through which fp8check
// finds the GPU and fills its memory. It needs a GPU to run. Build it with either compiler:
//
//   nvcc -shared -Xcompiler -fPIC -I device/include docs/examples/cuda_plugin.cu -o libmine.so
//   hipcc -shared -fPIC -I device/include -x hip docs/examples/cuda_plugin.cu -o libmine.so
//   fp8check --kernel blockscale --level quick --plugin ./libmine.so
#include <fp8check/plugin.h>

#include <cstdint>
#include <cstdio>
#include <cstring>

// GPU(Malloc) is cudaMalloc or hipMalloc.
#ifdef __HIP__
#include <hip/hip_runtime.h>
#define GPU(name) hip##name
using DeviceProperties = hipDeviceProp_t;
#else
#include <cuda_runtime.h>
#define GPU(name) cuda##name
using DeviceProperties = cudaDeviceProp;
#endif

namespace {

constexpr int kBlock = 128;
constexpr int kThreads = 128;

template <typename T>
struct Matrix {
  char* data;
  int64_t rows, columns, row_bytes;  // rows may have gaps between them

  __device__ T& operator()(int64_t row, int64_t column) const {
    return reinterpret_cast<T*>(data + row * row_bytes)[column];
  }
};

__device__ float from_e4m3fn(uint32_t code) {
  if ((code & 0x7F) == 0x7F) return __uint_as_float(0x7FC00000);  // NaN
  return __uint_as_float((code & 0x80) << 24 | (code & 0x7F) << 20) * 0x1p120F;
}

__device__ uint16_t to_bf16(float x) {
  const uint32_t bits = __float_as_uint(x);
  if ((bits & 0x7FFFFFFF) > 0x7F800000) return 0x7FC0;  // NaN
  return (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

// Put your own kernel here. This one gives each output a thread, and uses no tensor core.
__global__ void blockscale(Matrix<uint8_t> a, Matrix<uint8_t> b, Matrix<float> a_scale,
                           Matrix<float> b_scale, Matrix<uint16_t> out) {
  const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (index >= out.rows * out.columns) return;
  const int64_t m = index / out.columns;
  const int64_t n = index % out.columns;
  float total = 0;
  for (int64_t group = 0; group < a_scale.columns; ++group) {
    float products = 0;
    for (int64_t k = group * kBlock; k < (group + 1) * kBlock && k < a.columns; ++k) {
      products += from_e4m3fn(a(m, k)) * from_e4m3fn(b(n, k));
    }
    total += products * (a_scale(m, group) * b_scale(n / kBlock, group));
  }
  out(m, n) = to_bf16(total);
}

template <typename T>
Matrix<T> matrix(const fp8check_call* call, const char* name) {
  for (size_t i = 0; i < call->tensor_count; ++i) {
    const fp8check_tensor& tensor = call->tensors[i];
    if (std::strcmp(tensor.name, name) != 0) continue;
    return {static_cast<char*>(tensor.data), tensor.shape[0], tensor.shape[1], tensor.strides[0]};
  }
  return {};
}

// The contract that the kernel implements. A case with another value for one of these is skipped.
constexpr fp8check_setting kContract[] = {
    {"a_dtype", "e4m3fn"},           {"b_dtype", "e4m3fn"},
    {"out_dtype", "bf16"},           {"block", "128x128"},
    {"a_block_rows", "1"},           {"b_layout", "row-major"},
    {"a_scale_layout", "row-major"}, {"b_scale_layout", "row-major"},
    {"scale_dtype", "f32"},          {"bias", "false"}};

bool takes(const fp8check_call* call, char* message) {
  if (std::strcmp(call->kernel, "blockscale") != 0) {
    std::snprintf(message, FP8CHECK_MESSAGE_BYTES, "this plug-in runs only blockscale");
    return false;
  }
  for (const auto& [key, value] : kContract) {
    for (size_t i = 0; i < call->key_count; ++i) {
      const fp8check_setting& asked = call->keys[i];
      if (std::strcmp(asked.key, key) != 0 || std::strcmp(asked.value, value) == 0) continue;
      std::snprintf(message, FP8CHECK_MESSAGE_BYTES, "this plug-in needs %s=%s", key, value);
      return false;
    }
  }
  return true;
}

fp8check_status status_of(GPU(Error_t) error, fp8check_status on_error, char* message) {
  if (error == GPU(Success)) return FP8CHECK_OK;
  std::snprintf(message, FP8CHECK_MESSAGE_BYTES, "%s", GPU(GetErrorString)(error));
  return on_error;
}

fp8check_status run(void* /*context*/, const fp8check_call* call, char* message) {
  if (!takes(call, message)) return FP8CHECK_UNSUPPORTED;
  const auto out = matrix<uint16_t>(call, "out");
  const int64_t blocks = (out.rows * out.columns + kThreads - 1) / kThreads;
  if (blocks == 0) return FP8CHECK_OK;
  blockscale<<<blocks, kThreads>>>(matrix<uint8_t>(call, "a"), matrix<uint8_t>(call, "b"),
                                   matrix<float>(call, "a_scale"), matrix<float>(call, "b_scale"),
                                   out);
  GPU(Error_t) error = GPU(GetLastError)();
  if (error == GPU(Success)) error = GPU(DeviceSynchronize)();
  return status_of(error, FP8CHECK_FAILED, message);
}

// The rest is the same for every kernel.

fp8check_status find_gpu(void* /*context*/, fp8check_device* device, char* message) {
  DeviceProperties gpu{};
  const GPU(Error_t) error = GPU(GetDeviceProperties)(&gpu, 0);
#ifdef __HIP__
  const int length = std::strcspn(gpu.gcnArchName, ":");  // as in "gfx950:sramecc+:xnack-"
  std::snprintf(device->arch, sizeof device->arch, "%.*s", length, gpu.gcnArchName);
#else
  std::snprintf(device->arch, sizeof device->arch, "sm_%d%d", gpu.major, gpu.minor);
#endif
  std::snprintf(device->name, sizeof device->name, "%.200s", gpu.name);
  return status_of(error, FP8CHECK_NO_DEVICE, message);
}

fp8check_status allocate(void* /*context*/, size_t bytes, void** memory, char* message) {
  return status_of(GPU(Malloc)(memory, bytes), FP8CHECK_UNAVAILABLE, message);
}

void release(void* /*context*/, void* memory) { static_cast<void>(GPU(Free)(memory)); }

fp8check_status copy(void* /*context*/, void* to, const void* from, size_t bytes, char* message) {
  return status_of(GPU(Memcpy)(to, from, bytes, GPU(MemcpyDefault)), FP8CHECK_UNAVAILABLE, message);
}

}  // namespace

const fp8check_plugin* fp8check_plugin_v1() {
  static const fp8check_plugin plugin{"mine",  nullptr, find_gpu, allocate,
                                      release, copy,    copy,     run};
  return &plugin;
}
