// Attention on plain [B, Sk, Hkv, D] keys and values.
#include <algorithm>

#include "core/contract.h"
#include "core/tensors.h"
#include "numerics/format_traits.h"
#include "ops/attention/crop.h"
#include "ops/attention/operation.h"
#include "ops/attention/tensors.h"

namespace fp8check {
namespace {

class PlainAttention final : public AttentionOperation {
 public:
  [[nodiscard]] std::string name() const override { return "attention"; }
  [[nodiscard]] std::string summary() const override {
    return "flash attention on FP8 keys and values";
  }
  [[nodiscard]] Names inputs() const override {
    return {"q", "k", "v", "q_scale", "k_scale", "v_scale", "q_lens", "k_lens"};
  }
  [[nodiscard]] std::vector<Key> keys(const Arch& arch) const override {
    std::vector<Key> all = AttentionOperation::keys(arch);
    all.push_back({"k_lens", {"false", "true"}});
    return all;
  }
  void infer_keys(Case& partial) const override {
    AttentionOperation::infer_keys(partial);
    infer_presence(partial, "k_lens");
  }
  [[nodiscard]] Names stridable(const Case& /*inputs*/) const override {
    return {"q", "k", "v", "out"};
  }

 private:
  [[nodiscard]] std::string holder(const std::string& operand) const override { return operand; }
  [[nodiscard]] bool has_key_lengths(const Case& contract) const override {
    return contract.keys.at("k_lens") == "true";
  }

  [[nodiscard]] Context read_context(const Case& from, int64_t batch) const override {
    Shape shape = tensor_of_rank(from, "k", 4, "[B,Sk,Hkv,D]").shape();
    shape[0] = batch;
    Context context{
        {expect_tensor(from, "k", fp8_dtypes(), shape, "for this 'q'"), Cache::Layout::nhd},
        {expect_tensor(from, "v", fp8_dtypes(), shape, "for this 'k'"), Cache::Layout::nhd},
        {}};
    const std::vector<int64_t> keys =
        has_key_lengths(from) ? read_lengths(from, "k_lens", batch, shape[1], "the length of 'k'")
                              : std::vector<int64_t>(batch, shape[1]);
    for (int64_t i = 0; i < batch; ++i) context.sequences.push_back({0, 0, keys[i], {i}});
    return context;
  }

  bool crop_context(Case& part, const std::string& dimension, int64_t first,
                    int64_t length) const override {
    const Names axes{"B", "Sk", "Hkv", "D"};
    for (size_t axis = 0; axis < axes.size(); ++axis) {
      if (axes[axis] != dimension) continue;
      for (const char* name : {"k", "v"}) keep(part, name, axis, span_of(first, length));
    }
    if (dimension == "Sk") shift_lengths(part, "k_lens", first, length);
    return true;
  }

  void store_context(const AttentionInputBuilder& builder, const Shape& /*shape*/, bool poison,
                     Random /*random*/, Case& made) const override {
    const int64_t token = builder.kv_heads * builder.d;
    std::vector<int64_t> lengths;
    for (const Sequence& sequence : builder.sequences) lengths.push_back(sequence.keys);
    for (Tensor* codes : {&(made.tensors["k"] = builder.k), &(made.tensors["v"] = builder.v)}) {
      for (int64_t i = 0; i < builder.batch && poison; ++i) {
        std::fill_n(codes->data() + (i * builder.keys + lengths[i]) * token,
                    (builder.keys - lengths[i]) * token,
                    static_cast<std::byte>(format_of(codes->dtype()).nan_code));
      }
    }
    if (has_key_lengths(made)) {
      made.tensors["k_lens"] = integer_tensor(Dtype::int32, {builder.batch}, lengths);
    }
  }
};

}  // namespace

const Operation& attention_operation() {
  static const PlainAttention operation;
  return operation;
}

}  // namespace fp8check
