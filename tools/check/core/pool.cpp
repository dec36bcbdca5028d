#include "core/pool.h"

#include <fmt/format.h>

#include <algorithm>

#include "core/contract.h"
#include "core/tensors.h"
#include "gemm/gemm.h"

namespace fp8check {
namespace {

constexpr int64_t kMostHoleBytes = int64_t{1} << 33;

// 0 if the blocks are so large that 2^16 of them would take over 2^32 bytes.
int64_t far_block_for(const std::string& kind, Signature signature, const Shape& shape) {
  const TensorDeclaration& cache = signature.tensor(caches_in(signature).front());
  const int64_t block_bytes =
      elements_in(Binding(signature, shape).shape_of(cache)) * size_of(cache.dtypes.front());
  if (kind == kBlockIdsProbe) return block_bytes <= 1 << 16 ? 1 << 16 : 0;
  const int64_t block = ceil_div(int64_t{1} << (kind == kPool2GbProbe ? 31 : 32), block_bytes);
  return block <= 1 << 30 ? block : 0;  // a table's entries have 32 bits
}

}  // namespace

Names caches_in(const Signature& signature) {
  Names names;
  const PoolDeclaration pool = signature.pool.value_or(PoolDeclaration());
  for (const TensorDeclaration& tensor : signature.tensors) {
    if (!tensor.axes.empty() && tensor.axes.front().dimension == pool.axis)
      names.push_back(tensor.name);
  }
  return names;
}

Tensor Pool::moved(const Tensor& compact) const {
  std::vector<int64_t> entries = integers_in(compact);
  for (int64_t& entry : entries) {
    if (entry >= near_blocks * per_block) entry += unused_blocks * per_block;
  }
  return tensor_from(compact.dtype(), compact.shape(), entries);
}

int64_t Pool::output_bytes() const { return hole_bytes * std::ranges::count_if(caches, is_output); }

std::string Pool::describe(const std::string& kind) const {
  const std::string waiver = fmt::format(
      "; to go without such pools, say --supports {0}=false or supports={{\"{0}\": False}}", kind);
  return fmt::format(
      "the kernel got each cache as a pool of {:.3g} GiB, with blocks {} and up renumbered from "
      "{}{}",
      static_cast<double>(hole_bytes) / (1 << 30), near_blocks, near_blocks + unused_blocks,
      is_pool_probe(kind) ? waiver : "");
}

std::optional<Pool> pool_of(const Case& call) {
  const int64_t far_block = call.effort.far_block;
  if (far_block == 0) return std::nullopt;
  const Signature signature = find_operation(call.kernel).signature_for(call);
  if (!signature.pool) return std::nullopt;
  const Names caches = caches_in(signature);
  const Tensor& cache = call.tensors.at(caches.front());
  const int64_t blocks = cache.shape().front();
  const int64_t near_blocks = ceil_div(blocks, 2);
  if (far_block <= near_blocks || cache.size() == 0) return std::nullopt;

  const int64_t unused = far_block - near_blocks;
  const int64_t per_block = Binding(signature, call).length(signature.pool->per_block);
  const bool narrow = call.tensors.at(signature.pool->index).dtype() == Dtype::int32;
  if (unused > kMostHoleBytes / cache.strides().front() ||
      (narrow && (blocks + unused) * per_block > INT32_MAX)) {
    throw Error(fmt::format("a pool of {} blocks is over 8 GiB, or too large for the type of '{}'",
                            far_block, signature.pool->index));
  }
  return Pool{caches, signature.pool->index,           per_block, near_blocks,
              unused, unused * cache.strides().front()};
}

void add_pool_probes(const Plan& plan, const std::vector<ShapeList>& lists, Covering& covering) {
  std::map<Shape, std::map<std::string, int64_t>> far_blocks;  // by kind
  for (const ShapeList& list : lists) {
    covering.exempt.push_back(list);
    for (const Shape& wanted : list.shapes) {
      const Shape shape = plan.fit(wanted);
      for (const std::string& kind : list.kinds) {
        const int64_t block = far_block_for(kind, plan.signature, shape);
        if (block > 0) far_blocks[shape][kind] = block;
      }
    }
  }
  covering.at = [far_blocks, at = covering.at](const Shape& shape) {
    Probes probes = at(shape);
    if (!far_blocks.contains(shape)) return probes;
    for (const auto& [kind, block] : far_blocks.at(shape)) {
      Probe far = probes.front();
      far.kind = kind;
      far.fill = [fill = far.fill, first = block](Case& made, Random random) {
        fill(made, random);
        made.effort = {.seeks_races = false, .only_once = true, .far_block = first};
      };
      probes.push_back(far);
    }
    return probes;
  };
}

}  // namespace fp8check
