// Tensor cores: ldmatrix, stmatrix, mma and wgmma. matrices.py makes wmma of these.
//
// All fragments are made of tiles of 8 rows by 16 bytes, one to a register: lane 4g + q holds word q of row g. A's tiles
// go down and then along k. B's rows are its columns. Sums of 32 bits take two registers for 8 by 8, with the columns 2q
// and 2q + 1. Products are exact and sums round to nearest, where a GPU's may truncate.
#include <deque>

#include "machine.h"
#include "table.h"

namespace {

struct alignas(32) Tile { u32 words[Lanes]; };

INLINE Tile transposed(const Tile& tile) {
    Tile result;
    for (int row = 0; row < 8; row++)
        _Pragma("GCC unroll 8") for (int column = 0; column < 8; column++) ((u16*)result.words)[8 * row + column] = ((u16*)tile.words)[8 * column + row];
    return result;
}

void require_whole_warp(Warp& warp, const Instruction& instruction, u32 active) {
    if (active != AllLanes) throw event_of("partial warp", warp, instruction.site, first_of(active));
}

// The operands are the addresses of rows, and a register for each tile. The immediate is how many tiles there are.
template <bool is_store, bool transposes> void move_tiles(Warp& warp, const Instruction& instruction, u32 active) {
    require_whole_warp(warp, instruction, active);
    int count = instruction.immediate;
    const u64* rows = warp.at<u64>(instruction.at[is_store ? 0 : count]);
    Tile tiles[4];
    for (int n = 0; is_store && n < count; n++) tiles[n] = transposes ? transposed(*warp.at<Tile>(instruction.at[n + 1])) : *warp.at<Tile>(instruction.at[n + 1]);
    if (warp.checker) check_access(warp, instruction.site, rows, AllLanes >> (32 - 8 * count), is_store ? tiles : nullptr);
    for (int row = 0; row < 8 * count; row++) {
        char *memory = warp.shared + (rows[row] & SharedMask), *held = (char*)tiles + 16 * row;
        memcpy(is_store ? memory : held, is_store ? held : memory, 16);
    }
    for (int n = 0; !is_store && n < count; n++) *warp.at<Tile>(instruction.at[n]) = transposes ? transposed(tiles[n]) : tiles[n];
    if (warp.checker) note_warp_sync(warp, AllLanes);
}

void transpose_tile(Warp& warp, const Instruction& instruction, u32 active) {
    require_whole_warp(warp, instruction, active);
    *warp.at<Tile>(instruction.at[0]) = transposed(*warp.at<Tile>(instruction.at[1]));
}

// The types of operands, as in matrices.py.
enum Type { F16, BF16, TF32, E4M3, E5M2, S8, U8, S4, U4, B1, F64 };

// A fragment as numbers. Each step holds four values of k for each row, at 4g + q. A and B take k in the same order.
template <class Sum> struct Fragment {
    static constexpr int MostSteps = std::is_integral_v<Sum> ? 64 : 8;
    alignas(32) Sum steps[MostSteps][Lanes];
    int count = 0;

    template <int parts, class Value> void add(const u32* words, Value value) {
        for (int part = 0; part < parts; part++, count++) EACH_LANE steps[count][lane] = value(words[lane] >> 32 / parts * part);
    }
    void add_halves(const u32* words) {
#ifdef __F16C__  // which the compiler does not find by itself
        using Halves = short __attribute__((vector_size(16)));
        for (int lane = 0; lane < Lanes; lane += 8)
            _Pragma("GCC unroll 2") for (short part = 0; part < 2; part++) {
                const Halves* pairs = (const Halves*)&words[lane];
                auto floats = __builtin_ia32_vcvtph2ps256(__builtin_shuffle(pairs[0], pairs[1], Halves{0, 2, 4, 6, 8, 10, 12, 14} + part));
                memcpy(&steps[count + part][lane], &floats, sizeof floats);
            }
        count += 2;
#else
        add<2>(words, [](u32 bits) { return f16_value(bits); });
#endif
    }
    void add(Type type, const u32* words) {
        if constexpr (std::is_same_v<Sum, f64>) memcpy(steps[count++], words, sizeof steps[0]);
        else if constexpr (std::is_integral_v<Sum>) {
            if (type == S8) add<4>(words, [](u32 bits) { return i32(bits << 24) >> 24; });
            if (type == U8) add<4>(words, [](u32 bits) { return bits & 255; });
            if (type == S4) add<8>(words, [](u32 bits) { return i32(bits << 28) >> 28; });
            if (type == U4) add<8>(words, [](u32 bits) { return bits & 15; });
            if (type == B1) add<32>(words, [](u32 bits) { return bits & 1; });
        } else {
            if (type == F16) add_halves(words);
            if (type == BF16) add<2>(words, [](u32 bits) { return f32_value(bits << 16); });
            if (type == TF32) add<1>(words, [](u32 bits) { return f32_value(bits & 0xffffe000); });
            if (type == E4M3) add<4>(words, [](u32 bits) { return f8E4M3FN_value(bits); });
            if (type == E5M2) add<4>(words, [](u32 bits) { return f8E5M2_value(bits); });
        }
    }
};

// Adds the products of 8 rows of A with 8 columns of B to two registers. There are one or two such groups of rows.
template <class Sum> __attribute__((optimize("fp-contract=fast"))) void multiply(Sum (*sums)[Lanes], const Fragment<Sum>* a, int groups, const Fragment<Sum>& b) {
    typedef Sum Row __attribute__((vector_size(8 * sizeof(Sum)), aligned(4)));
    typedef std::make_signed_t<Lane<Sum>> Choice __attribute__((vector_size(8 * sizeof(Sum))));
    Row across[Fragment<Sum>::MostSteps][4];  // for each k, the even columns and then the odd ones
    for (int step = 0; step < b.count; step++) {
        const Row* pairs = (const Row*)b.steps[step];
        Choice low = {0, 8, 1, 9, 4, 12, 5, 13}, twos = {0, 1, 8, 9, 4, 5, 12, 13};
        Row p = __builtin_shuffle(pairs[0], pairs[1], low), q = __builtin_shuffle(pairs[0], pairs[1], low + 2);
        Row r = __builtin_shuffle(pairs[2], pairs[3], low), s = __builtin_shuffle(pairs[2], pairs[3], low + 2);
        across[step][0] = __builtin_shuffle(p, r, twos), across[step][1] = __builtin_shuffle(p, r, twos + 2);
        across[step][2] = __builtin_shuffle(q, s, twos), across[step][3] = __builtin_shuffle(q, s, twos + 2);
    }
    for (int group = 0; group < groups; group++) {
        Row rows[8] = {};
        for (int step = 0; step < b.count; step++)
            for (int q = 0; q < 4; q++)
                _Pragma("GCC unroll 8") for (int g = 0; g < 8; g++) rows[g] += a[group].steps[step][4 * g + q] * across[step][q];
        _Pragma("GCC unroll 4") for (int g = 0; g < 8; g += 2) {
            Choice halves = {0, 1, 2, 3, 8, 9, 10, 11};
            *(Row*)&sums[2 * group][4 * g] += __builtin_shuffle(rows[g], rows[g + 1], halves);
            *(Row*)&sums[2 * group + 1][4 * g] += __builtin_shuffle(rows[g], rows[g + 1], halves + 4);
        }
    }
}

// The list has the registers of D, A, B and C. Then come the numbers: A's and B's types, groups of rows, and B's registers.
template <class Sum> void mma(Warp& warp, const Instruction& instruction, u32 active) {
    require_whole_warp(warp, instruction, active);
    warp.set_mode(ToNearest);
    int groups = instruction.at[2], depth = instruction.at[3];
    const i32 *d = warp.list(instruction), *a = d + 2 * groups, *b = a + groups * depth, *c = b + depth;
    for (int n = 0; warp.tally && n < 2 * groups; n++) memmove(warp.at<Sum>(d[n]), warp.at<Sum>(c[n]), sizeof(Sum) * Lanes);
    if (warp.tally) return;
    Fragment<Sum> left[2], right;
    for (int n = 0; n < groups * depth; n++) left[n & (groups - 1)].add(Type(instruction.at[0]), warp.at<u32>(a[n]));
    for (int n = 0; n < depth; n++) right.add(Type(instruction.at[1]), warp.at<u32>(b[n]));
    alignas(32) Sum sums[4][Lanes];
    for (int n = 0; n < 2 * groups; n++) { const Sum* from = warp.at<Sum>(c[n]); EACH_LANE sums[n][lane] = from[lane]; }
    multiply(sums, left, groups, right);
    for (int n = 0; n < 2 * groups; n++) { Sum* to = warp.at<Sum>(d[n]); EACH_LANE to[lane] = sums[n][lane]; }
}

// m8n8k4 of halves is four products, each by four low and four high lanes. The list has 8 sums of D, 4 floats of A and of
// B, and 8 of C. The numbers say whether A goes by rows, B by columns, and whether D and C have the layout for halves.
void mma_by_quads(Warp& warp, const Instruction& instruction, u32 active) {
    require_whole_warp(warp, instruction, active);
    warp.set_mode(ToNearest);
    const i32* list = warp.list(instruction);
    f32 operands[2][4][8][4], sums[4][8][8];
    auto sum = [&](int lane, int n, bool of_halves) -> f32& {
        int high = lane / 16 * 4;
        return of_halves ? sums[lane / 4 % 4][lane % 4 + high][n] : sums[lane / 4 % 4][(lane & 1) + (n & 2) + high][(n & 5) + (lane & 2)];
    };
    for (int lane = 0; lane < Lanes; lane++) {
        for (int n = 0; n < 8; n++) {
            int side = n / 4, line = (instruction.at[side] ? lane : n) % 4 + lane / 16 * 4, k = (instruction.at[side] ? n : lane) % 4;
            operands[side][lane / 4 % 4][line][k] = warp.at<f32>(list[8 + n])[lane];
            sum(lane, n, instruction.at[3]) = warp.at<f32>(list[16 + n])[lane];
        }
    }
    for (int n = 0; n < 4 * 8 * 8 * 4; n++) sums[n / 256][n / 32 % 8][n / 4 % 8] += operands[0][n / 256][n / 32 % 8][n % 4] * operands[1][n / 256][n / 4 % 8][n % 4];
    for (int n = 0; n < 8 * Lanes; n++) warp.at<f32>(list[n / Lanes])[n % Lanes] = sum(n % Lanes, n / Lanes, instruction.at[2]);
}

// wgmma. Each warp computes its 16 rows at once, but holds them back until it waits. Meanwhile the registers have a token,
// a NaN that says which result belongs there. So a mov of them is harmless, as it is when ptxas has removed it.

constexpr u32 Token = 0x7fd50000;

// A matrix in shared memory, with 32 bytes of k.
struct Descriptor {
    u64 bits;
    bool is_transposed;

