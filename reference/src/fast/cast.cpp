#include "fast/cast.h"

#include <array>
#include <cfloat>
#include <cmath>
#include <cstring>
#include <mutex>

#include "fast/memory.h"
#include "fast/vectorised.h"
#include "numerics/format_traits.h"

namespace fp8check::fast {
namespace {

// The elements that are converted at a time. Their floats stay in the first-level cache.
constexpr int64_t kChunk = 2048;
// Under this many elements, the scalar functions are as quick, and need no table.
constexpr int64_t kFewElements = 32;
// From this many on, a table with a code for each bf16 repays its making.
constexpr int64_t kManyElements = 1 << 18;

// Calls body(first, count) for chunks that cover the tensor, from several threads.
template <class Body>
void for_each_chunk(const Tensor& tensor, const Body& body) {
  for_each_band(tensor.size(), size_of(tensor.dtype()), [&](int64_t first, int64_t end) {
    for (; first < end; first += kChunk) body(first, std::min(kChunk, end - first));
  });
}

// A view may start at any byte, so elements are moved and never pointed to.
template <class T>
T element_at(const std::byte* data, int64_t index) {
  T element;
  std::memcpy(&element, data + index * sizeof(T), sizeof(T));
  return element;
}

template <class T>
void set_element(std::byte* data, int64_t index, T element) {
  std::memcpy(data + index * sizeof(T), &element, sizeof(T));
}

// Calls visit(an unsigned integer as wide as the codes of a format of up to 32 bits).
template <class Visit>
void with_code_type(Dtype dtype, const Visit& visit) {
  if (size_of(dtype) == 1) return visit(uint8_t{});
  if (size_of(dtype) == 2) return visit(uint16_t{});
  visit(uint32_t{});
}

// The value of each code of a format of up to 16 bits.
const std::vector<float>& values_of_codes(Dtype dtype) {
  static std::array<std::vector<float>, kFormats.size()> tables;
  static std::array<std::once_flag, kFormats.size()> filled;
  std::vector<float>& table = tables[static_cast<size_t>(dtype)];
  std::call_once(filled[static_cast<size_t>(dtype)], [&] {
    for (uint32_t code = 0; code >> 8 * size_of(dtype) == 0; ++code) {
      table.push_back(static_cast<float>(decode(dtype, code)));
    }
  });
  return table;
}

// x cut to an f32, whose last bit is then set if anything was lost. Rounding that to a format of
// two bits fewer gives the same as rounding x.
float rounded_to_odd(double x) {
  const auto nearest = static_cast<float>(x);
  const uint32_t cut = std::bit_cast<uint32_t>(nearest) - (std::abs(nearest) > std::abs(x) ? 1 : 0);
  return std::bit_cast<float>(cut | (nearest != x ? 1 : 0));
}

// encode() for an f32, with no branch. The steps are those of round_magnitude() in format.cpp.
class Encoder {
 public:
  Encoder(const Format& format, Rounding rounding, const std::function<uint32_t(double)>& model)
      : fraction_bits_(format.fraction_bits),
        least_exponent_(127 + format.min_exponent()),
        largest_(format.largest_code),
        first_code_(format.specials == Specials::exponent ? 1 : 0),
        signed_from_(format.specials == Specials::fnuz ? 1 : 0),
        to_nearest_(
            all_if(rounding == Rounding::nearest_even || rounding == Rounding::nearest_away)),
        to_even_(all_if(rounding == Rounding::nearest_even)),
        away_{all_if(rounding == Rounding::up), all_if(rounding == Rounding::down)},
        // e8m0 has no sign, and these bits make any of its codes NaN.
        sign_{0, format.specials == Specials::exponent ? format.nan_code : format.sign_bit()},
        zero_{model(0.0), model(-0.0)},
        overflow_{model(DBL_MAX), model(-DBL_MAX)},
        inf_{model(INFINITY), model(-INFINITY)},
        nan_{model(NAN), model(-NAN)} {}

