# From width 256 on a GPU, and 768 on a CPU: without the short cuts of narrower models.
model: {spelling: false}
objective: {restart_every: null}
batch: {short_until: 0}
optimizer: {rounds: 5, tables: dense}
