/* Decides which materialized tensors share a kernel. Each starts as a group of its own, and is merged
 * greedily with every group that it reads, or shares a large input with, if one kernel can then compute them
 * all. GEMV fusion, column partials and horizontal fusion then work on what is left. */
#include "passes/fusion/merge.h"

enum { MAX_SIBLINGS = 3, SMALL_POINTS = 1 << 18 };

bool tensors_hold(TensorList tensors, const Tensor *tensor)
{
    VEC_EACH (each, tensors)
        if (*each == tensor)
            return true;
    return false;
}

bool group_epilogues_hold(const Group *group, const Tensor *tensor)
{
    VEC_EACH (epilogue, group->epilogues)
        if (tensors_hold(epilogue->group->members, tensor))
            return true;
    return false;
}

const Node *group_root(const Group *group)
{
    VEC_EACH (member, group->members)
        if (node_is_root((*member)->node))
            return (*member)->node;
    return NULL;
}

const Type *group_layout(const Materialized *materialized, const Group *group, const Tensor *stored)
{
    return group->copied ? group->copy_layout : materialized->layout[stored->id];
}

static void merge_owners(Grouper *grouper, const Tensor *result, const Tensor *other, bool reads_other)
{
    Group *own = grouper->group_of[result->id], *theirs = grouper->group_of[other->id];
    const char *refusal = own == theirs ? NULL : grouper_merge(grouper, own, theirs);
    if (refusal && reads_other && !theirs->boundary)
        theirs->boundary = refusal;
}

static TensorList latest_last(const Grouper *grouper, TensorList reads)
{
    TensorList sorted = {0};
    VEC_EACH (read, reads) {
        VEC_PUSH(&grouper->ctx->arena, sorted, *read);
        for (int i = sorted.count - 1;
             i > 0 && tensor_comes_later(grouper->materialized, sorted.items[i - 1], *read); i--) {
            sorted.items[i] = sorted.items[i - 1];
            sorted.items[i - 1] = *read;
        }
    }
    return sorted;
}

/* Tries the latest source first, and those with a root before the rest, as their results are the dearest to
 * store. */
static void merge_with_sources(Grouper *grouper, const Tensor *result, TensorList reads)
{
    for (int round = 0; round < 2; round++) {
        for (int i = reads.count - 1; i >= 0; i--) {
            const Group *source = grouper->group_of[reads.items[i]->id];
            if (source && (group_root(source) == NULL) == round)
                merge_owners(grouper, result, reads.items[i], true);
        }
    }
}

static bool is_bound_by_memory(const Group *group)
{
    const Node *node = group_root(group);
    return !node || node_is(node, FAMILY_REDUCE);
}

/* Column partials that are to join a matmul keep to their own kind. */
static bool may_share_reads(const Grouper *grouper, const Group *a, const Group *b)
{
    return is_bound_by_memory(a) && is_bound_by_memory(b) &&
           grouper_has_matmul_partials(grouper, a) == grouper_has_matmul_partials(grouper, b);
}

static void merge_with_siblings(Grouper *grouper, const Tensor *result, TensorList reads)
{
    const Tensor *model = node_is(result->node, FAMILY_REDUCE) ? result->node->operands[0] : result;
    Expr points = shape_elements(grouper->ctx, &model->type->shape);
    VEC_EACH (read, reads) {
        if (shape_elements(grouper->ctx, &(*read)->type->shape) != points)
            continue;
        TensorList siblings = grouper->readers[(*read)->id];
        for (int i = siblings.count - 2; i >= 0 && i >= siblings.count - 1 - MAX_SIBLINGS; i--)
            if (may_share_reads(grouper, grouper->group_of[result->id],
                                grouper->group_of[siblings.items[i]->id]))
                merge_owners(grouper, result, siblings.items[i], false);
    }
}

static bool needs_a_group(const Materialized *materialized, const Node *node)
{
    for (int i = 0; node->kind == NODE_PRIMITIVE && i < node->result_count; i++)
        if (materialized->contains[node->results[i]->id] && !shape_is_empty(&node->results[i]->type->shape))
            return true;
    return node_is_call(node) && node_assertions(node);
}

