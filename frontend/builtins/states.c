/* Lets the prelude read and assign states, which it names by checkpoint key or by number. */
#include "frontend/builtins/builtins.h"

static Binding *state_named(Evaluator *ev, Value name)
{
    return name.kind == VALUE_STRING ? state_of_key(ev, name.string)
                                     : ev->states.items[name.integer->constant];
}

static Value run_state(Evaluator *ev, Value self, const Value *args)
{
    (void)self;
    return binding_value(ev, state_named(ev, args[0]));
}

static Value run_set_state(Evaluator *ev, Value self, const Value *args)
{
    (void)self;
    state_assign(ev, state_named(ev, args[0]), args[1]);
    return NONE_VALUE;
}

Value assigned_states(Evaluator *ev, const Trace *trace)
{
    int first = ev->stack.count;
    for (int i = 0; i < ev->states.count; i++)
        if (map_get(&trace->states, ev->states.items[i]))
            VEC_PUSH(ev->arena, ev->stack, value_int(ev, i));
    return pop_list(ev, first);
}

static Value run_assigned_states(Evaluator *ev, Value self, const Value *args)
{
    (void)self, (void)args;
    return assigned_states(ev, ev->trace);
}

const BuiltinSpec STATE_BUILTINS[] = {
    {"_state", "name", run_state, 0},
    {"_set_state", "name value", run_set_state, 0},
    {"_assigned_states", "", run_assigned_states, 0},
    {0},
};
