/* Assignment. Whatever the target, all that happens in the end is that names are bound to new values. */
#include "frontend/eval/evaluator.h"

static void assign_name(Evaluator *ev, const Syntax *name, Value value, bool is_local)
{
    Binding *state = is_local ? NULL : lookup_state(ev, name);
    if (state)
        state_assign(ev, state, value);
    else
        scope_set(ev, ev->scope, name->text, value);
}

static void unpack(Evaluator *ev, SyntaxList targets, Value value, bool is_local)
{
    bool has_rest = false;
    VEC_EACH (target, targets)
        has_rest = has_rest || (*target)->kind == SYNTAX_SPREAD;
    Value list = as_list(ev, value);
    int fixed = targets.count - has_rest;
    if (has_rest ? list.count < fixed : list.count != fixed)
        fail(ev->ctx, "expected %s%d value%s to unpack, but got %d", has_rest ? "at least " : "", fixed,
             fixed == 1 ? "" : "s", list.count);
    const Value *next = list.items;
    VEC_EACH (target, targets) {
        if ((*target)->kind == SYNTAX_SPREAD) {
            assign(ev, (*target)->pair.left, list_of(ev, next, list.count - fixed), is_local);
            next += list.count - fixed;
        } else {
            assign(ev, *target, *next++, is_local);
        }
    }
}

/* One step from a name towards the part that is assigned to. */
typedef struct {
    const Syntax *syntax;
    Value object, subscripts;
} Step;

static const Syntax *object_of(const Syntax *place)
{
    return place->kind == SYNTAX_INDEX ? place->apply.head : place->named.operand;
}

/* For a.b[i] = v, reads a, a.b and i once each, and then rebuilds a.b and a. */
static void assign_part(Evaluator *ev, const Syntax *target, Value value)
{
    VEC(Step) steps = {0};
    for (; target->kind != SYNTAX_NAME; target = object_of(target))
        VEC_PUSH(ev->arena, steps, (Step){.syntax = target});
    Value object = eval(ev, target);
    for (int i = steps.count - 1; i >= 0; i--) {
        Step *step = &steps.items[i];
        bool is_index = step->syntax->kind == SYNTAX_INDEX;
        step->object = object;
        if (is_index)
            step->subscripts = eval_items(ev, step->syntax->apply.items);
        ev->frame->loc = step->syntax->loc;
        if (i > 0)
            object = is_index ? get_item(ev, object, step->subscripts)
                              : get_attribute(ev, object, step->syntax->named.name);
    }
    VEC_EACH (step, steps) {
        ev->frame->loc = step->syntax->loc;
        value = step->syntax->kind == SYNTAX_INDEX
                    ? set_item(ev, step->object, step->subscripts, value)
                    : set_attribute(ev, step->object, step->syntax->named.name, value);
    }
    assign(ev, target, value, false);
}

static void assign_annotated(Evaluator *ev, const Syntax *target, Value value)
{
    const Syntax *place = target->pair.left;
    Value type = eval_type(ev, target->pair.right);
    const char *what =
        place->kind == SYNTAX_NAME ? arena_printf(ev->arena, "'%s'", place->text) : "the value";
    ev->frame->loc = target->loc;
    assign(ev, place, conform(ev, value, type, what), false);
}

void assign(Evaluator *ev, const Syntax *target, Value value, bool is_local)
{
    ev->frame->loc = target->loc;
    if (target->kind == SYNTAX_NAME)
        assign_name(ev, target, value, is_local);
    else if (target->kind == SYNTAX_LIST || target->kind == SYNTAX_TUPLE)
        unpack(ev, target->items, value, is_local);
    else if (target->kind == SYNTAX_ANNOTATED)
        assign_annotated(ev, target, value);
    else
        assign_part(ev, target, value);
}
