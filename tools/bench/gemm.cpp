// The fast paths on a 512x4096x4096 blockscale GEMM, beside OpenBLAS DGEMM on the same threads.
// OPENBLAS_NUM_THREADS sets the threads of both.
#include "fast/gemm.h"

#include <benchmark/benchmark.h>
#include <cblas.h>

#include <atomic>
#include <chrono>
#include <cmath>

#include "arch.h"
#include "fast/simd.h"
#include "random.h"

namespace fp8check {
namespace {

constexpr int64_t kM = 512;
constexpr int64_t kN = 4096;
constexpr int64_t kK = 4096;

enum class Data : uint8_t {
  quantized,  // bell-shaped values that fill the format, and any scales
  probe       // small integers and powers of two: every element is exact
};

Operand make_operand(Dtype dtype, Data data, int64_t rows, int64_t rows_per_scale) {
  Random random(rows);
  Operand operand{Tensor(dtype, {rows, kK}), {}, rows_per_scale, kK / kPromotion};
  const double deviation = largest(dtype) / 3.5;
  for (int64_t i = 0; i < operand.codes.size(); ++i) {
    operand.codes.set_value(
        i, data == Data::probe ? random.between(-4, 4) : random.normal() * deviation);
  }
  for (int64_t i = 0; i < rows / rows_per_scale * operand.groups; ++i) {
    operand.scales.push_back(static_cast<float>(
        data == Data::probe ? pow2(random.between(-2, 2)) : (1 + random.uniform()) / deviation));
  }
  return operand;
}

Gemm make_gemm(Dtype dtype, Data data) {
  return {make_operand(dtype, data, kM, 1), make_operand(dtype, data, kN, 128), kPromotion, {}, {}};
}

// Reports the rate of the fastest iteration, and its ratio to that of the peer, which runs first.
void measure(benchmark::State& state, bool is_peer, const std::function<void()>& work) {
  static double peer_seconds = 0;
  double seconds = INFINITY;
  while (state.KeepRunning()) {
    const auto start = std::chrono::steady_clock::now();
    work();
    const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
    seconds = std::min(seconds, taken.count());
  }
  if (is_peer) peer_seconds = seconds;
  state.counters["GMAC/s"] = 1e-9 * kM * kN * kK / seconds;
  if (peer_seconds > 0) state.counters["vs_dgemm"] = peer_seconds / seconds;
}

void measure_tiles(benchmark::State& state, const std::function<void(const fast::Tile&)>& body) {
  measure(state, false, [&] { fast::for_each_tile(kM, kN, body); });
}

void dgemm(benchmark::State& state) {
  Random random(0);
  std::vector<double> a(kM * kK);
  std::vector<double> b(kN * kK);
  std::vector<double> c(kM * kN);
  for (double& x : a) x = random.normal();
  for (double& x : b) x = random.normal();
  measure(state, true, [&] {
    cblas_dgemm(CblasRowMajor, CblasNoTrans, CblasTrans, kM, kN, kK, 1, a.data(), kK, b.data(), kK,
                0, c.data(), kN);
  });
}

void replay(benchmark::State& state, Dtype dtype, const Unit& unit) {
  const Gemm gemm = make_gemm(dtype, Data::quantized);
  const Schedule schedule{.unit = unit};
  measure_tiles(state, [&](const fast::Tile& tile) {
    benchmark::DoNotOptimize(fast::replay(gemm, schedule, tile));
  });
}

void estimate(benchmark::State& state) {
  const Gemm gemm = make_gemm(Dtype::e4m3fn, Data::quantized);
  measure_tiles(
      state, [&](const fast::Tile& tile) { benchmark::DoNotOptimize(fast::estimate(gemm, tile)); });
}

void certify(benchmark::State& state, Data data) {
  const Gemm gemm = make_gemm(Dtype::e4m3fn, data);
  std::atomic<bool> as_meant = true;
  measure_tiles(state, [&](const fast::Tile& tile) {
    if (fast::certified_sums(gemm, tile).has_value() != (data == Data::probe)) as_meant = false;
  });
  if (!as_meant) state.SkipWithError("the data is not of the kind that this row is named for");
}

template <class... Arguments>
void add_row(const std::string& name, const Arguments&... arguments) {
  benchmark::RegisterBenchmark(name.c_str(), arguments...)
      ->Iterations(5)
      ->MeasureProcessCPUTime()
      ->UseRealTime()
      ->Unit(benchmark::kMillisecond);
}

void add_rows() {
  add_row("dgemm", &dgemm);
  std::vector<std::pair<Family, Expansion>> seen;
  for (const Arch& arch : all_archs()) {
    for (const Unit& unit : arch.fp8) {
      const std::pair arithmetic{unit.family, unit.expansion};
      if (std::find(seen.begin(), seen.end(), arithmetic) != seen.end()) continue;
      seen.push_back(arithmetic);
      add_row("replay/" + arch.name + "/" + unit.name, &replay, arch.e4m3, unit);
    }
  }
  add_row("estimate", &estimate);
  add_row("certify/probe", &certify, Data::probe);
  add_row("certify/refuse", &certify, Data::quantized);
}

}  // namespace
}  // namespace fp8check

int main(int argc, char** argv) {
  benchmark::Initialize(&argc, argv);
  if (benchmark::ReportUnrecognizedArguments(argc, argv)) return 2;
  fp8check::fast::limit_threads(openblas_get_num_threads());
  benchmark::AddCustomContext("threads", std::to_string(openblas_get_num_threads()));
  benchmark::AddCustomContext("openblas", openblas_get_config());
  benchmark::AddCustomContext("openblas_kernel", openblas_get_corename());
  benchmark::AddCustomContext("vector_target",
                              hwy::TargetName(hwy::SupportedAndGeneratedTargets().front()));
  fp8check::add_rows();
  benchmark::RunSpecifiedBenchmarks();
  benchmark::Shutdown();
}
