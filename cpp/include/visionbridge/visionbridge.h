/* Image bytes to an LLM's input embeddings, from a visionbridge bundle. docs/cpp.md is the guide.
 *
 * This encodes one JPEG or PNG file that is in memory:
 *
 *   vb_encoder* encoder = NULL;
 *   vb_batch* batch = NULL;
 *   const vb_image image = {file_bytes, file_size, 0, 0, 0};
 *   const vb_shape* shapes = NULL;
 *   size_t count = 0, values = 0;
 *   float* embeddings = NULL;
 *
 *   vb_status status = vb_open("smolvlm", NULL, &encoder);
 *   if (!status) status = vb_prepare(encoder, &image, 1, NULL, &batch);
 *   if (!status) status = vb_batch_shapes(batch, &shapes, &count, &values);
 *   if (!status) status = vb_encode(encoder, batch, embeddings = malloc(values * sizeof(float)), values);
 *   if (!status) printf("%zu tokens, starting with %f\n", shapes[0].tokens, embeddings[0]);
 *   if (status) fprintf(stderr, "%s\n", vb_last_error());
 *
 *   free(embeddings);
 *   vb_batch_free(batch);
 *   vb_close(encoder);
 *
 * Who owns what:
 *   - You own every buffer and string that you pass in, for input or for output. None is used after the call returns.
 *   - You release an encoder with vb_close, and a batch with vb_batch_free, in either order. Both accept null.
 *   - The encoder owns the strings in vb_info, and the batch owns what vb_batch_shapes and vb_batch_pixels point to.
 *     They last as long as their owner. The library owns the string from vb_last_error. Never free any of these.
 *
 * A parameter or field called `rows` holds images' embeddings: hidden_size floats for each token.
 *
 * No function throws. Any number of threads may share an encoder, and a batch once it is prepared. Zeroed option
 * structs, or null pointers to them, mean the defaults. Capacities count elements, not bytes. */
#ifndef VISIONBRIDGE_H
#define VISIONBRIDGE_H

#include <stddef.h>
#include <stdint.h>

#if defined(__GNUC__)
#define VB_API __attribute__((visibility("default")))
#else
#define VB_API
#endif

