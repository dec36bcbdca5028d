// Which probes a cast gets.
#include "ops/quant/probes.h"

#include <numeric>

#include "core/covering_probes.h"
#include "core/random_data.h"
#include "core/tensors.h"
#include "ops/convert/operation.h"

namespace fp8check {
namespace {

using Codes = std::vector<uint32_t>;

// Of f32: in both signs, each code of `to`, each tie and values beside it, and the ends of f32.
Codes around_ties(Dtype to) {
  Codes magnitudes{1,          0x7FFFFF,   0x800000,   0x7F7FFFFF,
                   0x7F800000, 0x7F800001, 0x7FC00000, 0x7FFFFFFF};
  for (uint32_t field = 1; field < 255; ++field) magnitudes.push_back(field << 23);
  uint32_t code = 0;
  for (const double tie : to == Dtype::f32 ? std::vector<double>{} : midpoints(to)) {
    const uint32_t bits = nearest_code(Dtype::f32, tie);
    magnitudes.insert(magnitudes.end(),
                      {nearest_code(Dtype::f32, decode(to, code++)), bits - 1, bits, bits + 1});
    // Each lower bit decides a tie alone: of every FP8 tie, and of some 16-bit ones.
    const int below = 22 - format_of(to).fraction_bits;
    for (int bit = 1; bit < below; ++bit) {
      if (is_fp8(to) || static_cast<int>(code / 2 % 16) == bit)
        magnitudes.push_back(bits + (1U << bit));
    }
  }
  Codes codes;
  for (const uint32_t magnitude : magnitudes)
    codes.insert(codes.end(), {magnitude, magnitude | 1U << 31});
  return codes;
}

// Every code of an 8- or 16-bit format.
Codes all_codes(Dtype from) {
  Codes codes(size_t{1} << format_of(from).bits);
  std::iota(codes.begin(), codes.end(), 0);
  return codes;
}

// What a cast must do with a value. A kernel may do each by other code in each lane.
enum class Task : uint8_t {
  nan,
  infinity,
  overflow,
  zero,
  underflow,
  tie_down,
  tie_up,
  over_tie,
  under_tie,
  plain
};

Task task_of(Dtype to, double x) {
  using enum Task;
  x = std::abs(x);
  if (!std::isfinite(x)) return std::isnan(x) ? nan : infinity;
  const uint32_t code = nearest_code(to, x);
  if (!std::isfinite(decode(to, code))) return overflow;
  if (x == 0) return zero;
  const auto moves = [&](double share) { return nearest_code(to, x * (1 + share)) != code; };
  if (moves(0x1p-40)) return tie_down;
  if (moves(-0x1p-40)) return tie_up;
  if (moves(-0x1p-22)) return over_tie;
  return moves(0x1p-22) ? under_tie : code == 0 ? underflow : plain;
}

// The codes that are cast, as one list and by task.
struct CodeLists {
  explicit CodeLists(const Plan& plan) {
    const Dtype from = dtype_key(plan.blank, "x_dtype");
    const Dtype to = dtype_key(plan.blank, "out_dtype");
    all = from == Dtype::f32 ? around_ties(to) : all_codes(from);
    if (!plan.supports.nan) {
      std::erase_if(all, [&](uint32_t code) { return !std::isfinite(decode(from, code)); });
    }
    // Shuffled, so that each lane and each part of the list sees all sorts.
    Random random(0);
    for (int64_t i = std::ssize(all); i > 1; --i) std::swap(all[i - 1], all[random.below(i)]);
    const double least_normal =
        pow2(std::max(format_of(from).min_exponent(), format_of(to).min_exponent()));
    std::map<std::tuple<Task, bool, bool>, Codes> sorted;
    for (const uint32_t code : all) {
      const double x = decode(from, code);
      sorted[{task_of(to, x), std::abs(x) < least_normal, std::signbit(x)}].push_back(code);
    }
    for (auto& entry : sorted) by_task.push_back(std::move(entry.second));
    kind = from == Dtype::f32 ? "ties" : "codes";
  }

