// bmm and linear: a quantizer or a dequantizer, and then one of the GEMMs.
#include "arch/fp8.h"
#include "kernels/for_each.h"
#include "kernels/subcall.h"

namespace fp8check::device {

struct Dequantize {
  Batch codes, scales, out;
  bool single;  // one scale for all

  FP8CHECK_DEVICE void operator()(int64_t line) const {
    const int64_t index = line / codes.first.rows;
    const int64_t row = line % codes.first.rows;
    const Matrix from = codes[index];
    const Matrix to = out[index];
    const float scale = single ? scales.first.load(0, 0) : scales[index].load(row, 0);
    for (int64_t k = 0; k < from.columns; ++k) {
      to.store(row, k, from_fp8(from.format, *from.at(row, k)) * scale);
    }
  }
};

struct Narrow {
  Matrix from, to;

  FP8CHECK_DEVICE void operator()(int64_t index) const {
    const int64_t row = index / from.columns;
    to.store(row, index % from.columns, from.load(row, index % from.columns));
  }
};

namespace {

// Fills `out` with the tensor `name`: codes times their scales, or values that have none.
void widen(const Call& call, const std::string& name, const ScratchTensor& out) {
  const Batch codes = call.batch(name);
  const Matrix& first = codes.first;
  if (!is_fp8(first.format)) {
    return for_each(call, first.rows * first.columns, Narrow{call.floats(name), out.matrix()});
  }
  const Batch scales = call.batch(name + "_scale");
  const bool single = call.key(name + "_scale_per") == "tensor";
  require(single || (scales.count == codes.count && scales.first.rows == first.rows),
          "a scale for each row");
  for_each(call, codes.count * first.rows, Dequantize{codes, scales, out.batch(), single});
}

ScratchTensor like(const Batch& batch, Format format) {
  return {format, batch.count, batch.first.rows, batch.first.columns};
}

}  // namespace

void run_bmm(const Call& call) {
  if (call.key("dequantize") == "none") return Subcall(call, "a8w8").run();
  const Format format = format_named(call.key("dequantize"));
  const std::string left = call.has("a") ? "a" : "x";
  const ScratchTensor a = like(call.batch(left), format);
  const ScratchTensor b = like(call.batch("b"), format);
  const ScratchTensor bias(format, 1, 1, b.matrix().rows);
  widen(call, left, a);
  widen(call, "b", b);
  Subcall gemm(call, "a16w16");
  gemm.set("a", a);
  gemm.set("b", b);
  if (call.has("bias")) {
    require(call.matrix("bias").rows == 1 && call.matrix("bias").columns == b.matrix().rows,
            "a bias of [N]");
    widen(call, "bias", bias);
    gemm.set("bias", bias);
  }
  gemm.run();
}

void run_linear(const Call& call) {
  const std::string quant = call.key("quant");
  if (quant == "none") return run_bmm(call);
  const Matrix x = call.floats("x");
  const ScratchTensor codes(format_named(call.key("a_dtype")), 1, x.rows, x.columns);
  const ScratchTensor scales(Format::f32, 1, quant == "token" ? x.rows : 1, 1);
  Subcall quantizer(call, quant == "token" ? "quant-token" : "quant-tensor");
  quantizer.keys["out_scale_dtype"] = "f32";
  quantizer.set("out", codes);
  quantizer.set("out_scale", scales);
  quantizer.run();

  if (quant == "static") for_each(call, 1, Narrow{call.floats("scale"), scales.matrix()});
  Subcall product(call, "bmm");
  product.keys["a_scale_per"] = quant == "token" ? "token" : "tensor";
  product.set("a", codes);
  product.set("a_scale", scales);
  product.run();
}

}  // namespace fp8check::device
