#include "ops/quant/non_finite.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "numerics/format_traits.h"

namespace fp8check {
namespace {

// The index of the first code that is NaN or Inf, or else the number of codes.
int64_t first_non_finite(const Tensor& codes) {
  std::array<bool, 256> is_finite{};
  for (size_t code = 0; code < is_finite.size(); ++code) {
    is_finite[code] = std::isfinite(decode(codes.dtype(), code));
  }
  const auto* bytes = reinterpret_cast<const uint8_t*>(codes.data());
  const auto finite = [&](uint8_t code) { return is_finite[code]; };
  return std::find_if_not(bytes, bytes + codes.size(), finite) - bytes;
}

double scale_at(const QuantOutputs& outputs, int64_t index) {
  return outputs.given ? *outputs.given : outputs.scales.value(outputs.blocks.block_of(index));
}

bool has_reciprocal(double scale) {
  return std::isfinite(scale) && std::isfinite(1.0F / static_cast<float>(scale));
}

std::string origin_at(const QuantOutputs& outputs, int64_t index) {
  const Dtype out = outputs.codes.dtype();
  const double x = outputs.input(index);
  const double scale = scale_at(outputs, index);
  const std::string cause =
      !std::isfinite(x)        ? fmt::format("because x is {} there", x)
      : !has_reciprocal(scale) ? fmt::format("because its block's scale is {:g}", scale)
      : std::abs(x / scale) > largest(out)
          ? fmt::format("because x/scale, {:g}, overflows {}", x / scale, name_of(out))
          : fmt::format("inside the kernel: x is {:g}, and its scale {:g}", x, scale);
  return fmt::format("the first NaN or Inf, out[{},{}], arose {}", index / outputs.blocks.columns,
                     index % outputs.blocks.columns, cause);
}

// A static scale is an input too, and nothing can be divided by zero. Under one, each element
// stands alone.
bool has_finite_inputs(const QuantOutputs& outputs, int64_t index) {
  if (outputs.given) {
    return std::isfinite(outputs.input(index)) && std::isfinite(*outputs.given) &&
           *outputs.given != 0;
  }
  const Amax& amax = outputs.amaxes[outputs.blocks.block_of(index)];
  return !amax.nan && std::isfinite(amax.value);
}

}  // namespace

bool has_non_finite(const Tensor& codes) { return first_non_finite(codes) < codes.size(); }

std::string origin_of_non_finite(const QuantOutputs& outputs) {
  const int64_t first = first_non_finite(outputs.codes);
  return first == outputs.codes.size() ? "" : origin_at(outputs, first);
}

std::optional<Verdict> finite_input_failure(const QuantOutputs& outputs,
                                            const std::function<Names()>& recipes) {
  const Tensor& codes = outputs.codes;
  const double most = largest(codes.dtype());
  Comparison comparison("out", codes);
  std::optional<int64_t> first;
  for (int64_t i = first_non_finite(codes); i < codes.size(); ++i) {
    if (std::isfinite(codes.value(i)) || !has_finite_inputs(outputs, i)) continue;
    if (!first) first = i;
    const double x = outputs.input(i);
    const double saturated = x == 0 ? x : std::clamp(x / scale_at(outputs, i), -most, most);
    comparison.add(i, {nearest_code(codes.dtype(), saturated)});
  }
  if (!first) return std::nullopt;
  comparison.add_matches(codes.size() + outputs.scales.size() - comparison.wrong());
  Verdict verdict = comparison.verdict(Method::exact);
  const bool unguarded =
      !outputs.given && !std::isnormal(static_cast<float>(scale_at(outputs, *first)));
  add_fault(verdict, unguarded ? FaultKind::unguarded_amax : FaultKind::no_saturate,
            "finite input gave NaN or Inf, which only a declared recipe can allow");
  verdict.notes.push_back(origin_at(outputs, *first));
  verdict.notes.push_back(fmt::format("if that is meant, declare it: this case follows recipe={}",
                                      fmt::join(recipes(), " or recipe=")));
  return verdict;
}

}  // namespace fp8check
