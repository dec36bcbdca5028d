# The plug-ins that need a GPU compiler. Each is built if one of its archs is wanted and its toolkit
# is found. The compilers are called directly, because CMake's HIP language needs a whole ROCm, and
# both take the same files.
set(FP8CHECK_GPU_TARGETS all CACHE STRING
  "The archs to build GPU code for: all, none, or a list such as sm_90,gfx950")
set(modelled sm_89 sm_90 sm_100 sm_120 gfx942 gfx950 gfx1201)
# tools/setup.sh reads this pattern, and has_gpu_code in kernels/archs.h agrees with it.
set(buildable "sm_[89][0-9]|sm_[1-9][0-9][0-9]|gfx942|gfx950|gfx1200|gfx1201")

string(REPLACE , ";" wanted "${FP8CHECK_GPU_TARGETS}")
set(unknown ${wanted})
list(FILTER unknown EXCLUDE REGEX "^(all|none|${buildable})$")
if(unknown)
  message(FATAL_ERROR "There is no GPU target '${unknown}'. There are: sm_80 and every later one, "
    "gfx942, gfx950, gfx1200, gfx1201, all and none.")
endif()
if(FP8CHECK_SANITIZE)
  set(wanted none)
endif()
if(all IN_LIST wanted)
  list(PREPEND wanted ${modelled})
endif()
list(REMOVE_DUPLICATES wanted)
set(nvidia_archs ${wanted})
set(amd_archs ${wanted})
list(FILTER nvidia_archs INCLUDE REGEX ^sm_)
list(FILTER amd_archs INCLUDE REGEX ^gfx)

# libfp8check-NAME.so, from DEVICE sources that the COMPILER command builds, and HOST sources.
function(fp8check_gpu_module name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "COMPILER;DEVICE;HOST")
  set(here ${CMAKE_CURRENT_SOURCE_DIR})
  set(objects)
  foreach(source IN LISTS arg_DEVICE)
    cmake_path(GET source STEM stem)
    set(object ${CMAKE_CURRENT_BINARY_DIR}/${name}-${stem}.o)
    add_custom_command(OUTPUT ${object}
      COMMAND ${CMAKE_CXX_COMPILER_LAUNCHER} ${arg_COMPILER} -std=c++20 -O2 -I${here}
        -I${here}/include -MD -MF ${object}.d -c ${source} -o ${object}
      DEPENDS ${source} DEPFILE ${object}.d
      COMMENT "Building ${stem} for ${name}" VERBATIM)
    list(APPEND objects ${object})
  endforeach()
  add_library(fp8check-${name} MODULE ${objects} ${arg_HOST} backends/call.cpp backends/gpu.cpp)
  set_target_properties(fp8check-${name} PROPERTIES CXX_VISIBILITY_PRESET hidden)
  target_include_directories(fp8check-${name} PRIVATE .)
  target_link_libraries(fp8check-${name} PRIVATE fp8check_plugin)
  target_link_options(fp8check-${name} PRIVATE LINKER:--no-undefined)
endfunction()

set(built_in backends/built_in.cpp backends/operations.cpp)

if(nvidia_archs)
  find_package(CUDAToolkit 12.9 QUIET)
endif()
if(nvidia_archs AND CUDAToolkit_FOUND AND CUDAToolkit_NVCC_EXECUTABLE)
  message(STATUS "NVIDIA back ends: ${CUDAToolkit_NVCC_EXECUTABLE}")
  set(nvcc ${CUDAToolkit_NVCC_EXECUTABLE} -x cu --fmad=false
    -Xcompiler=-fPIC,-fvisibility=hidden,-Wall,-Wextra)
  execute_process(COMMAND ${CUDAToolkit_NVCC_EXECUTABLE} --list-gpu-code OUTPUT_VARIABLE nvcc_archs)
  foreach(arch IN LISTS nvidia_archs)
    if(NOT nvcc_archs MATCHES "${arch}\n")
      set(arch sm_100)
    endif()
    string(REPLACE sm_90 sm_90a arch ${arch})  # only this one has wgmma
    string(REPLACE sm_ compute_ virtual ${arch})
    list(APPEND nvcc -gencode=arch=${virtual},code=${arch})
    if(arch STREQUAL sm_100)
      # The driver compiles this PTX for a GPU that is newer than the toolkit, or than the build.
      list(APPEND nvcc -gencode=arch=${virtual},code=${virtual})
    endif()
  endforeach()
  list(REMOVE_DUPLICATES nvcc)
  if(FP8CHECK_WERROR)
    list(APPEND nvcc --Werror=all-warnings -Xcompiler=-Werror)
  endif()
  fp8check_gpu_module(cuda COMPILER ${nvcc} DEVICE ${kernels} HOST ${built_in})
  target_link_libraries(fp8check-cuda PRIVATE CUDA::cudart_static)
  if(TARGET CUDA::cublasLt)
    fp8check_gpu_module(cublaslt DEVICE ${CMAKE_CURRENT_SOURCE_DIR}/backends/cublaslt.cu
      COMPILER ${nvcc} "-DFP8CHECK_CUDA_LIBRARIES=\"${CUDAToolkit_LIBRARY_DIR}\"")
    target_link_libraries(fp8check-cublaslt PRIVATE CUDA::cudart_static ${CMAKE_DL_LIBS})
  endif()
