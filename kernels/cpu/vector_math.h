// Vectorised loops over one row of floats, on the calling thread.

#ifndef QUIRE_KERNELS_CPU_VECTOR_MATH_H_
#define QUIRE_KERNELS_CPU_VECTOR_MATH_H_

#include "common/activation.h"
#include "kernels/layer_ops.h"

namespace quire::cpu {

// The name of the one in use.
const char* InstructionSet();

void AddRow(const float* x, int count, float* sum);
// `out` may be `x`.
void NormalizeRow(const float* x, int count, const Norm& norm, float* out);
// out = activation(gate) * up.
void GateRow(const float* gate, const float* up, int count,
             Activation activation, float* out);

// NaN if any element is NaN or +inf, and -inf if there are none.
float MaxLogit(const float* x, int count);
// The sum of exp(x - max).
float SumExp(const float* x, int count, float max);
// The first index from `begin` on with x >= floor, or `count`.
int FindAtLeast(const float* x, int begin, int count, float floor);
int CountGreater(const float* x, int count, float value);

}  // namespace quire::cpu

#endif  // QUIRE_KERNELS_CPU_VECTOR_MATH_H_
