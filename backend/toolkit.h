/* The CUDA Toolkit's files and its assembler. Any thread may call these, with an arena of its own. */
#ifndef TG_BACKEND_TOOLKIT_H
#define TG_BACKEND_TOOLKIT_H

#include "backend/backend.h"

/* Reads a whole file, and puts a NUL after its contents. A failure leaves errno set. */
bool toolkit_read(Arena *arena, const char *path, Bytes *contents);

/* Fails if ptxas says that it is older than the target needs. */
void toolkit_check_version(Context *ctx, const BackendOptions *options);

/* Runs ptxas, and returns an error message or NULL. `number` keeps the files apart from those of other
 * calls. `handwritten` is NULL, or names the one kernel to take from a user's module. */
const char *toolkit_assemble(Arena *arena, const BackendOptions *options, int number, Bytes ptx,
                             const char *handwritten, Bytes *cubin);

/* Runs nvcc on a .cu file and the text after it, in the `mode` -ptx or -E. Returns an error message or NULL.
 * One call may run at a time. */
const char *toolkit_compile(Arena *arena, const BackendOptions *options, const char *mode, const char *file,
                            const char *ending, Bytes *output);

/* Makes the shared object that HIP loads from LLVM's relocatable one, and otherwise acts as toolkit_assemble.
 */
const char *toolkit_link(Arena *arena, const BackendOptions *options, int number, Bytes object,
                         Bytes *linked);

#endif
