/* Turns each graph into kernels and the steps that launch them.
 *
 * Here every stored tensor gets a temporary of its own, and results reach their buffers by copies, so that no
 * step overwrites what another still reads. The next pass removes the copies that it can. */
#include "passes/fusion/collect.h"
#include "passes/fusion/group.h"
#include "passes/fusion/naming.h"
#include "passes/passes.h"

typedef struct {
    Context *ctx;
    const Unit *unit;
    Map globals; /* from a Global to its Buffer */
    /* Of the graph in hand. Steps are made from the last to the first, so that a tensor has a buffer just if
     * a later step reads it. */
    Anchors anchors;
    Schedule *schedule;
    Buffer **buffers; /* by tensor id */
    bool *is_needed;
} Fuser;

static Buffer *new_buffer(Fuser *fuser, BufferKind kind, const char *name, const Type *type)
{
    Buffer *buffer = NEW(&fuser->ctx->arena, Buffer);
    *buffer = (Buffer){.kind = kind, .name = name, .type = type};
    return buffer;
}

static Buffer *buffer_of(Fuser *fuser, const Tensor *tensor)
{
    if (tensor->node->kind == NODE_GLOBAL)
        return map_get(&fuser->globals, tensor->node->global);
    if (!fuser->buffers[tensor->id])
        fuser->buffers[tensor->id] =
            new_buffer(fuser, BUFFER_TEMPORARY, NULL, fuser->anchors.layout[tensor->id]);
    fuser->is_needed[tensor->id] = true;
    return fuser->buffers[tensor->id];
}

/* `target` is where a copy goes. */
static Step *add_step(Fuser *fuser, const Group *group, const Draft *draft, Buffer *target)
{
    Arena *arena = &fuser->ctx->arena;
    Kernel *kernel = arena_copy(arena, &draft->kernel, sizeof *kernel);
    Step step = {.kernel = kernel,
                 .bindings = NEW_ARRAY(arena, Binding, draft->tensors.count),
                 .checks = draft->checks.items,
                 .boundary = group->boundary ? group->boundary : "it is a result of the entry"};
    for (int i = 0; i < draft->tensors.count; i++) {
        const Tensor *tensor = draft->tensors.items[i];
        if (target && kernel->arguments.items[i].is_written)
            step.bindings[i] = (Binding){target, tensor, group->copy_layout};
        else
            step.bindings[i] = (Binding){buffer_of(fuser, tensor), tensor, fuser->anchors.layout[tensor->id]};
    }
    kernel->stem = step_describe(fuser->ctx, &step, draft->nodes);
    const Tensor *last = draft->tensors.items[draft->tensors.count - 1];
    if (!step.sources.count && last->node->loc.source)
        VEC_PUSH(arena, step.sources, last->node->loc);
    VEC_PUSH(arena, fuser->schedule->steps, step);
    return &fuser->schedule->steps.items[fuser->schedule->steps.count - 1];
}

static Step *add_copy(Fuser *fuser, const Tensor *tensor, Buffer *target, const char *boundary)
{
    Group group = {.copied = tensor, .copy_layout = target->type, .boundary = boundary};
    Draft draft;
    bool is_drafted = group_draft(&fuser->anchors, &group, NULL, &draft);
    ASSERT(is_drafted);
    return add_step(fuser, &group, &draft, target);
}

static bool uses_its_skeleton(const Kernel *kernel)
{
    VEC_EACH (s, kernel->scalars)
        if (scalar_is_collective(*s))
            return true;
    return kernel->kind == KERNEL_POINTWISE;
}

static bool is_needed(const Fuser *fuser, const Group *group)
{
    VEC_EACH (member, group->members)
        if (fuser->is_needed[(*member)->id])
            return true;
    VEC_EACH (follower, group->followers)
        if (is_needed(fuser, follower->group))
            return true;
    return false;
}

static void start_scatters(Fuser *fuser, const Group *group)
{
    const Node *node = group_collective(group);
    if (node && node->prim == PRIM_SCATTER && is_needed(fuser, group))
        add_copy(fuser, node->operands[0], buffer_of(fuser, node->results[0]), "a scatter starts from it");
    VEC_EACH (follower, group->followers)
        start_scatters(fuser, follower->group);
}

static void add_group(Fuser *fuser, const Group *group)
{
    if (!is_needed(fuser, group))
        return;
    Draft draft;
    bool is_drafted = group_draft(&fuser->anchors, group, fuser->is_needed, &draft);
    ASSERT(is_drafted);
    if (uses_its_skeleton(&draft.kernel)) {
        if (!expr_is(draft.kernel.extents[ROLE_ROW], 0))
            add_step(fuser, group, &draft, NULL);
        start_scatters(fuser, group);
        return;
    }
    for (int i = group->followers.count - 1; i >= 0; i--)
        add_group(fuser, group->followers.items[i].group);
    for (int i = group->members.count - 1; i >= 0; i--)
        add_group(fuser, &(Group){.members = {&group->members.items[i], 1, 1}, .boundary = group->boundary});
}

