# SPDX-License-Identifier: MIT

$(O)/tests/region/memory: TEST_LIBS := -Wl,--wrap=berth_memory_allocate
