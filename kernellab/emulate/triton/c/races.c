/* Races between the programs of one launch.

   Each tensor that the kernel may write has a shadow: for every 64 elements, who has touched which. Two touches race
   if one is a plain write and neither program knows of the other's, whichever ran first here. A program knows of its
   own touches, and of those that another released by an atomic which it then acquired.

   That is slow for scattered accesses. So a launch that can be repeated is first run with mere bitmaps of those for each
   thread. Only if a stored element was touched twice is it run again, to learn by whom and with which values. A
   tensor that is updated in place needs only the bitmap of its stores, as every element that is loaded is stored too.

   A plain load also races with an atomic that changes its element. Those two are kept in cells of their own.

   A program that comes back to an element may race with itself on a GPU. Such programs are noted for threads.py. */

#include <sched.h>

enum { CELL = 64, CELLS_PER_LOCK = 8, SLICE = 256, CHUNK = 1 << 16, CHUNKS = 1 << 12, LOOK_BACK = 8, HELD = 128, REVISITS = 64, SPINS = 2000 };

/* `segment` is the node for what the program did between two of its releases. */
typedef struct { u64 elements; u32 next, program, segment, site : 31, is_atomic : 1; } Touch;

/* The lists have the latest first. Against plain writes, atomics count as reads. */
typedef struct { u64 written, read; u32 writes, reads; int lock, has_lone; } Cell;

/* A scatter would need a Touch for each element. So one that a single program has touched is noted in four bytes,
   until it matters. That is a store if the cell has it as written. */
typedef struct { u32 program : 24, site_plus_one : 8; } Lone;

/* `cells` has the stores and then the loads. `ones` and `zeros` are the bits that any stored value has had. */
typedef struct Bitmap { struct Bitmap *next; u64 twice, ones, zeros, cells[]; } Bitmap;

/* In `updates`, the writes are atomics and the reads are plain loads. The locks of `cells` guard them too. */
struct Shadow { i64 begin, end; int root, shift, peeks_end, is_swapped, has_loads; Cell *cells, *updates; Lone *lone; Bitmap *bitmaps; };

/* Stores of single elements to one cell, held back so that they take its lock once, when its memory has arrived. */
typedef struct { Shadow *shadow; i64 cell; u64 elements; int site, slot; char values[CELL * 8]; } Held;

typedef struct { i64 program, site, other_program, other_site, root, address; } Race;

/* For each kind of revisit, the lowest program that has made one, plus one. */
typedef struct { i64 programs[REVISITS]; } Revisits;

/* Whoever knows of a node knows of its parents, which are older. Node 0 is nothing. */
typedef struct { u32 left, right; } Node;

typedef struct { i64 address; u32 node; } Release;

typedef struct {
    Race *race;
    Revisits *revisits;
    int is_over, out_of_memory, has_signals, uses_bitmaps;
    int pool_lock;
    int turn_lock;           /* so that atomics that pass signals are noted in the order in which they are made */
    u32 touch_count;
    Touch *chunks[CHUNKS];
    int order_lock;          /* over the rest, and over the atomics that pass signals */
    Node *nodes;
    Release *releases;       /* a hash table */
    u32 node_count, node_room, release_count, release_room;
} Races;

/* One thread's part. */
struct Watcher {
    Races *races;
    u32 program, segment, known;
    u32 unused, slice;       /* touches that it may take */
    u32 *marks, mark_room;   /* program + 1 for each node that is known so far */
    u32 unswept;             /* the nodes below this may not have passed their marks on */
    u64 revisits, reported;  /* a bit for each kind that it has met, and for those before this program */
    int held_count;
    u8 held_at[512];         /* a hash table of places in `held`, plus one */
    Held *held;
    Bitmap **bitmaps;        /* its own, for each shadow's root */
};

/* None is held for as long as a call of the system takes, so it spins first. */
static void lock(int *word) {
    for (int turns = 0; __atomic_exchange_n(word, 1, __ATOMIC_ACQUIRE);)
        while (__atomic_load_n(word, __ATOMIC_RELAXED)) if (++turns > SPINS) sched_yield();
}
static void unlock(int *word) { __atomic_store_n(word, 0, __ATOMIC_RELEASE); }
static int is_over(const Races *races) { return __atomic_load_n(&races->is_over, __ATOMIC_RELAXED); }
static int give_up(Races *races) { races->out_of_memory = races->is_over = 1; return 0; }

