"""Users' tables: their splits, columns and cells, decided once for every command."""
