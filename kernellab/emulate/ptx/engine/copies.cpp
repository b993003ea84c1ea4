// Asynchronous copies, and the mbarriers that wait for them. A copy arrives as late as it may: when it is waited for.
#include <map>
#include <utility>

#include "machine.h"

namespace {

// What cuTensorMapEncodeTiled makes. The layout is our own, as in tensor_maps.py. The innermost dimension comes first.
struct TensorMap {
    u64 address, strides[4];
    u32 sizes[5], box[5], steps[5], last_dimension, type, interleave, swizzle, fills_nan;
};
constexpr int TypeBytes[] = {1, 2, 4, 4, 8, 8, 2, 4, 4, 8, 2, 4, 4}, FirstTf32 = 11;

// One warp's cp.async.
struct SmallCopy {
    u64 to[Lanes], from[Lanes];
    u32 read[Lanes], group[Lanes], lanes, size;
    u16 site;
    u64 number;
    u32 shared_reads;  // of its warp, when it began
};

// One thread's cp.async.bulk, between a box of a tensor and shared memory. A plain one has a map of one dimension.
struct BulkCopy {
    TensorMap map;
    i32 corner[5];
    u64 shared;
    Warp* warp;
    int lane;
    u16 site;
    bool is_load;
    Scalar* reduction;
    u32 group, shared_reads;
    std::vector<char> box;  // of a store that has read shared memory, and has not arrived

    char* in_shared(u64 offset) const { return warp->resolve((shared + offset) ^ ((shared + offset) >> 3 & ((1 << map.swizzle) - 1) << 4), 0); }
    int element() const { return TypeBytes[map.type]; }
    u32 count(u32 dimension) const { return dimension ? (map.box[dimension] + map.steps[dimension] - 1) / map.steps[dimension] : map.box[0]; }
    u32 rows() const { u32 rows = 1; for (u32 at = 1; at <= map.last_dimension; at++) rows *= count(at); return rows; }
    u32 bytes() const { return rows() * count(0) * element(); }
};

struct Mbarrier {
    i64 expected, pending, bytes, phase;
    Clock arriving, passed;
    std::vector<BulkCopy> copies;
    struct Promise { Warp* warp; u32 lanes; u64 before; };  // to arrive once these lanes' earlier cp.async are done
    std::vector<Promise> promises;
};

}  // namespace

struct Copies {
    std::vector<SmallCopy> small;
    std::vector<BulkCopy> bulk, sent;
    u32 small_groups[Lanes], bulk_groups[Lanes];
    u64 issued;
};
struct Mbarriers : std::map<char*, Mbarrier> {};