/* Doubles an array until it has `needed` items. The new ones are zero. */
static int grow(Races *races, void *array, u32 *room, u32 needed, size_t size) {
    if (needed <= *room) return 1;
    size_t larger = MAX(2 * (size_t)needed, 1024);
    char *moved = larger < UINT32_MAX ? realloc(*(void **)array, larger * size) : 0;
    if (!moved) return give_up(races);
    memset(moved + *room * size, 0, (larger - *room) * size);
    *(void **)array = moved, *room = larger;
    return 1;
}

/* Who knows of what. */

static u32 new_node(Races *races, u32 left, u32 right) {
    if (!grow(races, &races->nodes, &races->node_room, races->node_count + 2, sizeof(Node))) return 0;
    races->nodes[++races->node_count] = (Node){left, right};
    return races->node_count;
}

static u32 join(Races *races, u32 left, u32 right) { return left && right && left != right ? new_node(races, left, right) : left | right; }

static Release *slot_of(Release *table, u32 room, i64 address) {
    u32 at = (u64)address * 0x9E3779B97F4A7C15 >> 32;
    while (table[at &= room - 1].address && table[at].address != address) at++;
    return &table[at];
}

static Release *release_at(Races *races, i64 address) {
    if (2 * races->release_count >= races->release_room) {
        u32 room = MAX(2 * races->release_room, 64);
        Release *table = calloc(room, sizeof(Release));
        if (!table) return give_up(races), NULL;
        for (Release *old = races->releases; old < races->releases + races->release_room; old++)
            if (old->address) *slot_of(table, room, old->address) = *old;
        free(races->releases);
        races->releases = table, races->release_room = room;
    }
    Release *release = slot_of(races->releases, races->release_room, address);
    races->release_count += !release->address;
    release->address = address;
    return release;
}

static int is_marked(const Watcher *W, u32 node) { return node < W->mark_room && W->marks[node] == W->program + 1; }

static void acquire(Watcher *W, u32 node) {
    if (!node || is_marked(W, node) || !grow(W->races, &W->marks, &W->mark_room, node + 1, sizeof(u32))) return;
    Node parents = W->races->nodes[node];  /* under a lock, most questions are about these */
    W->marks[node] = W->marks[parents.left] = W->marks[parents.right] = W->program + 1;
    W->unswept = MAX(W->unswept, node + 1);
    W->known = join(W->races, W->known, node);
}

/* Marks are passed down only as far as a question needs, which under a lock is a few nodes. */
static int knows_of(Watcher *W, const Touch *touch) {
    if (touch->program == W->program) return 1;
    if (!touch->segment) return 0;
    if (!is_marked(W, touch->segment) && W->unswept > touch->segment + 1) {
        lock(&W->races->order_lock);
        while (W->unswept > touch->segment + 1)
            if (is_marked(W, --W->unswept)) {
                Node node = W->races->nodes[W->unswept];
                W->marks[node.left] = W->marks[node.right] = W->program + 1;
            }
        unlock(&W->races->order_lock);
    }
    return is_marked(W, touch->segment);
}

/* The touches of one cell, whose lock is held. */

INLINE Touch *touch_at(const Watcher *W, u32 number) { return &W->races->chunks[number / CHUNK][number % CHUNK]; }

INLINE u32 new_touch(Watcher *W) {
    Races *races = W->races;
    u32 number = W->unused;
    if (number) return W->unused = touch_at(W, number)->next, number;
    if (W->slice % SLICE == 0) {
        lock(&races->pool_lock);
        W->slice = races->touch_count += SLICE;  /* so that none has the number 0 */
        u32 chunk = W->slice / CHUNK;
        int has_room = chunk < CHUNKS && (races->chunks[chunk] || (races->chunks[chunk] = malloc(CHUNK * sizeof(Touch))));
        unlock(&races->pool_lock);
        if (!has_room) return give_up(races);
    }
    return W->slice++;
}

