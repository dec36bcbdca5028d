file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/*.cpp oracle/*.cpp)
add_library(fp8check_reference STATIC ${sources})
target_include_directories(fp8check_reference PUBLIC include src .)
target_link_libraries(fp8check_reference
  PRIVATE Eigen3::Eigen hwy::hwy TBB::tbb Boost::headers)
if(FP8CHECK_SANITIZE)
  # Instrumenting fmt again in each file would double its compile time. The hot loops need inlining.
  target_link_libraries(fp8check_reference PUBLIC fmt::fmt)
  target_compile_options(fp8check_reference PRIVATE -O1)
else()
  target_link_libraries(fp8check_reference PUBLIC fmt::fmt)
endif()

# More builds of Eigen's product, chosen at run time: see src/fast/eigen_product.h. They are always
# optimised, so that no inline function of the standard library is left for the linker to share.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma)
  set(avx512 ${avx2} -mavx512f -mavx512dq)
  foreach(isa avx2 avx512)
    add_library(fp8check_${isa} OBJECT src/fast/eigen_product.cpp)
    target_include_directories(fp8check_${isa} PRIVATE src)
    target_compile_definitions(fp8check_${isa} PRIVATE FP8CHECK_ISA=${isa} Eigen=Eigen_${isa})
    # GCC 12 warns about its own AVX-512 header.
    target_compile_options(fp8check_${isa} PRIVATE ${${isa}} -O2 -fno-sanitize=all
      "$<$<CXX_COMPILER_ID:GNU>:-Wno-uninitialized;-Wno-maybe-uninitialized>")
    target_link_libraries(fp8check_${isa} PRIVATE Eigen3::Eigen)
    target_sources(fp8check_reference PRIVATE $<TARGET_OBJECTS:fp8check_${isa}>)
  endforeach()
  set_source_files_properties(src/fast/dense.cpp PROPERTIES COMPILE_DEFINITIONS FP8CHECK_EIGEN_X86)
endif()
