// fp8check/numerics.h for fp8check/numerics.py, which passes names in place of enumerations.
#include "fp8check/numerics.h"

#include "binding.h"
#include "numerics/names.h"

namespace fp8check::python {
namespace {

namespace nb = nanobind;
using Text = const std::string&;
using OptionalText = const std::optional<std::string>&;
using GivenArrays = const std::map<std::string, GivenArray>&;

// `names` are in the order of the enumeration.
template <class Enum>
Enum enum_named(const char* what, Text name, const Names& names) {
  return static_cast<Enum>(find_name(what, name, names));
}

numerics::Granularity granularity_named(Text name) {
  static const Names names{"tensor", "token", "group", "block", "mx"};
  if (name == "channel") return numerics::Granularity::token;
  return enum_named<numerics::Granularity>("granularity", name, names);
}

std::optional<Dtype> dtype_if_named(OptionalText name) {
  return name ? std::optional(parse_dtype(*name)) : std::nullopt;
}

std::optional<Tensor> tensor_if_given(GivenArrays arrays, const char* name) {
  const auto found = arrays.find(name);
  return found == arrays.end() ? std::nullopt : std::optional(tensor_of(found->second));
}

template <class Work>
auto without_gil(const Work& work) {
  const Unlocked unlocked;
  return work();
}

template <class Work>
OwnArray array_from(const Work& work) {
  return array_of(without_gil(work));
}

// Of a numerics.GemmSchedule.
numerics::GemmSchedule schedule_of(nb::handle given) {
  using Schedule = numerics::GemmSchedule;
  const auto field = [&]<class T>(const char* name, T value) {
    if (nb::try_cast(given.attr(name), value)) return value;
    throw Error(std::string("the schedule's ") + name + " cannot be " +
                nb::repr(given.attr(name)).c_str());
  };
  const auto choice = [&]<class Enum>(const char* name, Enum, const Names& names) {
    return enum_named<Enum>(name, field(name, std::string()), names);
  };
  Schedule made;
  made.unit = field("unit", std::optional<std::string>()).value_or("");
  made.promote_every = field("promote_every", made.promote_every);
  if (!given.attr("scale_at").is_none()) {
    made.scale_at = choice("scale_at", Schedule::ScaleAt{}, {"promotion", "split", "end"});
  }
  made.scale_order = choice("scale_order", made.scale_order, {"product", "a-first", "b-first"});
  made.fma = field("fma", made.fma);
  made.k_per_split = field("k_per_split", made.k_per_split);
  made.reduction = choice("reduction", made.reduction, {"in-order", "neighbours", "halves"});
  made.partials = parse_dtype(nb::str(given.attr("partials")).c_str());
  made.bias_first = field("bias_first", made.bias_first);
  return made;
}

OwnArray cast(const GivenArray& x, Text dtype, bool saturate, Text rounding) {
  static const Names roundings{"nearest-even", "nearest-away", "toward-zero", "up", "down"};
  const Tensor tensor = tensor_of(x);
  return array_from([&] {
    return numerics::cast(tensor, parse_dtype(dtype),
                          saturate ? Overflow::saturate : Overflow::ieee,
                          enum_named<Rounding>("rounding", rounding, roundings));
  });
}

OwnArray ulp_distance(const GivenArray& first, const GivenArray& second, OptionalText dtype) {
  return array_from([&] {
    return numerics::ulp_distance(tensor_of(first), tensor_of(second), dtype_if_named(dtype));
  });
}

std::pair<OwnArray, OwnArray> quantize(const GivenArray& x, Text by, Text dtype,
                                       std::optional<int64_t> size, Text recipe,
                                       OptionalText scale_dtype,
                                       const std::optional<GivenArray>& scale,
                                       const Keys& parameters) {
  const auto [codes, scales] = without_gil([&] {
    return numerics::quantize(
        tensor_of(x), granularity_named(by),
        {parse_dtype(dtype), size, recipe, dtype_if_named(scale_dtype),
         scale ? std::optional(tensor_of(*scale)) : std::nullopt, parameters});
  });
  return {array_of(codes), array_of(scales)};
}

OwnArray dequantize(const GivenArray& codes, const GivenArray& scales, Text by,
                    std::optional<int64_t> size, Text dtype) {
  return array_from([&] {
    return numerics::dequantize({tensor_of(codes), tensor_of(scales)}, granularity_named(by), size,
                                parse_dtype(dtype));
  });
}

OwnArray to_layout(const GivenArray& matrices, Text layout) {
  return array_from([&] { return numerics::to_layout(tensor_of(matrices), parse_layout(layout)); });
}

OwnArray from_layout(const GivenArray& stored, Text layout, int64_t rows, int64_t columns) {
  return array_from([&] {
    return numerics::from_layout(tensor_of(stored), parse_layout(layout), rows, columns);
  });
}

OwnArray mma(GivenArrays given, Text arch, Text unit, OptionalText operand_dtype) {
  return array_from([&] {
    return numerics::mma(tensor_of(given.at("a")), tensor_of(given.at("b")), arch,
                         {tensor_if_given(given, "c"), tensor_if_given(given, "a_scale"),
                          tensor_if_given(given, "b_scale"), unit, dtype_if_named(operand_dtype)});
  });
}

OwnArray gemm(GivenArrays given, std::optional<int64_t> size, Text arch, Text out_dtype,
              nb::handle schedule, OptionalText operand_dtype) {
  const numerics::GemmOptions options{
      tensor_if_given(given, "a_scale"),
      tensor_if_given(given, "b_scale"),
      size,
      tensor_if_given(given, "bias"),
      parse_dtype(out_dtype),
      schedule.is_none() ? std::nullopt : std::optional(schedule_of(schedule)),
      dtype_if_named(operand_dtype)};
  return array_from([&] {
    return numerics::gemm(tensor_of(given.at("a")), tensor_of(given.at("b")), arch, options);
  });
}

// Python passes the other options as the keys of the same names.
OwnArray attention(GivenArrays given, Text arch, OptionalText p_dtype, OptionalText operand_dtype,
                   const Keys& keys) {
  const numerics::AttentionOptions options{.q_scale = tensor_if_given(given, "q_scale"),
                                           .k_scale = tensor_if_given(given, "k_scale"),
                                           .v_scale = tensor_if_given(given, "v_scale"),
                                           .q_lens = tensor_if_given(given, "q_lens"),
                                           .k_lens = tensor_if_given(given, "k_lens"),
                                           .p_dtype = dtype_if_named(p_dtype),
                                           .operand_dtype = dtype_if_named(operand_dtype),
                                           .keys = keys};
  return array_from([&] {
    return numerics::attention(tensor_of(given.at("q")), tensor_of(given.at("k")),
                               tensor_of(given.at("v")), arch, options);
  });
}

}  // namespace

void bind_numerics(nb::module_& core) {
  core.def("cast", cast);
  core.def("ulp_distance", ulp_distance);
  core.def("quantize", quantize);
  core.def("dequantize", dequantize);
  core.def("to_layout", to_layout);
  core.def("from_layout", from_layout);
  core.def("mma", mma);
  core.def("gemm", gemm, nb::arg(), nb::arg().none(), nb::arg(), nb::arg(), nb::arg().none(),
           nb::arg().none());
  core.def("attention", attention);
}

}  // namespace fp8check::python
