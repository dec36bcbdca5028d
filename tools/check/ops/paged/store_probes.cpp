#include "ops/paged/store_probes.h"

#include <cmath>

#include "contract.h"
#include "format_traits.h"
#include "ops/attention/tensors.h"
#include "ops/paged/layout.h"
#include "paged_store.h"
#include "plan.h"

namespace fp8check {
namespace {

struct Setting {
  Dtype in, out;
  bool nan;
};

// A probe gives one scale, and then any number of values to store under it.
struct StoreProbe {
  std::string kind;
  float (*scale)(const Setting&, Random&);
  double (*value)(const Setting&, float scale, Random&);
};

float any_scale(const Setting& /*setting*/, Random& random) {
  const double mantissa = 1 + random.uniform();
  return static_cast<float>(mantissa * pow2(-random.between(2, 6)));
}

// Halfway between two neighbouring codes, or between the largest and overflow.
double midpoint(const Setting& setting, Random& random) {
  const double code = decode(setting.out, random.below(format_of(setting.out).largest_code + 1));
  return code + ulp_at(setting.out, code) / 2;
}

// One under which x / s and x * (1/s) give different codes for some x near a tie.
float telling_scale(const Setting& setting, Random& random) {
  float scale = 1;
  for (int attempt = 0; attempt < 1000; ++attempt) {
    const double tie = midpoint(setting, random);
    const auto x = static_cast<float>(round_to(setting.in, tie * any_scale(setting, random)));
    if (x > 0) scale = static_cast<float>(x / tie);
    if (nearest_code(setting.out, x / scale) != nearest_code(setting.out, x * (1 / scale))) break;
  }
  return scale;
}

const std::vector<StoreProbe>& all_probes() {
  static const std::vector<StoreProbe> probes{
      // Any finite code, so that a misplaced element shows.
      {"positions", any_scale,
       [](const Setting& setting, float scale, Random& random) {
         const double code =
             decode(setting.out, random.below(format_of(setting.out).largest_code + 1));
         return code * scale * random.sign();
       }},
      {"ties", telling_scale,
       [](const Setting& setting, float scale, Random& random) {
         const double x = round_to(setting.in, midpoint(setting, random) * scale);
         const double beside = x + random.between(-1, 1) * ulp_at(setting.in, x);
         return beside * random.sign();
       }},
      {"specials", any_scale,
       [](const Setting& setting, float scale, Random& random) {
         const double top = largest(setting.out) * scale;
         const std::array<double, 8> values{0,        ulp_at(setting.out, 0) * scale / 4,
                                            top,      top * 1.1,
                                            top * 3,  largest(setting.in),
                                            INFINITY, NAN};
         const double x = values[random.below(setting.nan ? 8 : 6)];
         const double sign = random.sign();
         return sign * (std::isfinite(x) ? std::min(x, largest(setting.in)) : x);
       }},
      {"realistic", any_scale,
       [](const Setting&, float /*scale*/, Random& random) { return random.normal(); }}};
  return probes;
}

// Each sequence fills shuffled blocks from somewhere inside its first. Some slots are skipped.
std::vector<int64_t> draw_slots(const Shape& shape, int64_t blocks, bool skips, Random& random) {
  const int64_t page = shape[4];
  const std::vector<int64_t> order = shuffled(blocks, random);
  std::vector<int64_t> slots;
  for (int64_t i = 0; i < shape[0]; ++i) {
    const int64_t first = i * (blocks / shape[0]) * page + random.below(page);
    for (int64_t at = first; at < first + shape[1]; ++at) {
      const bool skipped = skips && !slots.empty() && random.below(8) == 0;
      slots.push_back(skipped ? -1 : order[at / page] * page + at % page);
    }
  }
  return slots;
}

void fill(const StoreProbe& probe, const Shape& shape, int64_t turn, bool nan, Case& made,
          Random random) {
  const Setting setting{dtype_key(made, "x_dtype"), dtype_key(made, "cache_dtype"), nan};
  const int64_t batch = shape[0];
  const int64_t heads = shape[2];
  const int64_t blocks = batch * (ceil_div(shape[1], shape[4]) + 1) + 1;
  const bool skips = find_store_recipe(made.keys.at("recipe")).skips_negative_slots;
  made.tensors["slots"] =
      integer_tensor(Dtype::int64, {batch, shape[1]}, draw_slots(shape, blocks, skips, random));
  add_caches(made, {blocks, shape[4], heads, shape[3]}, setting.out, setting.out);

  const Granularity granularity = granularity_of(made, turn);
  for (const std::string name : {"k", "v"}) {
    Tensor& old = made.tensors[name + "_cache"];
    for (int64_t i = 0; i < old.size(); ++i) {
      old.set_code(i, nan ? random.below(256) : random.below(format_of(setting.out).largest_code));
    }
    std::vector<float> scales(batch * heads);
    for (float& scale : scales) scale = probe.scale(setting, random);
    made.tensors[name + "_scale"] = scale_tensor(scales, granularity, batch, heads);
    scales = read_scales(made, name + "_scale", batch, heads, heads);
    Tensor& x = made.tensors[name] = Tensor(setting.in, {batch, shape[1], heads, shape[3]});
    for (int64_t i = 0; i < x.size(); ++i) {
      const int64_t row = i / shape[3];
      x.set_value(
          i, probe.value(setting, scales[row / heads / shape[1] * heads + row % heads], random));
    }
  }
}

std::vector<Shape> shapes_for(Level level) {
  std::vector<Shape> shapes{
      {3, 37, 2, 128, 16}, {1, 1, 1, 64, 16}, {7, 1, 3, 192, 32}, {2, 130, 1, 256, 64}};
  if (level != Level::quick)
    shapes.insert(shapes.end(), {{1, 512, 8, 128, 16}, {48, 1, 4, 128, 64}});
  return shapes;
}

}  // namespace

std::vector<Probe> store_probes(const Plan& plan, const Names& dimensions) {
  if (plan.checkpoint)
    throw Error("paged-store takes no weights, so it has no use for a checkpoint");
  Supports supports = plan.supports;
  supports.dimensions["D"] = narrowed(supports.dimensions["D"], cache_multiple(plan.blank));
  for (const Shape& shape : plan.shapes) check_head_size(plan.blank, shape[3]);
  std::vector<Probe> probes;
  for (int round = 0; round < (plan.level == Level::thorough ? 10 : 1); ++round) {
    for (const Shape& wanted : plan.shapes.empty() ? shapes_for(plan.level) : plan.shapes) {
      const Shape shape = fit_shape(wanted, dimensions, supports);
      int64_t turn = 0;
      for (const StoreProbe& probe : all_probes()) {
        probes.push_back({probe.kind, shape,
                          [&probe, shape, turn, nan = supports.nan](Case& made, Random random) {
                            fill(probe, shape, turn, nan, made, random);
                          }});
        ++turn;
      }
    }
  }
  return probes;
}

}  // namespace fp8check
