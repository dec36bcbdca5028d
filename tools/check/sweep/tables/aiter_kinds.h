// Which of aiter's operations a CSV is for. Their tables have much the same columns, so one that is
// not known for certain must not be taken for its neighbour.
#pragma once

#include "sweep/tables/readers.h"

namespace fp8check::tables {

// Such as "a8w8_blockscale", "bf16_batched" or "fmoe". For a GEMM that fp8check lacks, it is the
// word that tells it apart, such as "a6w6" or "group32". `known` are the columns that are read.
std::string kind_of_table(const Source& source, const Csv& csv, const Names& known);

// What makes a table of experts another than the one that fused_moe reads; empty if nothing does.
std::string variant_of_experts(const Source& source, const Csv& csv);

// The word in a file's or a kernel's name for other operands than 8 or 16 bits with f32 scales,
// such as "a4w4" or "mxfp8"; empty if it has none.
std::string other_format_in(const std::string& name);

}  // namespace fp8check::tables
