/* Does a long reduction with few results in two stages, since one would leave most of the device idle.
 *
 * The first stage reduces equal, aligned spans to partials, the last span padded. The spans depend only on
 * the sizes and their bounds, so the order of a sum is the same on every device. */
#include "ir/plan/matmul_limits.h"
#include "passes/passes.h"
#include "passes/simplify/simplify.h"
#include "passes/split/columns.h"
#include "passes/util/match.h"

enum {
    ROWS_SIDE_BY_SIDE = 128, /* that a block takes when neighbours in memory belong to different results */
    BUSY_BLOCKS = 2,         /* for each SM, past which splitting gains nothing */
    WANTED_BLOCKS = 8,       /* for each SM */
    LONG_WORK = 1 << 16,     /* the elements of a block that take longer than another launch */
    LEAST_WORK = 1 << 13,
    LARGE_IMAGE = 3 << 19, /* in elements */
    SHORT_RUN = 32,        /* neighbours in memory that are too few to fill a cache line */
    SPAN_ALIGNMENT = 8,
    ROWS_ALIGNMENT = 8,
    DYNAMIC_PARTIAL_ROWS = 16
};

typedef struct {
    Axes kept, reduced; /* the reduced ones in the order of memory */
    Expr results, length;
    bool is_across; /* the axis that is innermost in memory is kept */
} Reduction;

static Reduction describe(Context *ctx, const Node *node)
{
    const Type *type = node->operands[0]->type;
    Axes all = axes_all(type->shape.rank), order = all, reduced = axes_of_arg(node->args[1]);
    type_order(ctx, &type, 1, order.at);
    Reduction reduction = {.kept = axes_filter(&all, &reduced, false),
                           .reduced = axes_filter(&order, &reduced, true),
                           .results = shape_elements(ctx, &node->results[0]->type->shape),
                           .length = axes_elements(ctx, &reduced, &type->shape)};
    for (int i = 0; i < order.count; i++)
        if (type->shape.at[order.at[i]]->max > 1)
            reduction.is_across = !axes_hold(&reduced, order.at[i]);
    return reduction;
}

/* Returns a power of two, which is 1 to leave the reduction whole. */
static int64_t count_partials(const Target *target, const Reduction *reduction)
{
    int64_t rows = reduction->results->max;
    if (rows < 1)
        return 1;
    int64_t width = !reduction->is_across ? 1 : rows < ROWS_SIDE_BY_SIDE ? rows : ROWS_SIDE_BY_SIDE;
    int64_t blocks = (rows - 1) / width + 1;
    double work = (double)reduction->length->max * (double)width;
    if (blocks >= (int64_t)BUSY_BLOCKS * target->sm_count || work < LONG_WORK)
        return 1;
    int64_t partials = 1;
    while (2 * partials * blocks <= (int64_t)WANTED_BLOCKS * target->sm_count &&
           (double)(2 * partials * LEAST_WORK) <= work)
        partials *= 2;
    return partials;
}

/* Merges the reduced axes into one last axis. */
static Tensor *as_rows(Graph *graph, Tensor *x, const Reduction *reduction)
{
    Axes order = reduction->kept;
    Shape shape = {.rank = order.count + 1};
    for (int i = 0; i < order.count; i++)
        shape.at[i] = x->type->shape.at[order.at[i]];
    shape.at[order.count] = reduction->length;
    for (int i = 0; i < reduction->reduced.count; i++)
        order.at[order.count++] = reduction->reduced.at[i];
    return reshape_to(graph, permute_to(graph, x, order.at), &shape);
}

static Tensor *reduce_last(Graph *graph, Prim prim, Tensor *x)
{
    int last = x->type->shape.rank - 1;
    return SIMPLE(graph, prim, arg_tensor(x), arg_axes(graph->ctx, &last, 1));
}

/* The kernels that may take a first stage over. */
typedef struct {
    Map row_reductions;    /* by their numbers of rows and columns */
    const Origin *origins; /* NULL if no matmul of the target makes partials */
} Hosts;

static const Hosts *find_hosts(Rewriter *r)
{
    if (r->state)
        return r->state;
    Context *ctx = r->ctx;
    const Graph *graph = r->from;
    Hosts *hosts = r->state = NEW(&ctx->arena, Hosts);
    hosts->origins = matmul_makes_partials(r->data) ? find_origins(graph) : NULL;
    VEC_EACH (node, graph->nodes) {
        if (!node_is(*node, FAMILY_REDUCE))
            continue;
        Reduction reduction = describe(ctx, *node);
        Expr sizes[] = {reduction.results, reduction.length};
        if (!reduction.is_across)
            map_put_bytes(&ctx->arena, &hosts->row_reductions, (const void *)sizes, sizeof sizes, *node);
    }
    return hosts;
}

