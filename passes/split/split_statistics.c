/* Cuts a reduction along the rows of a matmul into row partials, which the matmul's epilogue can make, and a
 * reduction of those. The matmul's result is then not read again, and if nothing else needs it, never
 * written. That covers sums, extremes, argmax, logsumexp and cross-entropy.
 *
 * Two reductions that need the row's maximum get by with the partial's: a sum of exponentials, and the search
 * for the maximum's place. Where the row itself is used with a statistic, as in a norm or a softmax, one
 * kernel reads it once for both, and nothing is gained here. fold_norms.c takes the norms before matmuls. */
#include <math.h>

#include "ir/plan/matmul_limits.h"
#include "passes/passes.h"
#include "passes/simplify/fold.h"
#include "passes/simplify/simplify.h"
#include "passes/util/match.h"
#include "passes/util/statistics.h"

enum { VECTOR_ELEMENTS = 8, MAX_PICK_DEPTH = 6 };

typedef struct {
    bool is_absorbed; /* by a statistic, which is its only use */
    Statistic statistic;
    /* Only a matmul's result has these. */
    bool is_reduced, is_stored, is_read_again;
} Facts;

typedef struct {
    const Origin *origins;
    Facts *facts;
} Survey;

static Facts *matmul_of(const Survey *survey, const Tensor *tensor)
{
    const Tensor *matmul = survey->origins[tensor->id].matmul;
    return matmul ? &survey->facts[matmul->id] : NULL;
}

/* Whether the partials along the tensor's last axis are partials of a matmul's rows. */
static bool has_row_partials(const Origin *origins, const Tensor *x)
{
    if (!origins[x->id].matmul || !x->type->shape.rank || x->type->shape.rank == MAX_RANK)
        return false;
    Expr length = size_from_end(x, 1), columns = size_from_end(origins[x->id].matmul, 1);
    return length->max > 1 && (length == columns || (expr_is_multiple(length, ROW_PARTIAL_COLUMNS) &&
                                                     expr_is_multiple(columns, ROW_PARTIAL_COLUMNS)));
}

/* Marks what lies between the statistic and its row. */
static void absorb(const Survey *survey, const Tensor *tensor)
{
    for (; !matmul_of(survey, tensor); tensor = tensor->node->operands[0])
        survey->facts[tensor->id].is_absorbed = true;
}

static void note_use(const Survey *survey, const Node *node, Facts *matmul)
{
    const Tensor *result = node->result_count ? node->results[0] : NULL;
    if (result && (survey->facts[result->id].is_absorbed || survey->facts[result->id].statistic.form ||
                   (matmul_of(survey, result) == matmul && node->prim != PRIM_LAYOUT)))
        return;
    const Tensor *latest = result ? survey->origins[result->id].latest : NULL;
    matmul->is_stored = true;
    matmul->is_read_again |= latest && reduces_just_rows(latest->node);
}

static Survey *take_survey(const Graph *graph)
{
    Context *ctx = graph->ctx;
    Survey *survey = NEW(&ctx->arena, Survey);
    *survey = (Survey){find_origins(graph), NEW_ARRAY(&ctx->arena, Facts, graph->tensor_count)};
    VEC_EACH (node, graph->nodes) {
        Statistic statistic = match_statistic(ctx, survey->origins, *node);
        if (!statistic.form || !has_row_partials(survey->origins, statistic.x))
            continue;
        survey->facts[(*node)->results[0]->id].statistic = statistic;
        matmul_of(survey, statistic.x)->is_reduced |= statistic.form != FORM_PICK;
        absorb(survey, (*node)->operands[0]);
    }
    VEC_EACH (node, graph->nodes)
        for (int i = 0; i < (*node)->operand_count; i++)
            if (matmul_of(survey, (*node)->operands[i]))
                note_use(survey, *node, matmul_of(survey, (*node)->operands[i]));
    return survey;
}

/* An epilogue that must store unaligned rows leaves each thread too few neighbours. */
static bool pays(const Survey *survey, const Statistic *statistic)
{
    const Facts *matmul = matmul_of(survey, statistic->x);
    Expr columns = size_from_end(survey->origins[statistic->x->id].matmul, 1);
    bool is_a_partial =
        statistic->form == FORM_PLAIN && expr_is(size_from_end(statistic->x, 1), ROW_PARTIAL_COLUMNS);
    return matmul->is_reduced && !matmul->is_read_again && !is_a_partial &&
           (!matmul->is_stored ||
            (statistic->form != FORM_PICK && expr_is_multiple(columns, VECTOR_ELEMENTS)));
}

