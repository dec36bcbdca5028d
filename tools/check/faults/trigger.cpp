#include "faults/trigger.h"

#include <fmt/format.h>

#include <algorithm>

#include "core/contract.h"
#include "gemm/gemm.h"

namespace fp8check {
namespace {

void advance(Shape& index, const Shape& shape) {
  for (size_t axis = shape.size(); axis-- > 0;) {
    if (++index[axis] < shape[axis]) return;
    index[axis] = 0;
  }
}

const Shape& shape_of_out(const Case& filled) {
  return filled.tensors.lower_bound("out")->second.shape();
}

}  // namespace

Trigger Trigger::range(const std::string& dimension, int64_t least, int64_t most) {
  return {fmt::format("{}={}..{}", dimension, least, most == INT32_MAX ? "" : fmt::to_string(most)),
          fmt::format("only for {} from {} to {}", dimension, least, most), 0,
          [](const auto&...) { return true; },
          [=](const Case& blank) {
            const Operation& operation = find_operation(blank.kernel);
            const Names all = operation.dimensions();
            const size_t after = all.size() - find_name("dimension", dimension, all);
            const Shape lengths = operation.lengths(blank);
            const int64_t length = after <= lengths.size() ? lengths[lengths.size() - after] : 1;
            return least <= length && length <= most;
          }};
}

Trigger Trigger::tile(int64_t rows, int64_t columns, int64_t tile_row, int64_t tile_column) {
  return {fmt::format("tile={},{}", tile_row, tile_column),
          fmt::format("only in tile ({}, {}) of {}x{}", tile_row, tile_column, rows, columns),
          kCertainElements | kOtherOutputs,
          [=](const Case& filled, const std::string& output, const Shape& index) {
            const auto within = [&](size_t from_end, int64_t size, int64_t tile) {
              if (from_end > index.size()) return true;
              const size_t axis = index.size() - from_end;
              const int64_t tiles = ceil_div(shape_of_out(filled)[axis], size);
              return index[axis] / size == (tile < 0 ? tiles + tile : tile);
            };
            return output == "out" && within(1, columns, tile_column) && within(2, rows, tile_row);
          }};
}

Trigger Trigger::slice(const std::string& what, size_t axis, int64_t first, int64_t last) {
  return {fmt::format("{}={}", what, first),
          first == last ? fmt::format("only in {} {}", what, first)
                        : fmt::format("only in {} {} to {}", what, first, last),
          kCertainElements,
          [=](const Case&, const std::string&, const Shape& index) {
            return axis < index.size() && first <= index[axis] && index[axis] <= last;
          },
          [=](const Case& blank) {
            const Shape& shape = shape_of_out(blank);
            return axis < shape.size() && first < shape[axis];
          }};
}

Trigger Trigger::hiding(Needs more) const {
  Trigger narrower = *this;
  narrower.hides |= more;
  return narrower;
}

RunKernel Trigger::choosing(RunKernel wrong, RunKernel right) const {
  return [*this, wrong = std::move(wrong), right = std::move(right)](Case& filled) {
    if (!may_be_on(filled)) return right(filled);
    Case faulty = with_blank_outputs(filled);
    wrong(faulty);
    right(filled);
    for (auto& [name, output] : filled.tensors) {
      if (!is_output(name)) continue;
      const Tensor& other = faulty.tensors.at(name);
      Shape index(output.shape().size());
      for (int64_t i = 0; i < output.size(); ++i, advance(index, output.shape())) {
        if (output.code(i) != other.code(i) && is_on(filled, name, index)) {
          output.set_code(i, other.code(i));
        }
      }
    }
  };
}

}  // namespace fp8check
