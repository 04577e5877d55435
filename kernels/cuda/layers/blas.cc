#include "kernels/cuda/layers/blas.h"

#include "common/status.h"

namespace quire::cuda {
namespace {

// cuBLAS is column-major, so it sees each matrix transposed.
void Describe(const Matrix& matrix, cublasLtMatrixLayoutOpaque_t& layout) {
  cublasLtMatrixLayoutInit(
      &layout, matrix.dtype == DType::kFloat32 ? CUDA_R_32F : CUDA_R_16BF,
      matrix.cols, matrix.rows, matrix.stride);
}

}  // namespace

struct Blas::Problem {
  Problem(const Matrix& x, const Matrix& weight, const Matrix& out) {
    cublasLtMatmulDescInit(&operation, CUBLAS_COMPUTE_32F, CUDA_R_32F);
    const cublasOperation_t transpose = CUBLAS_OP_T;
    cublasLtMatmulDescSetAttribute(&operation, CUBLASLT_MATMUL_DESC_TRANSA,
                                   &transpose, sizeof(transpose));
    Describe(weight, a);
    Describe(x, b);
    Describe(out, c);
  }

  cublasLtMatmulDescOpaque_t operation{};
  cublasLtMatrixLayoutOpaque_t a{};
  cublasLtMatrixLayoutOpaque_t b{};
  cublasLtMatrixLayoutOpaque_t c{};
};

Blas::Blas(CudaDevice& device, std::span<std::byte> workspace)
    : device_(device), workspace_(workspace) {
  int device_id = 0;
  device.Check(cudaGetDevice(&device_id), "cudaGetDevice");
  starter_ = std::thread([this, device_id] { Start(device_id); });
}

Blas::~Blas() {
  if (starter_.joinable()) starter_.join();
  if (handle_ != nullptr) cublasLtDestroy(handle_);
}

void Blas::Start(int device_id) {
  cudaSetDevice(device_id);
  // Whatever this thread calls must not spoil a capture on another.
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  cudaThreadExchangeStreamCaptureMode(&mode);
  start_status_ = cublasLtCreate(&handle_);
  if (start_status_ != CUBLAS_STATUS_SUCCESS) return;
  // The first choice of an algorithm loads the library's tables.
  const Matrix square{nullptr, DType::kBFloat16, 4096, 4096, 4096};
  Problem problem(square, square, square);
  cublasLtMatmulAlgo_t unused;
  Choose(problem, unused);
}

cublasStatus_t Blas::Choose(Problem& problem, cublasLtMatmulAlgo_t& algorithm) {
  cublasLtMatmulPreferenceOpaque_t preference{};
  cublasLtMatmulPreferenceInit(&preference);
  const auto prefer = [&](cublasLtMatmulPreferenceAttributes_t name,
                          auto value) {
    cublasLtMatmulPreferenceSetAttribute(&preference, name, &value,
                                         sizeof(value));
  };
  prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, uint64_t{workspace_.size()});
  // Partial sums stay in float32, and are added in a fixed order.
  prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
         uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
  for (const auto alignment : {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES,
                               CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
                               CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES,
                               CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES}) {
    prefer(alignment, uint32_t{16});
  }
  cublasLtMatmulHeuristicResult_t best{};
  int found = 0;
  const cublasStatus_t status = cublasLtMatmulAlgoGetHeuristic(
      handle_, &problem.operation, &problem.a, &problem.b, &problem.c,
      &problem.c, &preference, 1, &best, &found);
  if (status != CUBLAS_STATUS_SUCCESS) return status;
  algorithm = best.algo;
  return found > 0 ? status : CUBLAS_STATUS_NOT_SUPPORTED;
}

cublasStatus_t Blas::Run(const Matrix& x, const Matrix& weight,
                         const Matrix& out) {
  if (starter_.joinable()) starter_.join();
  if (start_status_ != CUBLAS_STATUS_SUCCESS) return start_status_;
  Problem problem(x, weight, out);
  const auto [entry, is_new] =
      algorithms_.try_emplace({x.rows, x.cols, out.cols, x.stride,
                               weight.stride, out.stride, SizeOf(out.dtype)});
  if (is_new) {
    const cublasStatus_t status = Choose(problem, entry->second);
    if (status != CUBLAS_STATUS_SUCCESS) {
      algorithms_.erase(entry);
      return status;
    }
  }
  const float one = 1;
  const float zero = 0;
  return cublasLtMatmul(handle_, &problem.operation, &one, weight.data,
                        &problem.a, x.data, &problem.b, &zero, out.data,
                        &problem.c, out.data, &problem.c, &entry->second,
                        workspace_.data(), workspace_.size(), device_.stream());
}

void Blas::Multiply(const Matrix& x, const Matrix& weight, const Matrix& out) {
  const cublasStatus_t status = Run(x, weight, out);
  if (status == CUBLAS_STATUS_SUCCESS) return;
  device_.Fail(absl::InternalError(
      Concat("cuBLASLt failed on [", x.rows, ", ", x.cols, "] x [", weight.cols,
             ", ", weight.rows, "]: ", cublasLtGetStatusString(status))));
}

}  // namespace quire::cuda
