// Kernels whose arithmetic is right, but whose use of memory is not.
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <utility>

#include "core/pool.h"
#include "fp8check/check.h"
#include "selftest/pool_kernel.h"
#include "selftest/selftest.h"

namespace fp8check {
namespace {

constexpr int64_t kTile = 16;  // rows

// What a GPU reports of a wild pointer.
struct IllegalAddress {};

int64_t row_length(const Tensor& tensor) { return tensor.shape().back(); }

// The tensors of a call, as views of the checker's buffers; and what is kept between calls.
struct Launch {
  Case views;
  std::string input, output;  // the first of each
  std::map<Shape, Case>& memory;
  Random& random;

  [[nodiscard]] Tensor& in() { return views.tensors.at(input); }
  [[nodiscard]] Tensor& out() { return views.tensors.at(output); }

  // Stores the elements of the first output that `chosen` picks, and all of the others.
  void store(const Case& results, const std::function<bool(int64_t)>& chosen = {}) {
    for (auto& [name, view] : views.tensors) {
      for (int64_t i = 0; is_output(name) && i < view.size(); ++i) {
        if (name != output || !chosen || chosen(i))
          view.set_code(i, results.tensors.at(name).code(i));
      }
    }
  }
  void run() { store(reference(views)); }

  // The results of the last call with this output shape, or else these.
  Case exchange(const Case& results) {
    Shape key;
    for (const auto& entry : views.tensors) {
      key.insert(key.end(), entry.second.shape().begin(), entry.second.shape().end());
    }
    return std::exchange(memory.try_emplace(key, results).first->second, results);
  }
};

void zeros(Launch& launch) { launch.store(with_blank_outputs(launch.views)); }

void last_result(Launch& launch) { launch.store(launch.exchange(reference(launch.views))); }

void stale_tile(Launch& launch) {
  const Case results = reference(launch.views);
  const Tensor old = launch.exchange(results).tensors.at(launch.output);
  launch.store(results);
  const int64_t tile = std::min(kTile * row_length(old), old.size());
  for (int64_t i = 0; i < tile; ++i) launch.out().set_code(i, old.code(i));
}

// In one call of eight, the first block of each tile's first row is read as zero.
void loses_a_block(Launch& launch) {
  Tensor& input = launch.in();
  if (launch.random.below(8) == 0) {
    input = Tensor::copy_of(input.dtype(), input.shape(), input.contiguous().data());
    for (int64_t i = 0; i < input.size(); ++i) {
      if (i / row_length(input) % kTile == 0 && i % row_length(input) < 128) input.set_code(i, 0);
    }
  }
  launch.run();
}

void skips_the_last_tile(Launch& launch) {
  const int64_t tile = kTile * std::min<int64_t>(row_length(launch.out()), 3);
  const int64_t whole = (launch.out().size() - 1) / tile * tile;
  launch.store(reference(launch.views), [&](int64_t i) { return i < whole; });
}

void skips_the_last_element(Launch& launch) {
  launch.store(reference(launch.views), [&](int64_t i) { return i + 1 < launch.out().size(); });
}

void reads_one_element_late(Launch& launch) {
  const Tensor given = launch.in();
  Tensor& late = launch.in() = Tensor(given.dtype(), given.shape());
  for (int64_t i = 1; i < given.size(); ++i) late.set_code(i - 1, given.code(i));
  launch.run();
}

void stores_past_the_end(Launch& launch) {
  launch.run();
  Tensor& out = launch.out();
  std::fill_n(out.data() + out.shape().front() * out.strides().front(), 16, std::byte{0});
}

// It loads 512 bytes past its input, and discards them. A pipe refuses what cannot be read.
void loads_past_the_end(Launch& launch) {
  launch.run();
  const Tensor& input = launch.in();
  int ends[2];
  if (pipe(ends) != 0) throw Error("cannot open a pipe");
  const std::byte* end = input.data() + input.shape().front() * input.strides().front();
  const bool mapped = write(ends[1], end + 511, 1) == 1;
  close(ends[0]);
  close(ends[1]);
  if (!mapped) throw IllegalAddress();
}

void overwrites_its_input(Launch& launch) {
  launch.run();
  launch.in().set_code(0, launch.out().code(0) & 0x3F);
}

// Whether the last element's offset, counted in elements, fits a signed 32-bit integer.
bool fits_32_bits(const Tensor& view) {
  int64_t offset = 0;
  for (size_t axis = 0; axis < view.shape().size(); ++axis) {
    offset += (view.shape()[axis] - 1) * view.strides()[axis] / size_of(view.dtype());
  }
  return offset <= INT32_MAX;
}

// A plug-in for host memory that calls itself a device.
class Kernel {
 public:
  Kernel(const Operation& operation, std::string arch, std::function<void(Launch&)> body)
      : operation_(operation),
        arch_(std::move(arch)),
        body_(std::move(body)),
        subject_(plugin(), arch_) {}

  Verdict judge(Case& inputs) { return subject_.run(inputs); }
  void launch(const Case& views) {
    const Names stridable = operation_.stridable(views);
    Launch arguments{views, stridable.front(), views.tensors.lower_bound("out")->first, memory_,
                     random_};
    body_(arguments);
  }

