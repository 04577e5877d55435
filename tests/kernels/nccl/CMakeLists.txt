if(NOT QUIRE_HAS_CUDA)
  return()
endif()

quire_test(nccl_test quire_nccl quire_cuda_device quire_kernel_testing)
