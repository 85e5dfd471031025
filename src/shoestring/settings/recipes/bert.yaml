# BERT as flax_bert trains it: masks, sentence order and LAMB.
model: {design: bert, init: local, dropout: 0.1}
objective: {rate: 0.15, sentence_order: true}
optimizer: {name: lamb, weight_decay: 0.01}
schedule: {name: linear}
softmax: {sampled_until: 0}
