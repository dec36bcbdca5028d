// Getting a unit's results: from a kernel, once its lanes are checked, or from files.
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "core/contract.h"
#include "core/limits.h"
#include "core/mma_operands.h"
#include "core/plan.h"
#include "identify/probe.h"
#include "io/file.h"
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
    const Keys keys{{"a_dtype", std::string(name_of(a))},
                    {"b_dtype", std::string(name_of(b))},
                    {"unit", arch.name == "cpu" ? "any" : unit.name},
                    {"scaled", scaled ? "true" : "false"}};
    const Case contract = with_complete_contract(contract_like(given, "mma", keys));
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

// Leaves the outputs in the case, however they are judged. Throws Unavailable if there are none, or
// if they do not repeat.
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

// Each of an instruction's 16 rows meets each k.
constexpr int64_t kRows = 16, kK = 128, kColumns = 64;

enum class LaneContent : uint8_t { accumulator, operands, scales };

int64_t k_of(int64_t row, int64_t k) { return (row / kRows + row % kRows * 9) % k; }

Case case_for(LaneContent part, Case made, const Shape& shape) {
  Random random(1);
  const auto small = [&] {
    return random.sign() * random.between(4, 7) * pow2(random.between(-4, 2));
  };
  made.name = "lanes";
  find_operation(made.kernel).add_inputs(made, shape);
  Tensor &a = made.tensors.at("a"), &b = made.tensors.at("b"), &c = made.tensors.at("c");
  const int64_t m = shape[0], k = shape[2];
  for (int64_t i = 0; i < b.size(); ++i) b.set_value(i, small());
  for (int64_t i = 0; i < m && part != LaneContent::accumulator; ++i)
    a.set_value(i * k + k_of(i, k), small());
  for (int64_t i = 0; i < c.size() && part == LaneContent::accumulator; ++i)
    c.set_value(i, small());
  if (!is_scaled(made)) return made;
  for (const char* name : {"a_scale", "b_scale"}) {
    Tensor& scales = made.tensors.at(name);
    for (int64_t i = 0; i < scales.size(); ++i) {
      scales.set_value(i, pow2(part == LaneContent::scales ? random.between(-8, 8) : 0));
    }
  }
  return made;
}

double only_term(const MmaOperands& in, int64_t row, int64_t column) {
  const int64_t k = k_of(row, in.k);
  const auto factor = [&](const Tensor& codes, const Tensor* scales, int64_t i) {
    return codes.value(i * in.k + k) *
           (scales == nullptr ? 1 : scales->value(i * scales->shape().back() + k / kMxBlock));
  };
  return in.c.value(row * in.n + column) +
         factor(in.a, in.a_scale, row) * factor(in.b, in.b_scale, column);
}

// Runs sums of one term, which every unit gets right. Returns the first thing that is misplaced,
// or nothing. Throws Unavailable if the kernel does not run.
std::string misplaced_lanes(Subject& subject, const Case& contract, const Supports& supports) {
  const Shape shape = fit_shape({kRows * kK, kColumns, kK}, {"M", "N", "K"}, supports);
  for (const auto& [part, what] : {std::pair(LaneContent::accumulator, "c or the results"),
                                   {LaneContent::operands, "the operands or the results"},
                                   {LaneContent::scales, "the block scales"}}) {
    if (part == LaneContent::scales && !is_scaled(contract)) break;
    Case made = case_for(part, contract, shape);
    run_for_outputs(subject, made, supports);
    const MmaOperands in(made);
    const Tensor& out = made.tensors.at("out");
    for (int64_t i = 0; i < out.size(); ++i) {
      const double expected = only_term(in, i / in.n, i % in.n);
      if (out.value(i) == expected) continue;
      return fmt::format("{} are misplaced: row {}, column {}{} is {}, and not {}", what, i / in.n,
                         i % in.n,
                         part == LaneContent::accumulator
                             ? ""
                             : fmt::format(", with one product at k = {},", k_of(i / in.n, in.k)),
                         out.value(i), expected);
    }
  }
  return "";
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
    for (const PlannedCase& planned : listed_cases(each)) {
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
    expect_tensor(done, "out", {out.dtype}, out.shape, " for these inputs");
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
        naming_errors(file, [&] { read(loaded); });
      } catch (const Unavailable& error) {
        throw Unavailable(file.string() + ": " + error.what());
      }
    }
  }
  if (samples.units.empty())
    throw Unavailable(samples.source + " holds no case of mma with an f32 result");
  return samples;
}

}  // namespace fp8check
