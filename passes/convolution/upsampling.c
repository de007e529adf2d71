/* Convolves an image before its pixels are repeated by nearest-neighbour upsampling: a sub-pixel convolution.
 *
 * The results that have the same position modulo the factor form a phase. Within a phase, several taps always
 * read the same pixel, so their weights are added up. Doubling both axes thus turns 3 x 3 taps into four
 * phases of 2 x 2, which is 4/9 of the work, and the large image is never made. The sums are rounded to the
 * type of the weights. */
#include "passes/convolution/convolution.h"
#include "passes/simplify/fold.h"
#include "passes/simplify/simplify.h"
#include "passes/util/match.h"
#include "passes/util/positions.h"

/* The folded filters are larger, so they pay only with this many rows. Those that are not weights are folded
 * in every call. */
enum { LEAST_ROWS = 512, LEAST_ROWS_IN_EVERY_CALL = 4096 };

typedef struct {
    const Convolution *c;
    const Tensor *source; /* the small image, with its axes in the gather's order */
    int order[MAX_RANK];
    int64_t factors[MAX_SPATIAL_AXES], phases;
} Upsampling;

static bool match_factors(Context *ctx, const Tensor *image, const Index *positions, Upsampling *u)
{
    Index index = index_of_axes(ctx, &image->type->shape);
    for (int axis = 0; axis < index.rank; axis++) {
        int own = u->order[axis];
        Expr factor = expr_exact_div(ctx, image->type->shape.at[own], u->source->type->shape.at[own]);
        if (!factor || !expr_is_constant(factor) ||
            positions->at[own] != expr_div(ctx, index.at[own], factor))
            return false;
        if (axis > 0 && axis <= u->c->rank)
            u->phases *= u->factors[axis - 1] = factor->constant;
        else if (factor->constant != 1)
            return false;
    }
    return u->phases > 1;
}

static bool match_upsampling(Context *ctx, const Convolution *c, Upsampling *u)
{
    const Node *permute = c->image->node->prim == PRIM_PERMUTE ? c->image->node : NULL;
    const Tensor *image = permute ? permute->operands[0] : c->image;
    Index positions;
    if (!gather_positions(ctx, image->node, &positions) || positions.rank != c->rank + 2)
        return false;
    *u = (Upsampling){c, image->node->operands[0], .phases = 1};
    for (int axis = 0; axis < positions.rank; axis++)
        u->order[axis] = permute ? arg_as_axis(permute->args[1].items[axis]) : axis;
    return match_factors(ctx, image, &positions, u);
}

/* Every phase must read equally many pixels. A weight of 0 for one outside its window would spread NaN. */
static bool has_even_phases(const Upsampling *u)
{
    for (int i = 0; i < u->c->rank; i++) {
        const WindowAxis *axis = &u->c->axes[i];
        if (axis->dilation != 1 || (axis->kernel - 1) % u->factors[i] ||
            !expr_is_multiple(axis->count, u->factors[i]))
            return false;
    }
    return true;
}

static Shape factor_shape(Context *ctx, const Upsampling *u)
{
    Shape shape = {.rank = u->c->rank};
    for (int i = 0; i < shape.rank; i++)
        shape.at[i] = expr_int(ctx, u->factors[i]);
    return shape;
}

/* Takes a number below `phases` apart, into a digit for each spatial axis. */
static Index digits_of(Context *ctx, const Upsampling *u, Expr number)
{
    Shape factors = factor_shape(ctx, u);
    Axes all = axes_all(factors.rank);
    Index digits = {0};
    index_unflatten(ctx, number, &factors, &all, &digits);
    return digits;
}

static void append_short_kernel(Context *ctx, const Upsampling *u, Shape *shape)
{
    for (int i = 0; i < u->c->rank; i++)
        shape->at[shape->rank++] = expr_int(ctx, (u->c->axes[i].kernel - 1) / u->factors[i] + 1);
    shape->at[shape->rank++] = expr_int(ctx, u->c->inputs);
}

/* Gives [phases, outputs, K], in the type that sums are computed in. */
static Tensor *summed_filters(Rewriter *r, const Upsampling *u)
{
    Context *ctx = r->ctx;
    const Convolution *c = u->c;
    Expr phases = expr_int(ctx, u->phases), outputs = expr_int(ctx, c->outputs);
    Shape shape = {2, {phases, outputs}};
    append_short_kernel(ctx, u, &shape);
    int last = shape.rank++;
    shape.at[last] = phases;
    Index index = index_of_axes(ctx, &shape), positions = {1, {index.at[1]}};
    Index phase = digits_of(ctx, u, index.at[0]), repeat = digits_of(ctx, u, index.at[last]);
    for (int i = 0; i < c->rank; i++) {
        Expr start = expr_offset(ctx, phase.at[i], -c->axes[i].before);
        Expr tap = expr_add(ctx, expr_scale(ctx, index.at[2 + i], u->factors[i]), repeat.at[i]);
        positions.at[positions.rank++] =
            expr_sub(ctx, tap, expr_mod(ctx, start, expr_int(ctx, u->factors[i])));
    }
    positions.at[positions.rank++] = index.at[last - 1];
    Tensor *terms = gather_or_zero(r->to, convolution_filters(r, c), &shape, &positions);
    terms = convert_to(r->to, terms, dtype_compute(terms->type->dtype));
    Tensor *sums = BUILD(r->to, PRIM_SUM, arg_tensor(terms), arg_axes(ctx, &last, 1));
    Expr k = expr_div(ctx, shape_elements(ctx, &sums->type->shape), expr_mul(ctx, phases, outputs));
    return reshape_to(r->to, sums, &(Shape){3, {phases, outputs, k}});
}

