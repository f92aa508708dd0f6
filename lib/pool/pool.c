// SPDX-License-Identifier: MIT
/* The handle: making a pool, replacing its crew, and taking it through fork(). */
#include "internal.h"

struct berth_pool berth_default_pool;

/* Held while any pool's crew pointer changes, or is followed without the turn. */
static pthread_mutex_t setup_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_once_t once = PTHREAD_ONCE_INIT;

/* The thread that held the lock is not in the child, nor is the rest of a launch. */
static void become_child(void)
{
	pthread_mutex_init(&setup_lock, NULL);
	berth_thread_leave_task();
}

static void watch_forks(void)
{
	berth_fork_watch();
	pthread_atfork(NULL, NULL, become_child);
}

static void take_setup_lock(void)
{
	pthread_once(&once, watch_forks);
	pthread_mutex_lock(&setup_lock);
}

static int defer_cancel(void)
{
	int state;

	pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &state);
	return state;
}

static void restore_cancel(const int *state)
{
	pthread_setcancelstate(*state, NULL);
}

/* Reading files and waiting for threads are cancellation points, passed with a lock or the turn. */
#define NO_CANCEL_IN_SCOPE \
	int cancel_state __attribute__((cleanup(restore_cancel), unused)) = defer_cancel()

static void copy_from_crew(struct berth_pool *pool)
{
	const struct plan *plan = &pool->crew->plan;

	store_relaxed(&pool->threads, plan->threads);
	store_relaxed(&pool->no_caller, plan->no_caller);
	store_relaxed(&pool->guest_spin_ns, plan->waiter.spin_ns);
	store_relaxed(&pool->guest_crowding, berth_pool_plan_crowding(plan, plan->threads + 1));
	store_release(&pool->deputy_serves, pool->crew->has_deputy);
}

struct waiter berth_pool_guest(struct berth_pool *pool, struct bell *bell)
{
	return (struct waiter){ .bell = bell,
				.spin_ns = load_relaxed(&pool->guest_spin_ns),
				.crowding = load_relaxed(&pool->guest_crowding) };
}

/* The deputy comes first: without it there is no queue, and without a worker just a slower one. */
static int start_all(struct crew *crew, bool with_deputy, bool required)
{
	int ret = with_deputy && !crew->has_deputy ? berth_crew_start_deputy(crew) : 0;

	if (ret && !required && !crew->plan.fallbacks.strict) {
		crew->plan.no_caller = false;
		ret = berth_fall_back(&crew->plan.fallbacks, ret, "the caller runs task 0: %s",
				      berth_last_error());
	}
	return ret || crew->started ? ret : berth_crew_start(crew);
}

/* A strict crew starts at once, and so does one that inherits a queue to serve. */
static int make_crew(struct berth_pool *pool, const struct berth_pool_opts *opts, int most,
		     bool with_deputy, struct crew **crew)
{
	int ret = berth_crew_create(pool, opts, most, crew);

	if (ret || !(with_deputy || opts->flags & BERTH_POOL_STRICT))
		return ret;
	ret = start_all(*crew, with_deputy || (*crew)->plan.no_caller, true);
	if (ret)
		berth_crew_close(*crew);
	return ret;
}

/* Nobody uses the pool yet. In a forked child, threads that are gone may have left it any way. */
static int begin_afresh(struct berth_pool *pool, const struct berth_pool_opts *opts, int most)
{
	struct crew *crew, *inherited = pool->crew;
	int ret;

	pthread_mutex_init(&pool->lock, NULL);
	pool->next_turn = pool->turn = 0;
	pool->submitted = pool->backlog = NULL;
	ret = make_crew(pool, opts, most, false, &crew);
	if (ret)
		return ret;
	store_release(&pool->crew, crew);
	copy_from_crew(pool);
	store_release(&pool->ready, berth_fork_generation + 1);
	if (inherited)
		berth_crew_forget(inherited);
	return 0;
}

/* What a call asks of a pool. NULL keeps what it has. */
struct change {
	const struct berth_pool_opts *opts;
	const int *threads;
};

static struct berth_pool_opts opts_after(const struct berth_pool *pool, const struct change *change)
{
	struct berth_pool_opts opts = { 0 };

	if (change && change->opts)
		opts = *change->opts;
	else if (pool->crew)
		opts = pool->crew->plan.asked;
	if (change && change->threads)
		opts.threads = *change->threads;
	return opts;
}

/* Returns 1 if the pool had no crew in this process, and now has one with any @change made. */
static int set_up(struct berth_pool *pool, const struct change *change)
{
	NO_CANCEL_IN_SCOPE;
	int ret = 0;

	take_setup_lock();
	if (!pool_is_ready(pool)) {
		struct berth_pool_opts opts = opts_after(pool, change);
		/* No larger unasked: a child may use arrays that were sized by its parent's. */
		int most = pool->crew && !change ? pool->crew->plan.threads : BERTH_THREADS_MAX;

		ret = begin_afresh(pool, &opts, most) ?: 1;
	}
	pthread_mutex_unlock(&setup_lock);
	return ret;
}

