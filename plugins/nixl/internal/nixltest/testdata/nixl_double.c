/*
 * A test double of the NIXL C functions that the plugin calls. It is not NIXL,
 * and is never shipped. It reads with process_vm_readv, and has those habits of
 * NIXL 1.4 on UCX that the plugin has to cope with:
 *
 *   - every error is -2;
 *   - a disconnect unloads the peer, and other transfers then fail unexamined;
 *   - releasing a transfer succeeds and stops nothing;
 *   - a list prepared before its peer was loaded again is a dangling pointer;
 *   - a post on an agent with a progress thread crashes, which NIXL's does only
 *     when the peer dies at that moment;
 *   - the route is a table in UCX's buffered log, printed once.
 *
 * Backend parameters:
 *   route       the table's last two columns
 *   fault_file  read at each post, for one of the words in enum fault; the
 *               file of that name plus ".struck" appears when one has struck.
 *               Reads of one byte go by that name plus ".probes" instead.
 *   refuse      if given, the backend logs it as an error and does not start
 *
 * -DSTUB makes it a stub build, and -DOLD leaves out a function.
 */
#define _GNU_SOURCE
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/uio.h>
#include <unistd.h>

enum { OK = 0, IN_PROGRESS = 1, INVALID = -1, FAILED = -2, BAD_STATE = -3 };

enum fault {
	NONE,
	DISCONNECT, /* the first poll finds the peer gone */
	SEGFAULT,   /* the post crashes */
	HANG,       /* the post never returns */
	LATE,       /* in progress until the fault is lifted, and lands then, even if released */
	FAIL_LATE,  /* as LATE, but a poll fails meanwhile */
};
static const char *const fault_words[] = {"", "disconnect", "segfault", "hang", "late", "fail_late"};

enum { TEXT = 256, MAX_PEERS = 64 };

struct metadata { char name[TEXT]; pid_t pid; };
struct peer { struct metadata md; int generation; /* 0 if the slot is free */ };
struct params { char route[TEXT], fault_file[TEXT], refuse[TEXT]; };
struct list { struct iovec *spans; size_t count; };
struct prepared { struct list list; struct peer peer; };

struct agent {
	struct metadata md;
	struct params params;
	FILE *log;
	bool has_thread;
	pthread_mutex_t lock; /* for what follows */
	struct peer peers[MAX_PEERS];
	int generations;
	bool route_printed;
};

struct transfer {
	struct list to, from;
	struct peer peer;
	char fault_file[TEXT];
	enum fault fault;
	atomic_int status, owners;
};
struct request { struct transfer *transfer; };

/* What tests can ask about, over all agents of the process. */
static atomic_long objects, peers_loaded, prepared_posts, most_spans;
long double_objects(void) { return objects; }
long double_peers(void) { return peers_loaded; }
long double_prepared_posts(void) { return prepared_posts; }
long double_take_most_spans(void) { return atomic_exchange(&most_spans, 0); }

static void *make(size_t size) { objects++; return calloc(1, size); }
static int drop(void *object) { objects--; free(object); return OK; }

static void add_span(struct list *l, struct iovec span)
{
	if ((l->count & (l->count - 1)) == 0)
		l->spans = realloc(l->spans, (2 * l->count + 1) * sizeof span);
	l->spans[l->count++] = span;
}

static void copy_list(struct list *to, const struct list *from)
{
	for (size_t i = 0; i < from->count; i++)
		add_span(to, from->spans[i]);
}

/* Agents and backends */

#ifdef FUTURE
const char double_version[] = "NIXL version: \0" "1.6.0";
#else
const char double_version[] = "NIXL version: \0" "1.5.2";
#endif

bool nixl_capi_is_stub(void)
{
#ifdef STUB
	return true;
#else
	return false;
#endif
}

int nixl_capi_create_configured_agent(const char *name, const void *config, struct agent **out)
{
	struct agent *a = *out = make(sizeof *a);
	snprintf(a->md.name, TEXT, "%s", name);
	a->md.pid = getpid();
	a->has_thread = *(const bool *)config;
	pthread_mutex_init(&a->lock, NULL);
	a->peers[0] = (struct peer){a->md, ++a->generations};
	a->log = fopen(getenv("UCX_LOG_FILE"), "w");
	prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY); /* as UCX does, for Yama */
	return a->log ? OK : FAILED;
}

int nixl_capi_destroy_agent(struct agent *a) { fclose(a->log); return drop(a); }

int nixl_capi_get_available_plugins(struct agent *a, void **out) { *out = make(1); return OK; }
static const char *backends[] = {"UCX", "Other", "LIBFABRIC"};
int nixl_capi_string_list_size(void *list, size_t *size) { *size = 3; return OK; }
int nixl_capi_string_list_get(void *list, size_t i, const char **name) { *name = backends[i]; return OK; }
int nixl_capi_destroy_string_list(void *list) { return drop(list); }

int nixl_capi_create_params(struct params **out)
{
	*out = make(sizeof **out);
	strcpy((*out)->route, "zero-copy | cma/memory");
	return OK;
}

