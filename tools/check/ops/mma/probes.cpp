#include "ops/mma/probes.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "core/contract.h"
#include "core/mma_operands.h"
#include "core/plan.h"
#include "numerics/format_traits.h"
#include "ops/mma/designs.h"

namespace fp8check {
namespace {

// One value for an operand, or for c.
using Draw = double (*)(Dtype dtype, bool is_c, Random& random);

// Exact on any legal unit up to K = 1024, though c and the sum need all of its 14 bits.
double small_integer(Dtype /*dtype*/, bool is_c, Random& random) {
  return random.sign() * random.between(1, is_c ? 12000 : 3);
}

double bell_shaped(Dtype dtype, bool is_c, Random& random) {
  return random.normal() * (is_c ? 8 : 1) * (is_integer(dtype) ? 40 : 1);
}

// Exponents far apart, so that the unit's alignment decides the result.
double any_code(Dtype dtype, bool is_c, Random& random) {
  if (is_c && !is_integer(dtype)) return random.normal() * pow2(random.between(-20, 12));
  const uint64_t mask = (uint64_t{1} << format_of(dtype).bits) - 1;
  for (;;) {
    const double value = decode(dtype, random.bits() & mask);
    if (std::abs(value) < 0x1p40) return value;
  }
}

double special_or_small(Dtype dtype, bool is_c, Random& random) {
  const std::array<double, 6> specials{NAN, INFINITY, -INFINITY, 0.0, -0.0, decode(dtype, 1)};
  const size_t pick = random.below(400);
  return pick < specials.size() ? specials[pick] : small_integer(dtype, is_c, random);
}

void fill(Case& made, const Shape& shape, Draw draw, Random random) {
  find_operation("mma").add_inputs(made, shape);
  for (const std::string name : {"a", "b", "c"}) {
    Tensor& tensor = made.tensors.at(name);
    for (int64_t i = 0; i < tensor.size(); ++i) {
      tensor.set_value(i, draw(tensor.dtype(), name == "c", random));
    }
  }
  for (const char* name : {"a_scale", "b_scale"}) {
    if (!is_scaled(made)) continue;
    Tensor& scales = made.tensors.at(name);
    const int spread = draw == small_integer ? 0 : 4;
    for (int64_t i = 0; i < scales.size(); ++i) {
      scales.set_value(i, pow2(random.between(-spread, spread)));
    }
  }
}

using Fill = std::function<void(Case&, const Shape& mnk, Random)>;

// A shape with a batch gets each of its matrices filled on its own.
Probe probe_of(const std::string& kind, const Shape& shape, const Plan& plan, const Fill& fill) {
  Probe probe{kind, shape, [shape, fill](Case& made, Random random) {
                if (shape.size() == 3) return fill(made, shape, random);
                Case one = made;
                for (int64_t i = 0; i < shape[0]; ++i) {
                  fill(one, {shape.begin() + 1, shape.end()}, random.fork(i));
                  for (const auto& [name, matrix] : one.tensors) {
                    if (i == 0)
                      made.tensors[name] =
                          Tensor(matrix.dtype(), {shape[0], matrix.shape()[0], matrix.shape()[1]});
                    Tensor& all = made.tensors[name];
                    std::copy_n(matrix.data(), all.strides()[0], all.data() + i * all.strides()[0]);
                  }
                }
              }};
  if (shape.size() > 3 && plan.shapes.empty()) probe.optional = kBatchIsOptional;
  return probe;
}

Probes plain_probes(const Plan& plan, const Shape& shape) {
  Probes probes;
  for (const auto& [kind, draw] : {std::pair<const char*, Draw>("integers", small_integer),
                                   {"codes", any_code},
                                   {"realistic", bell_shaped},
                                   {"specials", special_or_small}}) {
    probes.push_back(
        probe_of(kind, shape, plan, [draw = draw](Case& made, const Shape& mnk, Random random) {
          fill(made, mnk, draw, random);
        }));
    probes.back().has_nan = draw == special_or_small;
  }
  return probes;
}

// The standard level has enough of them for `fp8check probe` to fit a unit and confirm it.
ProbeGroup design_group(const Plan& plan, const char* kind, Design design) {
  std::vector<Shape> shapes{{1024, 32, 128}};
  if (design == Design::sparse) shapes.insert(shapes.end(), {{1024, 32, 128}, {512, 32, 256}});
  if (plan.level == Level::quick) shapes = {{64, 16, 128}};
  const Fill fill = [design, nan = plan.supports.nan](Case& made, const Shape& mnk, Random random) {
    fill_design(made, mnk, design, nan, random);
  };
  return {[=](const Shape& shape) { return Probes{probe_of(kind, shape, plan, fill)}; },
          {{shapes}}};
}

}  // namespace

ProbeTable mma_probes(const Plan& plan) {
  ProbeGroup plain{[plan](const Shape& shape) { return plain_probes(plan, shape); },
                   {{{{64, 64, 32}, {16, 16, 128}, {1, 8, 16}, {67, 37, 200}}},
                    {{{128, 128, 64}, {32, 64, 1024}}, Level::standard}}};
  if (plan.takes_batches()) plain.lists.push_back({{{3, 19, 21, 72}}});
  if (is_integer(dtype_key(plan.blank, "a_dtype"))) return {{plain}};
  return {{plain, design_group(plan, "sparse", Design::sparse),
           design_group(plan, "crowded", Design::crowded),
           design_group(plan, "extremes", Design::extremes)}};
}

}  // namespace fp8check
