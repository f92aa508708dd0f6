/* SPDX-License-Identifier: GPL-2.0 OR MIT */
#undef TRACE_SYSTEM
#define TRACE_SYSTEM berth

#if !defined(BERTH_TRACE_H) || defined(TRACE_HEADER_MULTI_READ)
#define BERTH_TRACE_H

#include <linux/tracepoint.h>

#include "berth.h"

/* clang-format off */
DECLARE_EVENT_CLASS(berth_region,
		    TP_PROTO(const struct berth_region *region),
		    TP_ARGS(region),
		    TP_STRUCT__entry(__field(u64, id)
				     __field(u32, uid)
				     __field(u32, holders)),
		    TP_fast_assign(__entry->id = region->id;
				   __entry->uid = from_kuid(&init_user_ns, region->uid);
				   __entry->holders = region->present;),
		    TP_printk("region=%llu owner=%u holders=%u",
			      __entry->id, __entry->uid, __entry->holders));

DEFINE_EVENT(berth_region, berth_create, TP_PROTO(const struct berth_region *region),
	     TP_ARGS(region));
DEFINE_EVENT(berth_region, berth_open, TP_PROTO(const struct berth_region *region),
	     TP_ARGS(region));
DEFINE_EVENT(berth_region, berth_free, TP_PROTO(const struct berth_region *region),
	     TP_ARGS(region));
/* clang-format on */

#endif

#undef TRACE_INCLUDE_PATH
#define TRACE_INCLUDE_PATH .
#undef TRACE_INCLUDE_FILE
#define TRACE_INCLUDE_FILE trace
#include <trace/define_trace.h>
