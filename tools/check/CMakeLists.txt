file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
add_library(fp8check_check STATIC ${sources})
target_include_directories(fp8check_check PUBLIC include .)
target_link_libraries(fp8check_check
  PUBLIC fp8check_reference fp8check_emulated
  PRIVATE nlohmann_json::nlohmann_json ${CMAKE_DL_LIBS})
set_source_files_properties(io/catalog.cpp PROPERTIES
  COMPILE_DEFINITIONS FP8CHECK_VERSION="${PROJECT_VERSION}")
target_compile_options(fp8check_check PRIVATE $<$<CONFIG:Release>:-O2>)
