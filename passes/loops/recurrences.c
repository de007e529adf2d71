/* Turns a scan_loop that is a recurrent layer into one prim.recur, and so into one kernel for all its steps.
 *
 * The body must multiply one of its states by a matrix that stays the same, and otherwise work element by
 * element. To find the cell, each new state is followed back through views and pointwise nodes, with the
 * index of the element that is needed. That must end at the same element of a state, at the same unit of some
 * gate of the product, or at any element of what does not depend on the states. */
#include "ir/graph/control.h"
#include "ir/plan/recurrence.h"
#include "passes/passes.h"
#include "passes/simplify/fold.h"
#include "passes/simplify/simplify.h"
#include "passes/util/match.h"
#include "passes/util/positions.h"

enum { MAX_CELL_NODES = 400, MAX_CELL_INPUTS = 24, MAX_STATES = 8 };

/* An element of the body. */
typedef struct {
    const Tensor *tensor;
    Index index;
} Element;

typedef struct {
    Context *ctx;
    const Node *scan, *matmul;
    const Graph *body;
    int carried, stacks;
    bool *varies; /* by tensor id: whether it differs from step to step */
    Shape shape;  /* [steps, batch, units] */
    Index own;    /* of a state */
    int64_t gates;
    VEC(const Tensor *) states; /* the body's results; the one that is multiplied comes first */
    int multiplied;             /* its position among the carried values */
    VEC(Element) inputs;        /* of the cell */
    Graph *cell;                /* NULL while the body is only checked */
    Map done;
    int node_count;
} Matcher;

/* The position among the body's inputs, or -1. */
static int input_number(const Matcher *m, const Tensor *tensor)
{
    for (int i = 0; tensor->node->kind == NODE_INPUT; i++)
        if (m->body->inputs.items[i] == tensor->node)
            return i;
    return -1;
}

/* The states are the carried values, with the multiplied one swapped to the front. This undoes itself. */
static int state_number(const Matcher *m, int carried)
{
    return carried == m->multiplied ? 0 : carried ? carried : m->multiplied;
}

static Tensor *cell_input(const Matcher *m, int number)
{
    return m->cell->inputs.items[number]->results[0];
}

/* Returns the element's position among the cell's inputs, or -1. */
static int take_input(Matcher *m, const Tensor *tensor, const Index *index)
{
    for (int i = 0; i < m->inputs.count; i++)
        if (m->inputs.items[i].tensor == tensor && shape_equal(&m->inputs.items[i].index, index))
            return i;
    VEC_PUSH(&m->ctx->arena, m->inputs, (Element){tensor, *index});
    return m->inputs.count <= MAX_CELL_INPUTS ? m->inputs.count - 1 : -1;
}

/* Returns the position among the cell's inputs of an element that it does not compute, or -1 if it can't have
 * it. */
static int find_leaf(Matcher *m, const Tensor *tensor, const Index *index)
{
    int number = input_number(m, tensor);
    if (!m->varies[tensor->id] || number >= m->carried)
        return take_input(m, tensor, index);
    if (number >= 0)
        return shape_equal(index, &m->own) ? m->inputs.count + state_number(m, number) : -1;
    if (tensor->node != m->matmul || index->at[0] != m->own.at[0])
        return -1;
    Expr start = expr_sub(m->ctx, index->at[1], m->own.at[1]);
    int64_t units = m->shape.at[2]->constant;
    return expr_is_constant(start) && start->constant % units == 0
               ? m->inputs.count + m->states.count + (int)(start->constant / units)
               : -1;
}

static bool is_in_cell(const Matcher *m, const Node *node)
{
    DType dtype = node->results[0]->type->dtype;
    return m->varies[node->results[0]->id] && node_is(node, FAMILY_POINTWISE) && node->prim != PRIM_COPY &&
           node->prim != PRIM_DEQUANTIZE && (dtype_is_float(dtype) || !prim_divides(node->prim));
}

static bool follow(Matcher *m, const Tensor *tensor, const Index *index, Tensor **value);

