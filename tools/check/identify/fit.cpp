#include "identify/fit.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <map>
#include <unordered_set>

#include "core/profile.h"
#include "numerics/exact_sum.h"

namespace fp8check {
namespace {

constexpr size_t kExamples = 3;
constexpr int kFewProducts = 4;
constexpr int64_t kLeastConfirmations = 100'000;
constexpr int64_t kLeastRounded = 5'000;  // of the sparse dot products, and of the dense
constexpr int64_t kLeastExtreme = 500;

float as_float(uint32_t code) { return std::bit_cast<float>(code); }

// Of every `step`th band of the cases, from the `first` on.
Observations observations_of(std::span<const Case> cases, size_t first = 0, size_t step = 1) {
  std::vector<Band> bands;
  size_t count = 0;
  for (const Case& one : cases) {
    for (const Band& band : bands_of(one)) {
      if (count++ % step == first) bands.push_back(band);
    }
  }
  return Observations(bands);
}

int64_t count_differing(const Observations& seen, const Unit& unit) {
  const std::vector<uint32_t> codes = seen.replay(unit);
  int64_t count = 0;
  for (size_t i = 0; i < codes.size(); ++i) count += codes[i] != seen.elements()[i].out ? 1 : 0;
  return count;
}

// The unit with the zero signs and the NaNs that fit best.
ParametricUnit with_special_bits(ParametricUnit unit, const Observations& seen) {
  std::vector<Dot> nans;
  std::map<uint32_t, int> codes;
  for (size_t i = 0; i < seen.elements().size(); ++i) {
    const uint32_t out = seen.elements()[i].out;
    if (!std::isnan(as_float(out))) continue;
    ++codes[out];
    nans.push_back(seen.dot(i));
  }
  std::vector<std::pair<uint32_t, int>> common(codes.begin(), codes.end());
  std::ranges::stable_sort(common, std::greater(), &std::pair<uint32_t, int>::second);
  common.resize(std::min<size_t>(common.size(), 3));
  int64_t most = -1;
  ParametricUnit tried = unit;
  for (const bool passes : {false, true}) {
    for (const auto& nan : common) {
      for (const auto& invalid : common) {
        std::tie(tried.passes_nan_c, tried.nan, tried.invalid_nan) =
            std::tuple(passes, nan.first, invalid.first);
        const int64_t right = std::ranges::count_if(nans, [&](const Dot& one) {
          return dot(tried, one.products, one.k, one.c) == one.out;
        });
        if (right > most) std::tie(unit, most) = std::pair(tried, right);
      }
    }
  }
  using enum ParametricUnit::MinusZero;
  std::vector<ParametricUnit> signs;
  const auto add_each_sign = [&] {
    for (const auto sign : {never, underflow, ieee}) signs.emplace_back(unit).minus_zero = sign;
  };
  add_each_sign();
  // Where results are flushed, only a zero's sign may show that c is too.
  if (unit.subnormal_results == ParametricUnit::Subnormal::flushed) {
    unit.subnormal_c = ParametricUnit::Subnormal::flushed;
    if (seen.misses(unit_with(unit)).empty()) add_each_sign();
  }
  return std::ranges::min(
      signs, {}, [&](const ParametricUnit& one) { return count_differing(seen, unit_with(one)); });
}

// What `further` lacks to confirm a fit to `fitted`, if anything. Easy sums would confirm any unit.
std::string shortfall(const Observations& fitted, const Observations& further, int64_t& distinct) {
  std::unordered_set<uint64_t> known;
  for (const Observations::Observation& element : fitted.elements()) known.insert(element.hash);
  const std::vector<uint32_t> narrow = further.replay(narrow_stand_in());
  const std::vector<uint32_t> wide = further.replay(unit_with(as_parametric(exact_stand_in())));
  int64_t sparse = 0, dense = 0, extreme = 0;
  distinct = 0;
  for (size_t i = 0; i < narrow.size(); ++i) {
    const Observations::Observation& element = further.elements()[i];
    if (!known.insert(element.hash).second) continue;
    ++distinct;
    if (std::abs(as_float(narrow[i]) - as_float(wide[i])) > 0) {
      ++(element.products <= kFewProducts ? sparse : dense);
    }
    extreme += std::fpclassify(as_float(element.c)) == FP_SUBNORMAL ? 1 : 0;
  }
  for (const auto& [count, least, what] :
       {std::tuple(distinct, kLeastConfirmations, ""),
        {sparse, kLeastRounded, " that have few products and need rounding"},
        {dense, kLeastRounded, " that have many products and need rounding"},
        {extreme, kLeastExtreme, " with a subnormal c"}}) {
    if (count >= least) continue;
    return fmt::format(
        "it takes {} further dot products{} to confirm a fit, and there are {}: use all the files "
        "of `fp8check gen --kernel mma`, at the default level or above",
        least, what, count);
  }
  return "";
}

double relative_error(const Dot& one) {
  ExactSum error;
  error.add(-as_float(one.out));
  error.add(as_float(one.c));
  double largest = std::abs(as_float(one.c));
  for (const Product& product : one.products) {
    error.add(product.value);
    largest = std::max(largest, std::abs(product.value));
  }
  // Overflow and underflow say nothing of a unit's precision.
  const bool in_range = largest > 0x1p-100 && largest < 0x1p100 && std::isfinite(error.value());
  return in_range ? std::abs(error.value()) / largest : 0;
}

std::string example(const Observations& seen, size_t index, uint32_t fitted) {
  const Observations::Observation& element = seen.elements()[index];
  const Dot one = seen.dot(index);
  std::string text = fmt::format("{}, element {}: c = {:a}", element.from->name, element.position,
                                 as_float(one.c));
  for (size_t i = 0; i < std::min<size_t>(one.products.size(), kFewProducts); ++i) {
    text += fmt::format(", {:a} at k = {}", one.products[i].value, one.products[i].k);
  }
  return fmt::format("{}{} gave {:a}, and the fit {:a}", text,
                     one.products.size() > kFewProducts ? " and more" : "", as_float(one.out),
                     as_float(fitted));
}

void measure_misses(const Observations& all, UnitFit& result) {
  const Unit unit = unit_with(result.unit);
  const std::vector<size_t> missed = all.misses(unit);
  result.observed = std::ssize(all.elements());
  result.missed = std::ssize(missed);
  result.other_bits = count_differing(all, unit) - result.missed;
  if (result.objection.empty()) return;
  const std::vector<uint32_t> codes = all.replay(unit);
  for (const size_t i : missed) {
    result.largest_ulps =
        std::max(result.largest_ulps, ulp_distance(Dtype::f32, codes[i], all.elements()[i].out));
  }
  for (const size_t i : all.simplest(missed, kExamples)) {
    result.examples.push_back(example(all, i, codes[i]));
  }
  for (size_t i = 0; i < codes.size(); ++i) {
    result.largest_error = std::max(result.largest_error, relative_error(all.dot(i)));
  }
}

}  // namespace

UnitFit fit(std::span<const Case> cases, int64_t effort) {
  const std::array halves{observations_of(cases, 0, 2), observations_of(cases, 1, 2)};
  UnitFit result;
  // A rare rule may show in the second half alone. Then the halves change places, and the search
  // starts afresh.
  for (size_t turn = 0; turn < halves.size(); ++turn) {
    const Observations& fitted = halves[turn];
    const Observations& further = halves[1 - turn];
    result.unit = with_special_bits(search(fitted, effort), fitted);
    if (!fitted.misses(unit_with(result.unit)).empty()) {
      result.objection = "no model of a tensor core that fp8check knows gives these results";
      break;
    }
    if (further.misses(unit_with(result.unit)).empty()) {
      result.objection = shortfall(fitted, further, result.confirmed_on);
      break;
    }
    result.objection = "the fit misses dot products that played no part in it";
  }
  measure_misses(observations_of(cases), result);
  return result;
}

bool replays(const Unit& unit, std::span<const Case> cases) {
  // Most units miss the first case.
  return std::ranges::all_of(cases, [&](const Case& one) {
    return count_differing(Observations(bands_of(one)), unit) == 0;
  });
}

}  // namespace fp8check
