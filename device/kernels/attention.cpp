// Flash attention. A block takes 64 rows of one KV head through tiles of 64 keys, in ascending
// order. Both products go to the matrix unit, and one thread keeps each row's softmax.
#include "arch/fp8.h"
#include "kernels/attention_call.h"
#include "kernels/gemm.h"

namespace fp8check::device {

constexpr int kMostHeadSize = 512;

// The instruction for 16-bit operands, whose results lie in the same registers.
template <class Instruction>
struct Halves : std::type_identity<Instruction> {};
#if !defined(__HIP__)
template <>
struct Halves<WidenedF16> : std::type_identity<MmaSync> {};
#endif
#if !defined(__CUDACC__)
template <>
struct Halves<ScaledMfma> : std::type_identity<Mfma> {};
template <>
struct Halves<Wmma<1>> : std::type_identity<Wmma<2>> {};
#endif

FP8CHECK_DEVICE float fast_exp2(float x) {
#if defined(__CUDACC__)
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#elif defined(__HIP__)
  return __builtin_amdgcn_exp2f(x);
#else
  return lanes::exp2(x);
#endif
}

FP8CHECK_DEVICE float load_any(Format format, const uint8_t* from) {
  return bytes_in(format) == 1 ? from_fp8(format, *from) : load_float(format, from);
}

FP8CHECK_DEVICE void put(Tile& tile, int row, int index, Format format, float x) {
  uint8_t* to = tile.bytes + Tile::offset(row, index * bytes_in(format));
  if (bytes_in(format) == 1) {
    *to = to_fp8(format, x, true);
  } else {
    store_float(format, to, x);
  }
}

// How one tensor's elements reach a tile.
struct Passage {
  Format from, to;
  float descale, factor;  // each is followed by a rounding to `to`

  // `element` is null for padding.
  FP8CHECK_DEVICE void operator()(Tile& tile, int row, int index, const uint8_t* element) const {
    if (bytes_in(to) == 1 && (factor == 1 || element == nullptr)) {
      tile.bytes[Tile::offset(row, index)] = element == nullptr ? 0 : *element;
      return;
    }
    const float x = element == nullptr ? 0 : load_any(from, element) * descale;
    put(tile, row, index, to, (bytes_in(to) == 1 || factor == 1 ? x : rounded(to, x)) * factor);
  }
};

template <class Instruction>
struct Attention {
  using Results = Sums<Instruction>;
  using ForHalves = typename Halves<Instruction>::type;
  static constexpr int kThreads = Results::kThreads, kLanes = Instruction::kLanes;
  struct Shared {
    GemmTiles tiles;
    float scores[kTileRows][kTileRows + 1];  // q.k, then the weights
    float rescales[kTileRows], p_scales[kTileRows], totals[kTileRows];
  };

  AttentionCall call;

  // One thread's view of its block. The first kTileRows threads each own a row, and a key.
  struct Thread {
    const AttentionCall& call;
    Shared& shared;
    int thread;
    int64_t sequence = 0, kv_head = 0, first_row = 0;
    int rows = 0;

    [[nodiscard]] FP8CHECK_DEVICE int64_t group() const { return call.q.heads / call.k.heads; }
    [[nodiscard]] FP8CHECK_DEVICE int64_t query(int row) const {
      return (first_row + row) / group();
    }
    [[nodiscard]] FP8CHECK_DEVICE int64_t head(int row) const {
      return kv_head * group() + (first_row + row) % group();
    }

    // The positions [begin, end) that a row sees.
    FP8CHECK_DEVICE void span(int row, int64_t& begin, int64_t& end) const {
      begin = call.k_starts(0, sequence);
      end = call.k_lens(0, sequence);
      const int64_t later_queries = call.q_lens(0, sequence) - 1 - query(row);
      const int64_t own =
          call.causal == AttentionCall::top_left ? begin + query(row) : end - 1 - later_queries;
      if (call.causal != AttentionCall::sees_all) end = least(end, own + 1);
      if (call.window > 0) {
        end = least(end, own + call.window);
        if (own - begin >= call.window) begin = own + 1 - call.window;
      }
      if (later_queries < 0) end = begin;
    }

