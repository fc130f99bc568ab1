/* Calls classifier.mlir from C:
     layline compile examples/classifier.mlir -o classifier.o
     cc -I. examples/classifier.c classifier.o -lm -pthread -o classifier */
#include <stdio.h>

#include "classifier.h"

static float x[3][256], w1[256][512], b1[512], w2[512][10];

int main(void) {
  for (int i = 0; i < 3; i++) x[i][i] = w1[i][i] = w2[i][i] = 2;

  classifier_model *model;
  const int64_t x_shape[] = {3, 256};
  const float *scores;
  int64_t shape[2];
  int status = classifier_create(&model, 0);
  if (!status) status = classifier_run(model, *x, x_shape, *w1, b1, *w2, &scores, shape);
  if (status) {
    fprintf(stderr, "%s\n", classifier_error(status));
    return 1;
  }
  for (int i = 0; i < shape[0]; i++) printf("class %d: %.3f\n", i, scores[i * shape[1] + i]);
  classifier_destroy(model);
  return 0;
}
