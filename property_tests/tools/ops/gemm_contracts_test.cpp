// Each GEMM under each kind of contract: its probes, its tensors and its refusals.
#include <fmt/format.h>
#include <gmock/gmock.h>

#include <cmath>
#include <set>

#include "core/contract.h"
#include "io/file.h"
#include "numerics/format_traits.h"
#include "ops/gemm/operation.h"
#include "tools/gemm_kernels.h"
#include "tools/subjects.h"

namespace fp8check::testing::gemm_contracts_test {
namespace {

using ::testing::Contains;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsSupersetOf;
using Order = GemmKernel::Order;

const Unit& wgmma() { return find_arch("sm_90").fp8_unit(); }
const Unit& wide_unit() { return find_arch("sm_100").fp8_unit(); }

// gfx950 has no model, so nothing but the probes and the bounds can judge it.
Request unmodelled(const std::string& kernel, const Keys& keys = {},
                   const std::string& shape = "12x40x672") {
  return request_for(kernel, "gfx950", {shape}, keys);
}

struct Setting {
  std::string name, kernel;
  Keys keys;
};

std::vector<Setting> narrow_partials() {
  return {{"a8w8", "a8w8", {{"partials", "f16"}, {"out_dtype", "f16"}}},
          {"a16w16", "a16w16", {{"partials", "bf16"}}}};
}

std::vector<Setting> f32_partials() {
  return {
      {"ue8m0", "blockscale", {{"scale_dtype", "e8m0"}, {"block", "1x128"}}},
      {"mxfp8", "mxfp8", {}},
      {"mxfp8_promoted", "mxfp8", {{"accumulate", "promoted"}, {"out_dtype", "f16"}}},
      {"a8w8", "a8w8", {{"bias", "true"}}},
      {"a8w8_fast", "a8w8", {{"accumulate", "fast"}, {"out_dtype", "f16"}}},
      {"a8w8_tensors", "a8w8", {{"a_scale_per", "tensor"}, {"b_scale_per", "tensor"}}},
      {"int8", "a8w8", {{"a_dtype", "int8"}, {"batched", "true"}, {"bias", "true"}}},
      {"a16w16", "a16w16", {{"bias", "true"}}},
      {"a16w16_f16", "a16w16", {{"a_dtype", "f16"}, {"out_dtype", "f16"}}},
  };
}

class GemmContracts : public ::testing::TestWithParam<Setting> {
 protected:
  const Request request_ = unmodelled(GetParam().kernel, GetParam().keys);
  const Case blank_ =
      with_complete_contract({"", request_.kernel, "gfx950", request_.keys, {}, {}});
  const GemmContract contract_ = gemm_contract(blank_);
  const Dtype operands_ = dtype_key(blank_, "a_dtype");

