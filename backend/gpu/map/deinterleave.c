/* Pointwise kernels that take apart an array of short structures, as turning a filter from OIHW to OHWI does.
 * A tiled transpose would be nearly empty, so a thread transposes a vector of whole structures in its
 * registers:
 *
 *     load `fields` aligned vectors that follow each other, and so `width` structures
 *     for field in 0 .. fields:  gather that field of each structure;  compute and store a vector
 *
 * The stores are coalesced. The loads of a warp together cover one run, whose sectors meet in the L1 cache.
 */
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

/* In `kernel`, the row counts structures, the column their fields, and the batch arrays of them. */
typedef struct {
    const Kernel *kernel;
    Scalar load;
    int fields, width;
} Structures;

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

bool gpu_deinterleave(Lowering *lowering)
{
    Context *ctx = lowering->ctx;
    Structures s;
    if (!find_structures(ctx, lowering->kernel, &s))
        return false;
    const Kernel *kernel = lowering->kernel = s.kernel;
    Expr per_array = expr_div(ctx, kernel->extents[ROLE_ROW], expr_int(ctx, s.width));
    Expr count = expr_mul(ctx, kernel->extents[ROLE_BATCH], per_array),
         blocks = expr_ceil_div(ctx, count, expr_int(ctx, THREADS));
    Emitter *e = launch_begin(lowering, THREADS);
    launch_describe(e, "deinterleaves %d fields in registers", s.fields);
    Expr first_thread = expr_scale(ctx, emit_leaf(e, gpu_block(e->g), blocks), THREADS);
    Expr thread = expr_add(ctx, first_thread, emit_leaf(e, gpu_thread(e->g), expr_int(ctx, THREADS)));
    Point first = point_origin(e), points[MAX_FIELDS];
    first.guard = emit_condition(e, expr_less(ctx, thread, count));
    first.at[ROLE_BATCH] = expr_div(ctx, thread, per_array);
    first.at[ROLE_ROW] = expr_scale(ctx, expr_mod(ctx, thread, per_array), s.width);
    bool is_constant = kernel->arguments.items[s.load->number].is_constant;
    Value vectors[MAX_FIELDS];
    if (is_constant)
        load_structures(e, &s, first, vectors);
    gpu_grid_dependency_wait(e);
    if (!is_constant)
        load_structures(e, &s, first, vectors);
    for (int field = 0; field < s.fields; field++) {
        Point line = point_at(first, ROLE_COLUMN, expr_int(ctx, field), NULL);
        points[field] = point_along(e, line, ROLE_ROW, first.at[ROLE_ROW], s.width, NULL);
        emit_define(e, &points[field], s.load, gather_field(e->g, &s, vectors, field));
    }
    emit_stores(e, points, s.fields, STORES_BY_POINT);
    launch_end(e, blocks);
    return true;
}
