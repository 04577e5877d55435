if(NOT QUIRE_HAS_CUDA)
  return()
endif()

add_executable(sampling_bench main.cc)
target_link_libraries(sampling_bench PRIVATE quire_cuda_sampling quire_kernel_testing)
