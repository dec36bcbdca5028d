// Running a small paged cache inside a pool of gigabytes, so that block ids and offsets are as
// large as in serving. The case stays small: a hole is put into its caches only while a kernel
// runs.
#pragma once

#include "core/plan.h"

namespace fp8check {

// The kinds of probe, whose far blocks start at the id 2^16, or at the offset 2^31 or 2^32. An id
// or an offset that wraps there lands in the near blocks, which the case holds and the judge
// checks.
constexpr const char* kBlockIdsProbe = "block-ids";
constexpr const char* kPool2GbProbe = "pool-2gb";
constexpr const char* kPool4GbProbe = "pool-4gb";

inline bool is_pool_probe(std::string_view kind) {
  return kind == kBlockIdsProbe || kind == kPool2GbProbe || kind == kPool4GbProbe;
}

// The inputs and outputs that are pools, of a signature that declares one.
Names caches_in(const Signature& signature);

// Where a case's blocks lie while a kernel runs.
struct Pool {
  Names caches;           // the inputs and outputs that have the hole
  std::string index;      // the input that points into them
  int64_t per_block;      // values of the index
  int64_t near_blocks;    // before the hole
  int64_t unused_blocks;  // in it
  int64_t hole_bytes;     // in each cache

  // The index as a kernel gets it.
  [[nodiscard]] Tensor moved(const Tensor& compact) const;

  // What a kernel writes if it fills its outputs' holes.
  [[nodiscard]] int64_t output_bytes() const;

  // For a report: where the blocks were, and how to waive this kind of probe.
  [[nodiscard]] std::string describe(const std::string& kind) const;
};

// None unless Effort::far_block leaves a hole. Throws Error if that is absurdly large.
std::optional<Pool> pool_of(const Case& call);

// Adds exempt shapes, whose `kinds` are those above. They have the data of the first probe that
// `covering.at` gives.
void add_pool_probes(const Plan& plan, const std::vector<ShapeList>& lists, Covering& covering);

}  // namespace fp8check
