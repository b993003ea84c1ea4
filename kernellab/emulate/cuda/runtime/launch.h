// A launch: its limits, and its blocks spread over the cores.
#pragma once

#include "block.h"

namespace kernellab {

// Blocks start in order, and those before a failed one still run, so the same fault is reported every time.
class Grid {
public:
    explicit Grid(const Launch& launch)
        : launch_(launch), batch_(std::clamp<int64_t>(launch.blocks / (state.call.cores * 16), 1, 64)) {}

    void run() {
        auto work = [](void* grid) { ((Grid*)grid)->run_blocks(); };
        if (state.call.parallel && state.call.cores > 1 && launch_.blocks > 1) state.call.parallel(work, this, state.call.cores, 0);
        else work(this);
        fflush(stdout);
        if (state.call.is_checked) state.tell(Event("traffic").number("loaded", traffic_.loaded).number("stored", traffic_.stored));
        if (fault_.empty()) return;
        state.report += fault_;
        state.has_failed = true;
    }

private:
    struct Owner {
        Block* block = new Block;
        ~Owner() { delete block; }
    };

    void run_blocks() {
        static thread_local Owner owner;
        Block& block = *owner.block;
        if (!block.prepare(launch_)) return keep_fault(0, Event("out_of_memory").number("is_fatal", 1).line());
        block.checker = state.call.is_checked ? new Checker(launch_) : nullptr;
        for (int64_t number = 0, end = 0;; number++) {
            if (number == end) number = __atomic_fetch_add(&next_, batch_, __ATOMIC_RELAXED), end = number + batch_;
            if (number >= __atomic_load_n(&end_, __ATOMIC_RELAXED)) break;
            if (!block.run(number)) keep_fault(number, block.fault);
        }
        if (block.checker) add_traffic(block.checker->traffic);
        delete block.checker;
    }

    void add_traffic(Traffic more) {
        SpinLock held(state.lock);
        traffic_.loaded += more.loaded, traffic_.stored += more.stored;
    }

    void keep_fault(int64_t number, const std::string& fault) {
        SpinLock held(state.lock);
        if (number >= end_) return;
        fault_ = fault;
        __atomic_store_n(&end_, number, __ATOMIC_RELAXED);
    }

    const Launch& launch_;
    const int64_t batch_;
    int64_t end_ = launch_.blocks;
    std::string fault_;
    Traffic traffic_;
    alignas(64) int64_t next_ = 0;
};

inline bool is_within(dim3 sizes, dim3 limits) {
    return sizes.x - 1 < limits.x && sizes.y - 1 < limits.y && sizes.z - 1 < limits.z;
}

inline size_t shared_allowance(const void* kernel) {
    for (auto [allowed, bytes] : state.shared_allowances)
        if ((!kernel || kernel == allowed) && bytes > DefaultSharedBytes) return bytes;
    return 0;
}

// As on a GPU, a refused launch does nothing but leave an error for cudaGetLastError.
inline void run_launch(Launch launch, size_t allowance) {
    auto [grid, block, shared] = launch.shape;
    launch.blocks = int64_t(grid.x) * grid.y * grid.z;
    launch.max_shared = allowance ? MaxSharedBytes : DefaultSharedBytes;
    bool fits = is_within(grid, {0x7fffffff, 65535, 65535}) && is_within(block, {1024, 1024, 64}) && block.x * block.y * block.z <= MaxThreads;
    if (state.call.is_checked && !std::exchange(state.has_launched, true)) state.tell(Event("launched"));
    if (fits && shared <= std::max(allowance, DefaultSharedBytes)) return Grid(launch).run();
    if (allowance) launch.max_shared = allowance;
    state.last_error = fits ? cudaErrorInvalidValue : cudaErrorInvalidConfiguration;
    state.tell(launch.refusal());
}

void launch(const Shape& shape, const void* kernel, void (*body)(const void*), const void* arguments, size_t bytes,
            const char* file, int line) {
    if (running) fail_here(Event("unsupported").text("what", "a launch from within a kernel"), CALLER);
    if (!state.call.cores) return;  // from a static initialiser, while the library loads
    if (!state.has_failed) run_launch({shape, body, arguments, bytes, 0, file, line}, shared_allowance(kernel));
    if (state.has_failed) throw Abort();
}

}  // namespace kernellab
