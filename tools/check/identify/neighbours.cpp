
#include <algorithm>
#include <array>
#include <bit>

#include "identify/parameters.h"
#include "units/parametric_unit.h"

namespace fp8check {
namespace {

using Units = std::vector<ParametricUnit>;
using Stage = ParametricUnit::Stage;

constexpr int kLongest = 128;

const Parameter& parameter(std::string_view name) {
  return *std::ranges::find(parameters(), name, &Parameter::name);
}

Units varied(const Units& units, const Parameter& changed) {
  Units all;
  for (ParametricUnit unit : units) {
    for (const int value : changed.values) {
      changed.set(unit, value);
      all.push_back(unit);
    }
  }
  return all;
}

// `steps` has a bit for each bit of k that does not change within a step.
ParametricUnit laid_out(ParametricUnit unit, int length, int steps, int groups) {
  unit.length =
      std::max<int>(length, std::bit_ceil(static_cast<unsigned>(~steps & (kLongest - 1)) + 1));
  unit.step_mask = steps & (unit.length - 1);
  unit.group_mask = groups;
  return unit;
}

int steps_of(const ParametricUnit& unit) { return unit.step_mask | -unit.length; }

// Steps of consecutive k, in groups that are consecutive or interleaved.
Units plain_layouts(const ParametricUnit& unit) {
  Units all;
  for (int step = 1; step <= kLongest; step *= 2) {
    for (int group = 1; group <= step; group *= 2) {
      const int length = unit.adds_c_last ? unit.length : 1;
      all.push_back(laid_out(unit, length, -step, step - group));
      if (group > 1 && group < step) all.push_back(laid_out(unit, length, -step, group - 1));
    }
  }
  return all;
}

// One or two bits of k get another part to play.
Units other_bits(const ParametricUnit& unit) {
  const auto recast = [](const ParametricUnit& from, int bit) {
    const int steps = steps_of(from) & ~bit;
    const int groups = from.group_mask & ~bit;
    return std::array{laid_out(from, from.length, steps, groups),
                      laid_out(from, from.length, steps | bit, groups),
                      laid_out(from, from.length, steps, groups | bit)};
  };
  Units all;
  for (int bit = 1; bit < kLongest; bit *= 2) {
    for (const ParametricUnit& once : recast(unit, bit)) {
      all.push_back(once);
      for (int other = 1; other < bit && once != unit; other *= 2) {
        for (const ParametricUnit& twice : recast(once, other)) {
          if (twice != once) all.push_back(twice);
        }
      }
    }
  }
  return all;
}

Units other_lengths(const ParametricUnit& unit) {
  Units all;
  for (int length = 1; length <= kLongest; length *= 2) {
    all.push_back(laid_out(unit, length, steps_of(unit), unit.group_mask));
  }
  return varied(all, parameter("adds_c_last"));
}

// A cut at one stage often passes for the same cut at another.
Units cuts_elsewhere(const ParametricUnit& unit) {
  Units all;
  for (const auto from : kCuts) {
    for (const auto to : kCuts) {
      if (unit.*from == unit.*to || (unit.*from).bits == ParametricUnit::kAll) continue;
      for (const ParametricUnit::Cut left : {unit.*from, unit.*to, ParametricUnit{}.*from}) {
        ParametricUnit next = unit;
        next.*to = unit.*from;
        next.*from = left;
        all.push_back(next);
      }
    }
  }
  return varied(varied(all, parameter("c_enters")), parameter("adds_c_last"));
}

// Cuts that share a window move together, and so does c's place in it.
Units shifted_windows(const ParametricUnit& unit) {
  const std::array windowed{&ParametricUnit::product, &ParametricUnit::group,
                            &ParametricUnit::total, &ParametricUnit::c};
  Units all;
  for (const int by : {-1, 1, -2, 2, -3, 3, -4, 4}) {
    for (int which = 1; which < 1 << windowed.size(); ++which) {
      ParametricUnit next = unit;
      for (size_t i = 0; i < windowed.size(); ++i) {
        if ((which >> i & 1) != 0) (next.*windowed[i]).bits += by;
      }
      all.push_back(next);
      next.c_lead -= by;
      all.push_back(next);
    }
  }
  return all;
}

// Groups, with the cut of the products handed to their sums, or back.
Units regrouped(const ParametricUnit& unit) {
  Units all;
  for (const auto other :
       {&ParametricUnit::group, &ParametricUnit::group_sum, &ParametricUnit::total}) {
    ParametricUnit swapped = unit;
    std::swap(swapped.product, swapped.*other);
    ParametricUnit copied = unit;
    copied.group = unit.*other;
    for (const ParametricUnit& next : {swapped, copied}) {
      if (next != unit) std::ranges::copy(plain_layouts(next), std::back_inserter(all));
    }
  }
  return all;
}

// Only the last rounding can saturate, so an earlier one may have been taken for it.
Units saturating(ParametricUnit unit) {
  unit.saturates = true;
  ParametricUnit earlier = unit;
  earlier.guard = unit.result;
  return varied(varied({unit, earlier}, parameter("result_bits")), parameter("result_rounding"));
}

bool is_member(const ParametricUnit& unit) {
  return is_consistent(unit) && std::ranges::all_of(parameters(), [&](const Parameter& parameter) {
           return std::ranges::count(parameter.values, parameter.get(unit)) > 0;
         });
}

std::vector<Move> make_moves() {
  const auto of = [](const Names& names) -> Move {
    return [names](const ParametricUnit& unit) {
      Units all{unit};
      for (const std::string& name : names) all = varied(all, parameter(name));
      return all;
    };
  };
  const auto members = [](Move move) -> Move {
    return [move = std::move(move)](const ParametricUnit& unit) {
      Units all = move(unit);
      std::erase_if(all, [](const ParametricUnit& next) { return !is_member(next); });
      return all;
    };
  };
  std::vector<Move> all;
  for (const std::string cut : {"result", "c", "product", "total", "group", "group_sum", "guard"}) {
    all.push_back(of({cut + "_bits", cut + "_rounding"}));
  }
  all.insert(
      all.end(),
      {[](const ParametricUnit& unit) {
         return varied(plain_layouts(unit), parameter("c_enters"));
       },
       other_bits, other_lengths, members(cuts_elsewhere), members(shifted_windows), regrouped,
       saturating, of({"c_enters", "normalises_products", "normalises_groups", "normalises_total"}),
       of({"c_enters", "c_lead"}), of({"c_reach"}), of({"zero_c_exponent"}),
       of({"subnormal_factors", "normalises_products"}), of({"subnormal_c", "subnormal_results"}),
       of({"products_overflow", "saturates"})});
  return all;
}

}  // namespace

const std::vector<Move>& moves() {
  static const std::vector<Move> all = make_moves();
  return all;
}

int complexity(const ParametricUnit& unit) {
  const ParametricUnit plain;
  int count = 0;
  for (const Parameter& parameter : parameters()) {
    if (parameter.name != "length" && parameter.get(unit) != parameter.get(plain)) count += 8;
  }
  if (unit.guard != plain.guard) count += 9;  // it can pass for the result's own rounding
  // One window for everything is the commonest design.
  if (unit.c_enters == Stage::products && unit.c == unit.product && unit.c != plain.c) count -= 9;
  return count + std::popcount(static_cast<unsigned>(unit.step_mask | unit.group_mask));
}

}  // namespace fp8check
