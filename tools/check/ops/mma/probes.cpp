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
  made.tensors = {{"a", Tensor(dtype_key(made, "a_dtype"), {shape[0], shape[2]})},
                  {"b", Tensor(dtype_key(made, "b_dtype"), {shape[1], shape[2]})},
                  {"c", Tensor(dtype_key(made, "out_dtype"), {shape[0], shape[1]})}};
  for (auto& [name, tensor] : made.tensors) {
    for (int64_t i = 0; i < tensor.size(); ++i) {
      tensor.set_value(i, draw(tensor.dtype(), name == "c", random));
    }
  }
  for (const int axis : {0, 1}) {
    if (!is_scaled(made)) continue;
    Tensor scales(Dtype::e8m0, {shape[axis], ceil_div(shape[2], kUnitScaleBlock)});
    const int spread = draw == small_integer ? 0 : 4;
    for (int64_t i = 0; i < scales.size(); ++i) {
      scales.set_value(i, pow2(random.between(-spread, spread)));
    }
    made.tensors[axis == 0 ? "a_scale" : "b_scale"] = scales;
  }
}

using Fill = std::function<void(Case&, const Shape& mnk, Random)>;

// A shape with a batch gets each of its matrices filled on its own.
Probe probe_of(const std::string& kind, const Shape& wanted, const Plan& plan, const Fill& fill) {
  const Shape shape = fit_shape(wanted, {"B", "M", "N", "K"}, plan.supports);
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
  if (shape.size() > 3 && plan.shapes.empty()) make_optional(probe, kBatchIsOptional);
  return probe;
}

// The standard level has enough of them for `fp8check probe` to fit a unit and confirm it.
std::vector<Shape> shapes_for(Design design, const Plan& plan) {
  if (!plan.shapes.empty()) return plan.shapes;
  if (plan.level == Level::quick) return {{64, 16, 128}};
  if (design == Design::sparse) return {{1024, 32, 128}, {1024, 32, 128}, {512, 32, 256}};
  return {{1024, 32, 128}};
}

void add_designs(const Plan& plan, std::vector<Probe>& probes) {
  for (const auto& [name, design] : {std::pair("sparse", Design::sparse),
                                     {"crowded", Design::crowded},
                                     {"extremes", Design::extremes}}) {
    for (const Shape& wanted : shapes_for(design, plan)) {
      probes.push_back(probe_of(
          name, wanted, plan,
          [design, nan = plan.supports.nan](Case& made, const Shape& shape, Random random) {
            fill_design(made, shape, design, nan, random);
          }));
    }
  }
}

}  // namespace

std::vector<Probe> mma_probes(const Plan& plan) {
  std::vector<Shape> shapes{{64, 64, 32}, {16, 16, 128}, {1, 8, 16}, {67, 37, 200}};
  if (plan.level != Level::quick) shapes.insert(shapes.end(), {{128, 128, 64}, {32, 64, 1024}});
  if (fit_shape({2}, {"B"}, plan.supports)[0] > 1) shapes.push_back({3, 19, 21, 72});
  if (!plan.shapes.empty()) shapes = plan.shapes;
  std::vector<std::pair<std::string, Draw>> kinds{
      {"integers", small_integer}, {"codes", any_code}, {"realistic", bell_shaped}};
  if (plan.supports.nan) kinds.emplace_back("specials", special_or_small);
  if (plan.checkpoint) throw Error("mma takes no --checkpoint, because it has no weights");

  std::vector<Probe> probes;
  for (int round = 0; round < (plan.level == Level::thorough ? 10 : 1); ++round) {
    for (const Shape& wanted : shapes) {
      for (const auto& kind : kinds) {
        probes.push_back(
            probe_of(kind.first, wanted, plan,
                     [draw = kind.second](Case& made, const Shape& shape, Random random) {
                       fill(made, shape, draw, random);
                     }));
      }
    }
    if (!is_integer(dtype_key(plan.blank, "a_dtype"))) add_designs(plan, probes);
  }
  return probes;
}

}  // namespace fp8check
