/* Lowers prim.grouped_matmul, the matmul of a mixture of experts, to one batch of matmuls.
 *
 * The groups' sizes depend on data. As in vLLM, each group is padded to whole tiles of rows, so that the
 * shapes alone bound the number of tiles. The tiles that no group needs come last, and get an empty range of
 * K.
 *
 *   by rows   Each tile picks its group's matrix, which kernels read where it lies. With few rows to a group,
 *             each row is a tile, and so a GEMV.
 *   by K      This is the gradient of the matrices. Each group sums over the range of K that its tiles fill.
 *
 * What leads from one grouped matmul to the next, such as gating, is done on the tiles. It can then join the
 * first one's epilogue, and the second needs no gather. */
#include <math.h>

#include "ir/plan/access.h"
#include "ir/plan/matmul_limits.h"
#include "passes/passes.h"
#include "passes/simplify/fold.h"
#include "passes/simplify/simplify.h"
#include "passes/util/indexing.h"
#include "passes/util/match.h"
#include "passes/util/positions.h"
#include "passes/weights/repack.h"

enum {
    LEAST_HEIGHT = 16,
    MOST_HEIGHT = 128,
    TYPICAL_GROUP = 64, /* the most rows that a group is expected to have where their number is dynamic */
    /* Multiplying this many rows takes as long as fetching or packing their matrix. */
    GPU_BALANCED_ROWS = 128,
    CPU_BALANCED_ROWS = 16,
    MAX_TILED_STEPS = 32,
    MOST_GATHERING_COLUMNS = 4096
};

/* All its tensors are of i64 or bool, and belong to the new graph. */
typedef struct {
    const Tensor *old_ends;
    Expr rows;
    int height;                                        /* a power of two */
    Tensor *ends, *first_tiles, *tile_counts, *shifts; /* by group; a row lies at its number plus the shift */
    Tensor *groups;                                    /* by tile */
    Tensor *sources, *is_row; /* by tile and row of it; padding repeats another row */
    Tensor *places;           /* by row: where it lies among the tiles' rows */
    Map tiled;                /* from an old matrix to its tiles */
} Tiling;

typedef VEC(Tiling *) TilingList;

static Tensor *lookup(Graph *graph, Tensor *table, Tensor *index)
{
    return BUILD(graph, PRIM_GATHER, arg_tensor(table), arg_tensors(graph->ctx, &index, 1), arg_bool(false));
}

static Tensor *with_last_axis(Graph *graph, Tensor *x, Expr size)
{
    Shape shape = x->type->shape;
    shape.at[shape.rank++] = expr_int(graph->ctx, 1);
    x = reshape_to(graph, x, &shape);
    shape.at[shape.rank - 1] = size;
    return broadcast_to(graph, x, &shape);
}

/* Gives table[index], which has the axes of `index` and then all of the table's but the first. */
static Tensor *pick(Graph *graph, Tensor *table, Tensor *index)
{
    const Shape *shape = &table->type->shape;
    int leading = index->type->shape.rank;
    for (int axis = 1; axis < shape->rank; axis++)
        index = with_last_axis(graph, index, shape->at[axis]);
    Number value;
    if (constant_value(table, &value))
        return build_constant(graph, value, table->type->dtype, &index->type->shape);
    Tensor *indices[MAX_RANK] = {index};
    for (int axis = 1; axis < shape->rank; axis++)
        indices[axis] = counting_along(graph, &index->type->shape, leading + axis - 1);
    return BUILD(graph, PRIM_GATHER, arg_tensor(table), arg_tensors(graph->ctx, indices, shape->rank),
                 arg_bool(false));
}

/* The result's strides tell later passes which way the matrices lie. */
static Tensor *pick_matrices(Graph *graph, Tensor *matrices, Tensor *groups)
{
    if (expr_is(matrices->type->strides.at[1], 1))
        return transposed(graph, pick(graph, transposed(graph, matrices), groups));
    return pick(graph, matrices, groups);
}

static Tensor *or_zero(Graph *graph, Tensor *condition, Tensor *x)
{
    Tensor *zero = build_constant(graph, (Number){0}, x->type->dtype, &x->type->shape);
    return SIMPLE(graph, PRIM_WHERE, arg_tensor(condition), arg_tensor(x), arg_tensor(zero));
}

