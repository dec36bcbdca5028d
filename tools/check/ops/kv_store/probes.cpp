// The probes of `paged-store`, and the shapes that they run at.
#include <algorithm>
#include <cmath>

#include "core/pool.h"
#include "core/random_data.h"
#include "core/tensors.h"
#include "ops/kv_store/operation.h"

namespace fp8check {
namespace {

struct StoreFormats {
  Dtype in, out;
  bool nan;  // whether the kernel takes NaN and Inf
};

// A probe gives a scale, and then any number of values to store under it.
struct StoreProbe {
  std::string kind;
  float (*scale)(const StoreFormats&, Random&);
  double (*value)(const StoreFormats&, float scale, int64_t number, Random&);
  // The elements that are stored take every `number` below this. Only if it is 1 are values random.
  int64_t count = 1;
};

constexpr int64_t kMagnitudes = 128;      // no format has more
constexpr int64_t kMostStorePasses = 12;  // enough for one token of 64 elements

float any_scale(const StoreFormats& /*formats*/, Random& random) {
  const double mantissa = 1 + random.uniform();
  return static_cast<float>(mantissa * pow2(-random.between(2, 6)));
}

// Every finite code in turn, as a magnitude.
double magnitude(const StoreFormats& formats, int64_t number) {
  return decode(formats.out, number % kMagnitudes % (format_of(formats.out).largest_code + 1));
}

// Halfway between that code and the next, or between the largest and overflow.
double midpoint(const StoreFormats& formats, int64_t number) {
  const double code = magnitude(formats, number);
  return code + ulp_at(formats.out, code) / 2;
}

double sign_of(int64_t number) { return number / kMagnitudes % 2 == 0 ? 1 : -1; }

// The x that is nearest to each tie, and its two neighbours, with either sign.
double near_a_tie(const StoreFormats& formats, float scale, int64_t number, Random& /*random*/) {
  const uint32_t code = nearest_code(formats.in, midpoint(formats, number) * scale);
  return sign_of(number) * decode(formats.in, std::max(code, 1U) + number / (2 * kMagnitudes) - 1);
}

// One under which x / s and x * (1/s) give different codes for some x near a tie.
float discriminating_scale(const StoreFormats& formats, Random& random) {
  float scale = 1;
  for (int attempt = 0; attempt < 1000; ++attempt) {
    const double tie = midpoint(formats, random.below(kMagnitudes));
    const auto x = static_cast<float>(round_to(formats.in, tie * any_scale(formats, random)));
    if (x > 0) scale = static_cast<float>(x / tie);
    if (nearest_code(formats.out, x / scale) != nearest_code(formats.out, x * (1 / scale))) break;
  }
  return scale;
}

// Within a few binades of 2^kExponent. Both it and its reciprocal are normal.
template <int kExponent>
float extreme_scale(const StoreFormats& /*formats*/, Random& random) {
  const double mantissa = 1 + 0.99 * random.uniform();
  return static_cast<float>(mantissa * pow2(kExponent + random.between(0, 3)));
}

// Mostly a value that the scale takes to a code, as far as x's format holds it as a normal number.
// The rest are zero or of ordinary size, so their quotients overflow or underflow.
double under_an_extreme_scale(const StoreFormats& formats, float scale, int64_t /*number*/,
                              Random& random) {
  const double sign = random.sign();
  const double x = random.below(8) == 0 ? random.between(0, 40)
                                        : magnitude(formats, random.below(kMagnitudes)) * scale;
  const bool is_normal = x >= pow2(format_of(formats.in).min_exponent());
  return is_normal ? sign * std::min(x, largest(formats.in)) : 0;
}

const std::vector<StoreProbe>& all_probes() {
  static const std::vector<StoreProbe> probes{
      {"positions", any_scale,
       [](const StoreFormats& formats, float scale, int64_t number, Random&) {
         return sign_of(number) * magnitude(formats, number) * scale;
       },
       2 * kMagnitudes},
      {"exact-ties",
       [](const StoreFormats&, Random& random) {
         return static_cast<float>(pow2(-random.between(1, 4)));
       },
       near_a_tie, 6 * kMagnitudes},
      {"ties", discriminating_scale, near_a_tie, 6 * kMagnitudes},
      {"specials", any_scale,
       [](const StoreFormats& formats, float scale, int64_t number, Random&) {
         const double top = largest(formats.out) * scale;
         const std::array<double, 8> values{0,        ulp_at(formats.out, 0) * scale / 4,
                                            top,      top * 1.1,
                                            top * 3,  largest(formats.in),
                                            INFINITY, NAN};
         const double x = values[number / 2 % (formats.nan ? 8 : 6)];
         const double sign = number % 2 == 0 ? 1 : -1;
         return sign * (std::isfinite(x) ? std::min(x, largest(formats.in)) : x);
       },
       16},
      {"realistic", any_scale,
       [](const StoreFormats&, float, int64_t, Random& random) { return random.normal(); }},
      {"extreme-scales", extreme_scale<-126>, under_an_extreme_scale},
      {"extreme-scales", extreme_scale<122>, under_an_extreme_scale}};
  return probes;
}

// Each sequence fills shuffled blocks from somewhere inside its first. Some slots are skipped, but
// never two in a row.
std::vector<int64_t> draw_slots(const Shape& shape, int64_t blocks, bool skips, Random& random) {
  const int64_t page = shape[4];
  const std::vector<int64_t> order = shuffled(blocks, random);
  std::vector<int64_t> slots;
  for (int64_t i = 0; i < shape[0]; ++i) {
    const int64_t first = i * (blocks / shape[0]) * page + random.below(page);
    for (int64_t at = first; at < first + shape[1]; ++at) {
      const bool skipped = skips && !slots.empty() && random.below(8) == 0 && slots.back() >= 0;
      slots.push_back(skipped ? -1 : order[at / page] * page + at % page);
    }
  }
  return slots;
}

// The elements that any case of this shape stores, in each cache.
int64_t least_stored(const Shape& shape) {
  return ceil_div(shape[0] * shape[1], 2) * shape[2] * shape[3];
}

// Each element that is stored takes the next number of a shuffled order, from `next` on.
void fill_tokens(const StoreProbe& probe, const StoreFormats& formats,
                 const std::vector<int64_t>& slots, const std::vector<float>& scales,
                 std::vector<int64_t> order, int64_t next, Tensor& x, Random& random) {
  constexpr int64_t kUnknown = -1;
  const int64_t length = x.shape()[1], heads = x.shape()[2], size = x.shape()[3];
  std::vector<int64_t> codes;  // of each head and number, under one sequence's scales
  for (int64_t token = 0, i = 0; token < std::ssize(slots); ++token) {
    if (token % length == 0) codes.assign(heads * probe.count, kUnknown);
    const float* own_scales = &scales[token / length * heads];
    for (int64_t head = 0; head < heads; ++head) {
      for (const int64_t end = i + size; i < end; ++i) {
        const int64_t number = order[slots[token] >= 0 ? next++ : i % probe.count];
        int64_t& code = codes[head * probe.count + number];
        if (code == kUnknown || probe.count == 1)
          code = nearest_code(formats.in, probe.value(formats, own_scales[head], number, random));
        x.set_code(i, code);
        if (next < probe.count) continue;
        if (probe.count > 1) order = shuffled(probe.count, random);
        next = 0;
      }
    }
  }
}

void fill(const StoreProbe& probe, const Shape& shape, int64_t case_number, int64_t pass, bool nan,
          Case& made, Random random) {
  const StoreFormats formats{dtype_key(made, "x_dtype"), dtype_key(made, "cache_dtype"), nan};
  const int64_t batch = shape[0];
  const int64_t heads = shape[2];
  const int64_t blocks = batch * (ceil_div(shape[1], shape[4]) + 1) + 1;
  const bool skips = store_recipe(made).skips_negative_slots;
  const std::vector<int64_t> slots = draw_slots(shape, blocks, skips, random);
  made.tensors["slots"] = tensor_from(Dtype::int64, {batch, shape[1]}, slots);

  const Granularity granularity = granularity_of(made, case_number);
  for (const std::string name : {"k", "v"}) {
    add_cache(made, name, formats.out, {blocks, shape[4], heads, shape[3]});
    Tensor& old = made.tensors[name + "_cache"];
    const int64_t codes = nan ? 256 : format_of(formats.out).largest_code;
    std::generate_n(old.data(), old.size(),
                    [&] { return static_cast<std::byte>(random.below(codes)); });
    std::vector<float> scales(batch * heads);
    for (float& scale : scales) scale = probe.scale(formats, random);
    made.tensors[name + "_scale"] = scale_tensor(scales, granularity, batch, heads);
    scales = read_scales(made, name + "_scale", batch, heads);
    Tensor& x = made.tensors[name] = Tensor(formats.in, {batch, shape[1], heads, shape[3]});
    Random common(name == "k" ? 0 : 1);  // every pass takes up the same first order
    fill_tokens(probe, formats, slots, scales, shuffled(probe.count, common),
                pass * least_stored(shape), x, random);
  }
}

Probes store_probes_at(const Shape& shape, bool nan) {
  Probes probes;
  for (const StoreProbe& probe : all_probes()) {
    const int64_t passes = std::min(ceil_div(probe.count, least_stored(shape)), kMostStorePasses);
    for (int64_t pass = 0; pass < passes; ++pass) {
      probes.push_back(
          {probe.kind, shape, std::bind_front(fill, probe, shape, std::ssize(probes), pass, nan)});
    }
  }
  return probes;
}

}  // namespace

// Shapes are B, S, Hkv, D, Page.
ProbeTable store_probes(const Plan& plan) {
  // clang-format off
  const std::vector<ShapeList> lists{
      {{{3, 37, 2, 128, 16}, {1, 1, 1, 64, 16}, {7, 1, 3, 192, 32}, {2, 130, 1, 256, 64},
        {1, 9, 2, 80, 16}}},
      {{{1, 512, 8, 128, 16}, {48, 1, 4, 128, 64}}, Level::standard}};
  // Decode and prefill with the KV heads of Qwen3 and DeepSeek models, and over 65,535 blocks.
  const std::vector<ShapeList> exempt{
      {{{48, 1, 4, 128, 16}, {1, 512, 4, 128, 16}, {48, 1, 8, 128, 16}, {12, 1, 128, 192, 16},
        {1, 130, 128, 192, 64}, {48, 1, 1, 512, 64}, {1, 512, 1, 512, 64}, {48, 1, 1, 576, 64},
        {1, 512, 1, 576, 64}, {5, 16384, 1, 64, 16}, {256, 3, 128, 64, 4}}}};
  // A kernel has to copy the whole pool to its output, so there are few of these.
  const std::vector<ShapeList> pools{
      {{{12, 1, 1, 64, 16}, {4, 130, 1, 64, 16}, {12, 1, 1, 64, 64}}, Level::standard, {kBlockIdsProbe}},
      {{{12, 1, 2, 128, 16}, {4, 130, 2, 128, 16}, {4, 300, 1, 128, 256}}, Level::standard,
       {kPool2GbProbe}},
      {{{12, 1, 2, 128, 16}, {4, 300, 1, 128, 256}}, Level::thorough, {kPool4GbProbe}}};
  // clang-format on
  const auto at = [nan = plan.supports.nan](const Shape& shape) {
    return store_probes_at(shape, nan);
  };
  // A cache has up to two pages for each sequence beside those that its tokens fill.
  Covering covering{.lead = {"positions"},
                    .intermediates = {{"B", 2 * Axis("Page"), "Hkv", "D"}},
                    .exempt = exempt,
                    .thorough_cap = 0x1p27};
  cover_heads_and_pages(plan, at, covering);
  add_pool_probes(plan, pools, covering);
  return {.groups = {{at, lists}}, .covering = covering};
}

}  // namespace fp8check
