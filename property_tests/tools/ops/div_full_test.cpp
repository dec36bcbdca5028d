// Recipes whose division is Triton's `/`, on an arch with a model of div.full and on one without.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "core/recipe_keys.h"
#include "support/paths.h"
#include "tools/subjects.h"

namespace fp8check::testing::div_full_test {
namespace {

using ::testing::Contains;

// Each capture from an H200, and the output that holds its codes.
Keys captured_outputs() {
  return {{"quant-deepseek-quotients", "out"}, {"paged-store-vllm-ties", "out_v_cache"}};
}

Case captured(const std::string& name) {
  return load_case(source_dir() / "property_tests/special_functions" / (name + ".safetensors"));
}

Status status_with_ulps(Case judged, const char* ulps) {
  judged.keys["division_ulps"] = ulps;
  return verify(judged).status;
}

Status status_on(const char* arch, Case judged) {
  judged.arch = arch;
  return verify(judged).status;
}

TEST(DivFull, RealKernelsHaveItsCodes) {
  for (const auto& [name, output] : captured_outputs()) {
    const Verdict verdict = verify(captured(name));
    EXPECT_EQ(verdict.status, Status::pass) << name;
    EXPECT_THAT(verdict.notes, Contains(std::string(kDividesByDivFull))) << name;
    EXPECT_EQ(status_with_ulps(captured(name), "0"), Status::fail) << name;
  }
}

TEST(DivFull, TheReferenceStillDividesAsIeeeDoesAndPasses) {
  for (const auto& [name, output] : captured_outputs()) {
    EXPECT_EQ(verify(reference(captured(name))).status, Status::pass) << name;
    EXPECT_EQ(status_with_ulps(reference(captured(name)), "0"), Status::pass) << name;
  }
}

TEST(DivFull, OneCodeOfTheOtherDivisionFailsUnlessTheIntervalIsKept) {
  for (const auto& [name, output] : captured_outputs()) {
    SCOPED_TRACE(name);
    const Tensor ieee = reference(captured(name)).tensors.at(output);
    Case mixed = captured(name);
    Tensor& codes = mixed.tensors[output] = clone(mixed.tensors.at(output));
    int64_t first = 0;
    while (first < codes.size() && codes.code(first) == ieee.code(first)) ++first;
    ASSERT_LT(first, codes.size());
    codes.set_code(first, ieee.code(first));

    const Verdict verdict = verify(mixed);
    EXPECT_EQ(verdict.status, Status::fail);
    EXPECT_EQ(verdict.wrong, 1);
    EXPECT_EQ(status_with_ulps(mixed, "1"), Status::pass);
    EXPECT_EQ(status_on("sm_89", mixed), Status::pass);
    if (mixed.kernel == "paged-store") continue;
    mixed.keys["recipe"] = "any";
    EXPECT_EQ(verify(mixed).status, Status::pass);
  }
}

TEST(DivFull, ProbesTellItFromACorrectlyRoundedReciprocal) {
  for (const char* in : {"bf16", "f16", "f32"}) {
    const Keys keys{{"recipe", "vllm-triton"}, {"x_dtype", in}};
    Case inputs = case_of_kind(request_for("quant-group", "sm_90", {"256x128"}, keys), "quotients");
    inputs.keys["cast_by"] = "reciprocal";
    Case multiplied = reference(inputs);
    multiplied.keys.erase("cast_by");
    EXPECT_EQ(status_on("sm_90", multiplied), Status::fail) << in;
    EXPECT_EQ(status_on("sm_89", multiplied), Status::pass) << in;
  }
}

// A failing run that passes with `division_ulps` reports this as the cost of that key.
TEST(DivFull, AStoreHasARelativeError) {
  const Request request = request_for("paged-store", "sm_90", {"1x8x2x64x16"});
  const double error =
      find_operation("paged-store").relative_error(reference(case_of_kind(request, "realistic")));
  EXPECT_GT(error, 0x1p-7);
  EXPECT_LT(error, 0x1p-4);  // half an ULP of e4m3
}

}  // namespace
}  // namespace fp8check::testing::div_full_test
