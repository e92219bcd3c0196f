/* A stand-in libnvidia-ml.so.1. Each call reads its answer afresh from the file that $NVML_SCENE names.
 *
 * A line of that file is a key, a space and an answer:
 *
 *     init ok
 *     count 2
 *     0.handle ok
 *     0.name Stand-in 24GB
 *     0.uuid GPU-0
 *     0.memory 24576 300 400      total and allocated MiB, and what the driver reserves
 *     0.numa 1                    the GPU is this NUMA node
 *     0.load 40
 *     0.compute 4242:512 77:-1    pid:MiB, where -1 is "no figure"
 *     0.graphics
 *     0.minor 3                   the N of /dev/nvidiaN
 *     0.cores 12                  a mask of the near cores
 *     0.level.1 30                of the common PCIe ancestor with GPU 1
 *     0.nvlink.1 0                the P2P status, where 0 is a link
 *     0.mps 4243:512              the clients of an MPS server
 *     0.mode 3                    the compute mode
 *     0.recovery 1                the recovery action
 *     0.remapping 1               whether a row remapping has failed
 *     0.fabric 3 0                its state and its status
 *     0.xids 13 79                all so far; a process gets those that are added after it registered
 *     0.mig 1                     MIG mode. The instance in slot 2 then answers to 0.mig2.handle, 0.mig2.uuid, ...
 *     0.mig2.ids 9 0              its GPU instance and compute instance
 *     0.mig2.size 1 1 9728        their slices, and MiB
 *     opens all                   a process opens every card as it starts, and not only those whose handles it takes
 *
 * Any answer may instead be "error N", "hang" (for good) or "stall" (until the answer changes).
 * A query with no line is not supported.
 *
 * Beside the scene, a process that has card N open holds the file nvidiaN. A file uses/UUID.PID, with a number of MiB,
 * lists that process on that GPU for as long as it lives.
 */
#include <fcntl.h>
#include <glob.h>
#include <signal.h>

#include "scene.h"

enum { UNINITIALIZED = 1, INVALID_ARGUMENT = 2, NOT_FOUND = 6, INSUFFICIENT_SIZE = 7, TIMEOUT = 10, WRONG_VERSION = 25 };
enum { MIB_SHIFT = 20, NVLINK_CAPABILITY = 2, NO_ATTACH = 2, XID_EVENT = 8, RECOVERY_FIELD = 230, FABRIC_V2 = 0x02000024 };
enum { MEMORY_V2 = 0x02000028, MOST_CARDS = 64, SLOTS = 7, SLOT_SHIFT = 8 };

typedef void *Device; /* its card's index plus one, and above that an instance's slot plus one */
typedef struct { unsigned long long total, free, used; } Memory;
typedef struct { unsigned version; unsigned long long total, reserved, free, used; } Memory2;
typedef struct { unsigned gpu, memory; } Utilization;
typedef struct { unsigned pid; unsigned long long used; unsigned gpu_instance, compute_instance; } Process;
typedef struct { unsigned id, scope; long long time, latency; int type, status; unsigned long long value; } Field;
typedef struct { unsigned version; char cluster[16]; int status; unsigned clique; unsigned char state; unsigned mask; } Fabric;
typedef struct { Device device; unsigned long long type, data; unsigned gpu_instance, compute_instance; } Event;
typedef struct { unsigned engines[6], gpu_slices, compute_slices; unsigned long long memory_mb; } Attributes;
typedef struct { int is_registered[MOST_CARDS], delivered[MOST_CARDS]; } EventSet;

static int initialised, nodes[MOST_CARDS];

static unsigned card_of(Device device) { return ((uintptr_t)device & ((1 << SLOT_SHIFT) - 1)) - 1; }

static Device handle_of(unsigned card) { return (Device)((uintptr_t)card + 1); }

static void open_node(unsigned card) {
    char name[32], path[LINE];
    snprintf(name, sizeof name, "nvidia%u", card);
    if (card < MOST_CARDS && nodes[card] <= 0) nodes[card] = open(beside_scene(name, path), O_RDONLY | O_CLOEXEC);
}

static int ask_device(Device device, const char *query, char *answer) {
    if (!initialised) return UNINITIALIZED;
    char key[64];
    unsigned slot = (uintptr_t)device >> SLOT_SHIFT;
    if (slot) snprintf(key, sizeof key, "%u.mig%u.%s", card_of(device), slot - 1, query);
    else snprintf(key, sizeof key, "%u.%s", card_of(device), query);
    return ask(key, answer);
}

