/* Decides which anchors share a kernel. Each starts as a group of its own, and is merged at once with every
 * group that it reads, or shares a large input with, if one kernel can then compute them all. */
#include "passes/fusion/group.h"

#include <stdlib.h>

enum { MAX_MEMBERS = 24, MAX_ARGUMENTS = 96, MAX_SIBLINGS = 3, MAX_PRODUCTS = 2 };

typedef struct {
    Context *ctx;
    const Anchors *anchors;
    const Unit *unit;
    GroupList groups; /* by position; one that was merged into another has no members */
    /* By tensor id. */
    Group **group_of;
    TensorList *readers;
    const Group **visitor; /* the last group whose reads were sought through the tensor */
} Grouper;

static void find_reads(Grouper *grouper, Group *group, const Node *node)
{
    for (int i = 0; i < node->operand_count; i++) {
        const Tensor *operand = node->operands[i];
        if (grouper->visitor[operand->id] == group || shape_is_empty(&operand->type->shape))
            continue;
        grouper->visitor[operand->id] = group;
        if (grouper->anchors->is_anchor[operand->id])
            VEC_PUSH(&grouper->ctx->arena, group->reads, operand);
        else
            find_reads(grouper, group, operand->node);
    }
}

static bool can_rise(const Grouper *grouper, const Group *late, const Group *early)
{
    VEC_EACH (read, late->reads) {
        const Group *source = grouper->group_of[(*read)->id];
        if (source && source->position > early->position)
            return false;
    }
    return true;
}

static bool can_sink(const Grouper *grouper, const Group *early, const Group *late)
{
    VEC_EACH (member, early->members) {
        VEC_EACH (reader, grouper->readers[(*member)->id]) {
            const Group *user = grouper->group_of[(*reader)->id];
            if (user != early && user->position < late->position)
                return false;
        }
    }
    return true;
}

static int count_members(const Group *group, Prim prim)
{
    int count = 0;
    VEC_EACH (member, group->members)
        count += (*member)->node->prim == prim;
    return count;
}

/* The tensor cores can keep two sets of sums going from one left operand. */
static bool are_paired_products(const Grouper *grouper, const Group *early, const Group *late)
{
    const Node *a = group_collective(early), *b = group_collective(late);
    return a->prim == PRIM_MATMUL && b->prim == PRIM_MATMUL && grouper->unit->target.is_gpu &&
           a->operands[0] == b->operands[0] && dtype_is_half(a->operands[0]->type->dtype) &&
           count_members(early, PRIM_MATMUL) + count_members(late, PRIM_MATMUL) <= MAX_PRODUCTS;
}

static const char *skeleton_conflict(const Grouper *grouper, const Group *early, const Group *late)
{
    const Node *a = group_collective(early), *b = group_collective(late);
    if ((a && node_is(a, FAMILY_CONTROL)) || (b && node_is(b, FAMILY_CONTROL)))
        return "a choice or a loop takes its operands from memory";
    if ((a && a->prim == PRIM_SCATTER) || (b && b->prim == PRIM_SCATTER))
        return "a scatter has a kernel of its own";
    if (!a || !b || (node_is(a, FAMILY_REDUCE) && node_is(b, FAMILY_REDUCE)) ||
        are_paired_products(grouper, early, late))
        return NULL;
    return node_is(b, FAMILY_CONTRACT) ? "a matrix product reads its operands from memory"
                                       : "what uses it needs another kind of kernel";
}

static int compare_tensors(const void *a, const void *b)
{
    return (*(const Tensor *const *)a)->id - (*(const Tensor *const *)b)->id;
}

static Group united(const Grouper *grouper, const Group *early, const Group *late)
{
    Arena *arena = &grouper->ctx->arena;
    Group both = {0};
    Map seen = {0};
    for (int i = 0; i < 2; i++) {
        const Group *part = i ? late : early;
        VEC_EACH (member, part->members)
            VEC_PUSH(arena, both.members, *member);
        VEC_EACH (read, part->reads) {
            if (grouper->group_of[(*read)->id] == early || map_get(&seen, *read))
                continue;
            map_put(arena, &seen, *read, *read);
            VEC_PUSH(arena, both.reads, *read);
        }
    }
    qsort((void *)both.members.items, (size_t)both.members.count, sizeof(Tensor *), compare_tensors);
    return both;
}

