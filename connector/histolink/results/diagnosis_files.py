"""The files of a diagnosis model and of a prediction folder."""

SETTINGS, NETWORK = "diagnosis.json", "network.onnx"
SUMMARY, REGIONS, MAPS = "predictions.json", "regions", "maps"
