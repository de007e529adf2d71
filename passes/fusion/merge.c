#include "passes/fusion/merge.h"

#include <stdlib.h>

#include "ir/plan/access.h"
#include "ir/plan/matmul_limits.h"
#include "passes/fusion/partials.h"
#include "passes/util/match.h"

enum {
    MAX_MEMBERS = 24,
    MAX_ARGUMENTS = 96,
    MAX_PAIRED_HEAD = 128,       /* past which one set of accumulators fills the registers */
    MAX_PAIRED_BF16X6_HEAD = 64, /* where a scratch accumulator lies beside them */
    NEARBY_POSITIONS = 16,
    FEW_SHARE = 16,
    NEGLIGIBLE_BYTES = 4 << 20,
    MAX_EPILOGUE_LOAD_BYTES = 8,
    LEAST_TRANSPOSED_SIDE = 16,
    LEAST_TRANSPOSED_ELEMENTS = 1 << 18
};

static void find_reads(Grouper *grouper, Group *group, const Node *node)
{
    for (int i = 0; i < node->operand_count; i++) {
        const Tensor *operand = node->operands[i];
        if (grouper->visitor[operand->id] == group || shape_is_empty(&operand->type->shape))
            continue;
        grouper->visitor[operand->id] = group;
        if (grouper->materialized->contains[operand->id])
            VEC_PUSH(&grouper->ctx->arena, group->reads, operand);
        else
            find_reads(grouper, group, operand->node);
    }
}

int grouper_last_old_use(const Grouper *grouper, const Group *group)
{
    int last = -1;
    VEC_EACH (member, group->members) {
        const Tensor *old = grouper->materialized->replaces[(*member)->id];
        for (int i = 0; old && i < grouper->readers[old->id].count; i++) {
            const Group *user = grouper->group_of[grouper->readers[old->id].items[i]->id];
            last = user != group && user->position > last ? user->position : last;
        }
    }
    return last;
}

bool grouper_measures_between(const Grouper *grouper, const Group *early, const Group *late)
{
    VEC_EACH (position, grouper->measures)
        if (early->position < *position && *position < late->position)
            return true;
    return false;
}

bool grouper_can_rise(const Grouper *grouper, const Group *late, const Group *early)
{
    if (grouper_measures_between(grouper, early, late))
        return false;
    VEC_EACH (read, late->reads) {
        const Group *source = grouper->group_of[(*read)->id];
        if (source && source->position > early->position)
            return false;
    }
    return grouper_last_old_use(grouper, late) <= early->position;
}

static double temporary_bytes(const Grouper *grouper, TensorList tensors)
{
    double bytes = 0;
    VEC_EACH (tensor, tensors)
        if (grouper->group_of[(*tensor)->id])
            bytes += (double)shape_elements(grouper->ctx, &(*tensor)->type->shape)->max *
                     dtype_bytes((*tensor)->type->dtype);
    return bytes;
}

bool grouper_can_sink(const Grouper *grouper, const Group *early, int position)
{
    /* What it reads would stay in memory meanwhile, in place of what it makes. */
    double kept = temporary_bytes(grouper, early->reads) - NEGLIGIBLE_BYTES,
           made = temporary_bytes(grouper, early->members);
    bool picks_a_few = !group_root(early) && kept > FEW_SHARE * made;
    if (picks_a_few || (position - early->position > NEARBY_POSITIONS && kept > made))
        return false;
    VEC_EACH (member, early->members) {
        VEC_EACH (reader, grouper->readers[(*member)->id]) {
            const Group *user = grouper->group_of[(*reader)->id];
            if (user != early && user->position < position)
                return false;
        }
    }
    return true;
}

/* Whether `early` is one of the groups that were formed ahead of the graph's order, and has a user after
 * `late`. That user has no group yet, so `early` must not sink. */
static bool is_awaited(const Grouper *grouper, const Group *early, const Group *late)
{
    const Node *latest = late->members.items[late->members.count - 1]->node;
    VEC_EACH (member, early->members)
        VEC_EACH (user, (*member)->users)
            if (early->position < grouper->early_count && (*user)->id > latest->id &&
                (*user)->kind != NODE_OUTPUT)
                return true;
    return false;
}

static int count_members(const Group *group, Prim prim)
{
    int count = 0;
    VEC_EACH (member, group->members)
        count += (*member)->node->prim == prim;
    return count;
}

