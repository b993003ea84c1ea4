// The checker: bounds, alignment, races, and what requests cost.
//
// For each granule of memory that can be written, a shadow holds stamps of the last store and of two other accesses. Two
// accesses race if one writes and the later one's thread does not know of the earlier, whichever ran first here.
//
// A stamp's time is that of its warp, which moves on whenever the warp lets others know of its past. Within a cluster,
// knowledge is a Clock, with a time for each warp. Between clusters it is a graph of what fences have released. A warp
// releases and acquires as a whole, as a GPU runs a fence once for all the lanes that come to it together.
#include <stddef.h>
#include <stdlib.h>
#include <sys/mman.h>

#include <algorithm>
#include <map>
#include <mutex>
#include <queue>
#include <unordered_map>
#include <unordered_set>

#include "costs.h"
#include "machine.h"

namespace {

constexpr u32 InFlight = ~0u;  // the time of an asynchronous access that nobody has waited for
constexpr u32 TicksInChunk = 16, TicksInBatch = 1 << 10, TicksInPage = 1 << 20;
constexpr int CountedClusters = 4, CountedRequests = 256, MostEvents = 64, LongestLog = 1 << 14;

struct alignas(8) Stamp {
    u32 time;  // 0 for none
    u16 thread, site : 15, is_repeated : 1;  // whether several threads have stored this same value
};

struct Shadow {
    u64 begin = 0, count = 0;
    int shift = 0;
    bool has_others = false;
    Stamp *stores = nullptr, *others = nullptr;

    // Pages that are never touched cost nothing, if calloc maps new ones. It does that for any block of over 32 MB.
    void allocate(u64 first, u64 end, u32 granule, bool is_sparse = false) {
        shift = __builtin_ctz(granule), begin = first >> shift, count = (end >> shift) - begin + 1;
        if (!(stores = (Stamp*)calloc(3 * count + (is_sparse << 22), sizeof(Stamp)))) throw std::bad_alloc();
        others = stores + count;
        if (count > 1 << 19 && !is_sparse) madvise((void*)(u64(stores) & -4096), 3 * count * sizeof(Stamp), MADV_HUGEPAGE);
    }
};

struct Watched : Region { Shadow* shadow; };

// Whoever knows of a node knows of its two parents, which are older, and of one cluster's accesses up to a clock.
// Its last time is that of the latest fence, and holds for any access that is not known to be a certain warp's.
struct Node { u32 left, right, cluster; Clock clock; };

void merge(Clock& into, const Clock& clock) {
    into.resize(MAX(into.size(), clock.size()));
    for (size_t at = 0; at < clock.size(); at++) into[at] = MAX(into[at], clock[at]);
}

struct Count { i64 requests, actual, ideal; };

std::mutex heap_mutex;
std::map<u64, u64> heap;  // what kernels have got from malloc

}  // namespace

// What the clusters of a launch share.
struct Watch {
    const Request& request;
    std::vector<Site> sites;
    std::vector<Watched> regions;
    std::deque<Shadow> shadows;
    u32 shared_granule = 0;
    bool has_signals = false, has_atomics = false;
    u32* owners[(1ULL << 32) / TicksInPage] = {};  // the cluster of each chunk of times

    std::mutex mutex;  // over the rest
    u32 ticks = TicksInBatch;
    std::vector<Node> nodes = {{}};
    std::unordered_map<u64, u32> released;  // by address
    std::vector<Event> events;
    std::map<std::pair<int, int>, Count> counts;  // by site and region
    i64 loaded = 0, stored = 0;

    u32& owner(u32 time) { return owners[time / TicksInPage][time % TicksInPage / TicksInChunk]; }
    u32 add_node(Node node) { return nodes.push_back(std::move(node)), nodes.size() - 1; }
    u32 join(u32 left, u32 right) { return left && right && left != right ? add_node({left, right}) : left | right; }
};

// What a warp knows of other clusters. The graph is explored only as far as a question needs: under a lock, a few nodes.
struct Explorer {
    std::priority_queue<u32> unexplored;
    std::unordered_set<u32> reached;
    std::unordered_map<u32, Clock> known;  // by cluster

    bool reach(u32 node) { return node && reached.insert(node).second && (unexplored.push(node), true); }

    bool knows(Watch& watch, u32 time, u32 warp) {
        const Clock& clock = known[watch.owner(time)];
        auto is_known = [&] { return !clock.empty() && clock[warp] >= time; };
        if (is_known() || unexplored.empty()) return is_known();
        std::lock_guard guard(watch.mutex);
        while (!is_known() && !unexplored.empty()) {
            const Node& node = watch.nodes[unexplored.top()];
            unexplored.pop(), reach(node.left), reach(node.right);
            if (!node.clock.empty()) merge(known[node.cluster], node.clock);
        }
        return is_known();
    }
};

