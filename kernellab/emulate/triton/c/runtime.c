/* Built once per machine: the slower paths of loads and stores, and printing. */

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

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

u64 kl_nanoseconds(void) { return nanoseconds(); }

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

static int take_scattered(Program *P, Access access, Line line, const i64 *addresses, const i1 *mask, const void *from);
static void expect_touch(const Program *P, Access access, i64 address);
static int goes_by_stores(const Program *P, Access access);

/* Each piece of a row whose elements lie side by side goes to the race check. `from` is null for a load. */
static void watch_line(Program *P, Access access, Line line, const char *from) {
    if ((!from && goes_by_stores(P, access)) || (line.step != access.size && take_scattered(P, access, line, 0, 0, from))) return;
    for (int j = line.start; j < line.end && line.step != access.size; j++) expect_touch(P, access, address_in(line, j));
    for (int j = line.start, count = line.step == access.size ? line.end - j : 1; j < line.end; j += count)
        if (from) kl_watch_store(P, access, address_in(line, j), count, from + (i64)j * access.size);
        else kl_watch_load(P, access, address_in(line, j), count);
}

static void watch_lanes(Program *P, Access access, const i64 *addresses, const i1 *mask, const char *from) {
    if ((!from && goes_by_stores(P, access)) || take_scattered(P, access, (Line){.end = access.length}, addresses, mask, from)) return;
    for (int j = 0; j < access.length; j++) expect_touch(P, access, addresses[j]);
    for (int j = 0, end; j < access.length; j = end) {
        end = j + 1;
        if (mask && !mask[j]) continue;
        while (end < access.length && (!mask || mask[end]) && addresses[end] == addresses[end - 1] + access.size) end++;
        if (from) kl_watch_store(P, access, addresses[j], end - j, from + (i64)j * access.size);
        else kl_watch_load(P, access, addresses[j], end - j);
    }
}

const void *kl_load_line(Program *P, Access access, Line line, void *to, u64 fill) {
    if (line.start >= line.end) line.start = line.end = 0;
    else if (!check_line(P, access, line)) return 0;
    if (is_watched(P, access)) watch_line(P, access, line, 0);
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
    if (is_watched(P, access)) watch_line(P, access, line, from);
    else BY_SIZE(access.size, {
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
    if (is_watched(P, access)) watch_lanes(P, access, addresses, mask, 0);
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
    if (is_watched(P, access))
        watch_lanes(P, access, addresses, mask, from);
    else if (layout == SIDE_BY_SIDE && !(mask && memchr(mask, 0, access.length)))
        memcpy((void *)addresses[0], from, (i64)access.length * access.size);
    else
        BY_SIZE(access.size, for (int j = 0; j < access.length; j++) if (!mask || mask[j]) *(T *)addresses[j] = ((T *)from)[j])
    return 1;
}
