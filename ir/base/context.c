#include "ir/base/context.h"

#include <stdlib.h>
#include <string.h>

enum { MAX_NOTES = 8, MAX_COLUMNS_SHOWN = 160 };

/* As ANSI terminals number them. */
typedef enum { RED = 31, GREEN = 32, CYAN = 36 } Colour;

static bool is_users(const Frame *frame)
{
    return frame->loc.source && !frame->loc.source->is_prelude;
}

static const Frame *user_frame(const Context *ctx)
{
    const Frame *frame = ctx->frame;
    while (frame && !is_users(frame))
        frame = frame->caller;
    return frame;
}

Loc user_loc(const Context *ctx)
{
    const Frame *frame = user_frame(ctx);
    return frame ? frame->loc : (Loc){0};
}

const char *loc_line(Context *ctx, Loc loc)
{
    if (!loc.source)
        return "";
    const char *start = loc.source->text;
    const char *end = start + loc.source->size;
    for (int line = 1; line < loc.line && start < end; line++) {
        const char *newline = memchr(start, '\n', (size_t)(end - start));
        start = newline ? newline + 1 : end;
    }
    const char *stop = start;
    while (stop < end && *stop != '\n' && *stop != '\r')
        stop++;
    return arena_string(&ctx->arena, start, (size_t)(stop - start));
}

static bool continues_character(char byte)
{
    return ((unsigned char)byte & 0xc0) == 0x80;
}

static const char *coloured(Context *ctx, Colour colour, const char *text)
{
    return ctx->has_colour ? arena_printf(&ctx->arena, "\033[1;%dm%s\033[0m", (int)colour, text) : text;
}

static void print_caret(Context *ctx, Loc loc)
{
    const char *line = loc_line(ctx, loc);
    int length = (int)strlen(line);
    int caret = loc.column - 1 < length ? loc.column - 1 : length;
    int first = caret > MAX_COLUMNS_SHOWN ? caret - MAX_COLUMNS_SHOWN / 2 : 0;
    while (continues_character(line[first]) && first < caret)
        first++;
    int last = length < first + 2 * MAX_COLUMNS_SHOWN ? length : first + 2 * MAX_COLUMNS_SHOWN;
    while (continues_character(line[last]))
        last++;
    fprintf(ctx->errors, "%.*s\n", last - first, line + first);
    for (int i = first; i < caret; i++)
        if (!continues_character(line[i]))
            fputc(line[i] == '\t' ? '\t' : ' ', ctx->errors);
    fprintf(ctx->errors, "%s\n", coloured(ctx, GREEN, "^"));
}

static void print_place(Context *ctx, Loc loc, Colour colour, const char *severity)
{
    fprintf(ctx->errors, "%s:%d:%d: %s: ", loc.source->path, loc.line, loc.column,
            coloured(ctx, colour, severity));
}

static void print_notes(Context *ctx, const Frame *blamed)
{
    const Frame *innermost = ctx->frame;
    if (innermost != blamed && innermost->loc.source && innermost->function) {
        print_place(ctx, innermost->loc, CYAN, "note");
        fprintf(ctx->errors, "raised in the library's '%s'\n", innermost->function);
    }
    int notes = 0;
    for (const Frame *frame = blamed; frame->caller && notes < MAX_NOTES; frame = frame->caller) {
        if (!frame->function || !is_users(frame->caller))
            continue;
        print_place(ctx, frame->caller->loc, CYAN, "note");
        fprintf(ctx->errors, "in the call to '%s'\n", frame->function);
        print_caret(ctx, frame->caller->loc);
        notes++;
    }
}

static _Noreturn void report(Context *ctx, const char *message)
{
    const Frame *blamed = user_frame(ctx);
    if (!blamed && ctx->frame && ctx->frame->loc.source)
        blamed = ctx->frame;
    if (blamed) {
        print_place(ctx, blamed->loc, RED, "error");
        fprintf(ctx->errors, "%s\n", message);
        print_caret(ctx, blamed->loc);
        print_notes(ctx, blamed);
    } else {
        fprintf(ctx->errors, "tgc: %s: %s\n", coloured(ctx, RED, "error"), message);
    }
    ctx->frame = NULL;
    longjmp(*ctx->on_error, 1);
}

void fail(Context *ctx, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    const char *message = arena_vprintf(&ctx->arena, format, arguments);
    va_end(arguments);
    report(ctx, message);
}

void fail_at(Context *ctx, Loc loc, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    const char *message = arena_vprintf(&ctx->arena, format, arguments);
    va_end(arguments);
    Frame *frame = NEW(&ctx->arena, Frame);
    *frame = (Frame){.loc = loc, .caller = ctx->frame};
    ctx->frame = frame;
    report(ctx, message);
}

void internal_error(const char *file, int line, const char *what)
{
    fprintf(stderr, "tgc: internal error at %s:%d: %s\nThis is a fault in tgc, not in your program.\n", file,
            line, what);
    abort();
}
