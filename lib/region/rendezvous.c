// SPDX-License-Identifier: MIT
/* Rendezvous on one host: the address for a name, authentication, packets, markers and joining. */
#include <sodium.h>
#include <stdio.h>
#include <sys/random.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include "internal.h"

/* So many of the processes that use a name in the module can mark it at one time. */
#define MARKERS 8

_Static_assert(2 * BERTH_NAME_MAX + 2 <= BERTH_IOC_NAME_BYTES, "a name, a slash and a group fit");

const char *berth_rendezvous_kind_name(uint32_t tag)
{
	static const char *const names[] = { "region", "job", "channel" };

	return (tag & 0xff) < ARRAY_SIZE(names) ? names[tag & 0xff] : "other";
}

int berth_random_bytes(void *bytes, size_t count)
{
	if (TEMP_FAILURE_RETRY(getrandom(bytes, count, 0)) != (ssize_t)count)
		return fail_errno("cannot get random bytes");
	return 0;
}

/* The address includes this, so that root in two containers on the host's network is kept apart. */
static unsigned long long ipc_namespace(void)
{
	struct stat status;

	return stat("/proc/self/ns/ipc", &status) ? 0 : status.st_ino;
}

/* Abstract names are short and public, so the address holds only a hash. */
static int set_address(struct rendezvous *rendezvous, const char *kind, const char *name,
		       const char *group, const char *folder)
{
	char *path = rendezvous->address.sun_path, text[2 * BERTH_NAME_MAX + 32];
	char hex[FOLDER_DIGITS + 1];
	size_t room = sizeof(rendezvous->address.sun_path), length;
	unsigned char hash[crypto_hash_sha256_BYTES];

	length = snprintf(text, sizeof(text), "%s%c%s%c%s", kind, 0, name, 0, group);
	crypto_hash_sha256(hash, (const unsigned char *)text, length);
	sodium_bin2hex(hex, sizeof(hex), hash, FOLDER_DIGITS / 2);

	rendezvous->address.sun_family = AF_UNIX;
	if (folder)
		length = snprintf(path, room, "%s/" FOLDER_PREFIX "%s", folder, hex) + 1;
	else
		length = snprintf(path, room, "%cberth/%s/%u/%llu/%s", 0, kind, rendezvous->uid,
				  ipc_namespace(), hex);
	if (length > room)
		return fail(-ENAMETOOLONG,
			    "the socket folder's path is %zu bytes too long for a Unix socket: %s",
			    length - room, folder ? folder : "");
	rendezvous->address_length = offsetof(struct sockaddr_un, sun_path) + length;
	return 0;
}

static int check_folder(const char *folder)
{
	struct stat status;

	errno = ENOTDIR;
	if (stat(folder, &status) || !S_ISDIR(status.st_mode))
		return fail_errno("cannot use the socket folder \"%s\"", folder);
	return 0;
}

/* The tag records where the group starts. Otherwise job "a/b" would equal group "b" of job "a". */
static void set_name(struct rendezvous *rendezvous, enum rendezvous_kind kind, const char *name,
		     const char *group)
{
	struct berth_ioc_name *in_module = &rendezvous->name.name;

	snprintf(in_module->text, sizeof(in_module->text), "%s%s%s", name, *group ? "/" : "",
		 group);
	in_module->tag = kind | strlen(group) << 8;
	rendezvous->name.flags = berth_key_for_module(&rendezvous->key, in_module->key);
	snprintf(rendezvous->title, sizeof(rendezvous->title), "%s \"%s\"",
		 berth_rendezvous_kind_name(kind), in_module->text);
}

