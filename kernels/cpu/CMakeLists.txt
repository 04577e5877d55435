quire_library(quire_cpu quire_kernels hwy::hwy)
# A compiler that fuses multiplies and adds as it likes could round a row differently in different batches.
target_compile_options(quire_cpu PRIVATE -ffp-contract=off)
