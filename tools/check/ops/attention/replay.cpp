#include "ops/attention/replay.h"

#include <fmt/ranges.h>

#include "core/tensors.h"
#include "fast/parallel.h"
#include "gemm/gemm.h"
#include "io/text.h"
#include "ops/attention/f32_search.h"
#include "ops/attention/misfit_rows.h"

namespace fp8check {
namespace {

constexpr int64_t kSearchedHeads = 3, kSearchedRows = 8;

// The f32 arithmetic is sought on about this many elements.
constexpr int64_t kSampledElements = 1 << 17;

// That search may replay the whole case twice, or as often as takes this many multiply-adds.
constexpr int64_t kCheapWork = 1 << 27;

// Calls visit(head's index, row, query, outputs) from several threads, for one in every `step` of
// the rows. The rows are numbered as for Head::query().
template <class Visit>
void for_each_replayed_row(const Attention& attention, const AttentionSchedule& schedule,
                           int64_t step, const Visit& visit) {
  const int64_t rows = attention.queries() * attention.group();
  constexpr int64_t kTogether = 64;  // rows that are taken or left out as one
  fast::parallel_for(rows > 0 ? std::ssize(attention.k_scales) : 0, [&](int64_t index) {
    std::vector<int64_t> taken;
    for (int64_t row = 0; row < rows; ++row) {
      if ((index * (ceil_div(rows, kTogether) + 1) + row / kTogether + 1) % step == 0)
        taken.push_back(row);
    }
    if (taken.empty()) return;
    const Head head(attention, index);
    fast::for_each_block(head, taken, schedule.logit_unit,
                         [&](int64_t first, const fast::ReplayedRows& block) {
                           const fast::ReplayedRows::Outputs outputs = block.replay(schedule);
                           for (int64_t i = 0; i < block.size(); ++i) {
                             visit(index, taken[first + i], block.query(i), outputs[i]);
                           }
                         });
  });
}

// Where one replay differs from the output.
struct Differences {
  std::vector<std::vector<int64_t>> rows;  // of each head
  std::vector<TellingElement> telling;
  int64_t equal_rows = 0;
  int64_t informative_rows = 0;  // those of them that are not zero
};

Differences differences_from(const Attention& attention, const Tensor& out,
                             const AttentionSchedule& schedule, int64_t step) {
  Differences found{std::vector<std::vector<int64_t>>(attention.k_scales.size()), {}};
  const int64_t telling_step = ceil_div(out.size(), kSampledElements * step);
  std::mutex mutex;
  const auto compare = [&](int64_t head, int64_t row, const Query& query, const auto& replayed) {
    if (attention.is_free(query.row)) return;
    const std::vector<uint32_t> got = codes_of_row(out, query.row);
    const bool equal = std::ranges::equal(got, replayed, [&](uint32_t code, float x) {
      return code == nearest_code(out.dtype(), x) && std::isfinite(x);
    });
    std::vector<TellingElement> telling;
    if (query.keys.size() > 1 && (!equal || query.row % telling_step == 0)) {
      telling = telling_elements(head, row, out.dtype(), got, replayed);
    }
    const bool informative = equal && std::ranges::any_of(got, [&](uint32_t code) {
                               return decode(out.dtype(), code) != 0;
                             });
    const std::scoped_lock lock(mutex);
    equal ? void(++found.equal_rows) : found.rows[head].push_back(row);
    found.informative_rows += informative ? 1 : 0;
    // An f32 output has one in every column.
    found.telling.insert(found.telling.end(), telling.begin(),
                         telling.begin() + std::min<ptrdiff_t>(std::ssize(telling), 2));
  };
  for_each_replayed_row(attention, schedule, step, compare);
  for (std::vector<int64_t>& rows : found.rows) std::ranges::sort(rows);
  // Far ones may have other tiles, so they count only if they are rare and nothing else differs.
  const auto differing = std::ranges::count_if(found.telling, &TellingElement::differs);
  const auto far = std::ranges::count_if(found.telling, &TellingElement::is_far);
  if (far < differing || 20 * far > found.equal_rows) {
    std::erase_if(found.telling, std::mem_fn(&TellingElement::is_far));
  }
  std::ranges::sort(found.telling, {},
                    [](const TellingElement& x) { return std::tuple(x.head, -x.row, x.column); });
  return found;
}

// A few of a head's longest rows, the longest first, but for the first `skipped`.
std::vector<int64_t> longest_rows(const Attention& attention, int64_t index, int64_t skipped,
                                  int64_t most) {
  const Sequence& sequence = attention.sequences[index / attention.kv_heads()];
  const auto keys = [&](int64_t row) {
    return visible_keys(attention.contract, sequence, row / attention.group()).size();
  };
  std::vector<int64_t> rows = consecutive(0, sequence.queries * attention.group());
  std::erase_if(rows, [&](int64_t row) { return keys(row) == 0; });
  std::ranges::reverse(rows);
  std::ranges::stable_sort(rows, std::greater(), keys);
  rows.erase(rows.begin(), rows.begin() + std::min(std::ssize(rows), skipped));
  rows.resize(std::min(std::ssize(rows), most));
  return rows;
}

// A few heads of the longest sequences, with repeats if there are too few. Any schedule fits a
// short enough one.
std::vector<int64_t> heads_to_search(const Attention& attention) {
  const auto keys = [&](int64_t index) {
    const Sequence& sequence = attention.sequences[index / attention.kv_heads()];
    return sequence.queries > 0 ? sequence.keys : 0;
  };
  std::vector<int64_t> heads = consecutive(0, std::ssize(attention.k_scales));
  std::ranges::stable_sort(heads, std::greater(), keys);
  std::erase_if(heads, [&, most = keys(heads.front())](int64_t x) { return 2 * keys(x) <= most; });
  const int64_t count = heads.empty() ? 0 : kSearchedHeads;
  std::vector<int64_t> chosen;
  for (int64_t i = 0; i < count; ++i) chosen.push_back(heads[std::ssize(heads) * i / count]);
  return chosen;
}

std::string place_of_row(const Tensor& out, int64_t position) {
  Shape index = index_in(out.shape(), position * out.shape().back());
  index.pop_back();
  return fmt::to_string(fmt::join(index, ","));
}

std::string note_on(const Tensor& out, const std::vector<AlteredRow>& rows) {
  const AlteredRow& first = rows.front();
  const std::string row = place_of_row(out, first.position);
  const std::string what =
      first.alteration.columns.empty()
          ? fmt::format("the row out[{}] is {:.4g} times what its schedule gives", row,
                        first.alteration.gain)
          : fmt::format(
                "out[{},{}] differs from what its schedule gives, though the rest of its row "
                "matches",
                row, first.alteration.columns.front());
  return what + ", and no other legal schedule changes a row so" +
         (rows.size() > 1 ? fmt::format(" ({} are changed in all)", counted(rows.size(), "row"))
                          : "");
}

Verdict with_note_of_no_fit(Verdict verdict) {
  if (verdict.status == Status::pass) {
    verdict.notes.emplace_back(
        "no schedule fits, so only the error bound over all schedules was applied");
  }
  return verdict;
}

class ReplayJudge {
 public:
  ReplayJudge(const Case& judged, const Attention& attention)
      : attention_(attention),
        out_(judged.tensors.at("out")),
        units_(logit_units(judged)),
        space_(judged),
        multiply_adds_(find_operation(judged.kernel).multiply_adds(judged)),
        comparison_("out", out_) {}

