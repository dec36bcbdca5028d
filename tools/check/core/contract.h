// Validating a case, and reading one that is valid.
#pragma once

#include <optional>

#include "core/operation.h"
#include "numerics/format_traits.h"

namespace fp8check {

inline bool is_output(std::string_view tensor) { return tensor.starts_with("out"); }

// The case with its arch and keys spelled canonically, every default set and every tensor
// contiguous and in its declared shape. Throws Error.
Case with_complete_contract(Case partial);

// A case with no tensors, whose contract is the request's, complete. Throws Error.
Case contract_of(const Request& request);

// A case with no tensors, on the same arch as `other`.
Case contract_like(const Case& other, const std::string& kernel, const Keys& keys);

// The case's arch, with the units that its profile measured.
const Arch& arch_of(const Case& contract);

// The same, with its inputs checked too, and zeroed outputs in place of any that it held.
Case with_blank_outputs(Case partial);

// False also if the contract leaves the key out.
bool key_is(const Case& contract, const std::string& key, std::string_view value);
inline bool flag_key(const Case& contract, const std::string& key) {
  return key_is(contract, key, "true");
}

// `names` are in the order of the enumeration.
template <class Enum>
Enum enum_key(const Case& contract, const std::string& key, const Names& names) {
  return static_cast<Enum>(find_name(key, contract.keys.at(key), names));
}

// Whether the kernel must give the same bits in every run.
inline bool is_deterministic(const Case& contract) {
  return !key_is(contract, "deterministic", "false");
}

// The keys of a complete contract as a kernel is handed them: see Signature::settled_keys.
Keys keys_for_kernel(const Case& contract);

// These throw an Error that names the tensor and what it should be. `because` ends its message.
const Tensor& tensor_of(const Case& from, const std::string& name);
const Tensor& expect_tensor(const Case& from, const std::string& name,
                            const std::vector<Dtype>& dtypes, const Shape& shape,
                            std::string_view because);

Dtype dtype_key(const Case& from, const std::string& key);

// Empty if the key holds a name, such as "any". The second throws Error for a fraction.
std::optional<double> number_key(const Case& from, const std::string& key);
std::optional<int64_t> integer_key(const Case& from, const std::string& key);

// Choices for a dtype key: `first`, then the rest.
Names dtype_choices(Dtype first, const std::vector<Dtype>& all);

// What scales and a bias may be stored as, and what indices may.
inline std::vector<Dtype> float_dtypes() { return {Dtype::f32, Dtype::bf16, Dtype::f16}; }
inline std::vector<Dtype> index_dtypes() { return {Dtype::int32, Dtype::int64}; }

// The `unit` key, and the arch's units for a_dtype and b_dtype. The unit that it demands, if any,
// is an Error unless it is among them.
Key unit_key();
std::vector<Unit> units_of(const Case& contract);
std::optional<Unit> demanded_unit(const Case& contract);

// The demanded unit, or else the fastest, or else the exact stand-in.
Unit default_unit(const Case& contract);

std::string to_string(const Shape& shape);

// As Request::shapes takes it, such as "6x576x7168".
std::string shape_text(const Shape& shape);

}  // namespace fp8check
