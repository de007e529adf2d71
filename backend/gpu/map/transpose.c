/* Pointwise kernels with a large transposed operand: a tiled transpose through padded shared memory, so that
 * both the loads and the stores are coalesced. A block owns a tile whose lines run along the stores:
 *
 *     each thread loads `steps` patches of one vector by one vector, and transposes them in registers
 *     for each transposed operand:  write the patches to shared memory;  sync;  read vectors of lines
 *     compute and store
 *
 * Neighbouring threads lie down the tile while they load, and across it while they store. */
#include "backend/emit/emit.h"
#include "backend/gpu/gpu.h"
#include "backend/gpu/intrinsics.h"
#include "backend/gpu/map/deinterleave.h"
#include "backend/gpu/vectors.h"

enum {
    THREADS = 256,
    LEAST_VECTORS = 16, /* along a side, unless the tensor is smaller */
    LEAST_SIDE = 64,    /* in elements, unless the tensor is smaller */
    MAX_WIDTH = 8,
    LEAST_IMAGE = 1 << 13, /* in elements; a smaller one stays in the L1 cache */
    MAX_WORK = 512,        /* scalars times a thread's elements */
    BUSY_BLOCKS = 4        /* for each SM */
};

/* A side is one direction of a tile, with `count` vectors of `width` elements. */
typedef struct {
    Role role;
    int width, count;
    Expr vectors;
    Expr first; /* the first element of this block's tile */
} Side;

typedef struct {
    Emitter *e;
    Side across, down;
    int steps; /* the patches that each thread loads */
} Tile;

static bool runs_down(Context *ctx, const Kernel *kernel, Expr index)
{
    return expr_uses(index, ROLE_ROW) && !index_runs_along(ctx, kernel, index, ROLE_ROW) &&
           index_runs_along(ctx, kernel, index, ROLE_BATCH);
}

/* A gather is transposed if its positions are. */
static bool is_transposed(Context *ctx, const Kernel *kernel, Scalar load)
{
    ScalarList parts = scalar_parts(ctx, load, true);
    VEC_EACH (part, parts)
        if ((*part)->kind == SCALAR_LOAD && runs_down(ctx, kernel, (*part)->index))
            return !index_runs_along(ctx, kernel, load->index, ROLE_ROW);
    return false;
}

/* An image that is enlarged is small beside the result, but every point reads it. */
static bool is_main_load(const Kernel *kernel, TrafficList accesses, Scalar load)
{
    VEC_EACH (access, accesses)
        if (access->load == load)
            return true;
    return load->index->has_value && load->roles == (ROLE_BIT(ROLE_BATCH) | ROLE_BIT(ROLE_ROW)) &&
           kernel->arguments.items[load->number].elements->max >= LEAST_IMAGE;
}

static ScalarList transposed_loads(Context *ctx, const Kernel *kernel)
{
    ScalarList loads = {0}, all = kernel_find(ctx, kernel, SCALAR_LOAD);
    TrafficList accesses = main_traffic(ctx, kernel);
    VEC_EACH (load, all)
        if (is_main_load(kernel, accesses, *load) && is_transposed(ctx, kernel, *load))
            VEC_PUSH(&ctx->arena, loads, *load);
    return loads;
}

static Side make_side(Context *ctx, const Kernel *kernel, Role role, int most_width)
{
    int width = aligned_width(ctx, kernel, main_traffic(ctx, kernel), role);
    while (width > most_width || !expr_is_multiple(kernel->extents[role], width))
        width /= 2;
    Expr vectors = expr_div(ctx, kernel->extents[role], expr_int(ctx, width));
    int count =
        power_of_2_within(vectors->max, 1, power_of_2_within(LEAST_SIDE / width, LEAST_VECTORS, LEAST_SIDE));
    return (Side){role, width, count, vectors, NULL};
}

static Expr count_tiles(Context *ctx, const Side *side)
{
    return expr_ceil_div(ctx, side->vectors, expr_int(ctx, side->count));
}

/* The bytes in shared memory of one vector across. */
static int slot_bytes(ScalarList loads, int width)
{
    int bytes = 1;
    VEC_EACH (load, loads)
        bytes = power_of_2_within(width * dtype_bytes((*load)->dtype), bytes, INT16_MAX);
    return bytes;
}

