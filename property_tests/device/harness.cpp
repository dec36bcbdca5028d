#include "device/harness.h"

#include <gtest/gtest.h>

#include <array>
#include <list>

#include "fast/multiply.h"
#include "fast/parallel.h"

namespace fp8check::testing {
namespace {

size_t span_of(const Tensor& tensor) {
  size_t bytes = size_of(tensor.dtype());
  for (size_t i = 0; i < tensor.shape().size(); ++i) {
    bytes += (tensor.shape()[i] - 1) * tensor.strides()[i];
  }
  return bytes;
}

// The offset of (n, k) is (n/16)*16*K + (k/16)*256 + (n%16)*16 + k%16.
void preshuffle(const Tensor& plain, Tensor& stored) {
  const int64_t width = plain.shape()[1];
  for (int64_t i = 0; i < plain.size(); ++i) {
    const int64_t n = i / width;
    const int64_t k = i % width;
    stored.set_code(n / 16 * 16 * width + k / 16 * 256 + n % 16 * 16 + k % 16, plain.code(i));
  }
}

Operand add_operand(Random& random, Request& request, const std::string& name, int64_t rows,
                    int64_t rows_per_scale, int64_t group, const BlockscaleCase& shape) {
  Tensor& codes = request.tensors[name] = random_tensor(
      random, parse_dtype(request.keys[name + "_dtype"]), {rows, shape.k}, shape.sparse);
  Operand operand{codes.contiguous(), {}, rows_per_scale, ceil_div(shape.k, group)};
  const int64_t blocks = ceil_div(rows, rows_per_scale);
  const bool transposed = request.keys[name + "_scale_layout"] == "transposed";
  const Tensor& scales = request.tensors[name + "_scale"] = random_tensor(
      random, Dtype::f32,
      transposed ? Shape{operand.groups, blocks} : Shape{blocks, operand.groups}, shape.sparse);
  for (int64_t i = 0; i < scales.size(); ++i) {
    const int64_t stored = transposed ? i % operand.groups * blocks + i / operand.groups : i;
    operand.scales.push_back(static_cast<float>(scales.value(stored)));
  }
  if (name == "b" && request.keys["b_layout"] != "row-major") preshuffle(operand.codes, codes);
  return operand;
}

}  // namespace

Answer call(const fp8check_plugin& plugin, Request& request) {
  std::array<char, FP8CHECK_MESSAGE_BYTES> message{};
  const bool remote = plugin.allocate != nullptr;
  std::vector<fp8check_tensor> tensors;
  std::list<std::string> dtypes;
  for (auto& [name, tensor] : request.tensors) {
    void* data = tensor.data();
    if (remote) {
      const size_t bytes = span_of(tensor);
      EXPECT_EQ(plugin.allocate(plugin.context, bytes, &data, message.data()), FP8CHECK_OK);
      EXPECT_EQ(plugin.upload(plugin.context, data, tensor.data(), bytes, message.data()),
                FP8CHECK_OK);
    }
    const std::string& dtype = dtypes.emplace_back(name_of(tensor.dtype()));
    tensors.push_back({name.c_str(), dtype.c_str(), tensor.shape().size(), tensor.shape().data(),
                       tensor.strides().data(), data});
  }
  std::vector<fp8check_setting> keys;
  for (const auto& [key, value] : request.keys) keys.push_back({key.c_str(), value.c_str()});
  const fp8check_call arguments{request.kernel.c_str(),
                                request.arch.c_str(),
                                tensors.size(),
                                tensors.data(),
                                keys.size(),
                                keys.data(),
                                0,
                                nullptr};
  const fp8check_status status = plugin.run(plugin.context, &arguments, message.data());
  Answer answer{status, message.data()};
  for (const fp8check_tensor& given : tensors) {
    if (!remote) break;
    Tensor& tensor = request.tensors[given.name];
    EXPECT_EQ(
        plugin.download(plugin.context, tensor.data(), given.data, span_of(tensor), message.data()),
        FP8CHECK_OK);
    plugin.release(plugin.context, given.data);
  }
  return answer;
}

device::EmulatedMachine machine_with(const Unit& unit) {
  const auto multiply = [unit](const device::MatrixInstruction& x) {
    const auto panel = [&](std::string_view name, const void* codes, const uint8_t* scales,
                           int64_t rows) {
      const Dtype dtype = parse_dtype(name);
      return fast::Panel{{dtype, static_cast<const std::byte*>(codes), scales},
                         rows,
                         x.k * size_of(dtype),
                         x.k / kMxBlock};
    };
    if (unit.evidence != Evidence::assumed) {
      EXPECT_EQ(x.unit, unit.name);
    }
    fast::multiply(unit, panel(x.a_dtype, x.a, x.a_scales, x.m),
                   panel(x.b_dtype, x.b, x.b_scales, x.n), x.k, x.c);
  };
  return {multiply, fast::parallel_for};
}

Tensor random_tensor(Random& random, Dtype dtype, const Shape& shape, bool sparse) {
  Shape strides(shape.size());
  int64_t elements = sparse ? 2 : 1;
  for (size_t i = shape.size(); i-- > 0;) {
    strides[i] = elements * size_of(dtype);
    elements = elements * shape[i] + 3;
  }
  Tensor storage(dtype, {elements});
  const double spread = dtype == Dtype::int8 || dtype == Dtype::int32 ? 50 : 1;
  for (int64_t i = 0; i < elements; ++i) storage.set_value(i, spread * random.normal());
  return storage.view(dtype, shape, 0, strides);
}

Outcome run_blockscale(const fp8check_plugin& plugin, const Arch& arch, const Unit& unit,
                       const BlockscaleCase& shape) {
  Request request{"blockscale", arch.name, {}, shape.keys};
  Keys& keys = request.keys;
  keys.insert({{"a_dtype", "e4m3"},
               {"b_dtype", "e4m3"},
               {"out_dtype", "f32"},
               {"block", "128x128"},
               {"a_scale_layout", "row-major"},
               {"b_scale_layout", "row-major"},
               {"b_layout", "row-major"},
               {"accumulate", "promoted"},
               {"partials", "f32"},
               {"splits", "any"},
               {"deterministic", "true"},
               {"bias", "false"},
               {"bias_add", "f32"},
               {"unit", unit.name}});
  for (const char* key : {"a_dtype", "b_dtype"}) {
    if (keys[key] == "e4m3") keys[key] = name_of(arch.e4m3);
    if (keys[key] == "e5m2") keys[key] = name_of(arch.e5m2);
  }
  Random random(shape.m * shape.n + shape.k);
  Gemm gemm;
  gemm.group = std::stoi(keys["block"].substr(keys["block"].find('x') + 1));
  gemm.a = add_operand(random, request, "a", shape.m, 1, gemm.group, shape);
  gemm.b = add_operand(random, request, "b", shape.n, std::stoi(keys["block"]), gemm.group, shape);
  gemm.contract.out = parse_dtype(keys["out_dtype"]);
  gemm.contract.bias_after_round = keys["bias_add"] == "after-round";
  if (keys["bias"] != "false") {
    const Tensor& bias = request.tensors["bias"] =
        random_tensor(random, parse_dtype(keys["bias"]), {shape.n}, shape.sparse);
    for (int64_t n = 0; n < shape.n; ++n) gemm.bias.push_back(static_cast<float>(bias.value(n)));
    keys["bias"] = "true";
  }
  const Tensor& out = request.tensors["out"] =
      random_tensor(random, gemm.contract.out, {shape.m, shape.n}, shape.sparse);

  Outcome outcome{call(plugin, request), 0};
  if (outcome.answer.status != FP8CHECK_OK) return outcome;
  Schedule schedule{unit};
  schedule.order = shape.order;
  schedule.slice = shape.slice;
  schedule.partials = parse_dtype(keys["partials"]);
  for (int64_t i = 0; i < out.size(); ++i) {
    const float sum = replay(gemm, schedule, i / shape.n, i % shape.n);
    outcome.wrong += out.code(i) == output_code(gemm, i % shape.n, sum) ? 0 : 1;
  }
  return outcome;
}

Outcome run_mma(const fp8check_plugin& plugin, const Arch& arch, const Unit& unit, Dtype a,
                Dtype b) {
  constexpr int64_t kM = 19, kN = 21, kK = 139;
  const Dtype sum = a == Dtype::int8 ? Dtype::int32 : Dtype::f32;
  Random random(1);
  Request request{"mma",
                  arch.name,
                  {{"a", random_tensor(random, a, {2, 2, kM, kK})},
                   {"b", random_tensor(random, b, {2, 2, kN, kK}, true)},
                   {"c", random_tensor(random, sum, {2, 2, kM, kN})},
                   {"out", random_tensor(random, sum, {2, 2, kM, kN})}},
                  {{"unit", unit.name}}};
  Outcome outcome{call(plugin, request), 0};
  const Tensor left = request.tensors["a"].contiguous();
  const Tensor right = request.tensors["b"].contiguous();
  const Tensor& out = request.tensors["out"];
  for (int64_t i = 0; i < out.size(); ++i) {
    const int64_t column = i / (kM * kN) * kN + i % kN;
    const uint32_t expected =
        dot(unit, {a, left.data() + i / kN * kK * size_of(a)},
            {b, right.data() + column * kK * size_of(b)}, kK, sum, request.tensors["c"].code(i));
    outcome.wrong += out.code(i) == expected ? 0 : 1;
  }
  return outcome;
}

}  // namespace fp8check::testing
