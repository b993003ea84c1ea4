constexpr int TILE = 16;

// launch: grid=(cdiv(N, TILE), cdiv(M, TILE)), block=(TILE, TILE)
__global__ void matmul(const float* a, const float* b, float* out, int M, int K, int N) {
    __shared__ float of_a[TILE][TILE], of_b[TILE][TILE];
    int x = threadIdx.x, y = threadIdx.y, row = blockIdx.y * TILE + y, column = blockIdx.x * TILE + x;
    float sum = 0;
    for (int start = 0; start < K; start += TILE) {
        of_a[y][x] = row < M && start + x < K ? a[row * K + start + x] : 0;
        of_b[y][x] = start + y < K && column < N ? b[(start + y) * N + column] : 0;
        __syncthreads();
        for (int k = 0; k < TILE; k++) sum += of_a[y][k] * of_b[k][x];
        __syncthreads();
    }
    if (row < M && column < N) out[row * N + column] = sum;
}
