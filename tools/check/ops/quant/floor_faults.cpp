#include "ops/quant/floor_faults.h"

#include <cmath>

namespace fp8check {

Faults<QuantHooks> floor_faults(const std::string& prefix) {
  using Call = const QuantCall&;
  Faults<QuantHooks> faults;
  const auto add = [&](FaultKind kind, const char* name, const char* description,
                       const decltype(QuantHooks::scaling)& scaling) {
    faults.emplace_back(kind, prefix + name, description, &QuantHooks::scaling, scaling);
  };
  add(FaultKind::unguarded_amax, "only-zero", "only an amax of zero is guarded",
      [](Call call, int64_t block) {
        if (call.data.amaxes[block].value == 0) return call.scaling(block);
        return call.edited(block, [](Recipe& own) { own.amax_floor = own.scale_floor = 0; });
      });
  add(FaultKind::floor_wrong, "high-floor", "the floor is 1,000 times too high",
      [](Call call, int64_t block) {
        return call.edited(block, [](Recipe& own) {
          own.amax_floor *= 1000;
          own.scale_floor *= 1000;
        });
      });
  add(FaultKind::unguarded_amax, "overflow", "FP8_MAX / amax overflows, and gives NaN",
      [](Call call, int64_t block) {
        const float amax = call.data.amaxes[block].value;
        const bool overflows = amax > 0 && std::isinf(call.quantizer.range() / amax);
        return overflows ? call.quantizer.given(NAN) : call.scaling(block);
      });
  return faults;
}

}  // namespace fp8check
