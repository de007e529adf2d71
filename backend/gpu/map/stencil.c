/* Reductions over sliding windows, such as pooling and convolution in narrow groups, with register tiling. A
 * row is a result and a column is a tap of its window. Each thread keeps one patch of results in registers:
 *
 *     for each element that the patch's windows cover, in the order of memory:
 *         load it once;  for each (point, tap) that reads it:  total[point] = combine(total[point], term)
 *     store the totals
 *
 * A patch spans one or two axes of the image, and each of its points is a vector along the innermost axis.
 * Threads share nothing. The first half of this file picks the patch by a count of instructions. */
#include <math.h>
#include <stdlib.h>

#include "backend/emit/emit.h"
#include "backend/gpu/gpu.h"
#include "backend/gpu/intrinsics.h"
#include "backend/gpu/vectors.h"

enum {
    THREADS = 128,
    MAX_STENCIL_AXES = 8,
    MAX_PATCH_TOTALS = 32, /* points times their width, held in registers */
    MAX_TAPS = 256,
    MAX_DILATION = 4,
    MAX_REPEATS = 8,
    LEAST_REUSE = 3,
    MAX_TERMS = 1600,   /* of a thread, all unrolled */
    BUSY_THREADS = 256, /* for each SM */
    LOAD_COST = 4,      /* in instructions, with its condition */
    MAX_TERM_SCALARS = 16
};

/* The row role stands for several axes. The first is the innermost, and counts vectors. */
typedef struct {
    Expr size;
    int64_t stride; /* in rows */
    int repeats;    /* the patch's size along it */
} StencilAxis;

typedef struct {
    Scalar reduce;
    Scalar window;    /* the load that slides */
    ScalarList loads; /* all that the reduction makes */
    int taps;
    StencilAxis axes[MAX_STENCIL_AXES];
    int axis_count;
    int width, points;
} Stencil;

typedef struct {
    Expr var;
    int64_t strides[MAX_STENCIL_AXES];
    int count;
} Boundaries;

/* Counts the rows that pass while `part` grows by 1. Gives 0 unless `part` divides up the row variable. */
static int64_t rows_a_step(Expr var, Expr part)
{
    if (part == var)
        return 1;
    if ((part->kind != EXPR_DIV && part->kind != EXPR_MOD) || !expr_is_constant(part->b))
        return 0;
    return rows_a_step(var, part->a) * (part->kind == EXPR_DIV ? part->b->constant : 1);
}

/* Notes the axis that a quotient or a remainder shows. Each stride stays a multiple of the one before. */
static void note_boundary(void *data, Expr part)
{
    Boundaries *found = data;
    if (part == found->var || !rows_a_step(found->var, part) || found->count == MAX_STENCIL_AXES)
        return;
    int64_t stride = rows_a_step(found->var, part->a) * part->b->constant;
    int place = 0;
    for (int i = 0; i < found->count; i++) {
        int64_t other = found->strides[i];
        if (other == stride || (other < stride ? stride % other : other % stride))
            return;
        place += other < stride;
    }
    if (!expr_is_multiple(found->var->a, stride) || stride >= found->var->a->max)
        return;
    for (int i = found->count++; i > place; i--)
        found->strides[i] = found->strides[i - 1];
    found->strides[place] = stride;
}

static void find_axes(Context *ctx, const Kernel *kernel, Stencil *s)
{
    Boundaries found = {kernel_var(ctx, kernel, ROLE_ROW), {1}, 1};
    VEC_EACH (load, s->loads) {
        expr_visit((*load)->mask, note_boundary, &found);
        expr_visit((*load)->index, note_boundary, &found);
    }
    s->axis_count = found.count;
    for (int i = 0; i < found.count; i++) {
        Expr end = i + 1 < found.count ? expr_int(ctx, found.strides[i + 1]) : kernel->extents[ROLE_ROW];
        s->axes[i] = (StencilAxis){expr_div(ctx, end, expr_int(ctx, found.strides[i])), found.strides[i], 1};
    }
}

static int64_t value_of_leaf(void *data, Expr leaf)
{
    return leaf->kind == EXPR_VAR ? ((const int64_t *)data)[leaf->constant] : leaf->max;
}

static int64_t element_at(Scalar load, int64_t row, int tap)
{
    int64_t at[ROLE_COUNT] = {[ROLE_ROW] = row, [ROLE_COLUMN] = tap};
    return expr_evaluate(load->index, value_of_leaf, at);
}

