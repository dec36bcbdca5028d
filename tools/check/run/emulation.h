// The built-in kernels on the host, with the reference's models as their matrix units.
#pragma once

#include <vector>

#include "backends/emulated.h"
#include "units/arch.h"

namespace fp8check {

class Emulation {
 public:
  explicit Emulation(const Arch& arch);
  Emulation(const Emulation&) = delete;
  Emulation& operator=(const Emulation&) = delete;

  [[nodiscard]] fp8check_plugin plugin() { return device::emulated_backend(&machine_); }

  // Whether the arch has a unit whose arithmetic is unknown, and what takes its place.
  [[nodiscard]] bool needs_stand_in() const;
  void stand_in(const Unit& unit, bool wide_halves = false) {
    stand_in_ = &unit;
    half_stand_in_ = wide_halves ? &exact_stand_in() : &unit;
  }

 private:
  struct Instruction {
    Dtype a, b;
    std::vector<Unit> units;
  };
  void multiply(const device::MatrixInstruction& issued) const;

  std::vector<Instruction> instructions_;
  const Unit* stand_in_ = &narrow_stand_in();
  const Unit* half_stand_in_ = stand_in_;  // for 16-bit operands
  device::EmulatedMachine machine_;
};

}  // namespace fp8check
