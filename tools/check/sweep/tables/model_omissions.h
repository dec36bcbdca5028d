// The parts of a model that a sweep has no rows for.
#pragma once

#include <set>

#include "sweep/tables/json_table.h"

namespace fp8check::tables {

// Warnings that name them. `used` has the keys of the language model that gave a row its shape.
Names omissions_of(const Source& source, const nlohmann::json& whole,
                   const nlohmann::json& language_model, const std::set<std::string>& used);

}  // namespace fp8check::tables