  Codes all;
  std::vector<Codes> by_task;
  const char* kind;  // of the probe that goes through `all`
};
using SharedLists = std::shared_ptr<const CodeLists>;

Probe probe_of_x(const char* kind, const Shape& shape, std::function<void(Tensor&, Random)> fill) {
  return {kind, shape, [shape, fill = std::move(fill)](Case& made, Random random) {
            fill(made.tensors["x"] = Tensor(dtype_key(made, "x_dtype"), shape), random.fork(0));
            if (!flag_key(made, "with_scale")) return;
            Shape blocks = shape;
            for (const int back : {1, 2}) blocks.end()[-back] = ceil_div(shape.end()[-back], 128);
            Tensor& scale = made.tensors["scale"] = Tensor(Dtype::f32, blocks);
            for (int64_t i = 0; i < scale.size(); ++i) {
              // Some are the least normal f32, or the greatest that can be doubled.
              const int exponent = one_of(random, {random.between(-14, 0), -76, -126, 126});
              scale.set_value(i, (1 + random.uniform() / 2) * pow2(exponent));
            }
          }};
}

// As many cases as hold the whole list, up to `most`.
Probes code_probes(const SharedLists& lists, const Shape& shape, int64_t most) {
  const int64_t size = elements_in(shape);
  Probes probes;
  for (int64_t i = 0; i < std::min(ceil_div(std::ssize(lists->all), size), most); ++i) {
    probes.push_back(probe_of_x(lists->kind, shape, [lists, first = i * size](Tensor& x, Random) {
      for (int64_t j = 0; j < x.size(); ++j)
        x.set_code(j, lists->all[(first + j) % lists->all.size()]);
    }));
  }
  return probes;
}

// Each element meets each task, normal and subnormal, in both signs. In a large shape, each row
// and column does.
Probes lane_probes(const SharedLists& lists, const Shape& shape) {
  const int64_t tasks = std::ssize(lists->by_task);
  Probes probes;
  for (int64_t first = 0; first < std::min(ceil_div(1 << 22, elements_in(shape)), tasks); ++first) {
    probes.push_back(probe_of_x("lanes", shape, [lists, tasks, first](Tensor& x, Random random) {
      const int64_t columns = x.shape().back();
      for (int64_t i = 0; i < x.size(); ++i) {
        x.set_code(i, one_of(random, lists->by_task[(first + i / columns + i % columns) % tasks]));
      }
    }));
  }
  return probes;
}

Probes random_probes(const Shape& shape, bool nan) {
  return {probe_of_x("bits", shape,
                     [nan](Tensor& x, Random random) {
                       for (int64_t i = 0; i < x.size(); ++i) {
                         x.set_code(i, random.bits());
                         if (!nan && !std::isfinite(x.value(i))) x.set_value(i, 1);
                       }
                     }),
          probe_of_x("realistic", shape, [](Tensor& x, Random random) {
            const int64_t columns = x.shape().back();
            const Tensor values = random_matrix(x.size() / columns, columns, 1, 20, random);
            for (int64_t i = 0; i < x.size(); ++i) {
              const double value =
                  x.dtype() == Dtype::e8m0 ? std::abs(values.value(i)) : values.value(i);
              x.set_code(i, encode(x.dtype(), value, Rounding::nearest_even, Overflow::saturate));
            }
          })};
}

}  // namespace

ProbeTable convert_probes(const Plan& plan) {
  const auto lists = std::make_shared<const CodeLists>(plan);
  const bool chosen = !plan.shapes.empty();
  // Enough rows for the list, and for each code to meet several lanes.
  const Shape for_all{std::max<int64_t>(ceil_div(std::ssize(lists->all), 257), 33), 257};
  const auto every_code = [=](const Shape& shape) {
    Probes probes = code_probes(lists, shape, chosen ? 512 : INT32_MAX);
    if (chosen) extend(probes, lane_probes(lists, shape));
    return probes;
  };
  const ProbeGroup codes{.at = every_code, .lists = {{{for_all}}}, .rounds = 1};
  const ProbeGroup lanes{std::bind_front(lane_probes, lists), {{{{17, 135}}}}, false, 1};
  // A kernel for matrices alone may refuse a batch.
  const auto one_case = [=](const Shape& shape) {
    Probes probes = code_probes(lists, shape, 1);
    if (shape.size() > 2) probes.front().optional = kBatchIsOptional;
    return probes;
  };
  ProbeGroup edges{.at = one_case,
                   .lists = {{{{1, 1}, {3, 13}, {128, 128}, {1, 18433}, {2, 18433}, {1027, 16}}}},
                   .at_user_shapes = false,
                   .rounds = 1};
  // If B and M had no common factor, a wrong index could still reach every matrix once.
  const ShapeList batches{{{3, 5, 77}, {2, 33, 128}, {17, 1, 6}, {4, 6, 40}}};
  if (plan.takes_batches()) edges.lists.insert(edges.lists.begin(), batches);
  const ProbeGroup random{
      .at = [nan = plan.supports.nan](const Shape& shape) { return random_probes(shape, nan); },
      .lists = {{{plan.level == Level::quick ? Shape{33, 200} : Shape{130, 7168}}}},
      .rounds = 12};
  const auto at_any_shape = [=, nan = plan.supports.nan](Shape shape) {
    if (shape.size() > 2 && shape.front() == 1) shape.erase(shape.begin());
    Probes probes = code_probes(lists, shape, 1);
    if (elements_in(shape) >= std::ssize(lists->by_task)) extend(probes, lane_probes(lists, shape));
    extend(probes, random_probes(shape, nan));
    for (Probe& probe : probes) probe.optional = shape.size() > 2 ? kBatchIsOptional : "";
    return probes;
  };
  return {{codes, lanes, edges, random},
          {},
          {.at = at_any_shape,
           .ordinary = {{"B", {.max = 1}}, {"M", {.min = 2}}, {"K", {128, 128}}},
           .exempt = {{{{kPastGridLimit, 128}}}},
           .batched = plan.takes_batches()}};
}

}  // namespace fp8check
