/* Parses the command line. It is not getopt, because `run` passes on whatever it does not know, in order. */
#include "driver/options.h"

#include <stdlib.h>
#include <string.h>

#include "driver/help.h"
#include "ir/base/text.h"

static const char *const COMMANDS[] = {"build", "run", "check", "dump", "opt", "explain", "tune", NULL};
static const char *const EMITS[] = {"exe", "shared", "object", NULL};
static const char *const TARGETS[] = {"auto", "cuda", "cuda-sim", "cpu", "opencl", "hip", NULL};
static const char *const STAGES[] = {"aten", "core", "prims", "fused", "plan", "llvm", "ptx", NULL};
static const char *const QUANTIZATIONS[] = {"none", "int8", "int4", "f8e4m3", NULL};
static const char *const FORMATS[] = {"text", "dot", "html", NULL};

enum {
    FOR_BUILD = 1 << COMMAND_BUILD,
    FOR_RUN = 1 << COMMAND_RUN,
    FOR_DUMP = 1 << COMMAND_DUMP,
    FOR_OPT = 1 << COMMAND_OPT,
    FOR_EXPLAIN = 1 << COMMAND_EXPLAIN,
    FOR_TUNE = 1 << COMMAND_TUNE,
    FOR_ALL = FOR_BUILD | FOR_RUN | FOR_DUMP | FOR_OPT | FOR_EXPLAIN | FOR_TUNE | 1 << COMMAND_CHECK
};

/* The options up to OPTION_PASSES take a value. */
typedef enum {
    OPTION_OUTPUT,
    OPTION_DEFINE,
    OPTION_TARGET,
    OPTION_ARCH,
    OPTION_QUANTIZE,
    OPTION_WORLD_SIZE,
    OPTION_TUNING,
    OPTION_SCHEDULE_SEED,
    OPTION_EMIT,
    OPTION_STAGE,
    OPTION_FORMAT,
    OPTION_DIM,
    OPTION_PASSES,
    OPTION_TF32,
    OPTION_TF32_MATMUL,
    OPTION_TF32_CONV,
    OPTION_DETERMINISTIC,
    OPTION_LINE_INFO,
    OPTION_NO_FUSION,
    OPTION_PRINT_AFTER_ALL,
    OPTION_TIME_PASSES,
    OPTION_INTERPRET,
    OPTION_VERIFY,
    OPTION_COUNT
} Option;

static const struct {
    const char *name;
    int commands;
    const char *const *choices; /* the values it may have, or NULL for any */
} OPTIONS[OPTION_COUNT] = {
    [OPTION_OUTPUT] = {"-o", FOR_BUILD | FOR_DUMP | FOR_OPT | FOR_EXPLAIN | FOR_TUNE, NULL},
    [OPTION_DEFINE] = {"-D", FOR_ALL, NULL},
    [OPTION_TARGET] = {"--target", FOR_ALL, TARGETS},
    [OPTION_ARCH] = {"--arch", FOR_ALL, NULL},
    [OPTION_QUANTIZE] = {"--quantize", FOR_ALL, QUANTIZATIONS},
    [OPTION_WORLD_SIZE] = {"--world-size", FOR_ALL, NULL},
    [OPTION_TUNING] = {"--tuning", FOR_ALL & ~FOR_TUNE, NULL},
    [OPTION_SCHEDULE_SEED] = {"--schedule-seed", FOR_ALL & ~FOR_TUNE, NULL},
    [OPTION_EMIT] = {"--emit", FOR_BUILD, EMITS},
    [OPTION_STAGE] = {"--stage", FOR_DUMP, STAGES},
    [OPTION_FORMAT] = {"--format", FOR_DUMP, FORMATS},
    [OPTION_DIM] = {"--dim", FOR_EXPLAIN | FOR_DUMP, NULL},
    [OPTION_PASSES] = {"--passes", FOR_OPT, NULL},
    [OPTION_TF32] = {"--tf32", FOR_ALL, NULL},
    [OPTION_TF32_MATMUL] = {"--tf32-matmul", FOR_ALL, NULL},
    [OPTION_TF32_CONV] = {"--tf32-conv", FOR_ALL, NULL},
    [OPTION_DETERMINISTIC] = {"--deterministic", FOR_ALL, NULL},
    [OPTION_LINE_INFO] = {"--line-info", FOR_ALL, NULL},
    [OPTION_NO_FUSION] = {"--no-fusion", FOR_ALL, NULL},
    [OPTION_PRINT_AFTER_ALL] = {"--print-after-all", FOR_ALL, NULL},
    [OPTION_TIME_PASSES] = {"--time-passes", FOR_ALL, NULL},
    [OPTION_INTERPRET] = {"--interpret", FOR_RUN, NULL},
    [OPTION_VERIFY] = {"--verify", FOR_RUN, NULL},
};

