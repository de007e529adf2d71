/* Uses the GPU's fast exponential and division where the result is seen only after rounding to 16 bits.
 * Deciding it here, once for each node, gives a value the same bits in every kernel that recomputes it. */
#include "passes/simplify/fast_math.h"

#include "passes/passes.h"
#include "passes/util/rewrite.h"

/* The most that a node lets its operands be approximated, given that its result may be. */
static Visibility passes_on(const Node *node)
{
    switch (node->prim) {
    case PRIM_CONVERT:
    case PRIM_NEG:
    case PRIM_ABS:
    case PRIM_MUL:
    case PRIM_DIV:
    case PRIM_TANH:
    case PRIM_WHERE:
    case PRIM_CAT:
        return SEEN_ROUNDED;
    case PRIM_ADD:
    case PRIM_SUB:
    case PRIM_FMA:
    case PRIM_SUM:
    case PRIM_LOG:
        return SEEN_AFTER_SUMS;
    default:
        return node_is(node, FAMILY_VIEW) ? SEEN_ROUNDED : SEEN_EXACTLY;
    }
}

static Visibility least(Visibility a, Visibility b)
{
    return a < b ? a : b;
}

static Visibility visibility_of(const Tensor *tensor, const Visibility *later)
{
    if (tensor->type->dtype != DTYPE_F32)
        return dtype_is_half(tensor->type->dtype) ? SEEN_ROUNDED : SEEN_EXACTLY;
    Visibility seen = SEEN_ROUNDED;
    VEC_EACH (user, tensor->users) {
        seen = least(seen, passes_on(*user));
        if (seen != SEEN_EXACTLY)
            seen = least(seen, later[(*user)->results[0]->id]);
    }
    return seen;
}

Visibility *find_visibility(const Graph *graph)
{
    Visibility *all = NEW_ARRAY(&graph->ctx->arena, Visibility, graph->tensor_count);
    for (int id = graph->nodes.count - 1; id >= 0; id--) {
        const Node *node = graph->nodes.items[id];
        for (int i = 0; i < node->result_count; i++)
            all[node->results[i]->id] = visibility_of(node->results[i], all);
    }
    return all;
}

static bool adds_exponentials(const Tensor *tensor)
{
    const Node *node = tensor->node;
    while (node_is(node, FAMILY_VIEW) || node->prim == PRIM_SUM)
        node = node->operands[0]->node;
    if (node->prim == PRIM_ADD)
        return node->operands[0]->node->prim == PRIM_EXP || node->operands[1]->node->prim == PRIM_EXP;
    return node->prim == PRIM_EXP;
}

/* A quotient that goes into a sum stays exact, since x - mean(x) must be 0 for a constant x, unless its
 * divisor has the error of an exponential anyway. */
static Prim fast_form(const Node *node, const Visibility *visibility)
{
    Visibility seen = node->result_count ? visibility[node->results[0]->id] : SEEN_EXACTLY;
    if (node->prim == PRIM_EXP && seen != SEEN_EXACTLY)
        return PRIM_FAST_EXP;
    if (node->prim == PRIM_DIV &&
        seen >= (adds_exponentials(node->operands[1]) ? SEEN_AFTER_SUMS : SEEN_ROUNDED))
        return PRIM_FAST_DIV;
    return node->prim;
}

static void copy_or_approximate(Rewriter *r, const Node *node)
{
    if (!r->state)
        r->state = find_visibility(r->from);
    Prim prim = fast_form(node, r->state);
    if (prim == node->prim)
        rewrite_copy(r, node);
    else
        rewrite_set(r, node->results[0],
                    build_primitive(r->to, prim, rewrite_args(r, node), node->arg_count)->results[0]);
}

/* The load step runs once, and stays exact. */
void pass_fast_math(Unit *unit)
{
    if (!unit->target.is_gpu)
        return;
    VEC_EACH (entry, unit->module->entries)
        *entry = rewrite_graph(*entry, copy_or_approximate, NULL);
}