/* Without signals, two other programs that have read the same elements will race with whatever this one would. */
INLINE void remember(Watcher *W, u32 *list, u64 elements, int site, int is_atomic, int look_back, int may_skip) {
    u32 number = 0, witness = W->program;
    for (u32 *link = list; *link && look_back--; link = &touch_at(W, *link)->next) {
        Touch *touch = touch_at(W, *link);
        if (touch->program == W->program) {
            if (touch->site != site || touch->segment != W->segment) continue;
            elements |= touch->elements, number = *link, *link = touch->next;
            break;
        }
        if (!may_skip || elements & ~touch->elements) continue;
        if (witness != W->program && witness != touch->program) return;
        witness = touch->program;
    }
    if (!number && !(number = new_touch(W))) return;
    *touch_at(W, number) = (Touch){elements, *list, W->program, W->segment, site, is_atomic};
    *list = number;
}

/* Those of `elements` with a touch that this program does not know of. Atomics on one element see one another. */
INLINE u64 unknown(Watcher *W, u32 list, u64 elements, u64 *known, const Touch **example) {
    u64 found = 0, updated = 0;
    for (const Touch *touch; list && elements; list = touch->next) {
        touch = touch_at(W, list);
        u64 shared = touch->elements & elements & (touch->is_atomic ? ~updated : ~0ULL);
        if (!shared) continue;
        if (touch->is_atomic && touch->program == W->program) updated |= shared;
        if (!knows_of(W, touch)) found |= shared, *example = touch;
        else if (known) *known |= shared, elements &= ~shared;
    }
    return found;
}

INLINE void forget(Watcher *W, u32 *link, u64 elements) {
    while (*link) {
        u32 number = *link;
        Touch *touch = touch_at(W, number);
        if (touch->elements &= ~elements) link = &touch->next;
        else *link = touch->next, touch->next = W->unused, W->unused = number;
    }
}

static void report(Watcher *W, const Shadow *shadow, const Cell *cell, u32 list, u64 elements, int site) {
    const Touch *other = 0;
    unknown(W, list, elements & -elements, 0, &other);
    if (__atomic_exchange_n(&W->races->is_over, 1, __ATOMIC_RELAXED)) return;
    i64 address = shadow->begin + (((cell - shadow->cells) * CELL + __builtin_ctzll(elements)) << shadow->shift);
    *W->races->race = (Race){W->program, site, other->program, other->site, shadow->root, address};
}

/* The writes that remain of an element all stored one value, so for a load it is enough to know of one. */
INLINE void check_read(Watcher *W, const Shadow *shadow, Cell *cell, u64 elements, int site, int is_atomic) {
    if (elements & cell->written) {
        const Touch *other;
        u64 known = 0, racing = unknown(W, cell->writes, elements, is_atomic ? 0 : &known, &other);
        if (racing & ~known) report(W, shadow, cell, cell->writes, racing & ~known, site);
    }
    remember(W, &cell->reads, elements, site, is_atomic, elements & cell->read ? LOOK_BACK : 1, !W->races->has_signals);
    cell->read |= elements;
}

/* The elements of a cell, from `first` on, that would stay as they are. */
static u64 unchanged(const char *old, const char *new, int first, int count, int shift) {
    u64 same = 0;
    for (int j = 0; j < count; j++) same |= (u64)!memcmp(old + (j << shift), new + (j << shift), 1 << shift) << (first + j);
    return same;
}

/* Whether all that the cell has seen is this program's load of them, which has already been checked against the one store. */
INLINE int is_own_update(const Watcher *W, const Cell *cell, u64 elements) {
    const Touch *load = cell->reads ? touch_at(W, cell->reads) : 0;
    if (!load || load->next || load->program != W->program || elements & ~load->elements) return 0;
    return !cell->writes || !touch_at(W, cell->writes)->next;
}

