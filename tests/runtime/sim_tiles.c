/* Kernels for the tensor cores. Each block makes a 64 x 64 tile of a product of `half` with itself. */
#include "tests/runtime/sim_check.h"

enum { TILE = 64, TILE_BYTES = 2 * TILE * TILE, TILES = SIDE / TILE, WARP = 32, WARPGROUP = 128, DEPTH = 16 };
enum { A_AT = 0, B_AT = TILE_BYTES, FULL_AT = 2 * TILE_BYTES, SHARED_BYTES = FULL_AT + 8 };

typedef struct {
    const uint64_t *arguments;
    int swizzle_bytes, width; /* a tile is made of panels of 64 rows of `width` bytes */
    bool transposes;          /* both operands are MN-major, for x.t() @ x in place of x @ x.t() */
    int row, column;
    float sums[TILE / 2];
} Tile;

static int swizzled(int offset, int swizzle_bytes)
{
    return swizzle_bytes ? offset ^ (offset / 128 % (swizzle_bytes / 16) * 16) : offset;
}

static void load_operand(const Tile *tile, int target, int line, int k, int multicast)
{
    for (int bytes = 0; bytes < 2 * TILE; bytes += tile->width) {
        int32_t corner[] = {(tile->transposes ? line : k) + bytes / 2, tile->transposes ? k : line};
        corner[0] += has_flaw(tile->arguments, "odd-corner");
        tg_sim_tma_load(target + bytes * TILE, argument(tile->arguments, ARGUMENT_HALF_MAP), corner, FULL_AT,
                        multicast);
    }
}

/* The two blocks of a cluster share A, which the first loads for both. A round past the end loads zeros. */
static void load(const Tile *tile, int k)
{
    tg_sim_cluster_sync();
    if (tg_sim_thread() == 0) {
        tg_sim_mbarrier_expect(FULL_AT, 2 * TILE_BYTES + 16 * has_flaw(tile->arguments, "wrong-bytes"));
        if (tg_sim_block() % 2 == 0)
            load_operand(tile, A_AT, tile->row, k, 3);
        load_operand(tile, B_AT, tile->column, k, 0);
    }
    if (has_flaw(tile->arguments, "no-load-wait"))
        tg_sim_cluster_sync();
    else
        tg_sim_mbarrier_wait(FULL_AT, k / TILE % 2);
}

static uint64_t describe(const Tile *tile, int base, int k)
{
    int panel = tile->width * TILE, eight_rows = 8 * tile->width;
    int start =
        base + (tile->transposes ? k * tile->width : 2 * k / tile->width * panel + 2 * k % tile->width);
    bool exchanges = tile->transposes && tile->swizzle_bytes == 0;
    uint64_t leading = exchanges ? eight_rows : panel, stride = exchanges ? panel : eight_rows;
    uint64_t mode = tile->swizzle_bytes == 128  ? 1
                    : tile->swizzle_bytes == 64 ? 2
                    : tile->swizzle_bytes == 32 ? 3
                                                : 0;
    return (uint64_t)start >> 4 | leading >> 4 << 16 | stride >> 4 << 32 |
           (has_flaw(tile->arguments, "wrong-swizzle") ? 2 : mode) << 62;
}

/* The 16 x 16 square at `line` and `k` of a tile with 128-byte swizzle, as the four registers of an operand
 * A. */
static void load_fragment(const Tile *tile, int32_t *registers, int base, int line, int k)
{
    int lane = tg_sim_thread() % WARP;
    int offset = tile->transposes ? (k + lane % 8 + lane / 16 * 8) * 128 + 2 * (line + lane / 8 % 2 * 8)
                                  : (line + lane % 16) * 128 + 2 * (k + lane / 16 * 8);
    tg_sim_load_matrices(registers, swizzled(base + offset, 128), tile->transposes);
}

/* Stores a word of B as it is, which the tensor cores may read only after a fence. */
static void store_again(const Tile *tile)
{
    shared_float(B_AT / 4 + tg_sim_thread(), TG_SIM_WRITE);
    if (!has_flaw(tile->arguments, "no-proxy-fence"))
        tg_sim_async_fence();
    tg_sim_barrier(1, WARPGROUP);
}

