#include "ops/convert/probes.h"

#include <cmath>
#include <map>
#include <numeric>

#include "core/contract.h"
#include "core/plan.h"
#include "numerics/format_traits.h"
#include "ops/quant/probes.h"
#include "ops/quant/probes/patterns.h"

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

int64_t elements_in(const Shape& shape) {
  return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies());
}

class Planner {
 public:
  Planner(const Plan& plan, bool with_scale)
      : supports_(plan.supports),
        from_(dtype_key(plan.blank, "x_dtype")),
        to_(dtype_key(plan.blank, "out_dtype")),
        with_scale_(with_scale) {
    Codes codes = from_ == Dtype::f32 ? around_ties(to_) : all_codes(from_);
    if (!supports_.nan) {
      std::erase_if(codes, [&](uint32_t code) { return !std::isfinite(decode(from_, code)); });
    }
    // Shuffled, so that each lane and each part of the list sees all sorts.
    Random random(0);
    for (int64_t i = std::ssize(codes); i > 1; --i) std::swap(codes[i - 1], codes[random.below(i)]);
    std::map<std::tuple<Task, bool, bool>, Codes> by_task;
    for (const uint32_t code : codes) {
      const double x = decode(from_, code);
      const bool subnormal = std::abs(x) < pow2(std::max(format_of(from_).min_exponent(),
                                                         format_of(to_).min_exponent()));
      by_task[{task_of(to_, x), subnormal, std::signbit(x)}].push_back(code);
    }
    for (auto& entry : by_task) tasks_->push_back(std::move(entry.second));
    codes_ = std::make_shared<const Codes>(std::move(codes));
  }

  // As many cases as hold the whole list, up to `most`.
  void add_codes(const Shape& wanted, int64_t most) {
    const Shape shape = fitted(wanted);
    const int64_t size = elements_in(shape);
    for (int64_t i = 0; i < std::min(ceil_div(std::ssize(*codes_), size), most); ++i) {
      add(from_ == Dtype::f32 ? "ties" : "codes", shape,
          [codes = codes_, first = i * size](Tensor& x, Random) {
            for (int64_t j = 0; j < x.size(); ++j)
              x.set_code(j, (*codes)[(first + j) % codes->size()]);
          });
    }
  }

  // Enough rows for the list, and for each code to meet several lanes.
  void add_all_codes() {
    add_codes({std::max<int64_t>(ceil_div(std::ssize(*codes_), 257), 33), 257}, INT32_MAX);
  }

  // Each element meets each task, normal and subnormal, in both signs. In a large shape, each row
  // and column does.
  void add_lanes(const Shape& wanted) {
    const Shape shape = fitted(wanted);
    const int64_t cases = std::min(ceil_div(1 << 22, elements_in(shape)), std::ssize(*tasks_));
    for (int64_t turn = 0; turn < cases; ++turn) {
      add("lanes", shape, [tasks = tasks_, turn](Tensor& x, Random random) {
        const int64_t columns = x.shape().back();
        for (int64_t i = 0; i < x.size(); ++i) {
          const Codes& codes = (*tasks)[(turn + i / columns + i % columns) % std::ssize(*tasks)];
          x.set_code(i, codes[random.below(std::ssize(codes))]);
        }
      });
    }
  }

  // A kernel for matrices alone may refuse these.
  void add_batches() {
    if (fitted({2, 1, 1})[0] == 1) return;
    const size_t before = probes_.size();
    // If B and M had no common factor, a wrong index could still reach every matrix once.
    for (const Shape& shape : {Shape{3, 5, 77}, {2, 33, 128}, {17, 1, 6}, {4, 6, 40}}) {
      add_codes(shape, 1);
    }
    for (size_t i = before; i < probes_.size(); ++i) make_optional(probes_[i], kBatchIsOptional);
  }

  void add_random(const Shape& wanted) {
    const Shape shape = fitted(wanted);
    add("bits", shape, [finite = !supports_.nan](Tensor& x, Random random) {
      for (int64_t i = 0; i < x.size(); ++i) {
        x.set_code(i, random.bits());
        if (finite && !std::isfinite(x.value(i))) x.set_value(i, 1);
      }
    });
    add("realistic", shape, [](Tensor& x, Random random) {
      const int64_t columns = x.shape().back();
      const Tensor values = realistic_input(Dtype::f32, {x.size() / columns, columns}, random);
      for (int64_t i = 0; i < x.size(); ++i) {
        const double value = x.dtype() == Dtype::e8m0 ? std::abs(values.value(i)) : values.value(i);
        x.set_code(i, encode(x.dtype(), value, Rounding::nearest_even, Overflow::saturate));
      }
    });
  }

  std::vector<Probe> finish() { return std::move(probes_); }

 private:
  [[nodiscard]] Shape fitted(const Shape& shape) const {
    return fit_shape(shape, {"B", "M", "K"}, supports_);
  }

  void add(const char* kind, const Shape& shape, std::function<void(Tensor&, Random)> fill) {
    probes_.push_back({kind, shape,
                       [from = from_, with_scale = with_scale_, shape, fill = std::move(fill)](
                           Case& made, Random random) {
                         fill(made.tensors["x"] = Tensor(from, shape), random.fork(0));
                         if (!with_scale) return;
                         Shape blocks = shape;
                         for (const int back : {1, 2})
                           blocks.end()[-back] = ceil_div(shape.end()[-back], 128);
                         Tensor& scale = made.tensors["scale"] = Tensor(Dtype::f32, blocks);
                         for (int64_t i = 0; i < scale.size(); ++i) {
                           scale.set_value(i,
                                           (1 + random.uniform()) * pow2(random.between(-14, 0)));
                         }
                       }});
  }

  Supports supports_;
  Dtype from_, to_;
  bool with_scale_;
  std::shared_ptr<const Codes> codes_;
  std::shared_ptr<std::vector<Codes>> tasks_ = std::make_shared<std::vector<Codes>>();
  std::vector<Probe> probes_;
};

}  // namespace

std::vector<Probe> convert_probes(const Plan& plan, bool with_scale) {
  if (plan.checkpoint) throw Error("convert takes no checkpoint");
  Planner planner(plan, with_scale);
  for (const Shape& shape : plan.shapes) {
    planner.add_codes(shape, 512);
    planner.add_lanes(shape);
  }
  if (plan.shapes.empty()) {
    planner.add_all_codes();
    planner.add_lanes({17, 135});
    planner.add_batches();
    for (const Shape& shape :
         {Shape{1, 1}, {3, 13}, {128, 128}, {1, 18433}, {2, 18433}, {1027, 16}})
      planner.add_codes(shape, 1);
  }
  const std::vector<Shape> own{plan.level == Level::quick ? Shape{33, 200} : Shape{130, 7168}};
  for (int round = 0; round < (plan.level == Level::thorough ? 12 : 1); ++round) {
    for (const Shape& shape : plan.shapes.empty() ? own : plan.shapes) planner.add_random(shape);
  }
  return planner.finish();
}

}  // namespace fp8check
