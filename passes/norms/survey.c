#include "passes/norms/survey.h"

#include "ir/plan/matmul_limits.h"
#include "ir/plan/resident_matmul.h"
#include "ir/plan/skinny_matmul.h"
#include "passes/simplify/legalize.h"
#include "passes/util/epilogues.h"
#include "passes/util/match.h"

enum {
    /* Folding stops paying at about these sizes. */
    LAYER_NORM_ELEMENTS = 1 << 20,
    RMS_NORM_ELEMENTS = 1 << 22,
    TILE_ROWS = 64,     /* of the smallest tile */
    TYPICAL_ROWS = 128, /* where they are dynamic */
    MAX_STEPS = 16      /* from a statistic to a matmul */
};

typedef struct {
    Context *ctx;
    const Unit *unit;
    const Origin *origins;
    NormSurvey found;
} Surveyor;

static bool is_on_tensor_cores(const Surveyor *s, const Node *node)
{
    return node->prim == PRIM_MATMUL && dtype_is_half(node->operands[0]->type->dtype) &&
           !matmul_is_scores(node) && !matmul_is_gemv(&s->unit->target, node);
}

static int count_reading_entries(const Module *module, const Global *global)
{
    int count = 0;
    VEC_EACH (entry, module->entries)
        count += graph_reads(*entry, global);
    return count;
}

/* Slices of one weight, such as a gate and its up projection, count as one use. */
static bool has_one_use(const Tensor *tensor)
{
    VEC_EACH (user, tensor->users)
        if (tensor->users.count > 1 && (*user)->prim != PRIM_SLICE)
            return false;
    return true;
}

/* Whether nothing else needs the weights, so that a scaled copy takes their place in memory. */
static bool is_replaceable(const Surveyor *s, const Tensor *weights)
{
    const Node *node = weights->node;
    if (!s->found.is_fixed[weights->id] || !has_one_use(weights))
        return false;
    if (node->kind == NODE_GLOBAL)
        return count_reading_entries(s->unit->module, node->global) == 1;
    for (int i = 0; i < node->operand_count; i++)
        if (shape_elements(s->ctx, &node->operands[i]->type->shape)->max > 1 &&
            !is_replaceable(s, node->operands[i]))
            return false;
    return true;
}

static bool can_scale_weights(const Surveyor *s, const Node *matmul, const Normalized *operand)
{
    const bool *is_fixed = s->found.is_fixed;
    const Tensor *weights = matmul->operands[1];
    for (int i = 0; i < operand->gain_count; i++)
        if (!is_fixed[operand->gains[i]->id])
            return false;
    return operand->norm.x->type->dtype == weights->type->dtype && is_fixed[weights->id] &&
           !tensor_is_dequantized(weights) && (!operand->shift || is_fixed[operand->shift->id]) &&
           (!operand->gain_count || is_replaceable(s, weights));
}

/* x times the gains is rounded before it is normalized. That loses nothing only where no mean is subtracted
 * later, and where the type has the range of f32. */
static bool can_scale_input(const Surveyor *s, const Node *matmul, const Normalized *operand)
{
    DType dtype = matmul->operands[0]->type->dtype;
    const Tensor *x = operand->norm.x;
    for (int i = 0; i < operand->gain_count; i++) {
        const Tensor *needed = s->origins[operand->gains[i]->id].latest;
        if (needed && needed->id >= s->origins[x->id].matmul->id)
            return false;
    }
    return !operand->is_centered && !operand->shift &&
           (dtype == DTYPE_BF16 || (!operand->gain_count && x->type->dtype == dtype));
}

/* Returns the matmul whose epilogue can make the row partials of x, or NULL. */
static const Node *find_producer(const Surveyor *s, const Tensor *x)
{
    const Tensor *product = s->origins[x->id].matmul;
    return product && is_on_tensor_cores(s, product->node) &&
                   size_from_end(product, 1) == size_from_end(x, 1) && expr_is_constant(size_from_end(x, 1))
               ? product->node
               : NULL;
}

static const Fold *plan_fold(const Surveyor *s, const Node *matmul)
{
    Fold fold;
    if (!is_on_tensor_cores(s, matmul) || matmul->results[0]->type->shape.rank != 2 ||
        s->found.is_fixed[matmul->operands[0]->id] ||
        !match_normalized(s->ctx, matmul->operands[0], &fold.operand) ||
        !find_producer(s, fold.operand.norm.x))
        return NULL;
    fold.scales_weights = can_scale_weights(s, matmul, &fold.operand);
    return fold.scales_weights || can_scale_input(s, matmul, &fold.operand)
               ? arena_copy(&s->ctx->arena, &fold, sizeof fold)
               : NULL;
}

/* Whether some kernel would still have to store the tensor, which has the shape of x. A later epilogue, as
 * for the residual after a norm, computes it again. */
