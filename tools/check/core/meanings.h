// What each dimension, tensor and contract key means, for `fp8check list KERNEL`. Kernels share
// most of their names, so each meaning is written here, once.
#pragma once

#include <string_view>

namespace fp8check {

// Each is empty for a name that has no entry.
std::string_view meaning_of_dimension(std::string_view kernel, std::string_view name);
std::string_view meaning_of_tensor(std::string_view kernel, std::string_view name);
std::string_view meaning_of_key(std::string_view kernel, std::string_view name);

}  // namespace fp8check
