// The functions of include/kernellab/runtime.h that threads call.
#pragma once

#include <time.h>

#include "hooks.h"

namespace kernellab {

uint64_t warp_operation(WarpOperation operation, unsigned mask, uint64_t value, int source) {
    return this_block(CALLER).warp_operation(operation, mask, value, source, CALLER);
}
int2 barrier(int line, bool vote) { return this_block(CALLER).barrier(line, vote, CALLER); }
unsigned active_lanes() { return this_block(CALLER).converge(CALLER); }
void relax() { this_block(CALLER).relax(); }
void reach_end_of_kernel() { this_block(CALLER).reach_end(); }

void require_launch_bounds(unsigned threads, unsigned, unsigned) {
    if (blockDim.x * blockDim.y * blockDim.z > threads) fail_block(this_block(CALLER).launch().refusal(0, threads));
}

uint64_t nanoseconds() {
    timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000ull + now.tv_nsec;
}

void fail_assertion(const char* condition) { fail_here(Event("assertion").text("condition", condition), CALLER); }
void stop(const char* call, int status) { fail_here(Event("stopped").text("call", call).number("status", status), CALLER); }
void unsupported(const char* what) { fail_here(Event("unsupported").text("what", what), CALLER); }

static void synchronise_whole_warp(Address caller) {
    this_block(caller).warp_operation(WarpOperation::Sync, ~0u, 0, 0, caller);
}

static void move_tile(char* elements, char* memory, const Tile& tile, unsigned access, Address caller) {
    synchronise_whole_warp(caller);
    size_t size = tile.element_bytes, stride = tile.leading_dimension * size;
    if ((Address)memory % 16 || stride % 16)
        fail_here(Event("misaligned_tile").number("offset", (Address)memory % 32).number("stride", stride), caller);
    for (int at = running->current % WarpSize; at < tile.rows * tile.columns; at += WarpSize, elements += size) {
        int row = at / tile.columns, column = at % tile.columns;
        char* element = memory + (tile.is_row_major ? row * stride + column * size : column * stride + row * size);
        if (running->checker) check_rare(element, size, size, access | Uncounted, caller);
        access == Write ? memcpy(element, elements, size) : memcpy(elements, element, size);
    }
    synchronise_whole_warp(caller);
}

void load_tile(void* elements, const void* memory, const Tile& tile) { move_tile((char*)elements, (char*)memory, tile, Read, CALLER); }
void store_tile(void* memory, const void* elements, const Tile& tile) { move_tile((char*)elements, (char*)memory, tile, Write, CALLER); }

// Once its lanes have met, no other warp runs until this one waits for something else, so all share one buffer.
void multiply_tiles(double* sums, const double* a, const double* b, int rows, int columns, int depth) {
    synchronise_whole_warp(CALLER);
    if (running->living_lanes() != ~0u) fail_here(Event("partial_warp"), CALLER);
    auto& [whole_a, whole_b] = running->tiles;
    int lane = running->current % WarpSize;
    for (int at = lane; at < rows * depth; at += WarpSize) whole_a[at] = *a++;
    for (int at = lane; at < depth * columns; at += WarpSize) whole_b[at] = *b++;
    synchronise_whole_warp(CALLER);
    for (int at = lane; at < rows * columns; at += WarpSize) {
        const double *row = whole_a + at / columns * depth, *column = whole_b + at % columns;
        double sum = 0;
        for (int k = 0; k < depth; k++) sum += row[k] * column[k * columns];
        *sums++ += sum;
    }
}

}  // namespace kernellab
