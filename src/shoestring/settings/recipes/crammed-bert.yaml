# Crammed BERT: pre-norm, no biases, a batch ramp. Exports with a modelling file of its own.
model: {design: crammed-bert, init: local, dropout: 0}
objective: {rate: 0.25}
batch: {ramp_until: 0.6}
optimizer: {name: adamw, beta2: 0.98, epsilon: 1e-12, weight_decay: 0.01, clip: 0.5}
schedule: {name: triangle, warmup: 0}
softmax: {sampled_until: 0}
