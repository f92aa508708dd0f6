// SPDX-License-Identifier: MIT
/* berth cache ls and show. */
#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "cache.h"

/* How much the text output shows of a value that is not a list of profile results. */
#define SHOWN_BYTES 64

struct category {
	char *name;
	uint64_t entries, bytes, damaged;
	int64_t written_ns;
};

struct listing {
	const struct cache_request *request;
	struct category *categories;
	size_t count;
};

static const char *date_of(int64_t ns)
{
	static char text[32];
	time_t seconds = ns / BERTH_SEC;
	struct tm parts;

	strftime(text, sizeof(text), "%Y-%m-%dT%H:%M:%SZ", gmtime_r(&seconds, &parts));
	return text;
}

/* Cache files may come from anywhere, so never send their control codes to a terminal. */
static void print_escaped(const void *data, size_t bytes)
{
	for (const unsigned char *at = data; bytes--; at++)
		printf(*at >= ' ' && *at <= '~' && *at != '\\' ? "%c" : "\\x%02x", *at);
}

static json_t *json_hex(const void *data, size_t bytes)
{
	static const char digits[] = "0123456789abcdef";
	const unsigned char *from = data;
	char *text = malloc(2 * bytes + 1);
	json_t *json;

	for (size_t i = 0; text && i < bytes; i++) {
		text[2 * i] = digits[from[i] >> 4];
		text[2 * i + 1] = digits[from[i] & 15];
	}
	json = json_stringn(text, 2 * bytes);
	free(text);
	return json;
}

static int count_entry(void *context, const struct berth_cache_entry *entry)
{
	struct listing *listing = context;
	struct category *category =
		listing->count ? &listing->categories[listing->count - 1] : NULL;

	if (!category || strcmp(category->name, entry->category) != 0) {
		if (!category_matches(listing->request, entry->category))
			return 0;
		category = reallocarray(listing->categories, listing->count + 1, sizeof(*category));
		if (!category)
			return -ENOMEM;
		listing->categories = category;
		category += listing->count++;
		*category = (struct category){ .name = strdup(entry->category) };
		if (!category->name)
			return -ENOMEM;
	}
	if (entry->flags & BERTH_CACHE_ENTRY_IS_DAMAGED) {
		category->damaged++;
		return 0;
	}
	category->entries++;
	category->bytes += entry->key_bytes + entry->value_bytes;
	if (entry->written_ns > category->written_ns)
		category->written_ns = entry->written_ns;
	return 0;
}

static int print_listing_json(const struct listing *listing)
{
	json_t *array = json_array();

	for (size_t i = 0; i < listing->count; i++) {
		const struct category *category = &listing->categories[i];

		json_array_append_new(
			array, json_pack("{so sI sI sI ss?}", "category", json_text(category->name),
					 "entries", (json_int_t)category->entries, "bytes",
					 (json_int_t)category->bytes, "damaged",
					 (json_int_t)category->damaged, "written",
					 category->entries ? date_of(category->written_ns) : NULL));
	}
	return print_json(array);
}

static int print_listing(const struct listing *listing)
{
	printf("%9s  %10s  %-10s  %s\n", "entries", "size", "written", "category");
	for (size_t i = 0; i < listing->count; i++) {
		const struct category *category = &listing->categories[i];

		printf("%9" PRIu64 "  %10s  %-10.10s  ", category->entries,
		       human_bytes(category->bytes),
		       category->entries ? date_of(category->written_ns) : "-");
		print_escaped(category->name, strlen(category->name));
		if (category->damaged)
			printf(" (and %" PRIu64 " damaged)", category->damaged);
		putchar('\n');
	}
	return EXIT_DONE;
}

int list_categories(struct berth_cache *cache, const struct cache_request *request)
{
	struct listing listing = { .request = request };
	int ret = berth_cache_walk(cache, NULL, count_entry, &listing, request->timeout_ns);

	if (ret)
		ret = complain_of_cache(ret);
	else
		ret = request->json ? print_listing_json(&listing) : print_listing(&listing);
	for (size_t i = 0; i < listing.count; i++)
		free(listing.categories[i].name);
	free(listing.categories);
	return ret;
}

struct showing {
	const struct cache_request *request;
	FILE *copy; /* of the entries that match */
	uint64_t entries;
};

/* Returns NULL if the value is not a list of profile results. */
static struct berth_profile_result *decode(const struct berth_cache_entry *entry, size_t *count)
{
	struct berth_profile_result *results;

	if (entry->flags ||
	    berth_profile_decode(entry->value, entry->value_bytes, NULL, 0, count) != -EMSGSIZE) {
		*count = 0;
		return NULL;
	}
	results = calloc(*count, sizeof(*results));
	if (!results)
		exit(complain(EXIT_FAILED, "out of memory"));
	results->size = sizeof(*results);
	berth_profile_decode(entry->value, entry->value_bytes, results, *count, count);
	return results;
}

static json_t *result_to_json(const struct berth_profile_result *result)
{
	json_t *descriptor = json_null();

	if (result->flags & BERTH_PROFILE_RESULT_DESCRIPTOR)
		descriptor = json_pack("{sI sI so}", "handle_type", (json_int_t)result->handle_type,
				       "algorithm_type", (json_int_t)result->algorithm_type,
				       "params", json_hex(result->params, result->param_bytes));
	return json_pack("{so sI sf so so}", "algorithm", json_text(result->name), "attributes",
			 (json_int_t)result->attributes, "seconds", result->seconds,
			 "workspace_bytes",
			 result->workspace_bytes > INT64_MAX
				 ? json_real((double)result->workspace_bytes)
				 : json_integer((json_int_t)result->workspace_bytes),
			 "descriptor", descriptor);
}

