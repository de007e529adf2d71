/* Matrix products of 16-bit floats on Hopper: a persistent kernel whose warps either fetch or multiply. */
#include "backend/gpu/hopper/matmul.h"

#include "backend/emit/reindex.h"
#include "backend/emit/split.h"
#include "backend/gpu/gpu.h"
#include "backend/gpu/hopper/matmul_choice.h"

enum {
    GROUP_ROWS = 2048, /* tiles are taken down this many rows at a time, so that they meet in the L2 cache */
    SHORT_GROUP_ROWS = 512, /* where the right operand stays there whole */
    SMALL_OPERAND = 1 << 22,
    CACHED_ELEMENTS = 24 << 20,
    STREAMED_ROWS = 256,
    STREAMED_COLUMNS = 1024,
    EVEN_REGISTERS = 168,
    WORKING_REGISTERS = 36,
    PLAIN_SUM_REGISTERS = 64, /* past which consumers need the producer's registers */
    PRODUCER_REGISTERS = 40,
    CONSUMER_REGISTERS = 232,
    GATHERER_REGISTERS = 88,
    GATHER_CONSUMER_REGISTERS = 208,
    MAX_JOBS = 1 << 30,
    TYPICAL_MOST = 16384 /* a dynamic size is taken to be no larger than this */
};

static bool add_operand(Context *ctx, const Kernel *kernel, Matmul *m, Scalar scalar, Role outer)
{
    for (int i = 0; i < m->operand_count; i++)
        if (m->operands[i].scalar == scalar && m->operands[i].tile.outer == outer)
            return true;
    MatmulOperand *operand = &m->operands[m->operand_count++];
    operand->scalar = scalar;
    if (tile_describe(ctx, kernel, scalar, outer, ROLE_INNER, &operand->tile))
        return true;
    Scalar load = dtype_is_half(scalar->dtype) && outer == ROLE_ROW
                      ? matrix_gather(ctx, scalar, kernel_var(ctx, kernel, ROLE_INNER))
                      : NULL;
    operand->tile = (Tile){.load = load, .outer = outer, .inner = ROLE_INNER, .cluster = 1};
    operand->is_gathered = m->gathers = true;
    return load && kernel->extents[ROLE_ROW]->max < MAX_JOBS;
}

static bool describe(Context *ctx, const Kernel *kernel, Matmul *m)
{
    m->products = kernel_find(ctx, kernel, SCALAR_PRODUCT);
    const Expr *extents = kernel->extents;
    double most_tiles = (double)extents[ROLE_BATCH]->max * ((double)extents[ROLE_ROW]->max / WGMMA_ROWS + 1) *
                        ((double)extents[ROLE_COLUMN]->max / WGMMA_ROWS + 1);
    if (!m->products.count || m->products.count > MAX_PRODUCTS || extents[ROLE_INNER]->min < 1 ||
        most_tiles > MAX_JOBS)
        return false;
    VEC_EACH (product, m->products)
        if (!add_operand(ctx, kernel, m, (*product)->operands[0], ROLE_ROW) ||
            !add_operand(ctx, kernel, m, (*product)->operands[1], ROLE_COLUMN))
            return false;
    m->epilogue = epilogue_plan(ctx, kernel, m->products);
    return true;
}

/* The epilogue is fast only if its stores run along the columns. */
static void turn_for_stores(Lowering *lowering, Matmul *m)
{
    if (!stores_favour_rows(lowering->ctx, lowering->kernel))
        return;
    const Kernel *transposed = kernel_transposed(lowering->ctx, lowering->kernel);
    Matmul turned = {0};
    if (describe(lowering->ctx, transposed, &turned)) {
        lowering->kernel = transposed;
        *m = turned;
    }
}

static int64_t typical(Expr size)
{
    int64_t capped = size->max < TYPICAL_MOST ? size->max : TYPICAL_MOST;
    return size->min > capped ? size->min : capped > 0 ? capped : 1;
}

