// Attention on plain [B, Sk, Hkv, D] keys and values.
#include <algorithm>

#include "core/tensors.h"
#include "ops/attention/operation.h"
#include "ops/attention/probes/parts.h"

namespace fp8check {
namespace {

class PlainAttention final : public AttentionOperation {
 public:
  PlainAttention()
      : AttentionOperation({"attention",
                            "flash attention on FP8 keys and values",
                            {2, 5, 40, 4, 2, 32},
                            attention_fault_model}) {}

  [[nodiscard]] std::vector<Key> keys(const Arch& arch) const override {
    std::vector<Key> all = attention_keys(arch, "k", "v");
    all.push_back({"k_lens", {"false", "true"}});
    return all;
  }
  [[nodiscard]] Signature signature_for(const Case& contract) const override {
    Signature declared = declare_queries(contract);
    const std::vector<Axis> axes{"B", "Sk", "Hkv", "D"};
    declared.tensors.insert(declared.tensors.begin() + 1,
                            {{"k", {dtype_key(contract, "k_dtype")}, axes, kStrided},
                             {"v", {dtype_key(contract, "v_dtype")}, axes, kStrided}});
    declared.tensors.push_back(
        {"k_lens", index_dtypes(), {"B"}, false, KeyValue{"k_lens", "true"}});
    return declared;
  }

 private:
  [[nodiscard]] Context read_context(const Case& from) const override {
    const Shape& shape = from.tensors.at("k").shape();
    Context context{
        {from.tensors.at("k"), Cache::Layout::nhd}, {from.tensors.at("v"), Cache::Layout::nhd}, {}};
    const std::vector<int64_t> keys =
        read_lengths(from, "k_lens", shape[1], shape[1], "the length of 'k'");
    for (int64_t i = 0; i < shape[0]; ++i) context.sequences.push_back({0, 0, keys[i], {i}});
    return context;
  }

  void store_context(const AttentionInputBuilder& builder, const Shape& /*shape*/, bool poison,
                     Random /*random*/, Case& made) const override {
    std::vector<int64_t> lengths;
    for (const Sequence& sequence : builder.sequences) lengths.push_back(sequence.keys);
    for (Tensor* codes : {&(made.tensors["k"] = builder.k), &(made.tensors["v"] = builder.v)}) {
      const int64_t token = codes->strides()[1];
      for (int64_t i = 0; i < builder.batch && poison; ++i) {
        std::fill_n(codes->data() + (i * builder.keys + lengths[i]) * token,
                    (builder.keys - lengths[i]) * token,
                    static_cast<std::byte>(format_of(codes->dtype()).nan_code));
      }
    }
    if (flag_key(made, "k_lens")) {
      made.tensors["k_lens"] = tensor_from(Dtype::int32, {builder.batch}, lengths);
    }
  }
};

}  // namespace

const Operation& attention_operation() {
  static const PlainAttention operation;
  return operation;
}

}  // namespace fp8check
