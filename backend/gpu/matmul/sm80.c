/* The mma.sync GEMM of 16-bit floats and of TF32, for NVIDIA's GPUs without wgmma. It is a multistage
 * pipeline, as CUTLASS's sm80 kernels are.
 *
 *   start to load a k-tile into every stage, wait for the first, and read its first fragments
 *   for each k-tile, for each step of an atom's K:
 *       in the last step: wait for the next k-tile, and start to refill this stage
 *       read the fragments of the next step, by ldmatrix
 *       acc += A * B, of the fragments of this step
 *   add up the slices of K, and run each warp's epilogue
 *
 * So a k-tile has one barrier, and the tensor cores have work at hand when a warp comes out of it. Tiles come
 * by TMA where the target has it, and else by cp.async. A small tile has too few parts for its warps, so
 * groups of them each take a slice of every k-tile (sliced-K). */
#include "backend/emit/reindex.h"
#include "backend/emit/split.h"
#include "backend/gpu/gpu.h"
#include "backend/gpu/matmul/sm80_choice.h"
#include "backend/gpu/tile/loader.h"
#include "backend/gpu/tile/scheduler.h"
#include "backend/gpu/tile/split_k.h"
#include "backend/gpu/tile/warp_epilogue.h"
#include "backend/gpu/vectors.h"

enum {
    GROUP_ROWS = 1024, /* GROUP_M, in rows */
    SHARE_SIDE = 16,   /* the warp epilogue takes multiples of this many rows and columns */
    FEW_ROWS = 256,
    PREFETCHED_BYTES = 256 << 10, /* by a block */
    MOST_REGISTERS = 255,
    KEPT_REGISTERS = 16 /* from the epilogue's early loads */
};

typedef struct {
    Emitter *e;
    GemmOperands in;
    MultistageShape shape;
    Scheduler scheduler;
    Loader loader;
    WarpEpilogue epilogue;
    int shares_down, shares_across; /* into which the groups cut a warp's part, to finish it */
    Expr thread;
    Value group;
    Point origin;
    WorkTile work;
    RegTile acc[MAX_MATMULS];
} Gemm;

/* The words of each source's fragments of one step. */
typedef struct {
    Value of[2 * MAX_MATMULS];
} Fragments;

#define EACH_SOURCE(source, m)                                     \
    for (__typeof__(&(m)->in.sources[0]) source = (m)->in.sources; \
         source < (m)->in.sources + (m)->in.source_count; source++)

static int group_threads(const Gemm *m)
{
    return multistage_warps(&m->shape) / m->shape.groups * MMA_SYNC.threads;
}

/* The loads */

static void load_stage(const Gemm *m, Value number, Value stage, int which)
{
    Value k_tile = gen_add(m->e->g, m->work.first_k, number);
    loader_fill(&m->loader, number, stage,
                origin_at(m->e, m->origin, ROLE_K, k_tile, m->scheduler.sizes[ROLE_K]), which);
}

static void fill_stages(const Gemm *m, int which)
{
    Gen *g = m->e->g;
    GEN_FOR (g, number, gen_int(g, 0), gen_int(g, m->shape.stages), gen_int(g, 1))
        load_stage(m, number, pipeline_stage(g, &m->loader.pipeline, number), which);
}

/* Few blocks want these weights, so each would wait for DRAM at every k-tile. The first of them therefore
 * brings what the stages have no room for into the L2 cache, a cache line for each thread at a time. */
