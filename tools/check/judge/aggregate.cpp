#include "judge/aggregate.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

namespace fp8check {
namespace {

// Fewer elements than this make no statistic.
constexpr size_t kLeastGroup = 32;

// Units that keep 14 bits differ in RMS by up to a factor of 2, with their step length and their
// order of k. Another 2 covers the scatter of an RMS over kLeastGroup elements.
constexpr double kMargin = 4;

}  // namespace

void Aggregate::Sums::add(const ErrorSample& sample) {
  count += 1;
  noisy += sample.noise != 0 ? 1 : 0;
  error += sample.error;
  error2 += sample.error * sample.error;
  error_value += sample.error * sample.value;
  value2 += sample.value * sample.value;
  noise2 += sample.noise * sample.noise;
}

void Aggregate::Sums::add(const Sums& other) {
  *this = {count + other.count,
           noisy + other.noisy,
           error + other.error,
           error2 + other.error2,
           error_value + other.error_value,
           value2 + other.value2,
           noise2 + other.noise2};
}

Aggregate::Aggregate(std::vector<Grouping> groupings) : groupings_(std::move(groupings)) {
  for (const Grouping& grouping : groupings_) groups_.emplace_back(grouping.count);
}

void Aggregate::add(std::span<const ErrorSample> samples) {
  if (samples.empty()) return;
  // The samples are summed before the lock is taken. They fall in a narrow range of each grouping.
  std::vector<int64_t> places(samples.size());
  for (size_t i = 0; i < groupings_.size(); ++i) {
    std::ranges::transform(samples, places.begin(), groupings_[i].group_of, &ErrorSample::index);
    const auto [first, last] = std::ranges::minmax(places);
    std::vector<Sums> own(last - first + 1);
    for (size_t j = 0; j < samples.size(); ++j) own[places[j] - first].add(samples[j]);
    const std::scoped_lock lock(mutex_);
    for (int64_t group = first; group <= last; ++group) groups_[i][group].add(own[group - first]);
  }
  Sums all;
  double peak_noise = 0;
  ErrorSample worst{};
  for (const ErrorSample& sample : samples) {
    all.add(sample);
    peak_noise = std::max(peak_noise, std::abs(sample.noise));
    if (std::abs(sample.error) > std::abs(worst.error)) worst = sample;
  }
  const std::scoped_lock lock(mutex_);
  all_.add(all);
  peak_noise_ = std::max(peak_noise_, peak_noise);
  if (std::abs(worst.error) > std::abs(worst_.error)) worst_ = worst;
  for (size_t j = 0; j < samples.size() && distinct_noise_.size() < kLeastGroup; ++j) {
    distinct_noise_.insert(std::abs(samples[j].noise));
  }
}

bool Aggregate::applies() const {
  return distinct_noise_.size() >= kLeastGroup && 2 * all_.noisy > all_.count;
}

bool Aggregate::sees_zeros() const {
  return applies() && all_.value2 > 4 * kMargin * kMargin * all_.noise2;
}

double Aggregate::excess(const Sums& group) const {
  if (!applies() || group.count < kLeastGroup) return 0;
  const double noise2 = std::max(group.noise2 / group.count, all_.noise2 / all_.count);
  return std::sqrt(group.error2 / group.count / noise2) / kMargin;
}

// The RMS holds the gain and the bias, so it decides; they say what kind of error it is.
std::string Aggregate::describe(const std::string& label, const Sums& group) const {
  const double gain = group.value2 > 0 ? group.error_value / group.value2 : 0;
  std::string kind;
  if (2 * gain * group.error_value > group.error2) {
    kind = fmt::format(", mostly a gain of {:+.2g}%", 100 * gain);
  } else if (2 * group.error * group.error > group.error2 * group.count) {
    kind = group.error > 0 ? ", mostly a positive bias" : ", mostly a negative bias";
  }
  return fmt::format(
      "{}: the RMS error is {:.3g} times the noisiest legal schedule's (at most {} is allowed){}",
      label, excess(group) * kMargin, kMargin, kind);
}

std::vector<std::string> Aggregate::noisy_groups() const {
  std::vector<std::string> findings;
  if (excess(all_) > 1) findings.push_back(describe("the whole output", all_));
  for (size_t i = 0; i < groupings_.size(); ++i) {
    const auto worst =
        std::ranges::max_element(groups_[i], {}, std::bind_front(&Aggregate::excess, this));
    if (worst != groups_[i].end() && excess(*worst) > 1) {
      findings.push_back(describe(groupings_[i].label(worst - groups_[i].begin()), *worst));
    }
  }
  return findings;
}

std::vector<bool> Aggregate::noisy_elements(int64_t size) const {
  std::vector<bool> noisy(size, excess(all_) > 1);
  double worst = 1;
  std::optional<size_t> chosen;
  for (size_t i = 0; i < groups_.size(); ++i) {
    for (const Sums& group : groups_[i]) {
      if (excess(group) > worst) chosen = i;
      worst = std::max(worst, excess(group));
    }
  }
  for (int64_t i = 0; chosen && i < size; ++i) {
    noisy[i] = excess(groups_[*chosen][groupings_[*chosen].group_of(i)]) > 1;
  }
  return noisy;
}

double Aggregate::peak_limit() const {
  // A small case may not have shown its peak, which is then taken as 4 times its RMS.
  return kMargin * std::max(peak_noise_, 4 * std::sqrt(all_.noise2 / all_.count));
}

std::optional<ErrorSample> Aggregate::outlier() const {
  if (!applies() || std::abs(worst_.error) <= peak_limit()) return std::nullopt;
  return worst_;
}

}  // namespace fp8check
