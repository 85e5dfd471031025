# gpt, with a table of token pairs and a head that can copy. Exports with its own modelling file.
model: {design: gpt-max, spelling: true}
data: {spread: true}
objective: {restart_every: 8}
batch: {short_until: 0.7}
optimizer: {name: muon, rounds: 3, tables: rows}
schedule: {name: trapezoid}
