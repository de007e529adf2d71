#include "backend/gpu/tile/bf16x6.h"

enum {
    RUN = 8,       /* elements that are split together, which give a vector of each plane */
    WARP_ROWS = 16 /* of an atom */
};

enum { SPLIT_BARRIER = 1 };

static void split(Gen *g, const Value *run, Value *planes)
{
    Value rest = gen_mul(g, gen_join(g, run, RUN), gen_f32(g, BF16X6_SCALE));
    for (int plane = 0; plane < BF16X6_PLANES; plane++) {
        planes[plane] = emit_convert(g, rest, DTYPE_F32, DTYPE_BF16);
        rest = gen_sub(g, rest, emit_convert(g, planes[plane], DTYPE_BF16, DTYPE_F32));
    }
}

/* From a K-major A, ldmatrix gives a lane elements t and t + 4 of a run, where the atom expects 2 t and
 * 2 t + 1. That does no harm if B's runs are interleaved in the same way. */
static bool interleaves(const SharedTile *left)
{
    return left && left->along == ROLE_K;
}

static SharedTile planes_of(const SharedTile *tile, bool is_k_major)
{
    SharedTile planes = *tile;
    planes.dtype = DTYPE_BF16;
    *(is_k_major ? &planes.length : &planes.lines) = BF16X6_PLANES * BF16X6_K;
    return planes;
}

/* The rows of the position are the tile's lines. Neighbouring threads take the same run of neighbouring
 * lines, which lie in different banks. */
static Position run_position(Context *ctx, const SharedTile *tile, bool is_k_major, Expr thread, int round)
{
    Mode modes[MAX_MODES] = {{SWIZZLE_LINES, 1, 0}, {VECTOR_WORDS, 0, RUN}};
    if (is_k_major) {
        modes_add(modes, (Mode){tile->lines / SWIZZLE_LINES, SWIZZLE_LINES, 0});
    } else {
        modes_add(modes, (Mode){BF16X6_K / SWIZZLE_LINES, SWIZZLE_LINES, 0});
        modes_add(modes, (Mode){tile->length / (VECTOR_WORDS * RUN), 0, VECTOR_WORDS * RUN});
    }
    return modes_at(ctx, modes, expr_offset(ctx, thread, round * WGMMA.threads));
}

static void load_run(Emitter *e, MmaOperand right, Position at, bool interleaved, Value *run)
{
    const SharedTile *tile = right.tile;
    for (int half = 0; half < 2; half++) {
        SharedPlace place = shared_tile_place(e, tile, right.address, tile->across, at.row,
                                              expr_offset(e->ctx, at.column, half * VECTOR_WORDS));
        Value vector = shared_load(e->g, (VectorType){ELEMENT_F32, VECTOR_WORDS}, place);
        for (int i = 0; i < VECTOR_WORDS; i++)
            run[interleaved ? 2 * i + half : half * VECTOR_WORDS + i] = gen_element(e->g, vector, i);
    }
}

static Expr interleaved_line(Context *ctx, Expr line)
{
    Mode modes[MAX_MODES] = {{RUN / 2, 2, 0}, {2, 1, 0}, {BF16X6_K / RUN, RUN, 0}};
    return modes_at(ctx, modes, line).row;
}

void bf16x6_split_right(Emitter *e, MmaOperand right, Role k, const SharedTile *left, Expr thread)
{
    Context *ctx = e->ctx;
    bool is_k_major = right.tile->along == k;
    const SharedTile *tile = right.tile, target = planes_of(tile, is_k_major);
    int rounds = tile->lines * tile->length / (RUN * WGMMA.threads);
    ASSERT(rounds * RUN * WGMMA.threads == tile->lines * tile->length);
    Value *runs = NEW_ARRAY(&ctx->arena, Value, rounds * RUN);
    for (int round = 0; round < rounds; round++)
        load_run(e, right, run_position(ctx, tile, is_k_major, thread, round),
                 is_k_major && interleaves(left), runs + round * RUN);
    gpu_barrier(e->g, gen_int(e->g, SPLIT_BARRIER), WGMMA.threads);
    for (int round = 0; round < rounds; round++) {
        Position at = run_position(ctx, tile, is_k_major, thread, round);
        Expr depth = is_k_major ? at.column : interleaves(left) ? interleaved_line(ctx, at.row) : at.row;
        Value planes[BF16X6_PLANES];
        split(e->g, runs + round * RUN, planes);
        for (int plane = 0; plane < BF16X6_PLANES; plane++)
            shared_store(e->g,
                         shared_tile_place(e, &target, right.address, k,
                                           expr_offset(ctx, depth, plane * BF16X6_K),
                                           is_k_major ? at.row : at.column),
                         planes[plane]);
    }
}

Pipeline bf16x6_pipeline(const Target *target, const Pipeline *loads)
{
    return (Pipeline){loads->stages, .producers = warpgroup_warps(target), .consumers = 1, .multicast = 1};
}

