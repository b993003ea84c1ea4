// Running a warp, and what its lanes and a block's warps do together.
//
// Lanes that have parted ways take turns, the one furthest back in the code first, so that they meet again. Those that
// wait, for other lanes or in a loop, let the rest go on.
#include <utility>

#include "machine.h"

#include "../../team.h"

namespace {

const Instruction* const NoStop = (const Instruction*)UINTPTR_MAX;

void add_path(Warp& warp, const Instruction* next, u32 mask, Path::State state = Path::Ready) {
    for (Path* path = warp.paths; path < warp.paths + warp.path_count; path++)
        if (path->next == next && path->state == state) return void(path->mask |= mask);
    warp.paths[warp.path_count++] = {next, mask, state};
}

Path take_path(Warp& warp, int at) {
    Path path = warp.paths[at];
    warp.paths[at] = warp.paths[--warp.path_count];
    return path;
}

// Those in that state become ready, `skipped` instructions further on.
void resume(Warp& warp, Path::State state, int skipped) {
    for (int at = warp.path_count - 1; at >= 0; at--)
        if (warp.paths[at].state == state) {
            Path path = take_path(warp, at);
            add_path(warp, path.next + skipped, path.mask);
        }
}

// Instructions of the kind Together. They take a result, a predicate result, the member mask, and what each lane offers.

const u32* member_masks(const Warp& warp, const Instruction& instruction) { return warp.at<u32>(instruction.at[2]); }

u32 needed_lanes(const Warp& warp, const Instruction& instruction, u32 active) {
    const u32* masks = member_masks(warp, instruction);
    u32 needed = 0, left_out = 0;
    EACH_LANE needed |= active & Bit[lane] ? masks[lane] : 0, left_out |= Bit[lane] & ~masks[lane];
    if (left_out &= active) throw event_of("outside mask", warp, instruction.site, first_of(left_out), masks[first_of(left_out)]);
    return needed & warp.live;
}

void run_together(Warp& warp, const Instruction& instruction, u32 active) {
    for (u32 rest = warp.checker ? active : 0, members; rest; rest &= ~members) note_warp_sync(warp, members = member_masks(warp, instruction)[first_of(rest)]);
    instruction.run(warp, instruction, active);  // last, as its result may replace the mask
}

// Lanes may meet at different instructions of one kind.
bool gather(Warp& warp) {
    for (int first = 0; first < warp.path_count; first++) {
        if (warp.paths[first].state != Path::Gathering) continue;
        u32 needed = warp.paths[first].mask, present = 0;
        alignas(32) u64 offered[Lanes];
        for (int at = 0; at < warp.path_count; at++) {
            Path path = warp.paths[at];
            if (path.state != Path::Gathering || path.next->run != warp.paths[first].next->run || !(path.mask & needed & ~present)) continue;
            present |= path.mask, needed |= needed_lanes(warp, *path.next, path.mask), at = -1;
            if (path.next->result_bytes == 8) blend(offered, warp.at<u64>(path.next->at[3]), path.mask);
            else blend((u32*)offered, warp.at<u32>(path.next->at[3]), path.mask);
        }
        if (needed & ~present) continue;
        warp.offered = offered;
        for (int at = warp.path_count - 1; at >= 0; at--) {
            if (warp.paths[at].state != Path::Gathering || !(warp.paths[at].mask & present)) continue;
            Path path = take_path(warp, at);
            run_together(warp, *path.next, path.mask);
            add_path(warp, path.next + 1, path.mask);
        }
        return true;
    }
    return false;
}

void set_results(Warp& warp, const Instruction& instruction, u32 active, const u32* values, u32 predicate) {
    blend(warp.at<u32>(instruction.at[0]), values, active);
    u32& old = *warp.at<u32>(instruction.at[1]);
    old = (old & ~active) | (predicate & active);
}

enum Shuffle { ShuffleUp, ShuffleDown, Butterfly, Index };

template <Shuffle mode> void shuffle(Warp& warp, const Instruction& instruction, u32 active) {
    const i32 *b = warp.at<i32>(instruction.at[4]), *c = warp.at<i32>(instruction.at[5]);
    u32 sources[Lanes], values[Lanes], in_range = 0;
    EACH_LANE {
        i32 step = b[lane] & 31, segment = c[lane] >> 8 & 31, first = lane & segment, last = first | (c[lane] & 31 & ~segment);
        i32 source = mode == ShuffleUp ? lane - step : mode == ShuffleDown ? lane + step : mode == Butterfly ? lane ^ step : first | (step & ~segment);
        bool is_in_range = mode == ShuffleUp ? source >= last : source <= last;
        sources[lane] = is_in_range ? source : lane, in_range |= Bit[lane] & -u32(is_in_range);
    }
    for (int lane = 0; lane < Lanes; lane++) values[lane] = ((const u32*)warp.offered)[sources[lane]];
    EACH_OF(warp.live == AllLanes ? 0 : active) {
        if (warp.live & Bit[sources[lane]]) continue;
        values[lane] = 0;
        if (warp.checker) warn(warp, event_of("absent lane", warp, instruction.site, lane, sources[lane]));
    }
    set_results(warp, instruction, active, values, in_range);
}

// `combine(values, members, lane)` gives a lane's result. `is_uniform` if that is the same for all members.
template <class T, bool is_uniform, auto combine, auto holds> void collective(Warp& warp, const Instruction& instruction, u32 active) {
    u32 values[Lanes], predicate = 0, known = 0, value = 0;
    EACH_OF(active) {
        u32 members = member_masks(warp, instruction)[lane] & warp.live;
        if (!is_uniform || members != known) value = combine((const T*)warp.offered, known = members, lane);
        values[lane] = value, predicate |= holds(value, members, lane) ? Bit[lane] : 0;
    }
    set_results(warp, instruction, active, values, predicate);
}

template <class T> u32 matching(const T* values, u32 members, int own) {
    u32 found = 0;
    EACH_LANE found |= values[lane] == values[own] ? Bit[lane] : 0;
    return found & members;
}
template <class T> u32 all_matching(const T* values, u32 members, int own) { return matching(values, members, own) == members ? members : 0; }
u32 ballot(const u32* values, u32 members, int) {
    u32 found = 0;
    EACH_LANE found |= values[lane] ? Bit[lane] : 0;
    return found & members;
}
u32 leader(const u32*, u32 members, int) { return first_of(members); }

bool is_any(u32 value, u32, int) { return value; }
bool is_all(u32 value, u32 members, int) { return value == members; }
bool is_unanimous(u32 value, u32 members, int) { return !value || value == members; }
bool is_own(u32 value, u32, int lane) { return value == lane; }

void reduce(Warp& warp, const Instruction& instruction, u32 active) {
    u32 values[Lanes], known = 0, value = 0;
    EACH_OF(active) {
        if (u32 members = member_masks(warp, instruction)[lane] & warp.live; members != known) {
            const u32* offered = (const u32*)warp.offered;
            value = offered[first_of(known = members)];
            EACH_OF(members & (members - 1)) value = instruction.function(value, offered[lane], 0, 0);
        }
        values[lane] = value;
    }
    set_results(warp, instruction, active, values, 0);
}

void meet(Warp&, const Instruction&, u32) {}

// Barriers take their number, the count of threads or 0, and a vote. The immediate is 0 if the warp does not wait.

void open_if_full(Block& block, NamedBarrier& barrier) {
    if (!barrier.arrived || barrier.arrived < (barrier.expected ?: block.live_warps)) return;
    Cluster& cluster = *block.warps[0].cluster;
    bool is_whole = barrier.expected == 0 && cluster.blocks.size() == 1 && __builtin_popcount(barrier.waiting) == barrier.arrived;
    if (cluster.checker && is_whole) note_block_sync(block);
    for (int at = 0; cluster.checker && !is_whole && at < block.warp_count; at++)
        if (!block.warps[at].live && !barrier.expected) release(block.warps[at], barrier.clock);
    EACH_OF(barrier.waiting) if (cluster.checker && !is_whole) release(block.warps[lane], barrier.clock);
    EACH_OF(barrier.waiting) {
        Warp& warp = block.warps[lane];
        if (cluster.checker && !is_whole) acquire(warp, barrier.clock);
        warp.has_arrived = false, warp.votes = barrier.votes, warp.voters = barrier.voters;
        resume(warp, Path::AtBarrier, 1);
    }
    barrier.arrived = barrier.waiting = barrier.votes = barrier.voters = 0;
    barrier.clock.clear();
}

[[noreturn]] void diverge(Event event, const Event& other) {
    event.other_site = other.site, event.other_thread = other.thread;
    throw event;
}

Event waiter(const char* kind, const Warp& warp, const Path& path) { return event_of(kind, warp, path.next->site, first_of(path.mask)); }

// Once all of a warp's lanes are at a barrier. `mode` is whether the instruction is .aligned.
void arrive(Warp& warp) {
    auto operand = [&](const Path& path, int at) { return warp.at<u32>(path.next->at[at])[first_of(path.mask)]; };
    const Path& first = warp.paths[0];
    const Instruction& instruction = *first.next;
    NamedBarrier& barrier = warp.block->barriers[operand(first, 0) % Block::BarrierCount];
    for (const Path* path = warp.paths; path < warp.paths + warp.path_count; path++) {
        if (path != &first && (path->next->mode || operand(*path, 0) != operand(first, 0))) diverge(waiter("divergent barrier", warp, first), waiter("", warp, *path));
        barrier.votes += __builtin_popcount(*warp.at<u32>(path->next->at[2]) & path->mask);
    }
    barrier.expected = (operand(first, 1) + Lanes - 1) / Lanes, barrier.voters += __builtin_popcount(warp.live);
    bool is_syncthreads = warp.checker && !warp.tally && instruction.mode && !barrier.expected && !(warp.kernel->sites[instruction.site].flags & InLibrary);
    if (!barrier.arrived++) barrier.first = is_syncthreads ? waiter("divergent barrier", warp, first) : Event();
    else if (is_syncthreads && barrier.first.site >= 0 && barrier.first.site != instruction.site) diverge(barrier.first, waiter("", warp, first));
    warp.cluster->progress++, warp.block->busy_barriers |= Bit[&barrier - warp.block->barriers];
    if (instruction.immediate) {
        warp.has_arrived = true, barrier.waiting |= Bit[&warp - warp.block->warps];
    } else {
        if (warp.checker) release(warp, barrier.clock);
        resume(warp, Path::AtBarrier, 1);
    }
    open_if_full(*warp.block, barrier);
}

void read_votes(Warp& warp, const Instruction& instruction, u32 active) {
    EACH_OF(active) warp.at<u32>(instruction.at[0])[lane] = warp.votes, warp.at<u32>(instruction.at[1])[lane] = warp.voters;
}

void arrive_at_cluster(Warp& warp, const Instruction&, u32 active) {
    warp.cluster_arrived |= active, warp.cluster->progress++;
    if (warp.checker) release(warp, warp.cluster->arriving);
}

void test_cluster(Warp& warp, const Instruction& instruction, u32 active) {
    Cluster& cluster = *warp.cluster;
    bool is_full = active & ~warp.cluster_passed;
    for (const Warp& other : cluster.warps) is_full &= !(other.live & ~other.cluster_arrived);
    if (is_full) {
        for (Warp& other : cluster.warps) other.cluster_passed |= other.cluster_arrived, other.cluster_arrived = 0;
        cluster.passed = cluster.arriving, cluster.progress++;
    }
    u32& result = *warp.at<u32>(instruction.at[0]);
    result = (result & ~active) | (warp.cluster_passed & active);
    if (active & ~warp.cluster_passed) warp.note_poll(0, Warp::OfMbarrier);
    else if (warp.checker) acquire(warp, cluster.passed);
    warp.cluster_passed &= ~active;
}

void active_mask(Warp& warp, const Instruction& instruction, u32 active) { EACH_OF(active) warp.at<u32>(instruction.at[0])[lane] = active; }

void read_clock(Warp& warp, const Instruction& instruction, u32 active) {
    u64 now = nanoseconds();
    EACH_OF(active) warp.at<u64>(instruction.at[0])[lane] = now;
}

// Fails with the site's own message, and one value.
void trap(Warp& warp, const Instruction& instruction, u32 active) {
    throw event_of("trap", warp, instruction.site, first_of(active), warp.at<u64>(instruction.at[0])[first_of(active)]);
}

void leave(Warp& warp, u32 lanes) {
    warp.cluster->progress++;
    if ((warp.live &= ~lanes)) return;
    if (warp.copies) finish_copies(warp);
    if (warp.products) finish_products(warp);
    warp.block->live_warps--;
    EACH_OF(warp.block->busy_barriers) open_if_full(*warp.block, warp.block->barriers[lane]);
}

// At the end of each turn of a loop.
bool is_waiting(Warp& warp) {
    if (!--warp.cluster->turns_left) {
        if (warp.cluster->profiler || warp.cluster->request->is_replay) throw Event{"out of time"};
        return warp.cluster->turns_left = LongestTurn, warp.polled |= Warp::OfGlobal, true;
    }
    if (!warp.poll) return false;
    bool is_same = warp.poll == warp.last_poll || ++warp.polls % 1024 == 0;
    warp.last_poll = warp.poll, warp.poll = 0;
    return is_same;
}

void run_blended(Warp& warp, const Instruction& instruction, u32 active) {
    char* result = warp.registers + instruction.at[0];
    auto keeping = [&]<class Lane>(Lane* lanes) {
        Lane old[Lanes];
        EACH_LANE old[lane] = lanes[lane];
        instruction.run(warp, instruction, active);
        blend(lanes, old, ~active);
    };
    if (instruction.result_bytes == 4) return keeping((u32*)result);
    if (instruction.result_bytes == 8) return keeping((u64*)result);
    u32 old = *(u32*)result;
    instruction.run(warp, instruction, active);
    *(u32*)result = (*(u32*)result & active) | (old & ~active);
}

// Until the lanes part, wait, or come to `stop`, where others are. While it is profiled, also at the end of a loop's turn.
template <bool is_profiled> void follow(Warp& warp, const Instruction* next, u32 mask, const Instruction* stop) {
    for (;; next++) {
        if (mask == warp.live && !is_profiled) for (; next->is_plain; next++) next->run(warp, *next, mask);
        else if (next >= stop) return add_path(warp, next, mask);
        if (is_profiled) (warp.tally = warp.cluster->request->profile->tallies + (next - warp.kernel->code))->runs++;
        u32 active = mask & (*warp.at<u32>(next->guard) ^ next->flip);
        if (!active) continue;
        if (next->kind == Lanewise && active != warp.live) run_blended(warp, *next, active);
        else if (next->kind <= Masked) next->run(warp, *next, active);
        else if (next->kind == Together && !(needed_lanes(warp, *next, active) & ~active)) warp.offered = warp.at<char>(next->at[3]), run_together(warp, *next, active);
        else if (next->kind == Branch) {
            const Instruction* target = warp.kernel->code + next->immediate;
            bool rests = target <= next && is_waiting(warp);
            if (is_profiled && target <= next && !rests) warp.yields = true, warp.cluster->progress += !(warp.last_poll && warp.polled & Warp::OfMbarrier);
            if (active == mask && !rests && !(is_profiled && warp.yields)) next = target - 1;
            else return add_path(warp, target, active, rests ? Path::Resting : Path::Ready), active == mask ? void() : add_path(warp, next + 1, mask & ~active);
        } else {
            if (active != mask) add_path(warp, next + 1, mask & ~active);
            return next->kind == Exit ? leave(warp, active) : add_path(warp, next, active, next->kind == Barrier ? Path::AtBarrier : Path::Gathering);
        }
    }
}

__attribute__((constructor)) void define_warps() {
    INSTRUCTION("bra", Branch, meet)
    INSTRUCTION("exit", Exit, meet)
    INSTRUCTION("trap", Masked, trap)
    INSTRUCTION("clock", Masked, read_clock)
    INSTRUCTION("activemask", Masked, active_mask)
    INSTRUCTION("barrier", Barrier, meet)
    INSTRUCTION("barrier.votes", Masked, read_votes)
    INSTRUCTION("barrier.cluster.arrive", Masked, arrive_at_cluster)
    INSTRUCTION("barrier.cluster.test", Masked, test_cluster)
    INSTRUCTION("bar.warp", Together, meet)
    INSTRUCTION("shfl.up", Together, shuffle<ShuffleUp>)
    INSTRUCTION("shfl.down", Together, shuffle<ShuffleDown>)
    INSTRUCTION("shfl.bfly", Together, shuffle<Butterfly>)
    INSTRUCTION("shfl.idx", Together, shuffle<Index>)
    INSTRUCTION("vote.any", Together, collective<u32, true, ballot, is_any>)
    INSTRUCTION("vote.all", Together, collective<u32, true, ballot, is_all>)
    INSTRUCTION("vote.uni", Together, collective<u32, true, ballot, is_unanimous>)
    INSTRUCTION("match.any.b32", Together, collective<u32, false, matching<u32>, is_any>)
    INSTRUCTION("match.any.b64", Together, collective<u64, false, matching<u64>, is_any>)
    INSTRUCTION("match.all.b32", Together, collective<u32, true, all_matching<u32>, is_any>)
    INSTRUCTION("match.all.b64", Together, collective<u64, true, all_matching<u64>, is_any>)
    INSTRUCTION("elect", Together, collective<u32, true, leader, is_own>)
    INSTRUCTION("redux", Together, reduce)
}

}  // namespace

