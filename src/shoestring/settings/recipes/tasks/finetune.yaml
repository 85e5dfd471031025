# Fine-tuning. The rates follow the size of the model's weights, and the rest the model and the data.
recipe: finetune
compile: false
optimizer: {name: adamw, beta2: 0.98, epsilon: 1e-6, clip: null}
schedule: {name: cosine, warmup: 0.1}
eval: {batch: 16, interim_examples: 512}
recovery: {spike: null}
model: {dropout: 0.1}
