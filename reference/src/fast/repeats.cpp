#include "fast/repeats.h"

#include <atomic>
#include <cmath>
#include <cstring>
#include <numeric>
#include <span>
#include <string_view>
#include <unordered_map>
#include <unordered_set>
#include <utility>

#include "fast/gemm.h"
#include "fast/memory.h"

namespace fp8check::fast {
namespace {

constexpr int64_t kLeastSaving = 4;

// So that the ratio of any two powers is an f32.
constexpr int kMostShift = 60;

uint64_t hash_of(const void* data, int64_t bytes) {
  return std::hash<std::string_view>()(
      {static_cast<const char*>(data), static_cast<size_t>(bytes)});
}

// Eight independent chains, which keep pace with memory.
uint64_t hash_of_long(const std::byte* data, int64_t bytes) {
  std::array<uint64_t, 8> chains{};
  for (; bytes >= 64; bytes -= 64) {
    for (uint64_t& chain : chains) {
      uint64_t word = 0;
      std::memcpy(&word, data, sizeof(word));
      data += sizeof(word);
      chain = std::rotl((chain ^ word) * 0x9E3779B97F4A7C15, 29);
    }
  }
  return hash_of(chains.data(), sizeof(chains)) ^ hash_of(data, bytes);
}

class Rows {
 public:
  // `bias` has an entry for each row, or none. Without `shifts`, scales must be equal.
  Rows(const Operand& operand, std::span<const float> bias, bool shifts)
      : operand_(operand),
        bias_(bias),
        shifts_(shifts),
        count_(operand.codes.shape()[0]),
        bytes_(operand.codes.shape()[1] * size_of(operand.codes.dtype())) {}

  // There are at least this many classes. It reads only the start of each row.
  [[nodiscard]] int64_t fewest_classes() const {
    std::unordered_set<uint64_t> starts;
    for (int64_t row = 0; row < count_; ++row) {
      starts.insert(hash_of(codes(row), std::min<int64_t>(bytes_, 32)));
    }
    return std::ssize(starts);
  }

  [[nodiscard]] RowClasses classes() const {
    const std::vector<int64_t> twins = first_twins();
    RowClasses classes{std::vector<int64_t>(count_), std::vector<float>(count_), {}, {}};
    for (int64_t row = 0; row < count_; ++row) {
      if (twins[row] == row) {
        classes.of[row] = classes.count();
        classes.least.push_back(row);
        classes.greatest.push_back(row);
      }
      const int64_t own = classes.of[row] = classes.of[twins[row]];
      if (shift(row) < shift(classes.least[own])) classes.least[own] = row;
      if (shift(row) > shift(classes.greatest[own])) classes.greatest[own] = row;
    }
    for (int64_t row = 0; row < count_; ++row) {
      classes.factor[row] =
          static_cast<float>(pow2(shift(row) - shift(classes.least[classes.of[row]])));
    }
    return classes;
  }

 private:
  [[nodiscard]] const std::byte* codes(int64_t row) const { return operand_.row(row, 0).codes; }
  [[nodiscard]] std::span<const float> scales(int64_t row) const {
    return std::span(operand_.scales)
        .subspan(row / operand_.rows_per_scale * operand_.groups, operand_.groups);
  }

  // The exponent of the row's first scale that has one.
  [[nodiscard]] int shift(int64_t row) const {
    for (const float scale : scales(row)) {
      if (scale == 0 || !std::isfinite(scale)) continue;
      return shifts_ && std::abs(exponent_of(scale)) <= kMostShift ? exponent_of(scale) : 0;
    }
    return 0;
  }

  // The bits of its scales and bias, with the shift taken out.
  [[nodiscard]] std::vector<uint64_t> numbers(int64_t row) const {
    const double unit = pow2(-shift(row));
    std::vector<uint64_t> bits;
    bits.reserve(operand_.groups + 1);
    for (const float scale : scales(row)) bits.push_back(std::bit_cast<uint64_t>(scale * unit));
    if (!bias_.empty()) bits.push_back(std::bit_cast<uint64_t>(bias_[row] * unit));
    return bits;
  }

  // For each row, an earlier one of its class that has none itself; or else the row.
  [[nodiscard]] std::vector<int64_t> first_twins() const {
    std::vector<uint64_t> hashes(count_);
    for_each_band(count_, bytes_, [&](int64_t first, int64_t end) {
      for (int64_t row = first; row < end; ++row) {
        const std::vector<uint64_t> bits = numbers(row);
        hashes[row] = hash_of_long(codes(row), bytes_) + hash_of(bits.data(), 8 * std::ssize(bits));
      }
    });
    std::vector<int64_t> twins(count_);
    std::unordered_map<uint64_t, int64_t> first_with;
    for (int64_t row = 0; row < count_; ++row) {
      twins[row] = first_with.try_emplace(hashes[row], row).first->second;
    }
    // A hash only proposes.
    for_each_band(count_, bytes_, [&](int64_t first, int64_t end) {
      for (int64_t row = first; row < end; ++row) {
        const int64_t twin = twins[row];
        const bool same = twin == row || (std::memcmp(codes(row), codes(twin), bytes_) == 0 &&
                                          numbers(row) == numbers(twin));
        if (!same) twins[row] = row;
      }
    });
    return twins;
  }

