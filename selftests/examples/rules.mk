# SPDX-License-Identifier: MIT

$(O)/examples/tvm_kernel: $(O)/lib/libberth-tvm.so
$(O)/examples/tvm_kernel: private USE_SHARED += -lberth-tvm

# It includes the module's header by the name under which that is installed.
$(O)/obj/selftests/examples/ioctl.o lint: LANGUAGE += -Iinclude/uapi
