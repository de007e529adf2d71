/* Writes the scalars and the stores of a group's kernel. */
#include "ir/plan/matmul_limits.h"
#include "passes/fusion/group.h"
#include "passes/layout/tf32.h"
#include "passes/util/statistics.h"

enum { PAIR = 2 };

typedef struct {
    Inliner inliner;
    const Materialized *materialized;
    const Group *group;
    Domain domains[PAIR]; /* one for each point of the group that a point of the kernel does */
    Expr positions[PAIR]; /* of those points, along the paired role */
    int domain_count;
    /* In a slice epilogue these are the same domains, with the column wrapped around into the slice. They
     * agree with `domains` wherever the epilogue stores. */
    const Domain *wrapped;
    KernelCandidate *candidate;
    TensorList stored;    /* parallel to the kernel's stores */
    Expr partial_columns; /* of all its row partials, or NULL */
    bool has_failed;
} KernelWriter;

static int add_argument(KernelWriter *writer, const Tensor *tensor, const Type *layout, bool is_written)
{
    Context *ctx = writer->inliner.ctx;
    KernelCandidate *candidate = writer->candidate;
    for (int i = 0; i < candidate->tensors.count; i++)
        if (candidate->tensors.items[i] == tensor &&
            candidate->kernel.arguments.items[i].is_written == is_written)
            return i;
    const Global *global = tensor->node->kind == NODE_GLOBAL ? tensor->node->global : NULL;
    bool is_constant = !is_written && global && global->kind != GLOBAL_STATE;
    Expr start = writer->materialized->start[tensor->id], span = type_span(ctx, layout);
    VEC_PUSH(&ctx->arena, candidate->tensors, tensor);
    VEC_PUSH(&ctx->arena, candidate->kernel.arguments,
             (Argument){layout->dtype, is_written, is_constant, start ? expr_add(ctx, start, span) : span});
    return candidate->tensors.count - 1;
}

static const Place *place_in(const Domain *domain, const Tensor *tensor)
{
    return map_get(&domain->places, tensor);
}

static Scalar everywhere(KernelWriter *writer, const Tensor *tensor, const Index *index)
{
    return inline_tensor(&writer->inliner, tensor, index, expr_int(writer->inliner.ctx, 1));
}

static Expr role_var(const KernelWriter *writer, Role role)
{
    return expr_var(writer->inliner.ctx, (int)role, writer->candidate->kernel.extents[role]);
}

/* The element of a contraction's operand: `index` with the summed variable on one of the last two axes. */
static Scalar factor(KernelWriter *writer, const Tensor *matrix, Index index, int from_end, Role summed)
{
    index.at[index.rank - from_end] = role_var(writer, summed);
    return everywhere(writer, matrix, &index);
}

static Scalar block_scale(KernelWriter *writer, const Tensor *scales, Index index, bool is_right)
{
    Context *ctx = writer->inliner.ctx;
    index.at[!is_right] = expr_div(ctx, role_var(writer, ROLE_K), expr_int(ctx, FP8_BLOCK));
    return everywhere(writer, scales, &index);
}

static Scalar define_contraction(KernelWriter *writer, const Node *node, const Index *index, Role columns)
{
    bool attends = node->prim == PRIM_ATTEND;
    Role summed = node_holds_scores(node) ? ROLE_KEY : ROLE_K;
    Scalar operands[4];
    int count = node_is_matmul(node) ? node->operand_count : 2;
    operands[0] = factor(writer, node->operands[0], *index, 1, summed);
    operands[1] = factor(writer, node->operands[summed == ROLE_KEY ? 2 : 1], *index, 2, summed);
    for (int i = 2; i < count; i++)
        operands[i] = node->prim == PRIM_FP8_MATMUL
                          ? block_scale(writer, node->operands[i], *index, i % 2)
                          : everywhere(writer, node->operands[i], &(Index){1, {index->at[0]}});
    if (attends && node->args[5].count)
        operands[count++] = factor(writer, node->operands[3], *index, 1, summed);
    inline_note_source(&writer->inliner, node);
    return scalar_intern(
        writer->inliner.ctx,
        (struct ScalarNode){.kind = attends              ? SCALAR_ATTENTION
                                    : summed == ROLE_KEY ? SCALAR_B2B_MATMUL
                                                         : SCALAR_MATMUL,
                            .dtype = node->results[0]->type->dtype,
                            .flag = (attends || node->prim == PRIM_FP8_MATMUL) && node->args[3].boolean,
                            .number = summed == ROLE_K ? (int)matmul_use(node) : 0,
                            .operands = operands,
                            .count = count,
                            .roles = ROLE_BIT(ROLE_BATCH) | ROLE_BIT(ROLE_ROW) | ROLE_BIT(columns)});
}

