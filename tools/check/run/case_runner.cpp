#include "run/case_runner.h"

#include <fmt/format.h>

#include <algorithm>
#include <optional>
#include <utility>

#include "core/contract.h"
#include "faults/diagnosis.h"
#include "judge/comparison.h"
#include "judge/one_recipe.h"
#include "run/repeated_calls.h"
#include "run/verify.h"

namespace fp8check {
namespace {

// Emulation is deterministic and slow, so only small cases are run again on other buffers.
constexpr int64_t kMostRepeatedInEmulation = 10'000'000;
constexpr int64_t kMostElementsOfASmallCase = 1 << 22;
constexpr int kRunsForRaces = 32;

// The kind of fault that a run's failure shows, if it shows one.
using MaybeKind = std::optional<FaultKind>;

std::string name_or_empty(MaybeKind kind) { return kind ? name_of(*kind) : ""; }

void add_any_failure(Verdict& verdict, MaybeKind kind, const std::string& note) {
  kind ? add_fault(verdict, *kind, note) : add_failure(verdict, note);
}

bool is_small(const Case& judged) {
  int64_t elements = 0;
  for (const auto& entry : judged.tensors) elements += entry.second.size();
  return elements <= kMostElementsOfASmallCase;
}

// Gives a passing verdict the scope of another, from a further run on the same inputs.
void widen(Verdict& verdict, const Verdict& other) {
  verdict.max_ulp = std::max(verdict.max_ulp, other.max_ulp);
  verdict.limit_used = std::max(verdict.limit_used, other.limit_used);
  verdict.passing_gain = std::max(verdict.passing_gain, other.passing_gain);
  if (other.method > verdict.method) verdict.schedule.clear();
  verdict.method = std::max(verdict.method, other.method);
  hold_calls_to_one_recipe(verdict, other);
}

// The latest verdicts on one case's inputs. Most of an autotuner's configs give the same bits, and
// judging takes far longer than a call.
class RecentVerdicts {
 public:
  Verdict of(const Case& judged, const Case& before) {
    for (const auto& [earlier, verdict] : known_) {
      if (same_outputs(earlier, judged)) return verdict;
    }
    if (known_.size() == (is_small(judged) ? kMostOfASmallCase : 2)) known_.pop_back();
    return known_.emplace_back(judged, verify_after(judged, before)).second;
  }

 private:
  static constexpr size_t kMostOfASmallCase = 16;
  std::vector<std::pair<Case, Verdict>> known_;
};

// While one lasts, the host calls its kernel in this way.
class InMode {
 public:
  InMode(KernelHost& host, CallMode mode)
      : host_(host), before_(std::exchange(host.mode, std::move(mode))) {
    host_.observation = {};
  }
  ~InMode() { host_.mode = std::move(before_); }
  InMode(const InMode&) = delete;
  InMode& operator=(const InMode&) = delete;

 private:
  KernelHost& host_;
  CallMode before_;
};

// The calls of a kernel on one case. Every one is judged, and they go on after wrong values, since
// a known failure must not hide a new one.
class CaseRunner {
 public:
  // Runs the kernel once, on contiguous tensors.
  CaseRunner(Buffers& buffers, Case& judged, RecentVerdicts& verdicts)
      : buffers_(buffers), judged_(judged) {
    const Case* last = buffers_.last_like(judged_);
    const Case before = last != nullptr ? *last : Case();
    note_damage(buffers_.run(judged_, {}));
    verdict_ = verdicts.of(judged_, before);
  }

  void run_priming() {
    if (has_failed()) return;
    Case priming = priming_inputs(judged_);
    try {
      note_damage(buffers_.run(priming, {}));
      priming_run_ = priming;
    } catch (const PluginError& error) {
      if (error.status == FP8CHECK_UNSUPPORTED) return;
      note_error(error, std::nullopt, fmt::format("{}; {}", error.what(), kOnPrimingRun));
    }
  }