/* If the matmul that makes `x` can start the reduction, describes it in that matmul's order. */
static bool starts_in_matmul(Rewriter *r, const Tensor *x, Reduction *reduction)
{
    const Origin *origins = find_hosts(r)->origins;
    Axes all = axes_all(x->type->shape.rank), reduced = axes_filter(&all, &reduction->reduced, true);
    if (!origins || !runs_down_columns(r->ctx, origins, x, &reduced))
        return false;
    reduction->reduced = reduced;
    reduction->is_across = true;
    return true;
}

/* Returns the rows of a column partial, if another kernel may make the partials: a reduction along the same
 * matrix's rows, or the matmul that makes the matrix. Otherwise it returns 0. */
static int64_t choose_partial_rows(Rewriter *r, const Tensor *x, Reduction *reduction)
{
    const Target *target = r->data;
    if (!target->is_gpu)
        return 0;
    Expr sizes[] = {reduction->length, reduction->results};
    if (!reduction->is_across ||
        !map_get_bytes(&find_hosts(r)->row_reductions, (const void *)sizes, sizeof sizes))
        return starts_in_matmul(r, x, reduction) ? COLUMN_PARTIAL_ROWS : 0;
    if (!expr_is_constant(reduction->length))
        return DYNAMIC_PARTIAL_ROWS;
    int64_t wave = (int64_t)ROWS_ALIGNMENT * BUSY_BLOCKS * target->sm_count;
    int64_t partial_rows = (reduction->length->constant + wave - 1) / wave * ROWS_ALIGNMENT;
    return partial_rows < MAX_PARTIAL_ROWS ? partial_rows : MAX_PARTIAL_ROWS;
}

/* The first stage, which leaves the partials on the last axis. NULL if the reduction is better left whole. */
static Tensor *reduce_to_partials(Rewriter *r, Prim prim, Tensor *x, const Reduction *reduction,
                                  int64_t partial_rows)
{
    Context *ctx = r->ctx;
    int64_t count = count_partials(r->data, reduction), alignment = reduction->is_across ? 1 : SPAN_ALIGNMENT;
    int axis = reduction->kept.count;
    if (count == 1 || axis + 2 > MAX_RANK)
        return NULL;
    Expr share = expr_ceil_div(ctx, reduction->length, expr_int(ctx, count * alignment));
    Expr span = partial_rows ? expr_int(ctx, partial_rows) : expr_scale(ctx, share, alignment);
    Expr partials = partial_rows ? expr_ceil_div(ctx, reduction->length, span) : expr_int(ctx, count);
    Expr covered = expr_mul(ctx, span, partials);
    if (!expr_proves_less_equal(ctx, reduction->length, covered))
        return NULL;
    Tensor *rows = as_rows(r->to, x, reduction);
    rows = pad_last(r->to, rows, covered, number_identity(prim_combiner(prim), rows->type->dtype));
    Shape shape = rows->type->shape;
    shape.at[axis] = partials;
    shape.at[shape.rank++] = span;
    return reduce_last(r->to, prim, reshape_to(r->to, rows, &shape));
}

/* In a group norm of an image whose channels are last, a result's elements lie in short runs, between those
 * of the other results. Its first stage therefore keeps the axis of the runs, and goes across whole pixels.
 */
static bool keep_short_runs(Context *ctx, const Type *type, Reduction *reduction)
{
    Axes order = axes_all(type->shape.rank), long_axes = {0};
    type_order(ctx, &type, 1, order.at);
    for (int i = order.count - 1; i >= 0; i--)
        if (type->shape.at[order.at[i]]->max > 1)
            long_axes.at[long_axes.count++] = order.at[i];
    if (long_axes.count < 3 || reduction->is_across || axes_hold(&reduction->reduced, long_axes.at[1]) ||
        type->shape.at[long_axes.at[0]]->max > SHORT_RUN)
        return false;
    reduction->kept.at[reduction->kept.count++] = long_axes.at[0];
    reduction->reduced = axes_filter(&reduction->reduced, &reduction->kept, false);
    reduction->results = axes_elements(ctx, &reduction->kept, &type->shape);
    reduction->length = axes_elements(ctx, &reduction->reduced, &type->shape);
    reduction->is_across = true;
    return true;
}

