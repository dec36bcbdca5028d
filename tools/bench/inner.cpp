// The rows of the table that no command or Python function isolates. table.py runs this beside
// their peer. It uses every CPU that it is allowed to run on.
#include <benchmark/benchmark.h>

#include <cmath>
#include <cstdlib>
#include <map>

#include "fast/attention.h"
#include "fast/gemm.h"
#include "fast/simd.h"
#include "fp8check/check.h"
#include "numerics/random.h"
#include "ops/gemm/probes.h"
#include "units/arch.h"

namespace fp8check {
namespace {

constexpr int64_t kM = 512, kN = 4096, kK = 4096;
constexpr const char* kLarge = "4096x7168x7168";

// The data of the probe "realistic": bell-shaped values with outliers, quantized in blocks.
const Gemm& random_gemm(Dtype dtype) {
  static std::map<Dtype, Gemm> made;
  if (!made.contains(dtype)) {
    const auto operand = [&](int64_t rows, int64_t rows_per_scale) {
      return Operand{Tensor(dtype, {rows, kK}), {}, rows_per_scale, kK / kPromotion};
    };
    Gemm& gemm = made[dtype] = {operand(kM, 1), operand(kN, 128), kPromotion, {}, {}};
    fill_realistically(gemm, ScaleKind::any, nullptr, Random(1));
  }
  return made.at(dtype);
}

template <class Work>
void on_each_tile(benchmark::State& state, const Work& work) {
  while (state.KeepRunning()) {
    fast::for_each_tile(kM, kN,
                        [&](const fast::Tile& tile) { benchmark::DoNotOptimize(work(tile)); });
  }
}

void replay(benchmark::State& state, Dtype dtype, const Unit& unit) {
  const Gemm& gemm = random_gemm(dtype);
  on_each_tile(state, [&](const fast::Tile& tile) { return fast::replay(gemm, {unit}, tile); });
}

void estimate(benchmark::State& state) {
  const Gemm& gemm = random_gemm(Dtype::e4m3fn);
  on_each_tile(state, [&](const fast::Tile& tile) { return fast::estimate(gemm, tile); });
}

// With the shape and contract of attention() in peers.py.
void attention(benchmark::State& state) {
  constexpr int64_t kKeys = 2048, kHeads = 4, kD = 128;
  Random random(1);
  const auto codes = [&] {
    Tensor tensor(Dtype::e4m3fn, {1, kKeys, kHeads, kD});
    for (int64_t i = 0; i < tensor.size(); ++i) tensor.set_value(i, random.normal() * 64);
    return tensor;
  };
  const std::vector<float> scales(kHeads, 1.0F / 64);
  const Attention work{codes(),
                       {codes(), Cache::Layout::nhd},
                       {codes(), Cache::Layout::nhd},
                       {{kKeys, 0, kKeys, {0}}},
                       scales,
                       scales,
                       scales,
                       {.softmax_scale = 1 / std::sqrt(kD), .weights = Dtype::bf16}};
  while (state.KeepRunning()) {
    fast::estimate(work, [](auto rows) { benchmark::DoNotOptimize(rows); });
  }
}

// Generating a case, and judging its output. The kernel's part is not timed.
void probe(benchmark::State& state, const PlannedCase& planned) {
  while (state.KeepRunning()) {
    const Case inputs = planned.make();
    state.PauseTiming();
    const Case filled = reference(inputs);
    state.ResumeTiming();
    const Verdict verdict = verify(filled);
    if (verdict.status != Status::pass || verdict.method != Method::exact)
      state.SkipWithError("no exact pass");
  }
}

template <class... Arguments>
void add_row(const std::string& name, const Arguments&... arguments) {
  benchmark::RegisterBenchmark(name.c_str(), arguments...)
      ->Iterations(1)
      ->MeasureProcessCPUTime()
      ->Unit(benchmark::kSecond);
}

void add_rows() {
  std::vector<std::pair<Family, Expansion>> seen;
  for (const Arch& arch : all_archs()) {
    for (const Unit& unit : arch.fp8_units()) {
      const std::pair arithmetic{unit.family, unit.expansion};
      if (std::ranges::count(seen, arithmetic) > 0 || unit.evidence == Evidence::assumed) continue;
      seen.push_back(arithmetic);
      add_row("replay/" + arch.name + " " + unit.name, &replay, arch.e4m3, unit);
    }
  }
  add_row("estimate", &estimate);
  add_row("attention", &attention);
  Request request;
  request.kernel = "blockscale";
  request.arch = "sm_90";
  request.shapes = {kLarge};
  for (const PlannedCase& planned : plan(request)) {
    if (!planned.name.starts_with("blockscale-realistic")) {
      add_row("probe/" + planned.name, &probe, planned);
    }
  }
}

}  // namespace
}  // namespace fp8check

int main(int argc, char** argv) {
  benchmark::Initialize(&argc, argv);
  if (benchmark::ReportUnrecognizedArguments(argc, argv)) return 2;
  // In Highway 1.0.3, asking for the supported targets undoes DisableTargets().
  if (std::getenv("FP8CHECK_BENCH_AVX2") != nullptr) hwy::SetSupportedTargetsForTest(HWY_AVX2);
  benchmark::AddCustomContext("vector_target",
                              hwy::TargetName(hwy::SupportedAndGeneratedTargets().front()));
  fp8check::add_rows();
  benchmark::RunSpecifiedBenchmarks();
  benchmark::Shutdown();
}
