#include "run/large_cases.h"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cmath>

#include "core/pool.h"
#include "core/shape_size.h"

namespace fp8check {
namespace {

ShapeSize size_for(const Request& request) {
  const Plan valid = validated(request);
  return {valid, find_operation(request.kernel).probes(valid).covering};
}

// Its kind of probe, with the octave and with the alignment of each length.
Names traits_of(const PlannedCase& planned) {
  Names traits;
  for (size_t back = 1; back <= planned.shape.size(); ++back) {
    const auto length = static_cast<uint64_t>(planned.shape[planned.shape.size() - back]);
    traits.push_back(fmt::format("{} {} <{}", planned.probe, back, std::bit_width(length)));
    traits.push_back(fmt::format("{} {} %{}", planned.probe, back, std::countr_zero(length)));
  }
  return traits;
}

}  // namespace

Names leave_out_large_cases(const Request& request, Scarce scarce,
                            std::vector<PlannedCase>& cases) {
  constexpr double kMostBytesOfFiles = 9e8;
  constexpr double kMostShareOfTime = 1;  // of what the listed cases take
  constexpr double kEmulatedProduct = 0x1p-3;
  constexpr double kBytesForAnElement = 12;  // the case, its buffers and the expected values
  const ShapeSize size = size_for(request);
  const auto cost_of = [&](const PlannedCase& planned) {
    return scarce == Scarce::file_space ? size.input_bytes(planned.shape)
                                        : size.cost(planned.shape, kEmulatedProduct);
  };
  double listed = 0;
  std::multimap<double, const PlannedCase*> covering;
  for (const PlannedCase& planned : cases) {
    // Neither a file nor the emulation has room for a pool.
    const bool is_too_large = is_pool_probe(planned.probe) && scarce != Scarce::memory;
    if (planned.is_covering) covering.emplace(is_too_large ? INFINITY : cost_of(planned), &planned);
    listed += planned.is_covering ? 0 : cost_of(planned);
  }
  double budget = scarce == Scarce::memory           ? INFINITY
                  : scarce == Scarce::emulation_time ? kMostShareOfTime * listed
                                                     : kMostBytesOfFiles - listed;
  const auto memory = static_cast<double>(sysconf(_SC_PHYS_PAGES) * getpagesize());
  Names left_out;
  for (const auto& [cost, planned] : covering) {
    budget -= cost;
    if (budget < 0 || kBytesForAnElement * size.largest(planned->shape) > memory) {
      left_out.push_back(planned->name);
    }
  }
  const std::set<std::string> names(left_out.begin(), left_out.end());
  std::erase_if(cases, [&](const PlannedCase& planned) { return names.contains(planned.name); });
  return left_out;
}

FailureBudget::FailureBudget(const Request& request, const std::vector<PlannedCase>& cases) {
  constexpr double kShareThatMayFail = 1.0 / 16;
  constexpr double kMostFailures = 200;  // of one kind
  const ShapeSize size = size_for(request);
  std::map<std::string, double> totals;
  for (const PlannedCase& planned : cases) {
    if (planned.is_covering) totals[planned.probe] += size.cost(planned.shape);
  }
  for (const PlannedCase& planned : cases) {
    if (!planned.is_covering) continue;
    const double share = size.cost(planned.shape) / (kShareThatMayFail * totals[planned.probe]);
    shares_[planned.name] = std::max(share, 1 / kMostFailures);
  }
}

bool FailureBudget::allows(const PlannedCase& planned) const {
  constexpr int kEnoughEvidence = 4;
  const auto spent = spent_.find(planned.probe);
  if (!planned.is_covering || spent == spent_.end() || spent->second < 1) return true;
  return std::ranges::none_of(traits_of(planned), [&](const std::string& trait) {
    return evidence_.contains(trait) && evidence_.at(trait) >= kEnoughEvidence;
  });
}

void FailureBudget::note(const PlannedCase& planned, bool failed) {
  for (const std::string& trait : traits_of(planned)) evidence_[trait] += failed ? 1 : -8;
  if (failed && planned.is_covering) spent_[planned.probe] += shares_.at(planned.name);
}

}  // namespace fp8check
