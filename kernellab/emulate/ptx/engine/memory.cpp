// Loads, stores and atomics. Their operands are the values and then the address, to which the immediate is added.
#include <stdio.h>
#include <stdlib.h>

#include <string>
#include <type_traits>

#include "machine.h"

namespace {

template <class T> using Lane = std::conditional_t<sizeof(T) == 8, u64, u32>;
template <class T, int count> struct Vector { typedef T Is __attribute__((vector_size(count * sizeof(T)), aligned(1))); };
template <class T, int count> using Simd = typename Vector<T, count>::Is;

template <class Words> INLINE bool is_zero(Words words) {
#ifdef __AVX__
    using Quads = long long __attribute__((vector_size(32)));
    return __builtin_ia32_ptestz256(Quads(words), Quads(words));
#else
    auto quads = Simd<u64, 4>(words);
    return !(quads[0] | quads[1] | quads[2] | quads[3]);
#endif
}

// Whether in each group of eight lanes, the addresses go up by `step`.
template <int step, class Address> INLINE bool goes_by(const Address* addresses) {
    constexpr int count = 32 / sizeof(Address);
    Simd<Address, count> off = {}, steps;
    for (int at = 0; at < count; at++) steps[at] = at * step;
#pragma GCC unroll 8
    for (int lane = 0; lane < Lanes; lane += count) off |= (*(Simd<Address, count>*)&addresses[lane] - addresses[lane & -8]) ^ (steps + lane % 8 * step);
    return is_zero(off);
}

// What each lane moves: N values of the type T, which are N registers.
template <class T, int N> struct Rows {
    alignas(32) T values[Lanes][N];

    void to_registers(Warp& warp, const Instruction& instruction, u32 active) const {
        Lane<T>* to[N];
        for (int n = 0; n < N; n++) to[n] = (Lane<T>*)(warp.registers + instruction.at[n]);
        if (active != warp.live) {
            EACH_OF(active) for (int n = 0; n < N; n++) to[n][lane] = values[lane][n];
        } else if constexpr (N == 4) {
            for (int lane = 0; lane < Lanes; lane += 8) {
                Simd<u32, 8> rows[4];
                for (int n = 0; n < 4; n++) rows[n] = join(values[lane + n], values[lane + n + 4]);
                transpose(rows);
                for (int n = 0; n < 4; n++) *(Simd<u32, 8>*)&to[n][lane] = rows[n];
            }
        } else {
            EACH_LANE for (int n = 0; n < N; n++) to[n][lane] = values[lane][n];
        }
    }

    void from_registers(const Warp& warp, const Instruction& instruction) {
        const Lane<T>* from[N];
        for (int n = 0; n < N; n++) from[n] = warp.at<Lane<T>>(instruction.at[n]);
        EACH_LANE _Pragma("GCC unroll 4") for (int n = 0; n < N; n++) values[lane][n] = from[n][lane];
    }

    INLINE Simd<u32, 8> join(const T* low, const T* high) {
#if __has_builtin(__builtin_shufflevector)
        return __builtin_shufflevector(*(Simd<u32, 4>*)low, *(Simd<u32, 4>*)high, 0, 1, 2, 3, 4, 5, 6, 7);
#else
        return Simd<u32, 8>{u32(low[0]), u32(low[1]), u32(low[2]), u32(low[3]), u32(high[0]), u32(high[1]), u32(high[2]), u32(high[3])};
#endif
    }
    INLINE void transpose(Simd<u32, 8>* rows) {
        Simd<u32, 8> low = {0, 8, 1, 9, 4, 12, 5, 13}, pairs = {0, 1, 8, 9, 4, 5, 12, 13};
        auto a = __builtin_shuffle(rows[0], rows[1], low), b = __builtin_shuffle(rows[0], rows[1], low + 2);
        auto c = __builtin_shuffle(rows[2], rows[3], low), d = __builtin_shuffle(rows[2], rows[3], low + 2);
        rows[0] = __builtin_shuffle(a, c, pairs), rows[1] = __builtin_shuffle(a, c, pairs + 2);
        rows[2] = __builtin_shuffle(b, d, pairs), rows[3] = __builtin_shuffle(b, d, pairs + 2);
    }
};

template <class Address> INLINE void find_addresses(u64* generic, const Address* given, u64 offset) {
    EACH_LANE generic[lane] = std::make_signed_t<Address>(given[lane]) + offset;
}

// Memory that is known to be global, or the block's own shared memory. The former has one more operand, which is the same
// in all lanes and is added too.
template <class Address, bool is_in_shared> struct Direct {
    const Address* given;
    u64 offset, base;

    Direct(const Warp& warp, const Instruction& instruction, int at)
        : given(warp.at<Address>(instruction.at[at])), offset(instruction.immediate), base(is_in_shared ? u64(warp.shared) : 0) {
        if (!is_in_shared) offset += *(u64*)(warp.constants + instruction.at[at + 1]);
    }
    char* operator[](int lane) const { return (char*)(base + ((given[lane] + offset) & (is_in_shared ? SharedMask : AddressMask))); }

    __attribute__((noinline)) static void check(Warp& warp, const Instruction& instruction, int at, u32 active, const void* values) {
        u64 generic[Lanes];
        Direct memory(warp, instruction, at);
        find_addresses(generic, memory.given, memory.offset + (is_in_shared ? SharedWindow : 0));
        check_access(warp, instruction.site, generic, active, values);
    }
};

// In an unrolled loop, many loads differ only in their offsets. encode.py gives those the same place among the warp's
// patterns, in `mode`, and only the first looks at the addresses.
template <class T, class Address> INLINE Pattern pattern_of(Warp& warp, const Instruction& instruction, const Address* given) {
    Pattern& kept = warp.patterns[instruction.mode % Warp::PatternCount];
    if (instruction.mode < Warp::PatternCount) kept = goes_by<sizeof(T)>(given) ? Consecutive : goes_by<0>(given) ? Uniform : Scattered;
    return kept;
}

template <class T, int N, class Address, bool is_in_shared> __attribute__((noinline)) void load_rows(Warp& warp, const Instruction& instruction, u32 active) {
    Direct<Address, is_in_shared> memory(warp, instruction, N);
    Rows<T, N> rows;
    if (active != AllLanes) EACH_OF(active) memcpy(rows.values[lane], memory[lane], sizeof(T) * N);
    else _Pragma("GCC unroll 8") for (int lane = 0; lane < Lanes; lane++) memcpy(rows.values[lane], memory[lane], sizeof(T) * N);
    rows.to_registers(warp, instruction, active);
}

template <class T, int N, class Address> __attribute__((noinline, cold)) void load_spoiled(Warp& warp, const Instruction& instruction, u32 active) {
    load_rows<T, N, Address, false>(warp, instruction, active);
    for (int n = 0; warp.index && n < N; n++) EACH_OF(active) ((Lane<T>*)(warp.registers + instruction.at[n]))[lane] ^= T(warp.cluster->request->spoiled_bits);
}

// Built in a register, as the next instruction would stall on reading 32 small stores.
template <class T, class Address, bool is_in_shared> __attribute__((noinline)) void gather(Warp& warp, const Instruction& instruction) {
    Direct<Address, is_in_shared> memory(warp, instruction, 1);
    _Pragma("GCC unroll 4") for (int n = 0; n < 4; n++) {
        auto at = [&](int lane) { return u32(*(T*)memory[8 * n + lane]); };
        ((Simd<u32, 8>*)(warp.registers + instruction.at[0]))[n] = Simd<u32, 8>{at(0), at(1), at(2), at(3), at(4), at(5), at(6), at(7)};
    }
}

// It calls others only as its last step, and so needs no frame on the stack.
template <class T, int N, class Address, bool is_in_shared, bool is_checked = false> __attribute__((noinline)) void load(Warp& warp, const Instruction& instruction, u32 active) {
    using Memory = Direct<Address, is_in_shared>;
    if (is_checked) Memory::check(warp, instruction, N, active, nullptr);
    else if (__builtin_expect(warp.checker != nullptr, 0)) return load<T, N, Address, is_in_shared, true>(warp, instruction, active);
    if (is_checked && !is_in_shared && instruction.site == warp.cluster->request->spoiled_site) return load_spoiled<T, N, Address>(warp, instruction, active);
    if (N > 1 || sizeof(T) > 4 || active != AllLanes) return load_rows<T, N, Address, is_in_shared>(warp, instruction, active);
    Memory memory(warp, instruction, N);
    auto* to = (Simd<u32, 8>*)(warp.registers + instruction.at[0]);
    switch (pattern_of<T>(warp, instruction, memory.given)) {
    case Consecutive:
        if (!is_in_shared) __builtin_prefetch(memory[0] + 1024), __builtin_prefetch(memory[0] + 1088);  // for a later warp
        _Pragma("GCC unroll 4") for (int n = 0; n < 4; n++) to[n] = __builtin_convertvector(*(Simd<T, 8>*)memory[8 * n], Simd<u32, 8>);
        return;
    case Uniform:
        _Pragma("GCC unroll 4") for (int n = 0; n < 4; n++) to[n] = Simd<u32, 8>{} + u32(*(T*)memory[8 * n]);
        return;
    default:
        return gather<T, Address, is_in_shared>(warp, instruction);
    }
}

template <class T, int N, class Address, bool is_in_shared> void store(Warp& warp, const Instruction& instruction, u32 active) {
    using Memory = Direct<Address, is_in_shared>;
    Rows<T, N> rows;
    rows.from_registers(warp, instruction);
    if (warp.checker) return Memory::check(warp, instruction, N, active, rows.values);
    Memory memory(warp, instruction, N);
    if (!is_in_shared) __builtin_prefetch(memory[0] + 1024, 1), __builtin_prefetch(memory[0] + 1088, 1);
    if (active == AllLanes && goes_by<sizeof(T) * N>(memory.given))
        for (int lane = 0; lane < Lanes; lane += 8) *(Simd<T, 8 * N>*)memory[lane] = *(Simd<T, 8 * N>*)rows.values[lane];
    else
        EACH_OF(active) memcpy(memory[lane], rows.values[lane], sizeof(T) * N);
}

// An access through generic addresses, which may also pass a signal between threads.
struct Generic {
    Warp& warp;
    const Instruction& instruction;
    u32 active, flags;
    u64 addresses[Lanes];

