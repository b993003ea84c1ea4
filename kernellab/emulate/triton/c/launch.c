/* A launch: its programs, spread over threads. */

#include <pthread.h>

/* About as many programs as a GPU holds at once. */
enum { MOST_HELPERS = 1024, HELPER_STACK = 1 << 20 };

/* With more threads, their bitmaps could outweigh a tensor. */
enum { MOST_BITMAPS = 32 };

enum { FINISHED, FAILED, NO_MEMORY, NO_MEMORY_TO_WATCH, UPDATED_TWICE };
enum { WATCHES = 1, REVERSED = 2, MAY_WAIT = 4, IS_REPEATED = 8, MAY_REPEAT = 16 };

typedef struct { Fault fault; Traffic traffic; Race race; Revisits revisits; } Report;

struct Launch {
    void (*program)(Program *, void *scratch);
    i64 scratch_bytes, count, batch;
    int options;
    Program shared;
    Races *races;
    Report *report;
    i64 first_failed;
    int lock, running, waiting, helper_count;
    pthread_t *helpers;
    Team team;
    i64 taken ALIGNED, from_start, from_end;
};

static void record_fault(Launch *launch, Fault fault) {
    lock(&launch->lock);
    if (fault.program < launch->first_failed) {
        launch->report->fault = fault;
        __atomic_store_n(&launch->first_failed, fault.program, __ATOMIC_RELAXED);
    }
    unlock(&launch->lock);
}

/* A thread keeps its scratch memory from launch to launch: new pages would cost more than a small kernel. */
static __thread void *scratch;
static __thread i64 scratch_room;

static int reserve_scratch(i64 bytes) {
    if (bytes > scratch_room) {
        free(scratch);
        scratch = aligned_alloc(64, (bytes + 63) / 64 * 64);
        scratch_room = scratch ? bytes : 0;
    }
    return scratch != 0;
}

/* In the usual order, the programs before a failed one still run, so the same fault is reported every time. */
static void take_programs(Launch *launch, Program *P, int backwards) {
    while (may_go_on(&launch->team)) {
        i64 count = launch->count - __atomic_fetch_add(&launch->taken, launch->batch, __ATOMIC_RELAXED);
        if ((count = MIN(count, launch->batch)) <= 0) return;
        i64 first = __atomic_fetch_add(backwards ? &launch->from_end : &launch->from_start, count, __ATOMIC_RELAXED);
        for (i64 place = first; place < first + count; place++) {
            i64 number = backwards ? launch->count - 1 - place : place;
            if (backwards ? abandoned(P) : number > __atomic_load_n(&launch->first_failed, __ATOMIC_RELAXED)) return;
            P->id[0] = number % P->grid[0];
            P->id[1] = number / P->grid[0] % P->grid[1];
            P->id[2] = number / P->grid[0] / P->grid[1];
            P->fault.program = number;
            if (P->watcher) begin_program(P->watcher, number);
            launch->program(P, scratch);
            if (P->watcher) end_program(P->watcher);
            kl_stop_waiting(P);
            if (P->fault.site >= 0) return record_fault(launch, P->fault);
        }
        note_work_done(&launch->team);
    }
}

static void work(Launch *launch, int backwards) {
    Program P = launch->shared;
    Held held[HELD];
    Bitmap *bitmaps[P.argument_count + 1];
    Watcher watcher = {launch->races, .held = held, .bitmaps = memset(bitmaps, 0, sizeof bitmaps)};
    P.watcher = launch->races ? &watcher : 0;
    if (reserve_scratch(launch->scratch_bytes)) take_programs(launch, &P, backwards);
    free(watcher.marks);
    __atomic_fetch_add(&launch->report->traffic.loaded, P.traffic.loaded, __ATOMIC_RELAXED);
    __atomic_fetch_add(&launch->report->traffic.stored, P.traffic.stored, __ATOMIC_RELAXED);
    __atomic_fetch_sub(&launch->running, 1, __ATOMIC_RELAXED);
}

static void run_programs(void *data) {
    Launch *launch = data;
    __atomic_fetch_add(&launch->running, 1, __ATOMIC_RELAXED);
    work(launch, launch->options & REVERSED);
}

static void *help(void *launch) {
    work(launch, 0);
    free(scratch);
    return 0;
}

