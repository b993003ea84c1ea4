// The calls that -fsanitize=thread and the linker's --wrap put into a checked kernel. Here they lead to the checker.
#pragma once

#include "block.h"

namespace kernellab {

// It goes on after the fault, as these hooks may not throw. The memory is the host's anyway.
__attribute__((noinline)) inline void check_on_host(Address address, unsigned access, Address caller) {
    const Region* region = region_holding(state.memory, address, 1);
    if (region && region->space == Space::Device)
        state.fail(describe(Event("host_access").number("site", site_of(caller)).number("access", access), *region, address));
}

KERNELLAB_INLINE void check(const volatile void* pointer, size_t size, size_t alignment, unsigned access, Address caller) {
    Address address = (Address)pointer;
    if (Block* block = running) [[likely]] {
        if (block->checker && !block->stacks.holds(address)) block->checker->check(address, size, alignment, access, caller, block->current);
    } else if (state.call.is_checked) {
        check_on_host(address, access, caller);
    }
}

// One copy of the checker for the accesses that are too rare to be worth their own.
__attribute__((noinline)) inline void check_rare(const volatile void* pointer, size_t size, size_t alignment, unsigned access, Address caller) {
    if (size) check(pointer, size, alignment, access, caller);
}

// Old code has a warp's lanes talk through volatile memory, counting on their running in step.
inline void check_volatile(void* pointer, size_t size, unsigned access, Address caller) {
    if (running && !running->stacks.holds((Address)pointer)) running->converge(caller);
    check_rare(pointer, size, size, access, caller);
}

// A GPU does an atomic update once, so the tries that another core spoils are not traffic.
template <class Bits> bool compare_and_exchange(volatile Bits* pointer, Bits* expected, Bits value, Address caller) {
    Checker* checker = running ? running->checker : nullptr;
    Traffic before = checker ? checker->traffic : Traffic();
    check_rare(pointer, sizeof(Bits), sizeof(Bits), Atomic | Read | Write, caller);
    if (__atomic_compare_exchange_n(pointer, expected, value, false, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST)) return true;
    if (checker) checker->traffic = before;
    return false;
}

// For hooks that can neither throw nor return. Host code's destructors are skipped.
[[noreturn]] inline void fail_without_throwing(const char* kind, Address caller) {
    if (running) fail_here(Event(kind), caller);
    state.fail(Event(kind).number("site", site_of(caller)));
    if (state.way_out) longjmp(*state.way_out, 1);
    abort();
}

inline void* allocate(size_t bytes, void* memory) {
    if (running && memory) {
        SpinLock held(state.lock);
        state.device_heap.push_back({(Address)memory, (Address)memory + bytes, Space::Device, ""});
    }
    return memory;
}

inline void* forget(void* memory) {
    if (running) {
        SpinLock held(state.lock);
        std::erase_if(state.device_heap, [&](const Region& region) { return region.begin == (Address)memory; });
    }
    return memory;
}

}  // namespace kernellab

#pragma GCC visibility push(default)
extern "C" {
using namespace kernellab;

#define ACCESS_HOOKS(size, check) \
    void __tsan_read##size(void* pointer) { check(pointer, size, size, Read, CALLER); } \
    void __tsan_write##size(void* pointer) { check(pointer, size, size, Write, CALLER); } \
    void __tsan_volatile_read##size(void* pointer) { check_volatile(pointer, size, Read, CALLER); } \
    void __tsan_volatile_write##size(void* pointer) { check_volatile(pointer, size, Write, CALLER); }
ACCESS_HOOKS(1, check_rare)
ACCESS_HOOKS(2, check)
ACCESS_HOOKS(4, check)
ACCESS_HOOKS(8, check)
ACCESS_HOOKS(16, check)

// How a GPU would split these into instructions is not known, so they are not counted.
void __tsan_read_range(void* pointer, size_t size) { check_rare(pointer, size, 1, Read | Uncounted, CALLER); }
void __tsan_write_range(void* pointer, size_t size) { check_rare(pointer, size, 1, Write | Uncounted, CALLER); }

#define ATOMIC_HOOK(bits, name, access, builtin) \
    uint##bits##_t __tsan_atomic##bits##_##name(volatile uint##bits##_t* pointer, uint##bits##_t value, int) { \
        check_rare(pointer, bits / 8, bits / 8, Atomic | access, CALLER); \
        return builtin(pointer, value, __ATOMIC_SEQ_CST); \
    }
#define COMPARING_HOOK(bits, name) \
    bool __tsan_atomic##bits##_##name(volatile uint##bits##_t* pointer, uint##bits##_t* expected, uint##bits##_t value, int, int) { \
        return compare_and_exchange(pointer, expected, value, CALLER); \
    }
#define ATOMIC_HOOKS(bits) \
    uint##bits##_t __tsan_atomic##bits##_load(const volatile uint##bits##_t* pointer, int) { \
        check_rare(pointer, bits / 8, bits / 8, Atomic | Read, CALLER); \
        return __atomic_load_n(pointer, __ATOMIC_SEQ_CST); \
    } \
    ATOMIC_HOOK(bits, store, Write, __atomic_exchange_n) \
    ATOMIC_HOOK(bits, exchange, Write, __atomic_exchange_n) \
    ATOMIC_HOOK(bits, fetch_add, Read | Write, __atomic_fetch_add) \
    ATOMIC_HOOK(bits, fetch_sub, Read | Write, __atomic_fetch_sub) \
    ATOMIC_HOOK(bits, fetch_and, Read | Write, __atomic_fetch_and) \
    ATOMIC_HOOK(bits, fetch_or, Read | Write, __atomic_fetch_or) \
    ATOMIC_HOOK(bits, fetch_xor, Read | Write, __atomic_fetch_xor) \
    COMPARING_HOOK(bits, compare_exchange_strong) \
    COMPARING_HOOK(bits, compare_exchange_weak)
ATOMIC_HOOKS(8)
ATOMIC_HOOKS(16)
ATOMIC_HOOKS(32)
ATOMIC_HOOKS(64)

void __tsan_atomic_thread_fence(int) { __atomic_thread_fence(__ATOMIC_SEQ_CST); }
void __tsan_atomic_signal_fence(int) {}
void __tsan_vptr_update(void*, void*) {}
void __tsan_init() {}

void __ubsan_handle_divrem_overflow(void*, void*, void*) { fail_without_throwing("division_by_zero", CALLER); }
void __ubsan_handle_missing_return(void*) { fail_without_throwing("missing_return", CALLER); }

void* __wrap_memmove(void* to, const void* from, size_t size) {
    check_rare(from, size, 1, Read | Uncounted, CALLER);
    check_rare(to, size, 1, Write | Uncounted, CALLER);
    return memmove(to, from, size);
}
void* __wrap_memcpy(void*, const void*, size_t) __attribute__((alias("__wrap_memmove")));
void* __wrap_memset(void* to, int value, size_t size) {
    check_rare(to, size, 1, Write | Uncounted, CALLER);
    return memset(to, value, size);
}

void* __wrap_malloc(size_t bytes) { return allocate(bytes, malloc(bytes)); }
void __wrap_free(void* memory) { free(forget(memory)); }
void* __wrap__Znwm(size_t bytes) { return allocate(bytes, operator new(bytes)); }
void* __wrap__Znam(size_t bytes) { return allocate(bytes, operator new[](bytes)); }
void __wrap__ZdlPvm(void* memory, size_t) { operator delete(forget(memory)); }
void __wrap__ZdaPv(void* memory) { operator delete[](forget(memory)); }
}
#pragma GCC visibility pop
