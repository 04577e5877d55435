quire_library(quire_cuda_layers quire_cuda_device quire_kernels CUDA::cublasLt Threads::Threads)
