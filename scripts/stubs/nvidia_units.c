// Mesa's shim for nouveau says that every chip has one TPC, which is two compute units. This
// library is loaded ahead of it, and corrects that one answer to NOUVEAU_STUB_TPCS.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <libdrm/drm.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdlib.h>

// These are from the kernel's nouveau_drm.h.
struct getparam { uint64_t param, value; };
#define GETPARAM DRM_IOWR(DRM_COMMAND_BASE, struct getparam)
enum { GRAPH_UNITS = 13, TPC_SHIFT = 8, TPC_MASK = 0xFFFF };

int ioctl(int file, unsigned long request, ...) {
    va_list rest;
    va_start(rest, request);
    struct getparam *argument = va_arg(rest, void *);
    va_end(rest);
    int (*next)(int, unsigned long, ...) = dlsym(RTLD_NEXT, "ioctl");
    int result = next(file, request, argument);
    if (result == 0 && request == GETPARAM && argument->param == GRAPH_UNITS) {
        uint64_t others = argument->value & ~((uint64_t)TPC_MASK << TPC_SHIFT);
        argument->value = others | (strtoull(getenv("NOUVEAU_STUB_TPCS"), NULL, 10) << TPC_SHIFT);
    }
    return result;
}
