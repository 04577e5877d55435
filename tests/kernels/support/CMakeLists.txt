quire_library(quire_kernel_testing quire_kernels GTest::gtest)
