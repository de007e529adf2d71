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

/* A thread's block of a tile. It has one for the transposed loads, and another for the rest. */
typedef struct {
    Side across, down;
    Value slot; /* its number in shared memory, where an odd pitch keeps neighbours in different banks */
} Block;

static Block place_block(Emitter *e, Block block, Value x, Value y)
{
    Gen *g = e->g;
    Value tile = gpu_block(g), tiles = emit_index(e, block.across.tiles);
    place_side(e, &block.across, gen_op(g, OP_UREM, tile, tiles), x);
    place_side(e, &block.down, gen_op(g, OP_UDIV, tile, tiles), y);
    block.slot = gen_mad(g, y, block.across.threads | 1, x);
    return block;
}

typedef struct {
    Value lines[MAX_TILE_WIDTH];
} Turned;

/* Reads the block of `load` down its columns, and turns it in registers. */
static Turned load_transposed(Emitter *e, Scalar load, const Block *block)
{
    Value columns[MAX_TILE_WIDTH];
    for (int i = 0; i < block->across.width; i++) {
        Point column = tile_line(e, &block->down, &block->across, i);
        columns[i] = emit_scalar(e, &column, load);
    }
    Turned turned;
    for (int line = 0; line < block->down.width; line++) {
        Value lanes[MAX_TILE_WIDTH];
        for (int i = 0; i < block->across.width; i++)
            lanes[i] = gen_lane(e->g, columns[i], line);
        turned.lines[line] = gen_join(e->g, lanes, block->across.width);
    }
    return turned;
}

/* Hands the turned blocks from the threads that read them to those that use them. */
static void exchange(Emitter *e, ScalarList loads, const Block *read, const Block *used, const Point *lines)
{
    Gen *g = e->g;
    Turned *turned = NEW_ARRAY(&e->ctx->arena, Turned, loads.count);
    int bytes = 1;
    for (int i = 0; i < loads.count; i++) {
        turned[i] = load_transposed(e, loads.items[i], read);
        while (bytes < used->across.width * dtype_bytes(loads.items[i]->dtype))
            bytes *= 2;
    }
    int plane = (used->across.threads | 1) * used->down.threads * bytes;
    Value base = gpu_shared(e, plane * used->down.width, VECTOR_BYTES);
    Value to = gen_mad(g, read->slot, bytes, base), from = gen_mad(g, used->slot, bytes, base);
    for (int i = 0; i < loads.count; i++) {
        DType dtype = loads.items[i]->dtype;
        Form form = {lane_in_memory(dtype), used->across.width};
        if (i > 0)
            gpu_sync(e);
        for (int line = 0; line < used->down.width; line++)
            gpu_shared_store(g, to, line * plane, gen_cast(g, turned[i].lines[line], form.lane));
        gpu_sync(e);
        for (int line = 0; line < used->down.width; line++) {
            Value value = gpu_shared_load(g, form, from, line * plane);
            emit_define(e, &lines[line], loads.items[i], gen_cast(g, value, lane_of(dtype)));
        }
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

/* A warp lies down the tile for the transposed loads and across it for the rest, so each of its accesses is a
 * long run of memory. */
static void lower_tiled(Lowering *lowering)
{
    Context *ctx = lowering->ctx;
    Side across = make_side(ctx, lowering->kernel, ROLE_ROW, MAX_TILE_WIDTH, 1, TILE_SIDE);
    int most_lines = power_of_2_within(MAX_TILE_WORK / (2 * across.width * lowering->kernel->scalars.count),
                                       2, MAX_TILE_WIDTH);
    Side down = make_side(ctx, lowering->kernel, ROLE_BATCH, most_lines, THREADS / across.threads,
                          THREADS / across.threads);

    Emitter *e = launch_begin(lowering, THREADS);
    Gen *g = e->g;
    Value thread = gpu_thread(g), x = gen_opi(g, OP_UDIV, thread, down.threads);
    Block read = place_block(e, (Block){across, down, NULL}, x, gen_opi(g, OP_UREM, thread, down.threads));
    x = gen_opi(g, OP_UREM, thread, across.threads);
    Block used = place_block(e, read, x, gen_opi(g, OP_UDIV, thread, across.threads));
    Point lines[MAX_TILE_WIDTH];
    for (int line = 0; line < down.width; line++)
        lines[line] = tile_line(e, &used.across, &used.down, line);
    gpu_follow_previous(e);
    exchange(e, transposed_loads(ctx, e->kernel), &read, &used, lines);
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
