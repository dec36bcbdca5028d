// SiLU and the inverse root, by the GPU's approximate instructions.
#pragma once

#include "arch/convert.h"

namespace fp8check::device {

FP8CHECK_DEVICE float inverse_root(float x) {
#if defined(__CUDA_ARCH__)
  return rsqrtf(x);
#elif defined(__HIP_DEVICE_COMPILE__)
  return __builtin_amdgcn_rsqf(x);
#else
  return 1 / sqrtf(x);
#endif
}

FP8CHECK_DEVICE float two_to_the(float x) {
#if defined(__HIP_DEVICE_COMPILE__)
  return __builtin_amdgcn_exp2f(x);
#else
  return exp2f(x);
#endif
}

FP8CHECK_DEVICE float silu(float gate) {
  return gate / (1 + two_to_the(gate * -0x1.715476p0F));  // log2(e)
}

}  // namespace fp8check::device
