#include "judge/comparison.h"

#include <fmt/format.h>

#include <bit>
#include <tuple>

#include "core/tensors.h"
#include "numerics/format_traits.h"

namespace fp8check {
namespace {

constexpr size_t kWorstShown = 5;

template <class T>
void append_new(std::vector<T>& to, const std::vector<T>& from) {
  for (const T& item : from) {
    if (std::find(to.begin(), to.end(), item) == to.end()) to.push_back(item);
  }
}

// Maps of one output are joined end to end. One with no wrong element has no cells.
std::vector<ErrorMap> joined_maps(const std::vector<Verdict>& parts) {
  std::vector<ErrorMap> maps;
  for (const Verdict& part : parts) {
    for (const ErrorMap& next : part.maps) {
      const auto map = std::ranges::find(maps, next.tensor, &ErrorMap::tensor);
      if (map == maps.end()) {
        maps.push_back(next);
        continue;
      }
      const int64_t before = elements_in(map->shape);
      const int64_t size = before + elements_in(next.shape);
      const int64_t columns = next.shape.empty() ? 1 : std::max<int64_t>(next.shape.back(), 1);
      map->shape = {size / columns, columns};
      if (!next.wrong.empty()) map->wrong.resize(before);
      map->wrong.insert(map->wrong.end(), next.wrong.begin(), next.wrong.end());
      if (!map->wrong.empty()) map->wrong.resize(size);
    }
  }
  return maps;
}

}  // namespace

bool AllowedCodes::contains(Dtype dtype, uint64_t code) const {
  if (code == expected) return true;
  const double value = decode(dtype, code);
  if (std::isnan(value)) return any_nan || std::isnan(decode(dtype, expected));
  return decode(dtype, low) <= value && value <= decode(dtype, high);
}

void Comparison::add(int64_t index, const AllowedCodes& allowed) {
  const Dtype dtype = output_.dtype();
  const uint64_t got = output_.code(index);
  ++elements_;
  informative_ = informative_ || !allowed.contains(dtype, 0);
  if (got == allowed.expected) return;
  const double ulps = ulp_distance(dtype, got, allowed.expected);
  max_ulp_ = std::max(max_ulp_, ulps);
  ++histogram_[std::bit_width(static_cast<uint64_t>(std::min(ulps, 0x1p32)))];
  if (!allowed.contains(dtype, got)) return reject(index, allowed);
  // The limit runs from the expected value, or else from the middle, to the end on this side. Each
  // end stands for all the values that round to it, which adds half an ULP.
  const double low = decode(dtype, allowed.low);
  const double high = decode(dtype, allowed.high);
  const double value = decode(dtype, got);
  if (!std::isfinite(high - low + value)) return;
  const double expected = decode(dtype, allowed.expected);
  const double start = low <= expected && expected <= high ? expected : (low + high) / 2;
  const double limit = std::abs((value < start ? low : high) - start) + ulp_at(dtype, value) / 2;
  limit_used_ = std::max(limit_used_, std::abs(value - start) / limit);
}

void Comparison::note_limit(const AllowedCodes& allowed) {
  const Dtype dtype = output_.dtype();
  const double exact = decode(dtype, allowed.expected);
  const double end = decode(dtype, exact > 0 ? allowed.high : allowed.low);
  if (exact == 0 || !std::isfinite(exact + end)) return;
  note_gain_limit((std::abs(end - exact) + ulp_at(dtype, end) / 2) / std::abs(exact));
}

void Comparison::reject(int64_t index, const AllowedCodes& allowed) {
  ++wrong_;
  wrong_indices_.push_back(index);
  const double ulps = ulp_distance(output_.dtype(), output_.code(index), allowed.expected);
  misses_.push_back({index, allowed, ulps});
  if (misses_.size() > 1024) keep_worst();
}

void Comparison::keep_worst() {
  const auto end = misses_.begin() + static_cast<ptrdiff_t>(std::min(misses_.size(), kWorstShown));
  std::ranges::partial_sort(misses_, end, {},
                            [](const Miss& miss) { return std::pair(-miss.ulps, miss.index); });
  misses_.erase(end, misses_.end());
}

void Comparison::merge(const Comparison& part) {
  const std::scoped_lock lock(mutex_);
  elements_ += part.elements_;
  wrong_ += part.wrong_;
  max_ulp_ = std::max(max_ulp_, part.max_ulp_);
  limit_used_ = std::max(limit_used_, part.limit_used_);
  note_gain_limit(part.gain_limit_);
  informative_ = informative_ || part.informative_;
  misses_.insert(misses_.end(), part.misses_.begin(), part.misses_.end());
  keep_worst();
  std::ranges::transform(histogram_, part.histogram_, histogram_.begin(), std::plus());
  if (part.wrong_ > 0) is_wrong_.resize(output_.size());
  for (const int64_t index : part.wrong_indices_) is_wrong_[index] = true;
  for (size_t i = 0; i < part.is_wrong_.size(); ++i)
    is_wrong_[i] = is_wrong_[i] || part.is_wrong_[i];
}

Verdict Comparison::verdict(Method method) const {
  Verdict verdict;
  verdict.status = wrong_ > 0 ? Status::fail : informative_ ? Status::pass : Status::skipped;
  if (verdict.status == Status::skipped) {
    verdict.notes = {"even all-zero output would pass, so a pass proves nothing"};
  }
  verdict.method = method;
  verdict.max_ulp = max_ulp_;
  if (method == Method::bound) {
    verdict.limit_used = limit_used_;
    if (std::isfinite(gain_limit_)) verdict.passing_gain = gain_limit_;
  }
  verdict.elements = elements_;
  verdict.wrong = wrong_;

  Comparison sorted = part();
  sorted.merge(*this);
  verdict.maps = {{name_, output_.shape(), 1, 1, std::move(sorted.is_wrong_)}};
  verdict.ulp_histogram.assign(histogram_.begin(), histogram_.end());
  const Dtype dtype = output_.dtype();
  for (const Miss& miss : sorted.misses_) {
    const Shape index = index_in(output_.shape(), miss.index);
    const double got = output_.value(miss.index);
    const double expected = decode(dtype, miss.allowed.expected);
    const uint32_t end = got < expected ? miss.allowed.low : miss.allowed.high;
    verdict.worst.push_back(
        {name_, index, got, expected, miss.ulps, ulp_distance(dtype, end, miss.allowed.expected)});
  }
  return verdict;
}

AllowedCodes codes_of(Dtype dtype, const Interval& interval) {
  return {nearest_code(dtype, interval.value), nearest_code(dtype, interval.low),
          nearest_code(dtype, interval.high), interval.is_open()};
}

std::string fallback_note(const std::string& demanded, const std::string& seen) {
  return fmt::format("the contract demands the instruction {}, but the output is that of {}",
                     demanded, unit_in_words(seen));
}

std::string unit_in_words(const std::string& unit) {
  if (unit == kSomeWideUnit) return "a full-precision accumulator";
  if (unit == kSomeNarrowUnit) return "a low-precision accumulator";
  if (unit.starts_with("wider than ")) return "an accumulator that is " + unit + "'s";
  return unit;
}

Verdict judge_intervals(const Case& judged, const std::string& output, Method method,
                        const std::function<Interval(int64_t position)>& interval_at) {
  const Tensor& out = judged.tensors.at(output);
  Comparison comparison(output, out);
  for (int64_t i = 0; i < out.size(); ++i) {
    const AllowedCodes allowed = codes_of(out.dtype(), interval_at(i));
    comparison.add(i, allowed);
    comparison.note_limit(allowed);
  }
  return comparison.verdict(method);
}

Shape index_in(const Shape& shape, int64_t position) {
  Shape index(shape.size());
  for (size_t axis = shape.size(); axis-- > 0; position /= shape[axis]) {
    index[axis] = position % shape[axis];
  }
  return index;
}

void add_failure(Verdict& verdict, const std::string& note) {
  if (verdict.status == Status::skipped) verdict.notes.clear();
  verdict.status = Status::fail;
  verdict.notes.push_back(note);
}

void add_fault(Verdict& verdict, FaultKind kind, const std::string& note) {
  add_failure(verdict, note);
  append_new(verdict.diagnosis, {name_of(kind)});
}

void confirm(Verdict& verdict, FaultKind kind, const std::string& note) {
  append_new(verdict.confirmed, {name_of(kind)});
  std::vector<std::string> ranked = verdict.confirmed;
  append_new(ranked, verdict.diagnosis);
  verdict.diagnosis = ranked;
  if (!note.empty()) append_new(verdict.notes, {note});
}

std::vector<std::vector<std::string>> failures_of(const Verdict& verdict) {
  if (verdict.status != Status::fail) return {};
  if (!verdict.failures.empty()) return verdict.failures;
  return {verdict.confirmed.empty() ? verdict.diagnosis : verdict.confirmed};
}

Verdict combine(const std::vector<Verdict>& parts) {
  const auto rank = [](const Verdict& verdict) {
    return std::tuple(verdict.status == Status::fail, verdict.status == Status::not_run,
                      verdict.status == Status::pass, verdict.method);
  };
  const auto lead = std::ranges::max_element(parts, {}, rank);
  Verdict whole = *lead;
  whole.maps = joined_maps(parts);
  for (const Verdict& part : parts) {
    if (&part == &*lead) continue;
    whole.max_ulp = std::max(whole.max_ulp, part.max_ulp);
    whole.limit_used = std::max(whole.limit_used, part.limit_used);
    if (part.passing_gain) {
      whole.passing_gain = std::min(*part.passing_gain, whole.passing_gain.value_or(INFINITY));
    }
    whole.elements += part.elements;
    whole.wrong += part.wrong;
    whole.ulp_histogram.resize(std::max(whole.ulp_histogram.size(), part.ulp_histogram.size()));
    std::ranges::transform(part.ulp_histogram, whole.ulp_histogram, whole.ulp_histogram.begin(),
                           std::plus());
    if (part.status != whole.status) continue;
    append_new(whole.confirmed, part.confirmed);
    append_new(whole.diagnosis, part.diagnosis);
    if (whole.notes.size() < kWorstShown) append_new(whole.notes, part.notes);
    whole.worst.insert(whole.worst.end(), part.worst.begin(), part.worst.end());
  }
  std::ranges::stable_sort(whole.worst, std::greater(), [](const auto& miss) { return miss.ulps; });
  if (whole.worst.size() > kWorstShown) whole.worst.resize(kWorstShown);
  return whole;
}

}  // namespace fp8check
