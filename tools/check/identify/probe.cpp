#include "identify/probe.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "core/contract.h"
#include "fast/parallel.h"
#include "identify/fit.h"
#include "identify/parameters.h"
#include "identify/profile_json.h"
#include "io/file.h"
#include "io/text.h"
#include "run/subjects.h"

namespace fp8check {
namespace {

namespace fs = std::filesystem;

void say_indented(const Names& lines, const TextSink& say) {
  for (const std::string& line : lines) say(fmt::format("    {}\n", printable(line)));
}

// A model that gives the same bits also knows what these operands cannot show, so it is kept.
ProbedUnit accept_fit(const ArchResults& samples, const UnitResults& sample, const UnitFit& found,
                      const TextSink& say) {
  say(fmt::format("  CONFIRMED on {} further dot products, all at 0 ULP\n", found.confirmed_on));
  say_indented(in_words(found.unit), say);
  if (found.other_bits > 0) {
    say(fmt::format(
        "  {} results have another sign of zero or another NaN, which no verdict heeds.\n",
        found.other_bits));
  }
  if (!bounds_hold_for(found.unit)) {
    say("  It is less precise than the error bounds assume, so a kernel on it can pass only by "
        "replay.\n");
  }
  const Form& form = sample.forms.front();
  for (const Unit& known : units_for(find_arch(samples.arch), form.a, form.b)) {
    // Files need not name their unit.
    const bool may_be = known.name == sample.unit || !demanded_unit(sample.cases.front());
    if (!may_be || known.evidence == Evidence::assumed || !replays(known, sample.cases)) continue;
    say(fmt::format("  fp8check's model of {} gives the same bits.\n", known.name));
    return {known.name, sample.forms, found.confirmed_on, as_parametric(known)};
  }
  return {sample.unit, sample.forms, found.confirmed_on, found.unit};
}

void decline(const UnitResults& sample, const UnitFit& found, const fs::path& folder,
             const TextSink& say) {
  say(fmt::format("  DECLINED: {}\n  The nearest model gives {} of {} results:\n", found.objection,
                  found.observed - found.missed, found.observed));
  say_indented(in_words(found.unit), say);
  if (found.missed > 0) {
    say(fmt::format("  Its largest error is {:.3g} ULP. The simplest results that it misses:\n",
                    found.largest_ulps));
    say_indented(found.examples, say);
  }
  say(fmt::format(
      "  The largest error seen against the exact sum is {:.3g} times the largest term.\n",
      found.largest_error));
  if (found.largest_error > 0.25) {
    say("  That is too much for rounding. Are the operands laid out as in the cases?\n");
  }
  fs::create_directories(folder);
  for (const Case& done : sample.cases) {
    const Form form = form_of(done);
    const std::string prefix = fmt::format("{}-{}-{}{}-", sample.unit, name_of(form.a),
                                           name_of(form.b), form.scaled ? "-scaled" : "");
    save_case(done, folder / ((done.name.starts_with(prefix) ? "" : prefix) + done.name +
                              ".safetensors"));
  }
  say(fmt::format("  The vectors are in {}: please attach them to a report.\n",
                  printable(folder.string())));
}

}  // namespace

ArchResults gather_results(const RunOptions& options, const Names& files, const std::string& out,
                           const Environment& environment) {
  if (options.request.profile)
    throw Error("probe learns from results alone, and takes no --profile");
  check_writable(out, files);
  if (has_contents(out) && !read_as([&] { return load_profile(out); })) {
    refuse_to_write(fs::absolute(out), "it is there already, and is no profile");
  }
  Request request = options.request;
  if (!files.empty()) {
    if (options.subject.is_named()) throw Error("probe takes files or a kernel, but not both");
    ArchResults samples = sample_files(files, request.keys);
    if (!request.arch.empty() && find_arch(request.arch).name != samples.arch) {
      throw Error(fmt::format("the files are for {}, and not for {}", samples.arch, request.arch));
    }
    return samples;
  }
  SubjectOptions named = options.subject;
  if (!named.is_named()) named.backend = "device";  // emulation has nothing to teach
  request.kernel = "mma";
  Subjects subjects(named, environment);
  return sample_subject(subjects.completing(request), request);
}

bool write_profile(const ArchResults& samples, bool from_subject, const std::string& out,
                   const TextSink& say) {
  const bool emulated = samples.ran_on == RanOn::emulated;
  say(fmt::format("{}, from {}{}\n", samples.arch, printable(samples.source),
                  emulated ? " (emulated)" : ""));
  if (from_subject) say("Operands, scales and results are in the right lanes.\n");
  for (const std::string& why : samples.left_out)
    say(fmt::format("Left out: {}\n", printable(why)));

  std::vector<UnitFit> fits(samples.units.size());
  fast::parallel_for(std::ssize(fits), [&](int64_t i) { fits[i] = fit(samples.units[i].cases); });
  std::vector<ProbedUnit> units;
  for (size_t i = 0; i < fits.size(); ++i) {
    const UnitResults& sample = samples.units[i];
    Names forms;
    for (const Form& form : sample.forms) forms.push_back(describe(form));
    say(fmt::format("\n{}: {}\n", sample.unit, fmt::join(forms, ", ")));
    if (fits[i].objection.empty()) {
      units.push_back(accept_fit(samples, sample, fits[i], say));
    } else {
      decline(sample, fits[i], fs::path(out).replace_extension().string() + "-vectors", say);
    }
  }
  if (!units.empty()) {
    const Profile profile(samples.arch, samples.ran_on, shortened(printable(samples.source), 200),
                          units);
    write_file(out, {to_json(profile)});
    say(fmt::format(
        "\nwrote {} with {}{}\n", printable(out), counted(units.size(), "matrix instruction"),
        emulated ? "; it is emulated, so it measures nothing and changes no verdict" : ""));
  }
  return units.size() == fits.size();
}

}  // namespace fp8check
