# An encoder on the fastest path we know: Muon and many masks. Exports as modernbert.
model: {design: modernbert, spelling: true, window: 64}
objective: {rate: 0.2, short_rate: 0.3}
batch: {short_until: 0.7}
optimizer: {name: muon, rounds: 3, tables: rows}
schedule: {name: trapezoid}
