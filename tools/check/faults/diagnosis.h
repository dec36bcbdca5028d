// Trying faults on samples of a failure, ranking those that fit, and wording the result.
#pragma once

#include "faults/fault.h"
#include "fp8check/report.h"
#include "numerics/names.h"

namespace fp8check {

// Starts the note on each kind of fault that is only a hypothesis.
constexpr std::string_view kHypothesisNote = "this case cannot tell, but perhaps ";

// Starts the note on a crash in a call that came after the one that was judged.
constexpr std::string_view kLaterCrashNote = "a later run";

// Starts the note that names the wrong configs of an autotuner.
constexpr std::string_view kWrongConfigsNote = "only in config";

// A fault whose mutant gives every wrong element that was sampled.
struct Candidate {
  FaultKind kind;
  std::string description;
  // Right elements that the mutant would have made wrong: beside the wrong ones, and anywhere.
  int64_t near = 0, far = 0;
};

// At most `most` of the numbers below `count`, evenly spread and in no step with any tile.
std::vector<int64_t> spread(int64_t count, int64_t most);

// The positions of an output's wrong elements, or a spread sample of `most`.
std::vector<int64_t> wrong_in(const Verdict& verdict, const std::string& output,
                              int64_t most = 1 << 14);

// The elements that share a run of 16 in a row with one of a sample of these.
std::vector<int64_t> beside(const std::vector<int64_t>& positions, int64_t columns);

// What an output holds at the positions of wrong_in().
std::vector<uint64_t> wrong_codes(const Case& failed, const Verdict& verdict,
                                  const std::string& output = "out");

// Any two NaNs are the same, and the two zeros are not.
bool same_code(Dtype dtype, uint64_t first, uint64_t second);

// The positions in one output at which a mutant is compared with a kernel that failed.
struct OutputSample {
  std::string output;
  std::vector<int64_t> wrong, near, far;
  bool signed_zeros = true;  // whether the two zeros differ

  // Whether the mutant `gives` every wrong element. If so, it counts those that it `contradicts`.
  using Test = std::function<bool(int64_t position)>;
  bool weigh(Candidate& candidate, const Test& gives, const Test& contradicts) const;
};

// wrong_in(), what is beside() that, and a spread of all the elements.
OutputSample sample_of(const Case& failed, const Verdict& verdict, const std::string& output);

// Runs a kernel on a failed case's inputs, and weighs it on each sample.
bool gives_samples(const RunKernel& kernel, const Case& failed,
                   const std::vector<OutputSample>& samples, Candidate& candidate);

// Does that for each fault, and ranks those that give the wrong elements.
void diagnose_by_running(const std::vector<FaultyKernel>& kernels, const Case& failed,
                         const std::vector<OutputSample>& samples, Verdict& verdict);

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
