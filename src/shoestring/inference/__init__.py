"""Using a trained model: scoring, generating, predicting and exporting."""
