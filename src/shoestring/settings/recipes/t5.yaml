# T5 v1.1 as nanoT5 trains it: span corruption and AdamWScale.
model: {design: t5, init: local, dropout: 0}
batch: {short_until: 0.7}
objective: {rate: 0.15}
optimizer: {name: adamwscale, weight_decay: 0, relative: true}
schedule: {name: half_start_cosine}
softmax: {sampled_until: 0}
