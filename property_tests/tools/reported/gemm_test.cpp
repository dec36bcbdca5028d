// Public reports of faults in GEMMs and mixtures of experts, each rebuilt around a right kernel.
#include <gmock/gmock.h>

#include <bit>
#include <cmath>

#include "core/contract.h"
#include "faults/diagnosis.h"
#include "ops/moe/cpu_kernel.h"
#include "ops/moe/operation.h"
#include "quant/layout.h"
#include "tools/gemm_kernels.h"
#include "tools/subjects.h"

namespace fp8check::testing::gemm_test {
namespace {

using Kernel = std::function<Tensor(Case)>;

Tensor right(const Case& made) {
  const GemmKernel product{exact_stand_in()};
  if (made.kernel != "moe") return filled_by(product, made).tensors.at("out");
  return MoeKernel{{product, product}}.run(layer_of(made), 0, made.tensors.at("x").shape()[0]);
}

// Expects that the right kernel passes each case up to the other's fourth failure, and that `kind`
// is named first.
void expect_named(const Request& request, const std::string& kind, const Kernel& wrong) {
  Report report;
  for (const PlannedCase& planned : plan(request)) {
    const Case inputs = planned.make();
    Case made = inputs;
    made.tensors["out"] = right(inputs);
    EXPECT_NE(verify(made).status, Status::fail) << made.name;
    made.tensors["out"] = wrong(inputs);
    if (Verdict verdict = verify(made); verdict.status == Status::fail)
      report.cases.push_back(verdict);
    if (report.cases.size() == 4) break;
  }
  const Names kinds = likeliest_faults(report);
  EXPECT_EQ(kinds.empty() ? "" : kinds.front(), kind) << report.to_text();
}

// A right kernel, but for the f32 values that it takes for these inputs.
Kernel reading(const Names& names, const std::function<double(const Tensor&, int64_t)>& read) {
  return [=](Case made) {
    for (const std::string& name : names) {
      const Tensor stored = made.tensors.at(name);
      Tensor& seen = made.tensors[name] = Tensor(Dtype::f32, stored.shape());
      for (int64_t i = 0; i < seen.size(); ++i) seen.set_value(i, read(stored, i));
    }
    return right(made);
  };
}

Kernel running(const GemmKernel& kernel) {
  return [=](const Case& made) { return filled_by(kernel, made).tensors.at("out"); };
}

Kernel running(const MoeKernel& kernel) {
  return [=](const Case& made) {
    return kernel.run(layer_of(made), 0, made.tensors.at("x").shape()[0]);
  };
}

// NVIDIA/TransformerEngine#3262
TEST(Reported, Row14_E8m0DecodedByAShift) {
  expect_named(request_for("mxfp8", "sm_100", {"12x40x128"}, {{"block", "1x32"}}), "e8m0-end-codes",
               reading({"a_scale", "b_scale"}, [](const Tensor& scales, int64_t i) {
                 return std::bit_cast<float>(static_cast<uint32_t>(scales.code(i) << 23));
               }));
}

// huggingface/transformers#47030
TEST(Reported, Row19_ScalesRaisedToPowersOfTwoAfterQuantizing) {
  expect_named(request_for("blockscale", "sm_100", {"8x40x256"}), "scale-rounded-late",
               reading({"b_scale"}, [](const Tensor& scales, int64_t i) {
                 return decode(Dtype::f32, (scales.code(i) + 0x7FFFFF) & 0xFF800000);
               }));
}

// sgl-project/sglang#39193
TEST(Reported, Row22_OnlyTheExponentOfAScaleIsKept) {
  expect_named(request_for("blockscale", "sm_120", {"8x40x256"}), "scale-rounded-late",
               reading({"a_scale", "b_scale"}, [](const Tensor& scales, int64_t i) {
                 return decode(Dtype::f32, scales.code(i) & 0xFF800000);
               }));
}

// pytorch/FBGEMM#6159
TEST(Reported, Row23_TheLastScaleBlockIsSkipped) {
  expect_named(request_for("blockscale", "sm_90", {"8x40x192"}, {{"accumulate", "fast"}}),
               "tail-scale", reading({"a_scale", "b_scale"}, [](const Tensor& scales, int64_t i) {
                 return i % 2 == 1 ? 1 : scales.value(i);
               }));
}

// ROCm/aiter#5286: each of 8 slices of 1,600 runs 13 whole tiles.
TEST(Reported, Row24_SplitKSlicesAreNotWholeTiles) {
  GemmKernel kernel{exact_stand_in()};
  kernel.hooks.runs = [](const Gemm& gemm) {
    std::vector<KRun> runs;
    for (int64_t begin = 0; begin < gemm.k(); begin += 1600) {
      for (const KRun& run : slice_of(gemm, begin, std::min<int64_t>(begin + 1664, gemm.k())))
        runs.push_back(run);
    }
    return runs;
  };
  expect_named(request_for("blockscale", "gfx1201", {"4x8x12800"}), "splitk-overlap",
               running(kernel));
}

// NVIDIA/cutlass#3615
TEST(Reported, Row25_EachSliceCountsItsScalesFromZero) {
  const Kernel kernel = reading({"a_scale", "b_scale"}, [](const Tensor& scales, int64_t i) {
    return scales.value(i / 4 * 4 + i % 2);
  });
  const Request request = request_for("blockscale", "sm_90", {"8x40x512"}, {{"out_dtype", "f32"}});
  expect_named(request, "splitk-scale-restart", kernel);

  Case ones = case_of_kind(request, "realistic");
  for (auto& [name, tensor] : ones.tensors) {
    for (int64_t i = 0; i < tensor.size(); ++i)
      tensor.set_value(i, name.ends_with("scale") ? 1 << i % 4 : 1);
  }
  EXPECT_EQ(reference(ones).tensors.at("out").value(0), 10880);
  EXPECT_EQ(kernel(ones).value(0), 1280);
}

// vllm-project/vllm#42240: a tuned row adds its slices into the bf16 output.
TEST(Reported, Row27_SplitKAddsAtomicallyInBf16) {
  const GemmKernel kernel{.unit = exact_stand_in(), .partials = Dtype::bf16, .splits = 4};
  Request request = request_for("blockscale", "gfx950", {"4x24x4096"});
  expect_named(request, "splitk-narrow-partials", running(kernel));
  request.keys = {{"partials", "bf16"}, {"splits", "4"}};
  EXPECT_EQ(
      first_failure(request, [&](const Case& made) { return filled_by(kernel, made); }).status,
      Status::not_run);
}

// NVIDIA/TransformerEngine#3070: the kernel runs whole tiles, over zeros and the scales' padding.
TEST(Reported, Row29_PaddingScalesAreUsed) {
  const Keys keys{{"block", "1x32"}, {"a_scale_layout", "aiter-shuffle"}};
  expect_named(
      request_for("mxfp8", "gfx950", {"4x8x2880"}, keys), "padding-consumed", [](Case made) {
        for (const auto& [name, length] : {std::pair("a", 3072), {"b", 3072}, {"b_scale", 96}}) {
          const Tensor given = made.tensors.at(name);
          const int64_t width = given.shape()[1];
          Tensor& padded = made.tensors[name] = Tensor(given.dtype(), {given.shape()[0], length});
          for (int64_t i = 0; i < given.size(); ++i)
            padded.set_code(i / width * length + i % width, given.code(i));
        }
        return right(made);
      });
}

// sgl-project/sglang#35020
TEST(Reported, Row30_TheBiasIsInTileOrder) {
  std::vector<int64_t> order;
  for (int64_t i = 0; i < 4; ++i) {
    for (const int64_t j : {0, 1, 8, 9, 16, 17, 24, 25}) order.push_back(2 * i + j);
  }
  expect_named(request_for("a8w8", "sm_89", {"4x64x128"}, {{"bias", "true"}}), "bias-misplaced",
               reading({"bias"}, [&](const Tensor& bias, int64_t i) {
                 return bias.value(i / 32 * 32 + order[i % 32]);
               }));
}

// ROCm/aiter#4331
TEST(Reported, Row32_AWideKTileDropsTheRemainder) {
  expect_named(request_for("moe", "gfx950", {"3x128x384x2x2"}), "k-tail-dropped", [](Case made) {
    Tensor& w2 = made.tensors["w2"] = clone(made.tensors.at("w2"));
    for (int64_t i = 0; i < w2.size(); ++i) {
      if (i % 384 >= 256) w2.set_code(i, 0);
    }
    return right(made);
  });
}

// flashinfer-ai/flashinfer#4087, on one expert's product: row-major scales are handed to a kernel
// that takes them interleaved.
TEST(Reported, Row33_WeightScalesMissTheirInterleave) {
  expect_named(request_for("mxfp8", "sm_100", {"4x128x128"}, {{"block", "1x32"}}), "scale-layout",
               [](Case made) {
                 made.keys["b_scale_layout"] = "swizzle-128x4";
                 Tensor& scales = made.tensors.at("b_scale");
                 scales = scales.view(scales.dtype(), stored_shape(Layout::swizzle_128x4, 128, 4));
                 return right(made);
               });
}

// ROCm/rocm-libraries#7920
TEST(Reported, Row34_TheScaleIndexMovesWithEachTileOf32) {
  GemmKernel product{exact_stand_in()};
  product.hooks.runs = [](const Gemm& gemm) {
    std::vector<KRun> runs;
    for (int64_t k = 0; k < gemm.k(); k += 32) runs.push_back({k, k + 32, 4 * k});
    return runs;
  };
  expect_named(request_for("moe", "gfx942", {"3x128x256x2x2"}), "scale-per-tile",
               running(MoeKernel{{GemmKernel{exact_stand_in()}, product}}));
}

// ROCm/aiter#3367
TEST(Reported, Row35_TheActivationScaleIsForcedToOne) {
  MoeKernel kernel{{GemmKernel{exact_stand_in()}, GemmKernel{exact_stand_in()}}};
  kernel.quantizers[0].scaling = [](const QuantCall& call, int64_t) {
    return call.quantizer.given(1);
  };
  expect_named(request_for("moe", "gfx950", {"3x256x128x2x2"}), "scale-ignored", running(kernel));
}

}  // namespace
}  // namespace fp8check::testing::gemm_test
