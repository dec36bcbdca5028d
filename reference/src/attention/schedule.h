// One way of computing attention, down to the last bit. docs/attention.md#schedules has examples.
#pragma once

#include <span>
#include <vector>

#include "attention/attention.h"
#include "units/special_functions.h"

namespace fp8check {

// The order in which a row meets its keys. It decides the maximum that each weight is taken
// against, and so how that weight's cast rounds.
struct Tiling {
  int64_t tile = 64;  // keys in one step of the softmax; 0: a whole split
  bool descending = false;
  // A split has 1/splits of the keys, but 16 at least, rounded up to a multiple of
  // `split_multiple`, or of `tile` if that is 0. With no splits given, each has just that many
  // keys.
  int64_t splits = 1;
  int64_t split_multiple = 0;
  bool splits_window = false;  // only the tiles from a row's first visible one on are split
  bool interleaved = false;    // the splits take turns at `split_multiple` keys instead

  bool operator==(const Tiling&) const = default;

  // The keys from `origin` on are cut into pieces of `length`, and each piece into tiles. Piece i
  // belongs to split i mod count.
  struct Splits {
    int64_t origin, length, count;
    auto operator<=>(const Splits&) const = default;
  };
  [[nodiscard]] Splits splits_of(int64_t keys, KeyRange visible) const;

  struct Tile {
    KeyRange keys;
    bool ends_split;
  };
  // The tiles that hold a visible key, in the order that they are taken.
  [[nodiscard]] std::vector<Tile> tiles_of(int64_t keys, KeyRange visible) const;
};

// The defaults are those of the built-in kernel.
struct AttentionSchedule {
  // Of a tile's P.V: fma(sums, rescale, P.V), the same with two roundings, or one chain on the unit
  // that starts from sums * rescale.
  enum class Accumulation : uint8_t { promoted, unfused, chained };
  // (q_scale * k_scale) * softmax_scale, or (softmax_scale * q_scale) * k_scale.
  enum class Scales : uint8_t { qk_first, softmax_first };
  // What log2(e) multiplies: each logit, each logit less the maximum, the product of the scales, or
  // softmax_scale.
  enum class Log2e : uint8_t { logit, difference, scales, softmax_scale };
  // A split hands on its sums, or their quotient by the sum of its weights.
  enum class Merge : uint8_t { sums, outputs };
  // sums / total, sums * (1 / total), or div.full.
  enum class Division : uint8_t { ieee, reciprocal, approximate };
  // v_scale multiplies the quotient, the sums, the reciprocal, or the rounded quotient.
  enum class VScale : uint8_t { last, first, reciprocal, after_round };

  Unit logit_unit, value_unit;  // for q.k and for P.V
  Tiling tiling{};
  double p_scale = 1;  // as in the contract, which may leave them open
  bool p_scale_per_tile = false;
  Accumulation accumulation = Accumulation::promoted;

  Scales scales = Scales::qk_first;
  Log2e log2e = Log2e::logit;
  bool fused = false;             // a logit's last factor and the maximum enter by one FMA
  bool rescales_by_dots = false;  // two maxima are subtracted before that factor, and not after
  bool approximate_exp2 = false;  // ex2.approx.ftz; otherwise it is correctly rounded
  const SpecialFunctions* special_functions = nullptr;  // for that and for div.full

  // These bits of a key's place in its tile pick the lane that holds its weight. A lane adds its
  // weights in order. Lanes are then added in pairs, first those that differ in the first bit.
  std::vector<int> lane_bits{};
  bool lanes_keep_totals = false;  // until the end of the split, and not just of the tile
  bool totals_casts = false;       // the weights are added after their cast

  Merge merge = Merge::sums;
  Division division = Division::ieee;
  VScale v_scale = VScale::last;

  bool operator==(const AttentionSchedule&) const = default;
};

// Why the contract or the arch does not allow a schedule; empty if they do.
std::string fault_of(const AttentionSchedule& schedule, const AttentionContract& contract);

// The most keys that a narrow unit sums before it is emptied, in a row that sees these; 0 if the
// unit is a wide one.
int64_t narrow_run(const AttentionSchedule& schedule, int64_t keys, KeyRange visible);

// The f32 arithmetic of one row, between and after its two products.
class RowReplay {
 public:
  // `dots` has q.k for each of the query's keys. `columns` of V are summed.
  RowReplay(const Head& head, const AttentionSchedule& schedule, const Query& query,
            std::span<const float> dots, int64_t columns);

  // Takes the next tile, of which the row sees some key. Gives its cast weights, and the sums that
  // the unit starts from.
  void weigh(KeyRange tile, std::span<float> weights, std::span<float> sums);
  // Takes the sums that the unit ends with.
  void add(std::span<const float> sums);
  void end_split();
  // Before their rounding to the output's format.
  [[nodiscard]] std::vector<float> outputs() const;

 private:
  // A dot times `first` times `last` is a logit, and `base` takes a difference of two to base 2.
  struct Factors {
    float first = 1, last = 1, base = 1;
  };
  static Factors factors_of(const Head& head, const AttentionSchedule& schedule,
                            const Query& query);

  [[nodiscard]] std::span<const float> dots_of(KeyRange keys) const;
  [[nodiscard]] float top_of(KeyRange keys) const;
  [[nodiscard]] float higher(float x, float y) const;
  [[nodiscard]] float rescale(float from, float to) const;
  void exponentiate(std::span<const float> dots, float* weights) const;
  void add_to_total(std::span<const float> weights, float factor);
  [[nodiscard]] float divided(float x, float y) const;

  const Head& head_;
  const AttentionSchedule& schedule_;
  KeyRange keys_;
  std::span<const float> dots_;
  std::vector<float> scores_;  // in their place, if the contract rounds them
  Factors factors_;

  // Of the split at hand. A top is the dot of a maximum, times the first factor.
  bool has_keys_ = false;
  float top_ = 0, total_ = 0, rescale_ = 0, p_scale_ = 1;
  std::vector<float> sums_, lanes_;

  // Of the splits that have ended.
  float row_top_ = 0, row_total_ = 0;
  std::vector<float> row_sums_;
};

// The weight, a non-negative number, rounded to the nearest value of the format. Unlike round_to(),
// a loop over it can be vectorised.
class WeightCast {
 public:
  explicit WeightCast(Dtype dtype);
  float operator()(float weight) const {
    const auto power = std::bit_cast<float>(std::bit_cast<uint32_t>(weight) & 0x7F800000);
    const float shift = std::max(power, least_normal_) * steps_;
    return std::min(weight + shift - shift, largest_);
  }

 private:
  float least_normal_, steps_, largest_;
};

// What a schedule means: a row of the output, before its rounding. One that sees no key is zero.
std::vector<float> replay(const Head& head, const AttentionSchedule& schedule, const Query& query);

}  // namespace fp8check
