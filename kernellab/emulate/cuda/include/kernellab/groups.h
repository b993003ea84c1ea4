// Cooperative groups: the block, its tiles of up to a warp, and the lanes that happen to be together.
#pragma once

#include "arithmetic.h"

namespace cooperative_groups {

class thread_group {
public:
    // No lanes stands for the whole block.
    KERNELLAB_INLINE explicit thread_group(unsigned lanes = 0) : lanes_(lanes) {}

    KERNELLAB_INLINE unsigned num_threads() const { return lanes_ ? __popc(lanes_) : blockDim.x * blockDim.y * blockDim.z; }
    KERNELLAB_INLINE unsigned size() const { return num_threads(); }
    KERNELLAB_INLINE unsigned thread_rank() const { return lanes_ ? __popc(lanes_ & ((1u << kernellab::lane()) - 1)) : kernellab::thread_rank(); }
    KERNELLAB_INLINE void sync(int line = __builtin_LINE()) const { lanes_ ? __syncwarp(lanes_) : __syncthreads(line); }

    unsigned lanes_;
};

struct thread_block : thread_group {
    KERNELLAB_INLINE static dim3 group_index() { return blockIdx; }
    KERNELLAB_INLINE static dim3 thread_index() { return threadIdx; }
    KERNELLAB_INLINE static dim3 dim_threads() { return blockDim; }
    KERNELLAB_INLINE static dim3 group_dim() { return blockDim; }
};

struct grid_group {
    KERNELLAB_INLINE static unsigned long long num_blocks() { return 1ull * gridDim.x * gridDim.y * gridDim.z; }
    KERNELLAB_INLINE static unsigned long long block_rank() { return (1ull * blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x; }
    KERNELLAB_INLINE static unsigned long long num_threads() { return num_blocks() * thread_group().size(); }
    KERNELLAB_INLINE static unsigned long long size() { return num_threads(); }
    KERNELLAB_INLINE static unsigned long long thread_rank() { return block_rank() * thread_group().size() + kernellab::thread_rank(); }
    KERNELLAB_INLINE static dim3 block_index() { return blockIdx; }
    KERNELLAB_INLINE static dim3 dim_blocks() { return gridDim; }
    KERNELLAB_INLINE static void sync(int = 0) { kernellab::unsupported("a barrier across the grid"); }
};

class coalesced_group : public thread_group {
public:
    KERNELLAB_INLINE explicit coalesced_group(unsigned lanes, unsigned rank = 0, unsigned count = 1) : thread_group(lanes), rank_(rank), count_(count) {}

    KERNELLAB_INLINE unsigned meta_group_rank() const { return rank_; }
    KERNELLAB_INLINE unsigned meta_group_size() const { return count_; }

