// SPDX-License-Identifier: MIT
/* The cases of the cache group, the same for every contestant. usage: cache-NAME FOLDER */
#include <stdint.h>
#include <unistd.h>

#include "cache.h"
#include "turns.h"

#define STORED 100000
#define IN_USE 1000

static const char *folder;

/* Distinct for each number, and in no order. */
static void make_key(uint32_t number, char *key)
{
	uint32_t mixed = number * 2654435761U;
	char text[KEY_BYTES + 1] = "";

	snprintf(text, sizeof(text), "%u,%u,%u,56;Float16|256,64,3,3;Float16|", mixed >> 22,
		 mixed >> 11 & 2047, mixed & 2047);
	memcpy(key, text, KEY_BYTES);
}

/* Reads a word from each cache line of the value. */
static bool is_value_of(uint32_t number, const char *value)
{
	static const int offsets[] = { 0, 64, 128, VALUE_BYTES - 4 };
	uint32_t wrong = !value;

	for (int i = 0; value && i < 4; i++) {
		uint32_t word;

		memcpy(&word, value + offsets[i], sizeof(word));
		wrong |= word ^ (number + offsets[i] / 4);
	}
	return !wrong;
}

static void write_number(uint32_t number, FILE *file)
{
	fwrite(&number, sizeof(number), 1, file);
}

/* Writes the file to import, unless an earlier turn has. */
static const char *input_of(uint32_t count)
{
	static char path[4096];
	char key[KEY_BYTES];
	FILE *file;

	snprintf(path, sizeof(path), "%s/input-%u", folder, count);
	file = fopen(path, "wxe");
	if (!file)
		return path;
	write_number(1, file);
	write_number(strlen(CATEGORY), file);
	fputs(CATEGORY, file);
	write_number(count, file);
	for (uint32_t number = 0; number < count; number++) {
		uint32_t value[VALUE_BYTES / 4];

		for (int i = 0; i < VALUE_BYTES / 4; i++)
			value[i] = number + i;
		make_key(number, key);
		write_number(KEY_BYTES, file);
		fwrite(key, KEY_BYTES, 1, file);
		write_number(VALUE_BYTES, file);
		fwrite(value, VALUE_BYTES, 1, file);
	}
	/* Or the first import's sync would pay for it. */
	if (fflush(file) || fsync(fileno(file)) || fclose(file))
		exit(1);
	return path;
}

static const char *store_path(uint32_t count)
{
	static char path[4096];

	snprintf(path, sizeof(path), "%s/store-%u", folder, count);
	return path;
}

static bool has_entry(uint32_t number)
{
	char key[KEY_BYTES];

	make_key(number, key);
	return is_value_of(number, store_get(key));
}

/* For each entry. */
static double time_import(uint32_t count)
{
	const char *input = input_of(count), *path = store_path(count);
	bool right = true;
	double ns;

	unlink(path);
	ns = turns_now_ns();
	store_import(path, input);
	ns = turns_now_ns() - ns;
	store_open(path);
	for (uint32_t number = 0; number < count; number += 97)
		right &= has_entry(number);
	store_close();
	return right ? ns / count : -1;
}

static const char *made_store(uint32_t count)
{
	if (access(store_path(count), F_OK))
		store_import(store_path(count), input_of(count));
	return store_path(count);
}

/* To open, get one entry and close. */
static double time_open(uint32_t count)
{
	const char *path = made_store(count);
	double start = turns_now_ns();
	uint32_t done = 0;
	bool right = true;

	do {
		store_open(path);
		right &= has_entry(++done * 7919 % count);
		store_close();
	} while (turns_now_ns() - start < TURN_NS);
	return right ? (turns_now_ns() - start) / done : -1;
}

/* A lap gets each entry in use, in the same order, as the layers of a model would. */
static double time_gets(bool first_lap)
{
	static char keys[IN_USE][KEY_BYTES];
	double start, ns = 0;
	bool right = true;
	long laps = 0;

	for (uint32_t i = 0; i < IN_USE; i++)
		make_key(i * (STORED / IN_USE), keys[i]);
	store_open(made_store(STORED));
	start = turns_now_ns();
	while (first_lap ? !laps : ns < TURN_NS) {
		for (uint32_t i = 0; i < IN_USE; i++)
			right &= is_value_of(i * (STORED / IN_USE), store_get(keys[i]));
		if (!laps++ && !first_lap)
			start = turns_now_ns();
		ns = turns_now_ns() - start;
	}
	store_close();
	return right ? ns / IN_USE / (double)(laps - !first_lap) : -1;
}

static double run_case(const char *name)
{
	uint32_t count = strtoul(strrchr(name, '.') + 1, NULL, 10);

	if (!strcmp(name, "cache.hit\n") || !strcmp(name, "cache.first\n"))
		return time_gets(strstr(name, "first"));
	if (count && strstr(name, "cache.open.") == name)
		return time_open(count);
	return count && strstr(name, "cache.import.") == name ? time_import(count) : -1;
}

int main(int argc, char **argv)
{
	char name[64];

	if (argc != 2)
		return 2;
	folder = argv[1];
	turns_open(folder, 0);
	while (turns_next(name, sizeof(name)))
		turns_answer(strchr(name, '.') ? run_case(name) : -1);
	return 0;
}
