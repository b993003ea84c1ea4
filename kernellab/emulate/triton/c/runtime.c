/* Built once per machine: the launch, the slower paths of loads and stores, and printing. */

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

void kl_fail(Program *P, int site, int root, i64 address) {
    P->fault.site = site;
    P->fault.root = root;
    P->fault.address = address;
}

/* The tensor that holds the elements at both addresses, or else -1. */
static int holder(const Program *P, Access access, i64 one, i64 other) {
    int end = access.root < 0 ? P->argument_count : access.root + 1;
    for (int root = MAX(access.root, 0); root < end; root++)
        if (inside(P, root, one, access.size) && inside(P, root, other, access.size)) return root;
    return -1;
}

int kl_check(Program *P, Access access, i64 address) {
    if (holder(P, access, address, address) >= 0) return 1;
    kl_fail(P, access.site, access.root, address);
    return 0;
}

u64 kl_nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000ULL + now.tv_nsec;
}

void kl_print(Program *P, const char *format, ...) {
    va_list values;
    va_start(values, format);
    flockfile(stdout);
    printf("pid (%d, %d, %d)", P->id[0], P->id[1], P->id[2]);
    vprintf(format, values);
    putchar('\n');
    fflush(stdout);
    funlockfile(stdout);
    va_end(values);
}

/* Runs the statement with T as the unsigned type of `size` bytes. */
#define BY_SIZE(size, ...) switch (size) { \
    case 1: { typedef u8 T; __VA_ARGS__; break; } \
    case 2: { typedef u16 T; __VA_ARGS__; break; } \
    case 4: { typedef u32 T; __VA_ARGS__; break; } \
    default: { typedef u64 T; __VA_ARGS__; } }

static i64 address_in(Line line, int j) { return line.first + (u64)line.step * j; }

static int check_line(Program *P, Access access, Line line) {
    int modest = line.step > -(1LL << 40) && line.step < 1LL << 40;  /* so the row cannot wrap around to its start */
    if (modest && holder(P, access, address_in(line, line.start), address_in(line, line.end - 1)) >= 0) return 1;
    for (int j = line.start; j < line.end; j++)
        if (!kl_check(P, access, address_in(line, j))) return 0;
    return 1;
}

const void *kl_load_line(Program *P, Access access, Line line, void *to, u64 fill) {
    if (line.start >= line.end) line.start = line.end = 0;
    else if (!check_line(P, access, line)) return 0;
    BY_SIZE(access.size, {
        T *row = to;
        for (int j = 0; j < line.start; j++) row[j] = fill;
        if (line.step == sizeof(T)) memcpy(row + line.start, (T *)line.first + line.start, (line.end - line.start) * sizeof(T));
        else for (int j = line.start; j < line.end; j++) row[j] = *(T *)address_in(line, j);
        for (int j = line.end; j < access.length; j++) row[j] = fill;
    })
    return to;
}

int kl_store_line(Program *P, Access access, Line line, const void *from, int done) {
    line.start = MAX(line.start, done);
    if (line.start >= line.end) return 1;
    if (!check_line(P, access, line)) return 0;
    BY_SIZE(access.size, {
        const T *row = from;
        if (line.step == sizeof(T)) memcpy((T *)line.first + line.start, row + line.start, (line.end - line.start) * sizeof(T));
        else for (int j = line.start; j < line.end; j++) *(T *)address_in(line, j) = row[j];
    })
    return 1;
}

enum { OUT_OF_BOUNDS, SCATTERED, SIDE_BY_SIDE };

/* SIDE_BY_SIDE means that even the masked-off lanes are in bounds. */
static int check_lanes(Program *P, Access access, const i64 *addresses, const i1 *mask) {
    i64 low = INT64_MAX, high = INT64_MIN, gaps = 0;
    for (int j = 0; j < access.length; j++) {
        low = MIN(low, addresses[j]);
        high = MAX(high, addresses[j]);
        gaps |= addresses[j] ^ (addresses[0] + (u64)j * access.size);
    }
    if (holder(P, access, low, high) >= 0) return gaps ? SCATTERED : SIDE_BY_SIDE;
    for (int j = 0; j < access.length; j++)
        if ((!mask || mask[j]) && !check_one(P, access, addresses[j])) return OUT_OF_BOUNDS;
    return SCATTERED;
}

static i64 bytes_in_lanes(Access access, const i1 *mask) {
    int active = mask ? 0 : access.length;
    if (mask) for (int j = 0; j < access.length; j++) active += mask[j];
    return (i64)active * access.size;
}