typedef struct {
    Arena *arena;
    Options *options;
    char **next; /* ends with NULL */
    bool given[OPTION_COUNT];
} Parser;

const char *stage_name(Stage stage)
{
    return STAGES[stage];
}

/* Returns false, for the caller to return. */
__attribute__((format(printf, 1, 2))) static bool usage_error(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    fputs("tgc: error: ", stderr);
    vfprintf(stderr, format, arguments);
    fputs("\nRun 'tgc --help' for usage.\n", stderr);
    va_end(arguments);
    return false;
}

static const char *list_choices(Arena *arena, const char *const *choices)
{
    Text text = {.arena = arena};
    for (int i = 0; choices[i]; i++) {
        const char *separator = choices[i + 1] ? ", " : " or ";
        text_printf(&text, "%s%s", i ? separator : "", choices[i]);
    }
    return text_string(&text);
}

static bool choose(Parser *parser, const char *what, const char *const *choices, const char *word,
                   int *choice)
{
    for (*choice = 0; choices[*choice]; ++*choice)
        if (strcmp(choices[*choice], word) == 0)
            return true;
    return usage_error("%s must be %s, not '%s'", what, list_choices(parser->arena, choices), word);
}

static bool add_passes(Parser *parser, const char *list)
{
    char *rest = arena_string(parser->arena, list, strlen(list));
    while (rest && *rest) {
        const char *name = strsep(&rest, ",");
        if (!pass_find(name)) {
            fprintf(stderr, "tgc: error: there is no pass named '%s'. The passes are:\n", name);
            help_print_passes(stderr);
            return false;
        }
        VEC_PUSH(parser->arena, parser->options->passes, name);
    }
    return true;
}

static bool add_setting(Parser *parser, Option option, Strings *settings, const char *value)
{
    VEC_PUSH(parser->arena, *settings, value);
    return (*value != '=' && strchr(value, '=')) ||
           usage_error("%s takes NAME=VALUE, not '%s'", OPTIONS[option].name, value);
}

static bool set_world_size(Options *options, const char *value)
{
    enum { MAX_WORLD_SIZE = 65536 };
    char *end;
    long size = strtol(value, &end, 10);
    if (*end || size < 1 || size > MAX_WORLD_SIZE)
        return usage_error("--world-size must be a whole number from 1 to %d, not '%s'", MAX_WORLD_SIZE,
                           value);
    options->world_size = (int)size;
    return true;
}

static int latest_first(const void *a, const void *b)
{
    return strverscmp(*(const char *const *)b, *(const char *const *)a);
}

static bool set_archs(Parser *parser, const char *list)
{
    Strings archs = {0};
    for (char *rest = arena_string(parser->arena, list, strlen(list)); rest;)
        VEC_PUSH(parser->arena, archs, strsep(&rest, ","));
    qsort(archs.items, archs.count, sizeof *archs.items, latest_first);
    for (int i = 1; i < archs.count; i++)
        if (!*archs.items[i] || strcmp(archs.items[i], archs.items[i - 1]) == 0)
            return usage_error("--arch takes different names between commas, not '%s'", list);
    parser->options->archs = archs;
    parser->options->arch = archs.items[0];
    return true;
}

