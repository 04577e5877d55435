if(NOT QUIRE_HAS_CUDA)
  return()
endif()

quire_test(cuda_device_test quire_cpu quire_cuda_sampling quire_kernel_testing)
