// SPDX-License-Identifier: MIT
/* Keys, from the caller or the job's settings. */
#include <sodium.h>

#include "internal.h"

#define MIN_KEY_LENGTH 16

_Static_assert(KEY_BYTES == crypto_auth_hmacsha256_KEYBYTES, "keys and proofs are one hash long");

static int hash_key(struct key *key, const char *text, const char *source)
{
	if (strlen(text) < MIN_KEY_LENGTH)
		return fail(
			-EINVAL,
			"%s is shorter than %d characters; \"openssl rand -hex 16\" makes a good one",
			source, MIN_KEY_LENGTH);
	crypto_hash_sha256(key->bytes, (const unsigned char *)text, strlen(text));
	key->is_set = true;
	return 0;
}

static int read_key_file(struct key *key, const char *path)
{
	char *text = berth_file_read("%s", path);
	int ret;

	if (!text)
		return fail_errno("cannot read BERTH_JOB_KEY_FILE=%s", path);
	/* Some editors start a file with a byte-order mark. */
	ret = hash_key(key, text + (strncmp(text, "\xef\xbb\xbf", 3) ? 0 : 3),
		       "the key in BERTH_JOB_KEY_FILE");
	/* It has ended at its first zero byte. */
	if (ret && (starts_with(text, "\xff\xfe") || starts_with(text, "\xfe\xff")))
		berth_error_set("BERTH_JOB_KEY_FILE=%s is UTF-16; save it as UTF-8", path);
	explicit_bzero(text, strlen(text));
	free(text);
	return ret;
}

int berth_key_read(struct key *key, const char *given, bool or_the_jobs)
{
	const char *text = berth_setting_text(SETTING_JOB_KEY);
	const char *path = berth_setting_text(SETTING_JOB_KEY_FILE);

	*key = (struct key){ 0 };
	if (given)
		return hash_key(key, given, "the key");
	if (or_the_jobs && text)
		return hash_key(key, text, "BERTH_JOB_KEY");
	return or_the_jobs && path ? read_key_file(key, path) : 0;
}

/* Persistent regions outlive a release of the library, so this never changes. */
uint32_t berth_key_for_module(const struct key *key, uint8_t *bytes)
{
	memcpy(bytes, key->bytes, BERTH_IOC_KEY_BYTES);
	return key->is_set ? BERTH_IOC_F_KEYED : 0;
}
