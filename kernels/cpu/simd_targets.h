// Chooses the instruction sets to compile for. Include it before Highway.

#ifndef QUIRE_KERNELS_CPU_SIMD_TARGETS_H_
#define QUIRE_KERNELS_CPU_SIMD_TARGETS_H_

// This leaves AVX-512, AVX2, NEON and portable 128-bit code, in all of which
// the vector length is a constant. GCC before 12.3 would otherwise get a
// one-lane fallback.
#define HWY_BROKEN_EMU128 0
#define HWY_DISABLED_TARGETS \
  ~(HWY_AVX3 | HWY_AVX2 | HWY_NEON | HWY_EMU128 | HWY_SCALAR)

#endif  // QUIRE_KERNELS_CPU_SIMD_TARGETS_H_
