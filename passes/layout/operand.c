#include "passes/layout/operand.h"

#include "ir/plan/access.h"
#include "passes/util/inline.h"
#include "passes/util/match.h"
#include "passes/util/positions.h"

typedef struct {
    Context *ctx;
    Operand operand;
    Index index;
    Expr outer, k;
    Expr channels;               /* the one of those two that runs through the channels of patches */
    VEC(const Tensor *) path;    /* the tensors from the operand to its base */
    bool refuses_transposed;     /* images that get a layout all get their channels last */
    bool is_copied_in_each_call; /* it is a right operand, such as a filter, that is not known at load */
    bool has_lookup;             /* the path has a gather at positions that come from data */
} Search;

/* Inlines the operand down to one tensor, which it takes to lie in memory. */
typedef struct {
    Inliner inliner;
    const Search *search;
    const Tensor *stored;
    const Type *layout;
} Probe;

static bool is_on_path(const Search *s, const Tensor *tensor)
{
    VEC_EACH (each, s->path)
        if (*each == tensor)
            return true;
    return false;
}

/* A position that is computed from data counts as loaded whole, since fusion may materialize it. */
static Scalar fetch_stored(Inliner *inliner, const Tensor *tensor, const Index *index, Expr mask)
{
    const Probe *probe = (Probe *)inliner;
    Context *ctx = inliner->ctx;
    if (tensor == probe->stored)
        return inline_load(ctx, 0, probe->layout, index, mask);
    if (!probe->search->has_lookup || node_is(tensor->node, FAMILY_VIEW) || is_on_path(probe->search, tensor))
        return NULL;
    const Type *layout = type_contiguous(ctx, tensor->type->dtype, &tensor->type->shape);
    return tensor_reads_data(ctx, tensor, index, mask) ? inline_load(ctx, 1 + tensor->id, layout, index, mask)
                                                       : NULL;
}

static bool is_contiguous_along(Context *ctx, Scalar element, Expr var)
{
    if (element->kind != SCALAR_LOAD)
        return false;
    Expr stride = expr_stride(ctx, element->index, var);
    return !var->vars || (stride && expr_is(stride, 1));
}

static Scalar element_from(const Search *s, const Tensor *stored, const Type *layout)
{
    Probe probe = {
        .inliner = {.ctx = s->ctx, .fetch = fetch_stored}, .search = s, .stored = stored, .layout = layout};
    return inline_tensor(&probe.inliner, s->operand.tensor, &s->index, expr_int(s->ctx, 1));
}

static bool is_looked_up_along(Scalar element, Expr var)
{
    return element->kind == SCALAR_LOAD && index_value_roles(element->index) & var->vars;
}

static bool reads_pages(const Search *s, Scalar element)
{
    bool are_keys = s->operand.need == NEED_KEYS;
    if (!s->has_lookup || (!are_keys && s->operand.need != NEED_VALUES))
        return false;
    Expr key = are_keys ? s->outer : s->k, head = are_keys ? s->k : s->outer;
    MatrixView view;
    return paged_view(s->ctx, element, key, head, &view) ||
           (s->operand.has_few_rows && is_looked_up_along(element, key) &&
            is_contiguous_along(s->ctx, element, head));
}

static bool will_do(const Search *s, const Tensor *stored, const Type *layout)
{
    Context *ctx = s->ctx;
    Scalar element = element_from(s, stored, layout);
    Need need = s->operand.need;
    if (need == NEED_K_CONTIGUOUS || need == NEED_OUTER_CONTIGUOUS)
        return is_contiguous_along(ctx, element, need == NEED_K_CONTIGUOUS ? s->k : s->outer);
    MatrixView view;
    return (matrix_view(ctx, element, s->outer, s->k, &view) &&
            !(view.is_transposed && s->refuses_transposed && s->k->vars)) ||
           (need == NEED_MATRIX_OR_PATCHES && matrix_gather(ctx, element, s->channels)) ||
           reads_pages(s, element);
}

