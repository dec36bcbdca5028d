#include "ops/quant/faults.h"

#include <fmt/format.h>

#include <cstring>

#include "faults/cast_faults.h"

namespace fp8check {
namespace {

using enum FaultKind;

decltype(QuantHooks::code) casting_by(const Cast& cast) {
  return [cast](const QuantCall& call, int64_t index, const Scaling& scaling) {
    const float y = scaling.apply(call.data.input(index));
    return std::isnan(y) ? call.quantizer.nan_code() : cast(y, call.quantizer.limit());
  };
}

void add_element_faults(QuantFaultList& list) {
  const QuantContract& contract = list.contract;
  const Quantizer& quantizer = list.quantizer;
  const Dtype out = contract.out;
  const Recipe& recipe = quantizer.recipe();
  for (const Fault<Cast>& fault : cast_faults(out)) {
    list.faults.emplace_back(
        fault, [code = casting_by(fault.applied_to({}))](QuantHooks& hooks) { hooks.code = code; });
  }
  const auto add_nan = [&](const char* id, const char* description, uint32_t code) {
    if (recipe.nan_code == Recipe::NanCode::unspecified || code == quantizer.nan_code()) return;
    const auto miscast = [code](const QuantCall& call, int64_t index, const Scaling& scaling) {
      return std::isnan(scaling.apply(call.data.input(index))) ? code : call.code(index, scaling);
    };
    list.coding(nan_miscast, id, description, miscast, kCertainElements);
  };
  constexpr Scaling kUnscaled{1, 1, false};
  add_nan("kept", "NaN is kept", format_of(out).nan_code);
  add_nan("zero", "NaN becomes 0", quantizer.code(0, kUnscaled));
  add_nan("highest", "NaN becomes FP8_MAX", quantizer.code(1e9, kUnscaled));
  add_nan("lowest", "NaN becomes -FP8_MAX", quantizer.code(-1e9, kUnscaled));
  if (recipe.fixes_inf()) {
    const bool saturates = recipe.inf_code == Recipe::InfCode::saturated;
    const auto miscast = [=](const QuantCall& call, int64_t index, const Scaling& scaling) {
      const float x = call.data.input(index);
      if (!std::isinf(x)) return call.code(index, scaling);
      return saturates ? format_of(out).nan_code
                       : call.quantizer.code(std::copysign(1e9F, x), kUnscaled);
    };
    list.coding(nan_miscast, "inf", saturates ? "Inf becomes NaN" : "Inf saturates", miscast,
                kCertainElements);
  }

  // A fault in the arithmetic of one element.
  const auto add = [&](FaultKind kind, const std::string& id, const std::string& description,
                       auto scaled) {
    list.coding(kind, id, description, [=](const QuantCall& call, int64_t i, const Scaling& used) {
      return call.quantizer.code(scaled(call, i, call.data.input(i), used), kUnscaled);
    });
  };
  for (const Dtype narrow : {Dtype::bf16, Dtype::f16}) {
    if (narrow == contract.in || recipe.scale_in_x_dtype) continue;
    const std::string name(name_of(narrow));
    add(narrow_intermediate, "x-" + name, "x is rounded to " + name,
        [narrow](const auto&, int64_t, float x, const Scaling& scaling) {
          return scaling.apply(static_cast<float>(round_to(narrow, x)));
        });
  }
  if (contract.is_static || recipe.power != Recipe::Power::none) return;
  const auto amax = [](const QuantCall& call, int64_t index) {
    return call.floored(call.data.blocks.block_of(index));
  };
  const float range = quantizer.range();
  add(reciprocal_multiply, "amax-first", "it casts x / amax * FP8_MAX",
      [=](const auto& call, int64_t i, float x, const auto&) { return x / amax(call, i) * range; });
  add(reciprocal_multiply, "amax-last", "it casts x * FP8_MAX / amax",
      [=](const auto& call, int64_t i, float x, const auto&) { return x * range / amax(call, i); });
  const auto exact = [out](const QuantCall& call, int64_t index, const Scaling& scaling) {
    const double y = double{call.data.input(index)} / scaling.scale;
    const double limit = call.quantizer.limit();
    return std::isnan(y) ? call.quantizer.nan_code()
                         : nearest_code(out, std::clamp(y, -limit, limit));
  };
  list.coding(reciprocal_multiply, "exact", "it casts the exact quotient, and not its f32", exact);
}

// An element, by its place in its block.
struct Spot {
  int64_t row, column;
  int64_t rows, columns;  // of this block
  float x;
};

template <class Missed>
Amax amax_without(Missed missed, const QuantOutputs& data, int64_t block) {
  const fast::Tile tile = tile_of(data.blocks, block);
  Amax amax;
  for (int64_t i = 0; i < tile.rows; ++i) {
    for (int64_t j = 0; j < tile.columns; ++j) {
      const float x = data.input((tile.row + i) * data.blocks.columns + tile.column + j);
      if (!missed(Spot{i, j, tile.rows, tile.columns, x})) amax.add(x);
    }
  }
  return amax;
}

// The columns that amax takes in too, given the width of the block and of a whole one. They count
// from the block's first, and may lie in another row.
using Overrun = std::pair<int64_t, int64_t> (*)(int64_t width, int64_t whole);

Amax widened(Overrun overrun, const QuantOutputs& data, int64_t block) {
  const fast::Tile tile = tile_of(data.blocks, block);
  const auto [first, end] = overrun(tile.columns, data.blocks.width);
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

// Faults in which elements a block's amax is taken over.
void add_amax_faults(QuantFaultList& list) {
  const QuantContract& contract = list.contract;
  if (contract.is_static) return;
  const auto add = [&](const std::string& id, const std::string& description, auto amax,
                       Needs needs = 0) {
    const auto scaling = [amax](const QuantCall& call, int64_t block) {
      return call.quantizer.scaling(amax(call.data, block));
    };
    list.scaling(amax_wrong_set, id, description, scaling, needs);
  };
  const auto missing = [&](const std::string& id, const std::string& what, auto missed,
                           Needs needs = 0) {
    add(id, "amax misses " + what, std::bind_front(amax_without<decltype(missed)>, missed), needs);
  };
  const int64_t column = list.params.column;
  missing("last", "the last element",
          [](const Spot& at) { return at.row + 1 == at.rows && at.column + 1 == at.columns; });
  missing("first", "the first element",
          [](const Spot& at) { return at.row == 0 && at.column == 0; });
  missing("negatives", "negative values", [](const Spot& at) { return at.x < 0; });
  if (contract.scope != Scope::tensor) {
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
  if (contract.height != 1) {
    missing(
        "last-row", "the last row", [](const Spot& at) { return at.row + 1 == at.rows; },
        kSeveralRows);
  }
  const auto in_tail = [](const Spot& at) { return at.column >= at.columns / 8 * 8; };
  missing("tail", "what is left after whole vectors of 8", in_tail, kRaggedRows);

  if (list.quantizer.recipe().nan_amax == Recipe::NanAmax::spreads) {
    missing("nan-missed", "NaN", [](const Spot& at) { return std::isnan(at.x); });
  } else if (list.quantizer.recipe().nan_amax == Recipe::NanAmax::ignored) {
    list.scaling(amax_wrong_set, "nan-taken", "amax takes NaN in",
                 [](const QuantCall& call, int64_t block) {
                   return call.edited(
                       block, [](Recipe& recipe) { recipe.nan_amax = Recipe::NanAmax::spreads; });
                 });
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
  if (contract.scope == Scope::tensor) return;

  const auto taking = [&](const char* id, const char* description, Needs needs, Overrun overrun) {
    add(id, description, std::bind_front(widened, overrun), needs);
  };
  taking("next", "amax takes in the next element", 0,
         [](int64_t width, int64_t) { return std::pair(width, width + 1); });
  taking("before", "amax takes in the element before", 0,
         [](int64_t, int64_t) { return std::pair<int64_t, int64_t>(-1, 0); });
  taking("padded", "amax runs on to a width that is a power of two", kRaggedRows,
         [](int64_t width, int64_t) {
           return std::pair<int64_t, int64_t>(width, std::bit_ceil<uint64_t>(width));
         });
  if (contract.scope == Scope::token) return;
  taking("next-row", "amax runs on past the end of the row", kRaggedRows,
         [](int64_t width, int64_t whole) { return std::pair(width, whole); });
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
}

// What is read back when these bytes start a buffer of zeros.
Tensor read_back(const QuantCall& call, const Tensor& written) {
  const Tensor& real = call.data.stored;
  Tensor stored(call.data.layout == Layout::packed_ue8m0 ? Dtype::int32 : call.data.scales.dtype(),
                real.shape());
  std::memcpy(
      stored.data(), written.data(),
      std::min(stored.size() * size_of(stored.dtype()), written.size() * size_of(written.dtype())));
  return unpack(call.data.layout, stored, call.data.blocks.down, call.data.blocks.across);
}

// Each word is the OR of four whole f32s, each shifted so that its exponent is in its byte.
Tensor spilled(Scaling (QuantCall::*scaling)(int64_t) const, const QuantCall& call) {
  Tensor bytes = call.right_scales();
  const int64_t across = call.data.blocks.across;
  for (int64_t block = 0; block < bytes.size(); ++block) {
    const int64_t own = block % across % 4;
    uint64_t word = 0;
    for (int64_t i = 0; i < 4 && block % across - own + i < across; ++i) {
      const float scale = (call.*scaling)(block - own + i).scale;
      word |= uint64_t{std::bit_cast<uint32_t>(scale)} << 8 * i >> 23;
    }
    bytes.set_code(block, word >> 8 * own & 0xFF);
  }
  return bytes;
}

void add_layout_faults(const QuantContract& contract, Faults<QuantHooks>& faults) {
  const auto add = [&](FaultKind kind, const std::string& id, const std::string& description,
                       const decltype(QuantHooks::scales)& scales) {
    faults.emplace_back(kind, id, description, &QuantHooks::scales, scales, kSeveralRows);
  };
  for (const std::string& name : scale_layouts()) {
    const Layout other = parse_layout(name);
    if (other == contract.layout || (needs_e8m0(other) && contract.scale_dtype == Dtype::f32))
      continue;
    add(scale_layout, name, "the scales are stored as " + name, [other](const QuantCall& call) {
      return read_back(call, pack(other, call.right_scales()));
    });
  }
  if (contract.layout == Layout::transposed) {
    add(scale_layout, "twice", "column-major scales are transposed again",
        [](const QuantCall& call) {
          const Tensor once = pack(Layout::transposed, call.right_scales());
          return read_back(
              call, pack(Layout::transposed, once.view(once.dtype(), call.data.scales.shape())));
        });
  }
  if (contract.layout != Layout::packed_ue8m0) return;
  add(scale_pack_spill, "rounded", "whole f32 scales are shifted and ORed",
      std::bind_front(spilled, &QuantCall::scaling));
  add(scale_pack_spill, "unrounded", "unrounded scales are shifted and ORed",
      std::bind_front(spilled, &QuantCall::unrounded));
}

// Faults in where a quantizer reads its scales, and where it stores them and its codes.
void add_placement_faults(QuantFaultList& list) {
  const QuantContract& contract = list.contract;
  const auto add_flip = [&](const char* id, const char* description, int64_t flip) {
    const auto flipped = [=](const QuantCall& call, int64_t index, const Scaling&) {
      const int64_t column = index % call.data.blocks.columns;
      if ((column | flip) < call.data.blocks.columns) index += (column ^ flip) - column;
      return call.code(index, call.scaling(call.data.blocks.block_of(index)));
    };
    list.coding(codes_misplaced, id, description, flipped);
  };
  add_flip("pairs", "the codes of each pair change places", 1);
  add_flip("halves", "the halves of each word change places", 2);
  add_flip("reversed", "the codes of each word are reversed", 3);
  const auto vectors = [](const QuantCall& call, int64_t index, const Scaling& scaling) {
    const int64_t columns = call.data.blocks.columns;
    return index % columns < columns / 8 * 8 ? call.code(index, scaling) : 0;
  };
  list.coding(k_tail_dropped, "vectors", "codes after the last whole vector of 8 are zero", vectors,
              kRaggedRows);
  if (contract.scope == Scope::tensor) return;

  const auto last_row = [](const QuantCall& call, int64_t block) {
    const Blocks& blocks = call.data.blocks;
    const bool last = blocks.down > 1 && block / blocks.across == blocks.down - 1;
    return call.scaling(last ? block - blocks.across : block);
  };
  list.scaling(scale_wrong_slot, "last-row", "the last row takes the scales of the one before",
               last_row, kSeveralRows);
  const auto late = [](const QuantCall& call, int64_t block) {
    Scaling scaling = call.scaling(block);
    scaling.scale = call.scaling(std::max<int64_t>(block - 1, 0)).scale;
    return scaling;
  };
  list.scaling(scale_wrong_slot, "late", "each scale is stored one place late", late);
  if (contract.scope == Scope::token) return;
  const auto early = [](const QuantCall& call, int64_t index, const Scaling& scaling) {
    const Blocks& blocks = call.data.blocks;
    const int64_t column = index % blocks.columns;
    const bool first = column > 0 && column % blocks.width == 0;
    return call.code(index, first ? call.scaling(blocks.block_of(index - 1)) : scaling);
  };
  list.coding(scale_wrong_slot, "first", "a group's first element takes the scale before", early,
              kCertainElements);
  for (const bool before : {true, false}) {
    const auto tail = [before](const QuantCall& call, int64_t block) {
      const Blocks& blocks = call.data.blocks;
      const bool is_tail = blocks.across > 1 && blocks.columns % blocks.width != 0 &&
                           block % blocks.across == blocks.across - 1;
      return !is_tail ? call.scaling(block)
             : before ? call.scaling(block - 1)
                      : call.quantizer.given(1);
    };
    const char* const description =
        before ? "a partial group takes the scale before" : "a partial group gets the scale 1";
    list.scaling(tail_scale, before ? "before" : "one", description, tail, kRaggedRows);
  }
  add_layout_faults(contract, list.faults);
}

}  // namespace

Faults<QuantHooks> quant_faults(const QuantContract& contract, const Quantizer& quantizer,
                                const FaultParams& params) {
  QuantFaultList list{contract, quantizer, params};
  add_element_faults(list);
  add_scale_faults(list);
  add_amax_faults(list);
  add_placement_faults(list);
  if (contract.needs_whole_groups()) {
    std::erase_if(list.faults, [](const auto& fault) { return (fault.needs & kRaggedRows) != 0; });
  }
  return std::move(list.faults);
}

Faults<QuantHooks> activation_faults(Dtype out, bool is_static) {
  using Call = const QuantCall&;
  Faults<QuantHooks> faults;
  const auto casting = [&](FaultKind kind, const char* cast, const char* description) {
    faults.emplace_back(kind, "quantizer", description, &QuantHooks::code,
                        casting_by(faulty_cast(out, cast)));
  };
  const auto add = [&](FaultKind kind, const char* description,
                       const decltype(QuantHooks::scaling)& scaling) {
    faults.emplace_back(kind, "quantizer", description, &QuantHooks::scaling, scaling);
  };
  casting(ties_away, "ties-away.all", "ties go away from zero");
  casting(truncation, "truncation.all", "the codes are truncated");
  casting(flush_subnormal, "flush-subnormal.values", "subnormal codes become zero");
  add(scale_ignored, "the scale is forced to 1",
      [](Call call, int64_t) { return call.quantizer.given(1); });
  if (is_static) {
    casting(no_saturate, "no-saturate.all", "the cast does not saturate");
    return faults;
  }
  add(scale_rounded_late, "the scale is cut to a power of two after the cast",
      [](Call call, int64_t block) {
        Scaling late = call.scaling(block);
        if (std::isnormal(late.scale))
          late.scale = static_cast<float>(pow2(exponent_of(late.scale)));
        return late;
      });
  add(reciprocal_multiply, "a division and a multiplication by the reciprocal are confused",
      [](Call call, int64_t block) {
        const Scaling right = call.scaling(block);
        return Scaling{right.scale, right.divides ? 1 / right.scale : right.scale, !right.divides};
      });
  add(skip_intermediate_round, "the scale is kept in another format than the recipe's",
      [](Call call, int64_t block) {
        return call.edited(block,
                           [](Recipe& own) { own.scale_in_x_dtype = !own.scale_in_x_dtype; });
      });
  add(unguarded_amax, "an amax of zero gives NaN", [](Call call, int64_t block) {
    return call.data.amaxes[block].value == 0 ? call.quantizer.given(NAN) : call.scaling(block);
  });
  add(amax_wrong_set, "amax misses the last element", [](Call call, int64_t block) {
    const auto is_last = [&](const Spot& at) { return at.column + 1 == call.data.blocks.width; };
    return call.quantizer.scaling(amax_without(is_last, call.data, block));
  });
  return faults;
}

}  // namespace fp8check
