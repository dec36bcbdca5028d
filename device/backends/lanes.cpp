#include "backends/lanes.h"

#include <sanitizer/asan_interface.h>

#include <algorithm>
#include <boost/context/fiber.hpp>
#include <boost/context/protected_fixedsize_stack.hpp>
#include <cmath>
#include <exception>
#include <memory>
#include <stdexcept>
#include <utility>
#include <vector>

#if defined(__SANITIZE_ADDRESS__) || __has_feature(address_sanitizer)
#define FP8CHECK_IF_ASAN(...) __VA_ARGS__
#else
#define FP8CHECK_IF_ASAN(...)
#endif

namespace fp8check::device::lanes {
namespace {

namespace context = boost::context;

// Fiber stacks, which a thread keeps from one block to the next.
class Stacks {
 public:
  // A stack allocator that lends one stack.
  struct Loan {
    context::stack_context stack;
    [[nodiscard]] context::stack_context allocate() const { return stack; }
    static void deallocate(context::stack_context& /*stack*/) {}
  };

  Stacks() = default;
  Stacks(const Stacks&) = delete;
  Stacks& operator=(const Stacks&) = delete;
  ~Stacks() {
    for (context::stack_context& stack : stacks_) allocator_.deallocate(stack);
  }

  Loan lend(size_t index) {
    while (stacks_.size() <= index) stacks_.push_back(allocator_.allocate());
    context::stack_context stack = stacks_[index];
    // Stacks that all start on a page boundary would compete for the same cache sets.
    const size_t stagger = index % 16 * 256;
    stack.sp = static_cast<char*>(stack.sp) - stagger;
    stack.size -= stagger;
    return {stack};
  }

 private:
  context::protected_fixedsize_stack allocator_{size_t{128} * 1024};
  std::vector<context::stack_context> stacks_;
};

struct Lane {
  context::fiber fiber;  // empty once the lane has finished
  context::fiber scheduler;
  context::stack_context stack;
  Collective waits_for = nullptr;  // null at a barrier
  void* state = nullptr;
  FP8CHECK_IF_ASAN(const void* scheduler_stack = nullptr; size_t scheduler_bytes = 0;)

  void resume() {
    FP8CHECK_IF_ASAN(void* frames = nullptr; __sanitizer_start_switch_fiber(
                         &frames, static_cast<char*>(stack.sp) - stack.size, stack.size);)
    fiber = std::move(fiber).resume();
    FP8CHECK_IF_ASAN(__sanitizer_finish_switch_fiber(frames, nullptr, nullptr);)
  }

  void yield() {
    FP8CHECK_IF_ASAN(void* frames = nullptr;
                     __sanitizer_start_switch_fiber(&frames, scheduler_stack, scheduler_bytes);)
    scheduler = std::move(scheduler).resume();
    FP8CHECK_IF_ASAN(__sanitizer_finish_switch_fiber(frames, nullptr, nullptr);)
  }

  template <class Work>
  void start(Stacks::Loan loan, Work work) {
    stack = loan.stack;
    fiber = context::fiber(std::allocator_arg, loan, [this, work](context::fiber&& caller) {
      FP8CHECK_IF_ASAN(
          __sanitizer_finish_switch_fiber(nullptr, &scheduler_stack, &scheduler_bytes);)
      scheduler = std::move(caller);
      work();
      FP8CHECK_IF_ASAN(__sanitizer_start_switch_fiber(nullptr, scheduler_stack, scheduler_bytes);)
      return std::move(scheduler);
    });
  }

  // A fiber's outermost frames never return, so ASan's marks on them would stay.
  void clean_stack() const {
    constexpr size_t kOutermost = 8192;
    ASAN_UNPOISON_MEMORY_REGION(static_cast<char*>(stack.sp) - kOutermost, kOutermost);
  }
};

thread_local Lane* running_lane = nullptr;
thread_local const uint8_t* running_shared = nullptr;
thread_local const EmulatedMachine* running_machine = nullptr;
thread_local std::unique_ptr<Stacks> idle_stacks;

class Block {
 public:
  Block(const EmulatedMachine& machine, const Grid& grid)
      : machine_(machine), grid_(grid), lanes_(grid.threads), states_(grid.lanes) {}

  void run(int64_t block, const Body& body) {
    std::unique_ptr<Stacks> stacks =
        idle_stacks ? std::move(idle_stacks) : std::make_unique<Stacks>();
    // A maximum passes over NaN, so some blocks start with the largest floats instead.
    std::vector<uint8_t> memory(grid_.shared_bytes + kAlignment, block % 3 == 2 ? 0x7F : 0xFF);
    void* shared = memory.data();
    size_t space = memory.size();
    shared_ = static_cast<uint8_t*>(std::align(kAlignment, grid_.shared_bytes, shared, space));
    for (int thread = 0; thread < grid_.threads; ++thread) {
      lanes_[thread].start(stacks->lend(thread), [&, thread] { body(shared, block, thread); });
    }
    // Neighbouring blocks take their waves in opposite orders, so either side of a race can win.
    const int waves = grid_.threads / grid_.lanes;
    while (std::any_of(lanes_.begin(), lanes_.end(), [](Lane& lane) { return !!lane.fiber; })) {
      for (int i = 0; i < waves; ++i) run_to_barrier(block % 2 == 0 ? i : waves - 1 - i);
    }
    for (const Lane& lane : lanes_) lane.clean_stack();
    idle_stacks = std::move(stacks);
    if (error_) std::rethrow_exception(error_);
  }

 private:
  static constexpr size_t kAlignment = 128;

  void run_to_barrier(int64_t wave) {
    for (;;) {
      running_shared = shared_;
      running_machine = &machine_;
      Collective execute = nullptr;
      int arrived = 0;
      for (int i = 0; i < grid_.lanes; ++i) {
        Lane& lane = lanes_[wave * grid_.lanes + i];
        if (!lane.fiber) continue;
        lane.waits_for = nullptr;
        running_lane = &lane;
        lane.resume();
        states_[i] = lane.state;
        if (execute == nullptr) execute = lane.waits_for;
        if (execute != nullptr && lane.waits_for == execute) ++arrived;
      }
      running_lane = nullptr;
      if (execute == nullptr) return;
      // After an error the lanes still run to their ends, so that no fiber has to be unwound.
      try {
        if (arrived < grid_.lanes) throw std::logic_error("part of a wave skipped an instruction");
        if (!error_) execute(machine_, states_.data());
      } catch (...) {
        error_ = std::current_exception();
      }
    }
  }

  const EmulatedMachine& machine_;
  const Grid& grid_;
  std::vector<Lane> lanes_;
  std::vector<void*> states_;
  uint8_t* shared_ = nullptr;
  std::exception_ptr error_;
};

}  // namespace

void launch(const EmulatedMachine& machine, const Grid& grid, const Body& body) {
  machine.parallel_for(grid.blocks, [&](int64_t block) { Block(machine, grid).run(block, body); });
}

void barrier() { running_lane->yield(); }

const uint8_t* shared_memory() { return running_shared; }

float exp2(float x) { return running_machine->exp2 ? running_machine->exp2(x) : std::exp2(x); }

void collective(Collective execute, void* state) {
  running_lane->waits_for = execute;
  running_lane->state = state;
  running_lane->yield();
}

}  // namespace fp8check::device::lanes
