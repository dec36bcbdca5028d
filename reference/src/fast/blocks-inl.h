// The members of Block, for a strip of A against a strip of B.
//
// An e4m3 value is an integer of 18 bits in units of the least subnormal. Each row of a block takes
// the finest unit in which its dot products stay within int32, which is at most 64 of those. A
// value is then high + low / 64, with both in int16, and four products give a sum exactly. Few
// values have a low part, so the four together cost half as much as one product in f64.
#if defined(FP8CHECK_FAST_BLOCKS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef FP8CHECK_FAST_BLOCKS_INL_H
#undef FP8CHECK_FAST_BLOCKS_INL_H
#else
#define FP8CHECK_FAST_BLOCKS_INL_H
#endif

#include <cmath>
#include <limits>

#include "fast/strip_product-inl.h"
#include "gemm/gemm.h"

HWY_BEFORE_NAMESPACE();
namespace fp8check::fast::HWY_NAMESPACE {

// One number for each k of a block, in the form that it is multiplied in.
union Plane {
  alignas(64) Across<double> doubles[kDepth];
  Across<float> floats[kDepth];  // or pairs of bf16
  struct {
    Words high[kDepth / 2], low[kDepth / 2];
    Across<double> unit;  // NaN for a row that holds one
    uint64_t pairs_with_low;
  } split;
};

struct StripBlock {
  Plane values, weights;
  Words lowest_bits[kDepth / 2];  // in pairs, each with kBitBias added
  Across<double> scales;
  uint64_t pairs;  // a bit for each two k
};

struct BlockSums {
  alignas(64) Across<double> sum[kStrip];
  Across<double> magnitude[kStrip];
  Across<double> quantum[kStrip];  // 2^lowest_bit; Inf if no product is finite and non-zero
};

class BlockMultiplier {
 public:
  // With `for_exactness`, there are quanta, and a sum or a magnitude is right only while it is
  // under 2^24 of them. No block of integers is that large, and Exactness refuses any other that
  // is.
  BlockMultiplier(const Gemm& gemm, bool for_exactness) : gemm_(gemm), quanta_(for_exactness) {
    const auto both = [&](auto holds) {
      return holds(gemm.a.codes.dtype()) && holds(gemm.b.codes.dtype());
    };
    const bool bytes = both([](Dtype dtype) { return size_of(dtype) == 1; });
    const bool e4m3 = both([](Dtype dtype) { return format_of(dtype).fraction_bits == 3; });
    const bool fits_f32 = both([](Dtype dtype) { return dtype != Dtype::bf16; });
    const bool splits = e4m3 && !for_exactness && HWY_ARCH_X86 != 0;
    weights_ = bytes && has_bf16_pairs() ? Form::bf16 : fits_f32 ? Form::f32 : Form::f64;
    if (splits) weights_ = Form::split;
    values_ = for_exactness || splits ? weights_ : Form::f64;
    const double epsilon = fits_f32 ? 0x1p-23 : 0x1p-52;
    margin_ = for_exactness || splits ? 1 : 1 + static_cast<double>(gemm.block()) * epsilon;
  }

  // Times this, a magnitude is no less than the true one.
  [[nodiscard]] double margin() const { return margin_; }

  void pack(const Operand& operand, int64_t row, int64_t rows, int64_t begin,
            StripBlock& to) const {
    alignas(64) Across<float> values[kDepth];
    const int64_t depth = decode(operand, row, rows, begin, values, to);
    if (quanta_) store_lowest_bits(values, depth, to.lowest_bits);
    weigh(format_of(operand.codes.dtype()), values, depth);
    store(weights_, values, depth, to.weights);

    const float* scale = &operand.scales[row / operand.rows_per_scale * operand.groups];
    int64_t left = operand.rows_per_scale - row % operand.rows_per_scale;
    const int64_t group = gemm_.group_at(begin);
    for (int64_t i = 0; i < kStrip; ++i) {
      to.scales[i] = i < rows ? scale[group] : 0;
      if (--left > 0 || i + 1 >= rows) continue;
      scale += operand.groups;
      left = operand.rows_per_scale;
    }
  }

  // For sums alone.
  void pack_values(const Operand& operand, int64_t row, int64_t rows, int64_t begin,
                   StripBlock& to) const {
    alignas(64) Across<float> values[kDepth];
    decode(operand, row, rows, begin, values, to);
  }
  void sum(const StripBlock& a, int64_t rows, const StripBlock& b, Across<double>* to) const {
    multiply(values_, a.values, b.values, a.pairs, rows, to);
  }