    [[nodiscard]] FP8CHECK_DEVICE const uint8_t* token(const PagedCodes& codes,
                                                       int64_t position) const {
      if (call.block_table.values.data == nullptr) return codes.token(sequence, position, kv_head);
      return codes.token(call.block_table(sequence, position / codes.page), position % codes.page,
                         kv_head);
    }

    [[nodiscard]] FP8CHECK_DEVICE float early(float scale) const {
      return call.dequantizes ? scale : 1;
    }
    [[nodiscard]] FP8CHECK_DEVICE float late(float scale) const {
      return call.dequantizes ? 1 : scale;
    }

    FP8CHECK_DEVICE void multiply(Results& sums, Operands operands, Extent extent) const {
      if (std::is_same_v<ForHalves, Instruction> || bytes_in(operands.a) == 1) {
        return sums.multiply(thread, operands, shared.tiles.a, shared.tiles.b, extent);
      }
      auto wide = read<Sums<ForHalves>>(&sums);
      wide.multiply(thread, operands, shared.tiles.a, shared.tiles.b, extent);
      sums = read<Results>(&wide);
    }

    // Hands each row of the sums to the thread that owns it, in shared.scores.
    FP8CHECK_DEVICE void share(Results& sums, int columns) const {
      barrier();
      Results::for_each(thread, {rows, columns, 0},
                        [&](int i, int row, int column) { shared.scores[row][column] = sums[i]; });
      barrier();
    }

    // Leaves q.k in shared.scores.
    FP8CHECK_DEVICE void score(int64_t position, int keys) const {
      const Operands formats = call.logit_operands;
      const int depth = kTileBytes / bytes_in(formats.a);
      Results sums;
      for (int64_t from = 0; from < call.q.size; from += depth) {
        const auto count = static_cast<int>(least(call.q.size - from, depth));
        const auto stage = [&](Tile& tile, const PagedCodes& codes, const uint8_t* start,
                               Passage passage) {
          for (int i = 0; i < depth; ++i) {
            passage(tile, thread, i, i < count ? start + codes.element(from + i) : nullptr);
          }
        };
        barrier();
        if (thread < rows) {
          stage(shared.tiles.a, call.q, call.q.token(sequence, query(thread), head(thread)),
                {call.q.format, formats.a, early(call.q_scale(sequence, head(thread))),
                 call.q_factor});
        }
        if (thread < keys) {
          stage(shared.tiles.b, call.k, token(call.k, position + thread),
                {call.k.format, formats.b, early(call.k_scale(sequence, kv_head)), call.k_factor});
        }
        barrier();
        multiply(sums, formats, {rows, keys, count * bytes_in(formats.a)});
      }
      share(sums, keys);
    }

    // Turns the thread's row of scores into weights, for the keys [begin, end) of the tile.
    FP8CHECK_DEVICE void soften(int keys, int64_t begin, int64_t end, float& top) const {
      float* scores = shared.scores[thread];
      const float scale = late(call.q_scale(sequence, head(thread))) *
                          late(call.k_scale(sequence, kv_head)) * call.dot_factor;
      const float old_top = top;
      for (int j = 0; j < keys; ++j) {
        if (j < begin || j >= end) continue;
        scores[j] = rounded(call.scores, rounded(call.scores, scores[j]) * scale) * call.to_base_2;
        if (scores[j] > top) top = scores[j];
      }
      float total = 0;
      float peak = 1e-9F;
      for (int j = 0; j < keys; ++j) {
        scores[j] = j < begin || j >= end ? 0 : fast_exp2(scores[j] - top);
        total += scores[j];
        if (scores[j] > peak) peak = scores[j];
      }
      shared.rescales[thread] = top == old_top ? 1 : fast_exp2(old_top - top);
      shared.totals[thread] = fmaf(shared.totals[thread], shared.rescales[thread], total);
      const Format weights = call.value_operands.a;
      shared.p_scales[thread] =
          call.p_scale > 0 ? call.p_scale : from_fp8(weights, Fp8(weights).largest_code) / peak;
    }

