// Copies each cache to its output, then casts x / scale into the tokens' slots.
#include "arch/fp8.h"
#include "kernels/cache.h"
#include "kernels/for_each.h"
#include "kernels/quantizer.h"

namespace fp8check::device {

// One index for each head of each slot.
struct CopyCache {
  PagedCodes from, to;

  FP8CHECK_DEVICE void operator()(int64_t index) const {
    const int64_t head = index % to.heads;
    const int64_t slot = index / to.heads;
    const uint8_t* source = from.token(slot / to.page, slot % to.page, head);
    uint8_t* target = to.token(slot / to.page, slot % to.page, head);
    for (int64_t d = 0; d < to.size; ++d) target[to.element(d)] = source[from.element(d)];
  }
};

// One index for each head of each token.
struct StoreTokens {
  Batch x;  // a matrix of [heads, D] for each token
  PagedCodes cache;
  Integers slots;
  HeadScales scales;
  Quantizer quantizer;
  bool rounds_twice;

  FP8CHECK_DEVICE void operator()(int64_t index) const {
    const int64_t head = index % cache.heads;
    const int64_t token = index / cache.heads;
    const int64_t sequence = token / slots.values.columns;
    const int64_t slot = slots(sequence, token % slots.values.columns);
    if (slot < 0) return;
    const Matrix values = x[token];
    uint8_t* target = cache.token(slot / cache.page, slot % cache.page, head);
    for (int64_t d = 0; d < cache.size; ++d) {
      const Quantizer::Scale scale = quantizer.given(scales(sequence, head));
      const float value = values.load(head, d);
      target[cache.element(d)] =
          rounds_twice
              ? quantizer.code(rounded(values.format, scale.apply(value)), quantizer.given(1))
              : quantizer.code(value, scale);
    }
  }
};

void run_paged_store(const Call& call) {
  const bool rounds_twice = call.choice("recipe", {"vllm-cuda", "vllm-triton", "fms"}) == 2;
  for (const std::string name : {"k", "v"}) {
    const PagedCodes old = PagedCodes::cache(call, name + "_cache", name == "k");
    const PagedCodes cache = PagedCodes::cache(call, "out_" + name + "_cache", name == "k");
    const Batch x = call.batch(name);
    require(x.first.rows == cache.heads && x.first.columns == cache.size,
            "tokens that fit the cache");
    Quantizer cast{rounds_twice ? uint32_t{Quantizer::no_clamp} : 0};
    cast.out = cache.format;
    for_each(call, cache.blocks * cache.page * cache.heads, CopyCache{old, cache});
    for_each(call, x.count * cache.heads,
             StoreTokens{x,
                         cache,
                         {call, "slots", -1},
                         {call, name + "_scale", cache.heads},
                         with_stated_keys(call, cast),
                         rounds_twice});
  }
}

}  // namespace fp8check::device
