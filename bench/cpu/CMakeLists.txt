add_executable(cpu_bench kernels.cc)
set_target_properties(cpu_bench PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/bench-bin)
target_link_libraries(cpu_bench PRIVATE quire_cpu benchmark::benchmark)
