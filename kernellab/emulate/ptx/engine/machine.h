// A launch, and its clusters, blocks and warps. A launch without clusters has one block in each.
#pragma once

#include <vector>

#include "../../footprint.h"
#include "lanes.h"

// Generic addresses. Shared and local memory have windows. In the former, bits 24 and up may hold a block's rank plus one.
// Host code gets device pointers with all the bits above AddressMask set, so that it cannot read through them.
constexpr u64 SharedWindow = 1ULL << 62, LocalWindow = 1ULL << 61, SharedMask = (1 << 24) - 1;
#ifdef __x86_64__
constexpr u64 AddressMask = (1ULL << 47) - 1;
#else
constexpr u64 AddressMask = (1ULL << 48) - 1;
#endif
INLINE bool is_shared(u64 address) { return address >> 32 == SharedWindow >> 32; }
INLINE bool is_local(u64 address) { return address >> 32 == LocalWindow >> 32; }

// What Python hands over, as in launch.py.

enum SiteFlags : u32 {
    Reads = 1, Writes = 2,
    Strong = 4,  // an atomic, or a volatile, relaxed, acquiring or releasing access
    Volatile = 8, Acquires = 16, Releases = 32, Async = 64, Uncounted = 128, InLibrary = 256, MayBeShared = 512, MayBeGlobal = 1024,
    Constant = 2048, ByRows = 4096,  // the latter of ldmatrix and stmatrix
    Nearby = 8192,                   // its scope is the block or the cluster
};

// Instructions of one kind on one line. `roots` has a bit for each parameter or variable that their addresses come from.
struct Site { u64 roots; u32 size, flags; };
struct Region { u64 begin, end, roots, is_host; };
struct Import { i32 at, offset, size; };  // a constant that is filled from the parameters

struct Kernel {
    const Instruction* code;
    const i32* lists;
    const Site* sites;
    const char* constants;
    const Import* imports;
    const i32* root_offsets;  // where each root is among the parameters, or -1 for a variable
    i64 entry, site_count, constant_bytes, import_count, root_count, register_bytes, local_bytes, may_wait;
};

// A fault, a warning or a count. Blocks and threads go by their linear numbers, and -1 is none.
struct Event {
    const char* kind;
    i64 site = -1, block = -1, thread = -1, other_site = -1, other_block = -1, other_thread = -1, region = -1, address = 0, values[3];
};

// What one instruction did in a sampled cluster. As in cuda/sample.py.
struct Tally {
    i64 runs, requests, bytes, fetched, late, analysed, sectors, least_sectors, lines, collisions;
    i64 shared_requests, shared_analysed, passes[3], bulk_bytes, idle_waits;
};

// As in sampling.py.
struct Profile {
    Tally* tallies;
    u64 *sectors, *reaches;
    i64 most_sectors, cached_sectors, sector_count, thinning;
};

struct Request {
    const Kernel* kernel;
    const char* parameters;
    const Region* regions;
    i64 region_count, grid[3], block[3], cluster[3], shared_bytes;
    i64 most_resident;  // how many clusters the GPU holds at once
    i64 is_checked, is_reversed, is_triton;
    i64 only_bounds;    // no races are looked for, as their shadows would be as large as the tensors
    i64 is_replay;      // it prints nothing, gives up a long wait, and reverses only the threads of a block
    i64 spoiled_site, spoiled_bits;  // a load in which all warps but the first get those bits flipped
    i64 threads, first_cluster, cluster_count;
    Profile* profile;   // with one, tensor cores compute nothing
    const Marked* marks;  // null unless streams are followed
    void* parallel;
    void (*report)(const Event*);
};

// The state of the machine.

enum Special { ThreadX, ThreadY, ThreadZ, Thread, BlockX, BlockY, BlockZ };  // the first registers, as in code.py
constexpr int RegisterBytes = 4 * Lanes;

struct Block;
struct Checker;
struct Cluster;
struct Copies;
struct Products;
struct Profiler;
struct Mbarriers;
struct Watch;
using Clock = std::vector<u32>;  // see checker.cpp

// Lanes that are at the same instruction.
struct Path {
    enum State { Ready, Resting, Gathering, AtBarrier };
    const Instruction* next;
    u32 mask;
    State state;
};

enum Pattern : u8 { Scattered, Consecutive, Uniform };  // of the addresses in each eight lanes

struct Warp : Registers {
    char *shared, *local;
    const Kernel* kernel;
    Block* block;
    Cluster* cluster;
    Checker* checker;  // null while a kernel is timed
    static constexpr int PatternCount = 16;
    Pattern patterns[PatternCount];
    int index;         // within its cluster
    u32 live;
    int path_count;
    Path paths[Lanes];

    const void* offered;  // for an instruction of the kind Together: the values of all the lanes that take part
    bool has_arrived;     // at a barrier
    u32 votes, voters;    // of the last barrier
    u32 cluster_arrived, cluster_passed;

    // A loop that reads the same value twice is waiting for another thread.
    u64 poll, last_poll;
    u32 polls;
    enum Polled { OfMbarrier = 1, OfShared = 2, OfGlobal = 4 };
    u32 polled;

