// The quantizers, in three passes: amax along each row of a block, the block's scale, and the
// casts.
#include <cstdlib>
#include <map>

#include "kernels/for_each.h"
#include "kernels/quantizer.h"

namespace fp8check::device {
namespace {

constexpr uint32_t kAnyFraction = 0x7FFFFF;

// By name, or by "name/scope" where a library's kernel for that scope differs.
std::map<std::string, Quantizer> make_recipes() {
  using enum Quantizer::Step;
  constexpr uint32_t kTriton = range_224 | times_inverse;
  constexpr uint32_t kAiter = times_inverse | by_reciprocal;
  constexpr uint32_t kTorchao = by_exponent | normal_divisor | nan_spreads;
  constexpr uint32_t kFinite = round_up | no_infinite_s;
  return {
      // steps, least amax, least scale, carry, range
      {"vllm-cuda", {range_224 | nan_to_low, 1e-10F}},
      {"vllm-cuda/token", {range_224 | nan_to_high, 1.0F / 512}},
      {"vllm-cuda/tensor", {range_224 | nan_to_high | by_reciprocal}},
      {"vllm-cuda-ue8m0", {range_224 | nan_to_low | round_up | by_log, 0, 1e-10F}},
      {"vllm-triton", {kTriton, 1e-10F}},
      {"vllm-triton-ue8m0", {kTriton | round_up | by_log, 1e-10F}},
      {"vllm-cuda-fused", {range_224 | nan_to_high, 1.0F / 512}},
      {"vllm-silu-packed", {range_224 | round_up | by_log, 0, 1e-10F}},
      {"vllm-native", {range_224, 1.0F / 512}},
      {"vllm-native/token", {range_224 | by_reciprocal | nan_spreads, 1.0F / 512}},
      {"vllm-native/tensor", {range_224 | by_reciprocal | nan_spreads, 1.0F / 512}},
      {"vllm-native-ue8m0", {range_224 | round_up | by_log, 1.0F / 512}},
      {"sglang-triton", {kTriton | by_reciprocal, 1e-10F}},
      {"sglang-triton-column", {kTriton, 1e-10F}},
      {"sglang-triton-ue8m0", {kTriton | round_up | by_log, 1e-10F}},
      {"sglang-cuda", {range_224 | times_inverse | by_factor | nan_to_low, 1e-10F}},
      {"sglang-cuda/token", {range_224 | by_reciprocal | zero_s_zeroes | nan_to_high}},
      {"sglang-cuda-ue8m0",
       {range_224 | times_inverse | round_up | by_reciprocal | nan_to_low, 1e-10F}},
      {"sglang-mxfp8", {times_inverse | kFinite | by_reciprocal, 1e-10F}},
      {"aiter-hip", {kAiter, 1e-10F}},
      {"aiter-hip/token", {kAiter}},
      {"aiter-hip/tensor", {kAiter}},
      {"aiter-hip-ue8m0", {kAiter | round_up, 1e-10F}},
      {"aiter-triton", {kAiter | no_clamp}},
      {"aiter-triton-fused", {kAiter, 1e-10F}},
      {"aiter-triton-mxfp8",
       {by_exponent | no_infinite_s | by_reciprocal | no_clamp, 0, 0, 0x200000}},
      {"aiter-torch", {nan_spreads | zero_s_is_1 | no_clamp}},
      {"aiter-torch/tensor", {nan_spreads | no_clamp}},
      {"deepgemm", {by_reciprocal | nan_spreads | no_clamp, 1e-4F}},
      {"deepgemm-ue8m0", {by_reciprocal | kFinite | no_clamp, 1e-4F}},
      {"deepseek-v3", {times_inverse | no_clamp}},
      {"deepseek-v3.1", {times_inverse | no_clamp, 1e-4F}},
      {"deepseek-v3.1-ue8m0", {times_inverse | round_up | by_log | no_clamp, 1e-4F}},
      {"transformer-engine", {from_factor | by_factor}},
      {"transformer-engine-pow2", {from_factor | by_factor | round_up}},
      {"transformer-engine-mxfp8", {times_inverse | kFinite | by_reciprocal | zero_s_keeps_x}},
      {"fms-key", {narrow_scale | nan_spreads | no_clamp, 0, 1e-5F, 0, 200}},
      {"fms-value", {narrow_scale | nan_spreads | no_clamp, 0, 1e-5F, 0, 100}},
      {"fms-linear", {narrow_scale | nan_spreads, 0, 0x1p-23F}},
      {"torchao-floor", {kTorchao}},
      {"torchao-ceil", {kTorchao, 0, 0, kAnyFraction}},
      {"torchao-even", {kTorchao, 0, 0, Quantizer::kHalfCode}},
      {"torchao-rceil", {kFinite | by_log | by_reciprocal | zero_s_keeps_x | nan_spreads}},
      {"mx-floor", {by_exponent}},
      {"mx-ceil", {by_exponent, 0, 0, kAnyFraction}},
      {"mx-even", {by_exponent, 0, 0, Quantizer::kHalfCode}},
      {"mx-rceil", {kFinite}},
  };
}

// The steps that each value of a key takes. It takes none of those of the key's other values.
std::map<std::string, std::map<std::string, uint32_t>> make_steps_of_keys() {
  using enum Quantizer::Step;
  return {
      {"scale_by",
       {{"divide", 0},
        {"either", 0},
        {"reciprocal", times_inverse},
        {"inverse", plain_factor},
        {"guarded-inverse", from_factor}}},
      {"cast_by",
       {{"divide", 0}, {"either", 0}, {"reciprocal", by_reciprocal}, {"inverse", by_factor}}},
      {"clamp", {{"true", 0}, {"false", no_clamp}}},
      {"nan_amax", {{"any", 0}, {"ignored", 0}, {"spreads", nan_spreads}}},
      {"nan_code",
       {{"any", 0},
        {"nan", 0},
        {"highest", nan_to_high},
        {"lowest", nan_to_low},
        {"zero", nan_to_zero}}},
      {"inf_code", {{"computed", 0}, {"any", 0}, {"nan", inf_to_nan}, {"saturated", inf_to_end}}},
      {"power_of_two",
       {{"none", 0},
        {"floor", by_exponent},
        {"ceil", by_exponent},
        {"even", by_exponent},
        {"from-1.75", by_exponent},
        {"rceil", round_up},
        {"rceil-by-log", round_up | by_log}}},
      {"inf_scale", {{"computed", 0}, {"largest", no_infinite_s}}},
      {"zero_scale",
       {{"used", 0},
        {"becomes-one", zero_s_is_1},
        {"times-zero", zero_s_zeroes},
        {"times-one", zero_s_keeps_x},
        {"least-normal", normal_divisor}}},
      {"scale_precision", {{"f32", 0}, {"input", narrow_scale}}}};
}

// Zero for a word, such as "none".
float number_in(const Call& call, const char* key) {
  return static_cast<float>(std::strtod(call.key(key).c_str(), nullptr));
}

}  // namespace

// A strip is the part of one row that lies in one block.
struct Strips {
  Quantizer quantizer;
  Matrix x;
  int64_t height, width, down, across;
  float* amaxes;             // of each strip
  Quantizer::Scale* scales;  // of each block
};

struct FindAmax : Strips {
  FP8CHECK_DEVICE void operator()(int64_t strip) const {
    const int64_t first = strip % across * width;
    float amax = 0;
    for (int64_t k = first; k < least(first + width, x.columns); ++k) {
      amax = quantizer.larger(amax, fabsf(x.load(strip / across, k)));
    }
    amaxes[strip] = amax;
  }
};

struct FindScale : Strips {
  Scales stored;