#ifdef __cplusplus
extern "C" {
#endif

typedef enum vb_status {
  VB_OK = 0,
  VB_INVALID_ARGUMENT,
  VB_BAD_BUNDLE,
  VB_NEWER_FORMAT,
  VB_BAD_IMAGE,
  VB_BUFFER_TOO_SMALL,
  VB_UNAVAILABLE, /* This machine or this build lacks a GPU, a library, or an engine that suits it. */
  VB_GATE_FAILED, /* The backend did not reproduce the bundle's probes. */
  VB_NOT_FINITE,
  VB_BACKEND_FAILED,
  VB_OUT_OF_MEMORY,
  VB_INTERNAL
} vb_status;

/* The cause of the calling thread's last failure. It lasts until that thread's next one. */
VB_API const char* vb_last_error(void);

typedef struct vb_encoder vb_encoder;
typedef struct vb_batch vb_batch;

typedef struct vb_options {
  const char* backend;   /* "auto", "cpu", "cuda" or "tensorrt" */
  const char* precision; /* "auto", "fp32", "fp16", "bf16", "int8" or "fp8" */
  int32_t device;        /* The GPU's index. */
  int32_t threads;       /* 0 is every core that the process may use. */
} vb_options;

/* The strings last as long as the encoder. */
typedef struct vb_info {
  const char* backend;
  const char* precision;
  const char* passed_over; /* Why "auto" did not take a faster backend, or "". */
  const char* tokenizer;   /* The path of tokenizer.json, or "". */
  const char* marker;      /* What stands for an image in a chat template's text. */
  const char* place;       /* Where embeddings go: "marker", "front" or "cross_attention". */
  const char* attention;   /* What the LLM attends to in both directions: "causal", "images" or "prompt". */
  int64_t placeholder_id;
  size_t hidden_size;
  size_t deepstack;           /* The number of DeepStack layers. */
  size_t position_axes;       /* 1, 3 for M-RoPE, or 4 for XD-RoPE. */
  float embedding_scale;      /* What the LLM multiplies its text embeddings by. */
  int32_t add_special_tokens; /* vb_needs_special_tokens, for a text that lacks the tokenizer's first token. */
  int32_t reads_instruction;
} vb_info;

VB_API vb_status vb_open(const char* bundle, const vb_options* options, vb_encoder** encoder);
VB_API void vb_close(vb_encoder* encoder);
VB_API vb_status vb_get_info(const vb_encoder* encoder, vb_info* info);

/* One image's embeddings are [1 + deepstack, tokens, hidden_size] floats, and the next image's follow them. */
typedef struct vb_shape {
  size_t tokens;
  size_t grid_rows, grid_columns;
  size_t tile_tokens; /* Each tile's, if the tiles differ in size from the whole image. Otherwise 0. */
} vb_shape;

/* The shape of an upright image of this size, without running anything. */
VB_API vb_status vb_count_tokens(const vb_encoder* encoder, size_t width, size_t height, vb_shape* shape);

/* A JPEG or PNG file's bytes if width and height are 0, and otherwise RGB pixels. */
typedef struct vb_image {
  const void* data;
  size_t size;
  size_t width, height;
  size_t stride; /* Bytes from one line to the next. 0 is width * 3. */
} vb_image;

typedef struct vb_prepare_options {
  int32_t together;           /* The images share one prompt, which changes some models' tiling. */
  const int32_t* instruction; /* For a tower that reads it: the prompt's ids from instruction_tokenizer.json. */
  size_t instruction_length;
} vb_prepare_options;

/* Decodes and resizes. The batch needs neither the images' memory nor, to be freed, the encoder. */
VB_API vb_status vb_prepare(const vb_encoder* encoder, const vb_image* images, size_t count,
                            const vb_prepare_options* options, vb_batch** batch);
VB_API void vb_batch_free(vb_batch* batch);
/* One shape for each image, and the floats that all their embeddings take. */
VB_API vb_status vb_batch_shapes(const vb_batch* batch, const vb_shape** shapes, size_t* count, size_t* values);
/* What the tower is given of one image: [tiles, height, width, 3]. */
VB_API vb_status vb_batch_pixels(const vb_batch* batch, size_t index, const uint8_t** pixels, size_t* size);

/* Runs the tower. `rows` is your host memory, with room for the `values` floats that vb_batch_shapes gave. */
VB_API vb_status vb_encode(const vb_encoder* encoder, const vb_batch* batch, float* rows, size_t capacity);
/* As vb_encode, into GPU memory and on your cudaStream_t. It needs the tensorrt backend, and waits for the stream. */
VB_API vb_status vb_encode_device(const vb_encoder* encoder, const vb_batch* batch, float* rows, size_t capacity,
                                  void* stream);

/* These two write a terminated string, and set `needed` to its size with the terminator even if it does not fit.
 * Only the second knows an image's index in its prompt, and writes the label of a model that numbers its images. */
VB_API vb_status vb_placeholder_text(const vb_encoder* encoder, const vb_shape* shape, char* text, size_t capacity,
                                     size_t* needed);
/* A chat template's text with each marker expanded, and with whatever else the model's processor adds. */
VB_API vb_status vb_expand_prompt(const vb_encoder* encoder, const char* prompt, const vb_shape* shapes, size_t count,
                                  char* text, size_t capacity, size_t* needed);
/* Whether to tokenize vb_expand_prompt's text with special tokens: not if it already has the first token. */
VB_API vb_status vb_needs_special_tokens(const vb_encoder* encoder, const char* text, int32_t* needs);

typedef enum vb_dtype { VB_FLOAT32 = 0, VB_FLOAT16, VB_BFLOAT16 } vb_dtype;

/* One unpadded sequence, in host memory. An output that the model needs may not be null. */
typedef struct vb_stitch_arguments {
  const int64_t* ids; /* The tokens of vb_expand_prompt's text. */
  size_t length;
  const vb_shape* shapes;
  size_t count;
  const float* rows;
  size_t rows_size;
  int32_t dtype;    /* A vb_dtype, for the next two buffers. */
  void* embeddings; /* [length, hidden_size]. Written only at the placeholders, and at Gemma 3n's end of an image. */
  size_t embeddings_capacity;
  void* deepstack; /* [deepstack, length, hidden_size], zero at text. */
  size_t deepstack_capacity;
  int64_t* positions; /* [position_axes, length] */
  size_t positions_capacity;
  int64_t* token_types; /* [length]: 1 in an image, if attention is "images". */
  size_t token_types_capacity;
} vb_stitch_arguments;

/* Puts each image's embeddings at its placeholders, and writes the other outputs. If it fails, it has written nothing.
 */
VB_API vb_status vb_stitch(const vb_encoder* encoder, const vb_stitch_arguments* arguments);

/* Video. The functions with `media` in their names take images and videos in any order, and otherwise do as those
 * above. Their batch goes to vb_batch_shapes, vb_batch_pixels, vb_encode and vb_encode_device as any other does. A
 * video's embeddings are laid out as one image's. Given a video, each fails with VB_UNAVAILABLE if the bundle takes
 * none. */

/* The strings last as long as the encoder. */
typedef struct vb_video_info {
  const char* marker;        /* What stands for a video in a chat template's text. */
  const char* chat_template; /* The path of the template for messages that hold a video, or "" for the usual one. */
  int64_t placeholder_id;    /* It may be the image's. */
  size_t most_frames;
  size_t most_tokens; /* A video with more is refused. 0 if there is no such bound. */
} vb_video_info;

VB_API vb_status vb_get_video_info(const vb_encoder* encoder, vb_video_info* info);

/* One image, or a video's frames, which must have one size. Every frame is used. */
typedef struct vb_media {
  int32_t is_video;
  const vb_image* images;
  size_t count; /* 1 for an image. */
  /* Null for an image. For a video, the second of the recording at which each frame is shown. They must rise, from 0 or
   * more to under 24 hours. */
  const double* timestamps;
} vb_media;

/* All that a prompt needs to know of one image or video. */
typedef struct vb_media_shape {
  vb_shape shape; /* A video's tokens are those of all its frames, and its grid is that of one. */
  size_t frames;  /* 0 for an image. */
  const double* timestamps;
} vb_media_shape;

/* The shape of a video with this many frames of this size, without running anything. */
VB_API vb_status vb_count_video_tokens(const vb_encoder* encoder, size_t width, size_t height, size_t frames,
                                       vb_shape* shape);
VB_API vb_status vb_prepare_media(const vb_encoder* encoder, const vb_media* media, size_t count,
                                  const vb_prepare_options* options, vb_batch** batch);
/* The batch owns the shapes and their timestamps. */
VB_API vb_status vb_batch_media_shapes(const vb_batch* batch, const vb_media_shape** shapes, size_t* count,
                                       size_t* values);
VB_API vb_status vb_placeholder_text_media(const vb_encoder* encoder, const vb_media_shape* shape, char* text,
                                           size_t capacity, size_t* needed);
VB_API vb_status vb_expand_prompt_media(const vb_encoder* encoder, const char* prompt, const vb_media_shape* shapes,
                                        size_t count, char* text, size_t capacity, size_t* needed);
/* It reads arguments->count of `shapes`, and ignores arguments->shapes. A video's token type is 2, or 1 if it has the
 * image's placeholder. */
VB_API vb_status vb_stitch_media(const vb_encoder* encoder, const vb_stitch_arguments* arguments,
                                 const vb_media_shape* shapes);

#ifdef __cplusplus
}
#endif
#endif
