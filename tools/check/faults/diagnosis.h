// What can be said of failures without knowing the operation.
#pragma once

#include "fp8check/case.h"
#include "fp8check/report.h"
#include "numerics/names.h"

namespace fp8check {

// Whether `holds` is true of the position of every wrong element. False if the maps show none, or
// show an output in another layout than its own. It needs one cell for each element.
bool all_wrong_elements(const Case& judged, const Verdict& verdict,
                        const std::function<bool(const std::string&, int64_t)>& holds);

// A fault whose mutant gives every wrong element that was sampled.
struct Candidate {
  std::string kind, how;
  // Right elements that the mutant would have made wrong: beside the wrong ones, and anywhere.
  int64_t near = 0, far = 0;
};

// Tries `count` faults in parallel, and keeps those that are candidates, in their order.
std::vector<Candidate> find_candidates(
    int64_t count, const std::function<std::optional<Candidate>(int64_t)>& try_fault);

// Names the candidates, the least contradicted first. `codes` are those of the sampled wrong
// elements. A kind is confirmed only if they are too many for chance, and no other kind explains
// them, here or already in the verdict. Otherwise it is a hypothesis.
void rank_candidates(std::vector<Candidate> candidates, const std::vector<uint64_t>& codes,
                     Verdict& verdict);

// Names an output that is all zero, or whose wrong elements look as if they were never written.
void diagnose_blanks(const Case& failed, Verdict& verdict);

// The kinds of fault that a report's failures name, the likeliest first. A hypothesis counts for
// little, and for less still among several.
Names likeliest_faults(const Report& report);

}  // namespace fp8check
