# libFuzzer needs clang. Only the parsers are compiled again with it: they come before the library's
# own objects, which supply the rest. So each of its groups of folders is here whole, or not at all.
set(check ${PROJECT_SOURCE_DIR}/tools/check)
file(GLOB parsers CONFIGURE_DEPENDS ${check}/io/*.cpp ${check}/core/*.cpp ${check}/report/*.cpp
  ${check}/sweep/*.cpp ${check}/sweep/tables/*.cpp ${check}/identify/*.cpp)
add_library(fuzzed_parsers OBJECT ${parsers})
fp8check_compile_by_folder(fuzzed_parsers ${check})
target_compile_definitions(fuzzed_parsers PRIVATE FP8CHECK_VERSION="${PROJECT_VERSION}")
set_target_properties(fuzzed_parsers PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
target_link_libraries(fuzzed_parsers PUBLIC fp8check_check PRIVATE nlohmann_json::nlohmann_json)

add_executable(fuzzer fuzzer.cpp)
target_link_libraries(fuzzer PRIVATE fuzzed_parsers)
set(as_clang ${CMAKE_CURRENT_SOURCE_DIR}/as-clang)
set_target_properties(fuzzed_parsers fuzzer PROPERTIES
  CXX_COMPILER_LAUNCHER ${as_clang} CXX_LINKER_LAUNCHER ${as_clang})
