// What the faults are built from.
#pragma once

#include <fmt/format.h>

#include <cmath>

#include "ops/gemm/faults.h"

namespace fp8check::gemm_fault {

using enum FaultKind;
using Text = const std::string&;

// x with this many significant bits, and no limit on its exponent.
inline double with_bits(double x, int bits, bool cut = false) {
  if (!std::isnormal(x)) return x;
  const double step = pow2(exponent_of(x) + 1 - bits);
  return (cut ? std::trunc(x / step) : std::nearbyint(x / step)) * step;
}

inline Needs tested_if(bool tested, Needs needs = 0) { return tested ? needs : kDiagnosisOnly; }

struct FaultList {
  const GemmSite& site;
  const Gemm& gemm = site.gemm;
  Faults<GemmKernel> faults{};

  void add(bool applies, FaultKind kind, Text id, Text description,
           const Fault<GemmKernel>::Inject& inject, Needs needs = 0) {
    if (applies) faults.emplace_back(kind, id, description, inject, needs);
  }

  // A fault that sets one hook.
  template <class Hook>
  void add(bool applies, FaultKind kind, Text id, Text description, Hook GemmHooks::*hook,
           const std::type_identity_t<Hook>& value, Needs needs = 0) {
    const auto inject = [=](GemmKernel& kernel) { kernel.hooks.*hook = value; };
    add(applies, kind, id, description, inject, needs);
  }

  // The same misreading of each operand that it `applies` to, and of both. "{}" in the description
  // names them.
  void add_misreading(std::array<GemmHooks::Reader, 2> GemmHooks::*what,
                      std::array<bool, 2> applies, FaultKind kind, Text id, Text description,
                      const GemmHooks::Reader& read, Needs needs = 0) {
    constexpr std::array kSides{"'a'", "'b'", "both operands"};
    constexpr std::array kIds{".a", ".b", ".both"};
    for (size_t side = 0; side < kSides.size(); ++side) {
      add(
          side < 2 ? applies[side] : applies[0] && applies[1], kind, id + kIds[side],
          fmt::format(fmt::runtime(description), kSides[side]),
          [=](GemmKernel& kernel) {
            if (side != 1) (kernel.hooks.*what)[0] = read;
            if (side != 0) (kernel.hooks.*what)[1] = read;
          },
          tested_if(side < 2, needs) | (side != 1 ? kInputA : 0));
    }
  }
};

void add_code_faults(FaultList& list);
void add_scale_faults(FaultList& list);
void add_sum_faults(FaultList& list);
void add_output_faults(FaultList& list);

}  // namespace fp8check::gemm_fault
