// Reads a text on stdin, and prints its features as one line of JSON.

#include <ctype.h>
#include <math.h>
#include <stdint.h>
#include <stdio.h>

enum { BUCKETS = 32, CHUNK = 1 << 16 };

static const uint32_t FNV_START = 2166136261u, FNV_PRIME = 16777619u;

static unsigned long bytes, lines, words, letters, byte_counts[256], buckets[BUCKETS];

static void take(int byte) {
  static uint32_t hash;
  static int is_in_word;
  if (isalpha(byte)) {
    hash = ((is_in_word ? hash : FNV_START) ^ (uint32_t)tolower(byte)) * FNV_PRIME;
    letters++;
  } else if (is_in_word) {
    buckets[hash % BUCKETS]++;
    words++;
  }
  is_in_word = isalpha(byte);
}

static double entropy(void) {
  double bits = 0;
  for (int byte = 0; byte < 256; byte++) {
    double share = (double)byte_counts[byte] / bytes;
    if (share > 0) bits -= share * log2(share);
  }
  return bits;
}

int main(void) {
  static unsigned char chunk[CHUNK];
  for (size_t size; (size = fread(chunk, 1, CHUNK, stdin)) > 0; bytes += size) {
    for (size_t at = 0; at < size; at++) {
      byte_counts[chunk[at]]++;
      lines += chunk[at] == '\n';
      take(chunk[at]);
    }
  }
  take(' ');
  if (words == 0) {
    fputs("the text has no words\n", stderr);
    return 1;
  }
  printf("{\"bytes\": %lu, \"lines\": %lu, \"words\": %lu, ", bytes, lines, words);
  printf("\"word_length\": %.4f, \"entropy\": %.4f, ", (double)letters / words, entropy());
  printf("\"hashed_words\": [");
  for (int bucket = 0; bucket < BUCKETS; bucket++) printf(bucket ? ", %lu" : "%lu", buckets[bucket]);
  puts("]}");
  return 0;
}
