quire_library(quire_gloo quire_kernels gloo)
