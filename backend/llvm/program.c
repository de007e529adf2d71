/* The module that defines a TgProgram. */
#include "backend/llvm/compile.h"
#include "backend/llvm/internal.h"

enum { IMAGE_ALIGNMENT = 64 };

static Value add_constant(Gen *g, const char *name, Value contents, LLVMLinkage linkage)
{
    Value global = LLVMAddGlobal(g->llvm->module, LLVMTypeOf(contents), name);
    LLVMSetInitializer(global, contents);
    LLVMSetGlobalConstant(global, true);
    LLVMSetLinkage(global, linkage);
    return global;
}

static Value declare(Gen *g, const char *name)
{
    return LLVMAddGlobal(g->llvm->module, llvm_type(g, (VectorType){ELEMENT_I8, 1}), name);
}

/* Gives the contents of a TgProgram. */
static Value describe_variant(Gen *g, const Variant *variant, Value device, Value next)
{
    LLVMContextRef context = g->llvm->context;
    LLVMTypeRef pointer = llvm_type(g, (VectorType){ELEMENT_POINTER, 1});
    Value image = add_constant(
        g, "image", LLVMConstStringInContext2(context, variant->image.data, variant->image.size, true),
        LLVMPrivateLinkage);
    LLVMSetAlignment(image, IMAGE_ALIGNMENT);
    int count = variant->symbols.count;
    Value *kernels = NEW_ARRAY(&g->ctx->arena, Value, count);
    for (int i = 0; i < count; i++)
        kernels[i] = declare(g, variant->symbols.items[i]);
    Value table =
        count ? add_constant(g, "kernels", LLVMConstArray2(pointer, kernels, count), LLVMPrivateLinkage)
              : LLVMConstNull(pointer);
    Value fields[] = {image, device, table, next ? next : LLVMConstNull(pointer)};
    return LLVMConstStructInContext(context, fields, COUNT_OF(fields), false);
}

Gen *gen_program(Context *ctx, const char *name, const char *device, const Variant *variants, int count)
{
    Target host;
    target_init(&host, TARGET_CPU, NULL);
    Gen *g = gen_new(ctx, host, name);
    Value ops = declare(g, device), next = NULL;
    for (int i = count - 1; i >= 0; i--)
        next = add_constant(g, i ? "variant" : name, describe_variant(g, &variants[i], ops, next),
                            i ? LLVMPrivateLinkage : LLVMExternalLinkage);
    return g;
}
