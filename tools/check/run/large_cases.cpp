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

ShapeSize size_for(Request request) {
  request.checkpoint.clear();  // or its files would be opened again
  const Plan valid = validated(request);
  return {valid, find_operation(request.kernel).probes(valid).covering};
}

// A shape does not tell how large a paged cache is, so this makes the case.
double file_bytes(const PlannedCase& planned) {
  constexpr double kHeaderAndSlack = 8192;
  double bytes = kHeaderAndSlack;
  const Case made = planned.make();
  for (const auto& [name, tensor] : made.tensors) {
    bytes += static_cast<double>(tensor.size() * size_of(tensor.dtype()));
  }
  return bytes;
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
  constexpr double kMostBytesOfFiles = 9.9e8;
  constexpr double kEmulatedProduct = 0x1p-3;
  constexpr double kBytesForAnElement = 12;  // the case, its buffers and the expected values
  const ShapeSize size = size_for(request);
  std::multimap<double, const PlannedCase*> covering;
  double budget = scarce == Scarce::memory ? INFINITY : 0;
  if (scarce == Scarce::file_space) budget = kMostBytesOfFiles;
  for (const PlannedCase& planned : cases) {
    // Neither a file nor the emulation has room for a pool.
    const double cost = is_pool_probe(planned.probe) && scarce != Scarce::memory
                            ? INFINITY
                            : size.cost(planned.shape, kEmulatedProduct);
    if (planned.is_covering) {
      covering.emplace(cost, &planned);
    } else if (scarce == Scarce::emulation_time) {
      budget += cost;  // the others may take as long as the listed cases
    } else if (scarce == Scarce::file_space && budget >= 0) {
      budget -= file_bytes(planned);
    }
  }
  const auto memory = static_cast<double>(sysconf(_SC_PHYS_PAGES) * getpagesize());
  Names left_out;
  for (const auto& [cost, planned] : covering) {
    const bool is_made = scarce == Scarce::file_space && budget >= 0 && std::isfinite(cost);
    budget -= is_made ? file_bytes(*planned) : cost;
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