/* A matmul that could run beside a collective is not made to wait for it. */
static bool loses_overlap(const Group *early, const Group *late)
{
    const Node *node = group_root(early);
    VEC_EACH (read, late->reads)
        if (node && node_is(node, FAMILY_CONTRACT) && node_is((*read)->node, FAMILY_COLLECTIVE) &&
            !tensors_hold(early->reads, *read))
            return true;
    return false;
}

/* Two batches of shallow matmuls, as of scores and of their cotangents, take less time to load their operands
 * than either would to store its result. */
static bool are_shallow_twins(const Node *a, const Node *b)
{
    return a->prim == PRIM_MATMUL && a->results[0]->type->shape.rank > 2 &&
           a->operands[0]->type->dtype == b->operands[0]->type->dtype &&
           shape_equal(&a->operands[0]->type->shape, &b->operands[0]->type->shape) &&
           size_from_end(a->operands[0], 1)->max <= MAX_PAIRED_HEAD &&
           !tensor_is_dequantized(a->operands[1]) && !tensor_is_dequantized(b->operands[1]);
}

/* The tensor cores can keep two sets of accumulators going, mostly from one left operand. */
static bool are_paired_matmuls(const Grouper *grouper, const Group *early, const Group *late)
{
    const Node *a = group_root(early), *b = group_root(late);
    if (!node_is_matmul(a) || b->prim != a->prim || !grouper->unit->target.is_gpu)
        return false;
    if (a->prim == PRIM_FP8_MATMUL)
        return a->operands[0] == b->operands[0] && a->operand_count == b->operand_count &&
               a->args[3].boolean == b->args[3].boolean &&
               count_members(early, a->prim) + count_members(late, a->prim) <= MAX_MATMULS;
    for (int i = 0; i < a->operand_count; i++)
        if (i != 1 && a->operands[i] != b->operands[i] && !are_shallow_twins(a, b))
            return false;
    return dtype_is_half(a->operands[0]->type->dtype) &&
           count_members(early, a->prim) + count_members(late, a->prim) <= MAX_MATMULS;
}

static int most_paired_head(const Node *b2b, const Target *target)
{
    const Tensor *result = b2b->results[0], *values = b2b->operands[2];
    Expr head = size_from_end(result, 1);
    Expr sizes[ROLE_COUNT] = {result->type->shape.at[0], size_from_end(result, 2), head, head,
                              size_from_end(values, 2)};
    bool has_scratch = values->type->dtype == DTYPE_F32 && attention_suits_bf16x6(target, sizes);
    return has_scratch ? MAX_PAIRED_BF16X6_HEAD : MAX_PAIRED_HEAD;
}

/* Two back-to-back matmuls can share a kernel if they come from the same scores. */
static bool are_paired_b2b_matmuls(const Target *target, const Group *early, const Group *late)
{
    const Node *a = group_root(early), *b = group_root(late);
    return a->prim == PRIM_B2B_MATMUL && b->prim == PRIM_B2B_MATMUL && a->operands[1] == b->operands[1] &&
           (node_names_matmul(a, b->operands[3]) || node_names_matmul(b, a->operands[3])) &&
           size_from_end(a->results[0], 1)->max <= most_paired_head(a, target) &&
           count_members(early, PRIM_B2B_MATMUL) + count_members(late, PRIM_B2B_MATMUL) <= MAX_MATMULS;
}

/* A matmul of 8-bit floats can also find the scales of its result's blocks, for the next one. */
static bool makes_row_partials(const Grouper *grouper, const Node *matmul, const Node *node)
{
    bool is_fp8 = matmul->prim == PRIM_FP8_MATMUL;
    return matmul_makes_partials(&grouper->unit->target) && (matmul->prim == PRIM_MATMUL || is_fp8) &&
           row_partials_source(grouper->ctx, node, is_fp8 ? FP8_BLOCK : ROW_PARTIAL_COLUMNS);
}

