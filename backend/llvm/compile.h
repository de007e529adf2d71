/* From LLVM IR to text or machine code. */
#ifndef TG_BACKEND_LLVM_COMPILE_H
#define TG_BACKEND_LLVM_COMPILE_H

#include "backend/backend.h"
#include "backend/llvm/gen.h"

typedef enum {
    OUTPUT_NONE,
    OUTPUT_LLVM,
    OUTPUT_CODE /* PTX for cuda, a SPIR-V module for opencl, else an object file */
} Output;

/* This must be called before any thread compiles. */
void llvm_initialize(void);

/* Optimizes and compiles, and frees what LLVM holds for `g`. It allocates only from `arena`, so any thread
 * may call it. Returns an error message, or NULL. Text is followed by a NUL. */
const char *gen_compile(Gen *g, Output output, Bytes libdevice, Arena *arena, Bytes *result);

/* Makes a module that defines the TgProgram `name`. `device` is the symbol of its TgDeviceOps. */
Gen *gen_program(Context *ctx, const char *name, const char *device, const Variant *variants, int count);

#endif