struct Checker {
    // A warp's knowledge. Its own entry in `known` is what all of its lanes know of one another.
    struct Actor {
        u32 time, closed;
        bool is_open, has_pairs;
        Clock known;
        u32 pairs[Lanes][Lanes];      // the same, after a __syncwarp of some of them
        std::vector<u32> has_stored;  // the lanes, by site
        std::vector<std::pair<u32, u32>> acquired;  // times, each with a node for all that it had acquired by then
        Explorer afar;
        Clock published_clock;
        u32 published;
    };
    struct Use { const Watched* region; int requests; };
    struct LoggedLoad { u64 cells; u32 offsets[Lanes], lanes; Stamp stamp; };

    Watch& watch;
    Cluster& cluster;
    std::vector<Actor> actors;
    std::vector<Use> uses;        // by site
    std::vector<Shadow> shadows;  // by block
    u32 now = 0, batch_end = 0, start = 0, floor = 0;  // all its threads know of all up to `floor`
    i64 loaded = 0, stored = 0;
    std::unordered_set<u32> reported;  // pairs of sites

    // Most loads from shared memory meet no store before the next barrier. They are only logged, and reach the shadow if a
    // store comes near. For that the memory is cut into 64 cells.
    int cell_shift = 0;
    u64 dirty_cells = 0, logged_cells = 0;
    int in_flight[64] = {};
    std::vector<LoggedLoad> log;
    std::vector<i64> unwritten;  // granules, by region

    // Asynchronous reads of shared memory see only the stores that some thread knew of at a fence.proxy.async.
    Clock proxied;
    u32 proxied_floor = 0;

    Clock signals;  // what the cluster's strong stores have released to its own threads
    Clock fenced;   // what any of its warps knew of at a fence
    u32 landed = 0;
    std::unordered_set<u64> acquired_at;

    u32 tick(bool needs_new_chunk = false) {
        now = needs_new_chunk ? (now | (TicksInChunk - 1)) + 1 : now + 1;
        if (now >= batch_end) {
            std::lock_guard guard(watch.mutex);
            now = watch.ticks, batch_end = watch.ticks += TicksInBatch;
            u32*& page = watch.owners[now / TicksInPage];
            if (batch_end == 0 || !(page = page ?: (u32*)malloc(TicksInPage / TicksInChunk * sizeof(u32)))) throw std::bad_alloc();
        }
        if (now % TicksInChunk == 0) watch.owner(now) = cluster.number;
        return now;
    }

    // The time up to which the warp has made accesses. Later ones get a later time.
    u32 close(Actor& actor) {
        if (actor.is_open) actor.closed = actor.time, actor.time = tick(), actor.is_open = false;
        return actor.closed;
    }

    void move_all_on() {
        u32 time = tick();
        for (Actor& actor : actors) actor.closed = actor.time, actor.time = time, actor.is_open = false;
    }

    bool is_foreign(Stamp stamp, bool is_global) { return is_global && watch.owner(stamp.time) != u32(cluster.number); }

    bool knows_nearby(Stamp own, Stamp other, bool is_global) {
        if (!other.time) return true;
        if (other.time == InFlight || is_foreign(other, is_global)) return false;
        if (other.time <= floor || other.thread == own.thread) return true;
        const Actor& actor = actors[own.thread / Lanes];
        if (other.time <= actor.known[other.thread / Lanes]) return true;
        return actor.has_pairs && other.thread / Lanes == own.thread / Lanes && other.time <= actor.pairs[own.thread % Lanes][other.thread % Lanes];
    }

    // A Triton program is one, for all that its author can tell. triton/threads.py looks at its warps.
    u32 time_known(u32 warp, u32 of) const { return warp == of || watch.request.is_triton ? now : MAX(floor, actors[warp].known[of]); }

    // Gives the nodes that a warp has acquired, or has learnt of from the others.
    void each_acquired(u32 warp, auto use) const {
        for (u32 at = 0; at < actors.size(); at++) {
            auto& acquired = actors[at].acquired;
            auto after = std::upper_bound(acquired.begin(), acquired.end(), std::pair(time_known(warp, at), ~0u));
            if (after != acquired.begin()) use((--after)->second);
        }
    }

