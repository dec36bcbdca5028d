// One cast for each element.
#include "arch/fp8.h"
#include "kernels/for_each.h"
#include "kernels/scale_layout.h"

namespace fp8check::device {

struct Convert {
  Batch x, out;
  bool saturate;
  float gain;

  [[nodiscard]] FP8CHECK_DEVICE float load(const uint8_t* from) const {
    const Format format = x.first.format;
    if (format == Format::e8m0) return from_e8m0(*from);
    return is_fp8(format) ? from_fp8(format, *from) : load_float(format, from);
  }

  FP8CHECK_DEVICE void operator()(int64_t index) const {
    const int64_t column = index % x.first.columns;
    const int64_t row = index / x.first.columns % x.first.rows;
    const int64_t layer = index / x.first.columns / x.first.rows;
    const uint8_t* from = x[layer].at(row, column);
    uint8_t* to = out[layer].at(row, column);
    const Format format = out.first.format;
    if (x.first.format == Format::e4m3fn && format == Format::e4m3fnuz) {
      *to = *from == 0x80 ? 0 : *from;
    } else if (is_fp8(format)) {
      *to = to_fp8(format, load(from), saturate);
    } else {
      const float largest = format == Format::f16    ? 65504
                            : format == Format::bf16 ? 0x1.FEp127F
                                                     : 0x1.FFFFFEp127F;
      const float value = load(from) * gain;
      const bool over = saturate && fabsf(value) > largest;
      store_float(format, to, !over ? value : value < 0 ? -largest : largest);
    }
  }
};

void run_convert(const Call& call) {
  const auto convert = [&](const std::string& from, const std::string& to, bool saturate,
                           float gain) {
    const Batch x = call.batch(from);
    const Batch out = call.batch(to);
    require(x.count == out.count && x.first.rows == out.first.rows &&
                x.first.columns == out.first.columns,
            from + " and " + to + " to have one shape");
    for_each(call, x.count * x.first.rows * x.first.columns, Convert{x, out, saturate, gain});
  };
  convert("x", "out", call.choice("saturate", {"false", "true"}) == 1, 1);
  if (call.has("scale")) convert("scale", "out_scale", false, 2);
}

}  // namespace fp8check::device