/* Sums a group norm's x or squares, [batch, groups, run, pixels], starting in the matmul that makes the
 * image. The stages after the first are in `dtype`. */
static Tensor *sum_groups_from_matmul(Rewriter *r, Tensor *x, DType dtype)
{
    Context *ctx = r->ctx;
    const Expr *sizes = x->type->shape.at;
    Expr channels = expr_mul(ctx, sizes[1], sizes[2]),
         each = expr_div(ctx, sizes[3], expr_int(ctx, COLUMN_PARTIAL_ROWS));
    Tensor *rows = reshape_to(
        r->to, permute_to(r->to, x, (int[]){1, 2, 0, 3}),
        &(Shape){3, {channels, expr_mul(ctx, sizes[0], each), expr_int(ctx, COLUMN_PARTIAL_ROWS)}});
    Tensor *partials = convert_to(r->to, reduce_last(r->to, PRIM_SUM, rows), dtype);
    partials = reshape_to(r->to, partials, &(Shape){4, {sizes[1], sizes[2], sizes[0], each}});
    Reduction rest = {axes_all(3), {1, {3}}, expr_mul(ctx, channels, sizes[0]), each, true};
    bool is_long = expr_mul(ctx, each, sizes[2])->max > LEAST_WORK;
    Tensor *fewer = is_long ? reduce_to_partials(r, PRIM_SUM, partials, &rest, 0) : NULL;
    return transposed(r->to, SIMPLE(r->to, PRIM_SUM, arg_tensor(fewer ? fewer : partials),
                                    arg_axes(ctx, (int[]){1, 3}, 2)));
}

/* Returns NULL unless the node is a sum or the deviations of a group norm whose image a matmul makes. */
static Tensor *split_groups_in_matmul(Rewriter *r, const Node *node, const Reduction *whole)
{
    Deviations deviations = match_deviations(node);
    const Tensor *old = deviations.x ? deviations.x : node->operands[0];
    const Origin *origins = find_hosts(r)->origins;
    if (node->prim != PRIM_SUM || (deviations.x && !deviations.is_widened) || old->type->shape.rank != 4 ||
        whole->kept.count != 2 || whole->kept.at[1] != 1 ||
        !expr_is_multiple(size_from_end(old, 1), COLUMN_PARTIAL_ROWS) || !origins ||
        !runs_down_columns(r->ctx, origins, old, &(Axes){2, {0, 3}}))
        return NULL;
    Tensor *x = rewrite_get(r, old);
    if (!deviations.x)
        return sum_groups_from_matmul(r, x, x->type->dtype);
    Tensor *sums = sum_groups_from_matmul(r, x, DTYPE_F64);
    Tensor *squares = sum_groups_from_matmul(r, apply_to(r->to, PRIM_MUL, x, x), DTYPE_F64);
    return deviations_from_sums(r->to, sums, squares, rewrite_get(r, deviations.center), whole->length);
}

static Tensor *with_unit_axes(Graph *graph, Tensor *x, int rank)
{
    Shape shape = x->type->shape;
    while (shape.rank < rank)
        shape.at[shape.rank++] = expr_int(graph->ctx, 1);
    return reshape_to(graph, x, &shape);
}

/* Gives each span's share of sum((x - center)^2), from its deviations about its own mean (Chan and others,
 * 1979). The first stage then needs no center, and shares its pass with that of the mean. The last term
 * corrects for the rounding of the span's mean. Returns NULL unless all spans are equally long. */
static Tensor *deviations_by_spans(Rewriter *r, Deviations deviations, const Reduction *reduction)
{
    Graph *graph = r->to;
    Tensor *sums = reduce_to_partials(r, PRIM_SUM, rewrite_get(r, deviations.x), reduction, 0);
    if (!sums || sums->node->prim != PRIM_SUM)
        return NULL;
    Tensor *spans = sums->node->operands[0];
    Expr span = size_from_end(spans, 1);
    if (expr_mul(r->ctx, span, size_from_end(sums, 1)) != reduction->length)
        return NULL;
    Tensor *count = BUILD(graph, PRIM_SCALAR, arg_size(span), arg_dtype(sums->type->dtype));
    Tensor *means = apply_to(graph, PRIM_DIV, sums, count);
    Tensor *own = apply_to(graph, PRIM_SUB, spans, with_unit_axes(graph, means, spans->type->shape.rank));
    Tensor *squares = reduce_last(graph, PRIM_SUM, apply_to(graph, PRIM_MUL, own, own));
    Tensor *left_over = reduce_last(graph, PRIM_SUM, own);
    Shape kept = sums->type->shape;
    kept.at[kept.rank - 1] = kept.at[kept.rank - 2] = expr_int(r->ctx, 1);
    Tensor *gaps =
        apply_to(graph, PRIM_SUB, means, reshape_to(graph, rewrite_get(r, deviations.center), &kept));
    Tensor *weight = apply_to(graph, PRIM_MUL, gaps, count);
    weight = apply_to(graph, PRIM_ADD, weight, apply_to(graph, PRIM_ADD, left_over, left_over));
    return apply_to(graph, PRIM_ADD, squares, apply_to(graph, PRIM_MUL, gaps, weight));
}

