// The GPUs, as data.
#pragma once

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "units/special_functions.h"
#include "units/unit.h"

namespace fp8check {

enum class Vendor : uint8_t { none, nvidia, amd };

// Where the FP8 convert instructions of different archs disagree. All round to nearest even, with
// subnormals. On AMD, the sources disagree on whether Inf saturates, and HIP's own casts let it
// through. Nor does the ISA say whether the test for overflow comes before the rounding.
struct Converter {
  bool saturates = false;      // by default
  bool keeps_inf = false;      // saturating leaves Inf to overflow
  bool inf_in_doubt = false;   // saturating may take Inf either way
  bool edge_in_doubt = false;  // a value that rounds down to the largest may overflow instead
  uint32_t e4m3_nan = 0;       // the result of a NaN; 0 for the format's own, with the input's sign
  uint32_t e5m2_nan = 0;
  Evidence evidence = Evidence::published;
};

// A matrix instruction: what it multiplies, and how it rounds.
struct Instruction {
  std::vector<std::pair<Dtype, Dtype>> operands;  // each pair of formats that it takes, as a and b
  Unit unit;
  std::optional<ScaleFormat> scales{};  // the block scales that it can apply, if it is given any

  [[nodiscard]] bool takes(Dtype a, Dtype b) const;
};

struct Arch {
  std::string name;
  std::vector<std::string> products;  // other names that users may give
  Vendor vendor;
  Dtype e4m3;  // its native FP8 formats
  Dtype e5m2;
  Converter converter;                    // to those
  std::vector<Instruction> instructions;  // the first that takes a pair of formats is their default
  const SpecialFunctions* special_functions = nullptr;  // null if they have no model

  // units_for() its FP8 formats, and for f16 and bf16.
  [[nodiscard]] std::vector<Unit> fp8_units() const;
  [[nodiscard]] std::vector<Unit> half_units() const;
  // The default for its FP8 formats.
  [[nodiscard]] const Unit& fp8_unit() const;
  // Whether the FP8 instruction with this unit's name can apply block scales.
  [[nodiscard]] bool applies_scales(const Unit& unit) const;
  // Whether the default one can.
  [[nodiscard]] bool scales_in_unit() const { return applies_scales(fp8_unit()); }
};

// Those with a row of their own.
const std::vector<Arch>& all_archs();

// Takes every name that arch_named() does. An arch with no row, such as sm_103, is assumed
// throughout. Throws Error.
const Arch& find_arch(std::string_view name);

// The arch's units that multiply these formats, the default first. There may be none.
std::vector<Unit> units_for(const Arch& arch, Dtype a, Dtype b);

// The arch with `unit` in the place of its unit of that name for these formats, and as the default
// for all that the instruction takes. Throws Error if it has no such unit.
Arch with_default_unit(Arch arch, Dtype a, Dtype b, const Unit& unit);

// The names of all GPUs' units, each once.
std::vector<std::string> unit_names();

// The two ends of what a legal unit may be. They stand in for one whose arithmetic is unknown.
const Unit& narrow_stand_in();
const Unit& exact_stand_in();

}  // namespace fp8check
