// The built-in kernels as a plug-in, for CUDA or for HIP.
#include "backends/gpu.h"

const fp8check_plugin* fp8check_plugin_v1() {
  using namespace fp8check::device;
  static const fp8check_plugin plugin = gpu::plugin("built-in", run_operation);
  return &plugin;
}
