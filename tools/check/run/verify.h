#pragma once

#include "core/operation.h"
#include "fp8check/check.h"

namespace fp8check {

// Whether it is one GEMM, or a batch of them. Its reference then replays the matrix unit.
bool is_matrix_product(const Operation& operation);

enum class Depth : uint8_t { verdict, diagnosis };

// Finding out where and why a case fails can take longer than finding that it does.
Verdict verify(const Case& judged, Depth depth);

// Whether the case says that reference() computed its outputs.
bool is_from_reference(const Case& filled);

}  // namespace fp8check
