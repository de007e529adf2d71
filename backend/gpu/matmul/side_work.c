/* Few threads must keep many bytes in flight, and have few registers. So the L2 cache fetches far ahead:
 *
 *     for each of this thread's rounds, which are dealt out over the grid:
 *         prefetch the vectors of a later round;  load, compute and store this one's */
#include "backend/gpu/matmul/side_work.h"

#include "backend/emit/reindex.h"
#include "backend/gpu/intrinsics.h"
#include "backend/gpu/vectors.h"

enum {
    CAST_REGISTERS = 24,
    FEW_REGISTERS = 40,
    MANY_REGISTERS = 88,
    ROOMY_ACCUMULATORS = 128, /* up to which the consumers can spare that many */
    WORKING_REGISTERS = 16,
    VECTOR_REGISTERS = 6, /* for each vector in flight, with its address */
    MOST_STEPS = 4,
    ROUNDS_AHEAD = 2
};

static bool is_side_store(const Store *store)
{
    return expr_uses(store->index, ROLE_KEY);
}

bool kernel_has_side_work(const Kernel *kernel)
{
    VEC_EACH (store, kernel->stores)
        if (kernel->kind == KERNEL_MATMUL && is_side_store(store))
            return true;
    return false;
}

static Kernel *part_of(Context *ctx, const Kernel *whole, bool is_side)
{
    Kernel *part = arena_copy(&ctx->arena, whole, sizeof *whole);
    part->stores = (__typeof__(part->stores)){0};
    VEC_EACH (store, whole->stores)
        if (is_side_store(store) == is_side)
            VEC_PUSH(&ctx->arena, part->stores, *store);
    return part;
}

const Kernel *lowering_take_side_work(Lowering *lowering)
{
    Context *ctx = lowering->ctx;
    const Kernel *whole = lowering->kernel;
    if (!kernel_has_side_work(whole))
        return NULL;
    Expr extents[ROLE_COUNT], elements = whole->extents[ROLE_KEY];
    for (int role = 0; role < ROLE_COUNT; role++)
        extents[role] = role == ROLE_KEY ? expr_int(ctx, 1) : whole->extents[role];
    lowering->kernel = kernel_reindex(ctx, part_of(ctx, whole, false), extents, ROLE_KEY, expr_int(ctx, 0));
    for (int role = 0; role < ROLE_COUNT; role++)
        extents[role] = role == ROLE_ROW ? elements : expr_int(ctx, 1);
    Kernel *work = part_of(ctx, whole, true);
    work->kind = KERNEL_POINTWISE;
    return kernel_reindex(ctx, work, extents, ROLE_KEY, expr_var(ctx, ROLE_ROW, elements));
}

static int count_loads(const Kernel *work)
{
    int count = 0;
    VEC_EACH (s, work->scalars)
        count += (*s)->kind == SCALAR_LOAD && (*s)->roles;
    return count;
}

static bool only_converts(const Kernel *work)
{
    VEC_EACH (s, work->scalars)
        if ((*s)->kind == SCALAR_APPLY && (*s)->prim != PRIM_CONVERT)
            return false;
    return true;
}

int side_work_registers(const Kernel *work, int accumulators)
{
    if (count_loads(work) == 1 && only_converts(work))
        return CAST_REGISTERS;
    return only_converts(work) || accumulators > ROOMY_ACCUMULATORS ? FEW_REGISTERS : MANY_REGISTERS;
}

static Point vector_point(Emitter *e, Expr vector, int width)
{
    Expr vectors = expr_int(e->ctx, e->kernel->extents[ROLE_ROW]->constant / width);
    Value inside = emit_condition(e, expr_less(e->ctx, vector, vectors));
    return point_along(e, point_origin(e), ROLE_ROW, expr_scale(e->ctx, vector, width), width, inside);
}

/* A thread asks for one cache line of each load. */
static void prefetch_vectors(Emitter *e, Expr first, int count, int width, Expr thread)
{
    Context *ctx = e->ctx;
    Expr own = expr_scale(ctx, thread, e->g->target.l2_line_bytes / VECTOR_BYTES);
    Point point = vector_point(e, expr_add(ctx, first, own), width);
    GEN_IF (e->g, emit_condition(e, expr_less(ctx, own, expr_int(ctx, count))))
        VEC_EACH (s, e->kernel->scalars)
            if ((*s)->kind == SCALAR_LOAD)
                emit_prefetch(e, &point, *s, ROLE_BIT(ROLE_ROW));
}

static void run_rounds(Emitter *e, int registers, Expr thread)
{
    Context *ctx = e->ctx;
    Gen *g = e->g;
    const Kernel *work = e->kernel;
    int width = VECTOR_BYTES, threads = (int)thread->max + 1;
    VEC_EACH (s, work->scalars)
        while ((*s)->roles && width * dtype_bytes((*s)->dtype) > VECTOR_BYTES)
            width /= 2;
    int steps = registers == CAST_REGISTERS
                    ? 2
                    : (registers - WORKING_REGISTERS) / VECTOR_REGISTERS / count_loads(work);
    steps = steps < 1 ? 1 : steps > MOST_STEPS ? MOST_STEPS : steps;
    int64_t rounds = ceil_div(work->extents[ROLE_ROW]->constant, (int64_t)width * steps * threads);
    Value blocks = gpu_block_count(g);
    GEN_FOR (g, counter, gpu_block(g), gen_int(g, (int)rounds), blocks) {
        /* Else LLVM gives each address an induction variable. */
        Value round = gpu_pin(g, counter);
        Value later = gen_opi(g, OP_MIN, gen_mad(g, blocks, ROUNDS_AHEAD, round), rounds - 1);
        prefetch_vectors(e, expr_scale(ctx, emit_leaf(e, later, expr_int(ctx, rounds)), steps * threads),
                         steps * threads, width, thread);
        Expr first = expr_scale(ctx, emit_leaf(e, round, expr_int(ctx, rounds)), steps * threads);
        Point points[MOST_STEPS];
        for (int step = 0; step < steps; step++)
            points[step] =
                vector_point(e, expr_offset(ctx, expr_add(ctx, first, thread), step * threads), width);
        VEC_EACH (store, work->stores)
            emit_loads(e, points, steps, store->value, false);
        emit_stores(e, points, steps, STORES_BY_POINT);
    }
}

void side_work_run(Emitter *e, const Kernel *work, int registers, Expr thread)
{
    const Kernel *own = e->kernel;
    gpu_grid_dependency_wait(e);
    e->kernel = work;
    run_rounds(e, registers, thread);
    e->kernel = own;
}
