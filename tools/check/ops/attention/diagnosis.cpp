// Naming a fault by running its mutant on a few of the wrong rows.
#include "faults/diagnosis.h"

#include <fmt/format.h>

#include <set>

#include "fast/parallel.h"
#include "io/file.h"
#include "ops/attention/faults.h"
#include "ops/attention/judge.h"

namespace fp8check {
namespace {

// Of the wrong rows, every mutant is tried on a few, and one that gives them all on some more.
constexpr int64_t kTriedRows = 4, kConfirmingRows = 64;
constexpr int64_t kLongestHead = 1 << 22;  // in elements; every mutant reads it all
// The same for a case of the covering design, of which a wrong kernel may fail thousands.
constexpr int64_t kLongestHeadOfMany = 1 << 18;
constexpr double kNegligible = 0x1p-20;  // of a row's largest element: f32 cannot hold it
constexpr double kMostLeft = 0.25;       // of a right kernel's distance, for a hypothesis
constexpr double kFarthest = 16;         // as a distance: between a NaN and a number
constexpr int64_t kWidestSource = 128;   // keys that are still worth naming

// Whether a mutant's codes are these rows of the output, but for right elements that are
// negligible.
bool reproduces(std::span<const uint32_t> codes, std::span<const int64_t> rows, const Tensor& out,
                const ErrorMap& map) {
  const int64_t size = out.shape().back();
  for (size_t i = 0; i < rows.size(); ++i) {
    double peak = 0;
    double worst = 0;
    for (int64_t d = 0, at = rows[i] * size; d < size; ++d, ++at) {
      const double got = out.value(at);
      const double own = decode(out.dtype(), codes[i * size + d]);
      if (std::isfinite(got)) peak = std::max(peak, std::abs(got));
      if (own == got || (std::isnan(own) && std::isnan(got))) continue;
      const double miss = std::abs(own - got);
      if (!std::isfinite(miss)) return false;
      // No two orders of summation agree in the last bits of f32.
      if (out.dtype() == Dtype::f32 && miss <= kNegligible * std::abs(own)) continue;
      if (map.wrong[at]) return false;
      worst = std::max(worst, miss);
    }
    if (worst > kNegligible * peak) return false;
  }
  return true;
}

// A row of the output that holds a wrong element.
class WrongRow {
 public:
  WrongRow(const Attention& attention, const Tensor& out, const ErrorMap& map, int64_t row)
      : dtype_(out.dtype()),
        batch_(row / attention.heads() / attention.queries()),
        head_(attention,
              batch_ * attention.kv_heads() + row % attention.heads() / attention.group()),
        query_(head_.query(row / attention.heads() % attention.queries() * attention.group() +
                           row % attention.group())) {
    const HeadFacts facts(head_);
    const Logits logits(head_, facts, query_, head_.dots(query_));
    logits_ = logits.values;
    elements_ = estimate(head_, facts, query_, logits, 0).elements;
    for (int64_t d = 0; d < attention.value_d(); ++d) {
      got_.push_back(out.value(row * attention.value_d() + d));
      wrong_.push_back(map.wrong[row * attention.value_d() + d]);
      if (std::isfinite(got_[d])) negligible_ = std::max(negligible_, std::abs(got_[d]));
    }
    negligible_ *= kNegligible;
  }

  // From these codes. It grows with the logarithm of each element's miss, in limits.
  [[nodiscard]] double distance(std::span<const uint32_t> codes) const {
    double sum = 0;
    for (size_t d = 0; d < codes.size(); ++d) {
      const double own = decode(dtype_, codes[d]);
      if (own == got_[d] || (std::isnan(own) && std::isnan(got_[d]))) continue;
      const double miss = std::abs(own - got_[d]);
      if (!wrong_[d] && miss <= negligible_) continue;
      const double limit = elements_[d].high - elements_[d].low + ulp_at(dtype_, got_[d]) / 2;
      const double step = std::log1p(miss / limit);
      sum += step < kFarthest ? step : kFarthest;
    }
    return sum;
  }

  // What each of the row's keys gives to the wrong elements, as a share of the most that any gives:
  // in magnitude, or else towards their errors. Empty if none gives anything.
  [[nodiscard]] std::vector<double> shares(bool towards_errors) const {
    std::vector<double> all(logits_.size());
    std::vector<double> v(got_.size());
    double most = 0;
    for (int64_t j = 0; j < std::ssize(all); ++j) {
      head_.value(query_.keys.begin + j, v.data());
      for (size_t d = 0; d < v.size(); ++d) {
        const double error = elements_[d].exact - got_[d];
        if (!wrong_[d] || !std::isfinite(v[d] + error)) continue;
        all[j] += towards_errors ? v[d] * head_.v_scale() * error : std::abs(v[d]);
      }
      most = std::max(most, all[j] *= std::exp2(logits_[j]));
    }
    if (most == 0) return {};
    for (double& share : all) share /= most;
    return all;
  }

