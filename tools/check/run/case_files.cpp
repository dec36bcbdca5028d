#include "run/case_files.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <set>
#include <utility>

#include "core/checkpoint.h"
#include "core/contract.h"
#include "core/limits.h"
#include "core/plan.h"
#include "core/supports.h"
#include "io/checksum.h"
#include "io/file.h"
#include "io/sources.h"
#include "io/text.h"
#include "report/coverage.h"
#include "run/check_run.h"
#include "run/large_cases.h"
#include "run/subjects.h"
#include "run/verify.h"

namespace fp8check {
namespace {

namespace fs = std::filesystem;

// An Error from `work` gets the file's name.
template <class Work>
auto with_file(const fs::path& file, const Request& request, const Work& work) {
  Case loaded = load_case(file, request.keys);
  loaded.profile = request.profile;
  try {
    check_limits(loaded);
    return work(loaded);
  } catch (const Error& error) {
    throw Error(file.string() + ": " + error.what());
  }
}

// The files of a folder that `gen` wrote for one of these sets; if `filled`, only with outputs.
std::vector<fs::path> members_in(const fs::path& folder, const std::set<std::string>& sets,
                                 bool filled) {
  std::vector<fs::path> files = safetensors_in(folder.empty() ? "." : folder);
  std::erase_if(files, [&](const fs::path& file) {
    const std::optional<Case> loaded = read_as([&] { return load_case(file); });
    if (!loaded || !loaded->generated || !sets.contains(loaded->generated->set)) return true;
    return filled && std::ranges::none_of(loaded->tensors,
                                          [](const auto& one) { return is_output(one.first); });
  });
  return files;
}

// --case is left out, so that it can put one file of a set back.
std::string set_name(RunOptions options) {
  options.only.clear();
  options.request.arch = find_arch(options.request.arch).name;
  return fmt::format("{:016x}", checksum(fmt::format("{}", options.arguments())));
}

// Under whatever name.
bool has_outputs(const Case& saved) {
  const auto inputs = read_as([&] { return find_operation(saved.kernel).inputs(); });
  return std::ranges::any_of(saved.tensors, [&](const auto& one) {
    return inputs ? std::ranges::count(*inputs, one.first) == 0 : is_output(one.first);
  });
}

// `reference` may also fill in its input.
void check_reference_path(const fs::path& path, const fs::path& input, const Request& request) {
  if (!has_contents(path)) return;
  std::optional<Case> old = read_as([&] { return load_case(path); });
  if (old && has_outputs(*old)) {
    old->profile = request.profile;
    // A program may have put its kernel's outputs into such a file, and kept the metadata.
    const auto moved = [&] { return differences(*old, reference(*old)); };
    if (is_from_reference(*old) && read_as(moved) == "") return;
    refuse_to_write(path, "it holds a kernel's outputs");
  }
  if (!old || !fs::equivalent(path, input)) {
    refuse_to_write(path, "it is there already, and `reference` did not write it");
  }
}

// Returns the case that would be replaced.
std::optional<Case> check_generated_path(const fs::path& path) {
  if (!has_contents(path)) return std::nullopt;
  std::optional<Case> old = read_as([&] { return load_case(path); });
  if (old && has_outputs(*old)) refuse_to_write(path, "it holds a kernel's outputs");
  if (!old || !old->notes.contains("seed")) {
    refuse_to_write(path, "it is there already, and `gen` did not write it");
  }
  return old;
}

// Throws Error rather than replace outputs, or a part of another set.
void check_room(const fs::path& folder, const std::set<fs::path>& files, const std::string& set) {
  std::set<std::string> replaced;
  for (const fs::path& file : files) {
    const std::optional<Case> old = check_generated_path(file);
    if (old && old->generated && old->generated->set != set) replaced.insert(old->generated->set);
  }
  if (replaced.empty()) return;
  for (const fs::path& member : members_in(folder, replaced, false)) {
    if (files.contains(member)) continue;
    throw Error(
        fmt::format("{} holds the cases of another `gen`. This one would replace some, and leave "
                    "others such as {}: empty the folder, or name another",
                    folder.string(), member.filename().string()));
  }
}

std::string difference(const std::string& name, const Tensor& before, const Tensor& after) {
  if (before.dtype() != after.dtype() || before.shape() != after.shape()) {
    return fmt::format("'{}' has another type or shape", name);
  }
  if (bytes_of(before) == bytes_of(after)) return "";
  int64_t moved = 0;
  double most = 0;
  for (int64_t i = 0; i < before.size(); ++i) {
    if (before.code(i) == after.code(i)) continue;
    ++moved;
    most = std::max(most, ulp_distance(before.dtype(), before.code(i), after.code(i)));
  }
  return fmt::format("{} of {} elements of '{}' moved, {}", moved, before.size(), name,
                     std::isinf(most) ? "to or from NaN" : fmt::format("by up to {} ULP", most));
}

// Padding holds whatever the buffers did.
void clear_padding(Case& stored) {
  try {
    Case complete = with_complete_contract(stored);
    const Operation& operation = find_operation(complete.kernel);
    for (const auto& [name, spec] : operation.outputs(complete)) {
      expect_tensor(complete, name, {spec.dtype}, spec.shape, "");
    }
    operation.reset_padding(complete);
    stored.tensors = complete.tensors;
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a malformed case is compared as it is
  }
}

// The files of one `gen` that were found in one folder, or named one by one.
struct FoundSet {
  fs::path first;
  int64_t written = 0;
  bool is_chosen = true;  // by `gen --case`
  std::set<fs::path> folders{};
  std::map<std::string, int64_t> copies{};  // of each case
  int64_t found = 0;
  int64_t most_copies = 0;  // a folder may hold the set several times, as for several kernels
};

// By the folder that was given, which is empty for files that were named, and by the set.
using FoundSets = std::map<std::pair<std::string, std::string>, FoundSet>;

void report_missing_files(const FoundSets& sets, bool filled, Report& report) {
  for (const auto& [key, set] : sets) {
    const std::string& name = key.second;
    const int64_t written = set.written;
    const int64_t expected = std::min<int64_t>(written, INT32_MAX) * set.most_copies;
    if (set.is_chosen) report.scope.chosen_cases = true;
    if (set.found >= expected) continue;
    // A choice of files is deliberate if it is one alone, or if the rest are there. Otherwise the
    // shell may have listed all that there is.
    const auto is_whole = [&](const fs::path& folder) {
      return std::ssize(members_in(folder, {name}, filled)) >= written;
    };
    if (key.first.empty() &&
        (set.copies.size() == 1 || std::ranges::all_of(set.folders, is_whole))) {
      report.scope.chosen_cases = true;
      continue;
    }
    const std::string why =
        expected > written
            ? fmt::format(
                  "some of the {} cases that `gen` wrote with {} are here more often than "
                  "others. Make each copy of the set whole, or take the spare files away",
                  written, set.first.string())
            : fmt::format(
                  "only {} of the {} files that `gen` wrote with {} are here. Bring the "
                  "rest, or leave them out with `gen --supports`; one file can also be "
                  "judged alone",
                  set.found, written, set.first.string());
    report.cases.push_back(not_run("missing-files", why));
  }
}

}  // namespace

std::string differences(Case before, Case after) {
  clear_padding(before);
  clear_padding(after);
  Names outputs;
  Names inputs;
  for (const auto& [name, tensor] : after.tensors) {
    const std::string said = before.tensors.contains(name)
                                 ? difference(name, before.tensors.at(name), tensor)
                                 : fmt::format("'{}' is new", name);
    if (said.empty()) continue;
    is_output(name) ? outputs.push_back(said) : inputs.push_back(name);
  }
  for (const auto& entry : before.tensors) {
    if (!after.tensors.contains(entry.first)) outputs.push_back("'" + entry.first + "' is gone");
  }
  if (!inputs.empty()) {
    outputs.insert(outputs.begin(), fmt::format("other inputs ({})", fmt::join(inputs, ", ")));
  }
  return fmt::to_string(fmt::join(outputs, "; "));
}

std::string generate(RunOptions options, const fs::path& folder, const ProgressObserver& progress) {
  if (options.request.arch.empty()) options.request.arch = Subject::backend("emulated", "").arch();
  std::vector<PlannedCase> cases = chosen_cases(options);
  const Names left_out = options.only.empty()
                             ? leave_out_large_cases(options.request, Scarce::file_space, cases)
                             : Names();
  const auto file_of = [&](const PlannedCase& planned) {
    return folder / (planned.name + ".safetensors");
  };
  std::set<fs::path> files;
  for (const PlannedCase& planned : cases) files.insert(file_of(planned));
  const std::string set = set_name(options);
  check_room(folder, files, set);
  fs::create_directories(folder);
  double work = 0;
  for (size_t i = 0; i < cases.size(); ++i) {
    progress(i, cases.size(), cases[i].name);
    Case made = cases[i].make();
    work += static_cast<double>(find_operation(made.kernel).multiply_adds(made));
    made.keys = keys_for_kernel(made);
    Keys checksums;
    for (const auto& [name, tensor] : made.tensors) {
      checksums[name] = checksum_of(tensor.contiguous());
    }
    made.generated = {set,
                      std::ssize(files),
                      made.name,
                      options.request.level,
                      limits_of(options.request.supports),
                      checksums,
                      !options.only.empty(),
                      std::ssize(left_out)};
    save_case(made, file_of(cases[i]));
  }
  std::string said;
  for (const std::string& warning : checkpoint_warnings(options.request)) {
    said += fmt::format("warning: {}\n", printable(warning));
  }
  if (const size_t all = safetensors_in(folder, Subfolders::search).size(); all > files.size()) {
    said += fmt::format("warning: the folder holds {} besides, which `verify` will judge too\n",
                        counted(all - files.size(), "other case file"));
  }
  if (!left_out.empty()) {
    said += fmt::format(
        "left out the {} largest cases, from {} up, to stay under 1 GB. `fp8check --kernel {} "
        "--list` names every case, and `gen --case NAME` writes any\n",
        left_out.size(), left_out.front(), options.request.kernel);
  }
  return said + fmt::format("wrote {} cases with {:.3g} multiply-adds to {}\n", cases.size(), work,
                            folder.string());
}

std::string fill_in(const Request& request, const fs::path& input, const fs::path& output) {
  const Case filled = with_file(input, request, reference);
  check_reference_path(output, input, request);
  save_case(filled, output);
  return fmt::format("wrote {} ({})\n", output.string(), filled.notes.at("source"));
}

Report check_files(const RunOptions& options, const Names& paths, bool runs,
                   const Environment& environment) {
  std::vector<std::pair<fs::path, std::string>> files;  // each with the folder that was given
  for (const std::string& path : paths) {
    const std::vector<fs::path> found = safetensors_in(path, Subfolders::search);
    if (found.empty()) throw Unavailable(path + " holds no .safetensors file");
    for (const fs::path& file : found) files.emplace_back(file, file == path ? "" : path);
  }
  CheckRun run(options, environment.observer);
  Report& report = run.report();
  report.scope.supports = limits_of(options.request.supports);
  report.scope.chosen_cases = files.size() == 1 && files[0].second.empty();
  for (const std::string& path : paths) add_input(report.sources, path, false);
  Subjects subjects(options.subject, environment);
  FoundSets sets;
  std::string suite;
  size_t from_reference = 0;
  int64_t left_out = 0;
  const auto judge = [&](const fs::path& file, const std::string& given,
                         Case& loaded) -> std::optional<Verdict> {
    if (const std::optional<Generated>& generated = loaded.generated) {
      FoundSet& set = sets.try_emplace({given, generated->set}, FoundSet{file}).first->second;
      set.written = std::max(set.written, generated->count);
      ++set.found;
      set.most_copies = std::max(set.most_copies, ++set.copies[generated->name]);
      set.folders.insert(file.parent_path());
      if (!generated->chosen_cases) set.is_chosen = false;
      left_out = std::max(left_out, generated->left_out);
      add_scope(report.scope,
                {.level = name_of(generated->level), .supports = generated->supports});
    }
    // Files that `gen` wrote together are one suite. Any other may be from any kernel.
    const fs::path origin = loaded.notes.contains("seed") ? file.parent_path() : file;
    const std::string own_suite =
        fmt::format("{} {} {} {}", origin.string(), loaded.kernel, loaded.arch, loaded.keys);
    if (std::exchange(suite, own_suite) != own_suite) run.end_suite();
    const std::string repeat = options.repeating_file(runs ? "run" : "verify", file);
    if (runs) {
      OpenSubject& opened = subjects.of(loaded.kernel, loaded.arch);
      if (opened.supports.waived.contains(loaded.probe)) return std::nullopt;
      return run.run(opened.subject, loaded, opened.supports, repeat);
    }
    from_reference += is_from_reference(loaded) ? 1 : 0;
    run.announce(loaded.name);
    Verdict verdict = verify(loaded);
    verdict.repeat = repeat;
    run.keep(loaded, loaded.keys, verdict);
    return verdict;
  };
  run.run_again = [&](const RunOptions& again, const RunObserver& observer) {
    Environment observed = environment;
    observed.observer = observer;
    return check_files(again, paths, runs, observed);
  };
  run.before_finish = [&](Report&) {
    report_missing_files(sets, !runs, report);
    if (left_out > 0 && !report.scope.chosen_cases) {
      report.warnings.push_back(fmt::format(
          "`gen` left out the {} largest cases of its plan; a plug-in or a function gets them",
          left_out));
    }
    if (from_reference == files.size()) {
      report.subject = "reference";
    } else if (from_reference > 0) {
      report.warnings.push_back(
          fmt::format("by their `source`, {} of the {} files hold the outputs of fp8check's own "
                      "reference, and test no kernel",
                      from_reference, files.size()));
    }
  };
  return run.judge_each(files.size(), Suites::shared, [&](size_t i) {
    return with_file(files[i].first, options.request,
                     [&](Case& loaded) { return judge(files[i].first, files[i].second, loaded); });
  });
}

}  // namespace fp8check
