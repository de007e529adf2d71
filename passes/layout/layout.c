/* Puts the operands of matmuls in memory in the way that their kernels read them.
 *
 * Tensor cores are fed by copies of aligned rows, which cannot compute. So a computed operand is given a
 * layout, which all its users then share and which its producer writes directly. Only where the buffer is
 * already decided does a matmul get a copy of its own, and hoisting makes that of a weight at load. */
#include "passes/layout/biases.h"
#include "passes/layout/images.h"
#include "passes/layout/operand.h"
#include "passes/layout/panels.h"
#include "passes/layout/tall.h"
#include "passes/layout/tf32.h"
#include "passes/passes.h"
#include "passes/simplify/legalize.h"
#include "passes/simplify/simplify.h"
#include "passes/util/indexing.h"
#include "passes/util/match.h"
#include "passes/weights/stack.h"

/* Attention of so few rows reads each key once, straight into registers. */
enum { DECODE_ROWS = 8 };
enum { TERMS_WORTH_A_COPY = 1 << 25 };
enum { MAX_MATMUL_OPERANDS = 4, SMALL_ELEMENTS = 1 << 18, MOST_GROWTH = 3, USES_WORTH_A_COPY = 256 };

typedef struct {
    Context *ctx;
    const Target *target;
    const bool *is_fixed;
    const Type **pinned;                    /* by tensor id */
    Storage (*copies)[MAX_MATMUL_OPERANDS]; /* by node id and position */
} Layouts;

static Storage find_storage(const Layouts *layouts, const Node *node, int position, Need need)
{
    Operand operand = {node->operands[position], position > 0, need,
                       node->prim == PRIM_FP8_MATMUL || matmul_takes_tf32_wgmma(layouts->target, node),
                       size_from_end(node->operands[0], 2)->max <= DECODE_ROWS};
    return operand_storage(layouts->ctx, &operand, layouts->pinned, layouts->is_fixed);
}

static void provide(Layouts *layouts, const Node *node, int position, Need need)
{
    if (shape_is_empty(&node->operands[position]->type->shape))
        return;
    Storage storage = find_storage(layouts, node, position, need);
    if (!position && matmul_computes_left(layouts->ctx, layouts->target, node, &storage))
        return;
    if (storage.is_base_stored)
        layouts->copies[node->id][position] = storage;
    else
        layouts->pinned[storage.stored->id] = storage.layout;
}

static bool is_weight(const Layouts *layouts, const Node *matmul)
{
    const Tensor *tensor = matmul->operands[1];
    while (tensor->node->prim == PRIM_RESHAPE || tensor->node->prim == PRIM_BROADCAST)
        tensor = tensor->node->operands[0];
    return layouts->is_fixed[tensor->id] && tensor->type->shape.rank >= 2 &&
           !layouts->is_fixed[matmul->results[0]->id];
}

static double most_elements(Context *ctx, const Tensor *tensor)
{
    return (double)shape_elements(ctx, &tensor->type->shape)->max;
}

/* In TF32, wgmma can't transpose and mma.sync can. So an operand is copied for wgmma only if each of its
 * elements is used often enough to pay for that, and never as patches. */
static bool is_cheap_k_major(const Layouts *layouts, const Node *node, int position)
{
    Context *ctx = layouts->ctx;
    if (shape_is_empty(&node->operands[position]->type->shape))
        return false;
    Storage storage = find_storage(layouts, node, position, position ? NEED_MATRIX : NEED_MATRIX_OR_PATCHES);
    if (!storage.layout || layouts->is_fixed[storage.stored->id] ||
        (storage.stored == storage.base && !storage.is_base_stored))
        return true;
    double copied = most_elements(ctx, storage.stored);
    double products = most_elements(ctx, node->results[0]) * (double)size_from_end(node->operands[0], 1)->max;
    return copied <= MOST_GROWTH * most_elements(ctx, storage.base) && products >= USES_WORTH_A_COPY * copied;
}

