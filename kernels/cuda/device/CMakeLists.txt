quire_library(quire_cuda_device quire_kernels CUDA::cudart_static)
