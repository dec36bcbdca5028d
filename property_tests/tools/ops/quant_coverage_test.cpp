// What the quantizers' probes cover, measured on their inputs.
#include <fmt/format.h>
#include <gmock/gmock.h>

#include <bit>
#include <cmath>
#include <map>
#include <set>

#include "core/contract.h"
#include "numerics/format_traits.h"
#include "tools/subjects.h"

namespace fp8check::testing::quant_coverage_test {
namespace {

// Of groups that go to e4m3fn under the scale amax / 448.
struct Coverage {
  std::set<std::pair<int64_t, bool>> peaks;  // a column that alone holds amax, and its sign
  std::set<int64_t> nans, lanes;             // columns with a NaN, and with a tie that goes down
  std::set<uint32_t> codes, scale_bits;
  std::set<float> ties;
  bool zero_group = false, tiny_group = false, reciprocal = false, second_rounding = false;

  void add(const Tensor& x, int64_t first, int64_t width) {
    const auto at = [&](int64_t j) { return static_cast<float>(x.value(first + j)); };
    float amax = 0;
    for (int64_t j = 0; j < width; ++j) amax = std::fmax(amax, std::abs(at(j)));
    zero_group |= amax == 0;
    tiny_group |= amax > 0 && std::isinf(448 / amax);
    if (amax < 1e-4F || std::isinf(amax)) return;
    const float scale = amax / 448;
    const auto bits = std::bit_cast<uint32_t>(scale);
    for (uint32_t bit = 0; bit < 31; ++bit) scale_bits.insert(2 * bit + (bits >> bit & 1));
    std::vector<int64_t> holders;
    for (int64_t j = 0; j < width; ++j) {
      if (std::abs(at(j)) == amax) holders.push_back(j);
      if (std::isnan(at(j))) {
        nans.insert(j);
      } else {
        add_element(j, at(j), scale);
      }
    }
    if (holders.size() == 1) peaks.emplace(holders.front(), at(holders.front()) < 0);
  }

 private:
  void add_element(int64_t column, float x, float scale) {
    const auto code = [](double y) { return nearest_code(Dtype::e4m3fn, y); };
    const float y = x / scale;
    codes.insert(code(y));
    reciprocal |= code(x * (1 / scale)) != code(y);
    second_rounding |= code(round_to(Dtype::f16, y)) != code(y);
    // Only under a power of two does a tie bind every recipe.
    const uint32_t away = code(y * (1 + 0x1p-40));
    if (scale != pow2(exponent_of(scale)) || away == code(y * (1 - 0x1p-40))) return;
    ties.insert(y);
    if (away != code(y)) lanes.insert(column);
  }
};

// By the range of M between two powers of two; or all together, under 0.
std::map<int, Coverage> coverage_of(const Request& request, int64_t width, bool by_rows) {
  std::map<int, Coverage> all;
  for (const PlannedCase& planned : plan(request)) {
    const Tensor x = planned.make().tensors.at("x");
    const int64_t rows = x.shape()[0];
    const int64_t columns = x.shape()[1];
    Coverage& coverage = all[by_rows ? static_cast<int>(std::bit_width<uint64_t>(rows - 1)) : 0];
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t k = 0; k + width <= columns; k += width)
        coverage.add(x, row * columns + k, width);
    }
  }
  return all;
}

void expect_complete(const Coverage& coverage, size_t width) {
  EXPECT_EQ(coverage.peaks.size(), 2 * width);
  EXPECT_EQ(coverage.nans.size(), width);
  EXPECT_EQ(coverage.codes.size(), 254);
  EXPECT_EQ(coverage.ties.size(), 2 * 126);
  EXPECT_EQ(coverage.scale_bits.size(), 2 * 31);
  EXPECT_TRUE(coverage.zero_group && coverage.tiny_group);
  EXPECT_TRUE(coverage.reciprocal && coverage.second_rounding);
}

