/* cond, while_loop and scan, with PyTorch's signatures, over any nests of lists and records.
 *
 * The states that a function assigns to become more results, and in a loop more carried values. Which they
 * are shows only once it has been evaluated, so it is then evaluated again. */
#include "frontend/builtins/builtins.h"

typedef struct {
    Prim prim;
    const Value *args;     /* of the built-in */
    VEC(Binding *) states; /* those found so far */
    int carried_states;    /* how many of them this evaluation passes on */
    Value inputs;          /* of a loop: the nest that its body takes */
    Value results;         /* the nest that the primitive's results fill */
} Control;

/* The positions of the built-ins' arguments. */
enum { PREDICATE, IF_TRUE, IF_FALSE, OPERANDS };
enum { GOES_ON, BODY, FIRST_VALUES };
enum { COMBINE, INIT, XS, DIM, REVERSE };

/* A loop's carry is a pair: the user's values, and those of the states. */
enum { OWN, STATES };

static Value pair(Evaluator *ev, Value first, Value second)
{
    return list_of(ev, (Value[]){first, second}, 2);
}

static Value take_next(Evaluator *ev, void *next, Value leaf, const char *path)
{
    (void)ev, (void)path;
    return leaf.kind == VALUE_NONE ? leaf : *(*(const Value **)next)++;
}

static Value shaped_like(Evaluator *ev, Value nest, Value leaves)
{
    const Value *next = leaves.items;
    return map_leaves(ev, &(LeafMap){.leaf = take_next, .data = (void *)&next}, nest, NULL);
}

static Value leaf_tensor(Evaluator *ev, void *data, Value leaf, const char *path)
{
    (void)data, (void)path;
    return value_tensor(tensor_of(ev, leaf));
}

static Value as_tensors(Evaluator *ev, Value nest)
{
    return map_leaves(ev, &(LeafMap){.leaf = leaf_tensor}, nest, NULL);
}

/* A tensor of one element serves as a condition. */
static Value as_condition(Evaluator *ev, Value value)
{
    Tensor *tensor = tensor_of(ev, value);
    if (tensor->type->shape.rank && expr_is(shape_elements(ev->ctx, &tensor->type->shape), 1))
        tensor = BUILD(ev->trace->graph, PRIM_RESHAPE, arg_tensor(tensor), arg_list(ev->ctx, NULL, 0));
    return value_tensor(tensor);
}

static Value state_values(Evaluator *ev, const Control *control)
{
    Value *items, values = list_new(ev, control->carried_states, &items);
    for (int i = 0; i < values.count; i++)
        items[i] = binding_value(ev, control->states.items[i]);
    return values;
}

static void assign_states(Evaluator *ev, const Control *control, Value values)
{
    for (int i = 0; i < values.count; i++)
        state_assign(ev, control->states.items[i], values.items[i]);
}

/* Ends a traced function: notes the states that it assigned to, and gives those that are passed on. */
static Value final_states(Evaluator *ev, Control *control)
{
    VEC_EACH (state, ev->states) {
        bool is_known = false;
        VEC_EACH (known, control->states)
            is_known = is_known || *known == *state;
        if (!is_known && map_get(&ev->trace->states, *state))
            VEC_PUSH(ev->arena, control->states, *state);
    }
    return state_values(ev, control);
}

static Value call_spread(Evaluator *ev, Value function, Value values)
{
    Value list = as_list(ev, values);
    return call_with(ev, function, list.items, list.count);
}

static Value run_branch(Evaluator *ev, Value self, const Value *args)
{
    (void)args;
    Control *control = self.data;
    ev->trace->carries_state = true;
    Value function = control->args[self.builtin->variant], operands = control->args[OPERANDS];
    Value result = operands.kind ? call_spread(ev, function, operands) : call_with(ev, function, NULL, 0);
    if (result.kind == VALUE_NONE)
        result = list_of(ev, NULL, 0);
    if (self.builtin->variant == IF_TRUE)
        result = as_tensors(ev, result);
    else
        result = conform(ev, result, control->results.items[OWN], "the result of the second branch");
    control->results = pair(ev, result, final_states(ev, control));
    return control->results;
}

/* Gives the user's part of the body's inputs: the carry, and for a scan a row. */
static Value begin_iteration(Evaluator *ev, const Control *control, Value leaves)
{
    ev->trace->carries_state = true;
    Value inputs = shaped_like(ev, control->inputs, leaves), carry = inputs.items[0];
    assign_states(ev, control, carry.items[STATES]);
    return pair(ev, carry.items[OWN], inputs.items[1]);
}

static Value run_while_body(Evaluator *ev, Value self, const Value *args)
{
    Control *control = self.data;
    Value carry = begin_iteration(ev, control, args[0]).items[0];
    Value next = call_spread(ev, control->args[BODY], carry);
    if (carry.count == 1 && !value_is_container(next))
        next = list_of(ev, &next, 1);
    next = conform(ev, next.kind == VALUE_NONE ? carry : next, carry, "the result of the loop's body");
    Value go = as_condition(ev, call_spread(ev, control->args[GOES_ON], next));
    control->results = pair(ev, next, final_states(ev, control));
    return pair(ev, go, control->results);
}

