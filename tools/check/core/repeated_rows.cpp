#include "core/repeated_rows.h"

#include <algorithm>
#include <unordered_map>

#include "core/random_data.h"
#include "core/tensors.h"
#include "io/file.h"

namespace fp8check {

int64_t affordable_rows(int64_t rows, int64_t length, int64_t most) {
  // A single row that is taken for another goes unseen if the two are equal.
  constexpr int64_t kFewestRows = 17;
  return std::min(rows, std::max(most / length, kFewestRows));
}

void repeat_rows(Case& made, const Names& names, int64_t rows, Random random) {
  const int64_t present = made.tensors.at(names.front()).shape()[0];
  if (present == rows) return;
  std::vector<int64_t> sources;
  while (std::ssize(sources) < rows) {
    std::vector<int64_t> stretch = shuffled(present, random);
    if (!sources.empty() && stretch.front() == sources.back()) std::ranges::reverse(stretch);
    sources.insert(sources.end(), stretch.begin(), stretch.end());
  }
  sources.resize(rows);
  for (auto& [name, tensor] : made.tensors) {
    if (std::ranges::count(names, name) > 0) tensor = gather(tensor, 0, sources);
  }
}

EqualRows::EqualRows(const std::vector<Tensor>& tensors) : set_of(tensors.front().shape()[0]) {
  const size_t rows = set_of.size();
  int64_t count = rows == 0 ? 0 : 1;
  // Each tensor divides the sets further.
  for (const Tensor& tensor : tensors) {
    const std::string_view bytes = bytes_of(tensor);
    std::vector<std::unordered_map<std::string_view, int64_t>> parts(count);
    count = 0;
    for (size_t row = 0; row < rows; ++row) {
      const size_t length = bytes.size() / rows;
      const auto [part, is_new] =
          parts[set_of[row]].try_emplace(bytes.substr(row * length, length), count);
      set_of[row] = part->second;
      count += is_new ? 1 : 0;
    }
  }
  sets.resize(count);
  for (int64_t row = 0; row < std::ssize(set_of); ++row) sets[set_of[row]].push_back(row);
  for (const std::vector<int64_t>& set : sets) firsts.push_back(set.front());
}

}  // namespace fp8check
