#include <fmt/format.h>

#include "core/operation.h"
#include "core/profile.h"
#include "fp8check/check.h"

namespace fp8check {

std::string version() { return FP8CHECK_VERSION; }

std::string catalog(const Profile* profile) {
  const auto measured = [&](const Arch& arch) {
    return profile != nullptr && profile->arch.name == arch.name ? profile->arch : arch;
  };
  std::string text = "Kernels, with their shapes and keys (defaults first, for gfx950):\n";
  for (const Operation* operation : all_operations()) {
    text += fmt::format("  {}  {}\n      {}\n", operation->name(),
                        fmt::join(operation->dimensions(), "x"), operation->summary());
    for (const Key& key : operation->keys(measured(find_arch("gfx950")))) {
      text += fmt::format("      {}={}{}\n", key.name, fmt::join(key.choices, "|"),
                          key.or_number ? "|NUMBER"
                          : key.or_text ? "|TEXT"
                                        : "");
    }
  }
  text += "\nArchs, with their FP8 format, their FP8 units and the evidence for each model:\n";
  for (const Arch& arch : all_archs()) {
    Names units;
    for (const Unit& unit : units_for(measured(arch), arch.e4m3, arch.e4m3)) {
      units.push_back(fmt::format("{} ({})", unit.name, name_of(unit.evidence)));
    }
    text +=
        fmt::format("  {:<8} {:<9} {}\n", arch.name, name_of(arch.e4m3), fmt::join(units, ", "));
    if (!arch.products.empty())
      text += fmt::format("           also: {}\n", fmt::join(arch.products, " "));
  }
  text += "  Any other, such as sm_103 or gfx1250, has no model, and is assumed as gfx950 is.\n";
  return text + "\nBack ends: auto, device, emulated (each runs the built-in kernel), cublaslt\n";
}

}  // namespace fp8check
