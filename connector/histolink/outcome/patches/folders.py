"""The files of a patch model's folder and of a prediction folder."""

SETTINGS, NETWORK = "diagnosis.json", "network.onnx"
SUMMARY, REGIONS = "predictions.json", "regions"