static MatmulProblem problem_of(const Lowering *lowering, const Matmul *m)
{
    const Kernel *kernel = lowering->kernel;
    MatmulProblem problem = {.batches = typical(kernel->extents[ROLE_BATCH]),

                             .columns = typical(kernel->extents[ROLE_COLUMN]),
                             .depth = typical(kernel->extents[ROLE_INNER]),
                             .may_split = expr_is_constant(kernel->extents[ROLE_INNER]),
                             .products = m->products.count,
                             .gathers = m->gathers,
                             .staging_bytes = epilogue_shared_bytes(&m->epilogue, 1),
                             .processors = lowering->target.processors};
    for (const MatmulOperand *operand = m->operands; operand < m->operands + m->operand_count; operand++) {
        bool is_left = operand->tile.outer == ROLE_ROW;
        problem.lefts += is_left;
        problem.rights += !is_left;
        problem.has_panel_columns |= !is_left && operand->tile.view.is_transposed;
    }
    VEC_EACH (s, kernel->scalars) {
        bool is_full = ((*s)->roles & ROLE_BIT(ROLE_ROW)) && ((*s)->roles & ROLE_BIT(ROLE_COLUMN));
        problem.epilogue_operations += is_full && (*s)->kind == SCALAR_APPLY;
        problem.epilogue_bytes += is_full && (*s)->kind == SCALAR_LOAD ? dtype_bytes((*s)->dtype) : 0;
    }
    problem.epilogue_loads = problem.epilogue_bytes > 0;
    VEC_EACH (store, kernel->stores)
        problem.epilogue_bytes += dtype_bytes(store->value->dtype) * (m->epilogue.width == 1 ? 2 : 1);
    return problem;
}

TilePlace matmul_place(const Matmul *m, Value job)
{
    Emitter *e = m->e;
    Context *ctx = e->ctx;
    Gen *g = e->g;
    bool is_small =
        e->kernel->extents[ROLE_COLUMN]->max <= SMALL_OPERAND / e->kernel->extents[ROLE_INNER]->max;
    int rows = matmul_tile_rows(&m->shape),
        group = (is_small ? SHORT_GROUP_ROWS : GROUP_ROWS) / (rows * m->shape.pair);
    Value row_jobs = gen_cast(g, emit_index(e, m->row_jobs), LANE_I32),
          column_jobs = gen_cast(g, emit_index(e, m->column_jobs), LANE_I32);
    Value per_batch = gen_mul(g, row_jobs, column_jobs), per_group = gen_opi(g, OP_MUL, column_jobs, group);
    Value in_batch = expr_is(e->kernel->extents[ROLE_BATCH], 1) ? job : gen_op(g, OP_UREM, job, per_batch);
    Value top = gen_opi(g, OP_MUL, gen_op(g, OP_UDIV, in_batch, per_group), group),
          in_group = gen_op(g, OP_UREM, in_batch, per_group);
    Value height =
        m->row_jobs->max <= group ? row_jobs : gen_opi(g, OP_MIN, gen_sub(g, row_jobs, top), group);
    Value row_job = gen_add(g, top, gen_op(g, OP_UREM, in_group, height));
    Value row = gen_mad(g, row_job, m->shape.pair, gen_opi(g, OP_UREM, gpu_block(g), m->shape.pair));

    Expr batch = emit_leaf(e, gen_op(g, OP_UDIV, job, per_batch), e->kernel->extents[ROLE_BATCH]);
    TilePlace place = {.batch = point_at(point_origin(e), ROLE_BATCH, batch, NULL)};
    place.row = expr_scale(ctx, emit_leaf(e, row, expr_scale(ctx, m->row_jobs, m->shape.pair)), rows);
    place.column =
        expr_scale(ctx, emit_leaf(e, gen_op(g, OP_UDIV, in_group, height), m->column_jobs), m->shape.columns);
    return place;
}

static int sum_registers(const Matmul *m)
{
    return m->products.count * m->shape.bands * m->shape.columns / 2;
}

static bool moves_registers(const Matmul *m)
{
    return m->shape.consumers > 1 && sum_registers(m) > PLAIN_SUM_REGISTERS;
}

static int consumer_registers(const Matmul *m)
{
    if (m->shape.consumers > 1 && !moves_registers(m))
        return EVEN_REGISTERS;
    return m->gathers ? GATHER_CONSUMER_REGISTERS : CONSUMER_REGISTERS;
}

/* Whether the few blocks that want a tile want it together, and the matrix is not worth a place in the L2
 * cache. */
static bool is_streamed(const Kernel *kernel, const Tile *tile)
{
    Argument argument = kernel->arguments.items[tile->load->number];
    bool is_left = tile->outer == ROLE_ROW;
    return expr_is(kernel->extents[ROLE_BATCH], 1) &&
           kernel->extents[is_left ? ROLE_COLUMN : ROLE_ROW]->max <=
               (is_left ? STREAMED_COLUMNS : STREAMED_ROWS) &&
           (argument.is_constant || argument.elements->min > CACHED_ELEMENTS);
}

