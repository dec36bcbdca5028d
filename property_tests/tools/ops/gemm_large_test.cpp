// Large cases, whose rows repeat.
#include <fmt/format.h>
#include <gtest/gtest.h>

#include <map>
#include <set>

#include "core/contract.h"
#include "fast/repeats.h"
#include "gemm/bound.h"
#include "io/file.h"
#include "ops/gemm/operation.h"
#include "run/verify.h"
#include "tools/subjects.h"

namespace fp8check::testing::gemm_large_test {
namespace {

const std::string kShape = "1100x2016x512";  // just large enough

const GemmOperation& operation_of(const Case& made) {
  return dynamic_cast<const GemmOperation&>(find_operation(made.kernel));
}

Gemm last_gemm(const Case& made) { return operation_of(made).load(made).back(); }

void expect_exact_by_class(const Request& request) {
  for (const PlannedCase& planned : plan(request)) {
    if (planned.name.find("realistic") != std::string::npos) continue;
    SCOPED_TRACE(planned.name);
    const Case filled = reference(planned.make());
    const Gemm gemm = last_gemm(filled);
    const Tensor& out = filled.tensors.at("out");
    const auto repeats = fast::find_repeats(gemm);
    ASSERT_TRUE(repeats && fast::certified_sums(gemm, *repeats));
    Random random(1);
    for (int i = 0; i < 60; ++i) {
      const int64_t row = random.below(gemm.m());
      const int64_t column = random.below(gemm.n());
      const uint64_t got = out.code(out.size() - (gemm.m() - row) * gemm.n() + column);
      const uint32_t expected = output_code(gemm, column, exact_sum(gemm, row, column));
      ASSERT_EQ(ulp_distance(out.dtype(), got, expected), 0) << row << "," << column;
    }
    const Verdict verdict = verify(filled);
    ASSERT_EQ(verdict.status, Status::pass) << text_of(verdict);
    ASSERT_EQ(verdict.method, Method::exact);
    ASSERT_EQ(verdict.elements, out.size());
  }
}

TEST(LargeGemm, EveryProbeStaysExact) {
  expect_exact_by_class(request_for("blockscale", "sm_90", {kShape}));
}

TEST(SlowLargeGemm, EveryProbeStaysExactUnderEachContract) {
  for (const Keys& keys :
       {Keys{{"out_dtype", "f16"}}, Keys{{"out_dtype", "f32"}, {"bias", "true"}},
        Keys{{"bias", "true"}, {"bias_add", "after-round"}},
        Keys{{"partials", "bf16"}, {"splits", "2"}}, Keys{{"accumulate", "fast"}}}) {
    for (const char* kernel : {"blockscale", "mxfp8", "a8w8", "a16w16"}) {
      SCOPED_TRACE(fmt::format("{} with {}", kernel, keys.rbegin()->first));
      expect_exact_by_class(request_for(kernel, "sm_100", {kShape}, keys));
    }
  }
  expect_exact_by_class(request_for("a8w8", "gfx942", {"2x700x1500x512"}, {{"a_dtype", "int8"}}));
  expect_exact_by_class(
      request_for("blockscale", "gfx950", {"1x4096x4096"}, {{"b_layout", "preshuffle-16x16"}}));
}

const Case& positions() {
  static const Case filled =
      reference(case_of_kind(request_for("blockscale", "sm_90", {kShape}), "positions"));
  return filled;
}

TEST(LargeGemm, NoTwoRowsOrColumnsOfTheOutputAreAlike) {
  const Tensor& out = positions().tensors.at("out");
  const Tensor transposed = out.view(out.dtype(), {2016, 1100}, 0, {2, 2 * 2016}).contiguous();
  for (const Tensor& matrix : {out, transposed}) {
    const std::string_view bytes = bytes_of(matrix);
    std::set<std::string_view> lines;
    for (size_t at = 0; at < bytes.size(); at += matrix.strides()[0]) {
      lines.insert(bytes.substr(at, matrix.strides()[0]));
    }
    EXPECT_EQ(std::ssize(lines), matrix.shape()[0]);
  }
}

// With no scales to tell repeats apart, two rows can be alike in one probe, but never in all.
TEST(LargeGemm, TheProbesTogetherTellAllRowsApartWithoutScales) {
  std::map<std::string, std::vector<size_t>> hashes;
  for (const PlannedCase& planned : plan(request_for("a16w16", "sm_90", {"9000x2016x64"}))) {
    if (planned.name.find("realistic") != std::string::npos) continue;
    const Case made = planned.make();
    ASSERT_TRUE(fast::find_repeats(last_gemm(made))) << planned.name;
    for (const char* name : {"a", "b"}) {
      const Tensor& codes = made.tensors.at(name);
      const int64_t bytes = codes.strides()[0];
      std::vector<size_t>& rows = hashes[name];
      rows.resize(codes.shape()[0]);
      for (int64_t i = 0; i < std::ssize(rows); ++i) {
        rows[i] =
            rows[i] * 31 + std::hash<std::string_view>()(bytes_of(codes).substr(i * bytes, bytes));
      }
    }
  }
  ASSERT_EQ(hashes.size(), 2);
  for (const auto& [name, rows] : hashes) {
    EXPECT_EQ(std::set(rows.begin(), rows.end()).size(), rows.size()) << name;
  }
}

// Of every row of both operands: dropping the block changes one of 16 outputs that lie together.
TEST(LargeGemm, EveryBlockOfEveryRowDecidesAnOutput) {
  const Gemm gemm = last_gemm(positions());
  const Tensor& out = positions().tensors.at("out");
  const auto decides = [&](int64_t row, int64_t column, int64_t k) {
    const Block block = block_at(gemm, row, column, k);
    const double sum = estimate(gemm, row, column).sum - block.sum * block.a_scale * block.b_scale;
    return ulp_distance(out.dtype(), out.code(row * gemm.n() + column),
                        output_code(gemm, column, sum)) > 0;
  };
  for (int64_t line = 0; line < gemm.m() + gemm.n(); ++line) {
    for (int64_t k = 0; k < gemm.k(); k += gemm.block()) {
      bool shows = false;
      for (int64_t other = line % 68 * 16, end = other + 16; other < end && !shows; ++other) {
        shows = line < gemm.m() ? decides(line, other, k) : decides(other, line - gemm.m(), k);
      }
      ASSERT_TRUE(shows) << "line " << line << ", k = " << k;
    }
  }
}

// The verdict on a kernel that sees `seen` in place of the inputs, in one row or column of `out`.
Verdict verdict_if_misread(const Gemm& seen, bool in_row, int64_t line) {
  Case judged = positions();
  Tensor& out = judged.tensors["out"] = clone(judged.tensors.at("out"));
  const int64_t first = line % 100 * 10;
  for (int64_t other = first; other < first + 16; ++other) {
    const auto [row, column] = in_row ? std::pair(line, other) : std::pair(other, line);
    out.set_code(row * seen.n() + column, output_code(seen, column, exact_sum(seen, row, column)));
  }
  return verify(judged, Depth::verdict);
}

// Sixteen outputs, anywhere, come from a neighbouring row's codes or from the wrong block of K.
TEST(LargeGemm, AWrongRowColumnOrBlockShowsAnywhere) {
  Random random(2);
  for (int trial = 0; trial < 24; ++trial) {
    Gemm seen = last_gemm(positions());
    const bool in_a = trial % 2 == 0;
    Tensor& codes = (in_a ? seen.a : seen.b).codes;
    codes = clone(codes);
    const int64_t line = trial < 6 ? codes.shape()[0] - 1 : 1 + random.below(codes.shape()[0] - 1);
    std::byte* own = codes.data() + line * seen.k();
    const int64_t block = random.below(3) * 128;
    if (trial % 3 == 0) std::copy_n(own - seen.k(), seen.k(), own);
    if (trial % 3 == 1) std::copy_n(own + block, 128, own + block + 128);
    if (trial % 3 == 2) std::fill_n(own + block, 128, std::byte{0});
    const Verdict verdict = verdict_if_misread(seen, in_a, line);
    ASSERT_EQ(verdict.status, Status::fail) << trial;
    EXPECT_EQ(verdict.worst.front().index[in_a ? 0 : 1], line);
  }
  EXPECT_EQ(verdict_if_misread(last_gemm(positions()), true, 700).status, Status::pass);
}

// Random rows, each four times over, as the probe "realistic" has them at far larger shapes.
Case repeated_realistic() {
  Case made = case_of_kind(request_for("a8w8", "sm_90", {"40x48x256"}), "realistic");
  for (auto& [name, tensor] : made.tensors) {
    Shape shape = tensor.shape();
    if (shape.size() < 2) continue;
    shape[0] *= 4;
    Tensor repeated(tensor.dtype(), shape);
    for (int64_t i = 0; i < repeated.size(); ++i) {
      repeated.set_code(i, tensor.code(i % tensor.size()));
    }
    tensor = repeated;
  }
  return reference(made);
}

TEST(LargeGemm, RealisticDataIsReplayedByClassAndStillJudgedEverywhere) {
  Case filled = repeated_realistic();
  const Gemm gemm = last_gemm(filled);
  ASSERT_TRUE(fast::find_repeats(gemm));
  Tensor& out = filled.tensors.at("out");
  const Verdict right = verify(filled);
  EXPECT_EQ(right.status, Status::pass);
  EXPECT_EQ(right.method, Method::replay);
  EXPECT_EQ(right.elements, out.size());
  for (const int64_t index : {int64_t{0}, 50 * gemm.n() + 3, 7 * gemm.n() + 100, out.size() - 1}) {
    const uint64_t code = out.code(index);
    out.set_value(index, 2 * out.value(index) + 1);
    const Verdict wrong = verify(filled, Depth::verdict);
    ASSERT_EQ(wrong.status, Status::fail) << index;
    EXPECT_EQ(wrong.worst.front().index, (Shape{index / gemm.n(), index % gemm.n()}));
    out.set_code(index, code);
  }
}

}  // namespace
}  // namespace fp8check::testing::gemm_large_test