/* For each number below `count`, sums the `terms` whose `limits` are at most that number. */
static Tensor *sum_up_to(Graph *graph, Expr count, Tensor *limits, Tensor *terms)
{
    Shape shape = {2, {count, size_from_end(limits, 1)}};
    limits = broadcast_to(graph, limits, &shape);
    Tensor *holds = apply_to(graph, PRIM_LE, limits, counting_along(graph, &shape, 0));
    terms = or_zero(graph, holds, broadcast_to(graph, terms, &shape));
    return BUILD(graph, PRIM_SUM, arg_tensor(terms), arg_axes(graph->ctx, (int[]){1}, 1));
}

/* For each number below `count`, finds the last group that starts at or before it. */
static Tensor *find_groups(Graph *graph, Expr count, Tensor *starts)
{
    Tensor *one = build_constant(graph, (Number){.i = 1}, DTYPE_I64, &(Shape){0});
    return apply_number(graph, PRIM_SUB, sum_up_to(graph, count, starts, one), 1);
}

static void find_tiles(Graph *graph, Tiling *t, Tensor *starts)
{
    Context *ctx = graph->ctx;
    Expr groups = size_from_end(starts, 1), height = expr_int(ctx, t->height);
    Tensor *sizes = apply_to(graph, PRIM_SUB, t->ends, starts);
    t->tile_counts = apply_number(graph, PRIM_SHIFT_RIGHT,
                                  apply_number(graph, PRIM_ADD, sizes, t->height - 1), log2(t->height));
    Tensor *next = apply_number(graph, PRIM_ADD, BUILD(graph, PRIM_IOTA, arg_size(groups)), 1);
    t->first_tiles = sum_up_to(graph, groups, next, t->tile_counts);
    t->shifts = apply_to(graph, PRIM_SUB, apply_number(graph, PRIM_MUL, t->first_tiles, t->height), starts);
    Expr padded = expr_add(ctx, t->rows, expr_scale(ctx, groups, t->height - 1));
    t->groups = find_groups(graph, expr_min(ctx, t->rows, expr_div(ctx, padded, height)), t->first_tiles);
}

static void find_rows(Graph *graph, Tiling *t, Tensor *starts)
{
    Context *ctx = graph->ctx;
    Shape shape = {2, {size_from_end(t->groups, 1), expr_int(ctx, t->height)}};
    Tensor *places =
        reshape_to(graph, BUILD(graph, PRIM_IOTA, arg_size(shape_elements(ctx, &shape))), &shape);
    Tensor *groups = with_last_axis(graph, t->groups, shape.at[1]);
    Tensor *rows = apply_to(graph, PRIM_SUB, places, lookup(graph, t->shifts, groups));
    t->is_row = apply_to(graph, PRIM_LT, rows, lookup(graph, t->ends, groups));
    t->sources = or_zero(graph, t->is_row, rows);
    Tensor *shifts = lookup(graph, t->shifts, find_groups(graph, t->rows, starts));
    t->places = apply_to(graph, PRIM_ADD, shifts, BUILD(graph, PRIM_IOTA, arg_size(t->rows)));
}

static Tensor *starts_of(Graph *graph, Tensor *ends)
{
    Context *ctx = graph->ctx;
    Arg before = arg_shape(ctx, &(Shape){1, {expr_int(ctx, 1)}}),
        after = arg_shape(ctx, &(Shape){1, {expr_int(ctx, 0)}});
    Tensor *shifted = BUILD(graph, PRIM_PAD, arg_tensor(ends), before, after, arg_int(ctx, 0));
    return slice_of(graph, shifted, 0, expr_int(ctx, 0), size_from_end(ends, 1));
}

static Tiling *tiling_for(Rewriter *r, const Tensor *old_ends, Expr rows, int height)
{
    TilingList *known = r->state = r->state ? r->state : NEW(&r->ctx->arena, TilingList);
    VEC_EACH (each, *known)
        if ((*each)->old_ends == old_ends && (*each)->rows == rows && (*each)->height == height)
            return *each;
    Tiling *t = NEW(&r->ctx->arena, Tiling);
    *t = (Tiling){old_ends, rows, height, .ends = rewrite_get(r, old_ends)};
    Tensor *starts = starts_of(r->to, t->ends);
    find_tiles(r->to, t, starts);
    find_rows(r->to, t, starts);
    VEC_PUSH(&r->ctx->arena, *known, t);
    return t;
}

