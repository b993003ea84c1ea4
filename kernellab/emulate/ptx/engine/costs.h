// What a warp's request costs: 32-byte sectors in global memory, and passes over the 32 banks in shared memory.
#pragma once

#include <algorithm>

#include "lanes.h"

struct Cost { i64 actual = 0, ideal = 0; };

// Leaves the distinct values of `address / unit` in `found`, and returns how many there are.
inline int distinct(const u64* addresses, u32 lanes, u64 unit, u64* found) {
    int count = 0;
    EACH_OF(lanes) if (std::find(found, found + count, addresses[lane] / unit) == found + count) found[count++] = addresses[lane] / unit;
    return count;
}

inline Cost sectors(const u64* addresses, u32 lanes, int size) {
    constexpr int SectorBytes = 32;
    u64 found[Lanes];
    return {distinct(addresses, lanes, SectorBytes, found), (distinct(addresses, lanes, 1, found) * size + SectorBytes - 1) / SectorBytes};
}

// A pass serves one word of each bank, to any number of lanes. Wide accesses go by half or quarter warps.
inline Cost bank_passes(const u64* addresses, u32 lanes, int size, bool in_pairs = false) {
    int unit = MAX(size, 4), banks = 4 * Lanes / unit, together = banks << in_pairs;
    Cost cost;
    for (int first = 0; first < Lanes; first += together) {
        u64 found[Lanes];
        int count = distinct(addresses, lanes & AllLanes >> (Lanes - together) << first, unit, found), demand[Lanes] = {};
        for (int at = 0; at < count; at++) demand[found[at] % banks]++;
        cost.actual += *std::max_element(demand, demand + banks), cost.ideal += count > 0;
    }
    return cost;
}
