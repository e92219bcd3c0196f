/* A stand-in libcuda.so.1, with just what the probe calls, on the scene of nvml.c. It sees one GPU, and runs no PTX:
 * a launch does what the probe's kernel should.
 *
 *     cuda error 802       cuInit fails, as without Fabric Manager
 *     0.cuda error 214     making a context on that GPU fails
 *     0.cuda wrong         one word of the result is wrong
 *     0.cuda unlisted      NVML does not list the process
 *     0.cuda_uuid GPU-...  the process lands on another GPU
 *
 * Each cuInit adds a line to the file cuda-starts, beside the scene.
 */
#include "scene.h"

enum { INVALID_VALUE = 1, NO_DEVICE = 100, INVALID_CONTEXT = 201, NO_SUCH_KERNEL = 500 };

static char device[64], uuid[LINE], behaviour[LINE];
static void *context;

static int ask_device(const char *query, char *answer) {
    char key[128];
    snprintf(key, sizeof key, "%s.%s", device, query);
    return ask(key, answer);
}

int cuInit(unsigned flags) {
    const char *wanted = getenv("CUDA_VISIBLE_DEVICES");
    if (flags || !wanted) return INVALID_VALUE;
    char path[LINE];
    FILE *starts = fopen(beside_scene("cuda-starts", path), "ae");
    if (starts) fprintf(starts, "%s\n", wanted), fclose(starts);
    int status = ask("cuda", behaviour);
    if (status && status != NOT_SUPPORTED) return status;
    for (int card = 0; card < 8; card++)
        for (int slot = -1; slot < 7; slot++) {
            snprintf(device, sizeof device, slot < 0 ? "%d" : "%d.mig%d", card, slot);
            if (!ask_device("uuid", uuid) && (!strcmp(wanted, device) || !strcmp(wanted, uuid))) return SUCCESS;
        }
    return NO_DEVICE;
}

int cuGetErrorName(int code, const char **name) {
    *name = code == NO_DEVICE ? "CUDA_ERROR_NO_DEVICE" : "CUDA_ERROR_STAND_IN";
    return SUCCESS;
}

int cuDeviceGetCount(int *count) {
    *count = 1;
    return SUCCESS;
}

int cuDeviceGet(int *found, int ordinal) {
    *found = ordinal;
    return SUCCESS;
}

int cuDeviceGetUuid_v2(unsigned char *bytes, int ordinal) {
    char other[LINE], *rest = (ask_device("cuda_uuid", other) ? uuid : other) + strlen("GPU");
    for (int at = 0; at < 16; at++, rest += 2) {
        rest += *rest == '-';
        if (ordinal || sscanf(rest, "%2hhx", bytes + at) != 1) return INVALID_VALUE;
    }
    return SUCCESS;
}

int cuDevicePrimaryCtxRetain(void **made, int ordinal) {
    int status = ordinal ? INVALID_VALUE : ask_device("cuda", behaviour);
    *made = &context;
    return status == NOT_SUPPORTED ? SUCCESS : status;
}

int cuCtxSetCurrent(void *made) {
    context = made;
    return SUCCESS;
}

int cuCtxSynchronize(void) { return context == &context ? SUCCESS : INVALID_CONTEXT; }

int cuMemAlloc_v2(void **memory, size_t size) {
    char name[2 * LINE], path[3 * LINE];
    snprintf(name, sizeof name, "uses/%s.%d", uuid, getpid());
    FILE *use = strcmp(behaviour, "unlisted") ? fopen(beside_scene(name, path), "we") : NULL;
    if (use) fprintf(use, "%zu", size >> 20), fclose(use);
    *memory = malloc(size);
    return cuCtxSynchronize();
}

int cuMemsetD32_v2(unsigned *memory, unsigned value, size_t count) {
    for (size_t at = 0; at < count && at < 1 << 21; at++) memory[at] = value; /* the rest is never read */
    return SUCCESS;
}

int cuModuleLoadData(const char **module, const char *text) {
    *module = text;
    return SUCCESS;
}

int cuModuleGetFunction(const char **kernel, const char *module, const char *name) {
    return (*kernel = strstr(module, name)) ? SUCCESS : NO_SUCH_KERNEL;
}

int cuLaunchKernel(void *kernel, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x, unsigned block_y,
                   unsigned block_z, unsigned shared, void *stream, void **parameters, void **extra) {
    if (!kernel || grid_y * grid_z * block_y * block_z != 1 || shared || stream || extra) return INVALID_VALUE;
    unsigned *words = *(unsigned **)parameters[0];
    for (unsigned at = 0; at < grid_x * block_x; at++) words[at] = words[at] * at + 1;
    words[12345] ^= !strcmp(behaviour, "wrong");
    return SUCCESS;
}

int cuMemcpyDtoH_v2(void *host, const void *memory, size_t size) {
    memcpy(host, memory, size);
    return SUCCESS;
}
