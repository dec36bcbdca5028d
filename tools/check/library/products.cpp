// mma(), gemm() and attention() of fp8check/numerics.h. Each makes a case for the checker's own
// reference.
#include <fmt/format.h>

#include <array>
#include <utility>

#include "core/contract.h"
#include "core/tensor_forms.h"
#include "fp8check/check.h"
#include "library/arguments.h"
#include "ops/gemm/operation.h"

namespace fp8check::numerics {
namespace {

using NamedOperands = std::initializer_list<std::pair<const char*, const Tensor&>>;
using NamedOptions = std::initializer_list<std::pair<const char*, const std::optional<Tensor>&>>;

Case case_of(const std::string& kernel, const std::string& arch, NamedOperands operands,
             std::optional<Dtype> operand_dtype, NamedOptions floats) {
  Case made{"", kernel, arch, {}, {}, {}};
  const Dtype dtype = operand_dtype.value_or(find_arch(arch).e4m3);
  for (const auto& [name, operand] : operands) {
    if (operand.shape().size() < 2) {
      throw Error(fmt::format("'{}' must be a matrix, but has the shape {}", name,
                              to_string(operand.shape())));
    }
    made.tensors[name] =
        size_of(operand.dtype()) < 4
            ? operand
            : exactly_as(dtype, operand, name,
                         "cast or quantize it first, or name its format with operand_dtype");
  }
  for (const auto& [name, tensor] : floats) {
    if (!tensor) continue;
    const bool is_scale = std::string_view(name).ends_with("_scale");
    made.tensors[name] = at_most_f32(is_scale ? as_scales(*tensor, name) : *tensor);
  }
  return made;
}

void default_to_one(Case& made, const char* scale) {
  made.tensors.try_emplace(scale, tensor_from(Dtype::f32, {1}, std::vector{1}));
}

constexpr std::array<int64_t, 3> kGroupSizes{128, 64, 32};

// Whether the operand's scales cover all of K: there is one for the tensor, or one for each row.
bool covers_rows(const Case& made, const std::string& operand) {
  const auto scale = made.tensors.find(operand + "_scale");
  if (scale == made.tensors.end() || scale->second.size() == 1) return true;
  Shape rows = made.tensors.at(operand).shape();
  const int64_t k = std::exchange(rows.back(), 1);
  const Shape& shape = scale->second.shape();
  if (shape == rows || shape == Shape(rows.begin(), rows.end() - 1)) return true;
  // torch._scaled_mm holds the weights' scales as [1, N], which may also be one row of blocks.
  const auto has_n_groups = [&](int64_t size) { return ceil_div(k, size) == rows.front(); };
  return operand == "b" && shape == Shape{1, rows.front()} &&
         std::ranges::none_of(kGroupSizes, has_n_groups);
}

// Sets the kernel and the key `block` that the scales' shapes stand for.
void choose_blocks(Case& made, std::optional<int64_t> size) {
  const Tensor& a_scale = tensor_of(made, "a_scale");
  const Tensor& b_scale = tensor_of(made, "b_scale");
  const Shape& b = made.tensors.at("b").shape();
  for (const int64_t width : kGroupSizes) {
    const int64_t groups = ceil_div(b.back(), width);
    if (size.value_or(width) != width || a_scale.shape().size() < 2 ||
        a_scale.shape().back() != groups) {
      continue;
    }
    for (const int64_t height : {int64_t{1}, width}) {
      if (b_scale.shape() != Shape{ceil_div(b.end()[-2], height), groups}) continue;
      const bool has_e8m0 = a_scale.dtype() == Dtype::e8m0 || b_scale.dtype() == Dtype::e8m0;
      if (has_e8m0 && width == kMxBlock) made.kernel = "mxfp8";
      made.keys["block"] = fmt::format("{}x{}", height, width);
      return;
    }
  }
  throw Error(fmt::format(
      "'a_scale' of shape {} and 'b_scale' of shape {} do not fit 'a' {} and 'b' {}. Each must be "
      "one number or [rows,1]; or both must be by groups of {} along K, for which 'b' is one "
      "matrix and may have square blocks",
      to_string(a_scale.shape()), to_string(b_scale.shape()),
      to_string(made.tensors.at("a").shape()), to_string(b),
      size ? std::to_string(*size) : "128, 64 or 32"));
}

void choose_gemm(Case& made, std::optional<int64_t> size) {
  if (size && std::ranges::count(kGroupSizes, *size) == 0) {
    throw Error(fmt::format("size={}, but a GEMM's groups are 128, 64 or 32 long", *size));
  }
  if (is_half(made.tensors.at("a").dtype())) {
    made.kernel = "a16w16";
    if (made.tensors.contains("a_scale") || made.tensors.contains("b_scale")) {
      throw Error("bf16 and f16 operands take no scales");
    }
  } else if (!size && covers_rows(made, "a") && covers_rows(made, "b")) {
    made.kernel = "a8w8";
    for (const char* name : {"a_scale", "b_scale"}) {
      default_to_one(made, name);
      made.tensors[name] = cast(made.tensors[name], Dtype::f32, Overflow::ieee);
    }
  } else {
    choose_blocks(made, size);
  }
}

void check_schedule(const GemmSchedule& wanted) {
  for (const auto& [name, length] : {std::pair("promote_every", wanted.promote_every.value_or(0)),
                                     {"k_per_split", wanted.k_per_split}}) {
    if (length < 0 || length % kCut != 0 || length > INT32_MAX) {
      throw Error(fmt::format("{}={} must be 0 or a multiple of {}", name, length, kCut));
    }
  }
  if (wanted.partials != Dtype::f32 && (!is_half(wanted.partials) || wanted.k_per_split == 0)) {
    throw Error("partials are f32, or with k_per_split may be bf16 or f16");
  }
}

// The public enumerations are in the order of the model's.
Schedule changed(const Gemm& gemm, Schedule schedule, const GemmSchedule& wanted) {
  if (const int64_t run = wanted.promote_every.value_or(0); run > 0)
    schedule = {schedule.unit, run};
  if (wanted.scale_at) {
    if (*wanted.scale_at != GemmSchedule::ScaleAt::promotion && gemm.a.groups > 1) {
      throw Error("scales that change along K can be applied only at each promotion");
    }
    schedule.scaling = static_cast<Schedule::Scaling>(*wanted.scale_at);
  }
  schedule.order = static_cast<Schedule::Order>(wanted.scale_order);
  schedule.fused = wanted.fma.value_or(schedule.fused);
  schedule.slice = wanted.k_per_split;
  schedule.reduction = static_cast<Schedule::Reduction>(wanted.reduction);
  schedule.partials = wanted.partials;
  schedule.bias = wanted.bias_first ? Schedule::Bias::first : Schedule::Bias::last;
  return schedule;
}

Tensor scheduled_gemm(Case inputs, const GemmSchedule& wanted) {
  check_schedule(wanted);
  if (!wanted.unit.empty()) inputs.keys["unit"] = wanted.unit;
  if (wanted.promote_every == 0) inputs.keys["accumulate"] = "fast";
  Case filled = with_blank_outputs(inputs);
  if (default_unit(filled).evidence == Evidence::assumed && filled.arch != "cpu") {
    throw Error(fmt::format(
        "{} has no model of its rounding for these operands, so no schedule can be replayed on it",
        filled.arch));
  }
  gemm_operation_of(filled).replay(filled, [&](const Gemm& gemm, const Schedule& usual) {
    return changed(gemm, usual, wanted);
  });
  restore_given_shapes(inputs, filled);
  return filled.tensors.at("out");
}

}  // namespace

Tensor mma(const Tensor& a, const Tensor& b, const std::string& arch, const MmaOptions& options) {
  Case made =
      case_of("mma", arch, {{"a", a}, {"b", b}}, options.operand_dtype,
              {{"c", options.c}, {"a_scale", options.a_scale}, {"b_scale", options.b_scale}});
  const bool has_integers = is_integer(made.tensors.at("a").dtype());
  if (!options.c) {
    Shape shape = a.shape();
    shape.back() = b.shape().end()[-2];
    made.tensors["c"] = Tensor(has_integers ? Dtype::int32 : Dtype::f32, shape);
  } else if (has_integers) {
    made.tensors["c"] = exactly_as(Dtype::int32, *options.c, "c", "int8 operands add to an int32");
  }
  for (auto& [name, tensor] : made.tensors) {
    if (!name.ends_with("_scale")) continue;
    tensor = exactly_as(Dtype::e8m0, tensor, name, "an instruction applies only powers of two");
  }
  if (!options.unit.empty()) made.keys["unit"] = options.unit;
  return reference(made).tensors.at("out");
}

Tensor gemm(const Tensor& a, const Tensor& b, const std::string& arch, const GemmOptions& options) {
  Case made =
      case_of("blockscale", arch, {{"a", a}, {"b", b}}, options.operand_dtype,
              {{"a_scale", options.a_scale}, {"b_scale", options.b_scale}, {"bias", options.bias}});
  if (a.shape().back() != b.shape().back()) {
    throw Error(fmt::format("'a' is [M,K] and 'b' is [N,K], but they have the shapes {} and {}",
                            to_string(a.shape()), to_string(b.shape())));
  }
  const Arch& gpu = find_arch(arch);
  const Dtype a_dtype = made.tensors.at("a").dtype();
  const Dtype b_dtype = made.tensors.at("b").dtype();
  if (is_fp8(a_dtype) && is_fp8(b_dtype) && units_for(gpu, a_dtype, b_dtype).empty()) {
    throw Error(fmt::format(
        "{} has no matrix instruction for {} times {}: its formats are {} and {}", gpu.name,
        name_of(a_dtype), name_of(b_dtype), name_of(gpu.e4m3), name_of(gpu.e5m2)));
  }
  choose_gemm(made, options.size);
  made.keys["out_dtype"] = name_of(options.out_dtype);
  return options.schedule ? scheduled_gemm(made, *options.schedule)
                          : reference(made).tensors.at("out");
}

Tensor attention(const Tensor& q, const Tensor& k, const Tensor& v, const std::string& arch,
                 const AttentionOptions& options) {
  Case made = case_of(
      "attention", arch, {{"q", q}, {"k", k}, {"v", v}}, options.operand_dtype,
      {{"q_scale", options.q_scale}, {"k_scale", options.k_scale}, {"v_scale", options.v_scale}});
  for (const char* scale : {"q_scale", "k_scale", "v_scale"}) default_to_one(made, scale);
  if (options.q_lens) made.tensors["q_lens"] = *options.q_lens;
  if (options.k_lens) made.tensors["k_lens"] = *options.k_lens;
  Keys& keys = made.keys = options.keys;
  if (options.causal) keys["causal"] = "true";
  if (options.window) keys["window"] = fmt::to_string(*options.window);
  if (options.softmax_scale) keys["softmax_scale"] = fmt::to_string(*options.softmax_scale);
  if (options.p_scale) keys["p_scale"] = fmt::to_string(*options.p_scale);
  if (options.out_dtype) keys["out_dtype"] = name_of(*options.out_dtype);
  if (!options.schedule.empty()) keys["schedule"] = options.schedule;
  if (const std::optional<Dtype> weights = options.p_dtype) {
    // The key leaves it to V's format whether the e4m3 is fnuz.
    const bool is_e4m3 = weights == Dtype::e4m3fn || weights == Dtype::e4m3fnuz;
    keys["p_dtype"] = is_e4m3 ? "e4m3" : name_of(*weights);
  }
  return reference(made).tensors.at("out");
}

}  // namespace fp8check::numerics
