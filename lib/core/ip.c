// SPDX-License-Identifier: MIT
/* IP addresses as text. */
#include <arpa/inet.h>

#include "internal.h"

_Static_assert(IP_TEXT_BYTES == INET6_ADDRSTRLEN, "any address fits");

const char *berth_ip_format(const void *address, char text[IP_TEXT_BYTES])
{
	struct in6_addr ip;

	memcpy(&ip, address, sizeof(ip));
	if (IN6_IS_ADDR_V4MAPPED(&ip))
		inet_ntop(AF_INET, ip.s6_addr + 12, text, IP_TEXT_BYTES);
	else
		inet_ntop(AF_INET6, &ip, text, IP_TEXT_BYTES);
	return text;
}
