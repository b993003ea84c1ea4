// Counting what one sampled cluster does, for the estimate of a GPU's time. Its warps take turns at each turn of a loop,
// so that they share the L1 cache much as they would on a GPU.
#include <unordered_set>

#include "costs.h"
#include "machine.h"

namespace {

constexpr int SectorShift = 5, LineShift = 7, FetchBits = 15;
constexpr int AlwaysAnalysed = 32, AnalysedEvery = 13;  // of an instruction's requests

INLINE u64 mixed(u64 key) { return (key ^ key >> 29) * 0x9e3779b97f4a7c15; }

// When, and by whom, a sector was last brought into L1.
struct Fetch { u64 sector; u32 clock; u16 round, warp; };

// Of a load, a pass serves twice the lanes if they want the same data in pairs.
int passes(const u64* addresses, u32 lanes, int size, bool may_pair) {
    u32 unpaired[2] = {};
    for (int distance : {1, 2}) EACH_OF(lanes) unpaired[distance - 1] |= lanes & Bit[lane ^ distance] && addresses[lane] / size != addresses[lane ^ distance] / size;
    return bank_passes(addresses, lanes, size, may_pair && size > 4 && !(unpaired[0] && unpaired[1])).actual;
}

// The most lanes that have one address.
int most_alike(const u64* addresses, u32 lanes) {
    int most = 0;
    EACH_OF(lanes) {
        int count = 0;
        for (int other = lane; other < Lanes; other++) count += lanes & Bit[other] && addresses[other] == addresses[lane];
        most = MAX(most, count);
    }
    return most;
}

}  // namespace

struct Profiler {
    Profile& profile;
    std::vector<Fetch> fetches = std::vector<Fetch>(1 << FetchBits);
    u32 clock = 0;
    std::unordered_set<u64> footprint;

    // Once there are too many, only one sector in 2 ** thinning is kept, the same ones in every cluster.
    void touch(u64 sector, bool is_write) {
        auto is_dropped = [&](u64 key) { return mixed(key >> 1) >> 32 & ((1 << profile.thinning) - 1); };
        if (is_dropped(2 * sector)) return;
        footprint.insert(2 * sector + is_write);
        while (footprint.size() > profile.most_sectors) profile.thinning++, std::erase_if(footprint, is_dropped);
    }
};

Profiler* begin_profile(Profile& profile) { return new Profiler{profile}; }

void end_profile(Profiler* profiler) {
    for (u64 key : profiler->footprint) profiler->profile.sectors[profiler->profile.sector_count++] = key;
    delete profiler;
}

void profile_access(Warp& warp, const Site& site, int region, const u64* addresses, u32 active) {
    Profiler& profiler = *warp.cluster->profiler;
    Tally& tally = *warp.tally;
    u64 first = addresses[first_of(active)];
    bool is_atomic = site.flags & Reads && site.flags & Writes, is_write = site.flags & Writes;
    if (is_local(first) || !(site.flags & (Reads | Writes)) || site.flags & Constant) return;
    if (is_shared(first)) {
        warp.shared_reads += !is_write;
        if (++tally.shared_requests > AlwaysAnalysed && tally.shared_requests % AnalysedEvery) return;
        tally.shared_analysed++;
        // ptxas may still merge neighbouring accesses, so there is a count for each width.
        for (int width = 0; width < 3; width++)
            tally.passes[width] += passes(addresses, active, MAX(4 << width, site.size), !is_write && !(site.flags & ByRows)) * (is_atomic ? most_alike(addresses, active) : 1);
        return;
    }
    u64 sectors[Lanes], found[Lanes], &reach = profiler.profile.reaches[MAX(region, 0)];
    int count = 0, is_late = 0;
    EACH_OF(active) {
        u64 address = addresses[lane] & AddressMask;
        if (region >= 0) reach = MAX(reach, address + site.size);
        if (!count || sectors[count - 1] != address >> SectorShift) sectors[count++] = address >> SectorShift;
    }
    if (!std::is_sorted(sectors, sectors + count)) std::sort(sectors, sectors + count), count = std::unique(sectors, sectors + count) - sectors;
    for (u64* sector = sectors; sector < sectors + count; sector++) {
        Fetch& fetch = profiler.fetches[mixed(*sector) >> (64 - FetchBits)];
        bool bypasses = site.flags & (Writes | Strong);
        if (!bypasses && fetch.sector == *sector && profiler.clock - fetch.clock < profiler.profile.cached_sectors) {
            is_late |= fetch.round == u16(warp.cluster->rounds) && fetch.warp != warp.index;
            continue;
        }
        if (!bypasses) fetch = {*sector, profiler.clock++, u16(warp.cluster->rounds), u16(warp.index)};
        tally.fetched++, is_late = true, profiler.touch(*sector, is_write);
    }
    tally.late += is_late, tally.bytes += __builtin_popcount(active) * site.size;
    if (++tally.requests > AlwaysAnalysed && tally.requests % AnalysedEvery) return;
    tally.analysed++, tally.sectors += count, tally.least_sectors += (distinct(addresses, active, 1, found) * site.size + 31) >> SectorShift;
    for (int at = 0; at < count; at++) tally.lines += !at || (sectors[at] ^ sectors[at - 1]) >> (LineShift - SectorShift);
    if (is_atomic) tally.collisions += most_alike(addresses, active);
}

void profile_range(Warp& warp, const Site& site, u64 address, u64 bytes) {
    if (!(site.flags & (Reads | Writes))) return;
    if (is_shared(address)) return void(warp.tally->bulk_bytes += bytes);
    address &= AddressMask, warp.tally->bytes += bytes;
    for (u64 sector = address >> SectorShift; sector << SectorShift < address + bytes; sector++) warp.tally->fetched++, warp.cluster->profiler->touch(sector, site.flags & Writes);
}
