// The models against what an H200 gave. property_tests/special_functions/compare.cu recorded it.
#include <fmt/format.h>
#include <gtest/gtest.h>

#include <fstream>

#include "special_functions/models.h"
#include "support/paths.h"
#include "units/arch.h"

namespace fp8check::testing::special_functions_test {
namespace {

using Results = std::array<uint32_t, kModelledInstructions.size()>;

std::ifstream recording() {
  return std::ifstream(source_dir() / "property_tests/special_functions/sm_90.txt");
}

Results read_results(std::istream& in) {
  Results results{};
  for (uint32_t& result : results) in >> std::hex >> result;
  return results;
}

TEST(SpecialFunctions, GiveTheRecordedBits) {
  const SpecialFunctions& unit = *find_arch("sm_90").special_functions;
  std::ifstream in = recording();
  read_results(in);  // the sums
  int lines = 0;
  for (uint32_t a = 0, b = 0; in >> a >> b; ++lines) {
    const Results recorded = read_results(in);
    for (size_t i = 0; i < recorded.size(); ++i) {
      EXPECT_EQ(kModelledInstructions[i].result(unit, a, b), recorded[i])
          << fmt::format("{} of {:08x} {:08x}", kModelledInstructions[i].name, a, b);
    }
  }
  EXPECT_EQ(lines, 602);
}

TEST(SpecialFunctions, GiveTheRecordedSumOverEverySegment) {
  const SpecialFunctions& unit = *find_arch("sm_90").special_functions;
  std::ifstream in = recording();
  const Results recorded = read_results(in);
  for (size_t i = 0; i < recorded.size(); ++i) {
    uint32_t sum = 0;
    for (uint32_t a = kFirstSummed; a < kEndOfSummed; a += kSummedStride) {
      sum += kModelledInstructions[i].result(unit, a, a);
    }
    EXPECT_EQ(sum, recorded[i]) << kModelledInstructions[i].name;
  }
}

TEST(SpecialFunctions, OnlyTheMeasuredArchHasAModel) {
  for (const Arch& arch : all_archs()) {
    EXPECT_EQ(arch.special_functions != nullptr, arch.name == "sm_90") << arch.name;
  }
  EXPECT_EQ(find_arch("sm_103").special_functions, nullptr);
  EXPECT_EQ(find_arch("h100").special_functions->evidence, Evidence::measured);
}

}  // namespace
}  // namespace fp8check::testing::special_functions_test
