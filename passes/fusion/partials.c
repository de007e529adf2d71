/* Places the two stages of the reductions that the split passes have cut.
 *
 * Row partials join the epilogue of the matmul whose rows they reduce.
 *
 * Column partials are the first stage of a sum down the columns of a matrix: each is the total of a few
 * neighbouring rows. They move into a kernel that has the same elements at hand, which is a reduction along
 * the rows or a matmul. One pass over its inputs then gives all the gradients of a norm, and that of the bias
 * before it.
 *
 * The last stage is too small to fill a GPU. Where nothing waits for it, as with the gradient of a bias, it
 * is put off until something does. The last stages of all layers then lie together, and can run side by
 * side. */
#include "passes/fusion/partials.h"

#include "ir/plan/matmul_limits.h"
#include "passes/fusion/merge.h"
#include "passes/util/match.h"

/* A block keeps a row's loads and running totals in registers, which hold this many elements. */
enum { MAX_HELD_ELEMENTS = 40 << 10 };

/* A matmul's epilogue may load this many matrices in all, for the sake of column partials. */
enum { MAX_EPILOGUE_LOADS = 4 };

static bool pads_with_identity(const Node *pad, const Node *reduction)
{
    DType dtype = pad->results[0]->type->dtype;
    int rank = pad->results[0]->type->shape.rank;
    for (int axis = 0; axis < rank; axis++)
        if (!expr_is(pad->args[1].items[axis].size, 0) ||
            (axis + 1 < rank && !expr_is(pad->args[2].items[axis].size, 0)))
            return false;
    return arg_as_number(pad->args[3], dtype).i == number_identity(prim_combiner(reduction->prim), dtype).i;
}

static bool is_partial_length(Expr length, int most)
{
    int64_t columns = length->constant;
    return expr_is_constant(length) && columns >= LEAST_PARTIAL_COLUMNS && columns <= most &&
           most % columns == 0;
}

const Tensor *row_partials_source(Context *ctx, const Node *node, int most_columns)
{
    if (!node_is(node, FAMILY_REDUCE) || node->args[1].count != 1)
        return NULL;
    Tensor *operand = node->operands[0];
    if (arg_as_axis(node->args[1].items[0]) != operand->type->shape.rank - 1 ||
        !is_partial_length(size_from_end(operand, 1), most_columns))
        return NULL;
    const Node *pad = before_reshapes(ctx, operand)->node;
    return pad->prim == PRIM_PAD && pads_with_identity(pad, node) ? pad->operands[0] : operand;
}

static Expr flat_position(Context *ctx, const Index *index, const Shape *shape)
{
    return index_offset(ctx, index, &type_contiguous(ctx, DTYPE_F32, shape)->strides);
}

bool row_partials_place(Context *ctx, const Node *node, const Index *source, const Expr *extents,
                        Index *index)
{
    const Tensor *operand = node->operands[0];
    const Tensor *whole = row_partials_source(ctx, node, FP8_BLOCK) == operand
                              ? operand
                              : before_reshapes(ctx, node->operands[0]);
    Expr length = size_from_end(operand, 1), partials = expr_ceil_div(ctx, extents[ROLE_COLUMN], length);
    Expr column = expr_var(ctx, ROLE_COLUMN, extents[ROLE_COLUMN]);
    Expr row = expr_add(ctx, expr_mul(ctx, expr_var(ctx, ROLE_BATCH, extents[ROLE_BATCH]), extents[ROLE_ROW]),
                        expr_var(ctx, ROLE_ROW, extents[ROLE_ROW]));
    Expr start = expr_mul(ctx, row, partials);
    const Shape *shape = &node->results[0]->type->shape;
    Axes all = axes_all(shape->rank);
    *index = (Index){0};
    index_unflatten(ctx, expr_add(ctx, start, expr_div(ctx, column, length)), shape, &all, index);
    return flat_position(ctx, source, &whole->type->shape) ==
               expr_add(ctx, expr_mul(ctx, start, length), column) &&
           shape_elements(ctx, shape) ==
               expr_mul(ctx, expr_mul(ctx, extents[ROLE_BATCH], extents[ROLE_ROW]), partials);
}

/* Whether the tensor, with its last two axes merged, has nothing but the combiner's identity after `rows`. */
static bool ends_after(Context *ctx, const Node *reduction, Expr rows)
{
    Tensor *operand = reduction->operands[0];
    Expr covered = expr_mul(ctx, size_from_end(operand, 2), size_from_end(operand, 1));
    if (covered == rows)
        return true;
    const Node *pad = before_reshapes(ctx, operand)->node;
    if (pad->prim != PRIM_PAD || size_from_end(pad->results[0], 1) != covered ||
        size_from_end(pad->operands[0], 1) != rows ||
        !expr_is(pad->args[1].items[pad->args[1].count - 1].size, 0))
        return false;
    DType dtype = operand->type->dtype;
    return arg_as_number(pad->args[3], dtype).i == number_identity(prim_combiner(reduction->prim), dtype).i;
}