static Scalar define_statistic(KernelWriter *writer, const Domain *domain, const Tensor *tensor)
{
    const Tensor *result = tensor->node->results[0];
    Scalar attention = everywhere(writer, result, &place_in(domain, result)->index);
    return scalar_intern(writer->inliner.ctx,
                         (struct ScalarNode){.kind = SCALAR_STATISTIC,
                                             .dtype = tensor->type->dtype,
                                             .number = tensor->id - result->id,
                                             .operands = &attention,
                                             .count = 1,
                                             .roles = ROLE_BIT(ROLE_BATCH) | ROLE_BIT(ROLE_ROW)});
}

static Scalar define_reduction(KernelWriter *writer, const Node *node, Scalar operand, uint64_t roles,
                               int partial_columns)
{
    inline_note_source(&writer->inliner, node);
    return scalar_intern(writer->inliner.ctx, (struct ScalarNode){.kind = SCALAR_REDUCE,
                                                                  .dtype = operand->dtype,
                                                                  .prim = prim_combiner(node->prim),
                                                                  .number = partial_columns,
                                                                  .operands = &operand,
                                                                  .count = 1,
                                                                  .roles = roles});
}

/* A repeated reduction has one result, which is the same for every row of the kernel. */
static Scalar repeat_reduction(KernelWriter *writer, const Node *node)
{
    Context *ctx = writer->inliner.ctx;
    const Tensor *operand = node->operands[0];
    Axes order = tensor_reading_order(writer->materialized, operand);
    Index index = {0};
    index_unflatten(ctx, role_var(writer, ROLE_COLUMN), &operand->type->shape, &order, &index);
    return define_reduction(writer, node, everywhere(writer, operand, &index), 0, 0);
}

static Scalar define_row_partial(KernelWriter *writer, const Node *node, Index index)
{
    Context *ctx = writer->inliner.ctx;
    Expr columns = size_from_end(node->operands[0], 1);
    writer->has_failed |= writer->partial_columns && writer->partial_columns != columns;
    writer->partial_columns = columns;
    index.at[index.rank++] = expr_mod(ctx, role_var(writer, ROLE_COLUMN), columns);
    return define_reduction(writer, node, everywhere(writer, node->operands[0], &index),
                            ROLE_BIT(ROLE_BATCH) | ROLE_BIT(ROLE_ROW) | ROLE_BIT(ROLE_COLUMN),
                            (int)columns->constant);
}

static Scalar define_along_rows(KernelWriter *writer, const Domain *domain, const Tensor *tensor)
{
    Context *ctx = writer->inliner.ctx;
    const Node *node = tensor->node;
    const Index *index = &place_in(domain, node->operands[0])->index;
    if (node_is(node, FAMILY_REDUCE))
        return define_reduction(writer, node, everywhere(writer, node->operands[0], index),
                                ROLE_BIT(ROLE_ROW), 0);
    Scalar *operands = NEW_ARRAY(&ctx->arena, Scalar, node->operand_count);
    for (int i = 0; i < node->operand_count; i++)
        operands[i] = everywhere(writer, node->operands[i], index);
    inline_note_source(&writer->inliner, node);
    bool scans = node->prim == PRIM_SCAN;
    return scalar_intern(ctx, (struct ScalarNode){.kind = scans ? SCALAR_SCAN : SCALAR_SORT,
                                                  .dtype = tensor->type->dtype,
                                                  .number = tensor->id - node->results[0]->id,
                                                  .flag = !scans && node->args[2].boolean,
                                                  .combine = scans ? node->args[0].graph : NULL,
                                                  .operands = operands,
                                                  .count = node->operand_count,
                                                  .roles = ROLE_BIT(ROLE_ROW) | ROLE_BIT(ROLE_COLUMN)});
}