static bool feeds_tensor_cores(const Layouts *layouts, const Node *node)
{
    if (matmul_takes_tf32_wgmma(layouts->target, node))
        return is_cheap_k_major(layouts, node, 0) && is_cheap_k_major(layouts, node, 1);
    return layouts->target->is_gpu &&
           (dtype_is_half(node->operands[0]->type->dtype) || matmul_is_scores(node) ||
            matmul_takes_bf16x6(layouts->ctx, layouts->target, node));
}

static void provide_for_matmul(Layouts *layouts, const Node *node)
{
    const Target *target = layouts->target;
    if (matmul_is_gemv(target, node)) {
        if (is_weight(layouts, node) &&
            size_from_end(node->results[0], 2)->max < size_from_end(node->operands[1], 2)->max)
            provide(layouts, node, 1, NEED_K_CONTIGUOUS);
    } else if (node->prim == PRIM_FP8_MATMUL) {
        provide(layouts, node, 0, NEED_MATRIX);
        provide(layouts, node, 1, NEED_MATRIX);
    } else if (feeds_tensor_cores(layouts, node)) {
        provide(layouts, node, 0, matmul_is_scores(node) ? NEED_MATRIX : NEED_MATRIX_OR_PATCHES);
        if (!tensor_is_dequantized(node->operands[1]) && !matmul_reads_stack(layouts->ctx, target, node))
            provide(layouts, node, 1, matmul_is_scores(node) ? NEED_KEYS : NEED_MATRIX);
    } else if (!target->is_gpu && is_weight(layouts, node) && !matmul_has_panels(node)) {
        provide(layouts, node, 1, NEED_OUTER_CONTIGUOUS);
    }
}

/* Live weights are copied in each call, which only a large user repays. */
static bool repays_a_copy(const Layouts *layouts, const Node *broadcast)
{
    const Tensor *tensor = broadcast->operands[0];
    if (layouts->is_fixed[tensor->id])
        return true;
    while (node_is(tensor->node, FAMILY_VIEW) || tensor->node->prim == PRIM_CONVERT)
        tensor = tensor->node->operands[0];
    return tensor->node->kind == NODE_INPUT &&
           most_elements(layouts->ctx, broadcast->results[0]) >= TERMS_WORTH_A_COPY;
}

/* Small weights that are read over and over, as a depthwise filter is, lie in the order of their axes. */
static void straighten(Layouts *layouts, const Node *broadcast)
{
    Context *ctx = layouts->ctx;
    const Tensor *tensor = broadcast->operands[0];
    const Type *type = tensor->type;
    if (repays_a_copy(layouts, broadcast) && !layouts->pinned[tensor->id] &&
        tensor->node->prim != PRIM_LAYOUT && dtype_is_float(type->dtype) && !type_is_contiguous(ctx, type) &&
        shape_elements(ctx, &type->shape)->max <= SMALL_ELEMENTS && only_user(broadcast->results[0]) &&
        only_user(broadcast->results[0])->prim == PRIM_MUL)
        layouts->pinned[tensor->id] = type_contiguous(ctx, type->dtype, &type->shape);
}

static Layouts *choose_layouts(const Graph *graph, const Target *target)
{
    Arena *arena = &graph->ctx->arena;
    Layouts *layouts = NEW(arena, Layouts);
    *layouts = (Layouts){.ctx = graph->ctx,
                         .target = target,
                         .is_fixed = find_fixed(graph),
                         .pinned = NEW_ARRAY(arena, const Type *, graph->tensor_count),
                         .copies = NEW_ARRAY(arena, __typeof__(*layouts->copies), graph->nodes.count)};
    VEC_EACH (node, graph->nodes) {
        if (node_is_matmul(*node))
            provide_for_matmul(layouts, *node);
        else if (node_holds_scores(*node))
            provide(layouts, *node, 2, NEED_VALUES);
        else if ((*node)->prim == PRIM_BROADCAST)
            straighten(layouts, *node);
    }
    return layouts;
}

