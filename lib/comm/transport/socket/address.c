// SPDX-License-Identifier: MIT
/* Converting and formatting addresses, and parsing that of the rendezvous server. */
#include <arpa/inet.h>
#include <netdb.h>
#include <stdarg.h>
#include <stdio.h>

#include "socket.h"

/* The default ports lie below both the kernel's ephemeral ports and PyTorch's usual ones. */
#define FIRST_PORT 20000
#define PORT_COUNT 9000

void berth_list_append(char *list, size_t capacity, const char *format, ...)
{
	size_t length = strlen(list);
	va_list args;

	if (length && length + 2 < capacity)
		length += snprintf(list + length, capacity - length, ", ");
	va_start(args, format);
	vsnprintf(list + length, capacity - length, format, args);
	va_end(args);
}

static bool is_ipv4(const struct address *address)
{
	return IN6_IS_ADDR_V4MAPPED(&address->ip);
}

socklen_t berth_address_to_socket(const struct address *address, union socket_address *out)
{
	if (!is_ipv4(address)) {
		out->six = (struct sockaddr_in6){ .sin6_family = AF_INET6,
						  .sin6_port = htons(address->port),
						  .sin6_addr = address->ip };
		return sizeof(out->six);
	}
	out->four = (struct sockaddr_in){ .sin_family = AF_INET, .sin_port = htons(address->port) };
	memcpy(&out->four.sin_addr, address->ip.s6_addr + 12, 4);
	return sizeof(out->four);
}

bool berth_address_from_socket(const struct sockaddr *in, struct address *address)
{
	const union socket_address *either = (const union socket_address *)in;

	*address = (struct address){ .ip.s6_addr = { [10] = 0xff, [11] = 0xff } };
	if (in && in->sa_family == AF_INET6) {
		address->ip = either->six.sin6_addr;
		address->port = ntohs(either->six.sin6_port);
	} else if (in && in->sa_family == AF_INET) {
		memcpy(address->ip.s6_addr + 12, &either->four.sin_addr, 4);
		address->port = ntohs(either->four.sin_port);
	} else {
		return false;
	}
	return true;
}

bool berth_address_is_loopback(const struct address *address)
{
	return is_ipv4(address) ? address->ip.s6_addr[12] == 127
				: IN6_IS_ADDR_LOOPBACK(&address->ip);
}

const char *berth_address_format(const struct address *address, char *text)
{
	char ip[IP_TEXT_BYTES];

	snprintf(text, ADDRESS_TEXT_BYTES, is_ipv4(address) ? "%s:%u" : "[%s]:%u",
		 berth_ip_format(&address->ip, ip), address->port);
	return text;
}

static void derive_ports(struct join_address *join_address, const unsigned char *name)
{
	int64_t taken = 0;
	uint32_t next;

	/* If it is malformed, PyTorch is not listening there either. */
	berth_setting_number(SETTING_MASTER_PORT, &taken);
	memcpy(&next, name, sizeof(next));
	for (next %= PORT_COUNT; join_address->port_count < (int)ARRAY_SIZE(join_address->ports);
	     next++)
		if (FIRST_PORT + next != taken)
			join_address->ports[join_address->port_count++] = FIRST_PORT + next;
}

static bool is_written_as_loopback(const char *host)
{
	struct in6_addr six;
	struct in_addr four;

	if (inet_pton(AF_INET, host, &four) == 1)
		return ntohl(four.s_addr) >> 24 == 127;
	if (inet_pton(AF_INET6, host, &six) == 1)
		return IN6_IS_ADDR_LOOPBACK(&six);
	return !strcasecmp(host, "localhost");
}

int berth_join_address_parse(struct join_address *join_address, const char *text,
			     const unsigned char *name)
{
	const char *host = text + (*text == '['), *end = strchr(text, *text == '[' ? ']' : ':');
	const char *rest;
	uint64_t port = 0;

	/* Text with two or more colons is an IPv6 address without a port. */
	if (*text != '[' && (!end || strchr(end + 1, ':')))
		end = strchr(text, '\0');
	rest = end ? end + (*text == '[') : "?";
	if (*rest == ':') {
		rest++;
		if (!berth_scan_number(&rest, UINT16_MAX, &port) || !port)
			rest = "?";
	}
	if (!end || *rest || end == host || end - host >= (ptrdiff_t)sizeof(join_address->hosts) ||
	    strpbrk(text, " \t\n/"))
		return fail(
			-EINVAL,
			"the address \"%.200s\" is not HOST, HOST:PORT or [IPV6]:PORT, with a port from 1 to 65535",
			text);

	*join_address = (struct join_address){ .ports = { port }, .port_count = port != 0 };
	memcpy(join_address->hosts, host, end - host);
	join_address->loopback = is_written_as_loopback(join_address->hosts);
	if (!port)
		derive_ports(join_address, name);
	return 0;
}

bool berth_net_is_loopback(const char *address)
{
	static const unsigned char any_name[NAME_BYTES];
	struct join_address join_address;

	return !berth_join_address_parse(&join_address, address, any_name) && join_address.loopback;
}

int berth_join_address_resolve(const struct join_address *join_address, struct address *addresses,
			       int capacity, char *tried, size_t tried_bytes)
{
	const struct addrinfo hints = { .ai_socktype = SOCK_STREAM };
	char hosts[sizeof(join_address->hosts)], *rest = hosts;
	int count = 0;

	memcpy(hosts, join_address->hosts, sizeof(hosts));
	for (const char *host; (host = strsep(&rest, ","));) {
		struct addrinfo *found;
		int error = getaddrinfo(host, NULL, &hints, &found);

		if (error) {
			berth_list_append(tried, tried_bytes, "%s (%s)", host, gai_strerror(error));
			continue;
		}
		for (const struct addrinfo *one = found; one && count < capacity;
		     one = one->ai_next)
			count += berth_address_from_socket(one->ai_addr, &addresses[count]);
		freeaddrinfo(found);
	}
	return count;
}