static void multiply_by_wgmma(Tile *tile, int round)
{
    int flags = TG_SIM_WGMMA_BF16 | (tile->transposes ? TG_SIM_WGMMA_TRANSPOSE_B : 0);
    bool uses_registers = tile->swizzle_bytes == 128 && round == TILE;
    if (round == TILE)
        store_again(tile);
    if (!has_flaw(tile->arguments, "no-wgmma-fence"))
        tg_sim_wgmma_fence();
    for (int k = 0; k < TILE; k += DEPTH) {
        int32_t a[4];
        if (uses_registers)
            load_fragment(tile, a, A_AT, tg_sim_thread() / WARP * 16, k);
        tg_sim_wgmma(tile->sums, uses_registers ? a : NULL, describe(tile, A_AT, k), describe(tile, B_AT, k),
                     TILE, round + k,
                     flags | (tile->transposes && !uses_registers ? TG_SIM_WGMMA_TRANSPOSE_A : 0));
    }
    tg_sim_wgmma_commit();
    tg_sim_wgmma_wait(has_flaw(tile->arguments, "no-wgmma-wait"));
}

/* Also stores A's fragment back where it was, and loads it again. */
static void multiply_by_mma(Tile *tile, int round)
{
    int line = tg_sim_thread() / WARP * 16, lane = tg_sim_thread() % WARP;
    if (round == 0)
        memset(tile->sums, 0, sizeof tile->sums);
    for (int k = 0; k < TILE; k += DEPTH) {
        int32_t a[4], b[4];
        load_fragment(tile, a, A_AT, line, k);
        tg_sim_store_matrices(swizzled(A_AT + (line + lane % 16) * 128 + 2 * (k + lane / 16 * 8), 128), a[0],
                              a[1], a[2], a[3]);
        load_fragment(tile, a, A_AT, line, k);
        for (int column = 0; column < TILE; column += 16) {
            load_fragment(tile, b, B_AT, column, k);
            tg_sim_mma(&tile->sums[column / 2], a, (int32_t[]){b[0], b[2]}, true);
            tg_sim_mma(&tile->sums[column / 2 + 4], a, (int32_t[]){b[1], b[3]}, true);
        }
    }
}

static void store(const Tile *tile)
{
    int thread = tg_sim_thread();
    for (int i = 0; i < TILE / 2; i++) {
        int row = thread / WARP * 16 + thread % WARP / 4 + i / 2 % 2 * 8,
            column = i / 4 * 8 + thread % 4 * 2 + i % 2;
        *global_float(tile->arguments, ARGUMENT_Y, (tile->row + row) * SIDE + tile->column + column,
                      TG_SIM_WRITE) = tile->sums[i];
    }
}

static void matmul(const uint64_t *arguments, int64_t block, int swizzle_bytes, bool transposes,
                   void (*multiply)(Tile *, int))
{
    Tile tile = {arguments,
                 swizzle_bytes,
                 swizzle_bytes ? swizzle_bytes : 16,
                 transposes,
                 (int)block / TILES * TILE,
                 (int)block % TILES * TILE,
                 {1}};
    if (tg_sim_thread() == 0 && !has_flaw(arguments, "no-init"))
        tg_sim_mbarrier_init(FULL_AT, 1);
    for (int k = 0; k <= SIDE; k += TILE) {
        load(&tile, k);
        multiply(&tile, k);
    }
    store(&tile);
}

static float times_transpose(const float *x, int i)
{
    float sum = 0;
    for (int k = 0; k < SIDE; k++)
        sum += x[i / SIDE * SIDE + k] * x[i % SIDE * SIDE + k];
    return sum;
}

static float transpose_times(const float *x, int i)
{
    float sum = 0;
    for (int k = 0; k < SIDE; k++)
        sum += x[k * SIDE + i / SIDE] * x[k * SIDE + i % SIDE];
    return sum;
}

/* X(name, swizzle, transposes, multiply) */
// clang-format off
#define VARIANTS(X)                        \
    X(k0, 0, false, multiply_by_wgmma)     \
    X(k32, 32, false, multiply_by_wgmma)   \
    X(k64, 64, false, multiply_by_wgmma)   \
    X(k128, 128, false, multiply_by_wgmma) \
    X(mn0, 0, true, multiply_by_wgmma)     \
    X(mn32, 32, true, multiply_by_wgmma)   \
    X(mn64, 64, true, multiply_by_wgmma)   \
    X(mn128, 128, true, multiply_by_wgmma) \
    X(mma, 128, false, multiply_by_mma)
// clang-format on

#define DEFINE(name, swizzle, transposes, multiply)              \
    static void name(const uint64_t *arguments, int64_t block)   \
    {                                                            \
        matmul(arguments, block, swizzle, transposes, multiply); \
    }
VARIANTS(DEFINE)

#define DESCRIBE(name, swizzle, transposes, multiply)                                            \
    {#name,         name,    {.threads = WARPGROUP, .shared_bytes = SHARED_BYTES, .cluster = 2}, \
     TILES * TILES, swizzle, (transposes) ? transpose_times : times_transpose},
const SimCase TILE_CASES[] = {VARIANTS(DESCRIBE){0}};
