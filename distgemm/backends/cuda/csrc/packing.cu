// Brings 16-bit operands into the forms that implicit.cu reads. A word is 8 channels, of which
// those past the last are zero.

#include "elements.cuh"

union Word {
  unsigned short element[8];
  uint4 whole;
};

INLINE uint4 read_word(i64 first, unsigned stride, int channels) {
  Word word;
#pragma unroll
  for (int e = 0; e < 8; ++e) {
    word.element[e] = e < channels ? __ldg(&at<unsigned short>(first + e * stride)) : 0;
  }
  return word.whole;
}

enum Operand { OUT, X, CHANNEL, OPERANDS };  // the last one's offset is the channel's number
constexpr int RUN = 4;

struct Slab {
  i64 out, x;
  unsigned channels, channel_stride;
  Walk<OPERANDS, 8> walk;
};

extern "C" __global__ void pack_slab(const __grid_constant__ Slab a) {
  unsigned offset[OPERANDS];
  const int count = a.walk.locate<RUN>(offset);
  uint4 word[RUN];
  int channels[RUN];
#pragma unroll
  for (int u = 0; u < RUN; ++u) {
    channels[u] = u < count ? a.channels - offset[CHANNEL] - u * a.walk.jump[CHANNEL] : 0;
    word[u] = read_word(a.x + (offset[X] + u * a.walk.jump[X]), a.channel_stride, channels[u]);
  }
#pragma unroll
  for (int u = 0; u < RUN; ++u) {
    if (channels[u] > 0) at<uint4>(a.out + (offset[OUT] + u * a.walk.jump[OUT])) = word[u];
  }
}

// One spatial axis of the weights. In a transposed convolution it has a phase for each step of the
// stride, to which the taps `t` belong for which `t * dilation % phases` is the phase's number.
struct Taps {
  unsigned taps, pitch, phases, dilation, step;  // `step` leads to the next tap of a phase
};

// From (group, filter, channel, tap) to (group, phase, tile, chunk, filter, word), where the words
// of a filter are swizzled as hopper.cuh says.
struct Weights {
  i64 out, w;
  unsigned words, phases, tiles, chunks, tile_filters, tap_words, filters, channels;
  unsigned w_group, w_filter, w_channel, rank;
  Taps axis[3];  // innermost first
};

extern "C" __global__ void pack_weights(const __grid_constant__ Weights a) {
  const unsigned number = blockIdx.x * blockDim.x + threadIdx.x;
  if (number >= a.words) return;
  const unsigned row = number / 8 % a.tile_filters, chunk = number / 8 / a.tile_filters;
  const unsigned tile = chunk / a.chunks, word = chunk % a.chunks * 8 + (number ^ row) % 8;
  const unsigned filter = tile % a.tiles * a.tile_filters + row, channel = word % a.tap_words * 8;
  unsigned tap = word / a.tap_words, phase = tile / a.tiles;
  unsigned offset = phase / a.phases * a.w_group + filter * a.w_filter + channel * a.w_channel;
  bool exists = filter < a.filters;
  for (unsigned n = 0; n < a.rank && exists; ++n) {
    const Taps& axis = a.axis[n];
    unsigned first = 0;
    while (first < axis.step && first * axis.dilation % axis.phases != phase % axis.phases) ++first;
    exists = first < min(axis.step, axis.taps);
    const unsigned count = exists ? (axis.taps - first + axis.step - 1) / axis.step : 1;
    offset += (first + tap % count * axis.step) * axis.pitch;
    tap /= count, phase /= axis.phases;
  }
  const int channels = exists && !tap ? a.channels - channel : 0;
  at<uint4>(a.out + 16 * number) = read_word(a.w + offset, a.w_channel, channels);
}
