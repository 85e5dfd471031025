model: {width: 768, layers: 12, heads: 12, feed_forward: 3072, embedding_width: 128, init: normal}
data: {vocab_size: 30000, length: 512}
batch: {size: 4096}
optimizer: {lr: 1.76e-3, vector_scale: 1}
schedule: {warmup: 0.025}
