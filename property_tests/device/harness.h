// Calls a back end through the C interface, on random tensors.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "backends/emulated.h"
#include "fp8check/tensor.h"
#include "gemm/schedule.h"
#include "numerics/random.h"
#include "units/arch.h"

namespace fp8check::testing {

using Keys = std::map<std::string, std::string>;

struct Request {
  std::string kernel, arch;
  std::map<std::string, Tensor> tensors;
  Keys keys;
};

struct Answer {
  fp8check_status status;
  std::string message;
};

// Fills in the request's outputs.
Answer call(const fp8check_plugin& plugin, Request& request);

// A machine whose every instruction is `unit`.
device::EmulatedMachine machine_with(const Unit& unit);

// Finite values of both signs, stored with gaps between rows, and between elements if `sparse`.
Tensor random_tensor(Random& random, Dtype dtype, const Shape& shape, bool sparse = false);

struct BlockscaleCase {
  int64_t m, n, k;
  Keys keys;          // those that differ from the defaults; "bias" names the bias's format
  int64_t slice = 0;  // the length that the keys should lead to
  bool sparse = false;
  Schedule::Order order = Schedule::Order::product;
};

struct Outcome {
  Answer answer;
  int64_t wrong;  // elements that differ from the scalar model's
};

Outcome run_blockscale(const fp8check_plugin& plugin, const Arch& arch, const Unit& unit,
                       const BlockscaleCase& shape);

Outcome run_mma(const fp8check_plugin& plugin, const Arch& arch, const Unit& unit, Dtype a,
                Dtype b);

}  // namespace fp8check::testing