static Scalar define_recurrence(KernelWriter *writer, const Tensor *tensor, const Index *index)
{
    Context *ctx = writer->inliner.ctx;
    const Node *node = tensor->node;
    Index state = {2, {index->at[1], index->at[2]}};
    Index weight = {3, {role_var(writer, ROLE_KEY), index->at[2], role_var(writer, ROLE_K)}};
    Scalar *operands = NEW_ARRAY(&ctx->arena, Scalar, node->operand_count);
    for (int i = 0; i < node->operand_count; i++)
        operands[i] = everywhere(writer, node->operands[i],
                                 i < node->args[1].count       ? index
                                 : i + 1 < node->operand_count ? &state
                                                               : &weight);
    inline_note_source(&writer->inliner, node);
    return scalar_intern(
        ctx, (struct ScalarNode){.kind = SCALAR_SCAN,
                                 .dtype = tensor->type->dtype,
                                 .number = tensor->id - node->results[0]->id,
                                 .combine = node->args[0].graph,
                                 .operands = operands,
                                 .count = node->operand_count,
                                 .roles = ROLE_BIT(ROLE_BATCH) | ROLE_BIT(ROLE_ROW) | ROLE_BIT(ROLE_COLUMN)});
}

/* Fails the kernel, which does not have this element at the point that needs it. */
static Scalar refuse(KernelWriter *writer, const Tensor *tensor)
{
    writer->has_failed = true;
    return scalar_constant(writer->inliner.ctx, tensor->type->dtype, (Number){0});
}

/* A matmul repeats the reduction of a last axis, which becomes its key, for the element that its row needs.
 */
static Scalar repeat_row_total(KernelWriter *writer, const Node *node, Index index, Expr mask)
{
    Expr partials = size_from_end(node->operands[0], 1), *keys = &writer->candidate->kernel.extents[ROLE_KEY];
    bool fits = reduces_just_rows(node) && expr_is(mask, 1) && (expr_is(*keys, 1) || *keys == partials);
    for (int axis = 0; axis < index.rank; axis++)
        fits = fits && !index.at[axis]->has_value &&
               !(index.at[axis]->vars & ~(ROLE_BIT(ROLE_BATCH) | ROLE_BIT(ROLE_ROW)));
    if (!fits)
        return refuse(writer, node->results[0]);
    *keys = partials;
    index.at[index.rank++] = role_var(writer, ROLE_KEY);
    Scalar operand = everywhere(writer, node->operands[0], &index);
    inline_note_source(&writer->inliner, node);
    return scalar_intern(writer->inliner.ctx, (struct ScalarNode){.kind = SCALAR_ROW_TOTAL,
                                                                  .dtype = operand->dtype,
                                                                  .prim = prim_combiner(node->prim),
                                                                  .operands = &operand,
                                                                  .count = 1});
}

static Scalar fetch_member(KernelWriter *writer, const Tensor *tensor, const Index *index, Expr mask)
{
    const Node *node = tensor->node;
    for (const Domain *domain = writer->domains; domain < writer->domains + writer->domain_count; domain++) {
        if (!shape_equal(index, &place_in(domain, tensor)->index))
            continue;
        if (!expr_is(mask, 1))
            return everywhere(writer, tensor, index);
        if (!node_is_root(node))
            return NULL;
        if (node->prim == PRIM_RECUR)
            return define_recurrence(writer, tensor, index);
        if (node->prim == PRIM_ATTEND && tensor != node->results[0])
            return define_statistic(writer, domain, tensor);
        if (node_is(node, FAMILY_REDUCE) && domain->kind == KERNEL_MATMUL)
            return define_row_partial(writer, node, *index);
        return node_is(node, FAMILY_CONTRACT) ? define_contraction(writer, node, index, ROLE_COLUMN)
                                              : define_along_rows(writer, domain, tensor);
    }
    for (int side = 0; writer->wrapped && side < writer->domain_count; side++)
        if (shape_equal(index, &place_in(&writer->wrapped[side], tensor)->index))
            return everywhere(writer, tensor, &place_in(&writer->domains[side], tensor)->index);
    return refuse(writer, tensor);
}

