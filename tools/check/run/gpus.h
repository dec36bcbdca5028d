// Which GPUs the machine has, found without any of our back ends.
#pragma once

#include "numerics/names.h"

namespace fp8check {

// The arch of each; empty for one whose driver is too broken to say.
Names gpus_present();

}  // namespace fp8check
