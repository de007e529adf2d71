/* Built-ins for programs that run on several ranks. */
#include <inttypes.h>

#include "frontend/builtins/builtins.h"

static Value run_rank(Evaluator *ev, Value self, const Value *args)
{
    (void)self, (void)args;
    return value_size(module_rank(ev->module));
}

static Value run_world_size(Evaluator *ev, Value self, const Value *args)
{
    (void)self, (void)args;
    return value_int(ev, ev->module->world_size);
}

static Value mark_sharded(Evaluator *ev, void *wanted, Value leaf, const char *path)
{
    (void)path;
    const Type *type = expect_kind(ev, leaf, VALUE_TYPE, "what stands before 'shard'").type;
    int64_t axis = *(const int64_t *)wanted;
    if (axis >= type->shape.rank || axis < -type->shape.rank)
        fail(ev->ctx, "cannot shard %s along axis %" PRId64 ", which it does not have",
             type_text(ev->ctx, type), axis);
    return value_type(type_sharded(ev->ctx, type, (int)(axis < 0 ? axis + type->shape.rank : axis)));
}

/* What `type shard(axis)` calls. */
static Value run_shard(Evaluator *ev, Value self, const Value *args)
{
    (void)self;
    int64_t axis = expect_constant(ev, args[1], "the axis of 'shard'");
    return map_leaves(ev, &(LeafMap){.leaf = mark_sharded, .data = &axis}, args[0], NULL);
}

const BuiltinSpec RANK_BUILTINS[] = {
    {"rank", "", run_rank, 0},
    {"world_size", "", run_world_size, 0},
    {"shard", "type axis", run_shard, 0},
    {0},
};
