// The tensors of a `blockscale` call, checked against each other.
#pragma once

#include <cstdlib>

#include "kernels/call.h"

namespace fp8check::device {

struct BlockscaleCall {
  Matrix a, b, out;
  Matrix a_scale, b_scale;  // [rows, groups], whichever way they are stored
  int64_t block_rows;       // of b, under one scale
  int64_t group;            // K under one scale
  bool preshuffled;

  explicit BlockscaleCall(const Call& call)
      : a(call.matrix("a")),
        b(call.matrix("b")),
        out(call.floats("out")),
        a_scale(scales(call, "a_scale")),
        b_scale(scales(call, "b_scale")),
        preshuffled(call.choice("b_layout", {"row-major", "preshuffle-16x16"}) == 1) {
    if (!is_fp8(a.format) || !is_fp8(b.format)) unsupported("a and b must be FP8");
    const std::string block = call.key("block");
    char* rest = nullptr;
    block_rows = std::strtoll(block.c_str(), &rest, 10);
    group = *rest == 'x' ? std::strtoll(rest + 1, nullptr, 10) : 0;
    if (block_rows < 1 || (group != 32 && group != 64 && group != 128)) {
      unsupported("this kernel lacks block=" + block);
    }
    if (preshuffled && (b.rows % 16 != 0 || b.columns % 16 != 0)) {
      unsupported("preshuffled weights need N and K to be multiples of 16");
    }
    const int64_t groups = pieces(a.columns, group);
    require(b.columns == a.columns && out.rows == a.rows && out.columns == b.rows,
            "a [M,K], b [N,K] and out [M,N]");
    require(a_scale.rows == a.rows && a_scale.columns == groups &&
                b_scale.rows == pieces(b.rows, block_rows) && b_scale.columns == groups,
            "one scale for each block");
  }

 private:
  static Matrix scales(const Call& call, const std::string& name) {
    const bool transposed = call.choice(name + "_layout", {"row-major", "transposed"}) == 1;
    return transposed ? call.floats(name).transposed() : call.floats(name);
  }
};

}  // namespace fp8check::device
