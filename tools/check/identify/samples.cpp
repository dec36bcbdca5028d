#include "identify/samples.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "core/contract.h"
#include "core/limits.h"
#include "core/plan.h"
#include "io/file.h"
#include "numerics/format_traits.h"
#include "run/verify.h"

namespace fp8check {
namespace {

// The kernel does not take this instruction.
struct FormRefused : Unavailable {
  using Unavailable::Unavailable;
};

void add(Case done, ArchResults& samples) {
  const std::string unit = default_unit(done).name;
  const Form form = form_of(done);
  auto sample = std::ranges::find_if(samples.units, [&](const UnitResults& other) {
    return other.unit == unit && is_fp8(other.forms.front().a) == is_fp8(form.a);
  });
  if (sample == samples.units.end()) sample = samples.units.insert(sample, {unit, {}, {}});
  if (std::ranges::count(sample->forms, form) == 0) sample->forms.push_back(form);
  sample->cases.push_back(std::move(done));
}

// The contracts of the arch's floating-point instructions that agree with `wanted`.
std::vector<Case> instructions_of(const Arch& arch, const Keys& wanted) {
  const Case given = with_complete_contract({"", "mma", arch.name, wanted, {}, {}});
  std::vector<Case> all;
  const auto consider = [&](const Unit& unit, Dtype a, Dtype b, bool scaled) {
    const Case contract = with_complete_contract({"",
                                                  "mma",
                                                  arch.name,
                                                  {{"a_dtype", std::string(name_of(a))},
                                                   {"b_dtype", std::string(name_of(b))},
                                                   {"unit", arch.name == "cpu" ? "any" : unit.name},
                                                   {"scaled", scaled ? "true" : "false"}},
                                                  {},
                                                  {}});
    if (std::ranges::all_of(wanted, [&](const auto& entry) {
          const std::string& value = given.keys.at(entry.first);
          return value == "any" || value == contract.keys.at(entry.first);
        })) {
      all.push_back(contract);
    }
  };
  for (const Unit& unit : arch.fp8_units()) {
    for (const bool scaled : {false, true}) {
      if (scaled && !(arch.scales_in_unit() && unit == arch.fp8_unit())) continue;
      for (const Dtype a : {arch.e4m3, arch.e5m2}) {
        for (const Dtype b : {arch.e4m3, arch.e5m2}) consider(unit, a, b, scaled);
      }
    }
  }
  for (const Unit& unit : arch.half_units()) {
    for (const Dtype dtype : {Dtype::f16, Dtype::bf16}) consider(unit, dtype, dtype, false);
  }
  if (all.empty()) throw Error("only floating-point instructions with an f32 result can be probed");
  return all;
}

void check_lanes(Subject& subject, const Case& contract, const Supports& supports) {
  const std::string misplaced = misplaced_lanes(subject, contract, supports);
  if (misplaced.empty()) return;
  const std::string name = subject.new_report().subject;
  throw Unavailable(fmt::format(
      "{} on {}: {}.\nThis is a mistake in {}, and says nothing against the GPU or its libraries.",
      contract.keys.at("unit"), describe(form_of(contract)), misplaced,
      name == "built-in" ? "fp8check's own kernel, which assumes the wrong lanes"
                         : "the kernel " + name));
}

}  // namespace

RanOn run_for_outputs(Subject& subject, Case& made, const Supports& supports) {
  Supports contiguous = supports;
  contiguous.strided = false;
  const Verdict verdict = subject.run(made, contiguous);
  const std::string notes = fmt::to_string(fmt::join(verdict.notes, "; "));
  if (verdict.status == Status::skipped && !made.tensors.contains("out")) throw FormRefused(notes);
  const Names unsound{"flaky-tile", "output-unwritten", "out-of-bounds"};
  if (!made.tensors.contains("out") ||
      std::ranges::find_first_of(verdict.confirmed, unsound) != verdict.confirmed.end()) {
    throw Unavailable(
        fmt::format("the kernel gave no result to learn from in {}: {}", made.name, notes));
  }
  return verdict.ran_on;
}

ArchResults sample_subject(Subject& subject, const Request& request) {
  const Report about = subject.new_report();
  ArchResults samples{
      subject.arch(), RanOn::external, about.device.empty() ? about.subject : about.device, {}, {}};
  std::vector<Case> contracts = instructions_of(find_arch(subject.arch()), request.keys);
  std::erase_if(contracts, [&](const Case& contract) {
    try {
      check_lanes(subject, contract, request.supports);
      return false;
    } catch (const FormRefused& why) {
      samples.left_out.push_back(fmt::format("{} on {}: {}", contract.keys.at("unit"),
                                             describe(form_of(contract)), why.what()));
      return true;
    }
  });
  if (contracts.empty())
    throw Unavailable("the kernel takes no instruction; " + samples.left_out.front());
  Request each = request;
  each.supports.dimensions["B"] = {.max = 1};
  for (const Case& contract : contracts) {
    each.keys = contract.keys;
    for (const PlannedCase& planned : plan(each)) {
      Case made = planned.make();
      samples.ran_on = run_for_outputs(subject, made, request.supports);
      add(std::move(made), samples);
    }
    ++each.seed;  // or formats of one width would get the same designs
  }
  return samples;
}

ArchResults sample_files(const Names& paths, const Keys& settings) {
  ArchResults samples{"", RanOn::external, fmt::to_string(fmt::join(paths, " ")), {}, {}};
  const auto read = [&](const Case& loaded) {
    if (loaded.kernel != "mma")
      throw Error("it is a case of " + loaded.kernel + ", and not of mma");
    check_limits(loaded);
    const Case done = with_complete_contract(loaded);
    if (samples.arch.empty()) samples.arch = done.arch;
    if (done.arch != samples.arch) {
      throw Error(
          fmt::format("it is for {}, and the files before it for {}", done.arch, samples.arch));
    }
    const TensorSpec out = find_operation("mma").outputs(done).at("out");
    if (!done.tensors.contains("out")) {
      if (!done.optional.empty()) return;
      throw Unavailable("it holds no output: fill in 'out'");
    }
    expect_tensor(done, "out", {out.dtype}, out.shape, "for these inputs");
    if (out.dtype != Dtype::f32)
      return samples.left_out.push_back(done.name + ": its result is not f32");
    if (is_from_reference(done)) samples.ran_on = RanOn::emulated;
    if (done.notes.contains("device")) samples.source = done.notes.at("device");
    add(done, samples);
  };
  for (const std::string& path : paths) {
    for (const std::filesystem::path& file : safetensors_in(path)) {
      const Case loaded = load_case(file, settings);
      try {
        read(loaded);
      } catch (const Unavailable& error) {
        throw Unavailable(file.string() + ": " + error.what());
      } catch (const Error& error) {
        throw Error(file.string() + ": " + error.what());
      }
    }
  }
  if (samples.units.empty())
    throw Unavailable(samples.source + " holds no case of mma with an f32 result");
  return samples;
}

}  // namespace fp8check
