// What the exact probes of one shape show, measured with plain sums that share no code with them.
#include <gmock/gmock.h>

#include <bit>
#include <cmath>
#include <set>

#include "core/contract.h"
#include "numerics/format_traits.h"
#include "ops/gemm/operation.h"
#include "run/verify.h"
#include "tools/gemm_kernels.h"
#include "tools/subjects.h"

namespace fp8check::testing::gemm_coverage_test {
namespace {

using ::testing::Contains;
using ::testing::ElementsAre;

// The parts of one operand whose change moves a bit of some output.
struct Shown {
  std::vector<bool> positions;
  std::set<uint64_t> codes;
  std::vector<uint32_t> scale_bits;  // for each scale; an e8m0 one is doubled, and that is bit 0
};

class Coverage {
 public:
  explicit Coverage(const Request& request) {
    for (const PlannedCase& planned : plan(request)) {
      const Case made = reference(planned.make());
      if (verify(made).method != Method::exact) continue;
      const GemmOperation& operation = gemm_operation_of(made);
      e8m0_ = operation.scale_blocks(made).kind == ScaleKind::e8m0;
      const Gemm gemm = operation.load(made).front();
      for (int64_t i = 0; i < gemm.m() * gemm.n(); ++i) add(gemm, {i / gemm.n(), i % gemm.n()});
    }
  }

  std::array<Shown, 2> operands;
  std::set<std::pair<bool, bool>> ties;  // whether it is negative, and whether it rounds outwards

 private:
  void add(const Gemm& gemm, const std::array<int64_t, 2>& rows) {
    const std::array sides{&gemm.a, &gemm.b};
    const auto value = [&](int side, int64_t k) {
      return sides[side]->codes.value(rows[side] * gemm.k() + k);
    };
    const auto scale = [&](int side, int64_t k) {
      return double{sides[side]->scale(rows[side], gemm.group_at(k))};
    };
    std::vector<double> terms(gemm.k());
    std::vector<double> groups(gemm.a.groups);
    double sum = 0;
    int64_t specials = 0;
    for (int64_t k = 0; k < gemm.k(); ++k) {
      terms[k] = value(0, k) * value(1, k) * scale(0, k) * scale(1, k);
      groups[gemm.group_at(k)] += terms[k];
      sum += terms[k];
      specials += std::isfinite(terms[k]) ? 0 : 1;
    }
    const Dtype out = gemm.contract.out;
    const double rounded = round_to(out, sum);
    const auto moves = [&](double change) {
      return specials == 0 && round_to(out, sum + change) != rounded;
    };
    if (std::abs(rounded - sum) == ulp_at(out, sum) / 2)
      ties.emplace(sum<0, std::abs(rounded)> std::abs(sum));

    for (const int side : {0, 1}) {
      const Operand& operand = *sides[side];
      Shown& shown = operands[side];
      shown.positions.resize(operand.codes.size());
      shown.scale_bits.resize(operand.scales.size());
      for (int64_t k = 0; k < gemm.k(); ++k) {
        const int64_t at = rows[side] * gemm.k() + k;
        if (!shown.positions[at]) shown.positions[at] = moves(-terms[k]);
        const uint64_t code = operand.codes.code(at);
        if (shown.codes.contains(code)) continue;
        // It is misread as its neighbour; a NaN or Inf, as any number.
        const double other = decode(operand.codes.dtype(), code ^ 1);
        const double error = (std::isfinite(other) ? other : 0) - value(side, k);
        const double factor = value(1 - side, k) * scale(0, k) * scale(1, k);
        if (std::isfinite(error) ? moves(error * factor) : specials == 1) shown.codes.insert(code);
      }
      for (int64_t group = 0; group < operand.groups; ++group) {
        const int64_t at = rows[side] / operand.rows_per_scale * operand.groups + group;
        const float right = operand.scales[at];
        for (int bit = 0; bit < (e8m0_ ? 1 : 23) && right != 0; ++bit) {
          if ((shown.scale_bits[at] >> bit & 1) != 0) continue;
          const double wrong =
              e8m0_ ? 2.0 * right
                    : std::bit_cast<float>(std::bit_cast<uint32_t>(right) ^ 1U << bit);
          if (moves(groups[group] / right * (wrong - right))) shown.scale_bits[at] |= 1U << bit;
        }
      }
    }
  }

