// The tensors of one matrix product in a GEMM call, checked against each other.
#pragma once

#include <cstdlib>

#include "kernels/gemm.h"
#include "kernels/scale_layout.h"

namespace fp8check::device {

struct OperandScales {
  Scales stored;
  int64_t rows = 0;  // under one scale; 0 if there are no scales
  bool single = false;

  [[nodiscard]] FP8CHECK_DEVICE float load(int64_t row, int64_t group) const {
    return rows == 0 ? 1 : stored.load(single ? 0 : row / rows, group);
  }
};

struct GemmCall {
  Operand a, b;
  Matrix out;
  OperandScales a_scale, b_scale;
  int64_t group = 0;  // K under one scale; 0: all of it
  bool fast;

  // How many products the call asks for.
  static int64_t count(const Call& call) {
    const int64_t matrices = call.batch("out").count;
    require(call.batch("a").count == matrices && call.batch("b").count == matrices,
            "as many matrices in a and b as in out");
    return matrices;
  }

  GemmCall(const Call& call, int64_t index)
      : a{call.batch("a")[index]},
        b{call.batch("b")[index], call.choice("b_layout", {"row-major", "preshuffle-16x16"}) == 1},
        out(call.batch("out")[index]),
        fast(call.choice("accumulate", {"promoted", "fast"}) == 1) {
    if (!is_wide_float(out.format) && !is_fp8(out.format)) {
      unsupported("out must be f32, bf16, f16 or FP8");
    }
    require(b.codes.columns == k() && out.rows == a.codes.rows && out.columns == b.codes.rows,
            "a [M,K], b [N,K] and out [M,N]");
    if (b.preshuffled && (out.columns % 16 != 0 || k() % 16 != 0 || bytes_in(b.codes.format) > 1)) {
      unsupported("preshuffled weights need one-byte codes, and N and K to be multiples of 16");
    }
    if (call.kernel() == "a16w16") return;
    const int64_t block_rows = call.kernel() == "a8w8" ? 1 : read_block(call.key("block"));
    a_scale = scales(call, "a_scale", index, out.rows, a_block_rows(call));
    b_scale = scales(call, "b_scale", index, out.columns, block_rows);
  }

  [[nodiscard]] FP8CHECK_ANYWHERE int64_t k() const { return a.codes.columns; }
  [[nodiscard]] int64_t groups() const { return group == 0 ? 1 : pieces(k(), group); }

 private:
  static int64_t a_block_rows(const Call& call) {
    if (!call.has_key("a_block_rows")) return 1;
    const double rows = std::strtod(call.key("a_block_rows").c_str(), nullptr);
    require(rows >= 1 && rows <= INT32_MAX, "a_block_rows to be a positive number");
    return static_cast<int64_t>(rows);
  }

  // Sets `group`, and returns the rows of b under one scale.
  int64_t read_block(const std::string& block) {
    char* rest = nullptr;
    const int64_t rows = std::strtoll(block.c_str(), &rest, 10);
    group = *rest == 'x' ? std::strtoll(rest + 1, nullptr, 10) : 0;
    if (rows < 1 || (group != 32 && group != 64 && group != 128)) {
      unsupported("this kernel lacks block=" + block);
    }
    return rows;
  }

  [[nodiscard]] OperandScales scales(const Call& call, const std::string& name, int64_t index,
                                     int64_t rows, int64_t block_rows) const {
    const Batch stored = call.batch(name);
    const int layout = Scales::layout_of(call, name);
    if (group == 0 && call.key(name + "_per") == "tensor") {
      return {{call.matrix(name), layout, 1, 1}, 1, true};
    }
    require(stored.count == count(call), "scales for each matrix");
    return {{stored[index], layout, pieces(rows, block_rows), groups()}, block_rows};
  }
};

}  // namespace fp8check::device
