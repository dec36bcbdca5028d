find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module
  ${SKBUILD_SABI_COMPONENT})
find_package(nanobind CONFIG REQUIRED)

add_compile_options(-Wno-shadow)  # for nanobind's own sources, which are built here
nanobind_add_module(fp8check_python STABLE_ABI NB_SUPPRESS_WARNINGS
  module.cpp function.cpp numerics.cpp)
set_target_properties(fp8check_python PROPERTIES OUTPUT_NAME _core)
target_link_libraries(fp8check_python PRIVATE fp8check_cli)
# Other modules in the process bring their own copies of our dependencies.
target_link_options(fp8check_python PRIVATE LINKER:--exclude-libs,ALL)
