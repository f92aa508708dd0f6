// SPDX-License-Identifier: MIT
/*
 * Finding rank 0 through the caller's key-value store. Rank 0 puts one value there:
 *
 *	[ADDRESS,ADDRESS]:PORT KEY
 *
 * The key is left out if the user gave one. A join that is repeated listens on another port and
 * replaces the value, so the other ranks read it again before each attempt.
 */
#include <sodium.h>
#include <stdio.h>

#include "peer_table.h"

#define STORE_KEY_BYTES (2 * BERTH_NAME_MAX + 32)

static const char *name_entry(const struct peer_table *table, char *name)
{
	snprintf(name, STORE_KEY_BYTES, "berth%s/%s/%s",
		 table->identity->is_for_newcomers ? "-newcomers" : "", table->opts->job,
		 table->opts->group ?: "");
	return name;
}

static bool user_has_key(const struct peer_table *table)
{
	return table->users_key || berth_setting_text(SETTING_JOB_KEY) ||
	       berth_setting_text(SETTING_JOB_KEY_FILE);
}

size_t berth_format_addresses(const struct peer_address *addresses, char *text, size_t capacity)
{
	char one[IP_TEXT_BYTES];
	size_t length = 0;

	for (int i = 0; i < addresses->address_count; i++)
		length += snprintf(text + length, capacity - length, "%c%s", i ? ',' : '[',
				   berth_ip_format(addresses->addresses[i], one));
	return length + snprintf(text + length, capacity - length, "]");
}

/* The other ranks also start with their own address and key, until they have read rank 0's. */
int berth_store_prepare(struct peer_table *table)
{
	struct identity *identity = table->identity;
	unsigned char key[sizeof(identity->key) / 2];
	struct peer_address own;
	int ret = berth_list_own_addresses(&own, NULL);

	berth_format_addresses(&own, identity->address, sizeof(identity->address));
	table->opts->address = identity->address;
	table->users_key = table->opts->key;
	if (ret || user_has_key(table))
		return ret;
	ret = berth_random_bytes(key, sizeof(key));
	table->opts->key = sodium_bin2hex(identity->key, sizeof(identity->key), key, sizeof(key));
	return ret;
}

int berth_store_publish(struct peer_table *table, uint16_t port)
{
	const struct berth_store *store = table->opts->store;
	char name[STORE_KEY_BYTES], value[BERTH_STORE_VALUE_MAX];
	int ret;

	snprintf(value, sizeof(value), "%s:%u %s", table->identity->address, port,
		 table->identity->key);
	ret = store->set(store->arg, name_entry(table, name), value);
	return ret ? fail(ret < 0 ? ret : -EIO, "the store could not set %s: %s", name,
			  strerror(ret < 0 ? -ret : EIO))
		   : 0;
}

int berth_store_read(struct peer_table *table)
{
	const struct berth_store *store = table->opts->store;
	char name[STORE_KEY_BYTES], value[BERTH_STORE_VALUE_MAX + 1], *key;
	struct identity *identity = table->identity;
	int length = store->get(store->arg, name_entry(table, name), value);

	if (length == -ENOENT)
		return -ENOENT;
	if (length < 0)
		return fail(length == -EAGAIN ? -EIO : length, "the store could not get %s: %s",
			    name, strerror(-length));
	value[min_size(length, BERTH_STORE_VALUE_MAX)] = '\0';
	key = strchr(value, ' ');
	if (*value != '[' || !key || (size_t)(key - value) >= sizeof(identity->address) ||
	    strlen(key + 1) >= sizeof(identity->key))
		return fail(-EPROTO, "the store's value for %s is not one that berth set", name);
	*key++ = '\0';
	memcpy(identity->address, value, key - value);
	memcpy(identity->key, key, strlen(key) + 1);
	table->opts->key = *key ? identity->key : table->users_key;
	return berth_peer_table_configure(table);
}