  [[nodiscard]] uint32_t code(uint32_t f32_code) const {
    constexpr uint32_t kInf = 0x7F800000;
    constexpr uint32_t kHidden = 1 << 23;
    const uint32_t negative = all_if(static_cast<int32_t>(f32_code) < 0);
    const uint32_t bits = f32_code & INT32_MAX;
    // Every significand gets one more bit, so that something is cut even for an f32. A subnormal
    // counts as having the exponent 0, which doubles it again.
    const uint32_t own_exponent = bits >> 23;
    const uint32_t significand = own_exponent == 0 ? bits << 2 : (bits % kHidden + kHidden) << 1;
    const uint32_t exponent = std::max(own_exponent, least_exponent_);
    const uint32_t cut = std::min(24 - fraction_bits_ + exponent - own_exponent, 26U);
    const uint32_t step = 1U << cut;
    const uint32_t is_even = ~(significand >> cut) & 1;
    const uint32_t nudge =
        (to_nearest_ & (step / 2 - (is_even & to_even_))) | (away_.of(negative) & (step - 1));
    const uint32_t kept = (significand + nudge) >> cut;
    const uint32_t counted = ((exponent - least_exponent_) << fraction_bits_) + kept;
    const uint32_t magnitude = std::max(counted, first_code_) - first_code_;

    uint32_t result = select(all_if(magnitude < signed_from_), 0, magnitude | sign_.of(negative));
    result = select(all_if(magnitude > largest_), overflow_.of(negative), result);
    result = select(all_if(bits == 0), zero_.of(negative), result);
    result = select(all_if(bits == kInf), inf_.of(negative), result);
    return select(all_if(bits > kInf), nan_.of(negative), result);
  }

 private:
  // Conditions are masks of all ones or all zeros, which the compiler vectorises.
  static uint32_t all_if(bool condition) { return condition ? ~0U : 0; }
  static uint32_t select(uint32_t mask, uint32_t yes, uint32_t no) {
    return (mask & yes) | (~mask & no);
  }

  struct BySign {
    uint32_t positive, negative;
    [[nodiscard]] uint32_t of(uint32_t is_negative) const {
      return select(is_negative, negative, positive);
    }
  };

