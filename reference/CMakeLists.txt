file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/*.cpp oracle/*.cpp)
add_library(fp8check_reference STATIC ${sources})
target_include_directories(fp8check_reference PUBLIC include src .)
target_link_libraries(fp8check_reference
  PUBLIC fmt::fmt-header-only
  PRIVATE Eigen3::Eigen hwy::hwy TBB::tbb Boost::headers)
