// Faults in where a quantizer reads its scales, and where it stores them and its codes.
#include <algorithm>
#include <cstring>

#include "ops/quant/faults.h"

namespace fp8check {
namespace {

using enum FaultKind;

Tensor right_scales(const QuantCall& call) {
  return call.scale_matrix([&](int64_t block) { return call.scaling(block).scale; });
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
Tensor spilled(const QuantCall& call, const std::function<float(int64_t)>& scale) {
  Tensor bytes = right_scales(call);
  const int64_t across = call.data.blocks.across;
  for (int64_t block = 0; block < bytes.size(); ++block) {
    const int64_t own = block % across % 4;
    uint64_t word = 0;
    for (int64_t i = 0; i < 4 && block % across - own + i < across; ++i) {
      word |= uint64_t{std::bit_cast<uint32_t>(scale(block - own + i))} << 8 * i >> 23;
    }
    bytes.set_code(block, word >> 8 * own & 0xFF);
  }
  return bytes;
}

void add_layouts(const QuantContract& setting, Faults<QuantHooks>& faults) {
  const auto add = [&](FaultKind kind, const std::string& id, const std::string& description,
                       const decltype(QuantHooks::scales)& scales) {
    faults.emplace_back(kind, id, description, &QuantHooks::scales, scales, kSeveralRows);
  };
  for (const std::string& name : scale_layouts()) {
    const Layout other = parse_layout(name);
    if (other == setting.layout || (needs_e8m0(other) && setting.scale_dtype == Dtype::f32))
      continue;
    add(scale_layout, name, "the scales are stored as " + name, [other](const QuantCall& call) {
      return read_back(call, pack(other, right_scales(call)));
    });
  }
  if (setting.layout == Layout::transposed) {
    add(scale_layout, "twice", "column-major scales are transposed again",
        [](const QuantCall& call) {
          const Tensor once = pack(Layout::transposed, right_scales(call));
          return read_back(
              call, pack(Layout::transposed, once.view(once.dtype(), call.data.scales.shape())));
        });
  }
  if (setting.layout != Layout::packed_ue8m0) return;
  add(scale_pack_spill, "rounded", "whole f32 scales are shifted and ORed",
      [](const QuantCall& call) {
        return spilled(call, [&](int64_t block) { return call.scaling(block).scale; });
      });
  add(scale_pack_spill, "unrounded", "unrounded scales are shifted and ORed",
      [](const QuantCall& call) {
        return spilled(call, [&](int64_t block) {
          return call.edited(block, [](Recipe& recipe) { recipe.power = Recipe::Power::none; })
              .scale;
        });
      });
}

}  // namespace

Faults<QuantHooks> placement_faults(const QuantContract& setting) {
  Faults<QuantHooks> faults;
  const auto code_at = [](const QuantCall& call, int64_t index) {
    return call.quantizer.code(call.data.input(index),
                               call.scaling(call.data.blocks.block_of(index)));
  };
  const auto add_flip = [&](const char* id, const char* description, int64_t flip) {
    const auto flipped = [=](const QuantCall& call, int64_t index, const Scaling&) {
      const int64_t column = index % call.data.blocks.columns;
      const bool whole = (column | flip) < call.data.blocks.columns;
      return code_at(call, whole ? index - column + (column ^ flip) : index);
    };
    faults.push_back(coding_fault(codes_misplaced, id, description, flipped));
  };
  add_flip("pairs", "the codes of each pair change places", 1);
  add_flip("halves", "the halves of each word change places", 2);
  add_flip("reversed", "the codes of each word are reversed", 3);
  const bool ragged = !setting.needs_whole_groups();
  if (ragged) {
    const auto vectors = [](const QuantCall& call, int64_t index,
                            const Scaling& scaling) -> uint32_t {
      const int64_t columns = call.data.blocks.columns;
      if (index % columns >= columns / 8 * 8) return 0;
      return call.quantizer.code(call.data.input(index), scaling);
    };
    faults.push_back(coding_fault(k_tail_dropped, "vectors",
                                  "codes after the last whole vector of 8 are zero", vectors,
                                  kRaggedRows));
  }
  if (setting.scope == Scope::tensor) return faults;

  const auto last_row = [](const QuantCall& call, int64_t block) {
    const Blocks& blocks = call.data.blocks;
    const bool last = blocks.down > 1 && block / blocks.across == blocks.down - 1;
    return call.scaling(last ? block - blocks.across : block);
  };
  faults.push_back(scaling_fault(scale_wrong_slot, "last-row",
                                 "the last row takes the scales of the one before", last_row,
                                 kSeveralRows));
  const auto late = [](const QuantCall& call, int64_t block) {
    Scaling scaling = call.scaling(block);
    scaling.scale = call.scaling(std::max<int64_t>(block - 1, 0)).scale;
    return scaling;
  };
  faults.push_back(
      scaling_fault(scale_wrong_slot, "late", "each scale is stored one place late", late));
  if (setting.scope == Scope::token) return faults;
  const auto early = [](const QuantCall& call, int64_t index, const Scaling& scaling) {
    const Blocks& blocks = call.data.blocks;
    const int64_t column = index % blocks.columns;
    const bool first = column > 0 && column % blocks.width == 0;
    return call.quantizer.code(call.data.input(index),
                               first ? call.scaling(blocks.block_of(index - 1)) : scaling);
  };
  faults.push_back(coding_fault(scale_wrong_slot, "first",
                                "a group's first element takes the scale before", early,
                                kCertainElements));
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
    if (ragged)
      faults.push_back(
          scaling_fault(tail_scale, before ? "before" : "one", description, tail, kRaggedRows));
  }
  add_layouts(setting, faults);
  return faults;
}

}  // namespace fp8check
