#include "probe.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <cmath>

#include "core/contract.h"
#include "fast/parallel.h"
#include "identify/describe.h"
#include "identify/fit.h"
#include "identify/samples.h"
#include "io/file.h"
#include "io/text.h"
#include "numerics/format_traits.h"
#include "overwrite.h"
#include "progress.h"
#include "subjects.h"

namespace fp8check::cli {
namespace {

namespace fs = std::filesystem;

Samples gather(const Options& options, PythonSide& python) {
  Request request = options.request;
  if (!options.paths.empty()) {
    if (names_subject(options)) throw Error("probe takes files or a kernel, but not both");
    Samples samples = sample_files(options.paths, request.keys);
    if (!request.arch.empty() && find_arch(request.arch).name != samples.arch) {
      throw Error(fmt::format("the files are for {}, and not for {}", samples.arch, request.arch));
    }
    return samples;
  }
  Options on_gpu = options;
  if (!names_subject(options)) on_gpu.backend = "device";  // emulation has nothing to teach
  request.kernel = "mma";
  const QuietOutput quiet;
  Subject subject = open_subject(on_gpu, python, request);
  return sample_subject(subject, request);
}

void print_lines(const Names& lines) {
  for (const std::string& line : lines) fmt::print("    {}\n", printable(line));
}

// A model that gives the same bits also knows what these operands cannot show, so it is kept.
ProbedUnit accept(const Samples& samples, const Sample& sample, const Fit& found) {
  fmt::print("  CONFIRMED on {} further dot products, all at 0 ULP\n", found.confirmed_on);
  print_lines(in_words(found.unit));
  if (found.other_bits > 0) {
    fmt::print("  {} results have another sign of zero or another NaN, which no verdict heeds.\n",
               found.other_bits);
  }
  if (!bounds_hold_for(found.unit)) {
    fmt::print(
        "  It loses more than the bounds allow for, so only a replay can pass a kernel on it.\n");
  }
  const Form& form = sample.forms.front();
  for (const Unit& known : units_for(built_in_arch(samples.arch), form.a, form.b)) {
    // Files need not name their unit.
    const bool may_be = known.name == sample.unit || !demanded_unit(sample.cases.front());
    if (!may_be || known.evidence == Evidence::assumed || !replays(known, sample.cases)) continue;
    fmt::print("  fp8check's model of {} gives the same bits.\n", known.name);
    return {known.name, sample.forms, found.confirmed_on, as_parametric(known)};
  }
  return {sample.unit, sample.forms, found.confirmed_on, found.unit};
}

void decline(const Sample& sample, const Fit& found, const fs::path& folder) {
  fmt::print("  DECLINED: {}\n  The nearest unit gives {} of {} results:\n", found.objection,
             found.observed - found.missed, found.observed);
  print_lines(in_words(found.unit));
  if (found.missed > 0) {
    fmt::print("  Its largest error is {:.3g} ULP. The simplest results that it misses:\n",
               found.largest_ulps);
    print_lines(found.examples);
  }
  fmt::print("  The largest error seen against the exact sum is {:.3g} times the largest term.\n",
             found.largest_error);
  if (found.largest_error > 0.25) {
    fmt::print("  That is too much for rounding. Are the operands laid out as in the cases?\n");
  }
  fs::create_directories(folder);
  for (const Case& done : sample.cases) {
    const Form form = form_of(done);
    const std::string prefix = fmt::format("{}-{}-{}{}-", sample.unit, name_of(form.a),
                                           name_of(form.b), form.scaled ? "-scaled" : "");
    save_case(done, folder / ((done.name.starts_with(prefix) ? "" : prefix) + done.name +
                              ".safetensors"));
  }
  fmt::print("  The vectors are in {}: please attach them to a report.\n",
             printable(folder.string()));
}

}  // namespace

int probe(const Options& options, PythonSide& python) {
  if (!options.profile.empty())
    throw Error("probe learns from results alone, and takes no --profile");
  const fs::path out = fs::absolute(options.out);
  if (fs::is_directory(out) || !fs::is_directory(out.parent_path())) {
    throw Error(
        fmt::format("cannot write {}: it must be a file, in a folder that exists", options.out));
  }
  check_profile_path(out);
  const Samples samples = gather(options, python);
  const bool emulated = samples.ran_on == RanOn::emulated;
  fmt::print("{}, from {}{}\n", samples.arch, printable(samples.source),
             emulated ? " (emulated)" : "");
  if (options.paths.empty()) fmt::print("Operands, scales and results are in the right lanes.\n");
  for (const std::string& why : samples.left_out) fmt::print("Left out: {}\n", printable(why));
  std::fflush(stdout);

  std::vector<Fit> fits(samples.units.size());
  fast::parallel_for(std::ssize(fits), [&](int64_t i) { fits[i] = fit(samples.units[i].cases); });
  Profile profile{samples.arch, samples.ran_on, shortened(printable(samples.source), 200), {}};
  for (size_t i = 0; i < fits.size(); ++i) {
    const Sample& sample = samples.units[i];
    Names forms;
    for (const Form& form : sample.forms) forms.push_back(describe(form));
    fmt::print("\n{}: {}\n", sample.unit, fmt::join(forms, ", "));
    if (fits[i].objection.empty()) {
      profile.units.push_back(accept(samples, sample, fits[i]));
    } else {
      decline(sample, fits[i], fs::path(options.out).replace_extension().string() + "-vectors");
    }
  }
  if (!profile.units.empty()) {
    write_file(options.out, {to_json(profile)});
    fmt::print("\nwrote {} with {}{}\n", printable(options.out),
               counted(profile.units.size(), "unit"),
               emulated ? "; it is emulated, so it measures nothing and changes no verdict" : "");
  }
  return profile.units.size() == fits.size() ? 0 : 1;
}

void apply_profile(const Options& options) {
  if (options.profile.empty()) return;
  const Profile profile = load_profile(options.profile);
  use_profile(profile);
  if (!options.request.arch.empty()) expect_no_other_profile(find_arch(options.request.arch).name);
  if (profile.ran_on == RanOn::emulated) {
    fmt::print(stderr, "fp8check: the profile is emulated, and changes no verdict\n");
  }
}

}  // namespace fp8check::cli