/* Gives the position along an axis of one of the patch's points. */
static int stencil_position(const Stencil *stencil, int point, int axis)
{
    for (int i = 0; i < axis; i++)
        point /= stencil->axes[i].repeats;
    return point % stencil->axes[axis].repeats;
}

/* Gives the element that `load` reads for a point and a tap, in the first patch. */
static int64_t stencil_element(const Stencil *stencil, Scalar load, int point, int tap)
{
    int64_t row = 0;
    for (int axis = 0; axis < stencil->axis_count; axis++)
        row += stencil_position(stencil, point, axis) * stencil->axes[axis].stride;
    return element_at(load, row, tap);
}

/* Tells whether a later row along the axis begins or ends on an element that row 0 reads for another tap. */
static bool slides_along(const Stencil *s, const StencilAxis *axis)
{
    for (int step = 1; step <= MAX_DILATION && step < axis->size->min; step++) {
        int64_t start = element_at(s->window, step * axis->stride, 0);
        int64_t end = element_at(s->window, step * axis->stride, s->taps - 1);
        for (int tap = 0; tap < s->taps; tap++) {
            int64_t element = element_at(s->window, 0, tap);
            if ((tap > 0 && element == start) || (tap < s->taps - 1 && element == end))
                return true;
        }
    }
    return false;
}

static bool find_window(Context *ctx, const Kernel *kernel, Stencil *s)
{
    ScalarList reduces = kernel_find(ctx, kernel, SCALAR_REDUCE);
    Expr taps = kernel->extents[ROLE_COLUMN];
    if (reduces.count != 1 || kernel->checks.count || !expr_is_constant(taps) || taps->max < 2 ||
        taps->max > MAX_TAPS || kernel->extents[ROLE_ROW]->max < 2)
        return false;
    VEC_EACH (store, kernel->stores)
        if (!store->is_by_row || store->partial_rows)
            return false;
    *s = (Stencil){.reduce = reduces.items[0], .taps = (int)taps->max, .width = 1, .points = 1};
    ScalarList parts = scalar_parts(ctx, s->reduce->operands[0], true);
    int64_t largest = 0;
    VEC_EACH (item, parts) {
        Scalar part = *item;
        if (part->kind != SCALAR_LOAD)
            continue;
        if (part->index->has_value || part->mask->has_value)
            return false;
        VEC_PUSH(&ctx->arena, s->loads, part);
        int64_t elements = kernel->arguments.items[part->number].elements->max;
        if (part->roles == (ROLE_BIT(ROLE_ROW) | ROLE_BIT(ROLE_COLUMN)) && elements > largest) {
            s->window = part;
            largest = elements;
        }
    }
    return s->window && parts.count <= MAX_TERM_SCALARS;
}

static int compare_elements(const void *a, const void *b)
{
    int64_t x = *(const int64_t *)a, y = *(const int64_t *)b;
    return (x > y) - (x < y);
}

/* Counts the instructions that read and widen a patch's elements of `load`, or as many as would pass while
 * those bytes keep the L1 cache busy, if that is more. */
static double load_cost(const Stencil *s, Scalar load)
{
    int64_t elements[MAX_TERMS];
    int count = 0, distinct = 0, bytes = dtype_bytes(load->dtype);
    for (int point = 0; point < s->points; point++)
        for (int tap = 0; tap < s->taps; tap++)
            elements[count++] = stencil_element(s, load, point, tap);
    qsort(elements, (size_t)count, sizeof *elements, compare_elements);
    for (int i = 0; i < count; i++)
        distinct += i == 0 || elements[i] != elements[i - 1];
    int width = element_at(load, 0, 0) == element_at(load, s->width - 1, 0) ? 1 : s->width;
    return distinct * fmax(LOAD_COST + (bytes < (int)sizeof(float) ? width : 0), width * bytes);
}

/* A shape with too few threads to fill the GPU costs as much as if it had enough. */
static double shape_cost(const Target *target, const Stencil *s)
{
    double threads = 1, each = s->points * s->width * s->taps;
    for (const StencilAxis *axis = s->axes; axis < s->axes + s->axis_count; axis++)
        threads *= (double)ceil_div(axis->size->max, axis->repeats);
    VEC_EACH (load, s->loads)
        each += load_cost(s, *load);
    return each * fmax(threads, BUSY_THREADS * target->sm_count);
}

