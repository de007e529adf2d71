/* Between a call in the runtime and the interpreter: what --interpret and --verify share. */
#ifndef TG_DRIVER_CALL_H
#define TG_DRIVER_CALL_H

#include "ir/interpret/interpret.h"
#include "runtime/hooks.h"

typedef VEC(Placement) Placements;

/* The position of an entry in the image, which is its position in the module. TG_NONE for the load. */
int call_entry_number(const TgImage *image, const TgEntry *entry);

/* The value of each dim by its number, as the interpreter takes them. */
const int64_t *call_dims(Arena *arena, const TgImage *image, const TgEntry *entry, const TgContext *context);

/* Maps the key of each weight, derived weight and state to its TgBuffer. */
Map call_globals(Arena *arena, const TgImage *image);

/* The index of the buffer that holds a global, or TG_NONE. */
int call_global_buffer(const TgImage *image, const Map *globals, const Global *global);

/* Words the interpreter's fault as the runtime words a kernel's. */
TgStatus call_fault(Context *ctx, const InterpretFault *fault, TgError *error);

#endif
