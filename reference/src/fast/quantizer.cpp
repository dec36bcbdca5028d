#include "fast/quantizer.h"

#include <array>
#include <cmath>
#include <cstring>

#include "fast/memory.h"
#include "fast/parallel.h"
#include "fast/simd.h"
#include "numerics/format_traits.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "fast/quantizer.cpp"
#include <hwy/foreach_target.h>  // before the headers that are compiled for each target

#include "fast/floats-inl.h"

HWY_BEFORE_NAMESPACE();
namespace fp8check::fast::HWY_NAMESPACE {
namespace {

template <Dtype kDtype>
constexpr int kSize = kDtype == Dtype::f32 ? 4 : 2;

// Calls visit(j, the values from j on, how many of them count) to cover `count` elements.
template <Dtype kDtype, class Visit>
HWY_INLINE void for_each_vector(const std::byte* from, int64_t count, const Visit& visit) {
  int64_t j = 0;
  for (; j + kLanes <= count; j += kLanes) visit(j, load(kDtype, from + j * kSize<kDtype>), kLanes);
  if (j >= count) return;
  visit(j, load_some(kDtype, kSize<kDtype>, from + j * kSize<kDtype>, count - j), count - j);
}

// The bits of the largest magnitude, of those whose bits are at most `limit`.
template <Dtype kDtype>
HWY_INLINE int32_t largest_bits(const std::byte* from, int64_t count, int32_t limit) {
  Ints most = ints(0);
  for_each_vector<kDtype>(from, count, [&](int64_t, Floats x, int64_t) HWY_ATTR {
    const Ints bits = bits_of(hn::Abs(x));
    most = hn::Max(most, limit == INT32_MAX ? bits : hn::IfThenZeroElse(bits > ints(limit), bits));
  });
  return hn::GetLane(hn::MaxOfLanes(kInts, most));
}

template <Dtype kDtype>
void amaxes_of(const Tensor& x, const Blocks& blocks, int64_t row, Amax* amaxes) {
  const std::byte* from = x.data() + row * blocks.columns * kSize<kDtype>;
  for (int64_t left = 0; left < blocks.columns; left += blocks.width) {
    const std::byte* block = from + left * kSize<kDtype>;
    const int64_t count = std::min(blocks.width, blocks.columns - left);
    const int32_t bits = largest_bits<kDtype>(block, count, INT32_MAX);
    const bool nan = bits > kInfBits;
    *amaxes++ = {std::bit_cast<float>(nan ? largest_bits<kDtype>(block, count, kInfBits) : bits),
                 nan};
  }
}

// Quantizer::code(), after the scaling, in the low byte of each lane.
class Caster {
 public:
  explicit Caster(const Quantizer& quantizer) {
    const Format& format = format_of(quantizer.out());
    integer_ = format.is_integer();
    cut_ = 23 - format.fraction_bits;
    limit_ = std::bit_cast<int32_t>(quantizer.limit());
    least_ = (127 + format.min_exponent()) << 23;
    // Only the low byte of a code is kept, and these bits take the least binade's number off it.
    to_rounder_ = (cut_ << 23) + (-(least_ >> cut_) & 0xFF);
    const auto largest_zero = static_cast<float>(ulp_at(quantizer.out(), 0) / 2);
    last_unsigned_ = format.specials == Specials::fnuz ? std::bit_cast<int32_t>(largest_zero) : -1;
    nan_code_ = static_cast<int32_t>(quantizer.nan_code());
  }

  [[nodiscard]] HWY_INLINE Ints codes(Floats scaled) const {
    const Ints bits = bits_of(hn::Abs(scaled));
    const Floats magnitude = from_bits(hn::Min(bits, ints(limit_)));
    const Ints code =
        integer_ ? hn::NearestInt(hn::CopySign(magnitude, scaled)) : encode(scaled, magnitude);
    return hn::IfThenElse(bits > ints(kInfBits), ints(nan_code_), code);
  }

 private:
  // Rounds by adding a power of two whose ULP is the format's.
  [[nodiscard]] HWY_INLINE Ints encode(Floats value, Floats magnitude) const {
    const Ints binade = hn::Max(bits_of(magnitude) & ints(kInfBits), ints(least_));
    const Ints code = bits_of(magnitude + from_bits(binade + ints(to_rounder_))) +
                      hn::ShiftRightSame(binade, cut_);
    const Ints top_byte = hn::IfThenElseZero(bits_of(magnitude) > ints(last_unsigned_),
                                             hn::ShiftRight<24>(bits_of(value)));
    return hn::OrAnd(code, top_byte, ints(0x80));
  }

