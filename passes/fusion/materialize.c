#include "passes/fusion/materialize.h"

#include "ir/target/cost.h"
#include "passes/layout/tall.h"
#include "passes/weights/stack.h"
enum {
    CHEAP_WORK = 8,          /* operations that cost less to repeat than to store and load */
    LEAST_WORK_PER_BYTE = 8, /* on any target, since storing a tensor may also cost a launch */
    MAX_WORK = 1 << 20,
    MAX_DEPTH = 256,
    LARGE_ELEMENTS = 1 << 24,
    SPARSE_SHARE = 64,
    MAX_MIXES = 3,
    BLOCK_ELEMENTS = 128,
    LARGE_TABLE_SHARE = 8,
    MAX_SOURCE_BITS = 48
};

typedef enum { REPEATED_NEVER, REPEATED_BY_BROADCAST, REPEATED_BY_WINDOWS, REPEATED_BY_MATMUL } Repetition;

/* What it costs to recompute a tensor where it is used. */
typedef struct {
    int work, depth;
    const Tensor *full_read; /* a tensor that is read once for each element, or a view of it */
    bool reads_more;
    /* An index grows by a factor with each lookup, and each reshape of what has been rearranged. */
    int mixes;
    bool is_rearranged;
    uint64_t sources; /* a bit for each materialized tensor that it reads, by a hash */
    bool is_shuffled; /* data picks each element from a tensor that is about as large */
    bool is_index;    /* arithmetic on positions alone */
} Cost;

typedef struct {
    /* The epilogue of a root is what follows it one to one. */
    const Tensor *latest;    /* the last root that this depends on */
    bool is_in_epilogue;     /* of `latest` */
    int open_uses;           /* of a root: uses of its epilogue that the sweep has not reached */
    const Tensor *narrowest; /* of a root: the best tensor that all the rest of its epilogue hangs on */
    bool is_score;           /* computed inside an attention kernel */
    Cost cost;
    bool is_optional; /* materialized only because of its cost */
    /* The remaining fields say how the tensor is used. */
    const Node *context; /* what decides the index at which it is needed */
    bool is_shared;      /* it has more than one such context */
    Repetition repetition;
    bool is_by_score; /* an attention kernel needs an element of it for each score */
} Facts;

typedef struct {
    Materialized materialized;
    const Target *target;
    Facts *facts;
    int work_per_byte; /* of an element, up to which a few users each recompute it */
} Chooser;

static int element_bytes(const Tensor *tensor)
{
    return dtype_bytes(tensor->type->dtype);
}

static int *count_matmuls(const Graph *graph)
{
    int *matmuls = NEW_ARRAY(&graph->ctx->arena, int, graph->tensor_count);
    VEC_EACH (item, graph->nodes) {
        const Node *node = *item;
        int most = 0;
        for (int i = 0; i < node->operand_count; i++)
            most = matmuls[node->operands[i]->id] > most ? matmuls[node->operands[i]->id] : most;
        for (int i = 0; i < node->result_count; i++)
            matmuls[node->results[i]->id] = most + node_is(node, FAMILY_CONTRACT);
    }
    return matmuls;
}

bool tensor_comes_later(const Materialized *materialized, const Tensor *a, const Tensor *b)
{
    int lead = materialized->matmuls[a->id] - materialized->matmuls[b->id];
    return lead ? lead > 0 : a->id > b->id;
}

static void extend_epilogue(Chooser *chooser, const Node *node)
{
    const Tensor *result = node->results[0];
    Facts *facts = &chooser->facts[result->id];
    for (int i = 0; i < node->operand_count; i++) {
        const Tensor *latest = chooser->facts[node->operands[i]->id].latest;
        if (latest && (!facts->latest || tensor_comes_later(&chooser->materialized, latest, facts->latest)))
            facts->latest = latest;
    }
    if (!facts->latest || !node_is_one_to_one(node))
        return;
    int uses = 0;
    for (int i = 0; i < node->operand_count; i++) {
        const Facts *operand = &chooser->facts[node->operands[i]->id];
        if (operand->latest == facts->latest && !operand->is_in_epilogue)
            return;
        if (operand->latest == facts->latest)
            uses++;
    }
    facts->is_in_epilogue = true;
    Facts *head = &chooser->facts[facts->latest->id];
    head->open_uses -= uses;
    if (!head->open_uses && node_is(node, FAMILY_POINTWISE) &&
        element_bytes(result) <= element_bytes(head->narrowest))
        head->narrowest = result;
    head->open_uses += result->users.count;
}

