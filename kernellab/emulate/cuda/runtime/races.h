// Races and unwritten reads in one block's shared memory.
//
// A clock ticks whenever threads synchronise, and each word remembers its last two reads and writes. Two accesses race
// if their threads have not synchronised between them, whichever order they happened to run in.
#pragma once

#include "state.h"

namespace kernellab {

struct Touch {
    uint32_t tick, site;
    uint16_t thread;
    uint8_t bytes;  // a bit for each byte of the word
    bool is_atomic;
};

struct Word {
    Touch writes[2], reads[2];  // the latest first
    uint32_t written_in_block;
    uint8_t written_bytes;
};

class Clock {
public:
    uint32_t now = 1, block_began = 1, last_barrier = 1;

    void begin_block() { block_began = last_barrier = ++now; }
    void pass_barrier() { last_barrier = ++now; }
    void synchronise(int warp, unsigned lanes) {
        ++now;
        if (lanes == ~0u) {
            whole_warp_[warp] = now;
            return;
        }
        for (unsigned mine = lanes; mine; mine &= mine - 1)
            for (unsigned other = lanes; other; other &= other - 1)
                pairs_[warp * WarpSize + __builtin_ctz(mine)][__builtin_ctz(other)] = now;
    }

    bool is_recent(const Touch& touch) const { return touch.tick >= last_barrier; }

    bool races(const Touch& earlier, const Touch& touch) const {
        if (!is_recent(earlier) || earlier.thread == touch.thread) return false;
        if (!(earlier.bytes & touch.bytes) || (earlier.is_atomic && touch.is_atomic)) return false;
        int warp = touch.thread / WarpSize;
        return earlier.thread / WarpSize != warp ||
               earlier.tick >= std::max(whole_warp_[warp], pairs_[touch.thread][earlier.thread % WarpSize]);
    }

    // Of the earlier two it keeps the one more likely to race: a plain access, one from another warp, or another thread's.
    KERNELLAB_INLINE void remember(Touch (&latest)[2], Touch touch) const {
        auto& [last, older] = latest;
        if (is_recent(last)) {
            int warp = touch.thread / WarpSize;
            // With &&, g++ compares the two as one word that it has just written in pieces, which stalls.
            if (!((last.thread ^ touch.thread) | (last.is_atomic ^ touch.is_atomic))) {
                if (last.tick == touch.tick) touch.bytes |= last.bytes;
            } else if (!is_recent(older) || last.is_atomic < older.is_atomic) {
                older = last;
            } else if (last.is_atomic == older.is_atomic && (last.thread / WarpSize != warp || older.thread / WarpSize == warp)) {
                older = last;
            }
        }
        last = touch;
    }

    bool is_written(const Word& word, uint8_t bytes) const {
        return word.written_in_block == block_began && !(bytes & ~word.written_bytes);
    }
    void mark_written(Word& word, uint8_t bytes) const {
        word.written_bytes = bytes | (word.written_in_block == block_began ? word.written_bytes : 0);
        word.written_in_block = block_began;
    }

private:
    uint32_t whole_warp_[MaxWarps] = {}, pairs_[MaxThreads][WarpSize] = {};
};

}  // namespace kernellab