    bool knows_afar(u32 warp, Stamp other) {
        Explorer& afar = actors[warp].afar;
        u32 theirs = watch.sites[other.site].flags & Async || watch.request.is_triton ? actors.size() : other.thread / Lanes;
        if (afar.knows(watch, other.time, theirs)) return true;
        each_acquired(warp, [&](u32 node) { afar.reach(node); });
        return afar.knows(watch, other.time, theirs);
    }

    // For a stamp that `knows_nearby` has denied. Strong accesses race only where a warp counts on keeping in step.
    __attribute__((noinline)) void suspect(Warp& warp, Stamp own, Stamp other, u64 address, const Watched& region) {
        u32 ours = watch.sites[own.site].flags, theirs = watch.sites[other.site].flags;
        bool is_far = is_foreign(other, !is_shared(address)), is_one_warp = !is_far && own.thread / Lanes == other.thread / Lanes;
        if (!((ours | theirs) & Writes)) return;
        if ((ours | theirs) & Async && !is_shared(address) && !is_far) return;  // its stamp is the issuing thread's
        if (ours & theirs & Strong && !(ours & theirs & Volatile && is_one_warp && is_shared(address))) return;
        if (other.is_repeated && !(ours & Writes) && actors[warp.index].has_stored[other.site] & Bit[own.thread % Lanes]) return;
        if (is_far && ((theirs & Strong && acquired_at.count(address)) || knows_afar(warp.index, other))) return;
        if (!reported.insert(u32(is_far) << 31 | own.site << 16 | other.site | is_one_warp << 15).second) return;
        record_pair(other.time == InFlight ? "unfinished copy" : "race", warp, own, other, address, region, is_far);
    }

    __attribute__((noinline)) void require_proxied(Warp& warp, Stamp own, Stamp store, u64 address, const Watched& region) {
        if (watch.sites[store.site].flags & Async || store.time <= proxied[store.thread / Lanes] || !knows_nearby(own, store, false)) return;
        if (reported.insert(own.site << 16 | store.site).second) record_pair("unfenced", warp, own, store, address, region, false);
    }

    void record_pair(const char* kind, Warp& warp, Stamp own, Stamp other, u64 address, const Watched& region, bool is_far) {
        Event event = event_of(kind, warp, own.site, own.thread % Lanes);
        int threads = warp.block->warp_count * Lanes, rank = other.thread / threads;
        event.other_site = other.site, event.address = address, event.region = &region - &watch.regions[0];
        if (rank < cluster.blocks.size()) event.other_thread = other.thread % threads, event.other_block = block_number(is_far ? watch.owner(other.time) : cluster.number, rank);
        record(event);
    }

    i64 block_number(i64 number, i64 rank) const {
        const i64 *grid = watch.request.grid, *shape = watch.request.cluster;
        i64 block = 0, step = 1;
        for (int axis = 0; axis < 3; rank /= shape[axis], number /= grid[axis] / shape[axis], step *= grid[axis++])
            block += (number % (grid[axis] / shape[axis]) * shape[axis] + rank % shape[axis]) * step;
        return block;
    }

    void record(const Event& event) {
        std::lock_guard guard(watch.mutex);
        if (watch.events.size() < MostEvents) watch.events.push_back(event);
    }

    void warn_unwritten(Warp& warp, u16 site, int lane, u64 address, const Watched& region) {
        Event event = event_of("unwritten", warp, site, lane);
        event.address = address, event.region = &region - &watch.regions[0];
        warn(warp, event);
    }

    // An access that is not a store takes the place of one that it knows of, if there is one.
    void remember(Shadow& shadow, u64 granule, Stamp own, bool is_global) {
        Stamp* others = &shadow.others[2 * granule];
        others[!knows_nearby(own, others[0], is_global)] = own;
    }

    u64 cells_of(u32 first, u32 last) const { return (2ULL << (last >> cell_shift)) - (1ULL << (first >> cell_shift)); }

    __attribute__((noinline)) void replay(u64 cells) {
        Shadow& shadow = shadows[0];
        logged_cells = 0;
        std::erase_if(log, [&](LoggedLoad& load) {
            if (!(load.cells & cells)) return logged_cells |= load.cells, false;
            u32 size = watch.sites[load.stamp.site].size, first = load.stamp.thread;
            EACH_OF(load.lanes) {
                load.stamp.thread = first + lane;
                for (u32 at = load.offsets[lane] >> shadow.shift; at <= (load.offsets[lane] + size - 1) >> shadow.shift; at++) remember(shadow, at, load.stamp, false);
            }
            return true;
        });
    }