static bool is_state(const Tensor *tensor)
{
    return tensor->node->kind == NODE_GLOBAL && tensor->node->global->kind == GLOBAL_STATE;
}

typedef struct {
    const Tensor *value;
    Buffer *target;
} Copy;

typedef VEC(Copy) CopyList;

/* Returns the copies that must come first, before any state changes. */
static CopyList add_outputs(Fuser *fuser, const Graph *graph)
{
    Arena *arena = &fuser->ctx->arena;
    CopyList early = {0};
    for (int i = graph->outputs.count - 1, number = fuser->schedule->outputs.count; i >= 0; i--) {
        const Node *node = graph->outputs.items[i];
        const Tensor *value = node->operands[0];
        Buffer *target =
            node->global ? map_get(&fuser->globals, node->global) : fuser->schedule->outputs.items[--number];
        if (shape_is_empty(&value->type->shape) || (is_state(value) && value->node->global == node->global))
            continue;
        if (is_state(value) && !node->global) {
            VEC_PUSH(arena, early, (Copy){value, target});
            continue;
        }
        Step *step = add_copy(fuser, value, target, NULL);
        if (is_state(value)) {
            step->bindings[0].buffer = new_buffer(fuser, BUFFER_TEMPORARY, NULL, value->type);
            VEC_PUSH(arena, early, (Copy){value, step->bindings[0].buffer});
        }
    }
    return early;
}

static void add_interface(Fuser *fuser, const Graph *graph)
{
    Context *ctx = fuser->ctx;
    VEC_EACH (node, graph->inputs) {
        const Tensor *input = (*node)->results[0];
        fuser->buffers[input->id] = new_buffer(fuser, BUFFER_INPUT, (*node)->name, input->type);
        VEC_PUSH(&ctx->arena, fuser->schedule->inputs, fuser->buffers[input->id]);
    }
    VEC_EACH (node, graph->outputs) {
        const Type *type = (*node)->operands[0]->type;
        type = type_contiguous(ctx, type->dtype, &type->shape);
        if (!(*node)->global)
            VEC_PUSH(&ctx->arena, fuser->schedule->outputs,
                     new_buffer(fuser, BUFFER_OUTPUT, (*node)->name, type));
    }
}

static Schedule schedule_graph(Fuser *fuser, const Graph *graph)
{
    Arena *arena = &fuser->ctx->arena;
    Schedule schedule = {.graph = graph};
    fuser->schedule = &schedule;
    fuser->buffers = NEW_ARRAY(arena, Buffer *, graph->tensor_count);
    fuser->is_needed = NEW_ARRAY(arena, bool, graph->tensor_count);
    fuser->anchors = anchors_choose(graph, fuser->unit->no_fusion);
    anchors_lay_out(&fuser->anchors, graph);
    GroupList groups = groups_form(&fuser->anchors, graph, fuser->unit);
    if (!fuser->unit->no_fusion)
        groups = groups_gather_small(&fuser->anchors, graph, groups);
    add_interface(fuser, graph);
    CopyList early = add_outputs(fuser, graph);
    for (int i = groups.count - 1; i >= 0; i--)
        add_group(fuser, groups.items[i]);
    VEC_EACH (copy, early)
        add_copy(fuser, copy->value, copy->target, "it keeps the value that a state had when the call began");
    Step *steps = schedule.steps.items;
    for (int i = 0, j = schedule.steps.count - 1; i < j; i++, j--) {
        Step first = steps[i];
        steps[i] = steps[j];
        steps[j] = first;
    }
    fuser->schedule = NULL;
    return schedule;
}

void pass_fuse(Unit *unit)
{
    static const BufferKind KINDS[] = {
        [GLOBAL_WEIGHT] = BUFFER_WEIGHT, [GLOBAL_STATE] = BUFFER_STATE, [GLOBAL_DERIVED] = BUFFER_DERIVED};
    pass_decompose(unit);
    const Module *module = unit->module;
    Context *ctx = module->ctx;
    Plan *plan = NEW(&ctx->arena, Plan);
    plan->module = module;
    Fuser fuser = {.ctx = ctx, .unit = unit};
    VEC_EACH (global, module->globals) {
        Buffer *buffer = new_buffer(&fuser, KINDS[(*global)->kind], (*global)->key, (*global)->type);
        map_put(&ctx->arena, &fuser.globals, *global, buffer);
        VEC_PUSH(&ctx->arena, plan->buffers, buffer);
    }
    if (module->load)
        plan->load = schedule_graph(&fuser, module->load);
    VEC_EACH (entry, module->entries)
        VEC_PUSH(&ctx->arena, plan->entries, schedule_graph(&fuser, *entry));
    plan_collect(plan);
    unit->plan = plan;
}
