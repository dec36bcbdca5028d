// Matrix instructions on the host. The layouts here go from an element to its lane and register,
// as the vendors state them. The arch headers go the other way, so each checks the other.
#pragma once

#include <algorithm>
#include <stdexcept>
#include <type_traits>

#include "arch/gfx1201.h"
#include "arch/gfx950.h"
#include "arch/sm_90.h"
#include "backends/lanes.h"
#include "kernels/call.h"

namespace fp8check::device {

struct Place {
  unsigned lane;
  unsigned index;  // an operand's byte in the lane's registers, or a result's register
};

// k counts bytes, and kRun of them lie together.
template <class Instruction>
struct Layout;

template <>
struct Layout<MmaSync> {
  static constexpr int kRun = 4;
  static Place a(unsigned i, unsigned k) { return {i % 8 * 4 + k / 4 % 4, i / 8 * 4 + k / 16 * 8}; }
  static Place b(unsigned j, unsigned k) { return {j * 4 + k / 4 % 4, k / 16 * 4}; }
  static Place d(unsigned i, unsigned j) { return {i % 8 * 4 + j / 2, i / 8 * 2 + j % 2}; }
};

template <>
struct Layout<WidenedF16> : Layout<MmaSync> {};

template <>
struct Layout<Wgmma> : Layout<MmaSync> {};

template <>
struct Layout<Mfma> {
  static constexpr int kRun = 8;
  static Place a(unsigned i, unsigned k) { return {i + 16 * (k / 8), 0}; }
  static Place b(unsigned j, unsigned k) { return a(j, k); }
  static Place d(unsigned i, unsigned j) { return {j + 16 * (i / 4), i % 4}; }
};

template <>
struct Layout<ScaledMfma> : Layout<Mfma> {
  static constexpr int kRun = 16;
  static Place a(unsigned i, unsigned k) { return {i + 16 * (k / 16 % 4), 16 * (k / 64)}; }
  static Place b(unsigned j, unsigned k) { return a(j, k); }
};

template <int kElement>
struct Layout<Wmma<kElement>> {
  static constexpr int kRun = 8;
  static Place a(unsigned i, unsigned k) { return {i + 16 * (k / 8 % 2), 8 * (k / 16)}; }
  static Place b(unsigned j, unsigned k) { return a(j, k); }
  static Place d(unsigned i, unsigned j) { return {j + 16 * (i / 8), i % 8}; }
};

// The size of an operand's element, for the instructions that have only one.
template <class Instruction>
constexpr int kOnlyElement =
    std::is_same_v<Instruction, WidenedF16> || std::is_same_v<Instruction, ScaledMfma> ? 1 : 0;
template <int kElement>
constexpr int kOnlyElement<Wmma<kElement>> = kElement;

// A lane's registers for 16 rows of a tile product.
template <class Instruction, class Sum>
struct LaneState {
  static constexpr int kSteps = kTileBytes / Instruction::kBytes;
  typename Instruction::A a[kSteps];
  typename Instruction::B b[kSteps][kTileRows / Instruction::kColumns];
  Sum (*sums)[Instruction::kSums];
  Operands operands;
  int rows, columns, steps;
  int padding;  // bytes at the end of the last step
};

// A wave's instructions, with their operands gathered into matrices.
template <class Instruction, class Sum>
class WaveProduct {
 public:
  static void execute(const EmulatedMachine& machine, void* const* states) {
    WaveProduct product(states);
    product.gather_operands();
    product.for_each_sum([](Sum& element, Sum& held) { element = held; });
    product.multiply(machine);
    product.for_each_sum([](Sum& element, Sum& held) { held = element; });
  }

 private:
  using State = LaneState<Instruction, Sum>;
  using Places = Layout<Instruction>;
  static constexpr unsigned kColumns = Instruction::kColumns;
  static constexpr size_t kBytes = Instruction::kBytes;

  explicit WaveProduct(void* const* states)
      : states_(states), first_(lane(0)), bytes_(first_.steps * kBytes) {}

  [[nodiscard]] State& lane(unsigned index) const { return *static_cast<State*>(states_[index]); }

  static void take(uint8_t* to, const void* registers, Place place) {
    copy<Places::kRun>(to, static_cast<const uint8_t*>(registers) + place.index);
  }