/* To store again the value that a program has stored is no race. */
INLINE void check_overwrite(Watcher *W, const Shadow *shadow, Cell *cell, u64 elements, int site, const void *old, const void *new) {
    int first = __builtin_ctzll(elements), count = __builtin_popcountll(elements);
    if (!(elements & ~cell->written) && !memcmp(old, new, count << shadow->shift)) return;
    if (is_own_update(W, cell, elements)) {
        forget(W, &cell->writes, elements), forget(W, &cell->reads, elements), cell->read &= ~elements;
        return;
    }
    const Touch *other;
    u64 written = unknown(W, cell->writes, elements, 0, &other), read = unknown(W, cell->reads, elements, 0, &other);
    if (written | read) elements &= ~(cell->written & unchanged(old, new, first, count, shadow->shift));
    if (written & elements) report(W, shadow, cell, cell->writes, written & elements, site);
    else if (read & elements) report(W, shadow, cell, cell->reads, read & elements, site);
    forget(W, &cell->writes, elements);
    forget(W, &cell->reads, elements);
    cell->read &= ~elements;
}

static i64 cells_in(const Shadow *shadow) { return ((shadow->end - shadow->begin) >> shadow->shift) / CELL + 1; }

INLINE int note_lone(Watcher *W, Shadow *shadow, Cell *cell, u64 element, int site, int is_store) {
    int is_first = !(element & (cell->written | cell->read));
    if (W->segment || W->program >> 24 || site >= 255 || !(is_first ? cell->writes | cell->reads : cell->has_lone)) return 0;
    if (!__atomic_load_n(&shadow->lone, __ATOMIC_ACQUIRE)) {
        lock(&W->races->pool_lock);
        if (!shadow->lone) shadow->lone = calloc(cells_in(shadow) * CELL, sizeof(Lone));
        unlock(&W->races->pool_lock);
        if (!shadow->lone) return 0;
    }
    Lone *lone = &shadow->lone[(cell - shadow->cells) * CELL + __builtin_ctzll(element)];
    if (!is_first && !(lone->site_plus_one && lone->program == W->program)) return 0;
    if (is_store) cell->written |= element, cell->read &= ~element;
    else if (is_first) cell->read |= element;
    if (is_store || is_first) *lone = (Lone){W->program, site + 1};
    return cell->has_lone = 1;
}

static void list_lone(Watcher *W, const Shadow *shadow, Cell *cell, u64 elements) {
    for (u32 number; elements; elements &= elements - 1) {
        Lone *lone = &shadow->lone[(cell - shadow->cells) * CELL + __builtin_ctzll(elements)];
        if (!lone->site_plus_one || !(number = new_touch(W))) continue;
        u32 *list = cell->written & elements & -elements ? &cell->writes : &cell->reads;
        *touch_at(W, number) = (Touch){elements & -elements, *list, lone->program, 0, lone->site_plus_one - 1};
        *list = number, *lone = (Lone){0};
    }
}

/* Its kind is its site, and whether it follows a write. */
INLINE void note_revisit(Watcher *W, int site, u64 written, u64 read) { W->revisits |= (u64)(!!written | !!read << 1) << 2 * site % REVISITS; }

INLINE int *guard_of(const Shadow *shadow, u64 element) { return &shadow->cells[element / CELL & -CELLS_PER_LOCK].lock; }

/* Only by using an atomic's result does a program learn that the earlier ones on that element are done.
   But after its own try to claim a slot, it may load who has won. So there only a change after the load counts. */
static void check_against_updates(Watcher *W, const Shadow *shadow, i64 number, u64 elements, int site, int is_update, int is_signal) {
    Cell *cell = &shadow->updates[number];
    const Touch *other;
    note_revisit(W, site, is_update ? 0 : elements & cell->written, is_update ? elements & cell->read : 0);
    u32 others = is_update ? cell->reads : shadow->is_swapped ? 0 : cell->writes;
    u64 racing = unknown(W, others, elements & (is_update ? cell->read : cell->written), 0, &other);
    if (racing) report(W, shadow, &shadow->cells[number], others, racing, site);
    remember(W, is_update ? &cell->writes : &cell->reads, elements, site, is_signal, LOOK_BACK, !W->races->has_signals);
    *(is_update ? &cell->written : &cell->read) |= elements;
}

