// Cutting a failure down to a small case.
#pragma once

#include "fp8check/check.h"

namespace fp8check {

// Saves a case with the subject's outputs, and returns its path. The name is `stem`, and a digest
// of the subject, the contract and `identity`. Throws Error.
std::string save_failure(Case failed, const Subject& subject, const std::filesystem::path& folder,
                         const std::string& stem, const std::string& identity);

// Whether it is a failure with outputs, and one of the first few that are unlike each other.
bool is_worth_shrinking(const Verdict& verdict, const std::vector<Verdict>& earlier);

// Looks for the smallest part of a case on which the subject still fails in the same way, which may
// be the case itself. Saves it in the folder with the subject's outputs, and sets `verdict.shrunk`.
void shrink_and_save(Subject& subject, const Case& failed, const Supports& supports,
                     const std::filesystem::path& folder, Verdict& verdict);

}  // namespace fp8check