const void *kl_load_lanes(Program *P, Access access, const i64 *addresses, const i1 *mask, void *to, u64 fill) {
    int layout = check_lanes(P, access, addresses, mask);
    if (layout == OUT_OF_BOUNDS) return 0;
    P->traffic.loaded += bytes_in_lanes(access, mask);
    BY_SIZE(access.size, {
        T *restrict row = to;
        if (layout == SIDE_BY_SIDE) {
            memcpy(row, (T *)addresses[0], access.length * sizeof(T));
            if (mask) for (int j = 0; j < access.length; j++) { T loaded = row[j]; row[j] = mask[j] ? loaded : (T)fill; }
        } else {
            for (int j = 0; j < access.length; j++) row[j] = !mask || mask[j] ? *(T *)addresses[j] : (T)fill;
        }
    })
    return to;
}

int kl_store_lanes(Program *P, Access access, const i64 *addresses, const i1 *mask, const void *from) {
    int layout = check_lanes(P, access, addresses, mask);
    if (layout == OUT_OF_BOUNDS) return 0;
    P->traffic.stored += bytes_in_lanes(access, mask);
    if (layout == SIDE_BY_SIDE && !(mask && memchr(mask, 0, access.length)))
        memcpy((void *)addresses[0], from, (i64)access.length * access.size);
    else
        BY_SIZE(access.size, for (int j = 0; j < access.length; j++) if (!mask || mask[j]) *(T *)addresses[j] = ((T *)from)[j])
    return 1;
}

typedef struct {
    void (*program)(Program *, void *scratch);
    i64 scratch_bytes, count, batch;
    Program shared;
    Fault *fault;
    Traffic *traffic;
    i64 first_failed;
    int lock;
    i64 next ALIGNED;
} Launch;

static void record_fault(Launch *launch, Fault fault) {
    while (__atomic_exchange_n(&launch->lock, 1, __ATOMIC_ACQUIRE)) {}
    if (fault.program < launch->first_failed) {
        *launch->fault = fault;
        __atomic_store_n(&launch->first_failed, fault.program, __ATOMIC_RELAXED);
    }
    __atomic_store_n(&launch->lock, 0, __ATOMIC_RELEASE);
}

/* A thread keeps its scratch memory from launch to launch: new pages would cost more than a small kernel. */
static void *scratch_memory(i64 bytes) {
    static __thread void *memory;
    static __thread i64 capacity;
    if (bytes > capacity) {
        free(memory);
        memory = aligned_alloc(64, (bytes + 63) / 64 * 64);
        capacity = memory ? bytes : 0;
    }
    return memory;
}

/* Programs start in order, and those before a failed one still run, so the same fault is reported every time. */
static void take_programs(Launch *launch, Program *P) {
    void *scratch = scratch_memory(launch->scratch_bytes);
    while (scratch) {
        i64 first = __atomic_fetch_add(&launch->next, launch->batch, __ATOMIC_RELAXED);
        for (i64 number = first; number < first + launch->batch; number++) {
            if (number >= launch->count || number > __atomic_load_n(&launch->first_failed, __ATOMIC_RELAXED)) return;
            P->id[0] = number % P->grid[0];
            P->id[1] = number / P->grid[0] % P->grid[1];
            P->id[2] = number / P->grid[0] / P->grid[1];
            P->fault.program = number;
            launch->program(P, scratch);
            if (P->fault.site >= 0) {
                record_fault(launch, P->fault);
                return;
            }
        }
    }
}

static void run_programs(void *data) {
    Launch *launch = data;
    Program P = launch->shared;
    take_programs(launch, &P);
    __atomic_fetch_add(&launch->traffic->loaded, P.traffic.loaded, __ATOMIC_RELAXED);
    __atomic_fetch_add(&launch->traffic->stored, P.traffic.stored, __ATOMIC_RELAXED);
}

enum { FINISHED, FAILED, NO_MEMORY };

/* `parallel` is torch's GOMP_parallel, or null. */
int kl_launch(void *program, i64 scratch_bytes, const Argument *given, int count, int x, int y, int z,
              void (*parallel)(void (*)(void *), void *, unsigned, unsigned), int threads, Fault *fault,
              Traffic *traffic) {
    Argument arguments[count + 1];
    for (int i = 0; i < count; i++) {
        arguments[i] = given[i];
        for (int other = 0; other < count; other++)
            if (given[other].written && given[other].value < given[i].end && given[i].value < given[other].end)
                arguments[i].written = 1;
    }
    Launch launch = {.program = program, .scratch_bytes = scratch_bytes, .count = (i64)x * y * z, .fault = fault};
    launch.traffic = traffic;
    launch.first_failed = INT64_MAX;
    launch.batch = MAX(launch.count / (threads * 16), 1);
    launch.shared = (Program){arguments, count, {0}, {x, y, z}, {.site = -1}, {0}, &launch.first_failed};
    if (parallel && threads > 1 && launch.count > 1) parallel(run_programs, &launch, threads, 0);
    else run_programs(&launch);
    return launch.first_failed != INT64_MAX ? FAILED : launch.next < launch.count ? NO_MEMORY : FINISHED;
}