    // Adds the tile's weighted values to the output's sums, kTileRows columns at a time.
    FP8CHECK_DEVICE void gather(int64_t position, int keys, Results* outputs) const {
      const Operands formats = call.value_operands;
      const int depth = kTileBytes / bytes_in(formats.a);
      for (int j = 0; j < depth && thread < rows; ++j) {
        put(shared.tiles.a, thread, j, formats.a,
            j < keys ? shared.scores[thread][j] * shared.p_scales[thread] : 0);
      }
      const Passage passage{call.v.format, formats.b, early(call.v_scale(sequence, kv_head)), 1};
      const uint8_t* value = thread < keys ? token(call.v, position + thread) : nullptr;
      for (int64_t from = 0; from < call.v.size; from += kTileRows, ++outputs) {
        const Extent extent{rows, static_cast<int>(least(call.v.size - from, kTileRows)),
                            keys * bytes_in(formats.a)};
        for (int d = 0; d < extent.columns && thread < depth; ++d) {
          passage(shared.tiles.b, d, thread,
                  value == nullptr ? nullptr : value + call.v.element(from + d));
        }
        barrier();
        Results sums;
        multiply(sums, formats, extent);
        Results::for_each(thread, extent, [&](int i, int row, int /*column*/) {
          (*outputs)[i] =
              fmaf((*outputs)[i], shared.rescales[row], sums[i] * (1 / shared.p_scales[row]));
        });
        barrier();
      }
    }

    FP8CHECK_DEVICE void deliver(Results* outputs) const {
      const float scale = late(call.v_scale(sequence, kv_head));
      for (int64_t from = 0; from < call.v.size; from += kTileRows, ++outputs) {
        const auto columns = static_cast<int>(least(call.v.size - from, kTileRows));
        share(*outputs, columns);
        for (int d = 0; d < columns && thread < rows; ++d) {
          const float total = shared.totals[thread];
          store_float(
              call.out.format,
              call.out.token(sequence, query(thread), head(thread)) + call.out.element(from + d),
              total == 0 ? 0 : shared.scores[thread][d] / total * scale);
        }
      }
    }
  };

  [[nodiscard]] FP8CHECK_ANYWHERE int64_t rows_of_a_head() const {
    return call.q.page * (call.q.heads / call.k.heads);
  }

  FP8CHECK_DEVICE void operator()(Shared& shared, int64_t block, int thread) const {
    const int64_t down = (rows_of_a_head() + kTileRows - 1) / kTileRows;
    Thread me{call,
              shared,
              thread,
              block / down / call.k.heads,
              block / down % call.k.heads,
              block % down * kTileRows};
    me.rows = static_cast<int>(least(rows_of_a_head() - me.first_row, kTileRows));

    int64_t first = INT64_MAX;
    int64_t last = 0;
    int64_t begin = 0;
    int64_t end = 0;
    for (int row = 0; row < me.rows; ++row) {
      me.span(row, begin, end);
      if (begin >= end) continue;
      first = least(first, begin);
      if (end > last) last = end;
    }
    if (thread < me.rows) {
      me.span(thread, begin, end);
      shared.totals[thread] = 0;
    }

    // Tiles are counted from the sequence's first key, so a row's bits depend on no other row.
    first -= (first - call.k_starts(0, me.sequence)) & (kTileRows - 1);
    float top = -INFINITY;
    Results outputs[kMostHeadSize / kTileRows];
    for (int64_t position = first; position < last; position += kTileRows) {
      const auto keys = static_cast<int>(least(last - position, kTileRows));
      me.score(position, keys);
      if (thread < me.rows) me.soften(keys, begin - position, end - position, top);
      barrier();
      me.gather(position, keys, outputs);
    }
    me.deliver(outputs);
  }
};

void run_attention(const Call& call) {
  const AttentionCall attention(call);
  if (attention.q.size > kMostHeadSize) unsupported("the built-in kernel takes D up to 512");
  // The FP8 product, if there is one, picks the instruction. This refuses a format it lacks.
  Operands lead = attention.logit_operands;
  if (is_fp8(attention.value_operands.a)) {
    with_instruction(call, lead, [](auto /*instruction*/) {});
    lead = attention.value_operands;
  }
  with_instruction(call, lead, [&](auto instruction) {
    const Attention<decltype(instruction)> kernel{attention};
    launch(call,
           attention.q.blocks * attention.k.heads * pieces(kernel.rows_of_a_head(), kTileRows),
           kernel);
  });
}

}  // namespace fp8check::device
