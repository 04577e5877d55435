if(NOT QUIRE_HAS_CUDA)
  return()
endif()
quire_test(cuda_layers_test quire_cuda_layers quire_cpu quire_kernel_testing)
