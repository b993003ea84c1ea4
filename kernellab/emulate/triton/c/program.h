/* What a kernel and the runtime share: arguments, bounds checks, and the fast paths of loads and stores. */

#include <stdint.h>

typedef int8_t i8; typedef int16_t i16; typedef int32_t i32; typedef int64_t i64;
typedef uint8_t u8; typedef uint16_t u16; typedef uint32_t u32; typedef uint64_t u64;
typedef uint8_t i1; typedef float f32; typedef double f64;

#ifdef HUGE_KERNEL
#define INLINE static __attribute__((noinline))
#else
#define INLINE static inline __attribute__((always_inline))
#endif
#define ALIGNED __attribute__((aligned(64)))
#define LIKELY(condition) __builtin_expect(!!(condition), 1)
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define SWAP(a, b) do { __typeof__(a) held = a; a = b; b = held; } while (0)
#define EXCHANGE(at, seen, new) __atomic_compare_exchange_n(at, seen, new, 0, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST)
#ifdef __clang__
#define INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#else
#define INDEPENDENT _Pragma("GCC ivdep")
#endif

typedef struct Launch Launch;
typedef struct Shadow Shadow;
typedef struct Watcher Watcher;

/* What the kernel may do to a tensor: plain stores, atomic updates, atomics whose results it uses, plain loads, and loads
   that may rightly be stale. IN_PLACE says that it stores whatever it loads. As in values.py. */
enum { WRITES = 1, UPDATES = 2, SIGNALS = 4, READS = 8, PEEKS = 16, IN_PLACE = 32, SWAPS = 64 };
enum { ACQUIRES = 1, RELEASES = 2 };

/* A tensor is the bytes from `value` up to `end`, and `sizes` has a bit for each size of access. With PEEKS, the loads from
   site `peeks_end` on are no peeks, unless that is 0. A scalar has only a `value`. */
typedef struct { i64 value, end; i16 uses, sizes; i32 peeks_end; Shadow *shadow; } Argument;

typedef struct { i64 program, site, root, address; } Fault;

/* The bytes of the elements that were not masked off. */
typedef struct { i64 loaded, stored; } Traffic;

typedef struct {
    const Argument *arguments;
    int argument_count;
    i32 id[3], grid[3];
    Fault fault;                 /* `site` is negative until this thread fails */
    Traffic traffic;
    const i64 *first_failed;     /* the lowest program that has failed on any thread */
    Launch *launch;
    Watcher *watcher;            /* null unless races are looked for */
    const void *marks;           /* null unless streams are followed */
    int is_waiting;
} Program;

/* A load or store of rows of `length` elements of `size` bytes, within argument `root` (any, if negative). */
typedef struct { int site, root, size, length; } Access;

/* A row whose element j lies at `first + step * j`, and is not masked off for `start <= j < end`. */
typedef struct { i64 first, step; int start, end; } Line;

/* These return zero after a fault. */
const void *kl_load_line(Program *P, Access access, Line line, void *to, u64 fill);
const void *kl_load_lanes(Program *P, Access access, const i64 *addresses, const i1 *mask, void *to, u64 fill);
int kl_store_line(Program *P, Access access, Line line, const void *from, int done);
int kl_store_lanes(Program *P, Access access, const i64 *addresses, const i1 *mask, const void *from);
int kl_check(Program *P, Access access, i64 address);
void kl_fail(Program *P, int site, int root, i64 address);
void kl_print(Program *P, const char *format, ...);
u64 kl_nanoseconds(void);
void kl_wait(Program *P);
void kl_stop_waiting(Program *P);

/* For the race check. The store is made by it. */
void kl_watch_load(Program *P, Access access, i64 address, i64 count);
void kl_watch_store(Program *P, Access access, i64 address, i64 count, const void *from);
void kl_begin_atomic(Program *P, Access access, i64 address);
void kl_end_atomic(Program *P, Access access, i64 address, int order, int has_changed);

#define DECLARE_DOT(T) \
    void kl_dot_##T(const T *a, const T *b, const T *c, T *out, int batch, int rows, int columns, int depth);
