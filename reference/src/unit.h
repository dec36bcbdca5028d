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

using Family = std::variant<OneWindow, InterleavedGroups, FlooredHalves, ExactStep, IntegerStep>;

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
  bool operator==(const Unit&) const = default;
};

std::string_view name_of(Evidence evidence);

// Whether the unit is known to keep fewer bits than f32.
bool is_narrow(const Unit& unit);

// Products that share one e8m0 scale inside a unit.
constexpr int64_t kUnitScaleBlock = 32;

// Contiguous codes along k.
struct Row {
  Dtype dtype;
  const std::byte* codes;
  const uint8_t* scales = nullptr;  // e8m0, one for each kUnitScaleBlock codes
};

// d as a code of the accumulator's format (f32, f16 or int32), as is c. A last, partial step is
// filled with zeros.
uint32_t dot(const Unit& unit, const Row& a, const Row& b, int64_t k, Dtype accumulator,
             uint32_t c);

}  // namespace fp8check
