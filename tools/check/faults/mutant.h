// What the wrong and right kernels of every operation share.
#pragma once

#include "core/contract.h"
#include "core/operation.h"
#include "fp8check/check.h"

namespace fp8check {

// A kernel on the CPU, for the self-test: wrong in one way, or right in a way of its own.
struct Specimen {
  std::string fault;  // its kind, as docs/faults.md names it; empty if the kernel is right
  std::string how;    // a few words that tell it from its siblings, such as "tail of 32, M < 16"
  Request request;    // what it is tested with: the kernel, arch and keys, and any shapes or limits
  std::function<void(Case&)> run;  // fills in the outputs, which exist and are zero
};

// The ways in which a family of operations goes wrong.
struct FaultModel {
  // Every kind of fault that can arise in this operation, everywhere and in triggered forms.
  std::vector<Specimen> (*mutants)(const Operation&);
  // A right kernel with a random arch, contract, schedule and small shape.
  Specimen (*legal_kernel)(const Operation&, Random);
  // Adds to the `diagnosis`, `confirmed` and `notes` of a failure. Its maps still have one cell for
  // each element. `where` takes what they cannot show, such as a block of K or a page.
  void (*diagnose)(const Case& failed, Verdict&);
};

inline Request request_of(const std::string& kernel, const std::string& arch, const Names& shapes,
                          const Keys& keys) {
  return {kernel, arch, shapes, keys, Level::quick, 1, {}, {}};
}

}  // namespace fp8check
