// What a current clang needs to compile against Debian's HIP 5.2, without ROCm's device libraries.
// Of the maths functions, only those that the compiler expands itself will link.
#pragma once

#if defined(__GFX12__)
#define __AMDGCN_WAVEFRONT_SIZE 32
#else
#define __AMDGCN_WAVEFRONT_SIZE 64
#endif

#include <hip/hip_runtime.h>

#define FP8CHECK_BY_AXIS(name, builtin)                                           \
  extern "C" __device__ inline size_t name(unsigned axis) {                       \
    return axis == 0 ? builtin##_x() : axis == 1 ? builtin##_y() : builtin##_z(); \
  }
FP8CHECK_BY_AXIS(__ockl_get_local_id, __builtin_amdgcn_workitem_id)
FP8CHECK_BY_AXIS(__ockl_get_group_id, __builtin_amdgcn_workgroup_id)
#undef FP8CHECK_BY_AXIS

extern "C" __device__ inline void __atomic_work_item_fence(__cl_mem_fence_flags, __memory_order,
                                                           __memory_scope) {
  __builtin_amdgcn_fence(__ATOMIC_SEQ_CST, "");
}
