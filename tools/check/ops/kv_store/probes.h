#pragma once

#include "core/operation.h"

namespace fp8check {

// Shapes are B, S, Hkv, D, Page.
std::vector<Probe> store_probes(const Plan& plan, const Names& dimensions);

}  // namespace fp8check
