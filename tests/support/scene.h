/* Reading the scene that the stand-ins for NVML and CUDA play. nvml.c describes it. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { SUCCESS = 0, NOT_SUPPORTED = 3, UNKNOWN = 999, LINE = 4096 };

static const char *scene_path(void) {
    const char *path = getenv("NVML_SCENE");
    return path ? path : "/etc/nvml-scene"; /* the guest has one for the whole machine */
}

static const char *beside_scene(const char *name, char *path) {
    strcpy(path, scene_path());
    strcpy(strrchr(path, '/') + 1, name);
    return path;
}

static int look_up(const char *key, char *answer) {
    FILE *scene = fopen(scene_path(), "re");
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