static bool set_value(Parser *parser, Option option, const char *value)
{
    Options *options = parser->options;
    VEC_PUSH(parser->arena, options->given, value);
    int choice = 0;
    if (OPTIONS[option].choices &&
        !choose(parser, OPTIONS[option].name, OPTIONS[option].choices, value, &choice))
        return false;
    switch (option) {
    case OPTION_OUTPUT:
        options->output = value;
        return *value || usage_error("-o needs a path");
    case OPTION_DEFINE:
        return add_setting(parser, option, &options->defines, value);
    case OPTION_DIM:
        return add_setting(parser, option, &options->dims, value);
    case OPTION_TARGET:
        options->target = (WantedTarget)choice;
        return true;
    case OPTION_ARCH:
        return set_archs(parser, value);
    case OPTION_QUANTIZE:
        options->quantization = (Quantization)choice;
        return true;
    case OPTION_WORLD_SIZE:
        return set_world_size(options, value);
    case OPTION_TUNING:
        options->tuning = value;
        return true;
    case OPTION_SCHEDULE_SEED:
        options->schedule_seed = value;
        return true;
    case OPTION_EMIT:
        options->emit = (Emit)choice;
        return true;
    case OPTION_STAGE:
        options->stage = (Stage)choice;
        return true;
    case OPTION_FORMAT:
        options->format = (Format)choice;
        return true;
    case OPTION_PASSES:
        return add_passes(parser, value);
    default:
        UNREACHABLE();
    }
}

/* OPTION_COUNT if there is none. `attached` gets the value in `--name=value` or `-Dvalue`, else NULL. */
static Option find_option(const char *word, const char **attached)
{
    for (Option option = 0; option < OPTION_COUNT; option++) {
        const char *name = OPTIONS[option].name;
        if (strncmp(word, name, strlen(name)) != 0)
            continue;
        const char *rest = word + strlen(name);
        bool is_short = name[1] != '-';
        if (*rest && !is_short && *rest != '=')
            continue;
        *attached = *rest ? rest + !is_short : NULL;
        return option;
    }
    return OPTION_COUNT;
}

static bool parse_option(Parser *parser, Option option, const char *attached)
{
    const char *name = OPTIONS[option].name;
    if (!(OPTIONS[option].commands >> parser->options->command & 1))
        return usage_error("'tgc %s' does not take %s", COMMANDS[parser->options->command], name);
    parser->given[option] = true;
    VEC_PUSH(parser->arena, parser->options->given, name);
    if (option > OPTION_PASSES)
        return !attached || usage_error("%s takes no value", name);
    if (!attached && !*parser->next)
        return usage_error("%s needs a value", name);
    return set_value(parser, option, attached ? attached : *parser->next++);
}

static bool runs_program(const Options *options)
{
    return options->command == COMMAND_RUN || options->command == COMMAND_TUNE;
}

static bool parse_operand(Parser *parser, const char *word)
{
    Options *options = parser->options;
    if (!options->source)
        options->source = word;
    else if (runs_program(options))
        VEC_PUSH(parser->arena, options->forwarded, word);
    else
        return usage_error("one source file is compiled at a time, and '%s' is a second", word);
    return true;
}

static bool parse_word(Parser *parser, const char *word)
{
    const char *attached = NULL;
    Option option = find_option(word, &attached);
    bool is_run = runs_program(parser->options);
    if (option != OPTION_COUNT && !(is_run && option == OPTION_DIM))
        return parse_option(parser, option, attached);
    if (word[0] == '-' && !(is_run && parser->options->source))
        return usage_error("unknown option '%s'%s", word,
                           is_run ? "; the program's own arguments go after its file" : "");
    return parse_operand(parser, word);
}

/* Only a binary can hold several architectures. */
static bool check_archs(const Options *options)
{
    if (options->archs.count <= 1 || options->command == COMMAND_CHECK)
        return true;
    if (options->command != COMMAND_BUILD && options->command != COMMAND_RUN)
        return usage_error("'tgc %s' takes one architecture at a time", COMMANDS[options->command]);
    if (options->verify || options->target == WANT_CUDA_SIM)
        return usage_error("%s takes one architecture at a time",
                           options->verify ? "--verify" : "--target cuda-sim");
    return true;
}

