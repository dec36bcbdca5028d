// The verdicts on captures, on legal kernels that no search finds, and on wrong ones.
#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "core/contract.h"
#include "core/plan.h"
#include "core/random_data.h"
#include "core/tensors.h"
#include "gemm/bound.h"
#include "io/file.h"
#include "numerics/format_traits.h"
#include "ops/gemm/faults.h"
#include "ops/gemm/operation.h"
#include "support/paths.h"
#include "tools/gemm_kernels.h"
#include "tools/subjects.h"

namespace fp8check::testing::gemm_judge_test {
namespace {

using ::testing::Contains;
using ::testing::ElementsAre;
using ::testing::HasSubstr;

void expect_replayed(const std::filesystem::path& folder, const Names& kernels, int at_least) {
  int count = 0;
  for (const auto& file : safetensors_in(folder)) {
    Case loaded = load_case(file);
    if (std::count(kernels.begin(), kernels.end(), loaded.kernel) == 0) continue;
    loaded.notes.clear();
    const Verdict verdict = verify(loaded);
    EXPECT_TRUE(verdict.status == Status::pass && verdict.method == Method::replay &&
                verdict.max_ulp == 0)
        << text_of(verdict);
    ++count;
  }
  EXPECT_GE(count, at_least);
}

TEST(Captures, AreReproduced) {
  expect_replayed(source_dir() / "golden/captures", {"blockscale", "a8w8", "a16w16", "mma"}, 29);
}

TEST(Captures, PublicVectorsAreReproduced) {
  const auto folder = outside_data_dir() / "public-vectors";
  if (!std::filesystem::exists(folder)) GTEST_SKIP() << "the third-party vectors are not here";
  expect_replayed(folder, {"mma"}, 40);
}

// Elements above the median in size, whose sums do not cancel.
std::vector<int64_t> large_elements(const Tensor& out, int count) {
  std::vector<double> sizes(out.size());
  for (int64_t i = 0; i < out.size(); ++i) sizes[i] = std::abs(out.value(i));
  std::nth_element(sizes.begin(), sizes.begin() + out.size() / 2, sizes.end());
  std::vector<int64_t> chosen;
  for (Random random(5); std::ssize(chosen) < count;) {
    const int64_t index = random.below(out.size());
    if (std::abs(out.value(index)) > sizes[out.size() / 2]) chosen.push_back(index);
  }
  return chosen;
}

// Whether an unscaled element is under 1/32 of its products' magnitudes, as it can be in a large
// row.
bool cancels(const Case& made, int64_t index) {
  const Tensor& a = made.tensors.at("a");
  const Tensor& b = made.tensors.at("b");
  const int64_t n = b.shape()[0];
  const int64_t length = b.shape()[1];
  double magnitude = 0;
  for (int64_t k = 0; k < length; ++k) {
    magnitude += std::abs(a.value(index / n * length + k) * b.value(index % n * length + k));
  }
  return std::abs(made.tensors.at("out").value(index)) < magnitude / 32;
}

void expect_two_ulps_to_fail(int elements) {
  int files = 0;
  for (const auto& file : safetensors_in(source_dir() / "golden/captures")) {
    Case changed = capture(file.stem());
    Tensor& out = changed.tensors.at("out");
    const bool fast = file.stem().string().find("-fast-") != std::string::npos;
    // Attention takes 4 ULPs: see attention_replay_test.cpp.
    if (changed.kernel.ends_with("attention")) continue;
    if (changed.kernel == "mma" || fast || out.dtype() != Dtype::bf16) continue;
    ++files;
    for (const int64_t index : large_elements(out, elements)) {
      if (changed.kernel == "a16w16" && cancels(changed, index)) continue;
      const uint64_t code = out.code(index);
      out.set_code(index, index % 2 == 0 ? code + 2 : code - 2);
      const Verdict verdict = verify(changed);
      out.set_code(index, code);
      ASSERT_EQ(verdict.wrong, 1) << index << '\n' << text_of(verdict);
      EXPECT_THAT(verdict.worst[0].index,
                  ElementsAre(index / out.shape()[1], index % out.shape()[1]));
    }
  }
  EXPECT_GE(files, 3);
}

TEST(Captures, FailWithOneElementTwoUlpsOff) { expect_two_ulps_to_fail(1); }
TEST(SlowCaptures, FailWithOneElementTwoUlpsOff) { expect_two_ulps_to_fail(100); }

// The limit for a wide unit grows with K, and must not excuse a narrow one.
void expect_two_ulps_to_fail_at(const std::string& shape, int elements) {
  Case made = reference(case_of_kind(request_for("blockscale", "sm_90", {shape}), "realistic"));
  Tensor& out = made.tensors.at("out");
  for (const int64_t index : large_elements(out, elements)) {
    const uint64_t code = out.code(index);
    out.set_code(index, index % 2 == 0 ? code + 2 : code - 2);
    EXPECT_EQ(verify(made).wrong, 1) << shape << " at " << index;
    out.set_code(index, code);
  }
}

TEST(GemmJudge, FailsTwoUlpsAtLongK) { expect_two_ulps_to_fail_at("4x128x7168", 2); }
TEST(SlowGemmJudge, FailsTwoUlpsAtLongK) { expect_two_ulps_to_fail_at("8x128x7168", 60); }

TEST(Captures, MmaFailsWithOneBitChanged) {
  Case changed = capture("mma-wgmma-e4m3-e4m3-s0");
  Tensor& out = changed.tensors.at("out");
  int64_t index = 70;
  while (!std::isfinite(out.value(index))) ++index;
  out.set_code(index, out.code(index) ^ 1);
  EXPECT_EQ(verify(changed).wrong, 1);
}

TEST(Captures, ShowASilentFallback) {
  for (const char* name : {"blockscale-vllm-tile16-33x200x1088", "mma-widened-e4m3-e4m3-s0"}) {
    const Verdict verdict = verify(capture(name, {{"unit", "wgmma"}}));
    EXPECT_EQ(verdict.status, Status::fail);
    EXPECT_THAT(verdict.diagnosis, ElementsAre("silent-fallback"));
  }
  const std::string wgmma = "blockscale-vllm-tile64-33x200x1088";
  EXPECT_EQ(verify(capture(wgmma, {{"unit", "wgmma"}})).status, Status::pass);
  EXPECT_THAT(verify(capture(wgmma, {{"unit", "mma.sync"}})).diagnosis,
              Contains("silent-fallback"));
}

const Unit& wgmma() { return find_arch("sm_90").fp8_unit(); }

// The built-in kernel's schedule on this unit gives the bits of the usual one on mma.sync.
TEST(GemmJudge, TriesEachScheduleOfTheDemandedUnitBeforeItBlamesAnother) {
  Case made = case_of_kind(request_for("mxfp8", "sm_90", {"35x264x288"}, {{"unit", "widened-f16"}}),
                           "unit");
  EXPECT_EQ(Subject::backend("emulated", "sm_90").run(made).status, Status::pass);
}

TEST(GemmJudge, AFewOutputsShowWhetherTheDemandedUnitRan) {
  const std::vector<Unit>& units = find_arch("sm_90").fp8_units();
  for (uint64_t seed = 0; seed < 120; ++seed) {
    Random random(seed);
    const std::string kernel = one_of<std::string>(random, {"blockscale", "a8w8"});
    const std::string shape = one_of<std::string>(random, {"1x16x128", "2x8x1000", "18x40x512"});
    const bool narrow = seed % 2 == 0;
    Request request =
        request_for(kernel, "sm_90", {shape}, {{"unit", narrow ? "wgmma" : "widened-f16"}});
    request.seed = seed;
    const Case inputs = case_of_kind(request, "unit");
    EXPECT_THAT(verify(filled_by({narrow ? units.back() : wgmma()}, inputs)).diagnosis,
                Contains("silent-fallback"))
        << inputs.name << ", seed " << seed;

    Case filled = with_blank_outputs(inputs);
    const CpuKernel right = random_right_gemm(filled, random.fork(0));
    right.run(filled);
    EXPECT_EQ(verify(filled).status, Status::pass) << inputs.name << ", " << right.description;
  }
}

void expect_legal_kernels_to_pass(const Names& shapes, const Names& out_dtypes) {
  using enum GemmKernel::Order;
  const Unit& other_13_bits = find_arch("sm_89").fp8_unit();
  const Unit between{"18-bit", OneWindow{32, 18, 18, -133}, Evidence::assumed};
  const std::vector<GemmKernel> kernels{{wgmma(), false, reversed},
                                        {wgmma(), true, shuffled},
                                        {wgmma(), true, ascending, Dtype::f32, true},
                                        {exact_stand_in(), true, shuffled},
                                        {exact_stand_in(), false, ascending, Dtype::f32, true},
                                        {other_13_bits, false},
                                        {between, true, reversed}};
  size_t turn = 0;
  for (const std::string& out : out_dtypes) {
    for (const char* arch : {"sm_90", "gfx950"}) {
      for (const auto& planned :
           plan(request_for("blockscale", arch, shapes, {{"out_dtype", out}}))) {
        const Case made = planned.make();
        const bool realistic = made.name.find("realistic") != std::string::npos;
        for (size_t i = 0; i < (realistic ? kernels.size() : 1); ++i) {
          const Verdict verdict = verify(filled_by(kernels[turn++ % kernels.size()], made));
          EXPECT_EQ(verdict.status, Status::pass) << out << turn << '\n' << text_of(verdict);
          EXPECT_EQ(verdict.method == Method::exact, !realistic) << made.name;
        }
      }
    }
  }
}

TEST(GemmJudge, PassesLegalKernelsOutsideTheFamily) {
  expect_legal_kernels_to_pass({"9x136x800"}, {"bf16", "f32"});
}

TEST(SlowGemmJudge, PassesLegalKernelsOutsideTheFamily) {
  expect_legal_kernels_to_pass({"1x576x7168", "48x256x2048", "200x300x128", "3x40x200", "2x33x32",
                                "130x520x1152", "64x64x18432"},
                               {"bf16", "f16", "f32"});
}

Request probed() { return request_for("blockscale", "gfx950", {"9x264x800"}); }

TEST(GemmProbes, CatchEachBitOfAScale) {
  for (const char* name : {"a_scale", "b_scale"}) {
    for (int bit = 0; bit < 23; ++bit) {
      const Verdict verdict = misreading(probed(), name, [&](const Tensor& scales, int64_t i) {
        return decode(Dtype::f32, scales.code(i) & ~(1U << bit));
      });
      EXPECT_EQ(verdict.method, Method::exact) << name << " bit " << bit;
    }
  }
}

TEST(GemmProbes, CatchOneMisreadElementOrCode) {
  for (const char* name : {"a", "b"}) {
    for (const int64_t lost : {0, 127, 799, 7199}) {
      const auto dropped = [&](const Tensor& codes, int64_t i) {
        return i == lost ? 0 : codes.value(i);
      };
      EXPECT_EQ(misreading(probed(), name, dropped).method, Method::exact) << name << lost;
    }
    for (const uint64_t code : {0x01, 0x87, 0x7E, 0x7F, 0x3D}) {
      const auto wrong = [&](const Tensor& codes, int64_t i) {
        return decode(codes.dtype(), codes.code(i) - (codes.code(i) == code ? 1 : 0));
      };
      EXPECT_EQ(misreading(probed(), name, wrong).method, Method::exact) << name << code;
    }
  }
}

TEST(GemmProbes, CatchLostPrecision) {
  const auto failure_of = [](const GemmKernel& kernel) {
    return first_failure(probed(), [&](const Case& made) { return filled_by(kernel, made); });
  };
  GemmKernel kernel{{"12-bit", OneWindow{32, 12, 12, -133}, Evidence::assumed}};
  EXPECT_THAT(failure_of(kernel).name, HasSubstr("run-precision"));
  kernel = {{"short result", OneWindow{128, 23, 12, -133}, Evidence::assumed}};
  EXPECT_THAT(failure_of(kernel).name, HasSubstr("result-precision"));
  kernel = {exact_stand_in(), true};
  kernel.partials = Dtype::f16;
  EXPECT_EQ(failure_of(kernel).method, Method::exact);
  kernel = {exact_stand_in()};
  kernel.rounding = Rounding::nearest_away;
  EXPECT_THAT(failure_of(kernel).diagnosis, ElementsAre("ties-away"));
}

Case realistic_case(const char* arch, const Keys& keys = {}) {
  return case_of_kind(request_for("blockscale", arch, {"40x136x1024"}, keys), "realistic");
}

TEST(GemmJudge, NamesAnIllegalScheduleOnRealisticData) {
  GemmKernel truncating{wgmma()};
  truncating.rounding = Rounding::toward_zero;
  EXPECT_THAT(verify(filled_by(truncating, realistic_case("sm_90"))).diagnosis,
              ElementsAre("truncation"));

  Case narrow =
      realistic_case("sm_90", {{"partials", "bf16"}, {"splits", "4"}, {"deterministic", "true"}});
  EXPECT_EQ(Subject::backend("emulated", "sm_90").run(narrow).status, Status::pass);
  narrow.keys["partials"] = "f32";
  EXPECT_THAT(verify(narrow).diagnosis, ElementsAre("splitk-narrow-partials"));
}

// The unit is legal and unknown, so each element's own limit is wide.
TEST(GemmJudge, FindsASmallGainInAggregate) {
  const Unit unknown{"unknown", OneWindow{8, 14, 13, -133}, Evidence::assumed};
  Case made = filled_by(GemmKernel{unknown}, realistic_case("gfx950"));
  EXPECT_EQ(verify(made).status, Status::pass);
  EXPECT_EQ(verify(made).unit, "undetermined");
  Tensor& out = made.tensors.at("out");
  for (int64_t i = 0; i < 136; ++i) out.set_value(136 + i, out.value(136 + i) * 1.02);
  const Verdict verdict = verify(made);
  EXPECT_EQ(verdict.status, Status::fail);
  EXPECT_THAT(verdict.notes, Contains(HasSubstr("row 1:")));
}

// The row is within its worst-case limits, and far beyond any legal noise.
TEST(GemmJudge, CountsEveryElementOfARowThatIsTooLarge) {
  const Unit unknown{"unknown", OneWindow{8, 14, 13, -133}, Evidence::assumed};
  const Request request =
      request_for("blockscale", "sm_90", {"40x128x1024"}, {{"out_dtype", "f32"}});
  const Case inputs = case_of_kind(request, "realistic");
  const Gemm gemm = gemm_operation_of(inputs).load(inputs).front();
  Case made = filled_by(GemmKernel{unknown}, inputs);
  for (int64_t column = 0; column < 128; ++column) {
    const Estimate exact = estimate(gemm, 3, column);
    made.tensors.at("out").set_value(384 + column, exact.sum + 0.99 * exact.narrow);
  }
  const Verdict verdict = verify(made);
  EXPECT_EQ(verdict.wrong, 128) << text_of(verdict);
  EXPECT_THAT(verdict.where, HasSubstr("row 3 of 40"));
}

TEST(GemmJudge, MapsAFailureThatShowsOnlyInAggregate) {
  const Unit unknown{"unknown", OneWindow{8, 14, 13, -133}, Evidence::assumed};
  const Request request =
      request_for("blockscale", "sm_90", {"40x128x1024"}, {{"out_dtype", "f32"}});
  const Case inputs = case_of_kind(request, "realistic");
  Case made = filled_by(GemmKernel{unknown}, inputs);
  // Each element of row 3 is off by one amount, which is large for an RMS, but not for a peak.
  const Gemm gemm = gemm_operation_of(inputs).load(inputs).front();
  const Tensor exact = filled_by(GemmKernel{exact_stand_in()}, inputs).tensors.at("out");
  const Tensor narrow = filled_by(GemmKernel{wgmma()}, inputs).tensors.at("out");
  const auto limit_at = [&](int64_t i) { return estimate(gemm, i / 128, i % 128).narrow; };
  double squares = 0;
  for (int64_t i = 0; i < 512; ++i)
    squares += std::pow((narrow.value(i) - exact.value(i)) / limit_at(i), 2);
  for (int64_t i = 384; i < 512; ++i) {
    made.tensors.at("out").set_value(i,
                                     exact.value(i) + 12 * std::sqrt(squares / 512) * limit_at(i));
  }
  const Verdict verdict = verify(made);
  EXPECT_EQ(verdict.status, Status::fail);
  EXPECT_EQ(verdict.wrong, 0);
  EXPECT_THAT(verdict.where, HasSubstr("row 3 of 40"));
  ASSERT_EQ(verdict.maps.size(), 1);
  EXPECT_EQ(std::ranges::count(verdict.maps[0].wrong, true), 128);
}

TEST(GemmDiagnosis, SaysWhichPartOfKIsLost) {
  const Request request = request_for("blockscale", "gfx950", {"9x40x800"});
  const auto where = [&](int64_t first, int64_t last) {
    return misreading(request, "a",
                      [=](const Tensor& a, int64_t i) {
                        return i / 800 == 2 && first <= i % 800 && i % 800 <= last ? 0 : a.value(i);
                      })
        .where;
  };
  EXPECT_THAT(where(384, 511), HasSubstr("K block 3 of 7: in row 2, k = 384-511 is lost"));
  EXPECT_THAT(where(160, 191), HasSubstr("K block 1 of 7: in row 2, k = 160-191 is lost"));
}

// A row or column of the output depends on no other, and so a crop's output is the output's crop.
TEST(GemmTensors, AreCroppedInAnyLayout) {
  struct Crop {
    Request request;
    size_t axis;
    int64_t first, length, out_axis;
  };
  const Keys packed{
      {"a_scale_layout", "transposed"}, {"b_layout", "preshuffle-16x16"}, {"bias", "true"}};
  const Request blocks = request_for("blockscale", "sm_90", {"5x160x288"}, packed);
  const Request linear = request_for("linear", "sm_90", {"5x12x40"});
  for (const Crop& crop :
       std::vector<Crop>{{blocks, 0, 2, 3, 0},
                         {blocks, 1, 128, 32, 1},
                         {request_for("bmm", "sm_90", {"3x4x8x40"}), 0, 1, 2, 0},
                         {linear, 0, 1, 2, 0},
                         {linear, 1, 4, 8, 1},
                         {request_for("moe", "sm_90", {"4x128x128x3x2"}), 0, 1, 2, 0}}) {
    const Operation& operation = find_operation(crop.request.kernel);
    const Case whole = reference(case_of_kind(crop.request, "realistic"));
    const Case part =
        reference(operation.cropped(whole, crop.axis, crop.first, crop.length).value_or(whole));
    EXPECT_EQ(operation.lengths(part)[crop.axis], crop.length);
    EXPECT_TRUE(bytes_of(part.tensors.at("out")) ==
                bytes_of(part_of(whole.tensors.at("out"), crop.out_axis, crop.first, crop.length)))
        << crop.request.kernel << crop.axis;
  }
  EXPECT_FALSE(find_operation("blockscale").cropped(case_of_kind(blocks, "realistic"), 2, 32, 128));
}

TEST(MoeTensors, AreCroppedAlongEachDimension) {
  const Operation& moe = find_operation("moe");
  Case made = case_of_kind(request_for("moe", "sm_90", {"2x256x256x4x2"}), "realistic");
  // The first expert, the second choices and the first 128 activations then count for nothing.
  for (int64_t i = 0; i < 4; ++i) made.tensors.at("topk_ids").set_code(i, 1 + i % 3);
  for (const int64_t i : {1, 3}) made.tensors.at("topk_weights").set_value(i, 0);
  Tensor& scales = made.tensors.at("w2_scale");
  for (int64_t i = 0; i < scales.size(); i += 2) scales.set_value(i, 0);
  const Tensor out = reference(made).tensors.at("out");
  EXPECT_FALSE(moe.cropped(made, 3, 0, 3));
  for (const Shape& crop : {Shape{2, 128, 128}, {3, 1, 3}, {4, 0, 1}}) {
    made = moe.cropped(made, crop[0], crop[1], crop[2]).value_or(made);
    const Tensor same = reference(made).tensors.at("out");
    for (int64_t i = 0; i < out.size(); ++i) ASSERT_EQ(same.value(i), out.value(i)) << crop[0];
  }
  EXPECT_THAT(moe.lengths(reference(moe.cropped(made, 1, 128, 128).value_or(made))),
              ElementsAre(2, 128, 128, 3, 1));
}

TEST(GemmJudge, PassesAKernelWhoseLastRowsUseAnotherUnit) {
  const Case inputs = case_of_kind(
      request_for("blockscale", "sm_90", {"289x128x1024"}, {{"out_dtype", "f32"}}), "realistic");
  const Case narrow = filled_by(GemmKernel{wgmma()}, inputs);
  const Case wide = filled_by(GemmKernel{find_arch("sm_90").fp8_units().back()}, inputs);
  for (const auto& [most, rest] : {std::pair(&narrow, &wide), {&wide, &narrow}}) {
    Case mixed = *most;
    Tensor& out = mixed.tensors["out"] = clone(most->tensors.at("out"));
    for (int64_t i = out.size() - 128; i < out.size(); ++i)
      out.set_code(i, rest->tensors.at("out").code(i));
    const Verdict verdict = verify(mixed);
    EXPECT_EQ(verdict.status, Status::pass) << text_of(verdict);
    EXPECT_NE(verdict.unit, "undetermined");
  }
}

// The scales' product is just over 67/32, and is rounded to that in f32. So many outputs lie just
// beyond a tie of f16, and rounding them correctly looks like rounding ties away from zero.
TEST(GemmJudge, PassesCorrectRoundingThatLooksLikeTiesAway) {
  constexpr float kScale = 0x1.655556p+1F;
  Random random(1);
  Tensor a(Dtype::e4m3fn, {64, 256});
  Tensor b(Dtype::e4m3fn, {64, 256});
  Tensor out(Dtype::f16, {64, 64});
  for (int64_t i = 0; i < a.size(); ++i) a.set_value(i, static_cast<double>(8 + random.below(8)));
  for (int64_t n = 0; n < 64; ++n) b.set_value(n * 256 + n, static_cast<double>(1 + n % 15));
  for (int64_t i = 0; i < out.size(); ++i) {
    out.set_value(i, a.value(i / 64 * 256 + i % 64) * b.value(i % 64 * 257) * kScale * 0.75);
  }
  const auto scale = [](float x) { return tensor_from(Dtype::f32, {1}, std::vector{x}); };
  for (const char* arch : {"cpu", "sm_90", "gfx950"}) {
    Case made{"ties", "a8w8", arch, {}, {}, {}};
    made.tensors = {
        {"a", a}, {"b", b}, {"a_scale", scale(kScale)}, {"b_scale", scale(0.75)}, {"out", out}};
    const Verdict verdict = verify(made);
    EXPECT_EQ(verdict.status, Status::pass) << text_of(verdict);
  }
}

TEST(GemmJudge, CountsNothingForACaseThatZerosWouldPass) {
  Case made = realistic_case("sm_90");
  made.tensors["a"] = Tensor(Dtype::e4m3fn, made.tensors["a"].shape());
  EXPECT_EQ(verify(reference(made)).status, Status::skipped);
}

TEST(GemmJudge, TakesEmptyTensors) {
  for (const Shape& shape : {Shape{0, 4, 128}, {4, 0, 128}, {4, 4, 0}}) {
    Case empty{"empty", "blockscale", "sm_90", {}, {}, {}};
    empty.tensors = {{"a", Tensor(Dtype::e4m3fn, {shape[0], shape[2]})},
                     {"b", Tensor(Dtype::e4m3fn, {shape[1], shape[2]})},
                     {"a_scale", Tensor(Dtype::f32, {shape[0], shape[2] / 128})},
                     {"b_scale", Tensor(Dtype::f32, {shape[1] / 4, shape[2] / 128})}};
    Case filled = reference(empty);
    EXPECT_EQ(verify(filled).status, Status::skipped);
    if (shape[2] > 0) continue;
    filled.tensors["out"].set_value(3, 1);
    EXPECT_EQ(verify(filled).status, Status::fail);
  }
}

TEST(GemmJudge, SaysWhereANanArose) {
  Case made = realistic_case("sm_90");
  Case inside = reference(made);
  inside.tensors["out"].set_value(140, NAN);
  EXPECT_EQ(verify(inside).status, Status::fail);
  EXPECT_THAT(verify(inside).notes, Contains(HasSubstr("out[1,4], arose inside the kernel")));

  made.tensors["b"].set_value(3 * 1024 + 7, NAN);
  const Verdict verdict = verify(reference(made));
  EXPECT_EQ(verdict.status, Status::pass);
  EXPECT_THAT(verdict.notes, Contains(HasSubstr("out[0,3], arose because b[3,7] is")));
}

TEST(GemmJudge, TakesNanForInfOnlyWhereFiniteTermsCanOverflow) {
  Case made = realistic_case("sm_90", {{"a_dtype", "e5m2"}});
  made.tensors["a"].set_value(0, INFINITY);
  const auto with_nan = [&] {
    Case filled = reference(made);
    filled.tensors["out"].set_value(0, NAN);
    return verify(filled).status;
  };
  EXPECT_EQ(with_nan(), Status::fail);
  made.tensors["a_scale"].set_value(1, 3e38);
  EXPECT_EQ(with_nan(), Status::pass);
}

TEST(GemmPlan, KeepsWithinWhatAKernelSupports) {
  Request request = request_for("blockscale", "sm_90");
  request.supports = {{{"M", {4, 8, 64}}, {"N", {128}}, {"K", {128}}}, false, false};
  std::set<std::string> kinds;
  for (const PlannedCase& planned : plan(request)) {
    const size_t dash = planned.name.rfind('-', planned.name.rfind('x'));
    kinds.insert(planned.name.substr(0, dash));
    const Tensor a = planned.make().tensors.at("a");
    EXPECT_TRUE(a.shape()[0] % 4 == 0 && a.shape()[0] >= 8 && a.shape()[0] <= 64 &&
                a.shape()[1] % 128 == 0)
        << planned.name;
    EXPECT_EQ(bytes_of(a).find('\x7F'), std::string_view::npos) << planned.name;
  }
  EXPECT_EQ(kinds.size(), 24);
}

TEST(GemmPlan, QuickIsSmallForEachOperation) {
  for (const std::string name : {"blockscale", "mxfp8", "a8w8", "a16w16", "bmm", "linear", "moe"}) {
    int64_t work = 0, covering = 0;
    for (const PlannedCase& probe : plan({name, "gfx950", {}, {}, Level::quick, 1, {}, {}})) {
      const Shape& x = probe.shape;
      (probe.is_covering ? covering : work) += x[0] * x[1] * x[2] *
                                               (name == "moe"  ? 3 * x[4]
                                                : x.size() > 3 ? x[3]
                                                               : 1);
    }
    EXPECT_LT(work, 1'200'000'000) << name;
    EXPECT_LT(covering, 1'300'000'000) << name;
  }
}

TEST(GemmPlan, LevelsHaveTheirStatedSizes) {
  std::vector<double> work;
  std::vector<size_t> counts;
  for (const Level level : {Level::quick, Level::standard, Level::thorough}) {
    const std::vector<PlannedCase> probes =
        listed_cases({"blockscale", "gfx950", {}, {}, level, 1, {}, {}});
    counts.push_back(probes.size());
    work.push_back(0);
    for (const PlannedCase& p : probes)
      work.back() += static_cast<double>(p.shape[0] * p.shape[1] * p.shape[2]);
  }
  EXPECT_LT(work[0], 1.2e9);
  EXPECT_GE(work[1], 2e9);
  EXPECT_GE(counts[1], 40);
  EXPECT_GE(work[2], 10 * work[1]);
  EXPECT_GE(counts[2], 400);
}

}  // namespace
}  // namespace fp8check::testing::gemm_judge_test