  // With other poison in the outputs.
  void repeat(int runs, bool tight) {
    if (is_unsteady_) return;
    Case again = judged_;
    const Placement placement{{}, true, tight};
    try {
      note_damage(buffers_.run(again, placement));
      compare(again);
      int done = 2;
      for (; done < runs && !is_unsteady_ && (is_deterministic(again) || !has_failed()); ++done) {
        // A kernel that spoils its inputs needs them anew, or it would look flaky as well.
        note_damage(damage_.empty() ? buffers_.rerun(again) : buffers_.run(again, placement));
        compare(again);
      }
      if (done > 2) note_damage(buffers_.check_inputs(again));
    } catch (const PluginError& error) {
      note_error(
          error,
          error.status == FP8CHECK_FAILED && tight ? MaybeKind(FaultKind::out_of_bounds)
                                                   : std::nullopt,
          fmt::format("{}{} ended with: {}", kLaterCrashNote,
                      tight ? ", in which no memory follows the inputs," : "", error.what()));
    }
  }

  // Last, so that a fault which the case itself shows is reported on the case's own data.
  void judge_priming_run() {
    if (!priming_run_ || has_failed()) return;
    const Verdict other = verify_after(*priming_run_, judged_);
    if (other.status == Status::fail) take_failure(*priming_run_, other, {}, kOnPrimingRun);
  }

  // Another run that must be right as well. `fault` and `how` explain its failure. Returns the
  // kernel's reason if it refuses the run, and `may_refuse`.
  std::optional<std::string> vary(const Placement& placement, MaybeKind fault,
                                  const std::string& how, bool may_refuse) {
    if (is_unsteady_ || has_observed(fault)) return std::nullopt;
    Case again = judged_;
    try {
      const Names damage = buffers_.run(again, placement);
      judge_too(again, fault, how);
      if (!damage.empty() && damage_.empty()) {
        if (!has_failed()) observed_.push_back({fault, how});
        note_damage(damage);
      }
    } catch (const PluginError& error) {
      if (may_refuse && error.is_refusal(true)) return error.what();
      const char* refusal =
          error.is_refusal(true) && fault ? "the kernel refused, though strided is true: " : "";
      note_error(error, fault, fmt::format("{}{}; {}", refusal, error.what(), how));
    }
    return std::nullopt;
  }

  // A graph is captured on other data, so only the work that is in it can give this case's results.
  void replay_in_graph(KernelHost& host) {
    if (has_failed()) return;
    try {
      const InMode capturing(host, {CallMode::captured});
      Case priming = priming_inputs(judged_);
      buffers_.run(priming, {});
    } catch (const PluginError&) {
      return;  // the host warns of it
    }
    const InMode replaying(host, {CallMode::replayed});
    vary({}, std::nullopt, kInGraph, true);
  }

  [[nodiscard]] bool has_failed() const {
    return verdict_.status == Status::fail || !observed_.empty() || !damage_.empty();
  }
  [[nodiscard]] bool has_crashed() const {
    return std::ranges::any_of(observed_, &Observed::crashed);
  }

  [[nodiscard]] Verdict verdict() const {
    Verdict whole = verdict_;
    whole.failures = failures_of(verdict_);
    for (const Observed& observed : observed_) {
      add_any_failure(whole, observed.kind, observed.note);
      whole.failures.push_back({observed.crashed ? kCrash : name_or_empty(observed.kind)});
    }
    for (const std::string& sentence : damage_)
      add_fault(whole, FaultKind::out_of_bounds, sentence);
    if (!damage_.empty()) {
      confirm(whole, FaultKind::out_of_bounds);
      whole.failures.push_back({name_of(FaultKind::out_of_bounds)});
    }
    return whole;
  }

 private:
  // A failure beside that of the values in `verdict_`.
  struct Observed {
    MaybeKind kind;
    std::string note;
    bool crashed = false;
  };

  static constexpr const char* kOnPrimingRun =
      "this was on other data: the case's, with some signs flipped and its scales halved";
  static constexpr const char* kInGraph =
      "this was the replay of a CUDA or HIP graph that was captured on other data, and direct "
      "calls were right: look for a launch on another stream than the current one, or for a "
      "value that the host kept at capture";

  [[nodiscard]] bool has_observed(MaybeKind kind) const {
    return std::ranges::count(observed_, kind, &Observed::kind) > 0 ||
           std::ranges::count(verdict_.diagnosis, name_or_empty(kind)) > 0;
  }