  [[nodiscard]] int64_t position() const { return query_.row; }
  [[nodiscard]] int64_t first_key() const { return query_.keys.begin; }
  [[nodiscard]] int64_t elements_read() const { return head_.keys() * std::ssize(got_); }
  [[nodiscard]] int64_t batch() const { return batch_; }

 private:
  Dtype dtype_;
  int64_t batch_;
  Head head_;
  Query query_;
  std::vector<double> logits_, got_;
  std::vector<AttentionEstimate> elements_;
  std::vector<bool> wrong_;
  double negligible_ = 0;
};

// The wrong rows of a map, or some that are spread evenly among them.
std::vector<int64_t> sampled_rows(const ErrorMap& map, int64_t d, int64_t most) {
  std::vector<int64_t> all;
  for (int64_t i = 0; i < std::ssize(map.wrong); ++i) {
    if (map.wrong[i] && (all.empty() || all.back() != i / d)) all.push_back(i / d);
  }
  const int64_t count = std::min(std::ssize(all), most);
  std::vector<int64_t> rows;
  for (int64_t i = 0; i < count; ++i)
    rows.push_back(all[std::ssize(all) - 1 - i * std::ssize(all) / count]);
  return rows;
}

// The keys that the wrong elements come from, if they lie together.
std::string sources_of(const std::vector<WrongRow>& rows, const Attention& attention, bool paged) {
  int64_t first = INT64_MAX;
  int64_t last = -1;
  for (const WrongRow& row : rows) {
    const std::vector<double> shares = row.shares(false);
    if (shares.empty()) return "";
    for (int64_t j = 0; j < std::ssize(shares); ++j) {
      if (!(shares[j] > kNegligible)) continue;
      first = std::min(first, row.first_key() + j);
      last = std::max(last, row.first_key() + j);
    }
  }
  const Sequence& sequence = attention.sequences[rows.front().batch()];
  if (last - first >= std::min(kWidestSource, sequence.keys / 2)) return "";
  const auto span = [](const char* what, int64_t from, int64_t to) {
    return from == to ? fmt::format("{} {}", what, from) : fmt::format("{}s {}-{}", what, from, to);
  };
  std::string text = "their values come from " + span("key", first, last);
  if (!paged || rows.front().batch() != rows.back().batch()) return text;
  const int64_t from = (sequence.start + first) / attention.k.size().page;
  const int64_t to = (sequence.start + last) / attention.k.size().page;
  text += ", in " + span("page", from, to);
  return from == to ? text + fmt::format(" (block {})", sequence.blocks[from]) : text;
}

struct TriedFault {
  const Fault<FlashKernel>* fault;
  FlashKernel kernel;
  bool same = true;
  double distance = 0;
};

// The key that most of these rows seem to lack.
Fault<FlashKernel> dropped_key(const std::vector<WrongRow>& rows) {
  std::map<int64_t, double> votes{{0, 0}};
  for (const WrongRow& row : rows) {
    const std::vector<double> shares = row.shares(true);
    for (int64_t j = 0; j < std::ssize(shares); ++j) {
      if (shares[j] > 0) votes[row.first_key() + j] += shares[j];
    }
  }
  const int64_t key =
      std::ranges::max_element(votes, {}, [](const auto& x) { return x.second; })->first;
  return {FaultKind::key_dropped,
          "found",
          fmt::format("key {}, or one with the same weight and value, is left out", key),
          &FlashKernel::hooks,
          {.what = FlashHooks::What::drops_key, .amount = static_cast<double>(key)}};
}

// Says so if only rows that see no key are wrong.
void note_empty_rows(const Attention& attention, Verdict& verdict) {
  const std::vector<int64_t> wrong =
      sampled_rows(verdict.maps.front(), attention.value_d(), INT64_MAX);
  if (!std::ranges::all_of(wrong, [&](int64_t row) { return attention.sees_no_key(row); })) {
    return;
  }
  verdict.where = "these rows see no key, and must be zero";
  verdict.suggested_keys.push_back({{"empty_rows", "any"}});
}

// Mutants take any NaN for any other, so none may explain these bits.
bool are_unwritten(const Tensor& out, const ErrorMap& map) {
  const uint32_t unwritten = unwritten_code(out.dtype());
  for (int64_t i = 0; i < std::ssize(map.wrong); ++i) {
    if (map.wrong[i] && out.code(i) != unwritten) return false;
  }
  return true;
}

}  // namespace

void diagnose_attention(const Case& failed, Verdict& verdict) {
  const bool paged = failed.kernel == "paged-attention";
  Case cleared = failed;
  find_operation(failed.kernel).reset_padding(cleared);
  const Tensor& out = cleared.tensors.at("out");
  // The mutants do not have a named schedule's bits, so they explain no difference from them.
  if (verdict.altered && failed.keys.contains("schedule")) return;
  if (verdict.maps.empty() || bytes_of(out).find_first_not_of('\0') == std::string_view::npos) {
    return;
  }
  const Attention attention = read_attention(failed);
  const ErrorMap& map = verdict.maps.front();
  std::vector<WrongRow> rows;
  for (const int64_t row : sampled_rows(map, attention.value_d(), kTriedRows)) {
    rows.emplace_back(attention, out, map, row);
  }
  if (rows.empty()) return;
  verdict.where = sources_of(rows, attention, paged);
  note_empty_rows(attention, verdict);
  if (are_unwritten(out, map)) {
    return add_fault(
        verdict, FaultKind::output_unwritten,
        "the wrong elements hold the NaN that the output is filled with before a call");
  }

  if (rows.front().elements_read() >
      (failed.effort.only_once ? kLongestHeadOfMany : kLongestHead)) {
    verdict.notes.emplace_back("so long a context gets no diagnosis: try a shorter one");
    return;
  }
  const Fault<FlashKernel> dropped = dropped_key(rows);
  std::vector<TriedFault> tried;
  for (const Fault<FlashKernel>& listed : attention_faults(paged)) {
    const Fault<FlashKernel>& fault = listed.kind == dropped.kind ? dropped : listed;
    for (const FlashSchedule& schedule : schedules_for(fault)) {
      tried.push_back({&fault, fault.applied_to({schedule})});
    }
  }
  double right = 0;
  for (const WrongRow& row : rows) {
    if (tried.empty()) return;
    const std::array position{row.position()};
    right += row.distance(FlashKernel{}.rows(attention, position));
    fast::parallel_for(std::ssize(tried), [&](int64_t i) {
      const std::vector<uint32_t> codes = tried[i].kernel.rows(attention, position);
      tried[i].same &= reproduces(codes, position, out, map);
      tried[i].distance += row.distance(codes);
    });
    std::erase_if(
        tried, [&](const TriedFault& x) { return !x.same && !(x.distance < kMostLeft * right); });
  }

  std::ranges::stable_sort(tried, {},
                           [](const TriedFault& x) { return std::pair(!x.same, x.distance); });
  const std::vector<int64_t> more = sampled_rows(map, attention.value_d(), kConfirmingRows);
  // Faults that are on only in places mimic one another, so a mutant must give right rows too.
  std::vector<int64_t> others = spread(out.size() / attention.value_d(), kConfirmingRows);
  std::erase_if(others, [&](int64_t row) { return attention.is_free(row); });
  std::vector<Candidate> candidates;
  bool whole = false;
  for (const TriedFault& one : tried) {
    const Fault<FlashKernel>& fault = *one.fault;
    const auto gives = [&](const std::vector<int64_t>& sample) {
      return reproduces(one.kernel.rows(attention, sample), sample, out, map);
    };
    const bool named = std::ranges::count(candidates, fault.kind, &Candidate::kind) > 0;
    if (!one.same || (named && whole) || !(more.size() == rows.size() || gives(more))) continue;
    candidates.push_back({fault.kind, fault.description});
    whole = whole || gives(others);
  }
  // Rows and heads repeat a probe's few values, and a repeat adds no evidence.
  const std::vector<uint64_t> codes =
      whole ? wrong_codes(failed, verdict) : std::vector<uint64_t>{};
  const std::set distinct(codes.begin(), codes.end());
  rank_candidates(candidates, {distinct.begin(), distinct.end()}, verdict);
  // With other tiles, any mutant may come nearer to an altered row than the default kernel does.
  if (tried.empty() || !candidates.empty() || (verdict.altered && verdict.method == Method::replay))
    return;
  const Fault<FlashKernel>& nearest = *tried.front().fault;
  add_fault(verdict, nearest.kind,
            "a kernel comes near these wrong rows if " + nearest.description);
}

}  // namespace fp8check
