model: {width: 768, layers: 16, heads: 12, feed_forward: 1536, init: normal}
data: {vocab_size: 32768, length: 128}
batch: {size: 8192, ramp_step: 128}
optimizer: {lr: 1e-3}
