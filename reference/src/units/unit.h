// Matrix units: the bit-level arithmetic of d = c + sum of a[k]*b[k]. An instruction is a chain of
// steps in ascending k, and each step's rounded result is the next step's c.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <variant>

#include "fp8check/format.h"

namespace fp8check {

// Products and c are cut toward zero in one window below the largest exponent among them.
struct OneWindow {
  int products;        // in one step
  int alignment_bits;  // kept below the largest exponent
  int result_bits;     // fraction bits of an f32 result
  int least_exponent;  // the window never sits lower; 112 higher with an f16 accumulator
  bool operator==(const OneWindow&) const = default;
};

// Products are cut toward zero in interleaved groups. The group sums and c are then floored.
struct InterleavedGroups {
  int products;
  int groups;         // product k belongs to group k mod groups
  bool drops_tiny_c;  // a c below the window counts as zero, and is not floored
  bool operator==(const InterleavedGroups&) const = default;
};

// Products are floored in two groups of consecutive k, and so are the group sums and c.
struct FlooredHalves {
  int products;
  uint32_t invalid_nan;  // the result of Inf*0 and Inf-Inf
  bool operator==(const FlooredHalves&) const = default;
};

// Each step is summed exactly and rounded to nearest even.
struct ExactStep {
  int products;
  bool operator==(const ExactStep&) const = default;
};

// int8 products, summed in int32.
struct IntegerStep {
  int products;
  bool saturates;  // after each step; otherwise the sum wraps
  bool operator==(const IntegerStep&) const = default;
};

// What `fp8check probe` fits. With an f32 accumulator, it can express each floating-point family
// above. A step sums products into groups, groups into a total, and the total with c. Each stage
// has a window, whose top is the largest exponent among its terms.
struct ParametricUnit {
  static constexpr int kAll = 99;        // as a number of bits: nothing is lost
  static constexpr int kNoFloor = -900;  // as an exponent: below every other

  // Keeps `bits` below some exponent.
  struct Cut {
    int bits = kAll;
    Rounding rounding = Rounding::toward_zero;
    bool operator==(const Cut&) const = default;
  };
  // The exponent that a subnormal counts at: its format's least, f16's least, or its own.
  enum class Subnormal : uint8_t { stored, widened, normalised, flushed };
  enum class Stage : uint8_t { products, groups, total };
  // When a zero result is -0: never; if a negative sum underflows; or also if every term is -0.
  enum class MinusZero : uint8_t { never, underflow, ieee };

  int length = 32;     // K of one instruction: a power of two up to 128, filled with zeros
  int step_mask = 0;   // the bits of k that number a product's step in its instruction
  int group_mask = 0;  // and its group in that step

  Cut product;                             // below the top of its group
  Cut group_sum;                           // below its own exponent
  Cut group;                               // below the top of the groups
  Cut total;                               // below the top of the total and c
  Cut c;                                   // likewise
  Cut guard;                               // of total + c, below its own exponent
  Cut result{23, Rounding::nearest_even};  // likewise

  // Whether a term's exponent is that of its value, and not the one that it was formed at.
  bool normalises_products = false;
  bool normalises_groups = false;
  bool normalises_total = false;

  Stage c_enters = Stage::total;   // the first window that c's exponent can raise
  int c_lead = 0;                  // c's exponent counts as this much less
  int c_reach = kAll;              // a c whose exponent is further below the top counts as zero
  int zero_c_exponent = kNoFloor;  // the exponent of a c of zero
  bool adds_c_last = false;  // an instruction starts from zero, and an IEEE addition brings c in

  Subnormal subnormal_factors = Subnormal::stored;
  Subnormal subnormal_c = Subnormal::stored;
  Subnormal subnormal_results = Subnormal::stored;
  bool products_overflow = false;  // one of 2^128 or more counts as Inf
  bool saturates = false;          // an overflow that is rounded toward zero stays finite
  MinusZero minus_zero = MinusZero::never;
  uint32_t nan = 0x7FFFFFFF;          // from a NaN input
  uint32_t invalid_nan = 0x7FFFFFFF;  // from Inf*0 and Inf-Inf
  bool passes_nan_c = false;          // a NaN c is returned with its quiet bit set
  bool operator==(const ParametricUnit&) const = default;
};

using Family = std::variant<OneWindow, InterleavedGroups, FlooredHalves, ExactStep, IntegerStep,
                            ParametricUnit>;

// Some FP8 "instructions" are a compiler's expansion: 32 products are widened to f16 and take two
// steps, the first over the k with k mod 4 in {0, 1}.
enum class Expansion : uint8_t {
  none,
  chained,     // the first step starts from c
  adds_c_last  // the first step starts from zero, and an IEEE addition brings c in
};

enum class Evidence : uint8_t {
  measured,   // reproduces vectors captured on the hardware
  published,  // a model that its authors validated on the hardware
  assumed     // a stand-in; never gives a replay verdict
};

struct Unit {
  std::string name;
  Family family;
  Evidence evidence;
  Expansion expansion = Expansion::none;
  // From a profile, and new to fp8check. Other instructions of the same name may round otherwise.
  bool probed = false;
  bool operator==(const Unit&) const = default;
};

std::string_view name_of(Evidence evidence);

// Whether the unit is known to keep fewer bits than f32.
bool is_narrow(const Unit& unit);

// Scales that a unit applies itself: one code of one byte for each `block` consecutive k.
struct ScaleFormat {
  Dtype dtype;
  int block;
  bool operator==(const ScaleFormat&) const = default;
};

// Those of the OCP Microscaling (MX) formats.
constexpr int64_t kMxBlock = 32;
constexpr ScaleFormat kMxScales{Dtype::e8m0, kMxBlock};

// A scale with a fraction, such as e4m3, multiplies exactly, and moves the products' exponents by
// its own. Only kMxScales are vectorised, and other kinds run on the scalar model.
struct BlockScale {
  double value;
  int exponent;  // as it is stored, so a subnormal counts at its format's least exponent
};

// Contiguous codes along k.
struct Row {
  Dtype dtype;
  const std::byte* codes;
  const uint8_t* scales = nullptr;
  ScaleFormat scale_format = kMxScales;

  // Element k, without its scale.
  [[nodiscard]] double value(int64_t k) const;
  // The scale of element k: 1 if the row has none.
  [[nodiscard]] BlockScale scale(int64_t k) const;
};

// d as a code of the accumulator's format (f32, f16 or int32), as is c. A last, partial step is
// filled with zeros.
uint32_t dot(const Unit& unit, const Row& a, const Row& b, int64_t k, Dtype accumulator,
             uint32_t c);

}  // namespace fp8check
