"""An NVIDIA driver that can describe a GPU and do nothing else."""

import os
import subprocess

# One sm89 GPU, whose driver runs CUDA 12. It says when it is started.
DRIVER = """
#include <stdio.h>
int cuInit(unsigned flags) { return puts("cuInit"), 0; }
int cuDriverGetVersion(int* version) { return *version = 12090, 0; }
int cuDeviceGetCount(int* count) { return *count = 1, 0; }
int cuDeviceGet(int* device, int index) { return *device = index, 0; }
int cuDeviceGetName(char* name, int size, int device) { return snprintf(name, size, "Stub"), 0; }
int cuDeviceGetAttribute(int* value, int attribute, int device) { return *value = attribute == 75 ? 8 : 9, 0; }
"""


def run_with_stub_driver(folder, *command, check=False, **variables):
    compiler = "cc", "-shared", "-fPIC", "-xc", "-", "-o", folder / "libcuda.so.1"
    subprocess.run(compiler, input=DRIVER, text=True, check=True)
    environment = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
    environment |= {"LD_LIBRARY_PATH": str(folder), **variables}
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=check)