  // For at least the first `rows` of `a`.
  void multiply(const StripBlock& a, int64_t rows, const StripBlock& b, BlockSums& to) const {
    sum(a, rows, b, to.sum);
    multiply(weights_, a.weights, b.weights, a.pairs, rows, to.magnitude);
    if (!quanta_) return;
    alignas(64) Words least[kStrip];
    strip_product<LeastSums>(a.lowest_bits, b.lowest_bits, a.pairs, rows, least);
    for (int64_t i = 0; i < rows; ++i) {
      for (int64_t j = 0; j < kStrip; j += kLanes32) {
        const I32 pair = hn::Load(kI32, least[i] + j);
        const I32 bit = hn::Min(hn::And(pair, words_of(0xFFFF)), hn::ShiftRight<16>(pair));
        const I32 field = hn::Min(hn::Add(bit, words_of(1023 - 2 * kBitBias)), words_of(2047));
        hn::Store(field, kI32, least[i] + j);
      }
      for (int64_t j = 0; j < kStrip; j += kLanes64) {
        const auto field = hn::LoadU(hn::Rebind<int32_t, decltype(kI64)>(), least[i] + j);
        hn::Store(hn::BitCast(kF64, hn::ShiftLeft<52>(hn::PromoteTo(kI64, field))), kF64,
                  to.quantum[i] + j);
      }
    }
  }

 private:
  enum class Form : uint8_t { f64, f32, bf16, split };
  static constexpr int kBitBias = 150;
  static constexpr int kBitOfZero = 2000;  // no other factor brings it under 1024

  // Fills `values`, and stores them in `to`. Returns how many k they have.
  int64_t decode(const Operand& operand, int64_t row, int64_t rows, int64_t begin,
                 Across<float>* values, StripBlock& to) const {
    const int64_t length = std::min(gemm_.block(), gemm_.k() - begin);
    const int64_t depth = round_up(length, 2);
    to.pairs = ~uint64_t{0} >> (64 - depth / 2);
    decode_strip({operand.row(row, begin), rows, operand.codes.strides()[0]}, length, depth,
                 values);
    store(values_, values, depth, to.values);
    return depth;
  }

  static HWY_INLINE I32 paired(I32 first, I32 second) {
    return hn::OrAnd(hn::ShiftLeft<16>(second), first, words_of(0xFFFF));
  }

  // Replaces each value by its weight_of().
  static void weigh(const Format& format, Across<float>* values, int64_t depth) {
    const auto least_normal =
        static_cast<float>(format.is_integer() ? 0 : pow2(format.min_exponent()));
    for (int64_t i = 0; i < depth; ++i) {
      for (int64_t row = 0; row < kStrip; row += kLanes32) {
        const F32 x = hn::Abs(hn::Load(kF32, values[i] + row));
        const F32 weight = hn::IfThenElse(hn::Lt(x, hn::Set(kF32, least_normal)),
                                          hn::Set(kF32, 2 * least_normal), x);
        const auto counts = hn::And(hn::Gt(x, hn::Zero(kF32)), hn::Lt(x, hn::Set(kF32, INFINITY)));
        hn::Store(hn::IfThenElseZero(counts, weight), kF32, values[i] + row);
      }
    }
  }

  static void store(Form form, const Across<float>* values, int64_t depth, Plane& to) {
    if (form == Form::split) return store_split(values, depth, to);
    if (form == Form::f32) std::memcpy(to.floats, values, depth * sizeof(Across<float>));
    for (int64_t i = 0; form == Form::f64 && i < depth; ++i) {
      for (int64_t row = 0; row < kStrip; row += kLanes64) {
        hn::Store(load_widened(values[i] + row), kF64, to.doubles[i] + row);
      }
    }
    for (int64_t i = 0; form == Form::bf16 && i < depth; i += 2) {
      for (int64_t row = 0; row < kStrip; row += kLanes32) {
        const I32 first = hn::BitCast(kI32, hn::Load(kF32, values[i] + row));
        const I32 second = hn::BitCast(kI32, hn::Load(kF32, values[i + 1] + row));
        const I32 pair = hn::OrAnd(second, hn::ShiftRight<16>(first), words_of(0xFFFF));
        hn::Store(hn::BitCast(kF32, pair), kF32, to.floats[i / 2] + row);
      }
    }
  }