static bool check_complete(const Parser *parser)
{
    const Options *options = parser->options;
    if (!options->source)
        return usage_error("'tgc %s' needs a .tg file", COMMANDS[options->command]);
    if (options->command == COMMAND_DUMP && !options->has_stage && options->format != FORMAT_HTML)
        return usage_error("'tgc dump' needs --stage, which is %s", list_choices(parser->arena, STAGES));
    if (options->format == FORMAT_DOT && options->stage > STAGE_PLAN)
        return usage_error("--format dot draws the stages from aten to plan, not %s", STAGES[options->stage]);
    if (options->command == COMMAND_DUMP && options->dims.count && options->format != FORMAT_HTML)
        return usage_error("'tgc dump' takes --dim only for the figures of --format html");
    if (options->command == COMMAND_OPT && !parser->given[OPTION_PASSES])
        return usage_error("'tgc opt' needs --passes");
    if (options->command == COMMAND_TUNE && !options->output)
        return usage_error("'tgc tune' needs -o, with the file to write");
    if (options->tuning && options->schedule_seed)
        return usage_error("--tuning and --schedule-seed both choose the schedules, so give only one");
    if (options->interpret && options->verify)
        return usage_error("--interpret runs no kernels, so there is nothing for --verify to check");
    if (options->interpret && options->quantization != QUANTIZE_NONE)
        return usage_error("--interpret runs the program as it is written, so it cannot --quantize");
    if ((options->interpret || options->verify) && options->world_size > 1)
        return usage_error(
            "the interpreter is one process, so --interpret and --verify need a --world-size of 1");
    if (options->stage == STAGE_PTX && options->target != WANT_AUTO && options->target != WANT_CUDA)
        return usage_error("only --target cuda has PTX");
    return check_archs(options);
}

static bool parse_command(Parser *parser)
{
    Options *options = parser->options;
    int command = 0;
    if (!choose(parser, "the command", COMMANDS, *parser->next++, &command))
        return false;
    options->command = (Command)command;
    bool only_operands = false;
    while (*parser->next) {
        const char *word = *parser->next++;
        if (!only_operands && strcmp(word, "--") == 0)
            only_operands = true;
        else if (!(only_operands ? parse_operand(parser, word) : parse_word(parser, word)))
            return false;
    }
    options->has_stage = parser->given[OPTION_STAGE];
    options->tf32_matmul = parser->given[OPTION_TF32] || parser->given[OPTION_TF32_MATMUL];
    options->tf32_conv = parser->given[OPTION_TF32] || parser->given[OPTION_TF32_CONV];
    options->deterministic = parser->given[OPTION_DETERMINISTIC];
    options->line_info = parser->given[OPTION_LINE_INFO];
    options->no_fusion = parser->given[OPTION_NO_FUSION];
    options->print_after_all = parser->given[OPTION_PRINT_AFTER_ALL];
    options->time_passes = parser->given[OPTION_TIME_PASSES];
    options->interpret = parser->given[OPTION_INTERPRET];
    options->verify = parser->given[OPTION_VERIFY];
    return check_complete(parser);
}

static bool has_word(char **words, const char *word)
{
    for (; *words && strcmp(*words, "--") != 0; words++)
        if (strcmp(*words, word) == 0)
            return true;
    return false;
}

bool options_parse(Arena *arena, int argc, char **argv, Options *options, int *status)
{
    *options = (Options){0};
    *status = EXIT_USAGE;
    if (argc < 2) {
        help_print(stderr);
        return false;
    }
    bool wants_help =
        has_word(argv + 1, "--help") || has_word(argv + 1, "-h") || strcmp(argv[1], "help") == 0;
    if (wants_help || has_word(argv + 1, "--version")) {
        if (wants_help)
            help_print(stdout);
        else
            puts("tgc " TGC_VERSION);
        *status = EXIT_SUCCESS;
        return false;
    }
    Parser parser = {.arena = arena, .options = options, .next = argv + 1};
    return parse_command(&parser);
}
