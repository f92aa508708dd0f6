# SPDX-License-Identifier: MIT
# The Python package. See docs/internals/development.md.

# The virtual environment that has torch and the test tools. berth is never installed in it.
VENV ?= build/venv
# The interpreter whose headers the extension module is compiled with.
PYTHON ?= $(firstword $(wildcard $(VENV)/bin/python) python3)
# Runs VENV's Python with the package of "make python", and with the tool on the path.
RUN_PYTHON = env PYTHONPATH=$(abspath $(O))/python PATH="$(abspath $(O)/bin):$(abspath $(VENV)/bin):$$PATH" \
	$(abspath $(VENV))/bin/python

.PHONY: python wheel-files wheel

PYTHON_INCLUDE = $(shell '$(PYTHON)' -c 'import sysconfig; print(sysconfig.get_path("include"))')
BINDING_OBJECTS := $(patsubst %.c,$(O)/obj/%.o,$(BINDING_SOURCES))
LINK_BINDING = $(LINK) -shared $(BINDING_OBJECTS) $(O)/lib/libberth.so
DIST_INFO := $(O)/python/libberth.dist-info

$(O)/obj/lib/python/%.o: lib/python/%.c Makefile
	$(call say,CC) $(COMPILE) -isystem '$(PYTHON_INCLUDE)' -Wno-unused-parameter -fPIC -fvisibility=hidden -c $< -o $@

$(O)/python/berth/_core.abi3.so: $(BINDING_OBJECTS) $(O)/lib/libberth.so
	$(call say,LD) $(LINK_BINDING) -Wl,-rpath,'$$ORIGIN/../../lib' -o $@

$(DIST_INFO)/METADATA: include/berth/core.h
	$(call say,GEN) printf 'Metadata-Version: 2.1\nName: libberth\nVersion: $(VERSION)\n' >$@

$(DIST_INFO)/entry_points.txt: pyproject.toml
	$(call say,GEN) sed -n '/^\[project\.entry-points\./,/^$$/ { s/project\.entry-points\.//; s/"//g; p }' $< >$@

$(DIST_INFO)/RECORD:
	$(call say,GEN) echo ../bin/berth,, >$@

# The package's files are links to their sources, so an edit needs no build. A new file does.
python: $(O)/bin/berth $(O)/python/berth/_core.abi3.so $(addprefix $(DIST_INFO)/,METADATA RECORD entry_points.txt)
	@find $(O)/python -xtype l -delete
	@cd lib/python && find berth _berth_autoload.py -name __pycache__ -prune -o -type f -print | while read -r file; do \
		link=$(abspath $(O))/python/$$file; \
		test "$$link" -ef "$$file" || { mkdir -p "$${link%/*}" && ln -sf "$$PWD/$$file" "$$link"; } || exit; \
	done

# The compiled files of a wheel, for hatch_build.py.

WHEEL_FILES := $(O)/wheel-files
# The tool has the library linked in. It then runs from wherever pip puts it, with no script before
# it that would change its signals or its environment.
WHEEL_TOOL_LIBS = -ljansson $(LIB_LIBS)

# RPATH, unlike RUNPATH, comes before LD_LIBRARY_PATH, which may hold another release of the library.
wheel-files: $(BINDING_OBJECTS) $(TOOL_OBJECTS) $(O)/lib/libberth.so $(O)/lib/libberth.a
	@rm -rf $(WHEEL_FILES) && mkdir -p $(WHEEL_FILES)/berth/lib $(WHEEL_FILES)/bin
	@$(LINK_BINDING) -Wl,--strip-debug,--disable-new-dtags,-rpath,'$$ORIGIN/lib' -o $(WHEEL_FILES)/berth/_core.abi3.so
	@$(LINK) $(TOOL_OBJECTS) $(O)/lib/libberth.a $(WHEEL_TOOL_LIBS) -lm -Wl,--strip-debug -o $(WHEEL_FILES)/bin/berth
	@strip --strip-debug $(O)/lib/$(SONAME) -o $(WHEEL_FILES)/berth/lib/$(SONAME)

# The wheel for other hosts.

WHEEL_TOOLS := $(O)/wheel-tools

$(WHEEL_TOOLS)/made: .ci/requirements.txt
	$(call say,PIP) '$(PYTHON)' -m venv $(@D) && \
		$(@D)/bin/python -m pip install --quiet --disable-pip-version-check -c $< hatchling auditwheel patchelf && touch $@

# auditwheel would put a script in place of a tool that needs shared libraries from the wheel.
wheel: WHEEL_TOOL_LIBS = -Wl,-Bstatic -ljansson $(filter-out -ldl,$(LIB_LIBS)) -Wl,-Bdynamic -ldl
wheel: wheel-files $(WHEEL_TOOLS)/made
	@PATH="$(abspath $(WHEEL_TOOLS))/bin:$$PATH" lib/python/make-wheel.sh $(WHEEL_FILES) $(O)/wheel