/* Entries are printed one at a time, since a million would not fit in one JSON tree. */
static void print_entry_json(const struct berth_cache_entry *entry,
			     const struct berth_profile_result *results, size_t count)
{
	json_t *json, *array = count ? json_array() : json_null();

	for (size_t i = 0; i < count; i++)
		json_array_append_new(array, result_to_json(&results[i]));
	json = json_pack("{so so so ss sb so}", "category", json_text(entry->category), "key",
			 json_hex(entry->key, entry->key_bytes), "value",
			 json_hex(entry->value, entry->value_bytes), "written",
			 date_of(entry->written_ns), "damaged",
			 (int)(entry->flags & BERTH_CACHE_ENTRY_IS_DAMAGED), "results", array);
	if (!json)
		exit(complain(EXIT_FAILED, "out of memory"));
	json_dumpf(json, stdout, JSON_REAL_PRECISION(15));
	json_decref(json);
}

static void print_result(const struct berth_profile_result *result)
{
	static const char *const attributes[] = { "reproducible", "naive", "depends on shape",
						  "depends on batch" };
	uint32_t others = result->attributes & -(1U << ARRAY_SIZE(attributes));

	printf("    %12.3f us  %10s  ", result->seconds * 1e6,
	       human_bytes(result->workspace_bytes));
	print_escaped(result->name, strlen(result->name));
	if (result->flags & BERTH_PROFILE_RESULT_DESCRIPTOR)
		printf(" (handle %u, type %u)", result->handle_type, result->algorithm_type);
	for (size_t i = 0; i < ARRAY_SIZE(attributes); i++)
		if (result->attributes & 1U << i)
			printf(", %s", attributes[i]);
	if (others)
		printf(", attributes %#x", others);
	putchar('\n');
}

static void print_entry(const struct berth_cache_entry *entry,
			const struct berth_profile_result *results, size_t count)
{
	const unsigned char *value = entry->value;

	printf("  ");
	print_escaped(entry->key, entry->key_bytes);
	putchar('\n');
	for (size_t i = 0; i < count; i++)
		print_result(&results[i]);
	if (count)
		return;
	printf("    %s%zu bytes", entry->flags ? "damaged, " : "", entry->value_bytes);
	for (size_t i = 0; i < entry->value_bytes && i < SHOWN_BYTES; i++)
		printf("%s%02x", i ? "" : ": ", value[i]);
	puts(entry->value_bytes > SHOWN_BYTES ? "..." : "");
}

/* The walk holds a lock, and printing could block on a pager for hours. So this only copies. */
static int copy_entry(void *context, const struct berth_cache_entry *entry)
{
	struct showing *showing = context;

	if (!category_matches(showing->request, entry->category))
		return 0;
	showing->entries++;
	fwrite(entry, sizeof(*entry), 1, showing->copy);
	fwrite(entry->category, strlen(entry->category) + 1, 1, showing->copy);
	fwrite(entry->key, entry->key_bytes, 1, showing->copy);
	fwrite(entry->value, entry->value_bytes, 1, showing->copy);
	return ferror(showing->copy) ? -ENOMEM : 0;
}

static void print_copy(const struct showing *showing, const char *at)
{
	bool json = showing->request->json;
	const char *heading = NULL;

	fputs(json ? "[" : "", stdout);
	for (uint64_t i = 0; i < showing->entries; i++) {
		struct berth_profile_result *results;
		struct berth_cache_entry entry;
		size_t count;

		memcpy(&entry, at, sizeof(entry));
		entry.category = at += sizeof(entry);
		entry.key = at += strlen(at) + 1;
		entry.value = at += entry.key_bytes;
		at += entry.value_bytes;

		if (json) {
			fputs(i ? ",\n  " : "\n  ", stdout);
		} else if (!heading || strcmp(heading, entry.category) != 0) {
			heading = entry.category;
			print_escaped(heading, strlen(heading));
			putchar('\n');
		}
		results = decode(&entry, &count);
		(json ? print_entry_json : print_entry)(&entry, results, count);
		free(results);
	}
	fputs(!json ? "" : showing->entries ? "\n]\n" : "]\n", stdout);
}

int show_entries(struct berth_cache *cache, const struct cache_request *request)
{
	char *copy = NULL;
	size_t bytes;
	struct showing showing = { .request = request, .copy = open_memstream(&copy, &bytes) };
	int ret;

	if (!showing.copy)
		return complain(EXIT_FAILED, "out of memory");
	ret = berth_cache_walk(cache, NULL, copy_entry, &showing, request->timeout_ns);
	if (fclose(showing.copy))
		ret = complain(EXIT_FAILED, "out of memory");
	else if (ret)
		ret = complain_of_cache(ret);
	else if (request->pattern && !showing.entries)
		ret = complain(
			EXIT_USAGE,
			"no category matches \"%s\"; berth cache ls lists them, and --db chooses the file",
			request->pattern);
	else
		print_copy(&showing, copy);
	free(copy);
	return ret;
}
