// The emulator's runtime, built once per machine, and the functions by which native.py drives it.

#include <link.h>

#include <exception>

#include "device_calls.h"
#include "host_calls.h"
#include "launch.h"

using namespace kernellab;

static int note_library(dl_phdr_info* library, size_t, void*) {
    std::vector<Region> constants;
    for (const auto* segment = library->dlpi_phdr; segment < library->dlpi_phdr + library->dlpi_phnum; segment++) {
        Address begin = library->dlpi_addr + segment->p_vaddr;
        if (segment->p_type == PT_GNU_RELRO || (segment->p_type == PT_LOAD && !(segment->p_flags & PF_W)))
            constants.push_back({begin, begin + segment->p_memsz, Space::Unwatched, ""});
    }
    if (!region_holding(constants, (Address)state.call.dynamic_shared, 1)) return 0;
    state.library_base = library->dlpi_addr;
    state.library_memory = constants;
    for (const Symbol* symbol = state.call.symbols; symbol < state.call.symbols + state.call.symbol_count; symbol++) {
        Address begin = state.library_base + symbol->offset;
        if (!symbol->is_shared) state.library_memory.push_back({begin, begin + symbol->size, Space::Variable, symbol->name});
    }
    return 1;
}

#pragma GCC visibility push(default)
extern "C" {

void kernellab_begin(const Call* call) {
    bool is_another_library = call->dynamic_shared != state.call.dynamic_shared;
    state.call = *call;
    if (is_another_library) dl_iterate_phdr(note_library, nullptr);
    state.report.clear();
    state.has_failed = state.has_launched = false;
    state.last_error = cudaSuccess;
}

// Returns the report: a line of JSON for each event.
const char* kernellab_end() {
    if (state.last_error) state.tell(Event("unheeded_error"));
    state.call.cores = state.call.is_checked = 0;
    fflush(stdout);
    return state.report.c_str();
}

// The name must outlive the region.
void kernellab_add_region(int64_t key, Address begin, Address end, Space space, const char* name, int64_t element_bytes) {
    state.memory.push_back({begin, end, space, name, element_bytes, key});
}

void kernellab_remove_region(int64_t key) {
    std::erase_if(state.memory, [&](const Region& region) { return region.key == key; });
}

// 0 when there is none.
int64_t kernellab_next_released_tensor() {
    if (state.released_tensors.empty()) return 0;
    int64_t handle = state.released_tensors.back();
    state.released_tensors.pop_back();
    return handle;
}

void kernellab_launch(void (*body)(const void*), const void* slots, size_t bytes, const unsigned* sizes, size_t shared) {
    Shape shape{{sizes[0], sizes[1], sizes[2]}, {sizes[3], sizes[4], sizes[5]}, shared};
    run_launch({shape, body, slots, bytes, 0, "", 0}, MaxSharedBytes);
}

void kernellab_call(void (*function)(const void*), const void* slots) {
    jmp_buf way_out;
    state.way_out = &way_out;
    try {
        if (!setjmp(way_out)) function(slots);
    } catch (const Abort&) {
    } catch (const std::exception& error) {
        state.fail(Event("exception").text("what", error.what()));
    } catch (...) {
        state.fail(Event("exception").text("what", "something that is not a std::exception"));
    }
    state.way_out = nullptr;
}
}
#pragma GCC visibility pop