int berth_rendezvous_init(struct rendezvous *rendezvous, enum rendezvous_kind kind,
			  const char *name, const char *group, const char *key, const char *folder)
{
	const char *kind_name = berth_rendezvous_kind_name(kind);
	int ret;

	if (!group)
		group = "";
	if (!folder)
		folder = berth_setting_text(SETTING_SOCKET_DIR);
	if (strlen(group) > BERTH_NAME_MAX)
		return fail(-EINVAL, "a group's name has at most %d bytes", BERTH_NAME_MAX);
	if (!name || !*name || strlen(name) > BERTH_NAME_MAX)
		return fail(-EINVAL, "a %s's name must have 1 to %d bytes", kind_name,
			    BERTH_NAME_MAX);

	*rendezvous = (struct rendezvous){ .in_folder = folder, .uid = geteuid() };
	ret = folder ? check_folder(folder) : 0;
	if (!ret)
		ret = set_address(rendezvous, kind_name, name, group, folder);
	if (!ret)
		ret = berth_key_read(&rendezvous->key, key, folder || kind == RENDEZVOUS_JOB);
	if (ret)
		return ret;
	if (folder && !rendezvous->key.is_set)
		return fail(
			-ENOKEY,
			"a rendezvous in a socket folder takes a key; set BERTH_JOB_KEY or BERTH_JOB_KEY_FILE");
	set_name(rendezvous, kind, name, group);
	ret = berth_dev_probe();
	rendezvous->in_module = !ret && !folder;
	return ret == NO_MODULE ? 0 : ret;
}

/* Whether other processes may have the name in the module, where this one cannot see it. */
static bool is_isolated(const struct rendezvous *rendezvous)
{
	return !rendezvous->in_module && !rendezvous->in_folder && berth_dev_is_loaded();
}

void berth_rendezvous_explain_isolation(const struct rendezvous *rendezvous)
{
	if (is_isolated(rendezvous))
		berth_error_append(
			"; this process does not use the kernel module, so it cannot see those that do");
}

void berth_rendezvous_prove(const struct rendezvous *rendezvous, enum rendezvous_role role,
			    const unsigned char *server_nonce, const unsigned char *client_nonce,
			    unsigned char *proof)
{
	unsigned char text[1 + 2 * NONCE_BYTES] = { role };

	memcpy(text + 1, server_nonce, NONCE_BYTES);
	memcpy(text + 1 + NONCE_BYTES, client_nonce, NONCE_BYTES);
	crypto_auth_hmacsha256(proof, text, sizeof(text), rendezvous->key.bytes);
}

bool berth_rendezvous_trusts(const struct rendezvous *rendezvous, int socket, unsigned int *uid)
{
	struct ucred peer = { .uid = (uid_t)-1 };
	socklen_t length = sizeof(peer);

	getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &length);
	*uid = peer.uid;
	return rendezvous->in_folder || peer.uid == rendezvous->uid;
}

int berth_rendezvous_socket(void)
{
	int fd = private_fd(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));

	return fd < 0 ? fail_errno("cannot open a Unix socket") : fd;
}

bool berth_send_with_fds(int socket, void *data, size_t bytes, const int *fds, int count)
{
	char control[CMSG_SPACE(RENDEZVOUS_FDS * sizeof(int))] __attribute__((aligned(8))) = { 0 };
	struct iovec vector = { .iov_base = data, .iov_len = bytes };
	struct msghdr message = { .msg_iov = &vector, .msg_iovlen = 1 };

	if (count) {
		struct cmsghdr header = {
			.cmsg_len = CMSG_LEN(count * sizeof(int)),
			.cmsg_level = SOL_SOCKET,
			.cmsg_type = SCM_RIGHTS,
		};

		memcpy(control, &header, sizeof(header));
		memcpy(control + CMSG_LEN(0), fds, count * sizeof(int));
		message.msg_control = control;
		message.msg_controllen = CMSG_SPACE(count * sizeof(int));
	}
	return sendmsg(socket, &message, MSG_NOSIGNAL) == (ssize_t)bytes;
}

