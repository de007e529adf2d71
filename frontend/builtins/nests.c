/* Built-ins on nests of lists and records. As in JAX, None is a nest with no leaves. */
#include "frontend/builtins/builtins.h"

static Value matching_item(Evaluator *ev, Value model, int position, Value other)
{
    if (model.kind != VALUE_RECORD || other.kind != VALUE_RECORD)
        return other.items[position];
    return get_attribute(ev, other, model.fields->list.items[position]);
}

static Value map_trees(Evaluator *ev, Value function, Value trees)
{
    Value model = trees.items[0];
    if (model.kind == VALUE_NONE)
        return model;
    if (!value_is_container(model))
        return call_with(ev, function, trees.items, trees.count);
    for (int i = 1; i < trees.count; i++) {
        if (value_is_container(trees.items[i]) && trees.items[i].count == model.count)
            continue;
        const char *first = value_text(ev, model);
        fail(ev->ctx, "the nests must have one structure, but one has %s where another has %s", first,
             value_text(ev, trees.items[i]));
    }
    nest(ev);
    Value *items, result = container_like(ev, model, &items);
    for (int position = 0; position < model.count; position++) {
        Value *parts, list = list_new(ev, trees.count, &parts);
        for (int i = 0; i < trees.count; i++)
            parts[i] = matching_item(ev, model, position, trees.items[i]);
        items[position] = map_trees(ev, function, list);
    }
    unnest(ev);
    return result;
}

static Value run_tree_map(Evaluator *ev, Value self, const Value *args)
{
    (void)self;
    return map_trees(ev, args[0], list_join(ev, list_of(ev, &args[1], 1), args[2]));
}

/* tree_leaves, and _tensors, which keeps only tensors and the types that stand for them. */
static Value run_leaves(Evaluator *ev, Value self, const Value *args)
{
    Value leaves = leaves_of(ev, args[0]);
    int first = ev->stack.count;
    for (int i = 0; i < leaves.count; i++)
        if (self.builtin->variant ? value_has_type(leaves.items[i]) : leaves.items[i].kind != VALUE_NONE)
            VEC_PUSH(ev->arena, ev->stack, leaves.items[i]);
    return pop_list(ev, first);
}

static Value take_next(Evaluator *ev, void *data, Value leaf, const char *path)
{
    (void)ev, (void)path;
    Value *rest = data;
    if (!value_has_type(leaf))
        return leaf;
    ASSERT(rest->count > 0);
    rest->count--;
    return *rest->items++;
}

static Value run_unflatten(Evaluator *ev, Value self, const Value *args)
{
    (void)self;
    Value rest = args[1];
    return map_leaves(ev, &(LeafMap){.leaf = take_next, .data = &rest}, args[0], NULL);
}

static Value run_fields(Evaluator *ev, Value self, const Value *args)
{
    (void)self;
    Value *names, list = list_new(ev, args[0].count, &names);
    for (int i = 0; i < list.count; i++)
        names[i] = value_string(args[0].fields->list.items[i]);
    return list;
}

static Value run_conform(Evaluator *ev, Value self, const Value *args)
{
    (void)self;
    return conform(ev, args[0], args[1], args[2].string);
}

const BuiltinSpec NEST_BUILTINS[] = {
    {"tree_map", "f tree *rest", run_tree_map, 0},
    {"tree_leaves", "tree", run_leaves, false},
    {"_tensors", "tree", run_leaves, true},
    {"_unflatten", "tree tensors", run_unflatten, 0},
    {"_fields", "record", run_fields, 0},
    {"_conform", "value model what", run_conform, 0},
    {0},
};
