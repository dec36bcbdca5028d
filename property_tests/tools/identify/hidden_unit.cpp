#include "tools/identify/hidden_unit.h"

#include "core/mma_operands.h"
#include "core/plan.h"

namespace fp8check::testing {

Outputs outputs_of(const Unit& unit) {
  return [unit](const Case& inputs) { return chain(MmaOperands(inputs), unit); };
}

std::vector<Case> filled_cases(const Outputs& outputs, const Keys& keys, uint64_t seed,
                               Level level) {
  std::vector<Case> cases;
  for (const PlannedCase& planned :
       listed_cases({"mma", "gfx950", {}, keys, level, seed, {}, {}})) {
    Case made = planned.make();
    made.tensors["out"] = outputs(made);
    cases.push_back(made);
  }
  return cases;
}

Unit two_level_unit() {
  ParametricUnit unit;
  unit.length = 64;
  unit.group_mask = 0b111000;
  unit.product = {13};
  unit.group = unit.c = {24, Rounding::down};
  unit.c_enters = ParametricUnit::Stage::groups;
  unit.nan = unit.invalid_nan = 0xFFC00000;
  return {"hidden", unit, Evidence::measured};
}

Unit odd_unit() { return {"hidden", OneWindow{24, 17, 23, -133}, Evidence::measured}; }

}  // namespace fp8check::testing