  bool e8m0_ = false;
};

struct Setting {
  std::string name, kernel, shape;
  Keys keys;
  uint32_t scale_bits;
  bool every_code = true;  // 16-bit ones need a larger shape, and have a test of their own
};

class GemmCoverage : public ::testing::TestWithParam<Setting> {};

TEST_P(GemmCoverage, EachPositionCodeScaleBitAndTieDecidesAnOutput) {
  const Setting& setting = GetParam();
  const Coverage coverage(request_for(setting.kernel, "gfx950", {setting.shape}, setting.keys));
  for (const Shown& shown : coverage.operands) {
    ASSERT_FALSE(shown.positions.empty());
    EXPECT_EQ(std::ranges::count(shown.positions, false), 0);
    for (uint64_t code = 0; code < 256 && setting.every_code; ++code) {
      EXPECT_TRUE(shown.codes.contains(code)) << code;
    }
    for (size_t i = 0; i < shown.scale_bits.size(); ++i) {
      ASSERT_EQ(shown.scale_bits[i] & setting.scale_bits, setting.scale_bits) << "scale " << i;
    }
  }
  EXPECT_EQ(coverage.ties.size(), 4);
}

constexpr uint32_t kEveryBit = (1 << 23) - 1;

INSTANTIATE_TEST_SUITE_P(
    Each, GemmCoverage,
    ::testing::Values(
        Setting{"Ragged", "blockscale", "3x129x270", {}, kEveryBit},
        Setting{"Decode", "blockscale", "1x16x4100", {}, kEveryBit},
        Setting{"OneColumn", "blockscale", "24x1x300", {{"out_dtype", "f16"}}, kEveryBit},
        Setting{"OneBlock", "blockscale", "2x20x100", {}, kEveryBit},
        Setting{"Mxfp8", "mxfp8", "3x40x160", {{"block", "1x32"}}, 1},
        Setting{"A8w8", "a8w8", "1x40x200", {}, kEveryBit},
        Setting{
            "Int8", "a8w8", "9x12x64", {{"a_dtype", "int8"}, {"a_scale_per", "tensor"}}, kEveryBit},
        Setting{"A16w16", "a16w16", "5x12x200", {}, 0, false}),
    [](const auto& test) { return test.param.name; });

Request small() { return request_for("blockscale", "gfx950", {"3x130x416"}); }

TEST(GemmProbes, CatchAndNameScalesThatAreSanitized) {
  for (const char* name : {"a_scale", "b_scale"}) {
    const auto unsigned_scale = [](const Tensor& x, int64_t i) { return std::abs(x.value(i)); };
    EXPECT_THAT(misreading(small(), name, unsigned_scale).diagnosis, Contains("scale-sanitized"));
    const auto no_nan = [](const Tensor& x, int64_t i) {
      return std::isnan(x.value(i)) ? 1 : x.value(i);
    };
    EXPECT_THAT(misreading(small(), name, no_nan).diagnosis, Contains("nan-dropped"));
  }
}

TEST(GemmProbes, CatchASmallErrorInOneScaleOfOneRow) {
  const Request request = request_for("blockscale", "gfx950", {"1x16x2048"});
  for (const char* name : {"a_scale", "b_scale"}) {
    const auto read = [](const Tensor& x, int64_t i) {
      return x.value(i) * (i == 7 ? 1 + 0x1p-20 : 1);
    };
    EXPECT_EQ(misreading(request, name, read).method, Method::exact) << name;
  }
}

TEST(GemmProbes, CatchOneElementThatIsOneUlpOff) {
  for (const char* kernel : {"blockscale", "mxfp8", "a8w8", "a16w16", "bmm", "linear", "moe"}) {
    const std::string shape = kernel == std::string("moe") ? "3x128x128x2x2" : "3x130x416";
    const Verdict verdict =
        first_failure(request_for(kernel, "gfx950", {shape}), [](const Case& made) {
          Case filled = reference(made);
          Tensor& out = filled.tensors.at("out");
          out.set_code(200, out.code(200) + 1);
          return filled;
        });
    EXPECT_EQ(verdict.wrong, 1) << kernel;
  }
}

TEST(GemmProbes, CatchFlushedSubnormalOutputsWhereTheContractKeepsThem) {
  const auto flushing = [](const Case& made) {
    Case filled = reference(made);
    Tensor& out = filled.tensors.at("out");
    for (int64_t i = 0; i < out.size(); ++i) {
      if (std::abs(out.value(i)) < 0x1p-126) out.set_value(i, 0);
    }
    return filled;
  };
  for (const char* kernel : {"blockscale", "mxfp8", "a8w8", "a16w16"}) {
    Request request = request_for(kernel, "sm_90", {"6x24x160"});
    EXPECT_EQ(first_failure(request, flushing).status, Status::not_run) << kernel;
    request.keys["f32_subnormals"] = "kept";
    EXPECT_THAT(first_failure(request, flushing).diagnosis, ElementsAre("flush-subnormal"))
        << kernel;
    Case made = case_of_kind(request, "subnormal-outputs");
    EXPECT_EQ(Subject::backend("emulated", "sm_90").run(made).status, Status::pass) << kernel;
  }
}

// Whether a case fails once the kernel reads one input otherwise.
bool shows(const Case& made, const char* name, const std::function<uint64_t(uint64_t)>& misread) {
  Case seen = made;
  Tensor& tensor = seen.tensors[name] = clone(made.tensors.at(name));
  for (int64_t i = 0; i < tensor.size(); ++i) tensor.set_code(i, misread(tensor.code(i)));
  Case judged = made;
  judged.tensors["out"] = reference(seen).tensors.at("out");
  return verify(judged, Depth::verdict).status == Status::fail;
}

TEST(MoeProbes, ShowTheWeightsCodesAndTheBitsOfTheirScales) {
  const Request request = request_for("moe", "gfx950", {"16x256x256x1x1"});
  for (const std::string name : {"w1", "w2"}) {
    const Case codes = case_of_kind(request, name + "-codes");
    for (uint64_t code = 0; code < 256; code += 14) {
      EXPECT_TRUE(shows(codes, name.c_str(), [&](uint64_t x) { return x == code ? x ^ 2 : x; }))
          << name << ' ' << code;
    }
    const Case sums = case_of_kind(request, name + "-scale-sums");
    for (int bit = 0; bit < 23; bit += 2) {
      bool first = true;  // of each pair along K
      const auto flip = [&](uint64_t x) {
        return x ^ (std::exchange(first, !first) ? 1U << bit : 0);
      };
      EXPECT_TRUE(shows(sums, (name + "_scale").c_str(), flip)) << name << " bit " << bit;
    }
  }
}

}  // namespace
}  // namespace fp8check::testing::gemm_coverage_test
