#include "selftest/pool_kernel.h"

#include <cstring>

#include "core/contract.h"
#include "core/pool.h"
#include "core/tensors.h"
#include "fp8check/check.h"

namespace fp8check {

void run_at_ends_of_pool(const Case& views, int64_t wrap) {
  constexpr int64_t kAtEachEnd = 1024;  // blocks
  const Signature signature = find_operation(views.kernel).signature_for(views);
  const Names caches = caches_in(signature);
  const int64_t blocks = views.tensors.at(caches.front()).shape().front();
  const int64_t left_out = std::max<int64_t>(blocks - 2 * kAtEachEnd, 0);
  std::vector<int64_t> kept = consecutive(0, blocks - left_out);
  for (int64_t& block : kept) block += block < kAtEachEnd ? 0 : left_out;

  Case small = views;
  std::erase_if(small.tensors, [](const auto& entry) { return is_output(entry.first); });
  for (const std::string& name : caches) {
    if (!is_output(name)) small.tensors.at(name) = gather(views.tensors.at(name), 0, kept);
  }
  const PoolDeclaration pool = signature.pool.value_or(PoolDeclaration());
  const int64_t per_block = Binding(signature, small).length(pool.per_block);
  Tensor& index = small.tensors.at(pool.index);
  std::vector<int64_t> entries = integers_in(index);
  for (int64_t& entry : entries) {
    if (wrap > 0) entry %= wrap * per_block;
    if (entry >= kAtEachEnd * per_block) entry -= left_out * per_block;
  }
  index = tensor_from(index.dtype(), index.shape(), entries);

  // Wrapped slots may collide, and the last store wins. The reference takes no such call.
  if (!pool.per_block.empty()) {
    std::set<int64_t> taken;
    for (int64_t i = index.size(); i-- > 0;) {
      if (!taken.insert(entries[i]).second) index.set_value(i, -1);
    }
  }

  for (const auto& [name, result] : reference(small).tensors) {
    if (!is_output(name)) continue;
    Tensor out = views.tensors.at(name);
    if (std::ranges::count(caches, name) == 0) {
      for (int64_t i = 0; i < out.size(); ++i) out.set_code(i, result.code(i));
      continue;
    }
    const int64_t bytes = out.strides().front();
    for (int64_t i = 0; i < std::ssize(kept); ++i)
      std::memcpy(out.data() + kept[i] * bytes, result.data() + i * bytes, bytes);
  }
}

}  // namespace fp8check