/* Returns the rows of a partial if the node reduces a [columns..., partials, rows of a partial] form of the
 * domain, or else 0. */
static int partial_rows_of(Context *ctx, const Node *node, const Expr *extents)
{
    if (!node_is(node, FAMILY_REDUCE))
        return 0;
    const Shape *shape = &node->operands[0]->type->shape;
    Axes reduced = axes_of_arg(node->args[1]);
    if (shape->rank < 3 || reduced.count != 1 || reduced.at[0] != shape->rank - 1)
        return 0;
    Axes columns = axes_all(shape->rank - 2);
    Expr length = shape->at[shape->rank - 1];
    bool matches = expr_is_constant(length) && length->constant > 1 && length->constant <= MAX_PARTIAL_ROWS &&
                   axes_elements(ctx, &columns, shape) == extents[ROLE_COLUMN] &&
                   shape->at[shape->rank - 2] == expr_ceil_div(ctx, extents[ROLE_ROW], length) &&
                   ends_after(ctx, node, extents[ROLE_ROW]);
    return matches ? (int)length->constant : 0;
}

/* Returns the rows of a partial if all the group's members and the host's other column partials agree on
 * them, or else 0. */
static int common_partial_rows(Context *ctx, const Group *group, const Group *host, const Expr *extents)
{
    int length = partial_rows_of(ctx, group->members.items[0]->node, extents);
    VEC_EACH (member, group->members)
        if (partial_rows_of(ctx, (*member)->node, extents) != length)
            return 0;
    VEC_EACH (epilogue, host->epilogues)
        if (epilogue->partial_rows != length)
            return 0;
    return length;
}

static int count_full_loads(const Kernel *kernel)
{
    const uint64_t both = ROLE_BIT(ROLE_ROW) | ROLE_BIT(ROLE_COLUMN);
    int count = 0;
    VEC_EACH (s, kernel->scalars)
        count += (*s)->kind == SCALAR_LOAD && ((*s)->roles & both) == both;
    return count;
}

static bool can_make_column_partials(Context *ctx, const Target *target, const Kernel *kernel, int length)
{
    if (kernel->kind == KERNEL_MATMUL)
        return length == COLUMN_PARTIAL_ROWS && expr_is(kernel->extents[ROLE_BATCH], 1) &&
               expr_is(kernel_takes_wgmma(ctx, target, kernel), 1);
    Expr columns = kernel->extents[ROLE_COLUMN];
    int held = count_full_loads(kernel);
    VEC_EACH (store, kernel->stores)
        held += store->partial_rows != 0;
    return expr_is_constant(columns) && columns->constant <= MAX_HELD_ELEMENTS / held;
}

bool grouper_has_matmul_partials(const Grouper *grouper, const Group *group)
{
    VEC_EACH (read, group->reads) {
        const Group *source = grouper->group_of[(*read)->id];
        const Node *root = source ? group_root(source) : NULL;
        if (!root || root->prim != PRIM_MATMUL || !matmul_makes_partials(&grouper->unit->target))
            continue;
        Expr extents[ROLE_COUNT] = {[ROLE_ROW] = size_from_end(root->results[0], 2),
                                    [ROLE_COLUMN] = size_from_end(root->results[0], 1)};
        if (partial_rows_of(grouper->ctx, group->members.items[0]->node, extents) == COLUMN_PARTIAL_ROWS)
            return true;
    }
    return false;
}

/* A matmul that makes one factor of the partials' terms may load the others, which saves reading its result
 * again. Any other host must have all of them at hand. */
static int allowed_loads(const Group *group, const Group *host, const Kernel *alone)
{
    int loads = count_full_loads(alone);
    VEC_EACH (read, group->reads)
        if (alone->kind == KERNEL_MATMUL && tensors_hold(host->members, *read) && loads < MAX_EPILOGUE_LOADS)
            return MAX_EPILOGUE_LOADS;
    return loads;
}