    bool log_load(Warp& warp, u16 site, const u64* addresses, u32 active, const Watched& region) {
        if (log.size() == LongestLog) replay(~0ULL);
        LoggedLoad load;
        u32 first = ~0u, last = 0, any = addresses[first_of(active)];
        EACH_LANE load.offsets[lane] = active & Bit[lane] ? u32(addresses[lane]) : any;
        EACH_LANE first = MIN(first, load.offsets[lane]), last = MAX(last, load.offsets[lane]);
        if ((load.cells = cells_of(first, last)) & dirty_cells) return false;
        if (unwritten[&region - &watch.regions[0]] > 0 && !(watch.sites[site].flags & InLibrary))
            EACH_OF(active) if (shadows[0].stores[load.offsets[lane] >> shadows[0].shift].time < start) warn_unwritten(warp, site, lane, addresses[lane], region);
        Actor& actor = actors[warp.index];
        load.lanes = active, load.stamp = {actor.time, u16(warp.index * Lanes), site}, actor.is_open = true;
        log.push_back(load), logged_cells |= load.cells;
        return true;
    }

    // One thread's access to memory that has a shadow. A store's value goes to memory before its stamp does, so that
    // another core which finds the stamp can compare values. To store what is there already is no race.
    template <bool is_global> __attribute__((always_inline)) void touch(Warp& warp, Shadow& shadow, const Watched& region, Stamp own, u32 flags, u64 address, u64 bytes, char* memory, const char* value, Stage stage) {
        u64 offset = is_global ? address : u32(address), first = (offset >> shadow.shift) - shadow.begin, last = ((offset + bytes - 1) >> shadow.shift) - shadow.begin;
        bool is_store = flags & Writes && !(flags & Reads);
        if (!is_global && flags & Writes) {
            u64 cells = cells_of(offset, offset + bytes - 1);
            if (dirty_cells |= cells; cells & logged_cells) replay(cells);
        }
        for (u64 granule = first; granule <= last; granule++) {
            Stamp old, *others = &shadow.others[2 * granule];
            __atomic_load(&shadow.stores[granule], &old, __ATOMIC_ACQUIRE);
            u64 done = granule == first ? 0 : ((granule + shadow.begin) << shadow.shift) - offset;
            auto check = [&](Stamp other) { if (!knows_nearby(own, other, is_global)) suspect(warp, own, other, address + done, region); };
            if (!is_store) {
                if (stage == Ends) {
                    for (Stamp* other : {others, others + 1}) if (other->time == InFlight && other->thread == own.thread) *other = own;
                    continue;
                }
                check(old);
                if (!is_global && stage == Begins && old.time > proxied_floor) require_proxied(warp, own, old, address + done, region);
                if (watch.has_atomics && shadow.has_others) check(others[0]), check(others[1]);
                if (!is_global && old.time < start && granule == first) warn_unwritten(warp, own.site, own.thread % Lanes, address, region);
                if (!is_global && old.time < start && flags & Writes) shadow.stores[granule] = {start, own.thread, own.site};
                if (!shadow.has_others) shadow.has_others = true;
                remember(shadow, granule, {stage == Begins ? InFlight : own.time, own.thread, own.site}, is_global);
                continue;
            }
            Stamp stamp = {stage == Begins ? InFlight : own.time, own.thread, own.site};
            bool has_others = shadow.has_others && (others[0].time | others[1].time);
            bool is_clear = stage >= Ends || (knows_nearby(own, old, is_global) && (!has_others || (knows_nearby(own, others[0], is_global) && knows_nearby(own, others[1], is_global))));
            if (!is_clear && value && old.time != InFlight && !memcmp(memory + done, value + done, 1 << shadow.shift)) {
                if (!knows_nearby(own, old, is_global)) stamp.is_repeated = true;
                else if (is_global ? old.time : old.time >= start) continue;
            } else if (stage < Ends) {
                if (!is_clear) check(old), check(others[0]), check(others[1]);
                if (has_others) others[0] = others[1] = {};
                if (value && shadow.shift == 2) memcpy(memory + done, value + done, 4);
                else if (value) memcpy(memory + done, value + done, 1 << shadow.shift);
            }
            if (!is_global) {
                unwritten[&region - &watch.regions[0]] -= old.time < start;
                if (flags & Async || old.time == InFlight) in_flight[(offset + done) >> cell_shift] += (stamp.time == InFlight) - (old.time == InFlight);
            }
            __atomic_store(&shadow.stores[granule], &stamp, __ATOMIC_RELEASE);
        }
    }