elseif(nvidia_archs)
  message(STATUS "NVIDIA back ends: not built (they need CUDA 12.9)")
endif()

# Nothing here is remembered, since a ROCm that is installed later must take its place. The compiler,
# the headers and the runtime come from one ROCm, or else from the distribution's packages.
set(hip)
if(amd_archs)
  find_path(hip_include hip/hip_runtime.h PATHS ${ROCM_PATH} $ENV{ROCM_PATH} /opt/rocm
    PATH_SUFFIXES include NO_DEFAULT_PATH NO_CACHE)
  find_path(hip_include hip/hip_runtime.h NO_CACHE)
  get_filename_component(rocm ${hip_include}/.. ABSOLUTE)
  # A wheel of ROCm has no link named libamdhip64.so.
  file(GLOB hip_runtimes ${rocm}/lib/libamdhip64.so* ${rocm}/lib64/libamdhip64.so*
    ${rocm}/lib/${CMAKE_LIBRARY_ARCHITECTURE}/libamdhip64.so*)
  find_program(rocm_clang amdclang++ PATHS ${rocm}/bin ${rocm}/llvm/bin ${rocm}/lib/llvm/bin
    NO_DEFAULT_PATH NO_CACHE)
  find_program(other_clang clang++-22 NO_CACHE)
  if(hip_include AND hip_runtimes AND (rocm_clang OR other_clang))
    list(GET hip_runtimes 0 hip_runtime)
    file(STRINGS ${hip_include}/hip/hip_version.h old REGEX "HIP_VERSION_MAJOR [0-5]$")
    if(rocm_clang)
      set(hip ${rocm_clang})
    elseif(old)
      set(hip ${other_clang} -nogpulib -include ${CMAKE_CURRENT_SOURCE_DIR}/backends/old_hip.h)
    else()
      set(hip ${other_clang})
    endif()
    list(APPEND hip -x hip --rocm-path=${rocm} -fPIC -fvisibility=hidden -ffp-contract=off -Wall
      -Wextra)
    if(FP8CHECK_WERROR)
      list(APPEND hip -Werror)
    endif()
  endif()
endif()
if(hip AND gfx950 IN_LIST amd_archs)
  # An older compiler lacks gfx950's instructions, and must not stop the rest from building.
  execute_process(COMMAND ${hip} -std=c++20 -fsyntax-only -Wno-error -I${CMAKE_CURRENT_SOURCE_DIR}
    --offload-device-only --offload-arch=gfx950 ${CMAKE_CURRENT_SOURCE_DIR}/arch/gfx950.h
    RESULT_VARIABLE too_old OUTPUT_QUIET ERROR_VARIABLE reason)
  if(too_old)
    message(WARNING "The HIP compiler cannot build for gfx950:\n${reason}")
    list(REMOVE_ITEM amd_archs gfx950)
  endif()
endif()
if(hip AND amd_archs)
  list(GET hip 0 compiler)
  set(caveat)
  if(old)
    set(caveat " (too old for these GPUs: to run on one, install ROCm 7 or later)")
  endif()
  message(STATUS "AMD back end: ${compiler}, with ${hip_runtime}${caveat}")
  list(JOIN amd_archs , built_archs)
  list(TRANSFORM amd_archs PREPEND --offload-arch=)
  fp8check_gpu_module(hip COMPILER ${hip} ${amd_archs} DEVICE ${kernels} HOST ${built_in})
  target_compile_definitions(fp8check-hip PRIVATE
    __HIP_PLATFORM_AMD__ FP8CHECK_AMD_ARCHS="${built_archs}")
  target_include_directories(fp8check-hip SYSTEM PRIVATE ${hip_include})
  target_link_libraries(fp8check-hip PRIVATE ${hip_runtime})
  # The loader may know nothing of a ROCm that was only unpacked.
  set_target_properties(fp8check-hip PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
elseif(hip OR amd_archs)
  message(STATUS "AMD back end: not built (it needs ROCm 7 or later, in /opt/rocm or $ROCM_PATH)")
endif()
