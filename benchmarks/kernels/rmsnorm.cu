#include <cuda_bf16.h>

__device__ float warp_sum(float value) {
    for (int distance = 16; distance > 0; distance /= 2) value += __shfl_xor_sync(0xffffffff, value, distance);
    return value;
}

// launch: grid=M, block=256
__global__ void rmsnorm(const __nv_bfloat16* x, const __nv_bfloat16* w, __nv_bfloat16* out, int N) {
    __shared__ float of_warp[8];
    size_t row = size_t(blockIdx.x) * N;
    float squares = 0;
    for (int i = threadIdx.x; i < N; i += blockDim.x) {
        float value = __bfloat162float(x[row + i]);
        squares += value * value;
    }
    squares = warp_sum(squares);
    if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = squares;
    __syncthreads();
    squares = 0;
    for (float part : of_warp) squares += part;
    float scale = rsqrtf(squares / N + 1e-6f);
    for (int i = threadIdx.x; i < N; i += blockDim.x)
        out[row + i] = __float2bfloat16(__bfloat162float(x[row + i]) * scale * __bfloat162float(w[i]));
}
