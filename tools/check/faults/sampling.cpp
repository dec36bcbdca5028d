#include <algorithm>
#include <cmath>

#include "core/contract.h"
#include "faults/diagnosis.h"
#include "numerics/random.h"

namespace fp8check {

std::vector<int64_t> spread(int64_t count, int64_t most) {
  const int64_t parts = std::min(count, most);
  std::vector<int64_t> sample(parts);
  Random random(0);
  for (int64_t i = 0; i < parts; ++i) {
    const int64_t first = i * count / parts;
    sample[i] = first + random.below((i + 1) * count / parts - first);
  }
  return sample;
}

std::vector<int64_t> wrong_in(const Verdict& verdict, const std::string& output, int64_t most) {
  const auto map = std::ranges::find(verdict.maps, output, &ErrorMap::tensor);
  if (map == verdict.maps.end()) return {};
  std::vector<int64_t> sample = spread(std::ranges::count(map->wrong, true), most);
  auto next = sample.begin();
  for (int64_t i = 0, seen = 0; next != sample.end(); ++i) {
    if (map->wrong[i] && seen++ == *next) *next++ = i;
  }
  return sample;
}

std::vector<int64_t> beside(const std::vector<int64_t>& positions, int64_t columns) {
  std::vector<int64_t> all;
  for (const int64_t i : spread(std::ssize(positions), 32)) {
    const int64_t column = positions[i] % columns;
    for (int64_t j = column / 16 * 16; j < std::min(column / 16 * 16 + 16, columns); ++j) {
      all.push_back(positions[i] - column + j);
    }
  }
  return all;
}

std::vector<uint64_t> wrong_codes(const Case& failed, const Verdict& verdict,
                                  const std::string& output) {
  std::vector<uint64_t> codes;
  for (const int64_t i : wrong_in(verdict, output))
    codes.push_back(failed.tensors.at(output).code(i));
  return codes;
}

bool same_code(Dtype dtype, uint64_t first, uint64_t second) {
  return first == second || (std::isnan(decode(dtype, first)) && std::isnan(decode(dtype, second)));
}

bool OutputSample::weigh(Candidate& candidate, const Test& gives, const Test& contradicts) const {
  if (!std::ranges::all_of(wrong, gives)) return false;
  candidate.near += std::ranges::count_if(near, contradicts);
  candidate.far += std::ranges::count_if(far, contradicts);
  return true;
}

OutputSample sample_of(const Case& failed, const Verdict& verdict, const std::string& output) {
  const Tensor& got = failed.tensors.at(output);
  const std::vector<int64_t> wrong = wrong_in(verdict, output);
  return {output, wrong, beside(wrong, got.shape().empty() ? 1 : got.shape().back()),
          spread(got.size(), 4096)};
}

bool gives_samples(const RunKernel& kernel, const Case& failed,
                   const std::vector<OutputSample>& samples, Candidate& candidate) {
  Case mutant = with_blank_outputs(failed);
  kernel(mutant);
  return std::ranges::all_of(samples, [&](const OutputSample& sample) {
    const Tensor& own = mutant.tensors.at(sample.output);
    const Tensor& got = failed.tensors.at(sample.output);
    const auto gives = [&](int64_t i) {
      return same_code(got.dtype(), own.code(i), got.code(i)) ||
             (!sample.signed_zeros && own.value(i) == got.value(i));
    };
    return sample.weigh(candidate, gives, std::not_fn(gives));
  });
}

}  // namespace fp8check
