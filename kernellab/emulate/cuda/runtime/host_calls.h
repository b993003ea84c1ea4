// The functions of include/kernellab/host_api.h that need the runtime.
#pragma once

#include "block.h"

namespace kernellab {

constexpr size_t AllocationPadding = 4096;  // so that an overrun does not land in the next allocation
constexpr int64_t Allocated = -1;           // the key of such regions

static cudaError_t refuse(const char* reason, Address caller, cudaError_t error = cudaErrorInvalidValue) {
    state.tell(Event("refused_call").text("reason", reason).number("site", site_of(caller)));
    return state.last_error = error;
}

cudaError_t allocate_memory(void** pointer, size_t bytes, bool is_managed) {
    *pointer = nullptr;
    if (!bytes) return cudaSuccess;
    if (bytes > SIZE_MAX / 2 || posix_memalign(pointer, 256, bytes + AllocationPadding))
        return refuse("there is not enough memory", CALLER, cudaErrorMemoryAllocation);
    if (state.call.is_checked) memset(*pointer, 0xff, bytes);
    Address begin = (Address)*pointer;
    state.memory.push_back({begin, begin + bytes, is_managed ? Space::Managed : Space::Device, "an allocation", 0, Allocated});
    return cudaSuccess;
}

cudaError_t free_memory(void* pointer) {
    auto is_it = [&](const Region& region) { return region.key == Allocated && region.begin == (Address)pointer; };
    if (pointer && !std::erase_if(state.memory, is_it)) return refuse("the pointer was not allocated, or is already freed", CALLER);
    free(pointer);
    return cudaSuccess;
}

static const char* fault_in_range(const void* pointer, size_t bytes, bool must_be_on_device) {
    if (!bytes || !state.call.is_checked) return nullptr;
    for (const auto* regions : {&state.memory, &state.library_memory})
        if (region_holding(*regions, (Address)pointer, bytes)) return nullptr;
    if (region_holding(state.memory, (Address)pointer, 1) || region_holding(state.library_memory, (Address)pointer, 1))
        return "the range goes past the end of its tensor or allocation";
    return must_be_on_device ? "the pointer is not to device memory" : pointer ? nullptr : "the pointer is null";
}

cudaError_t copy_memory(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
    bool on_device = kind == cudaMemcpyDeviceToDevice;
    const char* fault = fault_in_range(to, bytes, on_device || kind == cudaMemcpyHostToDevice);
    if (fault || (fault = fault_in_range(from, bytes, on_device || kind == cudaMemcpyDeviceToHost))) return refuse(fault, CALLER);
    memmove(to, from, bytes);
    return cudaSuccess;
}

cudaError_t fill_memory(void* to, int value, size_t bytes) {
    if (const char* fault = fault_in_range(to, bytes, true)) return refuse(fault, CALLER);
    memset(to, value, bytes);
    return cudaSuccess;
}

cudaError_t allow_shared_memory(const void* kernel, size_t bytes) {
    if (bytes > MaxSharedBytes) return refuse("a block may have at most 232,448 bytes of shared memory", CALLER);
    std::erase_if(state.shared_allowances, [&](auto allowance) { return allowance.first == kernel; });
    state.shared_allowances.insert(state.shared_allowances.begin(), {kernel, bytes});
    return cudaSuccess;
}

cudaError_t last_error(bool clear) {
    cudaError_t error = state.last_error;
    if (clear) state.last_error = cudaSuccess;
    return error;
}

const int64_t* ask_python(const char* request) { return state.call.python(request); }
void release_tensor(int64_t handle) { state.released_tensors.push_back(handle); }

}  // namespace kernellab
