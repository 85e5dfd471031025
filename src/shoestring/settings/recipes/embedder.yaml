# Vectors for whole texts, learnt by passage contrast. Exports as modernbert, and fills no masks.
model: {design: modernbert, width: 128, layers: 1, dropout: 0, window: 16, positions: 8192}
# A rare token would let a long run recognise documents by heart, and transfer worse.
data: {vocab_size: 8192}
objective: {name: passage_contrast, table_only: true, passage: 16}
# Nothing decays the norms' weights, so in a long run they would drift apart without end.
optimizer: {name: muon, tables: rows, embedding_scale: 6, vector_scale: 0}
schedule: {name: trapezoid}
