// What the faults are built from.
#pragma once

#include <fmt/format.h>

#include <cmath>

#include "ops/gemm/faults.h"

namespace fp8check::gemm_fault {

using Use = GemmFault::Use;

// x with this many significant bits, and no limit on its exponent.
inline double with_bits(double x, int bits, bool cut = false) {
  if (!std::isnormal(x)) return x;
  const double step = pow2(exponent_of(x) + 1 - bits);
  return (cut ? std::trunc(x / step) : std::nearbyint(x / step)) * step;
}

inline Use tested_if(bool tested, Use use = Use::anywhere) { return tested ? use : Use::search; }

struct FaultList {
  const FaultSite& site;
  const Gemm& gemm = site.gemm;
  std::vector<GemmFault> faults{};

  void add(bool applies, const char* kind, const std::string& how,
           const std::function<void(GemmKernel&)>& inject, Use use = Use::anywhere,
           bool reads_a = false) {
    if (applies) faults.push_back({kind, how, inject, use, reads_a});
  }

  // The same misreading of each operand that it `applies` to, and of both. "{}" in `how` names
  // them.
  void add_misreading(std::array<GemmHooks::Reader, 2> GemmHooks::*what,
                      std::array<bool, 2> applies, const char* kind, const std::string& how,
                      const GemmHooks::Reader& read, Use use = Use::anywhere) {
    constexpr std::array kSides{"'a'", "'b'", "both operands"};
    for (size_t side = 0; side < kSides.size(); ++side) {
      add(
          side < 2 ? applies[side] : applies[0] && applies[1], kind,
          fmt::format(fmt::runtime(how), kSides[side]),
          [=](GemmKernel& kernel) {
            if (side != 1) (kernel.hooks.*what)[0] = read;
            if (side != 0) (kernel.hooks.*what)[1] = read;
          },
          tested_if(side < 2, use), side != 1);
    }
  }
};

void add_code_faults(FaultList& list);
void add_scale_faults(FaultList& list);
void add_sum_faults(FaultList& list);
void add_output_faults(FaultList& list);

}  // namespace fp8check::gemm_fault
