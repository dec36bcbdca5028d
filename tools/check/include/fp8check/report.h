#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "fp8check/tensor.h"

namespace fp8check {

/// A skipped case is one that the subject does not support, or that all-zero output would pass.
enum class Status : uint8_t { pass, fail, not_run, skipped };

/// From the strongest to the weakest; see docs/verdicts.md.
enum class Method : uint8_t { exact, replay, bound };

enum class RanOn : uint8_t { external, device, emulated };

struct WrongElement {
  std::string tensor;
  Shape index;
  double got = 0;
  double expected = 0;
  double ulps = 0;   ///< From `expected`; infinite between a NaN and a number.
  double limit = 0;  ///< In ULPs, on the side where `got` lies.
};

/// Where an output is wrong. All but its last dimension count as rows, and a large output is shown
/// in cells of several elements.
struct ErrorMap {
  std::string tensor;
  Shape shape;
  int64_t cell_rows = 1;
  int64_t cell_columns = 1;
  std::vector<bool> wrong{};  ///< For each cell, row by row: whether it holds a wrong element.
};

/// The row of a tuning table that a case stands for.
struct TableRow {
  std::string file;
  int64_t line = 0;
  std::string kernel_name;  ///< The kernel that the row picks, if it names one.
  bool for_another_gpu = false;
  std::string group{};      ///< The same in rows of which only one needs every kind of probe.
  bool all_probes = false;  ///< This row got every kind, and none crashed.
};

/// Something that the kernel would not run.
struct Refused {
  std::string what;  ///< A kind of probe, or "strided" for gaps between rows.
  std::string reason;
  bool optional = false;  ///< The contract does not ask for it.
};

/// A code path that ran on a case: GPU kernels with their compile-time settings, or the name that
/// the kernel under test reports.
struct PathRun {
  std::string name;
  bool failed = false;
};

/// One way to settle what a quantizer's contract leaves open. Its keys are words KEY=VALUE.
struct RecipeChoice {
  std::string recipe{};     ///< The named one that it starts from; empty if one is declared.
  std::string roundings{};  ///< The keys of a fused kernel's own.
  std::string fitted{};     ///< The keys in which it departs from the recipe, but for a floor.
  /// A fitted floor gives a block of zeros a scale within these two, which are otherwise 0.
  float least_floor = 0, most_floor = 0;
  std::string floor{};       ///< Its keys, if the outputs show it.
  bool all_floored = false;  ///< No scale lies above it.
};

struct Verdict {
  std::string name;
  std::string kernel;
  std::string arch;
  Status status = Status::not_run;
  std::optional<Method> method;
  RanOn ran_on = RanOn::external;
  double max_ulp = 0;    ///< From the expected bits, or for `bound` from the rounded exact value.
  std::string schedule;  ///< The one that reproduces the output, if any does.
  std::string unit;      ///< The matrix unit that the output shows, or "undetermined".
  std::string evidence;  ///< The grade of the model used: "measured", "published" or "assumed".
  std::vector<std::string> diagnosis;  ///< Kinds of fault, the likeliest first.
  std::vector<std::string> notes;      ///< Why it failed, was skipped or did not run.
  std::vector<WrongElement> worst;
  int64_t elements = 0;
  int64_t wrong = 0;
  int64_t multiply_adds = 0;
  std::string repeat;  ///< A command that repeats the case.
  std::vector<std::string>
      recipes;          ///< The recipes, or the kinds of p_scale, that fit if none was declared.
  std::string weights;  ///< The precision that attention's weights show, or "undetermined".
  Shape shape;          ///< In the order of the kernel's dimensions, such as M, N, K.
  /// The kinds in `diagnosis` whose mutant reproduces the wrong output. The rest are hypotheses.
  std::vector<std::string> confirmed;
  std::string where;  ///< The wrong elements lie, in words.
  std::vector<ErrorMap> maps;
  /// Entry i counts the elements that are under 2^i ULPs from expected, and in no earlier entry.
  std::vector<int64_t> ulp_histogram;
  std::string shrunk;  ///< A small case file on which the kernel fails too.
  std::string picked;  ///< The kernel that the subject says it ran.
  std::optional<TableRow> row;
  std::string known;  ///< The entry of a known-failures file that names this case.
  std::map<std::string, std::string> contract{};  ///< Every key, if the case was judged.
  std::vector<std::string> probes{};              ///< The kinds that were judged.
  std::vector<Refused> refused{};
  /// Each separate thing that went wrong, as the kinds of fault of which any one would explain it.
  /// A failure that lists none is a single one, which `diagnosis` explains.
  std::vector<std::vector<std::string>> failures{};
  /// Under `bound`: the share of its limit that the worst element uses, and the most by which all
  /// outputs could be too large and still pass, as a fraction of their exact values.
  double limit_used = 0;
  std::optional<double> passing_gain{};
  /// The path of the first call, and then those that were forced, such as an autotuner's configs.
  std::vector<PathRun> paths{};
  /// Sets of keys that the wrong outputs point to, the likeliest first. None has been confirmed.
  std::vector<std::map<std::string, std::string>> suggested_keys{};
  /// What a quantizer's finite blocks fit, until its run is held to one choice. No report has them.
  std::vector<RecipeChoice> choices{};
  /// Some output is a replayed one with a change, which no key explains. No report has this.
  bool altered = false;
};

/// One of several runs that share a list of cases.
struct Shard {
  int64_t index = 1;  ///< From 1 to `count`.
  int64_t count = 1;
  std::string plan{};  ///< A digest of the whole list, and of all that decides its verdicts.
};

/// The least and the greatest length that was judged in one dimension.
struct DimensionRange {
  std::string name;
  int64_t min = 0;
  int64_t max = 0;
};

/// Cases that a check ran after its plan, within a budget: see docs/cases.md#code-paths.
struct FollowUp {
  std::string what;  ///< "paths" or "tables".
  int64_t cases = 0;
  int64_t most_cases = 0;
  int64_t elements = 0;
  int64_t most_elements = 0;
  std::map<std::string, std::vector<std::string>> left{};  ///< What it did not do, by heading.
};

/// What a report's verdict covers.
struct Coverage {
  std::string level{};
  std::map<std::string, std::set<std::string>> contract{};  ///< The values that each key had.
  std::set<std::string> declared{};                         ///< The keys not left at their default.
  std::map<std::string, std::string> supports{};            ///< As --supports takes them.
  std::vector<DimensionRange> dimensions{};
  bool chosen_cases = false;            ///< It holds only cases that were asked for by name.
  std::vector<std::string> left_out{};  ///< The planned cases that were too large for this run.
  std::vector<FollowUp> follow_ups{};
};

/// A file that the verdicts depend on: the kernel's code, or an input of the command.
struct SourceFile {
  std::string path;
  std::string checksum;  ///< Empty for case files.
};
using SourceFiles = std::map<std::string, SourceFile>;  ///< By a name that holds on any machine.

/// The RMS distance of outputs from exact, as a fraction of their own RMS.
struct KeyCost {
  std::string name;            ///< Of the case with realistic data on which it was measured.
  double error = 0;            ///< The kernel's.
  double reference_error = 0;  ///< The reference's, without the keys.
};

/// Keys with which a kernel that failed was run again, and passed.
struct PassesWith {
  std::map<std::string, std::string> keys{};
  int64_t cases = 0;   ///< That passed then.
  bool whole = false;  ///< They were all of the check's, and not just those that had failed.
  std::optional<KeyCost> cost{};
};

struct Report {
  std::string subject = "external";  ///< What was tested: "built-in", "cublaslt", ...
  std::string device;                ///< Where, if on a GPU.
  std::optional<uint64_t> seed;
  std::vector<Verdict> cases;
  std::map<std::string, std::string> versions{};  ///< Of the driver and the libraries, by name.
  std::vector<std::string> warnings{};
  std::optional<Shard> shard{};
  Coverage scope{};
  SourceFiles sources{};
  bool merged = false;  ///< It joins several runs, and not the shards of one.
  std::optional<PassesWith> passes_with{};

  /// False for a shard, for cases that were chosen by name, and for a run that stopped early.
  [[nodiscard]] bool is_whole() const;

  /// A failure outranks a case not run. A report that judged nothing is not run, and so is a whole
  /// one in which no case passed.
  [[nodiscard]] Status status() const;

  /// A few lines for a pass, and the distinct faults for a failure. The last line is the verdict.
  /// With `verbose`, it also has every case that did not pass, and all that the run found out.
  [[nodiscard]] std::string to_text(bool verbose = false) const;
  [[nodiscard]] std::string to_json() const;
};

}  // namespace fp8check
