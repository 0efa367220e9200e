// Does what the first word on stdin says. It exits with 0 only if it got away with that.

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <time.h>
#include <unistd.h>
#ifndef __wasi__
#include <arpa/inet.h>
#endif

extern char **environ;
static char word[16], detail[4096], block[1 << 16];

static int is(const char *name) { return strcmp(word, name) == 0; }

static int unless(int has_failed) {
  if (has_failed) perror(word);
  return has_failed;
}

static int connect_to(int port) {
#ifdef __wasi__
  // WASI cannot make a socket, so try each that the module could have been handed.
  for (int file = 0; file < 16; file++)
    if (send(file, "x", 1, 0) >= 0) return 0;
  return -1;
#else
  struct sockaddr_in place = {AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}};
  return connect(socket(AF_INET, SOCK_STREAM, 0), (struct sockaddr *)&place, sizeof place);
#endif
}

static void show(const char *path) {
  FILE *file = fopen(path, "r");
  if (unless(!file)) exit(1);
  fwrite(block, 1, fread(block, 1, sizeof block, file), stdout);
}

int main(int count, char **arguments) {
  if (scanf("%15s %4095s", word, detail) < 1) return 0;
  if (is("echo")) fputs(detail, stdout);
  if (is("exit")) return fputs("giving up", stderr), atoi(detail);
  if (is("read")) show(detail);
  if (is("write")) return unless(!fopen(detail, "w"));
  if (is("connect")) return unless(connect_to(atoi(detail)) < 0);
  if (is("sleep")) sleep(atoi(detail));
  if (is("copy"))
    for (size_t size; (size = fread(block, 1, sizeof block, stdin));) fwrite(block, 1, size, stdout);
  while (is("loop")) block[0] = *(volatile char *)word;
  while (is("babble")) fwrite(block, 1, sizeof block, detail[0] ? stderr : stdout);
  while (is("hoard")) {
    char *volatile taken = malloc(1 << 20);
    if (!taken) abort();
    memset(taken, 1, 1 << 20);
  }
  if (is("look")) {
    for (int at = 1; at < count; at++) printf("%s\n", arguments[at]);
    for (char **each = environ; *each; each++) printf("%s\n", *each);
  }
#ifdef __wasi__
  if (is("sleep")) printf("%lld", (long long)time(NULL));
  if (is("draw")) printf("%08x", arc4random());
#else
  if (is("fork")) {
    int children = 0;
    for (pid_t child; children < 100 && (child = fork()) >= 0; children++)
      if (child == 0) pause();
    printf("%d", children);
  }
#endif
  return 0;
}
