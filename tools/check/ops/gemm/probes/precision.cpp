// Probes of how many bits each intermediate sum keeps.
#include "ops/gemm/probes/parts.h"

namespace fp8check::gemm_probes {
namespace {

// Products of +-2^-9 in [begin, end), and zeros elsewhere.
void add_faint_terms(Gemm& gemm, int64_t begin, int64_t end, int64_t terms, Random& random) {
  for (Operand* operand : {&gemm.a, &gemm.b}) {
    for_each_line(*operand, random, [&](const Line& line, Random& own) {
      line.fill_with_signs(begin, end, operand == &gemm.a ? 0x1p-5 : 0x1p-4, own);
    });
  }
  thin(gemm, terms, random);
}

// Products at two positions that cancel, each 2^bits times a faint one.
void add_cancelling_pair(Gemm& gemm, int64_t first, int64_t second, int bits, Random& random) {
  for (Operand* operand : {&gemm.a, &gemm.b}) {
    const bool is_a = operand == &gemm.a;
    const double magnitude = pow2(is_a ? (bits + 1) / 2 - 5 : bits / 2 - 4);
    for_each_line(*operand, random, [&](const Line& line, Random& own) {
      const double value = own.sign() * magnitude;
      line.set(first, value);
      line.set(second, is_a ? -value : value);
    });
  }
}

// Faint terms beside large ones that cancel within a block: the unit must keep 14 bits.
void run_precision(Gemm& gemm, const ProbeSetting& /*setting*/, Random random) {
  const int64_t half = int64_t{1} << (sum_bits(gemm.contract) - 1);
  add_faint_terms(gemm, 0, gemm.k(), half - 1, random);
  const int64_t step = gemm.a.groups > 1 ? 1 : 2;  // blocks, so that no run holds two pairs
  const int64_t pairs = std::min(ceil_div(count_blocks(gemm), step), half >> (kUnitBits - 1));
  for (int64_t pair = 0; pair < pairs; ++pair) {
    const int64_t first = somewhere_in(gemm, step * pair, random);
    const int64_t second = somewhere_in(gemm, step * pair, random);
    if (first != second) add_cancelling_pair(gemm, first, second, kUnitBits - 1, random);
  }
}

// The same, but the large ones cancel between blocks: the unit's result must keep 14 bits too.
// Each row of the longer operand picks its own two blocks.
void result_precision(Gemm& gemm, const ProbeSetting& setting, Random random) {
  add_faint_terms(gemm, 0, gemm.k(), (int64_t{1} << (sum_bits(gemm.contract) - 1)) - 1, random);
  const int64_t blocks = count_blocks(gemm);
  std::vector<int64_t> places(blocks);
  for (int64_t i = 0; i < blocks; ++i) places[i] = somewhere_in(gemm, i, random);
  const auto picker = setting.m > setting.n ? kA : kB;
  for (const auto operand : {kA, kB}) {
    for_each_line(gemm.*operand, random, [&](const Line& line, Random& own) {
      const double large = own.sign() * 4;
      for (const int64_t k : places) line.set(k, operand == picker ? 0 : large);
      if (operand != picker) return;
      line.set(places[from_the_ends(2 * line.row, blocks)], large);
      line.set(places[from_the_ends(2 * line.row + 1, blocks)], -large);
    });
  }
}

// Faint terms between large ones at the two ends of K: every later sum must keep its bits.
void sum_precision(Gemm& gemm, const ProbeSetting& /*setting*/, Random random) {
  const int bits = sum_bits(gemm.contract) - 1;
  const int64_t apart = gemm.a.groups > 1 ? 1 : 2;  // blocks, so that no run holds both sorts
  const int64_t blocks = count_blocks(gemm);
  add_faint_terms(gemm, apart * gemm.block(), (blocks - apart) * gemm.block(), (1 << bits) - 1,
                  random);
  // A whole block of them has an even sum, which would leave the last bit unused.
  for_each_line(gemm.b, random, [&](const Line& line, Random& own) {
    line.set_code(somewhere_in(gemm, apart, own), 0);
  });
  const int64_t first = somewhere_in(gemm, 0, random);
  add_cancelling_pair(gemm, first, somewhere_in(gemm, blocks - 1, random), bits, random);
}

// The same for int8, whose unit must keep every bit: the large products come by the hundred.
void integer_precision(Gemm& gemm, const ProbeSetting& /*setting*/, Random random) {
  const int64_t ends = std::min<int64_t>(gemm.k() / 3, 900);
  for (Operand* operand : {&gemm.a, &gemm.b}) {
    for_each_line(*operand, random, [&](const Line& line, Random& own) {
      line.fill_with_signs(ends, gemm.k() - ends, 1, own);
      for (int64_t k = 0; k < ends; ++k) {
        const double large = operand == &gemm.a ? own.between(120, 127) : own.between(-128, -121);
        line.set(k, large);
        line.set(gemm.k() - 1 - k, operand == &gemm.a ? -large : large);
      }
    });
  }
}

}  // namespace

void add_precision_probes(const ProbeSetting& setting, ProbeList& list) {
  const GemmContract& contract = setting.contract;
  const bool floats = !is_integer(setting.operands);
  list.add(floats && sum_bits(contract) >= kUnitBits, "run-precision", run_precision);
  list.add(floats && sum_bits(contract) >= kUnitBits && setting.blocks > 1, "result-precision",
           result_precision);
  list.add(floats && setting.blocks >= (setting.groups > 1 ? 3 : 5), "sum-precision",
           sum_precision);
  list.add(!floats && sum_bits(contract) == 24, "sum-precision", integer_precision);
}

}  // namespace fp8check::gemm_probes

void fp8check::fill_to_show_promotion(Gemm& gemm, Random random) {
  gemm_probes::add_faint_terms(gemm, kPromotion, kPromotion + kCut - 1, gemm.k(), random);
  gemm_probes::add_cancelling_pair(gemm, 1, 2 * kPromotion, 20, random);
}