static bool is_score(const Chooser *chooser, const Node *node)
{
    if (node_holds_scores(node) || !node->result_count)
        return false;
    for (int i = 0; i < node->operand_count; i++)
        if (chooser->facts[node->operands[i]->id].is_score)
            return true;
    VEC_EACH (user, node->results[0]->users)
        if (node_names_matmul(*user, node->results[0]))
            return true;
    return false;
}

static void choose_required(Chooser *chooser, const Graph *graph)
{
    bool *is_materialized = chooser->materialized.contains;
    VEC_EACH (item, graph->nodes) {
        const Node *node = *item;
        if (is_score(chooser, node)) {
            chooser->facts[node->results[0]->id].is_score = true;
        } else if (node->kind == NODE_OUTPUT) {
            is_materialized[node->operands[0]->id] = true;
        } else if (node_is_root(node)) {
            for (int i = 0; node_is_call(node) && i < node->operand_count; i++)
                is_materialized[node->operands[i]->id] = true;
            for (int i = 0; i < node->result_count; i++) {
                const Tensor *result = node->results[i];
                chooser->facts[result->id] = (Facts){.latest = result,
                                                     .is_in_epilogue = !node_stands_alone(node),
                                                     .open_uses = result->users.count,
                                                     .narrowest = result};
                is_materialized[result->id] = true;
            }
        } else {
            is_materialized[node->results[0]->id] =
                node->kind != NODE_PRIMITIVE || node->prim == PRIM_LAYOUT || node->prim == PRIM_CHECK;
            extend_epilogue(chooser, node);
        }
    }
    for (int id = 0; id < graph->tensor_count; id++)
        if (chooser->facts[id].narrowest)
            is_materialized[chooser->facts[id].narrowest->id] = true;
}

static int work_of(const Node *node)
{
    if (node->prim == PRIM_CAT)
        return node->operand_count - 1;
    if (!node_is(node, FAMILY_POINTWISE) || node->prim == PRIM_CONVERT)
        return 0;
    bool is_slow = prim_is_library_function(node->prim) || prim_divides(node->prim) ||
                   node->prim == PRIM_FAST_EXP || node->prim == PRIM_SQRT || node->prim == PRIM_RSQRT;
    return is_slow ? CHEAP_WORK + 1 : 1;
}

/* Whether a reshape only adds and drops axes of size 1. */
static bool keeps_sizes(const Node *reshape)
{
    const Shape *from = &reshape->operands[0]->type->shape, *to = &reshape->results[0]->type->shape;
    for (int i = 0, j = 0;; i++, j++) {
        while (i < from->rank && expr_is(from->at[i], 1))
            i++;
        while (j < to->rank && expr_is(to->at[j], 1))
            j++;
        if (i == from->rank || j == to->rank || from->at[i] != to->at[j])
            return i == from->rank && j == to->rank;
    }
}

/* Each of these positions picks many elements, as a page table does. A chain of such lookups is short. */
static bool picks_blocks(Context *ctx, const Tensor *positions)
{
    return positions->node->prim == PRIM_BROADCAST &&
           shape_elements(ctx, &positions->node->operands[0]->type->shape)->max <=
               shape_elements(ctx, &positions->type->shape)->max / BLOCK_ELEMENTS;
}

static bool shuffles(Context *ctx, const Node *gather, const Tensor *positions)
{
    const Type *type = positions->type;
    return type->shape.rank && !expr_is(type->strides.at[type->shape.rank - 1], 0) &&
           shape_elements(ctx, &gather->operands[0]->type->shape)->max >=
               shape_elements(ctx, &type->shape)->max / LARGE_TABLE_SHARE;
}

