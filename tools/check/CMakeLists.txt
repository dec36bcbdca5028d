file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
add_library(fp8check_check STATIC ${sources})
target_include_directories(fp8check_check PUBLIC include .)
target_link_libraries(fp8check_check
  PUBLIC fp8check_reference fp8check_emulated
  PRIVATE nlohmann_json::nlohmann_json ${CMAKE_DL_LIBS})
target_compile_definitions(fp8check_check PRIVATE FP8CHECK_VERSION="${PROJECT_VERSION}")
fp8check_compile_by_folder(fp8check_check ${CMAKE_CURRENT_SOURCE_DIR} WITH
  io/=core faults/=judge selftest/=run sweep/=report
  "library/|ops/(linear|mma|moe)/=ops/gemm" ops/kv_store/=ops/attention "ops/(convert|rowwise)/=ops/quant"
  "ops/.*(faults|mutants)[./]=lists_of_faults")
target_compile_options(fp8check_check PRIVATE $<$<CONFIG:Release>:-O2>)
# These have no loop over a tensor's elements, or only simple ones.
fp8check_optimise_less(fp8check_check -Og report)
fp8check_optimise_less(fp8check_check -O1 core identify run lists_of_faults)