/* A store is made under the lock, so that the next one can compare its values. */
INLINE void touch_run(Watcher *W, Shadow *shadow, int site, i64 element, i64 count, const char *from, int is_atomic) {
    if (!W->segment && W->races->has_signals) {
        lock(&W->races->order_lock);
        W->segment = new_node(W->races, 0, 0);
        unlock(&W->races->order_lock);
    }
    const int shift = shadow->shift;
    /* Under a kernel's lock, another core has touched all this last, as a rule. So it is asked for at once. */
    for (u64 at = element; W->segment && !from && at < element + count; at += CELL)
        __builtin_prefetch(&shadow->cells[at / CELL], 1), __builtin_prefetch(guard_of(shadow, at), 1);
    for (u64 start = element, end, last = element + count; start < last; start = end) {
        end = MIN(last, (start | CELL * CELLS_PER_LOCK - 1) + 1);
        int *guard = guard_of(shadow, start);
        lock(guard);
        for (const Cell *cell = &shadow->cells[start / CELL]; W->segment && cell <= &shadow->cells[(end - 1) / CELL]; cell++)
            if (cell->writes) __builtin_prefetch(touch_at(W, cell->writes), 1);
        for (u64 at = start, here; at < end && !is_over(W->races); at += here) {
            here = MIN(CELL - at % CELL, end - at);
            u64 elements = ~0ULL >> (CELL - here) << at % CELL;
            Cell *cell = &shadow->cells[at / CELL];
            note_revisit(W, site, elements & cell->written, from ? elements & cell->read : 0);
            if (shadow->updates && !from && !is_atomic && site >= shadow->peeks_end) check_against_updates(W, shadow, at / CELL, elements, site, 0, 0);
            if (count == 1 && !is_atomic && note_lone(W, shadow, cell, elements, site, from != 0)) continue;
            if (cell->has_lone) list_lone(W, shadow, cell, elements & (cell->written | cell->read));
            if (!from) {
                for (int byte = 0; W->segment && byte < here << shift; byte += 64)  /* or the store that follows would wait for them */
                    __builtin_prefetch((char *)shadow->begin + (at << shift) + byte, 1);
                check_read(W, shadow, cell, elements, site, is_atomic);
                continue;
            }
            if (elements & (cell->written | cell->read)) check_overwrite(W, shadow, cell, elements, site, (char *)shadow->begin + (at << shift), from + ((at - element) << shift));
            remember(W, &cell->writes, elements, site, 0, 1, 0);
            cell->written |= elements;
        }
        if (from) memcpy((char *)shadow->begin + (start << shift), from + ((start - element) << shift), (end - start) << shift);
        unlock(guard);
    }
}

/* Before anything that could tell that stores are held back. */
static void let_go(Watcher *W) {
    for (Held *held = W->held; held < W->held + W->held_count; W->held_at[held++->slot] = 0)
        for (u64 rest = held->elements, after; rest; rest &= after) {
            after = rest + (rest & -rest);  /* the carry clears the first run of ones */
            int first = __builtin_ctzll(rest), count = __builtin_popcountll(rest & ~after);
            touch_run(W, held->shadow, held->site, held->cell * CELL + first, count, held->values + (first << held->shadow->shift), 0);
        }
    W->held_count = 0;
}

INLINE int first_slot(u64 element) { return element / CELL * 0x9E3779B97F4A7C15 >> 55; }

INLINE void prefetch_shadow(const Shadow *shadow, u64 element) {
    __builtin_prefetch(&shadow->cells[element / CELL], 1), __builtin_prefetch(guard_of(shadow, element), 1);
    __builtin_prefetch((char *)shadow->begin + (element << shadow->shift), 1);
    if (shadow->lone) __builtin_prefetch(&shadow->lone[element], 1);
}

static Held *find_held(Watcher *W, Shadow *shadow, int site, u64 element) {
    int slot = first_slot(element);
    Held *held = 0;
    for (; !held && W->held_at[slot]; slot = (slot + 1) % sizeof W->held_at)
        if (held = &W->held[W->held_at[slot] - 1], held->cell != element / CELL || held->shadow != shadow) held = 0;
    if (held && held->site == site) return held;
    if (held || W->held_count == HELD) let_go(W), slot = first_slot(element);
    held = &W->held[W->held_count++], W->held_at[slot] = W->held_count;
    held->shadow = shadow, held->cell = element / CELL, held->elements = 0, held->site = site, held->slot = slot;
    prefetch_shadow(shadow, element);
    return held;
}