/* The axes in their own order, but for `innermost`, whose size is rounded up to a multiple. */
static const Type *layout_with(Context *ctx, const Type *type, int innermost, int multiple)
{
    Axes all = axes_all(type->shape.rank);
    Axes order = axes_filter(&all, &(Axes){1, {innermost}}, false);
    order.at[order.count++] = innermost;
    Shape padded = type->shape;
    padded.at[innermost] =
        expr_scale(ctx, expr_ceil_div(ctx, padded.at[innermost], expr_int(ctx, multiple)), multiple);
    return type_strided(ctx, type->dtype, &type->shape,
                        &type_ordered(ctx, type->dtype, &padded, order.at)->strides);
}

/* Starts from the order that PyTorch would have, in which the producer most likely works. */
static const Type *find_layout(const Search *s, const Tensor *tensor, bool keeps_innermost)
{
    Context *ctx = s->ctx;
    const Type *type = tensor->type;
    int order[MAX_RANK];
    type_order(ctx, &type, 1, order);
    const Type *layout = type_ordered(ctx, type->dtype, &type->shape, order);
    if (will_do(s, tensor, layout))
        return layout;
    int multiples[] = {1, MATRIX_ALIGNMENT_BYTES / dtype_bytes(type->dtype)};
    int first = keeps_innermost && type->shape.rank ? type->shape.rank - 1 : 0;
    for (int padded = 0; padded < COUNT_OF(multiples); padded++) {
        for (int i = type->shape.rank - 1; i >= first; i--) {
            layout = layout_with(ctx, type, order[i], multiples[padded]);
            if (will_do(s, tensor, layout))
                return layout;
        }
    }
    return NULL;
}

/* Whether the innermost axis of the layout runs along memory in the base. It need not, since a reshape of
 * rearranged axes starts anew in their logical order. */
static bool continues_base(const Search *s, const Storage *storage)
{
    Context *ctx = s->ctx;
    const Type *layout = storage->layout;
    int order[MAX_RANK];
    type_order(ctx, &layout, 1, order);
    Search inner = *s;
    inner.operand.tensor = storage->stored;
    inner.index = index_of_axes(ctx, &layout->shape);
    Expr along = inner.index.at[order[layout->shape.rank - 1]];
    Scalar element = element_from(&inner, storage->base, storage->base->type);
    Expr stride = element->kind == SCALAR_LOAD ? expr_stride(ctx, element->index, along) : NULL;
    return !stride || stride->min <= 1;
}

/* Storing is fastest along the innermost axis, so that is tried first wherever it adds no kernel and no
 * bytes: a producer can store what follows it one to one, and a copy can take a slice. */
static void search_path(const Search *s, bool keeps_innermost, Storage *storage)
{
    for (int i = s->path.count - 1; i >= 0 && !storage->layout; i--) {
        storage->stored = s->path.items[i];
        const Node *node = storage->stored->node;
        bool is_free = storage->stored == storage->base || node_is_one_to_one(node) ||
                       (storage->is_base_stored && node->prim == PRIM_SLICE);
        if (keeps_innermost && !is_free)
            return;
        storage->layout = find_layout(s, storage->stored, keeps_innermost);
        if (storage->layout && keeps_innermost && s->is_copied_in_each_call && !continues_base(s, storage))
            storage->layout = NULL;
    }
}

static const Type *layout_in_memory(const Tensor *tensor, const Type *const *pinned)
{
    const Node *node = tensor->node;
    return node->kind != NODE_PRIMITIVE || node->prim == PRIM_LAYOUT ? tensor->type
           : pinned                                                  ? pinned[tensor->id]
                                                                     : NULL;
}

/* A convolution sums over the channels of its patches, and the gradient of its weight over their pixels. Only
 * 16-bit elements can be gathered for the latter, which the tensor cores read transposed. */
static Expr find_channels(const Search *s)
{
    const Tensor *tensor = s->operand.tensor;
    Index index = s->index;
    for (; node_is(tensor->node, FAMILY_VIEW); tensor = tensor->node->operands[0])
        index = index_in_operand(s->ctx, tensor->node, &index);
    bool is_transposed = index.rank && index.at[index.rank - 1]->vars & s->outer->vars;
    return is_transposed && dtype_is_half(tensor->type->dtype) ? s->outer : s->k;
}