static bool follow_node(Matcher *m, const Tensor *tensor, const Index *index, Tensor **value)
{
    const Node *node = tensor->node;
    Number constant;
    if (constant_value(tensor, &constant)) {
        *value = m->cell ? build_constant(m->cell, constant, tensor->type->dtype, &(Shape){0}) : NULL;
        return true;
    }
    if (node_is(node, FAMILY_VIEW) && m->varies[tensor->id]) {
        Index inner = index_in_operand(m->ctx, node, index);
        return follow(m, node->operands[0], &inner, value);
    }
    if (!is_in_cell(m, node)) {
        int leaf = find_leaf(m, tensor, index);
        *value = m->cell ? cell_input(m, leaf) : NULL;
        return leaf >= 0;
    }
    Arg *args = arena_copy(&m->ctx->arena, node->args, node->arg_count * sizeof *args);
    for (int i = 0; i < node->operand_count; i++)
        if (!follow(m, node->operands[i], index, &args[i].tensor))
            return false;
    *value = m->cell ? build_primitive(m->cell, node->prim, args, node->arg_count)->results[0] : NULL;
    return true;
}

/* Returns whether the cell can compute the element, and gives it if the cell is being built. */
static bool follow(Matcher *m, const Tensor *tensor, const Index *index, Tensor **value)
{
    const void *key[1 + MAX_RANK] = {tensor};
    for (int axis = 0; axis < index->rank; axis++)
        key[1 + axis] = index->at[axis];
    Tensor *const *known = map_get_bytes(&m->done, (const void *)key, sizeof key);
    if (known) {
        *value = *known;
        return true;
    }
    if (++m->node_count > MAX_CELL_NODES || !follow_node(m, tensor, index, value))
        return false;
    map_put_bytes(&m->ctx->arena, &m->done, (const void *)key, sizeof key,
                  arena_copy(&m->ctx->arena, (const void *)value, sizeof(Tensor *)));
    return true;
}

static bool follow_states(Matcher *m)
{
    m->done = (Map){0};
    m->node_count = 0;
    VEC_EACH (state, m->states) {
        Tensor *value = NULL;
        if (!follow(m, *state, &m->own, &value))
            return false;
        if (m->cell)
            build_output(m->cell, NULL, value);
    }
    return true;
}

static bool find_matmul(Matcher *m)
{
    m->varies = NEW_ARRAY(&m->ctx->arena, bool, m->body->tensor_count);
    VEC_EACH (item, m->body->nodes) {
        const Node *node = *item;
        bool varies = node->kind == NODE_INPUT && input_number(m, node->results[0]) < m->carried + m->stacks;
        for (int i = 0; i < node->operand_count; i++)
            varies |= m->varies[node->operands[i]->id];
        for (int i = 0; i < node->result_count; i++)
            m->varies[node->results[i]->id] = varies;
        if (varies && node->prim == PRIM_MATMUL)
            m->matmul = node;
    }
    if (!m->matmul || m->varies[m->matmul->operands[1]->id] || m->matmul->results[0]->type->shape.rank != 2)
        return false;
    m->multiplied = input_number(m, m->matmul->operands[0]);
    return m->multiplied >= 0 && m->multiplied < m->carried;
}

/* The position among the states of the body's output of that number. */
static int state_of_output(const Matcher *m, int number)
{
    if (number < m->carried)
        return state_number(m, number);
    int state = 0;
    while (state < m->states.count && m->states.items[state] != m->body->outputs.items[number]->operands[0])
        state++;
    return state;
}

/* A stacked result that is not also carried becomes a state that the cell does not read. */
static bool list_states(Matcher *m)
{
    NodeList outputs = m->body->outputs;
    for (int i = 0; i < outputs.count; i++) {
        const Tensor *result = outputs.items[i < m->carried ? state_number(m, i) : i]->operands[0];
        if (!shape_equal(&result->type->shape, &m->matmul->operands[0]->type->shape))
            return false;
        if (i < m->carried || state_of_output(m, i) == m->states.count)
            VEC_PUSH(&m->ctx->arena, m->states, result);
    }
    return m->states.count <= MAX_STATES;
}

static bool match(Matcher *m, const Target *target)
{
    if (m->body->assertions || m->body->functions.count || !find_matmul(m) || !list_states(m))
        return false;
    const Tensor *state = m->matmul->operands[0];
    Expr steps = m->scan->operands[m->carried]->type->shape.at[0];
    Expr units = size_from_end(state, 1), columns = size_from_end(m->matmul->results[0], 1);
    if (steps->min < 1 || shape_is_empty(&state->type->shape) || !expr_is_constant(units) ||
        !expr_is_constant(columns) || columns->constant % units->constant)
        return false;
    m->shape = (Shape){3, {steps, size_from_end(state, 2), units}};
    Index all = index_of_axes(m->ctx, &m->shape);
    m->own = (Index){2, {all.at[1], all.at[2]}};
    m->gates = columns->constant / units->constant;
    RecurrenceProblem problem = {state->type->dtype, units->constant, m->gates};
    RecurrenceShape fitted;
    return recurrence_shape(target, problem, &fitted) &&
           recurrence_pays(target, problem, m->shape.at[1]->min) && follow_states(m) && m->inputs.count;
}