static Bitmap *own_bitmap(Watcher *W, Shadow *shadow) {
    Bitmap **own = &W->bitmaps[shadow->root];
    if (*own) return *own;
    if (!(*own = calloc(1, sizeof(Bitmap) + (1 + shadow->has_loads) * cells_in(shadow) * sizeof(u64)))) return give_up(W->races), NULL;
    (*own)->next = __atomic_exchange_n(&shadow->bitmaps, *own, __ATOMIC_RELAXED);
    return *own;
}

/* Stores that all have one value, as of flags, may meet one another. */
static int has_touched_twice(const Shadow *shadow) {
    u64 twice = 0, mixed = 0, ones = 0, zeros = 0;
    for (const Bitmap *each = shadow->bitmaps; each; each = each->next) twice |= each->twice, ones |= each->ones, zeros |= each->zeros;
    for (i64 at = 0, count = shadow->bitmaps ? cells_in(shadow) : 0; at < count; at++) {
        u64 stored = 0, loaded = 0, written = shadow->cells[at].written;
        for (const Bitmap *each = shadow->bitmaps; each; each = each->next)
            twice |= stored & each->cells[at], stored |= each->cells[at], loaded |= shadow->has_loads ? each->cells[count + at] : 0;
        mixed |= (stored & (written | loaded | shadow->cells[at].read)) | (loaded & written);
    }
    return mixed || (twice && ones & zeros);
}

/* What a kernel calls. */

INLINE int root_of(const Program *P, Access access, i64 address) {
    return access.root >= 0 ? access.root : holder(P, (Access){0, -1, 1, 1}, address, address);
}

/* Through a pointer that the kernel has made, each element may lie in another tensor. */
INLINE void watch(Program *P, Access access, i64 address, i64 count, const char *from, int is_atomic) {
    Watcher *W = P->watcher;
    if (P->marks) mark(P->marks, address, count * access.size, from != 0, is_atomic);
    for (i64 end = address + count * access.size, bytes; address < end; address += bytes, from = from ? from + bytes : 0) {
        Shadow *shadow = P->arguments[root_of(P, access, address)].shadow;
        if (!shadow) {
            if (bytes = access.size, from) memcpy((void *)address, from, bytes);
            continue;
        }
        bytes = MIN(end, shadow->end) - address;
        i64 element = (address - shadow->begin) >> shadow->shift, elements = bytes >> shadow->shift;
        if (W->held_count) let_go(W);
        touch_run(W, shadow, access.site, element, elements, from, is_atomic);
    }
}

void kl_watch_load(Program *P, Access access, i64 address, i64 count) { watch(P, access, address, count, 0, 0); }

static int goes_by_stores(const Program *P, Access access) {
    return P->watcher->races->uses_bitmaps && access.root >= 0 && P->arguments[access.root].uses & IN_PLACE;
}

void kl_watch_store(Program *P, Access access, i64 address, i64 count, const void *from) {
    if (!goes_by_stores(P, access)) return watch(P, access, address, count, from, 0);
    Shadow *shadow = P->arguments[access.root].shadow;
    Bitmap *bitmap = own_bitmap(P->watcher, shadow);
    u64 at = (address - shadow->begin) >> shadow->shift, end = at + (count * access.size >> shadow->shift);
    for (u64 here; bitmap && at < end; at += here) {
        here = MIN(CELL - at % CELL, end - at);
        u64 elements = ~0ULL >> (CELL - here) << at % CELL;
        bitmap->twice |= bitmap->cells[at / CELL] & elements, bitmap->cells[at / CELL] |= elements, bitmap->ones = bitmap->zeros = 1;
    }
    memcpy((void *)address, from, count * access.size);
}

/* A row whose elements lie apart: at `addresses`, or else along the line. `from` is null for a load. Returns whether it
   has taken the row. */