static Scalar fetch(Inliner *inliner, const Tensor *tensor, const Index *index, Expr mask)
{
    KernelWriter *writer = (KernelWriter *)inliner;
    const Node *node = tensor->node;
    if (!writer->materialized->contains[tensor->id])
        return node_is_root(node) ? define_contraction(writer, node, index, ROLE_KEY) : NULL;
    if (tensors_hold(writer->group->members, tensor))
        return fetch_member(writer, tensor, index, mask);
    VEC_EACH (epilogue, writer->group->epilogues)
        if (epilogue->partial_rows && tensors_hold(epilogue->group->members, tensor))
            return refuse(writer, tensor);
    if (tensors_hold(writer->group->repeated, tensor) || group_epilogues_hold(writer->group, tensor))
        return !node_is_root(node)                      ? NULL
               : writer->domains->kind == KERNEL_MATMUL ? repeat_row_total(writer, node, *index, mask)
                                                        : repeat_reduction(writer, node);
    const Type *layout = writer->materialized->layout[tensor->id];
    ASSERT(layout);
    return inline_load(inliner->ctx, add_argument(writer, tensor, layout, false), layout, index, mask);
}

static void add_store(KernelWriter *writer, const Tensor *tensor, Place place, Expr mask)
{
    Context *ctx = writer->inliner.ctx;
    const Node *node = tensor->node;
    Store store = {.mask = mask, .combiner = PRIM_COPY, .is_by_row = place.is_by_row};
    store.is_scattered = node->prim == PRIM_SCATTER && !writer->group->copied;
    store.value = inline_tensor(&writer->inliner, store.is_scattered ? node->args[3].tensor : tensor,
                                &place.index, mask);
    if (store.is_scattered) {
        store.combiner = prim_scatter_combiner(node->args[4].string);
        place.index = inline_indices(&writer->inliner, node, &place.index, mask, &store.mask);
        inline_note_source(&writer->inliner, node);
    }
    store.index =
        index_offset(ctx, &place.index, &group_layout(writer->materialized, writer->group, tensor)->strides);
    VEC_PUSH(&ctx->arena, writer->candidate->kernel.stores, store);
    VEC_PUSH(&ctx->arena, writer->stored, tensor);
}

static void add_row_epilogue(KernelWriter *writer, const RowEpilogue *epilogue, Expr row,
                             const bool *is_stored)
{
    Context *ctx = writer->inliner.ctx;
    Expr point = expr_offset(ctx, row, -epilogue->start);
    Domain domain;
    if (!group_domain(writer->materialized, epilogue->group, point, &domain)) {
        writer->has_failed = true;
        return;
    }
    Expr has_started = expr_nonnegative(ctx, point);
    Expr mask = expr_mul(ctx, has_started, expr_less(ctx, point, domain.extents[ROLE_ROW]));
    bool is_by_row = writer->domains->kind != KERNEL_POINTWISE;
    VEC_EACH (member, epilogue->group->members)
        if (!expr_is(mask, 0) && (!is_stored || is_stored[(*member)->id]))
            add_store(writer, *member,
                      (Place){.index = place_in(&domain, *member)->index, .is_by_row = is_by_row}, mask);
}

/* Gives the first or the second position of the pair of that number. */
static Expr position_in_pair(Context *ctx, Expr pair, int64_t distance, int side)
{
    if (!distance)
        return pair;
    Expr within = expr_mod(ctx, pair, expr_int(ctx, distance));
    Expr block = expr_scale(ctx, expr_div(ctx, pair, expr_int(ctx, distance)), PAIR * distance);
    return expr_offset(ctx, expr_add(ctx, block, within), side * distance);
}

/* Every point of the kernel computes some point of the epilogue, so that all indices are in range and
 * epilogues that do the same to different slices share their scalars. Only the stores are masked. */