void bf16x6_publish(Gen *g, const Pipeline *planes, Value iteration)
{
    gpu_do(g, GPU_ASYNC_FENCE, NO_VALUES);
    gpu_warp_sync(g);
    GEN_IF (g, gen_is_zero(g, gpu_lane(g)))
        gpu_do(g, GPU_MBARRIER_ARRIVE, VALUES(pipeline_full_barrier(g, planes, iteration)));
}

/* Reads a lane's pair from each of its two rows, within the run that starts at `k`. */
static void load_pairs(Emitter *e, MmaOperand left, Expr row, Expr lane, int k, Value *pairs)
{
    Context *ctx = e->ctx;
    Gen *g = e->g;
    if (interleaves(left.tile)) {
        Position own = modes_at(ctx, (Mode[MAX_MODES]){{WARP_ROWS, 1, 0}, {2, 0, RUN / 2}}, lane);
        SharedPlace line = shared_tile_place(e, left.tile, left.address, ROLE_ROW,
                                             expr_add(ctx, row, own.row), expr_offset(ctx, own.column, k));
        Value words = gen_bitcast(g, device_ops(g)->load_matrices(g, line, false), ELEMENT_F32);
        for (int i = 0; i < VECTOR_WORDS; i++)
            pairs[i % 2 * 2 + i / 2] = gen_element(g, words, i);
        return;
    }
    Position own = modes_at(ctx, WGMMA.accumulators.threads, lane);
    for (int i = 0; i < VECTOR_WORDS; i++) {
        Expr own_row = expr_offset(ctx, expr_add(ctx, row, own.row), i / 2 * WARP_ROWS / 2);
        pairs[i] = shared_load(g, (VectorType){ELEMENT_F32, 1},
                               shared_tile_place(e, left.tile, left.address, ROLE_ROW, own_row,
                                                 expr_offset(ctx, own.column, k + i % 2)));
    }
}

/* The pin keeps the work ahead of the wgmma.fence. */
static LeftPlanes split_left(Gen *g, const Value *values)
{
    LeftPlanes planes;
    for (int step = 0; step < BF16X6_STEPS; step++) {
        Value *fragments = planes.fragments[step];
        split(g, values + step * RUN, fragments);
        for (int plane = 0; plane < BF16X6_PLANES; plane++)
            fragments[plane] = gpu_pin(g, gen_bitcast(g, fragments[plane], ELEMENT_I32));
    }
    return planes;
}

LeftPlanes bf16x6_split_shared(Emitter *e, MmaOperand left, Expr row, Expr lane)
{
    Value values[BF16X6_STEPS * RUN];
    for (int k = 0; k < BF16X6_K; k += RUN)
        load_pairs(e, left, row, lane, k, values + k / 2);
    return split_left(e->g, values);
}

LeftPlanes bf16x6_split_registers(Gen *g, const RegTile *left, int k)
{
    Value values[BF16X6_STEPS * RUN];
    for (int i = 0; i < COUNT_OF(values); i++)
        values[i] = gen_get(g, left->registers[k / 2 + i]);
    return split_left(g, values);
}

RegTile bf16x6_multiply(Emitter *e, const RegTile *acc, const LeftPlanes *left, MmaOperand right)
{
    static const int PLANES[BF16X6_PRODUCTS][2] = {{2, 0}, {0, 2}, {1, 1}, {1, 0}, {0, 1}, {0, 0}};
    Gen *g = e->g;
    const int atom_k = BF16X6_K / BF16X6_STEPS;
    SharedTile planes = planes_of(right.tile, right.tile->along != acc->columns);
    right.tile = &planes;
    RegTile scratch = reg_tile_new(g, acc->layout, acc->thread, acc->rows, acc->columns, DTYPE_F32);
    reg_tile_fill(g, &scratch, gen_undefined(g, ELEMENT_F32));
    wgmma_fence(g);
    for (int i = 0; i < BF16X6_PRODUCTS * BF16X6_STEPS; i++) {
        const int *plane = PLANES[i / BF16X6_STEPS], step = i % BF16X6_STEPS;
        right.first_k = plane[1] * BF16X6_K + step * atom_k;
        tile_mma(e, &WGMMA, &scratch, (MmaOperand){.fragment = left->fragments[step][plane[0]]}, right,
                 atom_k, gen_integer(g, ELEMENT_I1, i > 0));
    }
    wgmma_commit(g);
    wgmma_wait(g, 0);
    reg_tile_pin(g, &scratch);
    return scratch;
}

RegTile bf16x6_multiply_stage(Emitter *e, const RegTile *acc, const Pipeline *loads, const Pipeline *planes,
                              Value iteration, MmaOperand left, Expr row, MmaOperand right)
{
    pipeline_wait(e, loads, iteration);
    LeftPlanes fragments = bf16x6_split_shared(e, left, row, acc->thread);
    pipeline_wait(e, planes, iteration);
    RegTile scratch = bf16x6_multiply(e, acc, &fragments, right);
    pipeline_release(e->g, loads, iteration);
    return scratch;
}
