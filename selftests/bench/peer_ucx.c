// SPDX-License-Identifier: MIT
/* Sends between two ranks on UCX's own tag calls. MPI only introduces them, and does the rest. */
#include <mpi.h>
#include <stdlib.h>
#include <string.h>
#include <ucp/api/ucp.h>

#include "peer.h"

static ucp_worker_h worker;
static ucp_ep_h endpoint;

static void check(ucs_status_t status)
{
	if (status != UCS_OK)
		exit(1);
}

static void connect_to(int peer)
{
	ucp_params_t params = { .field_mask = UCP_PARAM_FIELD_FEATURES,
				.features = UCP_FEATURE_TAG };
	ucp_worker_params_t single = { .field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
				       .thread_mode = UCS_THREAD_MODE_SINGLE };
	static char theirs[16384];
	ucp_ep_params_t target = { .field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS,
				   .address = (ucp_address_t *)theirs };
	ucp_context_h context;
	ucp_address_t *ours;
	size_t bytes;

	check(ucp_init(&params, NULL, &context));
	check(ucp_worker_create(context, &single, &worker));
	check(ucp_worker_get_address(worker, &ours, &bytes));
	MPI_Sendrecv(ours, (int)bytes, MPI_BYTE, peer, 0, theirs, sizeof(theirs), MPI_BYTE, peer, 0,
		     MPI_COMM_WORLD, MPI_STATUS_IGNORE);
	check(ucp_ep_create(worker, &target, &endpoint));
}

static void finish(ucs_status_ptr_t request)
{
	ucs_status_t status = UCS_PTR_STATUS(request);

	if (UCS_PTR_IS_PTR(request)) {
		while ((status = ucp_request_check_status(request)) == UCS_INPROGRESS)
			ucp_worker_progress(worker);
		ucp_request_free(request);
	}
	check(status);
}

void peer_send(int to, const void *buffer, size_t bytes)
{
	if (!endpoint)
		connect_to(to);
	finish(ucp_tag_send_nbx(endpoint, buffer, bytes, 0, &(ucp_request_param_t){ 0 }));
}

void peer_recv(int from, void *buffer, size_t bytes)
{
	if (!endpoint)
		connect_to(from);
	finish(ucp_tag_recv_nbx(worker, buffer, bytes, 0, 0, &(ucp_request_param_t){ 0 }));
}