static void prefetch_weights(const Gemm *m, const TileSource *source)
{
    Emitter *e = m->e;
    Context *ctx = e->ctx;
    Gen *g = e->g;
    Role outer = source_outer(source), other = outer == ROLE_ROW ? ROLE_COLUMN : ROLE_ROW;
    int line = g->target.l2_line_bytes / dtype_bytes(source->tile.dtype), lines = source->tile.lines;
    int staged = (int)ceil_div(m->shape.stages * m->scheduler.sizes[ROLE_K], line);
    Expr depth = expr_min(ctx, tile_count(ctx, e->kernel, ROLE_K, line),
                          expr_int(ctx, PREFETCHED_BYTES / (g->target.l2_line_bytes * lines)));
    if (!source_is_constant(e->kernel, source) || source->tile.along != ROLE_K || m->scheduler.ranged ||
        e->kernel->extents[other]->max > FEW_ROWS || depth->max <= staged)
        return;
    Value first = gen_opi(g, OP_ADD, gpu_thread(g), staged * lines),
          end = gen_opi(g, OP_MUL, emit_word(e, depth), lines);
    GEN_IF (g, gen_is_zero(g, emit_index(e, m->origin.at[other]))) {
        GEN_FOR (g, number, first, end, gen_int(g, e->launch->threads)) {
            Value k = number, own = divmod_by(g, &k, lines);
            Point point = tile_point(e, origin_at(e, m->origin, ROLE_K, k, line), outer,
                                     emit_leaf(e, own, expr_int(ctx, lines)), 1);
            emit_prefetch(e, &point, source->scalar, ROLE_BIT(outer) | ROLE_BIT(ROLE_K));
        }
    }
}

/* The mainloop */

static Fragments read_step(const Gemm *m, Value stage, int step)
{
    Gen *g = m->e->g;
    Fragments fragments = {0};
    EACH_SOURCE (source, m) {
        int bytes = dtype_bytes(source->tile.dtype);
        MmaOperand operand = source_operand(g, source, stage);
        if (m->shape.groups > 1)
            operand = mma_operand_moved(g, operand, ROLE_K, m->group, m->shape.slice_bytes / bytes);
        fragments.of[source - m->in.sources] =
            tile_read_fragments(m->e, m->acc, operand, source_outer(source), step * MMA_SYNC.k_bytes / bytes);
    }
    return fragments;
}

/* Waits for the k-tile after this one, and returns its stage. */
static Value advance(const Gemm *m, Value number, Value stage)
{
    Gen *g = m->e->g;
    if (m->shape.stages == 1)
        return stage;
    loader_wait(&m->loader, gen_opi(g, OP_ADD, number, 1), m->shape.stages - 2);
    return pipeline_next_stage(g, &m->loader.pipeline, stage);
}

static void refill(const Gemm *m, Value number, Value stage)
{
    Emitter *e = m->e;
    if (tile_count(e->ctx, e->kernel, ROLE_K, m->scheduler.sizes[ROLE_K])->max > m->shape.stages)
        load_stage(m, gen_opi(e->g, OP_ADD, number, m->shape.stages), stage, LOAD_WEIGHTS | LOAD_INPUTS);
    else /* The waits count on a group of copies for each k-tile. */
        pipeline_commit(e->g, &m->loader.pipeline, NULL);
}

/* The fragments that the last step reads are never used. */
static void mainloop(const Gemm *m)
{
    Gen *g = m->e->g;
    int steps = m->shape.slice_bytes / MMA_SYNC.k_bytes;
    loader_wait(&m->loader, gen_int(g, 0), m->shape.stages - 1);
    Fragments now = read_step(m, m->loader.pipeline.memory, 0);
    Variable current = gen_variable(g, "stage", m->loader.pipeline.memory), first[COUNT_OF(now.of)];
    for (int i = 0; i < m->in.source_count; i++)
        first[i] = gen_variable(g, "fragments", now.of[i]);
    GEN_FOR (g, number, gen_int(g, 0), m->work.k_count, gen_int(g, 1)) {
        Value stage = gen_get(g, current);
        for (int i = 0; i < m->in.source_count; i++)
            now.of[i] = gen_get(g, first[i]);
        for (int step = 1; step <= steps; step++) {
            if (step == steps)
                gen_set(g, current, advance(m, number, stage));
            Fragments next = read_step(m, gen_get(g, current), step % steps);
            if (step == steps)
                refill(m, number, stage);
            for (int i = 0; i < m->in.matmuls.count; i++)
                tile_mma_fragments(m->e, &m->acc[i], m->in.sources->tile.dtype, now.of[m->in.a[i]],
                                   now.of[m->in.b[i]]);
            now = next;
        }
        for (int i = 0; i < m->in.source_count; i++)
            gen_set(g, first[i], now.of[i]);
    }
}