  Verdict by_search() {
    bool searched = false;
    std::map<int64_t, int64_t> searched_rows;  // of each head
    for (const int64_t index : out_.size() > 0 ? heads_to_search(attention_) : Shape{}) {
      const Head head(attention_, index);
      const int64_t most = std::min(kSearchedRows, fast::ReplayedRows::most_rows(head));
      const std::vector<int64_t> rows = longest_rows(attention_, index, searched_rows[index], most);
      searched_rows[index] += most;
      if (rows.empty()) continue;
      const Query longest = head.query(rows.front());
      if (!shows_tiling(head, longest, space_.built_in.logit_unit)) continue;
      const auto found = find_schedule(head, rows, out_, space_, space_.built_in, !searched);
      searched = true;
      if (!found) continue;
      if (found->never_promotes) return never_promoted(found->schedule);
      Verdict verdict = confirmed(found->schedule);
      if (verdict.method == Method::bound && !verdict.schedule.empty()) {
        verdict.passing_gain =
            std::min(passing_gain_of(head, longest, out_.dtype(), found->schedule),
                     verdict.passing_gain.value_or(INFINITY));
      }
      if (shows_both_units_ && units_.demanded) {
        report_unit(units_, is_narrow(*units_.demanded), verdict);
      } else if (found->shows_logit_unit && !shows_both_units_) {
        report_unit(units_, !is_narrow(found->schedule.logit_unit), verdict);
      }
      return verdict;
    }
    const Verdict verdict = judge_by_bound(attention_, out_, units_);
    return searched ? with_note_of_no_fit(verdict) : verdict;
  }