namespace {

Copies& copies_of(Warp& warp) { return *(warp.copies = warp.copies ?: new Copies()); }

// cp.async takes the two addresses, and how many bytes to read. The rest are zeros. The next site is that of its load.
void copy_small(Warp& warp, const Instruction& instruction, u32 active) {
    Copies& copies = copies_of(warp);
    SmallCopy& copy = copies.small.emplace_back();
    memcpy(copy.to, warp.at<u64>(instruction.at[0]), sizeof copy.to), memcpy(copy.from, warp.at<u64>(instruction.at[1]), sizeof copy.from);
    memcpy(copy.read, warp.at<u32>(instruction.at[2]), sizeof copy.read), memcpy(copy.group, copies.small_groups, sizeof copy.group);
    copy.lanes = active, copy.size = instruction.immediate, copy.site = instruction.site, copy.number = copies.issued++;
    copy.shared_reads = warp.shared_reads;
    if (!warp.checker) return;
    u32 whole = 0;
    EACH_OF(active) {
        if (copy.read[lane] >= copy.size) whole |= Bit[lane];
        else if (copy.read[lane]) check_range(warp, copy.site + 1, lane, copy.from[lane], copy.read[lane], Now);
    }
    if (whole) check_access(warp, copy.site + 1, copy.from, whole);
    check_access(warp, copy.site, copy.to, active, nullptr, Begins);
}

template <class Choice> void land_small(Warp& warp, Choice lanes_of) {
    bool is_idle = false;
    for (SmallCopy& copy : copies_of(warp).small) {
        u32 lanes = copy.lanes & lanes_of(copy);
        is_idle |= lanes && copy.shared_reads == warp.shared_reads;
        EACH_OF(lanes) {
            char *to = warp.shared + (copy.to[lane] & SharedMask), *from = (char*)(copy.from[lane] & AddressMask);
            if (copy.size == 16 && copy.read[lane] >= 16) memcpy(to, from, 16);
            else memset(to, 0, copy.size), memcpy(to, from, MIN(copy.read[lane], copy.size));
        }
        if (warp.checker && lanes) check_access(warp, copy.site, copy.to, lanes, nullptr, Ends);
        copy.lanes &= ~lanes;
    }
    if (warp.tally) warp.tally->idle_waits += is_idle;
    std::erase_if(warp.copies->small, [](const SmallCopy& copy) { return !copy.lanes; });
}

void commit_small(Warp& warp, const Instruction&, u32 active) {
    u32* groups = copies_of(warp).small_groups;
    EACH_LANE groups[lane] += (active & Bit[lane]) != 0;
}

// The immediate is how many of the latest groups may stay in flight.
void wait_small(Warp& warp, const Instruction& instruction, u32 active) {
    land_small(warp, [&, kept = u32(instruction.immediate)](const SmallCopy& copy) {
        u32 lanes = 0;
        EACH_LANE lanes |= Bit[lane] & -u32(warp.copies->small_groups[lane] - copy.group[lane] > kept);
        return lanes & active;
    });
}

// Bulk copies.

template <class T> void reduce(char* to, const char* from, Scalar* function) {
    T old = __atomic_load_n((T*)to, __ATOMIC_RELAXED);
    while (!__atomic_compare_exchange_n((T*)to, &old, function(old, *(T*)from, 0, 0), true, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {}
}

// Calls `visit(offset in the box, address, first, end)` for each row. Its bytes from `first` to `end` lie in the tensor.
template <class Visit> void each_row(const BulkCopy& copy, Visit visit) {
    const TensorMap& map = copy.map;
    i64 element = copy.element(), width = map.box[0];
    i64 first = MIN(MAX(-i64(copy.corner[0]), 0), width), end = MAX(MIN(i64(map.sizes[0]) - copy.corner[0], width), first);
    for (u32 row = 0, rows = copy.rows(); row < rows; row++) {
        u64 address = map.address + copy.corner[0] * element;
        bool is_inside = true;
        for (u32 at = 1, rest = row; at <= map.last_dimension; rest /= copy.count(at++)) {
            i64 index = copy.corner[at] + i64(rest % copy.count(at)) * map.steps[at];
            address += index * map.strides[at - 1], is_inside &= index >= 0 && index < map.sizes[at];
        }
        visit(row * width * element, address, first * element, (is_inside ? end : first) * element);
    }
}

void land_bulk(const BulkCopy& copy) {
    Warp& warp = *copy.warp;
    int element = copy.element();
    each_row(copy, [&](u64 offset, u64 address, i64 first, i64 end) {
        for (i64 at = 0, step; at < copy.map.box[0] * element; at += step) {
            char *near = copy.box.empty() ? copy.in_shared(offset + at) : (char*)&copy.box[offset + at], *far = warp.resolve(address + at, 0);
            bool is_plain = !copy.reduction && copy.map.type < FirstTf32;
            step = is_plain && at % 16 == 0 && at >= first && at + 16 <= end ? 16 : element;
            if (at < first || at >= end) {
                if (copy.is_load) memset(near, copy.map.fills_nan ? 0xff : 0, step);
            } else {
                char *to = copy.is_load ? near : far, *from = copy.is_load ? far : near;
                if (copy.reduction) (element == 2 ? reduce<u16> : element == 4 ? reduce<u32> : reduce<u64>)(to, from, copy.reduction);
                else if (step == 16 && warp.checker && !copy.is_load) store_checked(warp, copy.site + 1, copy.lane, address + at, from, 16);
                else if (step == 16) memcpy(to, from, 16);
                else if (copy.is_load && copy.map.type >= FirstTf32) *(u32*)to = (*(u32*)from + 0xfff + (*(u32*)from >> 13 & 1)) & 0xffffe000;
                else memcpy(to, from, step);
            }
        }
    });
    if (warp.checker && copy.box.empty()) check_range(warp, copy.site, copy.lane, copy.shared, copy.bytes(), copy.is_load ? Lands : Ends);
}

Mbarrier& mbarrier_at(Warp& warp, const Instruction& instruction, int lane, u64 address) {
    bool is_in_cluster = is_shared(address) && u32(address) >> 24 <= warp.cluster->blocks.size();
    if (Mbarriers* all = warp.cluster->mbarriers; all && is_in_cluster)
        if (auto found = all->find(warp.resolve(address, lane)); found != all->end()) return found->second;
    throw event_of("no mbarrier", warp, instruction.site, lane);
}

// The list has: shared memory, the mbarrier or 0, a mask of blocks or 0, and either a tensor map and its five coordinates,
// or an address, the bytes and the element's type. For a reduction, the number says where its functions follow, one for
// each type. The next sites are those of the far side and of the map.
template <bool has_map> void copy_bulk(Warp& warp, const Instruction& instruction, u32 active) {
    const i32* list = warp.list(instruction);
    EACH_OF(active) {
        auto wide = [&](int at) { return warp.at<u64>(list[at])[lane]; };
        auto word = [&](int at) { return warp.at<u32>(list[at])[lane]; };
        BulkCopy copy = {.shared = wide(0), .warp = &warp, .lane = int(lane), .site = instruction.site, .is_load = wide(1) != 0, .shared_reads = warp.shared_reads};
        if (has_map) {
            if (warp.checker) check_range(warp, copy.site + 2, lane, wide(3), sizeof copy.map, Now);
            memcpy(&copy.map, warp.resolve(wide(3), lane), sizeof copy.map);
            for (int at = 0; at < 5; at++) copy.corner[at] = word(4 + at);
            if (copy.map.last_dimension > 4 || copy.map.type > 12 || copy.map.swizzle > 3 || !copy.map.steps[0]) throw event_of("no tensor map", warp, copy.site, lane);
            if (copy.map.interleave) throw event_of("unsupported", warp, copy.site, lane);
        } else {
            copy.map = {.address = wide(3), .sizes = {word(4) / TypeBytes[word(5)]}, .box = {word(4) / TypeBytes[word(5)]}, .type = word(5)};
        }
        if (instruction.at[0]) copy.reduction = (Scalar*)wide(instruction.at[0] + copy.map.type);
        u64 start = copy.map.address + copy.corner[0] * copy.element();
        if (copy.shared % (has_map ? 128 : 16) || (start | copy.bytes()) % 16) throw event_of("misaligned copy", warp, copy.site, lane, has_map ? 128 : 16);
        if (warp.checker) each_row(copy, [&](u64, u64 address, i64 first, i64 end) { if (first < end) check_range(warp, copy.site + 1, lane, address + first, end - first, Now); });
        if (!copy.is_load) {
            if (warp.checker) check_range(warp, copy.site, lane, copy.shared, copy.bytes(), Begins);
            copy.group = copies_of(warp).bulk_groups[lane];
            warp.copies->bulk.push_back(copy);
            continue;
        }
        for (u32 blocks = word(2) & 0xffff ?: 1 << 16; blocks; blocks &= blocks - 1) {
            auto in_block = [&](u64 address) { return blocks >> 16 ? address : SharedWindow | u64(first_of(blocks) + 1) << 24 | (address & SharedMask); };
            copy.shared = in_block(wide(0));
            if (warp.checker) check_range(warp, copy.site, lane, copy.shared, copy.bytes(), Begins);
            mbarrier_at(warp, instruction, lane, in_block(wide(1))).copies.push_back(copy);
        }
        warp.cluster->progress++;
    }
}

void commit_bulk(Warp& warp, const Instruction&, u32 active) { EACH_OF(active) copies_of(warp).bulk_groups[lane]++; }

// A wait for the reads alone frees shared memory, and says nothing of global memory. That shows only to the checker.
template <bool is_for_reads> void wait_bulk(Warp& warp, const Instruction& instruction, u32 active) {
    Copies& copies = copies_of(warp);
    auto is_due = [&](const BulkCopy& copy) { return active & Bit[copy.lane] && i64(copies.bulk_groups[copy.lane] - copy.group) > instruction.immediate; };
    warp.set_mode(ToNearest);
    if (!is_for_reads) std::erase_if(copies.sent, [&](const BulkCopy& copy) { return is_due(copy) && (land_bulk(copy), true); });
    std::erase_if(copies.bulk, [&](const BulkCopy& copy) {
        if (!is_due(copy)) return false;
        if (!is_for_reads || !warp.checker) return land_bulk(copy), true;
        std::vector<char>& box = copies.sent.emplace_back(copy).box;
        box.resize(copy.bytes());
        for (u32 at = 0; at < box.size(); at += 16) memcpy(&box[at], copy.in_shared(at), 16);
        return check_range(warp, copy.site, copy.lane, copy.shared, copy.bytes(), Ends), true;
    });
}

// Mbarriers. Each instruction takes a result, an address and a number.

void settle(Warp& warp, Mbarrier& barrier) {
    warp.cluster->progress++;
    if (barrier.pending || barrier.bytes) return;
    barrier.phase++, barrier.pending = barrier.expected, barrier.passed = barrier.arriving;
}

void land_all(Mbarrier& barrier) {
    if (Warp* warp = barrier.copies.empty() ? nullptr : barrier.copies[0].warp; warp && warp->tally && barrier.copies[0].shared_reads == warp->shared_reads) {
        // A warp that has never read shared memory is a producer, which runs ahead. A wait counts once for each round.
        if (warp->shared_reads && std::exchange(warp->idle_since, warp->shared_reads) != warp->shared_reads) warp->tally->idle_waits += warp->block->warp_count;
    }
    for (const BulkCopy& copy : barrier.copies) {
        land_bulk(copy);
        if (copy.warp->checker) release_landed(*copy.warp, barrier.arriving);
        barrier.bytes -= copy.bytes();
        settle(*copy.warp, barrier);
    }
    for (auto& promise : barrier.promises) {
        land_small(*promise.warp, [&](const SmallCopy& copy) { return copy.number < promise.before ? promise.lanes : 0; });
        if (promise.warp->checker) release(*promise.warp, barrier.arriving);
        barrier.pending -= __builtin_popcount(promise.lanes);
        settle(*promise.warp, barrier);
    }
    barrier.copies.clear(), barrier.promises.clear();
}

enum Action { Init, Invalidate, Expect, Complete, Arrive, Drop, Promise, PromiseOneMore, TestParity, TestPhase };

template <Action action> void use_mbarrier(Warp& warp, const Instruction& instruction, u32 active) {
    const u64* addresses = warp.at<u64>(instruction.at[1]);
    if (warp.checker) check_access(warp, instruction.site, addresses, active);
    Mbarriers& all = *(warp.cluster->mbarriers = warp.cluster->mbarriers ?: new Mbarriers());
    Mbarrier* barrier = nullptr;
    u64 known = 0;
    EACH_OF(active) {
        i64 number = warp.at<u32>(instruction.at[2])[lane];
        bool is_new = known != addresses[lane];
        if (action == Init) all[warp.resolve(addresses[lane], lane)] = {number, number};
        else if (is_new) barrier = &mbarrier_at(warp, instruction, lane, known = addresses[lane]);

        if (action == Invalidate) land_all(*barrier);
        if (action == Expect || action == Complete) {
            if (!barrier->pending) land_all(*barrier);
            barrier->bytes += action == Expect ? number : -number;
            if (action == Complete && warp.checker) release(warp, barrier->arriving);
            settle(warp, *barrier);
        }
        if (action == Arrive || action == Drop) {
            if (barrier->pending < number) land_all(*barrier);
            if (barrier->pending < number) throw event_of("too many arrivals", warp, instruction.site, lane, barrier->expected);
            if (warp.checker && is_new) release(warp, barrier->arriving);
            warp.at<u64>(instruction.at[0])[lane] = barrier->pending << 32 | u32(barrier->phase);
            barrier->pending -= number, barrier->expected -= action == Drop ? number : 0;
            settle(warp, *barrier);
        }
        if (action == Promise || action == PromiseOneMore) {
            if (is_new) barrier->promises.push_back({&warp, 0, copies_of(warp).issued}), warp.cluster->progress++;
            barrier->promises.back().lanes |= Bit[lane], barrier->pending += action == PromiseOneMore;
        }
        if (action == TestParity || action == TestPhase) {
            auto has_passed = [&] { return (barrier->phase ^ number) & (action == TestParity ? 1 : ~0u); };
            if (!has_passed()) land_all(*barrier);
            u32& result = *warp.at<u32>(instruction.at[0]);
            result = has_passed() ? result | Bit[lane] : result & ~Bit[lane];
            if (!has_passed()) warp.note_poll(0, Warp::OfMbarrier);
            else if (warp.checker && is_new) acquire(warp, barrier->passed);
        }
    }
}

__attribute__((constructor)) void define_copies() {
    INSTRUCTION("cp.async", Masked, copy_small)
    INSTRUCTION("cp.async.commit_group", Masked, commit_small)
    INSTRUCTION("cp.async.wait_group", Masked, wait_small)
    INSTRUCTION("cp.async.bulk", Masked, copy_bulk<false>)
    INSTRUCTION("cp.async.bulk.tensor", Masked, copy_bulk<true>)
    INSTRUCTION("cp.async.bulk.commit_group", Masked, commit_bulk)
    INSTRUCTION("cp.async.bulk.wait_group", Masked, wait_bulk<false>)
    INSTRUCTION("cp.async.bulk.wait_group.read", Masked, wait_bulk<true>)
    INSTRUCTION("cp.async.mbarrier.arrive", Masked, use_mbarrier<PromiseOneMore>)
    INSTRUCTION("cp.async.mbarrier.arrive.noinc", Masked, use_mbarrier<Promise>)
    INSTRUCTION("mbarrier.init", Masked, use_mbarrier<Init>)
    INSTRUCTION("mbarrier.inval", Masked, use_mbarrier<Invalidate>)
    INSTRUCTION("mbarrier.expect_tx", Masked, use_mbarrier<Expect>)
    INSTRUCTION("mbarrier.complete_tx", Masked, use_mbarrier<Complete>)
    INSTRUCTION("mbarrier.arrive", Masked, use_mbarrier<Arrive>)
    INSTRUCTION("mbarrier.arrive_drop", Masked, use_mbarrier<Drop>)
    INSTRUCTION("mbarrier.test_parity", Masked, use_mbarrier<TestParity>)
    INSTRUCTION("mbarrier.test_phase", Masked, use_mbarrier<TestPhase>)
}

}  // namespace

void finish_copies(Warp& warp) {
    land_small(warp, [](const SmallCopy&) { return AllLanes; });
    wait_bulk<false>(warp, {.immediate = -1}, AllLanes);
}

void finish_mbarriers(Cluster& cluster) {
    if (!cluster.mbarriers) return;
    for (auto& [_, barrier] : *cluster.mbarriers) land_all(barrier);
    cluster.mbarriers->clear();
}

void free_copies(Cluster& cluster) {
    for (Warp& warp : cluster.warps) delete warp.copies;
    delete cluster.mbarriers;
}
