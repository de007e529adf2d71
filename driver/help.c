/* The text of --help. docs/compiler.md says the same at length. */
#include "driver/help.h"

#include <string.h>

#include "passes/pipeline.h"

enum { HELP_COLUMNS = 100 };

static const char COMMANDS_AND_OPTIONS[] =
    "tgc compiles tensor programs (.tg) to standalone binaries.\n"
    "\n"
    "Usage:\n"
    "  tgc build FILE [-o PATH] [--emit exe|shared|object]\n"
    "  tgc run   FILE [--interpret | --verify] [the executable's arguments]\n"
    "  tgc check FILE\n"
    "  tgc dump  FILE --stage aten|core|prims|fused|plan|llvm|ptx [--format text|dot] [-o PATH]\n"
    "  tgc dump  FILE --format html [--dim NAME=VALUE] [-o PATH]\n"
    "  tgc opt   FILE --passes NAME,NAME,... [-o PATH]\n"
    "  tgc explain FILE [--dim NAME=VALUE] [-o PATH]\n"
    "  tgc tune  FILE -o TUNING [the executable's arguments]\n"
    "  tgc lit-config      print the configuration of lit for a suite of golden tests\n"
    "\n"
    "Options of every command:\n"
    "  --target TARGET     auto (cuda where there is a GPU, else cpu), cuda, cuda-sim, hip, opencl or cpu\n"
    "  --arch ARCH         such as sm_90a or x86-64-v3; by default, this machine's\n"
    "                      a build takes a list too: sm_80,sm_90a\n"
    "  -D NAME=VALUE       override the `const` of that name\n"
    "  --quantize FORMAT   keep the weights of matmuls as int8, int4 or f8e4m3\n"
    "  --world-size N      build for N ranks that run together\n"
    "  --tf32              run f32 matmuls on a GPU's tensor cores, with 11-bit operands\n"
    "  --tf32-matmul       the same, but not for convolutions\n"
    "  --tf32-conv         the same, for convolutions alone\n"
    "  --deterministic     give the same bits on every run, even from a float scatter-add\n"
    "  --tuning FILE       use the schedules that `tgc tune` found\n"
    "  --line-info         map GPU instructions to source lines, for Nsight Compute\n"
    "  --schedule-seed N   draw the schedules that can be tuned at random, to test them\n"
    "  --no-fusion         give every operation a kernel of its own\n"
    "  --print-after-all   print the program to standard error after each pass\n"
    "  --time-passes       print the time of each step to standard error\n"
    "  --help, --version\n"
    "\n"
    "Options of run:\n"
    "  --interpret         use the reference interpreter in place of compiled code\n"
    "  --verify            compare each kernel's results with the interpreter's\n"
    "  --check-nan         name the first kernel that makes a NaN\n"
    "  --                  give the rest to the program; `tgc run FILE -- --help` lists what it takes\n"
    "\n"
    "Passes:\n";

static const char EXAMPLES[] =
    "\n"
    "Examples:\n"
    "  tgc run model.tg --random --dim B=8\n"
    "  tgc build model.tg -o model --target cuda -D DTYPE=bf16\n"
    "  ./model --weights model.safetensors --input x=x.npy --output out.safetensors\n"
    "  tgc build model.tg -o libmodel.so --emit shared     # also writes libmodel.h\n"
    "  tgc dump model.tg --stage fused --target cuda\n"
    "  tgc dump model.tg --format html -o model.html       # the source beside every stage\n"
    "  tgc explain model.tg --target cuda --dim B=8        # what each kernel does and costs\n"
    "  tgc run model.tg --verify --target cuda-sim --random\n"
    "\n"
    "Exit status: 0 on success, 1 for a fault in the input or the environment, 2 for wrong usage.\n";

static bool is_repeat(const Pass *pass)
{
    for (const Pass *earlier = PIPELINE; earlier < pass; earlier++)
        if (strcmp(earlier->name, pass->name) == 0)
            return true;
    return false;
}

void help_print_passes(FILE *stream)
{
    int column = 0;
    for (const Pass *pass = PIPELINE; pass->name; pass++) {
        if (is_repeat(pass))
            continue;
        if (column + (int)strlen(pass->name) >= HELP_COLUMNS) {
            fputc('\n', stream);
            column = 0;
        }
        column += fprintf(stream, "%s%s", column ? " " : "  ", pass->name);
    }
    fputc('\n', stream);
}

void help_print(FILE *stream)
{
    fputs(COMMANDS_AND_OPTIONS, stream);
    help_print_passes(stream);
    fputs(EXAMPLES, stream);
}