static void add_slice_epilogue(KernelWriter *writer, const RowEpilogue *epilogue, int side,
                               const bool *is_stored)
{
    Context *ctx = writer->inliner.ctx;
    int64_t distance = writer->group->pair_distance, count = writer->domain_count;
    Expr pair = expr_offset(ctx, role_var(writer, ROLE_COLUMN), -epilogue->start / count),
         pairs = expr_int(ctx, epilogue->columns / count), columns[PAIR];
    Domain wrapped[PAIR], domain;
    for (int i = 0; i < count; i++) {
        columns[i] = position_in_pair(ctx, expr_mod(ctx, pair, pairs), distance, i);
        writer->has_failed |= !group_domain(writer->materialized, writer->group,
                                            expr_offset(ctx, columns[i], epilogue->start), &wrapped[i]);
    }
    Expr point = expr_add(ctx, expr_scale(ctx, role_var(writer, ROLE_ROW), epilogue->columns), columns[side]);
    writer->has_failed |= !group_domain(writer->materialized, epilogue->group, point, &domain);
    if (writer->has_failed)
        return;
    Expr has_started = expr_nonnegative(ctx, pair),
         mask = expr_mul(ctx, has_started, expr_less(ctx, pair, pairs));
    /* What is inlined here holds only within this slice, so nothing else may reuse it. */
    Map done = writer->inliner.done;
    writer->inliner.done = (Map){0};
    writer->wrapped = wrapped;
    VEC_EACH (member, epilogue->group->members) {
        if (is_stored && !is_stored[(*member)->id])
            continue;
        add_store(writer, *member, *place_in(&domain, *member), expr_int(ctx, 1));
        Store *store = &writer->candidate->kernel.stores.items[writer->stored.count - 1];
        store->mask = expr_mul(ctx, store->mask, mask);
    }
    writer->wrapped = NULL;
    writer->inliner.done = done;
}

/* The reduction's operand has the axes [columns..., partials, rows of a partial]. */
static void add_column_partial(KernelWriter *writer, const Tensor *totals, int rows)
{
    Context *ctx = writer->inliner.ctx;
    const Node *node = totals->node;
    const Shape *shape = &node->operands[0]->type->shape;
    ASSERT(node_is(node, FAMILY_REDUCE) && expr_is(shape->at[shape->rank - 1], rows));
    Axes columns = axes_all(shape->rank - 2);
    Index index = {0};
    index_unflatten(ctx, role_var(writer, ROLE_COLUMN), shape, &columns, &index);
    index_unflatten(ctx, role_var(writer, ROLE_ROW), shape, &(Axes){2, {shape->rank - 2, shape->rank - 1}},
                    &index);
    Store store = {.mask = expr_int(ctx, 1), .combiner = prim_combiner(node->prim), .partial_rows = rows};
    store.value = everywhere(writer, node->operands[0], &index);
    inline_note_source(&writer->inliner, node);
    index.rank--;
    store.index = index_offset(ctx, &index, &writer->materialized->layout[totals->id]->strides);
    VEC_PUSH(&ctx->arena, writer->candidate->kernel.stores, store);
    VEC_PUSH(&ctx->arena, writer->stored, totals);
}

static void add_column_partials(KernelWriter *writer, const RowEpilogue *epilogue, const bool *is_stored)
{
    VEC_EACH (member, epilogue->group->members)
        if (!is_stored || is_stored[(*member)->id])
            add_column_partial(writer, *member, epilogue->partial_rows);
}

static void add_side_work(KernelWriter *writer, const Group *work, const bool *is_stored)
{
    Context *ctx = writer->inliner.ctx;
    Expr elements = shape_elements(ctx, &work->members.items[0]->type->shape);
    Domain domain;
    writer->has_failed |=
        !group_domain(writer->materialized, work, expr_var(ctx, ROLE_KEY, elements), &domain);
    VEC_EACH (member, work->members) {
        if (writer->has_failed || (is_stored && !is_stored[(*member)->id]))
            continue;
        writer->candidate->kernel.extents[ROLE_KEY] = elements;
        add_store(writer, *member, *place_in(&domain, *member), expr_int(ctx, 1));
    }
}

static void add_stores(KernelWriter *writer, int side, const bool *is_stored)
{
    const Group *group = writer->group;
    Expr always = expr_int(writer->inliner.ctx, 1);
    VEC_EACH (member, group->members)
        if (!is_stored || is_stored[(*member)->id])
            add_store(writer, *member, *place_in(&writer->domains[side], *member), always);
    if (group->copied)
        add_store(writer, group->copied, *place_in(&writer->domains[side], group->copied), always);
    VEC_EACH (epilogue, group->epilogues) {
        if (epilogue->partial_rows)
            add_column_partials(writer, epilogue, is_stored);
        else if (epilogue->is_side_work)
            add_side_work(writer, epilogue->group, is_stored);
        else if (epilogue->columns)
            add_slice_epilogue(writer, epilogue, side, is_stored);
        else
            add_row_epilogue(writer, epilogue, writer->positions[side], is_stored);
    }
}

