# A decoder on the fastest path we know: Muon and a speedrun block. Exports as qwen3.
model: {design: qwen3, spelling: true}
data: {spread: true}
objective: {restart_every: 8}
batch: {short_until: 0.7}
optimizer: {name: muon, rounds: 3, tables: rows}
schedule: {name: trapezoid}
