// Finding a schedule's f32 arithmetic, once its units and tiles are known.
#pragma once

#include <map>

#include "fast/attention_replay.h"
#include "ops/attention/schedule_key.h"

namespace fp8check {

// An element that lies so near a tie of its rounding that the last bits of an f32 decide its code.
struct TellingElement {
  int64_t head, row, column;  // as Head and Head::query() number them
  bool differs;               // from the replay that found it
  bool is_far = false;        // from a tie: a weight was cast the other way, if f32 is the cause
};

// The telling elements of a replayed row. If it differs by more than that, there is one far one.
std::vector<TellingElement> telling_elements(int64_t head, int64_t row, Dtype dtype,
                                             std::span<const uint32_t> got,
                                             std::span<const float> replayed);

class F32Search {
 public:
  // It gives up after `most_keys`, counted once for each element that it replays.
  F32Search(const Attention& attention, const Tensor& out, const ScheduleSpace& space,
            const AttentionSchedule& found, int64_t most_keys);

  // The next schedule that gives these elements, and all those of earlier calls.
  std::optional<AttentionSchedule> next(std::vector<TellingElement> elements);

 private:
  bool gives(const AttentionSchedule& schedule, const TellingElement& element);

  const Attention& attention_;
  const Tensor& out_;
  const ScheduleSpace& space_;
  std::vector<AttentionSchedule> products_;  // what each arithmetic is tried with
  // The likeliest is the last of each: arithmetic in words, and one of those with each product.
  std::vector<Names> untried_;
  std::vector<AttentionSchedule> ready_;
  int64_t keys_left_;
  std::vector<TellingElement> elements_;
  std::map<int64_t, Head> heads_;
  std::map<std::tuple<int64_t, int64_t, std::string>, fast::ReplayedRows> rows_;  // by unit too
};

}  // namespace fp8check