    // Most stores to global memory are a whole warp's, side by side, to granules that nobody has touched.
    bool store_fresh(Warp& warp, u16 site, const u64* addresses, const void* values, const Watched& region) {
        Shadow& shadow = *region.shadow;
        u64 size = watch.sites[site].size, address = addresses[0] & AddressMask, first = (address >> shadow.shift) - shadow.begin, odd = address & (size - 1);
        if (size != 1 << shadow.shift || shadow.has_others || (i64(addresses[0]) >= 0 && address != addresses[0])) return false;
        if (address < region.begin || address + Lanes * size > region.end) return false;
        u64 *stamps = (u64*)&shadow.stores[first], own = __builtin_bit_cast(u64, Stamp{actors[warp.index].time, u16(warp.index * Lanes), site});
        EACH_LANE odd |= stamps[lane] | (addresses[lane] - addresses[0] - (u64(lane) << shadow.shift));
        if (odd) return false;
        memcpy((void*)address, values, Lanes * size);
        __atomic_thread_fence(__ATOMIC_RELEASE);
        EACH_LANE stamps[lane] = own + (u64(lane) << 8 * offsetof(Stamp, thread));
        return true;
    }

    // The region that holds the bytes, among those that the site's addresses come from.
    __attribute__((noinline)) const Watched& find(Warp& warp, u16 site, int lane, u64 address, u64 bytes) {
        static const Watched of_heap = {};
        u64 roots = watch.sites[site].roots, distance = roots ? ~0ULL : 1 << 20;
        Event fault = event_of("out of bounds", warp, site, lane, bytes);
        fault.address = address;
        for (const Watched& region : watch.regions) {
            if (roots && !(roots & region.roots)) continue;
            u64 off = address < region.begin ? region.begin - address : address + bytes > region.end ? address + bytes - region.end : 0;
            if (!off && !region.is_host) return *(uses[site].region = &region);
            if (off < distance) distance = off, fault.region = &region - &watch.regions[0], fault.kind = off ? "out of bounds" : "host memory";
        }
        std::lock_guard guard(heap_mutex);
        if (auto after = heap.upper_bound(address); after != heap.begin() && address + bytes <= (--after)->first + after->second) return of_heap;
        throw fault;
    }

    template <bool is_whole> __attribute__((always_inline)) void access(Warp& warp, u16 site, int lane, u64 given, u64 bytes, const char* value, Stage stage) {
        u64 address = i64(given) < 0 ? given & AddressMask : given;
        u32 rank = is_shared(address) ? u32(address) >> 24 : 0, flags = watch.sites[site].flags;
        if (rank && rank <= cluster.blocks.size()) address &= SharedWindow | SharedMask;
        const Watched* region = uses[site].region;
        if (address < region->begin || address + bytes > region->end) region = &find(warp, site, lane, address, bytes);
        if (is_whole && address & (bytes - 1)) {
            Event fault = event_of("misaligned", warp, site, lane, bytes);
            fault.address = address, fault.region = region->end ? region - &watch.regions[0] : -1;
            throw fault;
        }
        char* memory = warp.resolve(given, lane);
        Stamp own = {actors[warp.index].time, u16(warp.index * Lanes + lane), site};
        if (stage == Lands) own = {landed, u16(actors.size() * Lanes), site};
        bool is_watched = flags & (Reads | Writes) && !watch.request.only_bounds;
        if (is_shared(address) && is_watched) touch<false>(warp, shadows[rank ? rank - 1 : warp.block - &cluster.blocks[0]], *region, own, flags, address, bytes, memory, value, stage);
        else if (region->shadow && is_watched && (value || flags & Reads)) touch<true>(warp, *region->shadow, *region, own, flags, address, bytes, memory, value, stage);
        else if (value) memcpy(memory, value, bytes);
    }

    __attribute__((noinline)) void mark_global(const Site& site, u64 address, u64 bytes) {
        if (!is_shared(address) && !is_local(address)) mark(watch.request.marks, address & AddressMask, bytes, !!(site.flags & Writes), !!(site.flags & Strong));
    }

    __attribute__((noinline)) void count(u16 site, const u64* addresses, u32 active) {
        const Watched* region = uses[site].region;
        uses[site].requests++;
        if (watch.sites[site].flags & Uncounted || is_local(region->begin) || !region->end) return;
        u32 size = watch.sites[site].size;
        Cost cost = is_shared(region->begin) ? bank_passes(addresses, active, size) : sectors(addresses, active, size);
        std::lock_guard guard(watch.mutex);
        Count& total = watch.counts[{site, region - &watch.regions[0]}];
        total.requests++, total.actual += cost.actual, total.ideal += cost.ideal;
    }
};

