# ALBERT: one shared block, n-gram masks, sentence order, and LAMB inside Lookahead.
model: {design: albert, init: local, dropout: 0}
objective: {rate: 0.15, masking: ngrams, sentence_order: true}
optimizer: {name: lamb, weight_decay: 0.01, plain_undecayed: true, lookahead: 6}
schedule: {name: linear, floor: 0.017045}  # 3e-5 of 1.76e-3
softmax: {sampled_until: 0}
