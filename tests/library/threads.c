/* Two models, called from more OpenMP threads than there are workspaces, with floating-point traps on.
   Reads rows from x.bin, checks that every way of calling agrees, and writes first.bin and second.bin. */
#define _GNU_SOURCE
#include <fenv.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "first/first.h"
#include "second/second.h"

enum { ROWS = 230, CALLS = 600 };
static float x[ROWS][first_x_size], y[ROWS][first_y_size], z[ROWS][second_y_size];

static int transfer(const char *name, void *data, size_t size, int writes) {
  FILE *file = fopen(name, writes ? "wb" : "rb");
  return !file || (writes ? fwrite(data, size, 1, file) : fread(data, size, 1, file)) != 1 || fclose(file);
}

int main(void) {
  if (transfer("x.bin", x, sizeof x, 0)) return 100;
  int status = first_predict(*x, *y, ROWS), wrong = 0;
  if (status) {
    puts(first_message(status));
    return status;
  }
  feclearexcept(FE_ALL_EXCEPT);
  feenableexcept(FE_INVALID | FE_DIVBYZERO | FE_OVERFLOW);
  int traps = fegetexcept();
  wrong += second_predict(*x, *z, ROWS) || fetestexcept(FE_ALL_EXCEPT) || fegetexcept() != traps;
#ifdef _OPENMP
#pragma omp parallel for reduction(+ : wrong)
  for (int call = 0; call < CALLS; call++) {
    int start = call % 7, rows = call % 3 ? ROWS - start : 1;
    float own[ROWS][first_y_size];
    char *workspace = call % 5 ? NULL : (char *)malloc(first_workspace_bytes + 1);
    wrong += workspace ? first_predict_in(x[start], *own, rows, workspace + 1) : first_predict(x[start], *own, rows);
    wrong += memcmp(own, y[start], rows * sizeof *own) != 0;
    free(workspace);
  }
#endif
  puts(first_instructions());
  return wrong ? 101 : transfer("first.bin", y, sizeof y, 1) || transfer("second.bin", z, sizeof z, 1);
}
