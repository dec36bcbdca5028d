file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/*.cpp oracle/*.cpp)
add_library(fp8check_reference STATIC ${sources})
target_include_directories(fp8check_reference PUBLIC include src .)
target_link_libraries(fp8check_reference
  PUBLIC fmt::fmt PRIVATE Eigen3::Eigen hwy::hwy TBB::tbb Boost::headers)
# Highway compiles a source by including it once for each instruction set. oracle.cpp gives its own
# encode and decode the names of those that it checks.
fp8check_compile_by_folder(fp8check_reference ${CMAKE_CURRENT_SOURCE_DIR}
  ALONE "^oracle/oracle|^src/fast/(attention|cast|dense|eigen|gemm_bound|multiply|outputs|parametric|quantizer|vectorised)")

# Position-independent code would not inline the functions that run for each element.
target_compile_options(fp8check_reference PRIVATE -fno-semantic-interposition)
if(FP8CHECK_SANITIZE)
  target_compile_options(fp8check_reference PRIVATE -O1)  # the hot loops need inlining
endif()

# Nothing reads the floating-point flags, and keeping them stops a loop with a choice in it from
# being vectorised.
set_source_files_properties(src/attention/bound.cpp src/attention/cast_weights.cpp
  src/attention/schedule.cpp src/fast/attention.cpp src/fast/attention_replay.cpp src/fast/cast.cpp
  PROPERTIES COMPILE_OPTIONS -fno-trapping-math)
