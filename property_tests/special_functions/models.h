// The modelled instructions, in the order of the columns of sm_90.txt.
#pragma once

#include <array>
#include <bit>
#include <cstdint>

#include "units/special_functions.h"

namespace fp8check::testing {

struct ModelledInstruction {
  const char* name;
  float (SpecialFunctions::*unary)(float) const = nullptr;
  float (SpecialFunctions::*binary)(float, float) const = nullptr;

  // From bits to bits. An instruction of one operand ignores b.
  [[nodiscard]] uint32_t result(const SpecialFunctions& unit, uint32_t a, uint32_t b) const {
    const auto x = std::bit_cast<float>(a);
    const auto y = std::bit_cast<float>(b);
    return std::bit_cast<uint32_t>(unary != nullptr ? (unit.*unary)(x) : (unit.*binary)(x, y));
  }
};

constexpr std::array<ModelledInstruction, 12> kModelledInstructions{{
    {"ex2.approx.ftz", &SpecialFunctions::ex2_ftz},
    {"ex2.approx", &SpecialFunctions::ex2},
    {"rcp.approx.ftz", &SpecialFunctions::rcp_ftz},
    {"rcp.approx", &SpecialFunctions::rcp},
    {"rsqrt.approx.ftz", &SpecialFunctions::rsqrt_ftz},
    {"rsqrt.approx", &SpecialFunctions::rsqrt},
    {"lg2.approx.ftz", &SpecialFunctions::lg2_ftz},
    {"lg2.approx", &SpecialFunctions::lg2},
    {"div.approx.ftz", nullptr, &SpecialFunctions::div_approx_ftz},
    {"div.approx", nullptr, &SpecialFunctions::div_approx},
    {"div.full.ftz", nullptr, &SpecialFunctions::div_full_ftz},
    {"div.full", nullptr, &SpecialFunctions::div_full},
}};

// The first line of sm_90.txt holds each instruction's sum of result bits over a = b = every 61st
// f32 in [1, 4). That is over 1,000 inputs in each segment, which show a coefficient's last bit.
constexpr uint32_t kFirstSummed = 0x3F800000;
constexpr uint32_t kEndOfSummed = 0x40800000;
constexpr uint32_t kSummedStride = 61;

}  // namespace fp8check::testing
