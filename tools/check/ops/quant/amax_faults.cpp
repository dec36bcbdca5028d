// Faults in which elements a block's amax is taken over.
#include <fmt/format.h>

#include <bit>
#include <cmath>

#include "numerics/format_traits.h"
#include "ops/quant/faults.h"

namespace fp8check {
namespace {

// An element, by its place in its block.
struct Spot {
  int64_t row, column;
  int64_t rows, columns;  // of this block
  float x;
};

template <class Counts>
Amax amax_over(const QuantOutputs& data, int64_t block, Counts counts) {
  const fast::Tile tile = data.tile_of(block);
  Amax amax;
  for (int64_t i = 0; i < tile.rows; ++i) {
    for (int64_t j = 0; j < tile.columns; ++j) {
      const float x = data.input((tile.row + i) * data.blocks.columns + tile.column + j);
      if (counts(Spot{i, j, tile.rows, tile.columns, x})) amax.add(x);
    }
  }
  return amax;
}

// With the elements from `first` to `end` of each of its rows too, wherever in memory they lie.
Amax widened(const QuantOutputs& data, int64_t block, int64_t first, int64_t end) {
  const fast::Tile tile = data.tile_of(block);
  Amax amax = data.amaxes[block];
  for (int64_t row = tile.row; row < tile.row + tile.rows; ++row) {
    const int64_t start = row * data.blocks.columns + tile.column;
    for (int64_t i = std::max<int64_t>(start + first, 0); i < std::min(start + end, data.x.size());
         ++i) {
      amax.add(data.input(i));
    }
  }
  return amax;
}

}  // namespace

Faults<QuantHooks> amax_faults(const QuantContract& setting, const Quantizer& quantizer,
                               const FaultParams& params) {
  Faults<QuantHooks> faults;
  if (setting.is_static) return faults;
  const auto add = [&](const std::string& id, const std::string& description, auto amax,
                       Needs needs = 0) {
    const auto scaling = [amax](const QuantCall& call, int64_t block) {
      return call.quantizer.scaling(amax(call.data, block));
    };
    faults.push_back(scaling_fault(FaultKind::amax_wrong_set, id, description, scaling, needs));
  };
  const auto missing = [&](const std::string& id, const std::string& what, auto missed,
                           Needs needs = 0) {
    const auto amax = [missed](const QuantOutputs& data, int64_t block) {
      return amax_over(data, block, [&](const Spot& spot) { return !missed(spot); });
    };
    add(id, "amax misses " + what, amax, needs);
  };
  const int64_t column = params.column;
  missing("last", "the last element",
          [](const Spot& at) { return at.row + 1 == at.rows && at.column + 1 == at.columns; });
  missing("first", "the first element",
          [](const Spot& at) { return at.row == 0 && at.column == 0; });
  missing("negatives", "negative values", [](const Spot& at) { return at.x < 0; });
  if (setting.scope != Scope::tensor) {
    missing("column", fmt::format("column {}", column),
            [=](const Spot& at) { return at.column == column; });
    missing("negative-column", fmt::format("a negative value in column {}", column),
            [=](const Spot& at) { return at.column == column && at.x < 0; });
  }
  for (const int64_t lanes : {32, 8, 2}) {
    missing(fmt::format("lane-of-{}", lanes), fmt::format("lane {} of {}", column % lanes, lanes),
            [=](const Spot& at) { return at.column % lanes == column % lanes; });
  }
  missing("half", "the second half", [](const Spot& at) { return 2 * at.column >= at.columns; });
  if (setting.height != 1) {
    missing(
        "last-row", "the last row", [](const Spot& at) { return at.row + 1 == at.rows; },
        kSeveralRows);
  }
  const bool ragged = !setting.needs_whole_groups();
  if (ragged) {
    missing(
        "tail", "what is left after whole vectors of 8",
        [](const Spot& at) { return at.column >= at.columns / 8 * 8; }, kRaggedRows);
  }

  if (quantizer.recipe().nan_amax == Recipe::NanAmax::spreads) {
    missing("nan-missed", "NaN", [](const Spot& at) { return std::isnan(at.x); });
  } else if (quantizer.recipe().nan_amax == Recipe::NanAmax::ignored) {
    const auto spreading = [](const QuantCall& call, int64_t block) {
      return call.edited(block, [](Recipe& recipe) { recipe.nan_amax = Recipe::NanAmax::spreads; });
    };
    faults.push_back(
        scaling_fault(FaultKind::amax_wrong_set, "nan-taken", "amax takes NaN in", spreading));
  }
  add("last-bit", "amax is compared without its last bit",
      [](const QuantOutputs& data, int64_t block) {
        Amax amax{0, data.amaxes[block].nan};
        uint64_t best = 0;
        data.all_in(block, [&](int64_t i) {
          const uint64_t key =
              (data.x.code(i) & (format_of(data.x.dtype()).sign_bit() - 1)) / 2 + 1;
          if (key <= best || std::isnan(data.input(i))) return true;
          best = key;
          amax.value = std::abs(data.input(i));
          return true;
        });
        return amax;
      });
  if (setting.scope == Scope::tensor) return faults;

  add("next", "amax takes in the next element", [](const QuantOutputs& data, int64_t block) {
    const int64_t end = data.tile_of(block).columns;
    return widened(data, block, end, end + 1);
  });
  add("before", "amax takes in the element before",
      [](const QuantOutputs& data, int64_t block) { return widened(data, block, -1, 0); });
  if (ragged) {
    add(
        "padded", "amax runs on to a width that is a power of two",
        [](const QuantOutputs& data, int64_t block) {
          const int64_t end = data.tile_of(block).columns;
          return widened(data, block, end, static_cast<int64_t>(std::bit_ceil<uint64_t>(end)));
        },
        kRaggedRows);
  }
  if (setting.scope == Scope::token) return faults;
  if (ragged) {
    add(
        "next-row", "amax runs on past the end of the row",
        [](const QuantOutputs& data, int64_t block) {
          return widened(data, block, data.tile_of(block).columns, data.blocks.width);
        },
        kRaggedRows);
  }
  add("shared", "two groups share one amax", [](const QuantOutputs& data, int64_t block) {
    const int64_t own = block % data.blocks.across;
    Amax amax = data.amaxes[block];
    if ((own ^ 1) < data.blocks.across) amax.add(data.amaxes[block - own + (own ^ 1)]);
    return amax;
  });
  add("not-reset", "amax is not reset along a row", [](const QuantOutputs& data, int64_t block) {
    Amax amax;
    for (int64_t i = block - block % data.blocks.across; i <= block; ++i) amax.add(data.amaxes[i]);
    return amax;
  });
  return faults;
}

}  // namespace fp8check
