/* SPDX-License-Identifier: MIT */
/* The two views of "berth topo". */
#ifndef BERTH_TOOL_TOPO_H
#define BERTH_TOOL_TOPO_H

#include "tool.h"

/* Walks one of the topology's lists, with @item filled in by @get. */
#define topo_for_each(item, type, get, topo)                \
	for (struct {                                       \
		     int index;                             \
		     struct type info;                      \
	     } item = { .info.size = sizeof(struct type) }; \
	     !get(topo, item.index, &item.info); item.index++)

extern const char *const pci_kind_names[];

json_t *topo_to_json(const struct berth_topo *topo, const struct berth_topo_info *host);

#endif
