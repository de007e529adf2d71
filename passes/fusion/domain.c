/* Matches the elements of a group's members with the points of one domain. The root, if there is one, decides
 * the domain, and places propagate from it along the nodes that are one to one. */
#include "passes/fusion/group.h"
#include "passes/fusion/partials.h"

enum { MAX_INDEX_PARTS = 200 };
enum { DISTANCE_NONE, DISTANCE_BROADCAST, DISTANCE_OUTSIDE };

typedef struct {
    Context *ctx;
    const Materialized *materialized;
    const Group *group;
    Domain *domain;
    Expr position;
    const Tensor *model; /* a tensor with an element for each point */
    Map lost;            /* tensors that this round could not place */
} Placer;

static const Place *place_of(const Placer *placer, const Tensor *tensor)
{
    return map_get(&placer->domain->places, tensor);
}

static const Place *put(Placer *placer, const Tensor *tensor, Place place)
{
    if (tensors_hold(placer->group->members, tensor))
        place.distance = DISTANCE_NONE;
    const Place *copy = arena_copy(&placer->ctx->arena, &place, sizeof place);
    map_put(&placer->ctx->arena, &placer->domain->places, tensor, copy);
    return copy;
}

static Expr role_var(const Placer *placer, Role role)
{
    if (role == paired_role(placer->domain->kind) && placer->position)
        return placer->position;
    return expr_var(placer->ctx, (int)role, placer->domain->extents[role]);
}

static bool is_computed_here(const Placer *placer, const Tensor *tensor)
{
    return !placer->materialized->contains[tensor->id] || tensors_hold(placer->group->members, tensor);
}

/* Each reshape of rearranged axes makes an index several times as long, so places propagate only so far. */
static bool is_tangled(const Index *index)
{
    int budget = MAX_INDEX_PARTS;
    for (int axis = 0; axis < index->rank; axis++)
        if (!expr_is_short(index->at[axis], &budget))
            return true;
    return false;
}

static void propagate_back(Placer *placer, const Tensor *tensor)
{
    const Node *node = tensor->node;
    const Place *place = place_of(placer, tensor);
    if (!is_computed_here(placer, tensor) || !node_is_one_to_one(node) || is_tangled(&place->index))
        return;
    for (int i = 0; i < node->operand_count; i++) {
        const Tensor *operand = node->operands[i];
        if (place_of(placer, operand) || (node_is_root(operand->node) && is_computed_here(placer, operand)))
            continue;
        put(placer, node->operands[i],
            (Place){index_in_operand(placer->ctx, node, &place->index), place->is_by_row, DISTANCE_OUTSIDE});
        propagate_back(placer, node->operands[i]);
    }
}

/* Places a broadcast that stretches a value for each row over the columns, or that repeats nothing. */
static bool place_broadcast(Placer *placer, const Node *node, Place *place)
{
    const Shape *from = &node->operands[0]->type->shape, *to = &node->results[0]->type->shape;
    const Index *model = &place_of(placer, placer->model)->index;
    bool is_like_model = shape_equal(to, &placer->model->type->shape);
    Index index = {.rank = to->rank};
    Axes stretched = {0};
    for (int axis = 0; axis < to->rank; axis++) {
        int source = axis - (to->rank - from->rank);
        if (source < 0 || from->at[source] != to->at[axis]) {
            stretched.at[stretched.count++] = axis;
            continue;
        }
        index.at[axis] = place->index.at[source];
        is_like_model = is_like_model && index.at[axis] == model->at[axis];
    }
    Expr copies = axes_elements(placer->ctx, &stretched, to);
    bool fills_columns = place->is_by_row && placer->domain->kind != KERNEL_MATMUL &&
                         copies == placer->domain->extents[ROLE_COLUMN];
    if (!fills_columns && !expr_is(copies, 1))
        return false;
    index_unflatten(placer->ctx, role_var(placer, ROLE_COLUMN), to, &stretched, &index);
    place->index = fills_columns && is_like_model ? *model : index;
    if (fills_columns && place->distance < DISTANCE_BROADCAST)
        place->distance = DISTANCE_BROADCAST;
    place->is_by_row = place->is_by_row && !fills_columns;
    return true;
}

static const Place *locate(Placer *placer, const Tensor *tensor);

