// Attention on keys and values that a block table finds in a cache.
#include <fmt/format.h>

#include <algorithm>

#include "core/random_data.h"
#include "core/tensors.h"
#include "ops/attention/operation.h"
#include "ops/attention/probes/parts.h"

namespace fp8check {
namespace {

// The pages [first, last) that hold a sequence's keys.
std::pair<int64_t, int64_t> pages_of(const Sequence& sequence, int64_t page) {
  if (sequence.keys == 0) return {0, 0};
  return {sequence.start / page, ceil_div(sequence.start + sequence.keys, page)};
}

void scatter(const Tensor& plain, const std::vector<Sequence>& sequences, const Cache& cache,
             Tensor& codes) {
  const auto [blocks, page, heads, size] = cache.size();
  for (int64_t i = 0; i < std::ssize(sequences); ++i) {
    const std::byte* from = plain.data() + i * plain.strides()[0];
    for (int64_t key = 0; key < sequences[i].keys; ++key, from += heads * size) {
      const int64_t slot = sequences[i].slot_of(key, page);
      for (int64_t head = 0; head < heads; ++head) {
        cache.put(from + head * size, codes.data() + cache.start_of(slot, head));
      }
    }
  }
}

class PagedAttention final : public AttentionOperation {
 public:
  PagedAttention()
      : AttentionOperation({"paged-attention",
                            "attention over a paged FP8 cache",
                            {2, 2, 40, 4, 2, 32, 16},
                            attention_fault_model}) {}

  [[nodiscard]] std::vector<Key> keys(const Arch& arch) const override {
    std::vector<Key> all = attention_keys(arch, "k_cache", "v_cache");
    all.insert(all.end(), {cache_layout_key(), {"k_starts", {"false", "true"}}});
    return all;
  }
  [[nodiscard]] Signature signature_for(const Case& contract) const override {
    Signature declared = declare_queries(contract);
    declared.tensors.insert(
        declared.tensors.end() - 2,
        {{"block_table", index_dtypes(), {"B", "pages"}, kStrided},
         {"k_lens", index_dtypes(), {"B"}},
         {"k_starts", index_dtypes(), {"B"}, false, KeyValue{"k_starts", "true"}}});
    declare_caches(contract, dtype_key(contract, "k_dtype"), dtype_key(contract, "v_dtype"), 1,
                   declared);
    declared.pool = {kBlocksAxis, "block_table"};
    return declared;
  }

  [[nodiscard]] std::optional<Case> crop(const Case& inputs, const Slice& slice) const override {
    const std::string& dimension = slice.dimension;
    if (dimension == "Page") return std::nullopt;
    std::optional<Case> part = dimension == "Sk" ? inputs : AttentionOperation::crop(inputs, slice);
    if (!part || dimension == "Hkv" || dimension == "D") return part;
    if (dimension == "Sk") crop_keys(*part, slice.first, slice.length);
    drop_unused_blocks(*part, "block_table", 1);
    return part;
  }

 private:
  [[nodiscard]] Context read_context(const Case& from) const override {
    Context context{read_cache(from, "k"), read_cache(from, "v"), {}};
    const auto [blocks, page, heads, size] = context.k.size();
    const int64_t width = from.tensors.at("block_table").shape()[1];
    const std::vector<int64_t> table = integers_in(from.tensors.at("block_table"));
    const std::string limit =
        fmt::format("the slots of {} blocks in a row of 'block_table'", width);
    const std::vector<int64_t> ends = read_lengths(from, "k_lens", 0, width * page, limit);
    const std::vector<int64_t> starts = read_lengths(from, "k_starts", 0, width * page, limit);
    for (int64_t i = 0; i < std::ssize(ends); ++i) {
      if (starts[i] > ends[i]) {
        throw Error(fmt::format("k_starts[{0}] is {1}, which is past k_lens[{0}], {2}", i,
                                starts[i], ends[i]));
      }
      const auto row = table.begin() + i * width;
      context.sequences.push_back({0, starts[i], ends[i] - starts[i], {row, row + width}});
      const auto [first, last] = pages_of(context.sequences.back(), page);
      for (int64_t j = 0; j < width; ++j) {
        const int64_t least = j >= first && j < last ? 0 : -1;  // -1 may pad a row
        if (row[j] >= least && row[j] < blocks) continue;
        throw Error(fmt::format("block_table[{},{}] is {}, but the cache has {} blocks", i, j,
                                row[j], blocks));
      }
    }
    return context;
  }

