#include "units/arch.h"

#include <gtest/gtest.h>

#include "fp8check/error.h"
#include "numerics/names.h"

namespace fp8check::arch_test {
namespace {

using enum Dtype;

TEST(Arch, NamesTheUnitsOfAllGpus) {
  EXPECT_EQ(unit_names(), (Names{"wgmma", "mma.sync", "widened-f16", "tcgen05", "mfma", "wmma"}));
}

TEST(Arch, SaysWhichUnitsApplyScales) {
  Names scaling;
  for (const Arch& arch : all_archs()) {
    for (const Unit& unit : arch.fp8_units()) {
      if (arch.applies_scales(unit)) scaling.push_back(arch.name + " " + unit.name);
    }
  }
  EXPECT_EQ(scaling, (Names{"sm_100 tcgen05", "sm_120 mma.sync", "gfx950 mfma"}));
}

TEST(Arch, OneWithNoRowTakesNoArithmeticFromItsRelatives) {
  for (const char* name : {"sm_80", "sm_103", "sm_121", "sm_130", "gfx90a", "gfx1200", "gfx1250"}) {
    const Arch& arch = find_arch(name);
    EXPECT_EQ(&arch, &find_arch(name));
    EXPECT_EQ(arch.e4m3, e4m3fn);
    EXPECT_EQ(arch.converter.evidence, Evidence::assumed);
    for (const auto& units : {arch.fp8_units(), arch.half_units()}) {
      EXPECT_FALSE(units.empty());
      for (const Unit& unit : units) EXPECT_EQ(unit.evidence, Evidence::assumed) << name;
    }
  }
  EXPECT_EQ(find_arch("gfx941").e4m3, e4m3fnuz);
  EXPECT_EQ(names_in(find_arch("sm_103").fp8_units()), (Names{"tcgen05", "mma.sync"}));
  EXPECT_TRUE(find_arch("gfx1250").scales_in_unit());
  EXPECT_FALSE(find_arch("gfx1200").scales_in_unit());
}

TEST(Arch, ACopyTakesAnotherDefaultUnit) {
  const Arch& known = find_arch("sm_100");
  const Unit found{"mma.sync", ExactStep{8}, Evidence::measured};
  const Arch changed = with_default_unit(known, e4m3fn, e5m2, found);
  EXPECT_TRUE(units_for(changed, e5m2, e5m2) == (std::vector{found, known.fp8_unit()}));
  EXPECT_TRUE(changed.half_units() == known.half_units());
  EXPECT_TRUE(known.scales_in_unit());
  EXPECT_FALSE(changed.scales_in_unit());
  EXPECT_TRUE(changed.applies_scales(known.fp8_unit()));
  EXPECT_THROW(with_default_unit(known, f16, bf16, found), Error);
}

}  // namespace
}  // namespace fp8check::arch_test