DECLARE_DOT(f32) DECLARE_DOT(f64) DECLARE_DOT(i32)
/* `spare` has room for one `a` and one `b` as floats. */
void kl_dot_bf16(const u16 *a, const u16 *b, const f32 *c, f32 *out, int batch, int rows, int columns, int depth,
                 f32 *spare);

/* Calling this marks a path as not worth vectorising, which shortens the build. */
static __attribute__((cold, noinline)) void rarely(void) { __asm__ volatile(""); }

INLINE int inside(const Program *P, int root, i64 address, i64 bytes) {
    return root >= 0 && address >= P->arguments[root].value && address <= P->arguments[root].end - bytes;
}

INLINE int check_one(Program *P, Access access, i64 address) {
    return LIKELY(inside(P, access.root, address, access.size)) || kl_check(P, access, address);
}

INLINE int abandoned(const Program *P) { return __atomic_load_n(P->first_failed, __ATOMIC_RELAXED) != INT64_MAX; }

/* Each turn of a loop that may be waiting for another program. It should end if that program has failed. */
INLINE int keeps_waiting(Program *P, u32 *turns) {
    if (++*turns % 256 == 0) kl_wait(P);
    return !abandoned(P);
}

INLINE int is_watched(const Program *P, Access access) { return P->watcher && (access.root < 0 || P->arguments[access.root].shadow || P->marks); }

/* How many of a row's leading elements are unmasked, side by side, in bounds and of no interest to the race check. */
INLINE int writable_in_place(const Program *P, Access access, Line line) {
    int plain = line.start == 0 && line.step == access.size && !is_watched(P, access);
    return plain && inside(P, access.root, line.first, (i64)line.end * access.size) ? line.end : 0;
}

INLINE i64 bytes_in(Access access, Line line) { return (i64)MAX(line.end - line.start, 0) * access.size; }

INLINE const void *load_line(Program *P, Access access, Line line, void *to, u64 fill, int may_borrow) {
    P->traffic.loaded += bytes_in(access, line);
    if (LIKELY(writable_in_place(P, access, line) == access.length)) {
        if (may_borrow && P->arguments[access.root].uses == READS) return (const void *)line.first;
        return __builtin_memcpy(to, (const void *)line.first, (i64)access.length * access.size);
    }
    return kl_load_line(P, access, line, to, fill);
}

/* Where an access has been, and where it will be if the next program moves on as far. A wrong guess is harmless. */
typedef struct { u64 last, next; int end; } Stream;

INLINE void follow(Stream *stream, Line line) { *stream = (Stream){line.first, 2 * (u64)line.first - stream->last, line.end}; }

INLINE void prefetch(const Stream *stream, int start, int count, int size) {
    if (start < stream->end)
        for (int byte = 0; byte < count * size; byte += 64) __builtin_prefetch((char *)stream->next + start * size + byte, 0, 2);
}

/* The guards and spans of memory.py. Each is about the values `first + step * j` for `0 <= j < length`. */

INLINE int stays_i32(i64 first, i64 step, int length) {
    i64 last = first + step * (length - 1);
    return last == (i32)last;
}

INLINE int stays_i64(i64 first, i64 step, int length) {
    return first > -(1LL << 61) && first < 1LL << 61 && step > -(1LL << 39) && step < 1LL << 39;
}

INLINE int same_quotient(i64 first, i64 step, int length, i64 divisor) {
    if (first < 0 || divisor <= 0) return 0;
    i64 last = (first < divisor ? first : first % divisor) + step * (length - 1);
    return last >= 0 && last < divisor;
}

INLINE int negative_from(i64 first, i64 step, int length) {
    return step >= 0 || first < 0 ? 0 : MIN(first / -step + 1, length);
}

INLINE int negative_until(i64 first, i64 step, int length) {
    if (step <= 0) return step < 0 || first < 0 ? length : 0;
    return first >= 0 ? 0 : MIN((step - 1 - first) / step, length);
}
