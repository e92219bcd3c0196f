/* A stand-in libnvidia-ml.so.1. Each call reads its answer afresh from the file that $NVML_SCENE names.
 *
 * A line of that file is a key, a space and an answer:
 *
 *     init ok
 *     count 2
 *     0.handle ok
 *     0.name Stand-in 24GB
 *     0.uuid GPU-0
 *     0.memory 24576 300          total and used MiB
 *     0.load 40
 *     0.compute 4242:512 77:-1    pid:MiB, where -1 is "no figure"
 *     0.graphics
 *     0.minor 3                   the N of /dev/nvidiaN
 *     0.cores 12                  a mask of the near cores
 *     0.level.1 30                of the common PCIe ancestor with GPU 1
 *     0.nvlink.1 0                the P2P status, where 0 is a link
 *
 * Any answer may instead be "error N", "hang" (for good) or "stall" (until the answer changes).
 * A query with no line is not supported.
 */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { SUCCESS = 0, UNINITIALIZED = 1, INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3, INSUFFICIENT_SIZE = 7, UNKNOWN = 999 };
enum { LINE = 4096, MIB_SHIFT = 20, NVLINK_CAPABILITY = 2 };

typedef void *Device; /* its index plus one */
typedef struct { unsigned long long total, free, used; } Memory;
typedef struct { unsigned gpu, memory; } Utilization;
typedef struct { unsigned pid; unsigned long long used; unsigned gpu_instance, compute_instance; } Process;

static int initialised;

static int look_up(const char *key, char *answer) {
    const char *path = getenv("NVML_SCENE");
    FILE *scene = fopen(path ? path : "/etc/nvml-scene", "re"); /* the guest has one for the whole machine */
    if (!scene) return UNKNOWN;
    char line[LINE];
    size_t length = strlen(key);
    int status = NOT_SUPPORTED;
    while (status && fgets(line, sizeof line, scene)) {
        line[strcspn(line, "\n")] = '\0';
        if (!strncmp(line, key, length) && (line[length] == ' ' || !line[length])) {
            strcpy(answer, line + length + (line[length] == ' '));
            status = SUCCESS;
        }
    }
    fclose(scene);
    return status;
}

static int ask(const char *key, char *answer) {
    int status;
    while (!(status = look_up(key, answer)) && !strcmp(answer, "stall")) usleep(5000);
    if (status) return status;
    while (!strcmp(answer, "hang")) pause();
    return sscanf(answer, "error %d", &status) == 1 ? status : SUCCESS;
}

static int ask_device(Device device, const char *query, char *answer) {
    if (!initialised) return UNINITIALIZED;
    char key[64];
    snprintf(key, sizeof key, "%u.%s", (unsigned)((uintptr_t)device - 1), query);
    return ask(key, answer);
}

static int text(Device device, const char *query, char *buffer, unsigned size) {
    char answer[LINE];
    int status = ask_device(device, query, answer);
    if (status) return status;
    if (strlen(answer) >= size) return INSUFFICIENT_SIZE;
    strcpy(buffer, answer);
    return SUCCESS;
}

/* As in NVML, `count` brings the room in `processes` and takes back the number that there are. */
static int list(Device device, const char *query, unsigned *count, Process *processes) {
    char answer[LINE];
    int status = ask_device(device, query, answer), consumed;
    if (status) return status;
    unsigned room = processes ? *count : 0, found = 0, pid;
    long long mib;
    for (char *rest = answer; sscanf(rest, "%u:%lld%n", &pid, &mib, &consumed) == 2; rest += consumed, found++)
        if (found < room)
            processes[found] = (Process){pid, mib < 0 ? ~0ULL : (unsigned long long)mib << MIB_SHIFT, ~0U, ~0U};
    *count = found;
    return found > room ? INSUFFICIENT_SIZE : SUCCESS;
}

int nvmlInit_v2(void) {
    char answer[LINE];
    int status = ask("init", answer);
    initialised += !status;
    return status;
}

int nvmlInitWithFlags(unsigned flags) {
    (void)flags;
    return nvmlInit_v2();
}

int nvmlShutdown(void) {
    if (!initialised) return UNINITIALIZED;
    initialised--;
    return SUCCESS;
}

const char *nvmlErrorString(int status) { return status ? "Stand-in error" : "Success"; }

int nvmlDeviceGetCount_v2(unsigned *count) {
    char answer[LINE];
    int status = initialised ? ask("count", answer) : UNINITIALIZED;
    if (!status) *count = (unsigned)atoi(answer);
    return status;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, Device *device) {
    char answer[LINE];
    *device = (Device)((uintptr_t)index + 1);
    int status = ask_device(*device, "handle", answer);
    return status == NOT_SUPPORTED ? INVALID_ARGUMENT : status;
}

int nvmlDeviceGetName(Device device, char *name, unsigned size) { return text(device, "name", name, size); }

int nvmlDeviceGetUUID(Device device, char *uuid, unsigned size) { return text(device, "uuid", uuid, size); }

int nvmlDeviceGetMemoryInfo(Device device, Memory *memory) {
    char answer[LINE];
    unsigned long long total, used;
    int status = ask_device(device, "memory", answer);
    if (status) return status;
    if (sscanf(answer, "%llu %llu", &total, &used) != 2) return UNKNOWN;
    *memory = (Memory){total << MIB_SHIFT, (total - used) << MIB_SHIFT, used << MIB_SHIFT};
    return SUCCESS;
}

int nvmlDeviceGetUtilizationRates(Device device, Utilization *utilization) {
    char answer[LINE];
    int status = ask_device(device, "load", answer);
    if (!status) *utilization = (Utilization){(unsigned)atoi(answer), 0};
    return status;
}

int nvmlDeviceGetComputeRunningProcesses_v2(Device device, unsigned *count, Process *processes) {
    return list(device, "compute", count, processes);
}

int nvmlDeviceGetComputeRunningProcesses_v3(Device device, unsigned *count, Process *processes) {
    return list(device, "compute", count, processes);
}

int nvmlDeviceGetGraphicsRunningProcesses_v3(Device device, unsigned *count, Process *processes) {
    return list(device, "graphics", count, processes);
}

static int number(Device device, const char *query, unsigned *value) {
    char answer[LINE];
    int status = ask_device(device, query, answer);
    if (!status) *value = (unsigned)atoi(answer);
    return status;
}

static int number_of_pair(Device device, Device other, const char *what, unsigned *value) {
    char query[32];
    snprintf(query, sizeof query, "%s.%u", what, (unsigned)((uintptr_t)other - 1));
    return number(device, query, value);
}

int nvmlDeviceGetMinorNumber(Device device, unsigned *minor) { return number(device, "minor", minor); }

int nvmlDeviceGetCpuAffinity(Device device, unsigned words, unsigned long *masks) {
    char answer[LINE];
    int status = ask_device(device, "cores", answer);
    if (!status && words) masks[0] = strtoul(answer, NULL, 10);
    return status;
}

int nvmlDeviceGetTopologyCommonAncestor(Device device, Device other, unsigned *level) {
    return number_of_pair(device, other, "level", level);
}

int nvmlDeviceGetP2PStatus(Device device, Device other, int capability, unsigned *status) {
    return capability == NVLINK_CAPABILITY ? number_of_pair(device, other, "nvlink", status) : NOT_SUPPORTED;
}