/* Even where one block could take a whole result, short runs make its accesses too narrow for a large image.
 */
static Tensor *split_across_runs(Rewriter *r, const Node *node, const Reduction *whole)
{
    const Target *target = r->data;
    const Type *type = node->operands[0]->type;
    bool is_large = target->is_gpu && whole->length->max >= LEAST_WORK &&
                    shape_elements(r->ctx, &type->shape)->max >= LARGE_IMAGE;
    Reduction reduction = *whole;
    if ((count_partials(target, whole) == 1 && !is_large) || !keep_short_runs(r->ctx, type, &reduction))
        return NULL;
    Tensor *result = split_groups_in_matmul(r, node, whole);
    if (result)
        return result;
    Deviations deviations = match_deviations(node);
    Tensor *partials = deviations.x ? deviations_by_spans(r, deviations, &reduction) : NULL;
    if (!partials)
        partials = reduce_to_partials(r, node->prim, rewrite_get(r, node->operands[0]), &reduction, 0);
    int run = reduction.kept.count - 1;
    return partials
               ? SIMPLE(r->to, node->prim, arg_tensor(partials), arg_axes(r->ctx, (int[]){run, run + 1}, 2))
               : NULL;
}

/* Builds the last stage. Column partials may be so many as to need two stages of their own. */
static Tensor *finish_column_partials(Rewriter *r, Prim prim, Tensor *partials, const Reduction *reduction)
{
    int axis = reduction->kept.count;
    Reduction rest = {axes_all(axis), {1, {axis}}, reduction->results, size_from_end(partials, 1), true};
    Tensor *fewer = reduce_to_partials(r, prim, partials, &rest, 0);
    return reduce_last(r->to, prim, fewer ? fewer : partials);
}

/* A variance needs the mean, and so a second pass over a matmul's result. The sums of the result and of its
 * squares need none. It returns NULL for any other node. */
static Tensor *split_deviations(Rewriter *r, const Node *node, Reduction reduction)
{
    Deviations deviations = match_deviations(node);
    if (!deviations.is_widened || !starts_in_matmul(r, deviations.x, &reduction))
        return NULL;
    Tensor *x = rewrite_get(r, deviations.x), *sums[] = {x, apply_to(r->to, PRIM_MUL, x, x)};
    for (int i = 0; i < COUNT_OF(sums); i++) {
        Tensor *partials = reduce_to_partials(r, PRIM_SUM, sums[i], &reduction, COLUMN_PARTIAL_ROWS);
        if (!partials)
            return NULL;
        sums[i] = finish_column_partials(r, PRIM_SUM, convert_to(r->to, partials, DTYPE_F64), &reduction);
    }
    return deviations_from_sums(r->to, sums[0], sums[1], rewrite_get(r, deviations.center), reduction.length);
}

/* Builds both stages, or returns NULL if the reduction is better left whole. */
static Tensor *split(Rewriter *r, const Node *node)
{
    Reduction reduction = describe(r->ctx, node);
    Tensor *result = split_deviations(r, node, reduction);
    result = result ? result : split_across_runs(r, node, &reduction);
    if (result)
        return result;
    int64_t partial_rows = choose_partial_rows(r, node->operands[0], &reduction);
    Tensor *partials =
        reduce_to_partials(r, node->prim, rewrite_get(r, node->operands[0]), &reduction, partial_rows);
    if (!partials)
        return NULL;
    return partial_rows ? finish_column_partials(r, node->prim, partials, &reduction)
                        : reduce_last(r->to, node->prim, partials);
}

static void copy_or_split(Rewriter *r, const Node *node)
{
    Tensor *result = node_is(node, FAMILY_REDUCE) ? split(r, node) : NULL;
    if (result)
        rewrite_set(r, node->results[0], result);
    else
        rewrite_copy(r, node);
}

void pass_split_reductions(Unit *unit)
{
    rewrite_module(unit->module, copy_or_split, &unit->target);
}