  FP8CHECK_DEVICE void operator()(int64_t block) const {
    const int64_t band = block / across;
    const int64_t group = block % across;
    float amax = 0;
    for (int64_t row = band * height; row < least((band + 1) * height, x.rows); ++row) {
      amax = quantizer.larger(amax, amaxes[row * across + group]);
    }
    scales[block] = quantizer.scale_for(amax);
    stored.store(band, group, scales[block].stored);
    stored.pad(band, group, down, across);
  }
};

struct CastBlocks : Strips {
  Matrix out;

  FP8CHECK_DEVICE void operator()(int64_t strip) const {
    const int64_t row = strip / across;
    const int64_t group = strip % across;
    const Quantizer::Scale scale = scales[row / height * across + group];
    for (int64_t k = group * width; k < least((group + 1) * width, x.columns); ++k) {
      *out.at(row, k) = quantizer.code(x.load(row, k), scale);
    }
  }
};

struct CastStatic {
  Quantizer quantizer;
  Matrix x, scale, out;

  FP8CHECK_DEVICE void operator()(int64_t row) const {
    const Quantizer::Scale given = quantizer.given(scale.load(0, 0));
    for (int64_t k = 0; k < x.columns; ++k) *out.at(row, k) = quantizer.code(x.load(row, k), given);
  }
};

Quantizer with_stated_keys(const Call& call, Quantizer quantizer) {
  static const auto steps_of_keys = make_steps_of_keys();
  for (const auto& [key, values] : steps_of_keys) {
    if (!call.has_key(key)) continue;
    const auto stated = values.find(call.key(key));
    if (stated == values.end()) unsupported("this kernel lacks " + key + '=' + call.key(key));
    for (const auto& value : values) quantizer.steps &= ~value.second;
    quantizer.steps |= stated->second;
  }
  if (call.has_key("power_of_two")) {
    const std::string mode = call.key("power_of_two");
    quantizer.carry = mode == "ceil"        ? kAnyFraction
                      : mode == "even"      ? Quantizer::kHalfCode
                      : mode == "from-1.75" ? 0x200000
                                            : 0;
  }
  if (call.has_key("fp8_max")) {
    quantizer.steps &= ~uint32_t{Quantizer::range_224};
    quantizer.range = number_in(call, "fp8_max");
  }
  const float least = call.has_key("floor") ? number_in(call, "floor")
                                            : quantizer.least_amax + quantizer.least_scale;
  const bool on_scale =
      call.has_key("floor_on") ? call.key("floor_on") == "scale" : quantizer.least_scale > 0;
  quantizer.least_amax = on_scale ? 0 : least;
  quantizer.least_scale = on_scale ? least : 0;
  return quantizer;
}

Quantizer find_quantizer(std::string_view recipe, std::string_view scope, Format in, Format out) {
  static const std::map<std::string, Quantizer> recipes = make_recipes();
  auto found = recipes.find(std::string(recipe) + '/' + std::string(scope));
  if (found == recipes.end()) found = recipes.find(std::string(recipe));
  if (found == recipes.end()) unsupported("this kernel lacks recipe=" + std::string(recipe));
  if (!is_fp8(out)) unsupported("this kernel quantizes to FP8 only");
  Quantizer quantizer = found->second;
  quantizer.in = in;
  quantizer.out = out;
  return quantizer;
}

void quantize_blocks(const Call& call, const Quantizer& quantizer, const Matrix& x,
                     const Matrix& out, const Scales& scales, int64_t height, int64_t width) {
  const int64_t down = height == 0 ? 1 : pieces(x.rows, height);
  const int64_t across = width == 0 ? 1 : pieces(x.columns, width);
  Scratch amaxes(x.rows * across * sizeof(float));
  Scratch found(down * across * sizeof(Quantizer::Scale));
  const Strips strips{quantizer,
                      x,
                      height == 0 ? x.rows : height,
                      width == 0 ? x.columns : width,
                      down,
                      across,
                      reinterpret_cast<float*>(amaxes.data()),
                      reinterpret_cast<Quantizer::Scale*>(found.data())};
  for_each(call, x.rows * across, FindAmax{strips});
  for_each(call, down * across, FindScale{strips, scales});
  for_each(call, x.rows * across, CastBlocks{strips, out});
}

void run_quant(const Call& call) {
  const std::string kind = call.kernel().substr(std::string_view("quant-").size());
  const Matrix x = call.floats("x");
  const Matrix out = call.matrix("out");
  require(out.rows == x.rows && out.columns == x.columns, "x and out to have one shape");

  const bool bytes = !call.has("scale") && call.key("out_scale_dtype") != "f32";
  std::string recipe = call.has_key("recipe") ? call.key("recipe") : "any";
  // By tensor, vllm-cuda has no floor, and so gives a block of zeros the code of NaN.
  const char* const floats =
      kind == "tensor" && call.has_key("nan_code") ? "vllm-native" : "vllm-cuda";
  if (recipe == "any") recipe = kind == "mx" ? "mx-floor" : bytes ? "mx-rceil" : floats;
  Quantizer quantizer = with_stated_keys(call, find_quantizer(recipe, kind, x.format, out.format));
  if (call.has("scale")) {
    return for_each(call, x.rows, CastStatic{quantizer, x, call.floats("scale"), out});
  }
  if (call.has_key("scale_ub") && call.key("scale_ub") != "none") {
    quantizer.most_amax = number_in(call, "scale_ub");
  }

  const int64_t width =
      call.has_key("group") ? std::strtoll(call.key("group").c_str(), nullptr, 10) : 0;
  const int64_t height = kind == "tensor" ? 0 : kind == "block" ? width : 1;
  const int64_t down = height == 0 ? 1 : pieces(x.rows, height);
  const Scales scales(call.matrix("out_scale"),
                      width == 0 ? 0 : Scales::layout_of(call, "out_scale"), down,
                      width == 0 ? 1 : pieces(x.columns, width));
  quantize_blocks(call, quantizer, x, out, scales, height, width);
}

}  // namespace fp8check::device