static const Graph *build_cell(Matcher *m)
{
    m->cell = graph_like(m->body);
    const Shape none = {0};
    VEC_EACH (input, m->inputs)
        build_input(m->cell, NULL, type_contiguous(m->ctx, input->tensor->type->dtype, &none));
    VEC_EACH (state, m->states)
        build_input(m->cell, NULL, type_contiguous(m->ctx, (*state)->type->dtype, &none));
    for (int gate = 0; gate < m->gates; gate++)
        build_input(m->cell, NULL, type_contiguous(m->ctx, DTYPE_F32, &none));
    bool is_followed = follow_states(m);
    ASSERT(is_followed);
    return m->cell;
}

/* The element at every step. `outward` copies what stays the same out of the body. */
static Tensor *build_stack(Rewriter *r, Rewriter *outward, const Matcher *m, const Element *element)
{
    if (!m->varies[element->tensor->id])
        return gather_at(r->to, rewrite_early(outward, element->tensor), &m->shape, &element->index);
    Index index = {1, {index_of_axes(r->ctx, &m->shape).at[0]}};
    for (int axis = 0; axis < element->index.rank; axis++)
        index.at[index.rank++] = element->index.at[axis];
    return gather_at(r->to, rewrite_get(r, m->scan->operands[input_number(m, element->tensor)]), &m->shape,
                     &index);
}

static void replace(Rewriter *r, Matcher *m)
{
    Context *ctx = r->ctx;
    Tensor **operands = rewrite_operands(r, m->scan), *stacks[MAX_CELL_INPUTS], *first[MAX_STATES];
    Rewriter outward = rewrite_begin(r->to, m->body, NULL, NULL);
    for (int i = m->carried + m->stacks; i < m->scan->operand_count; i++)
        rewrite_set(&outward, m->body->inputs.items[i]->results[0], operands[i]);
    for (int i = 0; i < m->inputs.count; i++)
        stacks[i] = build_stack(r, &outward, m, &m->inputs.items[i]);
    for (int i = 0; i < m->states.count; i++) {
        const Type *type = m->states.items[i]->type;
        first[i] = i < m->carried ? operands[state_number(m, i)]
                                  : build_constant(r->to, (Number){0}, type->dtype, &type->shape);
    }
    Tensor *weights = transposed(r->to, rewrite_early(&outward, m->matmul->operands[1]));
    weights =
        reshape_to(r->to, weights, &(Shape){3, {expr_int(ctx, m->gates), m->shape.at[2], m->shape.at[2]}});
    Arg args[] = {arg_graph(build_cell(m)), arg_tensors(ctx, stacks, m->inputs.count),
                  arg_tensors(ctx, first, m->states.count), arg_tensor(weights)};
    Tensor **results = build_primitive(r->to, PRIM_RECUR, args, COUNT_OF(args))->results;
    for (int i = 0; i < m->scan->result_count; i++) {
        Tensor *result = results[state_of_output(m, i)];
        if (i < m->carried)
            result = slice_of(r->to, result, 0, expr_offset(ctx, m->shape.at[0], -1), expr_int(ctx, 1));
        rewrite_set(r, m->scan->results[i], reshape_to(r->to, result, &m->scan->results[i]->type->shape));
    }
}

static void copy_or_replace(Rewriter *r, const Node *node)
{
    if (node->prim == PRIM_SCAN_LOOP && !(r->from->assertions & MEASURES_A_DIM)) {
        Matcher m = {r->ctx, node, .body = node->args[LOOP_BODY].graph,
                     .carried = node->args[SCAN_CARRIED].count, .stacks = node->args[SCAN_STACKS].count};
        if (match(&m, r->data)) {
            replace(r, &m);
            return;
        }
    }
    rewrite_copy(r, node);
}

/* Sharding and padding have no rules for the primitive. */
void pass_recurrences(Unit *unit)
{
    if (!unit->no_fusion && !module_has_shards(unit->module))
        rewrite_module(unit->module, copy_or_replace, &unit->target);
}
