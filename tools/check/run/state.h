#pragma once

#include "fp8check/check.h"
#include "run/buffers.h"
#include "run/emulation.h"

namespace fp8check {

struct Subject::State {
  std::string name;
  std::string arch;
  std::string device;
  RanOn ran_on;
  std::unique_ptr<Emulation> emulation;  // or null
  Buffers buffers;
};

}  // namespace fp8check