static void add_users(Device device, char *answer) {
    char uuid[LINE], name[2 * LINE], pattern[3 * LINE];
    glob_t files;
    if (ask_device(device, "uuid", uuid)) return;
    snprintf(name, sizeof name, "uses/%s.*", uuid);
    if (glob(beside_scene(name, pattern), 0, NULL, &files)) return;
    for (size_t at = 0; at < files.gl_pathc; at++) {
        int pid = atoi(strrchr(files.gl_pathv[at], '.') + 1), mib;
        FILE *file = fopen(files.gl_pathv[at], "re");
        if (file && fscanf(file, "%d", &mib) == 1 && !kill(pid, 0)) sprintf(answer + strlen(answer), " %d:%d", pid, mib);
        if (file) fclose(file);
    }
    globfree(&files);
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
    if (!strcmp(query, "compute")) add_users(device, answer);
    unsigned room = processes ? *count : 0, found = 0, pid;
    long long mib;
    for (char *rest = answer; sscanf(rest, "%u:%lld%n", &pid, &mib, &consumed) == 2; rest += consumed, found++)
        if (found < room)
            processes[found] = (Process){pid, mib < 0 ? ~0ULL : (unsigned long long)mib << MIB_SHIFT, ~0U, ~0U};
    *count = found;
    return found > room ? INSUFFICIENT_SIZE : SUCCESS;
}

int nvmlInitWithFlags(unsigned flags) {
    char answer[LINE];
    int status = ask("init", answer);
    initialised += !status;
    if (!status && !(flags & NO_ATTACH) && !ask("opens", answer))
        for (unsigned card = 0; card < MOST_CARDS; card++) open_node(card);
    return status;
}

int nvmlInit_v2(void) { return nvmlInitWithFlags(0); }

int nvmlShutdown(void) {
    if (!initialised) return UNINITIALIZED;
    if (--initialised) return SUCCESS;
    for (int card = 0; card < MOST_CARDS; card++) {
        if (nodes[card] > 0) close(nodes[card]);
        nodes[card] = 0;
    }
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
    *device = handle_of(index);
    int status = ask_device(*device, "handle", answer);
    if (!status) open_node(index);
    return status == NOT_SUPPORTED ? INVALID_ARGUMENT : status;
}

int nvmlDeviceGetName(Device device, char *name, unsigned size) { return text(device, "name", name, size); }

int nvmlDeviceGetUUID(Device device, char *uuid, unsigned size) { return text(device, "uuid", uuid, size); }

static int memory_of(Device device, Memory2 *memory) {
    char answer[LINE];
    unsigned long long total, used, reserved = 0;
    int status = ask_device(device, "memory", answer);
    if (status) return status;
    if (sscanf(answer, "%llu %llu %llu", &total, &used, &reserved) < 2) return UNKNOWN;
    total <<= MIB_SHIFT, used <<= MIB_SHIFT, reserved <<= MIB_SHIFT;
    *memory = (Memory2){MEMORY_V2, total, reserved, total - reserved - used, used};
    return SUCCESS;
}

int nvmlDeviceGetMemoryInfo_v2(Device device, Memory2 *memory) {
    return memory->version == MEMORY_V2 ? memory_of(device, memory) : WRONG_VERSION;
}