  bool integer_;
  int cut_;
  int32_t limit_, least_, to_rounder_, last_unsigned_, nan_code_;
};

template <Dtype kDtype>
void codes_of(const Tensor& x, const Quantizer& quantizer, const Blocks& blocks,
              const Scaling* scalings, int64_t row, uint8_t* codes) {
  const Caster caster(quantizer);
  const std::byte* from = x.data() + row * blocks.columns * kSize<kDtype>;
  for (int64_t left = 0; left < blocks.columns; left += blocks.width) {
    const Scaling scaling = *scalings++;
    const auto store = [&](int64_t j, Floats value, int64_t count) HWY_ATTR {
      __builtin_prefetch(from + (blocks.columns + left + j) * kSize<kDtype>, 0, 2);  // the next row
      const Floats operand = hn::Set(kFloats, scaling.operand);
      const Floats prescale = hn::Set(kFloats, scaling.prescale);
      const Ints words =
          caster.codes(scaling.divides ? value / operand : value * prescale * operand);
      constexpr hn::Rebind<uint8_t, decltype(kInts)> kBytes;
      std::array<uint8_t, kLanes> bytes;
      hn::StoreU(
          hn::TruncateTo(kBytes, hn::BitCast(hn::RebindToUnsigned<decltype(kInts)>(), words)),
          kBytes, bytes.data());
      std::memcpy(codes + left + j, bytes.data(), count);
    };
    for_each_vector<kDtype>(from + left * kSize<kDtype>,
                            std::min(blocks.width, blocks.columns - left), store);
    if (!quantizer.recipe().fixes_inf()) continue;
    for (int64_t j = left; j < std::min(left + blocks.width, blocks.columns); ++j) {
      const auto value = static_cast<float>(x.value(row * blocks.columns + j));
      if (std::isinf(value)) codes[j] = static_cast<uint8_t>(quantizer.code(value, scaling));
    }
  }
}

}  // namespace

void row_amaxes(const Tensor& x, const Blocks& blocks, int64_t row, Amax* amaxes) {
  using enum Dtype;
  (x.dtype() == f32    ? amaxes_of<f32>
   : x.dtype() == bf16 ? amaxes_of<bf16>
                       : amaxes_of<f16>)(x, blocks, row, amaxes);
}

void row_codes(const Tensor& x, const Quantizer& quantizer, const Blocks& blocks,
               const Scaling* scalings, int64_t row, uint8_t* codes) {
  using enum Dtype;
  (x.dtype() == f32    ? codes_of<f32>
   : x.dtype() == bf16 ? codes_of<bf16>
                       : codes_of<f16>)(x, quantizer, blocks, scalings, row, codes);
}

}  // namespace fp8check::fast::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace fp8check::fast {

HWY_EXPORT(row_amaxes);
HWY_EXPORT(row_codes);

std::vector<Amax> block_amaxes(const Tensor& x, const Blocks& blocks) {
  if (x.size() == 0) return std::vector<Amax>(blocks.count());
  std::vector<Amax> by_row(blocks.rows * blocks.across);
  parallel_for(blocks.rows, [&](int64_t row) {
    HWY_DYNAMIC_DISPATCH(row_amaxes)(x, blocks, row, &by_row[row * blocks.across]);
  });
  if (blocks.height == 1) return by_row;
  std::vector<Amax> amaxes(blocks.count());
  for (int64_t i = 0; i < std::ssize(by_row); ++i) {
    amaxes[i / blocks.across / blocks.height * blocks.across + i % blocks.across].add(by_row[i]);
  }
  return amaxes;
}

void cast_row(const Tensor& x, const Quantizer& quantizer, const Blocks& blocks,
              const std::vector<Scaling>& scalings, int64_t row, uint8_t* codes) {
  const Scaling* first = scalings.data() + row / blocks.height * blocks.across;
  HWY_DYNAMIC_DISPATCH(row_codes)(x, quantizer, blocks, first, row, codes);
}

Tensor cast(const Tensor& x, const Quantizer& quantizer, const Blocks& blocks,
            const std::vector<Scaling>& scalings) {
  Tensor codes(quantizer.out(), x.shape());
  parallel_for(x.size() == 0 ? 0 : blocks.rows, [&](int64_t row) {
    auto* to = reinterpret_cast<uint8_t*>(codes.data()) + row * blocks.columns;
    cast_row(x, quantizer, blocks, scalings, row, to);
  });
  return codes;
}

namespace {

// For blocks of one row, which is read from memory only once.
Operand quantize_rows(const Tensor& x, const Quantizer& quantizer, const Blocks& blocks) {
  Operand result{Tensor(quantizer.out(), x.shape()), std::vector<float>(blocks.count()), 1,
                 blocks.across};
  auto* codes = reinterpret_cast<uint8_t*>(result.codes.data());
  for_each_band(blocks.rows, blocks.columns, [&](int64_t first, int64_t end) {
    std::vector<Amax> amaxes(blocks.across);
    std::vector<Scaling> scalings(blocks.across);
    for (int64_t row = first; row < end; ++row) {
      HWY_DYNAMIC_DISPATCH(row_amaxes)(x, blocks, row, amaxes.data());
      for (int64_t i = 0; i < blocks.across; ++i) {
        scalings[i] = quantizer.scaling(amaxes[i]);
        result.scales[row * blocks.across + i] = scalings[i].scale;
      }
      uint8_t* to = codes + row * blocks.columns;
      HWY_DYNAMIC_DISPATCH(row_codes)(x, quantizer, blocks, scalings.data(), row, to);
    }
  });
  return result;
}

}  // namespace

Operand quantize(const Tensor& x, const Quantizer& quantizer, const Blocks& blocks) {
  if (blocks.height == 1 && x.size() > 0) return quantize_rows(x, quantizer, blocks);
  const std::vector<Amax> amaxes = block_amaxes(x, blocks);
  std::vector<Scaling> scalings(amaxes.size());
  std::vector<float> scales(amaxes.size());
  parallel_for(blocks.across == 0 ? 0 : blocks.down, [&](int64_t band) {
    for (int64_t i = band * blocks.across; i < (band + 1) * blocks.across; ++i) {
      scalings[i] = quantizer.scaling(amaxes[i]);
      scales[i] = scalings[i].scale;
    }
  });
  return {cast(x, quantizer, blocks, scalings), std::move(scales), blocks.height, blocks.across};
}

}  // namespace fp8check::fast
#endif