static Tile choose_tile(const Lowering *lowering, ScalarList loads)
{
    Context *ctx = lowering->ctx;
    const Kernel *kernel = lowering->kernel;
    Side across = make_side(ctx, kernel, ROLE_ROW, MAX_WIDTH);
    int most_lines = MAX_WORK / (across.width * kernel->scalars.count);
    int most_width = power_of_2_within(most_lines / 2, 2, MAX_WIDTH);
    /* A thread has a slot for each of its lines, and one more line is left for the padding. */
    int fitting_lines = shared_room(&lowering->target, THREADS) / (THREADS * slot_bytes(loads, across.width));
    while (most_width > 1 && most_width >= fitting_lines)
        most_width /= 2;
    Side down = make_side(ctx, kernel, ROLE_BATCH, most_width);
    double blocks = (double)across.vectors->max * (double)down.vectors->max / THREADS;
    int steps = 1;
    while (2 * steps * across.width * down.width <= LEAST_SIDE * LEAST_SIDE / THREADS &&
           2 * steps * down.width <= most_lines && 2 * steps * down.width < fitting_lines &&
           blocks / (2 * steps) >= BUSY_BLOCKS * lowering->target.sm_count)
        steps *= 2;
    while (across.count > LEAST_VECTORS && across.count * across.count > 2 * steps * THREADS)
        across.count /= 2;
    while (steps > 1 && steps * THREADS / across.count / 2 >= down.vectors->max)
        steps /= 2;
    down.count = steps * THREADS / across.count;
    return (Tile){NULL, across, down, steps};
}

/* Puts the point at `offset` elements into the tile, as a vector of `width` elements. */
static Point along_side(Emitter *e, Point point, const Side *side, Expr offset, int width)
{
    Expr at = expr_add(e->ctx, side->first, offset);
    Value inside = emit_condition(e, expr_less(e->ctx, at, e->kernel->extents[side->role]));
    return width > 1 ? point_along(e, point, side->role, at, width, inside)
                     : point_at(point, side->role, at, inside);
}

/* Divides the thread's number in round `round` by a power of 2. */
static void divide_thread(Emitter *e, int round, int divisor, Expr *quotient, Expr *remainder)
{
    Context *ctx = e->ctx;
    Expr number = expr_offset(ctx, emit_leaf(e, gpu_thread(e->g), expr_int(ctx, THREADS)), round * THREADS);
    *quotient = expr_div(ctx, number, expr_int(ctx, divisor));
    *remainder = expr_mod(ctx, number, expr_int(ctx, divisor));
}

/* A staged vector is part of one line of the tile, on its way to a slot in shared memory. */
typedef struct {
    Expr slot;
    Value value;
} Staged;

/* A gap after each thread's lines keeps the threads that read a column in different banks. */
static Expr slot_of(const Tile *tile, Expr line, Expr vector)
{
    Context *ctx = tile->e->ctx;
    Expr gaps = expr_div(ctx, line, expr_int(ctx, tile->down.width));
    return expr_add(ctx, expr_add(ctx, expr_scale(ctx, line, tile->across.count), vector), gaps);
}

/* Reads a patch of `load` down its columns, and transposes it in registers. */
static void read_patch(const Tile *tile, Scalar load, int step, Staged *staged)
{
    Emitter *e = tile->e;
    Context *ctx = e->ctx;
    Expr x, y;
    divide_thread(e, step, tile->down.count, &x, &y);
    Expr top = expr_scale(ctx, y, tile->down.width), left = expr_scale(ctx, x, tile->across.width);
    Point lines = along_side(e, point_origin(e), &tile->down, top, tile->down.width);
    Value columns[MAX_WIDTH], elements[MAX_WIDTH];
    for (int i = 0; i < tile->across.width; i++) {
        Point column = along_side(e, lines, &tile->across, expr_offset(ctx, left, i), 1);
        columns[i] = gen_cast(e->g, emit_scalar(e, &column, load), element_in_memory(load->dtype));
    }
    for (int line = 0; line < tile->down.width; line++) {
        for (int i = 0; i < tile->across.width; i++)
            elements[i] = gen_element(e->g, columns[i], line);
        staged[line] = (Staged){slot_of(tile, expr_offset(ctx, top, line), x),
                                gen_join(e->g, elements, tile->across.width)};
    }
}

