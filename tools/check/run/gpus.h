// Which GPUs the machine has, found without any of our back ends.
#pragma once

#include <string>
#include <vector>

namespace fp8check {

enum class Vendor : uint8_t { nvidia, amd };

struct Gpu {
  Vendor vendor;
  std::string arch;  // empty if its driver is too broken to say
};

std::vector<Gpu> gpus_present();

}  // namespace fp8check
