/* A stand-in for NVML, set through the environment:
 *   NVML_GPUS   how many GPUs there are
 *   NVML_MIG    the MIG mode of the last one; unset, none supports MIG
 *   NVML_MIXED  1 if each GPU is of another model
 *   NVML_FAIL   the name of a call that fails, with NVML_STATUS
 * GPU i has the UUID GPU-ab<i>00000-..., and 1000 * (i + 1) bytes free. Its PCI bus is NVML_GPUS - i,
 * which is the reverse of simgpu's order. Calls outside init and shutdown fail, as NVML's do. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { UNINITIALIZED = 1, INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3, INSUFFICIENT_SIZE = 7 };
int users = 0;

static int number(const char *name) { return getenv(name) ? atoi(getenv(name)) : 0; }
static int fails(const char *call) { return getenv("NVML_FAIL") && !strcmp(getenv("NVML_FAIL"), call); }

#define MAY_FAIL if (fails(__func__)) return number("NVML_STATUS")
#define BEGIN MAY_FAIL; if (!users) return UNINITIALIZED
/* Handles do not fit in 32 bits, so that a truncated one is noticed. */
#define BASE ((uintptr_t)1 << 40)
#define INDEX(handle) ((uintptr_t)(handle) - BASE)

int nvmlInit_v2(void) { MAY_FAIL; users++; return 0; }
int nvmlShutdown(void) { BEGIN; users--; return 0; }
int nvmlDeviceGetCount_v2(unsigned *count) { BEGIN; *count = number("NVML_GPUS"); return 0; }
int nvmlSystemGetCudaDriverVersion(int *version) { BEGIN; *version = 13000; return 0; }
int nvmlSystemGetCudaDriverVersion_v2(int *version) { BEGIN; *version = 13000; return 0; }

int nvmlSystemGetDriverVersion(char *text, unsigned size) {
    BEGIN;
    snprintf(text, size, "580.1");
    return 0;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, void **handle) {
    BEGIN;
    if (index >= (unsigned)number("NVML_GPUS")) return INVALID_ARGUMENT;
    *handle = (void *)(BASE + index);
    return 0;
}

int nvmlDeviceGetHandleByPciBusId_v2(const char *address, void **handle) {
    unsigned bus;
    BEGIN;
    if (sscanf(address, "%*x:%x", &bus) != 1) return INVALID_ARGUMENT;
    return nvmlDeviceGetHandleByIndex_v2(number("NVML_GPUS") - bus, handle);
}

struct pci { char short_text[16]; unsigned domain, bus, device, model, subsystem; char text[32]; };

int nvmlDeviceGetPciInfo_v3(void *handle, struct pci *pci) {
    BEGIN;
    memset(pci, 0, sizeof *pci);
    pci->bus = number("NVML_GPUS") - INDEX(handle);
    pci->model = 0x233010de + (number("NVML_MIXED") ? INDEX(handle) << 16 : 0);
    return 0;
}

int nvmlDeviceGetMemoryInfo(void *handle, unsigned long long *total_free_used) {
    BEGIN;
    total_free_used[0] = 80ULL << 30;
    total_free_used[1] = 1000 * (INDEX(handle) + 1);
    total_free_used[2] = total_free_used[0] - total_free_used[1];
    return 0;
}

int nvmlDeviceGetUUID(void *handle, char *text, unsigned size) {
    BEGIN;
    if (INDEX(handle) >= (unsigned)number("NVML_GPUS")) return INVALID_ARGUMENT;
    if (size < 41) return INSUFFICIENT_SIZE;
    sprintf(text, "GPU-ab%d00000-0000-0000-0000-000000000000", (int)INDEX(handle));
    return 0;
}

int nvmlDeviceGetMigMode(void *handle, unsigned *current, unsigned *pending) {
    BEGIN;
    if (!getenv("NVML_MIG")) return NOT_SUPPORTED;
    *current = *pending = INDEX(handle) + 1 == (unsigned)number("NVML_GPUS") && number("NVML_MIG");
    return 0;
}
