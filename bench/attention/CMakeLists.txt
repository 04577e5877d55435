if(NOT QUIRE_HAS_CUDA)
  return()
endif()

quire_folder_sources(sources)
add_executable(attention_bench ${sources})
target_link_libraries(attention_bench PRIVATE quire_cuda_attention quire_kernel_testing)