/* If every thread waits, it is for a program that has not started. One more thread then takes those, in order. */
void kl_wait(Program *P) {
    Launch *launch = P->launch;
    if (P->watcher) let_go(P->watcher);
    lock(&launch->lock);
    if (!P->is_waiting) P->is_waiting = 1, __atomic_fetch_add(&launch->waiting, 1, __ATOMIC_RELAXED);
    int is_stuck = launch->waiting >= launch->running && launch->taken < launch->count;
    if (is_stuck && launch->helper_count < MOST_HELPERS) {
        pthread_attr_t attributes;
        pthread_attr_init(&attributes);
        pthread_attr_setstacksize(&attributes, HELPER_STACK);
        __atomic_fetch_add(&launch->running, 1, __ATOMIC_RELAXED);
        if (!pthread_create(&launch->helpers[launch->helper_count], &attributes, help, launch)) launch->helper_count++;
        else __atomic_fetch_sub(&launch->running, 1, __ATOMIC_RELAXED);
        pthread_attr_destroy(&attributes);
    }
    unlock(&launch->lock);
    sched_yield();
}

void kl_stop_waiting(Program *P) {
    if (P->is_waiting) P->is_waiting = 0, __atomic_fetch_sub(&P->launch->waiting, 1, __ATOMIC_RELAXED);
}

static void join_helpers(Launch *launch) {
    for (int joined = 0;; joined++) {
        lock(&launch->lock);
        int count = launch->helper_count;
        unlock(&launch->lock);
        if (joined == count) return;
        pthread_join(launch->helpers[joined], 0);
    }
}

/* `parallel` is torch's GOMP_parallel, or null. */
int kl_launch(void *program, i64 scratch_bytes, const Argument *given, int count, int x, int y, int z,
              Parallel *parallel, int threads, int options, const Marked *marks, Report *report) {
    Argument arguments[count + 1];
    Shadow shadows[count + 1];
    pthread_t helpers[MOST_HELPERS];
    int is_in_place = 0, repeats = 0;
    for (int i = 0; i < count; i++) {
        arguments[i] = given[i], shadows[i] = (Shadow){0};
        for (int other = 0; other < count; other++)
            if (other != i && given[other].uses && overlap(&given[i], &given[other]))
                arguments[i].uses = (arguments[i].uses | given[other].uses) & ~IN_PLACE;
        is_in_place |= arguments[i].uses & UPDATES || (arguments[i].uses & READS && arguments[i].uses & WRITES);
    }
    Launch launch = {program, scratch_bytes, (i64)x * y * z, .options = options, .report = report, .helpers = helpers};
    launch.first_failed = INT64_MAX;
    launch.batch = options & MAY_WAIT ? 1 : MAX(launch.count / (threads * 16), 1);
    launch.shared = (Program){arguments, count, {0}, {x, y, z}, {.site = -1}, {0}, &launch.first_failed, &launch, .marks = marks};
    report->race.site = -1;

    Races *races = 0;
    if (options & WATCHES) {
        if (!(races = calloc(1, sizeof(Races)))) return NO_MEMORY_TO_WATCH;
        races->race = &report->race, races->revisits = &report->revisits;
        races->uses_bitmaps = !(options & IS_REPEATED) && threads <= MOST_BITMAPS;
        if (make_shadows(races, arguments, count, shadows) || marks) launch.races = races;
        /* A repetition would load what the first run has stored, unless the caller can undo that. */
        for (int i = 0; i < count; i++) races->uses_bitmaps &= !shadows[i].has_loads || options & MAY_REPEAT;
    }
    run_on_team(&launch.team, parallel, launch.count > 1 ? threads : 1, run_programs, &launch, !(options & MAY_WAIT));
    join_helpers(&launch);

    int outcome = launch.taken < launch.count ? NO_MEMORY : races && races->out_of_memory ? NO_MEMORY_TO_WATCH : FINISHED;
    if (launch.first_failed != INT64_MAX) outcome = FAILED;
    for (int i = 0; i < count && outcome == FINISHED; i++) repeats |= has_touched_twice(&shadows[i]);
    if (races) free_races(races, shadows, count);
    if (!repeats) return outcome;
    if (is_in_place) return UPDATED_TWICE;  /* the caller has to undo the repetition */
    report->traffic = (Traffic){0};
    return kl_launch(program, scratch_bytes, given, count, x, y, z, parallel, threads, options | IS_REPEATED, marks, report);
}