/* A group of n rows costs (n / height + 1/2) * (height + balanced rows), which is least at this height. */
static int choose_height(const Target *target, Expr rows, Expr groups)
{
    double group = (double)rows->max / (double)groups->max;
    if (2 * group <= 1)
        return 1;
    group = expr_is_constant(rows) ? group : fmin(group, TYPICAL_GROUP);
    double best = sqrt(2 * group * (target->is_gpu ? GPU_BALANCED_ROWS : CPU_BALANCED_ROWS));
    return (int)fmin(fmax(exp2(round(log2(best))), LEAST_HEIGHT), MOST_HEIGHT);
}

/* Whether an element of the node's result comes from the same row of its operands, and can't fail on padding.
 */
static bool keeps_rows(const Node *node)
{
    if (node->prim == PRIM_SLICE)
        return arg_as_axis(node->args[1]) == 1;
    return node_is(node, FAMILY_POINTWISE) && node->prim != PRIM_COPY && node->prim != PRIM_LAYOUT &&
           node->prim != PRIM_CHECK &&
           (!prim_divides(node->prim) || dtype_is_float(node->results[0]->type->dtype));
}

/* Gives NULL unless the old matrix follows row by row from one that is in tiles already. */
static Tensor *tiles_by_recomputing(Rewriter *r, Tiling *t, const Tensor *old, int *budget)
{
    Tensor *known = map_get(&t->tiled, old);
    const Node *node = old->node;
    if (known || !keeps_rows(node) || --*budget < 0)
        return known;
    Arg *args = arena_copy(&r->ctx->arena, node->args, node->arg_count * sizeof(Arg));
    bool follows = false;
    for (int i = 0; i < node->operand_count; i++)
        follows |= (args[i].tensor = tiles_by_recomputing(r, t, node->operands[i], budget)) != NULL;
    if (!follows)
        return NULL;
    for (int i = 0; i < node->operand_count; i++)
        if (!args[i].tensor)
            args[i].tensor = pick(r->to, rewrite_get(r, node->operands[i]), t->sources);
    if (node->prim == PRIM_SLICE)
        args[1] = arg_int(r->ctx, 2);
    known = build_primitive(r->to, node->prim, args, node->arg_count)->results[0];
    map_put(&r->ctx->arena, &t->tiled, old, known);
    return known;
}

/* Rows past the last end belong to no group. */
static Tensor *is_grouped(Graph *graph, Tensor *ends, Expr rows)
{
    Context *ctx = graph->ctx;
    Tensor *last = slice_of(graph, ends, 0, expr_offset(ctx, size_from_end(ends, 1), -1), expr_int(ctx, 1));
    return apply_to(graph, PRIM_LT, BUILD(graph, PRIM_IOTA, arg_size(rows)), last);
}

static Tensor *by_single_rows(Rewriter *r, const Node *node)
{
    Graph *graph = r->to;
    Tensor **x = rewrite_operands(r, node);
    const Shape *shape = &node->results[0]->type->shape;
    Tensor *matrices = pick_matrices(graph, x[1], find_groups(graph, shape->at[0], starts_of(graph, x[2])));
    Tensor *rows =
        reshape_to(graph, x[0], &(Shape){3, {shape->at[0], expr_int(r->ctx, 1), size_from_end(x[0], 1)}});
    Tensor *result =
        reshape_to(graph, BUILD(graph, PRIM_MATMUL, arg_tensor(rows), arg_tensor(matrices)), shape);
    return or_zero(graph, with_last_axis(graph, is_grouped(graph, x[2], shape->at[0]), shape->at[1]), result);
}

/* Gives the vector that the matrix repeats along its rows, or NULL. */
static Tensor *by_row(Graph *graph, const Tensor *matrix)
{
    const Node *node = matrix->node;
    Expr rows = size_from_end(matrix, 2);
    if (node->prim != PRIM_BROADCAST ||
        !shape_equal(&node->operands[0]->type->shape, &(Shape){2, {rows, expr_int(graph->ctx, 1)}}))
        return NULL;
    return reshape_to(graph, node->operands[0], &(Shape){1, {rows}});
}

static bool is_zero(const Tensor *x)
{
    Number value;
    return constant_value(x, &value) && !value.i;
}

/* Steps back from the matrix to the one that its rows are picked from, perhaps with zeros for some. `*rows`
 * holds numbers of rows, and follows along. Returns NULL if there is none. */
