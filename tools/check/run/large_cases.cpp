#include "run/large_cases.h"

#include <unistd.h>

#include <algorithm>
#include <cmath>

#include "core/shape_size.h"

namespace fp8check {

Names leave_out_large_cases(const Request& request, Scarce scarce,
                            std::vector<PlannedCase>& cases) {
  constexpr double kMostBytesOfFiles = 9e8;
  constexpr double kMostShareOfTime = 1;  // of what the listed cases take
  constexpr double kEmulatedProduct = 0x1p-3;
  constexpr double kBytesForAnElement = 12;  // the case, its buffers and the expected values
  const Plan valid = validated(request);
  const ShapeSize size(valid, find_operation(request.kernel).probes(valid).covering);
  const auto cost_of = [&](const PlannedCase& planned) {
    return scarce == Scarce::file_space ? size.input_bytes(planned.shape)
                                        : size.cost(planned.shape, kEmulatedProduct);
  };
  double listed = 0;
  std::multimap<double, const PlannedCase*> covering;
  for (const PlannedCase& planned : cases) {
    if (planned.is_covering) covering.emplace(cost_of(planned), &planned);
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

}  // namespace fp8check
