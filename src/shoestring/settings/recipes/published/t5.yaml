model: {width: 768, layers: 12, heads: 12, feed_forward: 2048, init: t5}
data: {vocab_size: 32128, length: 512}
batch: {size: 128, short_until: 0}
optimizer: {lr: 2e-2}
schedule: {warmup: 0.152587890625}  # 10,000 of 65,536 updates
