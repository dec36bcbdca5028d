// Faults in reading the operands' codes and scales.
#include "faults/cast_faults.h"
#include "ops/gemm/faults/parts.h"

namespace fp8check::gemm_fault {
namespace {

// The same misreading of each operand that it `applies` to, and of both. "{}" in the description
// names them.
void add_misreading(FaultList& list, std::array<GemmHooks::Reader, 2> GemmHooks::*what,
                    std::array<bool, 2> applies, const FaultInfo& fault,
                    const GemmHooks::Reader& read) {
  constexpr std::array kSides{"'a'", "'b'", "both operands"};
  constexpr std::array kIds{".a", ".b", ".both"};
  for (size_t side = 0; side < kSides.size(); ++side) {
    FaultInfo own = fault;
    own.id += kIds[side];
    own.description = fmt::format(fmt::runtime(fault.description), kSides[side]);
    own.needs = tested_if(side < 2, fault.needs) | (side != 1 ? kInputA : 0);
    list.add(side < 2 ? applies[side] : applies[0] && applies[1], own, [=](GemmKernel& kernel) {
      if (side != 1) (kernel.hooks.*what)[0] = read;
      if (side != 0) (kernel.hooks.*what)[1] = read;
    });
  }
}

using At = const OperandElement&;

void add_decoding_faults(FaultList& list) {
  const Dtype a = list.gemm.a.codes.dtype();
  const auto add = [&](bool applies, const FaultInfo& fault, const GemmHooks::Reader& read) {
    add_misreading(list, &GemmHooks::code, {applies, applies}, fault, read);
  };
  const bool fp8 = is_fp8(a);
  const bool floats = !is_integer(a);
  const bool e4m3fn = a == Dtype::e4m3fn && list.gemm.b.codes.dtype() == a;
  add(floats, {flush_subnormal, "codes", "subnormals of {} are read as zero"},
      [](At at) { return flushed(at.dtype(), at.value()); });
  add(fp8, {decode_as_normal, "all", "every code of {} is read as a normal number"},
      [](At at) { return as_normal(at.dtype(), at.code()); });
  add(fp8, {decode_as_normal, "subnormals", "the subnormals of {} get a hidden 1"}, [](At at) {
    const bool subnormal = at.value() != 0 && flushed(at.dtype(), at.value()) == 0;
    return subnormal ? as_normal(at.dtype(), at.code()) : at.value();
  });
  add(e4m3fn, {decode_as_normal, "nan", "NaN in {} is read as 480", kCertainElements},
      [](At at) { return std::isnan(at.value()) ? as_normal(at.dtype(), at.code()) : at.value(); });
  add(fp8, {fn_fnuz_swap, "codes", "the codes of {} are read as the wrong one of fn and fnuz"},
      [](At at) { return decode(sibling_of(at.dtype()), at.code()); });
  add(e4m3fn, {fn_fnuz_swap, "zero", "-0 in {} is read as NaN", kCertainElements},
      [](At at) { return at.code() == 0x80 ? NAN : at.value(); });
  add(e4m3fn, {fn_fnuz_swap, "clamp", "the codes of {} are clamped to 240"},
      [](At at) { return std::clamp(at.value(), -240.0, 240.0); });
  add(floats, {nan_dropped, "codes", "NaN in {} is read as zero", kCertainElements},
      [](At at) { return std::isnan(at.value()) ? 0 : at.value(); });
  add(floats, {operand_rounded, "last-bit", "the codes of {} lose their last bit"}, [](At at) {
    return std::isfinite(at.value()) ? decode(at.dtype(), at.code() & ~uint64_t{1}) : at.value();
  });
  add(a == Dtype::f16, {operand_rounded, "bf16", "the codes of {} are rounded to bf16"},
      [](At at) { return round_to(Dtype::bf16, at.value()); });
  add(!floats, {operand_rounded, "int8", "-128 in {} is read as -127", kCertainElements},
      [](At at) { return std::max(at.value(), -127.0); });

  for (const Dtype narrow : {Dtype::bf16, Dtype::f16}) {
    list.add(list.site.scales == ScaleKind::any,
             {skip_intermediate_round, fmt::format("operands-{}", name_of(narrow)),
              fmt::format("the operands are dequantized to {}", name_of(narrow))},
             [narrow](GemmKernel& kernel) {
               kernel.hooks.code.fill([narrow](At at) {
                 return round_to(narrow, static_cast<float>(at.value() * at.scale()));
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

// A square operand has the right shape either way round, and so have its scales if they are square.
void add_transposition_faults(FaultList& list) {
  const Gemm& site = list.gemm;
  for (const size_t side : {1, 0}) {
    const Operand& operand = side == 0 ? site.a : site.b;
    if (operand.codes.shape()[0] != site.k() || site.k() == 1) continue;
    const bool square_scales = operand.groups > 1 && operand.rows_per_scale == site.group;
    for (const bool with_scales : {false, true}) {
      const char* const name = side == 0 ? "a" : "b";
      list.add(
          !with_scales || square_scales,
          {operand_layout, fmt::format("transposed.{}{}", name, with_scales ? "-and-scales" : ""),
           fmt::format("'{}' {} transposed: it must be given as {}", name,
                       with_scales ? "and its scales are" : "is", side == 0 ? "[M,K]" : "[N,K]"),
           side == 0 ? kInputA : 0},
          [=](GemmKernel& kernel) {
            const auto mirrored = [](At at) {
              return OperandElement{at.gemm, at.operand, at.k, at.row};
            };
            kernel.hooks.code[side] = [=](At at) { return mirrored(at).value(); };
            if (with_scales) kernel.hooks.scale[side] = [=](At at) { return mirrored(at).scale(); };
          });
    }
  }
}

void add_code_address_faults(FaultList& list) {
  const Gemm& site = list.gemm;
  const auto add = [&](std::array<bool, 2> applies, const char* id, const char* description,
                       Address address) {
    add_misreading(
        list, &GemmHooks::code, applies, {operand_layout, id, description},
        [address](At at) { return code_value(at.operand, address(at.row, at.k, at.gemm.k())); });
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
    const auto clamped = [last](At at) {
      return OperandElement{at.gemm, at.operand, std::min(at.row, last - 1), at.k};
    };
    list.add(last > 0,
             {edge_misplaced, what, fmt::format("the last {} repeats the one before", what),
              kCertainElements},
             [=](GemmKernel& kernel) {
               kernel.hooks.code[side] = [=](At at) { return clamped(at).value(); };
               kernel.hooks.scale[side] = [=](At at) { return clamped(at).scale(); };
             });
  }
}

void add_scale_value_faults(FaultList& list) {
  const bool any = list.site.scales == ScaleKind::any;
  const auto add = [&](bool applies, const FaultInfo& fault, const GemmHooks::Step& change) {
    add_misreading(list, &GemmHooks::scale, {applies, applies}, fault,
                   [change](At at) { return change(at.scale()); });
  };
  add(true, {scale_ignored, "one", "the scales of {} count as 1"}, [](double) { return 1; });
  add(any, {scale_rounded_late, "down", "the scales of {} are cut to powers of two"},
      [](double s) { return with_bits(s, 1, true); });
  add(any, {scale_rounded_late, "up", "the scales of {} are raised to powers of two"},
      [](double s) { return with_bits(s, 1, true) * (with_bits(s, 1, true) == s ? 1 : 2); });

  struct Precision {
    const char *id, *name;
    int bits;
    bool cut, tested;
  };
  for (const Precision& to : {Precision{"bf16", "rounded to bf16", 8, false, true},
                              {"cut-8", "cut to bf16", 8, true, false},
                              {"11-bits", "rounded to 11 bits", 11, false, false},
                              {"cut-11", "cut to 11 bits", 11, true, true},
                              {"cut-23", "cut to 23 bits", 23, true, true}}) {
    const auto shortened = [to](double s) { return with_bits(s, to.bits, to.cut); };
    add(any,
        {scale_precision, to.id, fmt::format("the scales of {{}} are {}", to.name),
         tested_if(to.tested, to.bits > 11 ? kCertainElements : 0)},
        shortened);
    list.add(any,
             {scale_precision, std::string("product-") + to.id,
              fmt::format("the product of two scales is {}", to.name),
              tested_if(to.bits == 11 && !to.cut)},
             &GemmHooks::scale_product, shortened);
  }
  const auto in_f16 = [](double s) { return round_to(Dtype::f16, s); };
  add(any, {scale_precision, "f16", "the scales of {} are rounded to f16", kDiagnosisOnly}, in_f16);
  list.add(true,
           {scale_precision, "product-f16", "the product of two scales is rounded to f16",
            tested_if(any)},
           &GemmHooks::scale_product, in_f16);

  add(any, {scale_sanitized, "sign", "the scales of {} lose their sign", kCertainElements},
      [](double s) { return std::abs(s); });
  add(any,
      {scale_sanitized, "zero", "a zero scale of {} counts as 1",
       tested_if(list.gemm.a.groups > 1, kCertainElements)},
      [](double s) { return s == 0 ? 1 : s; });
  add(any, {scale_sanitized, "floor", "the scales of {} are at least 1e-12", kCertainElements},
      [](double s) { return std::abs(s) < 1e-12 ? 1e-12F : s; });
  add(any, {scale_sanitized, "tiny", "the scales of {} are at least 1e-30", kCertainElements},
      [](double s) { return s > 0 && s < 1e-30 ? 1e-30F : s; });
  add(any, {scale_sanitized, "huge", "the scales of {} are at most 1e30", kCertainElements},
      [](double s) { return s > 1e30 && std::isfinite(s) ? 1e30F : s; });
  add(true, {nan_dropped, "scales", "a NaN scale of {} counts as 1", kCertainElements},
      [](double s) { return std::isnan(s) ? 1 : s; });
  add(!any,
      {e8m0_end_codes, "scales", "in the scales of {}, byte 0 is read as zero and byte 255 as Inf",
       kCertainElements},
      [](double s) -> double {
        if (s == 0x1p-127) return 0;
        return std::isnan(s) ? INFINITY : s;
      });
}

// A scale's place in an operand's matrix of scales.
struct Place {
  int64_t row, group, rows, groups;
};

// The row-major position of the scale that a kernel takes for it; beyond the end for padding.
using ScaleAddress = std::function<int64_t(const Place&)>;

int64_t in_128x4_tiles(const Place& at) {
  return (at.row / 128 * ceil_div(at.groups, 4) + at.group / 4) * 512 + at.row % 32 * 16 +
         at.row % 128 / 32 * 4 + at.group % 4;
}

// What lies there in the bytes of scales that are stored in such tiles.
int64_t from_128x4_tiles(const Place& at) {
  const int64_t across = ceil_div(at.groups, 4);
  const int64_t byte = at.row * across * 4 + at.group;
  const int64_t row = byte / 512 / across * 128 + byte % 16 / 4 * 32 + byte % 512 / 16;
  const int64_t group = byte / 512 % across * 4 + byte % 4;
  return group < at.groups ? row * at.groups + group : at.rows * at.groups;
}

void add_scale_address_faults(FaultList& list) {
  const Gemm& site = list.gemm;
  const int64_t groups = site.a.groups;
  const bool a_rows = std::ssize(site.a.scales) > groups;
  const bool b_rows = std::ssize(site.b.scales) > groups;
  const auto add = [&](std::array<bool, 2> applies, const FaultInfo& fault,
                       const ScaleAddress& address) {
    add_misreading(list, &GemmHooks::scale, applies, fault, [address](At at) {
      const Operand& operand = at.operand;
      const int64_t count = std::ssize(operand.scales);
      const int64_t index = address({at.row / operand.rows_per_scale, at.gemm.group_at(at.k),
                                     count / operand.groups, operand.groups});
      return index < count ? operand.scales[index] : 0;
    });
  };

  const std::array matrix{a_rows && groups > 1, b_rows && groups > 1};
  add(matrix,
      {scale_layout, "as-transposed", "row-major scales of {} are read as if they were transposed"},
      [](const Place& at) { return at.group * at.rows + at.row; });
  add(matrix,
      {scale_layout, "untransposed", "transposed scales of {} are read as if they were row-major"},
      [](const Place& at) {
        const int64_t stored = at.row * at.groups + at.group;
        return stored % at.rows * at.groups + stored / at.rows;
      });
  const Needs swizzled = tested_if(list.site.scales == ScaleKind::e8m0);
  add(matrix, {scale_layout, "as-128x4", "the scales of {} lack the 128x4 interleave", swizzled},
      in_128x4_tiles);
  add(matrix,
      {scale_layout, "from-128x4", "interleaved scales of {} are read as if they were row-major",
       swizzled},
      from_128x4_tiles);
  const bool k_tail = groups > 1 && site.k() % site.group != 0;
  add({a_rows && k_tail, b_rows && k_tail},
      {scale_layout, "stride",
       "the row stride of the scales of {} leaves out the last, partial block"},
      [](const Place& at) { return at.row * (at.groups - 1) + at.group; });
  add({a_rows, b_rows}, {scale_layout, "first-row", "every row of {} takes the first one's scales"},
      [](const Place& at) { return at.group; });
  add({a_rows, b_rows},
      {scale_layout, "last-rows", "the last rows of {} take the scales before theirs",
       kCertainElements},
      [](const Place& at) { return std::min(at.row, at.rows - 2) * at.groups + at.group; });
  add_misreading(list, &GemmHooks::scale, {a_rows && site.a.rows_per_scale > 1, false},
                 {scale_layout, "block-edge", "each block of rows of {} starts one row late",
                  kCertainElements},
                 [](At at) {
                   return at.operand.scale(std::max<int64_t>(at.row - 1, 0),
                                           at.gemm.group_at(at.k));
                 });
  const std::array along_k{groups > 1, groups > 1};
  add(along_k,
      {scale_layout, "block-before", "each block of {} takes the scale of the block before"},
      [](const Place& at) { return at.row * at.groups + std::max<int64_t>(at.group - 1, 0); });
  add(along_k,
      {scale_layout, "first-block", "each block of {} takes the scale of the first",
       kDiagnosisOnly},
      [](const Place& at) { return at.row * at.groups; });
  list.add(
      list.site.batched && (a_rows || b_rows),
      {scale_layout, "first-matrix", "every matrix takes the first one's scales", kCertainElements},
      &GemmHooks::first_scales, true);

  add({k_tail, k_tail},
      {tail_scale, "before", "the last, partial block of {} takes the scale before"},
      [](const Place& at) { return at.row * at.groups + std::min(at.group, at.groups - 2); });
  const bool partial = site.group <= kPromotion && site.k() % site.group != 0;
  add_misreading(
      list, &GemmHooks::scale, {partial, partial},
      {tail_scale, "none", "the last, partial block of {} gets no scale", tested_if(groups > 1)},
      [](At at) { return at.gemm.group_at(at.k) + 1 == at.operand.groups ? 1 : at.scale(); });
}

// The scale index moves with a tile, or starts again in each slice.
void add_index_faults(FaultList& list) {
  const Gemm& site = list.gemm;
  if (site.a.groups == 1) return;
  for (const int64_t tile : {32, 64, 128, 256}) {
    list.add(tile != site.group,
             {scale_per_tile, fmt::to_string(tile),
              fmt::format("the scale index moves every {} of K", tile),
              tested_if(tile == 32 || tile == 256)},
             &GemmHooks::runs, [tile](const Gemm& gemm) {
               std::vector<KRun> runs = slice_of(gemm, 0, gemm.k(), tile);
               for (KRun& run : runs) run.scale_at = run.begin / tile * gemm.group;
               return runs;
             });
  }
  for (const int64_t splits : {2, 3, 4, 8, 16}) {
    list.add(splits <= site.a.groups,
             {splitk_scale_restart, fmt::to_string(splits),
              fmt::format("each of {} split-K slices counts its scales from block 0", splits),
              tested_if(splits <= 3)},
             &GemmHooks::runs, [splits](const Gemm& gemm) {
               const int64_t slice = ceil_div(gemm.a.groups, splits) * gemm.group;
               std::vector<KRun> runs = slice_of(gemm, 0, gemm.k());
               for (KRun& run : runs) run.scale_at %= slice;
               return runs;
             });
  }
  list.add(list.site.nan_padding,
           {padding_consumed, "scales", "the zeros after K are multiplied by the scales' padding"},
           &GemmHooks::total, [](double) { return NAN; });
}

}  // namespace

void add_code_faults(FaultList& list) {
  add_decoding_faults(list);
  add_code_address_faults(list);
  add_transposition_faults(list);
}

void add_scale_faults(FaultList& list) {
  if (list.site.scales == ScaleKind::none) return;
  add_scale_value_faults(list);
  add_scale_address_faults(list);
  add_index_faults(list);
}

}  // namespace fp8check::gemm_fault
