#include "ops/mma/faults.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "core/contract.h"
#include "core/mma_operands.h"
#include "core/random_data.h"
#include "faults/diagnosis.h"
#include "faults/mutant.h"
#include "faults/sampling.h"
#include "faults/trigger.h"
#include "numerics/format_traits.h"

namespace fp8check {
namespace {

constexpr int64_t kMostDiagnosed = 100'000'000;  // multiply-adds

struct Fault {
  std::string kind, how;
  std::function<void(Case&, Unit&)> inject;  // into the inputs as it sees them, or into its unit
};

// Each element of a tensor becomes read(the tensor, its position, its index in its row).
template <class Read>
auto misread(const char* name, Read read) {
  return [=](Case& seen, Unit& /*unit*/) {
    const Tensor stored = seen.tensors.at(name);
    Tensor& changed = seen.tensors[name] = Tensor(stored.dtype(), stored.shape());
    for (int64_t i = 0; i < stored.size(); ++i) {
      changed.set_value(i, read(stored, i, i % stored.shape().back()));
    }
  };
}

double flushed(const Tensor& from, int64_t i, int64_t /*k*/) {
  return std::abs(from.value(i)) < pow2(format_of(from.dtype()).min_exponent()) ? 0 : from.value(i);
}

void add_faults_of_reading(const Case& contract, std::vector<Fault>& all) {
  using From = const Tensor&;
  const bool floats = !is_integer(dtype_key(contract, "a_dtype"));
  all.push_back({"c-ignored", "the chain starts from zero",
                 misread("c", [](From, int64_t, int64_t) { return 0; })});
  all.push_back({"k-tail-dropped", "only whole steps of 32 are summed",
                 misread("a", [](From from, int64_t i, int64_t k) {
                   return k < from.shape().back() / 32 * 32 ? from.value(i) : 0;
                 })});
  all.push_back({"operand-layout", "neighbouring runs of 8 in 'b' change places",
                 misread("b", [](From from, int64_t i, int64_t k) {
                   return from.value((k ^ 8) < from.shape().back() ? i - k + (k ^ 8) : i);
                 })});
  all.push_back({"operand-layout", "every matrix of a batch takes the first one's 'b'",
                 misread("b", [](From from, int64_t i, int64_t) {
                   return from.value(i % (from.shape().end()[-2] * from.shape().back()));
                 })});
  for (const char* name : {"a", "b"}) {
    if (!floats) break;
    all.push_back({"flush-subnormal", fmt::format("subnormals of '{}' are read as zero", name),
                   misread(name, flushed)});
  }
  if (!is_scaled(contract)) return;
  all.push_back({"scale-ignored", "'b_scale' is read as 1",
                 misread("b_scale", [](From, int64_t, int64_t) { return 1; })});
  all.push_back(
      {"scale-per-tile", "one 'a_scale' serves four blocks",
       misread("a_scale", [](From from, int64_t i, int64_t k) { return from.value(i - k % 4); })});
}

std::vector<Fault> faults_of(const Case& contract) {
  std::vector<Fault> all;
  add_faults_of_reading(contract, all);
  if (dtype_key(contract, "out_dtype") != Dtype::f32) return all;
  const auto on = [](const Unit& other) { return [other](Case&, Unit& unit) { unit = other; }; };
  all.push_back({"narrow-accumulator", "the unit keeps 12 fraction bits",
                 on({"12-bit", OneWindow{32, 12, 12, -133}, Evidence::assumed})});
  if (default_unit(contract).evidence == Evidence::assumed) return all;
  all.push_back({"other-unit", "each 32 products are summed exactly, which this unit does not do",
                 on(exact_stand_in())});
  return all;
}

Tensor output_of(Case seen, Unit unit, const Fault& fault) {
  if (fault.inject) fault.inject(seen, unit);
  return chain(MmaOperands(seen), unit);
}

std::function<void(Case&)> kernel_of(const Unit& unit, const Fault& fault = {}) {
  return [=](Case& filled) { filled.tensors["out"] = output_of(filled, unit, fault); };
}

Request request_of(const std::string& arch, const Keys& keys, const Names& shapes = {}) {
  return {"mma", arch, shapes, keys, Level::quick, 1, {}, {}};
}

}  // namespace

void diagnose_mma(const Case& failed, Verdict& verdict) {
  const Tensor& out = failed.tensors.at("out");
  if (!verdict.confirmed.empty() || out.size() * MmaOperands(failed).k > kMostDiagnosed) return;
  std::vector<Unit> units = units_of(failed);
  if (units.front().evidence == Evidence::assumed) units = {exact_stand_in(), narrow_stand_in()};
  std::vector<Candidate> candidates;
  const auto consider = [&](const Fault& fault) {
    for (const Unit& unit : units) {
      const Tensor mutant = output_of(failed, unit, fault);
      const auto differs = [&](int64_t i) {
        return ulp_distance(out.dtype(), out.code(i), mutant.code(i)) != 0;
      };
      if (!all_wrong_elements(failed, verdict, [&](const auto&, int64_t i) { return !differs(i); }))
        continue;
      candidates.push_back(
          {fault.kind, fault.how, 0, std::ranges::count_if(spread(out.size(), 512), differs)});
    }
  };
  consider({});
  if (!candidates.empty()) return;  // then every fault that has no effect here would fit too
  std::ranges::for_each(faults_of(failed), consider);
  rank_candidates(candidates, wrong_codes(failed, verdict), verdict);
}

std::vector<Specimen> mma_mutants() {
  std::vector<Specimen> all;
  const std::array gates{Trigger::range("M", 17, 128), Trigger::tile(16, 16, -1, 0)};
  for (const Request& request :
       {request_of("sm_90", {}), request_of("gfx942", {{"a_dtype", "f16"}}),
        request_of("gfx950", {{"scaled", "true"}})}) {
    const Case contract = contract_of(request);
    const Unit unit = default_unit(contract);
    for (const Fault& fault : faults_of(contract)) {
      const Specimen mutant{fault.kind, fault.how, request, kernel_of(unit, fault)};
      all.push_back(mutant);
      all.push_back(triggered(mutant, kernel_of(unit), gates[all.size() / 2 % gates.size()]));
    }
  }
  const Request wgmma = request_of("sm_90", {{"unit", "wgmma"}});
  all.push_back({"silent-fallback", "mma.sync in place of wgmma", wgmma,
                 kernel_of(units_of(contract_of(wgmma))[1])});
  return all;
}

Specimen legal_mma(Random random) {
  const auto one_of = [&](const auto& all) { return all[random.below(std::ssize(all))]; };
  const Arch arch = one_of(all_archs());
  const Dtype a =
      one_of(std::array{arch.e4m3, arch.e4m3, arch.e5m2, Dtype::f16, Dtype::bf16, Dtype::int8});
  const Dtype b = is_fp8(a) ? one_of(std::array{arch.e4m3, arch.e5m2}) : a;
  const std::string shape =
      fmt::format("{}x{}x{}", random.between(1, 40), random.between(1, 24), random.between(1, 300));
  Request request = request_of(
      arch.name, {{"a_dtype", std::string(name_of(a))}, {"b_dtype", std::string(name_of(b))}},
      {shape});
  Unit unit = one_of(units_for(arch, a, b));
  if (is_fp8(a) && arch.scales_in_unit() && unit == arch.fp8_unit() && random.below(2) == 0) {
    request.keys["scaled"] = "true";
  }
  if (unit.evidence == Evidence::assumed && random.below(2) == 0) unit = narrow_stand_in();
  return {"", "one chain on " + unit.name, request, kernel_of(unit)};
}

const FaultModel& mma_fault_model() {
  static const FaultModel model{
      []([[maybe_unused]] const Operation& operation) { return mma_mutants(); },
      []([[maybe_unused]] const Operation& operation, Random random) { return legal_mma(random); },
      diagnose_mma};
  return model;
}

}  // namespace fp8check
