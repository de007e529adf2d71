/* Reads a .tg file and all that it imports. */
#ifndef TG_FRONTEND_SOURCES_H
#define TG_FRONTEND_SOURCES_H

#include "frontend/frontend.h"
#include "frontend/syntax/tree.h"

/* The declarations of every file, with those of an imported one in the place of its first `import`. The files
 * are added to `program`, this one first. */
DeclarationList sources_read(Context *ctx, const char *path, Program *program);

/* A path that the file `importer` gives, as one from the working folder. */
const char *import_path(Context *ctx, const char *importer, const char *path);

#endif
