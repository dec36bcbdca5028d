#include "run/emulation.h"

#include <algorithm>
#include <chrono>

#include "core/contract.h"
#include "fast/multiply.h"
#include "fast/parallel.h"
#include "numerics/exp2.h"
#include "run/worker.h"
#include "units/special_functions.h"

namespace fp8check {

Emulation::Emulation(const Arch& arch, double seconds)
    : seconds_(seconds),
      machine_{[this](const device::MatrixInstruction& issued) { multiply(issued); },
               fast::parallel_for} {
  use_units_of(arch);
}

fp8check_plugin Emulation::plugin() {
  fp8check_plugin timed = device::emulated_backend(&machine_);
  timed.context = this;
  timed.run = [](void* self, const fp8check_call* call, char* message) {
    return static_cast<Emulation*>(self)->run(call, message);
  };
  return timed;
}

// Emulation is no process that could be killed, so it looks at the clock between its blocks.
fp8check_status Emulation::run(const fp8check_call* call, char* message) {
  const fp8check_plugin inner = device::emulated_backend(&machine_);
  if (seconds_ == 0) return inner.run(inner.context, call, message);
  const auto end = std::chrono::steady_clock::now() + std::chrono::duration<double>(seconds_);
  const auto late = [&] { return std::chrono::steady_clock::now() > end; };
  const fast::Polling polling([&] {
    if (late()) throw std::runtime_error("late");
  });
  const fp8check_status status = inner.run(inner.context, call, message);
  if (late()) throw PluginError(FP8CHECK_FAILED, timed_out("the kernel", seconds_));
  return status;
}

std::shared_ptr<KernelHost> Emulation::prepare(const Case& next) {
  use_units_of(arch_of(next));
  return nullptr;
}

void Emulation::use_units_of(const Arch& arch) {
  machine_.exp2 = [unit = arch.special_functions](float x) {
    return unit != nullptr ? unit->ex2_ftz(x) : static_cast<float>(two_to(x));
  };
  instructions_.clear();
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
  return std::ranges::any_of(instructions_, [](const Instruction& known) {
    return known.units.front().evidence == Evidence::assumed;
  });
}

void Emulation::multiply(const device::MatrixInstruction& issued) const {
  const auto panel = [&](Dtype dtype, const void* codes, const uint8_t* scales, int64_t rows) {
    return fast::Panel{{dtype, static_cast<const std::byte*>(codes), scales},
                       rows,
                       issued.k * size_of(dtype),
                       issued.k / kMxBlock};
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