u32 run_warp(Warp& warp) {
    warp.polled = 0;
    if (warp.path_count > 1 || warp.paths[0].state != Path::Ready) resume(warp, Path::Resting, 0);
    for (;;) {
        if (std::exchange(warp.yields, false)) return warp.set_mode(ToNearest), warp.polled & Warp::OfMbarrier;
        if (warp.path_count == 1 && warp.paths[0].state == Path::Ready && !warp.cluster->profiler) warp.path_count = 0, follow<false>(warp, warp.paths[0].next, warp.paths[0].mask, NoStop);
        int first = -1, states = 0;
        const Instruction* stop = NoStop;
        for (int at = 0; at < warp.path_count; at++) {
            const Path& path = warp.paths[at];
            states |= 1 << path.state;
            if (path.state != Path::Ready) continue;
            if (first >= 0) stop = MIN(stop, MAX(path.next, warp.paths[first].next));
            if (first < 0 || path.next < warp.paths[first].next) first = at;
        }
        if (states & 1 << Path::Gathering && gather(warp)) continue;
        if (first >= 0) {
            Path path = take_path(warp, first);
            (warp.cluster->profiler ? follow<true> : follow<false>)(warp, path.next, path.mask, stop);
        } else if (states == 1 << Path::AtBarrier && !warp.has_arrived) {
            arrive(warp);
            return warp.set_mode(ToNearest), 0;  // even if it was the last, so that warps keep their order
        } else {
            return warp.set_mode(ToNearest), states & 1 << Path::Resting ? warp.polled : 0;
        }
    }
}

void fail_deadlock(Cluster& cluster) {
    for (Path::State state : {Path::Gathering, Path::Resting, Path::AtBarrier})
        for (Warp& warp : cluster.warps)
            for (const Path* path = warp.paths; path < warp.paths + warp.path_count; path++) {
                if (path->state != state) continue;
                Event event = waiter(state == Path::Gathering ? "stuck warp" : state == Path::Resting ? "stuck mbarrier" : "stuck barrier", warp, *path);
                if (state == Path::Gathering) event.values[0] = needed_lanes(warp, *path->next, path->mask), event.values[1] = first_of(event.values[0] & ~path->mask);
                throw event;
            }
    __builtin_unreachable();
}
