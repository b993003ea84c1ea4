// Runs the threads of one block on one OS thread, a fiber each.
//
// A thread runs until it has to wait. Its warp then gets as far as it can before the next warp starts, so that a
// missing barrier shows in the result. A thread that never waits hands its stack to the next, with no switch at all.
#pragma once

#include "checker.h"
#include "fibers.h"

namespace kernellab {

class Block;
inline KERNELLAB_THREAD_LOCAL Block* running;

#define FOR_EACH_LANE(lane, lanes) for (unsigned rest = (lanes), lane; rest && (lane = __builtin_ctz(rest), true); rest &= rest - 1)

class Block {
public:
    Stacks stacks;
    Checker* checker = nullptr;
    int current = 0;
    std::string fault;
    double tiles[2][512];  // the operands of the warp that is multiplying

    bool prepare(const Launch& launch) {
        launch_ = &launch;
        blockDim = launch.shape.block, gridDim = launch.shape.grid;
        size_ = blockDim.x * blockDim.y * blockDim.z, warp_count_ = (size_ + WarpSize - 1) / WarpSize;
        for (int number = 0; number < size_; number++) threads_[number].index = position(number, blockDim);
        return stacks.reserve(size_, state.call.stack_bytes);
    }

    // Returns whether it ran to its end. If not, `fault` says why.
    bool run(int64_t number) {
        blockIdx = position(number, gridDim);
        for (int warp = 0; warp < warp_count_; warp++) {
            unsigned lanes = ~0u >> std::max((warp + 1) * WarpSize - size_, 0);
            warps_[warp] = {.alive = lanes, .ready = lanes, .unstarted = lanes};
        }
        first_at_barrier_ = ran_to_end_ = -1;
        votes_ = {}, current = 0;
        fault.clear();
        if (checker) checker->begin_block(number);
        running = this;
        resume(&scheduler_, next_thread());
        running = nullptr;
        if (checker) checker->pass_barrier();
        return fault.empty();
    }

    [[noreturn]] void fail(Event event) {
        fault = event.number("is_fatal", 1).line();
        kernellab_switch(&threads_[current].stack, scheduler_);
        __builtin_unreachable();
    }

    int2 barrier(int line, bool vote, Address caller) {
        if (checker) compare_barriers(line, caller);
        (vote ? votes_.x : votes_.y)++;
        wait(&Warp::at_barrier);
        return last_votes_;
    }

    uint64_t warp_operation(WarpOperation operation, unsigned mask, uint64_t value, int source, Address caller) {
        Thread& thread = threads_[current];
        if (!(mask & own_lane())) fail(by_this_thread("outside_mask", caller).number("mask", mask).number("lane", current % WarpSize));
        thread.operation = operation, thread.mask = mask, thread.value = value, thread.source = source, thread.caller = caller;
        wait(&Warp::in_operation);
        return thread.result;
    }

    // Waits for the lanes that would come here together on a GPU, and returns them.
    unsigned converge(Address caller) {
        threads_[current].caller = caller;
        wait(&Warp::converging);
        return threads_[current].result;
    }

    void relax() {
        if (++spins_ % Patience == 0) wait(&Warp::paused);
    }

    void reach_end() { ran_to_end_ = current; }
    unsigned living_lanes() const { return warps_[current / WarpSize].alive; }
    const Launch& launch() const { return *launch_; }

private:
    static constexpr unsigned Patience = 1024;

    struct Thread {
        void* stack;
        uint3 index;
        unsigned mask;
        uint64_t value, result;
        Address caller;
        int source;
        WarpOperation operation;
    };

    // Sets of lanes. A living lane that is not running is in one of the middle five.
    struct Warp {
        unsigned alive, ready, at_barrier, in_operation, converging, paused, unstarted;
    };

    unsigned own_lane() const { return 1u << current % WarpSize; }

