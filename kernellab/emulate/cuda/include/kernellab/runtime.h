// What a built kernel calls in the emulator's runtime.
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "vectors.h"

#define KERNELLAB_THREAD_LOCAL __thread __attribute__((tls_model("initial-exec")))

#pragma GCC visibility push(default)

// To a kernel they are constants, so the checker's hooks pass them by. The runtime sets them when it switches threads.
#ifndef KERNELLAB_RUNTIME
extern const KERNELLAB_THREAD_LOCAL uint3 threadIdx, blockIdx, blockDim, gridDim;
#endif

namespace kernellab {

constexpr size_t MaxSharedBytes = 227 * 1024;  // an H100's

struct Shape {
    dim3 grid, block;
    size_t shared;
};

// Runs `body(arguments)` as every thread. `kernel` is null where the launch names a template without its arguments.
void launch(const Shape& shape, const void* kernel, void (*body)(const void*), const void* arguments, size_t bytes,
            const char* file, int line);

enum class WarpOperation : uint8_t { Sync, Shuffle, Ballot, Match, Add, Min, Max, And, Or, Xor };

// Waits for the lanes in `mask`, and combines their values. `source` is the lane that a shuffle reads.
uint64_t warp_operation(WarpOperation operation, unsigned mask, uint64_t value = 0, int source = 0);
// Waits for the block. Returns how many threads voted for, and how many against.
int2 barrier(int line, bool vote = false);
unsigned active_lanes();
// Lets other threads run now and then, in case this one is waiting for them in a loop.
void relax();
void reach_end_of_kernel();
void require_launch_bounds(unsigned threads, unsigned blocks = 0, unsigned cluster = 0);

// A warp's matrix in memory. Lane l holds the elements l, l + 32, … of its rows laid end to end.
struct Tile {
    int rows, columns, element_bytes;
    unsigned leading_dimension;
    bool is_row_major;
};
void load_tile(void* elements, const void* memory, const Tile& tile);
void store_tile(void* memory, const void* elements, const Tile& tile);
void multiply_tiles(double* sums, const double* a, const double* b, int rows, int columns, int depth);

uint64_t nanoseconds();

[[noreturn]] void fail_assertion(const char* condition);
[[noreturn]] void stop(const char* call, int status);
[[noreturn]] void unsupported(const char* what);

// For torch/extension.h: a request as JSON, answered by extension.py.
const int64_t* ask_python(const char* request);
void release_tensor(int64_t handle);

}  // namespace kernellab

#pragma GCC visibility pop