static void add_cost(Chooser *chooser, const Node *node, int position)
{
    const Tensor *result = node->results[0], *operand = node->operands[position];
    Cost *cost = &chooser->facts[result->id].cost, source = chooser->facts[operand->id].cost;
    if (chooser->materialized.contains[operand->id])
        source = (Cost){.full_read = operand,
                        .sources = (uint64_t)1 << hash_combine(1, (uint64_t)operand->id) % 64};
    if (node->prim == PRIM_GATHER && position && picks_blocks(chooser->materialized.ctx, operand))
        source.mixes = 0;
    cost->is_index &= source.is_index;
    cost->is_shuffled |= node->prim == PRIM_GATHER && position
                             ? !source.is_index && shuffles(chooser->materialized.ctx, node, operand)
                             : source.is_shuffled && node->prim != PRIM_BROADCAST;
    cost->depth = source.depth >= cost->depth ? source.depth + 1 : cost->depth;
    cost->sources |= source.sources;
    bool mixes = node->prim == PRIM_RESHAPE ? source.is_rearranged && !keeps_sizes(node)
                                            : node->prim == PRIM_GATHER && position && !source.is_index;
    cost->mixes = source.mixes + mixes > cost->mixes ? source.mixes + mixes : cost->mixes;
    cost->is_rearranged |= node->prim == PRIM_RESHAPE || node_is(node, FAMILY_POINTWISE)
                               ? source.is_rearranged && !mixes
                               : node->prim != PRIM_BROADCAST || source.is_rearranged;
    if (!position || operand != node->operands[position - 1])
        cost->work = cost->work + source.work < MAX_WORK ? cost->work + source.work : MAX_WORK;
    /* Choosing among pieces costs about as much as a read, and so does a position that comes from memory. */
    cost->reads_more |= (node->prim == PRIM_CAT && source.full_read) ||
                        (node->prim == PRIM_GATHER && position && !source.is_index);
    if (node->prim == PRIM_BROADCAST || !source.full_read)
        return;
    cost->reads_more |= source.reads_more || (cost->full_read && cost->full_read != source.full_read);
    cost->full_read = node_is(node, FAMILY_POINTWISE) ? source.full_read : result;
}

static void measure(Chooser *chooser, const Node *node)
{
    const Tensor *result = node->results[0];
    Cost *cost = &chooser->facts[result->id].cost;
    *cost = (Cost){.work = work_of(node),
                   .is_index = result->type->dtype == DTYPE_I64 || result->type->dtype == DTYPE_BOOL};
    for (int i = 0; i < node->operand_count; i++)
        add_cost(chooser, node, i);
    /* What depends on no element is worked out once, or folds into an index. */
    bool is_uniform = !cost->sources && !result->type->shape.rank;
    bool folds = cost->is_index && cost->depth < CHEAP_WORK * CHEAP_WORK / 2;
    if (is_uniform || folds)
        cost->work = 0;
    if (!chooser->facts[result->id].is_score && (cost->depth > MAX_DEPTH || cost->mixes > MAX_MIXES ||
                                                 __builtin_popcountll(cost->sources) > MAX_SOURCE_BITS))
        chooser->materialized.contains[result->id] = true;
}

/* A few elements of a large matmul are taken out at once, so that its other users can be the last to read
 * it. */
static bool picks_from_matmul(const Chooser *chooser, const Node *node)
{
    if (node->prim != PRIM_GATHER || node->operands[0]->users.count < 2)
        return false;
    Context *ctx = chooser->materialized.ctx;
    const Facts *source = &chooser->facts[node->operands[0]->id];
    int64_t elements = shape_elements(ctx, &node->operands[0]->type->shape)->max;
    return source->is_in_epilogue && source->latest->node->prim == PRIM_MATMUL &&
           elements >= LARGE_ELEMENTS &&
           shape_elements(ctx, &node->results[0]->type->shape)->max <= elements / SPARSE_SHARE;
}

static bool deserves_memory(const Chooser *chooser, const Node *node, bool everything)
{
    const Tensor *result = node->results[0];
    const Facts *facts = &chooser->facts[result->id];
    if (facts->is_score || node_is(node, FAMILY_VIEW) || (!facts->cost.sources && !facts->cost.work))
        return false;
    if (tensor_is_dequantized(result) || node_is_stack(chooser->materialized.ctx, chooser->target, node))
        return false;
    if (everything || picks_from_matmul(chooser, node))
        return true;
    /* A mask from positions, or the hash that makes one, would take memory for each score. */
    DType dtype = result->type->dtype;
    if (facts->is_by_score && !facts->cost.full_read && (dtype == DTYPE_BOOL || dtype == DTYPE_I32))
        return false;
    bool widens = node->prim == PRIM_CONVERT && element_bytes(result) > element_bytes(node->operands[0]);
    /* Attention has too few warps to hide a scattered load for each score. */
    if (chooser->target->is_gpu && facts->is_by_score && facts->cost.is_shuffled && !facts->repetition &&
        !widens)
        return true;
    if (widens || node->prim == PRIM_PAD || node->prim == PRIM_GATHER)
        return false;
    if (facts->repetition == REPEATED_BY_MATMUL)
        return facts->cost.work > 0 || node->prim == PRIM_CONVERT;
    if (facts->repetition && facts->cost.work > (facts->repetition == REPEATED_BY_WINDOWS ? 1 : CHEAP_WORK))
        return true;
    /* A live batch norm's shift joins the kernel that makes its scale, and is then one load for its users. */
    if (facts->is_optional && !facts->latest && facts->repetition == REPEATED_BY_BROADCAST &&
        facts->cost.reads_more)
        return true;
    return facts->is_shared &&
           (facts->cost.work > chooser->work_per_byte * element_bytes(result) || facts->cost.reads_more);
}

