// Picks a kernel for the unit, and walks the panels strip by strip.
#include "fast/multiply.h"

#include <memory>
#include <numeric>

#include "fast/parametric_kernel.h"
#include "fast/simd.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "fast/multiply.cpp"
#include <hwy/foreach_target.h>  // before the headers that are compiled for each target

#include "fast/float_kernel-inl.h"
#include "fast/narrow_kernel-inl.h"
#include "fast/wide_kernel-inl.h"

HWY_BEFORE_NAMESPACE();
namespace fp8check::fast::HWY_NAMESPACE {
namespace {

// B is unpacked this many strips at a time.
constexpr int64_t kStrips = 8;

// Room for those, and for one strip of A.
template <class Strip>
Strip* scratch() {
  thread_local const auto strips = std::make_unique<std::array<Strip, kStrips + 1>>();
  return strips->data();
}

// The most K that a strip holds in whole spans and scale blocks; 0 if there is none.
int64_t depth_for(int64_t span) {
  if (span <= 0) return 0;
  return kDepth % span == 0 ? kDepth : kDepth - kDepth % std::lcm(span, kMxBlock);
}

template <class Kernel>
void walk(const Kernel& kernel, const Panel& a, const Panel& b, int64_t k, float* c,
          int64_t stride) {
  auto* strips = scratch<typename Kernel::Strip>();
  const int64_t depth = depth_for(kernel.span());
  for (int64_t column = 0; column < b.rows; column += kStrips * kStrip) {
    const int64_t count = std::min(kStrips, ceil_div(b.rows - column, kStrip));
    for (int64_t begin = 0; begin < k; begin += depth) {
      const int64_t length = std::min(depth, k - begin);
      for (int64_t i = 0; i < a.rows; i += kStrip) {
        const Panel left = a.part(i, kStrip, begin);
        kernel.unpack(left, length, strips[0]);
        for (int64_t s = 0; s < count; ++s) {
          const int64_t j = column + s * kStrip;
          const Panel right = b.part(j, kStrip, begin);
          // With one strip of A, no strip of B is used twice, and one place keeps them in L1.
          auto& strip = strips[a.rows > kStrip ? 1 + s : 1];
          if (i == 0) kernel.unpack(right, length, strip);
          kernel.multiply(left, strips[0], right, strip, length, c + i * stride + j, stride);
        }
      }
    }
  }
}

void multiply_windows(const Unit& unit, const Panel& a, const Panel& b, int64_t k, float* c,
                      int64_t stride) {
  walk(WideKernel<OneWindow>{unit, std::get<OneWindow>(unit.family)}, a, b, k, c, stride);
}

// False if the unit is of another family, or its parameters are left to the scalar model.
template <class Family>
bool multiply_as(const Unit& unit, const Panel& a, const Panel& b, int64_t k, float* c) {
  const auto* family = std::get_if<Family>(&unit.family);
  if (family == nullptr || !is_usual(*family)) return false;
  const WideKernel<Family> kernel{unit, *family};
  constexpr bool kWindow = std::is_same_v<Family, OneWindow>;
  if (kernel.expanded() && (!kWindow || family->products % 2 != 0)) return false;
  if (depth_for(kernel.span()) == 0) return false;
#ifdef FP8CHECK_NARROW_KERNEL
  if constexpr (kWindow) {
    if (NarrowKernel::takes(unit, a, b)) {
      walk(NarrowKernel{unit, *family, multiply_windows}, a, b, k, c, b.rows);
      return true;
    }
  }
#endif
  if constexpr (kWindow) {
    FloatKernel::takes(unit, a, b)
        ? walk(FloatKernel{unit, *family, multiply_windows}, a, b, k, c, b.rows)
        : multiply_windows(unit, a, b, k, c, b.rows);
  } else {
    walk(kernel, a, b, k, c, b.rows);
  }
  return true;
}

}  // namespace

// False if no vector kernel takes the unit.
bool multiply_panels(const Unit& unit, const Panel& a, const Panel& b, int64_t k, float* c) {
  return is_operand(a.first.dtype) && is_operand(b.first.dtype) &&
         (multiply_as<OneWindow>(unit, a, b, k, c) || multiply_as<ExactStep>(unit, a, b, k, c) ||
          multiply_as<InterleavedGroups>(unit, a, b, k, c) ||
          multiply_as<FlooredHalves>(unit, a, b, k, c));
}

}  // namespace fp8check::fast::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace fp8check::fast {

HWY_EXPORT(multiply_panels);

Panel Panel::part(int64_t row, int64_t count, int64_t k) const {
  Row start = first;
  start.codes += row * stride + k * size_of(first.dtype);
  if (start.scales != nullptr) start.scales += row * scale_stride + k / first.scale_format.block;
  return {start, std::min(count, rows - row), stride, scale_stride};
}

void multiply(const Unit& unit, const Panel& a, const Panel& b, int64_t k, float* c) {
  // The vector kernels know only MX scales. They leave other kinds to the scalar model.
  if (a.first.scale_format == kMxScales && b.first.scale_format == kMxScales) {
    if (const auto* parametric = std::get_if<ParametricUnit>(&unit.family)) {
      return multiply(*parametric, a, b, k, c);
    }
    if (HWY_DYNAMIC_DISPATCH(multiply_panels)(unit, a, b, k, c)) return;
  }
  for (int64_t i = 0; i < a.rows; ++i) {
    for (int64_t j = 0; j < b.rows; ++j, ++c) *c = scalar_dot(unit, a, b, i, j, k, *c);
  }
}

}  // namespace fp8check::fast
#endif
