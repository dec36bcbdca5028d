// Faults in reading the operands' codes.
#include "faults/mutant.h"
#include "ops/gemm/faults/parts.h"

namespace fp8check::gemm_fault {
namespace {

// A code's value, as a kernel decodes it.
using Decoder = double (*)(Dtype dtype, uint64_t code, double value);

double flushed(Dtype dtype, uint64_t /*code*/, double value) {
  return std::abs(value) < pow2(format_of(dtype).min_exponent()) ? 0 : value;
}

double as_normal(Dtype dtype, uint64_t code, double /*value*/) {
  const Format& format = format_of(dtype);
  const uint64_t magnitude = code & (format.sign_bit() - 1);
  const uint64_t one = uint64_t{1} << format.fraction_bits;
  const int exponent = static_cast<int>(magnitude / one) - format.bias - format.fraction_bits;
  return (code == magnitude ? 1 : -1) * static_cast<double>(one + magnitude % one) * pow2(exponent);
}

double as_sibling(Dtype dtype, uint64_t code, double /*value*/) {
  return decode(sibling_of(dtype), code);
}

void add_decoding_faults(FaultList& list) {
  const Dtype a = list.gemm.a.codes.dtype();
  const auto add = [&](bool applies, const char* kind, const char* how, Decoder decoder,
                       Use use = Use::anywhere) {
    list.add_misreading(
        &GemmHooks::code, {applies, applies}, kind, how,
        [decoder](const Gemm& gemm, const Operand& operand, int64_t row, int64_t k) {
          const int64_t index = row * gemm.k() + k;
          return decoder(operand.codes.dtype(), operand.codes.code(index),
                         code_value(operand, index));
        },
        use);
  };
  const bool fp8 = is_fp8(a);
  const bool floats = !is_integer(a);
  const bool e4m3fn = a == Dtype::e4m3fn && list.gemm.b.codes.dtype() == a;
  add(floats, "flush-subnormal", "subnormals of {} are read as zero", flushed);
  add(fp8, "decode-as-normal", "every code of {} is read as a normal number", as_normal);
  add(fp8, "decode-as-normal", "the subnormals of {} get a hidden 1",
      [](Dtype dtype, uint64_t code, double value) {
        return value != 0 && flushed(dtype, code, value) == 0 ? as_normal(dtype, code, value)
                                                              : value;
      });
  add(
      e4m3fn, "decode-as-normal", "NaN in {} is read as 480",
      [](Dtype dtype, uint64_t code, double value) {
        return std::isnan(value) ? as_normal(dtype, code, value) : value;
      },
      Use::whole);
  add(fp8, "fn-fnuz-swap", "the codes of {} are read in the sibling format", as_sibling);
  add(
      e4m3fn, "fn-fnuz-swap", "-0 in {} is read as NaN",
      [](Dtype, uint64_t code, double value) { return code == 0x80 ? NAN : value; }, Use::whole);
  add(e4m3fn, "fn-fnuz-swap", "the codes of {} are clamped to 240",
      [](Dtype, uint64_t, double value) { return std::clamp(value, -240.0, 240.0); });
  add(
      floats, "nan-dropped", "NaN in {} is read as zero",
      [](Dtype, uint64_t, double value) { return std::isnan(value) ? 0 : value; }, Use::whole);
  add(floats, "operand-rounded", "the codes of {} lose their last bit",
      [](Dtype dtype, uint64_t code, double value) {
        return std::isfinite(value) ? decode(dtype, code & ~uint64_t{1}) : value;
      });
  add(a == Dtype::f16, "operand-rounded", "the codes of {} are rounded to bf16",
      [](Dtype, uint64_t, double value) { return round_to(Dtype::bf16, value); });
  add(
      !floats, "operand-rounded", "-128 in {} is read as -127",
      [](Dtype, uint64_t, double value) { return std::max(value, -127.0); }, Use::whole);

  for (const Dtype narrow : {Dtype::bf16, Dtype::f16}) {
    list.add(list.site.scales == ScaleKind::any, "skip-intermediate-round",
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
  const auto add = [&](std::array<bool, 2> applies, const char* how, Address address) {
    list.add_misreading(
        &GemmHooks::code, applies, "operand-layout", how,
        [address](const Gemm& gemm, const Operand& operand, int64_t row, int64_t k) {
          return code_value(operand, address(row, k, gemm.k()));
        });
  };
  add({site.k() > 1, false}, "neighbours along K change places in {}", with_k_swapped<1>);
  add({false, site.k() > 16}, "the halves of each 32 of K change places in {}", with_k_swapped<16>);
  const bool tiles = site.n() % 16 == 0 && site.k() % 32 == 0;
  add({false, tiles}, "{} is read as if it were preshuffled", in_16x16_tiles);
  add({false, tiles}, "a preshuffled {} is read as if it were not", from_16x16_tiles);

  for (const size_t side : {0, 1}) {
    const int64_t last = (side == 0 ? site.m() : site.n()) - 1;
    const auto clamped = [last](int64_t row) { return std::min(row, last - 1); };
    list.add(
        last > 0, "edge-misplaced",
        fmt::format("the last {} repeats the one before", side == 0 ? "row" : "column"),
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
        Use::whole);
  }
}

}  // namespace

void add_code_faults(FaultList& list) {
  add_decoding_faults(list);
  add_address_faults(list);
}

}  // namespace fp8check::gemm_fault
