// What a run covered, how a report says so, and whether that is enough for a pass.
#pragma once

#include "fp8check/case.h"
#include "fp8check/report.h"

namespace fp8check {

// Sets the contract and the dimensions in the report's scope, from the cases that were judged.
// The profile, which may be null, has a say in which values are the defaults.
void measure_scope(Report& report, const std::shared_ptr<const Profile>& profile);

// Widens the ranges to hold a case's shape.
void add_shape(std::vector<DimensionRange>& ranges, const Verdict& verdict);

// Such as "M 1-1100, N 128".
std::string ranges_in_words(const std::vector<DimensionRange>& ranges);

// Widens `scope` to hold `other` too.
void add_scope(Coverage& scope, const Coverage& other);

// Unless the report is only a part of a run, adds a case that was not run for the kinds of probe
// that were always refused, for each table of this GPU in which no row was judged, and for each
// kernel of a sweep that passed without meeting every probe.
void add_gaps(Report& report);

// A case that stands for something that was not run.
Verdict not_run(const std::string& name, const std::string& why);

// The number of cases in which each kind of probe, or "strided", was refused.
std::map<std::string, size_t> count_refusals(const Report& report);

struct Refusals {
  std::vector<std::string> counts;  // such as "ties in 3 cases"
  std::string reason;               // the first that the kernel gave
};

// Of gaps between rows, or else of probes.
Refusals refusals_in(const Report& report, bool strides);

// The level, shapes and limits; the contract; what the kernel refused; what was left out; and what
// ran after the plan. Each has a label, and those with nothing to say are left out.
std::vector<std::pair<std::string, std::string>> scope_lines(const Report& report);

// The first two of those with their labels, and with the seed. The contract is cut to `width`.
std::vector<std::string> brief_scope(const Report& report, size_t width);

// How tight a pass by `bound` is, over these cases; and the same in a few words, in parentheses.
std::string margin_of(const std::vector<const Verdict*>& passed);
std::string brief_margin_of(const std::vector<const Verdict*>& passed);

}  // namespace fp8check
