add_library(fp8check_plugin INTERFACE)
target_include_directories(fp8check_plugin INTERFACE include)

# nvcc, HIP and the host's compiler each build every kernel.
file(GLOB kernels CONFIGURE_DEPENDS kernels/*.cpp)

add_library(fp8check_emulated STATIC
  ${kernels} backends/call.cpp backends/operations.cpp backends/emulated.cpp backends/lanes.cpp)
target_include_directories(fp8check_emulated PUBLIC .)
fp8check_compile_by_folder(fp8check_emulated ${CMAKE_CURRENT_SOURCE_DIR} ALONE ^backends/)
target_compile_options(fp8check_emulated PRIVATE -O2 $<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)
target_link_libraries(fp8check_emulated PUBLIC fp8check_plugin PRIVATE Boost::context)

add_library(fp8check-example MODULE example/plugin.c)
target_link_libraries(fp8check-example PRIVATE fp8check_plugin m)

include(backends/gpu.cmake)
