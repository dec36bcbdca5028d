// The layer's judges against kernels written here in plain f32, right and wrong.
#include "layer/layer.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cmath>

#include "core/contract.h"
#include "core/operation.h"
#include "core/plan.h"
#include "core/tensors.h"
#include "numerics/format_traits.h"
#include "oracle/layer.h"
#include "tools/subjects.h"

namespace fp8check::testing::layer_test {
namespace {

using ::testing::Contains;
using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

using Floats = std::vector<float>;

// A kernel's departures from its plainest form, by name. Some are legal.
using Twist = std::string;
using Kernel = void (*)(Case&, const Twist&);

float bf16(float x) { return static_cast<float>(round_to(Dtype::bf16, x)); }

Floats row_of(const Case& made, const char* name, int64_t row) {
  const Tensor& tensor = made.tensors.at(name);
  Floats values(tensor.shape().back());
  int64_t i = row * std::ssize(values);
  for (float& value : values) value = static_cast<float>(tensor.value(i++));
  return values;
}

float amax_of(std::span<const float> values, float floor) {
  for (const float x : values) floor = std::fmax(floor, std::abs(x));
  return floor;
}

float e4m3(float x, float nan) {
  return static_cast<float>(
      round_to(Dtype::e4m3fn, std::isnan(x) ? nan : std::clamp(x, -448.0F, 448.0F)));
}

// Stores a row as it is, or by vLLM's static or per-token quantizer or aiter's fused one.
void store_row(Case& made, int64_t row, const Floats& y, const Twist& twist) {
  const std::string& quant = made.keys.at("quant");
  const size_t width = quant == "group" ? 128 : y.size();
  for (size_t first = 0; first < y.size(); first += width) {
    const auto at = static_cast<int64_t>(row * y.size() + first);
    const auto group = std::span(y).subspan(first, width);
    const float amax = amax_of(group.first(width - (twist == "amax-tail" ? 1 : 0)),
                               quant == "token" ? 0x1p-9F : 1e-10F);
    const float scale = quant == "static" ? row_of(made, "scale", 0)[0] : amax / 448;
    if (made.tensors.contains("out_scale")) {
      made.tensors.at("out_scale").set_value(at / std::ssize(group), scale);
    }
    for (int64_t k = 0; k < std::ssize(group); ++k) {
      const float scaled = quant == "token" ? group[k] / scale : group[k] * (1 / scale);
      made.tensors.at("out").set_value(at + k, quant == "none" ? group[k] : e4m3(scaled, 448));
    }
  }
}

float product(const Case& made, float f, float w, const Twist& twist) {
  const std::string rounds =
      twist.starts_with("rounds=") ? twist.substr(7) : made.keys.at("rounds");
  return rounds == "none" ? f * w : bf16((rounds == "each" ? bf16(f) : f) * w);
}

float sum_of_squares(const Floats& z, const Twist& twist) {
  Floats lanes(twist == "lanes" || twist == "bf16-sum" ? 256 : 1);
  for (size_t k = 0; k < z.size(); ++k) {
    if ((twist == "tail" && k + 1 == z.size()) || (twist == "one-of-7168" && k == 5000)) continue;
    float& lane = lanes[k % lanes.size()];
    lane += z[k] * z[k];
    if (twist == "bf16-sum") lane = bf16(lane);
  }
  float sum = 0;
  for (const float lane : lanes) sum += lane;
  return sum;
}

void norm(Case& made, const Twist& twist) {
  const Floats weight = row_of(made, "weight", 0);
  const int64_t length = std::ssize(weight);
  for (int64_t row = 0; row < made.tensors.at("x").shape()[0]; ++row) {
    Floats z = row_of(made, "x", row);
    for (int64_t k = 0; k < length && made.tensors.contains("residual"); ++k) {
      z[k] += static_cast<float>(made.tensors.at("residual").value(row * length + k));
      made.tensors.at("out_residual").set_value(row * length + k, z[k]);
      if ((made.keys.at("residual_sum") == "rounded") != (twist == "residual")) z[k] = bf16(z[k]);
    }
    const float mean =
        sum_of_squares(z, twist) / static_cast<float>(length - (twist == "unbiased" ? 1 : 0));
    float r = twist == "eps-outside" ? 1 / (std::sqrt(mean) + 1e-6F)
                                     : 1 / std::sqrt(mean + (twist == "eps" ? 1.01e-6F : 1e-6F));
    if (twist == "lanes" && std::isinf(mean)) r = NAN;
    if (twist == "lanes") r *= 1 + 0x1p-22F;
    for (int64_t k = 0; k < length; ++k) z[k] = product(made, z[k] * r, weight[k], twist);
    store_row(made, row, z, twist);
  }
}

float activation(const Case& made, float g, float u, const Twist& twist) {
  if (twist == "halves") std::swap(g, u);
  float s = g / (1 + std::exp(-g));
  if (twist == "exp2") s = g * (1 / (1 + std::exp2(g * -1.44269504F)));
  if (twist == "bf16-log2e") s = g / (1 + std::exp2(g * bf16(-1.44269504F)));
  if (twist == "bf16-sigmoid") s = g * bf16(1 / (1 + std::exp(-g)));
  if (twist == "tanh") s = g / 2 * (1 + std::tanh(g / 2) * (1 - 0x1p-11F));
  return product(made, s, u, twist);
}

void silu(Case& made, const Twist& twist) {
  for (int64_t row = 0; row < made.tensors.at("x").shape()[0]; ++row) {
    const Floats x = row_of(made, "x", row);
    Floats y(x.size() / 2);
    for (size_t j = 0; j < y.size(); ++j) y[j] = activation(made, x[j], x[y.size() + j], twist);
    store_row(made, row, y, twist);
  }
}

// One row times one expert's weights, with vLLM's group quantizer.
Floats expert_product(const Case& made, const std::string& name, int64_t id, Floats row,
                      const Twist& twist) {
  const Tensor& codes = made.tensors.at(name);
  const int64_t n = codes.shape()[1];
  const int64_t k = codes.shape()[2];
  static const Floats table = [] {
    Floats values(256);
    for (int code = 0; code < 256; ++code)
      values[code] = static_cast<float>(decode(Dtype::e4m3fn, code));
    return values;
  }();
  const auto* bytes = reinterpret_cast<const uint8_t*>(codes.data()) + id * n * k;
  const Tensor& scales = made.tensors.at(name + "_scale");
  const int64_t owner = twist == "scales-of-expert-0" ? 0 : id;
  const bool narrow = twist == "bf16-sum";
  Floats sums(n);
  for (int64_t step = 0; step < k / 128; ++step) {
    const int64_t group = twist == "descending" ? k / 128 - 1 - step : step;
    const auto values = std::span(row).subspan(group * 128, 128);
    const float amax = amax_of(values, 0);
    const float floor = twist == "high-floor"             ? 1e-6F
                        : twist == "no-floor" && amax > 0 ? 0
                                                          : 1e-10F;
    float scale = std::max(amax, floor) / 448;
    if (twist == "overflow" && amax > 0 && std::isinf(448 / amax)) scale = NAN;
    for (float& x : values) x = twist == "unquantized" ? x / scale : e4m3(x / scale, -448);
    if (twist == name + "-tail" && step + 1 == k / 128) values.back() = 0;
    for (int64_t j = 0; j < n; ++j) {
      float sum = 0;
      for (int64_t i = 0; i < 128; ++i) sum += values[i] * table[bytes[j * k + group * 128 + i]];
      const int64_t block = (owner * n + j) / 128;
      sums[j] += sum * scale * static_cast<float>(scales.value(block * k / 128 + group));
      if (narrow) sums[j] = bf16(sums[j]);
    }
  }
  return sums;
}

Floats expert(const Case& made, int64_t token, int64_t id, float weight, const Twist& twist) {
  const bool first = (made.keys.at("weight_at") == "input") != (twist == "weight-misplaced");
  const Floats halves = expert_product(made, "w1", id, row_of(made, "x", token), twist);
  const auto half = [&](size_t j) {
    return twist == "unrounded-halves" ? halves[j] : bf16(halves[j] * (first ? weight : 1));
  };
  static const Case each{"", "", "", {{"rounds", "each"}}, {}, {}};
  Floats h(halves.size() / 2);
  for (size_t j = 0; j < h.size(); ++j) h[j] = activation(each, half(j), half(h.size() + j), twist);
  Floats y = expert_product(made, "w2", id, h, twist);
  for (float& x : y) x = bf16((twist == "weight-late" ? bf16(x) : x) * (first ? 1 : weight));
  return y;
}

void mixture(Case& made, const Twist& twist) {
  Tensor& out = made.tensors.at("out");
  std::map<int64_t, int> load;
  for (int64_t token = 0; token < out.shape()[0]; ++token) {
    const Floats ids = row_of(made, "topk_ids", token);
    Floats weights = row_of(made, "topk_weights", token);
    if (twist == "weights-reversed") std::ranges::reverse(weights);
    Floats sums(out.shape()[1]);
    for (size_t turn = 0; turn < ids.size(); ++turn) {
      const size_t slot = twist == "descending" ? ids.size() - 1 - turn : turn;
      auto id = static_cast<int64_t>(ids[slot]);
      if (++load[id] > 128 && twist == "capacity") continue;
      if (twist == "int8-id") id %= 128;
      if (twist == "wrong-expert" && token == 20 && slot == 1) id = id == 0 ? 1 : id - 1;
      const Floats y = expert(made, token, id, weights[slot], twist);
      for (size_t k = 0; k < y.size(); ++k) {
        sums[k] = twist == "bf16-combine" ? bf16(sums[k] + y[k]) : sums[k] + y[k];
      }
    }
    for (int64_t k = 0; k < std::ssize(sums); ++k)
      out.set_value(token * out.shape()[1] + k, sums[k]);
  }
}

// bmm with one matrix, and linear with a scale for each token.
void fms(Case& made, const Twist& twist) {
  Tensor& out = made.tensors.at("out");
  const bool early = (made.keys.at("dequantize") == "bf16") != (twist == "dequantize");
  const bool linear = made.kernel == "linear";
  const int64_t n = out.shape()[1];
  for (int64_t row = 0; row < out.shape()[0]; ++row) {
    Floats a = row_of(made, linear ? "x" : "a", row);
    float sa = linear ? 0 : row_of(made, "a_scale", 0)[0];
    if (linear) {
      sa = amax_of(std::span(a).first(a.size() - (twist == "amax-tail" ? 1 : 0)), 0) / 448;
      sa = std::max(twist == "f32-scale" ? sa : bf16(sa), 0x1p-23F);
      for (float& x : a) x = twist == "unquantized" ? x / sa : e4m3(x / sa, NAN);
    }
    if (twist == "tail") a.back() = 0;
    for (int64_t column = 0; column < n; ++column) {
      const Floats b = row_of(made, "b", column);
      const float sb = row_of(made, "b_scale", linear ? column : 0)[0];
      double sum = 0;
      for (size_t k = 0; k < a.size(); ++k) {
        sum += early ? double{bf16(a[k] * sa)} * bf16(b[k] * sb) : double{a[k]} * sa * b[k] * sb;
      }
      out.set_value(row * n + column, sum);
    }
  }
}

struct Contract {
  std::string name, kernel;
  Kernel run;
  Keys keys;
  Names right, wrong;
  Names shapes{};
};

// The first failure at the level `quick`, or else the last verdict.
Verdict outcome(const Contract& contract, const Twist& twist) {
  Request request = request_for(contract.kernel, "sm_90", contract.shapes, contract.keys);
  request.supports.nan = contract.kernel != "linear";
  Verdict verdict;
  for (const PlannedCase& planned : plan(request)) {
    Case made = with_blank_outputs(planned.make());
    contract.run(made, twist);
    verdict = verify(made);
    if (verdict.status == Status::fail) break;
  }
  return verdict;
}

std::vector<Contract> contracts() {
  const Keys token{{"recipe", "vllm-cuda"}, {"quant", "token"}};
  const Keys fixed{{"recipe", "vllm-cuda"}, {"quant", "static"}};
  const Keys fused{{"recipe", "aiter-triton-fused"}};
  const auto with_residual = [](Keys keys) {
    keys["residual"] = "true";
    return keys;
  };
  const Names sums{"eps", "eps-outside", "tail", "one-of-7168", "bf16-sum", "unbiased"};
  const Names small{"35x1024", "1x256"};
  const Names products{"5x40x288"};
  // clang-format off
  return {
      {"NormOfAnyForm", "rmsnorm", norm, {}, {"rounds=each"}, sums},
      {"NormRoundingEach", "rmsnorm", norm, {{"rounds", "each"}}, {"lanes"}, sums},
      {"NormRoundingLast", "rmsnorm", norm, {{"rounds", "last"}}, {"lanes"}, {"rounds=each"}, small},
      {"NormStatic", "rmsnorm", norm, with_residual(fixed), {"", "lanes"},
       {"rounds=last", "rounds=none", "residual", "eps", "tail"}, small},
      {"NormToken", "rmsnorm", norm, with_residual(token), {"", "lanes"},
       {"rounds=last", "rounds=none", "residual", "eps", "tail", "bf16-sum", "amax-tail"}, small},
      {"NormGroup", "rmsnorm", norm, with_residual(fused), {"", "lanes"},
       {"rounds=last", "rounds=each", "residual", "eps", "tail", "bf16-sum", "amax-tail"}, small},
      {"SiluOfAnyForm", "silu-mul", silu, {}, {"exp2"},
       {"halves", "bf16-log2e", "bf16-sigmoid", "tanh"}},
      {"SiluByTanh", "silu-mul", silu, {{"sigmoid", "tanh"}}, {"tanh"}, {"halves"}, small},
      {"SiluStatic", "silu-mul", silu, fixed, {"", "exp2"},
       {"rounds=last", "rounds=none", "halves", "bf16-log2e"}, small},
      {"SiluGroup", "silu-mul", silu, fused, {"", "exp2"},
       {"rounds=last", "rounds=each", "halves", "bf16-sigmoid", "amax-tail"}, small},
      {"Bmm", "bmm", fms, {{"batched", "false"}}, {""}, {"dequantize", "tail"}, products},
      {"BmmDequantizing", "bmm", fms, {{"batched", "false"}, {"dequantize", "bf16"}}, {""},
       {"dequantize", "tail"}, products},
      {"Linear", "linear", fms, {}, {""},
       {"dequantize", "tail", "amax-tail", "f32-scale", "unquantized"}, products},
      {"LinearDequantizing", "linear", fms, {{"dequantize", "bf16"}}, {""},
       {"dequantize", "tail", "amax-tail", "f32-scale", "unquantized"}, products},
      {"Moe", "moe", mixture, {}, {"descending"},
       {"halves", "rounds=last", "rounds=none", "unrounded-halves", "unquantized", "bf16-sum",
        "w1-tail", "w2-tail", "scales-of-expert-0", "wrong-expert", "capacity", "weights-reversed",
        "weight-misplaced", "weight-late", "bf16-combine", "high-floor", "no-floor", "overflow"},
       {"21x384x128x5x3", "133x128x128x7x2"}},
      {"MoeWeightingItsInput", "moe", mixture, {{"weight_at", "input"}}, {"", "exp2"},
       {"weight-misplaced", "weights-reversed"}, {"9x256x128x3x2"}},
  };
  // clang-format on
}

class Layer : public ::testing::TestWithParam<Contract> {};

TEST_P(Layer, PassesRightKernelsAndFailsWrongOnes) {
  for (const Twist& twist : GetParam().right) {
    const Verdict verdict = outcome(GetParam(), twist);
    EXPECT_EQ(verdict.status, Status::pass) << twist << '\n' << text_of(verdict);
  }
  for (const Twist& twist : GetParam().wrong) {
    const Verdict verdict = outcome(GetParam(), twist);
    EXPECT_EQ(verdict.status, Status::fail) << twist;
    const bool rounding = twist.starts_with("rounds=") || twist == "residual";
    if (!rounding || GetParam().kernel == "moe") continue;
    EXPECT_THAT(verdict.diagnosis, Contains("skip-intermediate-round")) << twist;
  }
}

INSTANTIATE_TEST_SUITE_P(Each, Layer, ::testing::ValuesIn(contracts()),
                         [](const auto& test) { return test.param.name; });

TEST(LayerModels, AgreeWithTheOracleAndLeaveFewCodesOpen) {
  const RowForm wide{Dtype::bf16, Rounds::none};
  int open = 0;
  for (int code = 0; code < 1 << 16; code += 7) {
    const double gate = decode(Dtype::bf16, code);
    if (!(std::abs(gate) < 80) || std::abs(gate) < 0x1p-100) continue;
    EXPECT_EQ(silu_mul(wide, {gate}, {1}).value, static_cast<float>(oracle::silu(gate))) << gate;
    const Interval rounded = silu_mul({Dtype::bf16, Rounds::each}, {gate}, {1});
    open += rounded.low == rounded.high ? 0 : 1;
  }
  EXPECT_LT(open, 10);

  const Case made = case_of_kind(request_for("rmsnorm", "sm_90", {"1x7168"}), "integers");
  const Floats x = row_of(made, "x", 0);
  const std::vector<double> z(x.begin(), x.end());
  const std::vector<double> exact = oracle::normalised(z, 1e-6);
  const std::vector<Interval> row = rmsnorm(wide, z, std::vector<double>(z.size(), 1), 1e-6);
  for (size_t k = 0; k < z.size(); ++k) {
    ASSERT_EQ(row[k].value, static_cast<float>(exact[k]));
    ASSERT_LT(row[k].radius(), 0x1.2p-20 * std::abs(exact[k]));
  }
}

TEST(LayerModels, TorchsNormOnAnH200RoundsOnce) {
  EXPECT_EQ(verify(capture("rmsnorm-torch-7x1024")).schedule, "rounds=last");
  EXPECT_EQ(verify(capture("rmsnorm-torch-7x1024", {{"rounds", "each"}})).status, Status::fail);
}

TEST(MoeOracle, RefusesAWrongSumAndWrongRouting) {
  const Operation& moe = find_operation("moe");
  for (const char* weight_at : {"output", "input"}) {
    const Request request =
        request_for("moe", "sm_90", {"3x128x128x3x2"}, {{"weight_at", weight_at}});
    const Case inputs = case_of_kind(request, "realistic");
    Case computed = reference(inputs);
    EXPECT_TRUE(moe.agrees_with_oracle(computed));
    Tensor& out = computed.tensors.at("out");
    out.set_code(out.size() - 1, out.code(out.size() - 1) ^ 1);
    EXPECT_FALSE(moe.agrees_with_oracle(computed));

    // The last token's two experts take each other's weights.
    Case rerouted = inputs;
    const Tensor& right = inputs.tensors.at("topk_ids");
    Tensor& ids = rerouted.tensors["topk_ids"] = clone(right);
    for (const int64_t i : {4, 5}) ids.set_code(i, right.code(i ^ 1));
    out = reference(rerouted).tensors.at("out");
    EXPECT_FALSE(moe.agrees_with_oracle(computed));
  }
}

TEST(MoeProbes, AreExactAndHaveEmptyAndOverfullExperts) {
  for (const char* arch : {"sm_90", "gfx942"}) {
    const Request request = request_for("moe", arch, {"133x256x128x7x2"});
    EXPECT_EQ(verify(reference(case_of_kind(request, "positions"))).method, Method::exact);
    const Case crowded = reference(case_of_kind(request, "crowded"));
    EXPECT_EQ(verify(crowded).method, Method::exact);
    std::vector<int> load(7);
    const Tensor& ids = crowded.tensors.at("topk_ids");
    for (int64_t i = 0; i < ids.size(); ++i) ++load[ids.code(i)];
    EXPECT_THAT(load, Contains(0));
    EXPECT_THAT(load, Contains(133));
  }
}

TEST(MoeProbes, RealisticDataStillShowsATokenThatIsAFifthTooHigh) {
  Case made = reference(case_of_kind(request_for("moe", "sm_90", {"4x1024x256x4x2"}), "realistic"));
  EXPECT_EQ(verify(made).status, Status::pass);
  Tensor& out = made.tensors.at("out");
  for (int64_t i = 2048; i < 3072; ++i) out.set_value(i, out.value(i) * 1.2);
  EXPECT_THAT(verify(made).notes, Contains(HasSubstr("token 2")));
  EXPECT_THAT(verify(made).where, HasSubstr("token 2 of 4"));
}

TEST(MoeProbes, RealisticDataCountsUnderARecipeThatDoesNotClamp) {
  const Request request = request_for("moe", "gfx942", {"4x256x128x4x2"}, {{"recipe", "deepgemm"}});
  Case made = reference(case_of_kind(request, "realistic"));
  EXPECT_EQ(verify(made).status, Status::pass);
  made.tensors.at("out").set_value(0, NAN);
  EXPECT_EQ(verify(made).status, Status::fail);
}

// The cases of one kind that the covering design can have at a shape.
std::vector<Case> covering_cases(const std::string& kernel, const Shape& shape,
                                 const std::string& kind, const Keys& keys = {}) {
  const Plan valid = validated(request_for(kernel, "sm_90", {}, keys));
  std::vector<Case> cases;
  for (const Probe& probe : find_operation(kernel).probes(valid).covering.at(shape)) {
    if (probe.kind == kind) probe.fill(cases.emplace_back(valid.blank), Random(cases.size()));
  }
  EXPECT_FALSE(cases.empty()) << kind;
  return cases;
}

TEST(MoeProbes, AreExactAtProductionLengthsAndReachEveryExpert) {
  for (const Shape& shape : std::vector<Shape>{{1, 8192, 128, 1, 1},
                                               {3, 128, 16384, 1, 1},
                                               {1, 128, 128, 257, 1},
                                               {16384, 128, 128, 130, 10}}) {
    const Case made = reference(covering_cases("moe", shape, "positions").at(0));
    const Verdict verdict = verify(made);
    EXPECT_EQ(verdict.status, Status::pass);
    EXPECT_EQ(verdict.method, Method::exact);
    EXPECT_EQ(verdict.elements, shape[0] * shape[1]);
    const std::vector<int64_t> ids = integers_in(made.tensors.at("topk_ids"));
    EXPECT_THAT(ids, Contains(shape[3] - 1));
    EXPECT_EQ(std::ssize(std::set(ids.begin(), ids.end())), std::min(shape[3], std::ssize(ids)));
  }
}

TEST(MoeProbes, ShowAnIdThatIsCutToSevenBitsWithASingleToken) {
  Case made = with_blank_outputs(covering_cases("moe", {1, 128, 128, 129, 1}, "positions").at(0));
  for (const auto& [twist, status] : {std::pair("", Status::pass), {"int8-id", Status::fail}}) {
    mixture(made, twist);
    EXPECT_EQ(verify(made).status, status) << twist;
  }
}

TEST(MoeProbes, AreExactAtTheEndsOfTheScalesUnderEveryRecipe) {
  const std::vector<Key> keys = find_operation("moe").keys(find_arch("sm_90"));
  for (const std::string& recipe : std::ranges::find(keys, "recipe", &Key::name)->choices) {
    for (const char* weight_at : {"output", "input"}) {
      const Keys contract{{"recipe", recipe}, {"weight_at", weight_at}};
      for (const char* kind : {"scale-range", "input-range"}) {
        for (const Case& made : covering_cases("moe", {9, 256, 128, 8, 2}, kind, contract)) {
          const Verdict verdict = verify(reference(made));
          EXPECT_EQ(verdict.status, Status::pass) << recipe << ' ' << weight_at << ' ' << kind;
          EXPECT_EQ(verdict.method, Method::exact) << recipe << ' ' << weight_at << ' ' << kind;
        }
      }
    }
  }
}

TEST(MoeProbes, KeepToLimitsOnBothTheExpertsAndTopk) {
  Request request = request_for("moe", "sm_90");
  request.level = Level::standard;
  request.supports.dimensions = {{"E", {4, 4, 64}}, {"topk", {2, 6, 8}}};
  for (const PlannedCase& planned : plan(request)) {
    const int64_t experts = planned.shape[3];
    const int64_t topk = planned.shape[4];
    EXPECT_TRUE(experts % 4 == 0 && topk <= experts && experts <= 64 && (topk == 6 || topk == 8))
        << planned.name;
  }
}

// The last row of each of these is a copy of an earlier one.
TEST(RepeatedRows, HideNoWrongElementAndNoChangedInput) {
  const Keys fused{{"residual", "true"}, {"recipe", "vllm-cuda"}};
  for (const Case& inputs : {covering_cases("moe", {700, 128, 128, 3, 2}, "positions").at(0),
                             covering_cases("rmsnorm", {700, 512}, "integers", fused).at(0),
                             covering_cases("silu-mul", {700, 512}, "curve").at(0)}) {
    const Case right = reference(inputs);
    EXPECT_EQ(verify(right).status, Status::pass);
    for (const auto& [name, tensor] : right.tensors) {
      if (tensor.shape()[0] != 700) continue;
      Case made = right;
      Tensor& changed = made.tensors[name] = clone(tensor);
      const int64_t last = tensor.size() - 1;
      const double value = tensor.value(last);
      changed.set_value(last, name == "topk_ids" ? tensor.value(last - 1) : value < 0 ? 64 : -64);
      const Verdict verdict = verify(made);
      ASSERT_EQ(verdict.status, Status::fail) << inputs.kernel << ' ' << name;
      EXPECT_EQ(verdict.worst.at(0).index.at(0), 699);
      EXPECT_TRUE(!is_output(name) || verdict.wrong == 1) << inputs.kernel << ' ' << name;
    }
  }
}

TEST(RepeatedRows, ThatAreAllWrongAreAllCounted) {
  Case made = reference(covering_cases("moe", {700, 128, 128, 3, 2}, "positions").at(0));
  Tensor& out = made.tensors.at("out");
  for (int64_t i = 5; i < out.size(); i += 128) out.set_value(i, 1e6);
  EXPECT_EQ(verify(made).wrong, 700);
}

TEST(LayerInput, ThatIsBadIsRefusedByName) {
  const auto refuses = [](const Case& made, const char* text) {
    EXPECT_THAT([&] { reference(made); }, ThrowsMessage<Error>(HasSubstr(text)));
  };
  Case moe = case_of_kind(request_for("moe", "sm_90", {"3x128x128x4x2"}), "realistic");
  moe.tensors.at("topk_ids").set_value(5, 4);
  refuses(moe, "topk_ids[2,1] is 4, but there are 4 experts");
  moe.tensors.at("topk_ids").set_value(2, -1);
  refuses(moe, "topk_ids[1,0] is -1");
  moe.tensors.at("w2_scale") = Tensor(Dtype::f32, {2, 2});
  refuses(moe, "'w2_scale' has shape [2,2]");

  Case rows = case_of_kind(request_for("rmsnorm", "sm_90", {"2x9"}), "realistic");
  rows.tensors.at("weight") = Tensor(Dtype::bf16, {8});
  refuses(rows, "'weight' has shape [8]");
  refuses({"", "silu-mul", "sm_90", {}, {{"x", rows.tensors.at("x")}}, {}}, "must be [M,2N]");
  Case linear = case_of_kind(request_for("linear", "sm_90", {"2x3x9"}), "realistic");
  linear.keys["quant"] = "static";
  refuses(linear, "'scale' is missing");
}

}  // namespace
}  // namespace fp8check::testing::layer_test
