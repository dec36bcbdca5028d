cmake_minimum_required(VERSION 3.22)
project(fp8check VERSION 0.1.0 LANGUAGES C CXX)

option(FP8CHECK_TESTS "Build the tests" ${PROJECT_IS_TOP_LEVEL})
option(FP8CHECK_BENCHMARKS "Build the benchmarks, which need Google Benchmark" OFF)
option(FP8CHECK_PYTHON "Build the Python package's module, which needs nanobind" OFF)
option(FP8CHECK_WERROR "Treat warnings as errors" OFF)
option(FP8CHECK_SANITIZE "Build with ASan and UBSan" OFF)

if(NOT CMAKE_BUILD_TYPE AND PROJECT_IS_TOP_LEVEL)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
# The command finds its back ends beside itself.
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

find_program(CCACHE ccache)
if(CCACHE)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${CCACHE})
endif()

# No multiplication and addition is fused unless the source says so.
add_compile_options("$<$<COMPILE_LANGUAGE:C,CXX>:-ffp-contract=off;-Wall;-Wextra;-Wshadow>")
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 13)
  add_compile_options(-Wno-restrict)  # false alarms inside std::string: GCC bug 105329
endif()
# GCC otherwise spends a tenth of its time collecting garbage. This lets it use 1 GB first.
add_compile_options($<$<COMPILE_LANG_AND_ID:CXX,GNU>:--param=ggc-min-heapsize=1048576>)
if(FP8CHECK_WERROR)
  add_compile_options($<$<COMPILE_LANGUAGE:C,CXX>:-Werror>)
endif()
if(FP8CHECK_SANITIZE)
  set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
  add_compile_options("$<$<COMPILE_LANGUAGE:C,CXX>:${sanitizers};-Og;-g1>")
  add_compile_definitions(_GLIBCXX_ASSERTIONS)
  add_link_options(${sanitizers})
endif()

include(tools/cmake/dependencies.cmake)
include(tools/cmake/groups.cmake)

add_subdirectory(reference)
add_subdirectory(device)
add_subdirectory(tools)

# What tools/run builds: the command, and the back ends that it loads at run time.
set(back_ends)
foreach(target fp8check-cuda fp8check-cublaslt fp8check-hip)
  if(TARGET ${target})
    list(APPEND back_ends ${target})
  endif()
endforeach()
add_custom_target(fp8check_with_back_ends)
add_dependencies(fp8check_with_back_ends fp8check fp8check-example ${back_ends})

if(SKBUILD)
  include(tools/cmake/wheel.cmake)
else()
  include(tools/cmake/install.cmake)
endif()

if(FP8CHECK_TESTS)
  enable_testing()
  add_subdirectory(property_tests)
  add_subdirectory(property_tests/mutation)
endif()
