/* Which bytes a launch touches, for the check of waits between streams. As in footprints.py. */

#include <stdint.h>
#include <string.h>

/* `marks` has four rows with a byte for each of the allocation's. An array of these ends at one without marks. */
typedef struct { int64_t begin, end; char *marks; } Marked;

static inline void mark(const Marked *each, int64_t address, int64_t bytes, int writes, int is_atomic) {
    for (; each->marks; each++)
        if (address >= each->begin && address + bytes <= each->end)
            memset(each->marks + (2 * is_atomic + writes) * (each->end - each->begin) + (address - each->begin), 1, bytes);
}