  // Keeps each sequence's keys from `first` on. Without k_starts, only whole pages can go before.
  void crop_keys(Case& part, int64_t first, int64_t length) const {
    const Context old = read_context(part);
    const int64_t page = old.k.size().page;
    const bool padded = part.tensors.contains("k_starts");
    if (!padded) first -= first % page;
    std::vector<int64_t> starts;
    std::vector<int64_t> ends;
    for (const Sequence& sequence : old.sequences) {
      const int64_t keys = std::clamp<int64_t>(sequence.keys - first, 0, length);
      starts.push_back(keys == 0 ? 0 : sequence.start + first % page);
      ends.push_back(starts.back() + keys);
    }
    const int64_t width = std::max<int64_t>(ceil_div(std::ranges::max(ends), page), 1);
    part.tensors.at("block_table") =
        part_of(part.tensors.at("block_table"), 1, first / page, width);
    const auto set = [&](const char* name, const std::vector<int64_t>& values) {
      part.tensors[name] = tensor_from(part.tensors[name].dtype(), {std::ssize(values)}, values);
    };
    set("k_lens", ends);
    if (padded) set("k_starts", starts);
  }

  // Blocks are shuffled. Block 0 holds no key, and every unused entry of the table points to it.
  void store_context(const AttentionInputBuilder& builder, const Shape& shape, bool poison,
                     Random random, Case& made) const override {
    const int64_t page = shape[6];
    const bool padded = flag_key(made, "k_starts");
    std::vector<Sequence> sequences = builder.sequences;
    std::vector<int64_t> starts;
    std::vector<int64_t> ends;
    int64_t blocks = 2;  // one more that no sequence uses
    for (Sequence& sequence : sequences) {
      const int64_t most_padding = std::min(2 * page, builder.key_lengths.max - sequence.keys);
      starts.push_back(sequence.start = padded ? random.below(most_padding + 1) : 0);
      ends.push_back(sequence.start + sequence.keys);
      const auto [first, last] = pages_of(sequence, page);
      blocks += last - first;
    }
    const int64_t width = ceil_div(std::max(std::ranges::max(ends), builder.keys), page);
    std::vector<int64_t> free = shuffled(blocks - 1, random);
    std::vector<int64_t> table;
    for (Sequence& sequence : sequences) {
      sequence.blocks.assign(width, 0);
      for (auto [j, last] = pages_of(sequence, page); j < last; ++j, free.pop_back()) {
        sequence.blocks[j] = free.back() + 1;
      }
      table.insert(table.end(), sequence.blocks.begin(), sequence.blocks.end());
    }
    made.tensors["block_table"] = tensor_from(Dtype::int32, {builder.batch, width}, table);
    made.tensors["k_lens"] = tensor_from(Dtype::int32, {builder.batch}, ends);
    if (padded) made.tensors["k_starts"] = tensor_from(Dtype::int32, {builder.batch}, starts);

    for (const auto& [name, plain] :
         {std::pair<std::string, Tensor>("k", builder.k), {"v", builder.v}}) {
      const Cache cache =
          add_cache(made, name, plain.dtype(), {blocks, page, builder.kv_heads, plain.shape()[3]});
      Tensor& codes = made.tensors[name + "_cache"];
      const Format& format = format_of(codes.dtype());
      std::fill_n(codes.data(), codes.size(),
                  static_cast<std::byte>(poison ? format.nan_code : format.largest_code));
      scatter(plain, sequences, cache, codes);
    }
  }
};

}  // namespace

const Operation& paged_attention_operation() {
  static const PagedAttention operation;
  return operation;
}

}  // namespace fp8check