static int take_scattered(Program *P, Access access, Line line, const i64 *addresses, const i1 *mask, const void *from) {
    Shadow *shadow = access.root < 0 ? 0 : P->arguments[access.root].shadow;
    if (!shadow || P->marks || 1 << shadow->shift != access.size) return 0;
    Watcher *W = P->watcher;
    const i64 begin = shadow->begin;
    Held *held = W->held;
    Bitmap *bitmap = W->races->uses_bitmaps ? own_bitmap(W, shadow) : 0;
    if (!bitmap && !from) return 0;
    u64 *bits = bitmap ? bitmap->cells + (from ? 0 : cells_in(shadow)) : 0, twice = 0, again = 0;
    u64 ones = !!(P->arguments[access.root].uses & IN_PLACE), zeros = ones;  /* what is loaded too races whatever its value */
    BY_SIZE(access.size, for (int j = line.start; j < line.end; j++) {
        if (mask && !mask[j]) continue;
        u64 element = (u64)((addresses ? addresses[j] : address_in(line, j)) - begin) / sizeof(T), bit = 1ULL << element % CELL;
        if (bits) {
            twice |= bits[element / CELL] & bit, bits[element / CELL] |= bit;
            if (from) ones |= ((T *)begin)[element] = ((const T *)from)[j], zeros |= (T)~((const T *)from)[j];
            continue;
        }
        /* The rows of a transposed tile meet the same cells in the same order. */
        if (++held >= W->held + W->held_count || held->cell != element / CELL || held->site != access.site || held->shadow != shadow)
            held = find_held(W, shadow, access.site, element);
        again |= held->elements & bit, held->elements |= bit;
        ((T *)held->values)[element % CELL] = ((const T *)from)[j];
    })
    note_revisit(W, access.site, again, 0);
    if (bitmap && from) bitmap->twice |= twice, bitmap->ones |= ones, bitmap->zeros |= zeros;
    return 1;
}

static void expect_touch(const Program *P, Access access, i64 address) {
    const Shadow *shadow = access.root < 0 ? 0 : P->arguments[access.root].shadow;
    if (shadow) prefetch_shadow(shadow, (u64)(address - shadow->begin) >> shadow->shift);
}

static int passes_signals(const Program *P, Access access, i64 address) {
    return P->arguments[root_of(P, access, address)].uses & SIGNALS;
}

static const Shadow *shadow_with_updates(const Program *P, Access access, i64 address) {
    const Shadow *shadow = P->arguments[root_of(P, access, address)].shadow;
    return shadow && shadow->updates ? shadow : 0;
}

/* The cell stays locked until the update is noted. A load that this atomic orders must not be noted before it. */
void kl_begin_atomic(Program *P, Access access, i64 address) {
    let_go(P->watcher);
    if (is_watched(P, access) && passes_signals(P, access, address)) lock(&P->watcher->races->turn_lock);
    if (is_watched(P, access)) watch(P, access, address, 1, 0, 1);
    const Shadow *shadow = shadow_with_updates(P, access, address);
    if (shadow) lock(guard_of(shadow, (address - shadow->begin) >> shadow->shift));
    if (!passes_signals(P, access, address)) return;
    __builtin_prefetch((void *)address, 1);
    lock(&P->watcher->races->order_lock);
}

static void pass_signal(Watcher *W, i64 address, int order, int is_scalar) {
    Races *races = W->races;
    u32 released = races->releases ? slot_of(races->releases, races->release_room, address)->node : 0;
    if (order & ACQUIRES) acquire(W, released);
    Release *release = order & RELEASES && (W->known || W->segment) ? release_at(races, address) : 0;
    if (release) {
        W->known = join(races, W->known, W->segment), W->segment = 0;
        release->node = is_marked(W, released) ? W->known : join(races, released, W->known);
    }
    if (is_scalar && !W->segment) W->segment = new_node(races, 0, 0);  /* it spares the next access this lock */
    unlock(&races->order_lock);
}