/* Returns why the two stay apart, or NULL when they have become one. */
static const char *merge(Grouper *grouper, Group *early, Group *late)
{
    if (grouper->unit->no_fusion)
        return "fusion is turned off";
    const char *conflict = skeleton_conflict(grouper, early, late);
    if (conflict)
        return conflict;
    Group *home = can_rise(grouper, late, early) ? early : can_sink(grouper, early, late) ? late : NULL;
    if (!home)
        return "another kernel must run before what uses it";
    Group both = united(grouper, early, late);
    if (both.members.count > MAX_MEMBERS || both.members.count + both.reads.count > MAX_ARGUMENTS)
        return "the kernel is as large as one may be";
    Draft draft;
    if (!group_draft(grouper->anchors, &both, NULL, &draft))
        return count_members(late, PRIM_MATMUL) || count_members(late, PRIM_ATTEND)
                   ? "a matrix product reads its operands from memory"
                   : "what uses it reads its elements in another arrangement";
    both.position = home->position;
    both.boundary = early->boundary ? early->boundary : late->boundary;
    early->members = late->members = (TensorList){0};
    *home = both;
    VEC_EACH (member, home->members)
        grouper->group_of[(*member)->id] = home;
    return NULL;
}

static void merge_owners(Grouper *grouper, const Tensor *anchor, const Tensor *other, bool reads_other)
{
    Group *own = grouper->group_of[anchor->id], *theirs = grouper->group_of[other->id];
    if (own == theirs)
        return;
    bool is_later = own->position > theirs->position;
    const char *refusal = merge(grouper, is_later ? theirs : own, is_later ? own : theirs);
    if (refusal && reads_other && !theirs->boundary)
        theirs->boundary = refusal;
}

/* The latest first, and those with a skeleton before the rest, as their results are the dearest to store. */
static void merge_with_sources(Grouper *grouper, const Tensor *anchor, TensorList reads)
{
    for (int round = 0; round < 2; round++) {
        for (int i = reads.count - 1; i >= 0; i--) {
            const Group *source = grouper->group_of[reads.items[i]->id];
            if (source && (group_collective(source) == NULL) == round)
                merge_owners(grouper, anchor, reads.items[i], true);
        }
    }
}

static bool is_bound_by_memory(const Group *group)
{
    const Node *node = group_collective(group);
    return !node || node_is(node, FAMILY_REDUCE);
}

static void merge_with_siblings(Grouper *grouper, const Tensor *anchor, TensorList reads)
{
    const Tensor *model = node_is(anchor->node, FAMILY_REDUCE) ? anchor->node->operands[0] : anchor;
    Expr points = shape_elements(grouper->ctx, &model->type->shape);
    VEC_EACH (read, reads) {
        if (shape_elements(grouper->ctx, &(*read)->type->shape) != points)
            continue;
        TensorList siblings = grouper->readers[(*read)->id];
        for (int i = siblings.count - 2; i >= 0 && i >= siblings.count - 1 - MAX_SIBLINGS; i--)
            if (is_bound_by_memory(grouper->group_of[anchor->id]) &&
                is_bound_by_memory(grouper->group_of[siblings.items[i]->id]))
                merge_owners(grouper, anchor, siblings.items[i], false);
    }
}

static void add_anchor(Grouper *grouper, const Node *node)
{
    Arena *arena = &grouper->ctx->arena;
    const Tensor *anchor = node->results[0];
    Group *group = NEW(arena, Group);
    group->position = grouper->groups.count;
    VEC_PUSH(arena, grouper->groups, group);
    for (int i = 0; i < node->result_count; i++) {
        VEC_PUSH(arena, group->members, node->results[i]);
        grouper->group_of[node->results[i]->id] = group;
    }
    find_reads(grouper, group, node);
    TensorList reads = group->reads;
    if (reads.count)
        qsort((void *)reads.items, (size_t)reads.count, sizeof(Tensor *), compare_tensors);
    VEC_EACH (read, reads)
        VEC_PUSH(arena, grouper->readers[(*read)->id], anchor);
    merge_with_sources(grouper, anchor, reads);
    merge_with_siblings(grouper, anchor, reads);
}

static bool needs_a_group(const Anchors *anchors, const Node *node)
{
    for (int i = 0; node->kind == NODE_PRIMITIVE && i < node->result_count; i++)
        if (anchors->is_anchor[node->results[i]->id] && !shape_is_empty(&node->results[i]->type->shape))
            return true;
    return false;
}

GroupList groups_form(const Anchors *anchors, const Graph *graph, const Unit *unit)
{
    Arena *arena = &graph->ctx->arena;
    Grouper grouper = {.ctx = graph->ctx,
                       .anchors = anchors,
                       .unit = unit,
                       .group_of = NEW_ARRAY(arena, Group *, graph->tensor_count),
                       .readers = NEW_ARRAY(arena, TensorList, graph->tensor_count),
                       .visitor = NEW_ARRAY(arena, const Group *, graph->tensor_count)};
    VEC_EACH (item, graph->nodes) {
        const Node *node = *item;
        if (needs_a_group(anchors, node))
            add_anchor(&grouper, node);
    }
    GroupList groups = {0};
    VEC_EACH (group, grouper.groups)
        if ((*group)->members.count)
            VEC_PUSH(arena, groups, *group);
    return groups;
}
