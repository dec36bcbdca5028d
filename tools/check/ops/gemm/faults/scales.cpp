// Faults in reading and multiplying the scales.
#include "ops/gemm/faults/parts.h"

namespace fp8check::gemm_fault {
namespace {

void add_value_faults(FaultList& list) {
  const bool any = list.site.scales == ScaleKind::any;
  const auto add = [&](bool applies, FaultKind kind, Text id, Text description,
                       const GemmHooks::Step& change, Needs needs = 0) {
    list.add_misreading(
        &GemmHooks::scale, {applies, applies}, kind, id, description,
        [change](const Gemm& gemm, const Operand& operand, int64_t row, int64_t k) {
          return change(operand.scale(row, gemm.group_at(k)));
        },
        needs);
  };
  add(true, scale_ignored, "one", "the scales of {} count as 1", [](double) { return 1; });
  add(any, scale_rounded_late, "down", "the scales of {} are cut to powers of two",
      [](double s) { return with_bits(s, 1, true); });
  add(any, scale_rounded_late, "up", "the scales of {} are raised to powers of two",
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
    add(any, scale_precision, to.id, fmt::format("the scales of {{}} are {}", to.name), shortened,
        tested_if(to.tested, to.bits > 11 ? kCertainElements : 0));
    list.add(any, scale_precision, std::string("product-") + to.id,
             fmt::format("the product of two scales is {}", to.name), &GemmHooks::scale_product,
             shortened, tested_if(to.bits == 11 && !to.cut));
  }
  const auto in_f16 = [](double s) { return round_to(Dtype::f16, s); };
  add(any, scale_precision, "f16", "the scales of {} are rounded to f16", in_f16, kDiagnosisOnly);
  list.add(true, scale_precision, "product-f16", "the product of two scales is rounded to f16",
           &GemmHooks::scale_product, in_f16, tested_if(any));

  add(
      any, scale_sanitized, "sign", "the scales of {} lose their sign",
      [](double s) { return std::abs(s); }, kCertainElements);
  add(
      any, scale_sanitized, "zero", "a zero scale of {} counts as 1",
      [](double s) { return s == 0 ? 1 : s; }, tested_if(list.gemm.a.groups > 1, kCertainElements));
  add(
      any, scale_sanitized, "floor", "the scales of {} are at least 1e-12",
      [](double s) { return std::abs(s) < 1e-12 ? 1e-12F : s; }, kCertainElements);
  add(
      true, nan_dropped, "scales", "a NaN scale of {} counts as 1",
      [](double s) { return std::isnan(s) ? 1 : s; }, kCertainElements);
  add(
      !any, e8m0_end_codes, "scales",
      "in the scales of {}, byte 0 is read as zero and byte 255 as Inf",
      [](double s) { return s == 0x1p-127   ? 0
                            : std::isnan(s) ? INFINITY
                                            : s; }, kCertainElements);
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
  const auto add = [&](std::array<bool, 2> applies, FaultKind kind, Text id, Text description,
                       const ScaleAddress& address, Needs needs = 0) {
    list.add_misreading(
        &GemmHooks::scale, applies, kind, id, description,
        [address](const Gemm& gemm, const Operand& operand, int64_t row, int64_t k) {
          const int64_t count = std::ssize(operand.scales);
          const int64_t index = address({row / operand.rows_per_scale, gemm.group_at(k),
                                         count / operand.groups, operand.groups});
          return index < count ? operand.scales[index] : 0;
        },
        needs);
  };

  const std::array matrix{a_rows && groups > 1, b_rows && groups > 1};
  add(matrix, scale_layout, "as-transposed",
      "row-major scales of {} are read as if they were transposed",
      [](const Place& at) { return at.group * at.rows + at.row; });
  add(matrix, scale_layout, "untransposed",
      "transposed scales of {} are read as if they were row-major", [](const Place& at) {
        const int64_t stored = at.row * at.groups + at.group;
        return stored % at.rows * at.groups + stored / at.rows;
      });
  const Needs swizzled = tested_if(list.site.scales == ScaleKind::e8m0);
  add(matrix, scale_layout, "as-128x4", "the scales of {} lack the 128x4 interleave",
      in_128x4_tiles, swizzled);
  add(matrix, scale_layout, "from-128x4",
      "interleaved scales of {} are read as if they were row-major", from_128x4_tiles, swizzled);
  const bool k_tail = groups > 1 && site.k() % site.group != 0;
  add({a_rows && k_tail, b_rows && k_tail}, scale_layout, "stride",
      "the row stride of the scales of {} leaves out the last, partial block",
      [](const Place& at) { return at.row * (at.groups - 1) + at.group; });
  add({a_rows, b_rows}, scale_layout, "first-row", "every row of {} takes the first one's scales",
      [](const Place& at) { return at.group; });
  add(
      {a_rows, b_rows}, scale_layout, "last-rows",
      "the last rows of {} take the scales before theirs",
      [](const Place& at) { return std::min(at.row, at.rows - 2) * at.groups + at.group; },
      kCertainElements);
  const std::array along_k{groups > 1, groups > 1};
  add(along_k, scale_layout, "block-before", "each block of {} takes the scale of the block before",
      [](const Place& at) { return at.row * at.groups + std::max<int64_t>(at.group - 1, 0); });
  add(
      along_k, scale_layout, "first-block", "each block of {} takes the scale of the first",
      [](const Place& at) { return at.row * at.groups; }, kDiagnosisOnly);
  list.add(list.site.batched && (a_rows || b_rows), scale_layout, "first-matrix",
           "every matrix takes the first one's scales", &GemmHooks::first_scales, true,
           kCertainElements);

  add({k_tail, k_tail}, tail_scale, "before",
      "the last, partial block of {} takes the scale before",
      [](const Place& at) { return at.row * at.groups + std::min(at.group, at.groups - 2); });
  const bool partial = site.group <= kPromotion && site.k() % site.group != 0;
  list.add_misreading(
      &GemmHooks::scale, {partial, partial}, tail_scale, "none",
      "the last, partial block of {} gets no scale",
      [](const Gemm& gemm, const Operand& operand, int64_t row, int64_t k) {
        const int64_t group = gemm.group_at(k);
        return group + 1 == operand.groups ? 1 : operand.scale(row, group);
      },
      tested_if(groups > 1));
}

// The scale index moves with a tile, or starts again in each slice.
void add_index_faults(FaultList& list) {
  const Gemm& site = list.gemm;
  if (site.a.groups == 1) return;
  for (const int64_t tile : {32, 64, 128, 256}) {
    list.add(
        tile != site.group, scale_per_tile, fmt::to_string(tile),
        fmt::format("the scale index moves every {} of K", tile), &GemmHooks::runs,
        [tile](const Gemm& gemm) {
          std::vector<KRun> runs = slice_of(gemm, 0, gemm.k(), tile);
          for (KRun& run : runs) run.scale_at = run.begin / tile * gemm.group;
          return runs;
        },
        tested_if(tile == 32 || tile == 256));
  }
  for (const int64_t splits : {2, 3, 4, 8, 16}) {
    list.add(
        splits <= site.a.groups, splitk_scale_restart, fmt::to_string(splits),
        fmt::format("each of {} slices counts its scales from block 0", splits), &GemmHooks::runs,
        [splits](const Gemm& gemm) {
          const int64_t slice = ceil_div(gemm.a.groups, splits) * gemm.group;
          std::vector<KRun> runs = slice_of(gemm, 0, gemm.k());
          for (KRun& run : runs) run.scale_at %= slice;
          return runs;
        },
        tested_if(splits <= 3));
  }
  list.add(list.site.nan_padding, padding_consumed, "scales",
           "the zeros after K are multiplied by the scales' padding", &GemmHooks::total,
           [](double) { return NAN; });
}

}  // namespace

void add_scale_faults(FaultList& list) {
  if (list.site.scales == ScaleKind::none) return;
  add_value_faults(list);
  add_scale_address_faults(list);
  add_index_faults(list);
}

}  // namespace fp8check::gemm_fault