int berth_pool_set_up(struct berth_pool *pool)
{
	int ret = set_up(pool, NULL);

	return ret < 0 ? ret : 0;
}

int berth_pool_start(struct berth_pool *pool)
{
	NO_CANCEL_IN_SCOPE;
	int ret = pool->crew->started ? 0 : berth_crew_start(pool->crew);

	copy_from_crew(pool);
	return ret;
}

static int add_deputy(struct berth_pool *pool, bool required)
{
	NO_CANCEL_IN_SCOPE;
	int ret;

	pthread_mutex_lock(&pool->lock);
	berth_turn_take(pool);
	ret = start_all(pool->crew, true, required);
	copy_from_crew(pool);
	berth_turn_give(pool);
	pthread_mutex_unlock(&pool->lock);
	return ret;
}

int berth_pool_need_deputy(struct berth_pool *pool, bool required)
{
	return load_acquire(&pool->deputy_serves) ? 0 : add_deputy(pool, required);
}

int berth_pool_create(const struct berth_pool_opts *user_opts, struct berth_pool **out)
{
	struct berth_pool_opts opts;
	struct berth_pool *pool;
	int ret = berth_pool_plan_read_opts(&opts, user_opts);

	if (ret)
		return ret;
	if (!out)
		return fail_null();
	pool = aligned_alloc(_Alignof(struct berth_pool), sizeof(*pool));
	if (!pool)
		return fail_no_memory();
	memset(pool, 0, sizeof(*pool));
	ret = set_up(pool, &(struct change){ .opts = &opts });
	if (ret < 0) {
		free(pool);
		return ret;
	}
	*out = pool;
	return 0;
}

void berth_pool_close(struct berth_pool *pool)
{
	if (!pool)
		return;
	if (pool_is_ready(pool))
		berth_crew_close(pool->crew);
	else
		berth_crew_forget(pool->crew);
	free(pool);
}

/* With the pool's lock held. All that can fail comes before the old crew is touched. */
static int replace_crew(struct berth_pool *pool, const struct berth_pool_opts *opts)
{
	struct crew *crew, *old = pool->crew;
	int ret = make_crew(pool, opts, BERTH_THREADS_MAX, old->has_deputy, &crew);

	if (ret)
		return ret;
	berth_crew_stop_deputy(old);
	berth_turn_take(pool);
	take_setup_lock();
	store_release(&pool->crew, crew);
	copy_from_crew(pool);
	pthread_mutex_unlock(&setup_lock);
	berth_turn_give(pool);
	/* The new deputy has waited for its crew to be the pool's. */
	announce_on(&pool->submit_bell);
	berth_crew_close(old);
	return 0;
}

static int replan(struct berth_pool *pool, const struct change *change)
{
	NO_CANCEL_IN_SCOPE;
	struct berth_pool_opts opts;
	int ret;

	if (berth_pool_of_thread())
		return fail(-EDEADLK, "a task cannot change a pool, which waits for its tasks");
	pool = pool_or_default(pool);
	ret = set_up(pool, change);
	if (ret)
		return ret < 0 ? ret : 0;
	pthread_mutex_lock(&pool->lock);
	opts = opts_after(pool, change);
	ret = replace_crew(pool, &opts);
	pthread_mutex_unlock(&pool->lock);
	return ret;
}

int berth_pool_configure(struct berth_pool *pool, const struct berth_pool_opts *user_opts)
{
	struct berth_pool_opts opts;
	int ret = berth_pool_plan_read_opts(&opts, user_opts);

	return ret ? ret : replan(pool, &(struct change){ .opts = &opts });
}

int berth_pool_resize(struct berth_pool *pool, int threads)
{
	return replan(pool, &(struct change){ .threads = &threads });
}

int berth_pool_reset(struct berth_pool *pool)
{
	return replan(pool, &(struct change){ 0 });
}

int berth_pool_threads(struct berth_pool *pool)
{
	int ret;

	pool = pool_or_default(pool);
	ret = pool_prepare(pool);
	return ret ? ret : load_relaxed(&pool->threads);
}

int berth_pool_get_info(struct berth_pool *pool, struct berth_pool_info *info)
{
	struct berth_pool_info result = { 0 };
	const struct crew *crew;
	int ret;

	pool = pool_or_default(pool);
	ret = pool_prepare(pool);
	if (ret)
		return ret;
	take_setup_lock();
	crew = pool->crew;
	result.threads = load_relaxed(&pool->threads);
	if (load_relaxed(&crew->started))
		result.flags |= BERTH_POOL_IS_STARTED;
	if (crew->plan.pinned && !load_relaxed(&crew->unbound))
		result.flags |= BERTH_POOL_IS_PINNED;
	if (berth_pool_plan_crowding(&crew->plan, result.threads))
		result.flags |= BERTH_POOL_IS_CROWDED;
	result.cpus = &crew->plan.cpus;
	result.node = berth_topo_node_of_cpus(crew->plan.topo, result.cpus);
	result.fallbacks = crew->plan.fallbacks.text;
	pthread_mutex_unlock(&setup_lock);
	return result_write(berth_pool_info, fallbacks, info, &result);
}
