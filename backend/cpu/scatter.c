/* Scatters on the CPU. Updates that meet are made by one block, in order, so no result depends on the number
 * of threads. The index decides how the blocks share the work:
 *
 *     slices    index = start * rows + row, as in index_add:  a block looks at the start of every batch, and
 *               makes the updates to the slices that it owns
 *     batches   each batch stays within its own part of the tensor:  a block takes some batches
 *     rows      index % rows = row:  a block takes some rows of every batch
 *     pages     any index:  a block looks at every index, in vectors, and makes the updates to the pages that
 * it owns
 *
 * The last takes a tensor that the caches can't hold. In a smaller one, to look at an update costs about as
 * much as to make it, so that has one block. */
#include "backend/cpu/cpu.h"
#include "backend/cpu/loops.h"

/* A shorter stretch of updates is not worth a branch, and shares cache lines with other threads. */
enum { LEAST_STRETCH = 32 };

enum { PAGE_ELEMENTS = 1024, LEAST_PAGED_BYTES = 1 << 19, BATCH_UPDATES = 64 /* a bit each */ };

/* The fractional part of the golden ratio, in 32 bits, spreads starts of any stride over the owners. */
static const int64_t GOLDEN_RATIO = 0x9E3779B1;
enum { HASH_BITS = 32 };

static bool batches_stay_apart(Context *ctx, const Kernel *kernel)
{
    const Store *store = kernel->stores.items;
    Expr part =
        expr_exact_div(ctx, kernel->arguments.items[store->argument].elements, kernel->extents[ROLE_BATCH]);
    if (!part || kernel->extents[ROLE_BATCH]->max <= 1)
        return false;
    Expr within = expr_sub(ctx, store->index, expr_mul(ctx, kernel_var(ctx, kernel, ROLE_BATCH), part));
    return expr_proves_less_equal(ctx, expr_int(ctx, 0), within) &&
           expr_proves_less_equal(ctx, expr_offset(ctx, within, 1), part);
}

/* Gives the `start` of index = start * rows + row, or NULL. */
static Expr start_of_rows(Context *ctx, const Kernel *kernel)
{
    Expr rest = expr_sub(ctx, kernel->stores.items->index, kernel_var(ctx, kernel, ROLE_ROW));
    return kernel->extents[ROLE_ROW]->max > 1 ? expr_exact_div(ctx, rest, kernel->extents[ROLE_ROW]) : NULL;
}

/* Whether the block owns the slice, or the page, whose number has this index. */
static Value owns(Emitter *e, const Point *point, Expr number, Expr owners)
{
    Gen *g = e->g;
    Value slice = gen_cast(g, emit_index(e, emit_substitute(e, point, number)), ELEMENT_I64);
    Value hash = gen_opi(g, OP_AND, gen_opi(g, OP_MUL, slice, GOLDEN_RATIO), UINT32_MAX);
    Value owner = gen_opi(g, OP_USHR, gen_mul(g, hash, launch_size(e, owners)), HASH_BITS);
    return gen_op(g, OP_EQ, owner, gen_host_block(g));
}

/* Gives a bit for each update of a range that the block owns. */
static Value find_owned(Emitter *e, Point batch, Range rows, Expr owners)
{
    Gen *g = e->g;
    int width = vector_width(e->lowering, ROLE_ROW, 1);
    Expr page = expr_div(e->ctx, e->kernel->stores.items->index, expr_int(e->ctx, PAGE_ELEMENTS));
    Value none = gen_zero(g, (VectorType){ELEMENT_I64, width}), one = gen_integer(g, ELEMENT_I64, 1);
    Variable bits = gen_variable(g, "owned", none);
    WALK (e, row, batch, ROLE_ROW, rows, width) {
        Value is_owned = gen_both(g, row.point.inside[ROLE_ROW], owns(e, &row.point, page, owners));
        Value first = gen_sub(g, row.position, rows.first),
              number = gen_add(g, gen_iota(g, ELEMENT_I64, width), first);
        Value found = gen_select(g, is_owned, gen_op(g, OP_SHL, one, number), none);
        gen_set(g, bits, gen_op(g, OP_OR, gen_get(g, bits), found));
    }
    return emit_fold_vector(g, PRIM_ADD, DTYPE_I64, gen_get(g, bits));
}