    // The 16 bytes that are row `row` of a tile: 8 values of m or n if it is transposed.
    u64 address(int tile, int half_of_k, int row) const {
        u32 start = (bits & 0x3fff) << 4, leading = (bits >> 16 & 0x3fff) << 4, stride = (bits >> 32 & 0x3fff) << 4;
        u32 swizzle = -(bits >> 62) & 3, width = 1 << swizzle, place = start + row * 16 * width;
        if (!swizzle) place += tile * stride + half_of_k * leading;
        else if (is_transposed) place += tile % width * 16 + tile / width * leading + half_of_k * stride;
        else place += tile * stride + half_of_k * 16;
        return SharedWindow | (place ^ ((place >> 7) - (bits >> 49 & 7) & (width - 1)) << 4);
    }

    void check(Warp& warp, u16 site, int first, int count, Stage stage) const {
        for (int n = 0; n < 16 * count; n++) check_range(warp, site, 0, address(first + n / 16, n / 8 % 2, n % 8), 16, stage);
    }

    Tile read(const Warp& warp, int tile, int half_of_k) const {
        Tile rows;
        for (int row = 0; row < 8; row++) memcpy(rows.words + 4 * row, warp.shared + u32(address(tile, half_of_k, row)), 16);
        return is_transposed ? transposed(rows) : rows;
    }
};

struct Product {
    Descriptor a, b;  // a's bits are 0 if it was in registers
    int tiles, results;
    u32 group;
    u16 site;

