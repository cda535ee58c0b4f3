"""Copies a run's metrics and samples to TensorBoard, Weights & Biases or MLflow. It runs in the job, not in workers."""