/* With `is_fixed`, the path also passes the gathers whose positions differ from call to call. */
static Search begin_search(Context *ctx, const Operand *operand, const Type *const *pinned,
                           const bool *is_fixed)
{
    const Tensor *tensor = operand->tensor;
    const Shape *shape = &tensor->type->shape;
    int k_axis = shape->rank - (operand->is_right ? 2 : 1), outer = shape->rank - (operand->is_right ? 1 : 2);
    Search s = {
        .ctx = ctx, .operand = *operand, .index = {shape->rank, {expr_var(ctx, ROLE_BATCH, shape->at[0])}}};
    s.refuses_transposed = operand->is_k_major;
    s.outer = s.index.at[outer] = expr_var(ctx, operand->is_right ? ROLE_COLUMN : ROLE_ROW, shape->at[outer]);
    s.k = s.index.at[k_axis] = expr_var(ctx, ROLE_K, shape->at[k_axis]);
    bool is_patches = false;
    for (;; tensor = tensor->node->operands[0]) {
        VEC_PUSH(&ctx->arena, s.path, tensor);
        const Node *node = tensor->node;
        if (layout_in_memory(tensor, pinned))
            break;
        if (node_makes_patches(ctx, node))
            is_patches = true;
        else if (node->prim == PRIM_GATHER && is_fixed && !is_fixed[tensor->id])
            s.has_lookup = true;
        else if (!node_is(node, FAMILY_VIEW))
            break;
    }
    if (operand->need == NEED_MATRIX_OR_PATCHES && !is_patches)
        s.operand.need = NEED_MATRIX;
    s.channels = is_patches ? find_channels(&s) : s.k;
    return s;
}

/* A lookup that picks whole matrices or pages, as w[expert] and cache[pages] do, needs no copy: the kernel
 * reads the table at a base that it loads. The table must be in memory anyway and suit the kernel as it lies,
 * since copying all of it would cost more than copying what is picked. Only a weight, which is copied once at
 * load, may get another layout. */
static bool reads_through_lookup(const Search *s, const Type *const *pinned, const bool *is_fixed,
                                 Storage *storage)
{
    const Tensor *table = s->path.items[s->path.count - 1];
    const Type *given = layout_in_memory(table, pinned);
    *storage = (Storage){.base = table, .stored = table, .is_base_stored = given};
    if (given && will_do(s, table, given))
        return true;
    if (is_fixed[table->id]) {
        storage->layout = find_layout(s, table, false);
    } else if (!given && (node_stands_alone(table->node) || s->operand.need == NEED_MATRIX_OR_PATCHES)) {
        const Type *layout = type_contiguous(s->ctx, table->type->dtype, &table->type->shape);
        storage->layout = will_do(s, table, layout) ? layout : NULL;
    }
    return storage->layout;
}

bool operand_is_paged(Context *ctx, const Tensor *values, const bool *is_fixed)
{
    Search s = begin_search(ctx, &(Operand){values, .is_right = true}, NULL, is_fixed);
    const Tensor *table = s.path.items[s.path.count - 1];
    return s.has_lookup &&
           is_looked_up_along(
               element_from(&s, table, type_contiguous(ctx, table->type->dtype, &table->type->shape)), s.k);
}

Storage operand_storage(Context *ctx, const Operand *operand, const Type *const *pinned, const bool *is_fixed)
{
    Search s = begin_search(ctx, operand, pinned, is_fixed);
    Storage storage;
    if (s.has_lookup && reads_through_lookup(&s, pinned, is_fixed, &storage))
        return storage;
    if (s.has_lookup)
        s = begin_search(ctx, operand, pinned, NULL);
    const Tensor *base = s.path.items[s.path.count - 1];
    const Type *given = layout_in_memory(base, pinned);
    storage = (Storage){.base = base, .stored = base, .is_base_stored = given};
    if (given && will_do(&s, base, given))
        return storage;
    /* A weight that is copied anyway becomes K-major, which allows tiles of any width. */
    s.refuses_transposed |=
        s.operand.need == NEED_MATRIX_OR_PATCHES || (is_fixed && is_fixed[base->id] && operand->is_right);
    s.is_copied_in_each_call = operand->is_right && is_fixed && !is_fixed[base->id];
    search_path(&s, true, &storage);
    search_path(&s, false, &storage);
    ASSERT(storage.layout);
    return storage;
}
