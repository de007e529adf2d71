/* Ordered sets of names, and spelling suggestions. */
#include "frontend/syntax/names.h"

#include <ctype.h>
#include <string.h>

enum { LONGEST_SEARCHED_LIST = 24, LONGEST_COMPARED_NAME = 48, LETTERS_PER_TYPO = 3 };

int names_find(const Names *names, const char *name)
{
    if (names->positions.count) {
        const int *position = map_get_string(&names->positions, name);
        return position ? *position : -1;
    }
    for (int i = 0; i < names->list.count; i++)
        if (names->list.items[i][0] == name[0] && strcmp(names->list.items[i], name) == 0)
            return i;
    return -1;
}

void names_add(Arena *arena, Names *names, const char *name)
{
    VEC_PUSH(arena, names->list, name);
    if (names->list.count <= LONGEST_SEARCHED_LIST)
        return;
    for (int i = (int)names->positions.count; i < names->list.count; i++)
        map_put_string(arena, &names->positions, names->list.items[i], arena_copy(arena, &i, sizeof i));
}

static int smaller(int a, int b)
{
    return a < b ? a : b;
}

static bool same_letter(char a, char b)
{
    return tolower((unsigned char)a) == tolower((unsigned char)b);
}

/* Counts insertions, deletions, replacements and swaps of neighbours, and ignores case. */
static int edit_distance(const char *a, int a_length, const char *b, int b_length)
{
    int cost[LONGEST_COMPARED_NAME + 1][LONGEST_COMPARED_NAME + 1] = {0};
    for (int i = 0; i <= a_length; i++) {
        for (int j = 0; j <= b_length; j++) {
            if (i == 0 || j == 0) {
                cost[i][j] = i + j;
                continue;
            }
            int best = smaller(cost[i - 1][j], cost[i][j - 1]) + 1;
            best = smaller(best, cost[i - 1][j - 1] + !same_letter(a[i - 1], b[j - 1]));
            if (i > 1 && j > 1 && same_letter(a[i - 1], b[j - 2]) && same_letter(a[i - 2], b[j - 1]))
                best = smaller(best, cost[i - 2][j - 2] + 1);
            cost[i][j] = best;
        }
    }
    return cost[a_length][b_length];
}

void suggest(Suggestion *suggestion, const char *candidate)
{
    size_t wanted_length = strlen(suggestion->wanted);
    size_t length = strlen(candidate);
    if (wanted_length > LONGEST_COMPARED_NAME || length > LONGEST_COMPARED_NAME)
        return;
    int distance = edit_distance(suggestion->wanted, (int)wanted_length, candidate, (int)length);
    int allowed = (int)(wanted_length + 1) / LETTERS_PER_TYPO;
    if (distance <= allowed && (!suggestion->best || distance < suggestion->distance)) {
        suggestion->best = candidate;
        suggestion->distance = distance;
    }
}

void suggest_among(Suggestion *suggestion, const Names *candidates)
{
    VEC_EACH (name, candidates->list)
        suggest(suggestion, *name);
}

const char *suggestion_text(Context *ctx, const Suggestion *suggestion)
{
    return suggestion->best ? arena_printf(&ctx->arena, "; did you mean '%s'?", suggestion->best) : "";
}
