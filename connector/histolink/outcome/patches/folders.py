"""The files of a diagnosis model and of a prediction folder."""

SETTINGS, NETWORK = "diagnosis.json", "network.onnx"
SUMMARY, REGIONS = "predictions.json", "regions"