void check_access(Warp& warp, u16 number, const u64* addresses, u32 active, const void* values, Stage stage) {
    Checker& checker = *warp.checker;
    const Site& site = checker.watch.sites[number];
    Checker::Use& use = checker.uses[number];
    const Watched& region = *use.region;
    bool is_done = false;
    if (!(site.flags & Writes) && !region.shadow && region.end - region.begin >= site.size) {
        u64 begin = region.begin | (i64(addresses[first_of(active)]) < 0 ? ~AddressMask : 0), room = region.end - region.begin - site.size, odd = site.size - 1, faults = 0;
        if (active == AllLanes) EACH_LANE faults |= (((addresses[lane] - begin) | (room - (addresses[lane] - begin))) >> 63) | (addresses[lane] & odd);
        else EACH_OF(active) faults |= (addresses[lane] - begin > room) | (addresses[lane] & odd);
        bool may_log = checker.cluster.blocks.size() == 1;
        is_done = !faults && (!is_shared(begin) || !(site.flags & Reads) || checker.watch.request.only_bounds || (may_log && checker.log_load(warp, number, addresses, active, region)));
    }
    if (!is_done) {
        checker.actors[warp.index].is_open = true;
        if (values) checker.actors[warp.index].has_stored[number] |= active;
        is_done = values && active == AllLanes && region.shadow && !(site.flags & Async) && stage == Now && checker.store_fresh(warp, number, addresses, values, region);
        auto access = [&](int lane) { checker.access<true>(warp, number, lane, addresses[lane], site.size, values ? (const char*)values + lane * site.size : nullptr, stage); };
        if (!checker.watch.request.is_replay || !checker.watch.request.is_reversed) EACH_OF(is_done ? 0 : active) access(lane);
        else for (int lane = Lanes; !is_done && lane--;) if (active & Bit[lane]) access(lane);
    }
    if (stage == Ends) return;
    if (checker.watch.request.marks) EACH_OF(active) checker.mark_global(site, addresses[lane], site.size);
    if (use.region->begin < LocalWindow) note_traffic(warp, site.flags & Reads ? __builtin_popcount(active) * site.size : 0, site.flags & Writes ? __builtin_popcount(active) * site.size : 0);
    if (use.requests < CountedRequests) checker.count(number, addresses, active);
    if (warp.tally) profile_access(warp, site, use.region->end ? use.region - &checker.watch.regions[0] : -1, addresses, active);
}

void check_range(Warp& warp, u16 site, int lane, u64 address, u64 bytes, Stage stage) {
    Checker& checker = *warp.checker;
    checker.actors[warp.index].is_open = true;
    if (stage == Lands) checker.landed = checker.tick();
    checker.access<false>(warp, site, lane, address, bytes, nullptr, stage);
    u32 flags = checker.watch.sites[site].flags;
    if (checker.watch.request.marks) checker.mark_global(checker.watch.sites[site], address, bytes);
    if (!is_shared(address)) note_traffic(warp, flags & Reads ? bytes : 0, flags & Writes ? bytes : 0);
    if (warp.tally && stage <= Begins) profile_range(warp, checker.watch.sites[site], address, bytes);
}

void store_checked(Warp& warp, u16 site, int lane, u64 address, const char* value, u64 bytes) {
    warp.checker->actors[warp.index].is_open = true;
    warp.checker->access<false>(warp, site, lane, address, bytes, value, Now);
}

void note_traffic(Warp& warp, u64 loaded, u64 stored) { warp.checker->loaded += loaded, warp.checker->stored += stored; }

void note_heap(u64 address, u64 bytes) {
    std::lock_guard guard(heap_mutex);
    if (bytes) heap[address] = bytes;
    else heap.erase(address);
}

// Libraries know which of their lanes hold garbage.
void warn(const Warp& warp, const Event& event) {
    Checker& checker = *warp.checker;
    if (!(checker.watch.sites[event.site].flags & InLibrary) && checker.reported.insert(event.site << 16 | 0xffff).second) checker.record(event);
}

// Who knows of what.

void note_warp_sync(Warp& warp, u32 members) {
    Checker::Actor& actor = warp.checker->actors[warp.index];
    u32 time = warp.checker->close(actor), joined[Lanes] = {};
    if (!(warp.live & ~members)) return void(actor.known[warp.index] = time);
    EACH_OF(members) for (int other = 0; other < Lanes; other++) joined[other] = members & Bit[other] ? time : MAX(joined[other], actor.pairs[lane][other]);
    EACH_OF(members) memcpy(actor.pairs[lane], joined, sizeof joined);
    actor.has_pairs = true;
}

