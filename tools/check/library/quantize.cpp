// quantize() and dequantize() of fp8check/numerics.h.
#include <fmt/format.h>

#include <array>

#include "core/contract.h"
#include "core/recipe_keys.h"
#include "core/tensors.h"
#include "fast/memory.h"
#include "fast/vectorised.h"
#include "fp8check/check.h"
#include "library/arguments.h"

namespace fp8check::numerics {
namespace {

constexpr std::array kGranularities{"tensor", "token", "group", "block", "mx"};

// How scales cover a tensor. It is taken as a stack of matrices, of which only blocks need several.
struct Coverage {
  Coverage(const Shape& shape, Granularity by, std::optional<int64_t> size)
      : name(kGranularities.at(static_cast<size_t>(by))), scales(shape) {
    const bool has_size = by == Granularity::group || by == Granularity::block;
    const size_t least_axes = by == Granularity::tensor ? 0 : by == Granularity::block ? 2 : 1;
    if (shape.size() < least_axes) {
      throw Error(fmt::format("scales by {} need a {}, but the tensor has the shape {}", name,
                              least_axes == 2 ? "matrix" : "row", to_string(shape)));
    }
    if (size && !has_size && (by != Granularity::mx || *size != kMxBlock)) {
      throw Error(
          fmt::format("size={} is for groups and blocks, not for scales by {}", *size, name));
    }
    if (size && (*size < 1 || *size > INT32_MAX)) {
      throw Error(fmt::format("size={} must be positive, and under 2^31", *size));
    }
    const auto axes = static_cast<int64_t>(shape.size());
    const auto product = [&](int64_t end) {
      return elements_in({shape.begin(), shape.begin() + end});
    };
    columns = axes == 0 ? 1 : shape.back();
    rows = by == Granularity::block ? shape[axes - 2] : product(std::max<int64_t>(axes - 1, 0));
    matrices = by == Granularity::block ? product(axes - 2) : 1;
    width = has_size ? size.value_or(128) : by == Granularity::mx ? kMxBlock : kAll;
    height = by == Granularity::block ? width : by == Granularity::tensor ? kAll : 1;
    if (by == Granularity::tensor) scales = {1};
    scales.back() = width == kAll ? 1 : ceil_div(columns, width);
    if (by == Granularity::block) scales[axes - 2] = ceil_div(rows, height);
  }

  // Calls visit(the index of an element, a count, the index of their scale) to cover a row of the
  // stack.
  template <class Visit>
  void for_each_scale(int64_t row, const Visit& visit) const {
    int64_t scale = (row / rows * ceil_div(rows, height) + row % rows / height) * scales.back();
    for (int64_t column = 0; column < columns; column += width) {
      visit(column, std::min(width, columns - column), scale++);
    }
  }