/* A loop over the bits takes one unforeseen branch where a test of each update would take many. */
static void scatter_by_pages(Lowering *lowering, Expr threads, Expr serves)
{
    Emitter *e = launch_begin(lowering, 1);
    Gen *g = e->g;
    launch_describe(e, "scatter, shared by pages");
    Range rows = range_whole(e, ROLE_ROW);
    WALK (e, batch, point_origin(e), ROLE_BATCH, range_whole(e, ROLE_BATCH), 1) {
        GEN_FOR (g, first, rows.first, rows.end, gen_integer(g, ELEMENT_I64, BATCH_UPDATES)) {
            Range some = range_part(g, first, BATCH_UPDATES, rows.end);
            Variable left = gen_variable(g, "left", find_owned(e, batch.point, some, threads));
            GEN_WHILE (g, gen_opi(g, OP_NE, gen_get(g, left), 0)) {
                Value bits = gen_get(g, left);
                Value next = gen_intrinsic(g, "llvm.cttz", VALUES(bits, gen_integer(g, ELEMENT_I1, 1)));
                gen_set(g, left, gen_op(g, OP_AND, bits, gen_opi(g, OP_SUB, bits, 1)));
                Expr row = emit_leaf(e, gen_add(g, first, next), e->kernel->extents[ROLE_ROW]);
                Point point = point_at(batch.point, ROLE_ROW, row, NULL);
                emit_stores(e, &point, 1, STORES_BY_POINT);
            }
        }
    }
    launch_end(e, expr_mul(e->ctx, serves, threads));
}

/* Gives the condition under which threads share the pages. */
static Expr is_worth_pages(Context *ctx, const Kernel *kernel, Expr threads)
{
    Argument target = kernel->arguments.items[kernel->stores.items->argument];
    Expr least = expr_int(ctx, LEAST_PAGED_BYTES / dtype_bytes(target.dtype));
    if (kernel->extents[ROLE_ROW]->max < BATCH_UPDATES)
        return expr_int(ctx, 0);
    return expr_mul(ctx, expr_less(ctx, expr_int(ctx, 1), threads),
                    expr_less_equal(ctx, least, target.elements));
}

void cpu_scatter(Lowering *lowering)
{
    Context *ctx = lowering->ctx;
    const Kernel *kernel = lowering->kernel;
    ASSERT(kernel->stores.count == 1);
    Expr length = kernel->extents[ROLE_ROW], start = start_of_rows(ctx, kernel);
    Expr points = expr_mul(ctx, kernel->extents[ROLE_BATCH], length);
    Expr threads = expr_min(ctx, size_sm_count(ctx), expr_ceil_div(ctx, points, expr_int(ctx, BLOCK_POINTS)));
    threads = expr_max(ctx, threads, expr_int(ctx, 1));
    bool is_long = start && length->max >= LEAST_STRETCH;
    bool by_slices = is_long && !(start->vars & ROLE_BIT(ROLE_ROW));
    Expr by_pages =
        is_long || batches_stay_apart(ctx, kernel) ? expr_int(ctx, 0) : is_worth_pages(ctx, kernel, threads);
    if (!expr_is(by_pages, 0))
        scatter_by_pages(lowering, threads, by_pages);

    Emitter *e = launch_begin(lowering, 1);
    Grid grid = grid_begin(e);
    Range batches = range_whole(e, ROLE_BATCH), rows = range_whole(e, ROLE_ROW);
    if (by_slices) {
        grid.blocks = threads;
    } else if (batches_stay_apart(ctx, kernel)) {
        batches = grid_cut(e, &grid, ROLE_BATCH, items_per_block(ctx, length, 1));
    } else if (is_long) {
        Expr stretches = expr_ceil_div(ctx, length, expr_scale(ctx, threads, LEAST_STRETCH));
        rows = grid_cut(e, &grid, ROLE_ROW,
                        expr_scale(ctx, expr_max(ctx, stretches, expr_int(ctx, 1)), LEAST_STRETCH));
    }
    /* Within a slice, updates are neighbours that never meet, and so can be made in vectors. */
    int width = start && !(start->vars & ROLE_BIT(ROLE_ROW)) ? vector_width(lowering, ROLE_ROW, 1) : 1;
    WALK (e, outer, point_origin(e), ROLE_BATCH, batches, 1)
        GEN_IF (e->g, by_slices ? owns(e, &outer.point, start, threads) : ALWAYS)
            WALK (e, inner, outer.point, ROLE_ROW, rows, width)
                emit_stores(e, &inner.point, 1, STORES_BY_POINT);
    launch_end(e, expr_mul(ctx, expr_not(ctx, by_pages), grid.blocks));
}
