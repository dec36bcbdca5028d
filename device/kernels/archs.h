// The archs that the built-in kernels run on, and the instructions that they use on each. The
// reference has a table of its own, since the two must share nothing.
#pragma once

#include <algorithm>
#include <string>
#include <string_view>
#include <vector>

#include "kernels/call.h"

namespace fp8check::device {

// Each names a struct in arch/.
enum class InstructionId : uint8_t {
  wgmma,
  mma_sync,
  widened_f16,
  mfma,
  scaled_mfma,
  wmma_8_bit,
  wmma_16_bit
};

// Kinds of operand, as the bits of a mask.
constexpr int kOcpFp8 = 1, kFnuzFp8 = 2, kHalves = 4, kInt8 = 8;

// 0 for a format that no instruction takes.
inline int operand_kind(Format format) {
  if (is_fp8(format)) return is_fnuz(format) ? kFnuzFp8 : kOcpFp8;
  if (is_half(format)) return kHalves;
  return format == Format::int8 ? kInt8 : 0;
}

struct ArchRow {
  struct Instruction {
    std::string_view unit;  // as the key `unit` names it
    InstructionId id;
    int operand_kinds;
    bool applies_scales = false;  // e8m0, one for each 32 of K

    // Only FP8 formats can be mixed.
    [[nodiscard]] bool takes(Format a, Format b) const {
      return (operand_kinds & operand_kind(a)) != 0 && (operand_kinds & operand_kind(b)) != 0 &&
             (a == b || (is_fp8(a) && is_fp8(b)));
    }
  };

  std::string_view name;                  // or, for the archs with no row, how their names start
  bool wide_half_unit;                    // its 16-bit unit is known to keep as many bits as f32
  std::vector<Instruction> instructions;  // fastest first

  [[nodiscard]] bool applies_scales() const {
    return std::any_of(instructions.begin(), instructions.end(),
                       [](const Instruction& each) { return each.applies_scales; });
  }
};

// Whether the kernels can be compiled for a GPU of this arch. backends/gpu.cmake has the same rule.
inline bool has_gpu_code(std::string_view arch) {
  if (arch.starts_with("sm_")) return arch.size() > 5 || arch >= "sm_80";
  return arch == "gfx942" || arch == "gfx950" || arch == "gfx1200" || arch == "gfx1201";
}

inline const ArchRow& arch_of(const Call& call) {
  using Id = InstructionId;
  constexpr int kFamilies = 4;  // the last rows
  constexpr ArchRow::Instruction kMmaSync{"mma.sync", Id::mma_sync, kOcpFp8 | kHalves | kInt8};
  static const std::vector<ArchRow> archs{
      {"sm_89", true, {kMmaSync}},
      {"sm_90",
       true,
       {{"wgmma", Id::wgmma, kOcpFp8 | kHalves | kInt8},
        kMmaSync,
        {"widened-f16", Id::widened_f16, kOcpFp8}}},
      {"sm_100", true, {kMmaSync}},
      {"sm_120", true, {kMmaSync}},
      {"gfx942", true, {{"mfma", Id::mfma, kFnuzFp8 | kHalves | kInt8}}},
      {"gfx950",
       false,
       {{"mfma", Id::scaled_mfma, kOcpFp8, true}, {"mfma", Id::mfma, kHalves | kInt8}}},
      {"gfx1201",
       true,
       {{"wmma", Id::wmma_8_bit, kOcpFp8 | kInt8}, {"wmma", Id::wmma_16_bit, kHalves}}},
      {"cpu",
       false,
       {{"exact", Id::wmma_8_bit, kOcpFp8 | kFnuzFp8 | kInt8},
        {"exact", Id::wmma_16_bit, kHalves}}},
      // Any other arch has its family's instructions, in emulation at least.
      {"sm_", false, {kMmaSync}},
      {"gfx94", false, {{"mfma", Id::mfma, kFnuzFp8 | kHalves | kInt8}}},
      {"gfx9", false, {{"mfma", Id::mfma, kOcpFp8 | kHalves | kInt8}}},
      {"gfx",
       false,
       {{"wmma", Id::wmma_8_bit, kOcpFp8 | kInt8}, {"wmma", Id::wmma_16_bit, kHalves}}},
  };
  const std::string name = call.arch();
  auto found = std::find_if(archs.begin(), archs.end(),
                            [&](const ArchRow& arch) { return arch.name == name; });
  if (found == archs.end()) {
    found = std::find_if(archs.end() - kFamilies, archs.end(),
                         [&](const ArchRow& family) { return name.starts_with(family.name); });
  }
  if (found == archs.end()) unsupported("the built-in kernel does not know the arch " + name);
  return *found;
}

}  // namespace fp8check::device