/* This version counts what is reserved as used. */
int nvmlDeviceGetMemoryInfo(Device device, Memory *memory) {
    Memory2 parts;
    int status = memory_of(device, &parts);
    if (!status) *memory = (Memory){parts.total, parts.free, parts.reserved + parts.used};
    return status;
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

int nvmlDeviceGetGraphicsRunningProcesses_v2(Device device, unsigned *count, Process *processes) {
    return list(device, "graphics", count, processes);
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
    snprintf(query, sizeof query, "%s.%u", what, card_of(other));
    return number(device, query, value);
}

int nvmlDeviceGetMinorNumber(Device device, unsigned *minor) { return number(device, "minor", minor); }

int nvmlDeviceGetNumaNodeId(Device device, unsigned *node) { return number(device, "numa", node); }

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

int nvmlSystemGetDriverVersion(char *version, unsigned size) {
    snprintf(version, size, "0.0 (stand-in)");
    return SUCCESS;
}

int nvmlDeviceGetMPSComputeRunningProcesses_v3(Device device, unsigned *count, Process *processes) {
    return list(device, "mps", count, processes);
}

int nvmlDeviceGetComputeMode(Device device, unsigned *mode) { return number(device, "mode", mode); }

int nvmlDeviceGetFieldValues(Device device, int count, Field *fields) {
    for (Field *field = fields; field < fields + count; field++) {
        unsigned value = 0;
        field->status = field->id == RECOVERY_FIELD ? number(device, "recovery", &value) : NOT_SUPPORTED;
        field->type = 1, field->value = field->status ? ~0ULL : value;
    }
    return SUCCESS;
}

int nvmlDeviceGetRemappedRows(Device device, unsigned *corrected, unsigned *others, unsigned *pending, unsigned *failed) {
    *corrected = *others = *pending = 1;
    return number(device, "remapping", failed);
}

int nvmlDeviceGetGpuFabricInfoV(Device device, Fabric *fabric) {
    char answer[LINE];
    int status = fabric->version == FABRIC_V2 ? ask_device(device, "fabric", answer) : WRONG_VERSION;
    if (!status) sscanf(answer, "%hhu %d", &fabric->state, &fabric->status);
    return status;
}

/* Returns how many there are, and the one at this position. */
static int xids_of(unsigned card, int position, unsigned long long *xid) {
    char answer[LINE];
    int count = 0, consumed;
    unsigned long long value;
    if (ask_device(handle_of(card), "xids", answer)) return 0;
    for (char *rest = answer; sscanf(rest, "%llu%n", &value, &consumed) == 1; rest += consumed)
        if (count++ == position) *xid = value;
    return count;
}

int nvmlEventSetCreate(EventSet **set) { return (*set = calloc(1, sizeof **set)) ? SUCCESS : UNKNOWN; }

int nvmlEventSetFree(EventSet *set) {
    free(set);
    return SUCCESS;
}

int nvmlDeviceGetSupportedEventTypes(Device device, unsigned long long *types) {
    (void)device;
    *types = 0xff;
    return SUCCESS;
}

int nvmlDeviceRegisterEvents(Device device, unsigned long long types, EventSet *set) {
    set->is_registered[card_of(device)] = types & XID_EVENT;
    set->delivered[card_of(device)] = xids_of(card_of(device), -1, NULL);
    return SUCCESS;
}

int nvmlEventSetWait_v2(EventSet *set, Event *event, unsigned milliseconds) {
    for (unsigned card = 0; card < MOST_CARDS; card++) {
        *event = (Event){handle_of(card), XID_EVENT, 0, ~0U, ~0U};
        if (set->is_registered[card] && xids_of(card, set->delivered[card], &event->data) > set->delivered[card]) {
            set->delivered[card]++;
            return SUCCESS;
        }
    }
    if (milliseconds) usleep(1000 * milliseconds);
    return TIMEOUT;
}

int nvmlDeviceGetMigMode(Device device, unsigned *present, unsigned *pending) {
    int status = number(device, "mig", present);
    if (!status) *pending = *present;
    return status;
}

int nvmlDeviceGetMaxMigDeviceCount(Device device, unsigned *count) {
    (void)device;
    *count = SLOTS;
    return SUCCESS;
}

int nvmlDeviceGetMigDeviceHandleByIndex(Device device, unsigned slot, Device *instance) {
    char answer[LINE];
    *instance = (Device)((uintptr_t)device | (uintptr_t)(slot + 1) << SLOT_SHIFT);
    int status = ask_device(*instance, "handle", answer);
    return status == NOT_SUPPORTED ? NOT_FOUND : status;
}

int nvmlDeviceGetGpuInstanceId(Device device, unsigned *id) { return number(device, "ids", id); }

int nvmlDeviceGetComputeInstanceId(Device device, unsigned *id) {
    char answer[LINE];
    int status = ask_device(device, "ids", answer);
    if (!status) sscanf(answer, "%*u %u", id);
    return status;
}

int nvmlDeviceGetAttributes_v2(Device device, Attributes *size) {
    char answer[LINE];
    int status = ask_device(device, "size", answer);
    if (!status) sscanf(answer, "%u %u %llu", &size->gpu_slices, &size->compute_slices, &size->memory_mb);
    return status;
}
