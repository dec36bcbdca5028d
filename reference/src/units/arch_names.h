// What people and libraries call a GPU.
#pragma once

#include <string>
#include <string_view>

#include "numerics/names.h"

namespace fp8check {

// The archs that a name may mean, as "sm_103" or "gfx90a": none if it is unknown, and several for
// one such as "blackwell". It takes sm_100f, 9.0, gfx950:sramecc+:xnack-, cdna4 and "NVIDIA
// H20-3e".
Names archs_named(std::string_view name);

// The one arch that a name means. Throws an Error that gives its choices, or a near name.
std::string arch_named(std::string_view name);

// The products and families that mean this arch and no other.
Names products_of_arch(const std::string& arch);

// Whether all_archs() has it. Any other is assumed throughout.
bool is_listed_arch(std::string_view arch);

}  // namespace fp8check