  void note_damage(const Names& sentences) {
    for (const std::string& sentence : sentences) {
      if (std::ranges::count(damage_, sentence) == 0) damage_.push_back(sentence);
    }
  }

  // Nothing excuses a failure that was already seen, or refusing a case that was just taken.
  void note_error(const PluginError& error, MaybeKind kind, const std::string& note) {
    if (!has_failed() && error.status != FP8CHECK_FAILED && error.status != FP8CHECK_UNSUPPORTED) {
      throw PluginError(error.status, note);
    }
    observed_.push_back({kind, note, true});
    is_unsteady_ = true;
  }

  // For a fault that the runs themselves show, and that explains the wrong values.
  void explain(FaultKind kind, const std::string& note) {
    verdict_.diagnosis.clear();
    verdict_.confirmed.clear();
    add_fault(verdict_, kind, note);
    confirm(verdict_, kind);
  }

  void compare(const Case& again) {
    if (same_outputs(judged_, again)) return;
    const Differences found(without_padding(judged_), without_padding(again));
    const bool first_was_wrong = verdict_.status == Status::fail;
    if (found.unwritten > found.changed) {  // wrong values match the poison now and then
      if (std::ranges::count(verdict_.confirmed, name_of(FaultKind::output_unwritten)) > 0) return;
      return explain(FaultKind::output_unwritten,
                     fmt::format("{} elements were never written", found.unwritten));
    }
    if (found.changed == 0) return;
    if (!first_was_wrong) judge_too(again, std::nullopt, "this was not the first run");
    if (first_was_wrong && verify(again, Depth::verdict).status == Status::pass) {
      explain(FaultKind::flaky_tile,
              "the next call, on the same inputs, was right; if only the first call at a shape is "
              "wrong, look for a buffer that an autotuner does not reset, or one set up lazily");
    } else if (is_deterministic(again)) {
      explain(FaultKind::flaky_tile,
              fmt::format("{} elements changed in a later run, {} first; if that is "
                          "meant, set deterministic=false",
                          found.changed, found.first));
    } else {
      return;
    }
    is_unsteady_ = true;
  }

  void take_failure(const Case& again, Verdict other, MaybeKind fault, const std::string& how) {
    // The same values were right a moment ago, so no fault of arithmetic explains these.
    if (fault) other.diagnosis = other.confirmed = {};
    add_any_failure(other, fault, how);
    verdict_ = other;
    judged_ = again;
  }

  void judge_too(const Case& again, MaybeKind fault, const std::string& how) {
    if (same_outputs(judged_, again)) return;
    if (verdict_.status == Status::fail) {
      // Wrong values that changed are a second failure, unless the same fault explains them.
      const Names known = failures_of(verdict_).front();
      if (!fault || known.empty()) return;
      for (const Names& kinds : failures_of(verify(again))) {
        if (std::ranges::find_first_of(kinds, known) == kinds.end()) {
          observed_.push_back({fault, "other values were wrong in another run; " + how});
        }
      }
      return;
    }
    const Verdict other = verify(again);
    if (other.status == Status::fail) return take_failure(again, other, fault, how);
    widen(verdict_, other);
  }

