#include "run/repeated_calls.h"

#include <algorithm>
#include <set>

#include "core/contract.h"
#include "fast/memory.h"
#include "io/file.h"
#include "judge/comparison.h"
#include "run/buffers.h"
#include "run/verify.h"

namespace fp8check {
namespace {

bool same_bytes(const Tensor& first, const Tensor& second) {
  const auto bytes = std::ssize(bytes_of(first));
  return bytes == std::ssize(bytes_of(second)) && fast::equal(first.data(), second.data(), bytes);
}

// Whether the worst elements all hold what they held after the call before, and by no accident.
bool looks_stale(const Verdict& verdict, const Case& judged, const Case& before) {
  constexpr size_t kLeastDistinct = 3;
  std::set<uint64_t> codes;
  for (const WrongElement& wrong : verdict.worst) {
    const auto old = before.tensors.find(wrong.tensor);
    if (old == before.tensors.end() || wrong.index.size() != old->second.shape().size())
      return false;
    int64_t position = 0;
    for (size_t axis = 0; axis < wrong.index.size(); ++axis) {
      position = position * old->second.shape()[axis] + wrong.index[axis];
    }
    const Tensor& now = judged.tensors.at(wrong.tensor);
    if (position >= now.size() || old->second.code(position) != now.code(position)) return false;
    codes.insert(now.code(position));
  }
  return codes.size() >= kLeastDistinct;
}

}  // namespace

bool same_outputs(const Case& first, const Case& second) {
  return std::ranges::all_of(first.tensors, [&](const auto& entry) {
    return !is_output(entry.first) || same_bytes(entry.second, second.tensors.at(entry.first));
  });
}

Case without_padding(Case judged) {
  find_operation(judged.kernel).reset_padding(judged);
  return judged;
}

Differences::Differences(const Case& with_nan, const Case& with_finite) {
  for (const auto& [name, one] : with_nan.tensors) {
    const Tensor& other = with_finite.tensors.at(name);
    if (!is_output(name) || same_bytes(one, other)) continue;
    const uint64_t each_byte = 0x0101010101010101 >> (64 - 8 * size_of(one.dtype()));
    for (int64_t i = 0; i < one.size(); ++i) {
      if (one.code(i) == other.code(i)) continue;
      if (one.code(i) == each_byte * poison_of(one.dtype(), false) &&
          other.code(i) == each_byte * poison_of(one.dtype(), true)) {
        ++unwritten;
      } else if (ulp_distance(one.dtype(), one.code(i), other.code(i)) > 0) {
        ++changed;
      }
      if (first.empty() && unwritten + changed > 0) {
        first = name + to_string(index_in(one.shape(), i));
      }
    }
  }
}

// A kernel with no state can give the same wrong values twice too, so this confirms nothing.
Verdict verify_after(const Case& judged, const Case& before) {
  Verdict verdict = verify(judged);
  if (verdict.confirmed.empty() && looks_stale(verdict, judged, before)) {
    add_fault(verdict, FaultKind::flaky_tile,
              "the wrong elements hold the results of the call before, which had other data");
  }
  return verdict;
}

}  // namespace fp8check