    void check(Warp& warp, Stage stage) const {
        if (a.bits) a.check(warp, site, warp.index % 4 * 2, 2, stage);
        b.check(warp, site, 0, tiles, stage);
    }
};

}  // namespace

struct Products {
    std::deque<Product> in_flight;
    std::deque<Tile> results;
    u16 first;  // the number in the token of the oldest result
    u32 groups;

    const Tile* behind(const Tile& tile, size_t count) const {
        u16 at = tile.words[0] - first;
        return (tile.words[0] & 0xffff0000) == Token && tile.words[31] == tile.words[0] && at < count ? &results[at] : nullptr;
    }
};

namespace {

Products& products_of(Warp& warp) { return *(warp.products = warp.products ?: new Products()); }

// The list has D's registers, B's descriptor, whether to add to D, and A's descriptor or its four registers. The numbers
// are the two types, the tiles along n, and flags.
enum { AIsInRegisters = 1, TransposesA = 2, TransposesB = 4, Negates = 8, HasHalfSums = 16 };

template <class Sum> void wgmma(Warp& warp, const Instruction& instruction, u32 active) {
    require_whole_warp(warp, instruction, active);
    warp.set_mode(ToNearest);
    Products& products = products_of(warp);
    int tiles = instruction.at[2], flags = instruction.at[3], each = flags & HasHalfSums ? 2 : 4;
    const i32 *d = warp.list(instruction), *rest = d + each * tiles;
    for (int n = 0; warp.tally && !*warp.at<u32>(rest[1]) && n < each * tiles; n++) *warp.at<Tile>(d[n]) = {};
    if (warp.tally) return void(warp.shared_reads++);
    Product product = {{flags & AIsInRegisters ? 0 : *warp.at<u64>(rest[2]) | 1 << 15, bool(flags & TransposesA)},
                       {*warp.at<u64>(rest[0]), bool(flags & TransposesB)}, tiles, each * tiles, products.groups, instruction.site};
    if (warp.checker) product.check(warp, Begins);
    Fragment<Sum> left[2];
    for (int n = 0; n < 4; n++) {
        Tile tile = product.a.bits ? product.a.read(warp, warp.index % 4 * 2 + n % 2, n / 2) : *warp.at<Tile>(rest[2 + n]);
        left[n % 2].add(Type(instruction.at[0]), tile.words);
    }
    for (int n = 0; flags & Negates && n < 2 * left[0].count; n++) EACH_LANE left[n % 2].steps[n / 2][lane] *= -1;
    for (int tile = 0; tile < tiles; tile++, d += each) {
        Fragment<Sum> right;
        for (int half = 0; half < 2; half++) right.add(Type(instruction.at[1]), product.b.read(warp, tile, half).words);
        Tile held[4] = {};
        for (int n = 0; n < each && *warp.at<u32>(rest[1]); n++) held[n] = *(products.behind(*warp.at<Tile>(d[n]), products.results.size()) ?: warp.at<Tile>(d[n]));
        auto* sums = (Sum(*)[Lanes])held;
        for (int n = 3; each == 2 && n >= 0; n--) EACH_LANE sums[n][lane] = f16_value(held[n / 2].words[lane] >> n % 2 * 16);
        multiply(sums, left, 2, right);
        for (int n = 0; each == 2 && n < 2; n++) EACH_LANE held[n].words[lane] = f16(sums[2 * n][lane]).bits | f16(sums[2 * n + 1][lane]).bits << 16;
        for (int n = 0; n < each; n++) {
            u32 token = Token | u16(products.first + products.results.size()), *to = warp.at<u32>(d[n]);
            products.results.push_back(held[n]);
            EACH_LANE to[lane] = token;
        }
    }
    products.in_flight.push_back(product);
    // Tokens have 16 bits, and no result is needed once so many have followed it.
    for (; products.results.size() > 1 << 15; products.results.pop_front(), products.first++)
        for (Product& oldest : products.in_flight) if (oldest.results && oldest.results--) break;
}

void commit(Warp& warp, const Instruction&, u32) { products_of(warp).groups++; }

void wait(Warp& warp, const Instruction& instruction, u32) {
    Products& products = products_of(warp);
    size_t due = 0;
    for (auto& queue = products.in_flight; !queue.empty() && i64(products.groups - queue[0].group) > instruction.immediate; queue.pop_front()) {
        due += queue[0].results;
        if (warp.checker) queue[0].check(warp, Ends);
    }
    for (i64 at = 0; due && at < warp.kernel->register_bytes; at += RegisterBytes)
        if (const Tile* result = products.behind(*warp.at<Tile>(at), due)) *warp.at<Tile>(at) = *result;
    products.results.erase(products.results.begin(), products.results.begin() + due), products.first += due;
}

// Before any other use of a register that may hold a token.
void require_result(Warp& warp, const Instruction& instruction, u32 active) {
    if (warp.products && warp.products->behind(*warp.at<Tile>(instruction.at[0]), warp.products->results.size()))
        throw event_of("unfinished product", warp, instruction.site, first_of(active));
}

__attribute__((constructor)) void define_matrices() {
    INSTRUCTION("ldmatrix", Masked, move_tiles<false, false>)
    INSTRUCTION("ldmatrix.trans", Masked, move_tiles<false, true>)
    INSTRUCTION("stmatrix", Masked, move_tiles<true, false>)
    INSTRUCTION("stmatrix.trans", Masked, move_tiles<true, true>)
    INSTRUCTION("movmatrix", Masked, transpose_tile)
    INSTRUCTION("mma.f32", Masked, mma<f32>)
    INSTRUCTION("mma.f64", Masked, mma<f64>)
    INSTRUCTION("mma.s32", Masked, mma<i32>)
    INSTRUCTION("mma.quads", Masked, mma_by_quads)
    INSTRUCTION("wgmma.f32", Masked, wgmma<f32>)
    INSTRUCTION("wgmma.s32", Masked, wgmma<i32>)
    INSTRUCTION("wgmma.commit_group", Masked, commit)
    INSTRUCTION("wgmma.wait_group", Masked, wait)
    INSTRUCTION("wgmma.require", Masked, require_result)
}

}  // namespace

void finish_products(Warp& warp) { wait(warp, {.immediate = -1}, AllLanes); }

void free_products(Cluster& cluster) {
    for (Warp& warp : cluster.warps) delete warp.products;
}
