/* Writes the scalars and the stores of a group's kernel. */
#include "passes/fusion/group.h"

typedef struct {
    Inliner inliner;
    const Anchors *anchors;
    const Group *group;
    Domain domain;
    Draft *draft;
    bool has_failed;
} Drafter;

static const uint64_t OUTPUT_ROLES = ROLE_BIT(ROLE_BATCH) | ROLE_BIT(ROLE_ROW) | ROLE_BIT(ROLE_COLUMN);

static int add_argument(Drafter *drafter, const Tensor *tensor, const Type *layout, bool is_written)
{
    Context *ctx = drafter->inliner.ctx;
    Draft *draft = drafter->draft;
    for (int i = 0; i < draft->tensors.count && !is_written; i++)
        if (draft->tensors.items[i] == tensor)
            return i;
    const Global *global = tensor->node->kind == NODE_GLOBAL ? tensor->node->global : NULL;
    bool is_constant = !is_written && global && global->kind != GLOBAL_STATE;
    VEC_PUSH(&ctx->arena, draft->tensors, tensor);
    VEC_PUSH(&ctx->arena, draft->kernel.arguments,
             (Argument){layout->dtype, is_written, is_constant, type_span(ctx, layout)});
    return draft->tensors.count - 1;
}

static const Place *place_of(const Drafter *drafter, const Tensor *tensor)
{
    return map_get(&drafter->domain.places, tensor);
}

static Scalar at_place(Drafter *drafter, const Tensor *tensor)
{
    return inline_tensor(&drafter->inliner, tensor, &place_of(drafter, tensor)->index,
                         expr_int(drafter->inliner.ctx, 1));
}

static Expr role_var(const Drafter *drafter, Role role)
{
    return expr_var(drafter->inliner.ctx, (int)role, drafter->domain.extents[role]);
}

/* The element of a contraction's operand: `index` with the summed variable on one of the last two axes. */
static Scalar factor(Drafter *drafter, const Tensor *matrix, Index index, int from_end, Role inner)
{
    index.at[index.rank - from_end] = role_var(drafter, inner);
    return inline_tensor(&drafter->inliner, matrix, &index, expr_int(drafter->inliner.ctx, 1));
}

static Scalar define_contraction(Drafter *drafter, const Node *node, const Index *index, Role columns)
{
    bool attends = node->prim == PRIM_ATTEND;
    Role inner = attends ? ROLE_KEY : ROLE_INNER;
    Scalar operands[2];
    operands[0] = factor(drafter, node->operands[0], *index, 1, inner);
    operands[1] = factor(drafter, node->operands[attends ? 2 : 1], *index, 2, inner);
    inline_note_source(&drafter->inliner, node);
    return scalar_intern(
        drafter->inliner.ctx,
        (struct ScalarNode){.kind = attends ? SCALAR_ATTENTION : SCALAR_PRODUCT,
                            .dtype = node->results[0]->type->dtype,
                            .flag = attends && node->args[3].boolean,
                            .operands = operands,
                            .count = 2,
                            .roles = ROLE_BIT(ROLE_BATCH) | ROLE_BIT(ROLE_ROW) | ROLE_BIT(columns)});
}

static Scalar define_along_rows(Drafter *drafter, const Tensor *tensor)
{
    Context *ctx = drafter->inliner.ctx;
    const Node *node = tensor->node;
    Scalar *operands = NEW_ARRAY(&ctx->arena, Scalar, node->operand_count);
    for (int i = 0; i < node->operand_count; i++)
        operands[i] = at_place(drafter, node->operands[i]);
    inline_note_source(&drafter->inliner, node);
    struct ScalarNode made = {.dtype = tensor->type->dtype,
                              .operands = operands,
                              .count = node->operand_count,
                              .roles = OUTPUT_ROLES & ~ROLE_BIT(ROLE_BATCH)};
    if (node->prim == PRIM_SCAN) {
        made.kind = SCALAR_SCAN;
        made.combine = node->args[0].graph;
        made.number = tensor->id - node->results[0]->id;
    } else if (node->prim == PRIM_ARGSORT) {
        made.kind = SCALAR_SORT;
        made.flag = node->args[2].boolean;
    } else {
        made.kind = SCALAR_REDUCE;
        made.prim = prim_combiner(node->prim);
        made.roles = ROLE_BIT(ROLE_ROW);
    }
    return scalar_intern(ctx, made);
}