void note_block_sync(Block& block) {
    Checker& checker = *block.warps[0].checker;
    checker.floor = checker.now, checker.move_all_on();
    checker.log.clear(), checker.logged_cells = checker.dirty_cells = 0;
    for (int cell = 0; cell < 64; cell++) checker.dirty_cells |= u64(checker.in_flight[cell] > 0) << cell;
}

void release(Warp& warp, Clock& clock) {
    Checker::Actor& actor = warp.checker->actors[warp.index];
    merge(clock, actor.known), clock[warp.index] = warp.checker->close(actor);
}

void release_landed(Warp& warp, Clock& clock) { clock.resize(warp.cluster->warps.size() + 1), clock.back() = warp.checker->landed; }

void acquire(Warp& warp, const Clock& clock) { merge(warp.checker->actors[warp.index].known, clock); }

void note_fence(Warp& warp) {
    Checker& checker = *warp.checker;
    if (!checker.watch.has_signals) return;
    checker.fenced.resize(checker.actors.size() + 1), checker.fenced.back() = checker.now;
    for (u32 at = 0; at < checker.actors.size(); at++) checker.fenced[at] = MAX(checker.fenced[at], checker.time_known(warp.index, at));
    checker.move_all_on();
}

void note_proxy_fence(Warp& warp) { release(warp, warp.checker->proxied), warp.checker->proxied_floor = warp.checker->floor; }

// A relaxed or volatile store tells other clusters only of what its warp knows of, and came before a fence.
void before_signal(Warp& warp, u16 site, const u64* addresses, u32 active) {
    Checker& checker = *warp.checker;
    Watch& watch = checker.watch;
    if (!watch.has_signals) return;
    if (watch.sites[site].flags & Releases) note_fence(warp);
    release(warp, checker.signals);
    if (checker.fenced.empty() || watch.sites[site].flags & Nearby || is_shared(addresses[first_of(active)])) return;
    Checker::Actor& actor = checker.actors[warp.index];
    Clock clock = checker.fenced;
    for (u32 at = 0; at < checker.actors.size(); at++) clock[at] = MIN(clock[at], checker.time_known(warp.index, at));
    std::lock_guard guard(watch.mutex);
    if (clock != actor.published_clock) {
        u32 earlier = 0;
        checker.each_acquired(warp.index, [&](u32 node) { earlier = watch.join(earlier, node); });
        actor.published = watch.add_node({earlier, 0, u32(checker.cluster.number), actor.published_clock = clock});
    }
    EACH_OF(active) {
        u32& node = watch.released[addresses[lane] & AddressMask];
        if (node != actor.published && watch.nodes[node].right != actor.published) node = watch.join(node, actor.published);
    }
}

// Any strong load whose value is used acquires, as NVIDIA's own samples count on that.
void after_signal(Warp& warp, u16 site, const u64* addresses, u32 active) {
    Checker& checker = *warp.checker;
    Checker::Actor& actor = checker.actors[warp.index];
    u32 &own = actor.known[warp.index], before = own;
    acquire(warp, checker.signals);
    if (checker.watch.sites[site].flags & Volatile) own = before;
    if (is_shared(addresses[first_of(active)])) return;
    std::lock_guard guard(checker.watch.mutex);
    EACH_OF(active) {
        checker.acquired_at.insert(addresses[lane] & AddressMask);
        auto found = checker.watch.released.find(addresses[lane] & AddressMask);
        if (found == checker.watch.released.end() || !actor.afar.reach(found->second)) continue;
        actor.acquired.emplace_back(actor.time, checker.watch.join(actor.acquired.empty() ? 0 : actor.acquired.back().second, found->second));
        actor.is_open = true;
    }
}

// Beginning and ending.

static bool is_counted(const Request& request, i64 cluster) {
    i64 count = 1;
    for (int axis = 0; axis < 3; axis++) count *= request.grid[axis] / request.cluster[axis];
    return request.profile || cluster % ((count + CountedClusters - 1) / CountedClusters) == 0;
}