static Stencil with_width(Context *ctx, Stencil s, int width)
{
    s.width = width;
    s.axes[0].size = expr_div(ctx, s.axes[0].size, expr_int(ctx, width));
    s.axes[0].stride = width;
    return s;
}

/* Tries patches over `axis` and the one after it. */
static void try_patches(const Target *target, Stencil s, int axis, Stencil *best, double *least)
{
    StencilAxis *across = &s.axes[axis], *down = across + 1;
    int64_t most_down = axis + 1 < s.axis_count ? down->size->min : 1;
    for (int lines = 1; lines == 1 || (lines <= MAX_REPEATS && lines <= most_down); lines++) {
        for (int length = 1; length <= MAX_REPEATS && length <= across->size->min; length++) {
            s.points = length * lines;
            if (s.points * s.width > MAX_PATCH_TOTALS || s.points * s.width * s.taps > MAX_TERMS)
                break;
            across->repeats = length;
            if (lines > 1)
                down->repeats = lines;
            double cost = shape_cost(target, &s);
            if (cost < *least) {
                *best = s;
                *least = cost;
            }
        }
    }
}

/* Where windows hardly overlap, a plain reduction that reads vectors of channels is as fast, unless a patch
 * would also share the loads of a filter. */
static bool is_bound_by_memory(const Target *target, const Kernel *kernel, const Stencil *s)
{
    double elements = (double)kernel->arguments.items[s->window->number].elements->max;
    return s->loads.count == 1 && s->axes[0].size->max >= target->warp_size &&
           (double)kernel->extents[ROLE_ROW]->max * s->taps < LEAST_REUSE * elements;
}

/* Returns false unless neighbouring rows share enough loads for patches to pay. */
static bool stencil_shape(Context *ctx, const Target *target, const Kernel *kernel, Stencil *stencil)
{
    Stencil s;
    if (!find_window(ctx, kernel, &s))
        return false;
    find_axes(ctx, kernel, &s);
    int axis = 0;
    while (axis < s.axis_count && !slides_along(&s, &s.axes[axis]))
        axis++;
    if (axis == s.axis_count || (axis > 0 && is_bound_by_memory(target, kernel, &s)))
        return false;
    int widest = target->vector_bytes / dtype_bytes(s.window->dtype);
    while (!expr_is_multiple(s.axes[0].size, widest))
        widest /= 2;
    /* Narrow vectors make room for a larger patch, but would scatter the stores of a patch along them. */
    double least = INFINITY;
    for (int width = axis ? 1 : widest; width <= widest; width *= 2)
        try_patches(target, with_width(ctx, s, width), axis, stencil, &least);
    return least < INFINITY;
}

typedef struct {
    Emitter *e;
    Stencil shape;
    Point points[MAX_PATCH_TOTALS];
    Map loaded; /* from an argument, a first element, a width and a mask */
} Patch;

/* Where a patch would pass the end of the axis it moves back, and leaves the results before `own` to its
 * neighbour. So every point lies inside, and the indices simplify. */
static void place_along(Patch *patch, int number, Value tile)
{
    Emitter *e = patch->e;
    Context *ctx = e->ctx;
    Gen *g = e->g;
    const StencilAxis *axis = &patch->shape.axes[number];
    bool is_even = expr_is_multiple(axis->size, axis->repeats);
    Value own = gen_opi(g, OP_MUL, tile, axis->repeats);
    Expr last = expr_offset(ctx, axis->size, -axis->repeats);
    Value start = is_even ? tile : gen_op(g, OP_MIN, own, emit_index(e, last));
    Expr first =
        is_even ? expr_scale(ctx, emit_leaf(e, tile, expr_div(ctx, axis->size, expr_int(ctx, axis->repeats))),
                             axis->repeats)
                : emit_leaf(e, start, expr_offset(ctx, last, 1));
    for (int i = 0; i < patch->shape.points; i++) {
        Point *point = &patch->points[i];
        int position = stencil_position(&patch->shape, i, number);
        Expr rows = expr_scale(ctx, expr_offset(ctx, first, position), axis->stride);
        point->at[ROLE_ROW] = expr_add(ctx, point->at[ROLE_ROW], rows);
        if (!is_even) {
            Value is_own = gen_op(g, OP_GE, gen_opi(g, OP_ADD, start, position), own);
            point->inside[ROLE_ROW] = gen_both(g, point->inside[ROLE_ROW], is_own);
        }
    }
}