static const Place *locate_reduction(Placer *placer, const Node *node)
{
    const Tensor *operand = node->operands[0];
    const Place *source = locate(placer, operand);
    if (!source && shape_equal(&operand->type->shape, &placer->model->type->shape))
        source = put(placer, operand, *place_of(placer, placer->model));
    Axes reduced = axes_of_arg(node->args[1]);
    if (placer->domain->kind != KERNEL_REDUCE || !source || source->is_by_row ||
        axes_elements(placer->ctx, &reduced, &operand->type->shape) != placer->domain->extents[ROLE_COLUMN])
        return NULL;
    for (int axis = 0; axis < source->index.rank; axis++)
        if (source->index.at[axis]->vars & ~ROLE_BIT(axes_hold(&reduced, axis) ? ROLE_COLUMN : ROLE_ROW))
            return NULL;
    propagate_back(placer, operand);
    return put(placer, node->results[0],
               (Place){index_without(&source->index, &reduced), true, DISTANCE_NONE});
}

static const Place *locate_row_partials(Placer *placer, const Node *node)
{
    const Tensor *whole = row_partials_source(placer->ctx, node, FP8_BLOCK);
    const Place *source = whole ? locate(placer, whole) : NULL;
    Place place = {.is_by_row = true};
    if (!source || source->is_by_row ||
        !row_partials_place(placer->ctx, node, &source->index, placer->domain->extents, &place.index))
        return NULL;
    return put(placer, node->results[0], place);
}

static KernelKind kind_of_contraction(const Node *node)
{
    return node_is_matmul(node)            ? KERNEL_MATMUL
           : node->prim == PRIM_B2B_MATMUL ? KERNEL_B2B_MATMUL
                                           : KERNEL_ATTENTION;
}

static const Place *locate_from_operands(Placer *placer, const Node *node)
{
    if (node_is(node, FAMILY_REDUCE))
        return (placer->domain->kind == KERNEL_MATMUL ? locate_row_partials : locate_reduction)(placer, node);
    if (node_is(node, FAMILY_CONTRACT) && placer->domain->kind == kind_of_contraction(node) &&
        node->results[0]->type == placer->model->type)
        return put(placer, node->results[0], *place_of(placer, placer->model));
    if (!node_is_one_to_one(node) && node->prim != PRIM_BROADCAST && node->prim != PRIM_GATHER)
        return NULL;
    const Place *best = NULL;
    for (int i = node->prim == PRIM_GATHER; i < node->operand_count; i++) {
        const Place *source = locate(placer, node->operands[i]);
        if (source && (!best || source->distance < best->distance))
            best = source;
    }
    if (!best || is_tangled(&best->index))
        return NULL;
    Place place = *best;
    if (node->prim != PRIM_BROADCAST)
        place.index = index_in_result(placer->ctx, node, &best->index);
    else if (!place_broadcast(placer, node, &place))
        return NULL;
    return put(placer, node->results[0], place);
}

static const Place *locate(Placer *placer, const Tensor *tensor)
{
    const Place *place = place_of(placer, tensor);
    if (place || !is_computed_here(placer, tensor) || map_get(&placer->lost, tensor))
        return place;
    place = locate_from_operands(placer, tensor->node);
    if (!place)
        map_put(&placer->ctx->arena, &placer->lost, tensor, tensor);
    return place;
}

static void start_with(Placer *placer, const Tensor *model, const Index *index)
{
    placer->model = model;
    put(placer, model, (Place){*index, false, DISTANCE_OUTSIDE});
    propagate_back(placer, model);
}

static void start_pointwise(Placer *placer, const Tensor *model, const Axes *order)
{
    const Shape *shape = &model->type->shape;
    placer->domain->extents[ROLE_ROW] = shape_elements(placer->ctx, shape);
    Index index = {0};
    index_unflatten(placer->ctx, role_var(placer, ROLE_ROW), shape, order, &index);
    start_with(placer, model, &index);
}

static void start_in_memory_order(Placer *placer, const Tensor *model)
{
    const Type *layout = group_layout(placer->materialized, placer->group, model);
    Axes order = {.count = layout->shape.rank};
    type_order(placer->ctx, &layout, 1, order.at);
    start_pointwise(placer, model, &order);
}

static void start_rows(Placer *placer, const Node *node, KernelKind kind, const Axes *along)
{
    Context *ctx = placer->ctx;
    const Shape *shape = &node->operands[0]->type->shape;
    Axes order = tensor_reading_order(placer->materialized, node->operands[0]);
    Axes rows = axes_filter(&order, along, false), columns = axes_filter(&order, along, true);
    placer->domain->kind = kind;
    placer->domain->extents[ROLE_ROW] = axes_elements(ctx, &rows, shape);
    placer->domain->extents[ROLE_COLUMN] = axes_elements(ctx, &columns, shape);
    Index index = {0};
    index_unflatten(ctx, role_var(placer, ROLE_ROW), shape, &rows, &index);
    index_unflatten(ctx, role_var(placer, ROLE_COLUMN), shape, &columns, &index);
    for (int i = node->operand_count - 1; i >= 0; i--)
        start_with(placer, node->operands[i], &index);
    for (int i = 0; kind != KERNEL_REDUCE && i < node->result_count; i++)
        put(placer, node->results[i], (Place){.index = index});
}