int nixl_capi_params_add(struct params *p, const char *key, const char *value)
{
	char *field = !strcmp(key, "route") ? p->route
		: !strcmp(key, "fault_file") ? p->fault_file
		: !strcmp(key, "refuse") ? p->refuse : NULL;
	if (field)
		snprintf(field, TEXT, "%s", value);
	return OK;
}

int nixl_capi_destroy_params(struct params *p) { return drop(p); }

int nixl_capi_create_backend(struct agent *a, const char *name, struct params *p, void **out)
{
	if (strcmp(name, backends[0]) && strcmp(name, backends[1]) && strcmp(name, backends[2]))
		return FAILED;
	if (p->refuse[0]) {
		fprintf(a->log, "[0.0] [double:1 :0] double.c:1 UCX  ERROR %s\n", p->refuse);
		return FAILED;
	}
	a->params = *p;
	*out = make(1);
	return OK;
}

int nixl_capi_destroy_backend(void *backend) { return drop(backend); }

int nixl_capi_create_reg_dlist(int type, void **out) { *out = make(1); return OK; }
int nixl_capi_reg_dlist_add_desc(void *list, uintptr_t addr, size_t len, uint64_t device, const void *md, size_t md_len) { return OK; }
int nixl_capi_destroy_reg_dlist(void *list) { return drop(list); }
int nixl_capi_register_mem(struct agent *a, void *list, void *options) { return OK; }

int nixl_capi_create_notif_map(void **out) { *out = malloc(1); return OK; }
int nixl_capi_get_notifs(struct agent *a, void *map, void *options) { return OK; }
int nixl_capi_destroy_notif_map(void *map) { free(map); return OK; }

/* Peers */

static struct peer *find_locked(struct agent *a, const char *name)
{
	for (struct peer *p = a->peers; p < a->peers + MAX_PEERS; p++)
		if (p->generation && !strcmp(p->md.name, name))
			return p;
	return NULL;
}

/* find returns a copy of the peer, whose generation is 0 if it is not loaded. */
static struct peer find(struct agent *a, const char *name)
{
	pthread_mutex_lock(&a->lock);
	struct peer *p = find_locked(a, name), copy = p ? *p : (struct peer){0};
	pthread_mutex_unlock(&a->lock);
	return copy;
}

/* unload drops the peer if it is of the given generation, or of any for 0. */
static int unload(struct agent *a, const char *name, int generation)
{
	pthread_mutex_lock(&a->lock);
	struct peer *p = find_locked(a, name);
	if (p && (!generation || generation == p->generation)) {
		p->generation = 0;
		peers_loaded--;
	}
	pthread_mutex_unlock(&a->lock);
	return p ? OK : FAILED;
}

int nixl_capi_get_local_md(struct agent *a, void **data, size_t *len)
{
	*len = sizeof a->md;
	*data = memcpy(malloc(*len), &a->md, *len);
	return OK;
}

int nixl_capi_load_remote_md(struct agent *a, const struct metadata *md, size_t len, char **name)
{
	if (len != sizeof *md || !strcmp(md->name, a->md.name))
		return FAILED;
	pthread_mutex_lock(&a->lock);
	struct peer *p = find_locked(a, md->name);
	for (int i = 1; !p && i < MAX_PEERS; i++) {
		if (!a->peers[i].generation) {
			p = &a->peers[i];
			*p = (struct peer){*md, ++a->generations};
			peers_loaded++;
		}
	}
	pthread_mutex_unlock(&a->lock);
	if (p)
		*name = strdup(md->name);
	return p ? OK : FAILED;
}

int nixl_capi_check_remote_md(struct agent *a, const char *name, void *list) { return find(a, name).generation ? OK : FAILED; }
int nixl_capi_invalidate_remote_md(struct agent *a, const char *name) { return unload(a, name, 0); }

/* Lists */

int nixl_capi_create_xfer_dlist(int type, struct list **out) { *out = make(sizeof **out); return OK; }
int nixl_capi_xfer_dlist_add_desc(struct list *l, void *addr, size_t len, uint64_t device) { add_span(l, (struct iovec){addr, len}); return OK; }
int nixl_capi_destroy_xfer_dlist(struct list *l) { free(l->spans); return drop(l); }

int nixl_capi_prep_xfer_dlist(struct agent *a, const char *name, struct list *l, struct prepared **out, void *options)
{
	struct peer peer = find(a, name[0] ? name : a->md.name);
	if (!peer.generation)
		return FAILED;
	*out = make(sizeof **out);
	(*out)->peer = peer;
	copy_list(&(*out)->list, l);
	return OK;
}

int nixl_capi_release_xfer_dlist_handle(struct agent *a, struct prepared *p) { free(p->list.spans); return drop(p); }

/* Transfers */

static struct transfer *new_transfer(struct agent *a, struct peer peer, struct request **out)
{
	struct transfer *t = make(sizeof *t);
	t->peer = peer;
	t->owners = 1;
	strcpy(t->fault_file, a->params.fault_file);
	*out = make(sizeof **out);
	return (*out)->transfer = t;
}

