#include "fast/outputs.h"

#include <cmath>
#include <mutex>

#include "fast/memory.h"
#include "fast/simd.h"
#include "numerics/format_traits.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "fast/outputs.cpp"
#include <hwy/foreach_target.h>  // before the headers that are compiled for each target

#include "fast/floats-inl.h"

HWY_BEFORE_NAMESPACE();
namespace fp8check::fast::HWY_NAMESPACE {
namespace {

// To nearest even or toward zero, with IEEE overflow.
HWY_INLINE Floats rounded(Dtype dtype, Rounding rounding, Floats x) {
  if (dtype == Dtype::f32) return x;
  const bool truncates = rounding == Rounding::toward_zero;
  if (dtype == Dtype::bf16) {
    const Ints bits = bits_of(hn::IfThenElse(hn::IsNaN(x), hn::Set(kFloats, NAN), x));
    if (truncates) return from_bits(bits & ints(-0x10000));
    return from_bits((bits + ints(0x7FFF) + (hn::ShiftRight<16>(bits) & ints(1))) & ints(-0x10000));
  }
  // Adding a power of two whose ULP is f16's does the rounding.
  const Ints binade =
      hn::Min(hn::Max(bits_of(x) & ints(kInfBits), ints(113 << 23)), ints(143 << 23));
  const Floats shift = from_bits(binade + ints(13 << 23));
  const Floats magnitude = hn::Abs(x) + shift - shift;
  if (truncates) {
    const Floats step =
        hn::IfThenElseZero(magnitude > hn::Abs(x), shift * hn::Set(kFloats, 0x1p-23F));
    const Floats finite = hn::Min(magnitude - step, hn::Set(kFloats, 65504.0F));
    return hn::IfThenElse(hn::IsFinite(x), hn::CopySign(finite, x), x);
  }
  const auto overflows = magnitude >= hn::Set(kFloats, 0x1p16F);
  return hn::CopySign(hn::IfThenElse(overflows, hn::Set(kFloats, INFINITY), magnitude), x);
}

HWY_INLINE Floats load_floats(const float* from, int64_t count) {
  return load_some(Dtype::f32, sizeof(float), reinterpret_cast<const std::byte*>(from), count);
}

struct RowOfSums {
  Dtype out;
  Rounding rounding, bias_rounding;
  const float* sums;
  const float* late_bias;  // null unless it is added after rounding
  int64_t count;

  RowOfSums(const Gemm& gemm, int64_t column, std::span<const float> row)
      : out(gemm.contract.out),
        rounding(gemm.contract.rounding),
        bias_rounding(gemm.contract.bias_rounding),
        sums(row.data()),
        late_bias(gemm.contract.bias_after_round && !gemm.bias.empty() ? gemm.bias.data() + column
                                                                       : nullptr),
        count(std::ssize(row)) {}

