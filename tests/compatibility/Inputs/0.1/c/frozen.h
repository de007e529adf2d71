/* The binary interface of release 0.1. */
typedef struct TgProgram TgProgram;
typedef struct TgModel TgModel;
typedef struct TgContext TgContext;
typedef enum {
    TG_OK,
    TG_ERROR_ARGUMENT,
    TG_ERROR_FILE,
    TG_ERROR_MEMORY,
    TG_ERROR_DEVICE,
    TG_ERROR_FAULT
} TgStatus;
typedef enum { TG_INPUT, TG_OUTPUT, TG_WEIGHT, TG_STATE } TgRole;
enum { TG_MESSAGE_BYTES = 2048, TG_MAX_NDIM = 16, TG_DL_BOOL = 6, TG_DL_FLOAT8_E4M3FN = 10, TG_BORROW = 1 };
typedef struct {
    char message[2048];
} TgError;
typedef struct {
    const char *name, *type;
    DLDataType dtype;
    int32_t ndim;
    int64_t shape[16];
} TgTensorInfo;

extern const TgProgram tg_program_model;
DLDeviceType tg_device_type(const TgProgram *);
const char *tg_entry_name(const TgProgram *, int);
int tg_entry_find(const TgProgram *, const char *);
int tg_tensor_count(const TgProgram *, int, TgRole);
TgStatus tg_tensor_info(const TgProgram *, int, TgRole, int, TgTensorInfo *, TgError *);
TgStatus tg_output_info(const TgProgram *, int, const DLTensor *, int, TgTensorInfo *, int, TgError *);
TgStatus tg_model_load(const TgProgram *, int, const char *, TgModel **, TgError *);
TgStatus tg_model_create(const TgProgram *, int, const char *const *, const DLTensor *, int, int, TgModel **,
                         TgError *);
void tg_model_free(TgModel *);
TgStatus tg_context_create(TgModel *, TgContext **, TgError *);
void tg_context_free(TgContext *);
TgStatus tg_run(TgContext *, int, const DLTensor *, int, const DLTensor *, int, void *, TgError *);
TgStatus tg_wait(TgContext *, void *, TgError *);
TgStatus tg_state_read(TgContext *, const char *, const DLTensor *, void *, TgError *);
TgStatus tg_state_write(TgContext *, const char *, const DLTensor *, void *, TgError *);
TgStatus tg_state_bind(TgContext *, const char *, const DLTensor *, TgError *);
