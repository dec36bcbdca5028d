find_package(GTest REQUIRED)
find_package(rapidcheck REQUIRED)
include(GoogleTest)

# Tests spend longer being compiled than being run.
if(NOT FP8CHECK_SANITIZE)
  add_compile_options(-Og)
endif()

add_library(test_support STATIC support/paths.cpp support/property.cpp)
target_link_libraries(test_support PRIVATE GTest::gtest rapidcheck)
target_include_directories(test_support PUBLIC .)
target_compile_definitions(test_support PRIVATE FP8CHECK_SOURCE_DIR="${PROJECT_SOURCE_DIR}")

# One program for each folder. Each file of tests has a namespace of its own, since they are compiled
# together. Tests whose suite starts with "Slow" run only in `tools/test --slow`.
function(fp8check_tests folder)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${folder}/*.cpp)
  if(NOT sources)
    return()
  endif()
  add_executable(${folder}_tests ${sources})
  target_link_libraries(${folder}_tests PRIVATE
    ${ARGN} test_support GTest::gtest_main GTest::gmock rapidcheck)
  fp8check_compile_by_folder(${folder}_tests ${CMAKE_CURRENT_SOURCE_DIR}/${folder})
  gtest_discover_tests(${folder}_tests NO_PRETTY_VALUES DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60)
endfunction()

# Built only from outside, against the installed library. Lint finds its flags here.
add_subdirectory(installed/project EXCLUDE_FROM_ALL)

add_subdirectory(fuzz EXCLUDE_FROM_ALL)

fp8check_tests(reference fp8check_reference hwy::hwy)
fp8check_tests(device fp8check_emulated fp8check_reference ${CMAKE_DL_LIBS})
fp8check_tests(example fp8check_check)
fp8check_tests(tools fp8check_check nlohmann_json::nlohmann_json)
add_test(NAME Scripts.BuildGpuCodeForTheGpusPresent COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/scripts/gpu_targets_test)
add_library(unruly MODULE support/unruly_plugin.c)
target_link_libraries(unruly PRIVATE fp8check_plugin m)
add_dependencies(tools_tests unruly fp8check fp8check-example)
