// Why a GEMM's output is wrong, and in which part of K.
#include "faults/diagnosis.h"

#include <fmt/format.h>

#include <numeric>

#include "judge/comparison.h"
#include "ops/gemm/faults.h"
#include "ops/gemm/judge.h"
#include "ops/gemm/lone_products.h"

namespace fp8check {
namespace {

// One matrix of an output that has failed.
struct FailedMatrix {
  const GemmOutput& output;
  GemmSite site;
  const Gemm& first;  // of its batch
  // Whether the element at a row-major position is wrong, or in a group that is too noisy.
  std::function<bool(int64_t)> is_wrong;
  bool exact;  // whether every legal kernel gives the same bits
};

// How far a legal schedule may move an element of this value and GemmKernel::Element::size. It is
// no bound: it decides a name, and never a verdict.
double likely_noise(const FailedMatrix& failed, double value, double size) {
  const Gemm& gemm = failed.output.gemm;
  const GemmContract& contract = gemm.contract;
  const double runs = contract.promoted ? 1 : static_cast<double>(ceil_div(gemm.k(), kPromotion));
  const double unit = failed.exact ? 0x1p-21 : 0x1p-10 * std::sqrt(runs);
  const double partials = contract.partials == Dtype::f32 ? 0 : ulp_at(contract.partials, 1);
  return ulp_at(contract.out, value) + (unit + partials) * size;
}

constexpr size_t kSampled = 64;  // of each sort, or all that there are

struct MatrixSample {
  std::vector<int64_t> wrong;
  std::vector<int64_t> beside;  // right, though their row and their column have wrong ones
  std::vector<int64_t> elsewhere;

  explicit MatrixSample(const FailedMatrix& failed) {
    const int64_t size = failed.output.out.size();
    const int64_t n = failed.output.gemm.n();
    Random random(0);
    for (int64_t i = 0, seen = 0; i < size; ++i) {
      if (!failed.is_wrong(i)) continue;
      const uint64_t place = random.bits() % ++seen;
      if (wrong.size() < kSampled) {
        wrong.push_back(i);
      } else if (place < kSampled) {
        wrong[place] = i;
      }
    }
    if (wrong.empty()) return;
    const auto any_wrong = [&] { return wrong[random.below(std::ssize(wrong))]; };
    const auto keep = [&](std::vector<int64_t>& sort, int64_t index) {
      if (sort.size() < kSampled && !failed.is_wrong(index)) sort.push_back(index);
    };
    for (size_t i = 0; i < 4 * kSampled; ++i) {
      const int64_t row = any_wrong() / n;
      keep(beside, row * n + any_wrong() % n);
      keep(elsewhere, static_cast<int64_t>(random.bits() % size));
    }
  }
};

class FaultMatcher {
 public:
  FaultMatcher(const FailedMatrix& failed, const MatrixSample& sample)
      : failed_(failed), sample_(sample) {
    const Gemm& gemm = failed.output.gemm;
    may_undo_truncation_ = gemm.contract.truncates() && gemm.contract.partials != Dtype::f32 &&
                           !rounds_lone_products(gemm);
    for (const int64_t index : sample.wrong) {
      const uint32_t code =
          GemmKernel{exact_stand_in()}.element(gemm, index / gemm.n(), index % gemm.n()).code;
      right_.push_back(decode(gemm.contract.out, code));
    }
  }

  // Empty unless the mutant gives the wrong elements.
  [[nodiscard]] std::optional<Candidate> candidate_of(const Fault<GemmKernel>& fault) const {
    const GemmKernel kernel = fault.applied_to({exact_stand_in()});
    std::optional<Gemm> borrowed;
    if (kernel.hooks.first_scales) borrowed = with_scales_of(failed_.output.gemm, failed_.first);
    const Gemm& gemm = borrowed ? *borrowed : failed_.output.gemm;

    // A fault can spoil a probe's exactness, and the schedule then moves a few elements.
    // An FP8 output is too coarse for most schedules to show, so there too the bits must agree.
    const bool by_bits = failed_.exact || is_fp8(gemm.contract.out);
    size_t spare = by_bits ? sample_.wrong.size() / 8 : sample_.wrong.size() / 2;
    for (size_t i = 0; i < sample_.wrong.size(); ++i) {
      const Match match = match_at(kernel, gemm, sample_.wrong[i]);
      const bool discriminating = !(std::abs(match.got - right_[i]) <= 4 * match.noise);
      if (!match.near) return std::nullopt;
      // An error within the noise still counts if the mutant gives its very bits.
      const bool explains_bits = match.same && (by_bits || match.got != right_[i]);
      if (!discriminating && !explains_bits && spare-- == 0) return std::nullopt;
    }
    const auto reproduces = [&](const std::vector<int64_t>& right) {
      size_t moved = right.size() / 16;
      return std::ranges::all_of(right, [&](int64_t index) {
        const Match match = match_at(kernel, gemm, index);
        return match.near && (match.same || !failed_.exact || moved-- > 0);
      });
    };
    if (!reproduces(sample_.beside)) return std::nullopt;
    return Candidate{fault.kind, fault.description, 0, reproduces(sample_.elsewhere) ? 0 : 1};
  }

 private:
  struct Match {
    double got, noise;
    bool same, near;
  };

