/* Pointwise kernels that take apart an array of short structures, as turning a filter from OIHW to OHWI does.
 * A tiled transpose would be nearly empty, so a thread transposes a vector of whole structures in its
 * registers:
 *
 *     the block loads its structures as aligned vectors in their order, and writes them to shared memory
 *     each thread reads `fields` vectors that follow each other, and so `width` structures
 *     for field in 0 .. fields:  gather that field of each structure;  compute and store a vector
 *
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

typedef struct {
    Expr first, thread; /* the number in its part of the block's first thread, and a thread's in the block */
    Value shared;
} Block;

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

/* Gives the first structure of the thread of that number in its part, as a point of one element. */
static Point first_structure(Emitter *e, const Structures *s, Expr thread)
{
    Context *ctx = e->ctx;
    Point first = point_origin(e);
    first.guard = emit_condition(e, expr_less(ctx, thread, count_threads(ctx, s)));
    first.at[ROLE_BATCH] = expr_div(ctx, thread, vectors_in_array(ctx, s));
    first.at[ROLE_ROW] = expr_scale(ctx, expr_mod(ctx, thread, vectors_in_array(ctx, s)), s->width);
    return first;
}

static int vector_bytes(const Structures *s)
{
    return s->width * dtype_bytes(s->load->dtype);
}

static Value load_vector(Emitter *e, const Structures *s, Expr thread, Expr number)
{
    Point run = point_along(e, first_structure(e, s, thread), ROLE_COLUMN,
                            expr_scale(e->ctx, number, s->width), s->width, NULL);
    Place place = emit_place(e, &run, s->load->index, s->load->mask, s->load->roles);
    return memory_load(e->g, launch_argument(e, s->load->number), place);
}

/* The block loads its vectors in their order, and each thread then takes its own from shared memory. */
static void load_structures(Emitter *e, const Structures *s, const Block *block, Value *vectors)
{
    Context *ctx = e->ctx;
    Gen *g = e->g;
    Expr fields = expr_int(ctx, s->fields);
    for (int i = 0; i < s->fields; i++) {
        Expr number = expr_offset(ctx, block->thread, i * THREADS);
        vectors[i] = load_vector(e, s, expr_add(ctx, block->first, expr_div(ctx, number, fields)),
                                 expr_mod(ctx, number, fields));
    }
    int bytes = vector_bytes(s);
    Value thread = gpu_thread(g), slot = gen_mad(g, thread, bytes, block->shared);
    for (int i = 0; i < s->fields; i++)
        gpu_shared_store(g, slot, i * THREADS * bytes, vectors[i]);
    gpu_sync(e);
    Value own = gen_mad(g, thread, s->fields * bytes, block->shared);
    for (int i = 0; i < s->fields; i++)
        vectors[i] = gpu_shared_load(g, type_of(vectors[i]), own, i * bytes);
}

static void emit_part(Emitter *e, const Structures *s, const Block *block)
{
    Context *ctx = e->ctx;
    e->kernel = s->kernel;
    Value vectors[MAX_FIELDS];
    load_structures(e, s, block, vectors);
    Point first = first_structure(e, s, expr_add(ctx, block->first, block->thread)), points[MAX_FIELDS];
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
    int bytes = 0;
    for (const Structures *s = parts; s < parts + count; s++) {
        threads = expr_max(ctx, threads, count_threads(ctx, s));
        bytes = s->fields * vector_bytes(s) > bytes ? s->fields * vector_bytes(s) : bytes;
    }
    if (THREADS * bytes > shared_room(&lowering->target, THREADS))
        return false;
    Expr blocks = expr_ceil_div(ctx, threads, expr_int(ctx, THREADS));
    Emitter *e = launch_begin(lowering, THREADS);
    Gen *g = e->g;
    launch_describe(e, "deinterleave, %d fields", parts->fields);
    Value block = gpu_block(g), part = gen_opi(g, OP_UREM, block, count);
    Block own = {.first = expr_scale(ctx, emit_leaf(e, gen_opi(g, OP_UDIV, block, count), blocks), THREADS)};
    own.thread = emit_leaf(e, gpu_thread(g), expr_int(ctx, THREADS));
    own.shared = gpu_shared(e, THREADS * bytes, VECTOR_BYTES);
    gpu_grid_dependency_wait(e);
    for (int i = 0; i < count; i++)
        GEN_IF (g, gen_opi(g, OP_EQ, part, i))
            emit_part(e, &parts[i], &own);
    launch_end(e, expr_scale(ctx, blocks, count));
    return true;
}
