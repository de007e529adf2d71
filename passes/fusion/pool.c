/* Pools the small pointwise kernels that read nothing but inputs and weights, whatever their sizes. A model
 * with live weights has dozens of them, for its batch norms, biases and filters, and each costs only its
 * launch. The largest of a pool gives the kernel its domain, and the others are its row epilogues. */
#include "passes/fusion/merge.h"

enum { MOST_ELEMENTS = 1 << 15, MOST_ARGUMENTS = 96 };

typedef struct {
    GroupList groups; /* by position */
    int arguments;
} Pool;

static int64_t count_points(const Grouper *grouper, const Group *group)
{
    Expr points = shape_elements(grouper->ctx, &group->members.items[0]->type->shape);
    return expr_is_constant(points) ? points->constant : INT64_MAX;
}

/* What reaches an output may be written in place, and so keeps its own kernel. */
static bool is_temporary(const Tensor *tensor)
{
    VEC_EACH (user, tensor->users)
        if ((*user)->kind == NODE_OUTPUT || node_is_call(*user))
            return false;
    return !node_assertions(tensor->node);
}

static bool may_be_pooled(const Grouper *grouper, const Group *group)
{
    if (group_root(group) || group->is_alias || group->epilogues.count || group->repeated.count ||
        count_points(grouper, group) > MOST_ELEMENTS)
        return false;
    VEC_EACH (read, group->reads)
        if (grouper->group_of[(*read)->id])
            return false;
    VEC_EACH (member, group->members)
        if (!is_temporary(*member))
            return false;
    return true;
}

static void launch_together(Grouper *grouper, GroupList groups)
{
    Arena *arena = &grouper->ctx->arena;
    const Group *largest = groups.items[0];
    VEC_EACH (group, groups)
        largest = count_points(grouper, *group) > count_points(grouper, largest) ? *group : largest;
    Group *host = arena_copy(arena, largest, sizeof *largest);
    host->position = groups.items[0]->position;
    VEC_EACH (group, groups)
        if (*group != largest)
            VEC_PUSH(arena, host->epilogues, (RowEpilogue){.group = *group});
    KernelCandidate candidate;
    if (!group_to_kernel(grouper->materialized, host, NULL, &candidate))
        return;
    VEC_EACH (group, groups) {
        grouper->groups.items[(*group)->position] = NULL;
        VEC_EACH (member, (*group)->members)
            grouper->group_of[(*member)->id] = host;
    }
    grouper->groups.items[host->position] = host;
}

static bool has_room(const Grouper *grouper, const Pool *pool, const Group *group)
{
    return pool->arguments + group->members.count + group->reads.count <= MOST_ARGUMENTS &&
           grouper_can_rise(grouper, group, pool->groups.items[0]);
}

void grouper_pool_small_groups(Grouper *grouper)
{
    Arena *arena = &grouper->ctx->arena;
    VEC(Pool) pools = {0};
    VEC_EACH (group, grouper->groups) {
        if (!*group || !may_be_pooled(grouper, *group))
            continue;
        int number = 0;
        while (number < pools.count && !has_room(grouper, &pools.items[number], *group))
            number++;
        if (number == pools.count)
            VEC_PUSH(arena, pools, (Pool){0});
        VEC_PUSH(arena, pools.items[number].groups, *group);
        pools.items[number].arguments += (*group)->members.count + (*group)->reads.count;
    }
    VEC_EACH (pool, pools)
        if (pool->groups.count > 1)
            launch_together(grouper, pool->groups);
}