static Expr count_tiles(Context *ctx, const StencilAxis *axis)
{
    return expr_ceil_div(ctx, axis->size, expr_int(ctx, axis->repeats));
}

static void place_patch(Patch *patch, Value number)
{
    Emitter *e = patch->e;
    const Stencil *shape = &patch->shape;
    for (int i = 0; i < shape->points; i++)
        patch->points[i] = point_origin(e);
    for (int axis = 0; axis < shape->axis_count; axis++) {
        Value tiles = emit_index(e, count_tiles(e->ctx, &shape->axes[axis]));
        place_along(patch, axis,
                    axis + 1 < shape->axis_count ? gen_op(e->g, OP_UREM, number, tiles) : number);
        number = gen_op(e->g, OP_UDIV, number, tiles);
    }
}

static Value load_once(Patch *patch, Scalar load, Expr first, int width, Expr mask)
{
    Emitter *e = patch->e;
    const uintptr_t key[] = {(uintptr_t)load->number, (uintptr_t)first, (uintptr_t)width, (uintptr_t)mask};
    Value value = (Value)map_get_bytes(&patch->loaded, key, sizeof key);
    if (value)
        return value;
    Place place = {.offset = expr_terms(first).constant, .width = width, .alignment = width};
    place.mask = emit_condition(e, mask);
    place.index = emit_index(e, expr_offset(e->ctx, first, -place.offset));
    value = memory_load(e->g, launch_argument(e, load->number), place);
    value = load->dtype == DTYPE_BOOL ? gen_opi(e->g, OP_NE, value, 0) : value;
    map_put_bytes(&e->ctx->arena, &patch->loaded, key, sizeof key, value);
    return value;
}

/* Takes one element out of the widest aligned vector around it. */
static Value load_element(Patch *patch, Scalar load, const Point *point)
{
    Emitter *e = patch->e;
    Expr index = emit_substitute(e, point, load->index);
    int64_t offset = expr_terms(index).constant;
    int width = e->g->target.vector_bytes / dtype_bytes(load->dtype);
    while (!expr_is_multiple(expr_offset(e->ctx, index, -offset), width) ||
           !expr_is_multiple(e->kernel->arguments.items[load->number].elements, width))
        width /= 2;
    int element = (int)floor_mod(offset, width);
    Expr mask = emit_substitute(e, point, load->mask);
    return gen_element(e->g, load_once(patch, load, expr_offset(e->ctx, index, -element), width, mask),
                       element);
}

/* Loads the vector of rows that starts at `point`, which is a single element. */
static Value load_vector(Patch *patch, Scalar load, Point point)
{
    Emitter *e = patch->e;
    int width = patch->shape.width;
    Point vector = point_along(e, point, ROLE_ROW, point.at[ROLE_ROW], width, NULL);
    Expr first, mask = emit_substitute(e, &vector, load->mask);
    Access access = access_of_vector(e->ctx, emit_substitute(e, &vector, load->index), width, &first);
    if (!expr_uses(mask, SLOT_ELEMENT) && access == ACCESS_UNIFORM)
        return load_element(patch, load, &point);
    if (!expr_uses(mask, SLOT_ELEMENT) && access == ACCESS_ALIGNED && patch->shape.axes[0].repeats == 1)
        return load_once(patch, load, first, width, mask);
    Value values[MAX_PATCH_TOTALS];
    for (int i = 0; i < width; i++) {
        Point element = point_at(point, ROLE_ROW, expr_offset(e->ctx, point.at[ROLE_ROW], i), NULL);
        values[i] = load_element(patch, load, &element);
    }
    return gen_join(e->g, values, width);
}

/* A border of zeros is what a masked load gives anyway. */
static bool pads_with_zeros(Scalar s, Scalar load)
{
    if (s->kind != SCALAR_APPLY || s->prim != PRIM_WHERE || s->operands[1] != load)
        return false;
    Scalar condition = s->operands[0], fill = s->operands[2];
    return condition->kind == SCALAR_INDEX && condition->index == load->mask &&
           fill->kind == SCALAR_CONSTANT && fill->value.i == 0;
}