    // Returns whether the thread has yet to start.
    bool enter(int thread) {
        current = thread;
        threadIdx = threads_[thread].index;
        unsigned& unstarted = warps_[thread / WarpSize].unstarted;
        if (!(unstarted & own_lane())) return false;
        unstarted &= ~own_lane();
        return true;
    }

    KERNELLAB_INLINE void resume(void** from, int thread) {
        kernellab_switch(from, enter(thread) ? stacks.start(thread, run_threads) : threads_[thread].stack);
    }

    KERNELLAB_INLINE void wait(unsigned Warp::*reason) {
        warps_[current / WarpSize].*reason |= own_lane();
        if (int next = next_thread(); next != current) resume(&threads_[current].stack, next);
    }

    static void run_threads() {
        Block& block = *running;
        const Launch& launch = *block.launch_;
        int next;
        do {
            launch.body(launch.arguments);
            block.warps_[block.current / WarpSize].alive &= ~block.own_lane();
            next = block.next_thread();
        } while (next >= 0 && block.enter(next));
        void* abandoned;
        kernellab_switch(&abandoned, next < 0 ? block.scheduler_ : block.threads_[next].stack);
    }

    // -1 when all have ended.
    KERNELLAB_INLINE int next_thread() {
        int warp = unsigned(current) / WarpSize;
        if (!warps_[warp].ready && (warp = next_warp(warp)) < 0) return -1;
        unsigned& ready = warps_[warp].ready;
        int lane = __builtin_ctz(ready);
        ready &= ready - 1;
        return warp * WarpSize + lane;
    }

    __attribute__((noinline)) int next_warp(int warp) {
        for (;; warp = 0) {
            for (int tried = 0; tried < warp_count_; tried++, warp = warp + 1 < warp_count_ ? warp + 1 : 0) {
                if (!warps_[warp].ready && warps_[warp].in_operation) finish_operations(warp);
                if (!warps_[warp].ready && warps_[warp].converging) finish_converging(warp);
                if (warps_[warp].ready) return warp;
            }
            if (release(&Warp::paused)) continue;
            for (int stuck = 0; stuck < warp_count_; stuck++)
                if (warps_[stuck].in_operation) fail_stuck(stuck);
            if (!release(&Warp::at_barrier)) return -1;
            pass_barrier();
        }
    }

    bool release(unsigned Warp::*reason) {
        unsigned any = 0;
        for (Warp* warp = warps_; warp < warps_ + warp_count_; warp++) any |= warp->ready = warp->*reason, warp->*reason = 0;
        return any;
    }

    void compare_barriers(int line, Address caller) {
        if (first_at_barrier_ < 0) first_at_barrier_ = current, barrier_line_ = line, barrier_caller_ = caller;
        if (line != barrier_line_) fail(divergence(current).number("other_site", site_of(caller)));
    }

    // Threads that have left by `return` count as arrived, as on a GPU. Those that went around the barrier do not.
    void pass_barrier() {
        if (checker && ran_to_end_ >= 0) fail(divergence(ran_to_end_));
        if (checker) checker->pass_barrier();
        last_votes_ = votes_, votes_ = {}, first_at_barrier_ = -1;
    }

    __attribute__((noinline, cold)) Event divergence(int other) const {
        Event event("divergent_barrier");
        event.number("site", site_of(barrier_caller_)).triple("block", blockIdx).triple("thread", threads_[first_at_barrier_].index);
        return event.triple("other_thread", threads_[other].index);
    }

    [[noreturn]] __attribute__((noinline, cold)) void fail_stuck(int warp) {
        const Thread* lanes = threads_ + warp * WarpSize;
        const Thread& waiting = lanes[__builtin_ctz(warps_[warp].in_operation)];
        int absent = __builtin_ctz(waiting.mask & warps_[warp].alive & ~partners(warp, waiting));
        threadIdx = waiting.index;
        fail(by_this_thread("stuck_warp", waiting.caller).number("mask", waiting.mask).number("lane", absent));
    }