  // A named schedule is demanded, if the arch's arithmetic is known.
  Verdict by_name(const AttentionSchedule& schedule) {
    if (space_.has_stand_ins(schedule)) {
      Verdict verdict = by_search();
      verdict.notes.emplace_back(
          "the named schedule is not demanded, since this arch's exp2 has no bit-exact model");
      return verdict;
    }
    std::vector<int64_t> unfit;
    std::mutex mutex;
    const auto compare = [&](int64_t, int64_t, const Query& query, const auto& replayed) {
      if (attention_.is_free(query.row)) return;
      Comparison part = comparison_.part();
      for (int64_t d = 0, index = query.row * std::ssize(replayed); d < std::ssize(replayed); ++d) {
        // A value that a mask hides gives NaN or not by which rows share a tile.
        if (std::isnan(replayed[d]) != std::isnan(out_.value(index + d))) {
          const std::scoped_lock lock(mutex);
          return unfit.push_back(query.row);
        }
        part.add(index + d, {nearest_code(out_.dtype(), replayed[d])});
      }
      comparison_.merge(part);
    };
    for_each_replayed_row(attention_, schedule, 1, compare);
    Verdict verdict = replayed_verdict(schedule, true);
    if (verdict.status == Status::fail) {
      verdict.notes = {"these are not the bits of the schedule that the contract names"};
      verdict.schedule.clear();
      verdict.altered = true;
      return verdict;
    }
    return with_bound_on(unfit, verdict);
  }

 private:
  Verdict never_promoted(const AttentionSchedule& schedule) const {
    Verdict verdict = judge_by_bound(attention_, out_, units_);
    add_failure(verdict, fmt::format("P.V stays in the low-precision accumulator of {} for all of "
                                     "a row's keys; add it to an f32 register every 128",
                                     schedule.value_unit.name));
    confirm(verdict, FaultKind::no_promotion);
    verdict.schedule = describe(schedule, space_);
    verdict.suggested_keys.push_back({{"accumulate", "fast"}});
    return verdict;
  }

  // Changes the schedule's f32 arithmetic while that may give more bits, and replays every row.
  Differences with_best_f32(AttentionSchedule& schedule) const {
    const int64_t logits = multiply_adds_ / (attention_.d() + attention_.value_d());
    // Few kernels merge their splits as a schedule can, so those get less of a search.
    const bool splits = schedule.tiling.splits != 1;
    F32Search search(attention_, out_, space_, schedule, logits / 4 + (splits ? 1 << 14 : 1 << 17));
    int64_t step =
        splits || out_.size() < 3 * kSampledElements ? 1 : out_.size() / kSampledElements;
    int64_t work_left = std::max((splits ? 1 : 2) * multiply_adds_, kCheapWork);
    for (;;) {
      Differences found = differences_from(attention_, out_, schedule, step);
      work_left -= multiply_adds_ / step + 1;
      const bool goes_on = schedule.special_functions != nullptr &&
                           work_left + 2 >= multiply_adds_ + (step > 1 ? multiply_adds_ / step : 0);
      const auto next = goes_on ? search.next(found.telling) : std::nullopt;
      if (!next && step == 1) return found;
      next ? void(schedule = *next) : void(step = 1);
    }
  }