static Tensor *picked_from(Graph *graph, const Tensor *matrix, Tensor **rows, Tensor **is_kept)
{
    Context *ctx = graph->ctx;
    const Node *node = matrix->node;
    Tensor *const *x = node->operands;
    if (node->prim == PRIM_WHERE && is_zero(x[1]) && by_row(graph, x[0])) {
        Tensor *shows = BUILD(graph, PRIM_BITWISE_NOT, arg_tensor(lookup(graph, by_row(graph, x[0]), *rows)));
        *is_kept = apply_to(graph, PRIM_BITWISE_AND, *is_kept, shows);
        return x[2];
    }
    Index index = index_of_axes(ctx, &matrix->type->shape);
    if (node->prim != PRIM_GATHER || x[0]->type->shape.rank != 2 || !by_row(graph, x[1]) ||
        size_from_end(x[0], 1) != size_from_end(matrix, 1) ||
        tensor_as_index(ctx, x[2], &index) != index.at[1])
        return NULL;
    /* This gather checks the indices as the given one does, and at its line. */
    Tensor *given = lookup(graph, by_row(graph, x[1]), *rows);
    const Frame *outer = ctx->frame;
    ctx->frame = &(Frame){.loc = node->loc};
    Tensor *all = BUILD(graph, PRIM_IOTA, arg_size(size_from_end(x[0], 2)));
    *rows = BUILD(graph, PRIM_GATHER, arg_tensor(all), arg_tensors(ctx, &given, 1), node->args[2]);
    ctx->frame = outer;
    return x[0];
}

/* Hopper's producer gathers the rows itself, straight from the tokens that they were picked from. A row of
 * zeros below those stands for all padding, and costs no reading. Returns NULL if the rows were not picked.
 */
static Tensor *gathered_tiles(Graph *graph, const Tiling *t, Tensor *picked)
{
    Context *ctx = graph->ctx;
    Tensor *matrix = picked, *rows = t->sources, *is_kept = t->is_row;
    for (Tensor *earlier; (earlier = picked_from(graph, matrix, &rows, &is_kept));)
        matrix = earlier;
    if (matrix == picked)
        return NULL;
    Expr none = expr_int(ctx, 0);
    Tensor *padded = BUILD(graph, PRIM_PAD, arg_tensor(matrix), arg_shape(ctx, &(Shape){2, {none, none}}),
                           arg_shape(ctx, &(Shape){2, {expr_int(ctx, 1), none}}), arg_int(ctx, 0));
    Tensor *last = BUILD(graph, PRIM_SCALAR, arg_size(size_from_end(matrix, 2)), arg_dtype(DTYPE_I64));
    last = broadcast_to(graph, last, &rows->type->shape);
    rows = BUILD(graph, PRIM_WHERE, arg_tensor(is_kept), arg_tensor(rows), arg_tensor(last));
    return pick(graph, padded, laid_out(graph, rows, type_contiguous(ctx, DTYPE_I64, &rows->type->shape)));
}

/* Gathering rules out the largest tiles. Beside a wide matmul, a copy for TMA costs little. */
static bool producer_gathers(const Target *target, const Node *node)
{
    DType dtype = node->operands[0]->type->dtype;
    return target->wgmma && dtype_is_half(dtype) && !find_dequantize(node->operands[1], 1) &&
           size_from_end(node->operands[1], 1)->max <= MOST_GATHERING_COLUMNS &&
           expr_is_multiple(size_from_end(node->operands[0], 1), MATRIX_ALIGNMENT_BYTES / dtype_bytes(dtype));
}

static Tensor *multiply_tiles(Rewriter *r, const Node *node, Tiling *t)
{
    Graph *graph = r->to;
    Context *ctx = r->ctx;
    int budget = MAX_TILED_STEPS;
    Tensor *left = tiles_by_recomputing(r, t, node->operands[0], &budget);
    Tensor *rows = rewrite_get(r, node->operands[0]);
    if (!left && producer_gathers(r->data, node))
        left = gathered_tiles(graph, t, rows);
    left = left ? left : pick(graph, rows, t->sources);
    Tensor *right = pick_matrices(graph, rewrite_get(r, node->operands[1]), t->groups);
    const Shape *tiles = &t->groups->type->shape;
    Tensor *is_used =
        reshape_to(graph, slice_of(graph, t->is_row, 1, expr_int(ctx, 0), expr_int(ctx, 1)), tiles);
    Tensor *first = build_constant(graph, (Number){0}, DTYPE_I64, tiles);
    Tensor *whole = BUILD(graph, PRIM_SCALAR, arg_size(size_from_end(left, 1)), arg_dtype(DTYPE_I64));
    Tensor *end = or_zero(graph, is_used, broadcast_to(graph, whole, tiles));
    return BUILD(graph, PRIM_RANGED_MATMUL, arg_tensor(left), arg_tensor(right), arg_tensor(first),
                 arg_tensor(end));
}

