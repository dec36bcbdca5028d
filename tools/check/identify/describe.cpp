// A ParametricUnit in words.
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <array>
#include <bit>

#include "identify/parameters.h"

namespace fp8check {
namespace {

using Stage = ParametricUnit::Stage;
using Subnormal = ParametricUnit::Subnormal;

const char* verb_of(Rounding rounding) {
  switch (rounding) {
    case Rounding::toward_zero:
      return "truncated toward zero";
    case Rounding::down:
      return "floored";
    case Rounding::up:
      return "rounded up";
    case Rounding::nearest_away:
      return "rounded to nearest, ties away from zero,";
    case Rounding::nearest_even:
      break;
  }
  return "rounded to nearest even";
}

// How `mask` divides the positions that `within` numbers.
std::string division(int mask, int within) {
  const int rest = within & ~mask;
  if (std::has_single_bit(rest + 1U)) return "of consecutive k";
  if (std::has_single_bit(mask + 1U)) return fmt::format("by k mod {}", mask + 1);
  std::vector<int> bits;
  for (int bit = 0; mask >> bit != 0; ++bit) {
    if ((mask >> bit & 1) != 0) bits.push_back(bit);
  }
  return fmt::format("by bit{} {} of k", bits.size() > 1 ? "s" : "", fmt::join(bits, ", "));
}

void describe_layout(const ParametricUnit& unit, Names& lines) {
  const int step = products_per_step(unit);
  const int groups = groups_per_step(unit);
  lines.push_back(fmt::format("A step adds {} products to c.", step));
  if (step < unit.length) {
    lines.push_back(fmt::format("Each {} products make {} steps {}.", unit.length,
                                unit.length / step, division(unit.step_mask, unit.length - 1)));
  }
  if (unit.adds_c_last) {
    lines.push_back(fmt::format(
        "Each {} products start from zero, and an IEEE addition then brings the real c in.",
        unit.length));
  }
  if (groups > 1) {
    lines.push_back(fmt::format("A step has {} groups of {}, {}.", groups, step / groups,
                                division(unit.group_mask, (unit.length - 1) & ~unit.step_mask)));
  }
}

void describe_cuts(const ParametricUnit& unit, Names& lines) {
  const auto cut = [&](const char* what, ParametricUnit::Cut how, const std::string& top) {
    if (how.bits == ParametricUnit::kAll) return;
    lines.push_back(
        fmt::format("{} is {} to {} bits below {}.", what, verb_of(how.rounding), how.bits, top));
  };
  const auto and_c = [&](Stage stage) { return unit.c_enters <= stage ? " and c" : ""; };
  const bool grouped = groups_per_step(unit) > 1;
  const std::string largest = "the largest exponent of ";
  const std::string own = "its own exponent";
  const char* groups = unit.normalises_groups ? "the groups' sums" : "the step's products";
  const std::string last = largest + (unit.normalises_total ? "the total" : groups) + " and c";
  lines.emplace_back(
      unit.normalises_products
          ? "A product is exact, and is normalised."
          : "A product is exact, and its exponent is the sum of its factors' exponents.");
  cut("Each product", unit.product,
      largest + (grouped ? "its group" : "the step's products") + and_c(Stage::products));
  cut("Each group's sum", unit.group_sum, own);
  cut("Each group's sum", unit.group, largest + groups + and_c(Stage::groups));
  cut("The total of the products", unit.total, last);
  cut("c", unit.c, last);
  if (unit.c_lead != 0)
    lines.push_back(fmt::format("c's exponent counts as {} less.", unit.c_lead));
  if (unit.c_reach != ParametricUnit::kAll) {
    lines.push_back(fmt::format("A c more than {} bits below that counts as zero.", unit.c_reach));
  }
  if (unit.zero_c_exponent != ParametricUnit::kNoFloor) {
    lines.push_back(fmt::format("A c of zero has the exponent {}.", unit.zero_c_exponent));
  }
  cut("The sum with c", unit.guard, own);
  lines.push_back(fmt::format("The result is {} to {} fraction bits.",
                              verb_of(unit.result.rounding), unit.result.bits));
}

void describe_extremes(const ParametricUnit& unit, Names& lines) {
  const auto fate = [](Subnormal how) {
    constexpr std::array kFates{"kept", "widened to f16", "normalised", "flushed to zero"};
    return kFates[static_cast<size_t>(how)];
  };
  lines.push_back(fmt::format(
      "Subnormal factors are {}, a subnormal c is {}, and such results are {}.",
      fate(unit.subnormal_factors), fate(unit.subnormal_c), fate(unit.subnormal_results)));
  if (unit.products_overflow) lines.emplace_back("A product of 2^128 or more counts as Inf.");
  if (unit.saturates) lines.emplace_back("An overflow that is rounded toward zero stays finite.");
  constexpr std::array kZeros{"Every zero result is +0.", "A negative sum that underflows is -0.",
                              "Zeros have IEEE's signs."};
  lines.emplace_back(kZeros[static_cast<size_t>(unit.minus_zero)]);
  lines.push_back(
      fmt::format("NaN is 0x{:08X}{}{}.", unit.nan,
                  unit.invalid_nan == unit.nan
                      ? ""
                      : fmt::format(", or 0x{:08X} from Inf*0 and Inf-Inf", unit.invalid_nan),
                  unit.passes_nan_c ? ", but a NaN c is passed on" : ""));
}

}  // namespace

Names in_words(const ParametricUnit& unit) {
  Names lines;
  describe_layout(unit, lines);
  describe_cuts(unit, lines);
  describe_extremes(unit, lines);
  return lines;
}

}  // namespace fp8check
