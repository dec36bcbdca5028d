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

FP8CHECK_DEVICE float silu(float gate) {
  const float power = gate * -0x1.715476p0F;  // log2(e)
#if defined(__HIP_DEVICE_COMPILE__)
  return gate / (1 + __builtin_amdgcn_exp2f(power));
#else
  return gate / (1 + exp2f(power));
#endif
}

}  // namespace fp8check::device
