# Fine-tuning as Cramming does it. The rate follows the size of the model's weights.
recipe: finetune
compile: false
model: {dropout: 0.1}
optimizer: {name: adamw, beta2: 0.98, epsilon: 1e-6, clip: null}
schedule: {name: cosine, warmup: 0.1}
eval: {batch: 16, interim_examples: 128}
recovery: {spike: null}