static Value add_tap(Patch *patch, int number, int tap, Value total)
{
    Emitter *e = patch->e;
    Scalar reduce = patch->shape.reduce, term = reduce->operands[0];
    Point first = point_at(point_origin(e), ROLE_COLUMN, expr_int(e->ctx, tap), NULL);
    first.at[ROLE_ROW] = patch->points[number].at[ROLE_ROW];
    Point point = point_along(e, first, ROLE_ROW, first.at[ROLE_ROW], patch->shape.width, NULL);
    VEC_EACH (load, patch->shape.loads) {
        Value value = load_vector(patch, *load, first);
        emit_define(e, &point, *load, value);
        VEC_EACH (s, e->kernel->scalars)
            if (pads_with_zeros(*s, *load))
                emit_define(e, &point, *s, value);
    }
    bool is_convolution = reduce->prim == PRIM_ADD && reduce->dtype == DTYPE_F32 &&
                          term->kind == SCALAR_APPLY && term->prim == PRIM_MUL;
    if (!is_convolution)
        return emit_combine(e->g, reduce->prim, reduce->dtype, total,
                            gen_splat(e->g, emit_scalar(e, &point, term), point.width));
    Value a = gen_splat(e->g, emit_scalar(e, &point, term->operands[0]), point.width);
    return gen_fma(e->g, a, gen_splat(e->g, emit_scalar(e, &point, term->operands[1]), point.width), total);
}

typedef struct {
    int64_t element;
    int point, tap;
} Use;

static int compare_uses(const void *a, const void *b)
{
    const Use *x = a, *y = b;
    if (x->element != y->element)
        return x->element < y->element ? -1 : 1;
    return x->point != y->point ? x->point - y->point : x->tap - y->tap;
}

/* Goes by the elements of the window, so that each element is done with before the next is read. */
static void reduce_patch(Patch *patch)
{
    Emitter *e = patch->e;
    const Stencil *shape = &patch->shape;
    int count = shape->points * shape->taps;
    ASSERT(shape->points * shape->width <= MAX_PATCH_TOTALS && count <= MAX_TERMS);
    Use *uses = NEW_ARRAY(&e->ctx->arena, Use, count);
    for (int i = 0; i < count; i++) {
        int point = i / shape->taps, tap = i % shape->taps;
        uses[i] = (Use){stencil_element(shape, shape->window, point, tap), point, tap};
    }
    qsort(uses, (size_t)count, sizeof *uses, compare_uses);
    DType dtype = shape->reduce->dtype;
    Value identity = emit_number(e->g, dtype, number_identity(shape->reduce->prim, dtype)),
          totals[MAX_PATCH_TOTALS];
    for (int i = 0; i < shape->points; i++)
        totals[i] = gen_splat(e->g, identity, shape->width);
    for (const Use *use = uses; use < uses + count; use++)
        totals[use->point] = add_tap(patch, use->point, use->tap, totals[use->point]);
    for (int i = 0; i < shape->points; i++) {
        Point *point = &patch->points[i];
        *point = point_along(e, *point, ROLE_ROW, point->at[ROLE_ROW], shape->width, point->inside[ROLE_ROW]);
        emit_define(e, point, shape->reduce, totals[i]);
    }
}

bool gpu_stencil(Lowering *lowering)
{
    Context *ctx = lowering->ctx;
    Patch patch = {0};
    if (!stencil_shape(ctx, &lowering->target, lowering->kernel, &patch.shape))
        return false;
    Expr patches = expr_int(ctx, 1);
    for (int axis = 0; axis < patch.shape.axis_count; axis++)
        patches = expr_mul(ctx, patches, count_tiles(ctx, &patch.shape.axes[axis]));
    Expr threads = expr_int(ctx, THREADS), blocks = expr_ceil_div(ctx, patches, threads);

    Emitter *e = patch.e = launch_begin(lowering, THREADS);
    Expr first = expr_scale(ctx, emit_leaf(e, gpu_block(e->g), blocks), THREADS);
    Expr number = expr_add(ctx, first, emit_leaf(e, gpu_thread(e->g), threads));
    gpu_grid_dependency_wait(e);
    GEN_IF (e->g, emit_condition(e, expr_less(ctx, number, patches))) {
        place_patch(&patch, emit_index(e, number));
        reduce_patch(&patch);
        emit_stores(e, patch.points, patch.shape.points, STORES_BY_ROW);
    }
    launch_end(e, blocks);
    return true;
}