static bool find_domains(KernelWriter *writer)
{
    Context *ctx = writer->inliner.ctx;
    Kernel *kernel = &writer->candidate->kernel;
    if (!group_domain(writer->materialized, writer->group, NULL, writer->domains))
        return false;
    kernel->kind = writer->domains->kind;
    for (int role = 0; role < ROLE_COUNT; role++)
        kernel->extents[role] = writer->domains->extents[role];
    int64_t distance = writer->group->pair_distance;
    Role role = paired_role(kernel->kind);
    ASSERT(!distance || expr_is_multiple(kernel->extents[role], PAIR * distance));
    writer->domain_count = distance ? PAIR : 1;
    kernel->extents[role] = expr_div(ctx, kernel->extents[role], expr_int(ctx, writer->domain_count));
    for (int side = 0; side < writer->domain_count; side++) {
        writer->positions[side] = position_in_pair(ctx, role_var(writer, role), distance, side);
        if (distance && !group_domain(writer->materialized, writer->group, writer->positions[side],
                                      &writer->domains[side]))
            return false;
    }
    return true;
}

/* A matmul's operands are read at many points, so they can't hold another root. */
static bool nests_matmuls(Context *ctx, const Kernel *kernel)
{
    ScalarList matmuls = kernel_find(ctx, kernel, SCALAR_MATMUL);
    ScalarWalk walk = {.ctx = ctx};
    VEC_EACH (matmul, matmuls)
        for (int i = 0; i < (*matmul)->count; i++)
            walk_scalar(&walk, (*matmul)->operands[i]);
    VEC_EACH (part, walk.found)
        if (scalar_is_root(*part) || (*part)->kind == SCALAR_ROW_TOTAL)
            return true;
    return false;
}

/* An attention's skeleton has its statistics only where it stores by row. */
static bool spreads_statistics(Context *ctx, const Kernel *kernel)
{
    ScalarWalk walk = {.ctx = ctx, .stops_at_roots = true};
    VEC_EACH (store, kernel->stores)
        if (kernel->kind == KERNEL_ATTENTION && !store->is_by_row)
            walk_scalar(&walk, store->value);
    VEC_EACH (part, walk.found)
        if ((*part)->kind == SCALAR_STATISTIC)
            return true;
    return false;
}

bool group_to_kernel(const Materialized *materialized, const Group *group, const bool *is_stored,
                     KernelCandidate *candidate)
{
    Context *ctx = materialized->ctx;
    KernelWriter writer = {.inliner = {.ctx = ctx, .fetch = fetch},
                           .materialized = materialized,
                           .group = group,
                           .candidate = candidate};
    *candidate = (KernelCandidate){0};
    if (!find_domains(&writer))
        return false;
    for (int side = 0; side < writer.domain_count; side++)
        add_stores(&writer, side, is_stored);
    Kernel *kernel = &candidate->kernel;
    ScalarWalk walk = {.ctx = ctx};
    for (int i = 0; i < kernel->stores.count; i++) {
        Store *store = &kernel->stores.items[i];
        const Tensor *tensor = writer.stored.items[i];
        if (materialized->start[tensor->id])
            store->index = expr_add(ctx, store->index, materialized->start[tensor->id]);
        store->argument = add_argument(&writer, tensor, group_layout(materialized, group, tensor), true);
        walk_scalar(&walk, store->value);
        walk_index(&walk, store->index);
        walk_index(&walk, store->mask);
    }
    kernel->scalars = walk.found;
    kernel->checks = writer.inliner.checks;
    kernel->origins = writer.inliner.origins;
    candidate->checks = writer.inliner.checkers;
    candidate->nodes = writer.inliner.nodes;
    return !writer.has_failed && !nests_matmuls(ctx, kernel) && !spreads_statistics(ctx, kernel);
}