/* The epilogue */

/* A group's share of its warps' parts, as a position among the shares. */
static Position own_share(const Gemm *m)
{
    Mode shares[MAX_MODES] = {{m->shares_across, 0, 1}, {m->shares_down, 1, 0}};
    return modes_at(m->e->ctx, shares, emit_leaf(m->e, m->group, expr_int(m->e->ctx, m->shape.groups)));
}

/* Gives the first point that this warp stores. */
static Point share_origin(const Gemm *m)
{
    Context *ctx = m->e->ctx;
    Expr lanes = expr_int(ctx, MMA_SYNC.threads);
    Position warp =
        modes_at(ctx, m->acc->layout.threads, expr_mul(ctx, expr_div(ctx, m->thread, lanes), lanes));
    Position share = own_share(m);
    Expr row = expr_add(ctx, warp.row, expr_scale(ctx, share.row, m->shape.warp_rows / m->shares_down));
    Expr column =
        expr_add(ctx, warp.column, expr_scale(ctx, share.column, m->shape.warp_columns / m->shares_across));
    Point origin = m->origin;
    origin.at[ROLE_ROW] = expr_add(ctx, origin.at[ROLE_ROW], row);
    origin.at[ROLE_COLUMN] = expr_add(ctx, origin.at[ROLE_COLUMN], column);
    return origin;
}

static int slice_part_bytes(const Gemm *m)
{
    return m->shape.groups > 1 ? m->in.matmuls.count * m->shape.rows * m->shape.columns * WORD_BYTES : 0;
}

/* Every thread leaves its accumulators in shared memory, an atom's at a time, and sums those of its share. */
static void combine_slices(const Gemm *m, RegTile *totals)
{
    Emitter *e = m->e;
    Gen *g = e->g;
    SplitK parts = {e, SPLIT_IN_BLOCK, m->shape.groups, slice_part_bytes(m),
                    .shared = m->loader.pipeline.memory};
    int atom_bytes = group_threads(m) * VECTOR_BYTES, atoms = reg_tile_flat(*m->acc).count;
    Value own = gen_opi(g, OP_MUL, gen_opi(g, OP_UREM, gpu_thread(g), group_threads(m)), VECTOR_BYTES);
    for (int i = 0; i < m->in.matmuls.count; i++) {
        RegTile acc = reg_tile_flat(m->acc[i]);
        for (int atom = 0; atom < atoms; atom++)
            split_k_put(&parts, m->group, (SharedPlace){own, (i * atoms + atom) * atom_bytes, NULL},
                        reg_tile_get(g, &acc, atom));
    }
    split_k_arrive(&parts, NULL, NULL);
    const RegTile *shape = &m->epilogue.shape;
    int across = m->shape.warp_columns / MMA_SYNC.n, share_across = across / m->shares_across;
    Position share = own_share(m);
    Expr first = expr_add(e->ctx, expr_scale(e->ctx, share.row, atoms / m->shares_down),
                          expr_scale(e->ctx, share.column, share_across));
    own = gen_mad(g, emit_word(e, first), atom_bytes, own);
    for (int i = 0; i < m->in.matmuls.count; i++) {
        totals[i] = reg_tile_new(g, shape->layout, shape->thread, ROLE_ROW, ROLE_COLUMN, DTYPE_F32);
        RegTile total = reg_tile_flat(totals[i]);
        for (int number = 0; number < total.count; number++) {
            int atom = number / share_across * across + number % share_across;
            SharedPlace place = {own, (i * atoms + atom) * atom_bytes, NULL};
            reg_tile_set(g, &total, number,
                         split_k_sum(&parts, place, (VectorType){ELEMENT_F32, VECTOR_WORDS}));
        }
    }
}

/* The registers that the epilogue's loads may hold, during the mainloop or after it. */
static int spare_words(const Gemm *m, bool in_mainloop)
{
    int words = m->e->g->target.sm_registers / (m->shape.blocks * m->e->launch->threads);
    return (words < MOST_REGISTERS ? words : MOST_REGISTERS) -
           multistage_registers(&m->shape, &m->in, in_mainloop) - KEPT_REGISTERS;
}