/* An atomic that changes nothing, such as a failed try for a lock, can be seen by nobody, and so releases nothing. */
void kl_end_atomic(Program *P, Access access, i64 address, int order, int has_changed) {
    Watcher *W = P->watcher;
    u32 segment = W->segment;
    if (P->marks && has_changed) mark(P->marks, address, access.size, 1, 1);
    int is_signal = passes_signals(P, access, address) != 0;
    if (is_signal) pass_signal(W, address, has_changed ? order : order & ACQUIRES, access.length == 1);
    if (is_signal && is_watched(P, access)) unlock(&W->races->turn_lock);
    const Shadow *shadow = shadow_with_updates(P, access, address);
    if (!shadow) return;
    u64 element = (address - shadow->begin) >> shadow->shift;
    SWAP(W->segment, segment);  /* the update is part of what it has released */
    if (has_changed) check_against_updates(W, shadow, element / CELL, 1ULL << element % CELL, access.site, 1, is_signal);
    W->segment = segment;
    unlock(guard_of(shadow, element));
}

/* Beginning and ending. */

static int overlap(const Argument *one, const Argument *other) { return one->value < other->end && other->value < one->end; }

static int loads_updates(const Argument *tensor) { return (tensor->uses & (UPDATES | READS | PEEKS)) == (UPDATES | READS) || tensor->peeks_end; }

/* One for each group of tensors that overlap, if it can have a race. Returns whether there is any. */
static int make_shadows(Races *races, Argument *arguments, int count, Shadow *shadows) {
    int any = 0;
    for (int root = 0; root < count; root++) {
        races->has_signals |= arguments[root].uses & SIGNALS;
        races->uses_bitmaps &= !(arguments[root].uses & ~(READS | WRITES | IN_PLACE)) || arguments[root].uses == UPDATES;
        if (!(arguments[root].uses & WRITES || loads_updates(&arguments[root]))) continue;
        if (arguments[root].shadow || arguments[root].value >= arguments[root].end) continue;
        Argument whole = arguments[root];
        Shadow *shadow = &shadows[root];
        u64 sizes = 0;
        for (int other = 0; other < count; other++) {
            Argument *part = &arguments[other];
            if (part->shadow || !overlap(part, &whole)) continue;
            whole.value = MIN(whole.value, part->value), whole.end = MAX(whole.end, part->end);
            sizes |= part->sizes | part->value | part->end;
            part->shadow = shadow, other = -1;  /* the group has grown, and may now reach earlier tensors */
        }
        *shadow = (Shadow){whole.value, whole.end, root, __builtin_ctzll(sizes | 8), whole.peeks_end, whole.uses & SWAPS};
        for (int other = 0; other < count; other++) shadow->has_loads |= arguments[other].shadow == shadow && (arguments[other].uses & (READS | IN_PLACE)) == READS;
        if (!(shadow->cells = calloc(cells_in(shadow), sizeof(Cell)))) give_up(races), races->uses_bitmaps = 0;
        if (loads_updates(&whole) && !(shadow->updates = calloc(cells_in(shadow), sizeof(Cell)))) give_up(races);
        any = 1;
    }
    return any;
}

static void begin_program(Watcher *W, i64 number) { W->program = number, W->segment = W->known = W->unswept = 0; }

static void end_program(Watcher *W) {
    let_go(W);
    for (u64 kinds = W->revisits & ~W->reported; kinds; kinds &= kinds - 1) {
        i64 *lowest = &W->races->revisits->programs[__builtin_ctzll(kinds)];
        lock(&W->races->pool_lock);
        if (!*lowest || *lowest > W->program) *lowest = W->program + 1;
        unlock(&W->races->pool_lock);
    }
    W->reported = W->revisits;
}

static void free_races(Races *races, Shadow *shadows, int count) {
    for (Shadow *shadow = shadows; shadow < shadows + count; shadow++) {
        for (Bitmap *bitmap; (bitmap = shadow->bitmaps); free(bitmap)) shadow->bitmaps = bitmap->next;
        free(shadow->cells), free(shadow->updates), free(shadow->lone);
    }
    for (int chunk = 0; chunk < CHUNKS && races->chunks[chunk]; chunk++) free(races->chunks[chunk]);
    free(races->nodes), free(races->releases), free(races);
}