static void disown(struct transfer *t)
{
	if (--t->owners == 0) {
		free(t->to.spans);
		free(t->from.spans);
		drop(t);
	}
}

int nixl_capi_create_xfer_req(struct agent *a, int op, struct list *to, struct list *from, const char *name,
			      struct request **out, void *options)
{
	struct peer peer = find(a, name);
	if (op != 0 || !peer.generation || !to->count || to->count != from->count)
		return FAILED;
	struct transfer *t = new_transfer(a, peer, out);
	copy_list(&t->to, to);
	copy_list(&t->from, from);
	return OK;
}

#ifndef OLD
int nixl_capi_make_xfer_req(struct agent *a, int op, struct prepared *local, const int *to, size_t count,
			    struct prepared *remote, const int *from, size_t from_count, struct request **out, void *options)
{
	struct peer peer = find(a, remote->peer.md.name);
	if (op != 0 || !peer.generation || !count || count != from_count)
		return FAILED;
	if (peer.generation != remote->peer.generation)
		abort();
	for (size_t i = 0; i < count; i++)
		if ((size_t)to[i] >= local->list.count || (size_t)from[i] >= remote->list.count)
			return FAILED;
	struct transfer *t = new_transfer(a, peer, out);
	for (size_t i = 0; i < count; i++) {
		add_span(&t->to, local->list.spans[to[i]]);
		add_span(&t->from, remote->list.spans[from[i]]);
	}
	prepared_posts++;
	return OK;
}
#endif

static enum fault current_fault(const char *path)
{
	char word[32] = "";
	FILE *f = fopen(path, "r");
	if (f) {
		if (fscanf(f, "%31s", word) != 1)
			word[0] = 0;
		fclose(f);
	}
	for (enum fault i = DISCONNECT; i <= FAIL_LATE; i++)
		if (!strcmp(word, fault_words[i]))
			return i;
	return NONE;
}

static void note_strike(const char *fault_file)
{
	char path[2 * TEXT];
	snprintf(path, sizeof path, "%s.struck", fault_file);
	FILE *f = fopen(path, "w");
	if (f)
		fclose(f);
}

static int land(struct transfer *t)
{
	for (size_t i = 0; i < t->to.count; i++)
		if (process_vm_readv(t->peer.md.pid, &t->to.spans[i], 1, &t->from.spans[i], 1, 0) != (ssize_t)t->to.spans[i].iov_len)
			return FAILED;
	return OK;
}

static void *land_late(void *arg)
{
	struct transfer *t = arg;
	while (current_fault(t->fault_file) == t->fault)
		usleep(2000);
	t->status = land(t);
	disown(t);
	return NULL;
}

static void print_route(struct agent *a)
{
	pthread_mutex_lock(&a->lock);
	if (!a->route_printed && a->params.route[0])
		fprintf(a->log, "[0.0] [double:1 :0]   | remote memory read by ucp_get* into host memory from host |\n"
				"[0.0] [double:1 :0]   | 1..inf | %s |\n", a->params.route);
	a->route_printed = true;
	pthread_mutex_unlock(&a->lock);
}

int nixl_capi_post_xfer_req(struct agent *a, struct request *r, void *options)
{
	struct transfer *t = r->transfer;
	if (!find(a, t->peer.md.name).generation)
		return FAILED;
	if (a->has_thread)
		abort();
	print_route(a);
	if ((long)t->to.count > most_spans)
		most_spans = t->to.count;
	if (t->to.count == 1 && t->to.spans[0].iov_len == 1)
		strcat(t->fault_file, ".probes");
	t->fault = current_fault(t->fault_file);
	if (t->fault != NONE)
		note_strike(t->fault_file);

	pthread_t thread;
	switch (t->fault) {
	case NONE:
		t->status = land(t);
		return t->status == OK && t->to.count % 2 ? OK : IN_PROGRESS; /* NIXL finishes either way */
	case DISCONNECT:
		t->status = FAILED;
		return IN_PROGRESS;
	case SEGFAULT:
		return *(volatile int *)options;
	case HANG:
		for (;;)
			pause();
	default:
		t->status = IN_PROGRESS;
		t->owners++;
		pthread_create(&thread, NULL, land_late, t);
		pthread_detach(thread);
		return IN_PROGRESS;
	}
}

int nixl_capi_get_xfer_status(struct agent *a, struct request *r)
{
	struct transfer *t = r->transfer;
	if (t->fault == FAIL_LATE || !find(a, t->peer.md.name).generation)
		return FAILED;
	int status = t->status;
	if (status == FAILED)
		unload(a, t->peer.md.name, t->peer.generation);
	return status;
}

int nixl_capi_release_xfer_req(struct agent *a, struct request *r)
{
	if (!r->transfer)
		return INVALID;
	disown(r->transfer);
	r->transfer = NULL;
	return OK;
}

int nixl_capi_destroy_xfer_req(struct request *r) { return r->transfer ? BAD_STATE : drop(r); }
