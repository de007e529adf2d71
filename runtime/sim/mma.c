/* The matrix instructions of one warp: ldmatrix, stmatrix and mma.sync. */
#include "runtime/sim/fragment.h"

enum { TILES = 4 };

/* Lane 8 t + r names row r of tile t, and every lane has a register of each tile. */
typedef struct {
    uint16_t *row;
    int32_t registers[TILES];
    bool transposes;
} Tiles;

typedef struct {
    float *accumulator;
    const int32_t *a, *b;
    bool is_bf16;
} Product;

/* Half `half` of a lane's register of a tile. */
static uint16_t *element_of(Tiles **lanes, int lane, int tile, int half)
{
    int row = tg_sim_lane_row(lane), column = tg_sim_lane_column(lane) + half;
    bool transposes = lanes[lane]->transposes;
    return &lanes[TG_SIM_TILE * tile + (transposes ? column : row)]->row[transposes ? row : column];
}

static void load_tiles(TgSimBlock *block, int first_thread, void **operands)
{
    (void)block, (void)first_thread;
    Tiles **lanes = (Tiles **)operands;
    for (int lane = 0; lane < TG_SIM_WARP; lane++)
        for (int tile = 0; tile < TILES; tile++)
            lanes[lane]->registers[tile] = (int32_t)(*element_of(lanes, lane, tile, 0) |
                                                     (uint32_t)*element_of(lanes, lane, tile, 1) << 16);
}

static void store_tiles(TgSimBlock *block, int first_thread, void **operands)
{
    (void)block, (void)first_thread;
    Tiles **lanes = (Tiles **)operands;
    for (int lane = 0; lane < TG_SIM_WARP; lane++)
        for (int i = 0; i < 2 * TILES; i++)
            *element_of(lanes, lane, i / 2, i % 2) =
                (uint16_t)((uint32_t)lanes[lane]->registers[i / 2] >> i % 2 * 16);
}

/* The warp converges first, so that no lane's row is judged before another's wait for it. */
static uint16_t *take_row(int32_t row, TgSimUse use, const char *operation)
{
    tg_sim_converge(TG_SIM_WARP, operation, NULL, NULL);
    return (uint16_t *)tg_sim_use_shared(tg_sim_self()->block, row, TG_SIM_CHUNK, TG_SIM_CHUNK, use,
                                         operation);
}

void tg_sim_load_matrices(int32_t *registers, int32_t row, int32_t transpose)
{
    Tiles own = {.row = take_row(row, TG_SIM_LOAD, "ldmatrix"), .transposes = transpose != 0};
    tg_sim_converge(TG_SIM_WARP, "ldmatrix", &own, load_tiles);
    memcpy(registers, own.registers, sizeof own.registers);
}

static void store_matrices(int32_t row, Tiles own)
{
    tg_sim_require(tg_sim_self()->block->machine, TG_SIM_HOPPER, "stmatrix");
    own.row = take_row(row, TG_SIM_STORE, "stmatrix");
    tg_sim_converge(TG_SIM_WARP, "stmatrix", &own, store_tiles);
}

void tg_sim_store_matrices(int32_t row, int32_t r0, int32_t r1, int32_t r2, int32_t r3)
{
    store_matrices(row, (Tiles){.registers = {r0, r1, r2, r3}});
}

void tg_sim_store_transposed(int32_t row, int32_t r0, int32_t r1, int32_t r2, int32_t r3)
{
    store_matrices(row, (Tiles){.registers = {r0, r1, r2, r3}, .transposes = true});
}

static void multiply(TgSimBlock *block, int first_thread, void **operands)
{
    (void)block, (void)first_thread;
    Product **lanes = (Product **)operands;
    float a[TG_SIM_WARP_ROWS][TG_SIM_DEPTH], b[TG_SIM_TILE][TG_SIM_DEPTH];
    for (int lane = 0; lane < TG_SIM_WARP; lane++) {
        tg_sim_spread_a(a, lane, lanes[lane]->a, lanes[lane]->is_bf16);
        for (int i = 0; i < 2; i++)
            tg_sim_widen_pair(&b[tg_sim_lane_row(lane)][tg_sim_lane_column(lane) + i * TG_SIM_TILE],
                              lanes[lane]->b[i], lanes[lane]->is_bf16);
    }
    for (int lane = 0; lane < TG_SIM_WARP; lane++) {
        for (int i = 0; i < 4; i++) {
            const float *row = a[tg_sim_lane_row(lane) + i / 2 * TG_SIM_TILE],
                        *column = b[tg_sim_lane_column(lane) + i % 2];
            float sum = 0;
            for (int k = 0; k < TG_SIM_DEPTH; k++)
                sum += row[k] * column[k];
            lanes[lane]->accumulator[i] += sum;
        }
    }
}

void tg_sim_mma(float *accumulator, const int32_t *a, const int32_t *b, int32_t is_bf16)
{
    Product own = {accumulator, a, b, is_bf16 != 0};
    tg_sim_converge(TG_SIM_WARP, "mma.sync", &own, multiply);
}

/* Lane 4 r + k holds, for row or column r, the elements at depths k and k + 4. */
static void multiply_tf32(TgSimBlock *block, int first_thread, void **operands)
{
    enum { HALF_DEPTH = 4 };
    (void)block, (void)first_thread;
    Product **lanes = (Product **)operands;
    for (int lane = 0; lane < TG_SIM_WARP; lane++) {
        for (int i = 0; i < 4; i++) {
            Product **row = &lanes[HALF_DEPTH * tg_sim_lane_row(lane)];
            Product **column = &lanes[HALF_DEPTH * (tg_sim_lane_column(lane) + i % 2)];
            float sum = 0;
            for (int k = 0; k < 2 * HALF_DEPTH; k++)
                sum += tg_sim_tf32_of(row[k % HALF_DEPTH]->a[k / HALF_DEPTH * 2 + i / 2]) *
                       tg_sim_tf32_of(column[k % HALF_DEPTH]->b[k / HALF_DEPTH]);
            lanes[lane]->accumulator[i] += sum;
        }
    }
}

void tg_sim_mma_tf32(float *accumulator, const int32_t *a, const int32_t *b)
{
    Product own = {accumulator, a, b, false};
    tg_sim_converge(TG_SIM_WARP, "mma.sync", &own, multiply_tf32);
}
