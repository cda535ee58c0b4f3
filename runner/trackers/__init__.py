"""Forwards a run's metrics and samples to TensorBoard, Weights & Biases or MLflow.

Trackers run in the node's supervisor process, not in the training workers.
"""
