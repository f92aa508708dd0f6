// SPDX-License-Identifier: MIT
/*
 * Stream capture, and what it forbids. A graph is its work in the order of capture,
 * which is one of the orders that a driver may choose.
 */
#include "model.h"

enum mode {
	MODE_GLOBAL,
	MODE_THREAD_LOCAL,
	MODE_RELAXED
};

struct graph {
	struct works works;
};

struct capture {
	LIST_ENTRY(capture) link;
	uint64_t id;
	struct graph *graph;
	struct gpu_stream *members[MAX_MEMBERS]; /* the first began it */
	int member_count;
	pthread_t thread;
	enum mode mode;
	bool spoilt;
};

static LIST_HEAD(, capture) captures;
static __thread enum mode thread_mode;

int exchange_capture_mode(int *mode)
{
	int old = thread_mode;

	if (*mode < MODE_GLOBAL || *mode > MODE_RELAXED)
		return CODE_INVALID;
	thread_mode = *mode;
	*mode = old;
	return 0;
}

int spoil(struct capture *capture, int code)
{
	capture->spoilt = true;
	return code;
}

int check_unsafe(void)
{
	struct capture *capture;
	int code = 0;

	if (thread_mode == MODE_RELAXED)
		return 0;
	LIST_FOREACH(capture, &captures, link)
		if (pthread_equal(capture->thread, pthread_self())
			    ? capture->mode != MODE_RELAXED
			    : capture->mode == MODE_GLOBAL && thread_mode == MODE_GLOBAL)
			code = spoil(capture, CODE_CAPTURE_FIRST);
	return code;
}

/* The capture of a blocking stream, if @stream is the legacy one that would wait for it. */
static struct capture *implicit_capture(const struct gpu_stream *stream)
{
	struct gpu_stream *other;

	if (stream != stream->device->legacy)
		return NULL;
	LIST_FOREACH(other, &streams, link)
		if (other->device == stream->device && other->blocking && other->capture)
			return other->capture;
	return NULL;
}

int check_implicit(struct gpu_stream *stream)
{
	struct capture *capture = implicit_capture(stream);

	return capture ? spoil(capture, CODE_IMPLICIT) : 0;
}

struct capture *find_capture(uint64_t id)
{
	struct capture *capture;

	LIST_FOREACH(capture, &captures, link)
		if (capture->id == id)
			return capture;
	return NULL;
}

int capture_status(struct gpu_stream *stream, int *status)
{
	*status = !stream->capture	    ? GPU_CAPTURE_NONE
		  : stream->capture->spoilt ? GPU_CAPTURE_INVALIDATED
					    : GPU_CAPTURE_ACTIVE;
	return implicit_capture(stream) ? CODE_IMPLICIT : 0;
}

static struct graph *new_graph(void)
{
	struct graph *graph = must_allocate(sizeof(*graph));

	STAILQ_INIT(&graph->works);
	return graph;
}

static void append(struct graph *graph, const struct work *work)
{
	struct work *copy = must_allocate(sizeof(*copy));

	*copy = *work;
	STAILQ_INSERT_TAIL(&graph->works, copy, link);
}

int capture_work(struct gpu_stream *stream, const struct work *work)
{
	if (stream->capture->spoilt)
		return CODE_INVALIDATED;
	if (work->action == DO_CALLBACK)
		return spoil(stream->capture, CODE_CAPTURE_FIRST);
	append(stream->capture->graph, work);
	stream->seen.work[stream->member]++;
	return 0;
}

int capture_record(struct gpu_event *event, struct gpu_stream *stream)
{
	if (stream->capture->spoilt)
		return CODE_INVALIDATED;
	event->capture_id = stream->capture->id;
	event->seen = stream->seen;
	return 0;
}

static int join(struct capture *capture, struct gpu_stream *stream)
{
	if (stream == stream->device->legacy || capture->member_count == MAX_MEMBERS)
		return CODE_CAPTURE_FIRST;
	stream->capture = capture;
	stream->member = capture->member_count++;
	stream->seen = (struct seen){ { 0 } };
	capture->members[stream->member] = stream;
	return 0;
}

/* A stream that waits for a captured event becomes part of that capture. */
int capture_wait(struct gpu_stream *stream, struct gpu_event *event)
{
	struct capture *capture = find_capture(event->capture_id);

	if (!event->capture_id)
		return event->mark.queue ? spoil(stream->capture, CODE_ISOLATION) : 0;
	if (!capture)
		return CODE_INVALID;
	if (capture->spoilt)
		return CODE_INVALIDATED;
	if (stream->capture && stream->capture != capture)
		return spoil(stream->capture, spoil(capture, CODE_MERGE));
	if (!stream->capture && join(capture, stream))
		return spoil(capture, CODE_IMPLICIT);
	for (int i = 0; i < MAX_MEMBERS; i++)
		stream->seen.work[i] = max_size(stream->seen.work[i], event->seen.work[i]);
	return 0;
}

int begin_capture(struct gpu_stream *stream, int mode)
{
	static uint64_t last_id;
	struct capture *capture;

	if (stream->capture || stream == stream->device->legacy)
		return stream->capture ? CODE_BAD_STATE : CODE_CAPTURE_FIRST;
	capture = must_allocate(sizeof(*capture));
	capture->id = ++last_id;
	capture->graph = new_graph();
	capture->thread = pthread_self();
	capture->mode = mode;
	LIST_INSERT_HEAD(&captures, capture, link);
	return join(capture, stream);
}

int end_capture(struct gpu_stream *stream, struct graph **graph)
{
	struct capture *capture = stream->capture;
	int code;

	if (!capture)
		return CODE_BAD_STATE;
	if (stream->member)
		return spoil(capture, CODE_UNMATCHED);
	if (capture->mode != MODE_RELAXED && !pthread_equal(capture->thread, pthread_self()))
		return spoil(capture, CODE_CAPTURE_LAST);
	code = capture->spoilt ? CODE_INVALIDATED : 0;
	for (int i = 0; i < capture->member_count; i++) {
		if (!code && stream->seen.work[i] != capture->members[i]->seen.work[i])
			code = CODE_UNJOINED;
		capture->members[i]->capture = NULL;
	}
	*graph = code ? NULL : capture->graph;
	if (code)
		destroy_graph(capture->graph);
	LIST_REMOVE(capture, link);
	free(capture);
	return code;
}

int copy_graph(const struct graph *graph, struct graph **copy)
{
	const struct work *work;

	if (!graph)
		return CODE_INVALID;
	*copy = new_graph();
	for (work = STAILQ_FIRST(&graph->works); work; work = STAILQ_NEXT(work, link))
		append(*copy, work);
	return 0;
}

int launch_graph(const struct graph *graph, struct gpu_stream *stream)
{
	const struct work *work;

	if (!graph || stream->capture)
		return graph ? spoil(stream->capture, CODE_CAPTURE_FIRST) : CODE_INVALID;
	for (work = STAILQ_FIRST(&graph->works); work; work = STAILQ_NEXT(work, link))
		run_on(stream, work);
	return 0;
}

int destroy_graph(struct graph *graph)
{
	if (!graph)
		return CODE_INVALID;
	for (struct work *work = STAILQ_FIRST(&graph->works), *next; work; work = next) {
		next = STAILQ_NEXT(work, link);
		free(work);
	}
	free(graph);
	return 0;
}