static const char *skeleton_conflict(const Grouper *grouper, const Group *early, const Group *late)
{
    const Node *a = group_root(early), *b = group_root(late);
    if ((a && a->prim == PRIM_MEASURE) || (b && b->prim == PRIM_MEASURE))
        return "the host reads a size from it";
    if ((a && node_is_call(a)) || (b && node_is_call(b)))
        return "a choice, a loop or a collective takes its operands from memory";
    if ((a && a->prim == PRIM_SCATTER) || (b && b->prim == PRIM_SCATTER))
        return "a scatter has a kernel of its own";
    if (!a || !b || (node_is(a, FAMILY_REDUCE) && node_is(b, FAMILY_REDUCE)) ||
        are_paired_matmuls(grouper, early, late) ||
        are_paired_b2b_matmuls(&grouper->unit->target, early, late) || makes_row_partials(grouper, a, b))
        return NULL;
    return node_is(b, FAMILY_CONTRACT) ? "a matmul reads its operands from memory"
                                       : "what uses it needs another kind of kernel";
}

static bool is_slow(Scalar s, bool updates)
{
    if (s->kind != SCALAR_APPLY || !dtype_is_float(s->dtype))
        return false;
    return s->dtype == DTYPE_F64 || s->prim == PRIM_SIN || s->prim == PRIM_COS || s->prim == PRIM_TAN ||
           s->prim == PRIM_POW || (updates && (s->prim == PRIM_DIV || s->prim == PRIM_SQRT));
}

/* Nothing overlaps the epilogue of a matmul on the tensor cores, so work that is more than light is done
 * faster by a kernel of its own. An update that further work uses, such as an optimizer's moment, stays with
 * that work. */
bool grouper_overloads_epilogue(const Grouper *grouper, const Group *group, const Kernel *kernel)
{
    const Node *node = group_root(group);
    if (!grouper->unit->target.is_gpu || !node || !node_is(node, FAMILY_CONTRACT) ||
        !(node->prim == PRIM_FP8_MATMUL ||
          dtype_is_half(node->operands[node->prim == PRIM_ATTEND ? 2 : 0]->type->dtype)))
        return false;
    bool updates = false;
    VEC_EACH (member, group->members) {
        if (grouper->materialized->replaces[(*member)->id] && (*member)->users.count > 1 &&
            (*member)->type->dtype == DTYPE_F32)
            return true;
        updates |= grouper->materialized->replaces[(*member)->id] != NULL;
    }
    int bytes = 0;
    VEC_EACH (s, kernel->scalars) {
        if (!((*s)->roles & ROLE_BIT(ROLE_ROW)) || !((*s)->roles & ROLE_BIT(ROLE_COLUMN)))
            continue;
        bytes += (*s)->kind == SCALAR_LOAD ? dtype_bytes((*s)->dtype) : 0;
        if (bytes > MAX_EPILOGUE_LOAD_BYTES || is_slow(*s, updates))
            return true;
    }
    return false;
}

/* Returns a bit for each of the row and the column, set if the index runs along it. */
static unsigned directions_of(Context *ctx, const Kernel *kernel, Expr index)
{
    return index_runs_along(ctx, kernel, index, ROLE_ROW) | index_runs_along(ctx, kernel, index, ROLE_COLUMN)
                                                                << 1;
}

/* A reduction has no tiles, so it would store a transposed result element by element. Reading its operand
 * again in a pointwise kernel is faster. */
static bool transposes_in_reduction(Context *ctx, const Kernel *kernel)
{
    Expr rows = kernel->extents[ROLE_ROW], columns = kernel->extents[ROLE_COLUMN];
    if (kernel->kind != KERNEL_REDUCE ||
        (double)rows->max * (double)columns->max < LEAST_TRANSPOSED_ELEMENTS ||
        rows->max < LEAST_TRANSPOSED_SIDE || columns->max < LEAST_TRANSPOSED_SIDE)
        return false;
    unsigned read = 0;
    VEC_EACH (s, kernel->scalars)
        if ((*s)->kind == SCALAR_LOAD && (*s)->roles == (ROLE_BIT(ROLE_ROW) | ROLE_BIT(ROLE_COLUMN)))
            read |= directions_of(ctx, kernel, (*s)->index);
    VEC_EACH (store, kernel->stores)
        if (read && !store->is_by_row && !store->partial_rows &&
            !(read & directions_of(ctx, kernel, store->index)))
            return true;
    return false;
}

/* Some kernels are legal, but a skeleton would run them worse than their parts, or not at all. Returns why
 * this is one of them, or NULL. */
