if(NOT QUIRE_HAS_CUDA)
  return()
endif()

quire_test(cuda_attention_test quire_cuda_attention quire_cpu quire_kernel_testing)