/* The new form of `old`, made from a copy of the tensor that `copy` names. */
static Tensor *from_copy(Rewriter *r, const Tensor *old, const Storage *copy)
{
    if (old == copy->stored)
        return laid_out(r->to, rewrite_get(r, old), copy->layout);
    Tensor *source = from_copy(r, old->node->operands[0], copy);
    /* A gather keeps its own line, which a bad index is reported at. */
    const Frame *outer = r->ctx->frame;
    Frame own = {.loc = old->node->loc};
    r->ctx->frame = old->node->prim == PRIM_GATHER ? &own : outer;
    Tensor *result = rewrite_on(r, old->node, source);
    r->ctx->frame = outer;
    return result;
}

static void copy_matmul(Rewriter *r, const Node *node, const Storage *copies)
{
    Arg *args = arena_copy(&r->ctx->arena, rewrite_args(r, node), node->arg_count * sizeof(Arg));
    for (int i = 0; i < node->operand_count; i++)
        if (copies[i].layout)
            args[i].tensor = from_copy(r, node->operands[i], &copies[i]);
    rewrite_results(r, node, build_like(r->to, node, args)->results);
}

/* NULL unless the view can be undone, and its operand's rows stay whole in it. */
static Tensor *undone(Graph *graph, const Node *view, Tensor *tensor)
{
    const Tensor *operand = view->operands[0];
    int rank = operand->type->shape.rank, order[MAX_RANK];
    if (!rank || !tensor->type->shape.rank || size_from_end(operand, 1) != size_from_end(tensor, 1))
        return NULL;
    if (view->prim == PRIM_RESHAPE)
        return reshape_to(graph, tensor, &operand->type->shape);
    for (int axis = 0; axis < rank; axis++)
        order[arg_as_axis(view->args[1].items[axis])] = axis;
    return order[rank - 1] == rank - 1 ? permute_to(graph, tensor, order) : NULL;
}

static bool follows_attention(const Tensor *tensor)
{
    while (tensor->node->prim == PRIM_RESHAPE || tensor->node->prim == PRIM_CONVERT)
        tensor = tensor->node->operands[0];
    return tensor->node->prim == PRIM_ATTEND;
}

/* Where a layout is given to a rearrangement of attention's result, as for the matmul that follows, the later
 * users of that result read the same buffer. The gradient then needs no copy of its own. `view` is an old
 * tensor that has just been given its layout. */
static void read_through_view(Rewriter *r, const Tensor *view, const Type *const *pinned)
{
    Tensor *stored = rewrite_get(r, view);
    const Shape *strides = &stored->type->strides;
    if (!strides->rank || !expr_is(strides->at[strides->rank - 1], 1))
        return;
    while (view->node->prim == PRIM_PERMUTE || view->node->prim == PRIM_RESHAPE) {
        const Node *node = view->node;
        view = node->operands[0];
        bool is_computed = view->node->kind == NODE_PRIMITIVE && view->node->prim != PRIM_LAYOUT;
        stored = is_computed && !pinned[view->id] ? undone(r->to, node, stored) : NULL;
        if (!stored)
            return;
        if (follows_attention(view))
            rewrite_set(r, view, stored);
    }
}

static void copy_and_lay_out(Rewriter *r, const Node *node)
{
    if (!r->state)
        r->state = choose_layouts(r->from, r->data);
    const Layouts *layouts = r->state;
    if (node_is(node, FAMILY_CONTRACT))
        copy_matmul(r, node, layouts->copies[node->id]);
    else
        rewrite_copy(r, node);
    for (int i = 0; i < node->result_count; i++) {
        const Tensor *result = node->results[i];
        if (layouts->pinned[result->id]) {
            rewrite_set(r, result, laid_out(r->to, rewrite_get(r, result), layouts->pinned[result->id]));
            read_through_view(r, result, layouts->pinned);
        }
    }
}

void pass_layout(Unit *unit)
{
    lay_out_biases(unit);
    lay_out_panels(unit);
    lay_out_images(unit);
    rewrite_module(unit->module, copy_and_lay_out, &unit->target);
}