static void add_and_merge(Grouper *grouper, const Node *node)
{
    TensorList reads = grouper_add(grouper, node)->reads;
    merge_with_sources(grouper, node->results[0], latest_last(grouper, reads));
    merge_with_siblings(grouper, node->results[0], reads);
    if (node->prim == PRIM_B2B_MATMUL)
        VEC_EACH (user, node->operands[1]->users)
            if ((*user)->prim == PRIM_B2B_MATMUL && grouper->group_of[(*user)->results[0]->id])
                merge_owners(grouper, node->results[0], (*user)->results[0], false);
}

/* Numbers that follow from small inputs alone, such as an optimizer's step size or a count of labels, are
 * worked out first, so that they keep nothing that needs them from joining an earlier kernel. None is
 * taken from after a measure, whose dim it may need. */
static void add_numbers(Grouper *grouper, const Graph *graph)
{
    bool *is_early = NEW_ARRAY(&grouper->ctx->arena, bool, graph->nodes.count);
    VEC_EACH (item, graph->nodes) {
        const Node *node = *item;
        if (node->prim == PRIM_MEASURE)
            break;
        if (node->result_count != 1 || (node_is_root(node) && !node_is(node, FAMILY_REDUCE)))
            continue;
        bool is_materialized = needs_a_group(grouper->materialized, node);
        bool holds = shape_elements(grouper->ctx, &node->results[0]->type->shape)->max <=
                     (is_materialized ? 1 : SMALL_POINTS);
        for (int i = 0; i < node->operand_count; i++)
            holds = holds && is_early[node->operands[i]->node->id];
        is_early[node->id] = holds;
        if (holds && is_materialized)
            add_and_merge(grouper, node);
    }
    grouper->early_count = grouper->groups.count;
}

/* An update waits for the readers of the old value, if nothing waits for it meanwhile. */
static GroupList in_running_order(const Grouper *grouper)
{
    Arena *arena = &grouper->ctx->arena;
    GroupList groups = {0}, *waiting = NEW_ARRAY(arena, GroupList, grouper->groups.count);
    for (int position = 0; position < grouper->groups.count; position++) {
        Group *group = grouper->groups.items[position];
        if (!group)
            continue;
        int last = group_root(group) ? -1 : grouper_last_old_use(grouper, group);
        if (last > position && grouper_can_sink(grouper, group, last + 1))
            VEC_PUSH(arena, waiting[last], group);
        else
            VEC_PUSH(arena, groups, group);
        VEC_EACH (update, waiting[position])
            VEC_PUSH(arena, groups, *update);
    }
    return groups;
}

GroupList groups_form(const Materialized *materialized, const Graph *graph, const Unit *unit)
{
    Arena *arena = &graph->ctx->arena;
    Grouper grouper = {.ctx = graph->ctx,
                       .materialized = materialized,
                       .unit = unit,
                       .group_of = NEW_ARRAY(arena, Group *, graph->tensor_count),
                       .readers = NEW_ARRAY(arena, TensorList, graph->tensor_count),
                       .visitor = NEW_ARRAY(arena, const Group *, graph->tensor_count)};
    add_numbers(&grouper, graph);
    VEC_EACH (node, graph->nodes)
        if (needs_a_group(materialized, *node) && !grouper.group_of[(*node)->results[0]->id])
            add_and_merge(&grouper, *node);
    if (!unit->no_fusion) {
        grouper_fuse_gemvs(&grouper);
        if (unit->target.is_gpu)
            grouper_fuse_column_partials(&grouper);
        grouper_fuse_row_totals(&grouper);
        grouper_fuse_side_work(&grouper);
        grouper_fuse_horizontally(&grouper);
        if (unit->target.is_gpu)
            grouper_pool_small_groups(&grouper);
    }
    GroupList groups = in_running_order(&grouper);
    return unit->target.is_gpu ? groups_postpone(&grouper, groups) : groups;
}
