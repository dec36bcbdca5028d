#include "faults/diagnosis.h"

#include <set>

#include "core/contract.h"
#include "fast/parallel.h"
#include "io/file.h"
#include "judge/comparison.h"

namespace fp8check {
namespace {

// A few zeros are what many faults give.
constexpr int64_t kLeastDiscriminating = 16;

std::string described(const Candidate& candidate) {
  return candidate.description +
         (candidate.near + candidate.far > 0 ? ", in part of the output" : "");
}

// False if the maps show no wrong element, or show an output in another layout than its own.
bool are_wrong_elements_zero(const Case& judged, const Verdict& verdict) {
  for (const ErrorMap& map : verdict.maps) {
    const auto output = judged.tensors.find(map.tensor);
    if (output == judged.tensors.end() || output->second.shape() != map.shape) return false;
    for (int64_t i = 0; i < std::ssize(map.wrong); ++i) {
      if (map.wrong[i] && output->second.code(i) != 0) return false;
    }
  }
  return !verdict.maps.empty();
}

}  // namespace

std::vector<int64_t> spread(int64_t count, int64_t most) {
  const int64_t parts = std::min(count, most);
  std::vector<int64_t> sample(parts);
  Random random(0);
  for (int64_t i = 0; i < parts; ++i) {
    const int64_t first = i * count / parts;
    sample[i] = first + random.below((i + 1) * count / parts - first);
  }
  return sample;
}

std::vector<int64_t> wrong_in(const Verdict& verdict, const std::string& output, int64_t most) {
  const auto map = std::ranges::find(verdict.maps, output, &ErrorMap::tensor);
  if (map == verdict.maps.end()) return {};
  std::vector<int64_t> sample = spread(std::ranges::count(map->wrong, true), most);
  auto next = sample.begin();
  for (int64_t i = 0, seen = 0; next != sample.end(); ++i) {
    if (map->wrong[i] && seen++ == *next) *next++ = i;
  }
  return sample;
}

std::vector<int64_t> beside(const std::vector<int64_t>& positions, int64_t columns) {
  std::vector<int64_t> all;
  for (const int64_t i : spread(std::ssize(positions), 32)) {
    const int64_t column = positions[i] % columns;
    for (int64_t j = column / 16 * 16; j < std::min(column / 16 * 16 + 16, columns); ++j) {
      all.push_back(positions[i] - column + j);
    }
  }
  return all;
}

std::vector<uint64_t> wrong_codes(const Case& failed, const Verdict& verdict,
                                  const std::string& output) {
  std::vector<uint64_t> codes;
  for (const int64_t i : wrong_in(verdict, output))
    codes.push_back(failed.tensors.at(output).code(i));
  return codes;
}

bool same_code(Dtype dtype, uint64_t first, uint64_t second) {
  return first == second || (std::isnan(decode(dtype, first)) && std::isnan(decode(dtype, second)));
}

bool OutputSample::weigh(Candidate& candidate, const Test& gives, const Test& contradicts) const {
  if (!std::ranges::all_of(wrong, gives)) return false;
  candidate.near += std::ranges::count_if(near, contradicts);
  candidate.far += std::ranges::count_if(far, contradicts);
  return true;
}

OutputSample sample_of(const Case& failed, const Verdict& verdict, const std::string& output) {
  const Tensor& got = failed.tensors.at(output);
  const std::vector<int64_t> wrong = wrong_in(verdict, output);
  return {output, wrong, beside(wrong, got.shape().empty() ? 1 : got.shape().back()),
          spread(got.size(), 4096)};
}

bool gives_samples(const RunKernel& kernel, const Case& failed,
                   const std::vector<OutputSample>& samples, Candidate& candidate) {
  Case mutant = with_blank_outputs(failed);
  kernel(mutant);
  return std::ranges::all_of(samples, [&](const OutputSample& sample) {
    const Tensor& own = mutant.tensors.at(sample.output);
    const Tensor& got = failed.tensors.at(sample.output);
    const auto gives = [&](int64_t i) {
      return same_code(got.dtype(), own.code(i), got.code(i)) ||
             (!sample.signed_zeros && own.value(i) == got.value(i));
    };
    return sample.weigh(candidate, gives, std::not_fn(gives));
  });
}

std::vector<Candidate> find_candidates(
    int64_t count, const std::function<std::optional<Candidate>(int64_t)>& try_fault) {
  std::vector<std::optional<Candidate>> tried(count);
  fast::parallel_for(count, [&](int64_t i) { tried[i] = try_fault(i); });
  std::vector<Candidate> candidates;
  for (const std::optional<Candidate>& candidate : tried) {
    if (candidate) candidates.push_back(*candidate);
  }
  return candidates;
}

void rank_candidates(std::vector<Candidate> candidates, const std::vector<uint64_t>& codes,
                     Verdict& verdict) {
  constexpr size_t kMostHypotheses = 4;
  constexpr size_t kLeastWrong = 4;  // fewer fit some fault by chance
  constexpr size_t kLeastValues = 3;
  if (candidates.empty()) return;
  const auto doubt = [](const Candidate& candidate) {
    return std::pair(candidate.near, candidate.far);
  };
  std::ranges::stable_sort(candidates, {}, doubt);
  const Candidate& best = candidates.front();
  // A fault may be on in only a part of the output, so right elements far away clear no candidate.
  std::vector<Candidate> kinds;
  for (const Candidate& candidate : candidates) {
    const bool cleared = best.near == 0 && candidate.near > 0;
    if (cleared || std::ranges::count(kinds, candidate.kind, &Candidate::kind) > 0) continue;
    kinds.push_back(candidate);
  }
  const auto is_other = [&](const std::string& kind) { return kind != name_of(best.kind); };
  const bool alone = kinds.size() == 1 && std::ranges::none_of(verdict.diagnosis, is_other);
  // A fault that is on only in places has more freedom to fit, so it must give several values.
  const bool varied = std::set(codes.begin(), codes.end()).size() >= kLeastValues;
  if (alone && codes.size() >= kLeastWrong && best.near == 0 && (best.far == 0 || varied)) {
    return confirm(verdict, best.kind,
                   "a kernel gives these same wrong values if " + described(best));
  }
  if (!alone) verdict.confirmed.clear();
  // What so many kinds give equally well says nothing about which it was.
  if (kinds.size() > kMostHypotheses && doubt(kinds[kMostHypotheses]) == doubt(best)) return;
  for (size_t i = 0; i < std::min(kinds.size(), kMostHypotheses); ++i) {
    add_fault(verdict, kinds[i].kind, std::string(kHypothesisNote) + described(kinds[i]));
  }
}

void diagnose_by_running(const std::vector<FaultyKernel>& kernels, const Case& failed,
                         const std::vector<OutputSample>& samples, Verdict& verdict) {
  if (samples.empty()) return;
  const auto try_fault = [&](int64_t i) {
    Candidate candidate{kernels[i].fault.kind, kernels[i].fault.description};
    const bool fits = gives_samples(kernels[i].wrong, failed, samples, candidate);
    return fits ? std::optional(candidate) : std::nullopt;
  };
  std::vector<uint64_t> codes;
  for (const OutputSample& sample : samples) {
    std::ranges::copy(wrong_codes(failed, verdict, sample.output), std::back_inserter(codes));
  }
  rank_candidates(find_candidates(std::ssize(kernels), try_fault), codes, verdict);
}

void diagnose_blanks(const Case& failed, Verdict& verdict) {
  // Lost precision gives this too, where a probe's sums cancel. So it confirms nothing.
  const bool blank = std::ranges::all_of(failed.tensors, [](const auto& entry) {
    return !is_output(entry.first) ||
           bytes_of(entry.second).find_first_not_of('\0') == std::string_view::npos;
  });
  if (blank) verdict.confirmed.clear();
  if (verdict.wrong < kLeastDiscriminating || !verdict.confirmed.empty()) return;
  if (blank) return add_fault(verdict, FaultKind::all_zero, "every output is zero");
  if (are_wrong_elements_zero(failed, verdict)) {
    add_fault(verdict, FaultKind::output_unwritten, "every wrong element is zero");
  }
}

Names likeliest_faults(const Report& report) {
  constexpr double kHypothesis = 1.0 / 16;
  const std::string& zeros = name_of(FaultKind::all_zero);
  // Many faults give zeros on a probe whose outputs are differences.
  const bool only_zeros = std::ranges::all_of(report.cases, [&](const Verdict& verdict) {
    return verdict.status != Status::fail || std::ranges::count(verdict.diagnosis, zeros) > 0 ||
           verdict.wrong < kLeastDiscriminating;
  });
  Names kinds;
  std::map<std::string, double> weights;
  for (const Verdict& verdict : report.cases) {
    if (verdict.status != Status::fail) continue;
    double rank = 0;
    for (const std::string& kind : verdict.diagnosis) {
      if (!weights.contains(kind)) kinds.push_back(kind);
      const bool firm =
          std::ranges::count(verdict.confirmed, kind) > 0 || (only_zeros && kind == zeros);
      weights[kind] += (firm ? 1 : kHypothesis / verdict.diagnosis.size()) * (1 + 0.125 / ++rank);
    }
  }
  std::ranges::stable_sort(kinds, std::greater(), [&](const auto& kind) { return weights[kind]; });
  return kinds;
}

}  // namespace fp8check