/* Gives [phases, rows of a phase, K]. */
static Tensor *phase_patches(Rewriter *r, const Upsampling *u, const Shape *windows, Expr k)
{
    Context *ctx = r->ctx;
    const Convolution *c = u->c;
    Shape shape = {2, {expr_int(ctx, u->phases), c->batch}};
    for (int i = 0; i < c->rank; i++)
        shape.at[shape.rank++] = windows->at[1 + i];
    append_short_kernel(ctx, u, &shape);
    Index index = index_of_axes(ctx, &shape), positions = {1, {index.at[1]}};
    Index phase = digits_of(ctx, u, index.at[0]);
    for (int i = 0; i < c->rank; i++) {
        Expr start = expr_offset(ctx, phase.at[i], -c->axes[i].before);
        Expr pixel = expr_add(ctx, index.at[2 + i], index.at[2 + c->rank + i]);
        positions.at[positions.rank++] =
            expr_add(ctx, pixel, expr_div(ctx, start, expr_int(ctx, u->factors[i])));
    }
    positions.at[positions.rank++] = index.at[shape.rank - 1];
    Tensor *image = permute_to(r->to, rewrite_get(r, u->source), u->order);
    return reshape_to(r->to, gather_or_zero(r->to, image, &shape, &positions),
                      &(Shape){3, {shape.at[0], shape_elements(ctx, windows), k}});
}

/* Sums of f16 weights may overflow. Where one would, they are all divided by this, and the results
 * multiplied. */
static Tensor *overflow_divisor(Graph *graph, const Upsampling *u, Tensor *sums)
{
    static const double LARGEST_F16 = 65504;
    double power = 1;
    while (power < (double)u->phases)
        power *= 2;
    Tensor *magnitudes = BUILD(graph, PRIM_ABS, arg_tensor(sums));
    Tensor *top = BUILD(graph, PRIM_AMAX, arg_tensor(magnitudes), arg_axes(graph->ctx, (int[]){0, 2}, 2));
    Tensor *fits = apply_number(graph, PRIM_LE, top, LARGEST_F16);
    Tensor *one = build_constant(graph, (Number){.f = 1}, DTYPE_F32, &top->type->shape);
    Tensor *other = build_constant(graph, (Number){.f = power}, DTYPE_F32, &top->type->shape);
    return BUILD(graph, PRIM_WHERE, arg_tensor(fits), arg_tensor(one), arg_tensor(other));
}

/* From [phases, rows of a phase, outputs] to the rows of the whole. */
static Tensor *interleaved(Graph *graph, const Upsampling *u, const Shape *windows, Tensor *by_phase)
{
    int rank = u->c->rank, order[MAX_RANK] = {rank};
    Shape shape = factor_shape(graph->ctx, u);
    for (int i = 0; i <= rank; i++)
        shape.at[shape.rank++] = windows->at[i];
    shape.at[shape.rank++] = size_from_end(by_phase, 1);
    for (int i = 0; i < rank; i++) {
        order[1 + 2 * i] = rank + 1 + i;
        order[2 + 2 * i] = i;
    }
    order[shape.rank - 1] = shape.rank - 1;
    return reshape_to(graph, permute_to(graph, reshape_to(graph, by_phase, &shape), order),
                      &u->c->matmul->results[0]->type->shape);
}

Tensor *convolve_before_upsampling(Rewriter *r, const Target *target, const Convolution *c)
{
    Context *ctx = r->ctx;
    Graph *graph = r->to;
    DType dtype = c->image->type->dtype;
    Upsampling u;
    if (!target->is_gpu || !dtype_is_float(dtype) || 2 * c->rank + 3 > MAX_RANK ||
        !match_upsampling(ctx, c, &u) || !has_even_phases(&u))
        return NULL;
    bool is_fixed = rewrite_fixed(r)[c->matmul->operands[1]->id];
    if (size_from_end(c->matmul->results[0], 2)->max < (is_fixed ? LEAST_ROWS : LEAST_ROWS_IN_EVERY_CALL))
        return NULL;
    Shape windows = {1, {c->batch}};
    for (int i = 0; i < c->rank; i++)
        windows.at[windows.rank++] = expr_div(ctx, c->axes[i].count, expr_int(ctx, u.factors[i]));
    Tensor *sums = summed_filters(r, &u), *filters = transposed(graph, sums);
    Tensor *divisor = dtype == DTYPE_F16 ? overflow_divisor(graph, &u, sums) : NULL;
    filters = convert_to(graph, divisor ? apply_to(graph, PRIM_DIV, filters, divisor) : filters, dtype);
    Tensor *patches = phase_patches(r, &u, &windows, size_from_end(sums, 1));
    Tensor *result = BUILD(graph, PRIM_MATMUL, arg_tensor(patches), arg_tensor(filters));
    return interleaved(graph, &u, &windows, divisor ? apply_to(graph, PRIM_MUL, result, divisor) : result);
}
