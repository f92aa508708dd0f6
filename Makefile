# SPDX-License-Identifier: MIT
# Every output goes under $(O). The targets are listed in docs/internals/development.md.

O ?= build
CFLAGS ?= -O2 -g
SILENT := $(findstring s,$(firstword -$(MAKEFLAGS)))
MAKEFLAGS += --no-builtin-rules --no-print-directory

VERSION := $(shell sed -nE 's/^.define BERTH_VERSION_(MAJOR|MINOR|PATCH) //p' include/berth/core.h | paste -sd .)
SOVERSION := 0
SONAME := libberth.so.$(SOVERSION)
WARNINGS := -Wall -Wextra -Wshadow -Wstrict-prototypes -Wmissing-prototypes -Wundef -Wvla
LANGUAGE := -std=gnu11 -D_GNU_SOURCE -Iinclude
# EXTRA is for the builds that checks make: sanitizers and -Werror.
COMPILE = $(CC) $(LANGUAGE) $(WARNINGS) -MMD -MP -pthread $(CPPFLAGS) $(CFLAGS) $(EXTRA)
LINK = $(CC) -pthread $(CFLAGS) $(EXTRA) $(LDFLAGS)
LIB_LIBS := -lsodium -lexpat -lsqlite3 -luring -ldl
USE_SHARED = -L$(O)/lib -lberth -Wl,-rpath,'$$ORIGIN/../lib'
JOBS := $(if $(findstring -j,$(MAKEFLAGS)),,-j$(shell nproc))

ifeq ($(V)$(SILENT),)
say = @printf '  %-5s %s\n' $1 $@; mkdir -p $(@D);
else ifeq ($(V),)
say = @mkdir -p $(@D);
else
say = mkdir -p $(@D);
endif

TVM_SOURCES := $(sort $(wildcard lib/compat/*.c))
BINDING_SOURCES := $(sort $(wildcard lib/python/binding/*.c))
LIB_SOURCES := $(filter-out $(TVM_SOURCES) $(BINDING_SOURCES),$(sort $(wildcard lib/*/*.c lib/*/*/*.c lib/*/*/*/*.c lib/*/*/*/*/*.c)))
TOOL_SOURCES := $(sort $(wildcard tools/*.c tools/*/*.c))
LIB_OBJECTS := $(LIB_SOURCES:%.c=$(O)/obj/%.o)
TVM_OBJECTS := $(TVM_SOURCES:%.c=$(O)/obj/%.o)
TOOL_OBJECTS := $(TOOL_SOURCES:%.c=$(O)/obj/%.o)

.PHONY: all module deps deps-test run clean
.DELETE_ON_ERROR:
.SECONDARY:

all: $(O)/bin/berth $(O)/lib/libberth.so $(O)/lib/libberth.a $(O)/lib/libberth-tvm.so

include lib/gpu/kernel/rules.mk

# "make -j deps run" must install before it builds.
ifneq ($(filter deps deps-test,$(MAKECMDGOALS)),)
.NOTPARALLEL:
endif

$(O)/obj/lib/%.o: lib/%.c Makefile
	$(call say,CC) $(COMPILE) -fPIC -fvisibility=hidden -fno-semantic-interposition -c $< -o $@

# A task may throw, and its launch must then still wait for the others.
$(O)/obj/lib/pool/launch.o $(O)/obj/lib/compat/tvm.o: COMPILE += -fexceptions

$(O)/obj/tools/%.o: tools/%.c Makefile
	$(call say,CC) $(COMPILE) -c $< -o $@

$(O)/lib/libberth.a: $(LIB_OBJECTS)
	$(call say,AR) rm -f $@; $(AR) rcs $@ $^

# It stays loaded, since its threads and fork handlers may outlive a dlclose().
$(O)/lib/$(SONAME): $(LIB_OBJECTS) lib/libberth.map
	$(call say,LD) $(LINK) -shared -Wl,-soname,$(SONAME),--version-script,lib/libberth.map \
		-Wl,--no-undefined-version,-z,nodelete,-Bsymbolic-functions $(LIB_OBJECTS) $(LIB_LIBS) -o $@

$(O)/lib/libberth.so $(O)/lib/libberth-tvm.so: %: %.$(SOVERSION)
	@ln -sf $(<F) $@

# These two are linked again for "make install", with another RUNPATH or none.
LINK_TVM = $(LINK) -shared -Wl,-soname,libberth-tvm.so.$(SOVERSION),-z,nodelete $(TVM_OBJECTS) $(O)/lib/libberth.so -ldl
LINK_TOOL = $(LINK) $(TOOL_OBJECTS) $(O)/lib/libberth.so -ljansson -lm -ldl

$(O)/lib/libberth-tvm.so.$(SOVERSION): $(TVM_OBJECTS) $(O)/lib/libberth.so
	$(call say,LD) $(LINK_TVM) -Wl,-rpath,'$$ORIGIN' -o $@

$(O)/bin/berth: $(TOOL_OBJECTS) $(O)/lib/libberth.so
	$(call say,LD) $(LINK_TOOL) -Wl,-rpath,'$$ORIGIN/../lib' -o $@

# kbuild writes beside its sources, so it is given a folder of links to them.
KDIR ?= /lib/modules/$(shell uname -r)/build
MODULE_DIR ?= $(O)/module

module:
	@test -f $(KDIR)/Makefile || { echo "$(KDIR) has no kernel headers; install them, or set KDIR" >&2; exit 2; }
	@mkdir -p $(MODULE_DIR)/kmod
	@ln -sfn $(abspath Kbuild include) $(MODULE_DIR)
	@ln -sf $(abspath $(wildcard kmod/*.[ch])) $(MODULE_DIR)/kmod
	@env -u MAKEFLAGS -u O -u CFLAGS make -s $(JOBS) -C $(KDIR) M=$(abspath $(MODULE_DIR)) $(KFLAGS) modules

deps:
	@.ci/deps.sh build

deps-test:
	@.ci/deps.sh test
	@.ci/venv.sh $(VENV)

run:
	@$(MAKE) $(JOBS) all $(O)/examples/moe
	@echo; $(O)/bin/berth topo
	@echo; $(O)/bin/berth run -n 2 -- $(O)/bin/berth bench sendrecv
	@echo; $(O)/bin/berth run -n 2 -- $(O)/bin/berth bench allreduce
	@echo; $(O)/bin/berth run -n 2 -- $(O)/examples/moe

clean:
	rm -rf $(O)

include lib/python/rules.mk
include tools/install.mk
include selftests/rules.mk
-include $(shell find $(O)/obj -name '*.d' 2>/dev/null)