  // Whether a probe that needs no model of the hardware fails the kernel.
  [[nodiscard]] bool probes_catch(const GemmKernel& kernel) const {
    const auto run = [&](const Case& made) { return filled_by(kernel, made); };
    return first_failure(request_, run).method == Method::exact;
  }
};

void expect_legal_kernels_to_pass(const Request& request, const GemmContract& contract) {
  const Dtype partials = contract.partials;
  std::vector<GemmKernel> kernels{
      {.unit = wgmma(), .order = Order::reversed, .bias_first = true},
      {.unit = wgmma(), .uneven = true, .order = Order::shuffled, .partials = partials},
      {.unit = wide_unit(), .uneven = true, .order = Order::shuffled, .partials = partials},
      {.unit = exact_stand_in(), .f64 = true},
      {.unit = contract.promoted ? wide_unit() : wgmma(), .run_length = 1024}};
  for (const auto& planned : plan(request)) {
    const Case made = planned.make();
    // The judge cannot prove that `promotion` is exact, and so replays it.
    const bool is_exact = made.probe != "realistic" && made.probe != "promotion";
    for (size_t i = 0; i < kernels.size(); ++i) {
      const Verdict verdict = verify(filled_by(kernels[i], made));
      EXPECT_EQ(verdict.status, Status::pass) << "kernel " << i << ", seed " << request.seed << '\n'
                                              << text_of(verdict);
      EXPECT_TRUE(!is_exact || verdict.method == Method::exact) << made.name;
    }
  }
}

TEST_P(GemmContracts, ProbesAreExactAndLegalKernelsPass) {
  expect_legal_kernels_to_pass(request_, contract_);
}

class SlowGemmContracts : public GemmContracts {};

TEST_P(SlowGemmContracts, ProbesAreExactAndLegalKernelsPass) {
  Request request = request_;
  request.shapes = {"3x16x64", "2x40x160", "40x40x128", "1x130x2080", "33x70x1120", "8x32x7168"};
  for (const char* arch : {"gfx950", "sm_90"}) {
    request.arch = arch;
    for (int round = 0; round < 3; ++round, ++request.seed) {
      expect_legal_kernels_to_pass(request, contract_);
    }
  }
}

class GemmF32Partials : public GemmContracts {};

TEST_P(GemmF32Partials, ProbesCatchAWrongRounding) {
  EXPECT_TRUE(probes_catch({.unit = wide_unit(), .rounding = Rounding::nearest_away}));
  EXPECT_TRUE(probes_catch({.unit = wide_unit(), .rounding = Rounding::toward_zero}));
  const Dtype other = contract_.out == Dtype::f16 ? Dtype::bf16 : Dtype::f16;
  EXPECT_TRUE(probes_catch({.unit = wide_unit(), .rounded_first = other}));
}

TEST_P(GemmF32Partials, ProbesCatchLessThanTheDeclaredPrecision) {
  EXPECT_TRUE(probes_catch({.unit = wide_unit(), .uneven = true, .partials = Dtype::bf16}));
  EXPECT_TRUE(probes_catch({.unit = wide_unit(), .uneven = true, .partials = Dtype::f16}));
  if (operands_ == Dtype::int8) return;
  EXPECT_TRUE(probes_catch({{"12-bit", OneWindow{32, 12, 12, -133}, Evidence::assumed}}));
  if (contract_.promoted && !blank_.keys.contains("block")) {
    EXPECT_TRUE(probes_catch({.unit = wgmma(), .run_length = 1024}));
  }
}

TEST_P(GemmF32Partials, ProbesCatchOneLostElement) {
  for (const char* name : {"a", "b"}) {
    for (const int64_t lost : {0, 671, 12 * 672 - 33}) {
      const auto dropped = [&](const Tensor& codes, int64_t i) {
        return i == lost ? 0 : codes.value(i);
      };
      EXPECT_EQ(misreading(request_, name, dropped).method, Method::exact) << name << lost;
    }
  }
}

// The built-in kernel shares no code with the reference.
TEST_P(GemmF32Partials, TheBuiltInKernelGivesTheBitsOfTheReference) {
  for (const char* arch : {"sm_89", "sm_90", "gfx942", "gfx1201"}) {
    Keys keys = request_.keys;
    keys["out_dtype"] = "f32";
    Case made = case_of_kind(request_for(request_.kernel, arch, {"5x70x288"}, keys), "realistic");
    const Case expected = reference(made);
    EXPECT_EQ(Subject::backend("emulated", arch).run(made).status, Status::pass) << arch;
    EXPECT_TRUE(bytes_of(made.tensors.at("out")) == bytes_of(expected.tensors.at("out"))) << arch;
  }
}

std::string name_of_test(const ::testing::TestParamInfo<Setting>& test) { return test.param.name; }

INSTANTIATE_TEST_SUITE_P(F32, GemmContracts, ::testing::ValuesIn(f32_partials()), name_of_test);
INSTANTIATE_TEST_SUITE_P(Narrow, GemmContracts, ::testing::ValuesIn(narrow_partials()),
                         name_of_test);
INSTANTIATE_TEST_SUITE_P(Slow, SlowGemmContracts, ::testing::ValuesIn(f32_partials()),
                         name_of_test);
INSTANTIATE_TEST_SUITE_P(SlowNarrow, SlowGemmContracts, ::testing::ValuesIn(narrow_partials()),
                         name_of_test);
INSTANTIATE_TEST_SUITE_P(Each, GemmF32Partials, ::testing::ValuesIn(f32_partials()), name_of_test);

TEST(GemmProbes, CatchPartialsThatAreNarrowerThanDeclared) {
  const GemmKernel kernel{.unit = wide_unit(), .uneven = true, .partials = Dtype::bf16};
  for (const char* name : {"mxfp8", "a8w8", "a16w16"}) {
    const Request request = unmodelled(name, {{"partials", "f16"}, {"out_dtype", "f16"}});
    const auto run = [&](const Case& made) { return filled_by(kernel, made); };
    EXPECT_EQ(first_failure(request, run).method, Method::exact) << name;
  }
}

// The codes of an operand that are alone in deciding some output of its `codes` probe.
std::set<uint64_t> codes_read_out(const Request& request, const std::string& name) {
  const Case made = case_of_kind(request, "codes-" + name);
  const Tensor& dense = made.tensors.at(name);
  const Tensor& picker = made.tensors.at(name == "a" ? "b" : "a");
  const Tensor out = reference(made).tensors.at("out");
  const int64_t k = dense.shape()[1];
  std::set<uint64_t> codes;
  for (int64_t i = 0; i < picker.size(); ++i) {
    for (int64_t row = 0; row < dense.shape()[0] && picker.value(i) != 0; ++row) {
      const double seen =
          out.value(name == "a" ? row * out.shape()[1] + i / k : i / k * out.shape()[1] + row);
      const int64_t at = row * k + i % k;
      if (std::isfinite(seen) && (seen != 0 || dense.value(at) == 0)) codes.insert(dense.code(at));
    }
  }
  return codes;
}

TEST(GemmProbes, ReadEveryFiniteCodeOut) {
  for (const std::string name : {"a", "b"}) {
    const auto count = [&](const char* kernel, const Keys& keys, const char* shape) {
      return codes_read_out(request_for(kernel, "sm_90", {shape}, keys), name).size();
    };
    EXPECT_EQ(count("mxfp8", {}, "64x64x64"), 254);
    EXPECT_EQ(count("a8w8", {{"a_dtype", "e5m2"}, {"b_dtype", "e5m2"}}, "64x64x64"), 248);
    EXPECT_EQ(count("a8w8", {{"a_dtype", "int8"}, {"out_dtype", "f16"}}, "64x64x64"), 256);
    // All but Inf and NaN, and bf16's subnormals.
    EXPECT_EQ(count("a16w16", {{"a_dtype", "f16"}}, "257x257x257"), 65536 - 2048);
    EXPECT_EQ(count("a16w16", {}, "257x257x257"), 65536 - 256 - 254);
  }
}

TEST(GemmProbes, CatchOperandsThatAreRoundedToTheOutputsFormat) {
  for (const char* name : {"a", "b"}) {
    const auto rounded = [](const Tensor& x, int64_t i) {
      return round_to(Dtype::bf16, x.value(i));
    };
    EXPECT_THAT(misreading(unmodelled("a16w16", {{"a_dtype", "f16"}}), name, rounded).name,
                HasSubstr(std::string("codes-") + name));
  }
}

TEST(GemmProbes, CatchEachEndOfE8m0) {
  const std::map<uint64_t, double> misread{{0, 0}, {254, 0x1p126}, {255, INFINITY}};
  for (const Request& request :
       {unmodelled("mxfp8"), unmodelled("mxfp8", {{"out_dtype", "f16"}, {"partials", "f16"}}),
        unmodelled("blockscale", {{"scale_dtype", "e8m0"}, {"block", "1x128"}})}) {
    for (const char* name : {"a_scale", "b_scale"}) {
      for (const auto& wrong : misread) {
        const Verdict verdict = misreading(request, name, [&](const Tensor& scales, int64_t i) {
          return scales.code(i) == wrong.first ? wrong.second : scales.value(i);
        });
        EXPECT_EQ(verdict.method, Method::exact) << request.kernel << name << wrong.first;
      }
    }
  }
}

TEST(GemmProbes, CatchAScaleThatLosesBits) {
  for (const Keys& keys : {Keys{},
                           {{"a_scale_per", "tensor"}, {"b_scale_per", "tensor"}},
                           {{"accumulate", "fast"}},
                           {{"a_dtype", "int8"}}}) {
    const Request request = unmodelled("a8w8", keys, "12x40x64");
    for (const char* name : {"a_scale", "b_scale"}) {
      for (const int lost : {1, 8, 13, 16}) {
        for (const uint32_t half : {0U, 1U << (lost - 1)}) {
          const Verdict verdict = misreading(request, name, [&](const Tensor& scales, int64_t i) {
            return decode(Dtype::f32, (scales.code(i) + half) >> lost << lost);
          });
          EXPECT_EQ(verdict.method, Method::exact) << name << " loses " << lost << ", " << half;
        }
      }
    }
  }
}

TEST(GemmProbes, CatchAMatrixThatTakesTheFirstOnesScales) {
  const Verdict verdict =
      misreading(unmodelled("a8w8", {}, "2x12x40x64"), "b_scale",
                 [](const Tensor& scales, int64_t i) { return scales.value(i % 40); });
  ASSERT_EQ(verdict.method, Method::exact);
  EXPECT_THAT(verdict.worst[0].index, ElementsAre(1, ::testing::_, ::testing::_));
}

TEST(Captures, FastOnesFailAsPromoted) {
  for (const char* name :
       {"a8w8-cublaslt-tensor-fast-192x128x1024", "a8w8-cublaslt-tensor-fast-48x256x2048",
        "a8w8-torch-rowwise-fast-48x256x2048"}) {
    const Verdict verdict = verify(capture(name, {{"accumulate", "promoted"}}));
    EXPECT_EQ(verdict.status, Status::fail);
    EXPECT_THAT(verdict.diagnosis, ElementsAre("no-promotion"));
  }
}

TEST(GemmTensors, ShapesAndTypesGiveTheirKeys) {
  const auto inferred = [](const char* kernel, const Keys& keys) {
    Case made = case_of_kind(unmodelled(kernel, keys, "4x40x256"), "realistic");
    made.keys.clear();
    const Keys found = with_blank_outputs(made).keys;
    EXPECT_THAT(found, IsSupersetOf(keys)) << kernel;
  };
  inferred("mxfp8", {{"block", "1x32"}});
  inferred("mxfp8", {{"block", "32x32"}, {"accumulate", "fast"}});
  inferred("blockscale", {{"block", "1x128"}, {"scale_dtype", "e8m0"}});
  inferred("a8w8", {{"a_scale_per", "tensor"}, {"b_scale_per", "channel"}, {"batched", "true"}});
  inferred("a16w16", {{"b_dtype", "f16"}, {"bias", "true"}});
}

TEST(GemmTensors, E8m0ScalesMayBeBytesAndTheirPaddingIsIgnored) {
  Case made = reference(case_of_kind(
      unmodelled("mxfp8", {{"a_scale_layout", "swizzle-128x4"}}, "4x40x96"), "realistic"));
  for (const char* name : {"a_scale", "b_scale"}) {
    made.tensors[name] = made.tensors[name].view(Dtype::uint8, made.tensors[name].shape());
  }
  Tensor& scales = made.tensors["a_scale"];
  scales.set_code(3, 255);  // the fourth block of row 0, which K lacks
  EXPECT_EQ(verify(made).status, Status::pass);
  scales.set_code(2, scales.code(2) + 1);
  EXPECT_EQ(verify(made).status, Status::fail);
}

TEST(GemmTensors, EmptyOnesHaveDefinedResults) {
  for (const Shape& shape : {Shape{0, 2, 3, 32}, {2, 0, 3, 32}, {2, 2, 0, 32}, {2, 2, 3, 0}}) {
    Case empty{"empty", "a8w8", "sm_90", {}, {}, {}};
    empty.tensors = {{"a", Tensor(Dtype::int8, {shape[0], shape[1], shape[3]})},
                     {"b", Tensor(Dtype::int8, {shape[0], shape[2], shape[3]})},
                     {"a_scale", Tensor(Dtype::f32, {1})},
                     {"b_scale", Tensor(Dtype::f32, {shape[0], shape[2], 1})},
                     {"bias", Tensor(Dtype::f32, {shape[2]})}};
    if (shape[2] > 0) empty.tensors["bias"].set_value(2, 5);
    const Tensor out = reference(empty).tensors.at("out");
    EXPECT_THAT(out.shape(), ElementsAre(shape[0], shape[1], shape[2]));
    EXPECT_TRUE(out.size() == 0 || out.value(11) == 5);
    EXPECT_EQ(Subject::backend("emulated", "sm_90").run(empty).status,
              out.size() == 0 ? Status::skipped : Status::pass);
  }
}

TEST(GemmTensors, ASenselessCombinationExitsWithItsRule) {
  const std::map<std::string, std::string> refused{
      {"a8w8 --shape 4x17x64 --set b_layout=preshuffle-16x16", "N to be a multiple of 16"},
      {"a16w16 --set b_layout=preshuffle-16x16", "one-byte weights"},
      {"mxfp8 --shape 4x16x48", "K to be a multiple of 32"},
      {"mxfp8 --shape 2x4x16x64", "must be MxNxK"},
      {"a8w8 --set a_dtype=int8 --set b_dtype=e5m2", "only FP8 formats can be mixed"},
      {"a8w8 --set a_scale_layout=aiter-shuffle", "holds only e8m0"},
      {"a8w8 --set a_scale_per=tensor --set a_scale_layout=transposed", "has no layout"},
      {"blockscale --set b_scale_layout=packed-ue8m0 --set scale_dtype=f32", "holds only e8m0"}};
  for (const auto& [arguments, rule] : refused) {
    const Finished finished =
        run_fp8check("--arch gfx950 --backend emulated --kernel " + arguments);
    EXPECT_EQ(finished.status, 2) << arguments;
    EXPECT_THAT(finished.err, HasSubstr(rule));
  }
}

TEST(GemmPlan, Mxfp8HasTheServingShapes) {
  Names names;
  Request request = request_for("mxfp8", "gfx950");
  request.level = Level::standard;
  for (const PlannedCase& planned : plan(request)) {
    names.push_back(planned.name);
  }
  for (const int m : {6, 12, 24, 48, 96, 192, 512}) {
    EXPECT_THAT(names, Contains(HasSubstr(fmt::format("realistic-{}x", m))));
  }
  EXPECT_THAT(names, Contains(HasSubstr("x1856x")));
}

}  // namespace
}  // namespace fp8check::testing::gemm_contracts_test
