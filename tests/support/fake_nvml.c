/* Stands in for NVIDIA's management library, under the real Python binding. It has one card, whose processes are the
   lines of the file that FAKE_NVML names: a pid, C (compute) or G (graphics), MiB or -1 for unknown, and a load in
   percent. Without that file the card is lost. */
#include <stdio.h>
#include <stdlib.h>

enum { SUCCESS = 0, NOT_FOUND = 6, INSUFFICIENT_SIZE = 7, GPU_IS_LOST = 15, MAX_ROWS = 16 };
typedef struct { unsigned pid; char kind; long long mib; unsigned percent; } Row;
typedef struct { unsigned pid; unsigned long long memory; unsigned gpu_instance, compute_instance; } Process;
typedef struct { unsigned pid; unsigned long long time; unsigned sm, memory, encoder, decoder; } Sample;

static int read_rows(Row *rows) {
    FILE *file = fopen(getenv("FAKE_NVML"), "r");
    if (!file) return -1;
    int count = 0;
    for (Row *row = rows; count < MAX_ROWS; row++, count++)
        if (fscanf(file, "%u %c %lld %u", &row->pid, &row->kind, &row->mib, &row->percent) != 4) break;
    fclose(file);
    return count;
}

static int list(char kind, unsigned *size, Process *processes) {
    Row rows[MAX_ROWS];
    int count = read_rows(rows);
    if (count < 0) return GPU_IS_LOST;
    unsigned found = 0;
    for (int i = 0; i < count; i++) {
        if (rows[i].kind != kind) continue;
        if (found < *size) processes[found] = (Process){rows[i].pid, rows[i].mib < 0 ? -1 : rows[i].mib << 20};
        found++;
    }
    int status = found > *size ? INSUFFICIENT_SIZE : SUCCESS;
    *size = found;
    return status;
}

int nvmlInitWithFlags(unsigned flags) { return SUCCESS; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 1; return SUCCESS; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, void **card) { *card = (void *)1; return SUCCESS; }
int nvmlDeviceGetComputeRunningProcesses_v3(void *card, unsigned *size, Process *out) { return list('C', size, out); }
int nvmlDeviceGetGraphicsRunningProcesses_v3(void *card, unsigned *size, Process *out) { return list('G', size, out); }

int nvmlDeviceGetProcessUtilization(void *card, Sample *samples, unsigned *size, unsigned long long since) {
    Row rows[MAX_ROWS];
    int count = read_rows(rows);
    if (count <= 0) return NOT_FOUND;
    int is_too_small = *size < (unsigned)count;
    *size = count;
    if (is_too_small) return INSUFFICIENT_SIZE;
    for (int i = 0; i < count; i++) samples[i] = (Sample){rows[i].pid, since + 1, rows[i].percent};
    return SUCCESS;
}