ssize_t berth_receive_with_fds(int socket, void *data, size_t bytes, int *fds, int count)
{
	char control[CMSG_SPACE(RENDEZVOUS_FDS * sizeof(int))] __attribute__((aligned(8)));
	struct iovec vector = { .iov_base = data, .iov_len = bytes };
	struct msghdr message = {
		.msg_iov = &vector,
		.msg_iovlen = 1,
		.msg_control = control,
		.msg_controllen = CMSG_LEN(count * sizeof(int)),
	};
	struct cmsghdr *header;
	ssize_t length;

	for (int i = 0; i < count; i++)
		fds[i] = -1;
	berth_private_fd_begin();
	length = recvmsg(socket, &message, MSG_CMSG_CLOEXEC);
	header = length >= 0 ? CMSG_FIRSTHDR(&message) : NULL;
	if (header && header->cmsg_type == SCM_RIGHTS)
		memcpy(fds, CMSG_DATA(header),
		       min_size(header->cmsg_len - CMSG_LEN(0), count * sizeof(int)));
	berth_private_fds_end(fds, count);
	return length;
}

bool berth_rendezvous_send(int socket, struct rendezvous_packet *packet, const int *fds)
{
	int sent[RENDEZVOUS_FDS], count = 0;

	packet->magic = RENDEZVOUS_MAGIC;
	packet->version = RENDEZVOUS_VERSION;
	for (int i = 0; fds && i < RENDEZVOUS_FDS; i++) {
		if (fds[i] < 0)
			continue;
		sent[count++] = fds[i];
		packet->name_fds |= i == FD_OFFERED ? 0 : 1U << i;
	}
	return berth_send_with_fds(socket, packet, sizeof(*packet), sent, count);
}

void berth_rendezvous_close_fds(int *fds)
{
	for (int i = 0; i < RENDEZVOUS_FDS; i++) {
		berth_private_fd_close(fds[i]);
		fds[i] = -1;
	}
}

/* Moves the fds that arrived to their places in @fds, if they are the ones that were listed. */
static void sort_fds(int *arrived, unsigned int listed, int *fds)
{
	bool complete = true;
	int next = 0;

	for (int i = 0; i < RENDEZVOUS_FDS; i++) {
		fds[i] = -1;
		if (!(listed & 1U << i))
			continue;
		fds[i] = arrived[next];
		arrived[next++] = -1;
		complete &= fds[i] >= 0;
	}
	berth_rendezvous_close_fds(arrived);
	if (!complete)
		berth_rendezvous_close_fds(fds);
}

ssize_t berth_rendezvous_receive(int socket, struct rendezvous_packet *packet, int *fds)
{
	int arrived[RENDEZVOUS_FDS];
	ssize_t length;

	*packet = (struct rendezvous_packet){ 0 };
	length = berth_receive_with_fds(socket, packet, sizeof(*packet), arrived, RENDEZVOUS_FDS);
	sort_fds(arrived, packet->name_fds | 1U << FD_OFFERED, fds);
	return length;
}

/* Returns the address's length. A name in the module has an abstract address, which leaves room. */
static socklen_t marker_address(const struct rendezvous *rendezvous, int index,
				struct sockaddr_un *address)
{
	size_t used = rendezvous->address_length - offsetof(struct sockaddr_un, sun_path);

	*address = rendezvous->address;
	return rendezvous->address_length + snprintf(address->sun_path + used,
						     sizeof(address->sun_path) - used, "/module%d",
						     index);
}

int berth_marker_open(const struct rendezvous *rendezvous)
{
	int socket = berth_rendezvous_socket();

	for (int index = 0; socket >= 0 && index < MARKERS; index++) {
		struct sockaddr_un address;
		socklen_t length = marker_address(rendezvous, index, &address);

		if (!bind(socket, (const struct sockaddr *)&address, length) &&
		    !listen(socket, MARKERS))
			return socket;
	}
	berth_private_fd_close(socket);
	return -1;
}

/* The packet's nonce holds the rank. No server has sent a nonce, so zeros stand for that. */
static void prove_rank(const struct rendezvous *rendezvous, const struct rendezvous_packet *packet,
		       unsigned char *proof)
{
	berth_rendezvous_prove(rendezvous, ROLE_CLIENT, (const unsigned char[NONCE_BYTES]){ 0 },
			       packet->nonce, proof);
}

