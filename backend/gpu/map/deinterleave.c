/* Pointwise kernels that take apart an array of short structures, as turning a filter from OIHW to OHWI does.
 * A tiled transpose would be nearly empty, so a thread transposes a vector of whole structures in its
 * registers:
 *
 *     load `fields` aligned vectors that follow each other, and so `width` structures
 *     for field in 0 .. fields:  gather that field of each structure;  compute and store a vector
 *
 * The stores are coalesced. The loads of a warp together cover one run, whose sectors meet in the L1 cache.
 * Where horizontal fusion has joined several such copies, each has blocks of its own. */
#include "backend/gpu/map/deinterleave.h"

#include "backend/emit/emit.h"
#include "backend/emit/reindex.h"
#include "backend/gpu/intrinsics.h"
#include "backend/gpu/vectors.h"

enum {
    THREADS = 128,
    MAX_FIELDS = 27,
    MAX_BYTES = MAX_FIELDS * VECTOR_BYTES, /* that a thread holds */
    MAX_WORK = 2048                        /* scalars times a thread's elements */
};

/* `kernel` has one store. Its row counts structures, its column their fields, and its batch arrays of them.
 */
typedef struct {
    const Kernel *kernel;
    Scalar load;
    int fields, width;
} Structures;

static const Kernel *with_one_store(Context *ctx, const Kernel *kernel, Store *store)
{
    Kernel *part = arena_copy(&ctx->arena, kernel, sizeof *kernel);
    part->stores.items = store;
    part->stores.count = part->stores.capacity = 1;
    ScalarWalk walk = {.ctx = ctx};
    walk_scalar(&walk, store->value);
    walk_index(&walk, store->index);
    walk_index(&walk, store->mask);
    part->scalars = walk.found;
    return part;
}

/* Gives NULL unless the kernel has just one large load. */
static Scalar only_large_load(Context *ctx, const Kernel *kernel)
{
    Scalar load = NULL;
    TrafficList accesses = main_traffic(ctx, kernel);
    VEC_EACH (access, accesses) {
        if (access->load && load)
            return NULL;
        load = access->load ? access->load : load;
    }
    return load && expr_is(load->mask, 1) && !load->index->has_value ? load : NULL;
}

static const Kernel *with_fields(Context *ctx, const Kernel *kernel, Expr fields)
{
    Kernel split = *kernel;
    split.extents[ROLE_COLUMN] = fields;
    split.extents[ROLE_BATCH] = expr_div(ctx, kernel->extents[ROLE_BATCH], fields);
    Expr first = expr_mul(ctx, kernel_var(ctx, &split, ROLE_BATCH), fields);
    return kernel_reindex(ctx, kernel, split.extents, ROLE_BATCH,
                          expr_add(ctx, first, kernel_var(ctx, &split, ROLE_COLUMN)));
}

static bool find_structures(Context *ctx, const Kernel *kernel, Structures *s)
{
    kernel = kernel_split(ctx, kernel, ROLE_ROW, ROLE_BATCH, 2);
    Scalar load = only_large_load(ctx, kernel);
    Expr fields = load ? expr_stride(ctx, load->index, kernel_var(ctx, kernel, ROLE_ROW)) : NULL;
    if (!fields || !expr_is_constant(fields) || fields->constant < 2 || fields->constant > MAX_FIELDS ||
        !expr_is_multiple(kernel->extents[ROLE_BATCH], fields->constant))
        return false;
    kernel = with_fields(ctx, kernel, fields);
    *s = (Structures){kernel, only_large_load(ctx, kernel), (int)fields->constant,
                      aligned_width(ctx, kernel, main_traffic(ctx, kernel), ROLE_ROW)};
    if (!s->load || s->width < 2 || s->fields * s->width * dtype_bytes(s->load->dtype) > MAX_BYTES)
        return false;
    Expr start, inner = expr_split(ctx, s->load->index, ROLE_BIT(ROLE_ROW) | ROLE_BIT(ROLE_COLUMN), &start);
    return inner == expr_add(ctx, expr_mul(ctx, kernel_var(ctx, kernel, ROLE_ROW), fields),
                             kernel_var(ctx, kernel, ROLE_COLUMN)) &&
           expr_is_multiple(start, s->width) && expr_is_multiple(kernel->extents[ROLE_ROW], s->width) &&
           s->fields * s->width * kernel->scalars.count <= MAX_WORK;
}

/* Gives a part for each store, or NULL. The parts need no order, since what is read in another order than it
 * is written is never overwritten in place. */
