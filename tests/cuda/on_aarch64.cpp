// Drives the runtime as native.py does. Doubles live across barriers, in the registers that a switch must keep.
#include <cmath>
#include <cstdio>

struct Call { char* (*dynamic_shared)(); void* symbols; long symbol_count, stack_bytes, is_checked, cores; void *parallel, *python; };
extern "C" {
char* kernellab_find_dynamic_shared();
void kernellab_begin(const Call*);
const char* kernellab_end();
void kernellab_add_region(long, void*, void*, int, const char*, long);
}

__global__ void sum(double* out) {
    double a = threadIdx.x * 0.5, b = blockIdx.x + 1.0, total = 0;
    for (int round = 0; round < 3; round++) {
        double value = a * b;
        for (int d = 16; d; d /= 2) value += __shfl_xor_sync(~0u, value, d);
        total += value + __syncthreads_count(threadIdx.x < 10) + float(half(0.25f));
    }
    atomicAdd(out + blockIdx.x, total + a * b);
}

int main() {
    static double out[2];
#ifdef KERNELLAB_CHECKED
    Call call{kernellab_find_dynamic_shared, nullptr, 0, 65536, 1, 1};
    int blocks = 3;
#else
    Call call{kernellab_find_dynamic_shared, nullptr, 0, 65536, 0, 1};
    int blocks = 2;
#endif
    kernellab_begin(&call);
    kernellab_add_region(1, out, out + 2, 1, "out", 8);
    try {
        KERNELLAB_LAUNCH((sum), blocks, 64)(out);
    } catch (...) {
    }
    printf("%.2f %.2f\n%s", out[0], out[1], kernellab_end());
}
