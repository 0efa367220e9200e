// For each place in the text on stdin, finds the longest passage ending there that came before.
// It compares every pair of places, so the time goes with the square of the text's length.

#include <stdio.h>

enum { MOST = 1 << 17 };

static unsigned char text[MOST];
static unsigned short longest[MOST];

int main(void) {
  int size = fread(text, 1, MOST, stdin), best = 0;
  for (int gap = 1; gap < size; gap++) {
    for (int at = gap, run = 0; at < size; at++) {
      run = text[at] == text[at - gap] ? run + 1 : 0;
      if (run > longest[at]) longest[at] = run;
    }
  }
  long total = 0;
  for (int at = 0; at < size; at++) {
    total += longest[at];
    if (longest[at] > longest[best]) best = at;
  }
  printf("%ld %.*s\n", total, longest[best], text + best + 1 - longest[best]);
}
