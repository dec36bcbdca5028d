#include "judge/compare_rows.h"

namespace fp8check {

bool compare_equal_rows(Comparison& whole, std::span<const int64_t> rows,
                        std::span<const AllowedCodes> allowed) {
  const auto add = [&](int64_t row, Comparison& part) {
    int64_t index = row * std::ssize(allowed);
    for (const AllowedCodes& codes : allowed) part.add(index++, codes);
  };
  Comparison first = whole.part();
  add(rows.front(), first);
  for (const AllowedCodes& codes : allowed) first.note_limit(codes);
  for (const int64_t row : rows) {
    if (first.wrong() == 0 || row == rows.front()) {
      whole.merge(first);
      continue;
    }
    // Wrong elements are listed by their own indices.
    Comparison own = whole.part();
    add(row, own);
    whole.merge(own);
  }
  return first.wrong() == 0;
}

}  // namespace fp8check
