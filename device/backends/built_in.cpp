// The built-in kernels as a plug-in, for CUDA or for HIP.
#include "backends/gpu.h"
#include "kernels/call.h"

const fp8check_plugin* fp8check_plugin_v1() {
  using namespace fp8check::device;
  static const fp8check_plugin plugin =
      gpu::plugin("built-in", [](void* /*context*/, const fp8check_call* call, char* message) {
        return guarded(message, [&] {
          gpu::require_arch(*call);
          run_operation(Call(*call));
        });
      });
  return &plugin;
}
