/* Pointwise kernels: a flat run of vectors or, where a large operand is transposed, tiles. */
#include "backend/emit/emit.h"
#include "backend/emit/split.h"
#include "backend/gpu/device.h"
#include "backend/gpu/gpu.h"
#include "backend/gpu/vectors.h"

enum {
    THREADS = 256,
    SMALL_THREADS = 128,
    MAX_STEPS = 4,
    MAX_UNROLLED_WORK = 2048, /* scalars times lanes */
    BUSY_BLOCKS = 16,         /* for each processor, past which a thread takes more than one vector */
    TILE_SIDE = 16,           /* in threads */
    WARP_SIDE = 4,
    LARGE_SIDE = 4096, /* in elements */
    LIGHT_SCALARS = 8,
    MAX_TILE_WIDTH = 8,
    MAX_TILE_WORK = 512 /* scalars times a thread's elements */
};

static int choose_steps(const Lowering *lowering, int64_t vectors, int width)
{
    int steps = 1;
    while (steps < MAX_STEPS &&
           vectors / steps > (int64_t)BUSY_BLOCKS * THREADS * lowering->target.processors &&
           2 * steps * width * lowering->kernel->scalars.count <= MAX_UNROLLED_WORK)
        steps *= 2;
    return steps;
}

/* The few elements past the last whole vector. */
static void emit_tail(Emitter *e, Expr vectors, int width)
{
    Context *ctx = e->ctx;
    Gen *g = e->g;
    Expr count = expr_mod(ctx, e->kernel->extents[ROLE_ROW], expr_int(ctx, width));
    if (expr_is(count, 0))
        return;
    Value thread = gpu_thread(g), is_first = gen_is_zero(g, gpu_block(g));
    GEN_IF (g, gen_both(g, is_first, emit_below(e, thread, NULL, count))) {
        Expr row = expr_add(ctx, expr_scale(ctx, vectors, width), emit_leaf(e, thread, expr_int(ctx, width)));
        Point point = point_at(point_origin(e), ROLE_ROW, row, NULL);
        emit_stores(e, &point, 1, STORES_BY_POINT);
    }
}

static void lower_flat(Lowering *lowering, int width)
{
    Context *ctx = lowering->ctx;
    Expr extent = lowering->kernel->extents[ROLE_ROW], vectors = expr_div(ctx, extent, expr_int(ctx, width));
    int threads = vectors->max > (int64_t)THREADS * lowering->target.processors ? THREADS : SMALL_THREADS;
    int steps = choose_steps(lowering, vectors->max, width);
    Expr blocks = expr_ceil_div(ctx, extent, expr_int(ctx, threads * steps * width));

    Emitter *e = launch_begin(lowering, threads);
    Expr block = emit_leaf(e, gpu_block(e->g), blocks),
         thread = emit_leaf(e, gpu_thread(e->g), expr_int(ctx, threads));
    Expr first = expr_add(ctx, expr_scale(ctx, block, threads * steps), thread);
    Point points[MAX_STEPS];
    for (int step = 0; step < steps; step++) {
        Expr vector = expr_offset(ctx, first, step * threads);
        Value inside = emit_condition(e, expr_less(ctx, vector, vectors));
        points[step] =
            point_along(e, point_origin(e), ROLE_ROW, expr_scale(ctx, vector, width), width, inside);
    }
    gpu_follow_previous(e);
    emit_stores(e, points, steps, STORES_BY_POINT);
    emit_tail(e, vectors, width);
    launch_end(e, blocks);
}

/* One direction of a tile: `threads` side by side, each with `width` elements. */
typedef struct {
    Role role;
    int width, threads;
    Expr vectors, tiles;
    Expr first; /* this thread's element */
    Value inside;
} Side;

static Side make_side(Context *ctx, const Kernel *kernel, Role role, int most_width, int least_threads,
                      int most_threads)
{
    int width = aligned_width(ctx, kernel, main_streams(ctx, kernel), role);
    while (width > most_width || !expr_is_multiple(kernel->extents[role], width))
        width /= 2;
    Side side = {role, width, .vectors = expr_div(ctx, kernel->extents[role], expr_int(ctx, width))};
    side.threads = power_of_2_within(side.vectors->max, least_threads, most_threads);
    side.tiles = expr_ceil_div(ctx, side.vectors, expr_int(ctx, side.threads));
    return side;
}

static void place_side(Emitter *e, Side *side, Value tile, Value thread)
{
    Context *ctx = e->ctx;
    Expr start = expr_scale(ctx, emit_leaf(e, tile, side->tiles), side->threads);
    Expr vector = expr_add(ctx, start, emit_leaf(e, thread, expr_int(ctx, side->threads)));
    side->inside = emit_condition(e, expr_less(ctx, vector, side->vectors));
    side->first = expr_scale(ctx, vector, side->width);
}

