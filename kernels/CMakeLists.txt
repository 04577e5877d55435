quire_library(quire_kernels quire_common)

add_subdirectory(cpu)
if(QUIRE_HAS_CUDA)
  add_subdirectory(cuda)
endif()