    Tally* tally;  // that of its instruction, while it is profiled
    u32 shared_reads, idle_since;
    bool yields;

    Copies* copies;
    Products* products;
    std::vector<u64> stacks[Lanes];

    const i32* list(const Instruction& instruction) const { return kernel->lists + instruction.immediate; }
    void note_poll(u64 seen, Polled what) { poll = (poll * 31 + seen) | 1ULL << 63, polled |= what; }
    char* resolve(u64 address, int lane) const;
};

struct NamedBarrier {
    int arrived, expected;  // warps. 0 expects all that have not exited
    u32 waiting, votes, voters;
    Event first;            // who came first
    Clock clock;
};

struct Block {
    static constexpr int BarrierCount = 24;  // PTX's 16, and one for each warpgroup
    i64 number;
    char* shared;
    Warp* warps;
    int warp_count, live_warps;
    u32 busy_barriers;  // a bit for each that a warp has come to
    NamedBarrier barriers[BarrierCount];
};

// After so many turns of loops, others get theirs: a thread may be waiting on a load that does not say so, as __ldcg.
constexpr i64 LongestTurn = 1 << 22;

struct Cluster {
    const Request* request;
    i64 number;
    std::vector<Block> blocks;
    std::vector<Warp> warps;
    Checker* checker;
    Mbarriers* mbarriers;
    Profiler* profiler;
    u32 rounds;
    Clock arriving, passed;  // of the cluster's barrier
    u64 progress;            // it grows whenever a waiting thread may have been freed
    i64 turns_left;          // of loops
    std::vector<char> memory;
};

inline char* Warp::resolve(u64 address, int lane) const {
    if (is_shared(address)) return (u32(address) >> 24 ? cluster->blocks[(u32(address) >> 24) - 1].shared : shared) + (address & SharedMask);
    return is_local(address) ? local + lane * kernel->local_bytes + u32(address) : (char*)(address & AddressMask);
}

// A fault is a thrown Event.
inline Event event_of(const char* kind, const Warp& warp, int site, int lane, i64 a = 0, i64 b = 0) {
    return {.kind = kind, .site = site, .block = warp.block->number, .thread = (&warp - warp.block->warps) * Lanes + lane, .values = {a, b}};
}

INLINE int first_of(u32 mask) { return __builtin_ctz(mask); }

template <void function(Warp&, const Instruction&, u32)> void on_warp(Registers& warp, const Instruction& instruction, u32 active) {
    function(static_cast<Warp&>(warp), instruction, active);
}
#define INSTRUCTION(name, kind, ...) define(name, "", "", kind, on_warp<__VA_ARGS__>);

// warps.cpp. A warp runs until all its lanes wait. If some of them do so in a loop, it returns what they have polled.
u32 run_warp(Warp& warp);
[[noreturn]] void fail_deadlock(Cluster& cluster);

// copies.cpp and matrices.cpp: what is still in flight when a warp or a cluster ends.
void finish_copies(Warp& warp);
void finish_products(Warp& warp);
void finish_mbarriers(Cluster& cluster);
void free_copies(Cluster& cluster);
void free_products(Cluster& cluster);

// profile.cpp
Profiler* begin_profile(Profile& profile);
void end_profile(Profiler* profiler);
void profile_access(Warp& warp, const Site& site, int region, const u64* addresses, u32 active);
void profile_range(Warp& warp, const Site& site, u64 address, u64 bytes);

// checker.cpp. Except for the first four, these need a warp that has a checker.

Watch* begin_watch(const Request& request);
void end_watch(Watch* watch);  // it reports what was found
Checker* new_checker(Watch& watch, Cluster& cluster);
void free_checker(Checker* checker);
void begin_cluster(Checker& checker);
void warn(const Warp& warp, const Event& event);

// An asynchronous access is told twice. `Lands` ends one whose completion only an mbarrier shows.
enum Stage { Now, Begins, Ends, Lands };
// Checks the active lanes' addresses. With `values`, which has one after another, it also stores them.
void check_access(Warp& warp, u16 site, const u64* addresses, u32 active, const void* values = nullptr, Stage stage = Now);
void check_range(Warp& warp, u16 site, int lane, u64 address, u64 bytes, Stage stage);
void store_checked(Warp& warp, u16 site, int lane, u64 address, const char* value, u64 bytes);
void note_traffic(Warp& warp, u64 loaded, u64 stored);
void note_heap(u64 address, u64 bytes);  // 0 bytes when it is freed

void note_warp_sync(Warp& warp, u32 members);
void note_block_sync(Block& block);
void note_fence(Warp& warp);
void note_proxy_fence(Warp& warp);
void release(Warp& warp, Clock& clock);
void release_landed(Warp& warp, Clock& clock);
void acquire(Warp& warp, const Clock& clock);
// Around a strong access.
void before_signal(Warp& warp, u16 site, const u64* addresses, u32 active);
void after_signal(Warp& warp, u16 site, const u64* addresses, u32 active);