    unsigned partners(int warp, const Thread& thread) const {
        unsigned found = 0;
        FOR_EACH_LANE(lane, warps_[warp].in_operation & thread.mask) {
            const Thread& other = threads_[warp * WarpSize + lane];
            found |= unsigned(other.mask == thread.mask && other.operation == thread.operation) << lane;
        }
        return found;
    }

    void finish_operations(int number) {
        Warp& warp = warps_[number];
        Thread* lanes = threads_ + number * WarpSize;
        for (unsigned undecided = warp.in_operation; undecided;) {
            const Thread& first = lanes[__builtin_ctz(undecided)];
            unsigned group = partners(number, first);
            undecided &= ~group;
            if (group != (first.mask & warp.alive)) continue;
            if (checker && first.operation == WarpOperation::Shuffle && first.mask != group)
                FOR_EACH_LANE(lane, group)
                    if ((first.mask & ~group) >> lanes[lane].source & 1) checker->warn_of_absent_lane(first.caller, lanes[lane].index, lanes[lane].source);
            combine(first.operation, lanes, group);
            warp.in_operation &= ~group, warp.ready |= group;
            if (checker) checker->clock.synchronise(number, first.mask);
        }
    }

    static void combine(WarpOperation operation, Thread* lanes, unsigned group) {
        using enum WarpOperation;
        uint64_t total = operation == Min || operation == And ? ~0ull : 0;
        FOR_EACH_LANE(lane, group) {
            Thread& thread = lanes[lane];
            switch (operation) {
                case Sync: return;
                case Shuffle: thread.result = group >> thread.source & 1 ? lanes[thread.source].value : 0; break;
                case Match:
                    thread.result = 0;
                    for (int other = 0; other < WarpSize; other++) thread.result |= group & unsigned(lanes[other].value == thread.value) << other;
                    break;
                case Ballot: total |= uint64_t(thread.value != 0) << lane; break;
                case Add: total += thread.value; break;
                case Min: total = std::min(total, thread.value); break;
                case Max: total = std::max(total, thread.value); break;
                case And: total &= thread.value; break;
                case Or: total |= thread.value; break;
                case Xor: total ^= thread.value; break;
            }
        }
        if (operation != Shuffle && operation != Match) FOR_EACH_LANE(lane, group) lanes[lane].result = total;
    }

    // The lanes that are furthest behind go first, so that the others are still there when they catch up.
    void finish_converging(int number) {
        Warp& warp = warps_[number];
        Thread* lanes = threads_ + number * WarpSize;
        bool may_be_spinning = ++spins_ % Patience == 0;
        do {
            Address earliest = ~Address(0);
            unsigned group = 0;
            FOR_EACH_LANE(lane, warp.converging) earliest = std::min(earliest, lanes[lane].caller);
            FOR_EACH_LANE(lane, warp.converging) group |= unsigned(lanes[lane].caller == earliest) << lane;
            FOR_EACH_LANE(lane, group) lanes[lane].result = group;
            warp.converging &= ~group;
            (may_be_spinning ? warp.paused : warp.ready) |= group;
        } while (may_be_spinning && warp.converging);
    }

    const Launch* launch_;
    int size_, warp_count_;
    void* scheduler_;
    unsigned spins_ = 0;
    int2 votes_, last_votes_;
    int first_at_barrier_, barrier_line_, ran_to_end_;
    Address barrier_caller_;
    Warp warps_[MaxWarps];
    Thread threads_[MaxThreads];
};

inline void fail_block(const Event& event) { running->fail(event); }

// Ends the block if a kernel is running, and else the host's call.
[[noreturn]] inline void fail_here(Event event, Address caller) {
    event.number("site", site_of(caller));
    if (running) running->fail(event.triple("block", blockIdx).triple("thread", threadIdx));
    state.fail(event);
    throw Abort();
}

// Host code has no block. nvcc refuses such a call, but it may not have been asked.
inline Block& this_block(Address caller) {
    if (!running) [[unlikely]] fail_here(Event("device_code_on_host"), caller);
    return *running;
}

}  // namespace kernellab