  static constexpr int64_t kAll = int64_t{1} << 41;
  const char* name;
  Shape scales;
  int64_t matrices, rows, columns;
  int64_t height, width;  // under one scale
};

Case quantizer_case(const Coverage& coverage, Granularity by, const QuantizeOptions& options) {
  Case made{"", fmt::format("quant-{}", coverage.name), "cpu", options.parameters, {}, {}};
  for (const auto& parameter : options.parameters) {
    static const Names valid = names_in(with_recipe_keys(RecipeUse::quantizer, {{"scale_ub", {}}}));
    find_name("recipe parameter", parameter.first, valid);
  }
  if (!is_fp8(options.dtype)) {
    throw Error(
        fmt::format("quantize gives FP8 codes, and {} is no FP8 format", name_of(options.dtype)));
  }
  made.keys["out_dtype"] = name_of(options.dtype);
  if (by == Granularity::group || by == Granularity::block) {
    made.keys["group"] = std::to_string(coverage.width);
  }
  if (!options.recipe.empty()) {
    made.keys["recipe"] = options.recipe;
    // The recipe's arithmetic is wanted, and not its kernel's limits on shapes.
    made.keys.try_emplace("partial_groups", "true");
  }
  if (options.scale_dtype.value_or(Dtype::f32) != Dtype::f32 &&
      options.scale_dtype != Dtype::e8m0) {
    throw Error("scale_dtype must be f32 or e8m0");
  }
  if (options.scale_dtype) made.keys["out_scale_dtype"] = name_of(*options.scale_dtype);
  if (options.scale) {
    if (by != Granularity::tensor || options.scale->size() != 1) {
      throw Error("a static scale is one number for the whole tensor: quantize by tensor");
    }
    made.tensors["scale"] = cast(*options.scale, Dtype::f32, Overflow::ieee).view(Dtype::f32, {1});
  }
  return made;
}

// Matrices of one size, one after the other.
Tensor stacked(const std::vector<Tensor>& matrices, Dtype dtype, const Shape& shape) {
  if (matrices.size() == 1) return matrices.front().view(dtype, shape);
  Tensor stack(dtype, shape);
  for (int64_t i = 0; i < std::ssize(matrices); ++i) {
    const int64_t bytes = matrices[i].size() * size_of(dtype);
    fast::copy(matrices[i].data(), bytes, stack.data() + i * bytes);
  }
  return stack;
}

template <class Number>
Tensor products_of(const Tensor& codes, const Tensor& scales, const Coverage& coverage,
                   Dtype dtype) {
  const Tensor factors = cast(scales, dtype, Overflow::ieee);
  Tensor values = cast(codes, dtype, Overflow::ieee);
  if (values.size() == 0) return values;
  const auto* scale_at = reinterpret_cast<const Number*>(factors.data());
  const auto scale_rows = [&](int64_t first, int64_t end) {
    for (int64_t row = first; row < end; ++row) {
      Number* const x = reinterpret_cast<Number*>(values.data()) + row * coverage.columns;
      coverage.for_each_scale(row, [&](int64_t column, int64_t count, int64_t index) {
        const Number scale = scale_at[index];
        fast::for_each_index(count, [=](int64_t i) { x[column + i] *= scale; });
      });
    }
  };
  fast::for_each_band(coverage.matrices * coverage.rows, coverage.columns * sizeof(Number),
                      scale_rows);
  return values;
}

}  // namespace

Quantized quantize(const Tensor& x, Granularity by, const QuantizeOptions& options) {
  const Coverage coverage(x.shape(), by, options.size);
  Case inputs = quantizer_case(coverage, by, options);
  const bool is_taken = is_half(x.dtype()) || x.dtype() == Dtype::f32;
  const Tensor values = is_taken ? x.contiguous() : cast(x, Dtype::f32, Overflow::ieee);
  // An empty stack is taken as one empty matrix, which still has its options checked.
  const bool is_empty_stack = by == Granularity::block && x.size() == 0;
  const Tensor stack = values.view(
      values.dtype(),
      is_empty_stack ? Shape{1, 0, 0} : Shape{coverage.matrices, coverage.rows, coverage.columns});
  std::vector<Tensor> codes;
  std::vector<Tensor> scales;
  for (int64_t i = 0; i < stack.shape().front(); ++i) {
    inputs.tensors["x"] = matrix_in(stack, i);
    const Case filled = reference(inputs);
    codes.push_back(filled.tensors.at("out"));
    scales.push_back(filled.tensors.at(options.scale ? "scale" : "out_scale"));
  }
  return {stacked(codes, options.dtype, x.shape()),
          stacked(scales, scales.front().dtype(), coverage.scales)};
}

Tensor dequantize(const Quantized& quantized, Granularity by, std::optional<int64_t> size,
                  Dtype dtype) {
  const Coverage coverage(quantized.codes.shape(), by, size);
  const Tensor scales = as_scales(quantized.scales, "scales");
  if (without_ones(scales.shape()) != without_ones(coverage.scales)) {
    throw Error(fmt::format("codes of shape {} have scales of shape {} by {}, but these have {}",
                            to_string(quantized.codes.shape()), to_string(coverage.scales),
                            coverage.name, to_string(scales.shape())));
  }
  if (quantized.codes.dtype() == Dtype::uint8) {
    throw Error("the codes are uint8, which could be any FP8 format: view them as theirs");
  }
  if (dtype == Dtype::f64) return products_of<double>(quantized.codes, scales, coverage, dtype);
  const Tensor values = products_of<float>(quantized.codes, scales, coverage, Dtype::f32);
  return dtype == Dtype::f32 ? values : cast(values, dtype, Overflow::ieee);
}

}  // namespace fp8check::numerics