TEST(QuantCoverage, IsCompleteBetweenEveryTwoPowersOfTwoOfM) {
  for (const Keys& keys : {Keys{}, Keys{{"recipe", "vllm-cuda"}}}) {
    std::map<int, Coverage> all =
        coverage_of(request_for("quant-group", "sm_90", {}, keys), 128, true);
    for (int power = 0; power <= 11; ++power) {
      SCOPED_TRACE(fmt::format("M up to {}, with {} keys", 1 << power, keys.size()));
      expect_complete(all[power], 128);
    }
  }
}

TEST(QuantCoverage, IsCompleteAtTheUsersShape) {
  const std::vector<std::pair<Request, int64_t>> requests{
      {request_for("quant-group", "sm_90", {"1x128"}), 128},
      {request_for("quant-group", "sm_90", {"3x300"}, {{"recipe", "deepgemm"}}), 128},
      {request_for("quant-group", "sm_90", {"6x7168"}, {{"recipe", "vllm-cuda"}}), 128},
      {request_for("quant-group", "gfx950", {"5x192"}, {{"group", "64"}, {"x_dtype", "f32"}}), 64},
      {request_for("quant-token", "sm_90", {"4x200"}, {{"recipe", "vllm-cuda"}}), 200}};
  for (const auto& [request, width] : requests) {
    SCOPED_TRACE(request.shapes.front());
    const Coverage coverage = coverage_of(request, width, false)[0];
    expect_complete(coverage, width);
    EXPECT_EQ(std::ssize(coverage.lanes), width);
  }
}

TEST(QuantCoverage, AWrongLastBitFailsACaseAloneWithNoRecipe) {
  for (const char* arch : {"sm_90", "gfx942"}) {
    const Case made = case_of_kind(request_for("quant-group", arch, {"4x512"}), "positions");
    for (const int steps : {-1, 1}) {
      Case filled = reference(made);
      Tensor& scales = filled.tensors.at("out_scale");
      for (int64_t i = 0; i < scales.size(); ++i) {
        scales.set_code(i, scales.code(i) + steps);
        EXPECT_EQ(verify(filled).status, Status::fail) << arch << ", scale " << i;
        scales.set_code(i, scales.code(i) - steps);
      }
    }
  }
}

TEST(QuantCoverage, PartialGroupsAreTriedWithNoRecipeAndMayBeJudgedUnderAny) {
  int partial = 0;
  for (const PlannedCase& planned : plan(request_for("quant-group", "sm_90"))) {
    const Case made = planned.make();
    if (made.tensors.at("x").shape()[1] % 128 == 0) continue;
    ++partial;
    EXPECT_THAT(text_of(verify(made)), ::testing::HasSubstr("--supports K=128")) << made.name;
    Case filled = reference(made);
    filled.keys["recipe"] = "vllm-cuda";
    EXPECT_EQ(verify(filled).status, Status::pass) << made.name;
    Tensor& out = filled.tensors.at("out");
    out.set_code(out.size() - 1, out.code(out.size() - 1) ^ 0x80);
    EXPECT_THAT(text_of(verify(filled)), ::testing::HasSubstr("--supports K=128")) << made.name;
  }
  EXPECT_GT(partial, 0);
}

TEST(QuantCoverage, AKernelMayRefuseOnlyWhatItsContractDoesNotPromise) {
  Tampered whole_groups("cpu", [](const fp8check_call& call, const Tampered::Kernel& kernel) {
    return tensor_in(call, "x").shape()[1] % 128 == 0 ? kernel(call) : FP8CHECK_UNSUPPORTED;
  });
  const auto refusal_is_optional = [&](const Request& request) {
    for (const PlannedCase& planned : plan(request)) {
      Case made = planned.make();
      if (made.tensors.at("x").shape()[1] % 128 != 0)
        return whole_groups.subject().run(made).refused.at(0).optional;
    }
    throw Error("no case has a partial group");
  };
  EXPECT_TRUE(refusal_is_optional(request_for("quant-group", "cpu")));
  EXPECT_FALSE(refusal_is_optional(request_for("quant-group", "cpu", {"2x130"})));
  EXPECT_FALSE(
      refusal_is_optional(request_for("quant-group", "cpu", {}, {{"recipe", "deepgemm"}})));
}