static void start_contraction(Placer *placer, const Node *node)
{
    Domain *domain = placer->domain;
    const Shape *shape = &node->results[0]->type->shape;
    const Node *matmul = node_holds_scores(node) ? node->operands[1]->node : node;
    domain->kind = kind_of_contraction(node);
    domain->extents[ROLE_K] = matmul->operands[0]->type->shape.at[shape->rank - 1];
    if (node != matmul)
        domain->extents[ROLE_KEY] = node->operands[0]->type->shape.at[shape->rank - 1];
    Index index = {.rank = shape->rank};
    for (int axis = 0; axis < shape->rank; axis++) {
        Role role = (Role)(ROLE_COLUMN + 1 - shape->rank + axis);
        domain->extents[role] = shape->at[axis];
        index.at[axis] = role_var(placer, role);
    }
    start_with(placer, node->results[0], &index);
    index.rank--;
    for (int i = 1; i < node->result_count; i++)
        put(placer, node->results[i], (Place){.index = index, .is_by_row = true});
}

static void start_recurrence(Placer *placer, const Node *node)
{
    const Shape *shape = &node->results[0]->type->shape;
    Expr *extents = placer->domain->extents;
    placer->domain->kind = KERNEL_RECURRENCE;
    extents[ROLE_K] = shape->at[2];
    extents[ROLE_KEY] = node->operands[node->operand_count - 1]->type->shape.at[0];
    Index index = {.rank = shape->rank};
    for (Role role = ROLE_BATCH; role <= ROLE_COLUMN; role++) {
        extents[role] = shape->at[role];
        index.at[role] = role_var(placer, role);
    }
    for (int i = node->result_count - 1; i >= 0; i--)
        start_with(placer, node->results[i], &index);
}

static void start(Placer *placer)
{
    const Group *group = placer->group;
    const Node *node = group_root(group);
    if (!node) {
        start_in_memory_order(placer,
                              group->copied ? group->copied : group->members.items[group->members.count - 1]);
    } else if (node->prim == PRIM_SCATTER) {
        Axes order = tensor_reading_order(placer->materialized, node->args[3].tensor);
        start_pointwise(placer, node->args[3].tensor, &order);
        put(placer, node->results[0], *place_of(placer, placer->model));
    } else if (node->prim == PRIM_RECUR) {
        start_recurrence(placer, node);
    } else if (node_is(node, FAMILY_CONTRACT)) {
        start_contraction(placer, node);
    } else if (node_is(node, FAMILY_REDUCE)) {
        Axes along = axes_of_arg(node->args[1]);
        start_rows(placer, node, KERNEL_REDUCE, &along);
    } else {
        bool scans = node->prim == PRIM_SCAN;
        start_rows(placer, node, scans ? KERNEL_SCAN : KERNEL_SORT,
                   &(Axes){1, {arg_as_axis(node->args[scans ? 2 : 1])}});
    }
}

/* Returns the last member that is left without a place, or NULL. */
static const Tensor *place_members(Placer *placer)
{
    const Tensor *unplaced = NULL;
    for (int placed = 0, before = -1; placed > before && placed < placer->group->members.count;) {
        before = placed;
        placed = 0;
        unplaced = NULL;
        placer->lost = (Map){0};
        VEC_EACH (member, placer->group->members) {
            if (locate(placer, *member)) {
                propagate_back(placer, *member);
                placed++;
            } else {
                unplaced = *member;
            }
        }
    }
    return unplaced;
}

bool group_domain(const Materialized *materialized, const Group *group, Expr position, Domain *domain)
{
    *domain = (Domain){.kind = KERNEL_POINTWISE};
    for (int role = 0; role < ROLE_COUNT; role++)
        domain->extents[role] = expr_int(materialized->ctx, 1);
    Placer placer = {.ctx = materialized->ctx,
                     .materialized = materialized,
                     .group = group,
                     .domain = domain,
                     .position = position};
    start(&placer);
    const Tensor *unplaced = place_members(&placer);
    for (; unplaced && group->is_horizontal; unplaced = place_members(&placer))
        start_in_memory_order(&placer, unplaced);
    return !unplaced;
}
