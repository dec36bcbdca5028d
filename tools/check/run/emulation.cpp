#include "run/emulation.h"

#include <algorithm>

#include "core/contract.h"
#include "fast/multiply.h"
#include "fast/parallel.h"

namespace fp8check {

Emulation::Emulation(const Arch& arch)
    : machine_{[this](const device::MatrixInstruction& issued) { multiply(issued); },
               fast::parallel_for} {
  std::vector<Dtype> dtypes = fp8_dtypes();
  dtypes.insert(dtypes.end(), {Dtype::f16, Dtype::bf16});
  for (const Dtype a : dtypes) {
    for (const Dtype b : dtypes) {
      std::vector<Unit> units = units_for(arch, a, b);
      if (!units.empty()) instructions_.push_back({a, b, std::move(units)});
    }
  }
}

bool Emulation::needs_stand_in() const {
  return std::any_of(instructions_.begin(), instructions_.end(), [](const Instruction& known) {
    return known.units.front().evidence == Evidence::assumed;
  });
}

void Emulation::multiply(const device::MatrixInstruction& issued) const {
  const auto panel = [&](Dtype dtype, const void* codes, const uint8_t* scales, int64_t rows) {
    return fast::Panel{{dtype, static_cast<const std::byte*>(codes), scales},
                       rows,
                       issued.k * size_of(dtype),
                       issued.k / kUnitScaleBlock};
  };
  for (const Instruction& known : instructions_) {
    if (name_of(known.a) != issued.a_dtype || name_of(known.b) != issued.b_dtype) continue;
    for (const Unit& unit : known.units) {
      const bool assumed = unit.evidence == Evidence::assumed;
      if (!assumed && unit.name != issued.unit) continue;
      const Unit& stand_in = size_of(known.a) == 1 ? *stand_in_ : *half_stand_in_;
      // A step of zeros can change c, and a profile says how far its own unit fills with them.
      const int64_t k = issued.k - (unit.probed ? issued.padding : 0);
      return fast::multiply(assumed ? stand_in : unit,
                            panel(known.a, issued.a, issued.a_scales, issued.m),
                            panel(known.b, issued.b, issued.b_scales, issued.n), k, issued.c);
    }
  }
  throw std::logic_error("the built-in kernel issued an instruction that its arch lacks");
}

}  // namespace fp8check
