// Every GEMM: acc = fma(P, sa*sb, acc) for each run of K in ascending order, where P is the unit's
// sum. A run is a scale block, or 128 of K, or with no need to promote all of it.
#include "kernels/epilogue.h"
#include "kernels/gemm_call.h"

namespace fp8check::device {

template <class Instruction, class Sum>
struct Gemm {
  static constexpr int kThreads = Sums<Instruction>::kThreads, kLanes = Instruction::kLanes;
  struct Shared {
    GemmTiles tiles;
    float a_scales[kTileRows], b_scales[kTileRows];
  };

  GemmCall call;
  Epilogue epilogue;
  int64_t run;
  bool unit_scales;  // the instruction applies the scales, which are e8m0 bytes

  // Padding gets 2^0: a NaN would spoil the zeros that it multiplies.
  FP8CHECK_DEVICE void stage_codes(Tile& tile, const OperandScales& scales, int64_t first, int rows,
                                   int64_t k, int thread) const {
    for (int i = thread; i < kTileRows * 4; i += kThreads) {
      const int64_t place = k + int64_t{i % 4} * 32;
      tile.scales[i / 4][i % 4] =
          i / 4 < rows && place < call.k()
              ? *scales.stored.at((first + i / 4) / scales.rows, place / call.group)
              : 127;
    }
  }

  FP8CHECK_DEVICE void operator()(Shared& shared, int64_t block, int thread) const {
    const GemmThread<Instruction> me(block, thread, call.out.rows, call.out.columns);
    const auto stage_scales = [&](int64_t k) {
      if (unit_scales) {
        stage_codes(shared.tiles.a, call.a_scale, me.row, me.extent.rows, k, thread);
        stage_codes(shared.tiles.b, call.b_scale, me.column, me.extent.columns, k, thread);
      }
      const int64_t group = call.group == 0 ? 0 : k / call.group;
      if (thread < me.extent.rows) {
        shared.a_scales[thread] = unit_scales ? 1 : call.a_scale.load(me.row + thread, group);
      }
      if (thread < me.extent.columns) {
        shared.b_scales[thread] = unit_scales ? 1 : call.b_scale.load(me.column + thread, group);
      }
    };
    const int64_t begin = me.layer * epilogue.slice_length;
    const int64_t end = least(begin + epilogue.slice_length, call.k());
    Sums<Instruction> total;
    for (int64_t k = begin; k < end; k += run) {
      Sums<Instruction, Sum> products;
      me.chain(products, shared.tiles, call.a, call.b, k, least(k + run, end), stage_scales,
               unit_scales);
      me.for_each([&](int i, int row, int column) {
        total[i] = fmaf(static_cast<float>(products[i]),
                        shared.a_scales[row] * shared.b_scales[column], total[i]);
      });
    }
    me.for_each([&](int i, int row, int column) {
      epilogue.deliver(me.layer, me.row + row, me.column + column, total[i]);
    });
  }
};

void run_gemm(const Call& call) {
  const ArchRow& arch = arch_of(call);
  for (int64_t index = 0; index < GemmCall::count(call); ++index) {
    const GemmCall gemm(call, index);
    const Format format = gemm.a.codes.format;
    const bool unit_scales = arch.applies_scales() && gemm.fast && gemm.group > 0 &&
                             gemm.a_scale.stored.are_bytes() && gemm.b_scale.stored.are_bytes();
    // A 16-bit unit whose width is unknown is emptied as often as an FP8 one.
    const bool wide = format == Format::int8 || (!is_fp8(format) && arch.wide_half_unit);
    const bool one_chain = unit_scales || (gemm.group == 0 && (gemm.fast || wide));
    const int64_t run = one_chain ? gemm.k() : gemm.group > 0 ? gemm.group : 128;
    with_instruction(call, {format, gemm.b.codes.format, unit_scales}, [&](auto instruction) {
      using Instruction = decltype(instruction);
      with_epilogue(call, gemm.out, gemm.k(), [&](const Epilogue& epilogue) {
        const int64_t blocks = gemm_blocks(epilogue.slices, gemm.out.rows, gemm.out.columns);
        if (format == Format::int8) {
          launch(call, blocks, Gemm<Instruction, int32_t>{gemm, epilogue, run, false},
                 epilogue.atomic);
        } else {
          launch(call, blocks, Gemm<Instruction, float>{gemm, epilogue, run, unit_scales},
                 epilogue.atomic);
        }
      });
    });
  }
}

}  // namespace fp8check::device