  Verdict confirmed(AttentionSchedule schedule) {
    Differences found = with_best_f32(schedule);
    comparison_.add_matches(found.equal_rows * attention_.value_d());
    if (found.informative_rows > 0) comparison_.mark_informative();
    int64_t differing = 0;
    for (const std::vector<int64_t>& rows : found.rows) differing += std::ssize(rows);
    // A sum of casts fits every row with one strong key, whatever the kernel does.
    const bool is_exact = found.informative_rows >= differing && !schedule.totals_casts;
    std::vector<MisfitRows> heads(found.rows.size());
    fast::parallel_for(std::ssize(heads), [&](int64_t index) {
      if (found.rows[index].empty()) return;
      Comparison part = comparison_.part();
      heads[index] = study_misfit_rows(Head(attention_, index), std::move(found.rows[index]), out_,
                                       space_, schedule, is_exact, part);
      comparison_.merge(part);
    });
    MisfitRows all;
    for (MisfitRows& head : heads) {
      all.by_other_schedules += head.by_other_schedules;
      all.inexact += head.inexact;
      shows_both_units_ = shows_both_units_ || head.shows_other_unit;
      all.unfit.insert(all.unfit.end(), head.unfit.begin(), head.unfit.end());
      std::ranges::move(head.altered, std::back_inserter(all.altered));
    }

    Verdict verdict = replayed_verdict(schedule, all.inexact == 0);
    const auto note = [&](int64_t rows, const char* text) {
      if (rows > 0) verdict.notes.push_back(fmt::format("in {}, {}", counted(rows, "row"), text));
    };
    note(all.inexact, "the instructions and tiles match, and only the f32 arithmetic is bounded");
    note(all.by_other_schedules, "other tiles, KV splits or instructions match");
    verdict = with_bound_on(all.unfit, verdict);
    if (all.altered.empty()) return verdict;
    // The bound's failure says more of a gross fault.
    if (verdict.wrong == 0) {
      for (const AlteredRow& row : all.altered) add_altered(row);
      const int64_t elements = verdict.elements;
      verdict = replayed_verdict(schedule, true);
      verdict.elements = elements;
      verdict.schedule.clear();
    }
    verdict.altered = true;
    verdict.notes.insert(verdict.notes.end(), {note_on(out_, all.altered),
                                               "that schedule is " + describe(schedule, space_)});
    return verdict;
  }

  void add_altered(const AlteredRow& row) {
    const std::vector<int64_t>& columns = row.alteration.columns;
    for (const int64_t d : columns.empty() ? consecutive(0, attention_.value_d()) : columns) {
      comparison_.add(row.position * attention_.value_d() + d, row.allowed[d]);
    }
  }

  [[nodiscard]] Verdict replayed_verdict(const AttentionSchedule& schedule, bool exact) const {
    Verdict verdict =
        comparison_.verdict(exact && space_.is_modelled(schedule) ? Method::replay : Method::bound);
    verdict.schedule = describe(schedule, space_);
    verdict.unit = "undetermined";
    verdict.evidence =
        name_of(std::max(schedule.logit_unit.evidence, schedule.value_unit.evidence));
    verdict.weights = is_fp8(attention_.contract.weights) ? "e4m3" : kWiderWeights;
    return verdict;
  }

  // Adds the bound's verdict on these rows to a verdict on the others, which has no wrong element.
  [[nodiscard]] Verdict with_bound_on(std::span<const int64_t> rows, const Verdict& others) const {
    if (rows.empty()) return others;
    RowSet chosen(out_.size() / attention_.value_d());
    for (const int64_t row : rows) chosen[row] = true;
    Verdict rest = judge_by_bound(attention_, out_, units_, chosen);
    if (rest.status == Status::fail) {
      rest.elements += others.elements;
      return rest;
    }
    if (others.elements == 0) return with_note_of_no_fit(rest);
    Verdict both = combine({rest, others});
    both.maps = rest.maps;
    both.method = Method::bound;
    both.schedule = others.schedule;
    both.weights = others.weights;
    both.notes.push_back(fmt::format(
        "no schedule fits {} of {}, so only the error bound over all schedules was applied there{}",
        rows.size(), counted(chosen.size(), "row"),
        rest.passing_gain
            ? fmt::format("; they might be {:.3g}% too large", 100 * *rest.passing_gain)
            : ""));
    return both;
  }

  const Attention& attention_;
  const Tensor& out_;
  LogitUnits units_;
  ScheduleSpace space_;
  int64_t multiply_adds_;
  Comparison comparison_;          // of the rows that a schedule fits
  bool shows_both_units_ = false;  // for q.k: a narrow one and a wide one
};

}  // namespace

Verdict judge_by_replay(const Case& judged, const Attention& attention) {
  ReplayJudge judge(judged, attention);
  const std::optional<AttentionSchedule> named = named_schedule(judged);
  return named ? judge.by_name(*named) : judge.by_search();
}

void replay_all_rows(const Attention& attention, const AttentionSchedule& schedule, Tensor& out) {
  const auto store = [&](int64_t, int64_t, const Query& query, const auto& replayed) {
    int64_t index = query.row * attention.value_d();
    for (const float x : replayed) out.set_value(index++, x);
  };
  for_each_replayed_row(attention, schedule, 1, store);
}

}  // namespace fp8check
