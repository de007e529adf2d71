/* Compiles a .cu file to PTX. The file is included in another, which has the C++ compiler itself find the
 * kernel and describe its parameters, in two variables whose initializers can be read off the PTX. */
#include <stdlib.h>
#include <string.h>

#include "backend/handwritten/handwritten.h"
#include "backend/toolkit.h"

_Static_assert(C_SIGNED == 1 && C_OTHER == 7 && BY_CONST_POINTER == 3,
               "DESCRIBER numbers them as the enums do");

/* Three bytes a parameter, none of them 0: its Passing, its CKind, and the bytes of a number. */
static const char DESCRIBER[] =
    "#include <type_traits>\n"
    "struct __half;\n"
    "struct __nv_bfloat16;\n"
    "namespace tgc_ {\n"
    "using namespace std;\n"
    "template <class T> constexpr char kind =\n"
    "    is_same_v<T, bool> ? 3 : is_floating_point_v<T> ? 4 : is_signed_v<T> || is_enum_v<T> ? 1 :\n"
    "    is_unsigned_v<T> ? 2 : is_same_v<T, __half> ? 5 : is_same_v<T, __nv_bfloat16> ? 6 : 7;\n"
    "template <class T> constexpr char bytes = sizeof(conditional_t<(kind<T> < 5), T, short>);\n"
    "struct Type { char passing, kind, bytes; };\n"
    "template <class T> constexpr Type type = {1, kind<T>, bytes<T>};\n"
    "template <class T> constexpr Type type<T *> =\n"
    "    {is_const_v<T> ? 3 : 2, kind<remove_cv_t<T>>, bytes<remove_cv_t<T>>};\n"
    "template <int N> struct Types { Type at[N]; };\n"
    "template <class... T> __host__ __device__ constexpr Types<sizeof...(T) + 1> describe(void (*)(T...))\n"
    "{ return {{type<T>..., {1, 1, 1}}}; }\n"
    "}\n";

/* Gives the text after the variable's `=`, and blanks its line. */
static const char *take_initializer(Context *ctx, char *ptx, const char *variable)
{
    char *start = strstr(ptx, variable);
    const char *value = start ? strchr(start, '=') : NULL;
    if (!value)
        fail(ctx, "the PTX that nvcc made does not describe the kernel");
    value += strspn(value, "= {");
    const char *copy = arena_string(&ctx->arena, value, strcspn(value, "};"));
    while (start > ptx && start[-1] != '\n')
        start--;
    memset(start, ' ', strcspn(start, "\n"));
    return copy;
}

PtxEntry nvcc_compile(Context *ctx, const BackendOptions *options, const char *file, const char *name)
{
    const char *ending =
        arena_printf(&ctx->arena,
                     "%sextern \"C\" {\n#line 1 \"the kernel's name\"\n"
                     "__device__ auto tgc_entry_ = &%s;\n"
                     "__device__ auto tgc_types_ = tgc_::describe(decltype(tgc_entry_){});\n}\n",
                     DESCRIBER, name);
    Bytes made;
    const char *error = toolkit_compile(&ctx->arena, options, "-ptx", file, ending, &made);
    if (error)
        fail(ctx, "cannot compile the kernel '%s': %s", name, error);
    char *ptx = arena_copy(&ctx->arena, made.data, made.size + 1);
    const char *symbol = take_initializer(ctx, ptx, " tgc_entry_ ");
    const char *types = take_initializer(ctx, ptx, " tgc_types_[");
    if (!strstr(ptx, arena_printf(&ctx->arena, ".entry %s(", symbol)))
        fail(ctx, "'%s' of '%s' is not a __global__ function", name, file);
    PtxEntry entry = ptx_find_entry(ctx, ptx, symbol, file);
    VEC_EACH (parameter, entry.parameters) {
        int fields[3];
        for (int i = 0; i < COUNT_OF(fields); i++) {
            char *end;
            fields[i] = (int)strtol(types, &end, 10);
            types = end + (*end == ',');
        }
        *parameter = (CType){(Passing)fields[0], (CKind)fields[1], fields[2]};
    }
    return entry;
}
