#include "faults/sampling.h"

#include <algorithm>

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

std::vector<uint64_t> wrong_codes(const Case& failed, const Verdict& verdict) {
  std::vector<uint64_t> codes;
  for (const int64_t i : wrong_in(verdict, "out"))
    codes.push_back(failed.tensors.at("out").code(i));
  return codes;
}

}  // namespace fp8check