static Value run_scan_body(Evaluator *ev, Value self, const Value *args)
{
    Control *control = self.data;
    Value inputs = begin_iteration(ev, control, args[0]);
    Value result = call_spread(ev, control->args[COMBINE], inputs);
    if (!value_is_container(result) || result.count != 2)
        fail(ev->ctx, "the function of scan must give the next carry and a result, but gives %s",
             value_description(ev, result));
    Value carry = conform(ev, result.items[0], inputs.items[0], "the next carry");
    control->results = pair(ev, pair(ev, carry, final_states(ev, control)), result.items[1]);
    return control->results;
}

static Value bound_to(Evaluator *ev, Control *control, BuiltinFn run, int variant)
{
    Value function =
        builtin_new(ev, &(BuiltinSpec){prim_info(control->prim)->name, "*tensors", run, variant});
    function.data = control;
    return function;
}

/* `first` is the condition, or the stacks of a scan. */
static const Arg *trace_once(Evaluator *ev, Control *control, Value first, Value own)
{
    Value nothing = list_of(ev, NULL, 0);
    control->carried_states = control->states.count;
    if (control->prim == PRIM_COND) {
        Value branches[] = {bound_to(ev, control, run_branch, IF_TRUE),
                            bound_to(ev, control, run_branch, IF_FALSE)};
        return control_args(ev, PRIM_COND, (Value[]){first, branches[0], nothing, branches[1], nothing});
    }
    bool is_scan = control->prim == PRIM_SCAN_LOOP;
    Value carry = pair(ev, own, state_values(ev, control)), carried = leaves_of(ev, carry);
    control->inputs = pair(ev, carry, is_scan ? first : nothing);
    Value body = bound_to(ev, control, is_scan ? run_scan_body : run_while_body, 0);
    if (is_scan)
        return control_args(ev, PRIM_SCAN_LOOP, (Value[]){carried, leaves_of(ev, first), body, nothing});
    return control_args(ev, PRIM_WHILE_LOOP, (Value[]){first, carried, body, nothing});
}

/* Gives the user's carry or the branch's result; for a scan, that paired with the stacked results. */
static Value run_control(Evaluator *ev, Prim prim, const Value *args, Value first, Value own)
{
    Control control = {.prim = prim, .args = args};
    const Arg *traced;
    do
        traced = trace_once(ev, &control, first, own);
    while (control.carried_states < control.states.count);
    Value results = shaped_like(ev, control.results, control_build(ev, prim, traced));
    Value carry = prim == PRIM_SCAN_LOOP ? results.items[0] : results;
    assign_states(ev, &control, carry.items[STATES]);
    return prim == PRIM_SCAN_LOOP ? pair(ev, carry.items[OWN], results.items[1]) : carry.items[OWN];
}

static Value run_cond(Evaluator *ev, Value self, const Value *args)
{
    (void)self;
    return run_control(ev, PRIM_COND, args, as_condition(ev, args[PREDICATE]), NONE_VALUE);
}

static Value run_while_loop(Evaluator *ev, Value self, const Value *args)
{
    (void)self;
    Value carry =
        as_tensors(ev, expect_kind(ev, args[FIRST_VALUES], VALUE_LIST, "the carried inputs of while_loop"));
    Value go = as_condition(ev, call_spread(ev, args[GOES_ON], carry));
    return run_control(ev, PRIM_WHILE_LOOP, args, go, carry);
}

typedef struct {
    const char *function;
    Value dim, reverse;
} Reordering;

static Value reorder(Evaluator *ev, void *data, Value leaf, const char *path)
{
    (void)path;
    const Reordering *how = data;
    return leaf.kind == VALUE_NONE
               ? leaf
               : call_library(ev, how->function, (Value[]){leaf, how->dim, how->reverse}, 3);
}

static Value run_scan(Evaluator *ev, Value self, const Value *args)
{
    (void)self;
    Reordering how = {"_scanned_first", args[DIM].kind ? args[DIM] : value_int(ev, 0),
                      args[REVERSE].kind ? args[REVERSE] : value_bool(ev, false)};
    LeafMap map = {.leaf = reorder, .data = &how};
    Value stacks = map_leaves(ev, &map, as_tensors(ev, args[XS]), NULL);
    Value leaves = leaves_of(ev, stacks);
    int64_t dim = expect_constant(ev, how.dim, "dim");
    if (dim < 0 && leaves.count)
        how.dim = value_int(ev, dim + tensor_type(leaves.items[0])->shape.rank);
    Value results = run_control(ev, PRIM_SCAN_LOOP, args, stacks, as_tensors(ev, args[INIT]));
    how.function = "_stacked_along";
    return pair(ev, results.items[0], map_leaves(ev, &map, results.items[1], NULL));
}

const BuiltinSpec CONTROL_BUILTINS[] = {
    {"cond", "pred true_fn false_fn operands?", run_cond, 0},
    {"while_loop", "cond_fn body_fn carried_inputs", run_while_loop, 0},
    {"scan", "combine_fn init xs dim? reverse?", run_scan, 0},
    {0},
};
