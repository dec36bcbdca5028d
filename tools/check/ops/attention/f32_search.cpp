#include "ops/attention/f32_search.h"

#include <numeric>
#include <ranges>

namespace fp8check {
namespace {

constexpr size_t kMostTelling = 32;  // that one call adds

// What kernels and their compilers commonly do, as the key `schedule` has it.
const Names kCommonArithmetic{
    "scales:softmax-first,log2e:difference,lanes:2-1-4-3,divide:approx",
    "scales:softmax-first,log2e:scales,lanes:2-1,divide:approx",
    "scales:softmax-first,log2e:scales,exponent:fma,lanes:2-1,divide:approx",
    "log2e:softmax-scale,rescale:dots,lanes:2-1,lanes_meet:at-end,divide:reciprocal",
    "log2e:softmax-scale,exponent:fma,rescale:dots,lanes:2-1,lanes_meet:at-end,divide:reciprocal",
    "scales:softmax-first,log2e:scales,lanes:1-2,divide:approx",
    "scales:softmax-first,log2e:scales,exponent:fma,lanes:2-1-4-3,divide:approx",
    "built-in"};

// Each of those is tried with each of these, and then with one of the rare parts too.
const Names kScaleOrders{"built-in",           "scales:qk-first",
                         "v_scale:first",      "scales:qk-first,v_scale:first",
                         "v_scale:reciprocal", "scales:qk-first,v_scale:reciprocal"};
const Names kRareParts{"lanes:2-1",    "lanes:2-1-4-3",     "lanes:2-1-3",
                       "divide:ieee",  "divide:reciprocal", "log2e:softmax-scale",
                       "sums:unfused", "exp2:exact",        "merge:outputs"};

// The units that round as `unit` does but for the last bits of an f32, each arithmetic once.
std::vector<Unit> units_like(const Unit& unit, const std::vector<Unit>& all) {
  std::vector<Unit> alike{unit};
  for (const Unit& other : all) {
    const auto is_same = [&](const Unit& x) {
      return x.family == other.family && x.expansion == other.expansion;
    };
    if (!is_narrow(unit) && !is_narrow(other) && std::ranges::none_of(alike, is_same)) {
      alike.push_back(other);
    }
  }
  return alike;
}

// The schedule with each such pair of units, and with a wide unit's sums promoted or chained.
std::vector<AttentionSchedule> with_each_product(const AttentionSchedule& found,
                                                 const ScheduleSpace& space) {
  using enum AttentionSchedule::Accumulation;
  std::vector<AttentionSchedule> all;
  for (const Unit& logit_unit : units_like(found.logit_unit, space.logit_units)) {
    for (const Unit& value_unit : units_like(found.value_unit, space.value_units)) {
      // A compiler mostly treats both products alike.
      if (logit_unit.expansion == Expansion::none && !is_narrow(logit_unit) &&
          value_unit.expansion != Expansion::none) {
        continue;
      }
      // A p_scale usually comes between a tile's product and the sums.
      for (const auto sums :
           found.p_scale == 1 ? std::array{chained, promoted} : std::array{promoted, chained}) {
        if (is_narrow(value_unit) && sums != found.accumulation) continue;
        AttentionSchedule& one = all.emplace_back(found);
        std::tie(one.logit_unit, one.value_unit, one.accumulation) =
            std::tie(logit_unit, value_unit, sums);
      }
    }
  }
  return all;
}

}  // namespace

std::vector<TellingElement> telling_elements(int64_t head, int64_t row, Dtype dtype,
                                             std::span<const uint32_t> got,
                                             std::span<const float> replayed) {
  const double rms =
      std::sqrt(std::inner_product(replayed.begin(), replayed.end(), replayed.begin(), 0.0) /
                static_cast<double>(replayed.size()));
  std::vector<TellingElement> elements;
  for (int64_t d = 0; d < std::ssize(got); ++d) {
    const double x = replayed[d];
    const double past_a_tie = std::abs(decode(dtype, got[d]) - x) - ulp_at(dtype, x) / 2;
    if (!(past_a_tie <= 0x1p-18 * rms)) return {{head, row, d, true, true}};
    if (past_a_tie >= -0x1p-22 * rms)
      elements.push_back({head, row, d, nearest_code(dtype, x) != got[d]});
  }
  return elements;
}

F32Search::F32Search(const Attention& attention, const Tensor& out, const ScheduleSpace& space,
                     const AttentionSchedule& found, int64_t most_keys)
    : attention_(attention),
      out_(out),
      space_(space),
      products_(with_each_product(found, space)),
      keys_left_(most_keys) {
  const bool has_scales = attention.contract.dequantize == Dtype::f32 &&
                          found.v_scale != AttentionSchedule::VScale::after_round;
  for (size_t rare = 0; rare <= kRareParts.size(); ++rare) {
    for (const std::string& order : std::span(kScaleOrders).first(has_scales ? 6 : 1)) {
      for (const std::string& common : kCommonArithmetic) {
        untried_.push_back({common, order, rare > 0 ? kRareParts[rare - 1] : "built-in"});
      }
    }
  }
  std::ranges::reverse(untried_);
}

bool F32Search::gives(const AttentionSchedule& schedule, const TellingElement& element) {
  const Head& head = heads_.try_emplace(element.head, attention_, element.head).first->second;
  const std::tuple name(element.head, element.row, schedule.logit_unit.name);
  if (!rows_.contains(name)) {
    rows_.try_emplace(name, head, std::vector{head.query(element.row)}, schedule.logit_unit);
    keys_left_ -= head.keys() * attention_.d() / 64;
  }
  const fast::ReplayedRows& row = rows_.at(name);
  keys_left_ -= row.query(0).keys.size();
  return nearest_code(out_.dtype(), row.replay(schedule, element.column, 1)[0][0]) ==
         out_.code(row.query(0).row * attention_.value_d() + element.column);
}

std::optional<AttentionSchedule> F32Search::next(std::vector<TellingElement> elements) {
  std::ranges::stable_partition(elements, &TellingElement::differs);
  if (elements.empty() || !elements.front().differs) return std::nullopt;
  elements.resize(std::min(elements.size(), kMostTelling));
  elements_.insert(elements_.begin(), elements.begin(), elements.end());
  while (keys_left_ > 0 && (!ready_.empty() || !untried_.empty())) {
    if (ready_.empty()) {
      for (const AttentionSchedule& each : std::views::reverse(products_)) {
        AttentionSchedule& made = ready_.emplace_back(each);
        for (const std::string& parts : untried_.back()) made = with_parts(made, parts, space_);
      }
      untried_.pop_back();
      // A natural exponential or FP8 weights suggest Triton, which takes k in its own order.
      std::ranges::stable_sort(ready_, {}, [](const AttentionSchedule& x) {
        const bool is_tritons = x.log2e == AttentionSchedule::Log2e::difference || x.p_scale != 1;
        return std::pair(is_tritons == (x.logit_unit.expansion == Expansion::chained),
                         is_tritons == (x.value_unit.expansion == Expansion::chained));
      });
    }
    AttentionSchedule schedule = std::move(ready_.back());
    ready_.pop_back();
    if (!fault_of(schedule, attention_.contract).empty()) continue;
    const auto misfit =
        std::ranges::find_if(elements_, [&](const auto& x) { return !gives(schedule, x); });
    if (misfit == elements_.end()) return schedule;
    std::rotate(elements_.begin(), misfit, misfit + 1);  // it is likely to rule out the next too
  }
  return std::nullopt;
}

}  // namespace fp8check
