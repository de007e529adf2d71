#include "frontend/sources.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "ir/base/file.h"
#include "ir/base/utf8.h"

enum { LANGUAGE_VERSION = 1 };
enum { MAX_SOURCE_MEBIBYTES = 16, MAX_IMPORT_DEPTH = 200 };

typedef struct {
    const char *path;
    bool is_open; /* its imports are being read */
} File;

typedef struct {
    Context *ctx;
    Program *program;
    Map files; /* by device and inode */
    Map names; /* that sources have */
    VEC(const File *) open;
    DeclarationList declarations;
} Loader;

static _Noreturn void fail_reading(Context *ctx, Loc import, const char *path, const char *reason)
{
    fail_at(ctx, import, "cannot read '%s': %s", path, reason);
}

/* Says what to do with a model in another format. An ONNX file has no signature, but starts with the field
 * for its version, which is a small number. */
static void refuse_other_format(Context *ctx, Loc import, const char *path, const Text *bytes)
{
    const char *start = bytes->length >= 4 ? bytes->data : "";
    bool is_onnx = path_has_extension(path, ".onnx") || (start[0] == '\b' && start[1] > 0 && start[1] < ' ');
    if (is_onnx || path_has_extension(path, ".pt2"))
        fail_at(
            ctx, import,
            "'%s' is %s, not .tg source. Convert it in Python with tgc.export(\"%s\", \"out/\"), and then "
            "build out/model.tg",
            path, is_onnx ? "an ONNX model" : "a program that torch.export saved", path);
    if (path_has_extension(path, ".gguf") || strncmp(start, "GGUF", 4) == 0)
        fail_at(
            ctx, import,
            "'%s' is a GGUF file, which holds weights but no program. Load it in Python with transformers' "
            "from_pretrained(folder, gguf_file=name), give that model to tgc.export, and then build the "
            "model.tg that it writes",
            path);
}

static Text read_bytes(Context *ctx, Loc import, const char *path)
{
    static const size_t LIMIT = (size_t)MAX_SOURCE_MEBIBYTES << 20;
    Text text = {.arena = &ctx->arena};
    if (!file_read(&text, path, LIMIT))
        fail_reading(ctx, import, path, strerror(errno));
    refuse_other_format(ctx, import, path, &text);
    if (text.length > LIMIT)
        fail_at(ctx, import, "'%s' is larger than %d MiB, the most for a .tg file", path,
                MAX_SOURCE_MEBIBYTES);
    return text;
}

/* The version is checked before parsing, which a later version might fail in a way that hides the cause. */
static void check_version(Context *ctx, const Source *source)
{
    static const char MARK[] = "# tg version ";
    if (strncmp(source->text, MARK, strlen(MARK)) != 0)
        return;
    long version = strtol(source->text + strlen(MARK), NULL, 10);
    if (version > LANGUAGE_VERSION)
        fail_at(ctx, (Loc){.source = source, .line = 1, .column = (int)strlen(MARK) + 1},
                "this file is in version %ld of the language, and this tgc reads version %d; upgrade tgc",
                version, LANGUAGE_VERSION);
}

/* A second layers.tg becomes layers.tg(2). */
static const char *source_name(Loader *loader, const char *path)
{
    Text text = {.arena = &loader->ctx->arena};
    const char *slash = strrchr(path, '/');
    for (const char *next = slash ? slash + 1 : path; *next;) {
        const char *start = next;
        if (utf8_next(&next) < ' ')
            text_puts(&text, "?");
        else
            text_append(&text, start, (size_t)(next - start));
    }
    const char *name = text_string(&text);
    for (int number = 2; map_get_string(&loader->names, name); number++)
        name = arena_printf(text.arena, "%s(%d)", text_string(&text), number);
    map_put_string(text.arena, &loader->names, name, name);
    return name;
}

static const Source *read_source(Loader *loader, Loc import, const char *path)
{
    Context *ctx = loader->ctx;
    Text bytes = read_bytes(ctx, import, path);
    const char *text = utf8_after_mark(text_string(&bytes));
    if (!text)
        fail_reading(ctx, import, path, "it is UTF-16 text; save it as UTF-8");
    size_t skipped = (size_t)(text - text_string(&bytes));
    Source *source = NEW(&ctx->arena, Source);
    *source = (Source){
        .path = path, .name = source_name(loader, path), .text = text, .size = bytes.length - skipped};
    check_version(ctx, source);
    return source;
}

const char *import_path(Context *ctx, const char *importer, const char *path)
{
    const char *slash = strrchr(importer, '/');
    if (path[0] == '/' || !slash)
        return path;
    return arena_printf(&ctx->arena, "%.*s/%s", (int)(slash - importer), importer, path);
}

static _Noreturn void fail_cycle(const Loader *loader, Loc import, const File *file)
{
    Text chain = {.arena = &loader->ctx->arena};
    VEC_EACH (open, loader->open)
        if (chain.length || *open == file)
            text_printf(&chain, "%s -> ", (*open)->path);
    fail_at(loader->ctx, import, "the imports form a cycle: %s%s", text_string(&chain), file->path);
}

/* NULL if the file has been read already, by whatever path. */
static File *open_file(Loader *loader, Loc import, const char *path)
{
    Context *ctx = loader->ctx;
    struct stat status;
    if (stat(path, &status) != 0)
        fail_reading(ctx, import, path, strerror(errno));
    if (import.source && !S_ISREG(status.st_mode))
        fail_reading(ctx, import, path, "it is not a regular file");
    uint64_t identity[] = {status.st_dev, status.st_ino};
    File *file = map_get_bytes(&loader->files, identity, sizeof identity);
    if (file && file->is_open)
        fail_cycle(loader, import, file);
    if (file)
        return NULL;
    if (loader->open.count == MAX_IMPORT_DEPTH)
        fail_at(ctx, import, "imports are nested more than %d deep", MAX_IMPORT_DEPTH);
    file = NEW(&ctx->arena, File);
    *file = (File){.path = path, .is_open = true};
    map_put_bytes(&ctx->arena, &loader->files, identity, sizeof identity, file);
    return file;
}

static void load(Loader *loader, Loc import, const char *path)
{
    Context *ctx = loader->ctx;
    File *file = open_file(loader, import, path);
    if (!file)
        return;
    if (import.source && path_has_extension(path, ".safetensors")) {
        VEC_PUSH(&ctx->arena, loader->program->module->tensor_files, (TensorFile){path, import});
        file->is_open = false;
        return;
    }
    VEC_PUSH(&ctx->arena, loader->open, file);
    const Source *source = read_source(loader, import, path);
    VEC_PUSH(&ctx->arena, loader->program->sources, source);
    DeclarationList declarations = parse_file(ctx, source);
    VEC_EACH (declaration, declarations) {
        if (declaration->kind == DECLARATION_IMPORT)
            load(loader, declaration->slot.loc, import_path(ctx, path, declaration->slot.name));
        else
            VEC_PUSH(&ctx->arena, loader->declarations, *declaration);
    }
    loader->open.count--;
    file->is_open = false;
}

DeclarationList sources_read(Context *ctx, const char *path, Program *program)
{
    Loader loader = {.ctx = ctx, .program = program};
    load(&loader, (Loc){0}, path);
    return loader.declarations;
}