static Repetition repetition_by(const Chooser *chooser, const Node *node, int operand)
{
    Context *ctx = chooser->materialized.ctx;
    if (!operand && matmul_runs_tall(ctx, chooser->target, node))
        return REPEATED_NEVER;
    if ((node_is_matmul(node) && operand < 2) || node->prim == PRIM_FP8_MATMUL ||
        (node_holds_scores(node) && operand == 2))
        return REPEATED_BY_MATMUL;
    if (operand || (node->prim != PRIM_BROADCAST && node->prim != PRIM_GATHER))
        return REPEATED_NEVER;
    Expr before = shape_elements(ctx, &node->operands[0]->type->shape);
    Expr after = shape_elements(ctx, &node->results[0]->type->shape);
    if (expr_proves_less_equal(ctx, after, before))
        return REPEATED_NEVER;
    return node->prim == PRIM_GATHER ? REPEATED_BY_WINDOWS : REPEATED_BY_BROADCAST;
}

static void pass_uses_down(Chooser *chooser, const Node *node)
{
    const Facts *facts = &chooser->facts[node->results[0]->id];
    bool is_inlined = !chooser->materialized.contains[node->results[0]->id];
    for (int i = 0; i < node->operand_count; i++) {
        Facts *operand = &chooser->facts[node->operands[i]->id];
        const Node *context = is_inlined && node_is(node, FAMILY_POINTWISE) ? facts->context : node;
        operand->is_shared |=
            (operand->context && operand->context != context) || (is_inlined && facts->is_shared);
        operand->context = context;
        operand->is_by_score |=
            (node->prim == PRIM_ATTEND && i > 2) ||
            (is_inlined && (facts->is_score || facts->is_by_score) && node->prim != PRIM_BROADCAST);
        Repetition repetition = repetition_by(chooser, node, i);
        if (is_inlined && facts->repetition > repetition)
            repetition = facts->repetition;
        if (repetition > operand->repetition)
            operand->repetition = repetition;
    }
}

Materialized materialized_choose(const Graph *graph, const Target *target, bool everything)
{
    Arena *arena = &graph->ctx->arena;
    int balance = cost_operations_per_byte(target);
    Chooser chooser = {.materialized = {.ctx = graph->ctx,
                                        .matmuls = count_matmuls(graph),
                                        .contains = NEW_ARRAY(arena, bool, graph->tensor_count),
                                        .replaces = NEW_ARRAY(arena, const Tensor *, graph->tensor_count),
                                        .layout = NEW_ARRAY(arena, const Type *, graph->tensor_count)},
                       .target = target,
                       .facts = NEW_ARRAY(arena, Facts, graph->tensor_count),
                       .work_per_byte = balance > LEAST_WORK_PER_BYTE ? balance : LEAST_WORK_PER_BYTE};
    choose_required(&chooser, graph);
    VEC_EACH (node, graph->nodes)
        if ((*node)->kind == NODE_PRIMITIVE && !node_is_root(*node))
            measure(&chooser, *node);
    for (int i = graph->nodes.count - 1; i >= 0; i--) {
        const Node *node = graph->nodes.items[i];
        if (node->kind != NODE_PRIMITIVE || !node->result_count)
            continue;
        int id = node->results[0]->id;
        chooser.facts[id].is_optional =
            !chooser.materialized.contains[id] && deserves_memory(&chooser, node, everything);
        chooser.materialized.contains[id] |= chooser.facts[id].is_optional;
        pass_uses_down(&chooser, node);
    }
    /* The tensors that were just materialized make what follows them cheaper. */
    VEC_EACH (item, graph->nodes) {
        const Node *node = *item;
        if (node->kind != NODE_PRIMITIVE || node_is_root(node))
            continue;
        measure(&chooser, node);
        if (chooser.facts[node->results[0]->id].is_optional)
            chooser.materialized.contains[node->results[0]->id] = deserves_memory(&chooser, node, everything);
    }
    return chooser.materialized;
}
