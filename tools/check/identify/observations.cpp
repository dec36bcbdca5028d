// Reading the dot products of cases of `mma`, and replaying them on a unit.
#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include "core/mma_operands.h"
#include "fast/parallel.h"
#include "identify/fit.h"
#include "io/checksum.h"
#include "io/file.h"
#include "numerics/random.h"

namespace fp8check {
namespace {

constexpr int64_t kBandRows = 16;

bool same_value(uint32_t first, uint32_t second) {
  const auto x = std::bit_cast<float>(first);
  const auto y = std::bit_cast<float>(second);
  return x == y || (std::isnan(x) && std::isnan(y));
}

uint64_t hash_of(const Tensor& codes, const Tensor* scales, int64_t row) {
  const auto of = [&](const Tensor& tensor) {
    return checksum(bytes_of(MmaOperands::row_of(tensor, row)));
  };
  return Random(of(codes)).fork(scales == nullptr ? 0 : of(*scales)).bits();
}

}  // namespace

bool Dot::fits(const ParametricUnit& unit) const {
  return same_value(dot(unit, products, k, c), out);
}

std::vector<Band> bands_of(const Case& mma) {
  const MmaOperands in(mma);
  std::vector<Band> bands;
  for (int64_t row = 0; row < in.rows; row += bands.back().rows) {
    bands.push_back({&mma, row, std::min(kBandRows, in.m - row % in.m)});
  }
  return bands;
}

Observations::Observations(std::vector<Band> bands) : bands_(std::move(bands)) {
  for (const Band& band : bands_) {
    starts_.push_back(elements_.size());
    const MmaOperands in(*band.from);
    const Tensor& out = band.from->tensors.at("out");
    std::vector<uint64_t> columns(in.n);
    for (int64_t j = 0; j < in.n; ++j) {
      columns[j] = hash_of(in.b, in.b_scale, band.row / in.m * in.n + j);
    }
    for (int64_t row = band.row; row < band.row + band.rows; ++row) {
      int products = 0;
      for (int64_t k = 0; k < in.k; ++k) products += in.a.value(row * in.k + k) != 0 ? 1 : 0;
      const Random left(hash_of(in.a, in.a_scale, row));
      for (int64_t j = 0; j < in.n; ++j) {
        const int64_t position = row * in.n + j;
        const auto c = static_cast<uint32_t>(in.c.code(position));
        elements_.push_back({band.from, position, products, c,
                             static_cast<uint32_t>(out.code(position)),
                             left.fork(columns[j]).fork(c).bits()});
      }
    }
  }
}

Dot Observations::dot(size_t index) const {
  const Observation& element = elements_[index];
  const MmaOperands in(*element.from);
  const int64_t row = element.position / in.n;
  Dot one{products_of(in.left(row).first, in.right(row).part(element.position % in.n, 1, 0).first,
                      in.k),
          in.k, element.c, element.out};
  std::erase_if(one.products, [](const Product& product) { return product.value == 0; });
  one.products.shrink_to_fit();
  return one;
}

std::vector<uint32_t> Observations::replay(const Unit& unit) const {
  std::vector<uint32_t> codes(elements_.size());
  fast::parallel_for(std::ssize(bands_), [&](int64_t index) {
    const Band& band = bands_[index];
    const MmaOperands in(*band.from);
    std::vector<float> sums(band.rows * in.n);
    const size_t bytes = sums.size() * sizeof(float);
    std::memcpy(sums.data(), MmaOperands::row_of(in.c, band.row).data(), bytes);
    fast::multiply(unit, in.left(band.row, band.rows), in.right(band.row), in.k, sums.data());
    std::memcpy(&codes[starts_[index]], sums.data(), bytes);
  });
  return codes;
}

std::vector<size_t> Observations::misses(const Unit& unit) const {
  const std::vector<uint32_t> codes = replay(unit);
  std::vector<size_t> missed;
  for (size_t i = 0; i < codes.size(); ++i) {
    if (!same_value(codes[i], elements_[i].out)) missed.push_back(i);
  }
  return missed;
}

std::vector<size_t> Observations::simplest(std::vector<size_t> indices, size_t count) const {
  constexpr int kFew = 4;  // up to here, variety matters more
  const auto end = indices.begin() + static_cast<ptrdiff_t>(std::min(count, indices.size()));
  std::ranges::partial_sort(indices, end, {}, [&](size_t i) {
    return std::pair(std::max(elements_[i].products, kFew), elements_[i].hash);
  });
  indices.erase(end, indices.end());
  return indices;
}

}  // namespace fp8check
