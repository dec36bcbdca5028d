// Plain loops, which the compiler vectorises once for each width. No operation is fused or
// reordered, so every width gives the same bits.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <functional>
#include <span>

namespace fp8check::fast {

// It follows Highway's choice of target.
enum class Vectors : uint8_t { baseline, avx2, avx512 };
Vectors widest_vectors();

#ifdef __x86_64__
template <class Loop>
[[gnu::flatten, gnu::target("avx2,fma")]] auto on_avx2(const Loop& loop) {
  return loop();
}

template <class Loop>
[[gnu::flatten, gnu::target("avx512f,avx512dq,avx512vl,avx512bw,fma")]] auto on_avx512(
    const Loop& loop) {
  return loop();
}
#endif

// Returns loop(). What it calls is vectorised only if it can be inlined.
template <class Loop>
auto vectorised(const Loop& loop) {
#ifdef __x86_64__
  const Vectors vectors = widest_vectors();
  if (vectors == Vectors::avx512) return on_avx512(loop);
  if (vectors == Vectors::avx2) return on_avx2(loop);
#endif
  return loop();
}

// Calls body(i) for each i in [0, count). `body` should capture by value, so that the compiler sees
// that its stores change no capture.
template <class Body>
void for_each_index(int64_t count, const Body& body) {
  vectorised([&] {
    const Body own = body;
    for (int64_t i = 0, end = count; i < end; ++i) own(i);
  });
}

// The same, but `terms` returns a std::array of doubles, and each of its members is folded over all
// i. The order depends on `count` alone.
template <class Terms, class Fold = std::plus<>>
auto fold_over(int64_t count, const Terms& terms, double start = 0, Fold fold = {}) {
  return vectorised([&] {
    constexpr int64_t kAccumulators = 64;
    const Terms own = terms;
    decltype(own(0)) all;
    constexpr size_t kMembers = all.size();
    double accumulators[kMembers][kAccumulators];
    for (auto& member : accumulators) std::fill_n(member, kAccumulators, start);
    for (int64_t first = 0, end = count; first < end; first += kAccumulators) {
      for (int64_t i = 0, left = std::min(end - first, int64_t{kAccumulators}); i < left; ++i) {
        const auto term = own(first + i);
        for (size_t n = 0; n < kMembers; ++n)
          accumulators[n][i] = fold(accumulators[n][i], term[n]);
      }
    }
    for (size_t n = 0; n < kMembers; ++n) {
      for (int64_t half = kAccumulators / 2; half > 0; half /= 2) {
        for (int64_t i = 0; i < half; ++i)
          accumulators[n][i] = fold(accumulators[n][i], accumulators[n][i + half]);
      }
      all[n] = accumulators[n][0];
    }
    return all;
  });
}

// The greatest of sign * x, where a NaN counts as an infinity of its sign. The first is for use
// inside vectorised().
inline float greatest_here(std::span<const float> values, float sign = 1) {
  // Integers that are in the order of their floats, since only their maximum is vectorised.
  const auto ordered = [](int32_t bits) { return bits ^ (bits >> 31 & INT32_MAX); };
  int32_t most = INT32_MIN;
  for (const float x : values) most = std::max(most, ordered(std::bit_cast<int32_t>(x * sign)));
  return std::bit_cast<float>(ordered(most));
}
inline float greatest(std::span<const float> values, float sign = 1) {
  return vectorised([&] { return greatest_here(values, sign); });
}

}  // namespace fp8check::fast