    template <class Type> KERNELLAB_INLINE Type shfl(Type value, int rank) const { return kernellab::shuffle(lanes_, value, lane_of(rank % size())); }
    template <class Type> KERNELLAB_INLINE Type shfl_up(Type value, unsigned delta) const { return from(value, thread_rank() - delta); }
    template <class Type> KERNELLAB_INLINE Type shfl_down(Type value, unsigned delta) const { return from(value, thread_rank() + delta); }
    template <class Type> KERNELLAB_INLINE Type shfl_xor(Type value, unsigned flipped) const { return from(value, thread_rank() ^ flipped); }
    KERNELLAB_INLINE int any(int vote) const { return __any_sync(lanes_, vote); }
    KERNELLAB_INLINE int all(int vote) const { return __all_sync(lanes_, vote); }
    KERNELLAB_INLINE unsigned ballot(int vote) const { return by_rank(__ballot_sync(lanes_, vote)); }
    template <class Type> KERNELLAB_INLINE unsigned match_any(Type value) const { return by_rank(__match_any_sync(lanes_, value)); }
    template <class Type> KERNELLAB_INLINE unsigned match_all(Type value, int& all_match) const { return by_rank(__match_all_sync(lanes_, value, &all_match)); }

private:
    KERNELLAB_INLINE unsigned lane_of(unsigned rank) const {
        unsigned first = __builtin_ctz(lanes_), run = lanes_ >> first;
        return run & (run + 1) ? __fns(lanes_, 0, rank + 1) : first + rank;
    }
    template <class Type> KERNELLAB_INLINE Type from(Type value, unsigned rank) const { return shfl(value, rank < size() ? rank : thread_rank()); }
    KERNELLAB_INLINE unsigned by_rank(unsigned lanes) const {
        unsigned ranks = 0;
        for (unsigned rank = 0; rank < size(); rank++) ranks |= (lanes >> lane_of(rank) & 1) << rank;
        return ranks;
    }
    unsigned rank_, count_;
};

KERNELLAB_INLINE thread_block this_thread_block() { return {thread_block()}; }
template <unsigned threads = 1024> struct block_tile_memory {};
template <unsigned threads> KERNELLAB_INLINE thread_block this_thread_block(block_tile_memory<threads>&) { return this_thread_block(); }
KERNELLAB_INLINE grid_group this_grid() { return {}; }
KERNELLAB_INLINE coalesced_group coalesced_threads() { return coalesced_group(__activemask()); }

KERNELLAB_INLINE coalesced_group tiled_partition(thread_group parent, unsigned size) {
    if (size > 32) kernellab::unsupported("a tile of more than 32 threads");
    unsigned lanes = ~0u >> (32 - size) << (kernellab::lane() & -size);
    return coalesced_group(lanes, parent.thread_rank() / size, (parent.size() + size - 1) / size);
}

template <unsigned threads, class Parent = void> struct thread_block_tile : coalesced_group {
    KERNELLAB_INLINE explicit thread_block_tile(coalesced_group group) : coalesced_group(group) {}
    template <class Other> KERNELLAB_INLINE thread_block_tile(thread_block_tile<threads, Other> tile) : coalesced_group(tile) {}

    static constexpr unsigned num_threads() { return threads; }
    static constexpr unsigned size() { return threads; }
    KERNELLAB_INLINE static unsigned thread_rank() { return kernellab::lane() % threads; }
};

template <unsigned threads, class Parent> KERNELLAB_INLINE thread_block_tile<threads, Parent> tiled_partition(Parent parent) {
    return thread_block_tile<threads, Parent>(tiled_partition(parent, threads));
}
KERNELLAB_INLINE thread_block_tile<1> this_thread() { return tiled_partition<1>(this_thread_block()); }
template <class Label> KERNELLAB_INLINE coalesced_group labeled_partition(coalesced_group group, Label label) { return coalesced_group(__match_any_sync(group.lanes_, label)); }
KERNELLAB_INLINE coalesced_group binary_partition(coalesced_group group, bool side) { return labeled_partition(group, side); }

template <class Group> KERNELLAB_INLINE void sync(const Group& group, int line = __builtin_LINE()) { group.sync(line); }
template <class Group> KERNELLAB_INLINE auto thread_rank(const Group& group) { return group.thread_rank(); }
template <class Group> KERNELLAB_INLINE auto group_size(const Group& group) { return group.size(); }

#define KERNELLAB_FUNCTOR(name, result) template <class Type> struct name { KERNELLAB_INLINE Type operator()(Type a, Type b) const { return result; } };
KERNELLAB_FUNCTOR(plus, a + b)
KERNELLAB_FUNCTOR(less, b < a ? b : a)
KERNELLAB_FUNCTOR(greater, a < b ? b : a)
KERNELLAB_FUNCTOR(bit_and, a & b)
KERNELLAB_FUNCTOR(bit_or, a | b)
KERNELLAB_FUNCTOR(bit_xor, a ^ b)

template <class Type, class Operation = plus<Type>> KERNELLAB_INLINE Type inclusive_scan(coalesced_group group, Type value, Operation operation = {}) {
    for (unsigned delta = 1; delta < group.size(); delta *= 2) {
        Type earlier = group.shfl_up(value, delta);
        if (group.thread_rank() >= delta) value = operation(earlier, value);
    }
    return value;
}
template <class Type, class Operation = plus<Type>> KERNELLAB_INLINE Type exclusive_scan(coalesced_group group, Type value, Operation operation = {}) {
    Type earlier = group.shfl_up(inclusive_scan(group, value, operation), 1);
    return group.thread_rank() ? earlier : Type{};
}
template <class Type, class Operation> KERNELLAB_INLINE Type reduce(coalesced_group group, Type value, Operation operation) {
    if (group.size() & (group.size() - 1)) return group.shfl(inclusive_scan(group, value, operation), group.size() - 1);
    for (unsigned flipped = group.size() / 2; flipped; flipped /= 2) value = operation(value, group.shfl_xor(value, flipped));
    return value;
}

// An asynchronous copy is done at once, and waiting for it is the group's barrier.
template <class Type> KERNELLAB_INLINE void memcpy_async(thread_group group, Type* to, const Type* from, size_t bytes) {
    for (size_t at = group.thread_rank(); at < bytes / sizeof(Type); at += group.size()) to[at] = from[at];
}
KERNELLAB_INLINE void wait(thread_group group, int line = __builtin_LINE()) { group.sync(line); }
template <unsigned stages> KERNELLAB_INLINE void wait_prior(thread_group group, int line = __builtin_LINE()) { group.sync(line); }

}  // namespace cooperative_groups