static Structures *find_parts(const Lowering *lowering)
{
    Context *ctx = lowering->ctx;
    const Kernel *kernel = lowering->kernel;
    if (!kernel->stores.count || kernel->checks.count)
        return NULL;
    Structures *parts = NEW_ARRAY(&ctx->arena, Structures, kernel->stores.count);
    for (int i = 0; i < kernel->stores.count; i++)
        if (!find_structures(ctx, with_one_store(ctx, kernel, &kernel->stores.items[i]), &parts[i]))
            return NULL;
    return parts;
}

/* `first` is the thread's first structure, as a point of one element. */
static void load_structures(Emitter *e, const Structures *s, Point first, Value *vectors)
{
    Context *ctx = e->ctx;
    for (int i = 0; i < s->fields; i++) {
        Point run = point_along(e, first, ROLE_COLUMN, expr_int(ctx, i * s->width), s->width, NULL);
        Place place = emit_place(e, &run, s->load->index, s->load->mask, s->load->roles);
        vectors[i] = memory_load(e->g, launch_argument(e, s->load->number), place);
    }
}

static Value gather_field(Gen *g, const Structures *s, const Value *vectors, int field)
{
    Value elements[VECTOR_BYTES];
    for (int i = 0, at = field; i < s->width; i++, at += s->fields)
        elements[i] = gen_element(g, vectors[at / s->width], at % s->width);
    return gen_cast(g, gen_join(g, elements, s->width), element_for(s->load->dtype));
}

static Expr vectors_in_array(Context *ctx, const Structures *s)
{
    return expr_div(ctx, s->kernel->extents[ROLE_ROW], expr_int(ctx, s->width));
}

static Expr count_threads(Context *ctx, const Structures *s)
{
    return expr_mul(ctx, s->kernel->extents[ROLE_BATCH], vectors_in_array(ctx, s));
}

static void emit_part(Emitter *e, const Structures *s, Expr thread)
{
    Context *ctx = e->ctx;
    e->kernel = s->kernel;
    Point first = point_origin(e), points[MAX_FIELDS];
    first.guard = emit_condition(e, expr_less(ctx, thread, count_threads(ctx, s)));
    first.at[ROLE_BATCH] = expr_div(ctx, thread, vectors_in_array(ctx, s));
    first.at[ROLE_ROW] = expr_scale(ctx, expr_mod(ctx, thread, vectors_in_array(ctx, s)), s->width);
    bool is_constant = s->kernel->arguments.items[s->load->number].is_constant;
    Value vectors[MAX_FIELDS];
    if (is_constant)
        load_structures(e, s, first, vectors);
    gpu_grid_dependency_wait(e);
    if (!is_constant)
        load_structures(e, s, first, vectors);
    for (int field = 0; field < s->fields; field++) {
        Point line = point_at(first, ROLE_COLUMN, expr_int(ctx, field), NULL);
        points[field] = point_along(e, line, ROLE_ROW, first.at[ROLE_ROW], s->width, NULL);
        emit_define(e, &points[field], s->load, gather_field(e->g, s, vectors, field));
    }
    emit_stores(e, points, s->fields, STORES_BY_POINT);
}

bool gpu_deinterleave(Lowering *lowering)
{
    Context *ctx = lowering->ctx;
    const Structures *parts = find_parts(lowering);
    if (!parts)
        return false;
    int count = lowering->kernel->stores.count;
    Expr threads = count_threads(ctx, parts);
    for (int i = 1; i < count; i++)
        threads = expr_max(ctx, threads, count_threads(ctx, &parts[i]));
    Expr blocks = expr_ceil_div(ctx, threads, expr_int(ctx, THREADS));
    Emitter *e = launch_begin(lowering, THREADS);
    Gen *g = e->g;
    launch_describe(e, "deinterleaves %d fields in registers", parts->fields);
    Value block = gpu_block(g), part = gen_opi(g, OP_UREM, block, count);
    Expr first = expr_scale(ctx, emit_leaf(e, gen_opi(g, OP_UDIV, block, count), blocks), THREADS);
    Expr thread = expr_add(ctx, first, emit_leaf(e, gpu_thread(g), expr_int(ctx, THREADS)));
    for (int i = 0; i < count; i++)
        GEN_IF (g, gen_opi(g, OP_EQ, part, i))
            emit_part(e, &parts[i], thread);
    launch_end(e, expr_scale(ctx, blocks, count));
    return true;
}