static bool is_needed_whole(const Surveyor *s, const Norm *norm, const Tensor *tensor, int steps)
{
    VEC_EACH (item, tensor->users) {
        const Node *user = *item;
        const Fold *fold = s->found.folds[user->id];
        if (user == norm->squares ||
            (fold && fold->operand.norm.squares == norm->squares && user->operands[1] != tensor))
            continue;
        if (!steps || !(node_is(user, FAMILY_POINTWISE) || keeps_rows(s->ctx, user)))
            return true;
        const Tensor *host = s->origins[user->results[0]->id].matmul;
        bool joins_epilogue = host && host->node->id > norm->squares->id && is_on_tensor_cores(s, host->node);
        if (!joins_epilogue && is_needed_whole(s, norm, user->results[0], steps - 1))
            return true;
    }
    return false;
}

/* Whether the kernel keeps the SMs busy with tiles of 64 columns, by splitting K or the rows finely. */
static bool has_wide_tiles(const Target *target, const Node *matmul, Expr rows)
{
    Expr columns = size_from_end(matmul->results[0], 1), k = size_from_end(matmul->operands[0], 1);
    return tensor_is_dequantized(matmul->operands[1]) || matmul_is_skinny(target, rows, columns, k) ||
           matmul_resident_tiling(target, rows, columns, k, 1).rows;
}

static int64_t typical_rows(Expr rows)
{
    return rows->max < TYPICAL_ROWS ? rows->max : rows->min > TYPICAL_ROWS ? rows->min : TYPICAL_ROWS;
}

/* A block makes whole partials, so few rows need narrow ones to keep the SMs busy. Wide ones leave less to
 * join. Returns 0 if no width will do. */
static int choose_partial_columns(const Surveyor *s, const Norm *norm)
{
    const Tensor *product = s->origins[norm->x->id].matmul;
    Expr rows =
        expr_exact_div(s->ctx, shape_elements(s->ctx, &product->type->shape), size_from_end(product, 1));
    int64_t columns = size_from_end(product, 1)->constant,
            row_tiles = (typical_rows(rows) + TILE_ROWS - 1) / TILE_ROWS;
    bool is_wide = has_wide_tiles(&s->unit->target, product->node, rows);
    int chosen = 0;
    for (int width = LEAST_PARTIAL_COLUMNS; width <= ROW_PARTIAL_COLUMNS && columns % width == 0;
         width *= 2) {
        int64_t partials = columns / width;
        bool is_busy = 3 * row_tiles * partials >= s->unit->target.sm_count;
        if (partials > 1 && partials * (norm->sum ? 2 : 1) <= MAX_JOINED_PARTIALS &&
            (!chosen || is_busy || is_wide))
            chosen = width;
    }
    return chosen;
}

/* With many rows, the two epilogues take as long as an RMS norm's own kernel, and longer than a layer norm's.
 * So where the rows are dynamic, an RMS norm is judged by the fewest, and a layer norm by the most. */
static bool pays(const Surveyor *s, const Norm *norm)
{
    Expr elements = shape_elements(s->ctx, &norm->x->type->shape);
    return norm->sum ? elements->max <= LAYER_NORM_ELEMENTS : elements->min < RMS_NORM_ELEMENTS;
}

/* Takes the norm if that pays, and if its kernel then has nothing left to do. */
static void decide(Surveyor *s, const Normalized *operand)
{
    const Norm *norm = &operand->norm;
    int width = choose_partial_columns(s, norm);
    if (!width || !pays(s, norm) || s->found.norms[norm->squares->id] ||
        (norm->sum && s->found.norms[norm->sum->id]) ||
        is_needed_whole(s, norm, operand->scaled, MAX_STEPS) ||
        (norm->squares_deviations && is_needed_whole(s, norm, norm->squared, MAX_STEPS)))
        return;
    for (int i = 0; i < (norm->sum ? 2 : 1); i++) {
        const Node *sum = i ? norm->sum : norm->squares;
        s->found.norms[sum->id] = norm;
        s->found.partial_columns[sum->id] = width;
    }
}

NormSurvey survey_norms(const Unit *unit, const Graph *graph)
{
    Arena *arena = &graph->ctx->arena;
    int count = graph->nodes.count;
    Surveyor s = {graph->ctx,
                  unit,
                  find_all_origins(graph),
                  {NEW_ARRAY(arena, const Fold *, count), NEW_ARRAY(arena, const Norm *, count),
                   NEW_ARRAY(arena, int, count), find_fixed(graph)}};
    const Fold **folds = s.found.folds;
    VEC_EACH (node, graph->nodes)
        folds[(*node)->id] = plan_fold(&s, *node);
    for (int id = 0; id < count; id++)
        if (folds[id])
            decide(&s, &folds[id]->operand);
    for (int id = 0; id < count; id++) {
        const Norm *wanted = folds[id] ? &folds[id]->operand.norm : NULL,
                   *taken = wanted ? s.found.norms[wanted->squares->id] : NULL;
        if (!taken || (wanted->sum && wanted->sum != taken->sum))
            folds[id] = NULL;
    }
    return s.found;
}