Watch* begin_watch(const Request& request) {
    const Kernel& kernel = *request.kernel;
    Watch& watch = *new Watch{request, {kernel.sites, kernel.sites + kernel.site_count}};
    u64 found = 0;
    for (const Region* region = request.regions; region < request.regions + request.region_count; region++) {
        Watched& watched = watch.regions.emplace_back(Watched{*region});
        for (int root = 0; root < kernel.root_count; root++) {
            u64 pointer = kernel.root_offsets[root] < 0 ? 0 : *(u64*)(request.parameters + kernel.root_offsets[root]) & AddressMask;
            if (pointer && pointer >= region->begin && pointer <= region->end) watched.roots |= 1ULL << root;
        }
        found |= watched.roots;
    }
    // A granule is as large as the smallest store, so that a store covers whole granules.
    std::vector<u32> sizes(watch.regions.size());
    for (Site& site : watch.sites) {
        site.roots &= found;
        watch.has_signals |= site.flags & Acquires, watch.has_atomics |= site.flags & Reads && site.flags & Writes;
        if (!(site.flags & Writes)) continue;
        if (site.flags & MayBeShared) watch.shared_granule |= site.size;
        for (size_t at = 0; site.flags & MayBeGlobal && at < sizes.size(); at++)
            if (watch.regions[at].begin < LocalWindow && (!site.roots || site.roots & watch.regions[at].roots)) sizes[at] |= site.size;
    }
    // Regions that overlap share one shadow.
    std::vector<Watched*> sorted;
    for (Watched& region : watch.regions) sorted.push_back(&region);
    std::sort(sorted.begin(), sorted.end(), [](Watched* one, Watched* other) { return one->begin < other->begin; });
    for (size_t first = 0, next; first < sorted.size() && !request.only_bounds; first = next) {
        u64 end = sorted[first]->end;
        u32 granule = 0;
        for (next = first; next < sorted.size() && (next == first || sorted[next]->begin < end); next++)
            end = MAX(end, sorted[next]->end), granule |= sizes[sorted[next] - &watch.regions[0]];
        if (granule) watch.shadows.emplace_back().allocate(sorted[first]->begin, end, granule, request.is_replay);
        for (size_t at = first; granule && at < next; at++) sorted[at]->shadow = &watch.shadows.back();
    }
    return &watch;
}

void end_watch(Watch* watch) {
    for (auto& [key, count] : watch->counts) watch->events.push_back({.kind = "count", .site = key.first, .region = key.second, .values = {count.requests, count.actual, count.ideal}});
    watch->events.push_back({.kind = "traffic", .values = {watch->loaded, watch->stored}});
    for (const Event& event : watch->events) watch->request.report(&event);
    for (Shadow& shadow : watch->shadows) free(shadow.stores);
    for (u32* page : watch->owners) free(page);
    delete watch;
}

Checker* new_checker(Watch& watch, Cluster& cluster) {
    static const Watched none = {};
    Checker& checker = *new Checker{watch, cluster};
    checker.actors.resize(cluster.warps.size()), checker.uses.resize(watch.sites.size(), {&none}), checker.shadows.resize(cluster.blocks.size());
    for (Checker::Actor& actor : checker.actors) actor.known.resize(cluster.warps.size() + 1);
    for (Shadow& shadow : checker.shadows) shadow.allocate(0, watch.request.shared_bytes, watch.shared_granule | 16), shadow.has_others = true;
    while (watch.request.shared_bytes > 64 << checker.cell_shift) checker.cell_shift++;
    return &checker;
}

void begin_cluster(Checker& checker) {
    Watch& watch = checker.watch;
    checker.start = checker.tick(true), note_block_sync(checker.cluster.blocks[0]);
    for (Checker::Actor& actor : checker.actors) actor.has_stored.assign(watch.sites.size(), 0), actor.has_pairs = false;
    bool counts = is_counted(watch.request, checker.cluster.number);
    for (Checker::Use& use : checker.uses) use.requests = counts ? 0 : CountedRequests;
    checker.unwritten.clear();
    for (const Watched& region : watch.regions) checker.unwritten.push_back((region.end - region.begin) >> checker.shadows[0].shift);
    checker.proxied_floor = checker.start, checker.proxied.resize(checker.actors.size() + 1);
    if (!watch.has_signals) return;
    checker.fenced.clear(), checker.acquired_at = {};
    for (Checker::Actor& actor : checker.actors) actor.acquired.clear(), actor.afar = {}, actor.published_clock.clear();
}

void free_checker(Checker* checker) {
    if (!checker) return;
    __atomic_fetch_add(&checker->watch.loaded, checker->loaded, __ATOMIC_RELAXED), __atomic_fetch_add(&checker->watch.stored, checker->stored, __ATOMIC_RELAXED);
    for (Shadow& shadow : checker->shadows) free(shadow.stores);
    delete checker;
}
