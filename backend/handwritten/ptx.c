/* Reads the heading of a kernel in PTX, and leaves all else to ptxas:
 *
 *     .entry NAME ( .param [.align N] .TYPE [.ptr [.SPACE] [.align N]] NAME [[N]], ... ) [.DIRECTIVE N,
 * ...]... {
 */
#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "backend/handwritten/handwritten.h"

typedef struct {
    const char *start;
    int length; /* 0 at the end */
} Token;

static bool is_in_word(char c)
{
    return isalnum((unsigned char)c) || c == '_' || c == '$' || c == '%';
}

/* A token is a word, which may start with a dot, a string, or one other character. */
static Token token_at(const char *at)
{
    for (at += strspn(at, " \t\r\n"); at[0] == '/' && (at[1] == '/' || at[1] == '*');
         at += strspn(at, " \t\r\n")) {
        const char *closer = at[1] == '/' ? "\n" : "*/", *end = strstr(at + 2, closer);
        at = end ? end + strlen(closer) : at + strlen(at);
    }
    int length = at[0] != 0;
    if (at[0] == '"') {
        length += (int)strcspn(at + 1, "\"\n");
        length += at[length] != 0;
    } else if (at[0] == '.' || is_in_word(at[0])) {
        while (is_in_word(at[length]))
            length++;
    }
    return (Token){at, length};
}

static Token after(Token token)
{
    return token_at(token.start + token.length);
}

static bool is(Token token, const char *text)
{
    return (size_t)token.length == strlen(text) && memcmp(token.start, text, strlen(text)) == 0;
}

/* The name of the next kernel that is declared or defined after the token. */
static Token next_entry(Token token)
{
    while (token.length && !is(token, ".entry"))
        token = after(token);
    return after(token);
}

static Token read_parameter(Token token, CType *type)
{
    *type = (CType){BY_VALUE, C_OTHER, 0};
    for (; token.length && !is(token, ",") && !is(token, ")"); token = after(token)) {
        const char *letter = token.start + 1;
        if (is(token, ".ptr"))
            *type = (CType){BY_POINTER, C_OTHER, 0};
        else if (is(token, "["))
            type->kind = C_OTHER;
        else if (token.start[0] == '.' && token.length > 2 && strchr("bfsu", *letter) && isdigit(letter[1]))
            *type = (CType){BY_VALUE,
                            *letter == 'b'   ? C_BITS
                            : *letter == 'f' ? C_FLOAT
                                             : C_WORD,
                            (int)strtol(letter + 1, NULL, 10) / 8};
    }
    return token;
}

static Token read_sizes(Token token, int64_t sizes[3])
{
    sizes[0] = sizes[1] = sizes[2] = 1;
    for (int axis = 0; axis < 3 && (!axis || is(after(token), ",")); axis++) {
        token = after(axis ? after(token) : token);
        sizes[axis] = (uint16_t)strtol(token.start, NULL, 0);
    }
    return token;
}

/* Returns whether a body follows. */
static bool read_heading(Context *ctx, Token name, PtxEntry *entry)
{
    entry->symbol = arena_string(&ctx->arena, name.start, (size_t)name.length);
    Token token = after(name);
    while ((is(token, "(") || is(token, ",")) && !is(after(token), ")")) {
        CType type;
        token = read_parameter(after(token), &type);
        VEC_PUSH(&ctx->arena, entry->parameters, type);
    }
    for (int64_t most[3]; token.length && !is(token, "{") && !is(token, ";"); token = after(token)) {
        if (is(token, ".reqntid")) {
            token = read_sizes(token, entry->required_block);
        } else if (is(token, ".maxntid")) {
            token = read_sizes(token, most);
            entry->most_threads = most[0] * most[1] * most[2];
        }
    }
    return is(token, "{");
}

PtxEntry ptx_find_entry(Context *ctx, const char *ptx, const char *name, const char *file)
{
    Text names = {.arena = &ctx->arena};
    PtxEntry found = {0};
    int matches = 0;
    for (Token token = next_entry(token_at(ptx)); token.length; token = next_entry(token)) {
        PtxEntry entry = {.ptx = ptx};
        if (!read_heading(ctx, token, &entry))
            continue;
        text_printf(&names, "%s%s", names.length ? ", " : "", entry.symbol);
        if (!name[0] || is(token, name)) {
            found = entry;
            matches++;
        }
    }
    if (!names.length)
        fail(ctx, "'%s' has no kernel: PTX declares one with .entry", file);
    if (!matches)
        fail(ctx, "'%s' has no kernel '%s'; it has %s", file, name, text_string(&names));
    if (matches > 1)
        fail(ctx, "'%s' has several kernels, so name one of %s", file, text_string(&names));
    return found;
}

const char *ptx_renamed(Context *ctx, const PtxEntry *entry, const char *name)
{
    Text text = {.arena = &ctx->arena};
    const char *rest = entry->ptx;
    for (Token token = next_entry(token_at(rest)); token.length; token = next_entry(token)) {
        if (!is(token, entry->symbol))
            continue;
        text_append(&text, rest, (size_t)(token.start - rest));
        text_puts(&text, name);
        rest = token.start + token.length;
    }
    text_puts(&text, rest);
    return text_string(&text);
}
