// The ways in which a bare matrix instruction goes wrong, and kernels that do so.
#include "ops/gemm/faults.h"

#include "core/random_data.h"
#include "faults/diagnosis.h"
#include "ops/mma/operation.h"

namespace fp8check {
namespace {

constexpr int64_t kMostDiagnosed = 100'000'000;  // multiply-adds

struct MmaKernel {
  Unit unit;
  // If an input is named, each of its elements is read as read(the input, its position, its k).
  std::string input{};
  double (*read)(const Tensor&, int64_t, int64_t) = nullptr;

  void run(Case& filled) const {
    Case seen = filled;
    if (!input.empty()) {
      const Tensor& stored = filled.tensors.at(input);
      Tensor& changed = seen.tensors[input] = Tensor(stored.dtype(), stored.shape());
      for (int64_t i = 0; i < stored.size(); ++i) {
        changed.set_value(i, read(stored, i, i % stored.shape().back()));
      }
    }
    filled.tensors["out"] = chain(MmaOperands(seen), unit);
  }
};

Faults<MmaKernel> mma_faults(const FaultSite& site) {
  using enum FaultKind;
  using From = const Tensor&;
  const Case& contract = site.contract;
  Faults<MmaKernel> all;
  const auto misread = [&](FaultKind kind, const char* id, const char* description,
                           const char* input, decltype(MmaKernel::read) read) {
    all.emplace_back(kind, id, description, [=](MmaKernel& own) { own = {own.unit, input, read}; });
  };
  misread(c_ignored, "zero", "the chain starts from zero", "c",
          [](From, int64_t, int64_t) { return 0.0; });
  misread(k_tail_dropped, "past-32", "only whole steps of 32 are summed", "a",
          [](From from, int64_t i, int64_t k) {
            return k < from.shape().back() / 32 * 32 ? from.value(i) : 0;
          });
  misread(operand_layout, "runs", "neighbouring groups of 8 along K in 'b' change places", "b",
          [](From from, int64_t i, int64_t k) {
            return from.value((k ^ 8) < from.shape().back() ? i - k + (k ^ 8) : i);
          });
  misread(operand_layout, "batch", "every matrix of a batch takes the first one's 'b'", "b",
          [](From from, int64_t i, int64_t) {
            return from.value(i % (from.shape().end()[-2] * from.shape().back()));
          });
  if (!is_integer(dtype_key(contract, "a_dtype"))) {
    const auto flush = [](From from, int64_t i, int64_t) {
      return flushed(from.dtype(), from.value(i));
    };
    misread(flush_subnormal, "a", "subnormals of 'a' are read as zero", "a", flush);
    misread(flush_subnormal, "b", "subnormals of 'b' are read as zero", "b", flush);
  }
  if (is_scaled(contract)) {
    misread(scale_ignored, "b", "'b_scale' is read as 1", "b_scale",
            [](From, int64_t, int64_t) { return 1.0; });
    misread(scale_per_tile, "a", "one 'a_scale' serves four blocks", "a_scale",
            [](From from, int64_t i, int64_t k) { return from.value(i - k % 4); });
  }
  if (dtype_key(contract, "out_dtype") != Dtype::f32) return all;
  all.emplace_back(narrow_accumulator, "unit",
                   "the tensor core's accumulator keeps only 13 significant bits", &MmaKernel::unit,
                   too_narrow_unit());
  if (default_unit(contract).evidence == Evidence::assumed) return all;
  all.emplace_back(other_unit, "exact",
                   "each 32 products are summed exactly, which this instruction does not do",
                   &MmaKernel::unit, exact_stand_in());
  return all;
}

// The judge itself names a unit that is not the demanded one, so no diagnosis tries that fault.
Faults<MmaKernel> tested_mma_faults(const FaultSite& site) {
  if (!demanded_unit(site.contract)) return mma_faults(site);
  return {{FaultKind::silent_fallback, "mma-sync", "mma.sync in place of wgmma", &MmaKernel::unit,
           units_of(site.contract)[1]}};
}

std::vector<MutantConfig> mma_configs(const std::string& /*operation*/) {
  const std::vector triggers{Trigger::range("M", 17, 128), Trigger::tile(16, 16, -1, 0)};
  return {{"sm_90", {}, {}, {}, {}, triggers},
          {"gfx942", {{"a_dtype", "f16"}}, {}, {}, {}, triggers},
          {"gfx950", {{"scaled", "true"}}, {}, {}, {}, triggers},
          {"sm_90", {{"unit", "wgmma"}}}};
}

MmaKernel base_mma(const FaultSite& site, Needs /*needs*/, Random /*random*/) {
  return {default_unit(site.contract)};
}

// Tries each fault on each unit that the arch may have.
void diagnose_mma(const Case& failed, Verdict& verdict) {
  const int64_t size = failed.tensors.at("out").size();
  if (!verdict.confirmed.empty() || verdict.maps.empty() ||
      size * MmaOperands(failed).k > kMostDiagnosed)
    return;
  std::vector<Unit> units = units_of(failed);
  if (units.front().evidence == Evidence::assumed) units = {exact_stand_in(), narrow_stand_in()};
  const std::vector<OutputSample> samples{
      {"out", wrong_in(verdict, "out", size), {}, spread(size, 512), false}};
  for (const Unit& unit : units) {
    // Then every fault that has no effect here would fit too.
    if (Candidate unused{}; gives_samples(runner_of(MmaKernel{unit}), failed, samples, unused))
      return;
  }
  std::vector<FaultyKernel> kernels;
  for (const Fault<MmaKernel>& fault : mma_faults({failed})) {
    for (const Unit& unit : units) {
      const RunKernel wrong = runner_of(fault.applied_to({unit}));
      kernels.push_back({fault, wrong, {}});
    }
  }
  diagnose_by_running(kernels, failed, samples, verdict);
}

CpuKernel right_mma(const Operation& operation, Random random) {
  const Arch& arch = one_of(random, all_archs());
  const Dtype a =
      one_of(random, {arch.e4m3, arch.e4m3, arch.e5m2, Dtype::f16, Dtype::bf16, Dtype::int8});
  const Dtype b = is_fp8(a) ? one_of(random, {arch.e4m3, arch.e5m2}) : a;
  const Keys keys{{"a_dtype", std::string(name_of(a))}, {"b_dtype", std::string(name_of(b))}};
  const Shape shape{random.between(1, 40), random.between(1, 24), random.between(1, 300)};
  Request request = request_of(operation.name(), arch.name, keys, {shape});
  Unit unit = one_of(random, units_for(arch, a, b));
  if (is_fp8(a) && arch.scales_in_unit() && unit == arch.fp8_unit() && random.below(2) == 0) {
    request.keys["scaled"] = "true";
  }
  if (unit.evidence == Evidence::assumed && random.below(2) == 0) unit = narrow_stand_in();
  return {"one chain on " + unit.name, request, runner_of(MmaKernel{unit})};
}

}  // namespace

const FaultModel& mma_fault_model() {
  static const FaultModel model =
      fault_model<MmaKernel>({tested_mma_faults, mma_configs, base_mma, right_mma, diagnose_mma});
  return model;
}

}  // namespace fp8check