static void finish(Gemm *m, Point origin)
{
    Gen *g = m->e->g;
    RegTile totals[MAX_MATMULS];
    int shares = m->shares_down * m->shares_across;
    if (m->shape.groups > 1)
        combine_slices(m, totals);
    m->epilogue.spare_words = spare_words(m, false);
    GEN_IF (g, shares < m->shape.groups ? gen_opi(g, OP_LT, m->group, shares) : ALWAYS)
        warp_epilogue_run(&m->epilogue, origin, m->shape.groups > 1 ? totals : m->acc);
}

/* The launch */

/* While the kernel before this one still runs, the stages get their weights. */
static void emit_block(Gemm *m)
{
    Emitter *e = m->e;
    Gen *g = e->g;
    int early = g->target.has_pdl && !m->scheduler.ranged ? LOAD_WEIGHTS : 0;
    m->origin = scheduler_origin(&m->scheduler, m->scheduler.first_job);
    if (!early)
        gpu_grid_dependency_wait(e);
    m->work = scheduler_work(&m->scheduler, gen_int(g, 0));
    m->loader.iterations = m->work.k_count;
    if (early) {
        fill_stages(m, early);
        gpu_grid_dependency_wait(e);
    }
    source_resolve(e, m->in.sources, m->in.source_count, m->origin);
    fill_stages(m, (LOAD_WEIGHTS | LOAD_INPUTS) & ~early);
    EACH_SOURCE (source, m)
        prefetch_weights(m, source);
    Point origin = share_origin(m);
    warp_epilogue_preload(&m->epilogue, origin);
    warp_epilogue_prefetch(&m->epilogue, origin);
    GEN_IF (g, gen_opi(g, OP_GT, m->work.k_count, 0))
        mainloop(m);
    loader_drain(&m->loader);
    finish(m, origin);
}

static void allocate_registers(Gemm *m)
{
    Emitter *e = m->e;
    const MultistageShape *shape = &m->shape;
    RegLayout layout = accumulator_layout(&MMA_SYNC, shape->warp_rows / MMA_SYNC.m, shape->warp_columns);
    modes_add(layout.threads, (Mode){shape->columns / shape->warp_columns, 0, shape->warp_columns});
    modes_add(layout.threads, (Mode){shape->rows / shape->warp_rows, shape->warp_rows, 0});
    for (int i = 0; i < m->in.matmuls.count; i++)
        m->acc[i] = reg_tile_new(e->g, layout, m->thread, ROLE_ROW, ROLE_COLUMN, DTYPE_F32);
    int down = shape->warp_rows / SHARE_SIDE, across = shape->warp_columns / SHARE_SIDE;
    m->shares_down = down < shape->groups ? down : shape->groups;
    m->shares_across = across < shape->groups / m->shares_down ? across : shape->groups / m->shares_down;
    ASSERT(down % m->shares_down == 0 && across % m->shares_across == 0);
    m->epilogue.shape = (RegTile){
        accumulator_layout(&MMA_SYNC, down / m->shares_down, shape->warp_columns / m->shares_across),
        emit_leaf(e, gpu_lane(e->g), expr_int(e->ctx, MMA_SYNC.threads)),
        ROLE_ROW,
        ROLE_COLUMN,
        DTYPE_F32,
        m->acc->count / (m->shares_down * m->shares_across),
        NULL};
}

/* After the mainloop, the stages hold the slices' sums and then each warp's staging. */
static void allocate_shared(Gemm *m)
{
    Emitter *e = m->e;
    Gen *g = e->g;
    int stage_bytes = multistage_place(&m->shape, &m->in), parts = m->shape.groups * slice_part_bytes(m);
    int stages = m->shape.stages * stage_bytes,
        after = parts + warp_epilogue_bytes(&m->epilogue, multistage_warps(&m->shape));
    Value memory = gpu_shared(e, stages > after ? stages : after, SWIZZLE_PERIOD);
    warp_epilogue_place(e, &m->epilogue, gen_opi(g, OP_ADD, memory, parts), spare_words(m, true));
    m->loader = loader_start(e, m->in.sources, m->in.source_count, m->shape.stages, stage_bytes, memory);
}