  // Narrow slices are added to nearest, which undoes the truncation of a faint term.
  [[nodiscard]] Match match_at(const GemmKernel& kernel, const Gemm& gemm, int64_t index) const {
    const Match match = match_as_it_rounds(kernel, gemm, index);
    if (match.same || !may_undo_truncation_) return match;
    GemmKernel to_nearest = kernel;
    to_nearest.rounding = Rounding::nearest_even;
    return match_as_it_rounds(to_nearest, gemm, index);
  }

  [[nodiscard]] Match match_as_it_rounds(const GemmKernel& kernel, const Gemm& gemm,
                                         int64_t index) const {
    const Tensor& out = failed_.output.out;
    const GemmKernel::Element element = kernel.element(gemm, index / gemm.n(), index % gemm.n());
    const double value = decode(out.dtype(), element.code);
    const double noise = std::isfinite(value) ? likely_noise(failed_, value, element.size) : 0;
    const bool same = ulp_distance(out.dtype(), out.code(index), element.code) == 0;
    return {out.value(index), noise, same, same || std::abs(out.value(index) - value) <= noise};
  }

  const FailedMatrix& failed_;
  const MatrixSample& sample_;
  std::vector<double> right_;  // of sample_.wrong
  bool may_undo_truncation_ = false;
};

void name_fault(const FailedMatrix& failed, const MatrixSample& sample, Verdict& verdict) {
  const Tensor& out = failed.output.out;
  const auto is_zero = [&](int64_t index) { return out.value(index) == 0; };
  // Too many faults give nothing but zeros.
  if (sample.elsewhere.empty() && std::ranges::all_of(sample.wrong, is_zero)) return;
  // Signs are random in most probes. A repeated value adds no evidence where all is wrong, nor
  // if it is NaN, Inf or saturated, since many faults and schedules overflow alike.
  std::vector<uint64_t> codes;
  for (const int64_t index : sample.wrong) {
    const uint64_t size = out.code(index) & (format_of(out.dtype()).sign_bit() - 1);
    const bool counts =
        !sample.elsewhere.empty() && shows_its_sum(failed.output.gemm.contract, out.value(index));
    if (counts || std::ranges::count(codes, size) == 0) codes.push_back(size);
  }

  const FaultMatcher matcher(failed, sample);
  const Faults<GemmKernel> faults = gemm_faults(failed.site);
  const auto try_fault = [&](int64_t i) { return matcher.candidate_of(faults[i]); };
  rank_candidates(find_candidates(std::ssize(faults), try_fault), codes, verdict);
}

constexpr size_t kMostElements = 48;
constexpr size_t kLeastElements = 8;

struct ElementError {
  std::vector<double> terms;  // scaled
  double error, noise;
};

ElementError element_at(const FailedMatrix& failed, int64_t row, int64_t column) {
  const Gemm& gemm = failed.output.gemm;
  ElementError element{std::vector<double>(gemm.k()), 0, 0};
  double sum = gemm.bias.empty() ? 0 : gemm.scaled(gemm.bias[column]);
  std::vector<double> magnitudes(ceil_div(gemm.k(), gemm.block()));
  for (int64_t k = 0; k < gemm.k(); ++k) {
    const OperandElement a{gemm, gemm.a, row, k};
    const OperandElement b{gemm, gemm.b, column, k};
    element.terms[k] = gemm.scaled(a.value() * a.scale() * b.value() * b.scale());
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

// Finds the one part of K that explains the errors in this wrong element's row or column, if any.
// A part that is lost, repeated or misscaled leaves errors that are one multiple of its own sums.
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
    // The mutants lose only some lengths of tail.
    for (int64_t lost = 2; lost < std::min(gemm.k(), kCut) && verdict.diagnosis.empty(); ++lost) {
      if (count_of(line, gemm.k() - lost, gemm.k()) != 0) continue;
      return add_fault(verdict, FaultKind::k_tail_dropped,
                       fmt::format("in {}, the last {} terms of K are lost", place, lost));
    }
  }
}

}  // namespace

void diagnose_gemm(const Case& failed, Verdict& verdict) {
  const std::vector<Gemm> gemms = gemm_operation_of(failed).load(failed);
  if (gemms[0].k() == 0) return;
  // Only the first matrix that has a wrong element is looked at.
  const int64_t size = gemms[0].m() * gemms[0].n();
  const std::vector<bool> wrong =
      verdict.maps.empty() ? std::vector<bool>{} : verdict.maps.front().wrong;
  const int64_t index = wrong.empty() ? 0 : (std::ranges::find(wrong, true) - wrong.begin()) / size;
  const Gemm& gemm = gemms[index];
  const Tensor out = output_of(failed, index);
  const GemmOutput output = as_judged(failed, gemm, out);
  const FailedMatrix matrix{output, site_of(failed, gemm, gemms.size() > 1), gemms[0],
                            [&](int64_t i) { return !wrong.empty() && wrong[index * size + i]; },
                            verdict.method == Method::exact};
  const MatrixSample sample(matrix);
  // On data that is not exact, only an illegal schedule can reproduce every bit.
  if (!matrix.exact && verdict.diagnosis.empty()) {
    ScheduleSearch search(output);
    look_for_illegal_schedule(output, search, verdict);
  }
  if (sample.wrong.empty()) return;
  if (verdict.diagnosis.empty()) name_fault(matrix, sample, verdict);
  locate_in_k(matrix, sample.wrong.front(), verdict);
}

}  // namespace fp8check