 private:
  fp8check_plugin plugin() {
    fp8check_plugin own{};
    own.name = "mutant";
    own.context = this;
    own.open = [](void* context, fp8check_device* device, char*) {
      static_cast<Kernel*>(context)->arch_.copy(device->arch, sizeof device->arch - 1);
      return FP8CHECK_OK;
    };
    own.run = [](void* context, const fp8check_call* call, char* message) {
      try {
        static_cast<Kernel*>(context)->launch(views_of(*call));
        return FP8CHECK_OK;
      } catch (const IllegalAddress&) {
        std::snprintf(message, FP8CHECK_MESSAGE_BYTES, "an illegal memory access");
        return FP8CHECK_FAILED;
      }
    };
    return own;
  }

  const Operation& operation_;
  std::string arch_;
  std::function<void(Launch&)> body_;
  std::map<Shape, Case> memory_;
  Random random_{1};
  Subject subject_;
};

}  // namespace

Case views_of(const fp8check_call& call) {
  Case views{"", call.kernel, call.arch, {}, {}, {}};
  for (const auto& [key, value] : std::span(call.keys, call.key_count)) views.keys[key] = value;
  for (const fp8check_tensor& tensor : std::span(call.tensors, call.tensor_count)) {
    views.tensors[tensor.name] = {parse_dtype(tensor.dtype),
                                  {tensor.shape, tensor.shape + tensor.rank},
                                  {static_cast<std::byte*>(tensor.data), [](std::byte*) {}},
                                  {tensor.strides, tensor.strides + tensor.rank}};
  }
  return views;
}

std::vector<Mutant> indexing_mutants(const Operation& operation, const std::string& arch) {
  const auto mutant = [&](FaultKind kind, const char* description, void (*body)(Launch&)) {
    const auto kernel = std::make_shared<Kernel>(operation, arch, body);
    return Mutant{.kind = kind,
                  .id = "",
                  .trigger = "",
                  .kernel = {description, {}, {}},
                  .on_buffers = [kernel](Case& inputs) { return kernel->judge(inputs); }};
  };
  return {mutant(FaultKind::operand_layout, "it reads one element late", reads_one_element_late),
          mutant(FaultKind::output_unwritten, "it skips the last element", skips_the_last_element)};
}

std::vector<Mutant> memory_mutants(const Operation& operation) {
  Shape shape = operation.golden_shape();
  shape.front() = std::max<int64_t>(shape.front(), 5);
  const Request request = request_of(operation.name(), "sm_90", {}, {shape});
  std::vector<Mutant> mutants;
  using enum FaultKind;
  const auto add = [&](FaultKind kind, const char* name, const char* description,
                       const std::function<void(Launch&)>& body) {
    const auto judged = std::make_shared<Kernel>(operation, request.arch, body);
    // The baselines see only the values, and of contiguous tensors.
    const bool shows_in_values = kind == all_zero || kind == output_unwritten || kind == flaky_tile;
    const auto plain =
        std::make_shared<Kernel>(operation, request.arch, shows_in_values ? body : &Launch::run);
    mutants.push_back({kind,
                       FaultInfo(kind, name, description).id,
                       "",
                       {description, request, [plain](Case& filled) { plain->launch(filled); }}});
    mutants.back().on_buffers = [judged, far = kind == index_wrap_32](Case& inputs) {
      inputs.effort.far_strides = far;
      return judged->judge(inputs);
    };
  };
  add(all_zero, "stored", "it writes zeros", zeros);
  add(flaky_tile, "stale", "it returns its last result", last_result);
  add(flaky_tile, "stale-tile", "one tile keeps its last result", stale_tile);
  add(flaky_tile, "race", "now and then a block is lost", loses_a_block);
  add(output_unwritten, "last-tile", "the last tile is not stored", skips_the_last_tile);
  add(out_of_bounds, "store", "it stores past the last row", stores_past_the_end);
  add(out_of_bounds, "load", "it loads past its input, and discards that", loads_past_the_end);
  add(out_of_bounds, "scratch", "it uses its input as scratch space", overwrites_its_input);
  add(stride_ignored, "input", "of the input", [](Launch& launch) {
    launch.in() = launch.in().view(launch.in().dtype(), launch.in().shape());
    launch.run();
  });
  add(index_wrap_32, "input", "offsets are 32-bit integers", [](Launch& launch) {
    if (!fits_32_bits(launch.in())) throw IllegalAddress();
    launch.run();
  });
  if (!operation.signature().pool) return mutants;
  // Only `standard` has large pools, so these mutants put their cases into one themselves.
  const auto add_in_pool = [&](FaultKind kind, const char* name, const char* description,
                               int64_t (*wrap)(int64_t block_bytes)) {
    const auto wrap_in = [wrap, cache = caches_in(operation.signature()).front()](const Case& of) {
      return wrap(of.tensors.at(cache).strides().front());
    };
    add(kind, name, description,
        [=](Launch& launch) { run_at_ends_of_pool(launch.views, wrap_in(launch.views)); });
    mutants.back().on_buffers = [wrap_in, run = mutants.back().on_buffers](Case& inputs) {
      inputs.effort.far_block = wrap_in(inputs);
      return run(inputs);
    };
  };
  add_in_pool(page_lookup, "16-bits", "block ids are held in 16 bits",
              [](int64_t) { return int64_t{1} << 16; });
  add_in_pool(index_wrap_32, "pool", "a block's offset is held in 32 bits",
              [](int64_t block_bytes) { return (int64_t{1} << 32) / block_bytes; });
  return mutants;
}

}  // namespace fp8check
