// Judging an output element by element.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include <mutex>
#include <string>
#include <vector>

#include "fp8check/case.h"
#include "fp8check/report.h"
#include "judge/fault_kind.h"
#include "layer/interval.h"

namespace fp8check {

// The codes that an element may hold: `expected`, and every value from `low` to `high`.
struct AllowedCodes {
  uint32_t expected;
  uint32_t low = expected;
  uint32_t high = expected;
  bool any_nan = false;

  [[nodiscard]] bool contains(Dtype dtype, uint64_t code) const;
};

// The codes that hold an interval.
AllowedCodes codes_of(Dtype dtype, const Interval& interval);

// Counts over some elements of one output. Threads fill their own and merge them.
class Comparison {
 public:
  Comparison(std::string name, const Tensor& output) : name_(std::move(name)), output_(output) {}

  // An empty comparison of the same output.
  [[nodiscard]] Comparison part() const { return {name_, output_}; }
  void add(int64_t index, const AllowedCodes& allowed);
  void merge(const Comparison& part);  // thread-safe

  // For elements that hold their expected code, and so need no add().
  void add_matches(int64_t count) { elements_ += count; }

  // For an element that add() accepted, but a further test does not.
  void reject(int64_t index, const AllowedCodes& allowed);

  // For Verdict::passing_gain: the whole limit of an element, or a gain that some other test fails.
  void note_limit(const AllowedCodes& allowed);
  void note_gain_limit(double gain) { gain_limit_ = std::min(gain_limit_, gain); }

  // Some other test would fail all-zero output.
  void mark_informative() { informative_ = true; }

  [[nodiscard]] bool informative() const { return informative_; }
  [[nodiscard]] int64_t wrong() const { return wrong_; }
  [[nodiscard]] Verdict verdict(Method method) const;

 private:
  struct Miss {
    int64_t index;
    AllowedCodes allowed;
    double ulps;
  };
  void keep_worst();

  std::string name_;
  const Tensor& output_;
  std::mutex mutex_;
  int64_t elements_ = 0;
  int64_t wrong_ = 0;
  double max_ulp_ = 0;
  double limit_used_ = 0;
  double gain_limit_ = INFINITY;
  bool informative_ = false;  // some element may not be zero
  std::vector<Miss> misses_;
  std::array<int64_t, 34> histogram_{};  // but for the elements that are as expected
  std::vector<int64_t> wrong_indices_;   // until they are merged into `is_wrong_`
  std::vector<bool> is_wrong_;
};

// Holds each element of an output to the codes that its interval rounds to.
Verdict judge_intervals(const Case& judged, const std::string& output, Method method,
                        const std::function<Interval(int64_t position)>& interval_at);

// The index of the element at a row-major position.
Shape index_in(const Shape& shape, int64_t position);

// Turns a verdict into a failure. The second also names a kind of fault, as a hypothesis.
void add_failure(Verdict& verdict, const std::string& note);
void add_fault(Verdict& verdict, FaultKind kind, const std::string& note);

// Names a fault whose mutant reproduces the wrong output. It goes before every hypothesis.
void confirm(Verdict& verdict, FaultKind kind, const std::string& note = "");

// The note that goes with the diagnosis "silent-fallback".
std::string fallback_note(const std::string& demanded, const std::string& seen);

// Values of Verdict::unit that name no instruction. Programs read them in the JSON report.
constexpr const char* kSomeWideUnit = "a wide one";
constexpr const char* kSomeNarrowUnit = "a 13-bit one";
constexpr const char* kBothStandIns = "two stand-ins, a 13-bit one and an exact one";

// What an output shows of the tensor core, for a reader, from a Verdict::unit.
std::string unit_in_words(const std::string& unit);

// Verdict::failures, with the single one spelled out. Empty unless the verdict is a failure.
std::vector<std::vector<std::string>> failures_of(const Verdict& verdict);

// One verdict for several outputs, or several parts of one.
Verdict combine(const std::vector<Verdict>& parts);

}  // namespace fp8check
