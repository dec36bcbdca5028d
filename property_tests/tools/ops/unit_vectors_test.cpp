// Dot products that others captured on GPUs, through the scalar model of the unit each file names.
#include <gtest/gtest.h>

#include <algorithm>

#include "io/file.h"
#include "io/safetensors.h"
#include "support/paths.h"
#include "units/arch.h"

namespace fp8check::testing::unit_vectors_test {
namespace {

// Results whose bits differ. `a` and `b` are [count, 1, K].
int64_t mismatches(const Unit& unit, const std::map<std::string, Tensor>& tensors) {
  const Tensor& a = tensors.at("a");
  const Tensor& b = tensors.at("b");
  const Tensor& c = tensors.at("c");
  int64_t count = 0;
  for (int64_t i = 0; i < c.size(); ++i) {
    const uint32_t d =
        dot(unit, {a.dtype(), a.data() + i * a.strides()[0]},
            {b.dtype(), b.data() + i * b.strides()[0]}, a.shape().back(), c.dtype(), c.code(i));
    count += d == tensors.at("out").code(i) ? 0 : 1;
  }
  return count;
}

TEST(PublicVectors, AreReproducedBitForBit) {
  const std::filesystem::path folder = outside_data_dir() / "public-vectors";
  if (!exists(folder)) GTEST_SKIP() << folder << " is missing";
  int64_t results = 0;
  for (const std::filesystem::path& path : safetensors_in(folder)) {
    SCOPED_TRACE(path.stem());
    const Safetensors file = parse_safetensors(map_file(path), 1 << 20);
    const std::vector<Unit> units =
        units_for(find_arch(file.metadata.at("arch")), file.tensors.at("a").dtype(),
                  file.tensors.at("b").dtype());
    const auto unit = std::ranges::find(units, file.metadata.at("unit"), &Unit::name);
    ASSERT_NE(unit, units.end());
    EXPECT_EQ(mismatches(*unit, file.tensors), 0);
    EXPECT_EQ(unit->evidence, Evidence::measured);
    results += file.tensors.at("out").size();
  }
  EXPECT_GT(results, 0);
  RecordProperty("results", std::to_string(results));
}

}  // namespace
}  // namespace fp8check::testing::unit_vectors_test