  const Operand& operand_;
  std::span<const float> bias_;
  bool shifts_;
  int64_t count_, bytes_;
};

Operand select(const Operand& operand, const std::vector<int64_t>& rows) {
  const int64_t k = operand.codes.shape()[1];
  const int64_t bytes = k * size_of(operand.codes.dtype());
  Operand chosen{Tensor(operand.codes.dtype(), {std::ssize(rows), k}), {}, 1, operand.groups};
  for (int64_t i = 0; i < std::ssize(rows); ++i) {
    std::memcpy(chosen.codes.data() + i * bytes, operand.row(rows[i], 0).codes, bytes);
    for (int64_t group = 0; group < operand.groups; ++group) {
      chosen.scales.push_back(operand.scale(rows[i], group));
    }
  }
  return chosen;
}

template <class Code>
std::optional<Tensor> by_class(const Tensor& out, const Repeats& repeats) {
  const int64_t n = std::ssize(repeats.b.of);
  const auto code = [&](int64_t index) {
    Code x = 0;
    std::memcpy(&x, out.data() + index * sizeof(Code), sizeof(Code));
    return x;
  };
  std::atomic<bool> alike = true;
  for_each_band(std::ssize(repeats.a.of), n * sizeof(Code), [&](int64_t first, int64_t end) {
    for (int64_t row = first; row < end && alike; ++row) {
      const int64_t twin = repeats.a.least[repeats.a.of[row]];
      bool same = std::memcmp(out.data() + row * n * sizeof(Code),
                              out.data() + twin * n * sizeof(Code), n * sizeof(Code)) == 0;
      for (int64_t j = 0; twin == row && j < n; ++j) {
        same &= code(row * n + j) == code(row * n + repeats.b.least[repeats.b.of[j]]);
      }
      if (!same) alike = false;
    }
  });
  if (!alike) return std::nullopt;
  Tensor core(out.dtype(), {repeats.a.count(), repeats.b.count()});
  int64_t index = 0;
  for (const int64_t row : repeats.a.least) {
    for (const int64_t column : repeats.b.least) core.set_code(index++, code(row * n + column));
  }
  return core;
}

}  // namespace

std::optional<Repeats> find_repeats(const Gemm& gemm) {
  const int64_t most = gemm.m() * gemm.n() / kLeastSaving;
  if (most == 0 || gemm.k() == 0) return std::nullopt;
  // A factor of a row of `a` would leave the bias behind.
  const Rows a(gemm.a, {}, gemm.bias.empty());
  const Rows b(gemm.b, gemm.bias, true);
  if (a.fewest_classes() * b.fewest_classes() > most) return std::nullopt;
  Repeats repeats{a.classes(), b.classes()};
  if (repeats.a.count() * repeats.b.count() > most) return std::nullopt;
  return repeats;
}

Gemm select(const Gemm& gemm, const std::vector<int64_t>& rows,
            const std::vector<int64_t>& columns) {
  Gemm chosen{select(gemm.a, rows), select(gemm.b, columns), gemm.group, {}, gemm.contract};
  chosen.result_scale = gemm.result_scale;
  for (size_t j = 0; j < columns.size() && !gemm.bias.empty(); ++j) {
    chosen.bias.push_back(gemm.bias[columns[j]]);
  }
  return chosen;
}

// A power of two changes no significand. It matters only to the conditions on range, and each of
// those holds between any two factors at which it holds.
std::optional<std::vector<float>> certified_sums(const Gemm& gemm, const Repeats& repeats) {
  const int64_t n = repeats.b.count();
  std::vector<float> sums(repeats.a.count() * n);
  std::atomic<bool> exact = true;
  parallel_for(repeats.scaled() ? 2 : 1, [&](int64_t greatest) {
    const Gemm core = greatest != 0 ? select(gemm, repeats.a.greatest, repeats.b.greatest)
                                    : select(gemm, repeats.a.least, repeats.b.least);
    for_each_tile(core.m(), n, [&](const Tile& tile) {
      const auto part = exact ? certified_sums(core, tile) : std::nullopt;
      if (!part) exact = false;
      for (int64_t i = 0; part && greatest == 0 && i < tile.rows; ++i) {
        std::copy_n(&(*part)[i * tile.columns], tile.columns,
                    &sums[(tile.row + i) * n + tile.column]);
      }
    });
  });
  return exact ? std::optional(std::move(sums)) : std::nullopt;
}

void spread(const Repeats& repeats, const std::vector<float>& sums,
            const std::function<void(std::span<const int64_t>, std::span<const float>)>& visit) {
  constexpr size_t kMostRows = 256;
  std::vector<std::vector<int64_t>> batches(repeats.a.count());
  for (int64_t row = 0; row < std::ssize(repeats.a.of); ++row) {
    const int64_t own = repeats.a.of[row];
    if (batches[own].size() == kMostRows) batches.push_back(std::exchange(batches[own], {}));
    batches[own].push_back(row);
  }
  parallel_for(std::ssize(batches), [&](int64_t i) {
    const float* own = &sums[repeats.a.of[batches[i].front()] * repeats.b.count()];
    std::vector<float> least(repeats.b.of.size());
    for (size_t j = 0; j < least.size(); ++j) least[j] = own[repeats.b.of[j]] * repeats.b.factor[j];
    visit(batches[i], least);
  });
}

std::optional<Tensor> outputs_by_class(const Tensor& out, const Repeats& repeats) {
  if (size_of(out.dtype()) == 1) return by_class<uint8_t>(out, repeats);
  return size_of(out.dtype()) == 2 ? by_class<uint16_t>(out, repeats)
                                   : by_class<uint32_t>(out, repeats);
}

}  // namespace fp8check::fast
