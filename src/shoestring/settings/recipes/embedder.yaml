# Vectors for whole texts, learnt by passage contrast. Exports as modernbert, and fills no masks.
model: {design: modernbert, width: 128, layers: 1, dropout: 0, window: 16, positions: 8192}
# A rare token would let a long run recognise documents by heart, and transfer worse.
data: {vocab_size: 8192}
objective: {name: passage_contrast, table_only: true}
optimizer: {name: muon, tables: rows, embedding_scale: 6}
schedule: {name: trapezoid}
