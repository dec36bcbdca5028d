// Compares the models of the special-function unit with the GPU that is present, or records that
// GPU's results. docs/matrix-units.md says how to build it.
//
//   compare [NAME]    every instruction, or one, on 2^32 inputs; exits 1 if a result differs
//   compare --record  prints the vectors of sm_90.txt, which come from the GPU alone
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <string_view>
#include <thread>
#include <vector>

#include "models.h"

namespace fp8check::testing {
namespace {

struct Operands {
  uint32_t a, b;
};

// The finaliser of SplitMix64.
uint64_t scrambled(uint64_t i) {
  uint64_t z = (i + 1) * 0x9E3779B97F4A7C15;
  z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9;
  z = (z ^ z >> 27) * 0x94D049BB133111EB;
  return z ^ z >> 31;
}

// Keeps the sign, and takes an exponent and most often a fraction at an end of their ranges.
uint32_t extreme(uint32_t bits) {
  constexpr uint32_t kExponents[] = {0, 0, 1, 127, 252, 253, 254, 255};
  const uint32_t fractions[] = {0, 1, 0x7FFFFF, bits & 0x7FFFFF};
  return (bits & 0x80000000) | kExponents[bits >> 23 & 7] << 23 | fractions[bits >> 26 & 3];
}

// Five pairs in eight are random bits. The rest are extremes, or have a quotient that is within a
// few ULPs of underflow or of overflow.
Operands sampled_pair(uint64_t i) {
  const uint64_t bits = scrambled(i);
  const auto a = static_cast<uint32_t>(bits);
  const auto b = static_cast<uint32_t>(bits >> 32);
  const uint32_t nudge = a % 8 - 4;
  if (i % 8 == 0) return {extreme(a), extreme(b)};
  if (i % 8 == 1) return {(b | 0x40000000) - (126U << 23) + nudge, b | 0x40000000};
  if (i % 8 == 2) return {(b | 0x40000000) + nudge, b & ~0x40000000U};
  return {a, b};
}

#define UNARY(index, instruction) \
  if (which == (index)) asm(instruction ".f32 %0, %1;" : "=f"(result) : "f"(a))
#define BINARY(index, instruction) \
  if (which == (index)) asm(instruction ".f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b))

__global__ void execute(size_t which, const Operands* operands, uint32_t* results, size_t count) {
  const size_t i = size_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (i >= count) return;
  const float a = __uint_as_float(operands[i].a);
  const float b = __uint_as_float(operands[i].b);
  float result = 0;
  UNARY(0, "ex2.approx.ftz");
  UNARY(1, "ex2.approx");
  UNARY(2, "rcp.approx.ftz");
  UNARY(3, "rcp.approx");
  UNARY(4, "rsqrt.approx.ftz");
  UNARY(5, "rsqrt.approx");
  UNARY(6, "lg2.approx.ftz");
  UNARY(7, "lg2.approx");
  BINARY(8, "div.approx.ftz");
  BINARY(9, "div.approx");
  BINARY(10, "div.full.ftz");
  BINARY(11, "div.full");
  results[i] = __float_as_uint(result);
}

void require_success(cudaError_t status) {
  if (status == cudaSuccess) return;
  std::fprintf(stderr, "%s\n", cudaGetErrorString(status));
  std::_Exit(3);
}

// Operands and results in host memory that the GPU can address.
struct Batch {
  static constexpr size_t kSize = 1 << 20;
  Operands* operands = nullptr;
  uint32_t* results = nullptr;

  Batch() {
    require_success(cudaMallocHost(&operands, kSize * sizeof(Operands)));
    require_success(cudaMallocHost(&results, kSize * sizeof(uint32_t)));
  }
  Batch(const Batch&) = delete;
  ~Batch() {
    cudaFreeHost(operands);
    cudaFreeHost(results);
  }

  void run(size_t which, size_t count) const {
    execute<<<(count + 255) / 256, 256, 0, cudaStreamPerThread>>>(which, operands, results, count);
    require_success(cudaGetLastError());
    require_success(cudaStreamSynchronize(cudaStreamPerThread));
  }
};

bool matches_gpu(size_t which) {
  const ModelledInstruction& instruction = kModelledInstructions[which];
  const SpecialFunctions& unit = hopper_special_functions();
  std::atomic<uint64_t> next = 0, compared = 0, wrong = 0;
  const auto work = [&] {
    const Batch batch;
    for (uint64_t first; (first = next.fetch_add(Batch::kSize)) < uint64_t{1} << 32;) {
      for (size_t i = 0; i < Batch::kSize; ++i) {
        batch.operands[i] = instruction.unary != nullptr
                                ? Operands{static_cast<uint32_t>(first + i), 0}
                                : sampled_pair(first + i);
      }
      batch.run(which, Batch::kSize);
      for (size_t i = 0; i < Batch::kSize; ++i) {
        const auto [a, b] = batch.operands[i];
        const uint32_t model = instruction.result(unit, a, b);
        if (model == batch.results[i] || ++wrong > 4) continue;
        std::printf("  %08x %08x: the GPU gives %08x, and the model %08x\n", a, b, batch.results[i],
                    model);
      }
      compared += Batch::kSize;
    }
  };
  std::vector<std::jthread> threads(std::max(std::thread::hardware_concurrency(), 1U));
  for (std::jthread& thread : threads) thread = std::jthread(work);
  threads.clear();
  std::printf("%s: %lu of %lu results differ\n", instruction.name, wrong.load(), compared.load());
  return wrong == 0;
}

// One input in each segment, the special values in both signs, and then sampled pairs.
std::vector<Operands> recorded_operands() {
  std::vector<Operands> all;
  for (uint32_t segment = 0; segment < 256; ++segment) {
    const auto [a, b] = sampled_pair(8 * segment + 7);
    all.push_back({kFirstSummed + (segment << 16) + a % 0x10000, kFirstSummed + b % 0x1000000});
  }
  const auto add_around = [&](float value) {
    for (const uint32_t bits : {std::bit_cast<uint32_t>(value), std::bit_cast<uint32_t>(-value)}) {
      for (const uint32_t near : {bits - 1, bits, bits + 1}) all.push_back({near, bits});
    }
  };
  for (const float value : {0.0F, 0x1p-128F, 0x1p-126F, 0x1p-23F, 0.5F, 1.0F, 2.0F, 4.0F, 126.0F,
                            127.0F, 128.0F, 149.0F, 150.0F, 0x1p126F, __builtin_inff()}) {
    add_around(value);
  }
  for (uint64_t i = 0; i < 256; ++i) all.push_back(sampled_pair(i));
  return all;
}

void record() {
  const Batch batch;
  size_t count = 0;
  for (uint32_t a = kFirstSummed; a < kEndOfSummed; a += kSummedStride)
    batch.operands[count++] = {a, a};
  for (size_t which = 0; which < kModelledInstructions.size(); ++which) {
    batch.run(which, count);
    uint32_t sum = 0;
    for (size_t i = 0; i < count; ++i) sum += batch.results[i];
    std::printf(which == 0 ? "%08x" : " %08x", sum);
  }
  for (const Operands operands : recorded_operands()) {
    std::printf("\n%08x %08x", operands.a, operands.b);
    batch.operands[0] = operands;
    for (size_t which = 0; which < kModelledInstructions.size(); ++which) {
      batch.run(which, 1);
      std::printf(" %08x", batch.results[0]);
    }
  }
  std::printf("\n");
}

int run(std::string_view argument) {
  if (argument == "--record") {
    record();
    return 0;
  }
  cudaDeviceProp device{};
  require_success(cudaGetDeviceProperties(&device, 0));
  std::printf("%s\n", device.name);
  int tried = 0, failed = 0;
  for (size_t which = 0; which < kModelledInstructions.size(); ++which) {
    if (!argument.empty() && argument != kModelledInstructions[which].name) continue;
    ++tried;
    failed += matches_gpu(which) ? 0 : 1;
  }
  if (tried == 0) std::fprintf(stderr, "usage: compare [--record | NAME, such as div.full]\n");
  return tried == 0 ? 2 : failed > 0 ? 1 : 0;
}

}  // namespace
}  // namespace fp8check::testing

int main(int argc, char** argv) { return fp8check::testing::run(argc > 1 ? argv[1] : ""); }
