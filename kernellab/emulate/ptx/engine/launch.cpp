// A launch: its clusters, spread over the cores. A core runs one at a time, and more only while they wait for others.
#include <stdio.h>

#include <memory>
#include <mutex>
#include <utility>

#include "machine.h"
#include "../../team.h"

namespace {

constexpr u64 MostIdleRounds = 10000, MostWaitsAlone = 256;

i64 volume(const i64* sizes) { return sizes[0] * sizes[1] * sizes[2]; }

struct Launch {
    const Request& request;
    std::vector<char> constants;
    Watch* watch;
    i64 count, batch, first_failed = INT64_MAX;
    std::mutex mutex;
    Event fault;
    Team team;
    alignas(64) i64 taken, from_start, from_end, resident;

    bool has_failed() const { return __atomic_load_n(&first_failed, __ATOMIC_RELAXED) != INT64_MAX; }
    void fail(const Event& event, i64 cluster) {
        std::lock_guard guard(mutex);
        if (cluster < first_failed) fault = event, __atomic_store_n(&first_failed, cluster, __ATOMIC_RELAXED);
    }
};

char* aligned(char* memory) { return (char*)(u64(memory + 63) & -64); }
void fill(Warp& warp, Special special, u32 value) { u32* lanes = warp.at<u32>(special * RegisterBytes); EACH_LANE lanes[lane] = value; }

// The memory of a cluster, which one core uses for one after another.
struct Resident : Cluster {
    i64 threads, shared_bytes;

    explicit Resident(Launch& launch) : Cluster{&launch.request} {
        const Kernel& kernel = *request->kernel;
        threads = volume(request->block), shared_bytes = (request->shared_bytes + 127) & -128;
        i64 count = (threads + Lanes - 1) / Lanes, warp_bytes = kernel.register_bytes + (Lanes * kernel.local_bytes + 127 & -128);
        blocks.resize(volume(request->cluster)), warps.resize(blocks.size() * count);
        memory.resize(blocks.size() * shared_bytes + warps.size() * warp_bytes + 64, -1);
        char* free = aligned(memory.data());
        profiler = request->profile ? begin_profile(*request->profile) : nullptr;
        checker = launch.watch ? new_checker(*launch.watch, *this) : nullptr;
        for (Block& block : blocks) {
            block.shared = free, block.warps = &warps[(&block - &blocks[0]) * count], block.warp_count = count, free += shared_bytes;
            for (int at = 0; at < count; at++, free += warp_bytes) {
                Warp& warp = block.warps[at];
                warp.registers = free, warp.constants = aligned(launch.constants.data()) + kernel.constant_bytes;
                warp.shared = block.shared, warp.local = free + kernel.register_bytes;
                warp.kernel = &kernel, warp.block = &block, warp.cluster = this, warp.checker = checker, warp.index = &warp - &warps[0];
                for (u32 lane = 0, x = request->block[0], y = request->block[1]; lane < Lanes; lane++) {
                    u32 thread = at * Lanes + lane, values[] = {thread % x, thread / x % y, thread / x / y, thread};
                    for (int special = ThreadX; special <= Thread; special++) warp.at<u32>(special * RegisterBytes)[lane] = values[special];
                }
            }
        }
    }
    ~Resident() {
        if (profiler) end_profile(profiler);
        free_checker(checker), free_copies(*this), free_products(*this);
    }

    void begin(i64 cluster) {
        const i64 *grid = request->grid, *shape = request->cluster;
        number = cluster, turns_left = profiler ? LongestTurn / 4 : LongestTurn;
        for (Block& block : blocks) {
            i64 place[3], rank = &block - &blocks[0], rest = cluster;
            if (blocks.size() == 1) place[0] = rest % grid[0], place[1] = rest / grid[0] % grid[1], place[2] = rest / grid[0] / grid[1];
            else for (int axis = 0; axis < 3; rank /= shape[axis], rest /= grid[axis] / shape[axis], axis++)
                place[axis] = rest % (grid[axis] / shape[axis]) * shape[axis] + rank % shape[axis];
            block.number = (place[2] * grid[1] + place[1]) * grid[0] + place[0], block.live_warps = block.warp_count;
            memset(block.shared + 1024, -1, shared_bytes - 1024);  // NaN, where a GPU has what the last block left
            EACH_OF(std::exchange(block.busy_barriers, 0)) block.barriers[lane].arrived = 0;
            for (int at = 0; at < block.warp_count; at++) {
                Warp& warp = block.warps[at];
                for (int axis = 0; axis < 3; axis++) if (*warp.at<u32>((BlockX + axis) * RegisterBytes) != place[axis]) fill(warp, Special(BlockX + axis), place[axis]);
                warp.live = AllLanes >> MAX((at + 1) * Lanes - threads, 0);
                warp.paths[0] = {warp.kernel->code + warp.kernel->entry, warp.live}, warp.path_count = 1;
                warp.cluster_arrived = warp.cluster_passed = warp.poll = warp.last_poll = 0;
            }
        }
        if (checker) begin_cluster(*checker);
    }

