/* SPDX-License-Identifier: MIT */
/* UCX, loaded at run time. */
#ifndef BERTH_NET_UCX_H
#define BERTH_NET_UCX_H

#include <ucp/api/ucp.h>

#include "engine.h"

#define UCX_CALLS(call)                                                                           \
	call(ucp_config_read) call(ucp_config_modify) call(ucp_config_release) call(              \
		ucp_init_version) call(ucp_cleanup) call(ucp_worker_create)                       \
		call(ucp_worker_destroy) call(ucp_worker_get_address) call(                       \
			ucp_worker_release_address) call(ucp_worker_get_efd) call(ucp_worker_arm) \
			call(ucp_worker_progress) call(ucp_ep_create) call(ucp_ep_close_nbx)      \
				call(ucp_stream_send_nbx) call(ucp_stream_recv_data_nb)           \
					call(ucp_stream_data_release)                             \
						call(ucp_request_check_status)                    \
							call(ucp_request_free)                    \
								call(ucs_status_string)

#define UCX_MEMBER(name) typeof(name) *(name);

struct ucx_calls {
	UCX_CALLS(UCX_MEMBER)
};

/* A worker's address is a few hundred bytes for each device. */
#define MAX_WORKER_ADDRESS 8192

struct ucx {
	struct ucx_calls call;
	ucp_context_h context;
	ucp_worker_h worker;
	ucp_address_t *address;
	size_t address_bytes;
	struct sock events;
	char devices[160];
};

#endif