static Scalar fetch(Inliner *inliner, const Tensor *tensor, const Index *index, Expr mask)
{
    Drafter *drafter = (Drafter *)inliner;
    const Node *node = tensor->node;
    if (!drafter->anchors->is_anchor[tensor->id])
        return node_is_collective(node) ? define_contraction(drafter, node, index, ROLE_KEY) : NULL;
    if (!group_holds(drafter->group, tensor)) {
        const Type *layout = drafter->anchors->layout[tensor->id];
        return inline_load(inliner->ctx, add_argument(drafter, tensor, layout, false), layout, index, mask);
    }
    if (!shape_equal(index, &place_of(drafter, tensor)->index)) {
        drafter->has_failed = true;
        return scalar_constant(inliner->ctx, tensor->type->dtype, (Number){0});
    }
    if (!expr_is(mask, 1))
        return at_place(drafter, tensor);
    if (!node_is_collective(node))
        return NULL;
    return node_is(node, FAMILY_CONTRACT) ? define_contraction(drafter, node, index, ROLE_COLUMN)
                                          : define_along_rows(drafter, tensor);
}

static Store draft_scatter(Drafter *drafter, const Node *node, const Type *layout)
{
    Context *ctx = drafter->inliner.ctx;
    const Tensor *updates = node->args[3].tensor;
    Store store = {.mask = expr_int(ctx, 1),
                   .combiner = prim_scatter_combiner(node->args[4].string),
                   .is_scattered = true};
    store.value = at_place(drafter, updates);
    Index target =
        inline_indices(&drafter->inliner, node, &place_of(drafter, updates)->index, store.mask, &store.mask);
    store.index = index_offset(ctx, &target, &layout->strides);
    inline_note_source(&drafter->inliner, node);
    return store;
}

static Store draft_store(Drafter *drafter, const Tensor *tensor, const Type *layout)
{
    Context *ctx = drafter->inliner.ctx;
    if (tensor->node->prim == PRIM_SCATTER && !drafter->group->copied)
        return draft_scatter(drafter, tensor->node, layout);
    const Place *place = place_of(drafter, tensor);
    Store store = {.mask = expr_int(ctx, 1), .combiner = PRIM_COPY, .is_by_row = place->is_by_row};
    store.value = at_place(drafter, tensor);
    store.index = index_offset(ctx, &place->index, &layout->strides);
    return store;
}

/* A product's operands are read at many points, so they can't hold another collective. */
static bool nests_products(Context *ctx, const Kernel *kernel)
{
    ScalarList products = kernel_find(ctx, kernel, SCALAR_PRODUCT);
    ScalarWalk walk = {.ctx = ctx};
    VEC_EACH (product, products)
        for (int i = 0; i < (*product)->count; i++)
            walk_scalar(&walk, (*product)->operands[i]);
    VEC_EACH (part, walk.found)
        if (scalar_is_collective(*part))
            return true;
    return false;
}

bool group_draft(const Anchors *anchors, const Group *group, const bool *is_stored, Draft *draft)
{
    Context *ctx = anchors->ctx;
    Drafter drafter = {
        .inliner = {.ctx = ctx, .fetch = fetch}, .anchors = anchors, .group = group, .draft = draft};
    if (!group_domain(anchors, group, &drafter.domain))
        return false;
    *draft = (Draft){.kernel.kind = drafter.domain.kind};
    Kernel *kernel = &draft->kernel;
    for (int role = 0; role < ROLE_COUNT; role++)
        kernel->extents[role] = drafter.domain.extents[role];
    TensorList stored = {0};
    VEC_EACH (member, group->members)
        if (!is_stored || is_stored[(*member)->id])
            VEC_PUSH(&ctx->arena, stored, *member);
    if (group->copied)
        VEC_PUSH(&ctx->arena, stored, group->copied);
    VEC_EACH (tensor, stored)
        VEC_PUSH(&ctx->arena, kernel->stores,
                 draft_store(&drafter, *tensor, group_layout(anchors, group, *tensor)));
    ScalarWalk walk = {.ctx = ctx};
    for (int i = 0; i < stored.count; i++) {
        Store *store = &kernel->stores.items[i];
        const Tensor *tensor = stored.items[i];
        store->argument = add_argument(&drafter, tensor, group_layout(anchors, group, tensor), true);
        walk_scalar(&walk, store->value);
        walk_index(&walk, store->index);
        walk_index(&walk, store->mask);
    }
    kernel->scalars = walk.found;
    kernel->checks = drafter.inliner.checks;
    draft->checks = drafter.inliner.check_places;
    draft->nodes = drafter.inliner.nodes;
    return !drafter.has_failed && !nests_products(ctx, kernel);
}