  Buffers& buffers_;
  Case& judged_;
  std::optional<Case> priming_run_;  // with its outputs
  Verdict verdict_;
  std::vector<Observed> observed_;
  Names damage_;
  bool is_unsteady_ = false;  // it crashed or was flaky, so further runs would tell nothing
};

// Returns what the kernel refused.
std::vector<Refused> vary_strides(CaseRunner& runner, const Case& judged, bool may_refuse,
                                  bool far) {
  const Names padded = find_operation(judged.kernel).stridable(judged);
  std::vector<Refused> refused;
  const auto takes = [&](const Placement& placement, MaybeKind fault, const std::string& how) {
    const std::optional<std::string> reason = runner.vary(placement, fault, how, may_refuse);
    if (reason && refused.empty()) refused.push_back({"strided", *reason, true});
    return !reason;
  };
  const auto takes_gaps_in = [&](const Names& tensors) {
    return takes(
        {tensors}, FaultKind::stride_ignored,
        fmt::format("this was with gaps between the rows of {}; if the kernel takes no "
                    "gaps, say supports={{\"strided\": False}} or --supports strided=false",
                    fmt::join(tensors, ", ")));
  };
  // A kernel that refuses gaps in one tensor may still take them, wrongly, in another.
  const bool takes_all = padded.empty() || takes_gaps_in(padded);
  for (const std::string& name : padded) {
    const bool takes_this = takes_all || (padded.size() > 1 && takes_gaps_in({name}));
    const auto tensor = judged.tensors.find(name);
    if (!takes_this || !far || tensor == judged.tensors.end() ||
        !GuardedBuffer::can_be_far_apart(tensor->second)) {
      continue;
    }
    takes({.padded = {}, .far = name}, FaultKind::index_wrap_32,
          fmt::format("this was with a stride that takes '{}' past 2^31 elements", name));
  }
  return refused;
}

// A case on each path that can serve it: the one that the kernel takes, and then each config of its
// autotuners.
class PathRunner {
 public:
  PathRunner(Buffers& buffers, KernelHost& host, RanOn ran_on, Case& judged,
             const Supports& supports)
      : buffers_(buffers),
        host_(host),
        emulation_(dynamic_cast<Emulation*>(&host)),
        ran_on_(ran_on),
        supports_(supports),
        operation_(find_operation(judged.kernel)),
        inputs_(judged),
        judged_(judged),
        is_small_(is_small(judged)),
        is_first_of_shape_(is_small_ && buffers.last_like(judged) == nullptr),
        seeks_races_(is_raced(judged.effort)) {}

  Verdict run() {
    const std::vector<TunedConfig> configs = run_own_path();
    // The first call also held the autotuner's trials, so its failure may not be the winner's.
    const bool repeats_winner = verdict_.status == Status::fail;
    for (const TunedConfig& config : configs) {
      if (config.was_chosen && !repeats_winner) {
        outcomes_[config.kernel].has_right_config = true;
      } else if (!has_crashed_) {  // each crash may cost a new process
        run_config(config);
      }
    }
    blame_configs();
    return verdict_;
  }

 private:
  struct Outcomes {
    bool has_right_config = false;
    Names wrong_configs;
  };

  // Returns the configs that it could have run.
  std::vector<TunedConfig> run_own_path() {
    if (emulation_ != nullptr) {
      emulation_->stand_in(narrow_stand_in(), operation_.signature().units == UnitUse::wide_halves);
    }
    CaseRunner runner = [&] {
      const InMode observing(host_, {CallMode::observed});
      return CaseRunner(buffers_, judged_, verdicts_);
    }();
    const Observation seen = host_.observation;
    const std::string path = seen.path.empty() ? buffers_.picked() : seen.path;
    std::vector<Refused> refused;
    if (!inputs_.effort.only_once || runner.has_failed()) {
      refused = run_further(runner, is_first_of_shape_);
    }
    const bool needs_stand_in = emulation_ != nullptr && emulation_->needs_stand_in();
    if (needs_stand_in) {
      emulation_->stand_in(exact_stand_in());
      runner.vary({}, {}, "this was with an exact accumulator in the emulated tensor core", false);
    }
    const std::string picked = buffers_.picked();
    if (seen.may_capture && seeks_races_) runner.replay_in_graph(host_);

    verdict_ = runner.verdict();
    verdict_.refused = refused;
    verdict_.picked = picked;
    if (needs_stand_in && !verdict_.unit.empty()) {
      verdict_.unit = kBothStandIns;
    }
    add_path(path, runner.has_failed());
    has_crashed_ = runner.has_crashed();
    return seen.configs;
  }

  // The calls after the first. Returns what the kernel refused.
  std::vector<Refused> run_further(CaseRunner& runner, bool primes) const {
    const bool emulated = emulation_ != nullptr;
    if (emulated && operation_.multiply_adds(inputs_) > kMostRepeatedInEmulation) return {};
    if (!emulated && primes) runner.run_priming();
    runner.repeat(!emulated && inputs_.effort.seeks_races ? kRunsForRaces : 2, is_first_of_shape_);
    std::vector<Refused> refused;
    if (supports_.strided) {
      refused = vary_strides(runner, inputs_, !supports_.promises_strides,
                             inputs_.effort.far_strides && is_small_ && ran_on_ == RanOn::device);
    }
    runner.judge_priming_run();
    return refused;
  }

