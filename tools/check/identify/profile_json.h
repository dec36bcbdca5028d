// A profile, as it is stored.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>

#include "core/profile.h"

namespace fp8check {

std::string to_json(const Profile& profile);

// Both throw Error for anything but what to_json() writes, in any layout.
Profile parse_profile(std::string_view text);
std::shared_ptr<const Profile> load_profile(const std::filesystem::path& file);

}  // namespace fp8check
