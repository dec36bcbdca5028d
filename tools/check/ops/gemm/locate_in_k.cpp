// Which part of K is wrong. Along a row or column, a part that is lost, repeated or misscaled
// leaves errors that are one multiple of its own sums.
#include <fmt/format.h>

#include <cmath>
#include <numeric>

#include "ops/gemm/diagnosis.h"

namespace fp8check {
namespace {

constexpr size_t kMostElements = 48;
constexpr size_t kLeastElements = 8;

struct ElementError {
  std::vector<double> terms;  // scaled
  double error, noise;
};

ElementError element_at(const FailedMatrix& failed, int64_t row, int64_t column) {
  const Gemm& gemm = failed.output.gemm;
  ElementError element{std::vector<double>(gemm.k()), 0, 0};
  double sum = gemm.bias.empty() ? 0 : gemm.bias[column];
  std::vector<double> magnitudes(ceil_div(gemm.k(), gemm.block()));
  for (int64_t k = 0; k < gemm.k(); ++k) {
    const int64_t group = gemm.group_at(k);
    element.terms[k] = code_value(gemm.a, row * gemm.k() + k) * gemm.a.scale(row, group) *
                       code_value(gemm.b, column * gemm.k() + k) * gemm.b.scale(column, group);
    sum += element.terms[k];
    magnitudes[k / gemm.block()] += std::abs(element.terms[k]);
  }
  const double got = failed.output.out.value(row * gemm.n() + column);
  element.error = got - sum;
  if (!std::isfinite(element.error)) return element;
  const double squares =
      std::inner_product(magnitudes.begin(), magnitudes.end(), magnitudes.begin(), 0.0);
  element.noise = likely_noise(failed, got, std::sqrt(squares));
  return element;
}

// The wrong elements from this one on, along its row or its column, under the same scales if many
// rows share them.
std::vector<ElementError> line_from(const FailedMatrix& failed, int64_t index, bool along_row) {
  const Gemm& gemm = failed.output.gemm;
  const int64_t row = index / gemm.n();
  const int64_t column = index % gemm.n();
  const int64_t shared = (along_row ? gemm.b : gemm.a).rows_per_scale;
  const int64_t length = along_row ? gemm.n() : gemm.m();
  const int64_t first = shared < 32 ? 0 : (along_row ? column : row) / shared * shared;
  const int64_t end = shared < 32 ? length : std::min(first + shared, length);
  std::vector<ElementError> line;
  for (int64_t i = first, tried = 0; i < end && tried < int64_t{kMostElements}; ++i) {
    const auto [y, x] = along_row ? std::pair(row, i) : std::pair(i, column);
    if (!failed.is_wrong(y * gemm.n() + x)) continue;
    ++tried;
    ElementError element = element_at(failed, y, x);
    if (element.noise > 0) line.push_back(std::move(element));
  }
  return line;
}

// How many times [begin, end) is counted, if that explains every error.
std::optional<double> count_of(const std::vector<ElementError>& line, int64_t begin, int64_t end) {
  std::vector<double> parts;
  double products = 0;
  double squares = 0;
  for (const ElementError& element : line) {
    parts.push_back(
        std::accumulate(element.terms.begin() + begin, element.terms.begin() + end, 0.0));
    products += parts.back() / element.noise * (element.error / element.noise);
    squares += parts.back() / element.noise * (parts.back() / element.noise);
  }
  const double excess = products / squares;
  for (size_t i = 0; i < line.size(); ++i) {
    if (!(std::abs(line[i].error - excess * parts[i]) <= line[i].noise)) return std::nullopt;
  }
  return std::abs(1 + excess) < 0x1p-6 ? 0 : 1 + excess;
}

}  // namespace

void locate_in_k(const FailedMatrix& failed, int64_t index, Verdict& verdict) {
  const Gemm& gemm = failed.output.gemm;
  for (const bool along_row : {true, false}) {
    const std::vector<ElementError> line = line_from(failed, index, along_row);
    const auto discriminating = std::ranges::count_if(line, [](const ElementError& element) {
      return std::abs(element.error) > 2 * element.noise;
    });
    if (static_cast<size_t>(discriminating) < kLeastElements) continue;
    const std::string place = along_row ? fmt::format("row {}", index / gemm.n())
                                        : fmt::format("column {}", index % gemm.n());
    // Where the whole sum is off by one factor, or only one part has data, no part is to blame.
    if (const auto gain = count_of(line, 0, gemm.k())) {
      if (!verdict.diagnosis.empty() || *gain == 0) return;
      return verdict.notes.push_back(
          fmt::format("in {}, wrong sums are {:.4g} times the right ones", place, *gain));
    }
    for (const int64_t width : {int64_t{1}, kCut, gemm.block()}) {
      std::vector<std::pair<int64_t, double>> fits;
      for (int64_t k = 0; k < gemm.k(); k += width) {
        if (const auto count = count_of(line, k, std::min(k + width, gemm.k())))
          fits.emplace_back(k, *count);
      }
      if (fits.size() != 1) continue;
      const auto [first, count] = fits.front();
      const int64_t last = std::min(first + width, gemm.k()) - 1;
      verdict.where =
          fmt::format("K block {} of {}: in {}, k = {} {}", first / gemm.block(),
                      ceil_div(gemm.k(), gemm.block()), place,
                      first == last ? fmt::to_string(first) : fmt::format("{}-{}", first, last),
                      count == 0 ? "is lost" : fmt::format("counts {:.3g} times", count));
      return;
    }
  }
}

}  // namespace fp8check
