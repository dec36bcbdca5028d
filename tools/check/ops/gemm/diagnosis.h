// Why a GEMM's output is wrong, and in which part of K.
#pragma once

#include "fp8check/report.h"
#include "ops/gemm/faults.h"
#include "ops/gemm/output.h"

namespace fp8check {

// One matrix of an output that has failed.
struct FailedMatrix {
  const GemmOutput& output;
  GemmSite site;
  const Gemm& first;  // of its batch
  // Whether the element at a row-major position is wrong, or in a group that is too noisy.
  std::function<bool(int64_t)> is_wrong;
  bool exact;  // whether every legal kernel gives the same bits
};

// How far a legal schedule may move an element of this value and GemmKernel::Element::size. It is
// no bound: it decides a name, and never a verdict.
double likely_noise(const FailedMatrix& failed, double value, double size);

// Finds the one part of K that explains the errors in this wrong element's row or column, if any.
void locate_in_k(const FailedMatrix& failed, int64_t index, Verdict& verdict);

// Tries each of gemm_faults() on a sample of the elements, and then looks for a part of K.
void diagnose_gemm(const Case& failed, Verdict& verdict);

}  // namespace fp8check
