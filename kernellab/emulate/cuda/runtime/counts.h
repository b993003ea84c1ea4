// What warps' memory requests cost: 32-byte sectors in global memory, passes over the 32 banks in shared memory.
//
// Lanes run one after another here, so a request is pieced together: the nth time that each lane of a warp comes to an
// instruction, counted from the last barrier.
#pragma once

#include <array>

#include "state.h"

namespace kernellab {

using Request = std::array<Address, WarpSize>;  // 0 for a lane that takes no part

struct Cost {
    int64_t actual = 0, ideal = 0;
};

// Sorts the values, and returns how many of them differ, which it leaves at the front.
inline int keep_distinct(Address* values, int count) {
    for (int sorted = 1; sorted < count; sorted++)
        for (int at = sorted; at > 0 && values[at - 1] > values[at]; at--) std::swap(values[at - 1], values[at]);
    return std::unique(values, values + count) - values;
}

inline Cost sectors(const Request& request, int size) {
    constexpr int SectorBytes = 32;
    Address values[WarpSize];
    int count = keep_distinct(values, std::remove_copy(request.begin(), request.end(), values, 0) - values);
    for (int at = 0; at < count; at++) values[at] /= SectorBytes;
    return {keep_distinct(values, count), (count * size + SectorBytes - 1) / SectorBytes};
}

// A pass serves one word of each bank, to any number of lanes. Wide accesses go by half or quarter warps.
inline Cost bank_passes(const Request& request, int size) {
    constexpr int Banks = 32, BankBytes = 4;
    int words_each = std::max(size / BankBytes, 1), lanes_together = WarpSize / words_each;
    Cost cost;
    for (int first = 0; first < WarpSize; first += lanes_together) {
        Address words[WarpSize];
        int count = 0, demand[Banks] = {};
        for (int lane = first; lane < first + lanes_together; lane++)
            for (int word = 0; request[lane] && word < words_each; word++) words[count++] = request[lane] / BankBytes + word;
        count = keep_distinct(words, count);
        for (int at = 0; at < count; at++) demand[words[at] % Banks]++;
        cost.actual += *std::max_element(demand, demand + Banks);
        cost.ideal += count > 0;
    }
    return cost;
}

class Counts {
public:
    void note(uint32_t site, const Region& region, Address address, int size, bool is_write, int thread) {
        Instruction& instruction = find(site, region, size, is_write);
        size_t time = instruction.times[thread];
        if (time == MaxRequests) return;
        instruction.times[thread]++;
        instruction.is_open = true;
        std::vector<Request>& requests = instruction.requests[thread / WarpSize];
        if (time == requests.size()) requests.emplace_back();
        requests[time][thread % WarpSize] = address;
    }

    void close_requests() {
        for (Instruction& instruction : instructions_) {
            if (!instruction.is_open) continue;
            for (std::vector<Request>& requests : instruction.requests) {
                for (const Request& request : requests) {
                    Cost cost = (instruction.region->space == Space::Shared ? bank_passes : sectors)(request, instruction.size);
                    instruction.total.actual += cost.actual, instruction.total.ideal += cost.ideal, instruction.count++;
                }
                requests.clear();
            }
            std::fill_n(instruction.times, MaxThreads, 0);
            instruction.is_open = false;
        }
    }

    void report() const {
        for (const Instruction& each : instructions_) {
            Event event("count");
            describe(event, *each.region, each.region->begin).number("site", each.site).number("is_write", each.is_write);
            state.tell(event.number("requests", each.count).number("actual", each.total.actual).number("ideal", each.total.ideal));
        }
    }

private:
    static constexpr size_t MaxRequests = 64;  // of one instruction by one warp between barriers

    struct Instruction {
        uint32_t site;
        const Region* region;
        int size;
        bool is_write, is_open;
        int64_t count;
        Cost total;
        uint8_t times[MaxThreads];
        std::vector<Request> requests[MaxWarps];
    };

    // Instructions mostly come in the order they came before, so the search starts at the last one found.
    Instruction& find(uint32_t site, const Region& region, int size, bool is_write) {
        for (size_t tried = 0; tried < instructions_.size(); tried++) {
            if (instructions_[last_].site == site && instructions_[last_].region == &region) return instructions_[last_];
            if (++last_ == instructions_.size()) last_ = 0;
        }
        return instructions_.emplace_back(Instruction{site, &region, size, is_write});
    }

    std::vector<Instruction> instructions_;
    size_t last_ = 0;
};

}  // namespace kernellab
