#include "ir/graph/cuda_kernel.h"

#include "ir/base/file.h"

bool cuda_file_is_cpp(const char *path)
{
    return path_has_extension(path, ".cu");
}

int cuda_kernel_tensor(Arg parameter)
{
    return parameter.kind == ARG_LIST ? (int)parameter.items[0].size->constant : -1;
}

static bool is_parameter(Arg arg, int tensors)
{
    if (arg.kind != ARG_LIST)
        return arg.kind == ARG_NONE || arg.kind == ARG_BOOL || arg.kind == ARG_INT || arg.kind == ARG_FLOAT;
    return arg.count == 1 && arg.items[0].kind == ARG_INT && expr_is_constant(arg.items[0].size) &&
           arg.items[0].size->constant >= 0 && arg.items[0].size->constant < tensors;
}

static void check_parameters(Context *ctx, const Node *node, int results)
{
    Arg parameters = node->args[CUDA_PARAMETERS];
    bool *is_passed = NEW_ARRAY(&ctx->arena, bool, node->operand_count + results);
    for (int i = 0; i < parameters.count; i++) {
        if (!is_parameter(parameters.items[i], node->operand_count + results))
            fail(ctx,
                 "argument %d of the kernel must be an input, a result, an integer, a bool, None or a "
                 "constant float",
                 i + 1);
        if (parameters.items[i].kind == ARG_LIST)
            is_passed[cuda_kernel_tensor(parameters.items[i])] = true;
    }
    for (int i = 0; i < results; i++)
        if (!is_passed[node->operand_count + i])
            fail(ctx, "result %d of the kernel is not among its arguments, so nothing would write it", i + 1);
}

static void check_real(Context *ctx, const Type *type)
{
    if (dtype_is_complex(type->dtype))
        fail(ctx, "a kernel can't take or give %s; use view_as_real", type_text(ctx, type));
}

static void check_body(Context *ctx, const Node *node)
{
    const Graph *body = node->args[CUDA_BODY].graph;
    if (body->inputs.count != node->operand_count)
        fail(ctx, "the body of the kernel takes %d tensors, but gets %d", body->inputs.count,
             node->operand_count);
    for (int i = 0; i < node->operand_count; i++) {
        const Type *given = node->operands[i]->type, *taken = body->inputs.items[i]->results[0]->type;
        check_real(ctx, given);
        if (given->dtype != taken->dtype || !shape_equal(&given->shape, &taken->shape))
            fail(ctx, "the body of the kernel takes %s, but gets %s", type_text(ctx, taken),
                 type_text(ctx, given));
    }
    if (!body->outputs.count)
        fail(ctx, "the body of the kernel must give at least one tensor");
    VEC_EACH (output, body->outputs)
        check_real(ctx, (*output)->operands[0]->type);
    if (body->assertions & MEASURES_A_DIM)
        fail(ctx, "the body of a kernel can't make sizes that depend on data");
}

int cuda_kernel_check(Context *ctx, const Node *node)
{
    const char *file = node->args[CUDA_FILE].string;
    if (!cuda_file_is_cpp(file) && !path_has_extension(file, ".ptx"))
        fail(ctx, "a kernel comes from a .cu or a .ptx file, not from '%s'", file);
    if (cuda_file_is_cpp(file) && !node->args[CUDA_NAME].string[0])
        fail(ctx, "a kernel in a .cu file needs its name");
    if (node->args[CUDA_GRID].count != GRID_AXES || node->args[CUDA_BLOCK].count != GRID_AXES)
        fail(ctx, "a grid and a block have at most %d axes", GRID_AXES);
    check_body(ctx, node);
    int results = node->args[CUDA_BODY].graph->outputs.count;
    check_parameters(ctx, node, results);
    return results;
}

const Type *cuda_kernel_type(Context *ctx, const Node *node, int result)
{
    const Type *type = node->args[CUDA_BODY].graph->outputs.items[result]->operands[0]->type;
    return type_contiguous(ctx, type->dtype, &type->shape);
}

static void find_files(const Graph *graph, Map *seen, NodeList *found)
{
    Arena *arena = &graph->ctx->arena;
    VEC_EACH (node, graph->nodes) {
        if ((*node)->prim != PRIM_CUDA_KERNEL || map_get_string(seen, (*node)->args[CUDA_FILE].string))
            continue;
        map_put_string(arena, seen, (*node)->args[CUDA_FILE].string, *node);
        VEC_PUSH(arena, *found, *node);
    }
    VEC_EACH (function, graph->functions)
        find_files(*function, seen, found);
}

NodeList module_kernel_files(const Module *module)
{
    Map seen = {0};
    NodeList found = {0};
    VEC_EACH (entry, module->entries)
        find_files(*entry, &seen, &found);
    return found;
}