  uint32_t fraction_bits_, least_exponent_, largest_, first_code_, signed_from_;
  uint32_t to_nearest_, to_even_;  // masks, as `away_` holds
  BySign away_, sign_, zero_, overflow_, inf_, nan_;
};

// Rounding to odd at bf16's precision keeps all that decides a one-byte code, so a table of the
// codes of bf16 serves every f32. Without AVX-512, it is twice as quick as the encoder.
std::vector<uint8_t> codes_of_bf16(const Encoder& encoder) {
  std::vector<uint8_t> table(1 << 16);
  for_each_index(std::ssize(table), [encoder, codes = table.data()](int64_t i) {
    codes[i] = static_cast<uint8_t>(encoder.code(static_cast<uint32_t>(i) << 16));
  });
  return table;
}

void look_up(const uint8_t* table, const std::byte* floats, int64_t count, std::byte* codes) {
  std::array<uint16_t, kChunk> buffer;
  for_each_index(count, [floats, odd = buffer.data()](int64_t i) {
    const auto bits = element_at<uint32_t>(floats, i);
    odd[i] = static_cast<uint16_t>(bits >> 16 | std::min(bits & 0xFFFF, 1U));
  });
#pragma GCC unroll 8
  for (int64_t i = 0; i < count; ++i) set_element(codes, i, table[buffer[i]]);
}

// The values of `count` elements from `first` on, for a floating-point format of up to 32 bits.
void decode_floats(const Tensor& x, int64_t first, int64_t count, float* values) {
  const std::byte* from = x.data() + first * size_of(x.dtype());
  if (x.dtype() == Dtype::f32) {
    std::copy_n(from, count * sizeof(float), reinterpret_cast<std::byte*>(values));
  } else if (x.dtype() == Dtype::bf16) {
    for_each_index(count, [=](int64_t i) {
      values[i] = std::bit_cast<float>(uint32_t{element_at<uint16_t>(from, i)} << 16);
    });
  } else {
    const float* table = values_of_codes(x.dtype()).data();
    with_code_type(x.dtype(), [&]<class Code>(Code) {
      for (int64_t i = 0; i < count; ++i) values[i] = table[element_at<Code>(from, i)];
    });
  }
}

// A chunk as f32s that round to `to` as its elements do. They are in `buffer`, unless x is f32.
const std::byte* floats_to_round(const Tensor& x, Dtype to, int64_t first, int64_t count,
                                 float* buffer) {
  const std::byte* from = x.data() + first * size_of(x.dtype());
  if (x.dtype() == Dtype::f32) return from;
  if (x.dtype() != Dtype::f64) {
    decode_floats(x, first, count, buffer);
  } else if (to == Dtype::f32) {
    for_each_index(count,
                   [=](int64_t i) { buffer[i] = static_cast<float>(element_at<double>(from, i)); });
  } else {
    for_each_index(count,
                   [=](int64_t i) { buffer[i] = rounded_to_odd(element_at<double>(from, i)); });
  }
  return reinterpret_cast<const std::byte*>(buffer);
}

// The value of an element. An int64 that no double holds is rounded to odd, for the reason above.
double value_to_round(const Tensor& x, int64_t index) {
  const double nearest = x.value(index);
  if (x.dtype() != Dtype::int64 || std::abs(nearest) < 0x1p53) return nearest;
  constexpr int64_t kLow = (1 << 11) - 1;
  const auto whole = static_cast<int64_t>(x.code(index));
  return static_cast<double>((whole & ~kLow) | ((whole & kLow) != 0 ? kLow + 1 : 0));
}

}  // namespace

Tensor cast(const Tensor& x, Dtype to, Rounding rounding,
            const std::function<uint32_t(double)>& model) {
  Tensor codes(to, x.shape());
  const bool needs_every_bit =
      x.dtype() == Dtype::f64 && to == Dtype::f32 && rounding != Rounding::nearest_even;
  if (x.size() < kFewElements || is_integer(x.dtype()) || needs_every_bit) {
    for_each_chunk(x, [&](int64_t first, int64_t count) {
      for (int64_t i = first; i < first + count; ++i)
        codes.set_code(i, model(value_to_round(x, i)));
    });
    return codes;
  }
  const Encoder encoder(format_of(to), rounding, model);
  const std::vector<uint8_t> table = size_of(to) == 1 && x.size() >= kManyElements
                                         ? codes_of_bf16(encoder)
                                         : std::vector<uint8_t>();
  for_each_chunk(x, [&](int64_t first, int64_t count) {
    std::array<float, kChunk> buffer;
    const std::byte* floats = floats_to_round(x, to, first, count, buffer.data());
    std::byte* const into = codes.data() + first * size_of(to);
    if (!table.empty()) return look_up(table.data(), floats, count, into);
    with_code_type(to, [&]<class Code>(Code) {
      for_each_index(count, [=](int64_t i) {
        set_element(into, i, static_cast<Code>(encoder.code(element_at<uint32_t>(floats, i))));
      });
    });
  });
  return codes;
}

Tensor decoded(const Tensor& x) {
  if (x.dtype() == Dtype::f64) return Tensor::copy_of(Dtype::f64, x.shape(), x.data());
  Tensor doubles(Dtype::f64, x.shape());
  for_each_chunk(doubles, [&](int64_t first, int64_t count) {
    std::byte* const into = doubles.data() + first * sizeof(double);
    if (count < kFewElements || is_integer(x.dtype())) {
      for (int64_t i = 0; i < count; ++i) set_element(into, i, x.value(first + i));
      return;
    }
    std::array<float, kChunk> buffer;
    float* const values = buffer.data();
    decode_floats(x, first, count, values);
    for_each_index(count, [=](int64_t i) { set_element<double>(into, i, values[i]); });
  });
  return doubles;
}

Tensor ulp_distances(const Tensor& first, const Tensor& second) {
  const Dtype dtype = first.dtype();
  const Format& format = format_of(dtype);
  Tensor distances(Dtype::f64, first.shape());
  for_each_chunk(distances, [&](int64_t start, int64_t count) {
    std::byte* const into = distances.data() + start * sizeof(double);
    if (format.is_integer() || dtype == Dtype::f64) {
      for (int64_t i = 0; i < count; ++i) {
        set_element(into, i, ulp_distance(dtype, first.code(start + i), second.code(start + i)));
      }
      return;
    }
    const uint32_t sign = format.sign_bit();
    const uint32_t last_number = format.largest_code + (format.specials == Specials::ieee ? 1 : 0);
    const uint32_t nan = format.nan_code;
    // The steps from zero to a code. Every NaN is at DBL_MAX, which is then its distance from any
    // number too.
    const auto place = [=](uint32_t code) {
      const auto steps = static_cast<double>(static_cast<int32_t>(code & ~sign));
      const double signed_steps = (code & sign) != 0 ? -steps : steps;
      return ((code & ~sign) > last_number) | (code == nan) ? DBL_MAX : signed_steps;
    };
    const std::byte* const x = first.data() + start * format.bytes();
    const std::byte* const y = second.data() + start * format.bytes();
    with_code_type(dtype, [&]<class Code>(Code) {
      for_each_index(count, [=](int64_t i) {
        const double steps =
            std::abs(place(element_at<Code>(x, i)) - place(element_at<Code>(y, i)));
        set_element<double>(into, i, steps == DBL_MAX ? INFINITY : steps);
      });
    });
  });
  return distances;
}

}  // namespace fp8check::fast