static Tensor *flattened(Graph *graph, Tensor *tiles)
{
    const Shape *shape = &tiles->type->shape;
    return reshape_to(graph, tiles,
                      &(Shape){2, {expr_mul(graph->ctx, shape->at[0], shape->at[1]), shape->at[2]}});
}

static Tensor *rows_of_tiles(Graph *graph, const Tiling *t, Tensor *tiles)
{
    Tensor *exists = is_grouped(graph, t->ends, t->rows);
    Tensor *rows = pick(graph, flattened(graph, tiles), or_zero(graph, exists, t->places));
    return or_zero(graph, with_last_axis(graph, exists, size_from_end(rows, 1)), rows);
}

/* The tiles are rounded before their rows are taken out, so that they are stored narrow. */
static Tensor *by_rows(Rewriter *r, const Node *node)
{
    Expr rows = size_from_end(node->operands[0], 2);
    int height = choose_height(r->data, rows, size_from_end(node->operands[2], 1));
    if (height == 1)
        return by_single_rows(r, node);
    Tiling *t = tiling_for(r, node->operands[2], rows, height);
    Tensor *tiles = multiply_tiles(r, node, t);
    map_put(&r->ctx->arena, &t->tiled, node->results[0], tiles);
    const Node *user = only_user(node->results[0]);
    if (user && user->prim == PRIM_CONVERT)
        rewrite_set(r, user->results[0],
                    rows_of_tiles(r->to, t, convert_to(r->to, tiles, user->results[0]->type->dtype)));
    return rows_of_tiles(r->to, t, tiles);
}

/* Gives every group all the tiles' rows. Both operands' padding is zero, since either may hold infinities. */
static Tensor *padded_for_all(Graph *graph, const Tiling *t, Tensor *matrix)
{
    Tensor *rows = pick(graph, matrix, t->sources);
    rows = flattened(graph, or_zero(graph, with_last_axis(graph, t->is_row, size_from_end(rows, 1)), rows));
    return broadcast_to(
        graph, rows,
        &(Shape){3, {size_from_end(t->ends, 1), size_from_end(rows, 2), size_from_end(rows, 1)}});
}

static Tensor *by_k(Rewriter *r, const Node *node)
{
    Graph *graph = r->to;
    Tensor **x = rewrite_operands(r, node);
    const Tiling *t = tiling_for(r, node->operands[2], size_from_end(x[1], 2), K_RANGE_MULTIPLE);
    Tensor *left = transposed(graph, padded_for_all(graph, t, transposed(graph, x[0])));
    Tensor *right = padded_for_all(graph, t, x[1]);
    Tensor *first = apply_number(graph, PRIM_MUL, t->first_tiles, t->height);
    Tensor *end = apply_to(graph, PRIM_ADD, first, apply_number(graph, PRIM_MUL, t->tile_counts, t->height));
    return BUILD(graph, PRIM_RANGED_MATMUL, arg_tensor(left), arg_tensor(right), arg_tensor(first),
                 arg_tensor(end));
}

static Tensor *lowered(Rewriter *r, const Node *node)
{
    const Type *type = node->results[0]->type;
    for (int i = 0; i < node->operand_count; i++)
        if (shape_is_empty(&node->operands[i]->type->shape))
            return build_constant(r->to, (Number){0}, type->dtype, &type->shape);
    return (type->shape.rank == 2 ? by_rows : by_k)(r, node);
}

static void copy_or_lower(Rewriter *r, const Node *node)
{
    if (node->prim == PRIM_GROUPED_MATMUL)
        rewrite_set(r, node->results[0], lowered(r, node));
    else if (!node->result_count || !r->map[node->results[0]->id])
        rewrite_copy(r, node);
}

void pass_lower_grouped(Unit *unit)
{
    rewrite_module(unit->module, copy_or_lower, &unit->target);
}
