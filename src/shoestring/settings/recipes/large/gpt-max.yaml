# From width 256 on: without the short cuts that were measured only in narrower models.
model: {spelling: false}
objective: {restart_every: null}
batch: {short_until: 0}
optimizer: {rounds: 5, tables: dense}
