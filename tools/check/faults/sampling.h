// Samples of a failure's elements, on which to try mutants.
#pragma once

#include <string>
#include <vector>

#include "faults/diagnosis.h"

namespace fp8check {

// At most `most` of the numbers below `count`, evenly spread and in no step with any tile.
std::vector<int64_t> spread(int64_t count, int64_t most);

// The positions of an output's wrong elements, or a spread sample of `most`.
std::vector<int64_t> wrong_in(const Verdict& verdict, const std::string& output,
                              int64_t most = 1 << 14);

// The elements that share a run of 16 in a row with one of a sample of these.
std::vector<int64_t> beside(const std::vector<int64_t>& positions, int64_t columns);

// What "out" holds at the positions of wrong_in().
std::vector<uint64_t> wrong_codes(const Case& failed, const Verdict& verdict);

}  // namespace fp8check
