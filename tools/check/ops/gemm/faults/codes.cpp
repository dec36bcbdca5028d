// Faults in reading the operands' codes.
#include "faults/cast_faults.h"
#include "ops/gemm/faults/parts.h"

namespace fp8check::gemm_fault {
namespace {

// A code's value, as a kernel decodes it.
using Decoder = double (*)(Dtype dtype, uint64_t code, double value);

double flushed(Dtype dtype, uint64_t /*code*/, double value) {
  return std::abs(value) < pow2(format_of(dtype).min_exponent()) ? 0 : value;
}

void add_decoding_faults(FaultList& list) {
  const Dtype a = list.gemm.a.codes.dtype();
  const auto add = [&](bool applies, FaultKind kind, Text id, Text description, Decoder decoder,
                       Needs needs = 0) {
    list.add_misreading(
        &GemmHooks::code, {applies, applies}, kind, id, description,
        [decoder](const Gemm& gemm, const Operand& operand, int64_t row, int64_t k) {
          const int64_t index = row * gemm.k() + k;
          return decoder(operand.codes.dtype(), operand.codes.code(index),
                         code_value(operand, index));
        },
        needs);
  };
  const bool fp8 = is_fp8(a);
  const bool floats = !is_integer(a);
  const bool e4m3fn = a == Dtype::e4m3fn && list.gemm.b.codes.dtype() == a;
  add(floats, flush_subnormal, "codes", "subnormals of {} are read as zero", flushed);
  add(fp8, decode_as_normal, "all", "every code of {} is read as a normal number",
      [](Dtype dtype, uint64_t code, double) { return as_normal(dtype, code); });
  add(fp8, decode_as_normal, "subnormals", "the subnormals of {} get a hidden 1",
      [](Dtype dtype, uint64_t code, double value) {
        return value != 0 && flushed(dtype, code, value) == 0 ? as_normal(dtype, code) : value;
      });
  add(
      e4m3fn, decode_as_normal, "nan", "NaN in {} is read as 480",
      [](Dtype dtype, uint64_t code, double value) {
        return std::isnan(value) ? as_normal(dtype, code) : value;
      },
      kCertainElements);
  add(fp8, fn_fnuz_swap, "codes", "the codes of {} are read in the sibling format",
      [](Dtype dtype, uint64_t code, double) { return decode(sibling_of(dtype), code); });
  add(
      e4m3fn, fn_fnuz_swap, "zero", "-0 in {} is read as NaN",
      [](Dtype, uint64_t code, double value) { return code == 0x80 ? NAN : value; },
      kCertainElements);
  add(e4m3fn, fn_fnuz_swap, "clamp", "the codes of {} are clamped to 240",
      [](Dtype, uint64_t, double value) { return std::clamp(value, -240.0, 240.0); });
  add(
      floats, nan_dropped, "codes", "NaN in {} is read as zero",
      [](Dtype, uint64_t, double value) { return std::isnan(value) ? 0 : value; },
      kCertainElements);
  add(floats, operand_rounded, "last-bit", "the codes of {} lose their last bit",
      [](Dtype dtype, uint64_t code, double value) {
        return std::isfinite(value) ? decode(dtype, code & ~uint64_t{1}) : value;
      });
  add(a == Dtype::f16, operand_rounded, "bf16", "the codes of {} are rounded to bf16",
      [](Dtype, uint64_t, double value) { return round_to(Dtype::bf16, value); });
  add(
      !floats, operand_rounded, "int8", "-128 in {} is read as -127",
      [](Dtype, uint64_t, double value) { return std::max(value, -127.0); }, kCertainElements);

  for (const Dtype narrow : {Dtype::bf16, Dtype::f16}) {
    list.add(list.site.scales == ScaleKind::any, skip_intermediate_round,
             fmt::format("operands-{}", name_of(narrow)),
             fmt::format("the operands are dequantized to {}", name_of(narrow)),
             [narrow](GemmKernel& kernel) {
               kernel.hooks.code.fill([narrow](const Gemm& gemm, const Operand& operand,
                                               int64_t row, int64_t k) {
                 const double scale = operand.scale(row, gemm.group_at(k));
                 return round_to(
                     narrow, static_cast<float>(code_value(operand, row * gemm.k() + k) * scale));
               });
               kernel.hooks.scale.fill([](const auto&...) { return 1; });
             });
  }
}

// Where a kernel looks for element (row, k) of a matrix with rows of this length.
using Address = int64_t (*)(int64_t row, int64_t k, int64_t length);

int64_t in_16x16_tiles(int64_t row, int64_t k, int64_t length) {
  return row / 16 * 16 * length + k / 16 * 256 + row % 16 * 16 + k % 16;
}

// What lies at (row, k) of the bytes of a matrix that is stored in such tiles.
int64_t from_16x16_tiles(int64_t row, int64_t k, int64_t length) {
  const int64_t place = row % 16 * length + k;
  return (row / 16 * 16 + place % 256 / 16) * length + place / 256 * 16 + place % 16;
}

template <int kFlipped>
int64_t with_k_swapped(int64_t row, int64_t k, int64_t length) {
  return row * length + ((k ^ kFlipped) < length ? k ^ kFlipped : k);
}

void add_address_faults(FaultList& list) {
  const Gemm& site = list.gemm;
  const auto add = [&](std::array<bool, 2> applies, Text id, Text description, Address address) {
    list.add_misreading(
        &GemmHooks::code, applies, operand_layout, id, description,
        [address](const Gemm& gemm, const Operand& operand, int64_t row, int64_t k) {
          return code_value(operand, address(row, k, gemm.k()));
        });
  };
  add({site.k() > 1, false}, "pairs", "neighbours along K change places in {}", with_k_swapped<1>);
  add({false, site.k() > 16}, "halves", "the halves of each 32 of K change places in {}",
      with_k_swapped<16>);
  const bool tiles = site.n() % 16 == 0 && site.k() % 32 == 0;
  add({false, tiles}, "as-shuffled", "{} is read as if it were preshuffled", in_16x16_tiles);
  add({false, tiles}, "unshuffled", "a preshuffled {} is read as if it were not", from_16x16_tiles);

  for (const size_t side : {0, 1}) {
    const int64_t last = (side == 0 ? site.m() : site.n()) - 1;
    const char* const what = side == 0 ? "row" : "column";
    const auto clamped = [last](int64_t row) { return std::min(row, last - 1); };
    list.add(
        last > 0, edge_misplaced, what, fmt::format("the last {} repeats the one before", what),
        [=](GemmKernel& kernel) {
          kernel.hooks.code[side] = [=](const Gemm& gemm, const Operand& operand, int64_t row,
                                        int64_t k) {
            return code_value(operand, clamped(row) * gemm.k() + k);
          };
          kernel.hooks.scale[side] = [=](const Gemm& gemm, const Operand& operand, int64_t row,
                                         int64_t k) {
            return operand.scale(clamped(row), gemm.group_at(k));
          };
        },
        kCertainElements);
  }
}

}  // namespace

void add_code_faults(FaultList& list) {
  add_decoding_faults(list);
  add_address_faults(list);
}

}  // namespace fp8check::gemm_fault