/* Reduces [..., columns] to [..., partials]. */
static Tensor *row_partials(Graph *graph, Prim prim, Tensor *x)
{
    Context *ctx = graph->ctx;
    Shape shape = x->type->shape;
    int last = shape.rank++;
    shape.at[last] = expr_int(ctx, ROW_PARTIAL_COLUMNS);
    shape.at[last - 1] = expr_ceil_div(ctx, shape.at[last - 1], shape.at[last]);
    x = pad_last(graph, x, expr_scale(ctx, shape.at[last - 1], ROW_PARTIAL_COLUMNS),
                 number_identity(prim_combiner(prim), x->type->dtype));
    return BUILD(graph, prim, arg_tensor(reshape_to(graph, x, &shape)), arg_axes(ctx, &last, 1));
}

/* The other way, by repeating. */
static Tensor *stretch_partials(Graph *graph, Tensor *partials, Expr columns)
{
    Context *ctx = graph->ctx;
    Shape shape = partials->type->shape, flat = shape;
    int last = shape.rank++;
    shape.at[last] = expr_int(ctx, 1);
    Tensor *column = reshape_to(graph, partials, &shape);
    shape.at[last] = expr_int(ctx, ROW_PARTIAL_COLUMNS);
    flat.at[last - 1] = expr_scale(ctx, flat.at[last - 1], ROW_PARTIAL_COLUMNS);
    return slice_of(graph, reshape_to(graph, broadcast_to(graph, column, &shape), &flat), last - 1,
                    expr_int(ctx, 0), columns);
}

static Tensor *choose(Graph *graph, Tensor *condition, Tensor *x, Number otherwise)
{
    Tensor *rest = build_constant(graph, otherwise, x->type->dtype, &x->type->shape);
    return BUILD(graph, PRIM_WHERE, arg_tensor(condition), arg_tensor(x), arg_tensor(rest));
}

/* An infinite maximum shifts its partial by 0. The sum is then 0 or infinite, and stays so. */
static Tensor *partial_exponentials(Graph *graph, Tensor *x, Tensor *shift)
{
    Tensor *top = row_partials(graph, PRIM_AMAX, x);
    Tensor *is_finite = apply_number(graph, PRIM_LT, BUILD(graph, PRIM_ABS, arg_tensor(top)), INFINITY);
    Tensor *own_shift =
        stretch_partials(graph, choose(graph, is_finite, top, (Number){0}), size_from_end(x, 1));
    Tensor *terms = BUILD(graph, PRIM_EXP, arg_tensor(apply_to(graph, PRIM_SUB, x, own_shift)));
    Tensor *sums = row_partials(graph, PRIM_SUM, terms);
    return apply_to(graph, PRIM_MUL, sums,
                    BUILD(graph, PRIM_EXP, arg_tensor(apply_to(graph, PRIM_SUB, top, shift))));
}

static Tensor *where_best(Graph *graph, Prim prim, Tensor *x, Tensor *best, Tensor *found, bool finds_nan)
{
    Tensor *is_best = apply_to(graph, PRIM_EQ, x, best);
    if (finds_nan)
        is_best = apply_to(graph, PRIM_BITWISE_OR, is_best, apply_to(graph, PRIM_NE, x, x));
    return choose(graph, is_best, found, number_identity(prim_combiner(prim), found->type->dtype));
}

/* Every partial has its extreme somewhere, so the first position can be sought in 32 bits. */
static Tensor *partial_search(Rewriter *r, Prim prim, const Statistic *statistic)
{
    Graph *graph = r->to;
    Tensor *x = rewrite_get(r, statistic->x), *found = rewrite_get(r, statistic->found);
    DType dtype = found->type->dtype;
    Expr columns = size_from_end(x, 1);
    if (prim == PRIM_AMIN && columns->max <= INT32_MAX && dtype == DTYPE_I64 &&
        (statistic->finds_nan || !dtype_is_float(x->type->dtype)) &&
        counts_along(r->ctx, found, found->type->shape.rank - 1))
        found = convert_to(graph, found, DTYPE_I32);
    Tensor *best = row_partials(graph, before_reshapes(r->ctx, statistic->by_row)->node->prim, x);
    found = where_best(graph, prim, x, stretch_partials(graph, best, columns), found, statistic->finds_nan);
    found = convert_to(graph, row_partials(graph, prim, found), dtype);
    return where_best(graph, prim, best, rewrite_get(r, statistic->by_row), found, statistic->finds_nan);
}