static const char *find_drawback(const Grouper *grouper, const Group *group, const Kernel *kernel)
{
    if (kernel->kind == KERNEL_MATMUL && kernel_find(grouper->ctx, kernel, SCALAR_REDUCE).count &&
        !grouper_can_work_on_rows(grouper, group, kernel))
        return "what uses it needs another kind of kernel";
    if (grouper_overloads_epilogue(grouper, group, kernel))
        return "what uses it is too much work for a matmul's epilogue";
    if (transposes_in_reduction(grouper->ctx, kernel))
        return "what uses it is stored in another order than it is read";
    return NULL;
}

static int compare_tensors(const void *a, const void *b)
{
    return (*(const Tensor *const *)a)->id - (*(const Tensor *const *)b)->id;
}

static Group united(const Grouper *grouper, const Group *early, const Group *late)
{
    Arena *arena = &grouper->ctx->arena;
    /* The union has no place for what GEMV fusion and column partials add. */
    ASSERT(!early->epilogues.count && !late->epilogues.count && !early->repeated.count &&
           !late->repeated.count);
    Group both = {.is_horizontal = early->is_horizontal || late->is_horizontal};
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

const char *grouper_merge(Grouper *grouper, Group *a, Group *b)
{
    Group *early = a->position < b->position ? a : b, *late = early == a ? b : a;
    ASSERT(a != b && grouper->groups.items[a->position] == a && grouper->groups.items[b->position] == b);
    if (grouper->unit->no_fusion)
        return "fusion is turned off";
    if (early->is_alias || late->is_alias)
        return "what uses it shares its buffer";
    if (loses_overlap(early, late))
        return "what uses it waits for a collective, beside which it runs";
    const char *conflict = skeleton_conflict(grouper, early, late);
    if (conflict)
        return conflict;
    Group *home = grouper_can_rise(grouper, late, early) ? early
                  : grouper_can_sink(grouper, early, late->position) && !is_awaited(grouper, early, late)
                      ? late
                      : NULL;
    if (!home)
        return "another kernel must run before what uses it";
    Group both = united(grouper, early, late);
    if (both.members.count > MAX_MEMBERS || both.members.count + both.reads.count > MAX_ARGUMENTS)
        return "the kernel is as large as one may be";
    KernelCandidate candidate;
    if (!group_to_kernel(grouper->materialized, &both, NULL, &candidate))
        return count_members(late, PRIM_MATMUL) || count_members(late, PRIM_ATTEND)
                   ? "a matmul reads its operands from memory"
                   : "what uses it reads its elements in another arrangement";
    const char *drawback = find_drawback(grouper, &both, &candidate.kernel);
    if (drawback)
        return drawback;
    both.position = home->position;
    both.boundary = early->boundary ? early->boundary : late->boundary;
    grouper->groups.items[(home == early ? late : early)->position] = NULL;
    *home = both;
    VEC_EACH (member, home->members)
        grouper->group_of[(*member)->id] = home;
    return NULL;
}

static bool is_alias(const Grouper *grouper, const Group *group)
{
    if (group->reads.count != 1 || group_root(group))
        return false;
    const Tensor *read = group->reads.items[0];
    const Group *source = grouper->group_of[read->id];
    KernelCandidate candidate;
    return (!source || source->is_alias || node_stands_alone(read->node)) &&
           group_to_kernel(grouper->materialized, group, NULL, &candidate) &&
           kernel_is_copy(&candidate.kernel);
}

Group *grouper_add(Grouper *grouper, const Node *node)
{
    Arena *arena = &grouper->ctx->arena;
    const Tensor *result = node->results[0];
    Group *group = NEW(arena, Group);
    group->position = grouper->groups.count;
    VEC_PUSH(arena, grouper->groups, group);
    if (node->prim == PRIM_MEASURE)
        VEC_PUSH(arena, grouper->measures, group->position);
    for (int i = 0; i < node->result_count; i++) {
        VEC_PUSH(arena, group->members, node->results[i]);
        grouper->group_of[node->results[i]->id] = group;
    }
    find_reads(grouper, group, node);
    TensorList reads = group->reads;
    if (reads.count)
        qsort((void *)reads.items, (size_t)reads.count, sizeof(Tensor *), compare_tensors);
    VEC_EACH (read, reads)
        VEC_PUSH(arena, grouper->readers[(*read)->id], result);
    group->is_alias = grouper->materialized->is_joined[result->id] || is_alias(grouper, group);
    return group;
}
