// The built-in kernels on the host, with the reference's models as their matrix units.
#pragma once

#include <vector>

#include "backends/emulated.h"
#include "run/kernel_host.h"
#include "units/arch.h"

namespace fp8check {

class Emulation final : public KernelHost {
 public:
  // A call fails if it takes longer than `seconds`, unless that is 0.
  explicit Emulation(const Arch& arch, double seconds = 0);

  fp8check_plugin plugin() override;
  KernelFacts facts() override { return {.versions = {}, .sources = {}, .is_emulated = true}; }

  // Takes the units that the case's profile measured.
  std::shared_ptr<KernelHost> prepare(const Case& next) override;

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
  void use_units_of(const Arch& arch);
  void multiply(const device::MatrixInstruction& issued) const;
  fp8check_status run(const fp8check_call* call, char* message);

  double seconds_;
  std::vector<Instruction> instructions_;
  const Unit* stand_in_ = &narrow_stand_in();
  const Unit* half_stand_in_ = stand_in_;  // for 16-bit operands
  device::EmulatedMachine machine_;
};

}  // namespace fp8check
