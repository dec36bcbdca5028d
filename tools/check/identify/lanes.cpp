
#include <fmt/format.h>

#include "core/contract.h"
#include "core/mma_operands.h"
#include "core/plan.h"
#include "identify/samples.h"
#include "numerics/format_traits.h"

namespace fp8check {
namespace {

// Each of an instruction's 16 rows meets each k.
constexpr int64_t kRows = 16, kK = 128, kColumns = 64;

enum class LaneContent : uint8_t { accumulator, operands, scales };

int64_t k_of(int64_t row, int64_t k) { return (row / kRows + row % kRows * 9) % k; }

Case case_for(LaneContent part, Case made, const Shape& shape) {
  const auto [m, n, k] = std::tuple(shape[0], shape[1], shape[2]);
  Random random(1);
  const auto small = [&] {
    return random.sign() * random.between(4, 7) * pow2(random.between(-4, 2));
  };
  Tensor a(dtype_key(made, "a_dtype"), {m, k});
  Tensor b(dtype_key(made, "b_dtype"), {n, k});
  Tensor c(Dtype::f32, {m, n});
  for (int64_t i = 0; i < b.size(); ++i) b.set_value(i, small());
  for (int64_t i = 0; i < m && part != LaneContent::accumulator; ++i)
    a.set_value(i * k + k_of(i, k), small());
  for (int64_t i = 0; i < c.size() && part == LaneContent::accumulator; ++i)
    c.set_value(i, small());
  made.name = "lanes";
  made.tensors = {{"a", a}, {"b", b}, {"c", c}};
  for (const auto& [name, rows] : {std::pair("a_scale", m), {"b_scale", n}}) {
    if (!is_scaled(made)) break;
    Tensor scales(Dtype::e8m0, {rows, ceil_div(k, kMxBlock)});
    for (int64_t i = 0; i < scales.size(); ++i) {
      scales.set_value(i, pow2(part == LaneContent::scales ? random.between(-8, 8) : 0));
    }
    made.tensors[name] = scales;
  }
  return made;
}

double only_term(const MmaOperands& in, int64_t row, int64_t column) {
  const int64_t k = k_of(row, in.k);
  const auto factor = [&](const Tensor& codes, const Tensor* scales, int64_t i) {
    return codes.value(i * in.k + k) *
           (scales == nullptr ? 1 : scales->value(i * scales->shape().back() + k / kMxBlock));
  };
  return in.c.value(row * in.n + column) +
         factor(in.a, in.a_scale, row) * factor(in.b, in.b_scale, column);
}

}  // namespace

std::string misplaced_lanes(Subject& subject, const Case& contract, const Supports& supports) {
  const Shape shape = fit_shape({kRows * kK, kColumns, kK}, {"M", "N", "K"}, supports);
  for (const auto& [part, what] : {std::pair(LaneContent::accumulator, "c or the results"),
                                   {LaneContent::operands, "the operands or the results"},
                                   {LaneContent::scales, "the block scales"}}) {
    if (part == LaneContent::scales && !is_scaled(contract)) break;
    Case made = case_for(part, contract, shape);
    run_for_outputs(subject, made, supports);
    const MmaOperands in(made);
    const Tensor& out = made.tensors.at("out");
    for (int64_t i = 0; i < out.size(); ++i) {
      const double expected = only_term(in, i / in.n, i % in.n);
      if (out.value(i) == expected) continue;
      return fmt::format("{} are misplaced: row {}, column {}{} is {}, and not {}", what, i / in.n,
                         i % in.n,
                         part == LaneContent::accumulator
                             ? ""
                             : fmt::format(", with one product at k = {},", k_of(i / in.n, in.k)),
                         out.value(i), expected);
    }
  }
  return "";
}

}  // namespace fp8check
