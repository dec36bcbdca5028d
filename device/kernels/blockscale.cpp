// acc = fma(P, sa*sb, acc) for each scale block in ascending K, where P is the unit's sum.
#include "kernels/blockscale_call.h"
#include "kernels/epilogue.h"
#include "kernels/gemm.h"

namespace fp8check::device {

template <class Instruction>
struct Blockscale {
  static constexpr int kThreads = Sums<Instruction>::kThreads, kLanes = Instruction::kLanes;
  struct Shared {
    GemmTiles tiles;
    float a_scales[kTileRows], b_scales[kTileRows];
  };

  BlockscaleCall call;
  Epilogue epilogue;

  FP8CHECK_DEVICE void operator()(Shared& shared, int64_t block, int thread) const {
    const GemmThread<Instruction> me(block, thread, call.out.rows, call.out.columns);
    const auto stage_scales = [&](int64_t k) {
      if (thread < me.extent.rows) {
        shared.a_scales[thread] = call.a_scale.load(me.row + thread, k / call.group);
      }
      if (thread < me.extent.columns) {
        shared.b_scales[thread] =
            call.b_scale.load((me.column + thread) / call.block_rows, k / call.group);
      }
    };
    const int64_t begin = me.layer * epilogue.slice_length;
    const int64_t end = least(begin + epilogue.slice_length, call.a.columns);
    Sums<Instruction> total;
    for (int64_t k = begin; k < end; k += call.group) {
      Sums<Instruction> products;
      me.chain(products, shared.tiles, {call.a}, {call.b, call.preshuffled}, k,
               least(k + call.group, end), stage_scales);
      me.for_each([&](int i, int row, int column) {
        total[i] = fmaf(products[i], shared.a_scales[row] * shared.b_scales[column], total[i]);
      });
    }
    me.for_each([&](int i, int row, int column) {
      epilogue.deliver(me.layer, me.row + row, me.column + column, total[i]);
    });
  }
};

void run_blockscale(const Call& call) {
  const BlockscaleCall gemm(call);
  with_instruction(call, {gemm.a.format, gemm.b.format}, [&](auto instruction) {
    using Kernel = Blockscale<decltype(instruction)>;
    with_epilogue(call, gemm.out, gemm.a.columns, [&](const Epilogue& epilogue) {
      launch(call, gemm_blocks(epilogue.slices, gemm.out.rows, gemm.out.columns),
             Kernel{gemm, epilogue});
    });
  });
}

}  // namespace fp8check::device
