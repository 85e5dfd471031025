model: {width: 768, layers: 12, heads: 12, feed_forward: 3072, positions: 512, init: normal}
data: {vocab_size: 30522, length: 128}
batch: {size: 512}
optimizer: {lr: 6.25e-4}
schedule: {warmup: 0.00625}