static bool find_marker(const struct rendezvous *rendezvous, int index, int rank)
{
	struct rendezvous_packet packet = { 0 };
	struct sockaddr_un address;
	socklen_t length = marker_address(rendezvous, index, &address);
	int socket = berth_rendezvous_socket();
	unsigned int uid;
	bool is_found;

	if (socket < 0)
		return false;
	/* The owner of a region's marker accepts no connections, so its queue fills up. */
	if (connect(socket, (const struct sockaddr *)&address, length))
		is_found = errno == EAGAIN;
	else
		is_found = berth_rendezvous_trusts(rendezvous, socket, &uid);
	if (is_found && rank >= 0) {
		memcpy(packet.nonce, &rank, sizeof(rank));
		prove_rank(rendezvous, &packet, packet.proof);
		berth_rendezvous_send(socket, &packet, NULL);
	}
	berth_private_fd_close(socket);
	return is_found;
}

bool berth_marker_find(const struct rendezvous *rendezvous, int rank)
{
	bool is_found = false;

	if (!is_isolated(rendezvous))
		return false;
	for (int index = 0; index < MARKERS; index++)
		is_found |= find_marker(rendezvous, index, rank);
	return is_found;
}

int berth_marker_take_rank(const struct rendezvous *rendezvous, int marker)
{
	int socket = private_fd(accept4(marker, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK));
	struct rendezvous_packet packet;
	unsigned char expected[KEY_BYTES];
	unsigned int uid;
	int rank = -1;

	if (socket >= 0 && berth_rendezvous_trusts(rendezvous, socket, &uid) &&
	    !berth_await_readable(socket, berth_deadline(ANSWER_NS)) &&
	    recv(socket, &packet, sizeof(packet), 0) == sizeof(packet)) {
		prove_rank(rendezvous, &packet, expected);
		if (!crypto_verify_32(expected, packet.proof))
			memcpy(&rank, packet.nonce, sizeof(rank));
	}
	berth_private_fd_close(socket);
	return rank;
}

/* A rank checks for markers itself, once it can make the job fail for those that have joined it. */
static int check_region_markers(const struct rendezvous *rendezvous)
{
	if ((rendezvous->name.name.tag & 0xff) != RENDEZVOUS_REGION ||
	    !berth_marker_find(rendezvous, -1))
		return 0;
	return fail(
		-ENODEV,
		"%s is in the kernel module, which this process does not use; give it /dev/berth, or set BERTH_SOCKET_DIR for all processes",
		rendezvous->title);
}

int berth_rendezvous_pause(int64_t deadline, int64_t *pause_ns)
{
	*pause_ns = (int64_t)min_size(*pause_ns * 2 + BERTH_MSEC / 10, 2 * WATCH_TICK_NS);
	return berth_pause(*pause_ns, deadline);
}

int berth_rendezvous_join(const struct rendezvous *rendezvous, int64_t deadline,
			  struct rendezvous_server **server, struct access *access)
{
	int64_t pause_ns = 0;
	int ret;

	do {
		ret = berth_rendezvous_connect(rendezvous, deadline, access);
		if (ret != -ENOENT && ret != -EAGAIN)
			return ret;
		ret = ret == -ENOENT ? check_region_markers(rendezvous) : 0;
		if (ret)
			return ret;
		ret = server ? berth_server_reserve(rendezvous, server) : -EEXIST;
		if (ret != -EEXIST)
			return ret;
		ret = berth_rendezvous_pause(deadline, &pause_ns);
	} while (!ret);
	berth_wait_explain(ret, "%s to be published", rendezvous->title);
	berth_rendezvous_explain_isolation(rendezvous);
	return ret;
}

int berth_rendezvous_join_existing(const struct rendezvous *rendezvous, int64_t deadline,
				   struct access *access)
{
	int64_t pause_ns = 0;
	int ret;

	while ((ret = berth_rendezvous_connect(rendezvous, deadline, access)) == -EAGAIN) {
		ret = berth_rendezvous_pause(deadline, &pause_ns);
		if (ret)
			return berth_wait_explain(ret, "%s to answer", rendezvous->title);
	}
	if (ret == -ENOENT) {
		berth_error_set(
			"there is no %s: its creator is gone, or is another user or in another container",
			rendezvous->title);
		berth_rendezvous_explain_isolation(rendezvous);
	}
	return ret;
}
