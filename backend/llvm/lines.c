/* Line information, with which a profiler maps a kernel's instructions to the source. */
#include <llvm-c/DebugInfo.h>
#include <stdlib.h>
#include <string.h>

#include "backend/llvm/internal.h"

/* The C interface has no name for DebugDirectivesOnly. The other kinds mark the PTX as a debug build, which
 * ptxas refuses to optimize. */
enum { EMIT_DIRECTIVES_ONLY = 3 };

static bool is_plain(char letter)
{
    return letter >= ' ' && letter <= '~' && letter != '"' && letter != '\\';
}

/* The path is absolute, so that the profiler finds the file from any folder. ptxas reads only ASCII, and no
 * escapes. */
static LLVMMetadataRef describe_file(Gen *g, const Source *source)
{
    char *absolute = realpath(source->path, NULL);
    const char *path = absolute ? absolute : source->path;
    char *plain = arena_string(&g->ctx->arena, path, strlen(path));
    free(absolute);
    for (char *letter = plain; *letter; letter++)
        if (!is_plain(*letter))
            *letter = '_';
    return LLVMDIBuilderCreateFile(g->llvm->lines, plain, strlen(plain), "", 0);
}

static void begin_lines(Gen *g, const Loc *loc)
{
    static const char VERSION[] = "Debug Info Version";
    struct Llvm *llvm = g->llvm;
    LLVMAddModuleFlag(llvm->module, LLVMModuleFlagBehaviorWarning, VERSION, strlen(VERSION),
                      LLVMValueAsMetadata(gen_int(g, (int)LLVMDebugMetadataVersion())));
    llvm->lines = LLVMCreateDIBuilder(llvm->module);
    LLVMMetadataRef file = describe_file(g, loc->source);
    LLVMDIBuilderCreateCompileUnit(llvm->lines, LLVMDWARFSourceLanguageC, file, "", 0, true, "", 0, 0, "", 0,
                                   (LLVMDWARFEmissionKind)EMIT_DIRECTIVES_ONLY, 0, false, false, "", 0, "",
                                   0);
    LLVMMetadataRef type = LLVMDIBuilderCreateSubroutineType(llvm->lines, file, NULL, 0, LLVMDIFlagZero);
    llvm->subprogram =
        LLVMDIBuilderCreateFunction(llvm->lines, file, g->name, strlen(g->name), "", 0, file, loc->line, type,
                                    false, true, loc->line, LLVMDIFlagZero, true);
}

const Loc *gen_locate(Gen *g, const Loc *loc)
{
    struct Llvm *llvm = g->llvm;
    const Loc *before = llvm->loc;
    if (!g->target.has_line_info || !loc || !loc->source || loc == before)
        return before;
    if (!llvm->lines)
        begin_lines(g, loc);
    LLVMMetadataRef scope =
        LLVMDIBuilderCreateLexicalBlockFile(llvm->lines, llvm->subprogram, describe_file(g, loc->source), 0);
    LLVMSetCurrentDebugLocation2(
        llvm->builder, LLVMDIBuilderCreateDebugLocation(llvm->context, loc->line, loc->column, scope, NULL));
    llvm->loc = loc;
    return before;
}

void llvm_end_lines(Gen *g)
{
    if (!g->llvm->lines)
        return;
    LLVMSetSubprogram(g->llvm->function, g->llvm->subprogram);
    LLVMDIBuilderFinalize(g->llvm->lines);
    LLVMDisposeDIBuilder(g->llvm->lines);
}