static bool join(Grouper *grouper, const Group *group, Group *host)
{
    Arena *arena = &grouper->ctx->arena;
    const Node *skeleton = group_root(host);
    Domain domain;
    bool may_host =
        skeleton && (node_is(skeleton, FAMILY_REDUCE) ||
                     (skeleton->prim == PRIM_MATMUL && matmul_makes_partials(&grouper->unit->target)));
    if (host == group || !may_host || host->repeated.count ||
        !group_domain(grouper->materialized, host, NULL, &domain))
        return false;
    int length = common_partial_rows(grouper->ctx, group, host, domain.extents);
    bool host_rises = host->position > group->position;
    if (!length ||
        !(host_rises ? grouper_can_rise(grouper, host, group) : grouper_can_rise(grouper, group, host)))
        return false;
    Group trial = *host;
    VEC_PUSH(arena, trial.epilogues, (RowEpilogue){group, .partial_rows = length});
    KernelCandidate before, after;
    if (!group_to_kernel(grouper->materialized, host, NULL, &before) ||
        !group_to_kernel(grouper->materialized, &trial, NULL, &after) ||
        count_full_loads(&after.kernel) > allowed_loads(group, host, &before.kernel) ||
        !can_make_column_partials(grouper->ctx, &grouper->unit->target, &after.kernel, length))
        return false;
    VEC_EACH (read, group->reads)
        if (!tensors_hold(trial.reads, *read) && !tensors_hold(trial.members, *read))
            VEC_PUSH(arena, trial.reads, *read);
    grouper->groups.items[group->position] = grouper->groups.items[host->position] = NULL;
    trial.position = host_rises ? group->position : host->position;
    *host = trial;
    grouper->groups.items[host->position] = host;
    VEC_EACH (member, group->members)
        grouper->group_of[(*member)->id] = host;
    return true;
}

/* Tries the kernels that make or read what the group reads. */
static void find_host(Grouper *grouper, const Group *group)
{
    Expr points = shape_elements(grouper->ctx, &group->members.items[0]->type->shape);
    VEC_EACH (read, group->reads) {
        if (shape_elements(grouper->ctx, &(*read)->type->shape)->max <= points->max)
            continue;
        Group *source = grouper->group_of[(*read)->id];
        if (source && join(grouper, group, source))
            return;
        VEC_EACH (reader, grouper->readers[(*read)->id])
            if (join(grouper, group, grouper->group_of[(*reader)->id]))
                return;
    }
}

void grouper_fuse_column_partials(Grouper *grouper)
{
    VEC_EACH (group, grouper->groups)
        if (*group && !(*group)->epilogues.count && !(*group)->repeated.count &&
            node_is((*group)->members.items[0]->node, FAMILY_REDUCE))
            find_host(grouper, *group);
}

enum { MAX_KEPT_BYTES = 4 << 20 }; /* that a postponed stage reads, and that stay in memory meanwhile */

static bool is_last_stage(const Grouper *grouper, const Group *group)
{
    const Node *node = group_root(group);
    if (!node || !node_is(node, FAMILY_REDUCE) || !node_is(node->operands[0]->node, FAMILY_REDUCE) ||
        group->epilogues.count)
        return false;
    double bytes = 0;
    VEC_EACH (read, group->reads)
        bytes += (double)type_span(grouper->ctx, (*read)->type)->max * dtype_bytes((*read)->type->dtype);
    return bytes <= MAX_KEPT_BYTES;
}

/* Returns for each group the one before which it must run: itself, a later one, or `groups.count` for the
 * end. */
static int *find_deadlines(const Grouper *grouper, GroupList groups)
{
    Arena *arena = &grouper->ctx->arena;
    int *deadlines = NEW_ARRAY(arena, int, groups.count);
    Map deadline_of = {0};
    for (int i = groups.count - 1; i >= 0; i--) {
        const Group *group = groups.items[i];
        deadlines[i] = is_last_stage(grouper, group) ? groups.count : i;
        VEC_EACH (member, group->members) {
            VEC_EACH (reader, grouper->readers[(*member)->id]) {
                const int *needed = map_get(&deadline_of, grouper->group_of[(*reader)->id]);
                deadlines[i] = needed && *needed < deadlines[i] ? *needed : deadlines[i];
            }
        }
        map_put(arena, &deadline_of, group, &deadlines[i]);
    }
    return deadlines;
}

GroupList groups_postpone(const Grouper *grouper, GroupList groups)
{
    Arena *arena = &grouper->ctx->arena;
    const int *deadlines = find_deadlines(grouper, groups);
    GroupList ordered = {0}, *due = NEW_ARRAY(arena, GroupList, groups.count + 1);
    for (int i = 0; i < groups.count; i++)
        VEC_PUSH(arena, due[deadlines[i]], groups.items[i]);
    for (int deadline = 0; deadline <= groups.count; deadline++)
        VEC_EACH (group, due[deadline])
            VEC_PUSH(arena, ordered, *group);
    return ordered;
}