/* Looking the position up among all positions checks it and wraps it as the gather would. */
static Tensor *pick_by_partials(Rewriter *r, const Node *gather, const Statistic *statistic)
{
    Context *ctx = r->ctx;
    Graph *graph = r->to;
    Tensor *x = rewrite_get(r, statistic->x), *wanted = rewrite_get(r, statistic->by_row);
    DType dtype = x->type->dtype;
    Shape column = x->type->shape;
    int last = column.rank - 1;
    Tensor *all = convert_to(graph, BUILD(graph, PRIM_IOTA, arg_size(column.at[last])), DTYPE_I32);
    column.at[last] = expr_int(ctx, 1);
    wanted = reshape_to(graph, wanted, &column);
    wanted = BUILD(graph, PRIM_GATHER, arg_tensor(all), arg_tensors(ctx, &wanted, 1), gather->args[2]);
    Tensor *is_wanted = apply_to(graph, PRIM_EQ, broadcast_to(graph, all, &x->type->shape), wanted);
    x = convert_to(graph, x, dtype_compute(dtype));
    Tensor *partials = row_partials(
        graph, PRIM_AMAX, choose(graph, is_wanted, x, number_identity(PRIM_MAXIMUM, x->type->dtype)));
    Tensor *picked = BUILD(graph, PRIM_AMAX, arg_tensor(partials), arg_axes(ctx, &last, 1));
    return reshape_to(graph, convert_to(graph, picked, dtype), &gather->results[0]->type->shape);
}

static Tensor *split(Rewriter *r, const Node *node, const Statistic *statistic)
{
    Tensor *x = rewrite_get(r, statistic->x);
    if (statistic->form == FORM_PICK)
        return pick_by_partials(r, node, statistic);
    Tensor *partials = statistic->form == FORM_PLAIN ? row_partials(r->to, node->prim, x)
                       : statistic->form == FORM_SEARCH
                           ? partial_search(r, node->prim, statistic)
                           : partial_exponentials(r->to, x, rewrite_get(r, statistic->by_row));
    return SIMPLE(r->to, node->prim, arg_tensor(partials), node->args[1]);
}

static void copy_or_split(Rewriter *r, const Node *node)
{
    if (!r->state)
        r->state = take_survey(r->from);
    const Survey *survey = r->state;
    const Statistic *statistic = node->result_count ? &survey->facts[node->results[0]->id].statistic : NULL;
    if (statistic && statistic->form && pays(survey, statistic))
        rewrite_set(r, node->results[0], split(r, node, statistic));
    else
        rewrite_copy(r, node);
}

/* Whether it is a few pointwise steps from a matmul's epilogue, as a log-softmax is. */
static bool follows_epilogue(const Origin *origins, const Tensor *tensor, int depth)
{
    if (origins[tensor->id].matmul || !depth || !node_is(tensor->node, FAMILY_POINTWISE))
        return origins[tensor->id].matmul;
    for (int i = 0; i < tensor->node->operand_count; i++)
        if (follows_epilogue(origins, tensor->node->operands[i], depth - 1))
            return true;
    return false;
}

static Tensor *pick_early(Rewriter *r, const Node *gather, const Tensor *tensor, int depth)
{
    const Origin *origins = r->state;
    const Node *node = tensor->node;
    if (origins[tensor->id].matmul || node->prim == PRIM_COPY || node->prim == PRIM_LAYOUT ||
        !follows_epilogue(origins, tensor, depth))
        return rewrite_on(r, gather, rewrite_get(r, tensor));
    Arg *args = arena_copy(&r->ctx->arena, node->args, node->arg_count * sizeof(Arg));
    for (int i = 0; i < node->operand_count; i++)
        args[i].tensor = pick_early(r, gather, node->operands[i], depth - 1);
    return build_primitive(r->to, node->prim, args, node->arg_count)->results[0];
}

/* What is computed from a row and its statistics, only to pick one element, is computed from that element. */
static void copy_or_pick_early(Rewriter *r, const Node *node)
{
    if (!r->state)
        r->state = (void *)find_origins(r->from);
    const Origin *origins = r->state;
    const Tensor *latest = node->prim == PRIM_GATHER ? origins[node->operands[0]->id].latest : NULL;
    if (latest && reduces_just_rows(latest->node) && only_user(node->operands[0]) &&
        match_statistic(r->ctx, origins, node).form)
        rewrite_set(r, node->results[0], pick_early(r, node, node->operands[0], MAX_PICK_DEPTH));
    else
        rewrite_copy(r, node);
}

void pass_split_statistics(Unit *unit)
{
    if (!matmul_makes_partials(&unit->target) || unit->no_fusion)
        return;
    rewrite_module(unit->module, copy_or_pick_early, NULL);
    pass_dce(unit);
    rewrite_module(unit->module, copy_or_split, NULL);
}
