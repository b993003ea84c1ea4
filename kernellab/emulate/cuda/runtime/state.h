// What the runtime knows of the call in progress: its library, its memory, and what there is to report.
#pragma once

#include <setjmp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <algorithm>
#include <string>
#include <utility>
#include <vector>

#define KERNELLAB_RUNTIME
#include "../include/kernellab/host_api.h"
#include "../include/kernellab/runtime.h"

#define EXPORTED __attribute__((visibility("default")))
#define CALLER ((Address)__builtin_return_address(0))

EXPORTED KERNELLAB_THREAD_LOCAL uint3 threadIdx, blockIdx, blockDim, gridDim;

namespace kernellab {

using Address = uintptr_t;
constexpr int WarpSize = 32, MaxThreads = 1024, MaxWarps = MaxThreads / WarpSize;
constexpr size_t DefaultSharedBytes = 48 * 1024;

// native.py has the same numbers. Accesses to the last two are only checked for their bounds.
enum class Space { Device, Managed, Host, Shared, Variable, Unwatched };

struct Region {
    Address begin, end;
    Space space;
    const char* name;
    int64_t element_bytes = 0;  // 0 where it is not known
    int64_t key = 0;

    bool holds(Address address, size_t size) const { return address >= begin && address < end && size <= end - address; }
};

// A variable of the library. A shared one's offset is within the thread-local block.
struct Symbol {
    int64_t offset, size, is_shared;
    const char* name;
};

struct Call {
    char* (*dynamic_shared)();  // a function of the library: this OS thread's dynamic shared memory
    const Symbol* symbols;
    int64_t symbol_count, stack_bytes, is_checked, cores;
    void (*parallel)(void (*)(void*), void*, unsigned, unsigned);
    const int64_t* (*python)(const char*);
};

class SpinLock {
public:
    explicit SpinLock(int& flag) : flag_(flag) { while (__atomic_exchange_n(&flag_, 1, __ATOMIC_ACQUIRE)) {} }
    ~SpinLock() { __atomic_store_n(&flag_, 0, __ATOMIC_RELEASE); }

private:
    int& flag_;
};

// One line of the report, as JSON. report.py puts it into words.
class Event {
public:
    __attribute__((noinline, cold)) explicit Event(const char* kind) : json_("{\"kind\":") { quote(kind); }
    __attribute__((noinline, cold)) Event& text(const char* key, const char* value) { return start(key).quote(value); }
    __attribute__((noinline, cold)) Event& number(const char* key, long long value) { return start(key).print("%lld", value); }
    __attribute__((noinline, cold)) Event& triple(const char* key, uint3 value) {
        return start(key).print("[%u,%u,%u]", value.x, value.y, value.z);
    }
    std::string line() const { return json_ + "}\n"; }

private:
    Event& start(const char* key) { return print(",\"%s\":", key); }
    template <class... Values> Event& print(const char* format, Values... values) {
        char digits[80];
        snprintf(digits, sizeof digits, format, values...);
        json_ += digits;
        return *this;
    }
    __attribute__((noinline, cold)) Event& quote(const char* text) {
        json_ += '"';
        for (unsigned char c; (c = *text); text++) print(c < ' ' || c == '"' || c == '\\' ? "\\u%04x" : "%c", c);
        json_ += '"';
        return *this;
    }
    std::string json_;
};

// Thrown through host code once the fault is in the report.
struct Abort {};

struct State {
    Call call;
    Address library_base;
    std::vector<Region> memory;          // tensors and cudaMalloc's
    std::vector<Region> library_memory;  // variables and constants
    std::vector<Region> device_heap;     // malloc's within kernels
    std::vector<int64_t> released_tensors;
    std::vector<std::pair<const void*, size_t>> shared_allowances;
    std::string report;
    bool has_failed, has_launched;
    cudaError_t last_error;
    jmp_buf* way_out;
    int lock;

    void tell(const Event& event) {
        SpinLock held(lock);
        report += event.line();
    }
    void fail(Event event) {
        if (!has_failed) tell(event.number("is_fatal", 1));
        has_failed = true;
    }
};

// Never destroyed: a static tensor in a kernel's library may be released after this library's destructors.
inline State& state = *new State();

inline const Region* region_holding(const std::vector<Region>& regions, Address address, size_t size) {
    for (const Region& region : regions)
        if (region.holds(address, size)) return &region;
    return nullptr;
}

inline Event& describe(Event& event, const Region& region, Address address) {
    event.text("name", region.name).number("is_shared", region.space == Space::Shared).number("offset", address - region.begin);
    return event.number("bytes", region.end - region.begin).number("element_bytes", region.element_bytes);
}

}  // namespace kernellab
