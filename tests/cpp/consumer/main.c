#include <stdio.h>
#include <visionbridge/visionbridge.h>

int main(int count, char** words) {
  vb_encoder* encoder = NULL;
  vb_shape shape;
  if (count != 2 || vb_open(words[1], NULL, &encoder) || vb_count_tokens(encoder, 60, 40, &shape)) return 1;
  printf("%zu %d %s", shape.tokens, vb_encode(encoder, NULL, NULL, 0) == VB_INVALID_ARGUMENT, "");
  printf("%s", vb_last_error());
  vb_close(encoder);
  return 0;
}