static void lower_shape(Lowering *lowering, Gemm m, MultistageShape shape, Expr serves)
{
    m.shape = shape;
    Emitter *e = m.e = launch_begin(lowering, multistage_warps(&shape) * MMA_SYNC.threads);
    e->launch->resident_blocks = shape.blocks;
    m.scheduler = (Scheduler){e, .grouped = ROLE_ROW, .other = ROLE_COLUMN, .group = GROUP_ROWS / shape.rows,
                              .ranged = kernel_ranged_matmul(lowering->kernel)};
    multistage_sizes(&shape, &m.in, m.scheduler.sizes);
    Expr blocks = scheduler_begin(&m.scheduler);
    m.thread = thread_leaf(e);
    m.group = gen_opi(e->g, OP_UDIV, gpu_thread(e->g), group_threads(&m));
    allocate_registers(&m);
    allocate_shared(&m);
    launch_describe(e, "multistage GEMM, %dx%d tiles, %d stage%s", shape.rows, shape.columns, shape.stages,
                    shape.stages > 1 ? "s" : "");
    if (shape.groups > 1)
        launch_describe(e, "sliced-K by %d", shape.groups);
    if (m.loader.tma_bytes)
        launch_describe(e, "TMA");
    emit_block(&m);
    launch_end(e, expr_mul(lowering->ctx, serves, blocks));
}

/* Returns the number of the operand's source, or -1 if cp.async can't read it. */
static int add_source(const Lowering *lowering, GemmOperands *in, Scalar operand, Role outer)
{
    for (int i = 0; i < in->source_count; i++)
        if (in->sources[i].scalar == operand && source_outer(&in->sources[i]) == outer)
            return i;
    TileSource *source = &in->sources[in->source_count];
    if (operand->dtype != in->matmuls.items[0]->operands[0]->dtype ||
        !source_by_copies(lowering, operand, outer, ROLE_K, source))
        return -1;
    if (dtype_is_half(operand->dtype) || source->tile.along == ROLE_K)
        loader_prefer_tma(lowering, source, outer, ROLE_K);
    return in->source_count++;
}

static bool describe(const Lowering *lowering, Gemm *m)
{
    *m = (Gemm){.in.matmuls = kernel_find(lowering->ctx, lowering->kernel, SCALAR_MATMUL)};
    for (int i = 0; i < m->in.matmuls.count; i++) {
        Scalar matmul = m->in.matmuls.items[i];
        DType dtype = matmul->operands[0]->dtype;
        if (matmul->flag || matmul_is_scaled(matmul))
            return false;
        if (!dtype_is_half(dtype) &&
            !(dtype == DTYPE_F32 && target_allows_tf32(&lowering->target, (MatmulUse)matmul->number)))
            return false;
        m->in.a[i] = add_source(lowering, &m->in, matmul->operands[0], ROLE_ROW);
        m->in.b[i] = add_source(lowering, &m->in, matmul->operands[1], ROLE_COLUMN);
        if (m->in.a[i] < 0 || m->in.b[i] < 0)
            return false;
    }
    m->epilogue = warp_epilogue_plan(lowering->ctx, lowering->kernel, m->in.matmuls);
    return true;
}

/* The epilogue is fast only if its stores run along the columns, so the kernel may compute the transpose. */
bool gpu_sm80_matmul(Lowering *lowering)
{
    const Kernel *kernel = lowering->kernel;
    if (!target_has_mma_sync(&lowering->target) || !kernel->extents[ROLE_K]->max)
        return false;
    if (stores_favour_rows(lowering->ctx, kernel))
        lowering->kernel = kernel_transposed(lowering->ctx, kernel);
    Gemm m;
    if (!describe(lowering, &m)) {
        lowering->kernel = kernel;
        return false;
    }
    MultistageLaunchList launches = multistage_choose(lowering, &m.in);
    VEC_EACH (launch, launches)
        lower_shape(lowering, m, launch->shape, launch->serves);
    return true;
}