  void run_config(const TunedConfig& config) {
    if (is_first_of_shape_ && !inputs_.effort.only_once) leave_other_results();
    const InMode forcing(host_, {CallMode::forced, config.name});
    Case again = inputs_;
    std::string path;
    try {
      CaseRunner runner(buffers_, again, verdicts_);
      path = host_.observation.path;
      if (path.empty()) return;
      if (seeks_races_ || runner.has_failed()) run_further(runner, false);
      has_crashed_ = runner.has_crashed();
      add_outcome(config, path, runner.verdict(), again);
    } catch (const PluginError& error) {
      if (error.status != FP8CHECK_FAILED || error.is_refusal(!inputs_.optional.empty())) return;
      Verdict crashed = verdict_;
      crashed.notes.clear();
      add_failure(crashed, error.what());
      crashed.failures = {{kCrash}};
      has_crashed_ = true;
      path = host_.observation.path;
      add_outcome(config, path.empty() ? "config " + config.name : path, crashed, judged_);
    }
  }

  // The function's own workspaces hold this case's right results, which would hide a config that
  // does not write all of them.
  void leave_other_results() {
    if (!priming_) priming_ = priming_inputs(inputs_);
    try {
      buffers_.run(*priming_, {});
    } catch (const PluginError&) {
      return;  // this call has been judged on the kernel's own path
    }
  }

  void add_outcome(const TunedConfig& config, const std::string& path, Verdict own,
                   const Case& outputs) {
    const bool failed = own.status == Status::fail;
    add_path(path, failed);
    Outcomes& outcomes = outcomes_[config.kernel];
    if (!failed) {
      outcomes.has_right_config = true;
      if (verdict_.status == Status::pass) widen(verdict_, own);
      return;
    }
    outcomes.wrong_configs.push_back(config.name);
    if (verdict_.status != Status::fail) {
      own.refused = verdict_.refused;
      own.picked = verdict_.picked;
      own.paths = verdict_.paths;
      verdict_ = own;
      judged_ = outputs;
      return;
    }
    // A known failure must not hide a new one.
    for (const Names& kinds : own.failures) {
      if (std::ranges::count(verdict_.failures, kinds) == 0) verdict_.failures.push_back(kinds);
    }
    if (has_crashed_) verdict_.notes.push_back(own.notes.back());
  }

  void add_path(const std::string& name, bool failed) {
    if (name.empty()) return;
    const auto known = std::ranges::find(verdict_.paths, name, &PathRun::name);
    if (known == verdict_.paths.end()) {
      verdict_.paths.push_back({name, failed});
    } else if (failed) {
      known->failed = true;
    }
  }

  // A kernel whose every config fails is not to blame for that: another kernel's config may be.
  void blame_configs() {
    constexpr size_t kMostNamed = 4;
    for (auto [kernel, outcomes] : outcomes_) {
      Names& wrong = outcomes.wrong_configs;
      if (wrong.empty() || !outcomes.has_right_config) continue;
      if (wrong.size() > kMostNamed + 1) {
        wrong[kMostNamed] = fmt::format("and {} more", wrong.size() - kMostNamed);
        wrong.resize(kMostNamed + 1);
      }
      verdict_.notes.insert(verdict_.notes.begin(),
                            fmt::format("{} {}", kWrongConfigsNote, fmt::join(wrong, "; ")));
    }
  }

  Buffers& buffers_;
  KernelHost& host_;
  Emulation* emulation_;  // or null
  RanOn ran_on_;
  const Supports& supports_;
  const Operation& operation_;
  const Case inputs_;
  Case& judged_;
  bool is_small_;
  bool is_first_of_shape_;
  bool seeks_races_;
  std::optional<Case> priming_;
  RecentVerdicts verdicts_;
  Verdict verdict_;
  bool has_crashed_ = false;
  std::map<std::string, Outcomes> outcomes_;  // by autotuned kernel
};

}  // namespace

Verdict run_case(Buffers& buffers, KernelHost& host, RanOn ran_on, Case& judged,
                 const Supports& supports) {
  return PathRunner(buffers, host, ran_on, judged, supports).run();
}

}  // namespace fp8check