  [[nodiscard]] HWY_INLINE Floats outputs(int64_t j, float factor) const {
    const Floats x =
        rounded(out, rounding, load_floats(sums + j, count - j) * hn::Set(kFloats, factor));
    return late_bias == nullptr
               ? x
               : rounded(out, bias_rounding, x + load_floats(late_bias + j, count - j));
  }
};

}  // namespace

void store_row(const Gemm& gemm, int64_t column, std::span<const float> sums, float factor,
               std::byte* codes) {
  const RowOfSums row(gemm, column, sums);
  const Ints nan = ints(static_cast<int32_t>(format_of(row.out).nan_code));
  const int size = size_of(row.out);
  for (int64_t j = 0; j < row.count; j += kLanes) {
    const Floats x = row.outputs(j, factor);
    Ints code = bits_of(x);
    if (row.out == Dtype::bf16) code = hn::ShiftRight<16>(code) & ints(0xFFFF);
    if (row.out == Dtype::f16) {
      // The same fields in an f32 are worth 2^-112 times as much.
      const Ints fields = hn::ShiftRight<13>(bits_of(hn::Abs(x) * hn::Set(kFloats, 0x1p-112F)));
      code = hn::Min(fields, ints(0x7C00)) | (hn::ShiftRight<16>(code) & ints(0x8000));
    }
    code = hn::IfThenElse(hn::RebindMask(kInts, hn::IsNaN(x)), nan, code);
    std::array<int32_t, kLanes> words;
    std::array<uint16_t, kLanes> halves;
    const hn::Rebind<uint16_t, decltype(kInts)> half_tag;
    size == 4 ? hn::StoreU(code, kInts, words.data())
              : hn::StoreU(hn::DemoteTo(half_tag, code), half_tag, halves.data());
    const void* from = size == 4 ? static_cast<void*>(words.data()) : halves.data();
    std::memcpy(codes + j * size, from, std::min(kLanes, row.count - j) * size);
  }
}

void compare_row(const Gemm& gemm, int64_t column, std::span<const float> sums, float factor,
                 const std::byte* codes, std::vector<int64_t>& found) {
  const RowOfSums row(gemm, column, sums);
  const int size = size_of(row.out);
  for (int64_t j = 0; j < row.count; j += kLanes) {
    const Floats expected = row.outputs(j, factor);
    const Floats got = load_some(row.out, size, codes + j * size, row.count - j);
    const auto same = hn::Or(hn::Eq(got, expected), hn::And(hn::IsNaN(got), hn::IsNaN(expected)));
    if (HWY_LIKELY(hn::AllTrue(kFloats, same))) continue;
    std::array<int32_t, kLanes> lanes;
    hn::StoreU(bits_of(hn::VecFromMask(kFloats, same)), kInts, lanes.data());
    for (int64_t i = 0; i < std::min(kLanes, row.count - j); ++i) {
      if (lanes[i] == 0) found.push_back(j + i);
    }
  }
}

int64_t count_non_finite(Dtype dtype, const std::byte* codes, int64_t count) {
  const int size = size_of(dtype);
  if (size == 1) {
    return std::count_if(codes, codes + count, [&](std::byte code) {
      return !std::isfinite(decode(dtype, static_cast<uint8_t>(code)));
    });
  }
  Ints found = ints(0);
  for (int64_t j = 0; j < count; j += kLanes) {
    const Ints field =
        bits_of(load_some(dtype, size, codes + j * size, count - j)) & ints(kInfBits);
    found = found + hn::IfThenElseZero(field == ints(kInfBits), ints(1));
  }
  return hn::GetLane(hn::SumOfLanes(kInts, found));
}

}  // namespace fp8check::fast::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace fp8check::fast {

HWY_EXPORT(store_row);
HWY_EXPORT(compare_row);
HWY_EXPORT(count_non_finite);

void store_outputs(const Gemm& gemm, int64_t column, std::span<const float> sums, float factor,
                   std::byte* codes) {
  if (!is_fp8(gemm.contract.out)) {
    return HWY_DYNAMIC_DISPATCH(store_row)(gemm, column, sums, factor, codes);
  }
  for (int64_t j = 0; j < std::ssize(sums); ++j) {
    const float sum = std::isnan(sums[j]) ? NAN : sums[j] * factor;
    codes[j] = static_cast<std::byte>(output_code(gemm, column + j, sum));
  }
}

std::vector<int64_t> differences(const Gemm& gemm, int64_t column, std::span<const float> sums,
                                 float factor, const std::byte* codes) {
  std::vector<int64_t> found;
  if (!is_fp8(gemm.contract.out)) {
    HWY_DYNAMIC_DISPATCH(compare_row)(gemm, column, sums, factor, codes, found);
    return found;
  }
  for (int64_t j = 0; j < std::ssize(sums); ++j) {
    const auto got = static_cast<uint32_t>(codes[j]);
    const uint32_t expected = output_code(gemm, column + j, sums[j] * factor);
    if (got != expected && ulp_distance(gemm.contract.out, got, expected) != 0) found.push_back(j);
  }
  return found;
}

NonFinite non_finite_in(const Tensor& outputs) {
  const int size = size_of(outputs.dtype());
  NonFinite found;
  std::mutex mutex;
  for_each_band(outputs.size(), size, [&](int64_t first, int64_t end) {
    const int64_t count = HWY_DYNAMIC_DISPATCH(count_non_finite)(
        outputs.dtype(), outputs.data() + first * size, end - first);
    const std::scoped_lock lock(mutex);
    if (count > 0 && (found.count == 0 || first < found.first)) found.first = first;
    found.count += count;
  });
  while (found.count > 0 && std::isfinite(outputs.value(found.first))) ++found.first;
  return found;
}

}  // namespace fp8check::fast
#endif
