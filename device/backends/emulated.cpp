#include "backends/emulated.h"

#include "kernels/call.h"

namespace fp8check::device {

fp8check_plugin emulated_backend(EmulatedMachine* machine) {
  fp8check_plugin plugin{};
  plugin.name = "built-in";
  plugin.context = machine;
  plugin.run = [](void* context, const fp8check_call* call, char* message) {
    return guarded(message,
                   [&] { run_operation(Call(*call, static_cast<EmulatedMachine*>(context))); });
  };
  return plugin;
}

}  // namespace fp8check::device
