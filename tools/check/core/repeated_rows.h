// A large case is a small one whose rows repeat, so that judging it costs about as much as reading
// it. The judge is not told: it finds the repeats by comparing every byte.
#pragma once

#include <vector>

#include "fp8check/case.h"
#include "numerics/names.h"
#include "numerics/random.h"

namespace fp8check {

// How many of `rows` may differ, if each costs `length` elements and all together about `most`.
int64_t affordable_rows(int64_t rows, int64_t length, int64_t most);

// Gives those of the named tensors that the case has `rows` rows. Every stretch of them is the
// present ones, shuffled anew, so that no offset between rows goes unseen.
void repeat_rows(Case& made, const Names& names, int64_t rows, Random random);

// The rows of some contiguous tensors, sorted into sets that have the same bytes in all of them.
struct EqualRows {
  // The first tensor's first axis counts the rows. Each other has as many, whatever its shape.
  explicit EqualRows(const std::vector<Tensor>& tensors);

  std::vector<std::vector<int64_t>> sets;  // each in ascending order
  std::vector<int64_t> firsts;             // of each set
  std::vector<int64_t> set_of;             // each row
};

}  // namespace fp8check