  void gather_operands() {
    for (int step = 0; step < first_.steps; ++step) {
      for (int i = 0; i < first_.rows; ++i) {
        for (unsigned k = 0; k < kBytes; k += Places::kRun) {
          const Place place = Places::a(i, k);
          take(a_ + i * bytes_ + step * kBytes + k, &lane(place.lane).a[step], place);
        }
      }
      for (int j = 0; j < first_.columns; ++j) gather_b(b_ + j * bytes_ + step * kBytes, step, j);
    }
    if constexpr (std::is_same_v<Instruction, ScaledMfma>) {
      for (int block = 0; block < 4; ++block) {
        for (int i = 0; i < first_.rows; ++i) a_scales_[i][block] = lane(i + 16 * block).a[0].scale;
        for (int j = 0; j < first_.columns; ++j) {
          b_scales_[j][block] = lane(j % 16 + 16 * block).b[0][j / 16].scale;
        }
      }
    }
  }

  void gather_b(uint8_t* to, int step, unsigned j) const {
    if constexpr (std::is_same_v<Instruction, Wgmma>) {
      const uint64_t descriptor = first_.b[step][j / kColumns];
      const auto field = [&](int bit) { return (descriptor >> bit & 0x3FFF) * 16; };
      const uint8_t* row = lanes::shared_memory() + field(0) + size_t{j % 8} * 16;
      copy<16>(to, row);
      copy<16>(to + 16, row + field(16));
    } else {
      for (unsigned k = 0; k < kBytes; k += Places::kRun) {
        const Place place = Places::b(j % kColumns, k);
        take(to + k, &lane(place.lane).b[step][j / kColumns], place);
      }
    }
  }

  template <class Visit>
  void for_each_sum(Visit visit) {
    Sum* element = c_;
    for (int i = 0; i < first_.rows; ++i) {
      for (int j = 0; j < first_.columns; ++j) {
        const Place place = Places::d(i, j % kColumns);
        visit(*element++, lane(place.lane).sums[j / kColumns][place.index]);
      }
    }
  }

  void multiply(const EmulatedMachine& machine) {
    const Operands operands = first_.operands;
    if (kOnlyElement<Instruction> != 0 && kOnlyElement<Instruction> != bytes_in(operands.a)) {
      throw std::logic_error("the instruction does not take " + std::string(name_of(operands.a)));
    }
    if constexpr (std::is_same_v<Sum, float>) {
      machine.multiply({Instruction::kUnit, name_of(operands.a), name_of(operands.b), first_.rows,
                        first_.columns, static_cast<int64_t>(bytes_) / bytes_in(operands.a), a_, b_,
                        operands.scaled ? a_scales_[0] : nullptr,
                        operands.scaled ? b_scales_[0] : nullptr, c_,
                        first_.padding / bytes_in(operands.a)});
    } else {
      for (int i = 0; i < first_.rows * first_.columns; ++i) {
        const uint8_t* a = a_ + i / first_.columns * bytes_;
        const uint8_t* b = b_ + i % first_.columns * bytes_;
        auto sum = static_cast<uint32_t>(c_[i]);  // wraps
        for (size_t k = 0; k < bytes_; ++k) sum += read<int8_t>(a + k) * read<int8_t>(b + k);
        c_[i] = static_cast<Sum>(sum);
      }
    }
  }

  void* const* states_;
  const State& first_;
  size_t bytes_;
  alignas(64) uint8_t a_[kWaveRows * kTileBytes];
  alignas(64) uint8_t b_[kTileRows * kTileBytes];
  alignas(64) Sum c_[kWaveRows * kTileRows];
  uint8_t a_scales_[kWaveRows][4];
  uint8_t b_scales_[kTileRows][4];
};

template <class Instruction, class Sum>
void emulate(LaneState<Instruction, Sum>& state, Operands operands, int rows, int columns,
             int steps, int bytes) {
  state.operands = operands;
  state.rows = rows;
  state.columns = columns;
  state.steps = steps;
  state.padding = steps * Instruction::kBytes - bytes;
  lanes::collective(WaveProduct<Instruction, Sum>::execute, &state);
}

}  // namespace fp8check::device