TEST(QuantCoverage, EachElementOfACastMeetsEachSortOfValue) {
  std::map<int64_t, std::set<std::string>> met;
  for (const PlannedCase& planned : plan(request_for("convert", "sm_90", {"2x3x37"}))) {
    const Tensor x = planned.make().tensors.at("x");
    ASSERT_EQ(x.shape(), (Shape{2, 3, 37}));
    for (int64_t i = 0; i < x.size(); ++i) {
      const double size = std::abs(x.value(i));
      const double steps = size / (size < 0x1p-6 ? 0x1p-9 : std::exp2(std::logb(size) - 3));
      const char* sort = std::isnan(size)             ? "NaN"
                         : std::isinf(size)           ? "Inf"
                         : size > 464                 ? "overflow"
                         : size == 0                  ? "zero"
                         : std::fmod(steps, 2) == 0.5 ? (steps < 8 ? "small tie down" : "tie down")
                         : std::fmod(steps, 2) == 1.5 ? (steps < 8 ? "small tie up" : "tie up")
                         : steps < 0.5                ? "underflow"
                                                      : "plain";
      met[i].insert(fmt::format("{} {}", std::signbit(x.value(i)), sort));
    }
  }
  for (const auto& [i, sorts] : met) EXPECT_EQ(sorts.size(), 2 * 10) << "element " << i;
}

TEST(QuantCoverage, ANanSignalsOnlyWhereItMustSpread) {
  const auto signals = [](const Keys& keys, uint64_t quiet_bit) {
    const Tensor x =
        case_of_kind(request_for("quant-group", "sm_90", {"16x512"}, keys), "nan").tensors.at("x");
    int count = 0;
    for (int64_t i = 0; i < x.size(); ++i) {
      count += std::isnan(x.value(i)) && (x.code(i) & quiet_bit) == 0 ? 1 : 0;
    }
    return count;
  };
  EXPECT_GT(signals({{"recipe", "deepgemm"}}, 1 << 6), 0);
  EXPECT_GT(signals({{"recipe", "deepgemm"}, {"x_dtype", "f32"}}, 1 << 22), 0);
  EXPECT_EQ(signals({{"recipe", "vllm-cuda"}}, 1 << 6), 0);
  EXPECT_EQ(signals({}, 1 << 6), 0);
}

// The reference's values without the quantizer are those that the quantizer meets.
TEST(QuantCoverage, AFusedQuantizerMeetsEachTieAndAmaxInEachPosition) {
  for (const char* kernel : {"rmsnorm", "silu-mul"}) {
    Coverage coverage;
    const Keys keys{{"recipe", "vllm-cuda"}, {"quant", "group"}};
    for (const PlannedCase& planned : plan(request_for(kernel, "sm_90", {"2x256"}, keys))) {
      const Case made = planned.make();
      const Tensor values = reference({"", kernel, "sm_90", {{"rounds", "each"}}, made.tensors, {}})
                                .tensors.at("out");
      for (int64_t first = 0; first < values.size(); first += 128) coverage.add(values, first, 128);
    }
    std::set<int64_t> columns;
    for (const auto& peak : coverage.peaks) columns.insert(peak.first);
    std::set<float> sizes;
    for (const float tie : coverage.ties) sizes.insert(std::abs(tie));
    EXPECT_EQ(columns.size(), 128) << kernel;
    EXPECT_EQ(sizes.size(), 126) << kernel;
  }
}

}  // namespace
}  // namespace fp8check::testing::quant_coverage_test