    // Returns whether it has finished. Otherwise it is waiting for another cluster.
    bool run(const Launch& launch) {
        for (u64 idle_rounds = 0, global_rounds = 0;; rounds++) {
            u64 before = progress;
            u32 polled = 0, live = 0;
            for (size_t at = 0; at < warps.size(); at++) {
                Warp& warp = warps[request->is_reversed ? warps.size() - 1 - at : at];
                if (warp.live && !warp.has_arrived) polled |= run_warp(warp);
                live |= warp.live;
            }
            if (!live) return finish_mbarriers(*this), true;
            if (polled & Warp::OfGlobal ? ++global_rounds > 2 : polled && launch.has_failed()) return false;
            if (progress != before || polled & ~Warp::OfMbarrier) idle_rounds = 0;
            else if (!polled || ++idle_rounds > MostIdleRounds) fail_deadlock(*this);
        }
    }
};

// In the usual order, the clusters before a failed one still run, so that the same fault is reported every time.
void work(void* data) {
    Launch& launch = *(Launch*)data;
    const Request& request = launch.request;
    std::vector<std::unique_ptr<Resident>> residents;
    size_t waiting = 0;
    i64 current = 0;
    // Those that are started for the sake of a waiting one come from the front, where it is most likely to be looking.
    auto start_some = [&](bool is_reversed) {
        i64 left = launch.count - __atomic_fetch_add(&launch.taken, launch.batch, __ATOMIC_RELAXED), count = MIN(left, launch.batch);
        i64 first = count > 0 ? __atomic_fetch_add(is_reversed ? &launch.from_end : &launch.from_start, count, __ATOMIC_RELAXED) : 0;
        for (i64 place = first; place < first + count; place++) {
            current = request.first_cluster + (is_reversed ? launch.count - 1 - place : place);
            if (is_reversed ? launch.has_failed() : current > __atomic_load_n(&launch.first_failed, __ATOMIC_RELAXED)) return false;
            if (waiting == residents.size()) residents.push_back(std::make_unique<Resident>(launch));
            residents[waiting]->begin(current);
            if (!residents[waiting]->run(launch)) waiting++, __atomic_fetch_add(&launch.resident, 1, __ATOMIC_RELAXED);
        }
        if (count > 0 && !request.kernel->may_wait) note_work_done(&launch.team);
        return count > 0;
    };
    try {
        for (int turns = 0; waiting ? !launch.has_failed() : may_go_on(&launch.team) && start_some(request.is_reversed && !request.is_replay);) {
            if ((request.profile || request.is_replay) && ++turns > MostWaitsAlone) throw Event{"stalled"};
            size_t before = waiting;
            for (size_t at = waiting; at-- > 0;) {
                current = residents[at]->number;
                if (residents[at]->run(launch)) std::swap(residents[at], residents[--waiting]), __atomic_fetch_sub(&launch.resident, 1, __ATOMIC_RELAXED);
            }
            if (!waiting || waiting < before) turns = 0;
            for (size_t more = waiting == before ? waiting : 0; more && launch.resident < request.most_resident; more--) start_some(false);
        }
    } catch (const Event& fault) {
        launch.fail(fault, current);
    } catch (const std::bad_alloc&) {
        launch.fail({"out of memory"}, current);
    }
    Registers{.mode = ~0u}.set_mode(ToNearest);
}

char table[1 << 16];
int table_length;

}  // namespace

void define(const char* name, const char* suffix, const char* widths, Kind kind, Handler* run, Scalar* function) {
    table_length += snprintf(table + table_length, sizeof table - table_length, "%s%s,%s,%d,%zu,%zu\n", name, suffix, widths, kind, size_t(run), size_t(function));
}

#pragma GCC visibility push(default)
extern "C" {

const char* kernellab_instructions() { return table; }

void kernellab_launch(const Request* request) {
    const Kernel& kernel = *request->kernel;
    Launch launch = {*request, std::vector<char>(kernel.constant_bytes + 64)};
    char* constants = aligned(launch.constants.data());
    memcpy(constants, kernel.constants, kernel.constant_bytes);
    for (const Import* import = kernel.imports; import < kernel.imports + kernel.import_count; import++)
        for (int lane = 0; lane < Lanes; lane++)
            memcpy(constants + kernel.constant_bytes + import->at + lane * MAX(import->size, 4), request->parameters + import->offset, import->size);
    launch.count = request->cluster_count;
    launch.batch = kernel.may_wait ? 1 : MAX(launch.count / (request->threads * 16), 1);
    try {
        launch.watch = request->is_checked ? begin_watch(*request) : nullptr;
        run_on_team(&launch.team, (Parallel*)request->parallel, launch.count > 1 ? request->threads : 1, work, &launch, !kernel.may_wait);
    } catch (const std::bad_alloc&) {
        launch.fail({"out of memory"}, 0);
    }
    if (launch.watch) end_watch(launch.watch);
    if (launch.has_failed()) request->report(&launch.fault);
}

}
#pragma GCC visibility pop
