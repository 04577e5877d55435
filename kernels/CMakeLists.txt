quire_library(quire_kernels quire_common)

if(EXISTS ${CMAKE_CURRENT_SOURCE_DIR}/cpu/CMakeLists.txt)
  add_subdirectory(cpu)
endif()
if(QUIRE_HAS_CUDA)
  add_subdirectory(cuda)
endif()