    __attribute__((noinline)) Generic(Warp& warp, const Instruction& instruction, u32 active, int at)
        : warp(warp), instruction(instruction), active(active), flags(warp.kernel->sites[instruction.site].flags) {
        find_addresses(addresses, warp.at<u64>(instruction.at[at]), instruction.immediate);
    }
    char* operator[](int lane) const { return warp.resolve(addresses[lane], lane); }

    // Returns whether the checker has taken care of it.
    __attribute__((noinline)) bool begin(const void* stored) {
        if (flags & Strong && flags & Writes) __atomic_thread_fence(__ATOMIC_RELEASE);
        if (!warp.checker) return false;
        if (!stored) check_access(warp, instruction.site, addresses, active);
        if (flags & Strong && flags & Writes) before_signal(warp, instruction.site, addresses, active);
        if (stored) check_access(warp, instruction.site, addresses, active, stored);
        return true;
    }

    __attribute__((noinline)) void end(u64 seen) {
        if (!(flags & Acquires)) return;
        __atomic_thread_fence(__ATOMIC_ACQUIRE);
        u64 address = addresses[first_of(active)];
        warp.note_poll(seen + address, is_shared(address) ? Warp::OfShared : Warp::OfGlobal);
        if (warp.checker) after_signal(warp, instruction.site, addresses, active);
    }
};

template <class T, int N> void load_generic(Warp& warp, const Instruction& instruction, u32 active) {
    Generic memory(warp, instruction, active, N);
    Rows<T, N> rows;
    memory.begin(nullptr);
    EACH_OF(active) *(Simd<T, N>*)rows.values[lane] = *(Simd<T, N>*)memory[lane];
    rows.to_registers(warp, instruction, active);
    memory.end(rows.values[first_of(active)][0]);
}

template <class T, int N> void store_generic(Warp& warp, const Instruction& instruction, u32 active) {
    Generic memory(warp, instruction, active, N);
    Rows<T, N> rows;
    rows.from_registers(warp, instruction);
    if (!memory.begin(rows.values)) EACH_OF(active) *(Simd<T, N>*)memory[lane] = *(Simd<T, N>*)rows.values[lane];
}

// The operands are the old value, the address, and two for `function`. In global memory, float32 sums flush to zero.
template <class T> void atomic(Warp& warp, const Instruction& instruction, u32 active) {
    Generic memory(warp, instruction, active, 1);
    memory.begin(nullptr);
    Lane<T>*results = warp.at<Lane<T>>(instruction.at[0]), *b = warp.at<Lane<T>>(instruction.at[2]), *c = warp.at<Lane<T>>(instruction.at[3]);
    EACH_OF(active) {
        T *place = (T*)memory[lane], old = __atomic_load_n(place, __ATOMIC_RELAXED);
        warp.set_mode(is_shared(memory.addresses[lane]) ? ToNearest : instruction.mode);
        if (is_shared(memory.addresses[lane])) *place = instruction.function(old, b[lane], c[lane], 0);
        else while (!__atomic_compare_exchange_n(place, &old, instruction.function(old, b[lane], c[lane], 0), true, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {}
        results[lane] = old;
    }
    memory.end(results[first_of(active)]);
}

// The immediate is whether it reaches beyond the block.
void fence(Warp& warp, const Instruction& instruction, u32) {
    __atomic_thread_fence(__ATOMIC_SEQ_CST);
    if (warp.checker && instruction.immediate) note_fence(warp);
}

void proxy_fence(Warp& warp, const Instruction&, u32) { if (warp.checker) note_proxy_fence(warp); }

// The stack of calls, which holds return addresses and the registers of recursive functions. The immediate is the size.
void push(Warp& warp, const Instruction& instruction, u32 active) {
    i32 at = instruction.at[0], size = instruction.immediate;
    EACH_OF(active) {
        if (warp.stacks[lane].size() > 1 << 16) throw event_of("stack overflow", warp, instruction.site, lane);
        warp.stacks[lane].push_back(size == 8 ? warp.at<u64>(at)[lane] : size == 4 ? warp.at<u32>(at)[lane] : *warp.at<u32>(at) & Bit[lane]);
    }
}

void pop(Warp& warp, const Instruction& instruction, u32 active) {
    i32 at = instruction.at[0], size = instruction.immediate;
    EACH_OF(active) {
        u64 value = warp.stacks[lane].back();
        warp.stacks[lane].pop_back();
        if (size == 8) warp.at<u64>(at)[lane] = value;
        else if (size == 4) warp.at<u32>(at)[lane] = value;
        else *warp.at<u32>(at) = (*warp.at<u32>(at) & ~Bit[lane]) | value;
    }
}

// The functions that a GPU's runtime provides.

void allocate(Warp& warp, const Instruction& instruction, u32 active) {
    EACH_OF(active) {
        u64 bytes = warp.at<u64>(instruction.at[1])[lane], address = bytes <= 8 << 20 ? u64(malloc(bytes)) : 0;
        if (address) note_heap(address, bytes);
        warp.at<u64>(instruction.at[0])[lane] = address;
    }
}

void deallocate(Warp& warp, const Instruction& instruction, u32 active) {
    EACH_OF(active) note_heap(warp.at<u64>(instruction.at[0])[lane], 0), free(warp.at<void*>(instruction.at[0])[lane]);
}

std::string formatted(const Warp& warp, int lane, const char* format, const char* values) {
    std::string text;
    size_t used = 0;
    auto next = [&]<class T>(T) { return used = (used + sizeof(T) - 1 & -sizeof(T)) + sizeof(T), *(const T*)(values + used - sizeof(T)); };
    while (*format) {
        size_t length = *format == '%' ? strspn(format + 1, "#0- +.123456789*hlz") + 2 : 1;
        std::string part(format, strnlen(format, length));
        format += part.size();
        for (size_t star; length > 1 && (star = part.find('*')) != part.npos;) part.replace(star, 1, std::to_string(next(i32())));
        char printed[1024];
        auto print = [&](auto value) { snprintf(printed, sizeof printed, part.c_str(), value), text += printed; };
        if (length == 1 || !strchr("aAeEfFgGsdiouxXcp", part.back())) text += part == "%%" ? "%" : part;
        else if (strchr("aAeEfFgG", part.back())) print(next(f64()));
        else if (part.back() == 's') print(warp.resolve(next(u64()), lane) ?: "(null)");
        else if (part.find_first_of("lzp") != part.npos) print(next(u64()));
        else print(next(u32()));
    }
    return text;
}

void print(Warp& warp, const Instruction& instruction, u32 active) {
    if (warp.cluster->request->only_bounds || warp.cluster->request->is_replay) return;
    warp.set_mode(ToNearest);
    auto pointer = [&](int at, int lane) { return warp.resolve(warp.at<u64>(instruction.at[at])[lane], lane); };
    EACH_OF(active) fputs(formatted(warp, lane, pointer(0, lane), pointer(1, lane)).c_str(), stdout);
    fflush(stdout);
}

template <class T, int N> void define_shape(const char* shape) {
    define("ld.global", shape, "", Masked, on_warp<load<T, N, u64, false>>);
    define("st.global", shape, "", Masked, on_warp<store<T, N, u64, false>>);
    define("ld.shared32", shape, "", Masked, on_warp<load<T, N, u32, true>>);
    define("st.shared32", shape, "", Masked, on_warp<store<T, N, u32, true>>);
    define("ld.shared64", shape, "", Masked, on_warp<load<T, N, u64, true>>);
    define("st.shared64", shape, "", Masked, on_warp<store<T, N, u64, true>>);
    define("ld.generic", shape, "", Masked, on_warp<load_generic<T, N>>);
    define("st.generic", shape, "", Masked, on_warp<store_generic<T, N>>);
}

__attribute__((constructor)) void define_memory() {
    define_shape<u8, 1>(".1x1"), define_shape<u16, 1>(".1x2"), define_shape<u32, 1>(".1x4"), define_shape<u64, 1>(".1x8");
    define_shape<u32, 2>(".2x4"), define_shape<u32, 4>(".4x4"), define_shape<u64, 2>(".2x8");
    INSTRUCTION("atom.2", Masked, atomic<u16>)
    INSTRUCTION("atom.4", Masked, atomic<u32>)
    INSTRUCTION("atom.8", Masked, atomic<u64>)
    INSTRUCTION("fence", Masked, fence)
    INSTRUCTION("fence.proxy", Masked, proxy_fence)
    INSTRUCTION("push", Masked, push)
    INSTRUCTION("pop", Masked, pop)
    INSTRUCTION("malloc", Masked, allocate)
    INSTRUCTION("free", Masked, deallocate)
    INSTRUCTION("vprintf", Masked, print)
}

}  // namespace