  static void store_split(const Across<float>* values, int64_t depth, Plane& to) {
    // Under this Euclidean norm of the high parts, both of multiply_split()'s int32 sums fit.
    constexpr float kMostNorm = 46000;
    const auto floats = [](float x) HWY_ATTR { return hn::Set(kF32, x); };
    alignas(64) Across<float> units;
    uint64_t pairs_with_low = 0;
    for (int64_t row = 0; row < kStrip; row += kLanes32) {
      F32 squares[2] = {floats(0), floats(0)};
      F32 peaks[2] = {floats(1), floats(1)};
      for (int64_t i = 0; i < depth; i += 2) {
        for (int half = 0; half < 2; ++half) {
          const F32 x = hn::Load(kF32, values[i + half] + row);
          squares[half] = hn::MulAdd(x, x, squares[half]);
          peaks[half] = hn::Max(peaks[half], hn::Abs(x));
        }
      }
      const F32 norm = hn::Sqrt(hn::Add(squares[0], squares[1]));
      const F32 room = hn::Min(hn::Div(floats(kMostNorm), hn::Max(norm, floats(1))),
                               hn::Div(floats(INT16_MAX), hn::Max(peaks[0], peaks[1])));
      const F32 per_unit = hn::And(room, floats(INFINITY));
      hn::Store(hn::Add(hn::Div(floats(1), per_unit), hn::Sub(norm, norm)), kF32, units + row);

      for (int64_t i = 0; i < depth; i += 2) {
        I32 high[2];
        I32 low[2];
        for (int half = 0; half < 2; ++half) {
          // Its low 22 bits are 64 * high + low + 32.
          const I32 bits =
              hn::BitCast(kI32, hn::MulAdd(hn::Load(kF32, values[i + half] + row),
                                           hn::Mul(per_unit, floats(64)), floats(0x1.8p23F + 32)));
          high[half] = hn::ShiftRight<6>(bits);
          low[half] = hn::Sub(hn::And(bits, words_of(63)), words_of(32));
        }
        const I32 low_pair = paired(low[0], low[1]);
        hn::Store(paired(high[0], high[1]), kI32, to.split.high[i / 2] + row);
        hn::Store(low_pair, kI32, to.split.low[i / 2] + row);
        pairs_with_low |= uint64_t{!hn::AllTrue(kI32, hn::Eq(low_pair, words_of(0)))} << i / 2;
      }
    }
    std::copy_n(units, kStrip, to.split.unit);
    to.split.pairs_with_low = pairs_with_low;
  }

  static void store_lowest_bits(const Across<float>* values, int64_t depth, Words* to) {
    for (int64_t i = 0; i < depth; i += 2) {
      for (int64_t row = 0; row < kStrip; row += kLanes32) {
        I32 bits[2];
        for (int half = 0; half < 2; ++half) {
          const I32 x = hn::BitCast(kI32, hn::Abs(hn::Load(kF32, values[i + half] + row)));
          const I32 significand = hn::Or(x, words_of(1 << 23));
          const F32 lowest = hn::ConvertTo(kF32, hn::And(significand, hn::Neg(significand)));
          const I32 bit = hn::Add(hn::Max(hn::ShiftRight<23>(x), words_of(1)),
                                  hn::ShiftRight<23>(hn::BitCast(kI32, lowest)));
          const auto counts = hn::And(hn::Gt(x, hn::Zero(kI32)), hn::Lt(x, words_of(0x7F800000)));
          bits[half] = hn::IfThenElse(counts, hn::Add(bit, words_of(kBitBias - 2 * 127 - 23)),
                                      words_of(kBitOfZero));
        }
        hn::Store(paired(bits[0], bits[1]), kI32, to[i / 2] + row);
      }
    }
  }

  static void multiply(Form form, const Plane& a, const Plane& b, uint64_t pairs, int64_t rows,
                       Across<double>* to) {
    if (form == Form::split) return multiply_split(a, b, pairs, rows, to);
    if (form == Form::f64) {
      return strip_product<Products<double>>(a.doubles, b.doubles, pairs, rows, to);
    }
    alignas(64) Across<float> sums[kStrip];
    const auto product =
        form == Form::f32 ? strip_product<Products<float>> : strip_product<Bf16PairProducts>;
    product(a.floats, b.floats, pairs, rows, sums);
    for (int64_t i = 0; i < rows; ++i) {
      for (int64_t j = 0; j < kStrip; j += kLanes64) {
        hn::Store(load_widened(sums[i] + j), kF64, to[i] + j);
      }
    }
  }

  static void multiply_split(const Plane& left, const Plane& right, uint64_t pairs, int64_t rows,
                             Across<double>* to) {
    const auto& a = left.split;
    const auto& b = right.split;
    const auto product =
        has_fused_pairs() ? strip_product<FusedPairProducts> : strip_product<PairProducts>;
    alignas(64) Words whole[kStrip], a_low[kStrip], b_low[kStrip], rest[kStrip];
    product(a.high, b.high, pairs, rows, whole);
    product(a.low, b.high, a.pairs_with_low, rows, a_low);
    product(a.high, b.low, b.pairs_with_low, rows, b_low);
    product(a.low, b.low, a.pairs_with_low & b.pairs_with_low, rows, rest);
    for (int64_t i = 0; i < rows; ++i) {
      for (int64_t j = 0; j < kStrip; j += kLanes32) {
        const I32 mixed = hn::Add(hn::Load(kI32, a_low[i] + j), hn::Load(kI32, b_low[i] + j));
        hn::Store(hn::Add(hn::ShiftLeft<6>(mixed), hn::Load(kI32, rest[i] + j)), kI32, rest[i] + j);
      }
    }
    for (int64_t i = 0; i < rows; ++i) {
      for (int64_t j = 0; j < kStrip; j += kLanes64) {
        const F64 sum =
            hn::MulAdd(load_widened(rest[i] + j), all(0x1p-12), load_widened(whole[i] + j));
        hn::Store(hn::Mul(sum, times(hn::Load(kF64, b.unit + j), a.unit[i])), kF64, to[i] + j);
      }
    }
  }

  const Gemm& gemm_;
  bool quanta_;
  Form values_, weights_;
  double margin_;
};

}  // namespace fp8check::fast::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