static void allocate(Matmul *m)
{
    Emitter *e = m->e;
    const MatmulShape *shape = &m->shape;
    int warps = shape->consumers * WARPGROUP_WARPS;
    m->ring = (Ring){.stages = shape->stages,
                     .fillers = 1 + (m->gathers ? WARPGROUP : 0),
                     .readers = shape->alternates ? WARPGROUP_WARPS : warps,
                     .cluster = shape->pair};
    for (MatmulOperand *operand = m->operands; operand < m->operands + m->operand_count; operand++) {
        bool is_left = operand->tile.outer == ROLE_ROW;
        operand->tile.lines = is_left ? matmul_tile_rows(shape) : shape->columns;
        operand->tile.depth = PANEL_WIDTH;
        operand->tile.cluster = is_left ? 1 : shape->pair;
        operand->tile.is_streamed = is_streamed(e->kernel, &operand->tile);
        operand->offset = m->ring.stage_bytes;
        m->ring.stage_bytes += tile_shared_bytes(&operand->tile);
        if (!operand->is_gathered)
            tile_map(e, &operand->tile, warps * WARP_SIZE);
    }
    ring_allocate(e, &m->ring);
    epilogue_allocate(e, &m->epilogue, warps, consumer_registers(m) - sum_registers(m) - WORKING_REGISTERS);
    int exchanged = matmul_exchange_bytes(shape, m->products.count);
    m->exchange = gpu_shared(e, exchanged, VECTOR_BYTES);
    if (exchanged)
        m->mailbox = mailbox_open(e, exchanged / VECTOR_BYTES, VECTOR_BYTES);
    rings_start(e, (Ring *[]){&m->ring}, 1);
}

/* Returns the number of clusters. Those that split a tile take just one. */
static Expr deal_jobs(Matmul *m)
{
    Emitter *e = m->e;
    Context *ctx = e->ctx;
    Gen *g = e->g;
    const MatmulShape *shape = &m->shape;
    const Expr *extents = e->kernel->extents;
    m->row_jobs = expr_ceil_div(ctx, extents[ROLE_ROW], expr_int(ctx, matmul_tile_rows(shape) * shape->pair));
    m->column_jobs = expr_ceil_div(ctx, extents[ROLE_COLUMN], expr_int(ctx, shape->columns));
    m->jobs = expr_mul(ctx, extents[ROLE_BATCH], expr_mul(ctx, m->row_jobs, m->column_jobs));
    m->first_job = gen_opi(g, OP_UDIV, gpu_block(g), e->launch->cluster);
    m->job_stride = gen_opi(g, OP_UDIV, gpu_block_count(g), e->launch->cluster);

    Expr steps = expr_ceil_div(ctx, extents[ROLE_INNER], expr_int(ctx, PANEL_WIDTH));
    Value share = emit_index(e, expr_ceil_div(ctx, steps, expr_int(ctx, shape->splits)));
    m->first_step = gen_mul(g, gen_opi(g, OP_UREM, gpu_block(g), shape->splits), share);
    m->steps = expr_is_multiple(steps, shape->splits)
                   ? share
                   : gen_op(g, OP_MIN, share, gen_sub(g, emit_index(e, steps), m->first_step));
    return shape->splits > 1
               ? m->jobs
               : expr_min(ctx, m->jobs, expr_ceil_div(ctx, size_processors(ctx), expr_int(ctx, shape->pair)));
}

static void lower_shape(Lowering *lowering, const void *described, MatmulShape shape, Expr applies)
{
    Matmul m = *(const Matmul *)described;
    Context *ctx = lowering->ctx;
    m.shape = shape;
    Emitter *e = launch_begin(lowering, shape.consumers * WARPGROUP +
                                            (moves_registers(&m) || m.gathers ? WARPGROUP : WARP_SIZE));
    Gen *g = e->g;
    m.e = e;
    e->launch->cluster = shape.pair * shape.splits;
    e->launch->resident_blocks = 1;
    allocate(&m);
    Expr clusters = deal_jobs(&m);
    Value warp = gpu_warp(g);
    GEN_IF (g, gen_opi(g, OP_GE, warp, shape.consumers * WARPGROUP_WARPS)) {
        if (moves_registers(&m))
            gpu_set_registers(g, m.gathers ? GATHERER_REGISTERS : PRODUCER_REGISTERS, false);
        matmul_produce(&m);
        gen_else(g);
        if (moves_registers(&m))
            gpu_set_registers(g, consumer_registers(&m), true);
        matmul_consume(&m, warp);
    }
    launch_end(e, expr_mul(ctx, applies, expr_scale(ctx, clusters, e->launch->cluster)));
}

bool gpu_wgmma_matmul(Lowering *lowering)
{
    Context *ctx = lowering->ctx;
    Matmul m = {0};
    if (!lowering->target.has_wgmma || !describe(ctx, lowering->kernel, &m))
        return false;
    turn_for_stores(lowering, &m);
    matmul_choose(lowering, problem_of(lowering, &m), lower_shape, &m);
    return true;
}
