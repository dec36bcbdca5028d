if(FP8CHECK_BENCHMARKS)
  add_subdirectory(bench)
endif()