static Value slot_address(Emitter *e, Value base, Expr slot, int bytes)
{
    return gen_mad(e->g, emit_index(e, slot), bytes, base);
}

static void emit_tile(const Tile *tile, ScalarList loads)
{
    Emitter *e = tile->e;
    Context *ctx = e->ctx;
    int count = tile->steps * tile->down.width, width = tile->across.width, bytes = slot_bytes(loads, width);
    ASSERT(tile->across.count * tile->down.count == tile->steps * THREADS);
    Staged *staged = NEW_ARRAY(&ctx->arena, Staged, loads.count * count);
    for (int i = 0; i < loads.count; i++)
        for (int step = 0; step < tile->steps; step++)
            read_patch(tile, loads.items[i], step, &staged[i * count + step * tile->down.width]);
    Point *points = NEW_ARRAY(&ctx->arena, Point, count);
    Expr *slots = NEW_ARRAY(&ctx->arena, Expr, count);
    for (int i = 0; i < count; i++) {
        Expr line, x;
        divide_thread(e, i, tile->across.count, &line, &x);
        Point point = along_side(e, point_origin(e), &tile->down, line, 1);
        points[i] = along_side(e, point, &tile->across, expr_scale(ctx, x, width), width);
        slots[i] = slot_of(tile, line, x);
    }
    Value base = gpu_shared(e, (count * THREADS + tile->down.count) * bytes, VECTOR_BYTES);
    for (int i = 0; i < loads.count; i++) {
        Scalar load = loads.items[i];
        if (i > 0)
            gpu_sync(e);
        for (const Staged *vector = &staged[i * count]; vector < &staged[(i + 1) * count]; vector++)
            gpu_shared_store(e->g, slot_address(e, base, vector->slot, bytes), 0, vector->value);
        gpu_sync(e);
        for (int j = 0; j < count; j++) {
            VectorType type = {element_in_memory(load->dtype), width};
            Value value = gpu_shared_load(e->g, type, slot_address(e, base, slots[j], bytes), 0);
            emit_define(e, &points[j], load, gen_cast(e->g, value, element_for(load->dtype)));
        }
    }
    emit_stores(e, points, count, STORES_BY_POINT);
}

static void place_side(Emitter *e, Side *side, Value number)
{
    side->first =
        expr_scale(e->ctx, emit_leaf(e, number, count_tiles(e->ctx, side)), side->count * side->width);
}

/* The tile's lines may span several axes, as the pixels of an image do on its way from NHWC to NCHW. */
static ScalarList split_for_tiles(Context *ctx, const Kernel *kernel, const Kernel **split)
{
    for (int64_t least = 2; least <= INT32_MAX; least = (*split)->extents[ROLE_ROW]->max + 1) {
        *split = kernel_split(ctx, kernel, ROLE_ROW, ROLE_BATCH, (int)least);
        if (*split == kernel)
            break;
        ScalarList loads = transposed_loads(ctx, *split);
        if (loads.count)
            return loads;
    }
    return (ScalarList){0};
}

bool gpu_transpose(Lowering *lowering)
{
    if (gpu_deinterleave(lowering))
        return true;
    Context *ctx = lowering->ctx;
    const Kernel *split;
    ScalarList loads = split_for_tiles(ctx, lowering->kernel, &split);
    if (!loads.count)
        return false;
    lowering->kernel = split;
    Tile tile = choose_tile(lowering, loads);
    Emitter *e = tile.e = launch_begin(lowering, THREADS);
    Value block = gpu_block(e->g), tiles = emit_index(e, count_tiles(ctx, &tile.across));
    place_side(e, &tile.across, gen_op(e->g, OP_UREM, block, tiles));
    place_side(e, &tile.down, gen_op(e->g, OP_UDIV, block, tiles));
    gpu_grid_dependency_wait(e);
    emit_tile(&tile, loads);
    launch_end(e, expr_mul(ctx, count_tiles(ctx, &tile.across), count_tiles(ctx, &tile.down)));
    return true;
}