/* The lanes of `along`, at element `offset` of `other`. */
static Point tile_line(Emitter *e, const Side *along, const Side *other, int offset)
{
    Point point =
        point_at(point_origin(e), other->role, expr_offset(e->ctx, other->first, offset), other->inside);
    return point_along(e, point, along->role, along->first, along->width, along->inside);
}

/* Reads the thread's block of `load` down its columns, and turns it in registers. */
static void load_transposed(Emitter *e, Scalar load, const Side *across, const Side *down, const Point *lines)
{
    Value columns[MAX_TILE_WIDTH];
    for (int i = 0; i < across->width; i++) {
        Point column = tile_line(e, down, across, i);
        columns[i] = emit_scalar(e, &column, load);
    }
    for (int line = 0; line < down->width; line++) {
        Value lanes[MAX_TILE_WIDTH];
        for (int i = 0; i < across->width; i++)
            lanes[i] = gen_lane(e->g, columns[i], line);
        emit_define(e, &lines[line], load, gen_join(e->g, lanes, across->width));
    }
}

static ScalarList transposed_loads(Context *ctx, const Kernel *kernel)
{
    ScalarList loads = {0};
    StreamList streams = main_streams(ctx, kernel);
    VEC_EACH (stream, streams)
        if (stream->load && expr_uses(stream->index, ROLE_ROW) &&
            !index_runs_along(ctx, kernel, stream->index, ROLE_ROW) &&
            index_runs_along(ctx, kernel, stream->index, ROLE_BATCH))
            VEC_PUSH(&ctx->arena, loads, stream->load);
    return loads;
}

/* Larger tiles read longer runs of memory, but leave a thread few registers. */
static int tile_side(const Lowering *lowering)
{
    const Kernel *kernel = lowering->kernel;
    bool is_large =
        kernel->extents[ROLE_ROW]->min >= LARGE_SIDE && kernel->extents[ROLE_BATCH]->min >= LARGE_SIDE;
    bool is_light = kernel->scalars.count <= LIGHT_SCALARS;
    VEC_EACH (argument, kernel->arguments)
        is_light &= dtype_bytes(argument->dtype) >= (int)sizeof(float);
    return is_large && is_light ? 2 * TILE_SIDE : TILE_SIDE;
}

/* A warp covers 4 by 8 threads, so it uses whole sectors in both directions and needs no shared memory. */
static void lower_tiled(Lowering *lowering)
{
    Context *ctx = lowering->ctx;
    int side = tile_side(lowering), threads = side * side;
    Side across = make_side(ctx, lowering->kernel, ROLE_ROW, MAX_TILE_WIDTH, 1, side);
    int most_lines = power_of_2_within(MAX_TILE_WORK / (2 * across.width * lowering->kernel->scalars.count),
                                       2, MAX_TILE_WIDTH);
    Side down = make_side(ctx, lowering->kernel, ROLE_BATCH, most_lines, threads / across.threads,
                          threads / across.threads);

    Emitter *e = launch_begin(lowering, threads);
    Gen *g = e->g;
    int run = across.threads < WARP_SIDE ? across.threads : WARP_SIDE;
    Value thread = gpu_thread(g), block = gpu_block(g), tiles = emit_index(e, across.tiles);
    Value half = gen_opi(g, OP_UDIV, thread, run * down.threads);
    Value x = gen_mad(g, half, run, gen_opi(g, OP_UREM, thread, run));
    Value y = gen_opi(g, OP_UREM, gen_opi(g, OP_UDIV, thread, run), down.threads);
    place_side(e, &across, gen_op(g, OP_UREM, block, tiles), x);
    place_side(e, &down, gen_op(g, OP_UDIV, block, tiles), y);
    Point lines[MAX_TILE_WIDTH];
    for (int line = 0; line < down.width; line++)
        lines[line] = tile_line(e, &across, &down, line);
    gpu_follow_previous(e);
    ScalarList loads = transposed_loads(ctx, e->kernel);
    VEC_EACH (load, loads)
        load_transposed(e, *load, &across, &down, lines);
    emit_stores(e, lines, down.width, STORES_BY_POINT);
    launch_end(e, expr_mul(ctx, across.tiles, down.tiles));
}

void gpu_pointwise(Lowering *lowering)
{
    Context *ctx = lowering->ctx;
    const Kernel *kernel = lowering->kernel, *split = kernel_split(ctx, kernel, ROLE_ROW, ROLE_BATCH, 2);
    if (split != kernel && transposed_loads(ctx, split).count) {
        lowering->kernel = split;
        lower_tiled(lowering);
    } else {
        lower_flat(lowering, aligned_width(ctx, kernel, main_streams(ctx, kernel), ROLE_ROW));
    }
}
