#pragma once

#include "core/operation.h"
#include "fp8check/check.h"

namespace fp8check {

enum class Depth : uint8_t { verdict, diagnosis };

// Finding out where and why a case fails can take longer than finding that it does.
Verdict verify(const Case& judged, Depth depth);

// Whether the case says that reference() computed its outputs.
bool is_from_reference(const Case& filled);

}  // namespace fp8check
